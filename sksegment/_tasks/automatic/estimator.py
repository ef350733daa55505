"""The segmenter that chooses its model."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from sksegment._base.fitting import FitInputs
from sksegment._base.parameters import NAME, PATH, TrainingParameters
from sksegment._base.state import copy_fitted_attributes, get_changed_parameters
from sksegment._base.training_config import get_remaining_time
from sksegment._data.transform import Transform
from sksegment._data.view import TransformedView
from sksegment._devices.config import DeviceConfig
from sksegment._inference.predictor import Predictor
from sksegment._io.checks import check_images, check_sample_weight, read_image_sizes
from sksegment._io.frames.opening import is_video
from sksegment._io.sequence import FrameSequence, LazySequence
from sksegment._models.weights import load_pretrained_weights
from sksegment._preprocessing.preprocessor import InputPolicy, Preprocessor
from sksegment._targets.combinations import resolve_training_masks
from sksegment._targets.label_frames import expand_label_stacks
from sksegment._targets.masks import check_masks
from sksegment._targets.multilabel import check_multilabel_masks
from sksegment._targets.target_types import infer_target_type
from sksegment._targets.volume_masks import contains_volumes
from sksegment._tasks.automatic.rules import (
    Budget,
    Choice,
    rank_image_methods,
    rank_volume_methods,
)
from sksegment._tasks.automatic.statistics import DatasetStatistics
from sksegment._tasks.semantic.base import SEGMENTER_DOCS, NetworkSegmenter, Segmenter
from sksegment._tasks.semantic.estimators import UNetSegmenter
from sksegment._tasks.semantic.export import SegmenterExportModule
from sksegment._tasks.semantic.features.estimator import FeatureSegmenter
from sksegment._tasks.semantic.features.fitting import TileMemoryError
from sksegment._tasks.semantic.features.tokens import DEFAULT_TOKEN_ENCODER
from sksegment._tasks.volume import VolumeSegmenter
from sksegment._utils.params import (
    BOOL,
    POSITIVE_INT,
    SIZE,
    Constraint,
    InvalidParameterError,
    fill_docstring,
    is_sequence_of,
    param,
)
from sksegment._utils.paths import is_path
from sksegment._utils.progress import is_progress_shown
from sksegment._utils.types import Pretrained, Size, TargetLike

#: The class of each method, by the number of spatial axes.
_CLASSES: dict[int, dict[str, type[Segmenter]]] = {
    2: {"features": FeatureSegmenter, "fast": UNetSegmenter, "accurate": UNetSegmenter},
    3: {"fast": VolumeSegmenter, "accurate": VolumeSegmenter},
}
_SHARED_PARAMETERS = [*(entry.name for entry in fields(NetworkSegmenter)), "encoder", "pretrained"]
_OTHER_ESTIMATORS = {"instances": "InstanceSegmenter", "boxes": "BoxDetector"}

_PATCH = Constraint("(depth, height, width)", lambda value: is_sequence_of(value, POSITIVE_INT, 3))
_PARAMETERS = Constraint(
    "a dict from parameter names to values",
    lambda value: isinstance(value, dict) and all(isinstance(name, str) for name in value),
)
_DOCS = SEGMENTER_DOCS | {
    "attributes": SEGMENTER_DOCS["attributes"].rstrip()
    + """
        method_ : {"features", "fast", "accurate"}
            The resolved value of `method`.
        reason_ : str
            Why that method was chosen.
    """,
}


class _FittedChoice:
    method_: str
    reason_: str


@fill_docstring(_DOCS)
@dataclass(kw_only=True, repr=False, eq=False)
class AutoSegmenter(_FittedChoice, TrainingParameters, Segmenter):
    """Chooses and fits the most accurate segmenter for the labels, `max_time` and the device.

    It takes images with masks or strokes, scenes, and volumes. The fitted model is the choice: it
    predicts, saves and exports as that does, and `estimator_` returns it alone. A parameter from
    `encoder` on that is not at its default is passed to the choice.

    Parameters
    ----------
    method : {"auto", "features", "fast", "accurate"}, default="auto"
        "features" is :class:`FeatureSegmenter`. "fast" and "accurate" are the presets of
        :class:`UNetSegmenter` or, for volumes, of :class:`VolumeSegmenter`.
    estimator_params : dict, default=None
        Parameters that only some of those estimators have, such as ``{"head": "linear"}``. The
        choice is among the estimators that have them all.
    encoder : str, default="auto"
        A timm model. "auto" is the default of the chosen estimator.
    pretrained : bool or path, default=True
        Download the encoder's weights once, or read them from a file of timm's weights, which
        limits the choice to the methods of that encoder. False starts from scratch.
    {segmentation}
    {training}

    {attributes}

    Examples
    --------
    >>> from sksegment import AutoSegmenter
    >>> from sksegment.datasets import make_shapes
    >>> X, Y = make_shapes(8, size=32, random_state=0)
    >>> model = AutoSegmenter(pretrained=False, max_epochs=2).fit(X, Y)
    >>> type(model.estimator_).__name__, model.method_
    ('UNetSegmenter', 'fast')
    >>> model.reason_
    'pretrained=False needs a network that trains from scratch'
    """

    method: str = param("auto", "auto", *_CLASSES[2])
    estimator_params: dict[str, object] | None = param(None, None, _PARAMETERS)
    encoder: str = param("auto", "auto", NAME)
    pretrained: Pretrained = param(True, BOOL, PATH)
    intensity: str = param("auto", "auto", "image", "volume", "set", role="runtime")
    patch_size: Size | int | str | None = param("auto", "auto", None, SIZE, _PATCH)

    @property
    def _input_policy(self) -> InputPolicy:  # type: ignore[override]
        axis_count = len(self.input_size_) if hasattr(self, "input_size_") else 2
        return replace(Segmenter._input_policy, spatial_axes=axis_count)

    @property
    def estimator_(self) -> Segmenter:
        """The chosen estimator, which shares this model's network and current parameters."""
        check_is_fitted(self)
        estimator = _create_estimator(self, self.method_, len(self.input_size_))
        _copy_fit(self, estimator)
        return estimator

    def _fit(self, inputs: FitInputs) -> None:
        start_time = time.monotonic()
        view = TransformedView.from_images(inputs.X)
        masks = check_mask_target(self, _pair_with_videos(view, inputs.y))
        inputs = replace(inputs, X=view, y=masks)
        fit_best_method(self, inputs, partial(_fit_choice, self, inputs, start_time))

    def _create_predictor(self) -> Predictor:
        return self.estimator_._create_predictor()

    def _create_export_module(self, transforms: Sequence[Transform]) -> SegmenterExportModule:
        return self.estimator_._create_export_module(transforms)

    def summary(
        self, input_shape: Size | None = None, n_classes: int | None = None
    ) -> pd.DataFrame:
        """List the layers of the chosen network. Before `fit`, there is none."""
        return self.estimator_.summary(input_shape, n_classes)


def resolve_input_policy(segmenter: Segmenter, y: TargetLike) -> InputPolicy:
    """Return the policy under which `segmenter` would be fitted to `y`."""
    if not isinstance(segmenter, AutoSegmenter):
        return segmenter._input_policy
    if segmenter.multilabel:
        y = check_multilabel_masks(y, ignore=segmenter.ignore_index)
    return (VolumeSegmenter if contains_volumes(y) else UNetSegmenter)._input_policy


def _pair_with_videos(view: TransformedView, y: TargetLike) -> TargetLike:
    """Return the frames of the label stacks in `y` if `view` has videos, which are never 3-D."""
    source = view.source
    if isinstance(source, FrameSequence) or (
        isinstance(source, np.ndarray) and any(map(is_video, source))
    ):
        return expand_label_stacks(y, check_images(source))
    return y


def check_mask_target(model: AutoSegmenter, y: TargetLike) -> LazySequence:
    """Return `y` as masks or as label volumes, whichever it holds."""
    y = list(y) if isinstance(y, Iterator) else y
    if other_estimator := _OTHER_ESTIMATORS.get(target_type := infer_target_type(y)):
        raise ValueError(f"y holds {target_type}; expected masks. Use {other_estimator}.")
    if model.multilabel:
        return check_multilabel_masks(y, ignore=model.ignore_index)
    return check_masks(y, spatial_axes=resolve_input_policy(model, y).spatial_axes)


def create_candidate(model: AutoSegmenter, axis_count: int) -> Segmenter:
    """Return one of the estimators that `model` may choose. All preprocess their data alike."""
    return _create_estimator(model, _list_methods(model, axis_count)[-1], axis_count)


def fit_best_method[Result](
    model: AutoSegmenter, inputs: FitInputs, fit_method: Callable[[Choice], Result]
) -> Result:
    """Choose a method for `inputs`, whose masks are validated, and call `fit_method` with it."""
    policy = resolve_input_policy(model, inputs.y)
    choice = _choose_method(model, inputs, policy)
    try:
        return fit_method(choice)
    except TileMemoryError:  # scattered labels can occupy more tiles than estimated
        if "fast" not in _list_methods(model, policy.spatial_axes) or inputs.previous:
            raise
        reason = "the labelled tiles exceed the memory limit of FeatureSegmenter"
        return fit_method(Choice("fast", reason))


def set_parameters(estimator: BaseEstimator, params: Mapping[str, object]) -> None:
    """Set `params`. An `AutoSegmenter` takes those of its candidates as `estimator_params`."""
    own_params = dict(params)
    other_names = sorted(params.keys() - estimator.get_params().keys())
    if isinstance(estimator, AutoSegmenter) and other_names:
        others = {name: own_params.pop(name) for name in other_names}
        estimator.set_params(estimator_params=(estimator.estimator_params or {}) | others)
    estimator.set_params(**own_params)


def describe_choice(model: AutoSegmenter) -> str:
    """Return the name of a fitted model's choice, and the reason."""
    return _format_choice(model.estimator_, Choice(model.method_, model.reason_))


def _format_choice(estimator: Segmenter, choice: Choice) -> str:
    arguments = '(preset="accurate")' if choice.method == "accurate" else ""
    return f"{type(estimator).__name__}{arguments}, because {choice.reason}"


def _choose_method(model: AutoSegmenter, inputs: FitInputs, policy: InputPolicy) -> Choice:
    axis_count = policy.spatial_axes
    methods = _list_methods(model, axis_count)
    if isinstance(previous := inputs.previous, AutoSegmenter):
        if previous.method_ not in methods or len(previous.input_size_) != axis_count:
            raise ValueError(
                f"warm_start=True cannot continue the {previous.method_!r} model for "
                f"{len(previous.input_size_)} axes with method={model.method!r} and labels of "
                f"{axis_count} axes. Set warm_start=False."
            )
        return Choice(previous.method_, "warm_start=True continues the previous fit")
    parameter_reason = "the parameters select this method"
    if len(methods) == 1:
        return Choice(methods[0], parameter_reason)
    config = DeviceConfig.from_params(model.device, model.precision)
    encoder = DEFAULT_TOKEN_ENCODER if model.encoder == "auto" else model.encoder
    budget = Budget(model.max_time, config, encoder, model.pretrained)
    view = Preprocessor(policy=policy).validate_images(inputs.X)
    if axis_count == 3:
        ranking = rank_volume_methods(read_image_sizes(view.source), budget)
    else:
        targets = resolve_training_masks(
            inputs.y, view.source, multilabel=model.multilabel, ignore_index=model.ignore_index
        )
        weights = check_sample_weight(inputs.sample_weight, view.source)
        ranking = rank_image_methods(DatasetStatistics.from_masks(view, targets, weights), budget)
    allowed = (choice for choice in ranking if choice.method in methods)
    return next(allowed, Choice(methods[0], parameter_reason))


def _list_methods(model: AutoSegmenter, axis_count: int) -> list[str]:
    """Return the methods that the parameters of `model` allow."""
    params = model.estimator_params or {}
    classes = _CLASSES[axis_count]
    methods = [
        method
        for method, estimator_class in classes.items()
        if model.method in ("auto", method)
        and params.get("preset", method) == method
        and params.keys() <= {entry.name for entry in fields(estimator_class)}
    ]
    if not methods:
        names = " or ".join(dict.fromkeys(cls.__name__ for cls in classes.values()))
        raise InvalidParameterError(
            f"No estimator for labels of {axis_count} axes has method={model.method!r} and "
            f"estimator_params={model.estimator_params!r}. Expected one of the methods "
            f"{list(classes)}, and parameters of {names}."
        )
    if axis_count == 2 and _has_unnamed_weights(model):
        suitable = ["features", "accurate"] if _has_transformer_weights(model) else ["fast"]
        # With none left, the estimator reports that the file is not of its encoder.
        return [method for method in methods if method in suitable] or methods[:1]
    return methods


def _has_unnamed_weights(model: AutoSegmenter) -> bool:
    return model.encoder == "auto" and is_path(model.pretrained)


def _has_transformer_weights(model: AutoSegmenter) -> bool:
    return bool(load_pretrained_weights(DEFAULT_TOKEN_ENCODER, model.pretrained, "cls_token"))


def _create_estimator(model: AutoSegmenter, method: str, axis_count: int) -> Segmenter:
    estimator = _CLASSES[axis_count][method]()
    if method != "features":
        estimator.set_params(preset=method)
    estimator.set_params(**get_changed_parameters(model, _SHARED_PARAMETERS))
    return estimator.set_params(**model.estimator_params or {})


def _copy_fit(model: AutoSegmenter, estimator: Segmenter) -> None:
    copy_fitted_attributes(model, estimator)
    del vars(estimator)["method_"], vars(estimator)["reason_"]


def _fit_choice(model: AutoSegmenter, inputs: FitInputs, start_time: float, choice: Choice) -> None:
    """Fit the estimator of `choice` in the remaining time, and copy its fitted attributes."""
    assert isinstance(inputs.y, LazySequence)
    estimator = _create_estimator(model, choice.method, inputs.y.spatial_axes)
    if _has_unnamed_weights(model) and _has_transformer_weights(model):
        estimator.set_params(encoder=DEFAULT_TOKEN_ENCODER)
    if isinstance(inputs.previous, AutoSegmenter):
        _copy_fit(inputs.previous, estimator)
    if is_progress_shown(model.verbose):
        print(f"Chose {_format_choice(estimator, choice)}.", file=sys.stderr, flush=True)
    if estimator.max_time is not None:
        estimator.max_time = get_remaining_time(estimator.max_time, time.monotonic() - start_time)
    validation = (inputs.validation.X, inputs.validation.y) if inputs.validation else ()
    try:
        with inputs.notifier.propagate_to(estimator):
            estimator.fit(inputs.X, inputs.y, inputs.sample_weight, *validation)
    finally:  # after Ctrl-C, the estimator holds the partly trained model
        copy_fitted_attributes(estimator, model)
        model.method_, model.reason_ = choice
