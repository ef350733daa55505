"""What the detectors share: parameters, the predictor, threshold calibration and scoring."""

from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import numpy as np

from sksegment._base.convergence import check_agreement
from sksegment._base.estimator import BaseImageEstimator
from sksegment._base.fitting import FitContext
from sksegment._base.parameters import WEIGHTS, ClassWeight
from sksegment._base.presets import PRESET_DOCS
from sksegment._base.state import FittedAttributes, assemble_predictor, create_backend
from sksegment._data.view import TransformedView
from sksegment._inference.predictor import Predictor
from sksegment._models.registry import TaskName
from sksegment._postprocessing.boxes import BoxPostprocessor
from sksegment._prediction.base import get_predictor
from sksegment._prediction.boxes import BoxParameters, detect_boxes, resolve_box_options
from sksegment._prediction.detection.framing import DetectorFraming, choose_tile_limits
from sksegment._prediction.detection.scale import TrainingScale
from sksegment._targets.boxes import Boxes, check_boxes
from sksegment._targets.categories import CategoryIds, attach_category_ids, learn_category_ids
from sksegment._tasks.detection.network import DetectionNetwork
from sksegment._tasks.detection.task import BoxTask
from sksegment._tasks.detection.threshold import (
    INITIAL_THRESHOLD,
    MIN_THRESHOLD,
    choose_threshold,
    compute_recall,
    detect_flipped_if_invariant,
    sample_calibration_images,
)
from sksegment._utils.params import (
    Constraint,
    InvalidParameterError,
    is_int,
    param,
)
from sksegment._utils.types import TargetLike

_IMAGE_SIZE = Constraint("an int of at least 32", lambda value: is_int(value) and value >= 32)

DETECTOR_ATTRIBUTES = """
        score_threshold_ : float
            The threshold that gave as many boxes as objects, which "auto" uses.
        image_size_ : int
            The resolved value of `image_size`.
        scale_ : {"image", "objects"}
            The scale that the training data suggests. "auto" uses it for images of about the
            training sizes; `predict_scale` gives the choice for others.
        training_scale_ : dict
            The sizes of the training images and objects.
        single_object_ : bool
            Whether the target was an (n, 5) array, which `predict` then also returns.
        category_ids_ : dict
            The id of each class in COCO files, which is that of the training annotations.
"""
DETECTOR_DOCS = PRESET_DOCS | {
    "detection": """
        image_size : "auto" or int, default="auto"
            The longer side that training images are scaled to. "auto" keeps small objects large
            enough to find.
        scale : {"auto", "image", "objects"} or float, default="auto"
            How to interpret an image whose size differs from those of training. "image": it is the
            same view at another resolution. "objects": it is a wider or narrower view, and objects
            keep their size in pixels. A number: they are that many times as large. "auto" evaluates
            the first two on such an image, and is `scale_` if neither wins. It can be set on a
            fitted model.
        score_threshold : "auto" or float, default="auto"
            `predict` omits boxes with a lower score. "auto" is learned so that boxes can be
            counted. At 0.05 or less, an object may have a box for each class. It has no effect
            on `score`.
        max_detections : "auto" or int, default="auto"
            The maximum number of boxes in an image. "auto" sets no limit.
        class_weight : "auto", dict, "balanced" or None, default="auto"
            The weight of each label. "balanced" is inverse to its frequency, and "auto" is the
            square root of that, within a factor of 4.
    """,
}


class _FittedDetector(FittedAttributes):
    module_: DetectionNetwork
    image_size_: int
    #: None for a model from a file of format 1.
    training_scale_: dict[str, Any] | None
    single_object_: bool
    #: None for a model from a file of format 1 or 2.
    category_ids_: CategoryIds | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class Detector(_FittedDetector, BoxParameters, BaseImageEstimator):
    _task_name: ClassVar[TaskName] = "detection"

    image_size: int | str = param("auto", "auto", _IMAGE_SIZE)
    class_weight: ClassWeight = param("auto", "auto", "balanced", None, WEIGHTS)

    @property
    def scale_(self) -> str:
        """The scale that the training data suggests: "image" or "objects"."""
        if self.training_scale_ is None or self.single_object_ or self.module_.is_single_object:
            return "image"
        return str(self.training_scale_["rule"])

    def _create_predictor(self) -> Predictor:
        postprocessor = create_postprocessor(self)
        return assemble_predictor(self, postprocessor, create_framing(self, postprocessor))


def store_task_attributes(
    detector: Detector, task: BoxTask, y: TargetLike, previous: Detector | None
) -> None:
    """Set the fitted attributes that follow from the target."""
    previous_ids = None if previous is None else previous.category_ids_
    detector.category_ids_ = learn_category_ids(task.classes, y, previous_ids)
    detector.image_size_ = task.image_size
    detector.single_object_ = task.user_boxes.single
    detector.training_scale_ = asdict(task.measure_scale())
    detector.score_threshold_ = INITIAL_THRESHOLD


def _load_training_scale(detector: Detector) -> TrainingScale | None:
    return None if detector.training_scale_ is None else TrainingScale(**detector.training_scale_)


def create_postprocessor(detector: Detector) -> BoxPostprocessor:
    network = detector.module_
    name = detector.architecture_["network"]
    options = resolve_box_options(detector, takes_whole_images=network.is_single_object)
    max_detections = options["max_detections"]
    if network.has_fixed_capacity and (max_detections or 0) > detector.architecture_["most"]:
        raise InvalidParameterError(
            f'network="{name}" was fitted with room for {detector.architecture_["most"]} boxes. To '
            f"use max_detections={max_detections}, fit again, optionally with warm_start=True."
        )
    return BoxPostprocessor(
        classes=attach_category_ids(detector.classes_, detector.category_ids_),
        tile_limits=choose_tile_limits(
            network, detector.image_size_, _load_training_scale(detector)
        ),
        single_object=detector.single_object_,
        **options,
    )


def create_framing(detector: Detector, postprocessor: BoxPostprocessor) -> DetectorFraming:
    return DetectorFraming(
        scale=detector.scale,
        default_rule=detector.scale_,
        image_size=detector.image_size_,
        resize=detector.module_.make_resize(detector.image_size_),
        training_scale=_load_training_scale(detector),
        is_single_object=detector.single_object_ or detector.module_.is_single_object,
        backend=create_backend(detector),
        postprocessor=replace(
            postprocessor, threshold=detector.score_threshold_, max_detections=None
        ),
    )


def calibrate_threshold(
    detector: Detector, context: FitContext[Any], indices: np.ndarray, may_flip: bool = False
) -> None:
    """Learn `score_threshold_` on the validation data, or else on the training images `indices`."""
    if detector.single_object_:  # the best box is returned regardless of its score
        return
    if context.validation is not None:
        view = TransformedView.from_images(context.validation.X)
        true = check_boxes(context.validation.y)
    else:
        view = TransformedView(context.data.images[indices], context.data.transforms)
        true = context.task.user_boxes.take(indices)
    is_transformer = "token_size" in detector.architecture_
    order = sample_calibration_images(true, detector.image_size_, detector.max_time, is_transformer)
    predictor = get_predictor(detector)
    view = predictor.preprocessor.validate_images(view[order])
    true = true.take(order)

    def detect_subset(images: slice, flip: bool) -> Boxes:
        return detect_boxes(
            predictor, view[images], threshold=MIN_THRESHOLD, max_detections=None, flip=flip
        )

    if may_flip and context.validation is None:
        predicted = detect_flipped_if_invariant(true, detect_subset)
    else:
        predicted = detect_subset(slice(None), False)
    detector.score_threshold_ = choose_threshold(true, predicted)
    assert detector.training_scale_ is not None
    recall = compute_recall(true, predicted, detector.score_threshold_)
    detector.training_scale_["recall"] = recall
    if context.validation is None:
        check_agreement(detector, recall)
