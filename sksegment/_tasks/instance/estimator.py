"""The instance segmenter."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from sksegment._base.estimator import BaseImageEstimator
from sksegment._base.fitting import FitInputs
from sksegment._base.parameters import (
    DEFAULT_ENCODER,
    DOCS,
    NAME,
    EncoderParameters,
    resolve_frozen_stride,
)
from sksegment._base.presets import (
    PRESET_DOCS,
    TokenParameters,
    get_token_options,
    resolve_encoder,
    resolve_preset,
    resolve_width,
)
from sksegment._base.state import assemble_predictor, get_changed_parameters
from sksegment._base.task import TrainingData
from sksegment._base.training import GradientTrainingMixin
from sksegment._base.warm_start import check_option_unchanged
from sksegment._data.transform import Transform
from sksegment._data.view import get_source
from sksegment._inference.predictor import Predictor
from sksegment._inference.tiling import DEFAULT_CONTEXT
from sksegment._models.registry import Architecture, ModelSpec, TaskName, register_models
from sksegment._models.unet import UNET_WIDTH
from sksegment._prediction.instances import (
    InstanceParameters,
    resolve_instance_options,
)
from sksegment._preprocessing.alignment import Spacing
from sksegment._preprocessing.preprocessor import InputPolicy
from sksegment._targets.categories import CategoryIds, attach_category_ids, learn_category_ids
from sksegment._targets.instance_volumes import infer_instance_axes
from sksegment._targets.instances import resolve_instance_labels
from sksegment._tasks.instance.mask_rcnn import MaskRCNN
from sksegment._tasks.instance.network import (
    FlowFieldExportModule,
    FlowFieldNetwork,
    FlowFieldNetwork3d,
)
from sksegment._tasks.instance.task import DEFAULT_MAX_OBJECTS, InstanceTask
from sksegment._tasks.instance.volume_task import VolumeFlowFieldTask
from sksegment._tasks.volume.estimator import PATCH, SPACING, VOLUME_WIDTH
from sksegment._tasks.volume.planning import VolumePlan
from sksegment._utils.params import (
    POSITIVE,
    POSITIVE_INT,
    SIZE,
    Constraint,
    InvalidParameterError,
    fill_docstring,
    is_int,
    is_real,
    param,
)
from sksegment._utils.types import Size, TargetLike

type _NetworkType = type[FlowFieldNetwork | FlowFieldNetwork3d | MaskRCNN]

_NETWORK_TYPES: dict[str, _NetworkType] = {
    "dense": FlowFieldNetwork,
    "mask_rcnn": MaskRCNN,
}
register_models(
    "instance",
    {
        name: ModelSpec(
            constructor=network_type,
            inferred_options=("output_stride",),
            mutable_options=("frozen", "scale", "most"),
        )
        for name, network_type in _NETWORK_TYPES.items()
    }
    | {
        "3d": ModelSpec(
            constructor=FlowFieldNetwork3d,
            config_arguments=(),
            inferred_options=("poolings",),
            mutable_options=("scale",),
        )
    },
)

_SCALE = Constraint(
    "a number from 1/32 to 4", lambda value: is_real(value) and 1 / 32 <= value <= 4
)
_STRIDE = Constraint("1, 2 or 4", lambda value: is_int(value) and value in (1, 2, 4))
_DOCS = PRESET_DOCS | {
    "attributes": DOCS["attributes"].rstrip()
    + """
        grouping_ : dict
            For the dense network, the parameters with which
            :func:`~sksegment.instances.group_pixels` finds the same objects as `predict`.
        category_ids_ : dict
            The id of each class in COCO files, which is that of the training annotations.
        n_spatial_axes_ : int
            2 for a model of images, and 3 for one of volumes.
        spacing_ : tuple of three floats, or None
            For volumes, the spacing in millimetres to which they are resampled. They also have the
            ``usual_spacing_`` and ``orientation_`` of :class:`VolumeSegmenter`.
    """
}


class _FittedInstanceSegmenter:
    #: None for a model from a file of format 1 or 2.
    category_ids_: CategoryIds | None = None
    n_spatial_axes_: int = 2


@fill_docstring(_DOCS)
@dataclass(kw_only=True, repr=False, eq=False)
class InstanceSegmenter(
    _FittedInstanceSegmenter,
    TokenParameters,
    EncoderParameters,
    GradientTrainingMixin,
    InstanceParameters,
    BaseImageEstimator,
):
    """Segment, count and measure separate objects, even where they touch.

    A target is a label image, in which 0 is the background, each positive id one object and
    negative values unlabelled; or a dict of that image under "instances" and each id's class
    under "labels"; or torchvision's dict of "masks" and "labels". Label volumes train a 3-D
    model, which predicts on each volume's own grid; see :doc:`/instances_3d`.

    Parameters
    ----------
    {preset}
    network : {"dense", "mask_rcnn"}, default="dense"
        "dense" is a U-Net that predicts a flow field, for objects of any shape. "mask_rcnn" is
        torchvision's, which predicts a mask within each box, and converges more slowly.
        For volumes, "dense" is the 3-D U-Net, which has no `encoder` and trains from scratch.
    encoder : str, default="auto"
        A timm model that returns feature maps. "auto" is "convnext_atto.d2_in1k", or for the
        "accurate" dense network with ``pretrained=True``, "vit_small_patch14_dinov2.lvd142m".
    {token_size}
    width : "auto" or int, default="auto"
        The channels of the dense decoder at stride 8, or of Mask R-CNN's mask head. "auto" is 64,
        or 128 for "accurate". For volumes, those of the finest level: 16 or 32.
    scale : "auto" or float, default="auto"
        The factor by which images are resized for the network. "auto" upsamples them for objects
        under 8 pixels thick, and downsamples them for those over 44. Volumes are downsampled for
        objects over 18 voxels thick.
    spacing : "auto", float or (depth, height, width), default="auto"
        For volumes, the spacing in millimetres to which they are resampled, before `scale`. "auto"
        is the median of the training files.
    output_stride : "auto", 1, 2 or 4, default="auto"
        The stride of the dense network's last level, in pixels of the scaled image.
    patch_size : "auto", int, (height, width) or None, default="auto"
        The size of the training patches, after scaling. "auto" is from 128 to 256 a side, by the
        length of the objects, and None trains on whole images. For volumes, it has three lengths,
        and "auto" is from 32 to 72 a side.
    tile_size : "auto" or int, default="auto"
        Larger images are predicted in tiles of this side.
    min_area : "auto" or float, default="auto"
        Predicted objects of fewer pixels are dropped, or merged with a neighbour. "auto" is below
        nearly all of the training objects. It can be set on a fitted model.
    score_threshold : float, default=0.65
        Objects with a lower score are dropped. It can be set on a fitted model.
    class_weight : "balanced", dict or None, default=None
        The weight of each label in the dense network's classification loss.
    {pretrained}
    {training}

    {attributes}

    Notes
    -----
    `augment` also rotates the images, if the objects of every class occur in all orientations. If
    the training images differ widely in brightness, each is normalized by its own percentiles.

    Examples
    --------
    >>> from sksegment import InstanceSegmenter
    >>> from sksegment.datasets import make_shapes
    >>> X, L = make_shapes(8, size=32, target="instances", random_state=0)
    >>> InstanceSegmenter(pretrained=False, max_epochs=2).fit(X, L).predict(X).shape
    (8, 32, 32)
    """

    _task_name: ClassVar[TaskName] = "instance"

    network: str = param("dense", *_NETWORK_TYPES)
    encoder: str = param("auto", "auto", NAME, auto_hashed_as=DEFAULT_ENCODER)
    width: int | str = param("auto", "auto", POSITIVE_INT, auto_hashed_as=UNET_WIDTH)
    scale: float | str = param("auto", "auto", _SCALE)
    output_stride: int | str = param("auto", "auto", _STRIDE)
    patch_size: Size | int | str | None = param("auto", "auto", None, SIZE, PATCH)
    spacing: Spacing | float | str = param("auto", "auto", POSITIVE, SPACING, added=True)

    @property
    def _input_policy(self) -> InputPolicy:  # type: ignore[override]
        return InputPolicy(spatial_axes=self.n_spatial_axes_, allow_nan=True, is_microscopy=True)

    def _fit(self, inputs: FitInputs) -> None:
        y = list(inputs.y) if isinstance(inputs.y, Iterator) else inputs.y
        X = get_source(inputs.X)
        self.n_spatial_axes_ = infer_instance_axes(y, X)
        _check_parameters_for_axes(self, inputs.previous)
        super()._fit(replace(inputs, y=y))

    def _create_task(
        self, data: TrainingData, y: TargetLike, previous: Self | None
    ) -> InstanceTask[Any]:
        network_type = (
            FlowFieldNetwork3d if self.n_spatial_axes_ == 3 else _NETWORK_TYPES[self.network]
        )
        scale = self.scale
        if previous is not None and scale == "auto":
            scale = previous.architecture_["scale"]
        task = network_type.task_type(
            data,
            resolve_instance_labels(
                y, None if previous is None else previous.classes_, data.images
            ),
            scale=scale,
            patch_size=self.patch_size,
            class_weight=self.class_weight,
            preset=resolve_preset(self, _get_token_encoder(self), previous),
        )
        previous_ids = None if previous is None else previous.category_ids_
        self.category_ids_ = learn_category_ids(task.classes, y, previous_ids)
        self.target_form_ = task.instances.form
        self.object_sizes_ = task.object_sizes
        return task

    def _resolve_architecture(self, task: InstanceTask[Any] | None) -> Architecture:
        scale = 1.0 if self.scale == "auto" else float(self.scale)
        scale = scale if task is None else task.scale
        if len(self.input_size_) == 3:
            plan = (
                task.plan if isinstance(task, VolumeFlowFieldTask) else VolumePlan(np.ones(3), None)
            )
            return {
                "network": "3d",
                "width": resolve_width(self, self.width, VOLUME_WIDTH),
                "poolings": plan.choose_poolings(self.input_size_),
                "scale": scale,
            }
        token_encoder = _get_token_encoder(self)
        encoder = token_encoder or (DEFAULT_ENCODER if self.encoder == "auto" else self.encoder)
        architecture = {
            "network": self.network,
            "encoder": encoder,
            **get_token_options(self, token_encoder, task),
            "frozen": resolve_frozen_stride(self, encoder, self.n_bands_in_, 4),
            "width": resolve_width(self, self.width, UNET_WIDTH),
            "scale": scale,
        }
        if not _NETWORK_TYPES[self.network].predicts_flow_field:
            max_objects = DEFAULT_MAX_OBJECTS if task is None else task.choose_max_objects()
            return architecture | {"most": max_objects}
        stride = self.output_stride
        if stride == "auto":
            stride = 2 if task is None else task.statistics.choose_stride(task.scale)
        return architecture | {"output_stride": int(stride)}

    def _create_predictor(self) -> Predictor:
        postprocessor = _get_fitted_network_type(self).postprocessor_type(
            classes=attach_category_ids(self.classes_, self.category_ids_),
            target_form=self.target_form_,
            training_zoom=self.object_sizes_["zoom"],
            scale=self.architecture_["scale"],
            grid=self.module_.size_multiples,
            bytes_per_pixel=self.module_.bytes_per_pixel,
            network_window_pixels=self.module_.max_window_pixels,
            context=getattr(self.module_, "tile_context", (DEFAULT_CONTEXT,))[0],
            **resolve_instance_options(self),
        )
        return assemble_predictor(self, postprocessor)

    def _create_export_module(self, transforms: Sequence[Transform]) -> FlowFieldExportModule:
        if not _get_fitted_network_type(self).predicts_flow_field:
            raise InvalidParameterError(
                f"network={self.architecture_['network']!r} cannot be exported; only "
                "network='dense' can. Use save_model instead."
            )
        return FlowFieldExportModule(self, transforms)

    @property
    def grouping_(self) -> dict[str, float]:
        check_is_fitted(self)
        if not _get_fitted_network_type(self).predicts_flow_field:
            raise AttributeError("Only network='dense' has grouping_.")
        return asdict(resolve_instance_options(self)["grouping"])


def _get_token_encoder(segmenter: InstanceSegmenter) -> str | None:
    """Return the resolved encoder, or None if the network takes no `token_size`."""
    if segmenter.n_spatial_axes_ == 3 or not _NETWORK_TYPES[segmenter.network].predicts_flow_field:
        return None
    return resolve_encoder(segmenter, segmenter.encoder)


def _get_fitted_network_type(segmenter: InstanceSegmenter) -> _NetworkType:
    name = segmenter.architecture_["network"]
    return FlowFieldNetwork3d if name == "3d" else _NETWORK_TYPES[name]


def _check_parameters_for_axes(segmenter: InstanceSegmenter, previous: object) -> None:
    """Reject parameters that do not apply to the network for `n_spatial_axes_`."""
    axis_count = segmenter.n_spatial_axes_
    if isinstance(previous, InstanceSegmenter):
        check_option_unchanged("the labels' axis count", previous.n_spatial_axes_, axis_count)
    if isinstance(size := segmenter.patch_size, tuple | list) and len(size) != axis_count:
        raise InvalidParameterError(
            f"patch_size={size!r} has {len(size)} lengths, but the labels have {axis_count} axes."
        )
    if axis_count == 3:
        names = ["network", "encoder", "token_size", "output_stride"]
        _check_defaults(segmenter, names, "2-D images", "volumes")
        return
    _check_defaults(segmenter, ["spacing"], "volumes", "2-D images")
    if not _NETWORK_TYPES[segmenter.network].predicts_flow_field:
        names = ["output_stride", "class_weight"]
        _check_defaults(segmenter, names, "network='dense'", repr(segmenter.network))


def _check_defaults(segmenter: InstanceSegmenter, names: list[str], scope: str, usage: str) -> None:
    for name, value in get_changed_parameters(segmenter, names).items():
        raise InvalidParameterError(
            f"{name} is for {scope}; got {name}={value!r}. Leave it at "
            f"{getattr(InstanceSegmenter, name)!r} for {usage}."
        )
