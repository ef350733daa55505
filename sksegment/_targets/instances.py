"""Validation of instance targets, and their encoding as rasters for geometric transforms."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sksegment._io.cache import fits_in_cache
from sksegment._io.sequence import ArrayCollector, LazySequence, SampleReader, to_object_array
from sksegment._targets.histogram import count_values
from sksegment._targets.image_instances import (
    ImageInstances,
    ObjectMasks,
    check_instances,
    read_instances,
    remap_ids,
)
from sksegment._targets.instance_overflow import count_components
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.paths import is_path
from sksegment._utils.types import TargetLike

# Occluded objects occasionally split (1.1 connected regions on average in COCO); classes often do.
_MAX_COMPONENTS_PER_OBJECT = 1.5
_MIN_EXTRA_COMPONENTS = 4  # fewer are no evidence
_MAX_SAMPLED_IMAGES = 16
_MAX_SAMPLED_VOLUMES = 4
#: Labelling connected components takes about 30 bytes a voxel, so 0.5 GB for a cube of this side.
_MAX_SAMPLED_SIDE = 256


@dataclass(frozen=True)
class InstanceSummary:
    """The ids, labels and areas of the instances in one image."""

    instance_ids: np.ndarray
    labels: np.ndarray | None
    areas: np.ndarray
    n_labelled: int
    n_pixels: int


@dataclass(frozen=True)
class InstanceTargets:
    """The instances of a data set.

    An instance's *key* is ``(id - 1) * n_classes + class index + 1``, so that resampling one
    raster transforms ids and classes together. With one class, it equals the original id. Its
    *code* is the rank of its key in the data set, from 1; 0 is background and -1 is unlabelled.
    """

    targets: LazySequence
    #: "image" for label images; for dicts, "instances" or "masks", whichever they contain.
    form: str
    #: The sorted labels. Instances without a label have class 1.
    classes: np.ndarray
    summaries: list[InstanceSummary]

    def __len__(self) -> int:
        return len(self.summaries)

    def class_indices(self, index: int) -> np.ndarray:
        """Return the index in `classes` of each instance in image `index`."""
        summary = self.summaries[index]
        if summary.labels is None:
            return np.zeros(len(summary.instance_ids), np.intp)
        return np.searchsorted(self.classes, summary.labels.astype(self.classes.dtype))

    def _compute_keys(self, index: int) -> np.ndarray:
        instance_ids = self.summaries[index].instance_ids
        return (instance_ids - 1) * len(self.classes) + self.class_indices(index) + 1

    @cached_property
    def keys(self) -> np.ndarray:
        return np.unique(np.concatenate([self._compute_keys(index) for index in range(len(self))]))

    @property
    def class_index_by_code(self) -> np.ndarray:
        """The class index of each code from 0, with 0 for the background."""
        return np.append(0, (self.keys - 1) % len(self.classes))

    @property
    def encoded_dtype(self) -> np.dtype:
        return np.promote_types(np.min_scalar_type(-len(self.keys) - 1), np.int16)

    @property
    def encoded_masks(self) -> LazySequence:
        reader = _EncodedInstanceReader(self, self.targets.spatial_axes)
        return LazySequence(to_object_array(range(len(self))), reader)

    def read_encoded(self, index: int, keep: bool) -> np.ndarray:
        codes = np.searchsorted(self.keys, self._compute_keys(index)) + 1
        image = self.targets.read(index, keep)
        return remap_ids(
            image, self.summaries[index].instance_ids, codes.astype(self.encoded_dtype)
        )

    def encode(self, keys: np.ndarray) -> np.ndarray:
        values, _ = count_values(keys)
        if len(unknown := np.setdiff1d(values[values > 0], self.keys)):
            raise ValueError(
                f"y contains no object with the ids {format_truncated_list(unknown.tolist())}."
            )
        return remap_ids(
            keys, self.keys, np.arange(1, len(self.keys) + 1, dtype=self.encoded_dtype)
        )

    def decode(self, codes: np.ndarray) -> np.ndarray:
        table = np.concatenate([[0], self.keys, [-1]])
        dtype = np.promote_types(np.min_scalar_type(-table.max() - 1), np.int32)
        return table.astype(dtype)[codes]

    def to_target(self, rasters: Iterable[np.ndarray]) -> np.ndarray:
        """Convert encoded `rasters`, one per image, to the input form of the target."""
        if self.form != "image":
            return to_object_array(self._to_entry(codes) for codes in rasters)
        collector = ArrayCollector(len(self))
        for codes in rasters:
            collector.add(self.decode(codes)[None])
        return collector.array

    def _to_entry(self, codes: np.ndarray) -> dict[str, Any]:
        objects = ImageInstances.from_image(codes)
        labels = self.classes[self.class_index_by_code[objects.instance_ids]]
        return make_instance_dict(replace(objects, labels=labels), self.form)


@dataclass(frozen=True)
class _EncodedInstanceReader(SampleReader):
    instances: InstanceTargets
    spatial_axes: int = 2

    def __call__(self, item: int, keep: bool = False) -> np.ndarray:
        return self.instances.read_encoded(item, keep)


def make_instance_dict(objects: ImageInstances, form: str = "instances") -> dict[str, Any]:
    entry: dict[str, Any] = {"instances": objects.image, "labels": objects.labels}
    if form == "masks":
        entry["masks"] = ObjectMasks(objects.image, objects.count)
    if objects.scores is not None:
        entry["scores"] = objects.scores
    return entry


def _infer_target_form(targets: LazySequence) -> str:
    is_dict = np.array([isinstance(item, Mapping) for item in targets.items])
    if not is_dict.any():
        return "image"
    if not is_dict.all():
        raise ValueError(
            f"The target of sample {is_dict.argmax()} is a dict, but that of sample "
            f"{is_dict.argmin()} is a label image. Pass all in one form."
        )
    return "masks" if "masks" in targets.items[0] else "instances"


def _find_classes(summaries: list[InstanceSummary]) -> np.ndarray:
    nonempty = {
        index: entry.labels for index, entry in enumerate(summaries) if len(entry.instance_ids)
    }
    labelled = [labels for labels in nonempty.values() if labels is not None]
    if not labelled:
        return np.array([1])
    if missing := [index for index, labels in nonempty.items() if labels is None]:
        raise ValueError(f'Sample {missing[0]} has no "labels", but others do. Add them.')
    distinct = {label for labels in labelled for label in labels.tolist()}
    if len({isinstance(label, str) for label in distinct}) > 1:
        raise ValueError('The "labels" mix strings and numbers. Use one type.')
    return np.array(sorted(distinct))


def resolve_instance_labels(
    y: TargetLike,
    previous_classes: np.ndarray | None = None,
    images: LazySequence | None = None,
    *,
    spatial_axes: int | None = None,
) -> InstanceTargets:
    """Read and validate instance targets, keeping the `previous_classes` of a warm start.

    `images` and `spatial_axes` are as for `check_instances`.
    """
    targets = check_instances(y, images, spatial_axes=spatial_axes)
    form = _infer_target_form(targets)
    keep = is_path(targets.items[0]) and fits_in_cache(
        targets.items.tolist()
    )  # they are read again

    def summarize_image(index: int) -> InstanceSummary:
        objects = read_instances(targets, index, keep, is_truth=True)
        values, pixel_counts = count_values(objects.image)
        n_labelled = int(pixel_counts[values >= 0].sum())
        areas = pixel_counts[values > 0]
        return InstanceSummary(
            objects.instance_ids, objects.labels, areas, n_labelled, objects.image.size
        )

    summaries = list(targets.map(summarize_image, "Counting objects"))
    classes = _find_classes(summaries)
    if previous_classes is not None:
        if (previous_classes.dtype.kind == "U") != (classes.dtype.kind == "U"):
            raise ValueError(
                f"The labels {format_truncated_list(classes)} have another type than those of the "
                f"fitted model, {format_truncated_list(previous_classes)}."
            )
        classes = np.union1d(previous_classes, classes)
    return InstanceTargets(targets, form, classes, summaries)


def _crop_to_sample(label_image: np.ndarray) -> np.ndarray:
    """Return a 2-D image whole, and of a volume the block around its median object voxel."""
    if label_image.ndim == 2 or label_image.size <= _MAX_SAMPLED_SIDE**3:
        return label_image
    for axis in range(3):
        slices = np.moveaxis(label_image, axis, 0)
        cumulative_areas = np.count_nonzero(slices > 0, axis=(1, 2)).cumsum()
        centre = np.searchsorted(cumulative_areas, cumulative_areas[-1] / 2)
        start = max(0, min(centre - _MAX_SAMPLED_SIDE // 2, len(slices) - _MAX_SAMPLED_SIDE))
        label_image = np.moveaxis(slices[start : start + _MAX_SAMPLED_SIDE], 0, axis)
    return label_image


def check_not_class_masks(targets: LazySequence) -> None:
    """Reject label images, unless in a dict, whose values are classes rather than instance ids."""
    if isinstance(targets.items[0], Mapping):
        return
    is_2d = targets.spatial_axes == 2
    sample_count = _MAX_SAMPLED_IMAGES if is_2d else _MAX_SAMPLED_VOLUMES
    indices = np.unique(np.linspace(0, len(targets) - 1, sample_count).astype(int))
    sample = (read_instances(targets, index, is_truth=True) for index in indices)
    component_counts = [count_components(_crop_to_sample(objects.image)) for objects in sample]
    n_objects = np.array([np.count_nonzero(counts) for counts in component_counts])
    n_components = np.array([counts.sum() for counts in component_counts])
    extra_counts = n_components - n_objects
    if extra_counts.sum() < _MIN_EXTRA_COMPONENTS:
        return
    if n_components.sum() > _MAX_COMPONENTS_PER_OBJECT * n_objects.sum():
        worst = extra_counts.argmax()
        segmenter = "UNetSegmenter" if is_2d else "VolumeSegmenter"
        slice_hint = "" if is_2d else " An object must have the same id in all of its slices."
        raise ValueError(
            f"In {targets.format_sample(indices[worst])}, {n_objects[worst]} id(s) cover "
            f"{n_components[worst]} separate regions, so these look like class masks or "
            f"photographs; expected one id per object.{slice_hint} Class masks are for "
            f"{segmenter}; if their objects never touch, label them with "
            "skimage.measure.label(mask). If objects are disconnected, pass each label image as "
            '{"instances": image}.'
        )
