"""Boxes as a training target: their classes, the image size that suits them, and their batches."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from sksegment._base.parameters import ClassWeight
from sksegment._base.presets import Preset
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
from sksegment._data.internal_transforms import (
    RandomPatchCrop,
    RandomZoom,
    compute_deterministic_chain,
)
from sksegment._data.loader import SamplingPoints, TrainingBatch
from sksegment._data.patches import (
    count_patches,
    create_patch_sampler,
    limit_patch_size,
    round_up_sizes,
)
from sksegment._data.samples import LabelledImages
from sksegment._data.transform import Transform
from sksegment._io.checks import check_same_length
from sksegment._io.scaling import Scaling
from sksegment._io.sequence import LazySequence
from sksegment._models.encoders import Encoder
from sksegment._models.layers import Network
from sksegment._prediction.detection.scale import TrainingScale
from sksegment._targets.boxes import (
    Boxes,
    check_boxes,
    clip_to_images,
    compute_areas,
    compute_centers,
    transform_boxes,
)
from sksegment._tasks.detection.box_tensors import PaddedTargets
from sksegment._tasks.detection.network import DetectionNetwork
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.types import Size, TargetLike
from sksegment.transforms import RandomAffine

#: The 5th percentile of the object sizes is scaled to this many pixels, which is a few grid cells.
_SMALL_OBJECT_SIZE = 28
#: Those objects are then two tokens wide.
_TOKEN_SIZE = _SMALL_OBJECT_SIZE / 2
#: Encoders are pretrained at this image size, and are less accurate on smaller images.
_PRETRAINING_IMAGE_SIZE = 224
#: Limits of the automatic `image_size`. Only images that are already larger exceed the maximum.
_MAX_UPSCALING = 2
_MAX_IMAGE_SIZE = 4096
_MIN_IMAGE_SIZE = 64
#: A patch of this side has enough context, unless objects are larger than half of it.
_PATCH_SIDE = 256
#: In an image of up to this many patches, most random patches contain an object.
_MAX_UNIFORM_PATCH_COUNT = 4
#: The final probability of skipping the last block of a pretrained encoder.
_MAX_DROP_RATE = 0.3
#: The largest weight relative to the most frequent class. More would add too many false positives.
_MAX_CLASS_WEIGHT = 4
#: An object with less than this fraction inside a crop counts as background, unless it covers the
#: second fraction of the crop.
_MIN_VISIBLE_FRACTION = 0.5
_MIN_CROP_COVERAGE = 0.25


def select_visible_boxes(boxes: Boxes, crop_size: Sequence[int]) -> Boxes:
    """Return the boxes whose objects are still recognizable in crops of `crop_size`."""
    if boxes.visible is None:
        return boxes
    covers_crop = compute_areas(boxes.xyxy) >= _MIN_CROP_COVERAGE * crop_size[0] * crop_size[1]
    return boxes.where((boxes.visible >= _MIN_VISIBLE_FRACTION) | covers_crop)


def _get_regularization_strength(epoch: int) -> float:
    """Ramp from 0 to 1. It would slow the first epochs, but later ones overfit without it."""
    return float(np.interp(epoch, [5, 15], [0, 1]))


def _remove_crowds(boxes: Boxes) -> Boxes:
    crowds = boxes.where(boxes.is_crowd)
    objects = boxes.where(~boxes.is_crowd)
    advice = 'To train on them, use load_coco(..., crowds="objects") or drop the "iscrowd" entries'
    if lost_labels := sorted(set(crowds.labels.tolist()) - set(objects.labels.tolist())):
        raise ValueError(
            f'Every box of {format_truncated_list(lost_labels)} is marked "iscrowd", and crowds '
            f"are not trained on. CVAT sets this flag on all brush annotations. {advice}; "
            "otherwise remove those boxes."
        )
    if len(crowds.image):
        warnings.warn(
            f'Skipped {len(crowds.image)} box(es) marked "iscrowd". {advice}.', stacklevel=2
        )
    return objects


def _compute_auto_class_weights(counts: np.ndarray) -> np.ndarray:
    """Return the clipped square root of the inverse frequency, with a mean of 1 over all boxes."""
    weights = np.sqrt(counts.max() / counts.clip(1)).clip(max=_MAX_CLASS_WEIGHT)
    return weights / np.average(weights, weights=counts)


def _make_object_points(boxes: Boxes, weights: np.ndarray) -> SamplingPoints | None:
    """Centre half of the patches on objects, which may be sparse in a large image."""
    box_weights = weights[boxes.image]
    if not box_weights.any():
        return None
    return SamplingPoints(
        boxes.image, compute_centers(boxes.xyxy), 0.5 * box_weights / box_weights.sum()
    )


class BoxTask(Task[Any]):
    """The validated boxes of any detector."""

    #: The longer side that images are scaled to.
    image_size: int

    def __init__(
        self,
        data: TrainingData,
        y: TargetLike,
        *,
        previous_classes: np.ndarray | None,
        class_weight: ClassWeight,
    ) -> None:
        self._data = data
        self.user_boxes = check_boxes(y)
        check_same_length(data.images, self.user_boxes)
        boxes = _remove_crowds(clip_to_images(self.user_boxes, data.sizes))
        if not len(boxes.image):
            raise ValueError("No image has a box in y. Training needs at least one.")
        self.boxes = replace(boxes, columns={"labels": boxes.labels})
        self.max_box_count = int(boxes.counts.max())
        self.classes = merge_classes(np.unique(boxes.labels), previous_classes)
        counts = np.bincount(self.encode_labels(boxes), minlength=len(self.classes))
        if class_weight == "auto":
            self.class_weights = _compute_auto_class_weights(counts)
        else:
            self.class_weights = compute_class_weights(class_weight, self.classes, counts)
        self.samples = LabelledImages(data.images, boxes=self.boxes)

    def encode_labels(self, boxes: Boxes) -> np.ndarray:
        """Return the class index of each box."""
        if not np.isin(boxes.labels, self.classes).all():
            raise ValueError("A MapPairs function gave a box a label that is not in y.")
        return np.searchsorted(self.classes, boxes.labels.astype(self.classes.dtype))

    def _choose_image_size(self, small_object_size: float, limit: int | None = None) -> int:
        """Return the longer side at which small objects measure `small_object_size` pixels."""
        sizes, boxes = self._transform_geometry(self._data.transforms)
        sides = sizes.max(axis=1)
        relative_sizes = np.sqrt(compute_areas(boxes.xyxy)) / sides[boxes.image]
        median_side = np.median(sides)
        min_side = min(_PRETRAINING_IMAGE_SIZE, 1.5 * median_side)
        max_side = min(limit or max(_MAX_IMAGE_SIZE, median_side), _MAX_UPSCALING * median_side)
        side = np.clip(small_object_size / np.quantile(relative_sizes, 0.05), min_side, max_side)
        (rounded_side,) = round_up_sizes([side - 15])  # the nearest multiple of 32
        return max(_MIN_IMAGE_SIZE, rounded_side)

    def _transform_geometry(self, transforms: Sequence[Transform]) -> tuple[np.ndarray, Boxes]:
        """Return the image sizes and the boxes after `transforms`. Crops do not clip the boxes."""
        start = AffineTransformChain.create_identity(self._data.sizes)
        chain = compute_deterministic_chain(transforms, start)
        xyxy = transform_boxes(chain.matrices[self.boxes.image], self.boxes.xyxy)
        return chain.sizes, replace(self.boxes, xyxy=xyxy)

    def compute_scaled_boxes(self) -> Boxes:
        """Return the boxes at the scale of the network's input."""
        return self._transform_geometry([*self._data.transforms, *self.fixed_transforms])[1]

    def measure_scale(self) -> TrainingScale:
        sizes, boxes = self._transform_geometry(self._data.transforms)
        return TrainingScale.from_boxes(sizes, boxes, self.compute_scaled_boxes())

    def select_targets(self, indices: np.ndarray) -> np.ndarray:
        return self.user_boxes.take(indices).to_target()

    def check_validation_target(self, images: LazySequence, y: TargetLike) -> TargetLike:
        check_same_length(images, check_boxes(y), "y_val")
        return y

    def get_checkpoint_identity(self) -> object:
        return self.classes, self.user_boxes

    def get_strata(self) -> np.ndarray:
        return self.user_boxes.counts > 0


class NetworkTask(BoxTask):
    """Boxes for a network that trains end to end. By default, it computes its own loss."""

    batch_size: ClassVar[int] = 4
    #: The accepted values of `box_loss`.
    box_losses: ClassVar[tuple[str, ...]] = ("auto",)
    #: The `box_weight` at which boxes and classes train about equally fast, or 0 if there is none.
    default_box_weight: ClassVar[float] = 0.0
    #: Whether the loss applies the class weights. Otherwise, images are sampled by them.
    has_weighted_loss: ClassVar[bool] = False

    def __init__(
        self,
        data: TrainingData,
        y: TargetLike,
        *,
        previous_classes: np.ndarray | None,
        class_weight: ClassWeight,
        network_class: type[DetectionNetwork],
        image_size: int | None,
        box_loss: str,
        box_weight: float | None,
        preset: Preset,
    ) -> None:
        """`image_size` and `box_weight` are chosen automatically if they are None."""
        super().__init__(data, y, previous_classes=previous_classes, class_weight=class_weight)
        if network_class.is_single_object and self.max_box_count > 1:
            raise ValueError(
                f'network="regression" finds one object in an image, but sample '
                f'{self.boxes.counts.argmax()} has {self.max_box_count}. Use network="dense".'
            )
        max_side = network_class.max_square_side
        self.image_size = image_size or self._choose_image_size(_SMALL_OBJECT_SIZE, max_side)
        self.fixed_transforms = [network_class.make_resize(self.image_size)]
        self.box_loss = box_loss
        self.box_weight = box_weight or self.default_box_weight
        self._uses_whole_images = max_side is not None
        self._drop_rate = 0.0
        self._preset = preset
        self.encoder_token_size = preset.resolve_token_size(_TOKEN_SIZE)

    def resolve_defaults(
        self, dataset: CachedDataset, weights: np.ndarray, scaling: Scaling, augment: bool
    ) -> TaskDefaults:
        assert dataset.boxes is not None
        start = AffineTransformChain.create_identity(dataset.sizes, dataset.boxes)
        chain = compute_deterministic_chain(dataset.pending_transforms, start)
        if not self.has_weighted_loss:
            weights = weights * self._average_class_weights(dataset.boxes)
        size = self._choose_patch_size(chain)
        points = None
        if (count_patches(chain.sizes, size)[weights > 0] > _MAX_UNIFORM_PATCH_COUNT).any():
            points = _make_object_points(dataset.boxes, weights)
        sampler = create_patch_sampler(chain.sizes, size, weights, points)
        crops: list[Transform] = [] if self._uses_whole_images else [RandomPatchCrop(size)]
        make_augmentation = partial(self._make_augmentation, size, scaling)
        defaults = TaskDefaults(
            get_transforms=make_augmentation if augment else lambda epoch: crops,
            input_size=size,
            fill_value=scaling.mean,
            sampler=sampler,
            batch_size=self.batch_size,
            # More data needs more steps, but fewer epochs.
            step_count=max(250, round(150 * sampler.samples_per_epoch**0.4)),
            min_batch_size=2,
            # A few boxes per image overfit quickly, and an encoder must learn to localize them.
            weight_decay=0.5,
            encoder_lr_multiplier=0.3,
        )
        return self._preset.adjust_defaults(defaults, self.encoder_token_size)

    def _average_class_weights(self, boxes: Boxes) -> np.ndarray:
        """Return the mean weight of each image's boxes, or 1 if it has none."""
        totals = np.bincount(boxes.image, self.class_weights[self.encode_labels(boxes)], len(boxes))
        return np.where(boxes.counts > 0, totals / boxes.counts.clip(1), 1)

    def _choose_patch_size(self, chain: AffineTransformChain) -> Size:
        if self._uses_whole_images:
            return self.image_size, self.image_size
        assert chain.boxes is not None
        extents = chain.boxes.xyxy[:, 2:] - chain.boxes.xyxy[:, :2]
        large_extent = np.quantile(extents, 0.95) if len(extents) else 0
        side = self._preset.choose_patch_side(_PATCH_SIDE, self.encoder_token_size)
        return limit_patch_size(chain.sizes, max(side, 2 * large_extent))

    def _make_augmentation(self, size: Size, scaling: Scaling, epoch: int) -> list[Transform]:
        strength = _get_regularization_strength(epoch)
        gain_offset = RandomGainOffset(
            scaling.mean, scaling.std, 0.2 + 0.1 * strength, band_strength=0.15 * strength
        )
        if self._uses_whole_images:
            return [RandomAffine(scale=1.2, translation=0.1 * self.image_size), gain_offset]
        zoom = RandomZoom(1.25 + 0.25 * strength, max_stretch=1 + 0.15 * strength)
        return [zoom, RandomPatchCrop(size, max_padding_fraction=0.1), gain_offset]

    def before_step(self, network: Network, epoch: int) -> None:
        """Set the stochastic depth of `epoch`."""
        drop_rate = _MAX_DROP_RATE * _get_regularization_strength(epoch)
        if drop_rate == self._drop_rate:
            return
        self._drop_rate = drop_rate
        for encoder in network.get_encoder_modules():
            # Only a pretrained encoder, which is partly frozen, has capacity to spare.
            is_partly_frozen = not all(weight.requires_grad for weight in encoder.parameters())
            if isinstance(encoder, Encoder) and is_partly_frozen:
                encoder.set_drop_path_rate(drop_rate)

    def encode_targets(self, network: Network, batch: TrainingBatch) -> Any:
        self.before_step(network, batch.epoch)
        images = batch.samples.images
        assert isinstance(images, Tensor) and batch.samples.boxes is not None
        boxes = select_visible_boxes(batch.samples.boxes, images.shape[1:3])
        return self._encode_boxes(network, images, boxes)

    def _encode_boxes(self, network: Network, images: Tensor, boxes: Boxes) -> Any:
        table = np.tile([0.0, 0, 1, 1, -1], (len(boxes), max(boxes.counts.max(), 1), 1))
        table[boxes.image, boxes.indices_in_image] = np.column_stack(
            [boxes.xyxy, self.encode_labels(boxes)]
        )
        tensor = to_tensor_like(table, images.new_empty(0).float())
        return PaddedTargets(tensor[..., :4], tensor[..., 4].long())

    def compute_loss(self, network: nn.Module, images: Tensor, targets: Any) -> Tensor:
        return network(images, targets)
