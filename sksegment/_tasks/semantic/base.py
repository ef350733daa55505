"""The base classes of the semantic segmenters, for images and volumes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from sksegment._base.estimator import BaseImageEstimator
from sksegment._base.fitting import FitContext, FitInputs, prepare_fit
from sksegment._base.parameters import DOCS, WEIGHTS, ClassWeight
from sksegment._base.presets import PRESET_DOCS, Preset
from sksegment._base.state import assemble_predictor
from sksegment._base.task import TrainingData
from sksegment._base.training import GradientTrainingMixin, train_network
from sksegment._data.transform import Transform
from sksegment._data.view import TransformedView
from sksegment._inference.predictor import Predictor
from sksegment._inference.tiling import DEFAULT_CONTEXT
from sksegment._models.losses import LOSSES
from sksegment._models.registry import TaskName
from sksegment._postprocessing.masks import MaskPostprocessor, check_threshold
from sksegment._postprocessing.multilabel import MultilabelPostprocessor
from sksegment._postprocessing.positions import PositionRule
from sksegment._prediction.masks import MaskParameters, MaskPredictionMixin, resolve_mask_options
from sksegment._preprocessing.preprocessor import InputPolicy
from sksegment._targets.combinations import resolve_training_masks
from sksegment._targets.masks import MaskTargets
from sksegment._tasks.semantic.export import SegmenterExportModule
from sksegment._tasks.semantic.task import MaskOptions, MaskTask
from sksegment._utils.params import (
    BOOL,
    INT,
    NON_NEGATIVE,
    SIZE,
    Constraint,
    InvalidParameterError,
    param,
)
from sksegment._utils.types import IgnoreIndex, Size, TargetLike

_LOSS = Constraint(
    f"one of {LOSSES}, or several joined by '+'",
    lambda value: isinstance(value, str) and set(value.split("+")) <= set(LOSSES),
)
SEGMENTER_DOCS = PRESET_DOCS | {
    "segmentation": """
        loss : str, default="cross_entropy+dice"
            "cross_entropy", "dice", "focal", or several joined by "+".
        false_alarm_weight : "auto" or float, default="auto"
            The weight of a loss on the most confident foreground pixel of each patch that holds
            only the background. "auto" is 0.04 if `class_weight` is "auto" and at least a tenth
            of the images hold only the background, and otherwise 0.
        class_weight : "auto", "median_frequency", "balanced", dict or None, default="auto"
            The weight of each label. "auto" is the fourth root of the inverse frequency.
        patch_size : "auto", int, (height, width) or None, default="auto"
            The size of the training patches, some of which are centred on rare classes. "auto" is
            at most 160 a side, and None trains on whole images. An epoch covers each pixel
            once.
        tile_size : "auto" or int, default="auto"
            Larger images are predicted in tiles of this side, each with 128 pixels of context.
        tta : bool or "mirror", default=False
            Test-time augmentation. True averages three scales, and "mirror" also left and right.
        threshold : float or sequence of float, default=None
            Treat the first class as the background, and predict another class where the others'
            total probability reaches this value. None predicts the most probable class. It can be
            set on a fitted model. With `multilabel`, it is the probability from which a class is
            predicted, for all classes or for each, and None is 0.5.
        min_size : int, default=0
            Connected regions of fewer pixels get the first class. It can be set on a fitted model.
        position_prior : bool, default=False
            Distinguish classes that the network confuses by their position in the image, such as
            left and right. Every later image must then be framed like the training images.
        ignore_index : "auto", int or None, default="auto"
            The value that means unlabelled, besides negative ones. "auto" follows the loader, and
            otherwise takes 255 if some mask holds both 255 and a label in 1..25.
        multilabel : bool, default=False
            Let classes overlap, with one sigmoid for each. Every mask and prediction is boolean,
            with a last axis of up to 1,024 classes. -1 or NaN marks a class as unlabelled.
    """,
    "attributes": DOCS["attributes"].rstrip()
    + """
        label_schema_ : object
            The ``labels`` with their ``names`` and ``colors``, for scorers, plots and files.
        position_rules_ : list
            The groups of classes that are distinguished by position, with `position_prior`.
        false_alarm_weight_ : float
            The resolved value of `false_alarm_weight`.
        ignore_index_ : int or None
            The resolved value of `ignore_index`.
    """,
}


class _FittedLabels:
    ignore_index_: int | None
    position_rules_: list[PositionRule]
    false_alarm_weight_: float


@dataclass(kw_only=True, repr=False, eq=False)
class Segmenter(_FittedLabels, MaskParameters, MaskPredictionMixin, BaseImageEstimator):
    """Predicts a class for every pixel, on two or three axes."""

    _task_name: ClassVar[TaskName] = "semantic"
    _input_policy: ClassVar = InputPolicy(allow_nan=True)

    loss: str = param("cross_entropy+dice", _LOSS)
    false_alarm_weight: float | str = param("auto", "auto", NON_NEGATIVE, added=True)
    class_weight: ClassWeight = param("auto", "auto", "median_frequency", "balanced", None, WEIGHTS)
    patch_size: Size | int | str | None = param("auto", "auto", None, SIZE)
    position_prior: bool = param(False, BOOL, role="prediction")
    ignore_index: IgnoreIndex = param("auto", "auto", None, INT)
    multilabel: bool = param(False, BOOL, added=True)

    def _create_predictor(self) -> Predictor:
        return assemble_predictor(self, create_postprocessor(self))

    def _create_export_module(self, transforms: Sequence[Transform]) -> SegmenterExportModule:
        return SegmenterExportModule(self, transforms, create_postprocessor(self))


@dataclass(kw_only=True, repr=False, eq=False)
class NetworkSegmenter(GradientTrainingMixin, Segmenter):
    """A segmenter whose whole network is trained on patches. Subclasses choose the network."""

    def _create_task(self, data: TrainingData, y: TargetLike, previous: Self | None) -> MaskTask:
        return MaskTask(
            data,
            resolve_masks(self, data, y, previous),
            get_mask_options(self),
        )

    def _fit(self, inputs: FitInputs) -> None:
        with prepare_fit(self, inputs) as context:
            context.task.prepare_network(self.module_)
            train_network(context)
            finish_mask_fit(self, context)


def resolve_masks(
    segmenter: Segmenter, data: TrainingData, y: TargetLike, previous: Segmenter | None
) -> MaskTargets:
    """Validate the masks of a fit, and set the fitted attributes that describe their labels."""
    if segmenter.multilabel and segmenter.position_prior:
        raise InvalidParameterError(
            "position_prior=True chooses among exclusive classes, and cannot be combined with "
            "multilabel=True. Set position_prior=False."
        )
    masks = resolve_training_masks(
        y,
        data.images,
        multilabel=bool(segmenter.multilabel),
        ignore_index=segmenter.ignore_index,
        previous_schema=None if previous is None else previous.label_schema_,
    )
    check_threshold(segmenter.threshold, masks.schema)
    segmenter.label_schema_ = masks.schema
    segmenter.ignore_index_ = masks.schema.ignore
    return masks


def get_mask_options(segmenter: Segmenter, preset: Preset | None = None) -> MaskOptions:
    return MaskOptions(
        segmenter.loss,
        segmenter.false_alarm_weight,
        segmenter.class_weight,
        segmenter.patch_size,
        preset or Preset(),
    )


def create_postprocessor(segmenter: Segmenter) -> MaskPostprocessor:
    network = segmenter.module_
    multilabel = segmenter.label_schema_.multilabel
    return (MultilabelPostprocessor if multilabel else MaskPostprocessor)(
        classes=segmenter.classes_,
        schema=segmenter.label_schema_,
        # The attribute does not exist yet during validation.
        position_rules=getattr(segmenter, "position_rules_", ()),
        grid=network.size_multiples,
        context=getattr(network, "tile_context", (DEFAULT_CONTEXT,) * len(network.size_multiples)),
        bytes_per_pixel=network.bytes_per_pixel,
        max_window_pixels=network.max_window_pixels,
        max_tile_size=getattr(network, "max_tile_size", ()),
        **resolve_mask_options(segmenter),
    )


def finish_mask_fit[AnyTask: MaskTask](segmenter: Segmenter, context: FitContext[AnyTask]) -> None:
    segmenter.false_alarm_weight_ = context.task.false_alarm_weight
    segmenter.position_rules_ = _learn_position_rules(context) if segmenter.position_prior else []


def _learn_position_rules[AnyTask: MaskTask](context: FitContext[AnyTask]) -> list[PositionRule]:
    """Find the classes that the trained network confuses and that position separates."""
    data = context.data

    def predict_class_indices(indices: np.ndarray) -> Iterator[np.ndarray]:
        predictor = context.estimator._create_predictor()
        assert isinstance(predictor.postprocessor, MaskPostprocessor)
        classes = np.arange(len(context.task.classes))
        plain = replace(
            predictor.postprocessor, classes=classes, threshold=None, min_size=0, tta=False
        )
        view = TransformedView(data.images[indices], data.transforms)
        return replace(predictor, postprocessor=plain).predict_iter(view)

    return context.task.positions.find_rules(context.task.is_trained_on, predict_class_indices)
