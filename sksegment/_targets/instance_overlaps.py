"""Overlaps of true and predicted instances, in time and memory linear in the pixel count."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from sksegment._targets.image_instances import ImageInstances, check_instance_batch, iter_instances
from sksegment._targets.instance_volumes import is_loaded_volume, reorient_instances
from sksegment._targets.labels import find_runs
from sksegment._utils.types import TargetLike

#: The label of every instance if `y_true` or `y_pred` has no labels.
ANY_CLASS = 1


@dataclass(frozen=True)
class InstanceOverlaps:
    """The instances of one image, and a row for each pair that overlaps in labelled pixels."""

    true_areas: np.ndarray
    true_labels: np.ndarray
    #: Areas count labelled pixels only.
    predicted_areas: np.ndarray
    predicted_labels: np.ndarray
    scores: np.ndarray
    #: Flags predictions that are mostly on unlabelled pixels, which are scored only if matched.
    is_ignored: np.ndarray
    true: np.ndarray
    predicted: np.ndarray
    intersections: np.ndarray

    @property
    def iou(self) -> np.ndarray:
        """The IoU of each pair, or 0 if their classes differ."""
        union = (
            self.true_areas[self.true] + self.predicted_areas[self.predicted] - self.intersections
        )
        is_same_class = self.true_labels[self.true] == self.predicted_labels[self.predicted]
        return is_same_class * self.intersections / union

    def match(self, threshold: float) -> np.ndarray:
        """Return the rows of a maximum matching of the pairs with IoU of at least `threshold`."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import maximum_bipartite_matching

        iou = self.iou
        rows = np.flatnonzero((iou >= threshold) & (iou > 0))
        if not len(rows):
            return rows
        edges = self.true[rows].astype(np.int32), self.predicted[rows].astype(np.int32)
        matched_columns = maximum_bipartite_matching(
            csr_array((np.ones(len(rows)), edges)), "column"
        )
        return rows[matched_columns[self.true[rows]] == self.predicted[rows]]

    def match_by_score(self, threshold: float) -> np.ndarray:
        """Return the rows of COCO's greedy matching, in order of descending score.

        Instances are disjoint, so at a `threshold` of 0.5 or more, only pairs at 0.5 can compete.
        """
        rows = np.flatnonzero(self.iou >= threshold)
        scores = self.scores[self.predicted[rows]]
        order = np.argsort(-scores, kind="stable")
        rows = rows[order]
        for side in (self.true, self.predicted):
            _, first_indices = np.unique(side[rows], return_index=True)
            rows = rows[np.sort(first_indices)]
        return rows

    def flag_matched(self, rows: np.ndarray) -> np.ndarray:
        """Flag the predicted instances that are in the pairs at `rows`."""
        return np.bincount(self.predicted[rows], minlength=len(self.scores)) > 0

    def count_outcomes(self, threshold: float) -> tuple[int, int, int, float]:
        """Return the true positives, false positives, false negatives and sum of matched IoUs."""
        rows = self.match(threshold)
        false_positives = int(np.sum(~self.flag_matched(rows) & ~self.is_ignored))
        return len(rows), false_positives, len(self.true_areas) - len(rows), self.iou[rows].sum()

    def find_splits(self) -> np.ndarray:
        """Return the true instances that contain most of two or more predicted ones."""
        is_contained = 2 * self.intersections > self.predicted_areas[self.predicted]
        return np.flatnonzero(np.bincount(self.true[is_contained]) > 1)

    def find_merges(self) -> np.ndarray:
        """Return the predicted instances that contain most of two or more true ones."""
        is_contained = 2 * self.intersections > self.true_areas[self.true]
        return np.flatnonzero(np.bincount(self.predicted[is_contained]) > 1)


def _count_pairs(
    true: ImageInstances, predicted: ImageInstances
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each co-occurring true and predicted id, and their pixel count."""
    (first, second), run_lengths = find_runs(true.image.reshape(-1), predicted.image.reshape(-1))
    base = predicted.count + 1
    keys, indices = np.unique(first.astype(np.int64) * base + second.clip(0), return_inverse=True)
    counts = np.bincount(indices, run_lengths)
    return keys // base, keys % base, counts


def _resolve_labels(
    true: ImageInstances, predicted: ImageInstances
) -> tuple[np.ndarray, np.ndarray]:
    if true.labels is None or predicted.labels is None:
        return np.full(true.count, ANY_CLASS), np.full(predicted.count, ANY_CLASS)
    true_labels = np.array(true.labels.tolist())
    predicted_labels = np.array(predicted.labels.tolist())
    if not true.count:
        return predicted_labels[:0], predicted_labels
    if not predicted.count:
        return true_labels, true_labels[:0]
    if (true_labels.dtype.kind == "U") != (predicted_labels.dtype.kind == "U"):
        raise ValueError("One of y_true and y_pred has names as labels, and the other numbers.")
    return true_labels, predicted_labels


def find_instance_overlaps(
    true: ImageInstances, predicted: ImageInstances, name: str
) -> InstanceOverlaps:
    if true.image.shape != predicted.image.shape:
        raise ValueError(
            f"In {name}, y_true has the size {true.image.shape}, but y_pred has "
            f"{predicted.image.shape}."
        )
    first, second, counts = _count_pairs(true, predicted)
    labelled = first >= 0
    total_areas = np.bincount(second, counts, predicted.count + 1)[1:]
    predicted_areas = np.bincount(second, counts * labelled, predicted.count + 1)[1:]
    true_labels, predicted_labels = _resolve_labels(true, predicted)
    is_overlap = (first > 0) & (second > 0)
    return InstanceOverlaps(
        true_areas=np.bincount(first[labelled], counts[labelled], true.count + 1)[1:],
        true_labels=true_labels,
        predicted_areas=predicted_areas,
        predicted_labels=predicted_labels,
        scores=np.ones(predicted.count) if predicted.scores is None else predicted.scores,
        is_ignored=2 * predicted_areas < total_areas,
        true=first[is_overlap] - 1,
        predicted=second[is_overlap] - 1,
        intersections=counts[is_overlap],
    )


def _align_targets(y_true: TargetLike, y_pred: TargetLike) -> tuple[TargetLike, TargetLike]:
    """Put true label volumes on the grids of predicted ones, where both declare a grid."""
    if is_loaded_volume(y_true) or is_loaded_volume(y_pred):
        y_true, y_pred = ([y] if getattr(y, "ndim", 0) == 3 else y for y in (y_true, y_pred))
    if isinstance(y_true, Iterator) or isinstance(y_pred, Iterator):
        return y_true, y_pred
    true, predicted = check_instance_batch(y_true), check_instance_batch(y_pred)
    if true.spatial_axes == predicted.spatial_axes == 3:
        true = reorient_instances(true, predicted)
    return true, predicted


def iter_instance_overlaps(y_true: TargetLike, y_pred: TargetLike) -> Iterator[InstanceOverlaps]:
    pairs = zip_longest(*map(iter_instances, _align_targets(y_true, y_pred)))
    for index, (true, predicted) in enumerate(pairs):
        if true is None or predicted is None:
            shorter = "y_true" if true is None else "y_pred"
            raise ValueError(
                f"y_true and y_pred differ in length: {shorter} ends after {index} image(s)."
            )
        yield find_instance_overlaps(true, predicted, f"sample {index}")
