"""Access to the estimator inside a pipeline, a search or a meta-estimator."""

from sklearn.base import BaseEstimator

from sksegment._tasks.automatic.estimator import (
    AutoSegmenter,
    create_candidate,
    resolve_input_policy,
)
from sksegment._tasks.detection.base import Detector
from sksegment._tasks.ensemble.estimator import EnsembleSegmenter
from sksegment._tasks.ensemble.fitting import create_member, get_final_segmenter
from sksegment._tasks.instance.estimator import InstanceSegmenter
from sksegment._tasks.semantic.base import Segmenter
from sksegment._utils.params import InvalidParameterError
from sksegment._utils.pipelines import split_fitted_pipeline, split_pipeline
from sksegment._utils.types import ImagesLike, TargetLike

type ObjectEstimator = InstanceSegmenter | Detector
type SpatialEstimator = Segmenter | ObjectEstimator


def find_final_estimator(model: BaseEstimator) -> SpatialEstimator:
    estimator = split_pipeline(model)[1]
    if isinstance(estimator, Segmenter | InstanceSegmenter | Detector):
        return estimator
    if hasattr(estimator, "refit"):  # an unfitted search
        return find_final_estimator(estimator.estimator)
    raise InvalidParameterError(
        "Expected a segmenter or a detector, or a Pipeline or search that ends in one; got "
        f"{estimator!r}."
    )


def find_estimator(model: BaseEstimator, X: ImagesLike) -> tuple[SpatialEstimator, ImagesLike]:
    """Return the final estimator of a fitted `model`, and `X` after the preceding steps."""
    steps, estimator = split_fitted_pipeline(model)
    for step in steps:
        X = step.transform(X)
    return find_final_estimator(estimator), X


def resolve_segmenter(segmenter: Segmenter, y: TargetLike) -> Segmenter:
    """Return a segmenter that reads `y` as `segmenter` would, and is not a meta-estimator."""
    if isinstance(segmenter, EnsembleSegmenter):
        segmenter = get_final_segmenter(create_member(segmenter))
    if isinstance(segmenter, AutoSegmenter):
        return create_candidate(segmenter, resolve_input_policy(segmenter, y).spatial_axes)
    return segmenter
