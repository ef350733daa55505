"""The physical size and shape of the pixels of an image, a volume or a map."""

from dataclasses import dataclass

import numpy as np

from sksegment._io.geo import has_rasterio, import_geo
from sksegment._io.source import Georeference, ImageSource
from sksegment._io.volumes.grid import VoxelGrid

#: From this pixel size on, as in medical scans and photographs, millimetres are also reported.
_MIN_MACROSCOPIC_SPACING_MM = 0.01
#: A projection that distorts lengths by less than this keeps its nominal scale, as in a GIS.
#: That holds for UTM and national grids, but not for Web Mercator.
_MAX_NOMINAL_DISTORTION = 0.01
_GEOCENTRIC_CRS = "EPSG:4978"


@dataclass(frozen=True)
class PixelGeometry:
    #: The dot products of the steps along the array axes: (1 or n_points, n_axes, n_axes).
    metric: np.ndarray
    #: The factor from the lengths of `metric` to each unit. Empty if only their ratios are known.
    unit_factors: dict[str, float]


def find_pixel_geometry(source: ImageSource, points: np.ndarray) -> PixelGeometry | None:
    """Return the geometry at the (n, n_axes) indices `points`, or None if it is not declared."""
    if len(source.size) == 3:
        return None if source.grid is None else _find_voxel_geometry(source.grid)
    if has_rasterio() and source.georeference is not None:
        return _find_map_geometry(source.georeference, points)
    return None if source.spacing is None else _create_geometry(np.diag(source.spacing))


def _compute_metric(steps: np.ndarray) -> np.ndarray:
    """`steps` is (..., n_coordinates, n_axes), with the step along each array axis as a column."""
    return (steps.mT @ steps).reshape(-1, steps.shape[-1], steps.shape[-1])


def _create_geometry(steps_mm: np.ndarray) -> PixelGeometry:
    is_macroscopic = np.linalg.norm(steps_mm, axis=0).min() >= _MIN_MACROSCOPIC_SPACING_MM
    unit_factors = {"mm": 1.0, "um": 1e3} if is_macroscopic else {"um": 1e3}
    return PixelGeometry(_compute_metric(steps_mm), unit_factors)


def _find_voxel_geometry(grid: VoxelGrid) -> PixelGeometry | None:
    if grid.spacing is None or min(grid.spacing) <= 0:
        return None
    steps = np.diag(grid.spacing) if grid.affine is None else grid.affine[:3, :3]
    # Medical formats imply millimetres, but their writers store ones for an unknown spacing.
    implies_millimetres = grid.orientation is not None and set(grid.spacing) != {1}
    if grid.is_unit_declared or implies_millimetres:
        return _create_geometry(grid.unit * steps)
    return PixelGeometry(_compute_metric(steps), {})


def _find_map_geometry(georeference: Georeference, points: np.ndarray) -> PixelGeometry | None:
    steps = np.reshape(georeference.transform, (2, 3))[:, 1::-1]
    if not np.linalg.det(steps):
        return None
    if georeference.crs is None:
        return PixelGeometry(_compute_metric(steps), {})
    crs = import_geo("rasterio").CRS.from_wkt(georeference.crs)
    is_on_earth = crs.is_geographic or crs.is_projected
    ground_metric = _measure_ground_metric(georeference, points) if is_on_earth else None
    if crs.is_geographic:
        return None if ground_metric is None else PixelGeometry(ground_metric, {"m": 1.0})
    unit_name, unit_metres = crs.units_factor
    metric = _compute_metric(unit_metres * steps)
    if ground_metric is not None:
        scales = np.sqrt(np.linalg.eigvals(np.linalg.solve(metric, ground_metric)).real)
        is_distorted = (np.abs(scales - 1) > _MAX_NOMINAL_DISTORTION).any(axis=1)
        metric = np.where(is_distorted[:, None, None], ground_metric, metric)
    return PixelGeometry(metric, {} if unit_name == "unknown" else {"m": 1.0})


def _measure_ground_metric(georeference: Georeference, points: np.ndarray) -> np.ndarray | None:
    """Return the metric in metres on the ellipsoid, or None if some point is not on the Earth."""
    if not len(points):
        return np.empty((0, 2, 2))
    # The (column, row) of the middle of the top, bottom, left and right edge of each pixel.
    edges = points[:, None, ::-1] + np.array([[0.5, 0], [0.5, 1], [0, 0.5], [1, 0.5]])
    x, y = georeference.to_map_coordinates(edges).reshape(-1, 2).T
    transform = import_geo("rasterio.warp").transform
    try:
        positions = transform(georeference.crs, _GEOCENTRIC_CRS, x, y, np.zeros(len(x)))
    except import_geo("rasterio._err").CPLE_BaseError:
        return None
    if not np.isfinite(positions).all():
        return None
    edge_pairs = np.reshape(positions, (3, -1, 2, 2))
    return _compute_metric(np.moveaxis(edge_pairs[..., 1] - edge_pairs[..., 0], 0, 1))
