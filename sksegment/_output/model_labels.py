"""Result files of ``sksegment label``: a label image and its record for each image."""

import hashlib
import json
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sksegment._io.sequence import LazySequence
from sksegment._output.formats import Destination, ImageResult, ResultFormat, encode_columns
from sksegment._output.inputs import get_input_path
from sksegment._output.objects import get_label_image_name, write_label_image
from sksegment._targets.categories import CategoryIds
from sksegment._targets.histogram import count_values
from sksegment._utils.types import Label
from sksegment.datasets._model_labels import (
    ModelLabelRecord,
    compute_label_digest,
    get_record_path,
)

if TYPE_CHECKING:
    from sksegment._data.view import TransformedView

MISSING_TABLE_NAME = "missing_objects.csv"
_COORDINATE_NAMES = {"boxes": ("x1", "y1", "x2", "y2"), "points": ("x", "y")}
#: A prompt without an object keeps a pixel, and fewer than 2 x 2 pixels have no outline.
_MIN_MASK_AREA = 4
#: If no point of an image has a mask, each one's object is taken to span this fraction of it.
_DEFAULT_OBJECT_FRACTION = 0.1
#: The side of a square that covers an object, in diameters of the disc with its area.
_OBJECT_SIDE_RATIO = 1.5

type SegmentFunction = Callable[[LazySequence, dict[str, np.ndarray] | None], np.ndarray]


@dataclass(frozen=True)
class ImagePrompts:
    #: "boxes" or "points".
    prompt_type: str
    #: One row of (x1, y1, x2, y2) or (x, y) for each object.
    coordinates: np.ndarray
    labels: list[Label] | None = None
    #: Boxes that hold several objects, and become unlabelled.
    crowd_boxes: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))
    category_ids: CategoryIds = field(default_factory=dict)

    def compute_digest(self) -> str:
        content = json.dumps(vars(self), default=np.ndarray.tolist)
        return hashlib.sha256(content.encode()).hexdigest()


def _estimate_point_boxes(points: np.ndarray, areas: np.ndarray, image_side: int) -> np.ndarray:
    """Return a square around each of `points` that covers an object of the median of `areas`."""
    diameter = _DEFAULT_OBJECT_FRACTION * image_side
    if len(areas):
        diameter = 2 * np.sqrt(np.median(areas) / np.pi)
    radius = _OBJECT_SIDE_RATIO * diameter / 2
    return np.hstack([points - radius, points + radius])


def mark_missing_objects(label_image: np.ndarray, prompts: ImagePrompts) -> np.ndarray:
    """Set the background of crowds and of prompts without a mask to -1. Return those ids."""
    values, areas = count_values(label_image)
    has_mask = (values > 0) & (areas >= _MIN_MASK_AREA)
    missing_ids = np.setdiff1d(np.arange(1, len(prompts.coordinates) + 1), values[has_mask])
    if len(missing_ids):
        label_image[np.isin(label_image, missing_ids)] = -1
    boxes = prompts.coordinates[missing_ids - 1]
    if prompts.prompt_type == "points":
        boxes = _estimate_point_boxes(boxes + 0.5, areas[has_mask], min(label_image.shape))
    for box in np.vstack([boxes, prompts.crowd_boxes]).clip(0):
        left, top = np.floor(box[:2]).astype(int)
        right, bottom = np.ceil(box[2:]).astype(int)
        window = label_image[top:bottom, left:right]
        window[window == 0] = -1
    return missing_ids


class ModelLabelFormat(ResultFormat):
    """Calls `segment` on one image at a time. Without `prompts`, it finds every object."""

    def __init__(
        self, segment: SegmentFunction, model: str, prompts: Mapping[Path, ImagePrompts] | None
    ) -> None:
        self._segment = segment
        self._model = model
        self._prompts = prompts
        self.table_names = () if prompts is None else (MISSING_TABLE_NAME,)

    def _get_prompts(self, images: LazySequence, index: int) -> ImagePrompts | None:
        return None if self._prompts is None else self._prompts[get_input_path(images.items[index])]

    def compute_prompt_digest(self, images: LazySequence, index: int) -> str | None:
        prompts = self._get_prompts(images, index)
        return None if prompts is None else prompts.compute_digest()

    def list_outputs(self, images: LazySequence, index: int, name: Path) -> list[Path]:
        path = get_label_image_name(images.open_source(index), name)
        return [path, get_record_path(path)]

    def list_frame_outputs(self, name: Path) -> list[Path]:
        raise ValueError(f"{name} has several frames. Save the frames to label as images.")

    def _predict_labels(self, image: LazySequence, prompts: ImagePrompts | None) -> np.ndarray:
        if prompts is None:
            return self._segment(image, None)
        if not len(prompts.coordinates):
            return np.zeros(image.open_source(0).size, np.int32)
        return self._segment(image, {prompts.prompt_type: prompts.coordinates})

    def write_results(
        self, view: "TransformedView", destinations: Sequence[Destination]
    ) -> Generator[ImageResult]:
        for index, destination in enumerate(destinations):
            prompts = self._get_prompts(view.source, index)
            label_image = np.array(self._predict_labels(view.source[[index]], prompts), np.int32)
            missing_ids = np.empty(0, int)
            tables: dict[str, object] = {}
            if prompts is not None:
                missing_ids = mark_missing_objects(label_image, prompts)
                tables[MISSING_TABLE_NAME] = _list_missing(destination.name, missing_ids, prompts)
            label_path, record_path = destination.paths
            write_label_image(label_path, label_image, view.source.open_source(index))
            ModelLabelRecord(
                model=self._model,
                prompts="none" if prompts is None else prompts.prompt_type,
                labels=None if prompts is None else prompts.labels,
                category_ids={} if prompts is None else prompts.category_ids,
                missing_ids=missing_ids.tolist(),
                sha256=compute_label_digest(label_path),
            ).write(record_path)
            yield ImageResult(destination.final_paths[0], tables)


def _list_missing(name: str, ids: np.ndarray, prompts: ImagePrompts) -> dict[str, list[object]]:
    table: dict[str, np.ndarray] = {"file": np.full(len(ids), name), "id": ids}
    if prompts.labels is not None:
        table["label"] = np.array(prompts.labels)[ids - 1]
    table |= zip(_COORDINATE_NAMES[prompts.prompt_type], prompts.coordinates[ids - 1].T)
    return encode_columns(table)
