"""Resolution of an estimator's "auto" training parameters."""

import math
from dataclasses import dataclass, replace
from typing import Self

from sksegment._base.parameters import TrainingParameters
from sksegment._base.task import TaskDefaults
from sksegment._training.optimizers import OPTIMIZER_DEFAULTS, OptimizerConfig
from sksegment._training.state import StoppingCriteria

#: The fraction of the automatic steps that no batch size compensates for. In fits as short as
#: ours, a more accurate gradient is worth little beside another step.
_MIN_STEP_FRACTION = 0.6
#: The learning rate grows as this power of the batch size, so that fewer steps go as far.
_LR_BATCH_EXPONENT = 0.25
_MAX_LR_GAIN = 2.0
_MIN_REDUCED_BATCH_SIZE = 2  # batch norm needs two values


@dataclass(frozen=True)
class TrainingConfig:
    params: TrainingParameters
    defaults: TaskDefaults
    max_epochs: int | str
    max_time: float | None
    world_size: int

    @property
    def batch_size(self) -> int:
        min_batch_size = self.defaults.min_batch_size
        if self.params.batch_size != "auto":
            return max(int(self.params.batch_size), min_batch_size, self.world_size)
        # Equal shards keep every process busy.
        shard_size = math.ceil(max(self.defaults.batch_size, min_batch_size) / self.world_size)
        return shard_size * self.world_size

    @property
    def _batch_ratio(self) -> float:
        """How many times larger the batch is than the one that the task's defaults suit."""
        return max(1.0, self.batch_size / self.defaults.batch_size)

    @property
    def average_weights(self) -> bool:
        if self.params.average_weights == "auto":
            return self.defaults.average_weights
        return bool(self.params.average_weights)

    def keep_stored_batch_size(self, stored_batch_size: int) -> Self:
        """A resumed fit that began with a larger automatic batch keeps it, and so its epochs."""
        if self.params.batch_size != "auto" or stored_batch_size <= self.batch_size:
            return self
        return replace(self, defaults=replace(self.defaults, batch_size=stored_batch_size))

    def resolve_optimizer(self, is_pretrained: bool) -> OptimizerConfig:
        params = self.params
        optimizer_defaults = OPTIMIZER_DEFAULTS[params.optimizer]
        encoder_lr_multiplier = 1.0
        if params.learning_rate == "auto":
            gain = min(self._batch_ratio**_LR_BATCH_EXPONENT, _MAX_LR_GAIN)
            learning_rate = optimizer_defaults.learning_rate * self.defaults.lr_multiplier * gain
            encoder_lr_multiplier = self.defaults.encoder_lr_multiplier
        else:
            learning_rate = float(params.learning_rate)
        if params.weight_decay != "auto":
            weight_decay = float(params.weight_decay)
        elif optimizer_defaults.l2_penalty is None:
            weight_decay = self.defaults.weight_decay
        else:
            weight_decay = optimizer_defaults.l2_penalty
        return OptimizerConfig(
            optimizer=params.optimizer,
            learning_rate=learning_rate,
            pretrained=is_pretrained,
            encoder_lr_multiplier=encoder_lr_multiplier,
            uses_layer_multipliers=params.learning_rate == "auto",
            momentum=params.momentum,
            weight_decay=weight_decay,
            schedule=params.schedule,
        )

    def resolve_stopping_criteria(self, elapsed_seconds: float) -> StoppingCriteria:
        params = self.params
        epochs = None if self.max_epochs == "auto" else int(self.max_epochs)
        seconds = self.max_time
        if seconds is not None:
            seconds = get_remaining_time(seconds, elapsed_seconds, self.defaults.min_time_fraction)
        elif epochs is None:
            epochs = self._choose_epoch_count()
        # One process cannot notify the others that it ran out of memory.
        may_shrink = params.batch_size == "auto" and self.world_size == 1
        return StoppingCriteria(
            max_epochs=epochs,
            max_seconds=seconds,
            batch_size=self.batch_size,
            min_batch_size=_MIN_REDUCED_BATCH_SIZE if may_shrink else self.batch_size,
            validation_interval=params.validation_interval,
            n_iter_no_change=params.n_iter_no_change if params.early_stopping else None,
        )

    def _choose_epoch_count(self) -> int:
        """A smaller batch makes as many epochs. A larger one keeps most of the steps."""
        fraction = _MIN_STEP_FRACTION + (1 - _MIN_STEP_FRACTION) / self._batch_ratio
        batch_size = max(self.defaults.batch_size, self.batch_size)
        steps_per_epoch = math.ceil(self.defaults.sampler.samples_per_epoch / batch_size)
        return max(1, round(self.defaults.step_count * fraction / steps_per_epoch))


def get_remaining_time(max_time: float, elapsed_seconds: float, min_fraction: float = 0.5) -> float:
    """Preparation counts against `max_time`, but a slow disk or download must not use it all."""
    return max(max_time - elapsed_seconds, min_fraction * max_time)
