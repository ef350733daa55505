"""Resizing window by window, so that a large image is never in memory at its new size."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from sksegment._data.resizing import round_to_dtype
from sksegment._inference.groups import ImageGroup
from sksegment._io.source import Window, get_window_size
from sksegment._utils.types import Size

#: A window that downscales a large region reads about this many source pixels at a time.
_STRIP_PIXELS = 1 << 24


@dataclass(frozen=True)
class ZoomedGroup(ImageGroup):
    """The images of `source`, which the network receives at `zoomed_size`."""

    source: ImageGroup
    zoomed_size: Size

    @classmethod
    def from_group(cls, group: ImageGroup, size: Size) -> Self:
        return cls(
            group.indices,
            group.output_size,
            group.permutation,
            group,
            size,
            resize_kernel=group.resize_kernel,
        )

    @property
    def size(self) -> Size:
        return self.zoomed_size

    def select(self, images: slice) -> Self:
        return replace(self, indices=self.indices[images], source=self.source.select(images))

    def locate_window(self, window: Window) -> tuple[Window, Size]:
        return self._round_to_source(window), self.source.size

    def _round_to_source(self, window: Window) -> Window:
        spans = []
        for span, zoomed_length, length in zip(window, self.zoomed_size, self.source.size):
            start = min(round(span.start * length / zoomed_length), length - 1)
            stop = max(round(span.stop * length / zoomed_length), start + 1)
            spans.append(slice(start, stop))
        return tuple(spans)

    def read(self, window: Window) -> np.ndarray:
        rows, columns = window
        pixel_count = math.prod(get_window_size(self._round_to_source(window)))
        strip_height = math.ceil((rows.stop - rows.start) / math.ceil(pixel_count / _STRIP_PIXELS))
        borders = [*range(rows.start, rows.stop, strip_height), rows.stop]
        strips = [self._read_strip((slice(*span), columns)) for span in pairwise(borders)]
        return strips[0] if len(strips) == 1 else np.concatenate(strips, axis=1)

    def _read_strip(self, window: Window) -> np.ndarray:
        pixels = self.source.read(self._round_to_source(window))
        return round_to_dtype(self.resize_kernel(pixels, get_window_size(window)), pixels.dtype)
