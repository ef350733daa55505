"""Images that are too large for memory and are read one window at a time."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from sksegment._data.batch import as_tensor
from sksegment._data.chunks import SPLIT_SCENE_HINT, iter_strip_windows
from sksegment._io.source import ImageSource, Window, get_window_size

_MAX_WINDOW_PIXELS = 1 << 28


class WindowedTensor:
    """Substitutes for a sample's tensor in `BatchResampler`, which only slices a window from it."""

    device = torch.device("cpu")
    is_cpu = True

    def __init__(self, source: ImageSource, mask_dtype: np.dtype | None = None) -> None:
        """With a `mask_dtype`, `source` is a mask, and windows have no band axis."""
        self.source = source
        self.mask_dtype = mask_dtype
        first_pixel = self[(slice(0, 1),) * len(source.size)]
        self.shape = (*source.size, *first_pixel.shape[len(source.size) :])
        self.dtype = first_pixel.dtype

    def __getitem__(self, window: Window) -> Tensor:
        pixel_count = math.prod(get_window_size(window))
        if pixel_count > _MAX_WINDOW_PIXELS:
            raise ValueError(
                f"A transform downscales {self.source.path or 'a scene'} so much that one sample "
                f"needs {pixel_count:,} pixels; the maximum is {_MAX_WINDOW_PIXELS:,}. "
                f"{SPLIT_SCENE_HINT}"
            )
        values = self.source.read(window)
        if self.mask_dtype is not None:
            values = values[..., 0].astype(self.mask_dtype, copy=False)
        return as_tensor(values)

    def read_strips(self) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """Yield the origin and tensor of consecutive strips along the first axis."""
        for window in iter_strip_windows(self.source.size):
            yield tuple(axis_slice.start for axis_slice in window), self[window]
