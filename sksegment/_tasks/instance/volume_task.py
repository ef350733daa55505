"""Objects in volumes as a training target: their alignment, patches and augmentation."""

import math
from dataclasses import replace

import numpy as np
from skimage import measure

from sksegment._base.task import TaskDefaults, TrainingData
from sksegment._data.crops import resize_with_torch
from sksegment._data.dataset import CachedDataset
from sksegment._data.gain_offset import RandomGainOffset
from sksegment._data.internal_transforms import RandomPatchCrop
from sksegment._data.samples import LabelledImages
from sksegment._data.transform import Transform
from sksegment._io.scaling import Scaling
from sksegment._preprocessing.alignment import align_labels, align_volumes
from sksegment._targets.image_instances import read_instances
from sksegment._targets.instances import InstanceTargets, resolve_instance_labels
from sksegment._tasks.instance.flow_field import FlowFieldTask
from sksegment._tasks.instance.transforms import RandomAxisPermutation
from sksegment._tasks.volume.planning import VolumePlan
from sksegment._tasks.volume.task import RandomPose, adjust_volume_defaults
from sksegment._utils.types import Size

#: A patch holds a long object with its neighbours, and no more: small patches give more steps.
_PATCH_SIDE_PER_OBJECT_LENGTH = 2
_MIN_PATCH_SIDE = 32
#: Across thick slices, this many allow two poolings.
_MIN_PATCH_SLICES = 16
#: Axes whose spacings differ by less than this fraction are imaged alike.
_SPACING_TOLERANCE = 0.03
#: Objects in single slices have 1, and those in a labelled block that holds most of them about 0.
_MIN_SPARSE_BORDER_FRACTION = 0.3
_GAIN_OFFSET_STRENGTH = 0.25


def _has_sparse_slices(labels: np.ndarray) -> bool:
    """Return whether, along some axis, the objects end mostly at unlabelled voxels."""
    fractions = []
    for axis in range(labels.ndim):
        slices = np.moveaxis(labels, axis, 0)
        is_border = slices[:-1] != slices[1:]
        first, second = slices[:-1][is_border], slices[1:][is_border]
        outer_ids = np.concatenate([first[second > 0], second[first > 0]])
        fractions.append(np.count_nonzero(outer_ids < 0) / max(1, len(outer_ids)))
    # An unlabelled outline around each object affects all axes alike.
    return bool(max(fractions) - min(fractions) > _MIN_SPARSE_BORDER_FRACTION)


def _split_disconnected_objects(instances: InstanceTargets) -> InstanceTargets:
    """Give each connected region its own id, as ids need not agree between labelled slices."""
    entries = []
    for index in range(len(instances)):
        ids = read_instances(instances.targets, index).image
        is_object = ids > 0
        regions, count = measure.label(ids.clip(0), return_num=True)
        object_indices = np.zeros(count, np.intp)
        object_indices[regions[is_object] - 1] = ids[is_object] - 1
        regions = regions.astype(np.min_scalar_type(-max(count, 2**8) - 1))
        regions[ids < 0] = -1
        labels = instances.classes[instances.class_indices(index)[object_indices]]
        entries.append({"instances": regions, "labels": labels})
    return resolve_instance_labels(entries, instances.classes, spatial_axes=3)


class VolumeFlowFieldTask(FlowFieldTask):
    plan: VolumePlan

    def _create_samples(self, data: TrainingData, instances: InstanceTargets) -> InstanceTargets:
        assert data.alignments is not None
        self.plan = VolumePlan.from_size(np.median(data.sizes, axis=0), data.spacing, "3d")
        self.has_sparse_slices = any(
            _has_sparse_slices(instances.targets.read(index))
            for index, summary in enumerate(instances.summaries)
            if summary.n_labelled < summary.n_pixels
        )
        if self.has_sparse_slices:
            instances = _split_disconnected_objects(instances)
        aligned = replace(instances, targets=align_labels(instances.targets, data.alignments))
        self.samples = LabelledImages(
            align_volumes(data.images, data.alignments, resize_with_torch), raster_target=aligned
        )
        return instances

    def _choose_min_area(self, areas: np.ndarray) -> float:
        """With sparse slices, `areas` are cross-sections, and the smallest are objects' caps."""
        if not self.has_sparse_slices:
            return super()._choose_min_area(areas)
        section_area = np.median(areas)
        slice_count = max(1.0, 2 * math.sqrt(section_area / math.pi) / self.plan.aspect.max())
        return super()._choose_min_area(np.array([section_area * slice_count]))

    def resolve_defaults(
        self, dataset: CachedDataset, weights: np.ndarray, scaling: Scaling, augment: bool
    ) -> TaskDefaults:
        defaults = super().resolve_defaults(dataset, weights, scaling, augment)
        if self.has_sparse_slices:
            # The flow across the slices is learned only from that within them, by exchanging axes.
            permutation = RandomAxisPermutation(tuple(self.plan.aspect.tolist()), (0, 1, 2))
            get_transforms = defaults.get_transforms
            defaults = replace(
                defaults, get_transforms=lambda epoch: [permutation, *get_transforms(epoch)]
            )
        return adjust_volume_defaults(defaults, self.plan, self._preset)

    def _choose_patch_size(self, sizes: np.ndarray) -> Size:
        side = _PATCH_SIDE_PER_OBJECT_LENGTH * self.statistics.length * self.scale
        sides = np.maximum(max(side, _MIN_PATCH_SIDE) / self.plan.aspect, _MIN_PATCH_SLICES)
        return self.plan.choose_block_size(np.minimum(np.median(sizes, axis=0), sides))

    def _make_augmentation(self, size: Size, scaling: Scaling) -> list[Transform]:
        """Several classes may differ by their orientation, so their volumes are not flipped."""
        aspect = tuple(self.plan.aspect.tolist())
        geometry: list[Transform] = [RandomPose(self.plan)]
        if self.has_sparse_slices:
            # An oblique slice would have no axis along which its flow is known.
            geometry = []
        elif len(self.classes) == 1:
            is_square = math.isclose(*aspect[1:], rel_tol=_SPACING_TOLERANCE)
            geometry.append(RandomAxisPermutation(aspect, (1, 2) if is_square else ()))
        return [
            *geometry,
            RandomPatchCrop(size, max_padding_fraction=0.125),
            RandomGainOffset(scaling.mean, scaling.std, _GAIN_OFFSET_STRENGTH),
        ]
