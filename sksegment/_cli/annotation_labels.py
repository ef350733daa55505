"""Load annotation files, for the task that their shapes imply."""

import json
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from sksegment import datasets
from sksegment._cli.detected_dataset import DetectedDataset
from sksegment._cli.label_request import LabelRequest
from sksegment._cli.outline_labels import load_outline_labels
from sksegment._cli.task_ambiguity import (
    check_not_quadrilaterals,
    is_box_outline,
)
from sksegment._utils.types import FilesLike


def load_voc_labels(request: LabelRequest, images: FilesLike, labels: FilesLike) -> DetectedDataset:
    boxes: Any = datasets.load_voc(labels, images, pair_by=request.pair_by)
    return request.build_dataset(boxes, "boxes", "Pascal VOC boxes", "VOC has only boxes")


def load_json_labels(
    request: LabelRequest, images: FilesLike, files: list[Path]
) -> DetectedDataset:
    first = _read_json(files[0])
    if _list_label_studio_results(first):
        return _load_label_studio(request, images, files)
    if not isinstance(first, dict):
        raise ValueError(
            f"{files[0]} is not a COCO, LabelMe or GeoJSON file, or an annotated Label Studio "
            "export. From Label Studio, export JSON and not JSON-MIN."
        )
    if "features" in first:
        return load_outline_labels(request, images, files)
    if "shapes" in first:
        return _load_labelme(request, images, files)
    request.check_no_pair_by("a COCO file, which names its images")
    if len(files) > 1:
        raise ValueError(f"Give one COCO file as the labels, such as {files[0]}.")
    outlines = [entry.get("segmentation") for entry in _list_json_objects(first, "annotations")]
    default, reason = "instances", "every object has an outline"
    if not all(outlines) or all(map(is_box_outline, outlines)):
        default, reason = "boxes", "some or all objects have only a box"
    target = request.choose_target(default)
    dataset: Any = datasets.load_coco(
        files[0], images, target=target, **_get_name_options(request, target)
    )
    return request.build_annotated_dataset(dataset, target, f"COCO {target}", reason)


def _get_name_options(request: LabelRequest, target: str) -> dict[str, Any]:
    names = request.class_names
    options: dict[str, Any] = {"target_names": names} if names and target == "masks" else {}
    return options | {"multilabel": request.multilabel}


def _list_label_studio_results(content: object) -> list[dict[str, Any]]:
    """Return the regions of a list of tasks, of one task, or of one annotation."""
    return [
        result
        for task in (content if isinstance(content, list) else [content])
        for annotation in [task, *_list_json_objects(task, "annotations")]
        for result in _list_json_objects(annotation, "result")
    ]


def _load_label_studio(
    request: LabelRequest, images: FilesLike, files: list[Path]
) -> DetectedDataset:
    request.check_no_pair_by("a Label Studio export, which names its images")
    types = {
        str(result.get("type")).removesuffix("labels")
        for path in files
        for result in _list_label_studio_results(_read_json(path))
    }
    default, reason = "masks", "regions label areas unless --task is instances or boxes"
    if types & {"rectangle", "polygon", "brush", "ellipse"} == {"rectangle"}:
        default, reason = "boxes", "every region is a rectangle"
    target = request.choose_target(default)
    user = request.annotator
    annotator = int(user) if user and user.isdecimal() else user
    dataset: Any = datasets.load_label_studio(
        files, images, target=target, annotator=annotator, **_get_name_options(request, target)
    )
    return request.build_annotated_dataset(dataset, target, f"Label Studio {target}", reason)


def _load_labelme(request: LabelRequest, images: FilesLike, files: list[Path]) -> DetectedDataset:
    shapes = [shape for path in files for shape in _list_json_objects(_read_json(path), "shapes")]
    default, reason = "masks", "polygons label areas unless --task is instances or boxes"
    if all(shape.get("shape_type") == "rectangle" for shape in shapes):
        default, reason = "boxes", "every shape is a rectangle"
    target = request.choose_target(default)
    # The model keeps these names, so that a test set gets the same class indices.
    shape_labels = sorted({str(shape.get("label")).strip() for shape in shapes})
    names: dict[str, Any] = {"target_names": shape_labels} | _get_name_options(request, target)
    dataset: Any = datasets.load_labelme(
        files, images, target=target, pair_by=request.pair_by, **names
    )
    return request.build_annotated_dataset(dataset, target, f"LabelMe {target}", reason)


def load_yolo_labels(
    request: LabelRequest, labels: FilesLike, images: FilesLike | None
) -> DetectedDataset:
    split = (request.split or request.default_splits[0]) if images is None else None
    load: Any = partial(
        datasets.load_yolo,
        labels,
        images,
        split=split,
        keypoints=request.options.keypoints,
        pair_by=request.pair_by,
    )
    default, reason = "boxes", "some or all rows have only a box"
    if request.options.task is None:
        polygons = []
        # The loader raises for a row without a polygon. Any other error is raised again below.
        with warnings.catch_warnings(action="ignore"), suppress(ValueError):
            polygons = [
                region.polygons[0].ravel().tolist()
                for entry in load(target="instances").target.items
                for _, region in entry["instances"].regions
            ]
        if not all(is_box_outline([polygon]) for polygon in polygons):
            check_not_quadrilaterals(polygons, str(labels))
            default, reason = "instances", "every row is a polygon"
    target = request.choose_target(default)
    dataset = load(target=target, multilabel=request.multilabel)
    description = f"YOLO {target}" + (f" of the split {split!r}" if split else "")
    return request.build_annotated_dataset(dataset, target, description, reason, keypoints=True)


def _read_json(path: Path) -> object:
    """Read a JSON file to detect its format. Its loader validates the content."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"Cannot read {path} as JSON: {error}") from error


def _list_json_objects(content: object, key: str) -> list[dict[str, Any]]:
    entries = content.get(key) if isinstance(content, dict) else None
    if not isinstance(entries, list):
        return []
    return [entry for entry in entries if isinstance(entry, dict)]
