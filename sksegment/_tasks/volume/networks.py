"""The two networks for volumes: a 3-D U-Net, and the 2-D one on neighbouring slices."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from sksegment._devices.memory_format import to_memory_format
from sksegment._inference.tiling import DEFAULT_CONTEXT
from sksegment._models.layers import SegmentationNetwork
from sksegment._models.unet import UNet
from sksegment._utils.types import Pretrained, Size

#: The channels of each level, finest first, as multiples of `width`.
_WIDTH_FACTORS = (1, 2, 4, 6, 8)
#: A CPU's convolutions pad their buffers to this many channels, so fewer save no memory.
_CHANNEL_BLOCK = 8
MAX_POOLING_COUNT = len(_WIDTH_FACTORS) - 1
#: Standardised values are unchanged up to about this magnitude, and compressed beyond it.
_LINEAR_RANGE = 2.0
#: The slices in a tile. With one slice of context on each side, a sixth of the work is repeated.
_MAX_TILE_SLICES = 10


class VolumeNetwork(SegmentationNetwork):
    def __init__(self, bands: int) -> None:
        super().__init__(bands, axes=3)

    def standardize_images(self, images: Tensor) -> Tensor:
        """Compress air and bone, which are dozens of standard deviations from soft tissue."""
        return super().standardize_images(images).div_(_LINEAR_RANGE).asinh_().mul_(_LINEAR_RANGE)


def _make_block(inputs: int, outputs: int, stride: Size = (1, 1, 1)) -> nn.Sequential:
    conv = nn.Conv3d(inputs, outputs, 3, stride, padding=1, bias=False)  # type: ignore[arg-type]
    return nn.Sequential(conv, nn.BatchNorm3d(outputs), nn.ReLU(inplace=True))


class UNet3d(VolumeNetwork):
    """Skips are added, and the finest level, where a layer costs most, has only two.

    Batch norm, unlike the usual instance norm, makes a tile's logits independent of its extent.
    """

    #: Tiles are cross-faded over all of this context.
    tile_context = (16, 16, 16)

    def __init__(
        self,
        bands: int,
        classes: int,
        *,
        width: int,
        poolings: Sequence[Sequence[int]],
    ) -> None:
        """`poolings` has the stride along each axis from each level to the next."""
        super().__init__(bands)
        self.poolings = [tuple(strides) for strides in poolings]
        self.size_multiple = tuple(
            2 ** sum(strides[axis] == 2 for strides in poolings) for axis in range(3)
        )
        # Five float32 maps of the finest level are alive at once.
        self.bytes_per_pixel = 20 * max(width, _CHANNEL_BLOCK) + 16 * bands
        widths = [factor * width for factor in _WIDTH_FACTORS[: len(poolings) + 1]]
        self.stem = _make_block(bands, width)
        self.down = nn.ModuleList(
            nn.Sequential(_make_block(finer, coarser, strides), _make_block(coarser, coarser))
            for finer, coarser, strides in zip(widths, widths[1:], self.poolings)
        )
        self.up = nn.ModuleList(map(_make_block, widths[1:], widths))
        self.last = _make_block(width, width)
        # A 1x1x1 convolution may leave the channels-last layout, which slows the layers before it.
        self.head = nn.Linear(width, classes)

    def get_head_modules(self) -> list[nn.Module]:
        return [self.head]

    def compute_logits(self, images: Tensor) -> Tensor:
        features = self.stem(images)
        skips = []
        for stage in self.down:
            skips.append(features)
            features = stage(features)
        for block, strides in zip(self.up[::-1], self.poolings[::-1]):
            features = functional.interpolate(block(features), scale_factor=strides)
            features = features.add_(skips.pop())
        return self.head(self.last(features).movedim(1, -1)).movedim(-1, 1)


class SliceUNet(VolumeNetwork):
    """A slice and its two neighbours are the three colours that a pretrained encoder expects."""

    def __init__(
        self,
        bands: int,
        classes: int,
        *,
        pretrained: Pretrained,
        encoder: str,
        frozen: int,
        width: int,
        output_stride: int,
        axis: int,
    ) -> None:
        """The slices lie along `axis`."""
        super().__init__(bands)
        self.axis = axis
        self.flat = UNet(
            3 * bands,
            classes,
            pretrained=pretrained,
            encoder=encoder,
            frozen=frozen,
            width=width,
            output_stride=output_stride,
        )
        multiple = list(self.flat.size_multiples)
        multiple.insert(axis, 1)
        self.size_multiple = tuple(multiple)
        self.bytes_per_pixel = self.flat.bytes_per_pixel + 32 * bands
        self.tile_context = tuple(1 if index == axis else DEFAULT_CONTEXT for index in range(3))
        self.max_tile_size = tuple(
            _MAX_TILE_SLICES if index == axis else None for index in range(3)
        )

    def get_encoder_modules(self) -> list[nn.Module]:
        return self.flat.get_encoder_modules()

    def get_head_modules(self) -> list[nn.Module]:
        return self.flat.get_head_modules()

    def compute_logits(self, images: Tensor) -> Tensor:
        slices = images.movedim(2 + self.axis, 1)  # (n, slices, bands, height, width)
        extended = torch.cat([slices[:, :1], slices, slices[:, -1:]], dim=1)
        triples = torch.cat([extended[:, :-2], slices, extended[:, 2:]], dim=2)
        logits = self.flat.compute_logits(to_memory_format(triples.flatten(0, 1)))
        return logits.unflatten(0, slices.shape[:2]).movedim(1, 2 + self.axis)
