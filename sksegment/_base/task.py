"""The interface between a task's target and the shared fit procedure."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from sksegment._base.parameters import ClassWeight
from sksegment._data.dataset import CachedDataset
from sksegment._data.loader import PatchSampler, TrainingBatch
from sksegment._data.samples import LabelledImages
from sksegment._data.transform import Transform
from sksegment._io.scaling import Scaling
from sksegment._io.sequence import LazySequence
from sksegment._models.layers import Network
from sksegment._preprocessing.alignment import Alignment, Spacing
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.types import ImagesLike, Size, TargetLike


@dataclass(frozen=True)
class TrainingData:
    """The validated images of a fit."""

    images: LazySequence
    #: The size of each image before `transforms`. Volumes have their size after alignment.
    sizes: np.ndarray
    #: The user's transforms, which are still pending.
    transforms: tuple[Transform, ...]
    sample_weight: np.ndarray | None
    #: For volumes, the network's voxel spacing, and the mapping of each volume to its space.
    spacing: Spacing | None = None
    alignments: Sequence[Alignment] | None = None


@dataclass(frozen=True)
class ValidationData:
    """Images to score during a fit."""

    X: ImagesLike
    y: TargetLike
    sample_weight: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True)
class TaskDefaults:
    """How a task samples its data, and the values of the "auto" training parameters."""

    #: Returns the transforms that follow the user's in an epoch, which counts from 1.
    get_transforms: Callable[[int], list[Transform]]
    #: The size of every sample after those transforms.
    input_size: Size
    #: The value of each band outside the image. With None, the image's edge repeats.
    fill_value: np.ndarray | None
    sampler: PatchSampler
    batch_size: int
    step_count: int
    min_batch_size: int = 1
    #: The automatic learning rate, as a multiple of the optimizer's default.
    lr_multiplier: float = 1.0
    #: The learning rate of a pretrained encoder, as a fraction of the automatic one.
    encoder_lr_multiplier: float = 0.15
    #: The automatic weight decay, for optimizers that decouple it.
    weight_decay: float = 0.01
    #: Whether batch norm computes its statistics from the labelled pixels only.
    masked_batch_norm: bool = False
    #: The fraction of `max_time` that training gets, however long the preparation took.
    min_time_fraction: float = 0.5
    average_weights: bool = False


class Task[Targets](ABC):
    """The validated target of one fit, with its training defaults and its loss.

    A task takes the parameters that it needs by name, and never the estimator. In its methods,
    `weights` has each image's weight in training, which is 0 if the image is held out.
    """

    samples: LabelledImages
    classes: np.ndarray
    class_weights: np.ndarray
    #: The estimator's own deterministic transforms, which follow the user's.
    fixed_transforms: Sequence[Transform] = ()
    #: The pixels that a token of a trainable transformer covers, or None without one.
    encoder_token_size: int | None = None

    def prepare_samples(self, data: TrainingData, weights: np.ndarray) -> None:  # noqa: B027
        """Finalize `samples`, now that the held-out images are known."""

    def inspect_mask(self, index: int, mask: np.ndarray, corner: Size) -> None:  # noqa: B027
        """Collect statistics from a sample's encoded mask, or its strip from `corner` on."""

    @abstractmethod
    def resolve_defaults(
        self, dataset: CachedDataset, weights: np.ndarray, scaling: Scaling, augment: bool
    ) -> TaskDefaults: ...

    def encode_targets(self, network: Network, batch: TrainingBatch) -> Targets:
        """Return the targets of an augmented batch, as `compute_loss` takes them."""
        raise NotImplementedError

    def compute_loss(self, network: nn.Module, images: Tensor, targets: Targets, /) -> Tensor:
        """Return the loss on (n, bands, *size) images, without a host synchronization.

        A CUDA graph can capture it if it uploads nothing, and `targets` have constant shapes.
        """
        raise NotImplementedError

    def classify_batch(
        self, network: Network, images: Tensor, targets: Targets, /
    ) -> tuple[Tensor, Tensor] | None:
        """Return the true and predicted class indices of pixels or images, if the task has any."""
        return None

    @abstractmethod
    def select_targets(self, indices: np.ndarray) -> TargetLike:
        """Return the target of some images, as `score` takes it."""

    @abstractmethod
    def check_validation_target(self, images: LazySequence, y: TargetLike) -> TargetLike:
        """Raise now for a `y_val` that `score` would reject only after an epoch."""

    def get_checkpoint_identity(self) -> object:
        """Return what identifies this target, beyond the masks that the data set has hashed."""
        return self.classes

    def get_strata(self) -> np.ndarray:
        """Return each image's stratum for the validation split, or -1 if it cannot be scored."""
        return np.zeros(len(self.samples.images), int)

    def hold_out_blocks(
        self, data: TrainingData, fraction: float, seed: int
    ) -> ValidationData | None:
        """Return regions of a few large images to validate on, and unlabel them in `samples`."""
        return None


def choose_validation_images(
    strata: np.ndarray, weights: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """Return the indices of a stratified sample that leaves every stratum a training image."""
    candidates = np.flatnonzero((weights > 0) & (strata >= 0))
    order = np.random.default_rng(seed).permutation(candidates)
    order = order[np.argsort(strata[order], kind="stable")]
    eligible = order[1:][strata[order[1:]] == strata[order[:-1]]]
    count = min(math.ceil(fraction * len(candidates)), len(eligible))
    if not count:
        raise ValueError(
            f"early_stopping=True finds no image to hold out among {len(candidates)}, with "
            f"validation_fraction={fraction}. Pass X_val and y_val, or turn it off."
        )
    return np.sort(eligible[np.arange(count) * len(eligible) // count])


def merge_classes(classes: np.ndarray, previous_classes: np.ndarray | None) -> np.ndarray:
    """Return the union of the target's classes and those of the fit that a warm start continues."""
    if previous_classes is None:
        return classes
    if (classes.dtype.kind in "UO") != (previous_classes.dtype.kind in "UO"):
        raise ValueError(
            f"The labels {format_truncated_list(classes)} are not of the fitted kind, "
            f"{format_truncated_list(previous_classes)}."
        )
    return np.union1d(previous_classes, classes)


def compute_class_weights(
    class_weight: ClassWeight, classes: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Resolve None, "balanced" or a dict. A fold may lack a class that the dict names."""
    weights = np.ones(len(classes))
    is_present = counts > 0
    if class_weight == "balanced":
        weights[is_present] = counts.sum() / (is_present.sum() * counts[is_present])
    elif isinstance(class_weight, Mapping):
        labels = classes.tolist()
        unknown_labels = [label for label in class_weight if label not in labels]
        if unknown_labels and not set(labels) <= set(class_weight):
            raise ValueError(
                f"class_weight names {format_truncated_list(unknown_labels)}, but the classes are "
                f"{format_truncated_list(labels, 20)}."
            )
        weights[:] = [class_weight.get(label, 1.0) for label in labels]
    if not weights[is_present].any():
        raise ValueError(
            "class_weight is zero for every class. Give at least one a weight above 0."
        )
    return weights
