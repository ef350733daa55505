"""Metrics from pixel counts: pooled over a set of images, and case by case for volumes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sksegment._targets.histogram import LabelHistogram, ValueCounts
from sksegment._targets.masks import find_classes, refine_histogram
from sksegment._utils.params import check_param, fill_docstring
from sksegment._utils.types import IgnoreIndex, TargetLike
from sksegment.metrics._multilabel import MultilabelPairs, resolve_multilabel
from sksegment.metrics._pairs import MaskPairs
from sksegment.metrics._shared import (
    DOCS,
    average_scores,
    check_average,
    compute_nanmean,
    divide_or_nan,
    select_labels,
)
from sksegment.metrics._tables import (
    ContingencyTable,
    compute_marginals,
    count_pairs,
    score_marginals,
)

_DOCS = DOCS | {
    "parameters_and_returns": """
        Parameters
        ----------
        {masks}
        {labels}
        {average}
        {ignore_index}
        {sample_weight}
        {multilabel}

        {score}
    """
}


def _pool_tables(
    pairs: MaskPairs, tables: Iterable[ContingencyTable], ignore_index: IgnoreIndex
) -> tuple[ContingencyTable, int | None]:
    """Return the weighted sum of `tables`, and `ignore_index` resolved from the true masks."""
    total = ContingencyTable()

    def add_table(index: int, table: ContingencyTable) -> ValueCounts:
        total.add(table, 1 if pairs.weights is None else pairs.weights[index])
        return table.true, table.counts.sum(axis=1)

    histogram = LabelHistogram.from_counts(
        add_table(index, table) for index, table in enumerate(tables)
    )
    if len(histogram) < len(pairs.true) and ignore_index == "auto":
        histogram = refine_histogram(pairs.true, histogram)
    _, ignore = find_classes(pairs.true, histogram, ignore_index)
    pairs.check_encoding(total.true, total.predicted, ignore_index)
    return total, ignore


def _compute_confusion(
    pairs: MaskPairs, labels: ArrayLike | None, ignore_index: IgnoreIndex
) -> np.ndarray:
    total, ignore = _pool_tables(pairs, pairs.map_batches(count_pairs), ignore_index)
    return total.to_confusion_matrix(select_labels(labels, total.find_classes(ignore)), ignore)


def _compute_score(
    metric: str,
    y_true: TargetLike,
    y_pred: TargetLike,
    labels: ArrayLike | None,
    average: str | None,
    ignore_index: IgnoreIndex,
    sample_weight: ArrayLike | None,
    multilabel: bool,
) -> float | np.ndarray:
    check_average(average)
    if resolve_multilabel(multilabel, y_true):
        channel_pairs = MultilabelPairs(y_true, y_pred, sample_weight, ignore_index)
        marginals = channel_pairs.count_marginals(channel_pairs.select_channels(labels))
        return _average_cases(metric, channel_pairs, marginals, average)
    pairs = MaskPairs(y_true, y_pred, sample_weight)
    if not pairs.is_volumetric:
        marginals = compute_marginals(_compute_confusion(pairs, labels, ignore_index))
        return average_scores(score_marginals(marginals)[metric], marginals[1], average)
    tables = list(pairs.map_windows(count_pairs))
    total, ignore = _pool_tables(pairs, tables, ignore_index)
    classes = select_labels(labels, total.find_classes(ignore), exclude_background=True)
    matrices = (table.to_confusion_matrix(classes, ignore) for table in tables)
    marginals = np.stack([compute_marginals(matrix) for matrix in matrices], axis=1)
    return _average_cases(metric, pairs, marginals, average)


def _average_cases(
    metric: str, pairs: MaskPairs, marginals: np.ndarray, average: str | None
) -> float | np.ndarray:
    """Score (3, cases, classes) `marginals`: volumes case by case, and images pooled."""
    weights = pairs.get_weights_or_ones()
    if pairs.is_volumetric:
        scores = compute_nanmean(score_marginals(marginals)[metric], weights[:, None], axis=0)
    else:
        scores = score_marginals(weights @ marginals)[metric]
    return average_scores(scores, weights @ marginals[1], average)


@fill_docstring(_DOCS)
def jaccard_score(
    y_true: TargetLike,
    y_pred: TargetLike,
    *,
    labels: ArrayLike | None = None,
    average: str | None = "macro",
    ignore_index: IgnoreIndex = "auto",
    sample_weight: ArrayLike | None = None,
    multilabel: bool = False,
) -> Any:
    """Compute intersection over union (IoU) from pixel counts pooled over all masks.

    Pixels that are unlabelled in `y_true` are excluded. An unlabelled prediction is a false
    negative.

    {parameters_and_returns}

    Examples
    --------
    >>> from sksegment.metrics import jaccard_score
    >>> jaccard_score([[0, 0], [1, 1]], [[0, 1], [1, 1]], average=None).round(2).tolist()
    [0.5, 0.67]
    """
    return _compute_score(
        "iou", y_true, y_pred, labels, average, ignore_index, sample_weight, multilabel
    )


@fill_docstring(_DOCS)
def dice_score(
    y_true: TargetLike,
    y_pred: TargetLike,
    *,
    labels: ArrayLike | None = None,
    average: str | None = "macro",
    ignore_index: IgnoreIndex = "auto",
    sample_weight: ArrayLike | None = None,
    multilabel: bool = False,
) -> Any:
    """Compute the Dice coefficient, 2 IoU / (1 + IoU), from pixel counts pooled over all masks.

    {parameters_and_returns}

    Examples
    --------
    >>> from sksegment.metrics import dice_score
    >>> dice_score([[0, 0], [1, 1]], [[0, 1], [1, 1]], labels=[1])
    0.8
    """
    return _compute_score(
        "dice", y_true, y_pred, labels, average, ignore_index, sample_weight, multilabel
    )


@fill_docstring(_DOCS)
def pixel_accuracy_score(
    y_true: TargetLike,
    y_pred: TargetLike,
    *,
    labels: ArrayLike | None = None,
    average: str | None = "macro",
    ignore_index: IgnoreIndex = "auto",
    sample_weight: ArrayLike | None = None,
    multilabel: bool = False,
) -> Any:
    """Compute the fraction of each class's pixels that is predicted correctly.

    The default is the mean class accuracy. ``average="weighted"`` is the global accuracy: the
    fraction of all labelled pixels.

    {parameters_and_returns}

    Examples
    --------
    >>> from sksegment.metrics import pixel_accuracy_score
    >>> pixel_accuracy_score([[0, 0], [0, 1]], [[0, 0], [0, 0]], average="weighted")
    0.75
    """
    return _compute_score(
        "accuracy", y_true, y_pred, labels, average, ignore_index, sample_weight, multilabel
    )


@fill_docstring(_DOCS)
def precision_score(
    y_true: TargetLike,
    y_pred: TargetLike,
    *,
    labels: ArrayLike | None = None,
    average: str | None = "macro",
    ignore_index: IgnoreIndex = "auto",
    sample_weight: ArrayLike | None = None,
    multilabel: bool = False,
) -> Any:
    """Compute the fraction of the pixels predicted as a class that belong to that class.

    A class that is true but never predicted scores 0, as in scikit-learn.

    {parameters_and_returns}

    Examples
    --------
    >>> from sksegment.metrics import precision_score
    >>> precision_score([[0, 0], [1, 1]], [[0, 1], [1, 1]], average=None).round(2).tolist()
    [1.0, 0.67]
    """
    return _compute_score(
        "precision", y_true, y_pred, labels, average, ignore_index, sample_weight, multilabel
    )


@fill_docstring(_DOCS)
def recall_score(
    y_true: TargetLike,
    y_pred: TargetLike,
    *,
    labels: ArrayLike | None = None,
    average: str | None = "macro",
    ignore_index: IgnoreIndex = "auto",
    sample_weight: ArrayLike | None = None,
    multilabel: bool = False,
) -> Any:
    """Compute the fraction of a class's true pixels that are predicted as that class.

    It equals :func:`pixel_accuracy_score`, and is the counterpart of :func:`precision_score`.

    {parameters_and_returns}

    Examples
    --------
    >>> from sksegment.metrics import recall_score
    >>> recall_score([[0, 0], [1, 1]], [[0, 1], [1, 1]], average=None).round(2).tolist()
    [0.5, 1.0]
    """
    return _compute_score(
        "accuracy", y_true, y_pred, labels, average, ignore_index, sample_weight, multilabel
    )


@fill_docstring(_DOCS)
def confusion_matrix(
    y_true: TargetLike,
    y_pred: TargetLike,
    *,
    labels: ArrayLike | None = None,
    ignore_index: IgnoreIndex = "auto",
    sample_weight: ArrayLike | None = None,
    normalize: str | None = None,
) -> np.ndarray:
    """Count pixels by true class (rows) and predicted class (columns).

    Parameters
    ----------
    {masks}
    {labels}
    {ignore_index}
    {sample_weight}
    normalize : {"true", "pred", "all"} or None, default=None
        Divide by the sum of each row, of each column or of the matrix.

    Returns
    -------
    matrix : ndarray of shape (n_classes, n_classes)
        Exact int64 counts, unless weighted or normalised.

    Examples
    --------
    >>> from sksegment.metrics import confusion_matrix
    >>> confusion_matrix([[0, 0], [1, -1]], [[0, 1], [1, 1]]).tolist()
    [[1, 1], [0, 1]]
    """
    check_param("normalize", normalize, "true", "pred", "all", None)
    pairs = MaskPairs(y_true, y_pred, sample_weight)
    matrix = _compute_confusion(pairs, labels, ignore_index)[:-1, :-1]
    if normalize is None:
        return matrix
    axis = {"true": 1, "pred": 0, "all": None}[normalize]
    return np.nan_to_num(divide_or_nan(matrix, matrix.sum(axis=axis, keepdims=True)))


iou_score = jaccard_score
