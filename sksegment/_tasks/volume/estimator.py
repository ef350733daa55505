"""The segmenter for volumes."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from sksegment._base.parameters import (
    DEFAULT_ENCODER,
    NAME,
    WEIGHTS,
    ClassWeight,
    EncoderParameters,
    resolve_frozen_stride,
)
from sksegment._base.presets import PresetParameters, resolve_preset, resolve_width
from sksegment._base.task import TrainingData
from sksegment._data.patches import count_patches, resolve_patch_size
from sksegment._devices.config import DeviceConfig
from sksegment._models.registry import Architecture, ModelSpec, register_models
from sksegment._preprocessing.alignment import Spacing
from sksegment._preprocessing.preprocessor import InputPolicy
from sksegment._tasks.semantic.base import (
    SEGMENTER_DOCS,
    NetworkSegmenter,
    get_mask_options,
    resolve_masks,
)
from sksegment._tasks.semantic.estimators import MAX_FULL_RESOLUTION_SIDE
from sksegment._tasks.volume.networks import SliceUNet, UNet3d
from sksegment._tasks.volume.planning import VolumePlan
from sksegment._tasks.volume.task import VolumeTask
from sksegment._tasks.volume.timing import estimate_step_seconds
from sksegment._utils.params import (
    POSITIVE,
    POSITIVE_INT,
    Constraint,
    fill_docstring,
    is_sequence_of,
    param,
)
from sksegment._utils.types import Size, TargetLike

VOLUME_WIDTH = 16
#: At the default `width`, the 2-D decoder is then as wide as that of `UNetSegmenter`.
_SLICE_WIDTH_FACTOR = 4
#: In fewer steps, the 3-D network learns less from scratch than the pretrained 2-D one.
_MIN_3D_STEP_COUNT = 40
#: A smaller volume is seen whole, and the 3-D network then learns more even in few steps:
#: Dice 0.71 against 0.00 on the hippocampus in 6 seconds, and 0.87 against 0.81 in 25.
_MIN_SLICED_PATCH_COUNT = 2

PATCH = Constraint("(depth, height, width)", lambda value: is_sequence_of(value, POSITIVE_INT, 3))
SPACING = Constraint("three such numbers", lambda value: is_sequence_of(value, POSITIVE, 3))
_DOCS = SEGMENTER_DOCS | {
    "X": """
        X : list of arrays or paths, or lazy sequence
            Volumes of shape (depth, height, width) or (depth, height, width, bands).
    """,
    "intensity": """
        intensity : {"auto", "image", "volume", "set"}, default="auto"
            "set" keeps one intensity scale, centred on the labelled objects, as suits CT. "image",
            or its synonym "volume", scales each volume by its own z-score, as suits MRI. "auto" is
            "image" only if the labelled training volumes agree clearly better that way.
    """,
    "segmentation": SEGMENTER_DOCS["segmentation"]
    .replace("(height, width) or None", "(depth, height, width) or None")
    .replace('dict or None, default="auto"', "dict or None, default=None")
    .replace("160 a side", "72 cubed")
    .replace("each with 128 pixels of context", "which are cross-faded"),
    "attributes": SEGMENTER_DOCS["attributes"].rstrip()
    + """
        spacing_ : tuple of three floats, or None
            The spacing, in millimetres, to which volumes are resampled.
        usual_spacing_ : tuple of three floats, or None
            The median spacing of the training files. An array without metadata is assumed to
            have it.
        orientation_ : str or None
            The orientation of most training files, such as "RAS". An array without metadata is
            assumed to have it.
    """,
}


@fill_docstring(_DOCS)
@dataclass(kw_only=True, repr=False, eq=False)
class VolumeSegmenter(PresetParameters, EncoderParameters, NetworkSegmenter):
    """Segments MRI, CT and microscope stacks, with a configuration derived from the data.

    Files are reoriented and resampled to one space, and predictions are returned on
    each volume's own grid. Where files declare their orientation, the depth, height and width of
    parameters and pipeline steps run from foot to head, back to front, and left to right.

    Parameters
    ----------
    {preset}
    network : {"auto", "3d", "slices"}, default="auto"
        "3d" is a 3-D U-Net, trained from scratch. "slices" is the pretrained 2-D U-Net on each
        slice and its two neighbours. "auto" selects it for thick or few slices, and on a CPU
        if a volume has two patches or more and `max_time` allows fewer than 40 steps in 3-D.
        The choice is in ``architecture_``.
    width : "auto" or int, default="auto"
        The channels of the finest level. Coarser levels have more. "auto" is 16, or 32 for
        "accurate".
    spacing : "auto", float or (depth, height, width), default="auto"
        The spacing in millimetres at which the network works. "auto" is the median of the
        training files. A coarser one is faster, and sees more of a large organ.
    encoder : str, default="convnext_atto.d2_in1k"
        The timm model of the "slices" network.
    {pretrained}
    {segmentation}
    {training}

    {attributes}

    Examples
    --------
    >>> from sksegment import VolumeSegmenter
    >>> from sksegment.datasets import make_volumes
    >>> X, Y = make_volumes(4, size=(16, 20, 24), random_state=0)
    >>> VolumeSegmenter(max_epochs=2).fit(X, Y).predict(X)[0].shape
    (16, 20, 24)
    """

    _input_policy: ClassVar = InputPolicy(spatial_axes=3, allow_nan=True)

    network: str = param("auto", "auto", "3d", "slices")
    width: int | str = param("auto", "auto", POSITIVE_INT, auto_hashed_as=VOLUME_WIDTH)
    spacing: Spacing | float | str = param("auto", "auto", POSITIVE, SPACING)
    intensity: str = param("auto", "auto", "image", "volume", "set")
    encoder: str = param(DEFAULT_ENCODER, NAME)
    # Dice loss and patches on the objects already favour them. Weights on top make them too large.
    class_weight: ClassWeight = param(None, "auto", "median_frequency", "balanced", None, WEIGHTS)
    patch_size: Size | int | str | None = param("auto", "auto", None, POSITIVE_INT, PATCH)

    def _create_task(self, data: TrainingData, y: TargetLike, previous: Self | None) -> VolumeTask:
        masks = resolve_masks(self, data, y, previous)
        size = np.median(data.sizes, axis=0)
        plan = VolumePlan.from_size(size, data.spacing, self.network)
        if previous is not None and self.network in ("auto", previous.architecture_["network"]):
            plan = replace(plan, slice_axis=previous.architecture_.get("axis"))
        elif self.network == "auto" and _is_too_slow_in_3d(self, plan, size):
            plan = VolumePlan.from_size(size, data.spacing, "slices")
        return VolumeTask(
            data,
            masks,
            get_mask_options(self, resolve_preset(self, None, previous)),
            plan,
        )

    def _resolve_architecture(self, task: VolumeTask | None) -> Architecture:
        if task is None:
            plan = VolumePlan.from_size(np.array(self.input_size_), None, self.network)
        else:
            plan = task.plan
        width = resolve_width(self, self.width, VOLUME_WIDTH)
        if plan.slice_axis is None:
            poolings = plan.choose_poolings(self.input_size_)
            return {"network": "3d", "width": width, "poolings": poolings}
        # Three slices of several bands are not colours, so the first filters must train.
        auto_stride = 4 if self.n_bands_in_ == 1 else 0
        return {
            "network": "slices",
            "encoder": self.encoder,
            "width": _SLICE_WIDTH_FACTOR * width,
            "output_stride": 1 if max(self.input_size_) <= MAX_FULL_RESOLUTION_SIDE else 2,
            "frozen": resolve_frozen_stride(self, self.encoder, self.n_bands_in_, auto_stride),
            "axis": plan.slice_axis,
        }


def _is_too_slow_in_3d(segmenter: VolumeSegmenter, plan: VolumePlan, size: np.ndarray) -> bool:
    """Return whether `max_time` is too short to train from scratch, and a pretrained net exists."""
    if plan.slice_axis is not None or segmenter.max_time is None or not segmenter.pretrained:
        return False
    patch_size = resolve_patch_size(segmenter.patch_size, size[None], plan.choose_block_size(size))
    if count_patches(size[None], patch_size)[0] < _MIN_SLICED_PATCH_COUNT:
        return False
    config = DeviceConfig.from_params(segmenter.device, segmenter.precision)
    width = resolve_width(segmenter, segmenter.width, VOLUME_WIDTH)
    step_seconds = estimate_step_seconds(patch_size, width, config)
    return _MIN_3D_STEP_COUNT * step_seconds > segmenter.max_time


register_models(
    "semantic",
    {
        "3d": ModelSpec(constructor=UNet3d, config_arguments=(), inferred_options=("poolings",)),
        "slices": ModelSpec(constructor=SliceUNet, inferred_options=("output_stride",)),
    },
)
