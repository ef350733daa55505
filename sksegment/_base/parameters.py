"""The parameters that estimators share, with their defaults, constraints and documentation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sksegment._prediction.base import INPUT_DOCS
from sksegment._training.optimizers import OPTIMIZER_DEFAULTS, SCHEDULES
from sksegment._utils.params import (
    BOOL,
    FRACTION,
    INT,
    NON_NEGATIVE,
    POSITIVE,
    POSITIVE_INT,
    SEED,
    Constraint,
    param,
)
from sksegment._utils.paths import PathLike, is_path
from sksegment._utils.types import Label, Pretrained, Seed, Verbosity

DEFAULT_ENCODER = "convnext_atto.d2_in1k"
#: A stride beyond that of any encoder, so that all its layers are frozen.
_ALL_STRIDES = 1024

#: Takes the estimator, and returns True to stop.
Callback = Callable[[Any], object]
ClassWeight = str | Mapping[Label, float] | None

PATH = Constraint("a path", is_path)
NAME = Constraint("the name of a timm model", lambda value: isinstance(value, str))
WEIGHTS = Constraint(
    "a dict from labels to weights of at least 0",
    lambda value: (
        isinstance(value, dict) and all(map(NON_NEGATIVE.is_satisfied_by, value.values()))
    ),
)
DEVICE = Constraint(
    "a torch device or its name", lambda value: isinstance(value, str | torch.device)
)
_CALLBACKS = Constraint(
    "a callable or a list of them",
    lambda value: (
        callable(value) or (isinstance(value, list | tuple) and all(map(callable, value)))
    ),
)


@dataclass(kw_only=True, repr=False, eq=False)
class CommonParameters:
    max_epochs: int | str = param("auto", "auto", POSITIVE_INT)
    max_time: float | None = param(None, None, POSITIVE)
    class_weight: ClassWeight = param(None, None, "balanced", WEIGHTS)
    # A checkpoint is named after the transform that this resolves to.
    intensity: str = param("auto", "auto", "image", "set", role="runtime")
    callbacks: Callback | Sequence[Callback] | None = param(None, None, _CALLBACKS, role="runtime")
    device: str | torch.device = param("auto", "auto", DEVICE, role="runtime")
    precision: str = param("auto", "auto", "float32", "bfloat16", "float16")
    random_state: Seed = param(None, SEED, None)
    verbose: Verbosity = param("auto", "auto", BOOL, INT, role="runtime")


@dataclass(kw_only=True, repr=False, eq=False)
class TrainingParameters:
    """The parameters of gradient descent."""

    batch_size: int | str = param("auto", "auto", POSITIVE_INT)
    optimizer: str = param("muon", *OPTIMIZER_DEFAULTS)
    learning_rate: float | str = param("auto", "auto", POSITIVE)
    momentum: float = param(0.9, FRACTION)
    weight_decay: float | str = param("auto", "auto", NON_NEGATIVE)
    schedule: str = param("linear", *SCHEDULES)
    average_weights: bool | str = param("auto", "auto", BOOL, added=True)
    augment: bool = param(True, BOOL)
    early_stopping: bool = param(False, BOOL)
    validation_fraction: float = param(0.1, FRACTION)
    validation_interval: int | None = param(None, None, POSITIVE_INT, added=True)
    n_iter_no_change: int = param(10, POSITIVE_INT)
    warm_start: bool = param(False, BOOL)
    checkpoint_dir: PathLike | None = param(None, None, PATH, role="runtime")


@dataclass(kw_only=True, repr=False, eq=False)
class EncoderParameters:
    pretrained: Pretrained = param(True, BOOL, PATH)
    freeze_encoder: bool | str = param("auto", "auto", BOOL)


def uses_pretrained_encoder(estimator: object, encoder: str | None) -> bool:
    return encoder not in (None, "basic") and bool(getattr(estimator, "pretrained", False))


def resolve_frozen_stride(
    params: EncoderParameters, encoder: str | None, n_bands: int, auto_stride: int
) -> int:
    """Resolve `freeze_encoder` to the stride up to which the encoder's layers are frozen."""
    if not uses_pretrained_encoder(params, encoder):
        return 0
    if params.freeze_encoder != "auto":
        return _ALL_STRIDES if params.freeze_encoder else 0
    # Frozen RGB filters would merge other bands irreversibly. The VGG networks, which freeze all
    # five stages, keep their first layer trainable for that reason.
    return auto_stride if n_bands in (1, 3) or auto_stride >= 32 else 0


DOCS = INPUT_DOCS | {
    "intensity_step": """
        intensity_step_ : RescaleIntensity or None
            The transform that scales each image, or None if `intensity` resolved to "set".
    """,
    "intensity": """
        intensity : {"auto", "image", "set"}, default="auto"
            "set" keeps one intensity scale for all images, so that absolute values matter. "image"
            scales each image by its own statistics. "auto" is "image" only if the labelled
            training images agree clearly better that way.
    """,
    "pretrained": """
        pretrained : bool or path, default=True
            Start the encoder from ImageNet weights, which are downloaded once, or from a file of
            timm's weights for it. False starts from scratch.
        freeze_encoder : "auto" or bool, default="auto"
            Whether a pretrained encoder is frozen. "auto" freezes its first layers, or all of
            VGG under a slim or FCN decoder.
    """,
    "training": """
        {intensity}
        max_epochs : int or "auto", default="auto"
            Passes over the data. "auto" follows the amount of data and the batch size. With
            `max_time`, it trains until that time has elapsed.
        max_time : float, default=None
            Seconds for `fit`. The learning-rate schedule adapts to this budget.
        batch_size : int or "auto", default="auto"
            Samples in a step, over all processes. "auto" shrinks if the device runs out of memory.
        optimizer : {"muon", "adamw", "adam", "sgd"}, default="muon"
            "muon" orthogonalises the updates of new convolutions and uses AdamW for the rest.
        learning_rate : float or "auto", default="auto"
            The peak learning rate of every layer. "auto" suits the optimizer and the batch size,
            and is lower for a pretrained encoder.
        momentum : float, default=0.9
            The momentum of SGD and Muon, and the first beta of Adam.
        weight_decay : float or "auto", default="auto"
            Decoupled for "muon" and "adamw" (0.01, or 0.5 for detectors), and an L2 penalty for
            "adam" (0) and "sgd" (0.0005).
        schedule : {"linear", "cosine", "constant"}, default="linear"
            How the learning rate decays to zero after a 5% warm-up. "constant" has neither.
        average_weights : "auto" or bool, default="auto"
            End with the mean of the weights over the last 30% of training. "auto" does so for
            ``preset="accurate"``.
        augment : bool, default=True
            Vary scale, position and exposure mildly, unless the pipeline has a random transform of
            its own. Images are never flipped.
        early_stopping : bool, default=False
            Stop when the validation score stops improving, and keep the best weights.
        validation_fraction : float, default=0.1
            The fraction of images held out for early stopping, unless `fit` gets ``X_val``.
        validation_interval : int, default=None
            Validate, call the callbacks and add a row to ``history_`` every this many steps, and at
            the end. None does so after every epoch.
        n_iter_no_change : int, default=10
            The validations without a better score after which training stops early.
        warm_start : bool, default=False
            Let `fit` continue from the fitted model, on the same or new data and classes.
        checkpoint_dir : str or path, default=None
            A directory from which a fit with the same data and parameters resumes. Several fits
            can share one.
        callbacks : callable or list of callables, default=None
            Each is called with the estimator after each new row of ``history_``, and returns True
            to stop. If it has a ``finish`` method, that is called at the end.
        device : str or torch.device, default="auto"
            "auto" takes CUDA, then MPS, then the CPU.
        precision : {"auto", "float32", "bfloat16", "float16"}, default="auto"
            "auto" uses mixed precision where the hardware has it natively.
        random_state : int, RandomState or None, default=None
            Makes a fit with a budget in epochs repeatable. None draws from NumPy's global
            generator, or is a fixed seed with `checkpoint_dir`, so that a rerun resumes.
        verbose : "auto" or bool, default="auto"
            "auto" shows a progress bar for long work in a terminal or notebook.
    """,
    "attributes": """
        Attributes
        ----------
        classes_ : ndarray of shape (n_classes,)
            The labels, sorted.
        module_ : torch.nn.Module
            The network. It takes (n, bands, height, width) pixels on the training images' scale.
        history_ : DataFrame
            The ``loss``, ``learning_rate``, ``seconds`` and any ``val_score`` of each ``epoch``.
            With `validation_interval`, epochs are fractions, and there is a ``step`` column.
        architecture_ : dict
            The options that the network was built from, with every "auto" resolved.
        {intensity_step}
        scaling_ : object
            The ``mean`` and ``std`` of each band.
        n_bands_in_ : int
            The bands of the training images.
        band_names_ : list of str or None
            The names by which bands are selected and ordered, or None if they have none.
        required_bands_ : list of int
            The indices of the bands that had data in every training image, and must not be all NaN.
        uses_physical_values_ : bool
            Whether declared scales and offsets are applied. False for file formats 1 and 2.
        input_size_ : tuple
            The (height, width) of the network's input in training.
        class_weight_ : ndarray of shape (n_classes,)
            The weight of each class in the loss.
        n_epochs_, batch_size_, learning_rate_, weight_decay_, device_, precision_ : object
            The resolved training settings.
        average_weights_ : bool
            The resolved value of `average_weights`, if the model was trained by gradient descent.
        best_epoch_ : int, float or None
            The epoch whose weights early stopping kept.
    """,
}
