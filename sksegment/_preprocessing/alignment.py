"""Reorientation and resampling of volumes to the space in which a network works."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sksegment._data.resizing import ResizeKernel
from sksegment._io.sequence import LazySequence, SampleReader, to_object_array
from sksegment._io.source import ImageSource, Window, add_band_axis, clip_window
from sksegment._io.volumes.base import MAX_VOLUME_VALUES
from sksegment._io.volumes.grid import AxisPermutation, VoxelGrid
from sksegment._io.volumes.opening import find_grid
from sksegment._preprocessing.windowed_resampling import WindowResampler
from sksegment._utils.types import Size

#: Depth runs from foot to head, height from back to front, and width from left to right.
_NETWORK_ORIENTATION = "SAR"
#: Resampling blurs, and training zooms by far more than this fraction anyway.
_SPACING_TOLERANCE = 0.03
#: No scanner's settings differ by this factor along every axis, but millimetres and microns do.
_MAX_SCALE_FACTOR = 8
#: Resampling works on about this many values at a time, which bounds its memory.
_SLAB_VALUE_COUNT = 1 << 23
#: A larger volume is converted and normalized a tile at a time, which saves several copies of it.
_MIN_WINDOWED_VOXELS = 1 << 25

type Spacing = tuple[float, ...]


@dataclass(frozen=True)
class Alignment:
    """The mapping of one volume to a network's space."""

    permutation: AxisPermutation
    #: The volume's size after reorientation, and after resampling too.
    reoriented_size: Size
    size: Size


@dataclass(frozen=True)
class VoxelSpace:
    """A network's space, and the defaults for volumes that declare no orientation or spacing."""

    #: The orientation of most training files. With None, no volume is reoriented.
    orientation: str | None = None
    #: In millimetres, along the network's axes. With None, no volume is resampled.
    spacing: Spacing | None = None
    #: The median spacing of the training files, which may differ from `spacing`.
    default_spacing: Spacing | None = None

    @classmethod
    def from_volumes(cls, volumes: LazySequence) -> Self:
        """Return the most common orientation and the median spacing of `volumes`."""
        grids = [find_grid(volumes, index) for index in range(len(volumes))]
        counts = Counter(grid.orientation for grid in grids if grid.orientation)
        space = cls(max(sorted(counts), key=counts.__getitem__, default=None))
        spacings = [spacing for spacing in map(space._get_spacing, grids) if spacing is not None]
        median = tuple(np.median(spacings, axis=0).tolist()) if spacings else None
        return replace(space, spacing=median, default_spacing=median)

    def get_permutation(self, orientation: str | None = None) -> AxisPermutation:
        """Return the permutation from `orientation`, by default that of training."""
        if self.orientation is None:
            return AxisPermutation()
        return AxisPermutation.between(orientation or self.orientation, _NETWORK_ORIENTATION)

    def _get_spacing(self, grid: VoxelGrid) -> Spacing | None:
        """Return a volume's declared spacing along the network's axes."""
        if grid.spacing_mm is None:
            return None
        return self.get_permutation(grid.orientation).reorder(tuple(grid.spacing_mm.tolist()))

    def compute_alignments(self, volumes: LazySequence) -> list[Alignment]:
        return [self._compute_alignment(volumes, index) for index in range(len(volumes))]

    def _compute_alignment(self, volumes: LazySequence, index: int) -> Alignment:
        grid = find_grid(volumes, index)
        permutation = self.get_permutation(grid.orientation)
        reoriented_size = permutation.reorder(grid.size)
        spacing = self._get_spacing(grid) or self.default_spacing
        if spacing is None or self.spacing is None:
            return Alignment(permutation, reoriented_size, reoriented_size)
        factors = np.divide(spacing, self.spacing)
        factors[np.abs(factors - 1) < _SPACING_TOLERANCE] = 1
        size = np.rint(factors * reoriented_size).clip(1)
        is_other_unit = factors.min() > _MAX_SCALE_FACTOR or factors.max() < 1 / _MAX_SCALE_FACTOR
        is_too_large = size.prod() > MAX_VOLUME_VALUES and not volumes.open_source(index).windowed
        if is_other_unit or is_too_large:
            raise ValueError(
                f"The voxels of {volumes.format_sample(index)} are {np.round(spacing, 6).tolist()} "
                f"mm, too far from the model's {np.round(self.spacing, 6).tolist()} mm. Correct "
                "the spacing or its unit in the file, or pass np.asarray(read_volume(path)), "
                "which has none."
            )
        return Alignment(permutation, reoriented_size, tuple(map(int, size)))


def _resample_planes(
    values: np.ndarray, size: Size, slab_axis: int, kernel: ResizeKernel
) -> np.ndarray:
    """Resample the two axes other than `slab_axis`, a slab at a time."""
    if values.shape[:3] == size:
        return values
    result = np.empty((*size, values.shape[3]), np.float32)
    source = np.moveaxis(values, slab_axis, 0)
    target = np.moveaxis(result, slab_axis, 0)
    step = max(1, _SLAB_VALUE_COUNT // max(source[0].size, target[0].size))
    for start in range(0, len(source), step):
        slab = source[start : start + step].astype(np.float32)
        target[start : start + step] = kernel(slab, target.shape[1:3])
    return result


class AlignedVolume(ImageSource):
    """A volume in a network's space, in float32."""

    axes = "ZYX"
    dtype = np.dtype(np.float32)

    def __init__(
        self,
        volumes: LazySequence,
        index: int,
        alignment: Alignment,
        resize_kernel: ResizeKernel,
        *,
        cache: bool = False,
    ) -> None:
        """With `cache`, a large volume is read by windows: from its store, or once decoded."""
        self._volumes = volumes
        self._index = index
        self._resize_kernel = resize_kernel
        self._permutation = alignment.permutation
        self._cached_values: np.ndarray | None = None
        stored = volumes.open_source(index)
        self.path = stored.path
        self.bands = stored.bands
        self.size = alignment.size
        self.windowed = cache and bool(np.prod(self.size) > _MIN_WINDOWED_VOXELS)
        is_large = max(math.prod(self.size), math.prod(stored.size)) > _MIN_WINDOWED_VOXELS
        self._chunk_size = None
        if stored.windowed and is_large:
            self._chunk_size = getattr(volumes.items[index], "chunk_size", None)
        self._resampler = self._create_resampler() if cache else None

    def _create_resampler(self) -> WindowResampler | None:
        if self._chunk_size is None:
            return None
        stored = self._volumes.open_source(self._index)
        return WindowResampler(stored, self._chunk_size, self._permutation, self.size)

    def _decode(self) -> np.ndarray:
        if self._cached_values is not None:
            return self._cached_values
        values = add_band_axis(self._volumes.reader(self._volumes.items[self._index]), 3)
        values = self._permutation.apply(values)
        values = _resample_planes(
            values, (len(values), *self.size[1:]), slab_axis=0, kernel=self._resize_kernel
        )
        values = _resample_planes(values, self.size, slab_axis=1, kernel=self._resize_kernel)
        if self.windowed:
            self._cached_values = values
        return values

    def read(self, window: Window | None = None) -> np.ndarray:
        window = clip_window(window, self.size)
        if resampler := self._resampler or self._create_resampler():
            return resampler.read(window)
        return np.ascontiguousarray(self._decode()[window], np.float32)


@dataclass(frozen=True)
class _SourceReader(SampleReader):
    spatial_axes: int = 3

    def __call__(self, item: ImageSource, keep: bool = False) -> np.ndarray:
        return item.read()


@dataclass(frozen=True)
class _AlignedLabelReader(SampleReader):
    """Its items are indices into `masks`. Each voxel takes the label under its centre."""

    masks: LazySequence
    alignments: Sequence[Alignment]
    spatial_axes: int = 3

    def __call__(self, item: int, keep: bool = False) -> np.ndarray:
        alignment = self.alignments[item]
        labels = alignment.permutation.apply(self.masks.read(item))
        for axis, (old, new) in enumerate(zip(labels.shape, alignment.size)):
            if old != new:
                labels = labels.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
        return np.ascontiguousarray(labels)


def align_volumes(
    volumes: LazySequence, alignments: Sequence[Alignment], resize_kernel: ResizeKernel
) -> LazySequence:
    sources = (AlignedVolume(volumes, *pair, resize_kernel) for pair in enumerate(alignments))
    return LazySequence(to_object_array(sources), _SourceReader())


def align_labels(masks: LazySequence, alignments: Sequence[Alignment]) -> LazySequence:
    return LazySequence(to_object_array(range(len(masks))), _AlignedLabelReader(masks, alignments))
