"""Result files of boxes and instances: a CSV table, COCO JSON, label images and GeoJSON."""

import json
import math
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from sksegment._io.geojson import boxes_to_polygons, instances_to_polygons, write_geojson
from sksegment._io.georeferencing import find_control_points
from sksegment._io.sequence import LazySequence
from sksegment._io.sinks import close_or_discard
from sksegment._io.source import ImageSource, cover_with_windows
from sksegment._io.tiff_sink import open_label_sink
from sksegment._output.formats import (
    Destination,
    ImageResult,
    ResultFormat,
    encode_columns,
    get_stack_name,
    replace_suffix,
)
from sksegment._postprocessing.measurements import measure_objects
from sksegment._targets.categories import assign_category_ids, get_category_ids
from sksegment._targets.image_instances import ImageInstances
from sksegment._targets.mask_writer import write_mask
from sksegment._utils.params import check_param
from sksegment._utils.paths import atomic_path
from sksegment.datasets._coco_writer import (
    COCO_INFO,
    encode_boxes,
    encode_category,
    encode_instances,
)
from sksegment.datasets._outline_writers import OUTLINE_DIRECTORY, OUTLINE_SUFFIXES, Outlines

if TYPE_CHECKING:
    from sksegment._data.view import TransformedView

#: File names are chosen before prediction. A PNG holds 65,535 objects, and a larger image than
#: this could have more, with one for every 4 x 4 pixels.
_MAX_PNG_PIXELS = 1024 * 1024


class _ObjectFormat(ResultFormat):
    """An input's part of the COCO file is its "size" and its "annotations", with their labels.

    A video's part is a list of such "frames", each with its "position" in the video.
    """

    def write_table(self, path: Path, parts: Mapping[str, Any]) -> None:
        if path.suffix != ".json":
            super().write_table(path, parts)
            return
        classes = self.postprocessor.classes
        category_ids = assign_category_ids(classes.tolist(), get_category_ids(classes))
        images = []
        annotations: list[dict[str, Any]] = []
        frames = [
            (name, frame) for name, part in parts.items() for frame in part.get("frames", [part])
        ]
        for image_id, (name, part) in enumerate(frames, 1):
            height, width = part["size"]
            image = {"id": image_id, "file_name": name, "height": height, "width": width}
            images.append(image | part.get("position", {}))
            for annotation in part["annotations"]:
                ids = {
                    "id": len(annotations) + 1,
                    "category_id": category_ids[annotation["category_id"]],
                }
                annotations.append({"image_id": image_id, **annotation, **ids})
        categories = [encode_category(category_ids[label], label) for label in category_ids]
        content = {"images": images, "categories": categories, "annotations": annotations}
        with atomic_path(path) as temporary_path:
            temporary_path.write_text(json.dumps(COCO_INFO | content, allow_nan=False), "ascii")


class BoxFormat(_ObjectFormat):
    table_names = ("boxes.json", "boxes.csv")

    def list_outputs(self, images: LazySequence, index: int, name: Path) -> list[Path]:
        return [replace_suffix(name, ".geojson")] if images.open_source(index).georeference else []

    def write_results(
        self, view: "TransformedView", destinations: Sequence[Destination]
    ) -> Generator[ImageResult]:
        for group, boxes in self.predictor.iter_results(view):
            for index, prediction in zip(group.indices, boxes.to_dicts()):
                labels, scores = prediction["labels"], prediction["scores"]
                for path in destinations[index].paths:
                    properties = [
                        {"label": label, "score": score}
                        for label, score in zip(labels.tolist(), scores.tolist())
                    ]
                    shapes = boxes_to_polygons(prediction["boxes"])
                    write_geojson(
                        path, shapes, properties, view.source.open_source(index).georeference
                    )
                table: dict[str, Any] = {"file": [destinations[index].name] * len(labels)}
                table |= {"label": labels, "score": scores}
                table |= zip(("x1", "y1", "x2", "y2"), prediction["boxes"].T)
                coco = {"size": group.stored_size, "annotations": list(encode_boxes(prediction))}
                parts = coco, encode_columns(table)
                yield ImageResult(prediction, dict(zip(self.table_names, parts)))

    def list_returned_paths(self, images: LazySequence, outputs: list[list[Path]]) -> list[Path]:
        return [*map(Path, self.table_names), *super().list_returned_paths(images, outputs)]


class InstanceFormat(_ObjectFormat):
    table_names = ("objects.json", "objects.csv")
    #: A key of OUTLINE_SUFFIXES, if each image also gets a file of editable outlines.
    outlines: str | None = None

    def list_outputs(self, images: LazySequence, index: int, name: Path) -> list[Path]:
        source = images.open_source(index)
        paths = [get_label_image_name(source, name)]
        if source.georeference:
            paths.append(replace_suffix(name, ".geojson"))
        if self.outlines is not None:
            paths.append(OUTLINE_DIRECTORY / replace_suffix(name, OUTLINE_SUFFIXES[self.outlines]))
        return paths

    def list_frame_outputs(self, name: Path) -> list[Path]:
        if self.outlines is not None:
            raise ValueError(f"{name} has several frames; outlines are written only for images.")
        return [get_stack_name(name)]

    def _write_outlines(self, path: Path, objects: ImageInstances, file_format: str) -> None:
        classes = [] if objects.labels is None else self.postprocessor.classes.tolist()
        content = Outlines.from_instances(objects).encode(file_format, dict(zip(classes, classes)))
        with atomic_path(path) as temporary_path:
            temporary_path.write_bytes(content)

    def write_results(
        self, view: "TransformedView", destinations: Sequence[Destination]
    ) -> Generator[ImageResult]:
        for group, results in self.predictor.iter_results(view):
            for index, objects in zip(group.indices, results):
                source = view.source.open_source(index)
                paths = destinations[index].paths
                table = measure_objects(objects, source, destinations[index].name)
                coco = {"size": source.size, "annotations": list(encode_instances(objects))}
                parts = dict(zip(self.table_names, (coco, encode_columns(table))))
                if not paths:  # a frame
                    yield ImageResult(tables=parts, arrays=(objects.image,))
                    continue
                write_label_image(paths[0], objects.image, source)
                if source.georeference:
                    shapes = instances_to_polygons(objects.image).values()
                    records = pd.DataFrame(table).to_dict("records")
                    write_geojson(paths[1], shapes, records, source.georeference)
                if self.outlines is not None:
                    self._write_outlines(paths[-1], objects, self.outlines)
                yield ImageResult(destinations[index].final_paths[0], parts)


def enable_outlines(result_format: ResultFormat, outlines: str) -> None:
    check_param("outlines", outlines, None, *OUTLINE_SUFFIXES)
    if not isinstance(result_format, InstanceFormat):
        raise ValueError(f"outlines={outlines!r} requires a model of instances in 2-D images.")
    result_format.outlines = outlines


def get_label_image_name(source: ImageSource, name: Path) -> Path:
    is_large = math.prod(source.size) > _MAX_PNG_PIXELS
    needs_tiff = is_large or source.georeference or find_control_points(source)
    return replace_suffix(name, ".tif" if needs_tiff else ".png")


def write_label_image(path: Path, label_image: np.ndarray, source: ImageSource) -> None:
    """Write `label_image` with the georeference of `source`, if it has one."""
    if not source.georeference and not find_control_points(source):
        write_mask(path, label_image)
        return
    sink = open_label_sink(path, source, range(max(int(label_image.max()), 0) + 1))
    with close_or_discard(sink):
        for window in cover_with_windows(source.size):
            sink.write(window, label_image[window])
