"""Boundary F1. Each class is encoded as one bit, so one dilation processes up to 64 classes."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sksegment._targets.histogram import index_values
from sksegment._targets.labels import mark_unlabelled
from sksegment._targets.masks import compute_label_histogram, find_classes
from sksegment._utils.params import POSITIVE, check_param, fill_docstring
from sksegment._utils.types import IgnoreIndex, TargetLike
from sksegment.metrics._multilabel import MultilabelPairs, iter_channels, resolve_multilabel
from sksegment.metrics._pairs import MaskPairs, MetricAccumulator
from sksegment.metrics._shared import (
    DOCS,
    average_scores,
    check_average,
    compute_nanmean,
    divide_or_nan,
    find_indices,
    select_labels,
)

#: MATLAB's default tolerance, as a fraction of the image diagonal.
_TOLERANCE_FRACTION = 0.0075


class _BoundaryPixels(NamedTuple):
    """Flat indices of the boundary pixels of all classes, and their labels or class indices."""

    indices: np.ndarray
    labels: np.ndarray


class BoundaryScores(NamedTuple):
    """The F1 score of each of the `labels` of one mask pair."""

    labels: np.ndarray
    scores: np.ndarray
    predicted_labels: np.ndarray


def _make_disk(tolerance: float, height: int, width: int) -> list[int]:
    """Return, for each row offset from 0, the largest column offset strictly within `tolerance`."""
    rows = np.arange(min(math.ceil(tolerance), height))
    columns = np.arange(min(math.ceil(tolerance), width))
    is_within = np.sqrt(rows[:, None] ** 2 + columns**2) < tolerance
    return (is_within.sum(axis=1) - 1).tolist()


def _find_boundary(padded: np.ndarray) -> _BoundaryPixels:
    flat = padded.reshape(-1)
    stride = padded.shape[1]
    differs_horizontally = flat[stride - 1 : -stride] != flat[stride : 1 - stride]
    differs_vertically = flat[stride:] != flat[:-stride]
    is_boundary = differs_horizontally[1:] | differs_horizontally[:-1]
    is_boundary |= differs_vertically[stride:]
    is_boundary |= differs_vertically[:-stride]
    is_boundary &= flat[stride:-stride] >= 0
    indices = np.flatnonzero(is_boundary) + stride
    return _BoundaryPixels(indices, flat[indices])


def _dilate_bits(bits: np.ndarray, stride: int, disk: list[int]) -> np.ndarray:
    """Dilate flat `bits` by shifted ORs. Rows must be padded so that shifts do not wrap."""
    widened = bits.copy()
    dilated = np.zeros_like(bits)
    radius = 0
    # The rows of `disk` get wider towards its centre, so each extends the previous result.
    for row in reversed(range(len(disk))):
        while radius < disk[row]:
            radius += 1
            widened[radius:] |= bits[:-radius]
            widened[:-radius] |= bits[radius:]
        if row:
            shift = row * stride
            dilated[shift:] |= widened[:-shift]
            dilated[:-shift] |= widened[shift:]
    dilated |= widened
    return dilated


def _compute_matched_fraction(
    query: _BoundaryPixels,
    target: _BoundaryPixels,
    is_shared: np.ndarray,
    shape: tuple[int, ...],
    disk: list[int],
) -> np.ndarray:
    """Return, for each class, the fraction of `query` pixels that are within `disk` of `target`."""
    is_matched = np.zeros(len(query.indices), dtype=bool)
    shared_classes = np.flatnonzero(is_shared)
    for start in range(0, len(shared_classes), 64):
        group = shared_classes[start : start + 64]
        class_bits = np.zeros(len(is_shared), np.min_scalar_type(1 << (len(group) - 1)))
        class_bits[group] = 1 << np.arange(len(group), dtype=np.uint64)
        bits = np.zeros(shape[0] * shape[1], class_bits.dtype)
        bits[target.indices] = class_bits.take(target.labels)
        nearby_bits = _dilate_bits(bits, shape[1], disk).take(query.indices)
        is_matched |= (nearby_bits & class_bits.take(query.labels)) > 0
    counts = np.bincount(2 * query.labels + is_matched, minlength=2 * len(is_shared)).reshape(-1, 2)
    return counts[:, 1] / np.maximum(counts.sum(axis=1), 1)


@dataclass(frozen=True)
class BoundaryF1:
    """Callable that computes the boundary F1 of one mask pair."""

    tolerance: float | None
    one_sided: str
    ignore: int | None

    def __post_init__(self) -> None:
        check_param("tolerance", self.tolerance, None, POSITIVE)
        check_param("one_sided", self.one_sided, "zero", "skip")

    def __call__(self, true: np.ndarray, predicted: np.ndarray) -> BoundaryScores:
        tolerance = self.tolerance or _TOLERANCE_FRACTION * math.hypot(*true.shape)
        disk = _make_disk(tolerance, *true.shape)
        true = self._pad_mask(true, disk[0] + 1)
        predicted = self._pad_mask(predicted, disk[0] + 1)
        predicted |= -(true < 0).view(np.int8)  # Set -1 wherever `true` is unlabelled.
        true_edge = _find_boundary(true)
        predicted_edge = _find_boundary(predicted)
        if not len(true_edge.indices):
            return BoundaryScores(np.zeros(0, np.int64), np.zeros(0), np.zeros(0, np.int64))

        values, indices = index_values(np.concatenate([true_edge.labels, predicted_edge.labels]))
        true_classes, predicted_classes = np.split(indices.astype(np.intp), [len(true_edge.labels)])
        true_edge = true_edge._replace(labels=true_classes)
        predicted_edge = predicted_edge._replace(labels=predicted_classes)
        is_true = np.bincount(true_classes, minlength=len(values)) > 0
        is_predicted = np.bincount(predicted_classes, minlength=len(values)) > 0
        is_shared = is_true & is_predicted

        shape = true.shape
        recall = _compute_matched_fraction(true_edge, predicted_edge, is_shared, shape, disk)
        precision = _compute_matched_fraction(predicted_edge, true_edge, is_shared, shape, disk)
        scores = np.nan_to_num(divide_or_nan(2 * precision * recall, precision + recall))
        if self.one_sided == "skip":
            scores[~is_shared] = np.nan
        is_present = is_true | is_predicted
        return BoundaryScores(values[is_present], scores[is_present], values[is_predicted])

    def score_channel(self, true: np.ndarray, predicted: np.ndarray) -> float:
        """Return the score of one class of a multilabel pair, or NaN if it is undefined."""
        result = self(true, predicted)
        if 1 in result.labels:
            return float(result.scores[-1])
        is_one_sided = (true > 0).any() != predicted.any()
        return 0.0 if is_one_sided and self.one_sided == "zero" else math.nan

    def _pad_mask(self, mask: np.ndarray, margin: int) -> np.ndarray:
        """Return a signed copy of `mask` in which the padding and unlabelled pixels are -1."""
        signed = mark_unlabelled(mask, self.ignore)
        padded = np.full((mask.shape[0] + 2, mask.shape[1] + margin), -1, signed.dtype)
        padded[1:-1, : mask.shape[1]] = signed
        return padded


@fill_docstring(DOCS)
def bf_score(
    y_true: TargetLike,
    y_pred: TargetLike,
    *,
    labels: ArrayLike | None = None,
    average: str | None = "macro",
    ignore_index: IgnoreIndex = "auto",
    tolerance: float | None = None,
    one_sided: str = "zero",
    sample_weight: ArrayLike | None = None,
    multilabel: bool = False,
) -> Any:
    """Compute boundary F1, the agreement between predicted and true class boundaries.

    It is computed for each image and class. A class's score is its mean over images, and the
    "macro" score is the mean over images of each image's mean over classes.

    Parameters
    ----------
    {masks}
    {labels}
    {average}
    {ignore_index}
    {boundary}
    {sample_weight}
    {multilabel}

    {score}

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment.metrics import bf_score
    >>> mask = np.pad(np.ones((4, 4), int), 4)
    >>> bf_score(mask, np.roll(mask, 1, axis=0), tolerance=2)
    1.0
    """
    check_average(average)
    pairs = (
        MultilabelPairs(y_true, y_pred, sample_weight, ignore_index)
        if resolve_multilabel(multilabel, y_true)
        else MaskPairs(y_true, y_pred, sample_weight)
    )
    if pairs.is_volumetric:
        raise ValueError("bf_score needs 2-D masks, but y_true has volumes. Use surface_distance.")
    if isinstance(pairs, MultilabelPairs):
        scores, support = _score_channels(pairs, labels, BoundaryF1(tolerance, one_sided, None))
    else:
        scores, support = _score_labels(pairs, labels, ignore_index, tolerance, one_sided)
    if average == "macro":
        return float(compute_nanmean(compute_nanmean(scores, axis=1), pairs.weights))
    weights = pairs.get_weights_or_ones()
    return average_scores(compute_nanmean(scores, weights[:, None], axis=0), support, average)


def _score_channels(
    pairs: MultilabelPairs, labels: ArrayLike | None, boundary_f1: BoundaryF1
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (images, classes) scores of multilabel masks, and each class's support."""
    channels = pairs.select_channels(labels)

    def score_pair(true: np.ndarray, predicted: np.ndarray) -> list[tuple[float, int]]:
        return [
            (boundary_f1.score_channel(mask, prediction), int(np.count_nonzero(mask > 0)))
            for mask, prediction in iter_channels(true, predicted, channels)
        ]

    scores, pixel_counts = np.moveaxis(np.array(list(pairs.map(score_pair))), 2, 0)
    return scores, pairs.get_weights_or_ones() @ pixel_counts


def _score_labels(
    pairs: MaskPairs,
    labels: ArrayLike | None,
    ignore_index: IgnoreIndex,
    tolerance: float | None,
    one_sided: str,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (images, classes) scores of label masks, and each class's support."""
    histogram = compute_label_histogram(pairs.true)
    classes, ignore = find_classes(pairs.true, histogram, ignore_index)
    accumulator = MetricAccumulator(1)
    predicted: set[int] = set()
    for result in pairs.map(BoundaryF1(tolerance, one_sided, ignore)):
        accumulator.append(result.labels, result.scores)
        predicted.update(result.predicted_labels.tolist())
    pairs.check_encoding(histogram.values, np.array(sorted(predicted), np.int64), ignore_index)
    selected = select_labels(labels, accumulator.labels)
    (scores,) = accumulator.to_array(selected, fill_value=np.nan)
    weights = pairs.get_weights_or_ones()
    support = np.append(weights @ histogram.to_dense(classes), 0)[find_indices(selected, classes)]
    return scores, support
