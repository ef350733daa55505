"""The batch container that transforms operate on, and tensor conversions."""

from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sksegment._targets.boxes import Boxes

#: One (n, *size, ...) tensor, or a list if the sizes differ or stacking would be a needless copy.
TensorStack = Tensor | list[Tensor]


class LabelCodec(Protocol):
    """Converts between the user's labels and the indices in a batch's masks, preserving -1.

    `encode` always returns the same signed dtype, and `decode` returns a new array.
    """

    def encode(self, labels: np.ndarray, /) -> np.ndarray: ...

    def decode(self, indices: np.ndarray, /) -> np.ndarray: ...


@dataclass
class SampleBatch:
    """Channels-last images or volumes, with their masks or boxes."""

    images: TensorStack
    #: Signed integers, with -1 for unlabelled.
    masks: TensorStack | None = None
    boxes: Boxes | None = None
    #: A point of interest in each image as (x, y) or (x, y, z), or NaN.
    focus_points: np.ndarray | None = None
    #: Decodes `masks` for transforms that pass them to a user's function.
    label_codec: LabelCodec | None = None

    def __len__(self) -> int:
        return len(self.images)

    @property
    def sizes(self) -> np.ndarray:
        """The spatial size of each image."""
        if isinstance(self.images, Tensor):
            return np.tile(self.images.shape[1:-1], (len(self), 1))
        return np.array([image.shape[:-1] for image in self.images])

    def replace_pixels(self, images: TensorStack, masks: TensorStack | None) -> "SampleBatch":
        return replace(self, images=images, masks=masks)


def as_tensor(array: np.ndarray) -> Tensor:
    """Share the memory of `array`, even if it is read-only. The tensor must not be modified."""
    if min(array.strides, default=0) < 0 or not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if not array.flags.writeable:
        # torch warns about read-only arrays, so pass it a writeable alias of the same memory.
        interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, base=array))
    return torch.from_numpy(array)


def stack_samples(stack: TensorStack) -> Tensor:
    """Return equally sized samples as one tensor. A single sample is not copied."""
    if isinstance(stack, Tensor):
        return stack
    if len(stack) == 1:
        return stack[0][None]
    return torch.stack(stack)


def pin_memory_for(tensor: Tensor, device: torch.device) -> Tensor:
    """Pin `tensor` if that allows an asynchronous copy to `device`."""
    if device.type == "cuda":
        return tensor.pin_memory()
    return tensor


def to_device(pixels: Tensor, device: torch.device) -> Tensor:
    """Copy `pixels` to `device`. float64 becomes float32 on GPUs, as not all support it."""
    if pixels.dtype == torch.float64 and device.type != "cpu":
        pixels = pixels.float()
    return pixels.to(device, non_blocking=device.type == "cuda")


def to_tensor_like(values: ArrayLike, like: Tensor) -> Tensor:
    """Convert `values` to the device and dtype of `like`, without synchronizing the device."""
    tensor = torch.as_tensor(values, dtype=like.dtype)
    return to_device(pin_memory_for(tensor, like.device), like.device)


def restore_dtype(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert resampled `images` back to `dtype`. Rounding happens in place."""
    if images.dtype != dtype and not dtype.is_floating_point:
        images = images.round_()
        if dtype == torch.uint8 and images.is_cpu:
            images = images.short()  # converting via int16 is several times faster
    return images.to(dtype)
