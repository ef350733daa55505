"""Multilabel masks as one integer a pixel: the index of its combination of classes.

In that form they are cached, resampled and transformed as any other mask.
"""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sksegment._io.checks import check_same_size, read_image_sizes
from sksegment._io.sequence import LazySequence, SampleReader
from sksegment._io.source import ImageSource, MappedSource, Window, cover_with_windows
from sksegment._targets.histogram import LabelHistogram, ValueCounts, count_values
from sksegment._targets.labels import ValueMapping, get_signed_dtype, map_values
from sksegment._targets.masks import MaskTargets, align_with_images, resolve_mask_labels
from sksegment._targets.multilabel import (
    MAX_MULTILABEL_CLASSES,
    MultilabelReader,
    check_multilabel_masks,
    extend_schema,
    match_class_channels,
)
from sksegment._targets.schema import LabelSchema
from sksegment._utils.types import IgnoreIndex, TargetLike

#: Enough for 117 classes in thousands of scans, each of which lacks the labels of other classes.
MAX_COMBINATIONS = 1 << 20
#: The number of values that are compared at a time, which bounds temporary arrays.
_VALUES_PER_BLOCK = 1 << 22
#: The side of the windows in which a large mask is read, by its number of axes.
_WINDOW_SIDES = {2: 1024, 3: 128}
#: Batches are prepared in threads. The lock is not an attribute, so that a table can be pickled.
_TABLE_LOCK = threading.Lock()


def _iter_combinations(mask: np.ndarray) -> Iterator[tuple[list[bytes], np.ndarray, np.ndarray]]:
    """Yield each block's distinct combinations, and the combination and length of each run."""
    class_count = mask.shape[-1]
    pixels = mask.reshape(-1, class_count)
    step = _VALUES_PER_BLOCK // class_count
    for start in range(0, len(pixels), step):
        block = np.ascontiguousarray(pixels[start : start + step])
        is_run_start = np.zeros(len(block), bool)
        is_run_start[0] = True
        is_run_start[1 + np.flatnonzero(block[1:] != block[:-1]) // class_count] = True
        run_starts = np.flatnonzero(is_run_start)
        keys = block[run_starts].view(f"V{class_count}")[:, 0]
        distinct_keys, run_indices = np.unique(keys, return_inverse=True)
        yield distinct_keys.tolist(), run_indices, np.diff(run_starts, append=len(block))


class CombinationTable:
    """Numbers each distinct combination of 1, 0 and -1 when it first occurs.

    Index 0 has no class, and index -1 is unlabelled for every class.
    """

    def __init__(self, class_count: int) -> None:
        self.class_count = class_count
        self._unlabelled_key = b"\xff" * class_count
        self._indices = {bytes(class_count): 0}
        self._rows = np.empty((0, class_count), np.int8)

    def __len__(self) -> int:
        return len(self._indices)

    def get_rows(self) -> np.ndarray:
        """Return the (combinations + 1, classes) values. The last row is that of index -1."""
        with _TABLE_LOCK:
            if len(self._rows) != len(self) + 1:
                content = bytearray().join([*self._indices, self._unlabelled_key])
                self._rows = np.frombuffer(content, np.int8).reshape(-1, self.class_count)
            return self._rows

    def add_combinations(self, keys: list[bytes]) -> np.ndarray:
        """Return the index of each of `keys`, which are the bytes of combinations."""
        with _TABLE_LOCK:
            indices = [
                -1 if key == self._unlabelled_key else self._indices.setdefault(key, len(self))
                for key in keys
            ]
        if len(self) > MAX_COMBINATIONS:
            raise ValueError(
                f"The masks have over {MAX_COMBINATIONS:,} distinct combinations of classes, the "
                "limit for multilabel=True. Check that the classes are on the last axis."
            )
        return np.array(indices, np.int32)

    def encode(self, mask: np.ndarray) -> np.ndarray:
        """Return the int32 index of each pixel of a validated (*size, classes) `mask`."""
        blocks = [
            np.repeat(self.add_combinations(keys)[run_indices], run_lengths)
            for keys, run_indices, run_lengths in _iter_combinations(mask)
        ]
        return np.concatenate(blocks).reshape(mask.shape[:-1])


def _list_windows(source: ImageSource) -> list[Window]:
    return list(cover_with_windows(source.size, _WINDOW_SIDES[len(source.size)]))


@dataclass(frozen=True, eq=False)
class _CombinationReader(SampleReader):
    """Reads a large mask by window, so that its channels are never all in memory."""

    reader: SampleReader
    table: CombinationTable
    spatial_axes: int = 2

    def __call__(self, item: Any, keep: bool = False) -> np.ndarray:
        source = self.reader.open(item)
        if source is None or not source.windowed:
            return self.table.encode(self.reader(item, keep))
        indices = np.empty(source.size, np.int32)
        for window in _list_windows(source):
            indices[window] = self.table.encode(source.read(window))
        return indices

    def open(self, item: Any) -> ImageSource | None:
        source = self.reader.open(item)
        return None if source is None else MappedSource(source, self.table.encode)


@dataclass(frozen=True, eq=False)
class MultilabelTargets(MaskTargets):
    """`raw_masks` and `histogram` hold the indices of `table`.

    Region 0 is the labelled pixels without any class, and region k + 1 is class k.
    """

    channels: LazySequence
    table: CombinationTable
    #: Whether these are the masks of a warm start.
    continues_fit: bool = False

    @cached_property
    def labels(self) -> LazySequence:
        return self.channels

    @cached_property
    def encoded_masks(self) -> LazySequence:
        return self.raw_masks

    @property
    def encoded_dtype(self) -> np.dtype:
        return get_signed_dtype(len(self.value_mapping.values) - 1)

    @cached_property
    def classes(self) -> np.ndarray:
        return np.arange(len(self.schema.labels))

    @property
    def pixel_counts(self) -> np.ndarray:
        return self.region_counts[:, 1:]

    @cached_property
    def region_counts(self) -> np.ndarray:
        return self._count_flagged_pixels(self.flag_regions())

    @cached_property
    def negative_counts(self) -> np.ndarray:
        """The (masks, classes) counts of the pixels that are labelled as not having the class."""
        return self._count_flagged_pixels(self.table.get_rows() == 0)

    def _count_flagged_pixels(self, flags: np.ndarray) -> np.ndarray:
        return np.array([counts @ flags[indices] for indices, counts in self.histogram])

    def flag_regions(self) -> np.ndarray:
        """Return whether each row of `table` belongs to each region."""
        has_class = self.table.get_rows() > 0
        is_background = ~has_class.any(axis=1)
        is_background[-1] = False
        return np.column_stack([is_background, has_class])

    def find_region(self, mask: np.ndarray, region: int) -> np.ndarray:
        flags = self.table.get_rows()[:, region - 1] > 0 if region else self.flag_regions()[:, 0]
        return map_values(mask, flags.take)

    def count_regions(self, mask: np.ndarray) -> np.ndarray:
        indices, counts = count_values(mask)
        return counts @ self.flag_regions()[indices]

    def encode(self, labels: np.ndarray) -> np.ndarray:
        return self.table.encode(labels)

    def decode(self, class_indices: np.ndarray) -> np.ndarray:
        """Return the channels of one mask, or of a window that has a band axis."""
        size = class_indices.shape[: self.channels.spatial_axes]
        return self.table.get_rows()[class_indices.reshape(size)]

    def take(self, indices: np.ndarray) -> "MultilabelTargets":
        subset = super().take(indices)
        channels = LazySequence(subset.raw_masks.items, self.channels.reader)
        return replace(
            self, raw_masks=subset.raw_masks, histogram=subset.histogram, channels=channels
        )


def index_combinations(masks: LazySequence) -> MultilabelTargets:
    """Count the combinations in validated multilabel `masks`, and number them in their order."""
    schema = masks.schema
    assert schema is not None
    if len(schema.labels) > MAX_MULTILABEL_CLASSES:
        raise ValueError(
            f"The masks have {len(schema.labels):,} channels, past the limit of "
            f"{MAX_MULTILABEL_CLASSES:,} classes for multilabel=True."
        )
    table = CombinationTable(len(schema.labels))

    def count_combinations(index: int) -> list[tuple[list[bytes], np.ndarray]]:
        source = masks.open_source(index)
        parts = map(source.read, _list_windows(source)) if source.windowed else [masks.read(index)]
        return [
            (keys, np.bincount(run_indices, run_lengths))
            for part in parts
            for keys, run_indices, run_lengths in _iter_combinations(part)
        ]

    def add_to_table(blocks: list[tuple[list[bytes], np.ndarray]]) -> ValueCounts:
        counts = ((table.add_combinations(keys), counts) for keys, counts in blocks)
        return LabelHistogram.from_counts(counts).sum_over_masks()

    counted = masks.map(count_combinations, "Counting labels")
    histogram = LabelHistogram.from_counts(map(add_to_table, counted))
    indices = LazySequence(masks.items, _CombinationReader(masks.reader, table, masks.spatial_axes))
    identity = ValueMapping(np.arange(len(table)), np.arange(len(table)))
    return MultilabelTargets(indices, identity, schema, histogram, masks, table)


def resolve_training_masks(
    y: TargetLike,
    images: LazySequence,
    *,
    multilabel: bool,
    ignore_index: IgnoreIndex,
    previous_schema: LabelSchema | None = None,
) -> MaskTargets:
    """Validate the masks of `images`. `previous_schema` is that of a warm start's previous fit."""
    if previous_schema is not None and previous_schema.multilabel != multilabel:
        raise ValueError(
            f"warm_start=True cannot change multilabel to {multilabel}. Set it back, or use "
            "warm_start=False."
        )
    if not multilabel:
        return resolve_mask_labels(
            y,
            ignore_index=ignore_index,
            previous_schema=previous_schema,
            spatial_axes=images.spatial_axes,
            images=images,
        )
    if ignore_index == "auto" and previous_schema is not None:
        ignore_index = previous_schema.ignore
    masks = check_multilabel_masks(y, spatial_axes=images.spatial_axes, ignore=ignore_index)
    _check_channels_last(masks, images)
    masks = align_with_images(masks, images)
    if previous_schema is not None:
        assert masks.schema is not None
        masks = match_class_channels(masks, extend_schema(previous_schema, masks.schema))
    targets = index_combinations(masks)
    if not targets.pixel_counts.any() or not targets.negative_counts.any():
        raise ValueError(
            "With multilabel=True, the masks must contain both 1 and 0, or there is nothing to "
            "learn. Negative values and NaN mean unlabelled: use 0 where a class is absent."
        )
    return replace(targets, continues_fit=previous_schema is not None)


def _check_channels_last(masks: LazySequence, images: LazySequence) -> None:
    first_item = masks.items[0]
    if not isinstance(masks.reader, MultilabelReader) or not isinstance(first_item, np.ndarray):
        return
    size = tuple(read_image_sizes(LazySequence(images.items[:1], images.reader))[0].tolist())
    if first_item.shape[1:] == size != first_item.shape[:-1]:
        raise ValueError(
            f"With multilabel=True, classes are on the last axis, but the mask of sample 0 has "
            f"shape {first_item.shape} for an image of size {size}. Use np.moveaxis(mask, 0, -1)."
        )
    if images.spatial_axes == 2:  # a label volume may still be reoriented
        check_same_size(size, first_item.shape[:-1], images.format_sample(0))
