"""Merging of per-tile maps into seamless blocks at the output size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sksegment._inference.arrays import Array, blend_in_place, interpolate_axis
from sksegment._inference.groups import ImageGroup
from sksegment._inference.strips import StripStore
from sksegment._inference.tiling import Tile, Tiling
from sksegment._io.source import Window
from sksegment._utils.types import Size

#: Resampling a block to the output size produces at most this many values (64 MB) at a time.
_MAX_RESAMPLED_VALUES = 1 << 24


@dataclass(frozen=True)
class Block:
    """The (n, channels, *size) logits of a region of some images."""

    start: tuple[int, ...]
    logits: Array

    @property
    def window(self) -> Window:
        lengths = self.logits.shape[2:]
        return tuple(slice(start, start + length) for start, length in zip(self.start, lengths))


class OverlapMerger:
    """Cross-fades the tiles of one group. It keeps only the strips that await a neighbour."""

    def __init__(self, group: ImageGroup, tiling: Tiling) -> None:
        self._size = group.size
        self._output_size = group.output_size
        self._blend_width = tiling.blend_width
        #: Keyed by the axis across which a strip is shared, and the corner of the next tile.
        self._strips = StripStore()

    def add_tile(self, tile: Tile, logits: Array) -> Iterator[Block]:
        """Yield the disjoint blocks that `tile` completes. `logits` is overwritten."""
        block_start = []
        for axis, (core, window) in enumerate(zip(tile.core, tile.window)):
            start = max(core.start - self._blend_width[axis], 0)
            stop = min(core.stop + self._blend_width[axis], self._size[axis])
            logits = _slice_axis(logits, axis, start - window.start, stop - window.start)
            block_start.append(start)
        for axis in reversed(range(len(self._size))):
            logits = self._blend_axis(tile, logits, axis)
        return _resample_block(Block(tuple(block_start), logits), self._size, self._output_size)

    def _blend_axis(self, tile: Tile, logits: Array, axis: int) -> Array:
        """Blend with the previous tile along `axis`, and split off the strip for the next one."""
        width = 2 * self._blend_width[axis]
        corner = [core.start for core in tile.core]
        if (previous := self._strips.pop((axis, *corner), logits)) is not None:
            ramp = 1 - (np.arange(width) + 0.5) / width
            ramp = ramp.reshape(-1, *[1] * (len(corner) - 1 - axis))
            blend_in_place(_slice_axis(logits, axis, 0, width), previous, ramp)
        corner[axis] = tile.core[axis].stop
        if corner[axis] == self._size[axis] or not width:
            return logits
        self._strips.put((axis, *corner), _slice_axis(logits, axis, -width, None))
        return _slice_axis(logits, axis, 0, -width)


def _slice_axis(logits: Array, spatial_axis: int, start: int, stop: int | None) -> Array:
    return logits[*[slice(None)] * (2 + spatial_axis), start:stop]


def _resample_block(block: Block, size: Size, output_size: Size) -> Iterator[Block]:
    """Resample a block of an image of `size` to `output_size`, a few rows at a time."""
    if size == output_size:
        yield block
        return
    start, positions = zip(*map(_locate_output_pixels, block.window, size, output_size))
    if not all(map(len, positions)):
        return
    values_per_row = math.prod(block.logits.shape[:2]) * math.prod(map(len, positions[1:]))
    row_count = max(1, _MAX_RESAMPLED_VALUES // values_per_row)
    for row in range(0, len(positions[0]), row_count):
        row_positions = positions[0][row : row + row_count].clip(0)
        first_row = int(row_positions[0])
        logits = _slice_axis(block.logits, 0, first_row, int(row_positions[-1]) + 2)
        # Gathering along the last axis is the slowest, so it comes before rows are multiplied.
        for axis in range(len(size) - 1, 0, -1):
            logits = interpolate_axis(logits, positions[axis], 2 + axis)
        logits = interpolate_axis(logits, row_positions - first_row, 2)
        yield Block((start[0] + row, *start[1:]), logits)


def _locate_output_pixels(span: slice, length: int, output_length: int) -> tuple[int, np.ndarray]:
    """Return the first output pixel whose centre lies in `span`, and where in it all those lie."""

    def find_first_pixel(edge: int) -> int:
        return -((length - 2 * edge * output_length) // (2 * length))

    first_pixel = find_first_pixel(span.start)
    pixels = np.arange(first_pixel, find_first_pixel(span.stop))
    return first_pixel, (pixels + 0.5) * length / output_length - 0.5 - span.start
