"""The base classes of all networks, and shared building blocks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from sksegment._devices.memory_format import to_memory_format
from sksegment._utils.types import Size

_LAYER_TYPES_BY_NDIM = {2: (nn.Conv2d, nn.BatchNorm2d), 3: (nn.Conv3d, nn.BatchNorm3d)}


def make_conv_block(
    in_channels: int,
    out_channels: int,
    kernel_size: int = 3,
    stride: int = 1,
    *,
    spatial_ndim: int = 2,
) -> nn.Sequential:
    conv, norm = _LAYER_TYPES_BY_NDIM[spatial_ndim]
    padding = (kernel_size - stride + 1) // 2
    return nn.Sequential(
        conv(in_channels, out_channels, kernel_size, stride, padding, bias=False),
        norm(out_channels),
        nn.ReLU(inplace=True),
    )


def make_pooled_blocks(band_count: int, channels: list[int]) -> list[nn.Module]:
    """Return blocks of convolution, batch norm and ReLU, with 2x2 pooling between them."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in zip([band_count, *channels], channels):
        layers += [nn.MaxPool2d(2, ceil_mode=True), make_conv_block(in_channels, out_channels)]
    return layers[1:]


def upsample_logits(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (n, channels, *spatial) `logits` to `size` by linear interpolation."""
    mode = "bilinear" if len(size) == 2 else "trilinear"
    if not torch.compiler.is_exporting():  # exported sizes are symbolic: nothing may branch on them
        if logits.shape[2:] == tuple(size):
            return logits
        if len(size) == 2 and not logits.requires_grad and size[0] % (2 * logits.shape[2]) == 0:
            return _upsample_by_rows(logits, size)
    return functional.interpolate(logits, size, mode=mode)


def _upsample_by_rows(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Upsample by an even factor. Blending whole rows is vectorized, so twice as fast on a CPU."""
    height = logits.shape[2]
    factor = size[0] // height
    rows = functional.interpolate(logits.contiguous(), (height, size[1]), mode="bilinear")
    rows = torch.cat([rows[:, :, :1], rows, rows[:, :, -1:]], dim=2)[:, :, :, None]
    weights = (torch.arange(factor, device=rows.device, dtype=rows.dtype)[:, None] + 0.5) / factor
    blended = torch.lerp(rows[:, :, :-1], rows[:, :, 1:], weights)
    return blended.flatten(2, 3)[:, :, factor // 2 : -factor // 2]


def pad_to_multiple(images: Tensor, multiple: int | Size) -> Tensor:
    """Pad the end of each spatial axis to `multiple` with zeros, the standardized band mean."""
    size = images.shape[2:]
    multiples = [multiple] * len(size) if isinstance(multiple, int) else multiple
    padding: list[int] = []
    for length, step in zip(size, multiples):
        padding = [0, (length + step - 1) // step * step - length, *padding]  # last axis first
    if torch.compiler.is_exporting() or any(padding):
        return functional.pad(images, padding)
    return images


def disable_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast(tensor.device.type, enabled=False)


def list_module_attributes(network: nn.Module) -> list[object]:
    """Return every attribute of every layer, including its sublayers, tensors and hooks."""
    attributes: list[object] = []
    for layer in network.modules():
        for value in vars(layer).values():
            if isinstance(value, dict):
                attributes += value.values()
            else:
                attributes.append(value)
    return attributes


class Network(nn.Module):
    """Base class of networks. The input is (n, bands, *size), in the training images' value range.

    The rest of the package uses only the attributes and methods that are declared here.
    """

    #: Inputs are padded, and tiles aligned, to a multiple of this: one value, or one per axis.
    size_multiple: int | Size = 32
    #: The memory that prediction needs per input pixel, excluding class logits.
    bytes_per_pixel = 250
    #: The pixel limit of one input, for a network whose time grows faster than its input.
    max_window_pixels = math.inf
    #: The number of internal classes, such as a background, that precede the user's classes.
    reserved_class_count = 0
    #: Whether this is a built-in network, whose control flow does not depend on the input, so that
    #: its layers can be fused and cast. False for a wrapper of a user's module.
    is_builtin = True
    mean: Tensor
    std: Tensor

    def __init__(self, band_count: int, axes: int = 2) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(band_count, *[1] * axes))
        self.register_buffer("std", torch.ones(band_count, *[1] * axes))

    @property
    def size_multiples(self) -> Size:
        """`size_multiple` as one value per spatial axis."""
        if isinstance(self.size_multiple, int):
            return (self.size_multiple,) * (self.mean.ndim - 1)
        return self.size_multiple

    def get_encoder_modules(self) -> list[nn.Module]:
        """Return the modules that may be pretrained, and then get a lower learning rate."""
        encoder = getattr(self, "encoder", None)
        return [] if encoder is None else [encoder]

    def get_head_modules(self) -> list[nn.Module]:
        """Return the output layers. They stay in float32, and Muon does not train them."""
        return []

    def get_class_group_counts(self) -> dict[nn.Module, int]:
        """Return the group count of each layer that repeats its class outputs, as once per anchor.

        A group has the same number of rows for each reserved class and each of the user's classes.
        A warm start that adds a class keeps the rows of the existing classes.
        """
        return {}

    def standardize_images(self, images: Tensor) -> Tensor:
        """Standardize each band, replace NaN with 0, and convert to the device's memory format."""
        pixels = images.movedim(1, -1)
        # Whole rows are scaled, as a loop over a pixel's few bands is not vectorized.
        width = pixels.shape[-2]
        scaled = torch.sub(pixels.flatten(-2), self.mean.view(-1).repeat(width))
        scaled = scaled.div_(self.std.view(-1).repeat(width))
        if images.is_floating_point():
            scaled = scaled.float().nan_to_num_(0.0)
        # One band is contiguous in both formats; these strides make convolutions use ours.
        return to_memory_format(scaled.reshape(-1).view(pixels.shape).movedim(-1, 1))

    def make_probe_image(self, size: Size) -> Tensor:
        """Return one deterministic test image in the value range of the training images."""
        shape = torch.Size([1, len(self.mean), *size])
        # The period is prime, so that it does not align with a row length or a stride.
        pattern = torch.arange(shape.numel(), device=self.mean.device).remainder(17).sin()
        return pattern.view(shape) * self.std + self.mean


class SegmentationNetwork(Network):
    bytes_per_pixel = 1000
    #: The downsampling factor of the logits before they are upsampled to the input size.
    stride = 1

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return logits at any resolution for standardized and padded `images`."""
        raise NotImplementedError

    def forward(self, images: Tensor, step: int = 1) -> Tensor:
        """Return float32 class logits for every `step`-th pixel."""
        size = images.shape[2:]
        images = pad_to_multiple(self.standardize_images(images), self.size_multiple)
        logits = self.compute_logits(images).to(
            torch.float32, memory_format=torch.contiguous_format
        )
        logits = upsample_logits(logits, [length // step for length in images.shape[2:]])
        if not torch.compiler.is_exporting() and images.shape[2:] == size:
            return logits  # even a full slice would copy the gradient
        return logits[:, :, *(slice(length // step) for length in size)]
