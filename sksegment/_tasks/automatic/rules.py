"""The rules that rank the methods for a data set and a budget."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sksegment._devices.config import DeviceConfig
from sksegment._devices.distributed import DistributedContext
from sksegment._tasks.automatic.statistics import DatasetStatistics
from sksegment._tasks.semantic.estimators import MAX_FULL_RESOLUTION_SIDE
from sksegment._tasks.semantic.features.fitting import MAX_TRAINING_BYTES
from sksegment._tasks.semantic.features.task import (
    ENCODING_TIME_FRACTION,
    MIN_DENSE_FRACTION,
    count_min_tokens,
)
from sksegment._tasks.semantic.features.tokens import measure_token_rate
from sksegment._tasks.volume.planning import VolumePlan
from sksegment._tasks.volume.timing import estimate_step_seconds
from sksegment._utils.types import Pretrained

#: A step of fine-tuning costs about 2.4 forward passes of 1,200 tokens.
_TOKENS_PER_STEP = 2.4 * 1200
#: From this many steps on, fine-tuning is more accurate than frozen features on CamVid.
_MIN_ACCURATE_STEP_COUNT = 1000
#: Where the fast U-Net is the alternative, its finer and cheaper steps keep it ahead for longer.
_DETAIL_STEP_FACTOR = 3
#: The timed pass on CUDA is bound by its kernel launches, which a captured step does not have.
_CUDA_GRAPH_SPEEDUP = 3
#: Loading and timing the transformer would take most of a shorter budget.
_MIN_TIMED_SECONDS = 3
#: Street scenes have 0.013 to 0.021, and cell membranes 0.04.
_DENSE_BORDER_FRACTION = 0.03
#: On membranes, the fast U-Net leads in the time of 27,000 tokens, and fails in that of 11,000.
_MIN_NETWORK_TOKEN_COUNT = 20_000
#: Below this, objects are rare, and a subset of the images shows too few of them.
_RARE_FOREGROUND_FRACTION = 0.08
#: With fewer labelled pixels, a whole network overfits more than it gains from training.
_MIN_NETWORK_PIXELS = 1_000_000
#: The rest of the feature model's memory limit is for tokens and the tiles' context.
_MAX_TILE_BYTES = 0.6 * MAX_TRAINING_BYTES
_TYPICAL_TOKEN_SIZE = 10
#: A network of twice the width needs the time of this many fast steps to converge.
_MIN_ACCURATE_VOLUME_STEP_COUNT = 10_000
_FAST_VOLUME_WIDTH = 16
#: No CPU makes that many steps in less time, so it need not be timed.
_MIN_TIMED_VOLUME_SECONDS = 120
#: A fast step of the 3-D network: measured on an H100, and assumed for other accelerators.
_CUDA_VOLUME_STEP_SECONDS = 0.003
_ACCELERATOR_VOLUME_STEP_SECONDS = 0.1


class Choice(NamedTuple):
    method: str
    #: A clause that follows "because".
    reason: str


@dataclass(frozen=True)
class Budget:
    """The work that fits into `seconds` on a device. It is timed once, and only if needed."""

    #: None for the default length of each method.
    seconds: float | None
    config: DeviceConfig
    encoder: str
    pretrained: Pretrained

    @property
    def is_cuda(self) -> bool:
        return self.config.device.type == "cuda"

    @cached_property
    def token_count(self) -> float:
        """The tokens that the frozen encoder processes in the whole time."""
        if self.seconds is None:
            return math.inf
        if self.seconds < _MIN_TIMED_SECONDS:
            return 0.0
        rate = measure_token_rate(self.encoder, self.pretrained, self.config)
        distributed = DistributedContext.from_environment(self.config.device)
        return self.seconds * distributed.broadcast_object(rate)

    def check_fine_tuning(self, min_step_count: int) -> tuple[bool, str]:
        """Return whether the transformer can be fine-tuned long enough, and the reason."""
        device_type = self.config.device.type
        if self.seconds is None:
            speed = "fast enough" if self.is_cuda else "too slow"
            return self.is_cuda, f"device={device_type!r} is {speed} to fine-tune a transformer"
        speedup = _CUDA_GRAPH_SPEEDUP if self.is_cuda else 1
        step_count = speedup * self.token_count / _TOKENS_PER_STEP
        return step_count >= min_step_count, (
            f"max_time={self.seconds:g} on device={device_type!r} allows about {step_count:,.0f} "
            f"steps, where fine-tuning a transformer needs {min_step_count:,}"
        )


def rank_image_methods(statistics: DatasetStatistics, budget: Budget) -> Iterator[Choice]:
    """Yield the suitable methods for 2-D images, the most accurate first."""
    if statistics.labelled_fraction < MIN_DENSE_FRACTION:
        reason = f"only {statistics.labelled_fraction:.1%} of the pixels are labelled"
        limit_reason = _describe_memory_limit(statistics, math.inf)
        if limit_reason is None:
            yield Choice("features", reason)
        yield Choice("fast", limit_reason or reason)
        return
    if not budget.pretrained:
        yield Choice("fast", "pretrained=False needs a network that trains from scratch")
        return
    detail_reason = _describe_need_for_detail(statistics, budget)
    step_factor = 1 if detail_reason is None or budget.is_cuda else _DETAIL_STEP_FACTOR
    can_fine_tune, speed_reason = budget.check_fine_tuning(step_factor * _MIN_ACCURATE_STEP_COUNT)
    if can_fine_tune:
        yield Choice("accurate", f"enough pixels are labelled, and {speed_reason}")
    if detail_reason is not None:
        yield Choice("fast", f"{detail_reason}, and {speed_reason}")
    token_budget = ENCODING_TIME_FRACTION * budget.token_count
    limit_reason = _describe_memory_limit(statistics, token_budget)
    if token_budget < count_min_tokens(statistics.pixel_count, statistics.image_count):
        limit_reason = f"max_time={budget.seconds:g} is too short to encode the images"
    if limit_reason is None:
        yield Choice("features", f"a frozen encoder needs the least training, and {speed_reason}")
    yield Choice("fast", limit_reason or speed_reason)


def _describe_need_for_detail(statistics: DatasetStatistics, budget: Budget) -> str | None:
    """Return why a trained convolutional network suits the data better than frozen tokens."""
    if statistics.max_side <= MAX_FULL_RESOLUTION_SIDE:
        return f"the images are small (at most {statistics.max_side} pixels per side)"
    if statistics.labelled_fraction * statistics.pixel_count < _MIN_NETWORK_PIXELS:
        return None
    if statistics.foreground_fraction < _RARE_FOREGROUND_FRACTION:
        return f"objects cover only {statistics.foreground_fraction:.1%} of the labelled pixels"
    has_dense_borders = statistics.border_fraction > _DENSE_BORDER_FRACTION
    if has_dense_borders and budget.token_count >= _MIN_NETWORK_TOKEN_COUNT:
        return f"{statistics.border_fraction:.1%} of the labelled pixels are on a class boundary"
    if statistics.band_count > 3:
        return f"a frozen encoder would reduce the {statistics.band_count} bands to 3"
    return None


def _describe_memory_limit(statistics: DatasetStatistics, token_budget: float) -> str | None:
    """Return why the feature model cannot hold the images that `token_budget` covers, or None."""
    if statistics.has_windowed_transforms:
        return "FeatureSegmenter cannot apply transforms to an image that is read by window"
    encoded_fraction = min(1.0, token_budget * _TYPICAL_TOKEN_SIZE**2 / statistics.pixel_count)
    byte_count = max(encoded_fraction, 1 / statistics.image_count) * statistics.tile_bytes
    if byte_count > _MAX_TILE_BYTES:
        return f"FeatureSegmenter would need {byte_count / 2**30:.1f} GiB of memory for the images"
    return None


def rank_volume_methods(sizes: np.ndarray, budget: Budget) -> Iterator[Choice]:
    """Yield the presets for volumes of these `sizes`, the most accurate first."""
    reason = "the labels are volumes"
    device_type = budget.config.device.type
    seconds = budget.seconds
    if seconds is None:
        if budget.is_cuda:
            yield Choice(
                "accurate", f"{reason}, and device='cuda' is fast enough for a wide network"
            )
    elif device_type != "cpu" or seconds >= _MIN_TIMED_VOLUME_SECONDS:
        step_count = seconds / _estimate_volume_step_seconds(np.median(sizes, axis=0), budget)
        reason += (
            f", and max_time={seconds:g} on device={device_type!r} allows about {step_count:,.0f} "
            f"steps, where the accurate preset needs {_MIN_ACCURATE_VOLUME_STEP_COUNT:,}"
        )
        if step_count >= _MIN_ACCURATE_VOLUME_STEP_COUNT:
            yield Choice("accurate", reason)
    yield Choice("fast", reason)


def _estimate_volume_step_seconds(size: np.ndarray, budget: Budget) -> float:
    if budget.config.device.type != "cpu":
        return _CUDA_VOLUME_STEP_SECONDS if budget.is_cuda else _ACCELERATOR_VOLUME_STEP_SECONDS
    patch_size = VolumePlan.from_size(size, None, "3d").choose_block_size(size)
    return estimate_step_seconds(patch_size, _FAST_VOLUME_WIDTH, budget.config)
