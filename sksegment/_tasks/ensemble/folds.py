"""Splitting into folds, and the fit and out-of-fold evaluation of one fold."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.callback import CallbackContext
from sklearn.model_selection import GroupKFold, check_cv

from sksegment._base.task import ValidationData
from sksegment._data.view import TransformedView
from sksegment._io.checks import check_same_length
from sksegment._io.source import Window
from sksegment._postprocessing.calibration import CalibrationSample, draw_calibration_sample
from sksegment._postprocessing.masks import MaskPostprocessor, MaskSinks
from sksegment._prediction.base import get_predictor
from sksegment._prediction.masks import score_masks
from sksegment._targets.masks import MaskTargets
from sksegment._tasks.semantic.base import Segmenter
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.params import is_int
from sksegment._utils.pipelines import split_pipeline

#: The training indices and the test indices.
type Split = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class LabelledSet:
    view: TransformedView
    masks: MaskTargets
    sample_weight: np.ndarray | None

    def take(self, indices: np.ndarray) -> "LabelledSet":
        weights = None if self.sample_weight is None else self.sample_weight[indices]
        return LabelledSet(self.view[indices], self.masks.take(indices), weights)

    def count_used_pixels(self) -> np.ndarray:
        """Return the (images, regions) pixel counts, which are 0 for an image without weight."""
        if self.sample_weight is None:
            return self.masks.region_counts
        return self.masks.region_counts * (self.sample_weight > 0)[:, None]


class FoldResult(NamedTuple):
    member: BaseEstimator
    score: float
    samples: list[CalibrationSample]


def split_folds(cv: Any, data: LabelledSet, groups: ArrayLike | None) -> list[Split]:
    """Return the splits of `cv`, after checking that each can be trained and evaluated."""
    indices = np.arange(len(data.view))
    if groups is not None:
        groups = np.asarray(groups)
        check_same_length(indices, groups, "groups")
    if is_int(cv):
        unit = "image(s)" if groups is None else "group(s)"
        count = len(indices if groups is None else set(groups.tolist()))
        if count < cv:
            raise ValueError(
                f"cv={cv} needs at least {cv} {unit}; got {count}. Lower cv, or divide a single "
                "large image with sksegment.model_selection.split_scene."
            )
    splitter = GroupKFold(cv) if is_int(cv) and groups is not None else check_cv(cv)
    counts = data.count_used_pixels()
    # A stratified splitter needs one label for each image: the rarest class in it.
    strata = np.where(counts > 0, counts.sum(axis=0), np.inf).argmin(axis=1)
    splits = [
        (indices[train], indices[test]) for train, test in splitter.split(indices, strata, groups)
    ]
    if not splits:
        raise ValueError(f"cv={cv!r} yields no split. A generator can be used for only one fit.")
    for fold_index, (train, test) in enumerate(splits):
        if len(shared := np.intersect1d(train, test)):
            raise ValueError(
                f"Fold {fold_index} of cv has the samples {format_truncated_list(shared)} in both "
                "its training and its test indices; expected disjoint sets."
            )
        multilabel = data.masks.schema.multilabel
        classes = data.masks.classes[counts[train, int(multilabel) :].any(axis=0)]
        if len(classes) < (1 if multilabel else 2):
            expected = "one" if multilabel else "two"
            raise ValueError(
                f"The training masks of fold {fold_index} have only the classes "
                f"{classes.tolist()}; expected at least {expected}. Pass a splitter that "
                "spreads the other classes over the folds, such as "
                "cv=StratifiedKFold(5, shuffle=True), or label more images."
            )
    return splits


def fit_fold(
    member: BaseEstimator,
    train: LabelledSet,
    test: LabelledSet,
    *,
    validation: ValidationData | None,
    sample_fraction: float,
    callback_context: CallbackContext,
) -> FoldResult:
    """Fit the segmenter that `member` is or ends in. The views have its steps pending."""
    segmenter = split_pipeline(member)[1]
    assert isinstance(segmenter, Segmenter)
    validation_arguments = () if validation is None else (validation.X, validation.y)
    with callback_context.propagate_callback_context(segmenter):
        segmenter.fit(train.view, train.masks.labels, train.sample_weight, *validation_arguments)
    is_scored = test.count_used_pixels().any()
    if not is_scored:
        return FoldResult(member, np.nan, [])
    samples: list[CalibrationSample] = []
    predictions = _iter_predictions(segmenter, test, sample_fraction, samples)
    score = score_masks(test.masks.labels, predictions, test.sample_weight)
    return FoldResult(member, float(score), samples)


def _iter_predictions(
    segmenter: Segmenter, test: LabelledSet, fraction: float, samples: list[CalibrationSample]
) -> Iterator[np.ndarray]:
    """Yield each image's mask, and add some of its probabilities to `samples`, in one pass."""
    predictor = get_predictor(segmenter)
    assert isinstance(predictor.postprocessor, MaskPostprocessor)
    known_indices = test.masks.schema.encode(segmenter.classes_)
    class_count = len(test.masks.classes)
    open_images: dict[int, tuple[_MaskSink, _SamplingSink | _ChannelSamplingSink]] = {}

    def open_sinks(index: int) -> MaskSinks:
        rng = np.random.default_rng(index)
        if test.masks.schema.multilabel:
            channels = test.masks.labels.read(index)
            mask_sink = _MaskSink(np.empty(channels.shape, bool))
            open_images[index] = mask_sink, _ChannelSamplingSink(channels, fraction, rng)
        else:
            true_indices = test.masks.encoded_masks.read(index)
            mask_sink = _MaskSink(np.empty(true_indices.shape, segmenter.classes_.dtype))
            sampling_sink = _SamplingSink(true_indices, known_indices, class_count, fraction, rng)
            open_images[index] = mask_sink, sampling_sink
        return MaskSinks(*open_images[index])

    postprocessor = replace(predictor.postprocessor, open_sinks=open_sinks)
    view = predictor.preprocessor.validate_images(test.view)
    for group, _ in replace(predictor, postprocessor=postprocessor).iter_results(view):
        for index in group.indices:
            mask_sink, sampling_sink = open_images.pop(index)
            weight = 1 if test.sample_weight is None else test.sample_weight[index]
            for sample in sampling_sink.samples:
                samples.append(sample._replace(weights=weight * sample.weights))
            yield mask_sink.mask


class _InMemorySink:
    def close(self) -> None:
        pass

    def discard(self) -> None:
        pass


@dataclass
class _MaskSink(_InMemorySink):
    mask: np.ndarray

    def write(self, window: Window, values: np.ndarray) -> None:
        self.mask[window] = values


class _SamplingSink(_InMemorySink):
    """Keeps a sample of each window's probabilities, so that no whole map is in memory."""

    def __init__(
        self,
        true_indices: np.ndarray,
        known_indices: np.ndarray,
        class_count: int,
        fraction: float,
        rng: np.random.Generator,
    ) -> None:
        """`known_indices` has the ensemble's index of each class of the fold's model."""
        self._true_indices = true_indices
        self._known_indices = known_indices
        self._class_count = class_count
        self._fraction = fraction
        self._rng = rng
        self.samples: list[CalibrationSample] = []

    def write(self, window: Window, values: np.ndarray) -> None:
        true_indices = self._true_indices[window]
        # The error on a class that this fold lacks does not occur in the ensemble.
        is_used = np.isin(true_indices, self._known_indices)
        probabilities = np.zeros((np.count_nonzero(is_used), self._class_count), np.float32)
        probabilities[:, self._known_indices] = values[is_used]
        self.samples.append(
            draw_calibration_sample(probabilities, true_indices[is_used], self._fraction, self._rng)
        )


@dataclass
class _ChannelSamplingSink(_InMemorySink):
    """Samples each channel of a multilabel model, as `fit_binary_calibration` takes it."""

    channels: np.ndarray
    fraction: float
    rng: np.random.Generator
    samples: list[CalibrationSample] = field(default_factory=list)

    def write(self, window: Window, values: np.ndarray) -> None:
        for index, truth in enumerate(np.moveaxis(self.channels[window], -1, 0)):
            is_labelled = truth >= 0
            positive = values[..., index][is_labelled]
            probabilities = np.column_stack([1 - positive, positive])
            labels = truth[is_labelled].astype(np.intp)
            sample = draw_calibration_sample(probabilities, labels, self.fraction, self.rng)
            self.samples.append(sample._replace(class_indices=2 * index + sample.class_indices))
