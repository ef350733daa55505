"""Polygon and run-length regions, rasterized in time proportional to their area.

As in COCO, runs are in column-major order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sksegment._targets.labels import get_signed_dtype
from sksegment._utils.types import Size

#: The largest polygon coordinate, in image sides. Rasterization allocates the whole perimeter.
_MAX_COORDINATE_RATIO = 10
#: As in ImageJ, a pixel centre on an edge belongs to the region on its left.
_CENTER_OFFSET = 0.5 - 1e-8


def _decompress_counts(text: str) -> list[int]:
    """Decode COCO's compressed run lengths.

    Each is a signed integer in groups of five bits, least significant first. From index 3 on, it is
    stored as the difference from the length at index - 2.
    """
    counts: list[int] = []
    value = shift = 0
    for character in text:
        code = ord(character) - 48
        if not 0 <= code < 64 or shift > 40:
            raise ValueError("the run lengths are neither a list nor a compressed COCO string")
        value |= (code & 0x1F) << shift
        shift += 5
        if code & 0x20:  # continuation bit
            continue
        if code & 0x10:  # sign bit
            value -= 1 << shift
        counts.append(value + counts[-2] if len(counts) > 2 else value)
        value = shift = 0
    return counts


def decode_runs(counts: str | Sequence[int], size: Size) -> np.ndarray:
    """Return the (start, stop) of each run, from alternating background and foreground lengths."""
    lengths = np.array(_decompress_counts(counts) if isinstance(counts, str) else counts, np.int64)
    if lengths.ndim != 1 or (lengths < 0).any() or lengths.sum() != np.prod(size):
        raise ValueError(f"the run lengths do not cover an image of {size[0]} x {size[1]}")
    runs = np.cumsum(lengths)[: len(lengths) // 2 * 2].reshape(-1, 2)
    return runs[runs[:, 1] > runs[:, 0]]


def encode_runs(runs: np.ndarray, size: Size) -> dict[str, object]:
    """Return sorted `runs` as the "segmentation" of a COCO annotation."""
    from faster_coco_eval.core import mask as rle

    counts = np.trim_zeros(np.diff(runs.ravel(), prepend=0, append=np.prod(size)), "b")
    encoded = rle.frPyObjects({"size": list(size), "counts": counts.tolist()}, *size)
    return {"size": list(size), "counts": encoded["counts"].decode()}


def find_patch_runs(patch: np.ndarray, left: int, top: int, size: Size) -> np.ndarray:
    """Return the runs of a boolean `patch` at the offset (`left`, `top`) in an image of `size`."""
    clipped = patch[max(-top, 0) : max(size[0] - top, 0), max(-left, 0) : max(size[1] - left, 0)]
    columns, rows = np.nonzero(np.diff(clipped.T, axis=1, prepend=False, append=False))
    return ((columns + max(left, 0)) * size[0] + rows + max(top, 0)).reshape(-1, 2)


def _fill_rings(rings: Sequence[np.ndarray], size: Size) -> np.ndarray:
    """Return the runs of the pixels whose centres are inside an odd number of (x, y) `rings`."""
    height, width = size
    starts = np.concatenate(rings)
    ends = np.concatenate([np.roll(ring, -1, axis=0) for ring in rings])
    x_ranges = np.sort([starts[:, 0], ends[:, 0]], axis=0)
    first_columns, stop_columns = np.ceil(x_ranges - _CENTER_OFFSET).clip(0, width).astype(np.int64)
    counts = stop_columns - first_columns
    # One entry for each crossing of an edge with the centre line of a column.
    edges = np.repeat(np.arange(len(counts)), counts)
    columns = np.arange(len(edges)) + (stop_columns - counts.cumsum())[edges]
    (x, y), (dx, dy) = starts[edges].T, (ends - starts)[edges].T
    rows = np.floor(y + (columns + _CENTER_OFFSET - x) * dy / dx + 0.5).clip(0, height)
    runs = np.sort(columns * height + rows.astype(np.int64)).reshape(-1, 2)
    return runs[runs[:, 1] > runs[:, 0]]


@dataclass(frozen=True)
class Region:
    """A region of an image, defined by `runs` if set, and otherwise by (x, y) `polygons`."""

    size: Size
    polygons: Sequence[np.ndarray] = ()
    runs: np.ndarray | None = None
    #: Whether `polygons` are rings that may be holes. Otherwise, each is filled as in pycocotools.
    even_odd: bool = False

    def __post_init__(self) -> None:
        for polygon in self.polygons:
            if not np.isfinite(polygon).all():
                raise ValueError("a polygon vertex is null or non-finite")
            is_distant = np.abs(polygon).max() > _MAX_COORDINATE_RATIO * max(self.size)
            if is_distant and not self.even_odd:
                raise ValueError(f"a polygon vertex is far outside the image of size {self.size}")

    @property
    def is_empty(self) -> bool:
        return not len(self.polygons if self.runs is None else self.runs)

    def compute_bounds(self) -> np.ndarray:
        if self.runs is None:
            points = np.concatenate(self.polygons)
            return np.append(points.min(axis=0), points.max(axis=0))
        height = self.size[0]
        first_column, first_row = np.divmod(self.runs[:, 0], height)
        last_column, last_row = np.divmod(self.runs[:, 1] - 1, height)
        top, bottom = first_row.min(), last_row.max() + 1
        if (last_column > first_column).any():  # a run wraps from the bottom row to the top row
            top, bottom = 0, height
        return np.array([first_column.min(), top, last_column.max() + 1, bottom], np.float64)

    def compute_runs(self) -> np.ndarray:
        if self.runs is not None:
            return self.runs
        if self.even_odd:
            return _fill_rings(self.polygons or [np.empty((0, 2))], self.size)
        from faster_coco_eval.core import mask as rle

        runs = []
        for polygon in self.polygons:
            (encoded,) = rle.frPyObjects([polygon.ravel().tolist()], *self.size)
            runs.append(decode_runs(encoded["counts"].decode(), self.size))
        return np.concatenate(runs)


@dataclass(frozen=True)
class LazyMask:
    """A mask as (value, region) pairs, drawn in list order unless `smallest_on_top` is set."""

    size: Size
    regions: list[tuple[int, Region]]
    smallest_on_top: bool

    def draw(self) -> np.ndarray:
        runs = [region.compute_runs() for _, region in self.regions]
        flat_mask = self._draw_runs(runs, [value for value, _ in self.regions])
        return np.ascontiguousarray(flat_mask.reshape(self.size, order="F"))

    def iter_top_indices(self) -> Iterator[np.ndarray]:
        """Yield for each region the index of the region that is on top at each of its pixels."""
        runs = [region.compute_runs() for _, region in self.regions]
        top_indices = self._draw_runs(runs, range(len(runs)))
        for region_runs in runs:
            parts = [top_indices[start:stop] for start, stop in region_runs.tolist()]
            yield np.concatenate([top_indices[:0], *parts])

    def _draw_runs(self, runs: list[np.ndarray], values: Sequence[int]) -> np.ndarray:
        layers = list(zip(values, runs))
        if self.smallest_on_top:
            layers.sort(key=lambda layer: -np.diff(layer[1]).sum())
        flat_mask = np.zeros(np.prod(self.size), get_signed_dtype(max(values, default=0)))
        for value, layer_runs in layers:
            for start, stop in layer_runs.tolist():
                flat_mask[start:stop] = value
        return flat_mask
