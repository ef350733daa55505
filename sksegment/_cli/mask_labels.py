"""Load label images and label volumes, as classes or as instances."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sksegment import datasets
from sksegment._cli.detected_dataset import DetectedDataset
from sksegment._cli.label_request import LabelRequest
from sksegment._cli.paths import list_subdirectories
from sksegment._cli.task_ambiguity import (
    may_be_instance_ids,
)
from sksegment._io.listing import list_candidates
from sksegment._targets.labels import InstanceIdsError, MultilabelRequiredError
from sksegment._targets.mask_validation import check_not_instance_ids
from sksegment._targets.masks import compute_label_histogram
from sksegment._utils.paths import is_path
from sksegment._utils.types import FilesLike
from sksegment.datasets._pairing import get_stem

_INSTANCE_HINT = "If each value or file is one object, add --task instances."


def _get_loader_options(request: LabelRequest) -> dict[str, Any]:
    return {
        "ignore_index": request.options.ignore_index,
        "pair_by": request.pair_by,
        "multilabel": request.multilabel,
        "absent_classes": request.options.absent_classes if request.multilabel else None,
    }


def _find_class_directories(images: FilesLike, labels: FilesLike) -> dict[str, Path]:
    """Return the subdirectories of `labels` by name, if each holds masks of the same images."""
    if not is_path(labels) or not is_path(images) or images == labels:
        return {}
    directories = list_subdirectories(Path(labels).expanduser())
    if len(directories) < 2:
        return {}
    # Sequences and cases repeat their file names too, but then so do the images.
    image_stems = Counter(map(get_stem, list_candidates(images)))
    if max(image_stems.values(), default=0) != 1:
        return {}
    stems = [{get_stem(path) for path in directory.iterdir()} for directory in directories]
    counts = Counter(stem for names in stems for stem in names if stem in image_stems)
    if max(counts.values(), default=0) < 2:
        return {}
    return {directory.name: directory for directory in directories}


def _resolve_masks(
    request: LabelRequest, images: FilesLike, labels: FilesLike
) -> FilesLike | Mapping[str, FilesLike]:
    """Return a dict if `labels` has one directory for each class, which is multilabel data."""
    directories = {} if request.options.merge else _find_class_directories(images, labels)
    if directories and request.may_be_multilabel:
        raise MultilabelRequiredError(
            f"{labels} has one directory for each class. Pass multilabel=True."
        )
    return directories or labels


def load_volume_labels(
    request: LabelRequest, images: FilesLike, labels: FilesLike
) -> DetectedDataset:
    def load_classes() -> DetectedDataset:
        dataset = datasets.load_volume_folder(
            images, _resolve_masks(request, images, labels), **_get_loader_options(request)
        )
        reason = "the files have three spatial axes"
        return request.build_dataset(dataset, "volumes", "label volumes", reason, ignore_index=True)

    def load_instances() -> DetectedDataset:
        dataset = datasets.load_volume_folder(
            images, labels, target="instances", pair_by=request.pair_by
        )
        reason = "the label volumes number their objects"
        return request.build_dataset(dataset, "instances", "volumes of instance ids", reason)

    return _load_classes_or_instances(request, load_classes, load_instances)


def load_mask_labels(
    request: LabelRequest, images: FilesLike, labels: FilesLike
) -> DetectedDataset:
    def load_classes() -> DetectedDataset:
        dataset = datasets.load_segmentation_folder(
            images,
            _resolve_masks(request, images, labels),
            merge=request.options.merge,
            **_get_loader_options(request),
        )
        reason = "each value of the label images is a class"
        return request.build_dataset(
            dataset, "masks", "masks", reason, ignore_index=True, merge=True
        )

    def load_instances() -> DetectedDataset:
        dataset = datasets.load_instance_folder(images, labels, pair_by=request.pair_by)
        reason = "the label images number their objects"
        return request.build_dataset(dataset, "instances", "images of instance ids", reason)

    return _load_classes_or_instances(request, load_classes, load_instances)


def load_model_labels(
    request: LabelRequest, images: FilesLike, labels: FilesLike
) -> DetectedDataset:
    dataset = datasets.load_instance_folder(images, labels, pair_by=request.pair_by)
    description = f"images of instance ids ({dataset.model_labelled.sum()} model-labelled)"
    return request.build_dataset(dataset, "instances", description, "sksegment label wrote them")


def _load_classes_or_instances(
    request: LabelRequest,
    load_classes: Callable[[], DetectedDataset],
    load_instances: Callable[[], DetectedDataset],
) -> DetectedDataset:
    if request.options.task == "instances":
        return load_instances()
    is_undeclared = request.options.task is None and not request.multilabel
    may_be_instances = is_undeclared and request.options.ignore_index == "auto"
    try:
        return check_classes(request, load_classes())
    except InstanceIdsError:
        if not may_be_instances:
            raise
        return load_instances()
    except ValueError as error:
        if not may_be_instances or "--task" in str(error):
            raise
        try:
            load_instances()
        except ValueError:
            raise error from None
        raise ValueError(f"{error} {_INSTANCE_HINT}") from error


def check_classes(request: LabelRequest, detected: DetectedDataset) -> DetectedDataset:
    """Raise ValueError if the values may be instance ids, and no option says otherwise."""
    masks = detected.dataset.target
    if request.estimator is not None or masks.schema.names or masks.schema.multilabel:
        return detected
    histogram = compute_label_histogram(masks)
    try:
        check_not_instance_ids(masks, histogram)
    except InstanceIdsError:
        if request.options.task is not None:
            return replace(detected, declares_classes=True)
        if detected.task in ("masks", "volumes") and request.options.ignore_index == "auto":
            raise
    else:
        if request.options.task is not None or not may_be_instance_ids(masks, histogram):
            return detected
    raise ValueError(
        f"The task is ambiguous: the label images, such as {masks.format_sample(0)}, have "
        f"{len(histogram.values)} values, and nearly every value is one connected region. "
        f"{_INSTANCE_HINT} If each value is a class, add --task {detected.task}."
    )
