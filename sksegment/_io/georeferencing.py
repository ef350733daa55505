"""Read georeferences from files, and compare them."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from sksegment._io.decoding import ImageHeader
from sksegment._io.files import IMAGE_SUFFIXES, as_file_path, read_header
from sksegment._io.geo import (
    METADATA_SUFFIX,
    has_rasterio,
    import_geo,
    open_raster,
    read_georeference,
)
from sksegment._io.source import Georeference, ImageSource, Window, clip_window
from sksegment._utils.paths import PathLike
from sksegment._utils.types import Size

#: Grids that are offset by at most this many pixels map each pixel center to the same pixel.
_MAX_OFFSET_PIXELS = 0.5
_RPC_TAG = 50844


def find_georeference(path: PathLike, header: ImageHeader) -> Georeference | None:
    """Return the georeference that the tags or a sidecar file of `path` declare, or None."""
    if header.orientation not in (0, 1):
        return None
    if not header.geotags and not (has_rasterio() and _may_have_georeference(path)):
        return None
    with open_raster(path) as dataset:
        return read_georeference(dataset)


def _may_have_georeference(path: PathLike) -> bool:
    """Return whether GDAL may find a georeference for a file without GeoTIFF tags."""
    file = as_file_path(path)
    suffix = file.suffix
    if suffix.lower() == ".jp2":
        return True
    # A world file is a.tfw, a.tifw or a.wld, and a.tab is MapInfo's equivalent.
    return _has_sidecar(file, (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld", ".tab"))


def _has_sidecar(file: Path, suffixes: Iterable[str]) -> bool:
    """Return whether `file` has GDAL's metadata file, or one with a suffix in either case."""
    stem = str(file).removesuffix(file.suffix)
    paths = [stem + case for suffix in suffixes for case in (suffix.lower(), suffix.upper())]
    return any(map(os.path.exists, [*paths, f"{file}{METADATA_SUFFIX}"]))


def find_control_points(source: ImageSource) -> dict[str, object]:
    """Return the GCPs and RPCs of the file of `source`, as arguments of `rasterio.open`."""
    if source.path is None or not has_rasterio():
        return {}
    file = as_file_path(source.path)
    if not file.is_file() or not _may_have_control_points(file):
        return {}
    control_points: dict[str, object] = {}
    with open_raster(file) as dataset:
        if dataset.shape != tuple(source.size):  # they do not apply to a block of the file
            return {}
        gcps, crs = dataset.gcps
        if gcps:
            control_points |= {"gcps": gcps, "crs": crs or import_geo("rasterio").CRS()}
        if dataset.rpcs:
            control_points["rpcs"] = dataset.rpcs
    return control_points


def _may_have_control_points(file: Path) -> bool:
    """Return whether to ask GDAL, which takes longer to import than a small image to predict."""
    suffix = file.suffix.lower()
    if suffix not in IMAGE_SUFFIXES:
        return suffix in (".vrt", ".gtif", ".gtiff")
    header = read_header(file)
    if header.orientation not in (0, 1):
        return False
    if header.geotags or suffix == ".jp2" or _has_sidecar(file, (".rpb", ".rpc", "_rpc.txt")):
        return True
    if not header.supports_windows:
        return False
    import tifffile

    try:
        with tifffile.TiffFile(file) as tiff:
            return _RPC_TAG in tiff.pages.first.tags
    except tifffile.TiffFileError:
        return False


def reproject_points(points: np.ndarray, source: str | None, target: str | None) -> np.ndarray:
    """Reproject (n, 2) `points` from the CRS `source` to `target`, unless either is None."""
    if source is None or target is None or source == target or not len(points):
        return points
    reprojected = import_geo("rasterio.warp").transform(source, target, points[:, 0], points[:, 1])
    return np.column_stack(reprojected)


def get_window_corners(georeference: Georeference, window: Window) -> np.ndarray:
    """Return the map coordinates of the four corners of `window`, in ring order."""
    rows, columns = window
    corner_columns = [columns.start, columns.stop, columns.stop, columns.start]
    corner_rows = [rows.start, rows.start, rows.stop, rows.stop]
    return georeference.to_map_coordinates(np.column_stack([corner_columns, corner_rows]))


def measure_offset(georeference: Georeference, other: Georeference, size: Size) -> float:
    """Return the largest offset in pixels between two georeferences at the corners of `size`."""
    full_window = clip_window(None, size)
    corners = get_window_corners(georeference, full_window)
    other_corners = get_window_corners(other, full_window)
    try:
        other_corners = reproject_points(other_corners, other.crs, georeference.crs)
    except import_geo("rasterio._err").CPLE_BaseError:  # no projection covers both locations
        return np.inf
    offsets = georeference.to_pixel_coordinates(other_corners) - georeference.to_pixel_coordinates(
        corners
    )
    return float(np.abs(offsets).max())


def is_same_grid(georeference: Georeference, other: Georeference, size: Size) -> bool:
    return georeference == other or measure_offset(georeference, other, size) <= _MAX_OFFSET_PIXELS


def check_same_georeference(image: PathLike, mask: PathLike) -> None:
    """Raise ValueError if the files `image` and `mask` declare different georeferences."""
    mask_header = read_header(mask)
    if not mask_header.geotags and not _may_have_georeference(mask):
        return
    header = read_header(image)
    if header.geotags and header.geotags == mask_header.geotags:
        return
    georeference = find_georeference(image, header)
    if georeference is None:
        return
    mask_georeference = find_georeference(mask, mask_header)
    if mask_georeference is None or is_same_grid(georeference, mask_georeference, header.size):
        return
    offset = measure_offset(georeference, mask_georeference, header.size)
    raise ValueError(
        f"The mask {mask} does not lie on its image {image}: their georeferences are "
        f"{offset:,.1f} pixels apart. Check that they belong together. "
        "sksegment.datasets.load_scene resamples overlapping labels to the grid of the image."
    )
