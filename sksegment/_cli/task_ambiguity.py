"""Checks that raise an error, and ask for ``--task``, where labels could serve two tasks."""

from collections.abc import Sequence
from itertools import islice, permutations
from pathlib import Path
from typing import Any

import numpy as np

from sksegment._cli.label_files import pair_files_if_any
from sksegment._cli.paths import format_command, list_subdirectories
from sksegment._io.files import IMAGE_SUFFIXES
from sksegment._io.sequence import LazySequence
from sksegment._targets.histogram import LabelHistogram
from sksegment._targets.mask_validation import (
    describe_regions,
    labels_predict_positions,
    labels_predict_sizes,
    sample_indices,
)
from sksegment.datasets import read_image
from sksegment.datasets._volume_detection import list_files_if_any

#: Up to three classes are often one region each: an optic disc and its cup, or a heart's chambers.
_MIN_IDS_PER_MASK = 4
#: Fewer values can each occur in only one mask by chance.
_MIN_UNIQUE_IDS = 6
#: Occlusion splits a few objects, and some touch more of other objects than of the background.
_MIN_CONNECTED_FRACTION = 0.85
_MIN_ISOLATED_FRACTION = 0.6
#: A mask has at most this many values, and a photograph has several times more.
_MAX_MASK_VALUES = 32
_MIN_VALUE_COUNT_RATIO = 4
#: Each pair of this many directories is compared, which covers the images and masks of 4 splits.
_MAX_COMPARED_DIRECTORIES = 8
_SAMPLED_PAIR_COUNT = 3
_RECTANGLE_VERTEX_COUNT = 4


def may_be_instance_ids(masks: LazySequence, histogram: LabelHistogram) -> bool:
    """Return whether the values of `masks` could each be one object rather than one class."""
    is_positive = histogram.row_values > 0
    id_counts = np.bincount(histogram.row_masks[is_positive], minlength=len(histogram))
    nonempty = np.flatnonzero(id_counts)
    values = histogram.values[histogram.values > 0]
    if len(values) < 2 or labels_predict_sizes(histogram):
        return False
    has_many_ids = id_counts.max() >= _MIN_IDS_PER_MASK
    has_unique_ids = len(values) >= _MIN_UNIQUE_IDS and id_counts.sum() == len(values)
    is_consecutive = all(
        histogram[index][0].max() == id_counts[index] for index in nonempty.tolist()
    )
    has_varying_counts = is_consecutive and len(set(id_counts[nonempty])) > 1
    if not (has_many_ids or has_unique_ids or has_varying_counts):
        return False
    indices = sample_indices(masks, nonempty)
    # Organs are one region each too, but have the same arrangement in every scan.
    has_fixed_labels = len(nonempty) > 1 and not (has_unique_ids or has_varying_counts)
    may_be_organs = masks.spatial_axes == 3 and has_fixed_labels
    if may_be_organs and labels_predict_positions(masks, histogram, indices):
        return False
    regions = [
        region
        for index in indices
        for region in describe_regions(masks.read(index), histogram[index][0])
    ]
    if not regions:
        return False
    connected_fraction, isolated_fraction = np.mean(regions, axis=0)
    # A tumour in only some livers also gives a varying count, but borders no background.
    if not (has_many_ids or has_unique_ids):
        return bool(connected_fraction == 1 and isolated_fraction >= _MIN_ISOLATED_FRACTION)
    return bool(connected_fraction >= _MIN_CONNECTED_FRACTION)


def _are_image_mask_pairs(images: list[Path], masks: list[Path]) -> bool:
    """Return whether paired files have equal sizes, and only `masks` have few values."""
    pairs = pair_files_if_any(images, masks)
    if 2 * len(pairs) <= len(masks):
        return False
    for image_path, mask_path in islice(pairs.items(), _SAMPLED_PAIR_COUNT):
        mask = read_image(mask_path)
        value_count = len(np.unique(mask))
        if value_count > _MAX_MASK_VALUES:
            return False
        image = read_image(image_path)
        min_count = max(_MAX_MASK_VALUES, _MIN_VALUE_COUNT_RATIO * value_count)
        if image.shape[:2] != mask.shape[:2] or len(np.unique(image)) <= min_count:
            return False
    return True


def check_class_directories(root: Path) -> None:
    """Raise ValueError if one subdirectory of `root` looks like the masks of another."""
    children = list_subdirectories(root)
    if len(children) > _MAX_COMPARED_DIRECTORIES:
        return
    files = {child: list_files_if_any(child, IMAGE_SUFFIXES) for child in children}
    for first, second in permutations(children, 2):
        if _are_image_mask_pairs(files[first], files[second]):
            raise ValueError(
                f"The task is ambiguous: {second} looks like the masks of {first}, and not like a "
                f"class. Give both, as in: {format_command(first, second)}. To classify the files "
                "by directory, add --task classes."
            )


def check_not_quadrilaterals(polygons: Sequence[Sequence[float]], labels: str) -> None:
    if all(len(polygon) == 2 * _RECTANGLE_VERTEX_COUNT for polygon in polygons):
        raise ValueError(
            f"The task is ambiguous: every row in {labels} has four vertices, as rotated boxes do. "
            "Add --task instances to learn these outlines, or --task boxes for their bounds."
        )


def is_box_outline(polygons: Any) -> bool:
    """Return whether `polygons` is one list of x and y values that outline an upright rectangle."""
    if not isinstance(polygons, list) or len(polygons) != 1 or not isinstance(polygons[0], list):
        return False
    (values,) = polygons
    # A closed ring repeats its first vertex.
    vertices = set(zip(map(str, values[::2]), map(str, values[1::2])))
    distinct_counts = [len(set(coordinates)) for coordinates in zip(*vertices)]
    return len(vertices) == _RECTANGLE_VERTEX_COUNT and distinct_counts == [2, 2]
