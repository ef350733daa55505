"""What the loaders of directories do with their paired samples."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from sksegment._io.channels import open_channel_groups
from sksegment._io.checks import check_images, check_same_size
from sksegment._io.files import read_header
from sksegment._io.georeferencing import check_same_georeference
from sksegment._io.sequence import LazySequence
from sksegment._utils.types import Size
from sksegment.datasets._bunch import DOCS
from sksegment.datasets._frame_samples import SampleFrames
from sksegment.datasets._pairing import (
    PAIRING_DOCS,
    find_common_directory,
)

DIRECTORY_DOCS = (
    DOCS
    | PAIRING_DOCS
    | {
        "field": """
        field : str, default=None
            For vector files, the attribute that has the class. QuPath's classification is the
            default.
    """,
        "classes": """
        classes : dict, default=None
            Maps each class name to an id, an ``(r, g, b)`` colour, or a list of them. Classes are
            numbered in dict order, and the name ``None`` marks unlabelled values. By default, ids
            and grey levels are kept, and any other colour gets the label ``0x1RRGGBB``.
    """,
    }
)


def finish_shape_dataset(dataset: Any, return_X_y: bool) -> Any:
    dataset.groups = np.array(_name_groups(list(map(Path, dataset.filenames))))
    return (dataset.data, dataset.target) if return_X_y else dataset


def open_sample_images(frames: SampleFrames) -> LazySequence:
    stills = open_channel_groups(sample.channels for sample in frames.still_samples)
    return check_images(frames.interleave(stills, frames.images))


def list_sample_groups(frames: SampleFrames) -> list[str]:
    """Return the group of each image. That of a frame is its recording."""
    images = [sample.image for sample in frames.still_samples]
    recordings = {path: [str(path)] * len(items) for path, items in frames.images.items()}
    return frames.interleave(_name_groups(images) if images else [], recordings).tolist()


def check_alignment(image: Path, masks: list[Path]) -> Size:
    """Check that each mask has the size and georeference of `image`, and return that size."""
    size = read_header(image).size
    for mask in masks:
        check_same_size(size, read_header(mask).size, f"the pair {image} and {mask}")
        check_same_georeference(image, mask)
    return size


def _name_groups(images: Collection[Path]) -> list[str]:
    """Return each image's directory name, at the deepest level at which names are unique."""
    directories = {image.parent.parts for image in images}
    root_depth = len(find_common_directory(images).parts)
    for depth in range(max(map(len, directories)), root_depth, -1):
        prefixes = {parts[:depth] for parts in directories}
        if len({parts[-1] for parts in prefixes}) == len(prefixes):
            return [image.parent.parts[:depth][-1] for image in images]
    return [image.parent.name for image in images]
