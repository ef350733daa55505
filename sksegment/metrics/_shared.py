"""Class selection, averaging and parameter documentation shared by the metrics."""

import numpy as np
from numpy.typing import ArrayLike

from sksegment._utils.params import check_param

DOCS = {
    "masks": """
        y_true : mask or set of masks
            The true labels: arrays, paths or a loader's lazy sequence.
        y_pred : mask or set of masks
            The predicted labels. An iterator such as ``predict_iter(X)`` is streamed.
    """,
    "boxes": """
        y_true : array of shape (n_images, 5) or list of dict
            The true boxes, as ``[label, x1, y1, x2, y2]`` or with "boxes" and "labels".
        y_pred : array of shape (n_images, 5) or list of dict
            The predicted boxes. The boxes of a dict are ranked by its "scores".
    """,
    "labels": """
        labels : array-like, default=None
            The classes to score, in order. By default, all that occur, sorted; for volumes, which
            are scored case by case, all except 0.
    """,
    "average": """
        average : {"macro", "weighted"} or None, default="macro"
            The unweighted mean over classes, the mean weighted by support, or one score per class.
    """,
    "ignore_index": """
        ignore_index : "auto", int or None, default="auto"
            The value that means unlabelled, besides negative ones. "auto" uses the setting of the
            loader of `y_true`, or else 255 if a true mask also contains a label in 1..25.
    """,
    "sample_weight": """
        sample_weight : array-like of shape (n_images,), default=None
            The weight of each image.
    """,
    "multilabel": """
        multilabel : bool, default=False
            Whether each mask has one boolean channel for each class. `labels` are then channel
            indices, and -1 in `y_true` excludes a pixel from one class. A `y_true` that was loaded
            with ``multilabel=True`` is always scored in this way.
    """,
    "boundary": """
        tolerance : float, default=None
            Boundary pixels match at a distance strictly below this. By default, 0.75% of the
            image diagonal.
        one_sided : {"zero", "skip"}, default="zero"
            Whether a class that occurs in only one of the two masks scores 0 or is excluded.
            MATLAB excludes it, which rewards missing a class altogether.
    """,
    "score": """
        Returns
        -------
        score : float, or ndarray of shape (n_classes,) if ``average=None``
            From 0 to 1. An undefined class score is NaN and is excluded from means.
    """,
}

# The COCO protocol: the IoU thresholds of a true positive, the recalls at which precision is
# sampled, and the maximum number of predictions per class and image.
COCO_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_COCO_RECALLS = np.linspace(0, 1, 101)
COCO_MAX_DETECTIONS = 100


def compute_interpolated_ap(is_true_positive: np.ndarray, true_count: int) -> float:
    """Return COCO's average precision for predictions sorted by descending score."""
    true_positives = np.cumsum(is_true_positive)
    precision = true_positives / np.arange(1, len(true_positives) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    indices = np.searchsorted(true_positives / true_count, _COCO_RECALLS)
    return float(np.append(envelope, 0)[indices].mean())


def divide_or_nan(numerator: np.ndarray | float, denominator: np.ndarray | float) -> np.ndarray:
    result = np.full(np.shape(numerator), np.nan)
    return np.divide(numerator, denominator, out=result, where=np.not_equal(denominator, 0))


def compute_nanmean(
    values: np.ndarray, weights: np.ndarray | None = None, axis: int | None = None
) -> np.ndarray:
    """Return the weighted mean of the `values` that are not NaN."""
    weights = ~np.isnan(values) * (1.0 if weights is None else weights)
    return divide_or_nan(np.nansum(values * weights, axis=axis), weights.sum(axis=axis))


def check_average(average: str | None) -> None:
    check_param("average", average, "macro", "weighted", None)


def average_scores(
    scores: np.ndarray, support: np.ndarray, average: str | None
) -> float | np.ndarray:
    if average is None:
        return scores
    return float(compute_nanmean(scores, support if average == "weighted" else None))


def select_labels(
    labels: ArrayLike | None, present: np.ndarray, *, exclude_background: bool = False
) -> np.ndarray:
    """Validate `labels`. If it is None, return `present`, without 0 if `exclude_background`."""
    if exclude_background:
        present = present[present != 0]
    if labels is None:
        return present
    selected = np.asarray(labels)
    if selected.ndim != 1 or not 0 < len(selected) == len(np.unique(selected)):
        raise ValueError(f"labels must be a non-empty list of distinct classes; got {labels!r}.")
    if len(present) and (selected.dtype.kind in "UO") != (present.dtype.kind in "UO"):
        raise ValueError(f"labels must be target values, such as {present[0]}; got {labels!r}.")
    return selected


def find_indices(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the index of each of `labels` in `classes`, or `len(classes)` if it is absent."""
    indices = {label: index for index, label in enumerate(classes.tolist())}
    return np.array([indices.get(label, len(classes)) for label in labels.tolist()], np.intp)
