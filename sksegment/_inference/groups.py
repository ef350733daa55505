"""Preprocessed images, as the prediction loop reads them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from sksegment._data.resizing import ResizeKernel, resize_images
from sksegment._io.source import ImageSource, Window
from sksegment._io.volumes.grid import AxisPermutation
from sksegment._utils.types import Size


@dataclass(frozen=True)
class ImageGroup(ABC):
    """Consecutive images of one size, with what is needed to invert their preprocessing."""

    #: Their indices among the images of the call.
    indices: range
    #: Their size before resampling, along the network's axes. Results are resampled to it.
    output_size: Size
    #: The reorientation from the stored axes to the network's.
    permutation: AxisPermutation | None
    #: For resizing the windows that are read.
    resize_kernel: ResizeKernel = field(default=resize_images, kw_only=True)

    def __len__(self) -> int:
        return len(self.indices)

    @property
    @abstractmethod
    def size(self) -> Size:
        """The size at which the network receives the images."""

    @abstractmethod
    def read(self, window: Window) -> np.ndarray:
        """Return the (n, *window, bands) pixels in their own dtype. They must not be modified."""

    def locate_window(self, window: Window) -> tuple[Window, Size]:
        """Return the region that `read(window)` covers, and the size of the image that it is in."""
        return window, self.size

    def select(self, images: slice) -> Self:
        """Return a group of some of the images."""
        return replace(self, indices=self.indices[images])

    @property
    def stored_size(self) -> Size:
        """The size of the input images, along their own axes."""
        if self.permutation is None:
            return self.output_size
        return self.permutation.inverse.reorder(self.output_size)

    def restore_axes(self, window: Window, values: np.ndarray) -> tuple[Window, np.ndarray]:
        """Map a window of `output_size` and its (n, *window, ...) values to the stored axes."""
        if self.permutation is None:
            return window, values
        stored_window = self.permutation.restore_window(window, self.output_size)
        restored = self.permutation.inverse.apply(np.moveaxis(values, 0, -1))
        return stored_window, np.moveaxis(restored, -1, 0)


@dataclass(frozen=True)
class InMemoryGroup(ImageGroup):
    pixels: np.ndarray

    @property
    def size(self) -> Size:
        return self.pixels.shape[1:-1]

    def read(self, window: Window) -> np.ndarray:
        return self.pixels[:, *window]

    def select(self, images: slice) -> Self:
        return replace(self, indices=self.indices[images], pixels=self.pixels[images])


@dataclass(frozen=True)
class WindowedGroup(ImageGroup):
    """One image that is read from its source a window at a time."""

    source: ImageSource

    @property
    def size(self) -> Size:
        return self.source.size

    def read(self, window: Window) -> np.ndarray:
        return self.source.read(window)[None]
