"""Instances and boxes in one form, in which predictions are compared with annotations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import ndimage

from sksegment._data.view import TransformedView
from sksegment._io.checks import check_same_length, read_image_sizes
from sksegment._io.sequence import LazySequence
from sksegment._postprocessing.boxes import BoxPostprocessor
from sksegment._prediction.base import get_predictor
from sksegment._targets.box_overlap import BoxOverlaps, find_box_overlaps, is_ignored_box
from sksegment._targets.boxes import Boxes, check_boxes, clip_to_images, compute_areas
from sksegment._targets.image_instances import ImageInstances, check_instances, read_instances
from sksegment._targets.instance_overlaps import find_instance_overlaps
from sksegment._tasks.detection.base import Detector
from sksegment._utils.types import ImagesLike, TargetLike
from sksegment.model_selection._estimators import ObjectEstimator

#: By the number of spatial axes.
BOX_COLUMNS = {2: ["x1", "y1", "x2", "y2"], 3: ["x1", "y1", "z1", "x2", "y2", "z2"]}
#: A predicted box is not scored if this fraction of it is within a crowd or a difficult box.
_MIN_IGNORED_COVERAGE = 0.5


@dataclass(frozen=True)
class Objects:
    """The objects of one image."""

    #: In the order of `BOX_COLUMNS`.
    boxes: np.ndarray
    areas: np.ndarray
    #: Of dtype object, so that labels of any type can be compared.
    labels: np.ndarray


@dataclass(frozen=True)
class ObjectComparison:
    """The annotated and the predicted objects of one image."""

    true: Objects
    predicted: Objects
    scores: np.ndarray
    #: Flags the predictions in unlabelled regions and crowds, which are not false positives.
    is_ignored: np.ndarray
    #: The overlapping (predicted, true) pairs, of any classes.
    overlaps: BoxOverlaps

    def has_same_label(self, pairs: BoxOverlaps) -> np.ndarray:
        return self.predicted.labels[pairs.first] == self.true.labels[pairs.second]


def find_bounding_boxes(label_image: np.ndarray) -> np.ndarray:
    """Return the box of each of the consecutive ids from 1, in the order of `BOX_COLUMNS`."""
    boxes = [
        [span.start for span in window[::-1]] + [span.stop for span in window[::-1]]
        for window in ndimage.find_objects(label_image)
    ]
    return np.array(boxes, np.int64).reshape(-1, 2 * label_image.ndim)


def get_score_threshold(estimator: ObjectEstimator) -> float:
    if isinstance(estimator, Detector) and estimator.score_threshold == "auto":
        return estimator.score_threshold_
    return float(estimator.score_threshold)


def validate_images(estimator: ObjectEstimator, X: ImagesLike) -> TransformedView:
    return get_predictor(estimator).preprocessor.validate_images(X)


def iter_predictions(
    estimator: ObjectEstimator, view: TransformedView, min_score: float
) -> Iterator[Boxes | ImageInstances]:
    """Yield the objects of each image, with `min_score` instead of `score_threshold`."""
    predictor = get_predictor(estimator)
    postprocessor: Any = predictor.postprocessor
    if isinstance(postprocessor, BoxPostprocessor):
        postprocessor = replace(postprocessor, threshold=min_score)
    else:
        grouping = replace(postprocessor.grouping, score_threshold=min_score)
        postprocessor = replace(postprocessor, grouping=grouping)
    for _, results in replace(predictor, postprocessor=postprocessor).iter_results(view):
        if isinstance(results, Boxes):
            yield from (results.take([index]) for index in range(len(results)))
        else:
            yield from results


def check_objects(
    estimator: ObjectEstimator, y: TargetLike, images: LazySequence
) -> Boxes | LazySequence:
    """Validate the target of `images`, as the `fit` of `estimator` does."""
    targets = check_boxes(y) if isinstance(estimator, Detector) else check_instances(y, images)
    check_same_length(images, targets)
    if isinstance(targets, Boxes):
        return clip_to_images(targets, read_image_sizes(images))
    return targets


def iter_comparisons(
    estimator: ObjectEstimator,
    view: TransformedView,
    targets: Boxes | LazySequence,
    indices: Sequence[int],
    min_score: float,
) -> Iterator[ObjectComparison]:
    """Compare the prediction for each image of `view` with the entry of `targets` at `indices`."""
    for index, predicted in zip(indices, iter_predictions(estimator, view, min_score), strict=True):
        if isinstance(targets, Boxes):
            assert isinstance(predicted, Boxes)
            yield _compare_boxes(targets.take([index]), predicted)
        else:
            assert isinstance(predicted, ImageInstances)
            true = read_instances(targets, index, is_truth=True)
            yield _compare_instances(true, predicted, targets.format_sample(index))


def _compare_boxes(annotated: Boxes, predicted: Boxes) -> ObjectComparison:
    is_ignored_annotation = is_ignored_box(annotated)
    true = annotated.where(~is_ignored_annotation)
    ignored = find_box_overlaps(predicted.xyxy, annotated.xyxy[is_ignored_annotation])
    is_ignored = np.zeros(len(predicted.xyxy), bool)
    is_ignored[ignored.first[ignored.coverage >= _MIN_IGNORED_COVERAGE]] = True
    return ObjectComparison(
        Objects(true.xyxy, compute_areas(true.xyxy), true.labels.astype(object)),
        Objects(predicted.xyxy, compute_areas(predicted.xyxy), predicted.labels.astype(object)),
        predicted.scores,
        is_ignored,
        find_box_overlaps(predicted.xyxy, true.xyxy),
    )


def _compare_instances(
    true: ImageInstances, predicted: ImageInstances, name: str
) -> ObjectComparison:
    overlaps = find_instance_overlaps(true, predicted, name)
    predicted_areas = overlaps.predicted_areas[overlaps.predicted]
    unions = predicted_areas + overlaps.true_areas[overlaps.true] - overlaps.intersections
    return ObjectComparison(
        Objects(
            find_bounding_boxes(true.image),
            overlaps.true_areas,
            overlaps.true_labels.astype(object),
        ),
        Objects(
            find_bounding_boxes(predicted.image),
            overlaps.predicted_areas,
            overlaps.predicted_labels.astype(object),
        ),
        overlaps.scores.astype(np.float64),
        overlaps.is_ignored,
        BoxOverlaps(
            overlaps.predicted,
            overlaps.true,
            overlaps.intersections / unions,
            overlaps.intersections / predicted_areas,
        ),
    )
