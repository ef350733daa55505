"""The instances of one image or volume, read from any form of instance target."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from PIL import Image

from sksegment._io.checks import check_same_length, check_same_size
from sksegment._io.metadata import SampleMetadata
from sksegment._io.sequence import LazySequence, SampleReader, as_items, to_object_array
from sksegment._io.source import ImageSource
from sksegment._io.volumes.base import VolumeFile, open_decoded_volume
from sksegment._targets.histogram import count_values
from sksegment._targets.instance_files import read_label_image, read_label_volume, stack_objects
from sksegment._targets.instance_overflow import check_no_id_overflow
from sksegment._targets.instance_volumes import (
    get_label_item,
    infer_instance_axes,
    open_instance_volumes,
    reorient_instances,
)
from sksegment._targets.label_frames import expand_label_stacks
from sksegment._targets.labels import map_values
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.paths import is_path
from sksegment._utils.types import TargetLike

#: A dict with "instances" or "masks", and optionally "labels" and "scores".
InstanceDict = Mapping[str, Any]


def remap_ids(image: np.ndarray, old_ids: np.ndarray, new_ids: np.ndarray) -> np.ndarray:
    """Replace the sorted positive `old_ids` by `new_ids`. 0 is kept, and negatives become -1."""

    def look_up_ids(values: np.ndarray) -> np.ndarray:
        replaced = -(values < 0).astype(new_ids.dtype)
        is_object = values > 0
        replaced[is_object] = new_ids[np.searchsorted(old_ids, values[is_object])]
        return replaced

    return map_values(image, look_up_ids)


@dataclass(frozen=True)
class ImageInstances:
    """The instances of one image. Every array except `image` has one value per instance."""

    #: 0 is the background, 1..count are the objects, and -1 is unlabelled.
    image: np.ndarray
    #: The original id of each instance, in ascending order.
    instance_ids: np.ndarray
    labels: np.ndarray | None = None
    scores: np.ndarray | None = None

    @property
    def count(self) -> int:
        return len(self.instance_ids)

    @classmethod
    def from_image(cls, image: np.ndarray) -> Self:
        values, _ = count_values(image)
        ids = values[values > 0]
        consecutive_ids = np.arange(1, len(ids) + 1, dtype=np.int32)
        return cls(remap_ids(image, ids, consecutive_ids), ids.astype(np.int64))


class ObjectMasks:
    """One boolean mask per object, computed on access. ``np.asarray`` computes all of them."""

    def __init__(self, image: np.ndarray, count: int) -> None:
        self.image = image
        self.shape = (count, *image.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        if isinstance(key, tuple):
            return np.asarray(self)[key]
        return np.equal.outer(np.arange(1, len(self) + 1)[key], self.image)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype=dtype)

    def __repr__(self) -> str:
        return f"<ObjectMasks of shape {self.shape}>"


def _merge_object_masks(entry: InstanceDict, spatial_axes: int) -> np.ndarray:
    """Convert torchvision's masks to one label image, in which crowds are unlabelled."""
    masks = np.asarray(entry["masks"])
    if masks.ndim == spatial_axes + 2 and masks.shape[1] == 1:
        masks = masks[:, 0]
    if masks.ndim != spatial_axes + 1:
        axes = ", ".join(("depth", "height", "width")[-spatial_axes:])
        raise ValueError(
            f'"masks" must have the shape (n_objects, {axes}); got {masks.shape}. Give a '
            f'label image as "instances", and no objects as an array of shape (0, {axes}).'
        )
    if "labels" in entry and np.size(entry["labels"]) != len(masks):
        raise ValueError(f'there are {len(masks)} "masks" but {np.size(entry["labels"])} "labels".')
    image = stack_objects((mask > 0.5 for mask in masks), masks.shape[1:])
    crowds = np.flatnonzero(np.asarray(entry.get("iscrowd", [])))
    image[np.isin(image, crowds + 1)] = -1
    return image


class _InstanceReader(SampleReader):
    """Reads the label image of a target in any form."""

    def _read_ids(self, item: object, keep: bool) -> np.ndarray:
        return read_label_image(item, keep)

    def __call__(self, item: object, keep: bool = False) -> np.ndarray:
        if not isinstance(item, Mapping):
            return self._read_ids(item, keep)
        if "instances" in item:
            return self._read_ids(item["instances"], keep)
        if "masks" in item:
            return _merge_object_masks(item, self.spatial_axes)
        hint = " Boxes are for BoxDetector." if "boxes" in item else ""
        raise ValueError(
            f'a dict must contain "instances" (a label image) or "masks"; got {list(item)}.{hint}'
        )


class _InstanceVolumeReader(_InstanceReader):
    """Reads the label volume of a target in any form."""

    spatial_axes = 3

    def _read_ids(self, item: object, keep: bool) -> np.ndarray:
        return read_label_volume(item)

    def open(self, item: object) -> ImageSource | None:
        file = get_label_item(item)
        if not isinstance(file, VolumeFile):
            return None
        return open_decoded_volume(partial(self, item), file)

    def read_metadata(self, item: object) -> SampleMetadata:
        return super().read_metadata(get_label_item(item))


def _select_by_id(values: Any, ids: np.ndarray, key: str) -> np.ndarray:
    """Return the value for each of `ids`, from a dict by id or a list indexed by id - 1."""
    if isinstance(values, Mapping):
        if missing := [instance_id for instance_id in ids.tolist() if instance_id not in values]:
            raise ValueError(f'"{key}" lacks the object numbers {format_truncated_list(missing)}.')
        return np.array([values[instance_id] for instance_id in ids.tolist()])
    values = np.asarray(values).reshape(-1)
    if len(values) >= ids.max(initial=0):
        return values[ids - 1]
    if len(values) == len(ids):
        return values
    raise ValueError(
        f'there are {len(ids)} objects, with ids up to {ids[-1]}, but {len(values)} "{key}"'
        ". Pass one for each id from 1, or a dict by id."
    )


def _attach_columns(image: np.ndarray, entry: object) -> ImageInstances:
    objects = ImageInstances.from_image(image)
    if not isinstance(entry, Mapping):
        return objects
    columns = {
        key: _select_by_id(entry[key], objects.instance_ids, key)
        for key in ("labels", "scores")
        if entry.get(key) is not None
    }
    return replace(objects, **columns)


class LazyInstances(LazySequence):
    """Instance targets whose label images are read on access.

    An integer index returns a label image, or a dict if the objects have classes.
    """

    @classmethod
    def from_entries(cls, entries: Iterable[object]) -> Self:
        """Wrap label images, or dicts of them. Each is an array, a file, or has `draw()`."""
        return cls(to_object_array(entries), _InstanceReader())

    def _read_with_metadata(self, index: int) -> Any:
        image = super()._read_with_metadata(index)
        entry = self.items[index]
        if isinstance(entry, Mapping):
            return {**entry, "instances": image}
        return image

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if isinstance(self.items[0], Mapping):
            return to_object_array(self)
        return super().__array__(dtype)


def _check_instance_volumes(y: TargetLike, images: LazySequence | None) -> LazySequence:
    if not isinstance(y, LazySequence):
        y = LazyInstances(open_instance_volumes(y), _InstanceVolumeReader())
    if y.spatial_axes != 3:
        raise ValueError("Expected label volumes of shape (depth, height, width); y is 2-D.")
    if images is None:
        return y
    check_same_length(images, y)
    targets = reorient_instances(y, images)
    for index in range(len(targets)):
        size = targets.open_source(index).size
        check_same_size(images.open_source(index).shape, size, images.format_sample(index))
    return targets


def check_instances(
    y: TargetLike, images: LazySequence | None = None, *, spatial_axes: int | None = None
) -> LazySequence:
    """Return instance targets as a lazy sequence whose `read` returns label images or volumes.

    `spatial_axes` defaults to that of `images`, or else of `y`. Label volumes are put on the grids
    of `images`.
    """
    if spatial_axes is None:
        spatial_axes = infer_instance_axes(y) if images is None else images.spatial_axes
    if spatial_axes == 3:
        return _check_instance_volumes(y, images)
    y = expand_label_stacks(y, images)
    if isinstance(y, LazySequence):
        return y
    if isinstance(y, np.ma.MaskedArray):
        y = list(y)
    items = as_items(y, "label images")
    if items.dtype != object and items.ndim < 3:
        raise ValueError(
            f"Expected label images of shape (n, height, width); got {items.shape}. Wrap a single "
            "one in a list."
        )
    return LazyInstances(items, _InstanceReader())


def read_instances(
    targets: LazySequence, index: int, cache: bool = False, *, is_truth: bool = False
) -> ImageInstances:
    """Read one target. Its ids are checked for overflow if it is 8-bit or `is_truth` is set."""
    image = targets.read(index, cache)
    try:
        objects = _attach_columns(image, targets.items[index])
        if is_truth or image.dtype.itemsize == 1:
            check_no_id_overflow(image, objects.instance_ids)
        return objects
    except ValueError as error:
        raise ValueError(f"In {targets.format_sample(index)}: {error}") from error


def iter_instances(y: TargetLike | InstanceDict) -> Iterator[ImageInstances]:
    """Yield the instances of each image in `y`: one target, a sequence or an iterator."""
    if isinstance(y, Iterator):
        return (objects for entry in y for objects in iter_instances([entry]))
    targets = check_instance_batch(y)
    read = partial(read_instances, targets)
    # Parallel reads would hold several volumes in memory.
    return map(read, range(len(targets))) if targets.spatial_axes == 3 else targets.map(read)


def check_instance_batch(y: TargetLike | InstanceDict) -> LazySequence:
    """Return one target or a sequence of targets as a lazy sequence."""
    return check_instances([y] if _is_single_target(y) else y)


def _is_single_target(y: Any) -> bool:
    if is_path(y) or isinstance(y, Mapping | Image.Image | ImageSource):
        return True
    if isinstance(y, list | tuple):
        return bool(y) and isinstance(y[0], list | tuple | np.ndarray) and np.ndim(y[0]) == 1
    return getattr(y, "ndim", None) == 2 and y.dtype != object
