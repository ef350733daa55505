"""The windows of an image that the encoder receives, and their conversion to 8-bit RGB."""

import math
from itertools import product

import numpy as np

from sksegment._io.overview import sample_pixels
from sksegment._io.source import ImageSource, Window
from sksegment._utils.types import Size

#: Upscaling a smaller window to the encoder's input adds no detail.
_MIN_WINDOW_SIDE = 256
#: A window is at most this many times as long as a box, which then spans four mask logits.
_MAX_WINDOW_TO_BOX_RATIO = 64
#: The size of an object is unknown from a point. This side halves the resolution at most.
_POINT_WINDOW_SIDE = 2048
#: Windows overlap by a quarter, so one of them contains any object up to that size.
_WINDOW_STEP = 0.75
#: The extremes are excluded, so that a few hot pixels do not darken the image.
_RANGE_PERCENTILES = (0.01, 99.99)
_MAX_RANGE_SAMPLE_COUNT = 1 << 17


class RGBReader:
    """Reads windows of an image of any dtype and band count, all on one intensity scale."""

    def __init__(self, source: ImageSource) -> None:
        self._source = source
        self._range = None
        if source.dtype != np.uint8 or source.bands != 3:
            self._range = _measure_range(source)

    def read_window(self, window: Window) -> np.ndarray:
        """Return (height, width, 3) uint8 pixels. No-data is black."""
        pixels = self._source.read(window)
        if self._range is None:
            return pixels
        low, high = self._range.astype(np.promote_types(pixels.dtype, np.float32))
        band_count = pixels.shape[-1]

        def scale_band(band: int) -> np.ndarray:
            values = (pixels[..., band] - low[band]) * (255 / ((high[band] - low[band]) or 1))
            return np.fmin(np.fmax(values, 0), 255)  # fmax also replaces NaN

        groups = {1: [[0]], 2: [[0], [1], [0, 1]]}.get(band_count)
        groups = groups or [group.tolist() for group in np.array_split(range(band_count), 3)]
        rgb = np.empty((*pixels.shape[:2], 3), np.uint8)
        for channel, bands in enumerate(groups):
            rgb[..., channel] = sum(map(scale_band, bands)) / len(bands) + 0.5
        if band_count == 1:
            rgb[..., 1] = rgb[..., 2] = rgb[..., 0]
        return rgb


def _measure_range(source: ImageSource) -> np.ndarray:
    """Return the (2, bands) values that become 0 and 255."""
    pixels = sample_pixels(source)[0] if source.windowed else source.read()
    step = math.ceil(math.sqrt(math.prod(pixels.shape[:2]) / _MAX_RANGE_SAMPLE_COUNT))
    limits = np.zeros((2, pixels.shape[-1]))
    for band in range(pixels.shape[-1]):
        for stride, percentiles in ((step, _RANGE_PERCENTILES), (1, (0, 100))):
            values = pixels[::stride, ::stride, band].astype(np.float64)
            values = values[np.isfinite(values)]
            if len(values):
                limits[:, band] = np.percentile(values, percentiles)
            if limits[0, band] < limits[1, band]:  # otherwise the objects are in the extremes
                break
    return limits


def choose_window_side(size: Size, box: np.ndarray | None, tile_size: int | str) -> int:
    """Return the side of the windows for a `box`, or for points if it is None."""
    if not isinstance(tile_size, str):
        return tile_size
    if box is None:
        return _POINT_WINDOW_SIDE
    max_side = max(_MIN_WINDOW_SIDE, _MAX_WINDOW_TO_BOX_RATIO * (box[1] - box[0]).max())
    # Windows of nearly the image's size would cost four embeddings, for little more detail.
    if max(size) <= 1.5 * max_side:
        return max(size)
    return 2 ** round(math.log2(max_side))


def _list_spans(length: int, side: int) -> list[slice]:
    if length <= side:
        return [slice(0, length)]
    count = math.ceil((length - side) / (side * _WINDOW_STEP)) + 1
    starts = np.linspace(0, length - side, count).astype(int).tolist()
    return [slice(start, start + side) for start in starts]


def list_windows(size: Size, side: int) -> list[Window]:
    """Return overlapping windows. They do not depend on the prompts, so that the cache hits."""
    return list(product(*(_list_spans(length, side) for length in size)))


def find_window(size: Size, side: int, bounds: np.ndarray) -> Window:
    """Return the most central window that contains `bounds`, doubling `side` until one does."""
    while True:
        window = []
        for length, (low, high) in zip(size, bounds.T[::-1]):
            spans = _list_spans(length, side)
            margins = [min(low - span.start, span.stop - high) for span in spans]
            if max(margins) >= 0:
                window.append(spans[np.argmax(margins)])
        if len(window) == 2:
            return tuple(window)
        side *= 2


def get_window_corners(window: Window) -> np.ndarray:
    """Return the (2, 2) top-left and bottom-right corners, as (x, y)."""
    rows, columns = window
    return np.array([[columns.start, rows.start], [columns.stop, rows.stop]])


def enclose_bounds(bounds: np.ndarray, size: Size) -> Window:
    """Return the smallest non-empty window of an array of `size` that covers `bounds`."""
    starts = np.floor(bounds[0, ::-1]).clip(0, np.subtract(size, 1)).astype(int)
    stops = np.ceil(bounds[1, ::-1]).clip(starts + 1, size).astype(int)
    return tuple(map(slice, starts.tolist(), stops.tolist()))
