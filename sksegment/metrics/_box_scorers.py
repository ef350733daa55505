"""Scorers that rank all of a detector's boxes, regardless of its `score_threshold`."""

import copy
from collections.abc import Callable
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from sksegment._targets.box_overlap import RANKING_THRESHOLD
from sksegment._utils.types import ImagesLike, TargetLike
from sksegment.metrics._detection import average_precision_score, box_iou_score
from sksegment.metrics._scorers import MaskScorer


def _copy_with_ranking_threshold(model: Any) -> Any:
    """Return a shallow copy of a detector, or of its meta-estimator, that predicts every box."""
    if isinstance(model, FrozenEstimator):
        return _copy_with_ranking_threshold(model.estimator)
    if hasattr(model, "best_estimator_"):
        return _copy_with_ranking_threshold(model.best_estimator_)
    if isinstance(model, Pipeline):
        duplicate = copy.copy(model)
        name, last_step = model.steps[-1]
        duplicate.steps = [*model.steps[:-1], (name, _copy_with_ranking_threshold(last_step))]
        return duplicate
    if "score_threshold" not in vars(model):
        return model
    duplicate = object.__new__(type(model))  # `copy.copy` would move a GPU network to the CPU.
    vars(duplicate).update(vars(model), score_threshold=RANKING_THRESHOLD)
    return duplicate


class BoxScorer(MaskScorer):
    """A `make_scorer` wrapper that also scores the boxes below `score_threshold`."""

    def __call__(
        self, estimator: Any, X: ImagesLike, y_true: TargetLike, sample_weight: Any = None
    ) -> float:
        return super().__call__(_copy_with_ranking_threshold(estimator), X, y_true, sample_weight)

    def __repr__(self) -> str:
        return super().__repr__().replace("make_mask_scorer", "make_box_scorer", 1)


def make_box_scorer(metric: Callable[..., Any], **options: Any) -> BoxScorer:
    """Make a scorer that ranks all of a detector's boxes, as its `score` does.

    scikit-learn's ``make_scorer`` receives only the boxes that pass `score_threshold`.

    Parameters
    ----------
    metric : callable
        A function of true and predicted boxes, such as :func:`average_precision_score`.
    **options : dict
        Additional keyword arguments of `metric`.

    Returns
    -------
    scorer : callable
        For ``scoring=`` in cross-validation and searches.

    Examples
    --------
    >>> from sksegment.metrics import average_precision_score, make_box_scorer
    >>> scoring = make_box_scorer(average_precision_score, iou_threshold=0.5)
    """
    return BoxScorer(metric, **options)


box_iou_scorer = make_box_scorer(box_iou_score)
average_precision_scorer = make_box_scorer(average_precision_score)
