"""The scale of the objects in an image whose size differs from that of the training images.

A larger image shows either the same view at a higher resolution (the rule "image": objects grow
with it), or a wider view (the rule "objects": they keep their size in pixels).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from sksegment._targets.boxes import Boxes, compute_areas
from sksegment._utils.types import Size

#: Training zooms by about this factor, so scales that differ by less are equivalent.
_SCALE_TOLERANCE = 1.3
#: To show whether objects grow with their images, this many images must vary by this standard
#: deviation of their log sides.
_MIN_IMAGE_COUNT = 8
_MIN_LOG_SIDE_STD = 0.1
#: Otherwise, images with this many objects, or with objects below this fraction of their side,
#: count as crops of a wider scene, such as fields of cells or aerial tiles.
_SCENE_OBJECT_COUNT = 8
_SCENE_OBJECT_FRACTION = 1 / 16
#: A model with a lower recall is confident of wrong boxes, and cannot compare two scales.
_MIN_RECALL = 0.25
#: Augmentation varies the log size of objects by about this much, however uniform they are.
_MIN_LOG_SIZE_STD = 0.25
#: The mean quality includes a 0 with the weight of a typical box, so one weak box proves little.
_PRIOR_WEIGHT = 0.5


@dataclass(frozen=True, kw_only=True)
class TrainingScale:
    """Sizes in training, after the user's transforms. Model files store these field names."""

    #: "image" or "objects".
    rule: str
    #: The range of the images' longer sides, and the (height, width) of the median image.
    shortest: int
    longest: int
    usual: Size
    #: In the network's input pixels: the longest side of any object, and the median and the
    #: standard deviation of the objects' log sizes.
    largest_object: float
    log_size: float
    log_spread: float
    #: The model's recall at this scale, which is 0 during training.
    recall: float = 0.0
    #: Whether the scale trial searches sparse scenes. Files of format 2 lack this key.
    searches_scenes: bool = False

    @classmethod
    def from_boxes(cls, image_sizes: np.ndarray, boxes: Boxes, scaled_boxes: Boxes) -> Self:
        """`boxes` are in images of `image_sizes`, and `scaled_boxes` in the network's input."""
        sides = image_sizes.max(axis=1)
        median_size = image_sizes[np.argsort(sides)[len(sides) // 2]]
        lower, median, upper = np.quantile(_compute_log_sizes(scaled_boxes), [0.16, 0.5, 0.84])
        return cls(
            rule=_choose_rule(sides, boxes),
            shortest=int(sides.min()),
            longest=int(sides.max()),
            usual=tuple(median_size.tolist()),
            largest_object=float((scaled_boxes.xyxy[:, 2:] - scaled_boxes.xyxy[:, :2]).max()),
            log_size=float(median),
            log_spread=float(upper - lower) / 2,
            searches_scenes=True,
        )

    def is_ambiguous(self, size: Size) -> bool:
        """Return whether `size` is outside the training range, and the model can compare scales."""
        if self.recall < _MIN_RECALL:
            return False
        return not self.shortest / _SCALE_TOLERANCE <= max(size) <= self.longest * _SCALE_TOLERANCE

    def compute_coverage(self, predicted: Boxes, window_size: Size, threshold: float) -> float:
        """Return the fraction of the windows that confident boxes of the training sizes cover.

        Unlike a count, it is the same for a photograph and a wide scene at their correct scales.
        """
        _, quality = self._rate_boxes(predicted, threshold)
        fractions = compute_areas(predicted.xyxy) / (len(predicted) * np.prod(window_size))
        return float((quality * fractions).sum())

    def compute_mean_quality(self, predicted: Boxes, threshold: float) -> float:
        """Return the boxes' mean quality, weighted by confidence. Empty space does not lower it."""
        confidence, quality = self._rate_boxes(predicted, threshold)
        return float(confidence @ quality / (confidence.sum() + _PRIOR_WEIGHT))

    def _rate_boxes(self, predicted: Boxes, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each box's confidence, and its quality, which also needs a training size."""
        confidence = (predicted.scores - threshold).clip(0) / (1 - threshold)
        std = max(self.log_spread, _MIN_LOG_SIZE_STD)
        likelihood = np.exp(-np.square((_compute_log_sizes(predicted) - self.log_size) / std) / 2)
        return confidence, confidence**2 * likelihood


def _compute_log_sizes(boxes: Boxes) -> np.ndarray:
    return np.log(compute_areas(boxes.xyxy)) / 2


def _choose_rule(sides: np.ndarray, boxes: Boxes) -> str:
    indices = np.flatnonzero(boxes.counts)
    box_counts = boxes.counts[indices]
    log_object_sizes = np.bincount(boxes.image, _compute_log_sizes(boxes))[indices] / box_counts
    log_sides = np.log(sides[indices])
    if len(indices) >= _MIN_IMAGE_COUNT and log_sides.std() >= _MIN_LOG_SIDE_STD:
        # The slope is 1 if objects grow with their images, and 0 if they do not.
        return "image" if np.polyfit(log_sides, log_object_sizes, 1)[0] > 0.5 else "objects"
    are_many = box_counts.mean() >= _SCENE_OBJECT_COUNT
    are_small = np.median(log_object_sizes - log_sides) < np.log(_SCENE_OBJECT_FRACTION)
    return "objects" if are_many or are_small else "image"
