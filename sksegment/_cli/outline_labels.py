"""Load one file of outlines per image: ImageJ ROIs, QuPath GeoJSON or GIS files."""

import re
from pathlib import Path
from typing import Any

from sksegment import datasets
from sksegment._cli.detected_dataset import DetectedDataset
from sksegment._cli.label_request import LabelRequest
from sksegment._cli.scene_labels import load_scene_labels
from sksegment._utils.types import FilesLike
from sksegment.datasets._shape_files import is_roi_file

#: Up to QuPath 0.2, the type is in the id, as in "PathCellObject".
_QUPATH_OBJECT_TYPE = re.compile(rb'"object_?type"\s*:\s*"(\w+)"|"path(\w+)object"')


def _read_qupath_types(path: Path) -> set[bytes]:
    """Return the types of a QuPath export's objects. Other files have none."""
    if not path.suffix.lower().endswith("json"):
        return set()
    return set(map(b"".join, _QUPATH_OBJECT_TYPE.findall(path.read_bytes().lower())))


def load_outline_labels(
    request: LabelRequest, images: FilesLike, files: list[Path]
) -> DetectedDataset:
    description = "one vector file per image"
    default, reason = "masks", "shapes label areas unless --task is instances"
    if is_roi_file(files[0]):
        description = "ImageJ ROIs"
        default, reason = "instances", "each ROI is one object"
    elif object_types := set().union(*map(_read_qupath_types, files)):
        description = "QuPath objects"
        if object_types & {b"detection", b"cell"}:
            default, reason = "instances", "QuPath's detections are objects"
        elif request.options.task is None and not request.multilabel:
            raise ValueError(
                f"The task is ambiguous: {files[0]} has QuPath annotations. If each is one object, "
                "add --task instances. If they label areas by class, add --task masks."
            )
    elif len(files) == 1 or request.user_options.task == "scene":
        return load_scene_labels(request, images, files)
    options: dict[str, Any] = {"field": request.options.field, "pair_by": request.pair_by}
    if request.choose_target(default) == "instances":
        dataset = datasets.load_instance_folder(images, files, **options)
        return request.build_dataset(dataset, "instances", description, reason, field=True)
    if request.multilabel:
        options |= {"multilabel": True, "classes": request.class_names}
    elif request.class_names:
        options["classes"] = {name: label for label, name in enumerate(request.class_names)}
    dataset = datasets.load_segmentation_folder(images, files, **options)
    return request.build_annotated_dataset(dataset, "masks", description, reason, field=True)
