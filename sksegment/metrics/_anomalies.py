"""Scores of anomaly maps."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sksegment._io.checks import check_same_size
from sksegment._io.sequence import LazySequence
from sksegment._targets.anomalies import ANOMALY_SCHEMA, check_anomaly_target
from sksegment._utils.params import Constraint, check_param, is_real
from sksegment._utils.types import TargetLike
from sksegment.metrics._report import Report

#: Pixel values are counted by their leading bits as float32, which keeps four significant digits.
_LEVEL_BITS = 22
_NUMBER = Constraint("a number", is_real)


def _compute_auroc_from_counts(good: np.ndarray, anomalous: np.ndarray) -> float:
    """Return the AUROC from the counts of each class at increasing values. A tie counts half."""
    pair_count = float(good.sum()) * float(anomalous.sum())
    if not pair_count:
        return np.nan
    return float(anomalous @ (good.cumsum() - good / 2) / pair_count)


def compute_auroc(
    is_anomalous: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None
) -> float:
    """Return the area under the ROC curve, or NaN unless both classes occur."""
    weights = np.ones(len(scores)) if weights is None else weights
    _, ranks = np.unique(scores, return_inverse=True)
    return _compute_auroc_from_counts(
        np.bincount(ranks, weights * ~is_anomalous), np.bincount(ranks, weights * is_anomalous)
    )


def _quantize_values(values: np.ndarray) -> np.ndarray:
    """Return an index below ``2**_LEVEL_BITS`` that increases with each float32 value."""
    bits = (values + np.float32(0)).view(np.uint32)  # the sum turns -0.0 into 0.0
    return np.where(values < 0, ~bits, bits | np.uint32(1 << 31)) >> (32 - _LEVEL_BITS)


def _check_anomaly_map(anomaly_map: ArrayLike, index: int) -> np.ndarray:
    values = np.asarray(anomaly_map, np.float32)
    if values.ndim != 2 or not np.isfinite(values).all():
        raise ValueError(
            f"Anomaly map {index} must be a (height, width) array of finite numbers; got one of "
            f"shape {values.shape}."
        )
    return values


def evaluate_anomalies(
    y_true: TargetLike, anomaly_maps: Iterable[ArrayLike], *, threshold: float
) -> Report:
    """Score anomaly maps by image and by pixel, in constant memory.

    Parameters
    ----------
    y_true : masks or array-like of shape (n_images,)
        A mask for each image, in which positive values are anomalous and negative ones unlabelled.
        Or 0 for each good image and 1 for each anomalous one.
    anomaly_maps : iterable of arrays
        The result of ``predict_anomaly_map``, or an iterator. An image's score is its maximum.
    threshold : float
        The score above which an image is flagged, such as a fitted model's ``threshold_``.

    Returns
    -------
    report : Report
        ``summary`` has ``image_auroc``, ``pixel_auroc``, the fraction of good images that are
        flagged (``false_alarm_rate``) and that of anomalous ones (``detection_rate``). An undefined
        score is NaN. ``per_class`` counts the ``images`` and the ``flagged`` ones. ``per_image``
        has the ``true`` class, the ``anomaly_score``, whether it is ``flagged``, and its ``margin``
        from the threshold, which is negative for an error.

    Examples
    --------
    >>> from sksegment.metrics import evaluate_anomalies
    >>> masks = [[[0, 0]], [[0, 1]]]
    >>> report = evaluate_anomalies(masks, [[[0.1, 0.2]], [[0.1, 0.7]]], threshold=0.5)
    >>> report.summary.to_dict()
    {'image_auroc': 1.0, 'pixel_auroc': 1.0, 'false_alarm_rate': 0.0, 'detection_rate': 1.0}
    """
    check_param("threshold", threshold, _NUMBER)
    target = check_anomaly_target(y_true)
    is_anomalous = np.zeros(len(target), bool) if isinstance(target, LazySequence) else target
    scores = np.empty(len(target), np.float32)
    pixel_counts = np.zeros((2, 1 << _LEVEL_BITS), np.int64)
    maps = iter(anomaly_maps)
    length_error = ValueError(f"anomaly_maps must have {len(target)} maps, the length of y_true.")
    for index in range(len(target)):
        if (anomaly_map := next(maps, None)) is None:
            raise length_error
        values = _check_anomaly_map(anomaly_map, index)
        scores[index] = values.max()
        if isinstance(target, LazySequence):
            mask = target.read(index)
            check_same_size(values.shape, mask.shape, target.format_sample(index))
            is_anomalous[index] = mask.max() > 0
            levels = _quantize_values(values)
            np.add.at(pixel_counts[0], levels[mask == 0], 1)
            np.add.at(pixel_counts[1], levels[mask > 0], 1)
    if next(maps, None) is not None:
        raise length_error
    is_flagged = scores > threshold
    classes = pd.Index(ANOMALY_SCHEMA.names.values(), name="class")
    per_class = pd.DataFrame(
        {
            "images": np.bincount(is_anomalous, minlength=2),
            "flagged": np.bincount(is_anomalous[is_flagged], minlength=2),
        },
        classes,
    )
    rates = per_class["flagged"] / per_class["images"]
    summary = {
        "image_auroc": compute_auroc(is_anomalous, scores),
        "pixel_auroc": _compute_auroc_from_counts(pixel_counts[0], pixel_counts[1]),
        "false_alarm_rate": rates["good"],
        "detection_rate": rates["anomalous"],
    }
    per_image = {
        "true": classes[is_anomalous.astype(int)],
        "anomaly_score": scores,
        "flagged": is_flagged,
        "margin": np.where(is_anomalous, scores - threshold, threshold - scores),
    }
    return Report(
        summary=pd.Series(summary), per_class=per_class, per_image=pd.DataFrame(per_image)
    )
