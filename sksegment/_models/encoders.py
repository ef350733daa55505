"""An adapter that makes a timm model return feature maps whose strides are powers of two."""

import math
from typing import Any

import timm
import torch
from timm.layers import GELU, LayerNorm, LayerNorm2d, LayerNorm2dFp32, LayerNormFp32
from timm.models._efficientnet_blocks import ConvBnAct
from torch import Tensor, nn
from torch.nn import functional

from sksegment._devices.memory_format import to_memory_format
from sksegment._io.scaling import Scaling
from sksegment._models.input_scale import INPUT_SCALE_BUFFER, compute_input_scale
from sksegment._models.layers import pad_to_multiple
from sksegment._models.timm_models import load_timm_model
from sksegment._utils.types import Pretrained

_PROBE_SIZE = 128
# Inception's unpadded convolutions reduce an image under 75 pixels to zero size.
_MIN_UNALIGNED_SIZE = 96
# On a CPU, layer norm over fewer channels than this takes up to twice as long in bfloat16.
_MIN_BFLOAT16_NORM_WIDTH = 64
_FLOAT32_NORMS = {LayerNorm: LayerNormFp32, LayerNorm2d: LayerNorm2dFp32}


class Encoder(nn.Module):
    """Returns one feature map for each of `strides`. Layers up to stride `frozen` do not train."""

    #: The downsampling factor of each feature map, in increasing order.
    strides: list[int]
    #: The timm model's native strides. If they are not powers of two, `forward` resizes the input.
    native_strides: list[int]
    #: The channel count of each feature map.
    channels: list[int]
    #: The input height and width must be multiples of this value.
    size_multiple: int
    #: Whether each feature map covers the whole image. Unpadded convolutions crop the border.
    is_aligned = True
    #: The gain and the offset of each standardized band. None leaves the bands unchanged.
    input_scale: Tensor | None
    #: Whether the feature maps lack fine detail, which a decoder must then compute from the image.
    needs_detail_branch = False
    #: The memory per pixel that prediction needs beyond that of a small convolutional encoder.
    bytes_per_pixel = 0
    #: For a model with global attention, the pixel limit of an input, and a tile's context.
    max_window_pixels = math.inf
    context: int | None = None

    def __init__(
        self,
        name: str,
        band_count: int,
        pretrained: Pretrained,
        frozen_stride: int,
        drop_last_expansion: bool = True,
    ) -> None:
        super().__init__()
        self._load_model(name, band_count, pretrained)
        if drop_last_expansion:
            _drop_last_expansion(self.model)
        _replace_slow_layers(self.model)
        self._is_nhwc = getattr(self.model, "output_fmt", "NCHW") == "NHWC"
        reductions = self.model.feature_info.reduction()  # type: ignore[union-attr, operator]
        last_index_by_stride = {stride: index for index, stride in enumerate(reductions)}
        self._feature_indices = sorted(last_index_by_stride.values())
        self.native_strides = [reductions[index] for index in self._feature_indices]
        # For a patch size of 14, the input is resized by 14/16, which gives a stride of 16.
        self.strides = [2 ** round(math.log2(reduction)) for reduction in self.native_strides]
        self.size_multiple = max(32, *self.strides)
        with torch.enable_grad():
            features = self._inspect_outputs(band_count)
            if frozen_stride and not features[0].is_meta:
                self._freeze_layers(features, frozen_stride)

    def _load_model(self, name: str, band_count: int, pretrained: Pretrained) -> None:
        self.name = name
        self._band_count = band_count
        self.register_buffer(INPUT_SCALE_BUFFER, None)
        self.model, self._window_size = load_timm_model(name, band_count, pretrained)

    def _inspect_outputs(self, band_count: int) -> list[Tensor]:
        """Set `channels` and `is_aligned` from the features of a zero image, and return them."""
        try:
            features = self.eval()(torch.zeros(1, band_count, _PROBE_SIZE, _PROBE_SIZE))
        except (RuntimeError, AssertionError, ValueError) as error:
            raise ValueError(
                f"The encoder {self.name!r} does not support arbitrary input sizes ({error}). "
                "Choose another encoder."
            ) from error
        self.channels = [feature.shape[1] for feature in features]
        heights = [feature.shape[2] for feature in features]
        self.is_aligned = heights == [_PROBE_SIZE // stride for stride in self.strides]
        return features

    def _freeze_layers(self, features: list[Tensor], max_stride: int) -> None:
        """Freeze the parameters on which the `features` with a stride up to `max_stride` depend."""
        if self.native_strides != self.strides:
            # This patch size indicates a model such as DINOv2, which is designed to stay frozen.
            self.requires_grad_(False)
            return
        for layer in self.modules():
            if _is_large_depthwise_conv(layer):
                layer.requires_grad_(False)
        pairs = zip(features, self.strides)
        outputs = [feature.sum() for feature, stride in pairs if stride <= max_stride]
        if not outputs:
            return
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(outputs, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients):
            parameter.requires_grad_(gradient is None)

    def set_input_scale(self, scaling: Scaling, is_pretrained: bool) -> None:
        """Map bands that `scaling` has standardized to the scale that the weights expect."""
        self.input_scale = compute_input_scale(self.name, self._band_count, scaling, is_pretrained)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """The stored scale applies, whatever timm declares. Weights without one take z-scores."""
        is_stored = prefix + INPUT_SCALE_BUFFER in state_dict
        weight = next(self.parameters())
        self.input_scale = weight.new_empty(2, self._band_count) if is_stored else None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["_buffers"].setdefault(INPUT_SCALE_BUFFER, None)  # absent from older pickles
        super().__setstate__(state)

    def set_drop_path_rate(self, max_rate: float) -> None:
        """Set stochastic depth, rising linearly to `max_rate`, in the blocks that support it."""
        blocks = [block for block in self.model.modules() if hasattr(block, "drop_path")]
        for depth, block in enumerate(blocks):
            block.drop_path = timm.layers.DropPath(max_rate * depth / max(len(blocks) - 1, 1))

    def truncate_transformer(self, depth_fraction: float) -> None:
        """Drop a plain transformer's blocks after `depth_fraction`, and output the last one."""
        transformer = self.model.get_submodule("model")
        blocks = list(transformer.get_submodule("blocks").children())
        depth = max(1, round(depth_fraction * len(blocks)))
        transformer.blocks = nn.Sequential(*blocks[:depth])
        self.model.out_indices = [depth - 1]  # type: ignore[assignment]
        self._feature_indices = [0]

    def check_aligned(self) -> None:
        if not self.is_aligned:
            raise ValueError(
                f"The encoder {self.name!r} has convolutions without padding, so its feature maps "
                "are cropped and not aligned with the image. Choose another encoder, such as "
                "'resnet18' or 'convnext_atto'."
            )

    def get_lr_multipliers(self) -> dict[nn.Parameter, float]:
        """Return the fraction of the automatic learning rate for parameters that have their own."""
        return {}

    def _apply_input_scale(self, images: Tensor) -> Tensor:
        if self.input_scale is None:
            return images
        gains, offsets = self.input_scale[:, :, None, None]
        return to_memory_format(images * gains + offsets)

    def forward(self, images: Tensor) -> list[Tensor]:
        images = self._apply_input_scale(images)
        if self.native_strides != self.strides:
            size = [
                length // self.strides[0] * self.native_strides[0] for length in images.shape[2:]
            ]
            images = functional.interpolate(images, size, mode="bilinear")
        return self.extract_native_features(images)

    def extract_native_features(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps at the native `native_strides`, without resizing `images`."""
        height, width = images.shape[2:]
        if not self.is_aligned and min(height, width) < _MIN_UNALIGNED_SIZE:
            images = pad_to_multiple(images, _MIN_UNALIGNED_SIZE)
        if self._window_size is None:
            return self._run_model(images)
        features = self._run_in_windows(images, self._window_size)
        return [
            to_memory_format(feature[:, :, : height // reduction, : width // reduction])
            for feature, reduction in zip(features, self.native_strides)
        ]

    def _run_model(self, images: Tensor) -> list[Tensor]:
        try:
            outputs = self.model(images)
        except RuntimeError:
            if not images.is_meta:
                raise
            return self._make_declared_features(images)
        features = [outputs[index] for index in self._feature_indices]
        if self._is_nhwc:
            features = [feature.permute(0, 3, 1, 2) for feature in features]
        return list(map(to_memory_format, features))

    def _make_declared_features(self, images: Tensor) -> list[Tensor]:
        """Return timm's declared shapes, for a model that reads values, which meta tensors lack."""
        channels = self.model.feature_info.channels()  # type: ignore[union-attr, operator]
        batch_size, _, height, width = images.shape
        return [
            images.new_empty(batch_size, channels[index], height // stride, width // stride)
            for index, stride in zip(self._feature_indices, self.native_strides)
        ]

    def _run_in_windows(self, images: Tensor, size: int) -> list[Tensor]:
        """Run a model with the fixed input `size` on square windows, and stitch its outputs."""
        images = pad_to_multiple(images, size)
        batch_size, band_count, height, width = images.shape
        row_count = height // size
        column_count = width // size
        windows = images.reshape(batch_size, band_count, row_count, size, column_count, size)
        stitched = []
        for feature in self._run_model(windows.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)):
            tiles = feature.unflatten(0, (batch_size, row_count, column_count))
            stitched.append(tiles.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3))
        return stitched


class _ChannelsLastGELU(nn.Module):
    """GELU on the channels-last view: on a CPU, only contiguous input gets the fast kernel."""

    def forward(self, features: Tensor) -> Tensor:
        if features.ndim != 4 or features.is_contiguous():
            return functional.gelu(features)
        return functional.gelu(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _replace_slow_layers(model: nn.Module) -> None:
    """Replace layers with equivalent ones that are faster on a CPU."""
    for path, layer in list(model.named_modules()):
        if isinstance(layer, GELU) or (isinstance(layer, nn.GELU) and layer.approximate == "none"):
            model.set_submodule(path, _ChannelsLastGELU())
        elif type(layer) in _FLOAT32_NORMS and layer.normalized_shape[0] < _MIN_BFLOAT16_NORM_WIDTH:
            norm = _FLOAT32_NORMS[type(layer)](layer.normalized_shape[0], layer.eps)
            norm.weight = layer.weight
            norm.bias = layer.bias
            model.set_submodule(path, norm)


def _drop_last_expansion(model: nn.Module) -> None:
    """Remove the final wide convolution of a MobileNet, which only its classifier needs."""
    stages = getattr(model, "blocks", None)
    if not isinstance(stages, nn.Sequential) or not isinstance(stages[-1], nn.Sequential):
        return
    if isinstance(stages[-1][0], ConvBnAct):
        stages[-1] = nn.Identity()


def _is_large_depthwise_conv(layer: nn.Module) -> bool:
    """The weight gradient of such a layer costs 20 forward passes and barely improves accuracy."""
    if not isinstance(layer, nn.Conv2d):
        return False
    return layer.groups == layer.in_channels > 1 and layer.kernel_size[0] >= 7
