"""The prediction methods and parameters of detectors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sksegment._data.view import TransformedView
from sksegment._inference.predictor import Predictor
from sksegment._io.checks import check_same_length
from sksegment._postprocessing.boxes import BoxPostprocessor
from sksegment._prediction.base import INPUT_DOCS, PredictionMixin, get_predictor
from sksegment._prediction.detection.framing import DetectorFraming, TrialGroup
from sksegment._targets.box_overlap import RANKING_THRESHOLD
from sksegment._targets.boxes import Boxes, check_boxes, concatenate_images
from sksegment._utils.params import (
    POSITIVE,
    POSITIVE_INT,
    UNIT_INTERVAL,
    InvalidParameterError,
    fill_docstring,
    param,
)
from sksegment._utils.types import ImagesLike, TargetLike


class BoxPredictionMixin(PredictionMixin):
    architecture_: dict[str, Any]
    score_threshold_: float

    @fill_docstring(INPUT_DOCS)
    def predict_scale(self, X: ImagesLike) -> np.ndarray:
        """Return the value of `scale` with which `predict` reads each image.

        Parameters
        ----------
        {X}

        Returns
        -------
        scales : ndarray of shape (n_samples,)
            "image" or "objects" for ``scale="auto"``, and otherwise `scale` itself.
        """
        predictor = get_predictor(self)
        view = predictor.preprocessor.validate_images(X)
        framing = predictor.preprocessor.framing
        assert isinstance(framing, DetectorFraming)
        scale = framing.default_rule if framing.scale == "auto" else framing.scale
        scales = np.full(len(view), scale, object)
        for group in predictor.preprocessor.iter_groups(view, predictor.backend.batch_pixels):
            if isinstance(group, TrialGroup):
                scales[group.indices.start] = group.rule
        return scales

    @fill_docstring(INPUT_DOCS)
    def score(self, X: ImagesLike, y: TargetLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the COCO average precision for dicts, and the mean box IoU for an (n, 5) array.

        All boxes are ranked, regardless of `score_threshold`.

        Parameters
        ----------
        {X}
        {y}

        Returns
        -------
        score : float
            From 0 to 1.
        """
        from sksegment.metrics import average_precision_score, box_iou_score

        predictor = get_predictor(self)
        view = predictor.preprocessor.validate_images(X)
        true = check_boxes(y)
        check_same_length(view, true)
        predicted = detect_boxes(
            predictor, view, threshold=RANKING_THRESHOLD, single_object=true.single
        )
        metric = box_iou_score if true.single else average_precision_score
        return float(metric(true, predicted, sample_weight=sample_weight))  # type: ignore[arg-type]


@dataclass(kw_only=True, repr=False, eq=False)
class BoxParameters(BoxPredictionMixin):
    scale: str | float = param("auto", "auto", "image", "objects", POSITIVE, role="prediction")
    score_threshold: float | str = param("auto", "auto", UNIT_INTERVAL, role="prediction")
    max_detections: int | str = param("auto", "auto", POSITIVE_INT)


def resolve_box_options(model: BoxParameters, *, takes_whole_images: bool) -> dict[str, Any]:
    """Return the fields of a `BoxPostprocessor` that the parameters determine."""
    if takes_whole_images and model.scale not in ("auto", "image"):
        raise InvalidParameterError(
            f'network="{model.architecture_["network"]}" takes whole images, and does not support '
            f'scale={model.scale!r}. Use network="dense".'
        )
    is_automatic = model.score_threshold == "auto"
    return {
        "threshold": model.score_threshold_ if is_automatic else float(model.score_threshold),
        "max_detections": None if model.max_detections == "auto" else int(model.max_detections),
    }


def detect_boxes(predictor: Predictor, view: TransformedView, **overrides: Any) -> Boxes:
    """Return the boxes of validated images, with `overrides` for the postprocessor's fields."""
    assert isinstance(predictor.postprocessor, BoxPostprocessor)
    predictor = replace(predictor, postprocessor=replace(predictor.postprocessor, **overrides))
    return concatenate_images([boxes for _, boxes in predictor.iter_results(view)])
