"""Loader for Label Studio's JSON export."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

from sksegment._io.files import IMAGE_SUFFIXES, read_header
from sksegment._io.listing import list_files
from sksegment._utils.params import check_param, fill_docstring
from sksegment._utils.types import FilesLike
from sksegment.datasets import _annotations, _parsing
from sksegment.datasets._annotations import AnnotatedImage
from sksegment.datasets._bunch import DOCS, Dataset
from sksegment.datasets._image_names import resolve_image_names
from sksegment.datasets._label_studio_regions import parse_shapes
from sksegment.datasets._pairing import warn_skipped, warn_unpaired
from sksegment.datasets._parsing import JSONObject

_FORMAT_NAME = "Label Studio JSON"
#: Label Studio prepends a random id to the name of an uploaded file.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def is_label_studio_export(content: object) -> bool:
    """Return whether parsed JSON is a list of Label Studio's tasks."""
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, dict) and "data" in first and "annotations" in first


def _read_tasks(path: Path) -> list[JSONObject]:
    content = _parsing.read_json(path)
    if isinstance(content, dict) and "task" in content:  # one annotation, in a target storage
        return [content["task"] | {"annotations": [content]}]
    tasks = [content] if isinstance(content, dict) else content
    if not is_label_studio_export(tasks):
        raise ValueError(
            'expected a list of tasks with "data" and "annotations". Export the project as JSON, '
            "not JSON-MIN."
        )
    return tasks


def _parse_url(url: str) -> str:
    if "://" not in url and not url.startswith("/data/"):
        return url
    parts = urlsplit(url)
    return parse_qs(parts.query).get("d", [unquote(parts.path)])[0]  # local storage uses ?d=


def _get_image_name(task: JSONObject) -> str:
    names = {key: _parse_url(url) for key, url in task["data"].items() if isinstance(url, str)}
    if "image" in names:
        return names["image"]
    images = [name for name in names.values() if Path(name).suffix.lower() in IMAGE_SUFFIXES]
    if len(images) != 1:
        raise ValueError(f"task {task.get('id')} names {len(images)} image files; expected one.")
    return images[0]


def _resolve_images(names: list[str], images: list[Path]) -> list[Path | None]:
    """Match each name as it is, or else as that of the file before it was uploaded."""
    matches = resolve_image_names(names, images)
    # An upload replaces spaces with underscores, and drops other punctuation.
    uploads = defaultdict(list)
    for image in images:
        uploads[re.sub(r"[^-\w.]", "", image.name.strip().replace(" ", "_"))].append(image)
    for index, name in enumerate(names):
        file_name = PurePosixPath(name).name
        if matches[index] is None and _UPLOAD_PREFIX.match(file_name):
            candidates = uploads[_UPLOAD_PREFIX.sub("", file_name)]
            if len(candidates) > 1:
                raise ValueError(
                    f"The upload {name!r} matches both {candidates[0]} and {candidates[1]}. Pass "
                    "Label Studio's media/upload directory as `images`."
                )
            matches[index] = next(iter(candidates), None)
    return matches


def _get_annotator_names(annotation: JSONObject) -> list[object]:
    """Return the user's id, and the email address if the export has it."""
    user = annotation.get("completed_by")
    return [user.get("id"), user.get("email")] if isinstance(user, dict) else [user]


def _select_annotation(
    annotations: list[JSONObject], annotator: int | str | None, image: Path
) -> JSONObject | None:
    candidates = [entry for entry in annotations if not entry.get("was_cancelled")]
    if annotator is not None:
        candidates = [
            entry for entry in candidates if str(annotator) in map(str, _get_annotator_names(entry))
        ]
    candidates = [entry for entry in candidates if entry.get("ground_truth")] or candidates
    users = sorted({str(_get_annotator_names(entry)[0]) for entry in candidates})
    if len(users) > 1:
        raise ValueError(
            f"{image} was annotated by the users {', '.join(users)}. Pass one of them as "
            "`annotator`, or mark one annotation as the ground truth."
        )
    return max(reversed(candidates), key=lambda entry: entry.get("updated_at") or "", default=None)


def _read_annotations(
    paths: list[Path], images: list[Path], annotator: int | str | None
) -> list[AnnotatedImage]:
    tasks = []
    for path in paths:
        with _parsing.wrap_file_errors(path, _FORMAT_NAME):
            tasks += [(path, _get_image_name(task), task) for task in _read_tasks(path)]
    names = [name for _, name, _ in tasks]
    matches = _resolve_images(names, images)
    if not any(matches):
        raise FileNotFoundError(
            f"No image that {paths[0]} names, such as {names[0]!r}, is among `images`, such as "
            f"{images[0]}."
        )
    annotations: dict[Path, list[JSONObject]] = defaultdict(list)
    annotation_paths: dict[Path, tuple[Path, str]] = {}
    for image, (path, name, task) in zip(matches, tasks):
        if image is None:
            continue
        _, first_name = annotation_paths.setdefault(image, (path, name))
        if name != first_name:
            raise ValueError(
                f"Both {first_name!r} and {name!r} in {path} match {image}. Remove one task, or "
                "pass Label Studio's media/upload directory as `images`."
            )
        annotations[image] += task.get("annotations") or []
    samples = []
    skipped = []
    for image in filter(annotations.__contains__, images):
        path, _ = annotation_paths[image]
        size = read_header(image).size
        with _parsing.wrap_file_errors(path, _FORMAT_NAME):
            annotation = _select_annotation(annotations[image], annotator, image)
            if annotation is None:
                skipped.append(image)
                continue
            samples.append(AnnotatedImage(image, path, size, parse_shapes(annotation, image, size)))
    if not samples:
        author = "" if annotator is None else f" by annotator={annotator!r}"
        raise ValueError(f"{paths[0]} has no submitted annotation{author} for these images.")
    warn_skipped("task(s) without a submitted annotation", skipped)
    missing = [name for name, image in zip(names, matches) if image is None]
    warn_unpaired([*missing, *(image for image in images if image not in annotations)])
    return samples


@fill_docstring(DOCS)
def load_label_studio(
    annotations: FilesLike,
    images: FilesLike,
    *,
    target: str = "masks",
    target_names: Sequence[str] | None = None,
    annotator: int | str | None = None,
    multilabel: bool = False,
    return_X_y: bool = False,
) -> Dataset:
    """Load Label Studio's JSON export as masks, boxes or instances.

    Rectangles, polygons, ellipses and brush strokes are read, with smaller regions on top. Tasks
    that were skipped or not annotated are left out with a warning, and predictions are not read.

    Parameters
    ----------
    annotations : str, path or list of paths
        The JSON export, or a directory, a glob pattern or a list of several.
    {images}
    target : {"masks", "boxes", "instances"}, default="masks"
        The type of target.
    target_names : list of str, default=None
        The classes, which masks number from 1. By default, those that occur, in sorted order.
    annotator : int or str, default=None
        The id or email address of the user whose annotations are read. It is required if several
        users annotated an image, and none of their annotations is marked as the ground truth.
    {multilabel}
    {return_X_y}

    {annotated_dataset}

    Examples
    --------
    >>> import json, pathlib, tempfile
    >>> from PIL import Image
    >>> from sksegment.datasets import load_label_studio
    >>> box = {"x": 25, "y": 0, "width": 50, "height": 50, "rectanglelabels": ["cell"]}
    >>> annotation = {"result": [{"type": "rectanglelabels", "value": box}]}
    >>> task = {"data": {"image": "/data/upload/1/0a1b2c3d-a.png"}, "annotations": [annotation]}
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     Image.new("RGB", (4, 2)).save(f"{directory}/a.png")
    ...     _ = pathlib.Path(directory, "export.json").write_text(json.dumps([task]))
    ...     load_label_studio(f"{directory}/export.json", directory).target[0].tolist()
    [[0, 1, 1, 0], [0, 0, 0, 0]]
    """
    check_param("target", target, *_annotations.TARGET_TYPES)
    samples = _read_annotations(list_files(annotations, {".json"}), list_files(images), annotator)
    names = None if target_names is None else list(map(_parsing.parse_class_name, target_names))
    return _annotations.build_dataset(samples, target, names, return_X_y, multilabel=multilabel)
