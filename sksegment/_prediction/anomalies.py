"""The prediction methods and parameters of anomaly segmenters."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sksegment._io.checks import check_same_length, check_sample_weight
from sksegment._postprocessing.anomalies import compute_threshold
from sksegment._prediction.base import INPUT_DOCS, PredictionMixin, check_fitted, get_predictor
from sksegment._targets.schema import LabelSchema
from sksegment._utils.params import Constraint, fill_docstring, is_real, param
from sksegment._utils.types import ImagesLike, TargetLike

_RATE = Constraint("a number in (0, 1)", lambda value: is_real(value) and 0 < value < 1)


@dataclass(kw_only=True, repr=False, eq=False)
class AnomalyParameters:
    false_alarm_rate: float = param(0.05, _RATE, role="prediction")


class AnomalyPredictionMixin(PredictionMixin):
    false_alarm_rate: float
    label_schema_: LabelSchema
    calibration_scores_: np.ndarray

    @property
    def threshold_(self) -> float:
        """The value of an anomaly map above which a pixel is anomalous."""
        check_fitted(self)
        return compute_threshold(self.calibration_scores_, self.false_alarm_rate)

    @fill_docstring(INPUT_DOCS)
    def predict_anomaly_map(self, X: ImagesLike) -> np.ndarray:
        """Predict how far each pixel's surroundings are from those of the good images.

        ``predict_iter(X, proba=True)`` yields the same maps one at a time.

        Parameters
        ----------
        {X}

        Returns
        -------
        maps : ndarray
            Float32 values in the shape of `predict`. Higher is more anomalous, and `predict` is 1
            where they exceed ``threshold_``.
        """
        return get_predictor(self).with_probabilities().predict(X)

    @fill_docstring(INPUT_DOCS)
    def score_samples(self, X: ImagesLike) -> np.ndarray:
        """Score how normal each image is, as scikit-learn's ``IsolationForest`` does.

        Parameters
        ----------
        {X}

        Returns
        -------
        scores : ndarray of shape (n_images,)
            Minus the maximum of each anomaly map. An image is flagged below ``-threshold_``.
        """
        predictor = get_predictor(self)
        view = predictor.preprocessor.validate_images(X)
        scores = np.empty(len(view), np.float32)
        for group, results in predictor.iter_results(view):
            scores[group.indices] = -results.scores
        return scores

    @fill_docstring(INPUT_DOCS)
    def score(self, X: ImagesLike, y: TargetLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the image AUROC: how often an anomalous image scores lower than a good one.

        Parameters
        ----------
        {X}
        y : masks or array-like of shape (n_images,)
            Masks that are positive where anomalous, or 0 for each good image and 1 for the others.
        sample_weight : array-like of shape (n_images,), default=None
            The weight of each image.

        Returns
        -------
        score : float
            From 0 to 1, where 0.5 is chance. NaN unless there are good and anomalous images.
        """
        from sksegment._targets.anomalies import find_anomalous_images
        from sksegment.metrics._anomalies import compute_auroc

        view = get_predictor(self).preprocessor.validate_images(X)
        is_anomalous = find_anomalous_images(y)
        check_same_length(view, is_anomalous)
        weights = check_sample_weight(sample_weight, view)
        return compute_auroc(is_anomalous, -self.score_samples(view), weights)
