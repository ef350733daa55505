"""Subsample a large image in bounded memory."""

import math
from itertools import groupby, product

import numpy as np

from sksegment._io.source import ImageSource, Window, cover_with_windows
from sksegment._utils.types import Size

#: The maximum window count per axis and the window side, by the number of spatial axes. Both sample
#: about two million pixels. A window of a scene decodes a tile or two, so there are fewer.
_SAMPLING_GRIDS = {2: (12, 120), 3: (20, 6)}


def list_sample_windows(size: Size) -> list[Window]:
    """Return small windows of equal size, evenly spaced over an image of `size`."""
    max_count, max_side = _SAMPLING_GRIDS[len(size)]
    axis_slices = []
    for length in size:
        side = min(max_side, length)
        count = min(max_count, math.ceil(length / side))
        starts = np.linspace(0, length - side, count).astype(int).tolist()
        axis_slices.append([slice(start, start + side) for start in starts])
    return list(product(*axis_slices))


def sample_pixels(source: ImageSource) -> np.ndarray:
    """Return evenly spaced windows of `source`, concatenated as one (1, *size, bands) image."""
    windows = list_sample_windows(source.size)
    if len(source.size) == 2:
        return np.concatenate([source.read(window) for window in windows])[None]
    # A volume has thousands of windows, and each read of a store takes milliseconds.
    blocks = []
    for leading_spans, row_windows in groupby(windows, lambda window: window[:-1]):
        row = source.read((*leading_spans, slice(0, source.size[-1])))
        blocks += [row[:, :, window[-1]].copy() for window in row_windows]
    return np.concatenate(blocks)[None]


def read_overview(source: ImageSource, max_side: int = 2048) -> tuple[np.ndarray, int]:
    """Return every step-th pixel, so that no side exceeds `max_side`, and the step."""
    step = math.ceil(max(source.size) / max_side)
    if not source.windowed:
        return source.read()[::step, ::step], step
    size = [math.ceil(length / step) for length in source.size]
    overview = np.empty((*size, source.bands), source.dtype)
    for window in cover_with_windows(source.size, step * math.ceil(1024 / step)):
        target = tuple(slice(span.start // step, math.ceil(span.stop / step)) for span in window)
        overview[target] = source.read(window)[::step, ::step]
    return overview, step
