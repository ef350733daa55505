"""Entry points that read 2-D and 3-D masks in any accepted form and resolve their schema."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sksegment._io.checks import check_same_length, check_same_size
from sksegment._io.files import is_file
from sksegment._io.reader import open_large_labels
from sksegment._io.sequence import FrameSequence, LazySequence, as_items, to_object_array
from sksegment._io.source import ImageSource, cover_with_windows
from sksegment._targets.class_values import may_be_grey_levels
from sksegment._targets.histogram import LabelHistogram, ValueCounts, count_values
from sksegment._targets.ignore_index import (
    LOW_IDS,
    UINT8_MAX,
    check_label_encoding,
    has_255_with_low_ids,
    resolve_ignore_index,
)
from sksegment._targets.label_frames import expand_label_stacks
from sksegment._targets.labels import (
    MAX_LABEL,
    MultilabelRequiredError,
    ValueMapping,
    check_class_count,
    fill_masked,
    is_class,
)
from sksegment._targets.mask_files import MaskReader
from sksegment._targets.mask_statistics import create_mask_reader
from sksegment._targets.mask_validation import (
    check_min_class_count,
    check_no_outlier_values,
    check_no_unlabelled_slices,
    check_not_instance_ids,
    check_not_photographs,
    check_not_strokes,
)
from sksegment._targets.multilabel import (
    check_multilabel_masks,
    check_not_multilabel,
    match_class_channels,
)
from sksegment._targets.schema import (
    LabelSchema,
    find_common_schema,
    get_schema,
    match_labels_by_color,
)
from sksegment._targets.segment_labels import relabel_segments
from sksegment._targets.volume_masks import check_volume_masks, contains_volumes, reorient_like
from sksegment._utils.types import IgnoreIndex, TargetLike


def _to_mask_items(y: TargetLike) -> np.ndarray:
    return as_items(fill_masked(y) if isinstance(y, np.ndarray) else y, "masks")


def check_masks(y: TargetLike, *, spatial_axes: int = 2) -> LazySequence:
    """Return `y` as a lazy sequence of integer arrays, without resolving the meaning of 255.

    The schema of arrays that were taken from a loader's masks applies to all items.
    """
    check_not_multilabel(y)
    if spatial_axes == 3 or contains_volumes(y):
        return check_volume_masks(y)
    if isinstance(y, FrameSequence):
        y = y.items
    if isinstance(y, LazySequence):
        return y
    items = _to_mask_items(y)
    if items.dtype != object and items.ndim < 3:
        raise ValueError(
            f"Expected masks of shape (n, height, width); got {items.shape}. Wrap a single mask "
            "in a list."
        )
    reader = MaskReader()
    if items.dtype == object:
        items = to_object_array(open_large_labels(item) or item for item in items)
        if files := [item for item in items if is_file(item)]:
            reader = create_mask_reader(files)
        reader = replace(reader, schema=find_common_schema(items) or reader.schema)
    return LazySequence(items, reader)


def _check_masks_of_images(
    y: TargetLike, images: LazySequence | None, spatial_axes: int
) -> LazySequence:
    """For 2-D `images`, a label stack holds a mask for each frame. Otherwise it is a volume."""
    if images is not None and images.spatial_axes == 2:
        y = expand_label_stacks(y, images)
    return check_masks(y, spatial_axes=spatial_axes)


def as_mask_batch(y: Any) -> Any:
    """Add a sample axis if `y` is a single mask."""
    if isinstance(y, LazySequence | Iterator):
        return y
    is_loaded_mask = isinstance(y, np.ndarray) and y.ndim == 2 and get_schema(y) is not None
    if is_loaded_mask or is_file(y) or isinstance(y, ImageSource):
        return [y]
    items = _to_mask_items(y)
    if items.dtype != object:
        return np.atleast_2d(items)[None] if items.ndim < 3 else items
    first = items[0]
    if is_file(first) or isinstance(first, ImageSource | Mapping) or np.ndim(first) >= 2:
        return items
    return to_object_array([np.atleast_2d(items.tolist())])


def compute_label_histogram(masks: LazySequence) -> LabelHistogram:
    """Count the labels of each mask. Files that a loader has counted are not read again."""

    def count_labels(index: int) -> ValueCounts:
        if isinstance(masks.reader, MaskReader):
            counts = masks.reader.get_cached_counts(masks.items[index])
            if counts is not None:
                return counts
        source = masks.open_source(index)
        if not source.windowed:
            return count_values(masks.read(index))
        windows = map(source.read, cover_with_windows(source.size))
        return LabelHistogram.from_counts(map(count_values, windows)).sum_over_masks()

    return LabelHistogram.from_counts(masks.map(count_labels, "Counting labels"))


def refine_histogram(masks: LazySequence, stacked: LabelHistogram) -> LabelHistogram:
    """Return a histogram for `find_classes`: `stacked`, unless per-mask counts are needed."""
    if not may_be_grey_levels(stacked):
        if UINT8_MAX not in stacked.values or not np.isin(LOW_IDS, stacked.values).any():
            return stacked
        # The first masks usually suffice to show that 255 is unlabelled.
        first_masks = LazySequence(masks.items[:4], masks.reader)
        if has_255_with_low_ids(compute_label_histogram(first_masks)):
            return stacked
    return compute_label_histogram(masks)


def find_classes(
    masks: LazySequence,
    histogram: LabelHistogram,
    ignore_index: IgnoreIndex,
) -> tuple[np.ndarray, int | None]:
    """Return the classes and the resolved `ignore_index` of masks, without a model's schema."""
    if ignore_index == "auto":
        check_no_outlier_values(masks, histogram)
    ignore, _ = resolve_ignore_index(histogram, ignore_index, masks.format_sample, masks.schema)
    return _select_classes(histogram, ignore), ignore


def _select_classes(histogram: LabelHistogram, ignore: int | None) -> np.ndarray:
    classes = histogram.values[is_class(histogram.values, ignore)]
    check_class_count(len(classes))
    if len(classes) and classes[-1] > MAX_LABEL:
        raise ValueError(
            f"Labels must be at most {MAX_LABEL:,}; got {classes[-1]:,}. Renumber them."
        )
    return classes


def relabel_by_color(masks: LazySequence, schema: LabelSchema | None) -> LazySequence:
    """Relabel `masks` with the labels that have the same colors in `schema`."""
    matches = match_labels_by_color(masks.schema, schema)
    if masks.schema is None or not matches:
        return masks
    table = {label: matches.get(label, label) for label in masks.schema.labels}
    return masks.map_pixels(ValueMapping.from_table(table))


def _check_compatible_schemas(loader_schema: LabelSchema, model_schema: LabelSchema) -> None:
    """Reject masks whose labels have another meaning than the same labels of a model."""
    model_labels = {name: label for label, name in model_schema.names.items()}
    for label, name in loader_schema.names.items():
        if model_schema.names.get(label) != name and name in model_labels:
            raise ValueError(
                f"The class {name!r} is {label} in y, but {model_labels[name]} in the model. Load "
                f"y with the model's classes, in this order: {list(model_labels)}."
            )
    if loader_schema.ignore == UINT8_MAX and UINT8_MAX in model_schema.labels:
        raise ValueError(
            "y was loaded with 255 as unlabelled, but 255 is a class of the model. Load y with "
            "ignore_index=None."
        )
    if (
        loader_schema.settled
        and UINT8_MAX in loader_schema.labels
        and model_schema.ignore == UINT8_MAX
    ):
        raise ValueError(
            "y was loaded with 255 as a class, but 255 is unlabelled for the model. Load y with "
            "the ignore_index of the training masks."
        )


@dataclass(frozen=True, eq=False)
class MaskTargets:
    """Masks with a resolved schema."""

    #: The masks with their raw values, and the mapping from those values to labels.
    raw_masks: LazySequence
    value_mapping: ValueMapping
    schema: LabelSchema
    #: The label counts, with -1 for unlabelled.
    histogram: LabelHistogram

    def __len__(self) -> int:
        return len(self.raw_masks)

    @cached_property
    def labels(self) -> LazySequence:
        """The masks as labels, with -1 for unlabelled. The sequence has the schema."""
        return self._apply_mapping(self.value_mapping, self.schema)

    @cached_property
    def encoded_masks(self) -> LazySequence:
        """The masks as indices into ``schema.labels``, with -1 for unlabelled."""
        mapping = self.value_mapping
        return self._apply_mapping(ValueMapping(mapping.values, self.encode(mapping.results)))

    def _apply_mapping(
        self, mapping: ValueMapping, schema: LabelSchema | None = None
    ) -> LazySequence:
        masks = self.raw_masks
        if masks.is_dense:
            # Callers use dense `items` directly, which would bypass the mapping.
            masks = LazySequence(to_object_array(masks.items), masks.reader)
        return masks.map_pixels(mapping, schema)

    @property
    def encoded_dtype(self) -> np.dtype:
        return self.schema.encoded_dtype

    @cached_property
    def classes(self) -> np.ndarray:
        """The sorted labels, in the dtype of the user's masks if it can represent them."""
        labels = np.array(self.schema.labels, self.schema.label_dtype)
        first = self.raw_masks.items[0]
        dtype = (
            first.dtype if isinstance(first, np.ndarray) else self.raw_masks.open_source(0).dtype
        )
        with np.errstate(over="ignore"):
            converted = labels.astype(dtype.name)
        return converted if (converted == labels.astype(np.int64)).all() else labels

    @property
    def pixel_counts(self) -> np.ndarray:
        """The (masks, classes) pixel counts."""
        return self.histogram.to_dense(np.array(self.schema.labels))

    @cached_property
    def region_counts(self) -> np.ndarray:
        """The (masks, regions) pixel counts. Patches are sampled by region, here by class."""
        return self.pixel_counts

    @property
    def labelled_areas(self) -> np.ndarray:
        """The number of labelled pixels in each mask."""
        return self.histogram.count_pixels(self.histogram.values)

    def find_region(self, mask: np.ndarray, region: int) -> np.ndarray:
        """Flag the pixels of an encoded `mask` that belong to `region`."""
        return mask == region

    def count_regions(self, mask: np.ndarray) -> np.ndarray:
        """Return the pixel count of each region in an encoded `mask`."""
        return np.bincount(mask[mask >= 0], minlength=len(self.classes))

    def encode(self, labels: np.ndarray) -> np.ndarray:
        return self.schema.encode(labels)

    def decode(self, class_indices: np.ndarray) -> np.ndarray:
        return self.schema.decode(class_indices)

    def take(self, indices: np.ndarray) -> "MaskTargets":
        """Return the masks at `indices`, with the schema of the whole data set."""
        indices = np.arange(len(self))[indices]
        masks = LazySequence(self.raw_masks.items[indices], self.raw_masks.reader)
        return MaskTargets(masks, self.value_mapping, self.schema, self.histogram.take(indices))


def _resolve_schema(
    raw_masks: LazySequence,
    histogram: LabelHistogram,
    ignore_index: IgnoreIndex,
    model_schema: LabelSchema | None,
) -> MaskTargets:
    """Combine `ignore_index`, `model_schema`, the loader's schema and the values of the masks."""
    loader_schema = raw_masks.schema or LabelSchema((), settled=False)
    if model_schema is not None and UINT8_MAX in model_schema.labels:
        model_schema = replace(model_schema, settled=True)
    if ignore_index == "auto":
        check_no_outlier_values(raw_masks, histogram)
    # A loader has already mapped its own ignore value to -1.
    ignore, is_resolved = resolve_ignore_index(
        histogram, ignore_index, raw_masks.format_sample, model_schema, loader_schema
    )
    matches = match_labels_by_color(loader_schema, model_schema)
    values = _select_classes(histogram, ignore).tolist()
    table = {value: matches.get(value, value) for value in values}
    labels = set(table.values())
    names = {matches.get(label, label): name for label, name in loader_schema.names.items()}
    colors = {matches.get(label, label): color for label, color in loader_schema.colors.items()}
    if model_schema is not None:
        _check_compatible_schemas(loader_schema, model_schema)
        if ignore_index is not None:
            compared = labels - {UINT8_MAX} if UINT8_MAX in model_schema.labels else labels
            check_label_encoding(model_schema.labels, sorted(compared), "the model", "y")
        labels.update(model_schema.labels)
        names |= model_schema.names
        colors |= model_schema.colors
    mapping = ValueMapping.from_table(table)
    schema = LabelSchema(tuple(labels), names, colors, ignore, is_resolved)
    return MaskTargets(raw_masks, mapping, schema, histogram.relabel(mapping))


def read_masks(
    y: TargetLike, *, ignore_index: IgnoreIndex = "auto", spatial_axes: int = 2
) -> MaskTargets:
    """Resolve the schema of masks, without the checks that apply to training masks."""
    raw_masks = check_masks(y, spatial_axes=spatial_axes)
    return _resolve_schema(raw_masks, compute_label_histogram(raw_masks), ignore_index, None)


def align_with_images(masks: LazySequence, images: LazySequence | None) -> LazySequence:
    """Check that there is one mask for each image, and put label volumes on their images' grids."""
    if images is None:
        return masks
    check_same_length(images, masks)
    if images.spatial_axes == 2:
        # The size of a 2-D mask is checked when it is read, which avoids decoding it twice.
        return masks
    masks = reorient_like(masks, images)
    for index in range(len(masks)):
        check_same_size(
            images.open_source(index).shape,
            masks.open_source(index).size,
            images.format_sample(index),
        )
    return masks


def resolve_mask_labels(
    y: TargetLike,
    *,
    ignore_index: IgnoreIndex = "auto",
    previous_schema: LabelSchema | None = None,
    spatial_axes: int = 2,
    images: LazySequence | None = None,
) -> MaskTargets:
    """Validate 2-D or 3-D training masks and resolve their schema.

    `previous_schema` is the schema of the previous fit in a warm start. `images` enables the
    length check, the stroke check, and the reorientation and size check of label volumes.
    """
    raw_masks = _check_masks_of_images(y, images, spatial_axes)
    if raw_masks.spatial_axes > spatial_axes:
        raise MultilabelRequiredError(
            "These masks have three axes. If they are volumes, use VolumeSegmenter. If they have "
            "one channel per class, take the argmax or set multilabel=True."
        )
    raw_masks = relabel_segments(align_with_images(raw_masks, images), previous_schema)
    histogram = compute_label_histogram(raw_masks)
    # Class names or an explicit ignore_index declare that the values are classes.
    is_declared = ignore_index != "auto" or bool(raw_masks.schema and raw_masks.schema.names)
    if not is_declared:
        check_not_photographs(raw_masks, histogram)
        check_not_instance_ids(raw_masks, histogram)
    masks = _resolve_schema(raw_masks, histogram, ignore_index, previous_schema)
    check_min_class_count(masks.schema, histogram, masks.histogram)
    if images is not None and not is_declared:
        check_not_strokes(images, masks.labels, masks.histogram)
    if raw_masks.spatial_axes == 3 and ignore_index is not None:
        check_no_unlabelled_slices(masks.encoded_masks)
    return masks


def read_masks_with_schema(
    y: TargetLike,
    schema: LabelSchema,
    *,
    spatial_axes: int = 2,
    images: LazySequence | None = None,
) -> LazySequence:
    """Return 2-D or 3-D masks as the labels of a model's `schema`, with -1 for unlabelled.

    Labels that are not in `schema` are kept, so that they count as false negatives. `images`
    enables the length check, and the reorientation and size check of label volumes. A
    multilabel `schema` gives masks with its channels.
    """
    if schema.multilabel:
        channels = check_multilabel_masks(y, spatial_axes=spatial_axes, ignore=schema.ignore)
        return match_class_channels(align_with_images(channels, images), schema)
    raw_masks = _check_masks_of_images(y, images, spatial_axes)
    raw_masks = relabel_segments(align_with_images(raw_masks, images), schema)
    masks = _resolve_schema(raw_masks, compute_label_histogram(raw_masks), "auto", schema)
    return replace(masks, schema=replace(masks.schema, settled=True)).labels
