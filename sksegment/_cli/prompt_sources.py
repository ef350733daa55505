"""Load the images and the prompts that the paths of ``sksegment label`` name."""

from argparse import Namespace
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sksegment._cli.dataset_detection import load_dataset
from sksegment._cli.label_files import pair_files_if_any
from sksegment._cli.label_options import LabelOptions
from sksegment._cli.label_request import LabelRequest
from sksegment._cli.paths import unwrap_single_path
from sksegment._cli.point_tables import (
    TABLE_SUFFIXES,
    PointTable,
    is_point_table,
    parse_class_names,
    read_point_table,
)
from sksegment._io.checks import check_same_size, read_image_sizes
from sksegment._io.decoding import format_shape
from sksegment._io.files import read_header
from sksegment._io.listing import list_files
from sksegment._output.inputs import find_inputs, get_input_path, list_original_files
from sksegment._output.model_labels import ImagePrompts
from sksegment._targets.boxes import check_boxes, clip_to_images
from sksegment._targets.categories import CategoryIds, find_category_ids
from sksegment._targets.instance_files import read_label_image
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.types import FilesLike, Label
from sksegment.datasets._image_names import resolve_image_names
from sksegment.datasets._pairing import pair_files, warn_skipped
from sksegment.datasets._volume_detection import list_files_if_any, list_images_if_any

#: Dots cover less of an image than this. Outlines, or an image that is not a label image, do not.
_MAX_DOT_FRACTION = 0.2
#: Dots with more distinct values are ids that repeat, as after an overflow.
_MAX_DOT_CLASSES = 32


@dataclass(frozen=True)
class PromptSet:
    #: The paths of the images, or their sources.
    images: list[Any]
    #: The prompts by the path of their image. None means every object.
    prompts: dict[Path, ImagePrompts] | None
    description: str
    #: The argument that named the images, if there is one.
    image_source: FilesLike | None = None


def _list_annotations(source: FilesLike, *suffixes: str) -> list[Path]:
    return list_original_files(list_files_if_any(source, suffixes))


def _has_boxes(root: Path) -> bool:
    """Return whether the only argument has box annotations, and not only files such as a README."""
    if _list_annotations(root, ".yaml", ".yml", ".xml", ".json"):
        return True
    return bool(pair_files_if_any(list_images_if_any(root), _list_annotations(root, ".txt")))


def _detect_prompt_type(paths: list[str]) -> str:
    last = Path(paths[-1]).expanduser()
    tables = _list_annotations(last, *TABLE_SUFFIXES)
    if len(paths) == 1:
        if any(map(is_point_table, tables)):
            return "points"
        return "boxes" if _has_boxes(last) else "none"
    if last.suffix.lower() in TABLE_SUFFIXES or any(map(is_point_table, tables)):
        return "points"
    if _has_boxes(last) or not list_images_if_any(last):
        return "boxes"
    if _list_annotations(last, ".txt") and paths[0] == paths[-1]:
        return "boxes"
    # The shell expands a pattern of images to a list of files.
    return "none" if all(Path(path).expanduser().is_file() for path in paths) else "dots"


def load_prompts(options: Namespace) -> PromptSet:
    paths = options.paths
    prompt_type = _detect_prompt_type(paths) if options.prompts == "auto" else options.prompts
    if prompt_type == "boxes":
        return _load_boxes(options)
    if options.split is not None:
        raise ValueError("--split selects a part of a data set of boxes. Omit it.")
    if prompt_type == "dots" and len(paths) == 1:
        raise ValueError("With --prompts dots, give IMAGES and then the label images.")
    source = unwrap_single_path(paths if prompt_type == "none" else paths[:-1] or paths)
    images = find_inputs(source, spatial_axes=2, n_bands=1)
    if prompt_type == "none":
        return PromptSet(images, None, "no prompts, so every object is labelled", source)
    load = _load_point_tables if prompt_type == "points" else _load_dots
    prompts = load(list(map(get_input_path, images)), paths[-1], options.pair_by)
    if not any(len(entry.coordinates) for entry in prompts.values()):
        raise ValueError(f"Found no points in {paths[-1]}.")
    description = "points" if prompt_type == "points" else "dots in label images"
    images = [path for path in map(get_input_path, images) if path in prompts]
    return PromptSet(images, prompts, description, source)


def _load_boxes(options: Namespace) -> PromptSet:
    label_options = LabelOptions(task="boxes", keypoints=options.keypoints)
    try:
        detected = load_dataset(
            options.paths, LabelRequest(label_options, options.split, options.pair_by)
        )
    except ValueError as error:
        if options.prompts != "auto" or len(options.paths) > 1:
            raise
        raise ValueError(f"{error} To label every object, add --prompts none.") from error
    X, y = detected.dataset.data, detected.dataset.target
    boxes = clip_to_images(check_boxes(y), read_image_sizes(X))
    category_ids: CategoryIds = {
        name: value for name, value in find_category_ids(y).items() if isinstance(name, str)
    }
    entries = zip(boxes.where(~boxes.is_crowd).to_dicts(), boxes.where(boxes.is_crowd).to_dicts())
    prompts = {
        get_input_path(item): ImagePrompts(
            "boxes", objects["boxes"], objects["labels"].tolist(), crowds["boxes"], category_ids
        )
        for item, (objects, crowds) in zip(X.items, entries)
    }
    source = unwrap_single_path(options.paths[:-1]) if len(options.paths) > 1 else None
    return PromptSet(list(X.items), prompts, detected.description, source)


def _match_table_images(table: PointTable, images: list[Path]) -> list[Path]:
    """Return the image of each row of a `table` that names them."""
    assert table.image_names is not None
    names = list(dict.fromkeys(table.image_names))
    matches = dict(zip(names, resolve_image_names(names, images))) if names else {}
    paths_by_name = {name: path for name, path in matches.items() if path is not None}
    if missing := [name for name in names if name not in paths_by_name]:
        raise ValueError(
            f"{table.path} names images that were not found: {format_truncated_list(missing)}. "
            "Add the images, or remove their rows."
        )
    return [paths_by_name[name] for name in table.image_names]


def _check_points(points: np.ndarray, image: Path, table: PointTable) -> None:
    size = read_header(image).size
    # napari's pixels start at -0.5.
    is_outside = ((points < -0.5) | (points > size[::-1])).any(axis=1)
    if is_outside.any():
        x, y = points[is_outside.argmax()]
        raise ValueError(
            f"The point x={x:g}, y={y:g} of {table.path} is outside {image}, which is "
            f"{format_shape(size)}. Give x and y in pixels, from the left and the top."
        )
    if table.is_imagej and read_header(image).spacing is not None:
        raise ValueError(
            f"{image} is calibrated, so ImageJ's X and Y in {table.path} may be physical units. "
            "Remove the scale and measure again. If they are pixels, rename the columns to x and y."
        )


def _load_point_tables(images: list[Path], source: str, pair_by: str) -> dict[Path, ImagePrompts]:
    paths = list_files(source, TABLE_SUFFIXES)
    tables = list(map(read_point_table, list(filter(is_point_table, paths)) or paths))
    if len({table.class_names is None for table in tables if len(table.points)}) > 1:
        raise ValueError(f"Only some tables in {source} have a class column. Add it to all.")
    unnamed = [table.path for table in tables if table.image_names is None]
    image_by_table = dict(zip(unnamed, images))
    if len(unnamed) == 1 and len(images) > 1 and not pair_files_if_any(images, unnamed):
        raise ValueError(
            f"{unnamed[0]} has no image column, but there are {len(images)} images. Add that "
            "column, or give one table for each image, with the name of the image."
        )
    if unnamed and len(unnamed) + len(images) > 2:
        pairs = pair_files(images, unnamed, "table of points", optional=True, pair_by=pair_by)
        image_by_table = {table: image for image, table in pairs.items()}
    labels = parse_class_names([name for table in tables for name in table.class_names or []])
    points: dict[Path, list[np.ndarray]] = defaultdict(list)
    point_labels: dict[Path, list[Label]] = defaultdict(list)
    for table in tables:
        rows: dict[Path, list[int]] = defaultdict(list)
        if table.image_names is not None:
            for index, image in enumerate(_match_table_images(table, images)):
                rows[image].append(index)
        elif table.path in image_by_table:
            rows[image_by_table[table.path]] = list(range(len(table.points)))
        for image, indices in rows.items():
            _check_points(table.points[indices], image, table)
            last_pixel = np.subtract(read_header(image).size[::-1], 1)
            points[image].append(table.points[indices].clip(0, last_pixel))
            if table.class_names is not None:
                point_labels[image] += [labels[table.class_names[index]] for index in indices]
    warn_skipped("image(s) that no table names", [path for path in images if path not in points])
    return {
        image: ImagePrompts("points", np.vstack(parts), point_labels[image] if labels else None)
        for image, parts in points.items()
    }


def _read_dots(image: Path, path: Path) -> ImagePrompts:
    """Return the centre of each connected region, with its value as the label."""
    from skimage.measure import label as label_components
    from skimage.measure import regionprops

    try:
        values = read_label_image(path).clip(0)
    except ValueError as error:
        raise ValueError(f"In {path}, {error}") from error
    check_same_size(read_header(image).size, values.shape, f"the pair {image} and {path}")
    if (fraction := np.count_nonzero(values) / values.size) > _MAX_DOT_FRACTION:
        raise ValueError(
            f"{fraction:.0%} of the pixels of {path} are not 0; expected one dot for each object. "
            "Outlines need no labelling: pass them to sksegment train."
        )
    regions = regionprops(label_components(values))
    points = np.array([region.centroid[::-1] for region in regions]).reshape(-1, 2)
    labels: list[Label] = [int(values[tuple(region.coords[0])]) for region in regions]
    return ImagePrompts("points", points, labels)


def _load_dots(images: list[Path], source: str, pair_by: str) -> dict[Path, ImagePrompts]:
    pairs = pair_files(images, list_files(source), "label image", pair_by=pair_by)
    prompts = {image: _read_dots(image, path) for image, path in pairs.items()}
    values = [entry.labels or [] for entry in prompts.values()]
    has_repeated_values = any(len(set(labels)) < len(labels) for labels in values)
    if has_repeated_values and 1 < len(set().union(*values)) <= _MAX_DOT_CLASSES:
        return prompts
    return {image: replace(entry, labels=None) for image, entry in prompts.items()}
