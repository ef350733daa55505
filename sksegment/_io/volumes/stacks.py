"""Read and write TIFF stacks: ImageJ, OME-TIFF and plain multipage files."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from sksegment._io.channels import split_file_name
from sksegment._io.decoding import OUTPUT_MARKER
from sksegment._io.files import TIFF_SUFFIXES
from sksegment._io.imagej import apply_imagej_calibration
from sksegment._io.tiff import has_undeclared_pages, list_image_series
from sksegment._io.tiff_bands import read_tiff_bands
from sksegment._io.tiff_spacing import read_tiff_grid
from sksegment._io.volumes.base import VolumeFile, wrap_read_errors
from sksegment._io.volumes.grid import OME_UNITS, VoxelGrid
from sksegment._io.volumes.ome import (
    check_no_missing_planes,
    find_common_stem,
    find_pixels_element,
    list_series_files,
    open_tiff,
)
from sksegment._io.volumes.spacing_file import apply_spacing_file, find_spacing_file

#: OME's names for the time units of ImageJ.
_OME_TIME_UNITS = {"sec": "s", "s": "s", "msec": "ms", "ms": "ms", "min": "min", "h": "h"}
#: The metadata that a result copies from its input.
_IMAGEJ_CALIBRATION_KEYS = (
    *("spacing", "unit", "yunit", "zunit", "xorigin", "yorigin", "zorigin"),
    *("finterval", "tunit", "fps"),
)
_OME_CALIBRATION_PREFIXES = ("PhysicalSize", "TimeIncrement")
#: A classic TIFF holds 4 GiB, and the size after compression is not known in advance.
_MAX_CLASSIC_TIFF_BYTES = (4 << 30) - (64 << 20)
#: tifffile's axis codes for channels and color samples.
_BAND_AXES = "CS"


def _list_series(tiff: tifffile.TiffFile) -> list[tifffile.TiffPageSeries]:
    """Return the image series of `tiff`, without OME's thumbnails and other files' images."""
    images = list_image_series(tiff)
    if not images or images[0].kind != "ome" or len(tiff.series) == 1:
        return images
    path = Path(tiff.filehandle.path)
    own_series = [series for series in tiff.series if path in list_series_files(series)]
    images = [series for series in images if path in list_series_files(series)] or own_series
    stacks = [series for series in own_series if _find_depth_axes(series.axes)]
    if len(stacks) == 1:
        # OME has no flag for a thumbnail: it is a single plane that is smaller than the stack's.
        width = stacks[0].keyframe.imagewidth
        if all(series is stacks[0] or series.keyframe.imagewidth < width for series in images):
            return stacks
    return images


def _find_layout(tiff: tifffile.TiffFile) -> tuple[str, tuple[int, ...]]:
    """Return the axes and shape of the pixels of `tiff`. Appended pages are slices."""
    series = _list_series(tiff)
    if has_undeclared_pages(tiff, series[0]):
        raise ValueError("it has more pages than its ImageJ description declares. Save it again.")
    axis_lengths = zip(series[0].axes, series[0].shape)
    kept = [(code, length) for code, length in axis_lengths if length > 1 or code in "YX"]
    axes = "".join(code for code, _ in kept)
    shape = tuple(length for _, length in kept)
    if tiff.is_shaped and set(axes) <= set("QYXS") and not _is_rgb_image(series[0]):
        # tifffile invented these axis codes for a plain array, so use the saved shape.
        shape = series[0].shape
        axes = {3: "ZYX"}.get(len(shape), series[0].axes)
        if len(shape) == 4:
            axes = _guess_multiband_axes(shape)
    if len(series) == 1:
        return axes, shape
    is_slice = set(axes) <= set("YXS") and not tiff.is_ome
    if not is_slice or any(other.shape != series[0].shape for other in series):
        raise ValueError(f"it holds {len(series)} separate images. Save each as a file.")
    return "Z" + axes, (len(series), *shape)


def _guess_multiband_axes(shape: tuple[int, ...]) -> str:
    """Return the axes of a 4-D array that was saved without them. Bands are a short axis."""
    first, second, third, last = shape
    # A last axis of a quarter of the two before it holds the bands of a stack with few slices.
    if last <= max(4, min(first, second), min(second, third) // 4):
        return "ZYXS"
    return "CZYX" if first <= second else "ZCYX"


def _is_rgb_image(series: tifffile.TiffPageSeries) -> bool:
    return series.axes == "YXS" and series.keyframe.photometric == tifffile.PHOTOMETRIC.RGB


def _find_depth_axes(axes: str) -> list[int]:
    return [index for index, code in enumerate(axes) if code not in "YX" + _BAND_AXES]


def is_stack(path: Path) -> bool:
    """Return whether `path` is a TIFF with several slices."""
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return False
    with wrap_read_errors(path), open_tiff(path) as tiff:
        return bool(_find_depth_axes(_find_layout(tiff)[0]))


def _read_ome_calibration(tiff: tifffile.TiffFile) -> dict[str, str]:
    attributes = find_pixels_element(tiff, _list_series(tiff)[0]).items()
    return {key: value for key, value in attributes if key.startswith(_OME_CALIBRATION_PREFIXES)}


def _read_grid(tiff: tifffile.TiffFile, size: tuple[int, ...]) -> VoxelGrid:
    series = _list_series(tiff)[0]
    grid = read_tiff_grid(tiff, series, size)
    # Time points have no thickness, so such a stack has no physical volume.
    return replace(grid, is_unit_declared=False) if "T" in _find_layout(tiff)[0] else grid


class TiffStack(VolumeFile):
    """A TIFF as (depth, height, width, bands). The depth axis may also be time."""

    def __init__(self, path: Path) -> None:
        with wrap_read_errors(path), open_tiff(path) as tiff:
            axes, shape = _find_layout(tiff)
            depth_axes = _find_depth_axes(axes)
            if len(depth_axes) != 1:
                raise ValueError(
                    f"its axes are {axes} of shape {shape}, but a volume has one axis of slices. "
                    "Save each time point as a file; if the slices were saved as channels, save "
                    "them with metadata=dict(axes='ZYX'); for single slices, pass their "
                    "directory."
                )
            spatial_axes = [*depth_axes, axes.index("Y"), axes.index("X")]
            self.order = [*spatial_axes, *(i for i in range(len(axes)) if i not in spatial_axes)]
            size = tuple(shape[axis] for axis in spatial_axes)
            bands = int(np.prod([shape[axis] for axis in self.order[3:]]))
            self.depth_axis = "T" if "T" in axes else "Z"
            series = _list_series(tiff)[0]
            dtype = apply_imagej_calibration(np.empty(0, series.dtype), tiff).dtype
            grid = _read_grid(tiff, size)
            self.spacing_file = find_spacing_file(path.absolute())
            if self.spacing_file is not None:
                grid = apply_spacing_file(grid, self.spacing_file)
            super().__init__(path, grid, bands, dtype)
            self.band_metadata = read_tiff_bands(tiff, series, bands)
            #: The resolved paths of the other files of a multi-file OME set.
            self.other_parts: list[Path] = []
            if series.kind == "ome" or series.is_multifile:
                check_no_missing_planes(tiff, series)
                self._add_parts(list_series_files(series))

    def _add_parts(self, parts: list[Path]) -> None:
        """Record the files of an OME set, and name the volume by what their names share."""
        own_path = Path(self.path).resolve()
        self.other_parts = [part for part in parts if part != own_path]
        if self.other_parts:
            stem = find_common_stem([split_file_name(part)[0] for part in parts])
            name = stem + split_file_name(parts[0])[1] if stem else parts[0].name
            self.logical_path = self.logical_path.with_name(name)

    def list_inputs(self) -> list[Path]:
        spacing_files = [] if self.spacing_file is None else [self.spacing_file]
        return [Path(self.path), *self.other_parts, *spacing_files]

    def decode(self) -> np.ndarray:
        with wrap_read_errors(self.path), open_tiff(self.path) as tiff:
            shape = _find_layout(tiff)[1]
            all_series = _list_series(tiff)
            if self.other_parts:
                check_no_missing_planes(tiff, all_series[0])
            arrays = [series.asarray() for series in all_series]
            values = arrays[0] if len(arrays) == 1 else np.stack(arrays)
            values = apply_imagej_calibration(values, tiff).reshape(shape).transpose(self.order)
        return values.reshape(*values.shape[:3], -1)

    def write_with_same_geometry(self, path: Path, values: np.ndarray) -> None:
        """Write `values` in the TIFF variant of this stack, with its axes and calibration."""
        write_stack(path, values, self.depth_axis, **read_stack_options(self.path, values.dtype))


def read_stack_options(path: str, dtype: np.dtype, *, as_ome: bool = False) -> dict[str, Any]:
    """Return the options of `write_stack` for the TIFF variant and the calibration of `path`."""
    with open_tiff(path) as tiff:
        page = tiff.pages.first
        options = {"resolution": page.resolution, "resolutionunit": page.resolutionunit}
        imagej_metadata = tiff.imagej_metadata or {}
        is_ome = tiff.is_ome
        is_imagej = tiff.is_imagej and not is_ome
        metadata: dict[str, object] = {}
        if is_ome:
            metadata |= _read_ome_calibration(tiff)
        elif is_imagej and dtype.char in "BHf" and not as_ome:
            keys = filter(imagej_metadata.__contains__, _IMAGEJ_CALIBRATION_KEYS)
            metadata = {key: imagej_metadata[key] for key in keys}
        elif is_imagej:  # ImageJ has no dtype for labels above 16 bits
            grid = _read_grid(tiff, (1, page.imagelength, page.imagewidth))
            metadata = _convert_to_ome_calibration(grid, imagej_metadata)
            is_ome, is_imagej = True, False
    return options | {"metadata": metadata, "ome": is_ome, "imagej": is_imagej}


def _convert_to_ome_calibration(
    grid: VoxelGrid, imagej_metadata: dict[str, Any]
) -> dict[str, object]:
    unit = OME_UNITS.get(grid.unit, "mm")
    metadata: dict[str, object] = {}
    for axis, length in zip("ZYX", grid.spacing or ()):
        metadata[f"PhysicalSize{axis}"] = length
        metadata[f"PhysicalSize{axis}Unit"] = unit
    time_unit = _OME_TIME_UNITS.get(imagej_metadata.get("tunit", "sec"))
    if time_unit and "finterval" in imagej_metadata:
        metadata |= {"TimeIncrement": imagej_metadata["finterval"], "TimeIncrementUnit": time_unit}
    return metadata


def write_stack(path: Path, values: np.ndarray, depth_axis: str = "Z", **options: Any) -> None:
    """Write a volume with or without bands, and mark the file as written by this package."""
    if values.ndim == 4:
        values = np.moveaxis(values, 3, 1)
    write_stack_pages(path, values, values.shape, values.dtype, depth_axis, **options)


def write_stack_pages(
    path: Path,
    pages: np.ndarray | Iterator[np.ndarray],
    shape: tuple[int, ...],
    dtype: np.dtype,
    depth_axis: str,
    metadata: dict[str, object] | None = None,
    **options: Any,
) -> None:
    """Write the (height, width) `pages` of a stack of `shape` (depth, [bands,] height, width)."""
    axes = f"{depth_axis}CYX" if len(shape) == 4 else f"{depth_axis}YX"
    is_large = math.prod(shape) * dtype.itemsize > _MAX_CLASSIC_TIFF_BYTES
    tifffile.imwrite(
        path,
        pages,
        shape=shape,
        dtype=dtype,
        bigtiff=is_large and not options.get("imagej"),
        photometric="minisblack",
        compression="zlib",
        software=OUTPUT_MARKER,
        metadata={"axes": axes, **(metadata or {})},
        **options,
    )
