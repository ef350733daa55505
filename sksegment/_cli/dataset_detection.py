"""Detect the label format of the paths on a command line, and call its loader."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from sksegment import datasets
from sksegment._cli.annotation_labels import load_json_labels, load_voc_labels, load_yolo_labels
from sksegment._cli.anomaly_labels import find_good_directory, load_anomaly_labels
from sksegment._cli.dataset_roots import find_layout
from sksegment._cli.detected_dataset import MAX_STROKE_FRACTION, DetectedDataset
from sksegment._cli.label_files import ANNOTATION_SUFFIXES, has_own_labels
from sksegment._cli.label_options import LabelOptions
from sksegment._cli.label_request import LabelRequest
from sksegment._cli.mask_labels import load_mask_labels, load_model_labels, load_volume_labels
from sksegment._cli.models import get_spatial_axes
from sksegment._cli.outline_labels import load_outline_labels
from sksegment._cli.paths import is_other_format, unwrap_single_path
from sksegment._cli.scene_labels import is_scene, load_scene_labels
from sksegment._io.frames.opening import is_video
from sksegment._io.listing import list_candidates
from sksegment._targets.labels import MultilabelRequiredError
from sksegment._utils.paths import is_path
from sksegment._utils.types import FilesLike
from sksegment.datasets._model_labels import has_records
from sksegment.datasets._shape_files import find_shape_files
from sksegment.datasets._volume_detection import (
    is_volume_dataset,
    list_files_if_any,
    list_images_if_any,
)
from sksegment.datasets._yolo_config import is_yaml

#: The loaders' parameters, as their errors spell them, and the options that set them.
_OPTION_NAMES = {
    r'pair_by="(\w+)"': r"--pair-by \1",
    r"\bpair_by\b": "--pair-by",
    r"\bmultilabel=True": "--multilabel",
    r'\babsent_classes="(\w+)"': r"--absent-classes \1",
    r"\bmerge=True": "--merge",
    r"\bkeypoints=True": "--keypoints",
    r"\bkeypoints=False": "--no-keypoints",
    r'\btarget="(\w+)"': r"--task \1",
}


def _rename_parameters(message: str) -> str:
    for pattern, option in _OPTION_NAMES.items():
        message = re.sub(pattern, option, message)
    return message


def load_dataset(paths: list[str], request: LabelRequest) -> DetectedDataset:
    try:
        detected = _load_any_mask_type(paths, request)
    except ValueError as error:
        raise ValueError(_rename_parameters(str(error))) from error
    for name, value in request.user_options.to_dict().items():
        if name not in detected.options.to_dict():
            argument = LabelOptions(**{name: value}).format_arguments()
            raise ValueError(f"{argument} does not apply to {detected.description}. Omit it.")
    if request.annotator is not None and not detected.description.startswith("Label Studio"):
        raise ValueError(f"--annotator does not apply to {detected.description}. Omit it.")
    if detected.options.multilabel is True:
        reason = f"{detected.task_reason}, and classes may overlap (--multilabel)"
        return replace(detected, task_reason=reason)
    needs_value = request.user_options.task == "strokes" and request.options.ignore_index == "auto"
    if needs_value and (value := detected.find_unpainted_value()) >= 0:
        user_options = replace(request.user_options, ignore_index=value)
        return load_dataset(paths, replace(request, user_options=user_options))
    if request.options.ignore_index != "auto":
        detected = replace(detected, declares_classes=True)
    if request.options.task is None and detected.task == "masks":
        fraction = detected.labelled_fraction
        if fraction < MAX_STROKE_FRACTION:
            return detected.with_task("strokes", f"{1 - fraction:.1%} of pixels are unlabelled")
    return detected


def _requires_multilabel(error: BaseException | None) -> bool:
    """The error of a sample is the cause of one that names the sample."""
    if error is None:
        return False
    return isinstance(error, MultilabelRequiredError) or _requires_multilabel(error.__cause__)


def _load_any_mask_type(paths: list[str], request: LabelRequest) -> DetectedDataset:
    """Load the labels, as multilabel masks if a loader finds that they require it."""
    if request.may_be_multilabel and request.options.absent_classes is not None:
        request = request.with_multilabel()
    try:
        return _load_paths(paths, request)
    except ValueError as error:
        if not request.may_be_multilabel or not _requires_multilabel(error):
            raise
    return _load_paths(paths, request.with_multilabel())


def _load_paths(paths: list[str], request: LabelRequest) -> DetectedDataset:
    if request.options.task == "anomalies" or find_good_directory(paths, request):
        return load_anomaly_labels(paths, request, _load_paths)
    *image_paths, last_path = paths
    if not image_paths:
        return _load_root(Path(last_path).expanduser(), request)
    if request.options.task == "classes":
        raise ValueError("To classify images, give only a directory of class directories.")
    if is_yaml(Path(last_path)):
        raise ValueError("A data.yaml names its images. Give it alone, with --split if needed.")
    if request.split is not None:
        raise ValueError("--split selects a part of one DATASET. Omit it with IMAGES and LABELS.")
    return _load_labels(request, unwrap_single_path(image_paths), last_path)


def _load_root(root: Path, request: LabelRequest) -> DetectedDataset:
    if request.options.task != "classes" and (is_yaml(root) or (root / "data.yaml").is_file()):
        return load_yolo_labels(request, root, None)
    layout = find_layout(root, request)
    if layout.is_ordered and request.pair_by == "auto":
        request = replace(request, pair_by="order")
    if layout.labels is not None:
        detected = _load_labels(request, layout.images, layout.labels)
    else:
        request.check_no_pair_by("one directory per class")
        dataset: Any = datasets.load_image_folder(layout.directory)
        reason = "the only argument is a directory of image directories"
        detected = request.build_dataset(dataset, "classes", "one directory per class", reason)
    return replace(detected, description=detected.description + layout.description)


def _is_volume_dataset(request: LabelRequest, images: FilesLike, labels: FilesLike) -> bool:
    task = request.options.task
    if task == "volumes" or (
        request.estimator is not None and get_spatial_axes(request.estimator) == 3
    ):
        return True
    if task is None:
        return is_volume_dataset(images, labels, is_video)
    if task == "instances" and request.estimator is None:
        return is_volume_dataset(images, labels)
    # For a 2-D task or model, the pages of a label stack are frames.
    return is_volume_dataset(images, labels, lambda path: True)


def _load_labels(request: LabelRequest, images: FilesLike, labels: FilesLike) -> DetectedDataset:
    if _is_volume_dataset(request, images, labels):
        return load_volume_labels(request, images, labels)
    image_files = list_images_if_any(images)
    if outline_files := find_shape_files(labels, image_files, None):
        return load_outline_labels(request, images, outline_files)
    label_images = list_images_if_any(labels)
    if request.options.task != "boxes" and has_records(label_images):
        return load_model_labels(request, images, labels)
    files = defaultdict(list)
    for path in list_files_if_any(labels, ANNOTATION_SUFFIXES):
        files[path.suffix.lower()].append(path)
    # Beside mask files, text, JSON and XML files are metadata and not annotations.
    masks = set(label_images) - set(image_files)
    if not masks and not (files and has_own_labels(label_images)):
        if files[".xml"]:
            return load_voc_labels(request, images, labels)
        if files[".json"]:
            return load_json_labels(request, images, files[".json"])
        if len(files[".txt"]) > (1 if label_images else 0):
            return load_yolo_labels(request, labels, images)
    if not label_images and is_path(labels) and is_other_format(labels):
        return load_scene_labels(request, images, [Path(labels).expanduser()])
    if not label_images and not list_candidates(labels):
        raise FileNotFoundError(f"Found no masks, annotations or volumes in {labels}.")
    if label_images and is_scene(request, images, label_images):
        return load_scene_labels(request, images, label_images)
    return load_mask_labels(request, images, labels)
