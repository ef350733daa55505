"""A plain vision transformer, such as DINOv2, as a trainable encoder with a chosen token size."""

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from sksegment._devices.memory_format import to_memory_format
from sksegment._models.encoders import Encoder
from sksegment._models.layers import upsample_logits
from sksegment._utils.types import Pretrained

DEFAULT_TRANSFORMER = "vit_small_patch14_dinov2.lvd142m"

#: The timm modules whose models have one token grid and a list of `blocks`.
_TRANSFORMER_MODULES = ["vision_transformer", "eva"]
#: The blocks that the decoder reads, as fractions of the depth. Earlier ones localize better.
_OUTPUT_DEPTHS = (0.5, 0.75, 1.0)
#: The first blocks suit any image, and freezing them saves a fifth of a step.
_FROZEN_DEPTH = 1 / 3
#: The last block's learning rate relative to the decoder's, and the decay for each earlier block.
_LR_MULTIPLIER = 0.03
_LAYER_DECAY = 0.9
#: Attention is quadratic in the token count, and at this count takes two thirds of the time.
_MAX_WINDOW_TOKENS = 4096
#: A window's context is this many tokens.
_CONTEXT_TOKENS = 6
#: The activations of one token in one block, and the outputs, relative to its channel count.
_BYTES_PER_TOKEN_CHANNEL = 100
#: Smaller tokens would lose detail in a feature map of stride 8.
_MIN_STRIDE_8_TOKEN_SIZE = 7


def is_transformer(name: str) -> bool:
    """Return whether the timm model `name` can take any `token_size`."""
    return timm.is_model(name) and timm.models.is_model_in_modules(name, _TRANSFORMER_MODULES)


def resize_to_token_grid(
    images: Tensor, token_size: int, patch_size: int
) -> tuple[Tensor, list[int]]:
    """Return `images` resized so that `token_size` pixels fill a patch, and the token grid."""
    grid = [(side + token_size // 2) // token_size for side in images.shape[2:]]
    size = [side * patch_size for side in grid]
    is_downsampled = patch_size < token_size
    return functional.interpolate(images, size, mode="bilinear", antialias=is_downsampled), grid


def normalize_tokens(features: Tensor) -> Tensor:
    """Give each position of a feature map zero mean and unit variance, which also fits float16."""
    tokens = features.float().movedim(1, -1)
    return functional.layer_norm(tokens, tokens.shape[-1:]).movedim(-1, 1)


class TransformerEncoder(Encoder):
    """Returns several blocks' tokens at a fine stride, and the last block's at twice that stride.

    Tokens have no detail below their size, so a decoder adds it from the image.
    """

    needs_detail_branch = True

    def __init__(
        self,
        name: str,
        band_count: int,
        pretrained: Pretrained,
        frozen_stride: int,
        token_size: int,
    ) -> None:
        """A `frozen_stride` of 4 freezes the first blocks, and one of 32 or more freezes all."""
        nn.Module.__init__(self)
        self._load_model(name, band_count, pretrained)
        transformer = self.model.get_submodule("model")
        depth = len(transformer.get_submodule("blocks"))  # type: ignore[arg-type]
        indices = sorted({max(0, round(fraction * depth) - 1) for fraction in _OUTPUT_DEPTHS})
        self.model.out_indices = indices  # type: ignore[assignment]
        self.token_size = token_size
        self._patch_size = self.model.feature_info.reduction()[-1]  # type: ignore[union-attr, operator]
        width = self.model.feature_info.channels()[-1]  # type: ignore[union-attr, operator]
        fine_stride = 8 if token_size >= _MIN_STRIDE_8_TOKEN_SIZE else 4
        self.strides = self.native_strides = [fine_stride, 2 * fine_stride]
        self.channels = [len(indices) * width, width]
        self.size_multiple = 32
        self.bytes_per_pixel = _BYTES_PER_TOKEN_CHANNEL * width // min(token_size, fine_stride) ** 2
        self.max_window_pixels = _MAX_WINDOW_TOKENS * token_size**2
        self.context = _CONTEXT_TOKENS * token_size
        # A few channels are far larger than the others, and would dominate the decoder's input.
        self.channel_norm = nn.BatchNorm2d(self.channels[0], affine=False)
        self._freeze_blocks(frozen_stride, depth)

    def _get_block_indices(self) -> dict[nn.Parameter, int]:
        """Return the index of each parameter's block, from 1. The embeddings have index 0."""
        block_indices = dict.fromkeys(self.model.parameters(), 0)
        for index, block in enumerate(self.model.get_submodule("model.blocks").children(), 1):
            block_indices |= dict.fromkeys(block.parameters(), index)
        return block_indices

    def _freeze_blocks(self, frozen_stride: int, depth: int) -> None:
        frozen_count = depth if frozen_stride >= self.size_multiple else int(_FROZEN_DEPTH * depth)
        for parameter, index in self._get_block_indices().items():
            parameter.requires_grad_(not frozen_stride or index > frozen_count)
        # Its gradient would pass through a bicubic resampling, which is slow on every device.
        if (positions := self.model.get_submodule("model").pos_embed) is not None:
            positions.requires_grad_(False)

    def get_lr_multipliers(self) -> dict[nn.Parameter, float]:
        block_indices = self._get_block_indices()
        depth = max(block_indices.values())
        multipliers = {
            parameter: _LR_MULTIPLIER * _LAYER_DECAY ** (depth - index)
            for parameter, index in block_indices.items()
        }
        if self._band_count not in (1, 3):  # the filters of these bands are not pretrained
            patch_embedding = self.model.get_submodule("model.patch_embed")
            multipliers |= dict.fromkeys(patch_embedding.parameters(), _LR_MULTIPLIER)
        return multipliers

    def forward(self, images: Tensor) -> list[Tensor]:
        resized, _ = resize_to_token_grid(
            self._apply_input_scale(images), self.token_size, self._patch_size
        )
        tokens = torch.cat(list(map(normalize_tokens, self.model(resized))), dim=1)
        tokens = self.channel_norm(to_memory_format(tokens))
        return [
            to_memory_format(
                upsample_logits(tokens[:, -width:], [side // stride for side in images.shape[2:]])
            )
            for width, stride in zip(self.channels, self.strides)
        ]


def create_encoder(
    name: str, band_count: int, pretrained: Pretrained, frozen_stride: int, token_size: int | None
) -> Encoder:
    """Without a `token_size`, the model keeps its own strides."""
    if token_size is None:
        return Encoder(name, band_count, pretrained, frozen_stride)
    return TransformerEncoder(name, band_count, pretrained, frozen_stride, token_size)
