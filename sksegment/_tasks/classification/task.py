"""Class labels as a training target: the input size, defaults and the loss."""

import math
from typing import NamedTuple

import numpy as np
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d
from torch import Tensor, nn
from torch.nn import functional

from sksegment._base.parameters import ClassWeight
from sksegment._base.task import (
    Task,
    TaskDefaults,
    TrainingData,
    compute_class_weights,
    merge_classes,
)
from sksegment._data.affine_chain import AffineTransformChain
from sksegment._data.batch import to_tensor_like
from sksegment._data.dataset import CachedDataset
from sksegment._data.gain_offset import RandomGainOffset
from sksegment._data.geometry import Resize
from sksegment._data.internal_transforms import compute_deterministic_chain
from sksegment._data.loader import PatchSampler, TrainingBatch
from sksegment._data.samples import LabelledImages
from sksegment._data.transform import Transform
from sksegment._io.checks import check_same_length
from sksegment._io.scaling import Scaling
from sksegment._io.sequence import LazySequence
from sksegment._models.layers import Network
from sksegment._utils.params import as_size
from sksegment._utils.types import Size, TargetLike
from sksegment.transforms import RandomAffine

#: The range of the automatic longer side. The small network is designed for glyphs, and pretrained
#: encoders, with a stride of 32, for ImageNet's 224 pixels.
_SMALL_NETWORK_SIDE_RANGE = (1, 64)
_ENCODER_SIDE_RANGE = (64, 224)
#: Below this side, the blur of resampling outweighs the benefit of augmentation.
_MIN_AUGMENTED_SIDE = 8
#: Keeps the logits bounded once every training image is classified correctly.
_LABEL_SMOOTHING = 0.02


class LabelTargets(NamedTuple):
    class_indices: Tensor
    #: Each image's weight in the loss. These sum to 1.
    weights: Tensor


def _check_labels(y: TargetLike) -> np.ndarray:
    labels = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
    check_classification_targets(labels)
    return labels


def choose_input_size(median_size: np.ndarray, has_encoder: bool) -> Size:
    """Scale `median_size` proportionally into the range that suits the network."""
    side_range = _ENCODER_SIDE_RANGE if has_encoder else _SMALL_NETWORK_SIDE_RANGE
    side = np.clip(median_size.max(), *side_range)
    return as_size(np.rint(median_size * side / median_size.max()).clip(1))


class LabelTask(Task[LabelTargets]):
    def __init__(
        self,
        data: TrainingData,
        y: TargetLike,
        *,
        previous_classes: np.ndarray | None,
        class_weight: ClassWeight,
        input_size: Size | None,
        has_encoder: bool,
    ) -> None:
        """An `input_size` of None is inferred from the images."""
        self._labels = _check_labels(y)
        check_same_length(data.images, self._labels)
        self.classes = merge_classes(np.unique(self._labels), previous_classes)
        self._class_indices = np.searchsorted(self.classes, self._labels)
        counts = np.bincount(self._class_indices, data.sample_weight, len(self.classes))
        self.class_weights = compute_class_weights(class_weight, self.classes, counts)
        self.samples = LabelledImages(data.images, class_indices=self._class_indices)
        self._has_encoder = has_encoder
        start = AffineTransformChain.create_identity(data.sizes)
        sizes = compute_deterministic_chain(data.transforms, start).sizes
        self._input_size = input_size or choose_input_size(np.median(sizes, axis=0), has_encoder)
        if (sizes != self._input_size).any():
            self.fixed_transforms = [Resize(self._input_size)]

    def resolve_defaults(
        self, dataset: CachedDataset, weights: np.ndarray, scaling: Scaling, augment: bool
    ) -> TaskDefaults:
        transforms: list[Transform] = (
            [Resize(self._input_size)] if dataset.pending_transforms else []
        )
        side = min(self._input_size)
        if augment and side >= _MIN_AUGMENTED_SIDE:
            # As much as handwriting varies, and too little to change one digit into another.
            transforms += [
                RandomAffine(rotation=10, scale=1.1, shear=8, translation=0.06 * side),
                RandomGainOffset(scaling.mean, scaling.std, 0.1),
            ]
        image_count = int(np.count_nonzero(weights))
        # The batch size is the power of two nearest to the square root of the image count. So the
        # small network's step count hardly needs to grow: 800 for MNIST. An encoder is fine-tuned.
        batch_size = max(8, 2 ** round(math.log2(image_count) / 2))
        if self._has_encoder:
            batch_size = min(batch_size, 16)
            step_count = max(60, 12 * image_count**0.4)
        else:
            batch_size = min(batch_size, 256)
            step_count = 215 * image_count**0.12
        return TaskDefaults(
            get_transforms=lambda epoch: transforms,
            input_size=self._input_size,
            fill_value=None,
            sampler=PatchSampler(weights, image_count),
            batch_size=batch_size,
            step_count=round(step_count),
            lr_multiplier=1.0 if self._has_encoder else 2.0,
            min_batch_size=2,  # batch norm needs two values, and the last map may be one pixel
        )

    def encode_targets(self, network: Network, batch: TrainingBatch) -> LabelTargets:
        class_indices = self._class_indices[batch.indices]
        weights = self.class_weights[class_indices]
        weights = weights / max(weights.sum(), 1e-12)
        like = batch.samples.images[0].new_empty(0).float()
        rows = to_tensor_like(np.stack([class_indices, weights]), like)  # one upload for both
        return LabelTargets(rows[0].long(), rows[1])

    def compute_loss(self, network: nn.Module, images: Tensor, targets: LabelTargets) -> Tensor:
        logits = network(images)
        losses = functional.cross_entropy(
            logits, targets.class_indices, reduction="none", label_smoothing=_LABEL_SMOOTHING
        )
        return (losses * targets.weights).sum()

    def classify_batch(
        self, network: Network, images: Tensor, targets: LabelTargets
    ) -> tuple[Tensor, Tensor]:
        return targets.class_indices, network(images).argmax(1)

    def select_targets(self, indices: np.ndarray) -> np.ndarray:
        return self._labels[indices]

    def check_validation_target(self, images: LazySequence, y: TargetLike) -> np.ndarray:
        labels = _check_labels(y)
        check_same_length(images, labels, "y_val")
        return labels

    def get_checkpoint_identity(self) -> object:
        return self.classes, self._class_indices

    def get_strata(self) -> np.ndarray:
        return self._class_indices
