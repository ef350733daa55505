"""Labels from Slicer's segmentations, in which a segment's name identifies its class."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sksegment._io.sequence import LazySequence, to_object_array
from sksegment._io.volumes.base import VolumeFile
from sksegment._io.volumes.segments import Segment
from sksegment._targets.labels import MultilabelRequiredError, ValueMapping
from sksegment._targets.schema import LabelSchema

#: The name of label 0. A segment with this name, in any case, is part of it.
_BACKGROUND = "background"


class SegmentLabels(VolumeFile):
    """A view of a segmentation with one label for each voxel. `file.segments` has the layers."""

    is_segmentation = True

    def __init__(self, file: VolumeFile, labels: dict[str, int]) -> None:
        super().__init__(file.path, file.grid, 1, np.min_scalar_type(max(labels.values())))
        self.logical_path = file.logical_path
        self.file = file
        self.labels = labels

    def decode(self) -> np.ndarray:
        layers = self.file.read()
        labels = self._decode_layer(layers, 0)
        for layer in range(1, layers.shape[3]):
            other = self._decode_layer(layers, layer)
            overlaps = (labels != 0) & (other != 0) & (labels != other)
            if overlaps.any():
                raise MultilabelRequiredError(
                    self._describe_overlaps(labels[overlaps], other[overlaps])
                )
            labels = np.maximum(labels, other)
        return labels.astype(self.dtype, copy=False)[..., None]

    def _decode_layer(self, layers: np.ndarray, layer: int) -> np.ndarray:
        values = layers[..., layer]
        table = {0: 0}
        for segment in self.file.segments:
            if segment.layer != layer:
                continue
            if segment.value is None:
                return segment.compute_mask(layers) * self.dtype.type(self.labels[segment.name])
            table[segment.value] = self.labels[segment.name]
        labels = ValueMapping.from_table(table)(values)
        if labels.min() < 0:
            raise ValueError(
                f"{self.path} contains the value {values[labels < 0][0]}, which none of its "
                "segments has. Save the segmentation again."
            )
        return labels

    def _describe_overlaps(self, first: np.ndarray, second: np.ndarray) -> str:
        names = {label: name for name, label in self.labels.items()}
        pairs = np.unique(np.stack([first, second], axis=1), axis=0).tolist()
        description = ", ".join(f"{names[one]!r} and {names[other]!r}" for one, other in pairs)
        return (
            f"The segments {description} of {self.path} overlap in {len(first):,} voxel(s), but a "
            "voxel has one class. Subtract one from the other with Slicer's Logical operators, "
            "or load the file with multilabel=True."
        )

    def list_inputs(self) -> list[Path]:
        return self.file.list_inputs()


def _assign_labels(segments: Sequence[Segment]) -> dict[str, int]:
    """Keep the stored values if they match the names one to one. Else number the sorted names."""
    names = {segment.name for segment in segments}
    backgrounds = {name: 0 for name in names if name.casefold() == _BACKGROUND}
    pairs = {(item.name, item.value) for item in segments if item.name not in backgrounds}
    labels = {name: value for name, value in pairs if value}
    if len(set(labels.values())) < len(pairs):
        labels = {name: label for label, name in enumerate(sorted(names - {*backgrounds}), 1)}
    return backgrounds | labels


def resolve_segments(items: np.ndarray) -> tuple[np.ndarray, LabelSchema | None]:
    """Return `items` with the same label for each segment name in all files, and their schema."""
    files = [item for item in items if isinstance(item, VolumeFile) and item.segments]
    if not files:
        return items, None
    segments = [segment for file in files for segment in file.segments]
    labels = _assign_labels(segments)
    if len(files) < len(items) and any(labels[item.name] != item.value for item in segments):
        raise ValueError(
            f"Only {len(files)} of {len(items)} label volumes, such as {files[0].path}, name their "
            "segments, and their values do not identify the classes of the others. Save all as "
            ".seg.nrrd, or all as label maps with the same values."
        )
    names = {label: name for name, label in labels.items()} | {0: _BACKGROUND}
    colors = {labels[item.name]: item.color for item in reversed(segments) if item.color}
    colors.pop(0, None)
    views = {file: SegmentLabels(file, labels) for file in files}
    resolved = (views.get(item, item) if isinstance(item, VolumeFile) else item for item in items)
    schema = LabelSchema(tuple(names), dict(sorted(names.items())), colors)  # type: ignore[arg-type]
    return to_object_array(resolved), schema


def relabel_segments(masks: LazySequence, target: LabelSchema | None) -> LazySequence:
    """Give the segments in `masks` the labels that have the same names in `target`."""
    schema = masks.schema
    if schema is None or target is None or masks.is_dense:
        return masks
    if not all(isinstance(item, VolumeFile) and item.is_segmentation for item in masks.items):
        return masks
    target_labels = {name: label for label, name in target.names.items()}
    table = {
        label: target_labels[name]
        for label, name in schema.names.items()
        if label and name in target_labels
    }
    if not table:  # the names are of another vocabulary, so only the values can match
        return masks
    unused_label = 1 + max((*target.labels, *target.names, *schema.labels, *schema.names))
    for label in sorted({*schema.labels, *schema.names} - {0, *table}):
        table[label] = unused_label
        unused_label += 1
    table[0] = 0
    schema = replace(
        schema,
        labels=tuple(table[label] for label in schema.labels),
        names={table[label]: name for label, name in schema.names.items()},
        colors={table[label]: color for label, color in schema.colors.items() if label in table},
    )
    return masks.map_pixels(ValueMapping.from_table(table), schema)


def list_segments(schema: LabelSchema) -> list[Segment]:
    """Return a segment for each class of `schema` other than the background."""
    return [
        Segment(schema.get_name(label), schema.get_color(label), label)
        for label in schema.labels
        if label
    ]
