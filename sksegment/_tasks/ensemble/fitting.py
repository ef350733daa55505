"""The fit of an ensemble: shared preprocessing, the folds, and the calibration."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from joblib import effective_n_jobs
from sklearn.base import BaseEstimator, clone
from sklearn.utils import check_random_state
from sklearn.utils.parallel import Parallel, delayed

from sksegment._base.fitting import FitInputs, read_training_data
from sksegment._base.state import (
    copy_fitted_attributes,
    copy_unfitted,
    get_changed_parameters,
    store_preprocessor,
)
from sksegment._base.task import ValidationData
from sksegment._base.training_config import get_remaining_time
from sksegment._data.dataset import CachedDataset
from sksegment._data.transformer import flatten_transforms
from sksegment._data.view import TransformedView
from sksegment._devices.config import CPU
from sksegment._postprocessing.calibration import (
    SEGMENT_COUNT,
    fit_binary_calibration,
    fit_calibration,
)
from sksegment._postprocessing.positions import PositionRule
from sksegment._preprocessing.alignment import VoxelSpace
from sksegment._preprocessing.normalization import fit_normalization
from sksegment._tasks.automatic.estimator import (
    AutoSegmenter,
    check_mask_target,
    create_candidate,
    fit_best_method,
    set_parameters,
)
from sksegment._tasks.automatic.rules import Choice
from sksegment._tasks.ensemble.folds import FoldResult, LabelledSet, Split, fit_fold, split_folds
from sksegment._tasks.ensemble.network import EnsembleNetwork
from sksegment._tasks.semantic.base import (
    NetworkSegmenter,
    Segmenter,
    get_mask_options,
    resolve_masks,
)
from sksegment._tasks.semantic.estimators import UNetSegmenter
from sksegment._tasks.semantic.task import MaskTask
from sksegment._utils.params import check_params
from sksegment._utils.pipelines import split_pipeline
from sksegment._utils.progress import progress_bar

if TYPE_CHECKING:
    from sksegment._tasks.ensemble.estimator import EnsembleSegmenter

#: The calibration is fitted to about this many probabilities, which takes a second and 100 MB.
_MAX_CALIBRATION_VALUES = 1 << 20
#: The fraction of the ensemble's `max_time` for training. The rest is for out-of-fold prediction.
_TRAINING_TIME_FRACTION = 0.9
_SEGMENTER_PARAMETERS = [entry.name for entry in fields(NetworkSegmenter)]
#: The fitted attributes that may differ between folds, and that describe the first one.
_FIRST_FOLD_ATTRIBUTES = ("architecture_", "input_size_", "device_", "precision_", "n_epochs_")
#: The preprocessing that happens outside the networks, and so must be equal in all folds.
_SHARED_ATTRIBUTES = ("intensity_step_", "orientation_", "usual_spacing_")


def get_final_segmenter(member: BaseEstimator | None) -> Segmenter:
    """Return the segmenter that `member` is or ends in. None is the default `estimator`."""
    return UNetSegmenter() if member is None else split_pipeline(member)[1]


def create_member(ensemble: "EnsembleSegmenter") -> BaseEstimator:
    """Return a clone of `estimator`, with the ensemble's non-default parameters."""
    member = UNetSegmenter() if ensemble.estimator is None else clone(ensemble.estimator)
    overrides = get_changed_parameters(ensemble, _SEGMENTER_PARAMETERS)
    get_final_segmenter(member).set_params(**overrides)
    return member


def assemble_network(ensemble: "EnsembleSegmenter") -> EnsembleNetwork:
    """Return the value of `module_`, which shares the networks of `estimators_`."""
    segmenters = list(map(get_final_segmenter, ensemble.estimators_))
    class_indices = [ensemble.label_schema_.encode(item.classes_).tolist() for item in segmenters]
    class_count = len(ensemble.classes_)
    if min(map(min, class_indices)) < 0:
        raise ValueError("A model in estimators_ has a class that is not in classes_.")
    if ensemble.calibration_.shape != (class_count, SEGMENT_COUNT):
        raise ValueError(
            f"calibration_ has shape {ensemble.calibration_.shape}; expected "
            f"{(class_count, SEGMENT_COUNT)}."
        )
    networks = [item.module_ for item in segmenters]
    return EnsembleNetwork(networks, class_indices, class_count, ensemble.label_schema_.multilabel)


def fit_ensemble(ensemble: "EnsembleSegmenter", inputs: FitInputs) -> None:
    start_time = time.monotonic()
    steps, template = split_pipeline(create_member(ensemble))
    check_params(template)
    transforms = list(flatten_transforms(steps))
    X = inputs.X
    for step in steps:
        X = step.fit_transform(X, inputs.y)
    data = _fit_shared_preprocessing(ensemble, template, replace(inputs, X=X))
    ensemble.transforms_ = transforms
    splits = split_folds(ensemble.cv, data, inputs.groups)
    _check_orientations(data, splits)
    fit_folds = partial(_fit_folds, ensemble, inputs, data, splits, start_time)
    if isinstance(template, AutoSegmenter):
        set_parameters(template, _get_fold_parameters(ensemble, len(splits), start_time))
        all_data = replace(
            inputs, X=data.view, y=data.masks.labels, sample_weight=data.sample_weight
        )
        results = fit_best_method(template, all_data, fit_folds)
    else:
        results = fit_folds(None)
    ensemble.estimators_ = [result.member for result in results]
    ensemble.cv_scores_ = np.array([result.score for result in results])
    samples = [sample for result in results for sample in result.samples]
    fit_slopes = fit_binary_calibration if data.masks.schema.multilabel else fit_calibration
    ensemble.calibration_ = fit_slopes(samples, len(ensemble.classes_))
    _combine_members(ensemble)


def _fit_folds(
    ensemble: "EnsembleSegmenter",
    inputs: FitInputs,
    data: LabelledSet,
    splits: Sequence[Split],
    start_time: float,
    choice: Choice | None,
) -> list[FoldResult]:
    """Fit and evaluate each fold. `choice` is the method of every `AutoSegmenter`."""
    params = _get_fold_parameters(ensemble, len(splits), start_time)
    if choice is not None:
        params["method"] = choice.method
    members = list(_iter_members(ensemble, data, splits, params))
    validation = inputs.validation
    # Without pending transforms, validation images get all those of the training images.
    if validation and isinstance(view := validation.X, TransformedView) and view.transforms:
        view = replace(view, transforms=(*view.transforms, *ensemble.transforms_))
        validation = ValidationData(view, validation.y)
    pixel_counts = data.count_used_pixels()
    value_count = pixel_counts.shape[1] * sum(pixel_counts[test].sum() for _, test in splits)
    jobs = (
        delayed(fit_fold)(
            member,
            data.take(train),
            data.take(test),
            validation=validation,
            sample_fraction=_MAX_CALIBRATION_VALUES / max(1, value_count),
            callback_context=inputs.notifier.create_fit_context(),
        )
        for member, (train, test) in zip(members, splits)
    )
    running = Parallel(ensemble.n_jobs, return_as="generator", pre_dispatch="n_jobs")(jobs)
    verbose = get_final_segmenter(members[0]).verbose
    with progress_bar("Folds", len(splits), verbose, iterable=running, unit="fold") as bar:
        results = list(bar)
    if choice is not None:
        for result in results:
            get_final_segmenter(result.member).__dict__.update(reason_=choice.reason)
    return results


def _fit_shared_preprocessing(
    ensemble: "EnsembleSegmenter", template: Segmenter, inputs: FitInputs
) -> LabelledSet:
    """Validate all the data, and resolve its labels, bands, intensity and voxel space once."""
    resolved = copy_unfitted(template)
    if isinstance(template, AutoSegmenter):
        labels = check_mask_target(template, inputs.y)
        inputs = replace(inputs, y=labels)
        resolved = create_candidate(template, labels.spatial_axes)
    preprocessor, data = read_training_data(resolved, inputs)
    masks = resolve_masks(resolved, data, inputs.y, None)
    task = MaskTask(data, masks, get_mask_options(resolved))
    is_used = np.full(len(masks), True) if data.sample_weight is None else data.sample_weight > 0
    with closing(
        CachedDataset(task.samples, data.sizes, [*data.transforms], CPU.device)
    ) as dataset:
        dataset.load_samples(is_used, task.inspect_mask, False, resolved.verbose)
        store_preprocessor(resolved, fit_normalization(preprocessor, dataset, resolved.intensity))
        resolved.training_digests_ = dataset.get_image_digests()
    resolved.classes_ = masks.classes
    copy_fitted_attributes(resolved, ensemble)
    return LabelledSet(TransformedView(data.images, data.transforms), masks, data.sample_weight)


def _check_orientations(data: LabelledSet, splits: Sequence[Split]) -> None:
    """A fold without any declared orientation would train on other axes than the others."""
    volumes = data.view.source
    if volumes.spatial_axes != 3 or VoxelSpace.from_volumes(volumes).orientation is None:
        return
    for fold_index, (train, _) in enumerate(splits):
        if VoxelSpace.from_volumes(volumes[train]).orientation is None:
            raise ValueError(
                f"No training volume of fold {fold_index} declares an orientation, but others do. "
                "Pass all volumes as files or all as arrays, or shuffle them with "
                "cv=KFold(5, shuffle=True)."
            )


def _get_fold_parameters(
    ensemble: "EnsembleSegmenter", fold_count: int, start_time: float
) -> dict[str, Any]:
    """Return the parameters that fix the shared preprocessing, and the time of one fold."""
    params: dict[str, Any] = {
        "ignore_index": ensemble.ignore_index_,
        "intensity": "set" if ensemble.intensity_step_ is None else "image",
    }
    if getattr(ensemble, "spacing_", None) is not None:
        params["spacing"] = ensemble.spacing_
    if ensemble.max_time is not None:
        round_count = math.ceil(fold_count / effective_n_jobs(ensemble.n_jobs))
        elapsed = time.monotonic() - start_time
        seconds = _TRAINING_TIME_FRACTION * get_remaining_time(ensemble.max_time, elapsed)
        params["max_time"] = seconds / round_count
    return params


def _iter_members(
    ensemble: "EnsembleSegmenter",
    data: LabelledSet,
    splits: Sequence[Split],
    params: Mapping[str, object],
) -> Iterator[BaseEstimator]:
    """Yield each fold's unfitted model, with `params`."""
    rng = None if ensemble.random_state is None else check_random_state(ensemble.random_state)
    pixel_counts = data.masks.pixel_counts
    for train, _ in splits:
        member = create_member(ensemble)
        segmenter = get_final_segmenter(member)
        set_parameters(segmenter, params)
        if rng is not None:
            segmenter.random_state = int(rng.randint(2**31))
        # A multilabel fold has every channel.
        if isinstance(weights := segmenter.class_weight, Mapping) and not segmenter.multilabel:
            absent = data.masks.classes[~pixel_counts[train].any(axis=0)].tolist()
            segmenter.class_weight = {key: weights[key] for key in weights if key not in absent}
        yield member


def _combine_members(ensemble: "EnsembleSegmenter") -> None:
    segmenters = list(map(get_final_segmenter, ensemble.estimators_))
    for name in vars(ensemble).keys() & _SHARED_ATTRIBUTES:
        for segmenter in segmenters:
            setattr(segmenter, name, getattr(ensemble, name))
    history = pd.concat(segmenter.history_ for segmenter in segmenters).astype(float)
    ensemble.history_ = history.groupby("epoch", as_index=False).mean()
    ensemble.position_rules_ = _merge_position_rules(ensemble, segmenters)
    ensemble.module_ = assemble_network(ensemble)
    for name in _FIRST_FOLD_ATTRIBUTES:
        setattr(ensemble, name, getattr(segmenters[0], name))


def _merge_position_rules(
    ensemble: "EnsembleSegmenter", segmenters: Sequence[Segmenter]
) -> list[PositionRule]:
    """Average the rules for each group of classes that most folds found."""
    weights_by_group: dict[tuple[int, ...], list[np.ndarray]] = defaultdict(list)
    for segmenter in segmenters:
        for indices, weights in segmenter.position_rules_:
            group = ensemble.label_schema_.encode(segmenter.classes_[indices])
            weights_by_group[tuple(group.tolist())].append(weights)
    return [
        (np.array(group), np.mean(fold_weights, axis=0))
        for group, fold_weights in weights_by_group.items()
        if 2 * len(fold_weights) > len(segmenters)
    ]
