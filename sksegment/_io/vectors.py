"""Rasterize the polygons, lines and points of a GIS file to labels on the grid of a scene."""

import json
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sksegment._io.geo import import_geo
from sksegment._io.georeferencing import get_window_corners, reproject_points
from sksegment._io.raster import clip_checked_window
from sksegment._io.source import Georeference, ImageSource, Window, clip_window, get_window_size
from sksegment._utils.imports import explain_missing_extra
from sksegment._utils.messages import format_truncated_list

_PARQUET_SUFFIXES = (".parquet", ".geoparquet")
VECTOR_SUFFIXES = (".geojson", ".json", ".shp", ".gpkg", ".fgb", ".zip", *_PARQUET_SUFFIXES)
#: The identity georeference, for an image that has none.
_IDENTITY_GEOREFERENCE = Georeference(None, (1, 0, 0, 0, 1, 0))
_POLYGON_DIMENSIONS = 2
#: A thin shape whose bounding box has more pixels is assumed to contain a pixel center.
_MAX_SLIVER_PIXELS = 1 << 12
#: The overlap of a shape is measured at this many points along each axis, to within about 5%.
_OVERLAP_GRID_SIDE = 16


@dataclass(frozen=True)
class VectorGeometries:
    """The geometries of a vector file, in file order."""

    path: Path
    #: Shapely geometries, or None where a feature has none.
    geometries: np.ndarray
    #: The value of the selected field for each geometry.
    values: np.ndarray | None
    crs: str | None


def _read_geoparquet(path: Path, field: str | None) -> VectorGeometries:
    """Read GeoParquet with pyarrow, because the GDAL in pyogrio's wheels has no driver for it."""
    with explain_missing_extra("Reading GeoParquet", "parquet", "pyarrow"):
        import pyarrow.parquet
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            table = file.read()
            metadata = json.loads((file.metadata.metadata or {})[b"geo"])
        name = metadata["primary_column"]
        column = metadata["columns"][name]
    except KeyError as error:
        raise ValueError(f"{path} has no GeoParquet metadata. Save it with geopandas.") from error
    except (ValueError, OSError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error
    if column.get("encoding") != "WKB":
        raise ValueError(
            f"{path} has the geometry encoding {column.get('encoding')!r}. Save it with "
            'geometry_encoding="WKB".'
        )
    if field is not None and field not in table.column_names:
        raise ValueError(f"{path} has no field {field!r}. Its fields are {table.column_names}.")
    crs = column.get("crs", "EPSG:4326")  # an absent CRS means degrees, and null means unknown
    if isinstance(crs, dict):
        crs = import_geo("rasterio.crs").CRS.from_user_input(json.dumps(crs)).to_wkt()
    encoded = np.array(table[name].to_pylist(), object)
    geometries = import_geo("shapely").from_wkb(encoded, on_invalid="ignore")
    values = None if field is None else np.fromiter(table[field].to_pylist(), object)
    return VectorGeometries(path, import_geo("shapely").force_2d(geometries), values, crs)


def read_geometries(path: Path, field: str | None, layer: str | None) -> VectorGeometries:
    path.stat()  # raises FileNotFoundError for a missing file or a URL
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        return _read_geoparquet(path, field)
    pyogrio = import_geo("pyogrio")
    try:
        layers = [name for name, geometry in pyogrio.list_layers(path) if geometry is not None]
        if layer is None and len(layers) == 1:
            layer = layers[0]
        if layer not in layers:
            raise ValueError(f"{path} has the layers {layers}. Name one of them with layer=.")
        meta, _, encoded, columns = pyogrio.raw.read(path, layer=layer, force_2d=True)
    except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error
    fields = dict(zip(meta["fields"], columns))
    if field is not None and field not in fields and len(encoded):
        raise ValueError(f"{path} has no field {field!r}. Its fields are {list(fields)}.")
    geometries = import_geo("shapely").from_wkb(encoded, on_invalid="ignore")
    return VectorGeometries(path, geometries, fields.get(field), meta["crs"])


def reproject_to_scene(
    shapes: VectorGeometries, scene: ImageSource
) -> tuple[VectorGeometries, np.ndarray]:
    """Return `shapes` in the CRS of `scene`, and which label a pixel. Warn about the others."""
    shapely = import_geo("shapely")
    if scene.georeference is None:
        _check_pixel_coordinates(shapes, scene)
    georeference = scene.georeference or _IDENTITY_GEOREFERENCE
    footprint = shapely.Polygon(get_window_corners(georeference, clip_window(None, scene.size)))
    # Distant shapes may be outside the domain of the scene's projection.
    is_near = shapely.intersects(
        shapes.geometries, _get_padded_bounds(footprint, georeference, shapes.crs)
    )
    reprojected = np.full(len(is_near), None)
    reprojected[is_near] = shapely.transform(
        shapes.geometries[is_near],
        lambda points: reproject_points(points, shapes.crs, georeference.crs),
    )
    is_inside = shapely.intersects(reprojected, footprint)
    if not is_inside.any():
        raise ValueError(
            f"The labels in {shapes.path} miss the scene {scene.path}: none of their "
            f"{len(reprojected)} shapes intersects it. Check that they belong together, and that "
            "the file declares the right CRS, which is read as "
            f"{shapes.crs or 'that of the scene'}."
        )
    is_used = is_inside.copy()
    is_used[is_inside] = _covers_any_pixel(reprojected[is_inside], georeference)
    for is_skipped, cause in [
        (~is_inside, "lie outside the scene, or are empty"),
        (is_inside & ~is_used, "cover the centre of no pixel"),
    ]:
        warn_skipped_shapes(shapes, is_skipped, cause)
    return replace(shapes, geometries=reprojected, crs=georeference.crs), is_used


def warn_skipped_shapes(shapes: VectorGeometries, is_skipped: np.ndarray, cause: str) -> None:
    if is_skipped.any():
        warnings.warn(
            f"{is_skipped.sum()} of the {len(is_skipped)} shapes in {shapes.path} {cause}, and "
            "give no labels: those at the indices "
            f"{format_truncated_list(np.flatnonzero(is_skipped))}.",
            stacklevel=5,
        )


def _check_pixel_coordinates(shapes: VectorGeometries, scene: ImageSource) -> None:
    """Raise ValueError unless `shapes` can be in pixels. GeoJSON without a CRS reads as degrees."""
    if shapes.crs is None or not len(shapes.geometries):
        return
    bounds = np.abs(import_geo("shapely").total_bounds(shapes.geometries))
    if shapes.crs != "EPSG:4326" or (bounds <= [180, 90, 180, 90]).all():
        raise ValueError(
            f"The shapes in {shapes.path} are in {shapes.crs}, but {scene.path} is not "
            "georeferenced, or only by control points. Give it a CRS and a transform, for "
            "example with gdalwarp."
        )


def _get_padded_bounds(footprint: object, georeference: Georeference, crs: str | None) -> object:
    """Return a box in `crs` that contains `footprint`, with a margin for its curved edges."""
    shapely = import_geo("shapely")
    west, south, east, north = shapely.bounds(footprint)
    if crs is not None and georeference.crs is not None:
        transform_bounds = import_geo("rasterio.warp").transform_bounds
        west, south, east, north = transform_bounds(georeference.crs, crs, west, south, east, north)
    if not np.isfinite([west, south, east, north]).all():
        return shapely.Polygon()
    if west > east:  # across the antimeridian
        west, east = -180, 180
    return shapely.box(west, south, east, north).buffer((north - south) / 10)


def _covers_any_pixel(geometries: np.ndarray, georeference: Georeference) -> np.ndarray:
    """Return whether each geometry is rasterized to any pixel. Points and lines always are."""
    shapely = import_geo("shapely")
    pixel_geometries = shapely.transform(geometries, georeference.to_pixel_coordinates)
    # A shape whose area exceeds half its perimeter always contains a pixel center.
    is_rasterized = shapely.area(pixel_geometries) > shapely.length(pixel_geometries) / 2
    is_rasterized |= shapely.get_dimensions(pixel_geometries) < _POLYGON_DIMENSIONS
    for index in np.flatnonzero(~is_rasterized):
        left, top, right, bottom = np.floor(shapely.bounds(pixel_geometries[index])).astype(int)
        if (right - left) * (bottom - top) > _MAX_SLIVER_PIXELS:
            is_rasterized[index] = True
            continue
        rows, columns = np.mgrid[top : bottom + 1, left : right + 1] + 0.5
        is_rasterized[index] = shapely.intersects_xy(pixel_geometries[index], columns, rows).any()
    return is_rasterized


def _sample_points(geometry: object) -> np.ndarray:
    """Return evenly distributed (x, y) points on `geometry`."""
    shapely = import_geo("shapely")
    if shapely.get_dimensions(geometry) < _POLYGON_DIMENSIONS:
        spacing = shapely.length(geometry) / _OVERLAP_GRID_SIDE
        return shapely.get_coordinates(shapely.segmentize(geometry, spacing or 1))
    start, stop = shapely.bounds(geometry).reshape(2, 2)
    cells = np.indices((_OVERLAP_GRID_SIDE,) * 2).reshape(2, -1).T
    points = start + (cells + 0.5) / _OVERLAP_GRID_SIDE * (stop - start)
    return points[shapely.contains_xy(geometry, points)]


class VectorLabels(ImageSource):
    """Geometries that are rasterized when a window is read. Later ones overwrite earlier ones."""

    bands = 1

    def __init__(
        self, scene: ImageSource, geometries: np.ndarray, labels: np.ndarray, background: int
    ) -> None:
        self.size = scene.size
        self.georeference = scene.georeference
        self.windowed = scene.windowed
        self.tree = import_geo("shapely").STRtree(geometries)
        self.labels = labels
        self.background = background
        self.dtype = np.min_scalar_type(-max(int(labels.max()), background, 0) - 1)

    def compute_pixel_areas(self) -> np.ndarray:
        """Estimate the pixel count of each geometry. Points and lines are one pixel wide."""
        shapely = import_geo("shapely")
        georeference = self.georeference or _IDENTITY_GEOREFERENCE
        geometries = shapely.transform(self.tree.geometries, georeference.to_pixel_coordinates)
        areas = shapely.area(geometries)
        return np.where(areas > 0, areas, shapely.length(geometries)).clip(1)

    def sample_top_indices(self, index: int) -> np.ndarray:
        """Return the index of the top geometry at evenly distributed points of geometry `index`."""
        shapely = import_geo("shapely")
        geometries = self.tree.geometries
        candidates = self.tree.query(geometries[index])
        if not ((candidates > index) & (self.labels[candidates] != self.labels[index])).any():
            return np.array([index])
        points = _sample_points(geometries[index])
        point_indices, candidates = self.tree.query(shapely.points(points))
        shapely.prepare(geometries[candidates])
        is_covered = shapely.contains_xy(geometries[candidates], points[point_indices])
        top_indices = np.full(len(points), index)
        np.maximum.at(top_indices, point_indices[is_covered], candidates[is_covered])
        return top_indices

    def read(self, window: Window | None = None) -> np.ndarray:
        window = clip_checked_window(window, self)
        georeference = self.georeference or _IDENTITY_GEOREFERENCE
        raster = np.full(get_window_size(window), self.background, self.dtype)
        area = import_geo("shapely").Polygon(get_window_corners(georeference, window))
        candidates = np.sort(self.tree.query(area))
        if len(candidates):
            import_geo("rasterio.features").rasterize(
                zip(self.tree.geometries[candidates], self.labels[candidates].tolist()),
                out=raster,
                transform=import_geo("rasterio").Affine(*georeference.crop(window).transform),
            )
        return raster[..., None]
