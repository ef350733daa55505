"""The part of `fit` that all estimators share: from raw input to an untrained network."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state

from sksegment._base.callbacks import CallbackNotifier
from sksegment._base.state import build_network, load_preprocessor, store_preprocessor
from sksegment._base.task import (
    Task,
    TaskDefaults,
    TrainingData,
    ValidationData,
    choose_validation_images,
)
from sksegment._base.warm_start import resolve_warm_start_architecture, transfer_weights
from sksegment._data.dataset import CachedDataset
from sksegment._data.view import TransformedView
from sksegment._devices.config import DeviceConfig
from sksegment._devices.distributed import DistributedContext
from sksegment._io.checks import check_sample_weight, read_image_sizes
from sksegment._models.registry import get_model_spec
from sksegment._preprocessing.normalization import fit_normalization
from sksegment._preprocessing.preprocessor import Preprocessor
from sksegment._utils.types import ImagesLike, Seed, TargetLike

if TYPE_CHECKING:
    from sksegment._base.estimator import BaseImageEstimator

_HISTORY_COLUMNS = ["epoch", "loss", "learning_rate", "seconds"]


@dataclass(frozen=True)
class FitInputs:
    """The arguments of `fit`, not yet validated."""

    X: ImagesLike
    y: TargetLike
    sample_weight: ArrayLike | None
    validation: ValidationData | None
    #: The fitted estimator that a warm start continues.
    previous: "BaseImageEstimator | None"
    notifier: CallbackNotifier
    #: For an estimator that cross-validates, the group of each image.
    groups: ArrayLike | None = None


@dataclass(frozen=True, kw_only=True)
class FitContext[AnyTask: Task[Any]]:
    """A fit whose data is loaded and whose network is built."""

    estimator: "BaseImageEstimator"
    inputs: FitInputs
    data: TrainingData
    task: AnyTask
    dataset: CachedDataset
    defaults: TaskDefaults
    #: Each image's weight in training, which is 0 if it is held out.
    weights: np.ndarray
    #: The user's validation data, or the held-out part of the training data.
    validation: ValidationData | None
    device_config: DeviceConfig
    distributed: DistributedContext
    seed: int
    #: The `random_state` parameter as it was before `seed` was drawn from it.
    initial_random_state: Seed
    start_time: float

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self.start_time

    def score_validation(self) -> float:
        assert self.validation is not None
        validation = self.validation
        return float(self.estimator.score(validation.X, validation.y, validation.sample_weight))

    @property
    def previous_epoch_count(self) -> int:
        previous = self.inputs.previous
        if previous is None or previous.history_.empty:
            return 0
        return int(np.ceil(previous.history_["epoch"].iloc[-1]))

    def record_history(self, rows: list[dict[str, float]]) -> None:
        """Set `history_` to this fit's `rows`, after those of a warm start's previous fit."""
        history = pd.DataFrame(rows, columns=None if rows else _HISTORY_COLUMNS)
        if (previous := self.inputs.previous) is not None:
            history["epoch"] += self.previous_epoch_count
            if "step" in history and "step" in previous.history_:
                history["step"] += previous.history_["step"].max()
            history = pd.concat([previous.history_, history], ignore_index=True)
        self.estimator.history_ = history

    def run_callbacks(self, rows: list[dict[str, float]]) -> bool:
        """Record the history, call the callbacks, and return whether one requests a stop."""
        self.record_history(rows)
        results = [callback(self.estimator) for callback in list_callbacks(self.estimator)]
        results.append(self.inputs.notifier.end_subtask(self.estimator))
        return any(result is True or result is np.True_ for result in results)


def list_callbacks(estimator: "BaseImageEstimator") -> Sequence[Callable[[Any], object]]:
    if callable(estimator.callbacks):
        return [estimator.callbacks]
    return estimator.callbacks or []


@contextmanager
def prepare_fit(estimator: "BaseImageEstimator", inputs: FitInputs) -> Iterator[FitContext[Any]]:
    """Validate and load the data, and set every fitted attribute that precedes training.

    The body of the ``with`` statement fits `module_`. Callbacks are told when it has finished.
    """
    start_time = time.monotonic()
    device_config = DeviceConfig.from_params(estimator.device, estimator.precision)
    distributed = DistributedContext.from_environment(device_config.device)
    preprocessor, data = read_training_data(estimator, inputs)
    task = estimator._create_task(data, inputs.y, inputs.previous)
    initial_random_state = copy.deepcopy(estimator.random_state)
    seed = distributed.broadcast_object(_draw_seed(estimator))
    validation, weights = _split_validation(estimator, inputs, preprocessor, data, task, seed)
    task.prepare_samples(data, weights)
    transforms = [*data.transforms, *task.fixed_transforms]
    dataset = CachedDataset(task.samples, data.sizes, transforms, device_config.device)
    with closing(dataset):
        needs_digest = getattr(estimator, "checkpoint_dir", None) is not None
        dataset.load_samples(weights > 0, task.inspect_mask, needs_digest, estimator.verbose)
        store_preprocessor(estimator, fit_normalization(preprocessor, dataset, estimator.intensity))
        estimator.training_digests_ = dataset.get_image_digests()
        if inputs.previous is not None and inputs.previous.training_digests_ is not None:
            previous_digests = inputs.previous.training_digests_
            estimator.training_digests_ = np.union1d(previous_digests, estimator.training_digests_)
        has_own_augmentation = any(transform.is_random for transform in data.transforms)
        augment = getattr(estimator, "augment", False) and not has_own_augmentation
        defaults = task.resolve_defaults(dataset, weights, estimator.scaling_, augment)
        estimator.classes_ = task.classes
        estimator.class_weight_ = task.class_weights
        estimator.input_size_ = defaults.input_size
        estimator.device_ = str(device_config.device)
        estimator.precision_ = str(device_config.dtype).removeprefix("torch.")
        _initialize_network(estimator, task, inputs.previous, seed)
        inputs.notifier.begin_subtask()
        yield FitContext(
            estimator=estimator,
            inputs=inputs,
            data=data,
            task=task,
            dataset=dataset,
            defaults=defaults,
            weights=weights,
            validation=validation,
            device_config=device_config,
            distributed=distributed,
            seed=seed,
            initial_random_state=initial_random_state,
            start_time=start_time,
        )
    for callback in list_callbacks(estimator):
        if hasattr(callback, "finish"):
            callback.finish(estimator)


def read_training_data(
    estimator: "BaseImageEstimator", inputs: FitInputs
) -> tuple[Preprocessor, TrainingData]:
    """Validate the images, and set the fitted attributes that describe their form."""
    preprocessor = Preprocessor(policy=estimator._input_policy)
    if inputs.previous is not None:
        preprocessor = load_preprocessor(inputs.previous)
    view = preprocessor.validate_images(inputs.X)
    images = view.source
    preprocessor = preprocessor.fit_geometry(images, getattr(estimator, "spacing", "auto"))
    first = images.open_source(0)
    estimator.n_bands_in_ = first.bands
    estimator.input_dtype_ = first.dtype.name
    estimator.has_band_axis_ = first.bands > 1 or (
        not first.windowed and images.read(0).ndim > images.spatial_axes
    )
    sample_weight = check_sample_weight(inputs.sample_weight, images)
    if preprocessor.space is None:
        sizes = read_image_sizes(images)
        return preprocessor, TrainingData(images, sizes, view.transforms, sample_weight)
    # Volumes are converted to float32, so their stored dtypes may differ.
    dtypes = {images.open_source(index).dtype for index in range(len(images))}
    estimator.input_dtype_ = np.result_type(*dtypes).name
    alignments = preprocessor.space.compute_alignments(images)
    sizes = np.array([alignment.size for alignment in alignments])
    spacing = preprocessor.space.spacing
    return preprocessor, TrainingData(
        images, sizes, view.transforms, sample_weight, spacing, alignments
    )


def _draw_seed(estimator: "BaseImageEstimator") -> int:
    if estimator.random_state is None and getattr(estimator, "checkpoint_dir", None) is not None:
        return 0  # a fit that may resume must start identically each time
    return int(check_random_state(estimator.random_state).randint(2**31))


def _split_validation(
    estimator: "BaseImageEstimator",
    inputs: FitInputs,
    preprocessor: Preprocessor,
    data: TrainingData,
    task: Task[Any],
    seed: int,
) -> tuple[ValidationData | None, np.ndarray]:
    """Return the data to score the model on, and each image's weight in training."""
    weights = np.ones(len(data.images)) if data.sample_weight is None else data.sample_weight.copy()
    if inputs.validation is not None:
        view = preprocessor.validate_images(inputs.validation.X)
        target = task.check_validation_target(view.source, inputs.validation.y)
        return ValidationData(
            replace(view, transforms=view.transforms or data.transforms), target
        ), weights
    if not getattr(estimator, "early_stopping", False):
        return None, weights
    fraction = estimator.get_params(deep=False)["validation_fraction"]
    if blocks := task.hold_out_blocks(data, fraction, seed):
        return blocks, weights
    indices = choose_validation_images(task.get_strata(), weights, fraction, seed)
    sample_weight = None if data.sample_weight is None else data.sample_weight[indices]
    weights[indices] = 0
    view = TransformedView(data.images[indices], data.transforms)
    return ValidationData(view, task.select_targets(indices), sample_weight), weights


def _initialize_network(
    estimator: "BaseImageEstimator",
    task: Task[Any],
    previous: "BaseImageEstimator | None",
    seed: int,
) -> None:
    architecture = estimator._resolve_architecture(task)
    if previous is None:
        estimator.architecture_ = architecture
        estimator.module_ = build_network(estimator, seed, getattr(estimator, "pretrained", False))
        return
    spec = get_model_spec(estimator._task_name, architecture)
    estimator.architecture_ = resolve_warm_start_architecture(
        previous.architecture_,
        architecture,
        inferred=[
            name for name in spec.inferred_options if getattr(estimator, name, "auto") == "auto"
        ],
        mutable=spec.mutable_options,
    )
    estimator.module_ = build_network(estimator, seed)
    class_indices = np.searchsorted(estimator.classes_, previous.classes_)
    transfer_weights(previous.module_, estimator.module_, class_indices, len(estimator.classes_))
