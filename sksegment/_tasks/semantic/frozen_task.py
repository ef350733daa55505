"""The batch size for a network whose encoder is frozen."""

import math
from dataclasses import replace

import numpy as np

from sksegment._base.task import TaskDefaults
from sksegment._data.dataset import CachedDataset
from sksegment._io.scaling import Scaling
from sksegment._tasks.semantic.task import FULL_RESOLUTION_PATCH_SIDE, MaskTask

#: With a frozen encoder, more epochs on a small data set do not improve the decoder: on 24
#: micrographs, 15 score as 30 do. The batch then shrinks, down to this many pixels.
_FROZEN_ENCODER_EPOCHS = 15
_MIN_BATCH_PIXELS = 4 * FULL_RESOLUTION_PATCH_SIDE**2


class FrozenEncoderTask(MaskTask):
    """For a network that spends most of its time in a frozen encoder."""

    def resolve_defaults(
        self, dataset: CachedDataset, weights: np.ndarray, scaling: Scaling, augment: bool
    ) -> TaskDefaults:
        defaults = super().resolve_defaults(dataset, weights, scaling, augment)
        batch_size = round(
            _FROZEN_ENCODER_EPOCHS * defaults.sampler.samples_per_epoch / defaults.step_count
        )
        min_batch_size = max(2, math.ceil(_MIN_BATCH_PIXELS / math.prod(defaults.input_size)))
        batch_size = min(defaults.batch_size, max(batch_size, min_batch_size))
        return replace(defaults, batch_size=batch_size)
