"""Tuning of a model's threshold for a target recall."""

import math

import numpy as np
from scipy import ndimage
from skimage.morphology import area_opening
from sklearn.base import BaseEstimator

from sksegment._io.checks import check_same_length, check_same_size
from sksegment._postprocessing.boxes import MAX_RANKING_THRESHOLD
from sksegment._prediction.base import get_predictor
from sksegment._prediction.masks import resolve_mask_options
from sksegment._targets.box_overlap import RANKING_THRESHOLD, match_greedily
from sksegment._targets.masks import read_masks_with_schema
from sksegment._targets.multilabel import is_multilabel
from sksegment._targets.schema import LabelSchema
from sksegment._tasks.automatic.estimator import AutoSegmenter
from sksegment._tasks.detection.base import Detector
from sksegment._tasks.semantic.base import Segmenter
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.params import Constraint, InvalidParameterError, check_param, is_real
from sksegment._utils.types import ImagesLike, TargetLike
from sksegment.model_selection._estimators import ObjectEstimator, find_estimator
from sksegment.model_selection._objects import (
    ObjectComparison,
    check_objects,
    iter_comparisons,
    validate_images,
)

_FRACTION = Constraint("a number in (0, 1]", lambda value: is_real(value) and 0 < value <= 1)
#: In a batch of another size, a probability may be rounded slightly lower.
_MARGIN = 1e-4
#: The (lowest, highest) thresholds between which a higher one only removes predictions. Above
#: `MAX_RANKING_THRESHOLD`, a detector also suppresses an object's second labels.
_BOX_THRESHOLD_RANGES = [
    (MAX_RANKING_THRESHOLD * (1 + 2 * _MARGIN), 1.0),
    (RANKING_THRESHOLD, MAX_RANKING_THRESHOLD),
]
_INSTANCE_THRESHOLD_RANGES = [(0.0, 1.0)]


def tune_threshold(
    model: BaseEstimator,
    X: ImagesLike,
    y: TargetLike,
    *,
    recall: float = 0.9,
    by: str = "auto",
    iou_threshold: float = 0.5,
) -> float | list[float]:
    """Set a fitted model's threshold to the highest that reaches a target recall.

    For masks, this sets `threshold`. The first class is the background, and all others together
    are the positive class. With ``multilabel=True``, each class gets its own threshold. For
    instances and boxes, this sets `score_threshold`, and raises a ValueError if the model misses
    too many objects at every threshold. Set `min_size` or `min_area` first.

    Parameters
    ----------
    model : segmenter, detector, Pipeline or search
        The fitted model, which is modified in place.
    X : images or volumes
        Images that the model did not train on. It is overconfident on its training images.
    y : masks, instances or boxes
        Their true labels.
    recall : float, default=0.9
        The target recall. On new images it is reached on average, and not every time.
    by : {"auto", "pixel", "object", "image"}, default="auto"
        The unit of recall. "auto" is "pixel" for masks, and otherwise "object". An object of a
        mask is a connected region, and is detected if any of its pixels is. An image with an
        object is detected if anything is predicted in it.
    iou_threshold : float, default=0.5
        An instance or a box is detected if a prediction of its class matches it with this IoU.

    Returns
    -------
    threshold : float or list of float
        The model's new threshold or, with ``multilabel=True``, one for each of ``classes_``.

    Examples
    --------
    >>> from sksegment import FeatureSegmenter
    >>> from sksegment.datasets import make_shapes
    >>> from sksegment.model_selection import tune_threshold
    >>> X, Y = make_shapes(8, size=32, random_state=0)
    >>> model = FeatureSegmenter(encoder="test_vit", pretrained=False).fit(X[:4], Y[:4])
    >>> threshold = tune_threshold(model, X[4:], Y[4:], recall=0.99)
    >>> bool((model.predict(X[4:])[Y[4:] > 0] > 0).mean() >= 0.99)
    True
    """
    check_param("recall", recall, _FRACTION)
    check_param("by", by, "auto", "pixel", "object", "image")
    check_param("iou_threshold", iou_threshold, _FRACTION)
    estimator, X = find_estimator(model, X)
    if not isinstance(estimator, Segmenter):
        score_threshold = _tune_score_threshold(estimator, X, y, recall, by, iou_threshold)
        estimator.set_params(score_threshold=score_threshold)
        return score_threshold
    thresholds = _tune_mask_thresholds(estimator, X, y, recall, "pixel" if by == "auto" else by)
    threshold = thresholds if is_multilabel(estimator) else thresholds[0]
    estimator.set_params(threshold=threshold)
    if isinstance(estimator, AutoSegmenter) and "threshold" in (
        params := estimator.estimator_params or {}
    ):
        estimator.set_params(estimator_params=params | {"threshold": threshold})
    return threshold


def _select_threshold(unit_thresholds: np.ndarray, recall: float) -> float:
    """Return the highest threshold that `recall` of the `unit_thresholds` reach."""
    required_count = max(1, math.ceil(round(recall * len(unit_thresholds), 6)))
    return float(np.partition(unit_thresholds, -required_count)[-required_count]) * (1 - _MARGIN)


def _tune_score_threshold(
    estimator: ObjectEstimator,
    X: ImagesLike,
    y: TargetLike,
    recall: float,
    by: str,
    iou_threshold: float,
) -> float:
    if by == "pixel":
        raise InvalidParameterError(
            f"by='pixel' is for masks; expected 'object' or 'image' for {type(estimator).__name__}."
        )
    view = validate_images(estimator, X)
    if isinstance(estimator, Detector) and estimator.single_object_:
        raise ValueError(
            "This detector was fitted on an (n, 5) array, so it predicts one box for each image "
            'and ignores score_threshold. Fit it on dicts of "boxes" and "labels".'
        )
    targets = check_objects(estimator, y, view.source)
    is_detector = isinstance(estimator, Detector)
    for lowest, highest in _BOX_THRESHOLD_RANGES if is_detector else _INSTANCE_THRESHOLD_RANGES:
        comparisons = iter_comparisons(estimator, view, targets, range(len(view)), lowest)
        unit_thresholds = np.concatenate(
            [_compute_object_thresholds(entry, by, iou_threshold) for entry in comparisons]
        )
        if not len(unit_thresholds):
            raise ValueError("y holds no objects, so it has no recall.")
        if (threshold := _select_threshold(unit_thresholds, recall)) >= 0:
            return min(threshold, highest)
    raise ValueError(
        f"No score_threshold reaches recall={recall}: the model detects at most "
        f"{np.count_nonzero(unit_thresholds >= 0)} of {len(unit_thresholds)} "
        f"{'images' if by == 'image' else 'objects'}. Lower recall or iou_threshold, or train "
        "the model for longer."
    )


def _compute_object_thresholds(
    comparison: ObjectComparison, by: str, iou_threshold: float
) -> np.ndarray:
    """Return the highest threshold at which each object or the image is detected, or else -1."""
    thresholds = np.full(len(comparison.true.labels), -1.0)
    if by == "image":
        best_score = comparison.scores[~comparison.is_ignored].max(initial=-1)
        return np.full(min(1, len(thresholds)), best_score)
    pairs = comparison.overlaps
    pairs = pairs.where((pairs.iou >= iou_threshold) & comparison.has_same_label(pairs))
    matches = match_greedily(pairs, -comparison.scores)
    thresholds[matches.second] = comparison.scores[matches.first]
    return thresholds


def _tune_mask_thresholds(
    segmenter: Segmenter, X: ImagesLike, y: TargetLike, recall: float, by: str
) -> list[float]:
    """Return the threshold of the foreground or, with `multilabel`, of each class."""
    predictor = get_predictor(segmenter).with_probabilities()
    view = predictor.preprocessor.validate_images(X)
    schema = segmenter.label_schema_
    masks = read_masks_with_schema(
        y, schema, spatial_axes=view.source.spatial_axes, images=view.source
    )
    check_same_length(view, masks)
    # A meta-estimator may inherit `min_size` from its member.
    min_size = resolve_mask_options(predictor.postprocessor)["min_size"]
    class_count = len(schema.labels) if schema.multilabel else 1
    unit_thresholds: list[list[np.ndarray]] = [[] for _ in range(class_count)]
    for index, probabilities in enumerate(predictor.predict_iter(view)):
        mask = masks.read(index)
        size = mask.shape[:-1] if schema.multilabel else mask.shape
        check_same_size(probabilities.shape[:-1], size, masks.format_sample(index))
        for channel, class_units in enumerate(unit_thresholds):
            labels = mask[..., channel] if schema.multilabel else mask
            is_object = (labels >= 0) & (labels != schema.labels[0])
            if not is_object.any():
                continue
            if schema.multilabel:
                thresholds = _open_by_area(probabilities[..., channel], min_size)
            else:
                thresholds = _compute_foreground_thresholds(probabilities, min_size)
            class_units.append(_aggregate_thresholds(thresholds, is_object, labels >= 0, by))
    _check_has_positives(unit_thresholds, schema)
    return [_select_threshold(np.concatenate(units), recall) for units in unit_thresholds]


def _check_has_positives(unit_thresholds: list[list[np.ndarray]], schema: LabelSchema) -> None:
    absent = [label for label, units in zip(schema.labels, unit_thresholds) if not units]
    if absent and schema.multilabel:
        names = format_truncated_list([schema.names.get(label, label) for label in absent])
        raise ValueError(
            f"y has no pixel of the classes {names}, so they have no recall. Add images with them."
        )
    if absent:
        raise ValueError(f"y holds only the background, {absent[0]}, so it has no recall.")


def _open_by_area(thresholds: np.ndarray, min_size: int) -> np.ndarray:
    """Lower each pixel to the level at which its region has `min_size` pixels."""
    if min_size <= 1:
        return thresholds
    inner = (slice(1, -1),) * thresholds.ndim
    return area_opening(np.pad(thresholds, 1), min_size, connectivity=thresholds.ndim)[inner]


def _compute_foreground_thresholds(probabilities: np.ndarray, min_size: int) -> np.ndarray:
    """Return the highest threshold at which each pixel is still predicted as foreground."""
    thresholds = 1 - probabilities[..., 0]
    if min_size <= 1:
        return thresholds
    best_classes = probabilities[..., 1:].argmax(axis=-1)
    opened = np.zeros_like(thresholds)
    for class_index in np.unique(best_classes):
        opened += _open_by_area(np.where(best_classes == class_index, thresholds, 0), min_size)
    return opened


def _aggregate_thresholds(
    thresholds: np.ndarray, is_object: np.ndarray, is_labelled: np.ndarray, by: str
) -> np.ndarray:
    """Return the highest threshold at which each true pixel, object or image is detected."""
    if by == "pixel":
        return thresholds[is_object]
    if by == "image":
        return thresholds[is_labelled].max(keepdims=True)
    objects, object_count = ndimage.label(is_object, np.ones((3,) * thresholds.ndim))
    return ndimage.maximum(thresholds, objects, np.arange(1, object_count + 1))
