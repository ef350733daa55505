"""Label volumes from arrays and files, and their reorientation onto the grids of images."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sksegment._io.files import as_file_path
from sksegment._io.metadata import NO_METADATA, attach_metadata, get_metadata
from sksegment._io.sequence import LazySequence, to_object_array
from sksegment._io.source import ImageSource
from sksegment._io.volumes.base import ReorientedVolume, VolumeFile, open_decoded_volume
from sksegment._io.volumes.chunked import select_labels
from sksegment._io.volumes.formats import find_volume_format
from sksegment._io.volumes.grid import AxisPermutation, VoxelGrid, check_same_grid
from sksegment._io.volumes.opening import open_volume_items
from sksegment._io.volumes.padding import pad_to_grid
from sksegment._io.volumes.slices import SliceDirectory
from sksegment._targets.labels import MultilabelRequiredError
from sksegment._targets.mask_files import MaskReader
from sksegment._targets.mask_statistics import create_mask_reader
from sksegment._targets.schema import find_common_schema
from sksegment._targets.segment_labels import resolve_segments
from sksegment._utils.paths import is_path
from sksegment._utils.types import TargetLike

#: An array whose third axis is no longer than this is a color image.
_MAX_COLOR_CHANNELS = 4


def _read_label_file(file: VolumeFile) -> np.ndarray:
    if isinstance(file, SliceDirectory):
        paths = [str(path) for path in file.files]
        return np.asarray(LazySequence(to_object_array(paths), create_mask_reader(paths)))
    values = file.read()
    if file.bands > 1 and (values != values[..., :1]).any():
        raise MultilabelRequiredError(
            f"a label volume must have one value per voxel; got {file.bands}. Save the label of "
            "each voxel's class. If each channel is one class, load it with multilabel=True."
        )
    labels = values[..., 0]
    if labels.dtype.kind != "f":
        return labels
    # Labels that a NIfTI writer stored with `scl_slope` have rounding errors of up to half a
    # step. From a step of 1, distinct labels may have the same stored value.
    step = file.quantization_step if file.quantization_step < 1 else 0
    rounded = np.rint(labels)
    return np.where(np.abs(labels - rounded) < 0.01 + step / 2, rounded, labels)


@dataclass(frozen=True, eq=False)
class VolumeMaskReader(MaskReader):
    """A `MaskReader` that also decodes volume files."""

    spatial_axes: int = 3

    def __call__(self, item: Any, keep: bool = False) -> np.ndarray:
        return super().__call__(_read_label_file(item) if isinstance(item, VolumeFile) else item)

    def open(self, item: Any) -> ImageSource | None:
        if not isinstance(item, VolumeFile):
            return None
        return open_decoded_volume(partial(self, item), item)


def _get_grid(item: object) -> VoxelGrid | None:
    if isinstance(item, ImageSource):
        return item.grid
    return (get_metadata(item) or NO_METADATA).grid


def _is_volume(item: object) -> bool:
    from sksegment._io.volumes.stacks import is_stack

    if is_path(item):
        path = as_file_path(item)
        return find_volume_format(path) is not None or path.is_dir() or is_stack(path)
    if isinstance(item, ImageSource):
        return item.axes == "ZYX"
    shape: tuple[int, ...] = getattr(item, "shape", ())
    return len(shape) >= 3 and (shape[2] > _MAX_COLOR_CHANNELS or _get_grid(item) is not None)


def contains_volumes(y: object) -> bool:
    """Return whether `y` contains label volumes. One 3-D array is a stack of 2-D masks."""
    if isinstance(y, LazySequence):
        return y.spatial_axes == 3
    if is_path(y) or isinstance(y, Iterator) or not hasattr(y, "__len__"):
        return False
    return _is_volume(next(iter(y), None))  # type: ignore[call-overload]


def check_volume_masks(y: TargetLike) -> LazySequence:
    """Return label volumes in any accepted form as a lazy sequence."""
    if isinstance(y, LazySequence):
        return y
    items = open_volume_items(y, "label volumes")
    schema = None
    if items.dtype == object:
        items, schema = resolve_segments(to_object_array(map(select_labels, items)))
    return LazySequence(items, VolumeMaskReader(schema=schema or find_common_schema(items)))


def _reorient_volume(mask: Any, grid: VoxelGrid, orientation: str | None) -> Any:
    """Return a volume file or array on `grid` with its axes in `orientation`."""
    permutation = AxisPermutation.between(grid.orientation, orientation)
    if permutation == AxisPermutation():
        return mask
    if isinstance(mask, VolumeFile):
        return ReorientedVolume(mask, orientation)
    grid = grid.reorient(orientation)
    metadata = replace(get_metadata(mask) or NO_METADATA, grid=grid, spacing=grid.spacing)
    return attach_metadata(permutation.apply(np.asarray(mask)), metadata)


def reorient_like(masks: LazySequence, references: LazySequence) -> LazySequence:
    """Reorient `masks` like `references`, where both declare a grid.

    The grids must then match, except that a cropped label file is padded with 0.
    """
    if masks.is_dense or references.is_dense:
        return masks
    items = masks.items.copy()
    for index, (mask, reference) in enumerate(zip(items, references.items)):
        grid = _get_grid(mask)
        expected_grid = _get_grid(reference)
        if grid is None or expected_grid is None:
            continue
        items[index] = _reorient_volume(mask, grid, expected_grid.orientation)
        if isinstance(items[index], VolumeFile):
            items[index] = pad_to_grid(items[index], expected_grid)
        reference_name = getattr(reference, "path", f"Sample {index}")
        names = f"{reference_name} and {getattr(mask, 'path', 'its label volume')}"
        check_same_grid(expected_grid, _get_grid(items[index]) or grid, names)
    return LazySequence(items, masks.reader)
