"""The box detector."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from sksegment._base.fitting import FitInputs, prepare_fit
from sksegment._base.parameters import DOCS, NAME, EncoderParameters, resolve_frozen_stride
from sksegment._base.presets import (
    TokenParameters,
    get_token_options,
    resolve_encoder,
    resolve_preset,
)
from sksegment._base.task import TrainingData
from sksegment._base.training import GradientTrainingMixin, train_network
from sksegment._data.transform import Transform
from sksegment._models.registry import Architecture, ModelSpec, register_models
from sksegment._tasks.detection.base import (
    DETECTOR_ATTRIBUTES,
    DETECTOR_DOCS,
    Detector,
    calibrate_threshold,
    create_framing,
    create_postprocessor,
    store_task_attributes,
)
from sksegment._tasks.detection.dense import DenseDetector, DenseTask
from sksegment._tasks.detection.export import DetectorExportModule
from sksegment._tasks.detection.network import DetectionNetwork
from sksegment._tasks.detection.regression import BoxRegressor, RegressionTask
from sksegment._tasks.detection.task import NetworkTask
from sksegment._tasks.detection.torchvision_detectors import SSD, FasterRCNN
from sksegment._utils.params import POSITIVE, InvalidParameterError, fill_docstring, param
from sksegment._utils.types import TargetLike

#: A network can return at least as many boxes as COCO's average precision evaluates.
_MIN_CAPACITY = 100
#: The encoder's layers up to this stride detect edges and textures, which suit any data.
_FROZEN_STRIDE = 4

#: Each network, and the task that trains it.
_NETWORKS: dict[str, tuple[type[DetectionNetwork], type[NetworkTask]]] = {
    "dense": (DenseDetector, DenseTask),
    "regression": (BoxRegressor, RegressionTask),
    "ssd": (SSD, NetworkTask),
    "faster_rcnn": (FasterRCNN, NetworkTask),
}
register_models(
    "detection",
    {
        name: ModelSpec(
            constructor=network_class,
            mutable_options=("frozen", "most"),
            needs_training_size=network_class.has_fixed_input_size,
        )
        for name, (network_class, _) in _NETWORKS.items()
    },
)


@fill_docstring(DETECTOR_DOCS | {"attributes": DOCS["attributes"].rstrip() + DETECTOR_ATTRIBUTES})
@dataclass(kw_only=True, repr=False, eq=False)
class BoxDetector(TokenParameters, EncoderParameters, GradientTrainingMixin, Detector):
    """Finds objects as labelled boxes ``(x1, y1, x2, y2)``, in the pixels of each input image.

    The target is one dict of "boxes" and "labels" for each image or, for one object an image, an
    (n, 5) array of ``[label, x1, y1, x2, y2]``. No label is reserved for the background.

    Parameters
    ----------
    {preset}
    network : {"dense", "regression", "ssd", "faster_rcnn"}, default="dense"
        "dense" is a one-stage, anchor-free detector. "regression" finds one object, with a class
        head and a box head on a shared trunk. The other two are torchvision's.
    encoder : str, default="auto"
        A timm model. "auto" is "convnext_atto.d2_in1k", or for "regression" the "basic" trunk of
        six convolutions, which trains from scratch. For the "accurate" dense network with
        ``pretrained=True``, it is "vit_small_patch14_dinov2.lvd142m".
    {token_size}
    box_loss : {"auto", "mse"}, default="auto"
        For "regression": "mse" is the mean squared error of the box's top-left corner and size, in
        fractions of the image, and "auto" is that of its two corners.
    box_weight : "auto" or float, default="auto"
        The weight of the box's loss relative to the class's. "auto" is 2 for "dense" and 64 for
        "regression". torchvision's networks take none.
    {detection}
    {pretrained}
    {training}

    {attributes}

    Examples
    --------
    >>> from sksegment import BoxDetector
    >>> from sksegment.datasets import make_shapes
    >>> X, y = make_shapes(8, target="boxes", random_state=0)
    >>> sorted(BoxDetector(pretrained=False, max_epochs=2).fit(X, y).predict(X)[0])
    ['boxes', 'labels', 'scores']
    """

    network: str = param("dense", *_NETWORKS)
    encoder: str = param("auto", "auto", NAME)
    box_loss: str = param("auto", "auto", "mse", added=True)
    box_weight: float | str = param("auto", "auto", POSITIVE, added=True)

    def _fit(self, inputs: FitInputs) -> None:
        with prepare_fit(self, inputs) as context:
            train_network(context)
            calibrate_threshold(self, context, np.flatnonzero(context.weights), may_flip=True)

    def _create_task(self, data: TrainingData, y: TargetLike, previous: Self | None) -> NetworkTask:
        network_class, task_class = _NETWORKS[self.network]
        if self.box_loss not in task_class.box_losses:
            raise InvalidParameterError(
                f'box_loss={self.box_loss!r} is for network="regression" only.'
            )
        if self.box_weight != "auto" and not task_class.default_box_weight:
            raise InvalidParameterError('box_weight is for network="dense" or "regression" only.')
        image_size = None if previous is None else previous.image_size_
        task = task_class(
            data,
            y,
            previous_classes=None if previous is None else previous.classes_,
            class_weight=self.class_weight,
            network_class=network_class,
            image_size=image_size if self.image_size == "auto" else int(self.image_size),
            box_loss=self.box_loss,
            box_weight=None if self.box_weight == "auto" else float(self.box_weight),
            preset=resolve_preset(self, _get_token_encoder(self), previous),
        )
        store_task_attributes(self, task, y, previous)
        return task

    def _resolve_architecture(self, task: NetworkTask | None) -> Architecture:
        network_class, _ = _NETWORKS[self.network]
        encoder = network_class.default_encoder if self.encoder == "auto" else self.encoder
        token_encoder = _get_token_encoder(self)
        encoder = token_encoder or encoder
        architecture: Architecture = {
            "network": self.network,
            "encoder": encoder,
            **get_token_options(self, token_encoder, task),
            "frozen": resolve_frozen_stride(self, encoder, len(self.scaling_.mean), _FROZEN_STRIDE),
        }
        if network_class.is_single_object:
            return architecture
        if self.max_detections == "auto":
            max_box_count = 0 if task is None else task.max_box_count
            architecture["most"] = max(_MIN_CAPACITY, 2 * max_box_count)
        else:
            architecture["most"] = int(self.max_detections)
        if network_class.has_fixed_input_size:
            architecture["size"] = list(self.input_size_)
        return architecture

    def _create_export_module(self, transforms: Sequence[Transform]) -> DetectorExportModule:
        if not self.module_.is_exportable:
            name = self.architecture_["network"]
            raise InvalidParameterError(
                f'network="{name}" cannot be exported. Use "dense" or "regression".'
            )
        postprocessor = create_postprocessor(self)
        scale_transforms = create_framing(self, postprocessor).get_scale_transforms()
        return DetectorExportModule(self, [*transforms, *scale_transforms], postprocessor)


def _get_token_encoder(detector: BoxDetector) -> str | None:
    """Return the resolved encoder, or None if the network takes no `token_size`."""
    return resolve_encoder(detector, detector.encoder) if detector.network == "dense" else None
