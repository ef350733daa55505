"""The image classifier."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data
from torch import Tensor

from sksegment._base.estimator import BaseImageEstimator
from sksegment._base.export import ExportModule
from sksegment._base.fitting import FitInputs
from sksegment._base.parameters import DOCS, NAME, EncoderParameters, resolve_frozen_stride
from sksegment._base.state import assemble_predictor
from sksegment._base.task import TrainingData
from sksegment._base.training import GradientTrainingMixin
from sksegment._base.warm_start import check_option_unchanged
from sksegment._data.geometry import Resize
from sksegment._data.internal_transforms import drop_redundant_resizes
from sksegment._data.transform import Transform
from sksegment._data.view import TransformedView, get_source
from sksegment._inference.predictor import Predictor
from sksegment._models.registry import Architecture, ModelSpec, TaskName, register_models
from sksegment._models.user_modules import ModuleLike
from sksegment._postprocessing.classes import ClassPostprocessor
from sksegment._prediction.classes import (
    ClassPredictionMixin,
    RowReshaper,
    is_flat_rows,
)
from sksegment._preprocessing.framing import FixedSizeFraming
from sksegment._preprocessing.preprocessor import InputPolicy, Preprocessor
from sksegment._tasks.classification.network import ClassifierNetwork, UserClassifierNetwork
from sksegment._tasks.classification.task import LabelTask, choose_input_size
from sksegment._utils.params import (
    CALLABLE,
    POSITIVE_INT,
    SIZE,
    Constraint,
    as_size,
    fill_docstring,
    is_sequence_of,
    param,
)
from sksegment._utils.types import ImagesLike, Size, TargetLike

_CHANNELS = Constraint("a tuple of ints", lambda value: is_sequence_of(value, POSITIVE_INT))
_SHAPE = Constraint(
    "(height, width) or (height, width, bands)",
    lambda value: is_sequence_of(value, POSITIVE_INT) and len(value) in (2, 3),
)


@fill_docstring(DOCS)
@dataclass(kw_only=True, repr=False, eq=False)
class CNNDigitClassifier(
    ClassifierMixin,
    EncoderParameters,
    GradientTrainingMixin,
    ClassPredictionMixin,
    BaseImageEstimator,
):
    """A convolutional classifier for digits and other small images, or for photographs.

    Besides images it takes flat rows of pixels, as ``load_digits`` and OpenML give them.

    Parameters
    ----------
    channels : "auto" or tuple of int, default="auto"
        The filters of each block (3x3 convolution, batch norm, ReLU), with 2x2 pooling between
        blocks and one dense layer after them. "auto" is a deeper network that suits the size.
    encoder : str, default=None
        A timm model to use instead of the blocks, such as "convnext_atto.d2_in1k".
    module : torch.nn.Module or callable, default=None
        A network of your own instead, or a function of ``(n_channels, n_classes)`` that builds
        one. It is copied, takes standardised (n, channels, height, width) images of `image_size`,
        and returns a logit for each class.
    image_shape : tuple of int, default=None
        The (height, width) or (height, width, bands) of flat rows. By default they are square, or
        one pixel high if their length is not a square.
    image_size : "auto", int or (height, width), default="auto"
        The size that images are resized to. "auto" is their median size, at most 64 a side, or
        from 64 to 224 with an encoder.
    {pretrained}
    class_weight : dict, "balanced" or None, default=None
        The weight of each label in the loss. "balanced" is inverse to its frequency.
    {training}

    {attributes}

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sksegment import CNNDigitClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> CNNDigitClassifier(max_epochs=3, random_state=0).fit(X, y).predict(X[:3]).tolist()
    [0, 1, 2]
    """

    _task_name: ClassVar[TaskName] = "classification"
    _input_policy: ClassVar = InputPolicy(keeps_polarity=True)

    channels: Sequence[int] | str = param("auto", "auto", _CHANNELS)
    encoder: str | None = param(None, None, NAME)
    module: ModuleLike | None = param(None, None, CALLABLE, added=True)
    image_shape: Size | None = param(None, None, _SHAPE)
    image_size: Size | int | str = param("auto", "auto", SIZE)

    def _fit(self, inputs: FitInputs) -> None:
        if inputs.previous is not None and is_flat_rows(inputs.X):
            validate_data(inputs.previous, get_source(inputs.X), reset=False, dtype="numeric")
        inputs = replace(inputs, X=_reshape_rows(self, inputs.X, reset=True))
        if (validation := inputs.validation) is not None:
            validation = replace(validation, X=_reshape_rows(self, validation.X))
        super()._fit(replace(inputs, validation=validation))

    def _create_task(self, data: TrainingData, y: TargetLike, previous: Self | None) -> LabelTask:
        input_size = None if previous is None else previous.input_size_
        if self.image_size != "auto":
            input_size = as_size(self.image_size)
            # Only an encoder's features are pooled, so that it accepts any size.
            if previous is not None and self.encoder is None:
                check_option_unchanged("size", list(previous.input_size_), list(input_size))
        return LabelTask(
            data,
            y,
            previous_classes=None if previous is None else previous.classes_,
            class_weight=self.class_weight,
            input_size=input_size,
            has_encoder=self.encoder is not None,
        )

    def _resolve_architecture(self, task: LabelTask | None) -> Architecture:
        has_channels = self.channels != "auto"
        has_encoder = self.encoder is not None
        if self.module is not None and (has_channels or has_encoder):
            raise ValueError("With a module of your own, leave channels and encoder unset.")
        if task is None and self.image_size == "auto":
            self.input_size_ = choose_input_size(np.array(self.input_size_), has_encoder)
        elif task is None:
            self.input_size_ = as_size(self.image_size)
        if self.module is not None:
            return {"network": "module", "size": list(self.input_size_)}
        return {
            "network": "classifier",
            "encoder": self.encoder,
            "channels": list(map(int, self.channels)) if has_channels else "auto",
            "size": list(self.input_size_),
            # Photographs differ from ImageNet's less in their textures than in their parts.
            "frozen": resolve_frozen_stride(self, self.encoder, self.n_bands_in_, 8),
        }

    def _create_predictor(self) -> Predictor:
        framing = FixedSizeFraming(self.input_size_)
        predictor = assemble_predictor(self, ClassPostprocessor(self.classes_), framing)
        preprocessor = replace(predictor.preprocessor, convert_input=partial(_reshape_rows, self))
        return replace(predictor, preprocessor=preprocessor)

    def _create_export_module(self, transforms: Sequence[Transform]) -> ExportModule:
        transforms = drop_redundant_resizes([*transforms, Resize(self.input_size_)])
        return _ClassifierExportModule(self, transforms)

    @fill_docstring(DOCS)
    def score(self, X: ImagesLike, y: TargetLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy.

        Parameters
        ----------
        {X}
        {y}

        Returns
        -------
        score : float
            From 0 to 1.
        """
        return float(super().score(X, y, sample_weight))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = True
        return tags


def _reshape_rows(classifier: CNNDigitClassifier, X: ImagesLike, reset: bool = False) -> ImagesLike:
    """Reshape flat rows of pixels to images. With `reset`, learn their shape."""
    if not is_flat_rows(X):
        return X
    rows = validate_data(classifier, get_source(X), reset=reset, dtype="numeric")
    length = rows.shape[1]
    if reset:
        side = math.isqrt(length)
        default_shape = (side, side) if side * side == length else (1, length)
        classifier.image_shape_ = tuple(classifier.image_shape or default_shape)
    validated = replace(X, source=rows) if isinstance(X, TransformedView) else rows
    return RowReshaper(_get_row_shape(classifier))(validated)


def _get_row_shape(classifier: CNNDigitClassifier) -> Size:
    shape = getattr(classifier, "image_shape_", None)
    return shape or (*classifier.input_size_, classifier.n_bands_in_)


class _ClassifierExportModule(ExportModule):
    def __init__(self, classifier: CNNDigitClassifier, transforms: Sequence[Transform]) -> None:
        super().__init__(classifier, transforms)
        #: The shape of the images, if they are given as flat rows.
        self.image_shape: Size | None = getattr(classifier, "image_shape_", None)
        self.fixed_size = classifier.input_size_
        self._row_reshaper = RowReshaper(_get_row_shape(classifier))

    def make_portable(self, preprocessor: Preprocessor) -> Preprocessor:
        return replace(super().make_portable(preprocessor), convert_input=self._row_reshaper)

    def make_example_input(self) -> tuple[Tensor, range]:
        if self.image_shape is None:
            return super().make_example_input()
        rows = np.zeros((2, math.prod(self.image_shape)), self.input_dtype)
        return torch.from_numpy(rows), range(1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if self.image_shape is not None:
            images = images.reshape(images.shape[0], *self.image_shape)
        logits = self.network(self.apply_transforms(images, self.transforms))
        return self.classes[logits.argmax(1)], logits.softmax(1)


register_models(
    "classification",
    {
        "classifier": ModelSpec(
            constructor=ClassifierNetwork,
            mutable_options=("frozen", "size"),
            needs_training_size=True,
        ),
        "module": ModelSpec(
            constructor=UserClassifierNetwork,
            config_arguments=("module",),
            needs_training_size=True,
        ),
    },
)
