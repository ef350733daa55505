"""The training defaults for label volumes."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.transform import Rotation

from sksegment._base.presets import Preset
from sksegment._base.task import TaskDefaults, TrainingData
from sksegment._data.affine_chain import AffineTransformChain, make_matrices
from sksegment._data.dataset import CachedDataset
from sksegment._data.gain_offset import RandomGainOffset
from sksegment._data.internal_transforms import RandomPatchCrop
from sksegment._data.transform import GeometricTransform, Transform
from sksegment._io.scaling import Scaling
from sksegment._targets.masks import MaskTargets
from sksegment._tasks.semantic.task import MaskOptions, MaskTask, choose_batch_size
from sksegment._tasks.volume.planning import VolumePlan
from sksegment._utils.types import Size

#: Organs fill little of a scan, so a third of the patches are centred on them, as in nnU-Net.
_FOREGROUND_FRACTION = 1 / 3
#: How far patients and specimens differ in pose and size. The other half of the patches are not
#: resampled, and so stay as sharp as the input at prediction.
_MAX_ROTATION_DEGREES = 15
_MAX_ZOOM = 1.2
_POSE_PROBABILITY = 0.5
_GAIN_OFFSET_STRENGTH = 0.15
#: Two patches of a small organ such as the hippocampus.
_BATCH_VOXELS = 100_000
#: A network that trains from scratch needs about this many steps at the default learning rate to
#: separate rare classes. Small data sets get fewer steps, and so a higher learning rate.
_REFERENCE_STEP_COUNT = 1000
_MAX_LR_MULTIPLIER = 3


@dataclass(frozen=True, eq=False)
class RandomPose(GeometricTransform):
    """A rotation and zoom in physical space. For a 2-D network, it stays within the slices."""

    plan: VolumePlan
    is_random = True

    def extend_chain(
        self, chain: AffineTransformChain, rng: np.random.Generator
    ) -> AffineTransformChain:
        shape = chain.sizes.shape
        is_applied = rng.random((len(chain), 1)) < _POSE_PROBABILITY
        angles = is_applied * rng.uniform(-_MAX_ROTATION_DEGREES, _MAX_ROTATION_DEGREES, shape)
        exponents = is_applied * rng.uniform(-1, 1, (len(chain), 1))
        if self.plan.slice_axis is not None:
            is_slice_axis = np.arange(3)[::-1] == self.plan.slice_axis  # points have x first
            angles = angles * is_slice_axis
            exponents = exponents * ~is_slice_axis
        zooms = np.broadcast_to(_MAX_ZOOM**exponents, shape)
        voxel_lengths = self.plan.aspect[::-1]
        rotations = make_matrices(shape)
        physical_rotations = Rotation.from_rotvec(angles, degrees=True).as_matrix()
        rotations[:, :3, :3] = physical_rotations * voxel_lengths / voxel_lengths[:, None]
        centres = chain.sizes[:, ::-1] / 2
        to_origin = make_matrices(shape, shift=-centres)
        from_origin = make_matrices(shape, zooms, zooms * centres)
        return chain.append_matrices(
            from_origin @ rotations @ to_origin, chain.sizes * zooms[:, ::-1]
        )


def adjust_volume_defaults(
    defaults: TaskDefaults, plan: VolumePlan, preset: Preset
) -> TaskDefaults:
    """Return the `defaults` of images with the batch size and schedule of volumes."""
    # A third more steps than for images, because a small batch holds few cases.
    step_count = 4 * defaults.step_count // 3
    batch_size = preset.scale_batch_size(choose_batch_size(_BATCH_VOXELS, defaults.input_size))
    defaults = replace(defaults, step_count=step_count, batch_size=batch_size)
    if plan.slice_axis is not None:
        return defaults
    lr_multiplier = np.clip(_REFERENCE_STEP_COUNT / step_count, 1, _MAX_LR_MULTIPLIER)
    return replace(defaults, lr_multiplier=float(lr_multiplier))


class VolumeTask(MaskTask):
    def __init__(
        self,
        data: TrainingData,
        masks: MaskTargets,
        options: MaskOptions,
        plan: VolumePlan,
    ) -> None:
        super().__init__(data, masks, options)
        self.plan = plan

    def compute_oversampling(self) -> np.ndarray:
        fractions = super().compute_oversampling()
        is_foreground = self.region_counts.any(axis=0) & self.is_region_weighted
        is_foreground[0] = False
        shortfall = _FOREGROUND_FRACTION - fractions.sum()
        if shortfall <= 0 or not is_foreground.any():
            return fractions
        return fractions + shortfall * is_foreground / is_foreground.sum()

    def resolve_defaults(
        self, dataset: CachedDataset, weights: np.ndarray, scaling: Scaling, augment: bool
    ) -> TaskDefaults:
        defaults = super().resolve_defaults(dataset, weights, scaling, augment)
        return adjust_volume_defaults(defaults, self.plan, self.options.preset)

    def choose_patch_size(self, sizes: np.ndarray) -> Size:
        median_size = np.median(sizes, axis=0)
        if self.plan.slice_axis is None:
            return self.plan.choose_block_size(median_size)
        slice_size = super().choose_patch_size(np.delete(sizes, self.plan.slice_axis, axis=1))
        return self.plan.choose_slab_size(median_size, slice_size)

    def make_augmentation(self, size: Size, scaling: Scaling) -> list[Transform]:
        """Nothing is flipped, because left and right organs may be different classes."""
        return [
            RandomPose(self.plan),
            RandomPatchCrop(size, max_padding_fraction=0.125),
            RandomGainOffset(scaling.mean, scaling.std, _GAIN_OFFSET_STRENGTH),
        ]
