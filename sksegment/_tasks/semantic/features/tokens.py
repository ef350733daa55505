"""A frozen encoder that maps an image to a grid of tokens, one per square of pixels."""

import copy
import time
from functools import lru_cache
from typing import Self

import numpy as np
import timm
import torch
from torch import Tensor
from torch.nn import functional

from sksegment._devices.config import CPU, DeviceConfig
from sksegment._devices.memory_format import move_module
from sksegment._io.scaling import Scaling
from sksegment._models.encoders import Encoder
from sksegment._models.layers import Network, upsample_logits
from sksegment._models.timm_models import check_model_name
from sksegment._models.transformer import (
    DEFAULT_TRANSFORMER,
    normalize_tokens,
    resize_to_token_grid,
)
from sksegment._models.weights import find_weights
from sksegment._utils.types import Pretrained

DEFAULT_TOKEN_ENCODER = DEFAULT_TRANSFORMER
#: The feature map nearest to this stride defines the token grid. The others are resized to it.
_GRID_STRIDE = 16
_FINEST_STRIDE = 8
#: The typical range of a photograph from black to white, in standard deviations.
_RANGE_IN_STDS = 4
#: A typical side of the token grid. Attention makes the throughput depend on it.
_BENCHMARK_GRID_SIDE = 32


class TokenEncoder(Network):
    """Returns (n, channels, rows, columns) tokens. `mean` is mid-grey, and `std` the value range.

    Nothing in it depends on labels, so fits on the same images can share its output.
    """

    size_multiple: int
    color_mean: Tensor
    color_std: Tensor

    def __init__(self, bands: int, name: str, pretrained: Pretrained, token_size: int) -> None:
        super().__init__(bands)
        self.encoder = _get_frozen_encoder(name, pretrained)
        self.token_size = token_size
        strides = self.encoder.strides
        self.grid_level = min(range(len(strides)), key=lambda i: abs(strides[i] - _GRID_STRIDE))
        min_stride = min(_FINEST_STRIDE, strides[self.grid_level])
        self.levels = [index for index, stride in enumerate(strides) if stride >= min_stride]
        self.channels = sum(self.encoder.channels[index] for index in self.levels)
        # At least two tokens, so that the strides of the head's feature maps divide it.
        self.size_multiple = token_size * max(
            2, self.encoder.size_multiple // strides[self.grid_level]
        )
        config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        self.register_buffer("color_mean", torch.tensor(config.mean).view(-1, 1, 1))
        self.register_buffer("color_std", torch.tensor(config.std).view(-1, 1, 1))

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def set_intensity_range(self, scaling: Scaling) -> None:
        mid_grey, value_range = _choose_intensity_range(scaling)
        self.mean.view(-1).copy_(torch.from_numpy(mid_grey))
        self.std.view(-1).copy_(torch.from_numpy(value_range))

    def forward(self, images: Tensor) -> Tensor:
        colors = (
            reduce_bands(pad_by_replication(self.standardize_images(images), self.size_multiple))
            + 0.5
        )
        colors = (colors - self.color_mean) / self.color_std
        native_token_size = self.encoder.native_strides[self.grid_level]
        colors, grid = resize_to_token_grid(colors, self.token_size, native_token_size)
        feature_maps = self.encoder.extract_native_features(colors)
        resized = (upsample_logits(feature_maps[level].float(), grid) for level in self.levels)
        return torch.cat(list(map(normalize_tokens, resized)), dim=1)


def pad_by_replication(images: Tensor, multiple: int) -> Tensor:
    """Pad the bottom and right to a `multiple`. Constant padding would add an edge."""
    bottom, right = (
        (side + multiple - 1) // multiple * multiple - side for side in images.shape[2:]
    )
    return functional.pad(images, (0, right, 0, bottom), mode="replicate")


def reduce_bands(images: Tensor) -> Tensor:
    """Keep one or three bands. Average any other count into its first, middle and last third."""
    bands = images.shape[1]
    if bands in (1, 3):
        return images
    thirds = [slice(third * bands // 3, -(-(third + 1) * bands // 3)) for third in range(3)]
    return torch.stack([images[:, third].mean(1) for third in thirds], dim=1)


def _choose_intensity_range(scaling: Scaling) -> tuple[np.ndarray, np.ndarray]:
    """Return each band's mid-grey value and its range from black to white.

    Both are rounded coarsely, so that most folds of a data set get equal values and share tokens.
    """
    bands = len(scaling.mean)
    if scaling.dtype == "uint8" and bands in (1, 3):
        return np.full(bands, 127.5), np.full(bands, 255.0)
    mean = scaling.mean
    std = scaling.std
    if bands == 3 and std.max() < 2 * std.min() and np.ptp(mean) < 2 * std.min():
        # These may be RGB bands, whose hues would shift under per-band scaling.
        mean = np.full(bands, mean.mean())
        std = np.full(bands, std.mean())
    # The peak makes the rounding independent of the unit, and is equal in most folds.
    peak = scaling.brightest or 1.0
    rounded_std = peak * 2.0 ** np.round(np.log2(std / peak))
    return np.round(mean / rounded_std) * rounded_std, _RANGE_IN_STDS * rounded_std


@torch.no_grad()
def measure_token_rate(name: str, pretrained: Pretrained, config: DeviceConfig) -> float:
    """Return the encoder's throughput on this machine, in tokens per second."""
    with CPU.fork_rng(0):
        encoder = TokenEncoder(1, name, pretrained, token_size=1)
    move_module(encoder, config.device)
    for side in (2, _BENCHMARK_GRID_SIDE):  # the first pass is a warm-up
        start_time = time.monotonic()
        with config.autocast():
            encoder(encoder.make_probe_image((side, side))).cpu()
    return _BENCHMARK_GRID_SIDE**2 / (time.monotonic() - start_time)


def _get_frozen_encoder(name: str, pretrained: Pretrained) -> Encoder:
    if not pretrained:
        return _build_encoder(name, False)
    check_model_name(name)
    mtime_ns = find_weights(name, pretrained).stat().st_mtime_ns
    return copy.deepcopy(_load_encoder(name, pretrained is True or str(pretrained), mtime_ns))


@lru_cache(maxsize=1)
def _load_encoder(name: str, pretrained: Pretrained, mtime_ns: int) -> Encoder:
    """Building takes longer than a refit. `mtime_ns` invalidates the cache if the file changes."""
    return _build_encoder(name, pretrained)


def _build_encoder(name: str, pretrained: Pretrained) -> Encoder:
    encoder = Encoder(name, band_count=3, pretrained=pretrained, frozen_stride=0)
    encoder.check_aligned()
    return encoder.requires_grad_(False).eval()
