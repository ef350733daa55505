"""The intensity augmentation that estimators add by default."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sksegment._data.batch import to_tensor_like
from sksegment._data.geometry import draw_uniform
from sksegment._data.transform import IntensityTransform


@dataclass(frozen=True, eq=False)
class RandomGainOffset(IntensityTransform):
    """A random gain and offset in units of each band's `std`, for data of any range."""

    mean: np.ndarray
    std: np.ndarray
    strength: float
    #: The strength of additional per-band draws.
    band_strength: float = 0.0

    def adjust_intensity(
        self, images: Tensor, dtype: torch.dtype, in_bounds: Tensor | None, rng: np.random.Generator
    ) -> Tensor:
        sample_count, band_count, *size = images.shape
        draws = draw_uniform(rng, self.strength, (2, sample_count, 1))
        if self.band_strength:
            draws = draws + draw_uniform(rng, self.band_strength, (2, sample_count, band_count))
        extra_gain, shift = draws
        # The gain is applied around each band's mean.
        offsets = shift * self.std - extra_gain * self.mean
        terms = np.stack(np.broadcast_arrays(1 + extra_gain, offsets))
        gain, offset = to_tensor_like(terms.reshape(terms.shape + (1,) * len(size)), images)
        return images.mul_(gain).add_(offset)
