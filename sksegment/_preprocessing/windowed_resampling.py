"""Reorientation and resampling of a volume that is read by window."""

import math
from functools import lru_cache
from itertools import product

import numpy as np

from sksegment._data.resizing import compute_taps
from sksegment._io.source import ImageSource, Window, find_overlap, get_window_size
from sksegment._io.volumes.grid import AxisPermutation
from sksegment._utils.types import Size

#: A window that needs more stored values than this (64 MB as float32) is read in parts.
_MAX_READ_VALUES = 1 << 24
#: Intensity statistics come from thousands of windows below this size, many in the same chunk.
_MAX_CACHED_WINDOW_VOXELS = 1 << 17
_CHUNK_CACHE_BYTES = 128 << 20
#: A window can lie on the corner of this many chunks.
_MIN_CACHED_CHUNKS = 8


class ChunkCache:
    """Reads small windows of `source` from recently decoded chunks, and others directly."""

    def __init__(self, source: ImageSource, chunk_size: Size) -> None:
        def read_chunk(corner: tuple[int, ...]) -> np.ndarray:
            return source.read(_create_window(corner, chunk_size))

        self._source = source
        self._chunk_size = chunk_size
        chunk_count = _CHUNK_CACHE_BYTES // (math.prod(chunk_size) * source.pixel_bytes)
        self._read_chunk = lru_cache(max(chunk_count, _MIN_CACHED_CHUNKS))(read_chunk)

    def read(self, window: Window) -> np.ndarray:
        size = get_window_size(window)
        if math.prod(size) > _MAX_CACHED_WINDOW_VOXELS:
            return self._source.read(window)
        values = np.empty((*size, self._source.bands), self._source.dtype)
        starts = (
            range(span.start - span.start % side, span.stop, side)
            for span, side in zip(window, self._chunk_size)
        )
        for corner in product(*starts):
            in_window, in_chunk = find_overlap(window, _create_window(corner, self._chunk_size))
            values[in_window] = self._read_chunk(corner)[in_chunk]
        return values


def _create_window(corner: tuple[int, ...], size: Size) -> Window:
    return tuple(slice(start, start + length) for start, length in zip(corner, size))


class WindowResampler:
    """Computes windows of a reoriented and resized volume, as `resize_images` does the whole."""

    def __init__(
        self, source: ImageSource, chunk_size: Size, permutation: AxisPermutation, size: Size
    ) -> None:
        self._chunks = ChunkCache(source, chunk_size)
        self._bands = source.bands
        self._permutation = permutation
        self._reoriented_size = permutation.reorder(source.size)
        #: The source indices and weights of each voxel, by each axis that is resampled.
        self._taps = {
            axis: compute_taps(old, new, np.dtype(np.float32))
            for axis, (old, new) in enumerate(zip(self._reoriented_size, size))
            if old != new
        }

    def read(self, window: Window) -> np.ndarray:
        """Return the float32 values of a `window` with explicit bounds."""
        spans = list(window)
        for axis, (indices, _) in self._taps.items():
            taps = indices[window[axis]]
            spans[axis] = slice(int(taps.min()), int(taps.max()) + 1)
        size = get_window_size(window)
        value_count = math.prod(get_window_size(tuple(spans))) * self._bands
        if value_count > _MAX_READ_VALUES and max(size) > 1:
            return self._read_halves(window, size.index(max(size)))
        stored_window = self._permutation.restore_window(tuple(spans), self._reoriented_size)
        values = self._permutation.apply(self._chunks.read(stored_window))
        for axis, (indices, weights) in self._taps.items():
            span = window[axis]
            values = _apply_taps(values, indices[span] - spans[axis].start, weights[span], axis)
        return np.ascontiguousarray(values, np.float32)

    def _read_halves(self, window: Window, axis: int) -> np.ndarray:
        span = window[axis]
        middle = (span.start + span.stop) // 2
        halves = (slice(span.start, middle), slice(middle, span.stop))
        windows = ((*window[:axis], half, *window[axis + 1 :]) for half in halves)
        return np.concatenate(list(map(self.read, windows)), axis)


def _apply_taps(
    values: np.ndarray, indices: np.ndarray, weights: np.ndarray, axis: int
) -> np.ndarray:
    """Return the weighted sums along `axis` for (length, taps) `indices` and `weights`."""
    result = np.zeros((*values.shape[:axis], len(indices), *values.shape[axis + 1 :]), np.float32)
    for tap_indices, tap_weights in zip(indices.T, weights.T.astype(np.float32)):
        result += values.take(tap_indices, axis) * tap_weights.reshape(-1, *[1] * (3 - axis))
    return result
