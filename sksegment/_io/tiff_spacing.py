"""The pixel spacing that ImageJ and OME store. Resolution tags alone are a printer's setting."""

import math

import tifffile

from sksegment._io.volumes.grid import UNIT_LENGTHS, VoxelGrid
from sksegment._io.volumes.ome import find_pixels_element
from sksegment._utils.types import Size

#: The length of a pixel along one axis, and the name of its unit.
type _Length = tuple[float, str]

#: ImageJ opens a file that has dots per inch as if it were calibrated in inches, and saves it so.
_IMAGEJ_PRINT_UNIT = "inch"


def _read_imagej_lengths(tiff: tifffile.TiffFile, axis_count: int) -> list[_Length]:
    metadata = tiff.imagej_metadata or {}
    unit = str(metadata.get("unit", "pixel"))
    if unit.lower() not in UNIT_LENGTHS and "spacing" not in metadata:
        return []
    x_resolution, y_resolution = tiff.pages.first.resolution
    lengths = [
        (1 / y_resolution, str(metadata.get("yunit", unit))),
        (1 / x_resolution, unit),
    ]
    if axis_count == 3:
        lengths.insert(
            0, (abs(float(metadata.get("spacing", 1))), str(metadata.get("zunit", unit)))
        )
    return lengths


def _read_ome_lengths(
    tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries, axis_count: int
) -> list[_Length]:
    pixels = find_pixels_element(tiff, series)
    keys = [f"PhysicalSize{axis}" for axis in "ZYX"[-axis_count:]]
    return [(float(pixels.get(key, 0)), pixels.get(f"{key}Unit", "µm")) for key in keys]


def read_tiff_grid(
    tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries, size: Size
) -> VoxelGrid:
    """Return the grid of an image or a stack of `size`. An invalid spacing counts as none."""
    try:
        if series.kind == "ome":
            lengths = _read_ome_lengths(tiff, series, len(size))
        else:
            lengths = _read_imagej_lengths(tiff, len(size))
    except (ValueError, ZeroDivisionError):
        return VoxelGrid(size)
    if not lengths or not all(0 < length < math.inf for length, _ in lengths):
        return VoxelGrid(size)
    names = [name.lower() for _, name in lengths]
    units = [UNIT_LENGTHS.get(name, 1.0) for name in names]
    spacing = [length * unit / units[-1] for (length, _), unit in zip(lengths, units)]
    is_unit_declared = all(name in UNIT_LENGTHS and name != _IMAGEJ_PRINT_UNIT for name in names)
    return VoxelGrid(size, tuple(spacing), units[-1], is_unit_declared=is_unit_declared)
