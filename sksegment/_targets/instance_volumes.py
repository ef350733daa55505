"""Label volumes as instance targets: their detection, their files and their grids."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace

import numpy as np

from sksegment._io.frames.base import Frame
from sksegment._io.frames.opening import is_frame_file
from sksegment._io.metadata import get_metadata
from sksegment._io.sequence import LazySequence, to_object_array
from sksegment._io.volumes.base import VolumeFile
from sksegment._io.volumes.chunked import select_labels
from sksegment._io.volumes.opening import open_volume_items
from sksegment._targets.segment_labels import resolve_segments
from sksegment._targets.volume_masks import contains_volumes, reorient_like
from sksegment._utils.paths import is_path
from sksegment._utils.types import TargetLike


def get_label_item(entry: object) -> object:
    """Return the "instances" of a dict, or else `entry` itself."""
    return entry.get("instances", entry) if isinstance(entry, Mapping) else entry


def _replace_label_items(entries: Iterable[object], items: Iterable[object]) -> np.ndarray:
    return to_object_array(
        {**entry, "instances": item}
        if isinstance(entry, Mapping) and "instances" in entry
        else item
        for entry, item in zip(entries, items)
    )


def _get_first_sample(data: object) -> object:
    if isinstance(data, LazySequence):
        data = data.items
    if is_path(data) or isinstance(data, Mapping):
        return data
    if isinstance(data, Iterator) or not isinstance(data, Iterable):
        return None
    return next(iter(data), None)


def infer_instance_axes(y: object, X: object = None) -> int:
    """Return 3 if the instance targets `y` are label volumes, and otherwise 2.

    One 3-D array is a batch of 2-D targets. A label stack is 2-D if it or `X` has a time axis.
    """
    if isinstance(y, LazySequence):
        return y.spatial_axes
    if is_path(y):
        return 2
    first = get_label_item(_get_first_sample(y))
    for item in (first, _get_first_sample(X)):
        if isinstance(item, Frame) or is_frame_file(item):
            return 2
    if isinstance(first, Mapping):
        shape = np.shape(first.get("masks", ()))
        return 3 if len(shape) == 4 and shape[1] > 1 else 2
    return 3 if contains_volumes([first]) else 2


def is_loaded_volume(y: object) -> bool:
    """Return whether `y` is one 3-D array from a loader's volumes, and so not a batch of images."""
    metadata = get_metadata(y) if isinstance(y, np.ndarray) and y.ndim == 3 else None
    return metadata is not None and metadata.grid is not None


def _number_segments(item: object) -> object:
    """Make each segment of a Slicer segmentation one object, even if several have one name."""
    if not isinstance(item, VolumeFile) or not item.segments:
        return item
    name_counts = Counter(segment.name for segment in item.segments)
    file = copy(item)
    file.segments = tuple(
        replace(segment, name=f"{segment.name} ({index})")
        if name_counts[segment.name] > 1
        else segment
        for index, segment in enumerate(item.segments, 1)
    )
    (labels,), _ = resolve_segments(to_object_array([file]))
    return labels


def open_instance_volumes(y: TargetLike) -> np.ndarray:
    """Return the entries of `y`, with each path opened as a label volume."""
    entries = open_volume_items(y, "label volumes")
    if entries.dtype != object:
        return entries
    items = open_volume_items(to_object_array(map(get_label_item, entries)), "label volumes")
    return _replace_label_items(entries, map(_number_segments, map(select_labels, items)))


def reorient_instances(targets: LazySequence, references: LazySequence) -> LazySequence:
    """Put label volumes on the grids of `references`, which are volumes or instance targets."""
    if targets.is_dense or references.is_dense:
        return targets
    volumes, reference_volumes = (
        LazySequence(to_object_array(map(get_label_item, sequence.items)), sequence.reader)
        for sequence in (targets, references)
    )
    items = reorient_like(volumes, reference_volumes).items
    return type(targets)(_replace_label_items(targets.items, items), targets.reader)


def select_labelled_slice(volume: np.ndarray) -> tuple[slice | int, ...]:
    """Return the index of the most completely labelled slice with objects, along any axis."""
    is_labelled = volume >= 0
    is_object = volume > 0
    candidates = []
    for axis in range(3):
        other_axes = tuple(other for other in range(3) if other != axis)
        fractions = is_labelled.mean(axis=other_axes)
        areas = is_object.sum(axis=other_axes)
        candidates += [
            (area > 0, fraction, area, axis, index)
            for index, (fraction, area) in enumerate(zip(fractions.tolist(), areas.tolist()))
        ]
    *_, axis, index = max(candidates)
    return (*[slice(None)] * axis, index)
