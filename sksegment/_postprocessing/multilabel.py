"""Conversion of one logit for each class to masks in which classes may overlap."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sksegment._inference.arrays import Array, sigmoid, to_array_like, to_numpy
from sksegment._postprocessing.calibration import calibrate_binary_logits
from sksegment._postprocessing.masks import MaskPostprocessor, clear_small_regions
from sksegment._utils.arrays import get_namespace
from sksegment._utils.types import Size


@dataclass(frozen=True, kw_only=True)
class MultilabelPostprocessor(MaskPostprocessor):
    """Masks are boolean, and have a last axis of classes, as probabilities and uncertainty do."""

    def adjust_logits(self, logits: Array, start: Sequence[int], image_size: Size) -> Array:
        if self.calibration is None:
            return logits
        return calibrate_binary_logits(logits, self.calibration)

    def compute_probabilities(self, logits: Array) -> Array:
        return get_namespace(logits).moveaxis(sigmoid(logits), 1, -1)

    def decode_probabilities(self, logits: Array) -> np.ndarray:
        return to_numpy(self.compute_probabilities(-abs(logits) if self.uncertainty else logits))

    def select_classes(self, probabilities: Array) -> Array:
        """Return where the (..., classes) `probabilities` reach their thresholds."""
        thresholds = np.asarray(0.5 if self.threshold is None else self.threshold).tolist()
        return probabilities >= to_array_like(thresholds, probabilities)

    def decode_labels(self, logits: Array) -> np.ndarray:
        xp = get_namespace(logits)
        if xp.isnan(xp.max(logits)):
            raise ValueError(
                "The network gave NaN scores. If it overflows, set precision='float32'."
            )
        return to_numpy(self.select_classes(self.compute_probabilities(logits)))

    def remove_small_regions(self, mask: np.ndarray) -> None:
        for channel in np.moveaxis(mask, -1, 0):
            clear_small_regions(channel, self.min_size, False)
