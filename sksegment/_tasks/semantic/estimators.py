"""The public segmenters."""

from dataclasses import dataclass, field
from typing import Self

from torch import Tensor, nn

from sksegment._base.parameters import (
    DEFAULT_ENCODER,
    NAME,
    EncoderParameters,
    resolve_frozen_stride,
    uses_pretrained_encoder,
)
from sksegment._base.presets import (
    TokenParameters,
    get_token_options,
    resolve_encoder,
    resolve_preset,
    resolve_width,
)
from sksegment._base.task import TrainingData
from sksegment._models.layers import SegmentationNetwork
from sksegment._models.registry import Architecture, ModelSpec, register_models
from sksegment._models.unet import UNET_WIDTH, UNet
from sksegment._models.user_modules import (
    ModuleLike,
    copy_user_module,
    extract_class_logits,
    find_output_layers,
)
from sksegment._tasks.semantic.base import (
    SEGMENTER_DOCS,
    NetworkSegmenter,
    get_mask_options,
    resolve_masks,
)
from sksegment._tasks.semantic.frozen_task import FrozenEncoderTask
from sksegment._tasks.semantic.segnet import FCN, SegNet
from sksegment._tasks.semantic.task import MaskTask
from sksegment._utils.params import (
    CALLABLE,
    POSITIVE_INT,
    Constraint,
    fill_docstring,
    is_int,
    param,
)
from sksegment._utils.types import TargetLike

#: Up to this side, full resolution is cheap, and objects are only a few coarse cells wide.
MAX_FULL_RESOLUTION_SIDE = 96

_DEPTH = Constraint("an int from 1 to 6", lambda value: is_int(value) and 1 <= value <= 6)
_STRIDE = Constraint("1, 2 or 4", lambda value: is_int(value) and value in (1, 2, 4))


@fill_docstring(SEGMENTER_DOCS)
@dataclass(kw_only=True, repr=False, eq=False)
class SegNetSegmenter(EncoderParameters, NetworkSegmenter):
    """SegNet: a VGG encoder, and a decoder that unpools with the encoder's pooling indices.

    Parameters
    ----------
    encoder : {"vgg16", "vgg19", "basic"}, default="vgg16"
        "basic" has two 64-channel convolutions a stage, and always trains from scratch.
    decoder : {"slim", "mirror"}, default="slim"
        "mirror" is the published network. "slim" has one narrow convolution a stage, also takes
        each stage's pooled features, and sums class logits over stages; it converges far sooner.
    depth : int, default=3
        The stages of the "basic" encoder.
    {pretrained}
    {segmentation}
    {training}

    {attributes}

    Examples
    --------
    >>> from sksegment import SegNetSegmenter
    >>> from sksegment.datasets import make_shapes
    >>> X, Y = make_shapes(8, size=32, random_state=0)
    >>> SegNetSegmenter(encoder="basic", max_epochs=2).fit(X, Y).predict(X).shape
    (8, 32, 32)
    """

    encoder: str = param("vgg16", "vgg16", "vgg19", "basic")
    decoder: str = param("slim", "slim", "mirror")
    depth: int = param(3, _DEPTH)

    def _create_task(self, data: TrainingData, y: TargetLike, previous: Self | None) -> MaskTask:
        is_frozen = self.decoder == "slim" and self.freeze_encoder
        if not (is_frozen and uses_pretrained_encoder(self, self.encoder)):
            return super()._create_task(data, y, previous)
        return FrozenEncoderTask(
            data,
            resolve_masks(self, data, y, previous),
            get_mask_options(self),
        )

    def _resolve_architecture(self, task: MaskTask | None) -> Architecture:
        is_slim = self.decoder == "slim"
        return {
            "network": "segnet",
            "encoder": self.encoder,
            "decoder": self.decoder,
            "depth": int(self.depth) if self.encoder == "basic" else 5,
            "frozen": resolve_frozen_stride(
                self, self.encoder, self.n_bands_in_, 32 if is_slim else 0
            ),
            # VGG's weights were trained without batch norm, which only helps while they change.
            "normalised": not (is_slim and uses_pretrained_encoder(self, self.encoder)),
        }


@fill_docstring(SEGMENTER_DOCS)
@dataclass(kw_only=True, repr=False, eq=False)
class UNetSegmenter(TokenParameters, EncoderParameters, NetworkSegmenter):
    """A timm encoder with a light decoder: the most accurate segmenter for its training time.

    Parameters
    ----------
    {preset}
    encoder : str, default="auto"
        A timm model that gives feature maps. "auto" is "convnext_atto.d2_in1k", or
        "vit_small_patch14_dinov2.lvd142m" for "accurate" with ``pretrained=True``.
    {token_size}
    width : "auto" or int, default="auto"
        The decoder's channels at stride 8. Coarser levels have more, and finer ones fewer. "auto"
        is 64, or 128 for "accurate".
    output_stride : "auto", 1, 2 or 4, default="auto"
        How much coarser than the image the decoder's last level is. "auto" goes to full
        resolution for small images and for masks that are dense with borders.
    {pretrained}
    {segmentation}
    {training}

    {attributes}

    Examples
    --------
    >>> from sksegment import UNetSegmenter
    >>> from sksegment.datasets import make_shapes
    >>> X, Y = make_shapes(8, size=32, random_state=0)
    >>> UNetSegmenter(pretrained=False, max_epochs=2).fit(X, Y).predict_proba(X).shape
    (8, 32, 32, 4)
    """

    encoder: str = param("auto", "auto", NAME, auto_hashed_as=DEFAULT_ENCODER)
    width: int | str = param("auto", "auto", POSITIVE_INT, auto_hashed_as=UNET_WIDTH)
    output_stride: int | str = param("auto", "auto", _STRIDE)

    def _create_task(self, data: TrainingData, y: TargetLike, previous: Self | None) -> MaskTask:
        preset = resolve_preset(self, resolve_encoder(self, self.encoder), previous)
        masks = resolve_masks(self, data, y, previous)
        return MaskTask(data, masks, get_mask_options(self, preset))

    def _resolve_architecture(self, task: MaskTask | None) -> Architecture:
        stride = self.output_stride
        if stride == "auto":
            is_small = max(self.input_size_) <= MAX_FULL_RESOLUTION_SIDE
            stride = 1 if is_small or (task is not None and task.needs_full_resolution) else 4
        encoder = resolve_encoder(self, self.encoder)
        return {
            "network": "unet",
            "encoder": encoder,
            "width": resolve_width(self, self.width, UNET_WIDTH),
            "output_stride": int(stride),
            # The first stage's gradients cost the most, and its edge filters suit any image.
            "frozen": resolve_frozen_stride(self, encoder, self.n_bands_in_, 4),
            **get_token_options(self, encoder, task),
        }


@fill_docstring(SEGMENTER_DOCS)
@dataclass(kw_only=True, repr=False, eq=False)
class FCNSegmenter(EncoderParameters, NetworkSegmenter):
    """VGG down to stride 8, then three times a 64-channel convolution and 2x upsampling.

    Parameters
    ----------
    encoder : {"vgg16", "vgg19"}, default="vgg16"
        The network whose first three blocks are used.
    {pretrained}
    {segmentation}
    {training}

    {attributes}

    Examples
    --------
    >>> from sksegment import FCNSegmenter
    >>> from sksegment.datasets import make_shapes
    >>> X, Y = make_shapes(8, size=32, random_state=0)
    >>> FCNSegmenter(pretrained=False, max_epochs=1).fit(X, Y).classes_.tolist()
    [0, 1, 2, 3]
    """

    encoder: str = param("vgg16", "vgg16", "vgg19")

    def _resolve_architecture(self, task: MaskTask | None) -> Architecture:
        return {
            "network": "fcn",
            "encoder": self.encoder,
            "frozen": resolve_frozen_stride(self, self.encoder, self.n_bands_in_, 32),
        }


@fill_docstring(SEGMENTER_DOCS)
@dataclass(kw_only=True, repr=False, eq=False)
class TorchSegmenter(NetworkSegmenter):
    """Your own network as a segmenter. It is copied, so your weights are never changed.

    Parameters
    ----------
    module : torch.nn.Module or callable
        A network, or a function of ``(n_channels, n_classes)`` that builds one. It takes
        standardised (n, channels, height, width) images whose sides are multiples of 32, and gives
        a logit for each class at any resolution: a tensor, or a dict with "out". For two exclusive
        classes, one logit is enough.
    {segmentation}
    {training}

    {attributes}

    Examples
    --------
    >>> from torch import nn
    >>> from sksegment import TorchSegmenter
    >>> from sksegment.datasets import make_shapes
    >>> def network(n_channels, n_classes):
    ...     return nn.Conv2d(n_channels, n_classes, 3, padding=1)
    >>> X, Y = make_shapes(8, size=32, random_state=0)
    >>> TorchSegmenter(network, max_epochs=2).fit(X, Y).predict(X).shape
    (8, 32, 32)
    """

    module: ModuleLike | None = field(
        default=None, kw_only=False, metadata={"allowed": (CALLABLE,)}
    )

    def _resolve_architecture(self, task: MaskTask | None) -> Architecture:
        return {"network": "module"} | ({"multilabel": True} if self.multilabel else {})


class _UserNetwork(SegmentationNetwork):
    is_builtin = False
    multilabel = False  # for a network that an earlier release pickled

    def __init__(
        self, n_bands: int, n_classes: int, *, module: ModuleLike, multilabel: bool = False
    ) -> None:
        super().__init__(n_bands)
        self.module = copy_user_module(module, n_bands, n_classes)
        self.n_classes = n_classes
        self.multilabel = multilabel

    def get_head_modules(self) -> list[nn.Module]:
        return find_output_layers(self.module, self.n_classes)

    def compute_logits(self, images: Tensor) -> Tensor:
        output = self.module(images)
        return extract_class_logits(output, self.n_classes, ("height", "width"), self.multilabel)


register_models(
    "semantic",
    {
        "segnet": ModelSpec(constructor=SegNet, inferred_options=("normalised",)),
        "unet": ModelSpec(constructor=UNet, inferred_options=("output_stride",)),
        "fcn": ModelSpec(constructor=FCN),
        "module": ModelSpec(
            constructor=_UserNetwork, config_arguments=("module",), needs_training_size=True
        ),
    },
)
