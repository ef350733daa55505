"""Training by gradient descent, for the estimators that use it."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from sksegment._base.convergence import check_convergence
from sksegment._base.estimator import BaseImageEstimator
from sksegment._base.fitting import FitContext, FitInputs, list_callbacks, prepare_fit
from sksegment._base.parameters import TrainingParameters, uses_pretrained_encoder
from sksegment._base.training_config import TrainingConfig
from sksegment._data.loader import BatchLoader
from sksegment._training.checkpoint import Checkpoint
from sksegment._training.fingerprint import (
    compute_fingerprint,
    is_new_field_at_default,
    replace_files_with_digests,
)
from sksegment._training.trainer import Trainer
from sksegment._utils.paths import is_path


@dataclass(kw_only=True, repr=False, eq=False)
class GradientTrainingMixin(TrainingParameters):
    """Gives a `BaseImageEstimator` the training parameters, and a `_fit` that uses them."""

    def _fit(self, inputs: FitInputs) -> None:
        assert isinstance(self, BaseImageEstimator)
        with prepare_fit(self, inputs) as context:
            train_network(context)


def train_network(
    context: FitContext[Any], loader: BatchLoader | None = None, extra_identity: object = None
) -> None:
    """Train the estimator's `module_`, and set the attributes that describe the training.

    `extra_identity` is whatever else distinguishes this fit's checkpoint from another's.
    """
    estimator = context.estimator
    assert isinstance(estimator, TrainingParameters)
    defaults = context.defaults
    distributed = context.distributed
    if loader is None:
        loader = BatchLoader(
            context.dataset,
            defaults.get_transforms,
            defaults.sampler,
            defaults.fill_value,
            context.device_config.device,
        )
    config = TrainingConfig(
        estimator, defaults, estimator.max_epochs, estimator.max_time, distributed.world_size
    )
    checkpoint = None
    snapshot = None
    if estimator.checkpoint_dir is not None:
        identity = _get_fit_identity(context, extra_identity)
        checkpoint = Checkpoint(estimator.checkpoint_dir, compute_fingerprint(identity))
        snapshot = distributed.broadcast_object(
            checkpoint.read() if distributed.rank == 0 else None
        )
    if snapshot is not None:
        config = config.keep_stored_batch_size(snapshot.state.batch_size)
    is_pretrained = uses_pretrained_encoder(estimator, estimator.architecture_.get("encoder"))
    optimizer_config = config.resolve_optimizer(is_pretrained)
    has_callbacks = list_callbacks(estimator) or context.inputs.notifier.has_callbacks
    trainer = Trainer(
        module=estimator.module_,
        loader=loader,
        encode_targets=partial(context.task.encode_targets, estimator.module_),
        compute_loss=context.task.compute_loss,
        optimizer_config=optimizer_config,
        criteria=config.resolve_stopping_criteria(context.elapsed_seconds),
        device_config=context.device_config,
        distributed=distributed,
        seed=context.seed,
        compute_validation_score=context.score_validation if context.validation else None,
        run_callbacks=context.run_callbacks if has_callbacks else None,
        checkpoint=checkpoint,
        resume_from=snapshot,
        use_labelled_statistics=defaults.masked_batch_norm,
        average_weights=config.average_weights,
        verbose=estimator.verbose,
    )
    estimator.average_weights_ = config.average_weights
    estimator.learning_rate_ = optimizer_config.learning_rate
    estimator.weight_decay_ = optimizer_config.weight_decay
    try:
        trainer.run()
    except BaseException:
        if trainer.is_interrupted:
            _record_training(context, trainer)
        raise
    _record_training(context, trainer)
    check_convergence(context, loader)


def _record_training(context: FitContext[Any], trainer: Trainer) -> None:
    state = trainer.state
    estimator = context.estimator
    context.record_history(state.history)
    estimator.best_epoch_ = state.best_epoch and state.best_epoch + context.previous_epoch_count
    estimator.batch_size_ = state.batch_size
    estimator.n_epochs_ = state.n_epochs


def _get_fit_identity(context: FitContext[Any], extra_identity: object) -> object:
    """Return what names a checkpoint. Stored ones are found by the hash of exactly this nesting."""
    initialization = _describe_initialization(context)
    validation = context.inputs.validation
    inputs = [
        initialization if extra_identity is None else (initialization, extra_identity),
        context.dataset.get_identity(),
        context.task.get_checkpoint_identity(),
        context.weights,
        replace_files_with_digests(validation and validation.X),
        replace_files_with_digests(validation and validation.y),
    ]
    return [type(context.estimator).__name__, _select_training_parameters(context), [inputs]]


def _describe_initialization(context: FitContext[Any]) -> object:
    """Return what identifies the initial network, beyond the parameters.

    Random weights differ between CPUs, and layer classes between releases, so weights count only
    if the user provided them.
    """
    network = context.estimator.module_
    if not network.is_builtin:
        return network.module
    state = network.state_dict()
    if context.inputs.previous is not None or is_path(getattr(context.estimator, "pretrained", 0)):
        return state
    return {name: list(value.shape) for name, value in state.items()}


def _select_training_parameters(context: FitContext[Any]) -> dict[str, object]:
    """Return the parameters that change the fit, and not only where it runs or how it predicts."""
    params = context.estimator.get_params(deep=False)
    if "random_state" in params:
        params["random_state"] = context.initial_random_state
    for field in fields(context.estimator):
        affects_training = field.metadata.get("role", "training") == "training"
        if not affects_training or is_new_field_at_default(field, params.get(field.name)):
            params.pop(field.name, None)
        elif params.get(field.name) == "auto" and field.metadata.get("auto_hashed_as"):
            params[field.name] = field.metadata["auto_hashed_as"]
    # Release 0.2 resolved a VolumeSegmenter's "auto" to "image" for all but CT. The resolved
    # transform is hashed too, so sharing the name lets "image" find those checkpoints.
    if params.get("intensity") == "image":
        params["intensity"] = "auto"
    return params
