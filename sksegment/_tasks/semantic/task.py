"""Masks as a training target: class weights, patch sampling, defaults and the loss."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from sksegment._base.parameters import ClassWeight
from sksegment._base.presets import Preset
from sksegment._base.task import (
    Task,
    TaskDefaults,
    TrainingData,
    ValidationData,
    compute_class_weights,
)
from sksegment._data.affine_chain import AffineTransformChain
from sksegment._data.batch import to_tensor_like
from sksegment._data.crops import resize_with_torch
from sksegment._data.dataset import CachedDataset
from sksegment._data.gain_offset import RandomGainOffset
from sksegment._data.geometry import CenterCrop, Resize
from sksegment._data.internal_transforms import (
    RandomPatchCrop,
    RandomZoom,
    compute_deterministic_chain,
)
from sksegment._data.loader import TrainingBatch
from sksegment._data.patches import (
    PatchSize,
    create_patch_sampler,
    get_min_batch_size,
    limit_patch_size,
    resolve_patch_size,
)
from sksegment._data.samples import LabelledImages
from sksegment._data.transform import Transform
from sksegment._data.view import TransformedView
from sksegment._io.blocks import hold_out_blocks
from sksegment._io.checks import check_same_length, check_same_size, read_image_sizes
from sksegment._io.scaling import Scaling
from sksegment._io.sequence import LazySequence
from sksegment._models.layers import Network, SegmentationNetwork
from sksegment._models.losses import (
    compute_false_alarm_loss,
    compute_multilabel_false_alarm_loss,
    compute_multilabel_loss,
    compute_segmentation_loss,
)
from sksegment._preprocessing.alignment import align_labels, align_volumes
from sksegment._targets.colors import is_color_label
from sksegment._targets.combinations import MultilabelTargets
from sksegment._targets.labels import compute_median_frequency_weights
from sksegment._targets.masks import MaskTargets, read_masks_with_schema
from sksegment._targets.schema import LabelSchema
from sksegment._tasks.semantic.multilabel import (
    ChannelDecoder,
    compute_positive_weights,
    initialize_class_biases,
)
from sksegment._tasks.semantic.positions import PositionStatistics
from sksegment._tasks.semantic.statistics import BorderStatistics, ClassPointCollector
from sksegment._utils.types import Size, TargetLike

#: The largest automatic patch side. On CamVid, many small patches train faster than a few large
#: ones. At full resolution, where a pixel costs more, they are smaller still.
_PATCH_SIDE = 160
FULL_RESOLUTION_PATCH_SIDE = 128
_BATCH_PIXELS = 6 * _PATCH_SIDE**2
#: DINOv2 was trained on 37x37 tokens, and attention is slow on many more.
_TOKENS_PER_IMAGE = 1700
#: An image with dense borders has small objects, whatever its size.
_MAX_DETAIL_TOKEN_SIZE = 12
#: Random patches would seldom contain a class below this fraction of the labelled pixels. It gets
#: up to `_MAX_OVERSAMPLING` of all patches, and all such classes together get up to half.
_RARE_CLASS_FRACTION = 0.005
_MAX_OVERSAMPLING = 0.35
#: If a smaller fraction of all pixels is labelled, every patch is centred on a label.
_SPARSE_FRACTION = 0.2
#: Masks with a larger labelled fraction leave out only borders and unusual objects.
_DENSE_FRACTION = 0.85
#: The automatic class weights are this power of the inverse frequency. Full balancing trades the
#: precision of rare classes for their recall, and so lowers their IoU.
_CLASS_WEIGHT_EXPONENT = 0.25
#: From this fraction of background-only images on, separating those from the others is part of the
#: task. On magnetic tiles, several times this loss weight loses faint defects.
_MIN_EMPTY_IMAGE_FRACTION = 0.1
_FALSE_ALARM_WEIGHT = 0.04
#: Up to this many images of at least this size are validated on blocks, because holding out a
#: whole one would cost too much training data.
_MAX_SCENE_COUNT = 4
_MIN_SCENE_PIXELS = 400 * 400
#: Larger images are scenes and slides, in which position has no meaning.
_MAX_POSITION_PIXELS = 1 << 24
#: For logits at this stride and patches above this side, the loss on every second pixel trains as
#: well as on all, and takes a quarter of the time.
_MIN_SUBSAMPLED_STRIDE = 4
_MIN_SUBSAMPLED_SIDE = 64
#: The convergence check of a multilabel fit compares about this many values of a batch.
_CHECKED_VALUE_COUNT = 1 << 20


class MaskBatchTargets(NamedTuple):
    #: The class index of every `step`-th pixel, from a random offset, or its class channels.
    class_indices: Tensor
    step: int
    class_weights: Tensor
    #: Further arguments of the network's `forward`, after the images and `step`.
    extra_inputs: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class _SubstituteMasks:
    """Masks of class indices to train on instead of the user's."""

    encoded_masks: LazySequence
    original: MaskTargets

    @property
    def schema(self) -> LabelSchema:
        return self.original.schema

    @property
    def encoded_dtype(self) -> np.dtype:
        return self.original.encoded_dtype

    def encode(self, labels: np.ndarray) -> np.ndarray:
        return self.original.encode(labels)

    def decode(self, class_indices: np.ndarray) -> np.ndarray:
        return self.original.decode(class_indices)


@dataclass(frozen=True)
class MaskOptions:
    """The segmenter parameters that a `MaskTask` uses."""

    loss: str
    false_alarm_weight: float | str
    class_weight: ClassWeight
    patch_size: PatchSize
    preset: Preset = Preset()


class MaskTask(Task[MaskBatchTargets]):
    """For masks with two or three axes."""

    def __init__(self, data: TrainingData, masks: MaskTargets, options: MaskOptions) -> None:
        check_same_length(data.images, masks)
        self.masks = masks
        self.classes = masks.classes
        self.options = options
        self.samples = LabelledImages(data.images, raster_target=masks)
        if data.alignments is not None:
            aligned_masks = replace(masks, raw_masks=align_labels(masks.raw_masks, data.alignments))
            self.samples = LabelledImages(
                align_volumes(data.images, data.alignments, resize_with_torch),
                raster_target=aligned_masks,
            )
        self._loss_terms = tuple(options.loss.split("+"))
        self._image_areas = data.sizes.prod(axis=1)
        self._spatial_axes = data.images.spatial_axes
        self.decoder = ChannelDecoder(masks) if isinstance(masks, MultilabelTargets) else None
        self.region_counts = masks.region_counts
        labelled_areas = self.labelled_areas = masks.labelled_areas
        self.is_labelled = labelled_areas > 0
        self.class_weights = self._compute_class_weights()
        self.is_sparse = labelled_areas.sum() < _SPARSE_FRACTION * self._image_areas.sum()
        #: Of the pixels of the images that have any label.
        self._labelled_fraction = labelled_areas.sum() / self._image_areas[self.is_labelled].sum()
        fractions = self.compute_oversampling()
        self._points = ClassPointCollector(masks, fractions, self._spatial_axes)
        self._borders = BorderStatistics(len(masks), masks)
        self.positions = PositionStatistics(len(masks), len(self.classes), self._spatial_axes)
        # The position of a strip or a crop within its image is not known.
        is_cropped = any(isinstance(transform, CenterCrop) for transform in data.transforms)
        allows_positions = not (is_cropped or masks.schema.multilabel)
        self._has_positions = (self._image_areas <= _MAX_POSITION_PIXELS) & allows_positions

    def _compute_class_weights(self) -> np.ndarray:
        if isinstance(self.masks, MultilabelTargets):
            if self.options.class_weight == "auto":
                return compute_positive_weights(self.masks, _CLASS_WEIGHT_EXPONENT)
            if self.options.class_weight == "balanced":
                return compute_positive_weights(self.masks, 1.0)
        pixel_counts = self.masks.pixel_counts
        counts = pixel_counts.sum(axis=0)
        if self.options.class_weight not in ("auto", "median_frequency"):
            return compute_class_weights(self.options.class_weight, self.classes, counts)
        is_present = counts > 0
        counts = counts[is_present]
        weights = np.ones(len(self.classes))
        if self.options.class_weight == "auto":
            weights[is_present] = (np.median(counts) / counts) ** _CLASS_WEIGHT_EXPONENT
        else:
            image_pixel_counts = self._image_areas @ (pixel_counts > 0)
            weights[is_present] = compute_median_frequency_weights(
                counts, image_pixel_counts[is_present]
            )
        return weights

    @property
    def is_region_weighted(self) -> np.ndarray:
        """Whether each region of the masks counts in the loss."""
        is_weighted = self.class_weights > 0
        return np.append(True, is_weighted) if self.masks.schema.multilabel else is_weighted

    def compute_oversampling(self) -> np.ndarray:
        """Return the fraction of all patches that is centred on each region of the masks."""
        frequencies = self.region_counts.sum(axis=0) / self.labelled_areas.sum()
        frequencies = frequencies * self.is_region_weighted
        if self.is_sparse:
            return np.sqrt(frequencies) / np.sqrt(frequencies).sum()
        rarity = (1 - frequencies / _RARE_CLASS_FRACTION).clip(0)
        fractions = _MAX_OVERSAMPLING * rarity * (frequencies > 0)
        return fractions / max(1.0, 2 * fractions.sum())

    def inspect_mask(self, index: int, mask: np.ndarray, corner: Size) -> None:
        self._borders.add_mask(index, mask)
        self._points.add_mask(index, mask, corner)
        if self._has_positions[index]:
            self.positions.add_mask(index, mask)

    @property
    def needs_full_resolution(self) -> bool:
        return self._borders.is_dense

    def resolve_defaults(
        self, dataset: CachedDataset, weights: np.ndarray, scaling: Scaling, augment: bool
    ) -> TaskDefaults:
        is_used = self.is_trained_on = (weights > 0) & self.is_labelled
        if not is_used.any():
            raise ValueError("No image with labelled pixels is left to train on.")
        self._may_contain_nan = scaling.dtype.startswith("float")
        self.false_alarm_weight = self._choose_false_alarm_weight()
        start = AffineTransformChain.create_identity(dataset.sizes)
        sizes = compute_deterministic_chain(dataset.pending_transforms, start).sizes
        token_size = self.suggest_token_size(float(np.median(sizes[is_used].prod(axis=1))))
        self.encoder_token_size = self.options.preset.resolve_token_size(token_size)
        auto_size = self.choose_patch_size(sizes[is_used])
        size = resolve_patch_size(self.options.patch_size, sizes[is_used], auto_size)
        transforms: list[Transform] = [RandomPatchCrop(size)]
        if augment:
            transforms = self.make_augmentation(size, scaling)
        points = self._points.get_sampling_points(weights)
        defaults = TaskDefaults(
            get_transforms=lambda epoch: transforms,
            input_size=size,
            fill_value=scaling.mean,
            sampler=create_patch_sampler(sizes, size, weights * is_used, points),
            batch_size=choose_batch_size(_BATCH_PIXELS, size),
            step_count=_choose_step_count(float(dataset.sizes[is_used].prod(axis=1).sum())),
            min_batch_size=get_min_batch_size(size),
            # Otherwise the loss drives unlabelled pixels to extreme values, which shifts the batch
            # statistics at no cost. Rare classes then spread over all similar regions.
            masked_batch_norm=bool(self._labelled_fraction < _DENSE_FRACTION),
        )
        return self.options.preset.adjust_defaults(defaults, self.encoder_token_size)

    def suggest_token_size(self, median_area: float) -> float:
        """Return the token size for images of `median_area` pixels."""
        size = math.sqrt(median_area / _TOKENS_PER_IMAGE)
        return min(size, _MAX_DETAIL_TOKEN_SIZE) if self.needs_full_resolution else size

    def _choose_false_alarm_weight(self) -> float:
        """Return a positive weight if objects lie on a background, and some images have none."""
        if self.options.false_alarm_weight != "auto":
            return float(self.options.false_alarm_weight)
        counts = self.region_counts[self.is_trained_on]
        has_background = counts[:, 0].sum() > counts[:, 1:].sum()
        # An image with strokes on the background only may still contain objects.
        if self.options.class_weight != "auto" or self.is_sparse or not has_background:
            return 0.0
        empty_fraction = np.mean(~counts[:, 1:].any(axis=1))
        return _FALSE_ALARM_WEIGHT if _MIN_EMPTY_IMAGE_FRACTION <= empty_fraction < 1 else 0.0

    def choose_patch_size(self, sizes: np.ndarray) -> Size:
        max_side: float = FULL_RESOLUTION_PATCH_SIDE if self.needs_full_resolution else _PATCH_SIDE
        max_side = self.options.preset.choose_patch_side(max_side, self.encoder_token_size)
        return limit_patch_size(sizes, max_side)

    def make_augmentation(self, size: Size, scaling: Scaling) -> list[Transform]:
        """Nothing is flipped or rotated, so that this suits any kind of image."""
        if self.options.preset.is_accurate:
            return [
                RandomZoom(1.5, max_stretch=1.1),
                RandomPatchCrop(size, max_padding_fraction=0.125),
                RandomGainOffset(scaling.mean, scaling.std, 0.3, band_strength=0.05),
            ]
        return [
            RandomZoom(1.35),
            RandomPatchCrop(size, max_padding_fraction=0.125),
            RandomGainOffset(scaling.mean, scaling.std, 0.2),
        ]

    def prepare_network(self, network: Network) -> None:
        """Adapt a new built-in `network` to the masks, before gradient descent."""
        masks = self.masks
        if isinstance(masks, MultilabelTargets) and network.is_builtin and not masks.continues_fit:
            initialize_class_biases(network, masks)

    def encode_targets(self, network: Network, batch: TrainingBatch) -> MaskBatchTargets:
        images = batch.samples.images
        masks = batch.samples.masks
        assert isinstance(images, Tensor) and isinstance(masks, Tensor)
        assert isinstance(network, SegmentationNetwork)
        if self._may_contain_nan:
            masks = masks.masked_fill(images.isnan().all(-1), -1)
        size = masks.shape[1:]
        is_coarse = network.stride >= _MIN_SUBSAMPLED_STRIDE and min(size) > _MIN_SUBSAMPLED_SIDE
        step = 2 if is_coarse else 1
        offsets = batch.rng.integers(step, size=len(size))
        spans = (slice(start, length // step * step, step) for start, length in zip(offsets, size))
        weights = to_tensor_like(self.class_weights, images.new_empty(0).float())
        masks = masks[:, *spans]
        if self.decoder is not None:
            masks = self.decoder.decode_channels(masks)
        return MaskBatchTargets(masks, step, weights)

    def compute_loss(self, network: nn.Module, images: Tensor, targets: MaskBatchTargets) -> Tensor:
        logits = network(images, targets.step, *targets.extra_inputs)
        masks = targets.class_indices
        compute_terms, compute_false_alarms = compute_segmentation_loss, compute_false_alarm_loss
        if self.masks.schema.multilabel:
            compute_terms = compute_multilabel_loss
            compute_false_alarms = compute_multilabel_false_alarm_loss
        loss = compute_terms(logits, masks, targets.class_weights, self._loss_terms)
        if self.false_alarm_weight:
            loss = loss + self.false_alarm_weight * compute_false_alarms(logits, masks)
        return loss

    def classify_batch(
        self, network: Network, images: Tensor, targets: MaskBatchTargets
    ) -> tuple[Tensor, Tensor]:
        logits = network(images, targets.step, *targets.extra_inputs)
        if not self.masks.schema.multilabel:
            return targets.class_indices, logits.argmax(1)
        step = logits.numel() // _CHECKED_VALUE_COUNT | 1
        return targets.class_indices.flatten()[::step], logits.flatten()[::step] > 0

    def get_checkpoint_identity(self) -> np.ndarray:
        """Checkpoint names hash the ranks of colour labels, which train as the colours do."""
        if isinstance(self.masks, MultilabelTargets):
            return self.masks.table.get_rows()
        if is_color_label(int(self.classes[-1])):
            return np.arange(len(self.classes), dtype=self.masks.encoded_dtype)
        return self.classes

    def select_targets(self, indices: np.ndarray) -> LazySequence:
        return self.masks.take(indices).labels

    def get_strata(self) -> np.ndarray:
        return np.where(self.is_labelled, 0, -1)

    def hold_out_blocks(
        self, data: TrainingData, fraction: float, seed: int
    ) -> ValidationData | None:
        areas = self._image_areas
        are_large = len(areas) <= _MAX_SCENE_COUNT and min(areas) >= _MIN_SCENE_PIXELS
        # A resize would show a block at another scale than its image.
        is_resized = any(isinstance(transform, Resize) for transform in data.transforms)
        if not (len(areas) == 1 or are_large) or is_resized or self._spatial_axes != 2:
            return None
        rng = np.random.default_rng(seed)
        split = hold_out_blocks(data.images, self.masks.encoded_masks, fraction, rng)
        if split is None:
            return None
        training_masks, validation_images, validation_masks = split
        substitutes = _SubstituteMasks(training_masks, self.masks)
        self.samples = replace(self.samples, raster_target=substitutes)
        self._labelled_fraction *= 1 - fraction
        schema = self.masks.schema
        labels = validation_masks.map_pixels(
            self.masks.decode if schema.multilabel else schema.decode, schema
        )
        return ValidationData(TransformedView(validation_images, data.transforms), labels)

    def check_validation_target(self, images: LazySequence, y: TargetLike) -> LazySequence:
        masks = read_masks_with_schema(
            y, self.masks.schema, spatial_axes=images.spatial_axes, images=images
        )
        check_same_length(images, masks, "y_val")
        for index, size in enumerate(read_image_sizes(images).tolist()):
            name = f"validation {images.format_sample(index)}"
            check_same_size(tuple(size), masks.open_source(index).size, name)
        return masks


def choose_batch_size(batch_pixels: int, patch_size: Size) -> int:
    return int(np.clip(round(batch_pixels / math.prod(patch_size)), 2, 8))


def _choose_step_count(pixel_count: float) -> int:
    """300 steps for a megapixel, and 2.5 times as many for ten times the data."""
    return max(150, round(300 * (pixel_count / 1e6) ** 0.4))
