"""Conversion of a grid of token distances to image scores, anomaly maps and masks."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sksegment._inference.arrays import Array, resize_linear, to_numpy
from sksegment._inference.groups import ImageGroup
from sksegment._inference.interfaces import Merger, Postprocessor
from sksegment._inference.tiling import Tile, Tiling
from sksegment._targets.schema import LabelSchema
from sksegment._utils.arrays import get_namespace
from sksegment._utils.types import Size

#: Keeps a product such as 0.29 * 100 from being rounded down to 28.
_RANK_TOLERANCE = 1e-9


def compute_threshold(calibration_scores: np.ndarray, false_alarm_rate: float) -> float:
    """Return the conformal quantile of the anomaly scores of held-out good images.

    A new good image exceeds the k-th largest of n scores with probability k / (n + 1).
    """
    count = len(calibration_scores)
    rank = min(math.floor(false_alarm_rate * (count + 1) + _RANK_TOLERANCE), count)
    if rank < 1:
        required_count = math.ceil(1 / false_alarm_rate - _RANK_TOLERANCE) - 1
        warnings.warn(
            f"false_alarm_rate={false_alarm_rate:g} needs at least {required_count} good images; "
            f"got {count}. The threshold is their highest score, which gives a rate of about "
            f"{1 / (count + 1):.2g}. Fit to more images, or raise false_alarm_rate.",
            stacklevel=2,
        )
    return float(np.sort(calibration_scores)[-max(rank, 1)])


def restore_peaks(maps: Array, grids: Array) -> Array:
    """Scale each resized map so that its maximum is exactly that of its positive grid.

    Interpolation lowers a peak, and an image's score must not depend on the image's size.
    """
    xp = get_namespace(maps)
    peaks = xp.max(grids, axis=(1, 2), keepdims=True)
    return maps / xp.max(maps, axis=(1, 2), keepdims=True) * peaks


@dataclass(frozen=True)
class AnomalyResults:
    #: The (n, rows, columns) distance of each token from the memory bank.
    grids: np.ndarray
    image_size: Size

    @property
    def scores(self) -> np.ndarray:
        """The maximum of each image's map. Higher is more anomalous."""
        return self.grids.max(axis=(1, 2))

    def compute_maps(self) -> np.ndarray:
        return restore_peaks(resize_linear(self.grids, self.image_size, 1), self.grids)


@dataclass(frozen=True, kw_only=True)
class AnomalyPostprocessor(Postprocessor[Array, AnomalyResults]):
    is_image_sized = True

    schema: LabelSchema
    #: The anomaly score of each good training image, when it was held out.
    calibration_scores: np.ndarray
    false_alarm_rate: float
    #: Whether predictions are anomaly maps, and not masks.
    proba: bool = False

    @property
    def threshold(self) -> float:
        return compute_threshold(self.calibration_scores, self.false_alarm_rate)

    def with_probabilities(self) -> Self:
        return replace(self, proba=True)

    def create_merger(self, group: ImageGroup, tiling: Tiling | None) -> "_AnomalyMerger":
        return _AnomalyMerger(group.output_size)

    def to_predictions(self, results: AnomalyResults) -> np.ndarray:
        maps = results.compute_maps()
        return maps if self.proba else self.apply_threshold(maps)

    def apply_threshold(self, maps: np.ndarray) -> np.ndarray:
        return (maps > self.threshold).astype(np.uint8)


class _AnomalyMerger(Merger[Array, AnomalyResults]):
    def __init__(self, image_size: Size) -> None:
        self._image_size = image_size

    def add_tile(self, tile: Tile, output: Array) -> None:
        self._grids = to_numpy(output)

    def finish(self) -> AnomalyResults:
        if np.isnan(self._grids).any():
            raise ValueError(
                "The network gave NaN distances. If it overflows, set precision='float32'."
            )
        return AnomalyResults(self._grids, self._image_size)
