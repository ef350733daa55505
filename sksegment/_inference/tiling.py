"""Division of an image with two or three axes into overlapping tiles."""

from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Self

from sksegment._io.source import Window
from sksegment._utils.types import Size

#: The pixels that a network receives beyond each side of a tile. With this context, the default
#: U-Net labels 99.9% of the pixels as it does without tiling.
DEFAULT_CONTEXT = 128
#: Adjacent tiles are cross-faded over this many pixels on each side of their border, which hides
#: what is left of a seam.
_MAX_BLEND_WIDTH = 16


@dataclass(frozen=True)
class Tile:
    #: The region whose result this tile provides. These regions do not overlap.
    core: Window
    #: The core with its context, which is the network's input.
    window: Window

    @classmethod
    def from_size(cls, size: Size) -> Self:
        """Return the tile that covers a whole image."""
        window = tuple(slice(0, length) for length in size)
        return cls(window, window)


@dataclass(frozen=True)
class Tiling:
    """The core size and the context of tiles along each axis. Both are rounded up to `grid`."""

    tile_size: Size
    context: Size
    #: The network's pooling grid, on which every window starts.
    grid: Size
    #: Whether `tile_size` was chosen automatically, and may shrink when memory runs out.
    is_automatic: bool = True

    @property
    def blend_width(self) -> Size:
        return tuple(min(_MAX_BLEND_WIDTH, context) for context in self.context)

    @property
    def can_shrink(self) -> bool:
        """Tiles that are smaller than their context save little memory."""
        minimums = map(max, self.context, self.grid)
        return self.is_automatic and any(
            length > minimum for length, minimum in zip(self.tile_size, minimums)
        )

    def halve_tiles(self, count: int) -> Self:
        """Return this tiling with `tile_size` halved `count` times."""
        return replace(self, tile_size=tuple(max(1, length >> count) for length in self.tile_size))

    def split_image(self, size: Size) -> list[Tile]:
        """Return the tiles of an image in row-major order, and of a volume longest axis first.

        A merger keeps a cross-section of the outermost axis, which is then the smallest.
        """
        spans = [self._split_axis(axis, length) for axis, length in enumerate(size)]
        tiles = [Tile(*zip(*tile_spans)) for tile_spans in product(*spans)]
        if len(size) == 3:
            tiles.sort(key=lambda tile: tile.core[size.index(max(size))].start)
        return tiles

    def _split_axis(self, axis: int, length: int) -> list[tuple[slice, slice]]:
        min_length = 2 * self.blend_width[axis]
        stride = _round_up(max(self.tile_size[axis], min_length), self.grid[axis])
        context = _round_up(self.context[axis], self.grid[axis])
        # A remainder that is too short to be blended on both sides joins the previous tile.
        borders = [0, *range(stride, length - min_length, stride), length]
        return [
            (slice(start, stop), slice(max(start - context, 0), min(stop + context, length)))
            for start, stop in pairwise(borders)
        ]


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def choose_tiling(
    size: Size, max_pixels: float, *, context: Size, grid: Size, tile_size: int | str = "auto"
) -> Tiling:
    """Return tiles of `tile_size` or, for "auto", the largest whose windows fit `max_pixels`."""
    if tile_size != "auto":
        return Tiling((int(tile_size),) * len(size), context, grid, is_automatic=False)
    lengths = list(size)
    # Short axes are not split, which leaves more of the budget to the long ones.
    for rank, axis in enumerate(sorted(range(len(size)), key=size.__getitem__)):
        max_length = max_pixels ** (1 / (len(size) - rank))
        if size[axis] > max_length:
            lengths[axis] = max(context[axis], grid[axis], int(max_length) - 2 * context[axis])
        max_pixels /= min(size[axis], lengths[axis] + 2 * context[axis])
    return Tiling(tuple(lengths), context, grid)
