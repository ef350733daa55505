"""All segmentation metrics, computed in one pass over the masks."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sksegment._targets.histogram import LabelHistogram
from sksegment._targets.masks import compute_label_histogram, find_classes
from sksegment._targets.schema import find_names
from sksegment._utils.params import BOOL, check_param, fill_docstring
from sksegment._utils.types import IgnoreIndex, TargetLike
from sksegment.metrics._boundary import BoundaryF1, BoundaryScores
from sksegment.metrics._multilabel import (
    MultilabelPairs,
    count_channels,
    iter_channels,
    resolve_multilabel,
)
from sksegment.metrics._pairs import MaskPairs, MetricAccumulator
from sksegment.metrics._rates import compute_rates, count_objects
from sksegment.metrics._report import Report, make_class_index
from sksegment.metrics._shared import DOCS, compute_nanmean, select_labels
from sksegment.metrics._tables import (
    ContingencyTable,
    compute_marginals,
    count_pair,
    score_marginals,
)


class _SegmentationEvaluator:
    """Accumulator of per-image statistics.

    `boundary_f1` is None for volumes. `background` is None if objects are not counted.
    """

    def __init__(
        self, ignore: int | None, boundary_f1: BoundaryF1 | None, background: int | None
    ) -> None:
        self.ignore = ignore
        self.boundary_f1 = boundary_f1
        self.background = background
        self.total = ContingencyTable()
        self.marginals = MetricAccumulator(3)
        self.boundary_scores = MetricAccumulator(1)
        self.object_counts = MetricAccumulator(4)

    def add_pairs(self, pairs: MaskPairs) -> None:
        for table, classes, object_counts, boundary in pairs.map(self._measure_pair):
            self.total.add(table)
            matrix = table.to_confusion_matrix(classes, self.ignore)
            self.marginals.append(classes, *compute_marginals(matrix))
            self.object_counts.append(classes[self._is_object_class(classes)], *object_counts)
            if boundary is not None:
                self.boundary_scores.append(boundary.labels, boundary.scores)

    def _measure_pair(
        self, true: np.ndarray, predicted: np.ndarray
    ) -> tuple[ContingencyTable, np.ndarray, np.ndarray, BoundaryScores | None]:
        """Return the table, classes, object counts and boundary scores. This is thread-safe."""
        table = count_pair(true, predicted)
        classes = table.find_classes(self.ignore)
        boundary = None if self.boundary_f1 is None else self.boundary_f1(true, predicted)
        object_classes = classes[self._is_object_class(classes)]
        return table, classes, count_objects(true, predicted, object_classes, self.ignore), boundary

    def make_report(self, labels: np.ndarray, index: pd.Index, **tables: pd.DataFrame) -> Report:
        is_volumetric = self.boundary_f1 is None
        marginals = self.marginals.to_array(labels).astype(np.int64)
        image_scores = score_marginals(marginals)
        if is_volumetric:
            scores = {name: compute_nanmean(table, axis=0) for name, table in image_scores.items()}
        else:
            scores = score_marginals(marginals.sum(axis=1))
        support = marginals[1].sum(axis=0)
        summary = _average_over_classes(scores, support)
        per_image = _average_over_classes(image_scores, marginals[1])
        per_class = {name: scores[name] for name in ("accuracy", "iou", "dice")}
        if not is_volumetric:
            (boundary_scores,) = self.boundary_scores.to_array(labels, fill_value=np.nan)
            per_class["bf"] = compute_nanmean(boundary_scores, axis=0)
            per_image["mean_bf"] = compute_nanmean(boundary_scores, axis=1)
            summary["mean_bf"] = compute_nanmean(per_image["mean_bf"])
        object_counts = self.object_counts.to_array(labels).sum(axis=1)
        object_counts[:, ~self._is_object_class(labels)] = np.nan
        return Report(
            summary=pd.Series({name: float(value) for name, value in summary.items()}),
            per_class=pd.DataFrame({**per_class, "pixels": support}, index),
            per_image=pd.DataFrame(per_image).rename_axis("image"),
            **tables,
            rates=pd.DataFrame(compute_rates(marginals, object_counts), index),
        )

    def _is_object_class(self, labels: np.ndarray) -> np.ndarray:
        return (labels != self.background) & (self.background is not None)


class _MultilabelEvaluator(_SegmentationEvaluator):
    """Scores each channel as a binary mask. No channel is the background."""

    def add_channels(self, pairs: MultilabelPairs, channels: np.ndarray) -> None:
        for marginals, object_counts, scores in pairs.map(partial(self._measure, channels)):
            self.marginals.append(channels, *marginals)
            self.object_counts.append(channels, *object_counts)
            self.boundary_scores.append(channels, scores)

    def _measure(
        self, channels: np.ndarray, true: np.ndarray, predicted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        marginals = count_channels(true, predicted, channels)
        object_counts = np.zeros((4, len(channels)), np.int64)
        scores = np.full(len(channels), np.nan)
        for column, pair in enumerate(iter_channels(true, predicted, channels)):
            if self.background is not None and marginals[:, column].any():
                object_counts[:, [column]] = count_objects(*pair, np.array([1]), None)
            if self.boundary_f1 is not None:
                scores[column] = self.boundary_f1.score_channel(*pair)
        return marginals, object_counts, scores


def _find_background(
    histogram: LabelHistogram, classes: np.ndarray, objects: bool | str
) -> int | None:
    """Return the most frequent class, or None if objects are not to be counted."""
    check_param("objects", objects, "auto", BOOL)
    if not objects or not len(classes):
        return None
    pixel_counts = histogram.counts[np.isin(histogram.values, classes)]
    # Without a majority class, as in street scenes, connected components are not objects.
    if objects == "auto" and 2 * pixel_counts.max() < pixel_counts.sum():
        return None
    return int(classes[pixel_counts.argmax()])


def _average_over_classes(
    scores: dict[str, np.ndarray], support: np.ndarray
) -> dict[str, np.ndarray]:
    return {
        "global_accuracy": compute_nanmean(scores["accuracy"], support, axis=-1),
        "mean_accuracy": compute_nanmean(scores["accuracy"], axis=-1),
        "mean_iou": compute_nanmean(scores["iou"], axis=-1),
        "weighted_iou": compute_nanmean(scores["iou"], support, axis=-1),
        "mean_dice": compute_nanmean(scores["dice"], axis=-1),
    }


@fill_docstring(DOCS)
def evaluate_segmentation(
    y_true: TargetLike,
    y_pred: TargetLike,
    *,
    labels: ArrayLike | None = None,
    target_names: Any = None,
    ignore_index: IgnoreIndex = "auto",
    tolerance: float | None = None,
    one_sided: str = "zero",
    objects: bool | str = "auto",
    multilabel: bool = False,
) -> Report:
    """Score predicted masks for the data set, for each class and for each image.

    Volumes are scored case by case and then averaged, and have no boundary F1.

    Parameters
    ----------
    {masks}
    {labels}
    target_names : list, dict or fitted model, default=None
        The name of each label, for the tables. By default, those of the loader of `y_true`.
    {ignore_index}
    {boundary}
    objects : "auto" or bool, default="auto"
        Whether to count objects: the connected components of all but the most frequent class.
        "auto" counts them if that class covers half of the labelled pixels.
    {multilabel}

    Returns
    -------
    report : Report
        ``summary`` is a Series of ``global_accuracy``, ``mean_accuracy``, ``mean_iou``,
        ``weighted_iou``, ``mean_dice`` and ``mean_bf``; ``per_image`` has the same for each image.
        ``per_class`` has ``accuracy``, ``iou``, ``dice``, ``bf`` and ``pixels``. ``confusion``
        counts pixels by true class (rows) and predicted class; multilabel masks have none.

        ``rates`` has, for each class, its ``pixel_precision`` and ``pixel_recall``; its true
        ``objects``, the fraction of predicted objects that overlap one (``object_precision``) and
        the fraction that are overlapped (``object_recall``); the ``images`` that contain it, the
        fraction of those in which it is predicted (``image_recall``), and the same fraction of the
        other images (``image_false_alarms``).

    Examples
    --------
    >>> from sksegment.metrics import evaluate_segmentation
    >>> report = evaluate_segmentation([[0, 0], [1, 1]], [[0, 1], [1, 1]], target_names=["a", "b"])
    >>> report.per_class["iou"].round(2).to_dict()
    {'a': 0.5, 'b': 0.67}
    """
    if resolve_multilabel(multilabel, y_true):
        check_param("objects", objects, "auto", BOOL)
        masks = MultilabelPairs(y_true, y_pred, ignore_index=ignore_index)
        channels = masks.select_channels(labels)
        index = make_class_index(channels, find_names(target_names, masks.true), masks.classes)
        boundary_f1 = None if masks.is_volumetric else BoundaryF1(tolerance, one_sided, None)
        channel_evaluator = _MultilabelEvaluator(None, boundary_f1, -1 if objects else None)
        channel_evaluator.add_channels(masks, channels)
        return channel_evaluator.make_report(channels, index)
    pairs = MaskPairs(y_true, y_pred)
    histogram = compute_label_histogram(pairs.true)
    classes, ignore = find_classes(pairs.true, histogram, ignore_index)
    select_labels(labels, classes)  # Validate `labels` before the expensive pass.
    boundary_f1 = None if pairs.is_volumetric else BoundaryF1(tolerance, one_sided, ignore)
    background = _find_background(histogram, classes, objects)
    evaluator = _SegmentationEvaluator(ignore, boundary_f1, background)
    evaluator.add_pairs(pairs)

    total = evaluator.total
    pairs.check_encoding(total.true, total.predicted, ignore_index)
    present = total.find_classes(ignore)
    selected = select_labels(labels, present, exclude_background=pairs.is_volumetric)
    names = find_names(target_names, pairs.true, pairs.predicted)
    # The confusion matrix of volumes includes the background, which most errors involve.
    confusion_labels = select_labels(labels, present)
    index = make_class_index(confusion_labels, names, present)
    counts = total.to_confusion_matrix(confusion_labels, ignore)[:-1, :-1]
    confusion = pd.DataFrame(counts, index.rename("true"), index.rename("predicted"))
    return evaluator.make_report(
        selected, make_class_index(selected, names, present), confusion=confusion
    )
