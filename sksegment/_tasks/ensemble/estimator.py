"""The ensemble estimator."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.callback import with_callbacks
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import Tags

from sksegment._base.estimator import run_fit
from sksegment._base.fitting import FitInputs
from sksegment._base.parameters import TrainingParameters
from sksegment._base.state import (
    assemble_predictor,
    copy_fitted_attributes,
    copy_unfitted,
    get_changed_parameters,
)
from sksegment._data.transform import Transform
from sksegment._inference.predictor import Predictor
from sksegment._postprocessing.masks import MaskPostprocessor
from sksegment._prediction.masks import UncertaintyMixin
from sksegment._preprocessing.preprocessor import InputPolicy
from sksegment._tasks.ensemble.fitting import (
    assemble_network,
    create_member,
    fit_ensemble,
    get_final_segmenter,
)
from sksegment._tasks.semantic.base import SEGMENTER_DOCS, Segmenter, create_postprocessor
from sksegment._tasks.semantic.export import SegmenterExportModule
from sksegment._utils.params import (
    Constraint,
    InvalidParameterError,
    check_params,
    fill_docstring,
    is_int,
    param,
)
from sksegment._utils.types import ImagesLike, Size, TargetLike


def _is_member(value: Any) -> bool:
    segmenter = get_final_segmenter(value)
    if not isinstance(segmenter, Segmenter) or isinstance(segmenter, EnsembleSegmenter):
        return False
    # A frozen estimator is not cloned, and the clone of a search has no segmenter.
    parts = [value, *value.get_params().values()]
    return not any(isinstance(part, FrozenEstimator) or hasattr(part, "refit") for part in parts)


_MEMBER = Constraint("a segmenter of masks or volumes, or a Pipeline that ends in one", _is_member)
_FOLD_COUNT = Constraint("an int of at least 2", lambda value: is_int(value) and value >= 2)
_SPLITTER = Constraint(
    "a splitter or an iterable of (train, test) indices",
    lambda value: (
        not isinstance(value, str) and (hasattr(value, "split") or isinstance(value, Iterable))
    ),
)
_JOB_COUNT = Constraint("a non-zero int", lambda value: is_int(value) and value != 0)
_PREDICTION_PARAMETERS = (
    "tile_size",
    "tta",
    "threshold",
    "min_size",
    "device",
    "precision",
    "verbose",
)


class _FittedFolds:
    estimators_: list[BaseEstimator]
    cv_scores_: np.ndarray
    calibration_: np.ndarray
    transforms_: list[Transform]


@fill_docstring(SEGMENTER_DOCS)
@dataclass(kw_only=True, repr=False, eq=False)
class EnsembleSegmenter(_FittedFolds, TrainingParameters, UncertaintyMixin, Segmenter):
    """One model for each fold of a cross-validation, with averaged and calibrated probabilities.

    The calibration is fitted to the out-of-fold predictions, and never changes which class is the
    most probable. The labels, the band order, `intensity` and the voxel spacing are resolved once,
    from all the data, and so is the method of an :class:`AutoSegmenter`.

    A parameter from `loss` on that is not at its default overrides that of `estimator`. `max_time`
    is divided among the folds, and `random_state` gives each fold another seed. A fitted ensemble
    cannot be continued with `warm_start`.

    Parameters
    ----------
    estimator : segmenter or Pipeline, default=None
        The model that is cloned for each fold: a segmenter of masks or volumes, or a Pipeline of
        this package's transforms that ends in one. None is ``UNetSegmenter()``.
    cv : int, splitter or iterable of (train, test) indices, default=5
        An int is ``KFold``, or ``GroupKFold`` if `fit` gets ``groups``. A stratified splitter
        stratifies by the rarest class of each image.
    n_jobs : int, default=None
        The number of folds that joblib fits at a time. None is 1, and -1 is one for each core.
    {segmentation}
    {training}

    Attributes
    ----------
    estimators_ : list
        The fitted clone of `estimator` for each fold.
    cv_scores_ : ndarray of shape (n_folds,)
        The `score` of each of those on its test fold, or NaN if that has no labelled pixel.
    calibration_ : ndarray of shape (n_classes, 7)
        For each most probable class, the slopes of the piecewise-linear map of the other classes'
        log odds. A slope above 1 increases the confidence.
    classes_ : ndarray of shape (n_classes,)
        The labels of all folds, sorted.
    label_schema_ : object
        The ``labels`` with their ``names`` and ``colors``, for scorers, plots and files.
    module_ : torch.nn.Module
        The networks of all folds as one. It returns the log of their mean probabilities.
    transforms_ : list
        The steps of `estimator`, if it is a Pipeline.
    history_ : DataFrame
        The mean over the folds of each epoch's values.
    {intensity_step}
    architecture_, input_size_, n_epochs_, device_, precision_ : object
        Those of the first fold.

    Examples
    --------
    >>> from sksegment import EnsembleSegmenter, UNetSegmenter
    >>> from sksegment.datasets import make_shapes
    >>> X, Y = make_shapes(8, size=32, random_state=0)
    >>> member = UNetSegmenter(encoder="test_resnet", pretrained=False, max_epochs=2)
    >>> model = EnsembleSegmenter(member, cv=2).fit(X, Y)
    >>> model.cv_scores_.shape, model.predict_uncertainty(X).shape
    ((2,), (8, 32, 32))
    """

    estimator: BaseEstimator | None = field(
        default=None, kw_only=False, metadata={"allowed": (None, _MEMBER)}
    )
    cv: int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]] = field(
        default=5, kw_only=False, metadata={"allowed": (_FOLD_COUNT, _SPLITTER), "role": "runtime"}
    )
    n_jobs: int | None = param(None, None, _JOB_COUNT, role="runtime")

    @property
    def _input_policy(self) -> InputPolicy:  # type: ignore[override]
        member = self.estimators_[0] if hasattr(self, "estimators_") else self.estimator
        return getattr(get_final_segmenter(member), "_input_policy", Segmenter._input_policy)

    @with_callbacks
    @fill_docstring(SEGMENTER_DOCS)
    def fit(
        self,
        X: ImagesLike,
        y: TargetLike,
        sample_weight: ArrayLike | None = None,
        X_val: ImagesLike | None = None,
        y_val: TargetLike | None = None,
        groups: ArrayLike | None = None,
        **params: object,
    ) -> Self:
        """Fit, score and calibrate the folds. If this fails, the estimator is unchanged.

        Parameters
        ----------
        {X}
        {y}
        X_val : images, default=None
            Images that every fold scores after each epoch.
        y_val : target, default=None
            The target of `X_val`.
        groups : array-like of shape (n_images,), default=None
            The patient, site or video of each image. With an int `cv`, no group is divided
            between folds. A splitter receives them.
        **params : dict
            With metadata routing, further metadata for the callbacks of `set_callbacks`.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        run_fit(self, X, y, sample_weight, X_val, y_val, params, groups)
        return self

    def _fit(self, inputs: FitInputs) -> None:
        if inputs.previous is not None:
            raise InvalidParameterError(
                "warm_start=True cannot continue an EnsembleSegmenter, because its models may have "
                "trained on the new test folds. Set warm_start=False."
            )
        fit_ensemble(self, inputs)

    def _create_predictor(self) -> Predictor:
        resolved = _inherit_prediction_parameters(self)
        return assemble_predictor(resolved, _create_calibrated_postprocessor(resolved))

    def _create_export_module(self, transforms: Sequence[Transform]) -> SegmenterExportModule:
        postprocessor = _create_calibrated_postprocessor(_inherit_prediction_parameters(self))
        return SegmenterExportModule(self, transforms, postprocessor)

    def summary(
        self, input_shape: Size | None = None, n_classes: int | None = None
    ) -> pd.DataFrame:
        """List the layers of all folds or, for an `input_shape` or `n_classes`, of one fold."""
        if input_shape is None and n_classes is None:
            return super().summary()
        member = self.estimators_[0] if hasattr(self, "estimators_") else create_member(self)
        return get_final_segmenter(member).summary(input_shape, n_classes)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        member_time = getattr(get_final_segmenter(self.estimator), "max_time", None)
        tags.non_deterministic |= member_time is not None
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Omit `module_`, whose weights are those of `estimators_`."""
        state = dict(BaseEstimator.__getstate__(self))
        state.pop("module_", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "estimators_" in state:
            self.module_ = assemble_network(self)


def _inherit_prediction_parameters(ensemble: EnsembleSegmenter) -> EnsembleSegmenter:
    """Return a fitted copy, in which a parameter at its default has the value of `estimator`."""
    template = get_final_segmenter(ensemble.estimator)
    inherited = vars(template) | (getattr(template, "estimator_params", None) or {})
    resolved = copy_unfitted(ensemble)
    copy_fitted_attributes(ensemble, resolved)
    resolved.__dict__.update({name: inherited[name] for name in _PREDICTION_PARAMETERS})
    resolved.__dict__.update(get_changed_parameters(ensemble, _PREDICTION_PARAMETERS))
    check_params(resolved)
    return resolved


def _create_calibrated_postprocessor(ensemble: EnsembleSegmenter) -> MaskPostprocessor:
    return replace(create_postprocessor(ensemble), calibration=ensemble.calibration_)
