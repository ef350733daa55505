"""Objects as a training target: their scale, patch sampling and augmentation."""

import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from sksegment._base.parameters import ClassWeight
from sksegment._base.presets import Preset
from sksegment._base.task import Task, TaskDefaults, TrainingData, compute_class_weights
from sksegment._data.affine_chain import AffineTransformChain
from sksegment._data.batch import to_device
from sksegment._data.dataset import CachedDataset
from sksegment._data.gain_offset import RandomGainOffset
from sksegment._data.internal_transforms import (
    RandomPatchCrop,
    RandomZoom,
    compute_deterministic_chain,
    get_whole_image_transforms,
)
from sksegment._data.loader import SamplingPoints, TrainingBatch
from sksegment._data.patches import (
    PatchSize,
    create_patch_sampler,
    get_min_batch_size,
    limit_patch_size,
    make_sampling_points,
    resolve_patch_size,
    sample_pixel_centres,
)
from sksegment._data.samples import LabelledImages
from sksegment._data.transform import Transform
from sksegment._io.checks import check_same_length, check_same_size, read_image_sizes
from sksegment._io.scaling import Scaling
from sksegment._io.sequence import LazySequence
from sksegment._postprocessing.instances import MAX_WINDOW_SIDE
from sksegment._targets.image_instances import read_instances
from sksegment._targets.instance_validation import check_has_background, check_not_points
from sksegment._targets.instances import (
    InstanceTargets,
    check_not_class_masks,
    resolve_instance_labels,
)
from sksegment._tasks.instance.statistics import ObjectStatistics
from sksegment._tasks.instance.transforms import RandomRotation, Rescale
from sksegment._utils.types import Size, TargetLike

#: A patch fits a long object with some context, within sides that a CPU trains on quickly.
_PATCH_SIDE_PER_OBJECT_LENGTH = 1.2
_PATCH_SIDE_RANGE = (128, 256)
#: Touching objects are separated only if each is a few tokens thick.
_TOKENS_PER_THICKNESS = 3
_BATCH_PIXELS = 4 * 128**2
#: Metrics count objects, so this fraction of the patches is centred on one. The others are uniform,
#: and train the network on the background.
_OBJECT_PATCH_FRACTION = 0.7
#: If a smaller fraction of all pixels is labelled, every patch is centred on an object.
_SPARSE_FRACTION = 0.2
_POINTS_PER_MEGAPIXEL = 256
#: The automatic `min_area` is at most this fraction of the median area, and this quantile of areas.
_MIN_AREA_FRACTION = 0.1
_MIN_AREA_QUANTILE = 0.02
#: The limit on the objects in a tile is this multiple of the highest density in training.
_OBJECT_COUNT_MARGIN = 1.5
DEFAULT_MAX_OBJECTS = 100
_MAX_OBJECTS = 2000


def _compute_zooms(data: TrainingData) -> np.ndarray:
    """Return the factor by which the deterministic transforms scale each axis of each image."""
    sizes, size_indices = np.unique(data.sizes, axis=0, return_inverse=True)
    chains = (
        compute_deterministic_chain(
            get_whole_image_transforms(data.transforms, size.tolist()),
            AffineTransformChain.create_identity(size[None]),
        )
        for size in sizes
    )
    return (np.vstack([chain.sizes for chain in chains]) / sizes)[size_indices]


def _compute_label_zooms(data: TrainingData, zooms: np.ndarray) -> np.ndarray:
    """Return the `zooms` of the transforms times that of the alignment, along the stored axes."""
    if data.alignments is None:
        return zooms
    return np.array(
        [
            item.permutation.inverse.reorder(tuple(zoom * item.size / item.reoriented_size))
            for item, zoom in zip(data.alignments, zooms)
        ]
    )


class InstanceTask[Targets](Task[Targets]):
    """A subclass adds one network's targets and loss."""

    #: Whether a volume may be labelled in some slices only.
    has_sparse_slices = False

    def __init__(
        self,
        data: TrainingData,
        instances: InstanceTargets,
        *,
        scale: float | str,
        patch_size: PatchSize,
        class_weight: ClassWeight,
        preset: Preset,
    ) -> None:
        check_same_length(data.images, instances)
        self.instances = instances
        self.classes = instances.classes
        self._patch_size = patch_size
        self._object_counts = np.array([len(tally.areas) for tally in instances.summaries])
        self._labelled_counts = np.array([tally.n_labelled for tally in instances.summaries])
        pixel_count = sum(tally.n_pixels for tally in instances.summaries)
        self._is_sparse = self._labelled_counts.sum() < _SPARSE_FRACTION * pixel_count
        weights = 1 if data.sample_weight is None else data.sample_weight
        indices = np.flatnonzero(self._object_counts * weights).tolist()
        if not indices:
            raise ValueError(
                "The label images in y contain no object to learn from. Give each object an id "
                "above 0; 0 is the background, and negative pixels are unlabelled."
            )
        check_not_class_masks(instances.targets)
        check_not_points(data.images, instances, indices)
        check_has_background(instances, np.flatnonzero(self._labelled_counts * weights).tolist())
        class_indices = np.concatenate([instances.class_indices(index) for index in indices])
        class_counts = np.bincount(class_indices, minlength=len(self.classes))
        self.class_weights = compute_class_weights(class_weight, self.classes, class_counts)

        axis_count = data.sizes.shape[1]
        zooms = _compute_zooms(data)
        instances = self._create_samples(data, instances)
        label_zooms = _compute_label_zooms(data, zooms)
        self.statistics = ObjectStatistics.from_instances(instances, indices, label_zooms)
        self.scale = self.statistics.choose_scale(axis_count) if scale == "auto" else float(scale)
        self._preset = preset
        self._class_index_by_code = instances.class_index_by_code
        token_size = self.statistics.thickness * self.scale / _TOKENS_PER_THICKNESS
        self.encoder_token_size = preset.resolve_token_size(token_size)
        self.fixed_transforms = [] if self.scale == 1 else [Rescale(self.scale)]
        areas = np.concatenate(
            [instances.summaries[i].areas * label_zooms[i].prod() for i in indices]
        )
        median_area = float(np.median(areas))
        #: The median zoom of the user's transforms, and areas after them. Model files store it.
        self.object_sizes = {
            "zoom": float(np.median(zooms[indices].prod(axis=1) ** (1 / axis_count))),
            "typical_area": median_area,
            "scrap_area": self._choose_min_area(areas),
        }
        self._scaled_image_areas = (data.sizes * zooms * self.scale).prod(axis=1)
        #: For each image, (x, y) points on the objects of each of its strips.
        self._points: dict[int, list[np.ndarray]] = defaultdict(list)
        self._class_of_id: Tensor | None = None

    def _create_samples(self, data: TrainingData, instances: InstanceTargets) -> InstanceTargets:
        """Set `samples`, and return the instances whose codes they hold."""
        self.samples = LabelledImages(data.images, raster_target=instances)
        return instances

    def _choose_min_area(self, areas: np.ndarray) -> float:
        small_area = np.quantile(areas, _MIN_AREA_QUANTILE)
        return float(min(_MIN_AREA_FRACTION * np.median(areas), small_area))

    def choose_max_objects(self) -> int:
        """Return an upper bound on the objects in a scaled window of `MAX_WINDOW_SIDE`."""
        count = np.max(self._object_counts / self._scaled_image_areas) * MAX_WINDOW_SIDE**2
        return int(np.clip(_OBJECT_COUNT_MARGIN * count, DEFAULT_MAX_OBJECTS, _MAX_OBJECTS))

    def inspect_mask(self, index: int, mask: np.ndarray, corner: Size) -> None:
        is_foreground = mask > 0
        if is_foreground.any():
            count = math.ceil(_POINTS_PER_MEGAPIXEL * mask.size / 1e6)
            self._points[index].append(sample_pixel_centres(is_foreground, count) + corner[::-1])

    def _get_sampling_points(self, weights: np.ndarray) -> SamplingPoints | None:
        indices = [index for index in self._points if weights[index]]
        if not indices:
            return None
        fractions = weights[indices] * self._object_counts[indices]
        fractions = fractions / fractions.sum() * (1 if self._is_sparse else _OBJECT_PATCH_FRACTION)
        point_sets = [np.vstack(self._points[index]) for index in indices]
        return make_sampling_points(indices, point_sets, fractions)

    def resolve_defaults(
        self, dataset: CachedDataset, weights: np.ndarray, scaling: Scaling, augment: bool
    ) -> TaskDefaults:
        is_used = (weights > 0) & (self._labelled_counts > 0)
        if not self._object_counts[is_used].any():
            raise ValueError("No image with objects is left to train on.")
        start = AffineTransformChain.create_identity(dataset.sizes)
        sizes = compute_deterministic_chain(dataset.pending_transforms, start).sizes
        auto_size = self._choose_patch_size(sizes[is_used])
        size = resolve_patch_size(self._patch_size, sizes[is_used], auto_size)
        transforms: list[Transform] = [RandomPatchCrop(size)]
        if augment:
            transforms = self._make_augmentation(size, scaling)
        points = self._get_sampling_points(weights)
        megapixels = sizes[is_used].prod(axis=1).sum() / 1e6
        defaults = TaskDefaults(
            get_transforms=lambda epoch: transforms,
            input_size=size,
            fill_value=scaling.mean,
            sampler=create_patch_sampler(sizes, size, weights * is_used, points),
            batch_size=int(np.clip(round(_BATCH_PIXELS / math.prod(size)), 3, 8)),
            # Ten times the data gets 2.5 times the steps.
            step_count=max(300, round(500 * megapixels**0.4)),
            min_batch_size=get_min_batch_size(size),
        )
        return self._preset.adjust_defaults(defaults, self.encoder_token_size)

    def _choose_patch_size(self, sizes: np.ndarray) -> Size:
        side = _PATCH_SIDE_PER_OBJECT_LENGTH * self.statistics.length * self.scale
        side = self._preset.choose_patch_side(
            np.clip(side, *_PATCH_SIDE_RANGE), self.encoder_token_size
        )
        return limit_patch_size(sizes, side)

    def _make_augmentation(self, size: Size, scaling: Scaling) -> list[Transform]:
        """Images are never flipped, and rotated only if objects occur in all orientations."""
        rotations = [RandomRotation()] if self.statistics.is_isotropic else []
        zoom = RandomZoom(1.3, max_stretch=1.08)
        if self._preset.is_accurate:
            zoom = RandomZoom(1.5, max_stretch=1.15)
        return [
            *rotations,
            zoom,
            RandomPatchCrop(size, max_padding_fraction=0.125),
            RandomGainOffset(scaling.mean, scaling.std, 0.25),
        ]

    def get_instance_ids(self, batch: TrainingBatch) -> tuple[Tensor, Tensor]:
        """Return the (n, *size) ids, with -1 for no-data, and each id's class index."""
        images = batch.samples.images
        ids = batch.samples.masks
        assert isinstance(images, Tensor) and isinstance(ids, Tensor)
        if self._class_of_id is None:
            class_of_id = torch.from_numpy(self._class_index_by_code)
            self._class_of_id = to_device(class_of_id, ids.device)
        return ids.masked_fill(images.isnan().all(-1), -1), self._class_of_id

    def select_targets(self, indices: np.ndarray) -> TargetLike:
        return self.instances.targets[indices]

    def get_checkpoint_identity(self) -> object:
        return self.classes, self.instances.keys

    def get_strata(self) -> np.ndarray:
        """A validation set without objects would have no score."""
        return np.where(self._object_counts > 0, 0, -1)

    def check_validation_target(self, images: LazySequence, y: TargetLike) -> TargetLike:
        targets = resolve_instance_labels(y, images=images).targets
        check_same_length(images, targets, "y_val")
        for index, size in enumerate(read_image_sizes(images).tolist()):
            name = f"validation {images.format_sample(index)}"
            check_same_size(tuple(size), read_instances(targets, index).image.shape, name)
        return targets
