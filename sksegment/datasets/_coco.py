"""Loader for COCO JSON."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sksegment._io.files import read_header
from sksegment._io.listing import list_files
from sksegment._targets.box_overlap import compute_paired_iou
from sksegment._targets.categories import CategoryIds
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.params import check_param, fill_docstring
from sksegment._utils.paths import PathLike
from sksegment._utils.types import FilesLike, Label, Size
from sksegment.datasets import _annotations, _parsing
from sksegment.datasets._annotations import RESERVED_LABELS, AnnotatedImage, Shape
from sksegment.datasets._bunch import DOCS, Dataset
from sksegment.datasets._image_names import resolve_image_names
from sksegment.datasets._pairing import warn_skipped, warn_unpaired
from sksegment.datasets._parsing import JSONObject
from sksegment.datasets._regions import Region, decode_runs

#: The key under which a category stores an integer label, which replaces its name.
INTEGER_LABEL_KEY = "label"
#: Hand-drawn boxes overlap their segmentation more than this; stale or misordered ones do not.
_MIN_BOUNDS_IOU = 0.7


class CocoImagePath(str):
    """An image's path with the ids of its COCO file, which predictions for it must repeat."""

    image_id: int | str
    category_ids: CategoryIds


def _parse_categories(categories: list[JSONObject]) -> dict[str, Label]:
    """Return the label of each id, sorted by id. The keys are strings, as tools mix 1 and "1"."""
    classes = [category for category in categories if category["name"] not in RESERVED_LABELS]
    has_integer_labels = all(isinstance(entry.get(INTEGER_LABEL_KEY), int) for entry in classes)
    labels: dict[str, Label] = {}
    for category in sorted(categories, key=lambda category: category["id"]):
        label: Label = _parsing.parse_class_name(category["name"])
        if has_integer_labels:
            label = category.get(INTEGER_LABEL_KEY, label)
        if labels.setdefault(str(category["id"]), label) != label:
            raise ValueError(f"several categories have the id {category['id']}. Make ids unique.")
    return labels


def _parse_category_ids(content: JSONObject, labels: dict[str, Label]) -> CategoryIds:
    """Return the id of each class name. Of several, as in Roboflow's files, one in use wins."""
    if not all(category_id.isdecimal() for category_id in labels):
        return {}
    used_ids = {str(annotation["category_id"]) for annotation in content.get("annotations") or []}
    category_ids: CategoryIds = {}
    for category_id, label in labels.items():
        is_class_name = isinstance(label, str) and label not in RESERVED_LABELS
        if is_class_name and (label not in category_ids or category_id in used_ids):
            category_ids[label] = int(category_id)
    return category_ids


def _group_annotations(content: JSONObject) -> list[list[JSONObject]]:
    by_image_id: dict[str, list[JSONObject]] = {str(entry["id"]): [] for entry in content["images"]}
    if len(by_image_id) < len(content["images"]):
        raise ValueError("several images have the same id. Make ids unique.")
    for annotation in content.get("annotations") or []:
        if (image_id := str(annotation["image_id"])) not in by_image_id:
            raise ValueError(f'an annotation has the image_id {image_id}, which "images" lacks.')
        by_image_id[image_id].append(annotation)
    return list(by_image_id.values())


def _resolve_images(content: JSONObject, files: list[Path]) -> list[Path | None]:
    names = [entry["file_name"] for entry in content["images"]]
    paths = resolve_image_names(names, files)
    seen: set[Path] = set()
    for path in filter(None, paths):
        if path in seen:
            raise ValueError(f"several of its images resolve to {path}. List each image once.")
        seen.add(path)
    if not seen:
        raise ValueError(f"none of its images, such as {names[:1]}, is in `images`.")
    warn_unpaired([name for name, path in zip(names, paths) if path is None])
    return paths


def _parse_segmentation(annotation: JSONObject, size: Size) -> Region | None:
    segmentation = annotation.get("segmentation")
    if not segmentation:
        return None
    if isinstance(segmentation, str):
        raise ValueError('"segmentation" is a string; expected a dict of "size" and "counts"')
    if isinstance(segmentation, dict):
        if tuple(segmentation["size"]) != size:
            raise ValueError(f"the run lengths have size {segmentation['size']}; expected {size}")
        return Region(size, runs=decode_runs(segmentation["counts"], size))
    parts = [np.array(part, np.float64) for part in segmentation]
    # A single polygon may lack the outer list: it is then x, y, x, y, ... or a list of pairs.
    if all(part.shape in ((), (2,)) for part in parts):
        parts = [np.array(parts)]
    if any(part.size % 2 for part in parts):
        raise ValueError("a polygon has an odd number of coordinates")
    polygons = [part.reshape(-1, 2) for part in parts if part.size >= 6]
    if polygons and min(size) > 2 and 0 < max(map(np.max, polygons)) <= 1:
        raise ValueError("the polygon is normalised to 0..1; expected pixel coordinates")
    return Region(size, polygons)


def _find_segmentation_bounds(annotation: JSONObject, size: Size) -> np.ndarray | None:
    """Return the bounds of the segmentation, or None if it is a stub, as in many detection sets."""
    try:
        region = _parse_segmentation(annotation, size)
    except (KeyError, TypeError, ValueError):
        return None
    if region is None or region.is_empty:
        return None
    bounds = region.compute_bounds()
    return bounds if (bounds[2:] - bounds[:2] >= 1).all() else None


def _get_attribute(annotation: JSONObject, key: str) -> Any:
    attributes = annotation.get("attributes")
    return attributes.get(key) if isinstance(attributes, dict) else None


def _parse_bbox(annotation: JSONObject) -> np.ndarray:
    values = np.array(annotation["bbox"], np.float64)
    if values.shape == (5,):
        raise ValueError(
            '"bbox" has five values, like a rotated box, whose convention differs between tools. '
            'Store its four corners as "segmentation"'
        )
    if values.shape != (4,):
        raise ValueError(f'"bbox" is {annotation["bbox"]}; expected [x, y, width, height]')
    box = _parsing.check_corners(np.append(values[:2], values[:2] + values[2:]))
    return _parsing.bound_rotated_box(box, float(_get_attribute(annotation, "rotation") or 0))


class _AnnotationParser:
    """Converts the annotations of one file to shapes, and records those it corrects or skips."""

    def __init__(self, path: PathLike, content: JSONObject, target_type: str, crowds: str) -> None:
        self.path = path
        self.labels = _parse_categories(content["categories"])
        self.category_ids = _parse_category_ids(content, self.labels)
        self.target_type = target_type
        self.crowds = crowds
        self.corrected_names: list[str] = []
        self.skipped_names: list[str] = []

    def parse_image(self, entry: JSONObject, path: Path, items: list[JSONObject]) -> AnnotatedImage:
        size = read_header(path).size
        _parsing.check_declared_size(path, size, entry.get("height"), entry.get("width"))
        shapes = []
        for index, annotation in enumerate(items, 1):
            name = f"annotation {annotation.get('id', index)} of {entry['file_name']}"
            with _parsing.wrap_object_errors(name):
                shape = self._parse_shape(annotation, size, name)
            if shape.region and shape.region.is_empty:
                self.skipped_names.append(name)
            else:
                shapes.append(shape)
        source = CocoImagePath(path)
        source.image_id = entry["id"]
        source.category_ids = self.category_ids
        return AnnotatedImage(source, self.path, size, shapes)

    def _parse_shape(self, annotation: JSONObject, size: Size, name: str) -> Shape:
        if (category_id := str(annotation["category_id"])) not in self.labels:
            raise ValueError(f'the category_id {category_id} is not in "categories"')
        is_crowd = _parsing.parse_flag(annotation.get("iscrowd")) and self.crowds != "objects"
        shape = Shape(self.labels[category_id], columns={"iscrowd": is_crowd})
        if (difficult := _get_attribute(annotation, "difficult")) is not None:
            shape.columns["difficult"] = _parsing.parse_flag(difficult)
        if annotation.get("score") is not None:
            shape.columns["scores"] = _parsing.parse_score(annotation["score"])
        if self.target_type == "boxes":
            shape.box = self._select_box(annotation, size, name)
            return shape
        shape.region = _parse_segmentation(annotation, size)
        if shape.region is None:
            raise ValueError('"segmentation" is missing, so only target="boxes" is possible')
        return shape

    def _select_box(self, annotation: JSONObject, size: Size, name: str) -> np.ndarray:
        """Return the "bbox", or the segmentation's bounds if it is invalid or contradicts them."""
        bounds = _find_segmentation_bounds(annotation, size)
        if bounds is None:
            return _parse_bbox(annotation)
        try:
            box = _parse_bbox(annotation)
        except (KeyError, ValueError):
            return bounds
        if compute_paired_iou(box, bounds) >= _MIN_BOUNDS_IOU:
            return box
        self.corrected_names.append(name)
        return bounds


def _check_not_crowd_only(images: list[AnnotatedImage]) -> None:
    shapes = _annotations.iter_shapes(images)
    object_labels = {shape.label for shape in shapes if not shape.columns["iscrowd"]}
    if crowd_labels := sorted(set(_annotations.list_used_labels(images)) - object_labels):
        raise ValueError(
            f'every object of {format_truncated_list(crowd_labels)} has "iscrowd" set, as CVAT '
            'does for brush masks, and would be unlabelled. Pass crowds="objects" to train on '
            'them, or crowds="ignore" to leave them unlabelled.'
        )


@fill_docstring(DOCS)
def load_coco(
    annotations: PathLike,
    images: FilesLike,
    *,
    target: str = "boxes",
    target_names: Sequence[str] | None = None,
    crowds: str = "auto",
    multilabel: bool = False,
    return_X_y: bool = False,
) -> Dataset:
    """Load COCO JSON as boxes, or its polygons and run lengths as masks or instances.

    Boxes and instances have the category names as labels. Small objects occlude large ones.

    Parameters
    ----------
    annotations : str or path
        The JSON file.
    {images}
    target : {"boxes", "masks", "instances"}, default="boxes"
        The type of target.
    target_names : list of str, default=None
        The classes, which masks number from 1. By default, the file's categories in order of id.
    crowds : {"auto", "ignore", "objects"}, default="auto"
        How to treat "iscrowd". "ignore" flags such boxes, which excludes them from training and
        scoring, and makes such instances unlabelled. "auto" does the same, but rejects instances of
        a class that has only crowds. "objects" treats them as ordinary objects, which suits CVAT's
        brush masks. Masks always draw them as their class.
    {multilabel}
    {return_X_y}

    {annotated_dataset}

    Examples
    --------
    >>> import json, pathlib, tempfile
    >>> from PIL import Image
    >>> from sksegment.datasets import load_coco
    >>> content = {
    ...     "images": [{"id": 1, "file_name": "a.png"}],
    ...     "categories": [{"id": 7, "name": "cell"}],
    ...     "annotations": [{"image_id": 1, "category_id": 7, "bbox": [1, 2, 3, 4]}],
    ... }
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     Image.new("RGB", (8, 8)).save(f"{directory}/a.png")
    ...     _ = pathlib.Path(directory, "a.json").write_text(json.dumps(content))
    ...     load_coco(f"{directory}/a.json", directory).target[0]["boxes"].tolist()
    [[1.0, 2.0, 4.0, 6.0]]
    """
    check_param("target", target, *_annotations.TARGET_TYPES)
    check_param("crowds", crowds, "auto", "ignore", "objects")
    files = list_files(images)
    with _parsing.wrap_file_errors(annotations, "COCO JSON"):
        content = _parsing.read_json(annotations)
        if not isinstance(content, dict):
            raise ValueError('expected a dict of "images", "annotations" and "categories".')
        parser = _AnnotationParser(annotations, content, target, crowds)
        rows = zip(content["images"], _resolve_images(content, files), _group_annotations(content))
        samples = [parser.parse_image(entry, path, items) for entry, path, items in rows if path]
        if target == "instances" and crowds == "auto":
            _check_not_crowd_only(samples)
    warn_skipped("empty segmentation(s)", parser.skipped_names)
    if parser.corrected_names:
        warnings.warn(
            f"Replaced {len(parser.corrected_names)} box(es) with the bounds of the segmentation, "
            f"which they do not match: {format_truncated_list(parser.corrected_names)}.",
            stacklevel=2,
        )
    names = list(dict.fromkeys(parser.labels.values())) if target_names is None else target_names
    return _annotations.build_dataset(
        samples,
        target,
        names,
        return_X_y,
        required_column="iscrowd",
        category_ids=parser.category_ids,
        multilabel=multilabel,
    )
