"""Masks that are merged from one file per object or one file per class."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from sksegment._io.checks import check_same_size
from sksegment._io.files import read_header
from sksegment._io.sequence import LazySequence, SampleReader, to_object_array
from sksegment._targets.histogram import count_values
from sksegment._targets.mask_files import MaskReader
from sksegment._targets.mask_statistics import create_mask_reader
from sksegment._targets.schema import LabelSchema
from sksegment._utils.progress import parallel_map
from sksegment._utils.types import Size
from sksegment.datasets._class_files import ClassFiles, merge_class_layers
from sksegment.datasets._occlusion import (
    Layer,
    check_no_erased_classes,
    count_top_layers,
    warn_partial_overlaps,
)
from sksegment.datasets._pairing import Sample


@dataclass(frozen=True)
class MaskLayers:
    """The (path, reader index) of each file of one mask, from bottom to top."""

    files: tuple[tuple[str, int], ...]
    #: The size of a mask that has no files.
    size: Size = ()


@dataclass(frozen=True)
class MaskLayerReader(SampleReader):
    """Composites `MaskLayers`, with label 0 as transparent."""

    readers: tuple[MaskReader, ...]
    schema: LabelSchema
    #: Whether the positive pixels of `readers[index]` get the label ``index + 1``.
    one_class_per_reader: bool = False

    def __call__(self, item: MaskLayers, keep: bool = False) -> np.ndarray:
        merged = None
        for path, index in item.files:
            layer = self.readers[index](path, keep)
            if merged is None:
                merged = np.zeros(layer.shape, self.schema.label_dtype)
            merged[(layer < 0) & (merged == 0)] = -1
            foreground = layer > 0
            merged[foreground] = index + 1 if self.one_class_per_reader else layer[foreground]
        return np.zeros(item.size, self.schema.label_dtype) if merged is None else merged

    def _iter_regions(self, item: MaskLayers) -> Iterator[tuple[str, int, np.ndarray]]:
        """Yield the path, label and boolean mask of each class in each file."""
        for path, index in item.files:
            layer = self.readers[index](path, True)
            if self.one_class_per_reader:
                yield path, index + 1, layer > 0
                continue
            labels, _ = count_values(layer)
            yield from ((path, label, layer == label) for label in labels[labels > 0].tolist())

    def measure_layers(self, item: MaskLayers) -> list[Layer]:
        regions = []
        for path, label, region in self._iter_regions(item):
            regions.append((path, label, region.shape, np.flatnonzero(region)))
        if not regions:
            return []
        first_path, _, size, _ = regions[0]
        top_indices = np.zeros(size, np.min_scalar_type(len(regions))).ravel()
        for index, (path, _, region_size, pixels) in enumerate(regions):
            check_same_size(size, region_size, f"the pair {first_path} and {path}")
            top_indices[pixels] = index
        return [
            Layer(
                path,
                self.schema.get_name(label),
                len(pixels),
                count_top_layers(top_indices[pixels]),
            )
            for path, label, _, pixels in regions
        ]


def get_snapped_counts(reader: SampleReader) -> dict[str, int]:
    """Return the number of pixels that `reader` snaps to a class value, by file."""
    readers = reader.readers if isinstance(reader, MaskLayerReader) else (reader,)
    caches = [part.cache for part in readers if isinstance(part, MaskReader) and part.cache]
    return {path: count for cache in caches for path, count in cache.snapped_counts.items()}


def _create_merged_masks(items: np.ndarray, reader: MaskLayerReader, hint: str) -> LazySequence:
    if len(reader.schema.labels) > 2:
        layers = list(parallel_map(reader.measure_layers, list(items), "Checking overlaps"))
        check_no_erased_classes(layers, hint)
        warn_partial_overlaps(layers)
    return LazySequence(items, reader)


def merge_object_masks(samples: list[Sample], reader: MaskReader) -> LazySequence:
    """Return one mask per image, from files that share the label encoding of `reader`."""
    assert reader.schema is not None
    items = (
        MaskLayers(tuple((str(path), 0) for path in sample.targets), read_header(sample.image).size)
        for sample in samples
    )
    schema = replace(reader.schema, labels=(0, *reader.schema.labels))
    hint = "Later files overwrite earlier ones: name the inner class's files so that they are last."
    return _create_merged_masks(to_object_array(items), MaskLayerReader((reader,), schema), hint)


def merge_class_masks(class_files: ClassFiles, *, is_ordered: bool) -> LazySequence:
    """Return one mask per sample. Classes may overlap only if the user has ordered them."""
    layers = [
        [(str(path), index) for index, paths in files.items() for path in paths]
        for files in class_files.files
    ]
    readers = tuple(
        create_mask_reader(
            [str(path) for files in class_files.files for path in files.get(index, ())]
        )
        for index in range(len(class_files.names))
    )
    items = to_object_array(MaskLayers(tuple(files)) for files in layers)
    reader = MaskLayerReader(readers, class_files.schema, one_class_per_reader=True)
    if is_ordered:
        hint = "Later classes overwrite earlier ones: list the inner class last in `masks`."
        return _create_merged_masks(items, reader, hint)

    def check_disjoint(item: MaskLayers) -> None:
        arrays = ((path, index, readers[index](path)) for path, index in item.files)
        merge_class_layers(arrays, class_files.names)

    list(parallel_map(check_disjoint, list(items), "Checking overlaps"))
    return LazySequence(items, reader)
