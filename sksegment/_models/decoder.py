"""A lightweight decoder with additive skip connections."""

from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from sksegment._models.encoders import Encoder
from sksegment._models.layers import make_conv_block


def _make_detail_branch(band_count: int, width: int, stride: int) -> nn.Sequential:
    """Return convolutions that halve the resolution down to `stride`, and one that keeps it."""
    halving_count = stride.bit_length() - 1
    widths = [band_count, *(max(1, width >> level) for level in range(halving_count)[::-1])]
    blocks = [make_conv_block(*pair, kernel_size=4, stride=2) for pair in pairwise(widths)]
    return nn.Sequential(*blocks, make_conv_block(widths[-1], width))


class SkipDecoder(nn.Module):
    """Adds each feature map to the upsampled coarser level. Returns all levels, coarsest first.

    `widths` maps strides to channel counts. Its smallest stride is that of the last level.
    """

    def __init__(self, encoder: Encoder, band_count: int, widths: dict[int, int]) -> None:
        super().__init__()
        encoder.check_aligned()
        min_stride = min(widths)
        max_stride = max(*encoder.strides, min_stride)
        level_count = (max_stride // min_stride).bit_length()
        self.strides = [max_stride >> level for level in range(level_count)]
        input_widths = [widths[min(stride, max(widths))] for stride in self.strides]
        # Each level outputs the channel count of the next level, to which it is added.
        self.widths = [*input_widths[1:], input_widths[-1]]
        #: The index of the encoder's feature map for each level. None selects the input image.
        self.feature_indices: list[int | None] = []
        self.skips = nn.ModuleList()
        for stride, width in zip(self.strides, input_widths):
            if stride in encoder.strides:
                index = encoder.strides.index(stride)
                skip = make_conv_block(encoder.channels[index], width, kernel_size=1)
            elif encoder.needs_detail_branch:
                index = None
                skip = _make_detail_branch(band_count, width, stride)
            else:
                index = None
                skip = make_conv_block(band_count, width, kernel_size=stride + 2, stride=stride)
            self.feature_indices.append(index)
            self.skips.append(skip)
        self.blocks = nn.ModuleList(map(make_conv_block, input_widths, self.widths))

    def forward(self, images: Tensor, features: list[Tensor]) -> list[Tensor]:
        levels: list[Tensor] = []
        for index, skip, block in zip(self.feature_indices, self.skips, self.blocks):
            merged = skip(images if index is None else features[index])
            if levels:
                merged = functional.interpolate(levels[-1], scale_factor=2.0).add_(merged)
            levels.append(block(merged))
        return levels
