"""Semi-supervised segmentation with pseudo-labels from a teacher model."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from sksegment._base.fitting import FitInputs
from sksegment._base.parameters import TrainingParameters
from sksegment._base.state import (
    copy_fitted_attributes,
    copy_unfitted,
    get_changed_parameters,
    load_preprocessor,
)
from sksegment._base.training_config import get_remaining_time
from sksegment._data.transform import Transform
from sksegment._data.view import TransformedView
from sksegment._inference.predictor import Predictor
from sksegment._io.checks import check_same_length, check_sample_weight
from sksegment._io.sequence import LazySequence, as_items, to_object_array
from sksegment._preprocessing.preprocessor import Preprocessor
from sksegment._targets.combinations import MultilabelTargets, resolve_training_masks
from sksegment._targets.label_frames import expand_label_stacks
from sksegment._targets.labels import get_signed_dtype
from sksegment._targets.mask_files import MaskReader
from sksegment._targets.masks import MaskTargets
from sksegment._targets.multilabel import as_class_channels
from sksegment._tasks.semantic.base import SEGMENTER_DOCS, NetworkSegmenter, Segmenter
from sksegment._tasks.semantic.estimators import UNetSegmenter
from sksegment._tasks.semantic.export import SegmenterExportModule
from sksegment._tasks.semantic.features.estimator import FeatureSegmenter
from sksegment._utils.params import (
    FRACTION,
    Constraint,
    InvalidParameterError,
    fill_docstring,
    param,
)
from sksegment._utils.types import IgnoreIndex, ImagesLike, Size, TargetLike

_SEGMENTER = Constraint(
    "a segmenter of 2-D images",
    lambda value: isinstance(value, Segmenter) and value._input_policy.spatial_axes == 2,
)
_SEGMENTER_METADATA = {"allowed": (None, _SEGMENTER)}
_TEACHER_PARAMETERS = (
    "intensity",
    "device",
    "precision",
    "random_state",
    "verbose",
    "ignore_index",
)
_STUDENT_PARAMETERS = [entry.name for entry in fields(NetworkSegmenter)]


@fill_docstring(SEGMENTER_DOCS)
@dataclass(kw_only=True, repr=False, eq=False)
class SelfTrainingSegmenter(TrainingParameters, Segmenter):
    """A teacher pseudo-labels the unlabelled pixels, and a fast student trains on all pixels.

    In `y`, an image without a mask has None, or a mask that is all negative. The fitted model is
    the student: it predicts, saves and exports as that does, and `student_` returns it alone.
    The fitted teacher is `teacher_`.

    A parameter from `loss` on that is not at its default overrides the student's. `device`,
    `precision`, `random_state`, `verbose`, `intensity` and `ignore_index` override the teacher's
    too. An `ignore_index` or `multilabel` that only one of the three sets applies to both models.
    Early stopping holds out images that the teacher labelled, unless `fit` gets ``X_val``.

    Parameters
    ----------
    teacher : segmenter, default=None
        The model that is fitted to the labels in `y`. None is ``FeatureSegmenter()``.
    student : segmenter, default=None
        The model that also trains on the pseudo-labels. None is ``UNetSegmenter()``.
    confidence : float, default=0.0
        Pixels to whose class the teacher gives a lower probability stay unlabelled. Those are
        mostly borders and rare classes, which the student then learns less of.
    {segmentation}
    {training}

    {attributes}

    Examples
    --------
    >>> from sksegment import FeatureSegmenter, SelfTrainingSegmenter, UNetSegmenter
    >>> from sksegment.datasets import make_shapes
    >>> X, Y = make_shapes(8, size=32, random_state=0)
    >>> tiny = {"encoder": "test_resnet", "pretrained": False}
    >>> model = SelfTrainingSegmenter(FeatureSegmenter(**tiny), UNetSegmenter(**tiny), max_epochs=2)
    >>> model.fit(X, [*Y[:3]] + [None] * 5).predict(X).shape
    (8, 32, 32)
    """

    teacher: Segmenter | None = field(default=None, kw_only=False, metadata=_SEGMENTER_METADATA)
    student: Segmenter | None = field(default=None, kw_only=False, metadata=_SEGMENTER_METADATA)
    confidence: float = param(0.0, FRACTION)

    @property
    def student_(self) -> Segmenter:
        """The fitted student, which shares this model's network."""
        check_is_fitted(self)
        return _create_student(self, self)

    def _fit(self, inputs: FitInputs) -> None:
        start_time = time.monotonic()
        previous = inputs.previous
        assert previous is None or isinstance(previous, Segmenter)
        view = Preprocessor(policy=self._input_policy).validate_images(inputs.X)
        weights = check_sample_weight(inputs.sample_weight, view.source)
        template = FeatureSegmenter() if self.teacher is None else self.teacher
        teacher = _override_parameters(template, self, _TEACHER_PARAMETERS)
        student = _create_student(self, previous)
        indices, y = _select_labelled_images(view, expand_label_stacks(inputs.y, view.source))
        teacher.multilabel = student.multilabel = bool(
            teacher.multilabel or student.multilabel or self.multilabel
        )
        masks = resolve_training_masks(
            y,
            view.source[indices],
            multilabel=student.multilabel,
            ignore_index=_get_common_ignore_index(teacher, student),
            previous_schema=None if previous is None else previous.label_schema_,
        )
        # The labels are resolved, and neither model may infer another meaning for them.
        teacher.ignore_index = student.ignore_index = masks.schema.ignore
        with inputs.notifier.propagate_to(teacher):
            teacher.fit(view[indices], masks.labels, None if weights is None else weights[indices])
        if isinstance(masks, MultilabelTargets):
            pseudo_labels = _predict_channels(teacher, view, self.confidence)
            labels = _merge_channels(masks, indices, pseudo_labels)
        else:
            pseudo_labels = _predict_class_indices(teacher, view, masks, self.confidence)
            labels = _merge_labels(masks, indices, pseudo_labels)
        if student.max_time is not None:
            student.max_time = get_remaining_time(student.max_time, time.monotonic() - start_time)
        validation = (inputs.validation.X, inputs.validation.y) if inputs.validation else ()
        try:
            with inputs.notifier.propagate_to(student):
                student.fit(view, labels, weights, *validation)
        finally:  # after Ctrl-C, the student holds the partly trained model
            copy_fitted_attributes(student, self)
            self.teacher_ = teacher

    def _create_predictor(self) -> Predictor:
        return self.student_._create_predictor()

    def _create_export_module(self, transforms: Sequence[Transform]) -> SegmenterExportModule:
        return self.student_._create_export_module(transforms)

    @fill_docstring(SEGMENTER_DOCS)
    def score(self, X: ImagesLike, y: TargetLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the mean IoU over classes, from counts pooled over the images that have a mask.

        Parameters
        ----------
        {X}
        {y}

        Returns
        -------
        score : float
            From 0 to 1.
        """
        check_is_fitted(self)
        view = load_preprocessor(self).validate_images(X)
        weights = check_sample_weight(sample_weight, view.source)
        indices, y = _select_labelled_images(view, y)
        return super().score(view[indices], y, None if weights is None else weights[indices])

    def summary(
        self, input_shape: Size | None = None, n_classes: int | None = None
    ) -> pd.DataFrame:
        return _create_student(self, self).summary(input_shape, n_classes)


def _override_parameters(
    template: Segmenter, source: SelfTrainingSegmenter, names: Sequence[str]
) -> Segmenter:
    """Return an unfitted copy of `template` with the non-default parameters of `source`."""
    return copy_unfitted(template).set_params(**get_changed_parameters(source, names))


def _create_student(model: SelfTrainingSegmenter, fitted: Segmenter | None) -> Segmenter:
    """Return the student of `model`, with the fitted attributes of `fitted`."""
    template = UNetSegmenter() if model.student is None else model.student
    student = _override_parameters(template, model, _STUDENT_PARAMETERS)
    if fitted is not None:
        copy_fitted_attributes(fitted, student)
        student.__dict__.pop("teacher_", None)
    return student


def _get_common_ignore_index(teacher: Segmenter, student: Segmenter) -> IgnoreIndex:
    if teacher.ignore_index == "auto":
        return student.ignore_index
    if student.ignore_index not in ("auto", teacher.ignore_index):
        raise InvalidParameterError(
            f"The teacher has ignore_index={teacher.ignore_index!r}, but the student has "
            f"ignore_index={student.ignore_index!r}. Both read the same masks: set ignore_index "
            "on SelfTrainingSegmenter only."
        )
    return teacher.ignore_index


def _predict_class_indices(
    teacher: Segmenter, view: TransformedView, masks: MaskTargets, confidence: float
) -> Iterator[np.ndarray]:
    """Yield the pseudo-labels of each image, with -1 below `confidence`."""
    if not confidence:
        yield from map(masks.encode, teacher.predict_iter(view))
        return
    class_indices = masks.encode(teacher.classes_)
    for probabilities in teacher.predict_iter(view, proba=True):
        is_confident = probabilities.max(axis=-1) >= confidence
        yield np.where(is_confident, class_indices[probabilities.argmax(axis=-1)], -1)


def _merge_labels(
    masks: MaskTargets, indices: np.ndarray, pseudo_labels: Iterable[np.ndarray]
) -> LazySequence:
    """Return a mask for every image: `masks` at `indices`, and elsewhere the pseudo-labels."""
    mask_indices = dict(zip(indices.tolist(), range(len(masks))))
    merged = []
    for index, mask in enumerate(pseudo_labels):
        if index in mask_indices:
            user_mask = masks.encoded_masks.read(mask_indices[index])
            mask = np.where(user_mask >= 0, user_mask, mask)
        merged.append(mask.astype(masks.encoded_dtype))
    return LazySequence(to_object_array(merged), MaskReader()).map_pixels(
        masks.decode, masks.schema
    )


def _predict_channels(
    teacher: Segmenter, view: TransformedView, confidence: float
) -> Iterator[np.ndarray]:
    """Yield the multilabel pseudo-labels of each image, with -1 below `confidence`."""
    if not confidence:
        yield from map(as_class_channels, teacher.predict_iter(view))
        return
    for probabilities in teacher.predict_iter(view, proba=True):
        is_confident = np.maximum(probabilities, 1 - probabilities) >= confidence
        yield np.where(is_confident, probabilities >= 0.5, np.int8(-1))


def _merge_channels(
    masks: MultilabelTargets, indices: np.ndarray, pseudo_labels: Iterable[np.ndarray]
) -> LazySequence:
    """Fill in each class where `masks` leaves it unlabelled. The results are stored encoded."""
    mask_indices = dict(zip(indices.tolist(), range(len(masks))))
    merged = []
    for index, channels in enumerate(pseudo_labels):
        if index in mask_indices:
            user_channels = masks.labels.read(mask_indices[index])
            channels = np.where(user_channels >= 0, user_channels, channels)
        merged.append(masks.encode(channels).astype(get_signed_dtype(len(masks.table))))
    encoded = LazySequence(to_object_array(merged), MaskReader())
    return encoded.map_pixels(masks.decode, masks.schema)


def _select_labelled_images(view: TransformedView, y: TargetLike) -> tuple[np.ndarray, TargetLike]:
    """Return the indices of the images whose mask is not None, and those masks."""
    if isinstance(y, LazySequence) or (isinstance(y, np.ndarray) and y.dtype != object):
        check_same_length(view, y)
        return np.arange(len(view)), y
    items = as_items(y, "masks")
    check_same_length(view, items)
    indices = np.flatnonzero([item is not None for item in items])
    if not len(indices):
        raise ValueError("Every mask in y is None. At least one image needs labels.")
    return indices, items[indices]
