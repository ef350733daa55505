"""Write boxes and object outlines as GeoJSON."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from sksegment._io.geo import import_geo
from sksegment._io.georeferencing import reproject_points
from sksegment._io.source import Georeference
from sksegment._utils.paths import PathLike, atomic_path

#: Polygons, each a list of closed (n, 2) rings of (x, y) pixels: the exterior, then the holes.
MultiPolygon = list[list[np.ndarray]]

#: The CRS of RFC 7946.
_LONGITUDE_LATITUDE = "OGC:CRS84"
#: A tenth of a millimetre, in degrees.
_DECIMALS = 9
#: The edges of a ring are divided into at least this many segments before it is split, so that
#: none spans half the globe, and an edge that passes a pole follows its curve.
_MIN_RING_SEGMENTS = 64


def boxes_to_polygons(boxes: np.ndarray) -> list[MultiPolygon]:
    """Return the polygon of each (x1, y1, x2, y2) box."""
    rings = np.reshape(boxes, (-1, 4))[:, [[0, 1], [2, 1], [2, 3], [0, 3], [0, 1]]]
    return [[[ring]] for ring in rings.astype(np.float64)]


def instances_to_polygons(objects: np.ndarray) -> dict[int, MultiPolygon]:
    """Return the polygons, along pixel edges, of each positive id in the label image `objects`."""
    shapes: dict[int, MultiPolygon] = defaultdict(list)
    polygonize = import_geo("rasterio.features").shapes
    for polygon, instance_id in polygonize(objects.astype(np.int32, copy=False), mask=objects > 0):
        shapes[int(instance_id)].append([np.array(ring) for ring in polygon["coordinates"]])
    return dict(sorted(shapes.items()))


def write_geojson(
    path: PathLike,
    shapes: Iterable[MultiPolygon],
    properties: Iterable[Mapping[str, object]],
    georeference: Georeference | None,
) -> None:
    """Write `shapes` in longitude and latitude, and non-finite `properties` as null.

    Shapes that have no longitude and latitude, as in a local CRS, keep their map coordinates. The
    "crs" member of the GeoJSON specification of 2008 then names that CRS, or is null.
    """
    shapes = list(shapes)
    header: dict[str, object] = {"type": "FeatureCollection", "generator": "sksegment"}
    if georeference is None:
        header["crs"] = None
    elif (geographic_shapes := _convert_to_geographic(shapes, georeference)) is not None:
        shapes = geographic_shapes
    else:
        shapes = _transform_shapes(shapes, georeference.to_map_coordinates)
        header["crs"] = georeference.crs and {
            "type": "name",
            "properties": {"name": georeference.crs},
        }
    content = encode_features(header, shapes, properties)
    with atomic_path(path) as temporary_path:
        temporary_path.write_text(content, encoding="utf-8")


def encode_features(
    header: Mapping[str, object],
    shapes: Iterable[MultiPolygon],
    properties: Iterable[Mapping[str, object]],
) -> str:
    """Return a feature collection with the members of `header`, and one line for each feature."""
    features = [
        json.dumps(
            _make_feature(shape, entry),
            allow_nan=False,
            default=lambda value: value.tolist(),  # NumPy arrays and scalars
        )
        for shape, entry in zip(shapes, properties, strict=True)
    ]
    return json.dumps(header)[:-1] + ', "features": [\n' + ",\n".join(features) + "\n]}\n"


def _transform_shapes(
    shapes: list[MultiPolygon], transform: Callable[[np.ndarray], np.ndarray]
) -> list[MultiPolygon]:
    """Transform all points in one call, since creating a transformer costs more than using it."""
    rings = [ring for shape in shapes for polygon in shape for ring in polygon]
    if not rings:
        return shapes
    points = transform(np.concatenate(rings))
    new_rings = iter(np.split(points, np.cumsum([len(ring) for ring in rings])))
    return [[[next(new_rings) for _ in polygon] for polygon in shape] for shape in shapes]


def _convert_to_geographic(
    shapes: list[MultiPolygon], georeference: Georeference
) -> list[MultiPolygon] | None:
    """Return `shapes` in longitude and latitude, or None if some of their points have none."""
    if georeference.crs is None:
        return None

    def reproject(points: np.ndarray) -> np.ndarray:
        points = georeference.to_map_coordinates(points)
        points = reproject_points(points, georeference.crs, _LONGITUDE_LATITUDE)
        if not np.isfinite(points).all():
            raise FloatingPointError("A point is outside the domain of the projection.")
        return points.round(_DECIMALS)

    try:
        geographic_shapes = _transform_shapes(shapes, reproject)
        indices = [index for index, shape in enumerate(geographic_shapes) if _may_wrap(shape)]
        dense_shapes = _transform_shapes([_densify(shapes[index]) for index in indices], reproject)
    except (import_geo("rasterio._err").CPLE_BaseError, FloatingPointError):
        return None
    for index, shape in zip(indices, dense_shapes):
        geographic_shapes[index] = _split_at_antimeridian(shape)
    return geographic_shapes


def _may_wrap(shape: MultiPolygon) -> bool:
    """Return whether `shape` may cross the antimeridian, lie beyond it or contain a pole."""
    longitudes = np.concatenate([polygon[0][:, 0] for polygon in shape])
    west, east = longitudes.min(), longitudes.max()
    return bool(east - west > 180 or west < -180 or east > 180)


def _densify(shape: MultiPolygon) -> MultiPolygon:
    shapely = import_geo("shapely")

    def densify_ring(ring: np.ndarray) -> np.ndarray:
        line = shapely.LineString(ring)
        return shapely.get_coordinates(line.segmentize(max(line.length, 1) / _MIN_RING_SEGMENTS))

    return [list(map(densify_ring, polygon)) for polygon in shape]


def _split_at_antimeridian(shape: MultiPolygon) -> MultiPolygon:
    """Return the parts of `shape` between the longitudes -180 and 180 (RFC 7946, 3.1.9)."""
    shapely = import_geo("shapely")
    areas = []
    for exterior, *holes in shape:
        hole_area = shapely.union_all([_wrap_ring(hole) for hole in holes])
        areas.append(shapely.difference(_wrap_ring(exterior), hole_area))
    return [
        [shapely.get_coordinates(ring) for ring in shapely.get_rings(part)]
        for part in shapely.get_parts(shapely.union_all(areas))
        if part.area > 0
    ]


def _wrap_ring(ring: np.ndarray) -> object:
    """Return the shapely geometry that `ring` encloses, within the longitudes -180 and 180."""
    shapely = import_geo("shapely")
    longitudes = np.unwrap(ring[:, 0], period=360)
    points = np.column_stack([longitudes, ring[:, 1]])
    if abs(longitudes[-1] - longitudes[0]) > 180:  # the ring goes around a pole
        pole = math.copysign(90, ring[:, 1].mean())
        points = np.vstack([points, [longitudes[-1], pole], [longitudes[0], pole]])
    parts = []
    for turn in range(round(longitudes.min() / 360), round(longitudes.max() / 360) + 1):
        polygon = shapely.Polygon((points - [360 * turn, 0]).round(_DECIMALS))
        polygon = shapely.make_valid(polygon, method="structure", keep_collapsed=False)
        parts += list(shapely.get_parts(polygon & shapely.box(-180, -90, 180, 90)))
    return shapely.union_all([part for part in parts if part.area > 0])


def _make_feature(shape: MultiPolygon, properties: Mapping[str, object]) -> dict[str, object]:
    finite_properties = {
        name: None if isinstance(value, float | np.floating) and not math.isfinite(value) else value
        for name, value in properties.items()
    }
    return {"type": "Feature", "properties": finite_properties, "geometry": _make_geometry(shape)}


def _make_geometry(shape: MultiPolygon) -> dict[str, object]:
    polygons = [
        [_orient_ring(ring, is_hole=index > 0) for index, ring in enumerate(polygon)]
        for polygon in shape
    ]
    if len(polygons) == 1:
        return {"type": "Polygon", "coordinates": polygons[0]}
    return {"type": "MultiPolygon", "coordinates": polygons}


def _orient_ring(ring: np.ndarray, *, is_hole: bool) -> np.ndarray:
    """Orient an exterior ring counter-clockwise, and a hole clockwise."""
    x, y = (ring - ring[0]).T
    is_clockwise = x[:-1] @ y[1:] < x[1:] @ y[:-1]
    return ring if is_clockwise == is_hole else ring[::-1]
