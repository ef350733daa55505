"""The cases of ``sksegment check``: every network, and a small fit of each task. None downloads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.datasets import load_digits

from sksegment._tasks.anomaly import AnomalySegmenter
from sksegment._tasks.classification import CNNDigitClassifier
from sksegment._tasks.detection import BoxDetector, ProposalDetector
from sksegment._tasks.instance import InstanceSegmenter
from sksegment._tasks.semantic import FCNSegmenter, FeatureSegmenter, SegNetSegmenter, UNetSegmenter
from sksegment._tasks.volume import VolumeSegmenter
from sksegment.datasets import make_shapes, make_volumes

#: Images and their target.
Dataset = tuple[Any, Any]

#: The coarsest maps are then 2 x 2, which leaves batch norm enough values to be well conditioned.
_SIDE = 64
_FIT_SIDE = 32
#: timm's test-sized ResNet and vision transformer.
_RESNET: dict[str, Any] = {"encoder": "test_resnet", "pretrained": False}
_VIT: dict[str, Any] = {"encoder": "test_vit", "pretrained": False}


@dataclass(frozen=True)
class CheckCase:
    name: str
    model: BaseEstimator
    #: Returns the given number of samples.
    make_data: Callable[[int], Dataset]
    #: For a fit: a score on new images that is well below the typical one, and well above chance.
    min_score: float = 0.0


def list_network_cases() -> list[CheckCase]:
    shapes = partial(make_shapes, size=_SIDE, random_state=0)
    boxes = partial(shapes, target="boxes")
    instances = partial(shapes, target="instances")
    volumes = partial(make_volumes, size=(16, 16, 16), random_state=0)
    slices = partial(make_volumes, size=(8, _SIDE, _SIDE), random_state=0)
    # In a deep untrained SegNet, one flipped pooling index changes everything after it.
    segnet = partial(SegNetSegmenter, encoder="basic", depth=2)
    detector = partial(BoxDetector, image_size=_SIDE)
    return [
        CheckCase("U-Net", UNetSegmenter(output_stride=4, pretrained=False), shapes),
        CheckCase("transformer U-Net", UNetSegmenter(token_size=8, **_VIT), shapes),
        CheckCase("SegNet, slim", segnet(decoder="slim"), shapes),
        CheckCase("SegNet, mirror", segnet(decoder="mirror"), shapes),
        CheckCase("FCN", FCNSegmenter(pretrained=False), shapes),
        CheckCase("feature head", FeatureSegmenter(head="conv", token_size=8, **_VIT), shapes),
        CheckCase("digit CNN", CNNDigitClassifier(), _make_digits),
        CheckCase("dense detector", detector(**_RESNET), boxes),
        CheckCase("box regression", detector(network="regression"), partial(shapes, target="box")),
        CheckCase("SSD", detector(network="ssd", **_RESNET), boxes),
        CheckCase("Faster R-CNN", detector(network="faster_rcnn", **_RESNET), boxes),
        CheckCase("instance U-Net", InstanceSegmenter(scale=1, **_RESNET), instances),
        CheckCase(
            "Mask R-CNN", InstanceSegmenter(network="mask_rcnn", scale=1, **_RESNET), instances
        ),
        CheckCase("3-D U-Net", VolumeSegmenter(network="3d"), volumes),
        CheckCase("slice U-Net", VolumeSegmenter(network="slices", **_RESNET), slices),
    ]


def list_fit_cases() -> list[CheckCase]:
    short_fit_params: dict[str, Any] = {"max_epochs": 8, "batch_size": 4}
    features = FeatureSegmenter(head="linear", token_size=8, **_VIT)
    detector = BoxDetector(image_size=_SIDE, max_epochs=5, batch_size=8, **_RESNET)
    proposals = ProposalDetector("sliding_window", image_size=_SIDE, max_epochs=1, **_RESNET)
    instance_segmenter = InstanceSegmenter(
        scale=1, output_stride=4, score_threshold=0.3, **_RESNET, **short_fit_params
    )
    return [
        CheckCase(
            "segmenter",
            UNetSegmenter(width=32, **_RESNET, **short_fit_params),
            _make_binary_masks,
            0.55,
        ),
        CheckCase("feature segmenter", features, _make_binary_masks, 0.5),
        CheckCase(
            "classifier",
            CNNDigitClassifier(channels=(16, 32), **short_fit_params),
            _make_digits,
            0.5,
        ),
        CheckCase("detector", detector, _make_boxes_of_one_class, 0.3),
        CheckCase("proposal detector", proposals, _make_boxes_of_one_class, 0.2),
        CheckCase("anomalies", AnomalySegmenter(**_VIT), _make_anomalies, 0.8),
        CheckCase("instances", instance_segmenter, _make_instances, 0.1),
        CheckCase(
            "volumes", VolumeSegmenter(width=8, **short_fit_params), _make_binary_volumes, 0.4
        ),
    ]


def _make_binary_masks(sample_count: int) -> Dataset:
    """Foreground against background is learned in seconds, but the shape classes in minutes."""
    images, masks = make_shapes(sample_count, _FIT_SIDE, random_state=0)
    return images, masks.clip(max=1)


def _make_anomalies(sample_count: int) -> Dataset:
    """Every fifth image of noise has a bright stripe."""
    images = np.random.default_rng(0).integers(90, 110, (sample_count, _FIT_SIDE, _FIT_SIDE))
    is_anomalous = np.arange(sample_count) % 5 == 0
    images[is_anomalous, 8:16] = 255
    return images.astype(np.uint8), is_anomalous


def _make_digits(sample_count: int) -> Dataset:
    digits = load_digits()
    return digits.images[:sample_count], digits.target[:sample_count]


def _make_boxes_of_one_class(sample_count: int) -> Dataset:
    images, boxes = make_shapes(sample_count, _SIDE, target="box", random_state=0)
    boxes[:, 0] = 1
    return images, boxes


def _make_binary_volumes(sample_count: int) -> Dataset:
    volumes, masks = make_volumes(sample_count, (16, 16, 16), random_state=0)
    return volumes, [np.minimum(mask, 1) for mask in masks]


def _make_instances(sample_count: int) -> Dataset:
    return make_shapes(sample_count, _SIDE, target="instances", max_objects=2, random_state=0)
