"""The `preset` parameter, and the "auto" values that follow from it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sksegment._base.estimator import BaseImageEstimator
from sksegment._base.parameters import DEFAULT_ENCODER, DOCS
from sksegment._base.task import Task, TaskDefaults
from sksegment._devices.config import DeviceConfig
from sksegment._models.registry import Architecture
from sksegment._models.timm_models import check_model_name
from sksegment._models.transformer import DEFAULT_TRANSFORMER, is_transformer
from sksegment._utils.params import Constraint, InvalidParameterError, is_int, param

TOKEN_SIZE = Constraint("an int from 2 to 64", lambda value: is_int(value) and 2 <= value <= 64)

#: A GPU affords twice as many tokens for the same image.
_GPU_TOKEN_SIZE_FACTOR = 0.7
#: Smaller tokens magnify single pixels, and larger ones discard what the encoder can resolve.
_TOKEN_SIZE_RANGE = (4, 14)
#: The side of a patch in tokens. A transformer that trains on fewer sees too little context.
_CPU_PATCH_TOKENS = 19
_GPU_PATCH_TOKENS = 40
#: A step on a GPU is bound by its kernel count up to about this many tokens.
_CPU_BATCH_TOKENS = 1100
_GPU_BATCH_TOKENS = 12_000
_MAX_BATCH_SIZE = 16
#: Convolutional networks get this multiple of the batch on a GPU.
_GPU_BATCH_FACTOR = 2
_STEP_FACTOR = 2
_WIDTH_FACTOR = 2

PRESET_DOCS = {
    "preset": """
        preset : {"fast", "accurate"}, default="fast"
            What the "auto" parameters are resolved for. "accurate" trains a larger network for
            longer, with more augmentation and weight averaging. On CUDA, it also takes smaller
            tokens, and larger patches and batches.
    """,
    "token_size": """
        token_size : "auto" or int, default="auto"
            For a plain vision transformer as the `encoder`, the side of the square of pixels that
            a token covers. The transformer is then fine-tuned. "auto" follows the size of the
            images or objects for "accurate", and keeps the encoder's own strides for "fast".
    """,
} | DOCS


@dataclass(kw_only=True, repr=False, eq=False)
class PresetParameters:
    preset: str = param("fast", "fast", "accurate", added=True)


@dataclass(kw_only=True, repr=False, eq=False)
class TokenParameters(PresetParameters):
    token_size: int | str = param("auto", "auto", TOKEN_SIZE, added=True)


@dataclass(frozen=True, kw_only=True)
class Preset:
    """The default instance changes nothing, which is "fast"."""

    is_accurate: bool = False
    is_gpu: bool = False
    #: None if the encoder keeps its own strides.
    token_size: int | str | None = None

    def resolve_token_size(self, cpu_size: float) -> int | None:
        """`cpu_size` is the size that the task's data suggests for a CPU."""
        if self.token_size != "auto":
            return None if self.token_size is None else int(self.token_size)
        size = cpu_size * (_GPU_TOKEN_SIZE_FACTOR if self.is_gpu else 1)
        return round(float(np.clip(size, *_TOKEN_SIZE_RANGE)))

    def choose_patch_side(self, side: float, token_size: int | None) -> float:
        """Return `side`, or more if a transformer would see too few tokens."""
        if token_size is None:
            return side
        return max(side, token_size * (_GPU_PATCH_TOKENS if self.is_gpu else _CPU_PATCH_TOKENS))

    def scale_batch_size(self, batch_size: int) -> int:
        """Return the batch size of a convolutional network."""
        return batch_size * (_GPU_BATCH_FACTOR if self.is_gpu else 1)

    def adjust_defaults(self, defaults: TaskDefaults, token_size: int | None) -> TaskDefaults:
        batch_size = self.scale_batch_size(defaults.batch_size)
        if token_size is not None:
            patch_tokens = math.prod(defaults.input_size) / token_size**2
            batch_tokens = _GPU_BATCH_TOKENS if self.is_gpu else _CPU_BATCH_TOKENS
            batch_size = int(np.clip(round(batch_tokens / patch_tokens), 2, _MAX_BATCH_SIZE))
        return replace(
            defaults,
            batch_size=batch_size,
            step_count=defaults.step_count * (_STEP_FACTOR if self.is_accurate else 1),
            average_weights=self.is_accurate,
        )


def resolve_width(params: PresetParameters, width: int | str, fast_width: int) -> int:
    if width != "auto":
        return int(width)
    return fast_width * (_WIDTH_FACTOR if params.preset == "accurate" else 1)


def resolve_encoder(params: TokenParameters, encoder: str) -> str:
    """A transformer that is not pretrained learns too little from a few hundred images."""
    if encoder != "auto":
        return encoder
    is_pretrained = getattr(params, "pretrained", False) is True
    needs_transformer = params.token_size != "auto" or (
        params.preset == "accurate" and is_pretrained
    )
    return DEFAULT_TRANSFORMER if needs_transformer else DEFAULT_ENCODER


def resolve_preset(
    estimator: BaseImageEstimator, encoder: str | None, previous: BaseImageEstimator | None
) -> Preset:
    """`encoder` is the resolved name, or None for a network that takes no `token_size`."""
    assert isinstance(estimator, PresetParameters)
    is_accurate = estimator.preset == "accurate"
    token_size = getattr(estimator, "token_size", "auto")
    takes_tokens = encoder is not None and is_transformer(encoder)
    if token_size != "auto" and not takes_tokens:
        if encoder is not None:
            check_model_name(encoder)
        raise InvalidParameterError(
            f"token_size={token_size!r} needs the default network with a plain vision transformer "
            f"as its encoder, such as {DEFAULT_TRANSFORMER!r}. Leave token_size at 'auto'."
        )
    if token_size == "auto" and previous is not None:
        token_size = previous.architecture_.get("token_size")
    elif token_size == "auto" and not (is_accurate and takes_tokens):
        token_size = None
    device = DeviceConfig.from_params(estimator.device, estimator.precision, strict=False).device
    return Preset(
        is_accurate=is_accurate, is_gpu=is_accurate and device.type == "cuda", token_size=token_size
    )


def get_token_options(
    estimator: BaseImageEstimator, encoder: str | None, task: Task[Any] | None
) -> Architecture:
    """Return the architecture's "token_size", if it has one. `task` is None before `fit`."""
    if task is None:
        preset = resolve_preset(estimator, encoder, None)
        token_size = preset.resolve_token_size(_TOKEN_SIZE_RANGE[1])
    else:
        token_size = task.encoder_token_size
    return {} if token_size is None else {"token_size": token_size}
