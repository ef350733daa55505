"""Metrics for instance segmentation."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sksegment._io.checks import check_sample_weight
from sksegment._targets.instance_overlaps import ANY_CLASS, InstanceOverlaps, iter_instance_overlaps
from sksegment._utils.params import UNIT_INTERVAL, check_param, fill_docstring
from sksegment._utils.types import ClassNames, TargetLike
from sksegment.metrics._report import Report, make_class_index
from sksegment.metrics._shared import (
    COCO_IOU_THRESHOLDS,
    COCO_MAX_DETECTIONS,
    DOCS,
    compute_interpolated_ap,
    compute_nanmean,
    divide_or_nan,
)

_IOU_THRESHOLDS = (0.5, 0.6, 0.7, 0.8, 0.9)

_DOCS = DOCS | {
    "instances": """
        y_true : label image, dict, or a set of them
            The true objects. Its negative pixels are excluded from both inputs, and so is an
            unmatched prediction that lies mostly on them. Label volumes must be in a list or a
            lazy sequence, because a plain 3-D array is a set of label images.
        y_pred : label image, dict, or a set of them
            The predicted objects. An iterator such as ``predict_iter(X)`` is streamed. If both
            inputs have "labels", only objects of the same class can match.
    """,
    "score": """
        Returns
        -------
        score : float
            From 0 to 1, or NaN if neither input contains an object.
    """,
}


def _pool_outcomes(
    images: list[InstanceOverlaps],
    thresholds: Sequence[float],
    sample_weight: ArrayLike | None = None,
) -> np.ndarray:
    """Return the true positives, false positives, false negatives and IoU sum per threshold."""
    outcomes = np.array([[image.count_outcomes(iou) for iou in thresholds] for image in images])
    weights = check_sample_weight(sample_weight, images)
    if weights is not None:
        outcomes *= weights[:, None, None]
    return outcomes.sum(axis=0).T


def _compute_instance_score(outcomes: np.ndarray) -> np.ndarray:
    true_positives, false_positives, false_negatives, _ = outcomes
    return divide_or_nan(true_positives, true_positives + false_positives + false_negatives)


def _compute_panoptic_quality(outcomes: np.ndarray) -> np.ndarray:
    true_positives, false_positives, false_negatives, iou_sum = outcomes
    return divide_or_nan(iou_sum, true_positives + false_positives / 2 + false_negatives / 2)


@fill_docstring(_DOCS)
def instance_score(
    y_true: TargetLike,
    y_pred: TargetLike,
    *,
    iou_threshold: float | None = None,
    sample_weight: ArrayLike | None = None,
) -> float:
    """Compute TP / (TP + FP + FN) over objects.

    Objects are matched one to one, and the counts are pooled over all images. StarDist calls this
    accuracy, and Cellpose, which averages it by image, average precision.

    Parameters
    ----------
    {instances}
    iou_threshold : float, default=None
        The minimum IoU of a match. By default, the mean over 0.5, 0.6, ..., 0.9.
    {sample_weight}

    {score}

    Examples
    --------
    >>> from sksegment.metrics import instance_score
    >>> instance_score([[1, 1, 1, 0, 2]], [[7, 7, 0, 0, 0]], iou_threshold=0.5)
    0.5
    """
    check_param("iou_threshold", iou_threshold, UNIT_INTERVAL, None)
    thresholds = _IOU_THRESHOLDS if iou_threshold is None else [iou_threshold]
    outcomes = _pool_outcomes(
        list(iter_instance_overlaps(y_true, y_pred)), thresholds, sample_weight
    )
    return float(_compute_instance_score(outcomes).mean())


@fill_docstring(_DOCS)
def panoptic_quality_score(
    y_true: TargetLike, y_pred: TargetLike, *, sample_weight: ArrayLike | None = None
) -> float:
    """Compute the sum of the matched IoUs over TP + FP / 2 + FN / 2, at an IoU threshold of 0.5.

    The counts are pooled over all images and classes.

    Parameters
    ----------
    {instances}
    {sample_weight}

    {score}

    Examples
    --------
    >>> from sksegment.metrics import panoptic_quality_score
    >>> panoptic_quality_score([[1, 1, 1, 1, 0, 2]], [[1, 1, 1, 0, 0, 0]])
    0.5
    """
    outcomes = _pool_outcomes(list(iter_instance_overlaps(y_true, y_pred)), [0.5], sample_weight)
    return float(_compute_panoptic_quality(outcomes)[0])


def _tabulate_predictions(images: list[InstanceOverlaps]) -> pd.DataFrame:
    """Return one row per predicted object, sorted by descending score."""
    blocks = []
    for image in images:
        matches = image.match(0.5)
        iou = np.bincount(image.predicted[matches], image.iou[matches], len(image.scores))
        is_matched = [image.flag_matched(image.match_by_score(t)) for t in COCO_IOU_THRESHOLDS]
        blocks.append(np.column_stack([image.scores, image.is_ignored, iou, *is_matched]))
    columns = ["score", "ignored", "iou", *COCO_IOU_THRESHOLDS]
    table = pd.DataFrame(np.vstack(blocks), columns=columns)
    table["label"] = [label for image in images for label in image.predicted_labels.tolist()]
    table["image"] = np.repeat(np.arange(len(images)), [len(block) for block in blocks])
    return table.sort_values("score", ascending=False, kind="stable")


def _compute_mask_ap(predicted: pd.DataFrame, true_count: int, threshold: float) -> float:
    if not true_count:
        return np.nan
    is_matched = predicted[threshold].to_numpy() > 0
    is_scored = is_matched | (predicted["ignored"].to_numpy() == 0)
    return compute_interpolated_ap(is_matched[is_scored], true_count)


def _score_class(predicted: pd.DataFrame, true_count: int, is_limited: bool) -> dict[str, float]:
    iou = predicted["iou"]
    true_positives = int((iou > 0).sum())
    false_positives = int(((iou == 0) & (predicted["ignored"] == 0)).sum())
    outcomes = np.array([true_positives, false_positives, true_count - true_positives, iou.sum()])
    if is_limited:
        predicted = predicted.groupby("image").head(COCO_MAX_DETECTIONS)
    precisions = [_compute_mask_ap(predicted, true_count, t) for t in COCO_IOU_THRESHOLDS]
    return {
        "instance_score_50": float(_compute_instance_score(outcomes)),
        "panoptic_quality": float(_compute_panoptic_quality(outcomes)),
        "mask_ap": float(np.mean(precisions)),
        "mask_ap_50": precisions[0],
        "n_true": true_count,
        "n_predicted": true_positives + false_positives,
    }


def _tabulate_classes(
    images: list[InstanceOverlaps], target_names: ClassNames | None
) -> pd.DataFrame:
    true_counts = Counter(label for image in images for label in image.true_labels.tolist())
    predicted = _tabulate_predictions(images)
    labels = sorted({*true_counts, *predicted["label"].tolist()}) or [ANY_CLASS]
    is_limited = max(len(image.true_areas) for image in images) <= COCO_MAX_DETECTIONS
    rows = [
        _score_class(predicted[predicted["label"] == label], true_counts[label], is_limited)
        for label in labels
    ]
    return pd.DataFrame(rows, make_class_index(np.array(labels), target_names))


def _score_image(image: InstanceOverlaps) -> dict[str, float]:
    outcomes = _pool_outcomes([image], _IOU_THRESHOLDS)
    true_positives, false_positives, false_negatives = outcomes[:3, 0].astype(int)
    true_count = true_positives + false_negatives
    return {
        "instance_score": _compute_instance_score(outcomes).mean(),
        "n_true": true_count,
        "n_predicted": true_positives + false_positives,
        "count_error": float(divide_or_nan(false_positives - false_negatives, true_count)),
        "splits": len(image.find_splits()),
        "merges": len(image.find_merges()),
    }


def _tabulate_thresholds(outcomes: np.ndarray) -> pd.DataFrame:
    true_positives, false_positives, false_negatives = outcomes[:3].astype(int)
    predicted_count = true_positives + false_positives
    true_count = true_positives + false_negatives
    columns = {
        "instance_score": _compute_instance_score(outcomes),
        "precision": divide_or_nan(true_positives, predicted_count),
        "recall": divide_or_nan(true_positives, true_count),
        "f1": divide_or_nan(2 * true_positives, predicted_count + true_count),
        "true_positives": true_positives,
        "false_positives": false_positives,
        "false_negatives": false_negatives,
    }
    return pd.DataFrame(columns, pd.Index(_IOU_THRESHOLDS, name="iou_threshold"))


@fill_docstring(_DOCS)
def evaluate_instances(
    y_true: TargetLike, y_pred: TargetLike, *, target_names: ClassNames | None = None
) -> Report:
    """Compute all instance metrics for the data set and per class, image and IoU threshold.

    A *split* is a true object that contains most of two or more predicted ones, and a *merge* the
    reverse. "count_error" is (predicted - true) / true, and "count_mae" the mean absolute error of
    the object count per image. Precision, recall and F1 are at an IoU of 0.5.

    "mask_ap" is COCO's average precision, which ranks predictions by their "scores". The top 100
    per class and image are scored; all are scored if an image contains over 100 true objects.

    Parameters
    ----------
    {instances}
    target_names : list or dict, default=None
        The name of each label.

    Returns
    -------
    report : Report
        ``summary`` is a Series; ``per_class``, ``per_image`` and ``per_threshold`` are DataFrames.

    Examples
    --------
    >>> from sksegment.metrics import evaluate_instances
    >>> report = evaluate_instances([[1, 1, 2, 2, 0, 3]], [[1, 1, 1, 1, 0, 2]])
    >>> report.summary[["count_mae", "splits", "merges"]].tolist()
    [1.0, 0.0, 1.0]
    """
    images = list(iter_instance_overlaps(y_true, y_pred))
    outcomes = _pool_outcomes(images, _IOU_THRESHOLDS)
    per_class = _tabulate_classes(images, target_names)
    per_image = pd.DataFrame(map(_score_image, images)).rename_axis("image")
    per_threshold = _tabulate_thresholds(outcomes)
    count_errors = per_image["n_predicted"] - per_image["n_true"]
    summary = {
        "instance_score": _compute_instance_score(outcomes).mean(),
        "instance_score_50": _compute_instance_score(outcomes)[0],
        "panoptic_quality": _compute_panoptic_quality(outcomes)[0],
        "mask_ap": compute_nanmean(per_class["mask_ap"].to_numpy()),
        "mask_ap_50": compute_nanmean(per_class["mask_ap_50"].to_numpy()),
        **per_threshold.loc[0.5, ["precision", "recall", "f1"]],
        "count_error": divide_or_nan(count_errors.sum(), per_image["n_true"].sum()),
        "count_mae": count_errors.abs().mean(),
        "splits": per_image["splits"].sum(),
        "merges": per_image["merges"].sum(),
    }
    return Report(
        summary=pd.Series({name: float(value) for name, value in summary.items()}),
        per_class=per_class,
        per_image=per_image,
        per_threshold=per_threshold,
    )
