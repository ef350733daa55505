"""Scorers that read the true masks with the fitted estimator's label schema."""

from collections.abc import Callable
from typing import Any, Self

from sklearn.metrics import make_scorer

from sksegment._io.checks import check_images
from sksegment._targets.image_instances import check_instances
from sksegment._targets.instance_volumes import infer_instance_axes
from sksegment._targets.masks import read_masks_with_schema
from sksegment._targets.multilabel import check_multilabel_masks, match_class_channels
from sksegment._targets.schema import get_schema
from sksegment._targets.volume_masks import check_volume_masks, contains_volumes, reorient_like
from sksegment._utils.pipelines import split_pipeline
from sksegment._utils.types import ImagesLike, TargetLike
from sksegment.metrics._boundary import bf_score
from sksegment.metrics._instances import instance_score
from sksegment.metrics._overlap import (
    dice_score,
    jaccard_score,
    pixel_accuracy_score,
    precision_score,
    recall_score,
)
from sksegment.metrics._surface import surface_distance

_CLASS_METRICS = (
    *(jaccard_score, dice_score, pixel_accuracy_score, precision_score, recall_score),
    *(bf_score, surface_distance),
)


class MaskScorer:
    """A `make_scorer` wrapper in which the estimator's schema defines the unlabelled value."""

    def __init__(self, metric: Callable[..., Any], **options: Any) -> None:
        self._scorer = make_scorer(metric, **options)
        self._compares_classes = metric in _CLASS_METRICS

    def _read_truth(self, estimator: Any, X: ImagesLike, y_true: TargetLike) -> TargetLike:
        task_name = getattr(split_pipeline(estimator)[1], "_task_name", None)
        if self._compares_classes and task_name == "instance":
            raise ValueError(
                f"{self!r} compares class labels, but the estimator predicts arbitrary instance "
                "ids. Use instance_scorer."
            )
        schema = get_schema(estimator)
        if schema is not None and schema.multilabel:
            masks = check_multilabel_masks(y_true, ignore=schema.ignore)
            if masks.spatial_axes == 3:
                masks = reorient_like(masks, check_images(X, spatial_axes=3))
            return match_class_channels(masks, schema)
        if contains_volumes(y_true):
            # Predictions have the orientation of `X`, which may differ from that of `y_true`.
            volumes = check_images(X, spatial_axes=3)
            y_true = reorient_like(check_volume_masks(y_true), volumes)
        if schema is not None:
            y_true = read_masks_with_schema(y_true, schema)
        return y_true

    def __call__(
        self, estimator: Any, X: ImagesLike, y_true: TargetLike, sample_weight: Any = None
    ) -> float:
        y_true = self._read_truth(estimator, X, y_true)
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        return self._scorer(estimator, X, y_true, **weights)

    def set_score_request(self, **requests: bool | str | None) -> Self:
        """Request `sample_weight` when scikit-learn's metadata routing is enabled."""
        self._scorer.set_score_request(**requests)
        return self

    def get_metadata_routing(self) -> Any:
        return self._scorer.get_metadata_routing()

    def _accept_sample_weight(self) -> bool:
        # Without metadata routing, a multi-metric search calls this on each scorer.
        return True

    def __repr__(self) -> str:
        return repr(self._scorer).replace("make_scorer", "make_mask_scorer", 1)


class InstanceScorer(MaskScorer):
    """A `make_scorer` wrapper that puts true label volumes on the grids of `X`."""

    def _read_truth(self, estimator: Any, X: ImagesLike, y_true: TargetLike) -> TargetLike:
        if infer_instance_axes(y_true, X) == 2:
            return y_true
        return check_instances(y_true, check_images(X, spatial_axes=3))

    def __repr__(self) -> str:
        return repr(self._scorer)


def make_mask_scorer(metric: Callable[..., Any], **options: Any) -> MaskScorer:
    """Make a scorer that reads the true masks with the fitted model's ``label_schema_``.

    scikit-learn's ``make_scorer`` passes a metric only the masks of one fold, which may not be
    enough to infer the unlabelled value.

    Parameters
    ----------
    metric : callable
        A function of true and predicted masks, such as :func:`recall_score`.
    **options : dict
        Additional keyword arguments of `metric`.

    Returns
    -------
    scorer : callable
        For ``scoring=`` in cross-validation and searches.

    Examples
    --------
    >>> from sksegment.metrics import make_mask_scorer, recall_score
    >>> scoring = make_mask_scorer(recall_score, labels=[1])
    """
    return MaskScorer(metric, **options)


jaccard_scorer = make_mask_scorer(jaccard_score)
dice_scorer = make_mask_scorer(dice_score)
bf_scorer = make_mask_scorer(bf_score)
iou_scorer = jaccard_scorer
instance_scorer = InstanceScorer(instance_score)
