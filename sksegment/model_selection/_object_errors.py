"""Evidence of missing, spurious, shifted and mislabelled objects, for instances and boxes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from sksegment._targets.box_overlap import BoxOverlaps, match_greedily
from sksegment.model_selection._objects import BOX_COLUMNS, ObjectComparison, Objects

#: From this IoU on, a prediction and an annotation are the same object, whatever their classes.
_MATCH_IOU = 0.5
#: From this IoU on, remaining objects of one class are paired. It is that of a square that is
#: shifted by 80% of its side.
_MIN_SHIFTED_IOU = 0.1
#: Models are least reliable on the smallest objects, such as those that the border cuts. Below this
#: quantile of a class's areas, the evidence decreases in proportion.
_SMALL_AREA_QUANTILE = 0.25
#: An annotation is not spurious if its match has this fraction of a correct prediction's median
#: score. Correct boxes commonly score that low.
_CONFIRMING_CONFIDENCE = 0.5


def tabulate_matches(
    comparison: ObjectComparison, image_index: int, threshold: float
) -> pd.DataFrame:
    """Return a row for each annotated object with its match, and for each unmatched prediction."""
    matches = _match_objects(comparison, threshold)
    true_count = len(comparison.true.labels)
    predicted_labels = np.full(true_count, None)
    predicted_labels[matches.second] = comparison.predicted.labels[matches.first]
    annotations = _tabulate_objects(comparison.true).assign(
        label=comparison.true.labels,
        predicted=predicted_labels,
        iou=np.bincount(matches.second, matches.iou, true_count),
        model_score=np.bincount(matches.second, comparison.scores[matches.first], true_count),
    )
    max_iou = np.zeros(len(comparison.scores))
    np.maximum.at(max_iou, comparison.overlaps.first, comparison.overlaps.iou)
    predictions = _tabulate_objects(comparison.predicted).assign(
        label=None,
        predicted=comparison.predicted.labels,
        iou=max_iou,
        model_score=comparison.scores,
    )
    is_unmatched = ~comparison.is_ignored
    is_unmatched[matches.first] = False
    return pd.concat([annotations, predictions[is_unmatched]]).assign(image=image_index)


def _tabulate_objects(objects: Objects) -> pd.DataFrame:
    columns = BOX_COLUMNS[objects.boxes.shape[1] // 2]
    return pd.DataFrame(objects.boxes, columns=columns).assign(area=objects.areas)


def _match_objects(comparison: ObjectComparison, threshold: float) -> BoxOverlaps:
    """Match by decreasing score, first the pairs that reach `_MATCH_IOU` and then the others.

    Predictions under the model's `threshold` come last, so that they hide no shifted annotation.
    """
    pairs = comparison.overlaps
    is_close = pairs.iou >= _MATCH_IOU
    is_shifted = (pairs.iou >= _MIN_SHIFTED_IOU) & comparison.has_same_label(pairs)
    is_confident = comparison.scores[pairs.first] >= threshold
    matches = pairs.where(np.zeros_like(is_close))
    for is_candidate in (is_close & is_confident, is_shifted & is_confident, is_close, is_shifted):
        is_free = ~np.isin(pairs.first, matches.first) & ~np.isin(pairs.second, matches.second)
        added = match_greedily(pairs.where(is_candidate & is_free), -comparison.scores)
        matches = BoxOverlaps(*map(np.concatenate, zip(matches, added)))
    return matches


def score_object_errors(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Return the rows of `tabulate_matches` with the most likely `error` and its `score`.

    Each score is from 0 to 1, and is discounted by how often the model makes that error itself.
    """
    rows = pd.concat(tables, ignore_index=True)
    is_annotated = rows["label"].notna()
    is_matched = is_annotated & rows["predicted"].notna()
    is_agreed = is_matched & (rows["label"] == rows["predicted"])
    classes = rows["label"].where(is_annotated, rows["predicted"])

    def compute_median(column: str) -> pd.Series:
        """Return the median of the correct predictions of each row's predicted class."""
        medians = rows[column].where(is_agreed).groupby(rows["predicted"]).transform("median")
        return medians.reindex(rows.index).fillna(1.0)

    confidence = (rows["model_score"] / compute_median("model_score")).clip(upper=1).fillna(0.0)
    recall = confidence.where(is_annotated).groupby(classes).transform("mean")
    precision = (confidence * is_matched).sum() / max(confidence.sum(), 1.0)
    # The row itself is not counted, so that a class with one annotation can be mislabelled.
    pair_counts = rows.groupby(["label", "predicted"])["image"].transform("size")
    confusion_rate = (pair_counts - 1) / is_annotated.groupby(classes).transform("sum")
    relative_iou = (rows["iou"] / compute_median("iou")).clip(upper=1)
    evidence = pd.DataFrame(
        {
            "missing": (confidence * precision * (1 - rows["iou"])).where(~is_annotated),
            "spurious": (recall * (1 - confidence / _CONFIRMING_CONFIDENCE)).where(is_annotated),
            "shifted": (confidence * (1 - relative_iou)).where(is_agreed),
            "mislabelled": (confidence * (1 - confusion_rate)).where(is_matched & ~is_agreed),
        }
    ).fillna(0.0)
    small_area = (
        rows["area"]
        .where(is_annotated)
        .groupby(classes)
        .transform("quantile", _SMALL_AREA_QUANTILE)
    )
    size_weight = (rows["area"] / small_area).clip(upper=1).fillna(1.0)
    errors = rows.assign(score=size_weight * evidence.max(axis=1), error=evidence.idxmax(axis=1))
    errors.loc[errors["error"] == "spurious", "predicted"] = None
    return errors[errors["score"] > 0]
