"""The scikit-learn interface of every estimator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.callback import CallbackSupportMixin, with_callbacks
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import MetadataRouter
from sklearn.utils.validation import check_is_fitted

from sksegment._base.callbacks import CallbackNotifier
from sksegment._base.digest import compute_estimator_digest
from sksegment._base.export import ExportModule
from sksegment._base.fitting import FitInputs
from sksegment._base.parameters import DOCS, CommonParameters
from sksegment._base.state import (
    FittedAttributes,
    build_network,
    copy_fitted_attributes,
    copy_unfitted,
)
from sksegment._base.summary import make_layer_table
from sksegment._base.task import Task, TrainingData, ValidationData
from sksegment._data.transform import Transform
from sksegment._devices.config import suspend_autocast
from sksegment._inference.torch_backend import copy_to_cpu
from sksegment._io.scaling import Scaling
from sksegment._models.registry import Architecture, TaskName
from sksegment._prediction.base import PredictionMixin, check_fitted, compute_model_digest
from sksegment._preprocessing.preprocessor import InputPolicy
from sksegment._utils.params import (
    POSITIVE_INT,
    Constraint,
    check_param,
    check_params,
    fill_docstring,
    is_sequence_of,
)
from sksegment._utils.types import ImagesLike, Size, TargetLike


@dataclass(kw_only=True, repr=False, eq=False)
class BaseImageEstimator(
    CommonParameters, FittedAttributes, PredictionMixin, CallbackSupportMixin, BaseEstimator
):
    """A subclass declares its task and input, and implements five private methods.

    One of them is the `_create_predictor` of `PredictionMixin`.
    """

    _task_name: ClassVar[TaskName]
    _input_policy: ClassVar[InputPolicy] = InputPolicy()

    def _fit(self, inputs: FitInputs) -> None:
        """Fit this unfitted copy, usually within `prepare_fit`."""
        raise NotImplementedError

    def _create_task(self, data: TrainingData, y: TargetLike, previous: Any) -> Task[Any]:
        """Validate the target. `previous` is the estimator that a warm start continues, or None."""
        raise NotImplementedError

    def _resolve_architecture(self, task: Any) -> Architecture:
        """Return the value of `architecture_`. `task` is None for a summary before `fit`."""
        raise NotImplementedError

    def _create_export_module(self, transforms: Sequence[Transform]) -> ExportModule:
        """Return `predict` after some deterministic `transforms`, as a traceable module."""
        raise NotImplementedError

    @with_callbacks
    @fill_docstring(DOCS)
    def fit(
        self,
        X: ImagesLike,
        y: TargetLike,
        sample_weight: ArrayLike | None = None,
        X_val: ImagesLike | None = None,
        y_val: TargetLike | None = None,
        **params: object,
    ) -> Self:
        """Fit the model. If this fails, the estimator is unchanged.

        Parameters
        ----------
        {X}
        {y}
        X_val : images, default=None
            Images to score after each epoch. They get the pipeline's deterministic transforms.
        y_val : target, default=None
            The target of `X_val`.
        **params : dict
            With metadata routing, further metadata for the callbacks of `set_callbacks`.

        Returns
        -------
        self : object
            The fitted estimator. After Ctrl-C, or an error in validation or in writing a
            checkpoint, it holds the partly trained model.
        """
        run_fit(self, X, y, sample_weight, X_val, y_val, params)
        return self

    def summary(
        self, input_shape: Size | None = None, n_classes: int | None = None
    ) -> pd.DataFrame:
        """List the layers of the fitted network or, before `fit`, of the one that it would build.

        Parameters
        ----------
        input_shape : tuple of int, default=None
            The shape of one image, with or without its bands. By default, that of training.
        n_classes : int, default=None
            The number of classes. By default, that of training.

        Returns
        -------
        table : DataFrame
            Each layer's type, its output shape for one image, its parameter count and whether it
            is trainable. It prints in full, with totals.
        """
        if input_shape is None:
            check_is_fitted(self)
        if input_shape is None and n_classes is None:
            return make_layer_table(self.module_, self.input_size_)
        if n_classes is None:
            check_is_fitted(self, msg="Before fit, summary needs input_shape and n_classes.")
            n_classes = len(self.classes_)
        input_shape = input_shape or (*self.input_size_, self.n_bands_in_)
        untrained = _build_untrained_copy(self, input_shape, n_classes)
        return make_layer_table(untrained.module_, untrained.input_size_)

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the metadata routing, in which `fit` requests ``X_val`` and ``y_val``.

        Returns
        -------
        routing : MetadataRouter
            The requests of this estimator, and of the callbacks of `set_callbacks`.
        """
        requests = BaseEstimator.get_metadata_routing(self)
        requests.fit.add_auto_request("X_val", "y_val")
        return self._add_callback_routing(MetadataRouter(owner=self).add_self_request(requests))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "module_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = self._input_policy.allow_nan
        tags.non_deterministic = self.max_time is not None
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "module_" in state:
            state["module_"] = copy_to_cpu(self.module_)
        return state


check_fitted.register(BaseImageEstimator, check_is_fitted)
compute_model_digest.register(BaseImageEstimator, compute_estimator_digest)


def run_fit(
    estimator: BaseImageEstimator,
    X: ImagesLike,
    y: TargetLike | None,
    sample_weight: ArrayLike | None,
    X_val: ImagesLike | None,
    y_val: TargetLike | None,
    params: Mapping[str, object],
    groups: ArrayLike | None = None,
) -> None:
    """Fit an unfitted copy of `estimator`, and take its fitted attributes if they are usable."""
    check_params(estimator)
    if y is None and estimator.__sklearn_tags__().target_tags.required:
        raise ValueError(
            f"{type(estimator).__name__} requires y to be passed, but the target y is None. To "
            "find defects after a fit to good images alone, use AnomalySegmenter."
        )
    y = cast("TargetLike", y)  # only an estimator that accepts None receives it
    if (X_val is None) != (y_val is None):
        raise ValueError("X_val and y_val must be given together.")
    validation = None if X_val is None or y_val is None else ValidationData(X_val, y_val)
    is_warm_start = getattr(estimator, "warm_start", False) and estimator.__sklearn_is_fitted__()
    previous = estimator if is_warm_start else None
    unfitted = copy_unfitted(estimator)
    metadata = {"sample_weight": sample_weight, "X_val": X_val, "y_val": y_val, **params}
    notifier = CallbackNotifier(estimator, X, y, metadata)
    inputs = FitInputs(X, y, sample_weight, validation, previous, notifier, groups)
    try:
        with torch.inference_mode(False), suspend_autocast():
            unfitted._fit(inputs)
    except BaseException:
        if hasattr(unfitted, "n_epochs_"):  # training was interrupted, with a usable model
            copy_fitted_attributes(unfitted, estimator)
        raise
    copy_fitted_attributes(unfitted, estimator)
    notifier.end_fit()


def _build_untrained_copy(
    estimator: BaseImageEstimator, input_shape: Size, n_classes: int
) -> BaseImageEstimator:
    axis_count = estimator._input_policy.spatial_axes
    shape_constraint = Constraint(
        f"{axis_count} lengths, with or without a band count",
        lambda value: (
            is_sequence_of(value, POSITIVE_INT) and len(value) in (axis_count, axis_count + 1)
        ),
    )
    check_params(estimator)
    check_param("input_shape", input_shape, shape_constraint)
    check_param("n_classes", n_classes, POSITIVE_INT)
    untrained = copy_unfitted(estimator)
    untrained.n_bands_in_ = input_shape[axis_count] if len(input_shape) > axis_count else 1
    ones = np.ones(untrained.n_bands_in_)
    untrained.scaling_ = Scaling(0 * ones, ones, "float32", 1.0, 1.0)
    untrained.classes_ = np.arange(n_classes)
    untrained.input_size_ = tuple(input_shape[:axis_count])
    untrained.architecture_ = untrained._resolve_architecture(None)
    untrained.module_ = build_network(untrained)
    return untrained
