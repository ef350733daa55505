"""Multilabel targets from class files, files with a channel per class, and label images."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sksegment._io.files import read_header
from sksegment._io.sequence import LazySequence, to_object_array
from sksegment._io.source import ImageSource
from sksegment._io.volumes.base import VolumeFile
from sksegment._io.volumes.slices import SliceDirectory
from sksegment._targets.class_layers import (
    ChannelStack,
    ClassLayer,
    ClassRule,
    align_volume,
    create_multilabel_masks,
    list_class_names,
    open_channel_file,
)
from sksegment._targets.masks import read_masks
from sksegment._targets.schema import LabelSchema
from sksegment._targets.volume_masks import check_volume_masks, reorient_like
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.params import BOOL, check_param
from sksegment._utils.types import IgnoreIndex
from sksegment.datasets._class_files import ClassFiles
from sksegment.datasets._nnunet import find_declared_labels

#: A 2-D file, or an opened volume.
type _LabelFile = str | VolumeFile
#: Files, each with the index of its sample.
type _IndexedFiles = list[tuple[int, _LabelFile]]


def check_multilabel_params(multilabel: bool, absent_classes: str | None) -> None:
    check_param("multilabel", multilabel, BOOL)
    check_param("absent_classes", absent_classes, None, "empty", "missing")
    if absent_classes is not None and not multilabel:
        raise ValueError(f"absent_classes={absent_classes!r} requires multilabel=True.")


def list_label_rules(schema: LabelSchema) -> list[ClassRule]:
    """Return one class for each label of `schema` other than the background."""
    return [
        ClassRule(schema.get_name(label), values=(label,), color=schema.colors.get(label))
        for label in schema.labels
        if label
    ]


def rename_channels(layer: ClassLayer, names: Sequence[str]) -> ClassLayer:
    """Give `names` to the classes of `layer` by position, unless they all occur in `names`."""
    own_names = list_class_names([layer])
    if set(own_names) <= set(names):
        return layer
    if len(own_names) != len(names) or not all(map(str.isdecimal, own_names)):
        raise ValueError(
            f"{layer.source.path} has the classes {format_truncated_list(own_names, 20)}; expected "
            f"{format_truncated_list(list(names), 20)}. List each of its classes."
        )
    renaming = dict(zip(own_names, names))
    return replace(layer, rules=[replace(rule, name=renaming[rule.name]) for rule in layer.rules])


def _has_channels(file: _LabelFile) -> bool:
    if isinstance(file, VolumeFile):
        return bool(file.segments) or (file.bands > 1 and not isinstance(file, SliceDirectory))
    header = read_header(file)
    has_band_name = any(band.name for band in header.band_metadata)
    return (header.bands > 1 or has_band_name) and not header.has_palette


def _parse_regions(classes: Mapping[Any, Any]) -> list[ClassRule]:
    """Return the classes of a dict from name to the stored ids, which classes may share."""
    rules = []
    for name, entry in classes.items():
        ids = np.atleast_1d(entry)
        if name is None or isinstance(entry, tuple) or ids.ndim > 1 or ids.dtype.kind not in "iu":
            raise ValueError(
                "With multilabel=True, classes must map each name to an id or a list of ids; got "
                f"{name!r}: {entry!r}. Pass an unlabelled value as ignore_index."
            )
        if ids.any():
            rules.append(ClassRule(str(name), values=tuple(ids.tolist())))
    return rules


@dataclass(frozen=True)
class MultilabelLoader:
    """Builds the target of 2-D or 3-D `images`. The other fields are the loader's parameters."""

    images: LazySequence
    classes: Iterable[Any] | None
    ignore_index: IgnoreIndex
    absent_classes: str | None
    #: The opened label volumes, by logical path. None for 2-D images.
    volumes: Mapping[Path, VolumeFile] | None = None

    def load_class_files(self, class_files: ClassFiles, *, is_binary: bool) -> LazySequence:
        """Load one file for each class. Without `is_binary`, all positive values are the class."""
        if self.classes is not None:
            raise ValueError("If masks has one file per class, omit classes.")
        layers: list[list[ClassLayer]] = [[] for _ in class_files.files]
        for class_index, name in enumerate(class_files.names):
            files = self._index_files(entry.get(class_index, []) for entry in class_files.files)
            masks = self._read_labels(files, self.ignore_index)
            for position, (index, file) in enumerate(files):
                source = _open_source(masks, position, file)
                layers[index].append(ClassLayer(source, [ClassRule(name)], is_binary=is_binary))
        return self._stack(layers, class_files.names, validates=is_binary)

    def load_files(self, targets: Sequence[Sequence[Path]]) -> LazySequence:
        """Load the files of each sample, each of which may have several classes."""
        files = self._index_files(targets)
        has_channels = not isinstance(self.classes, Mapping) and any(
            _has_channels(file) for _, file in files
        )
        opened = self._open_channel_files(files) if has_channels else self._open_label_files(files)
        names = list_class_names(opened)
        if self.classes is not None and not isinstance(self.classes, Mapping):
            names = list(dict.fromkeys(map(str, self.classes)))
            opened = [rename_channels(layer, names) for layer in opened]
        layers: list[list[ClassLayer]] = [[] for _ in targets]
        for (index, _), layer in zip(files, opened):
            if layer.is_binary and layer.rules[0].name == "0" and len(layer.rules) != len(names):
                raise ValueError(
                    f"{layer.source.path} has {len(layer.rules)} unnamed channel(s), but the masks "
                    f"have {len(names)} classes. Save all masks with the same channels."
                )
            layers[index].append(layer)
        # MVTec's samples without a file are empty by definition.
        loader = self if all(layers) else replace(self, absent_classes="empty")
        return loader._stack(layers, names, validates=has_channels)

    def _index_files(self, targets: Iterable[Sequence[Path]]) -> _IndexedFiles:
        return [
            (index, str(path) if self.volumes is None else self.volumes[path])
            for index, paths in enumerate(targets)
            for path in paths
        ]

    def _read_labels(self, files: _IndexedFiles, ignore_index: IgnoreIndex) -> LazySequence:
        """Return `files` as masks with one label per pixel, on the grids of their images."""
        masks: Any = to_object_array(file for _, file in files)
        if self.volumes is not None:
            images = self.images.items[[index for index, _ in files]]
            references = LazySequence(images, self.images.reader)
            masks = reorient_like(check_volume_masks(masks), references)
        axes = self.images.spatial_axes
        return read_masks(masks, ignore_index=ignore_index, spatial_axes=axes).labels

    def _open_channel_files(self, files: _IndexedFiles) -> list[ClassLayer]:
        ignore = self.ignore_index if isinstance(self.ignore_index, int | np.integer) else None
        layers = []
        for index, file in files:
            layer = open_channel_file(file, ignore)
            if isinstance(file, VolumeFile):
                image = LazySequence(self.images.items[[index]], self.images.reader)
                layer = replace(layer, source=align_volume(file, image))
            layers.append(layer)
        return layers

    def _open_label_files(self, files: _IndexedFiles) -> list[ClassLayer]:
        """Open label images, whose classes are nnU-Net's regions, `classes` or their labels."""
        paths = (Path(file.path if isinstance(file, VolumeFile) else file) for _, file in files)
        declared = find_declared_labels(paths, multilabel=True)
        if declared is None:
            masks = self._read_labels(files, self.ignore_index)
            assert masks.schema is not None
            rules = list_label_rules(masks.schema)
        else:
            masks = self._read_labels(files, declared.resolve_ignore_index(self.ignore_index))
            masks = declared.relabel_masks(masks)
            rules = _parse_regions(declared.regions)
        if isinstance(self.classes, Mapping):
            rules = _parse_regions(self.classes)
        return [
            ClassLayer(_open_source(masks, position, file), rules)
            for position, (_, file) in enumerate(files)
        ]

    def _stack(
        self, layers: list[list[ClassLayer]], names: list[str], *, validates: bool
    ) -> LazySequence:
        stacks = []
        absent_value = -1 if self.absent_classes == "missing" else 0
        for index, sample_layers in enumerate(layers):
            present = set(list_class_names(sample_layers))
            if self.absent_classes is None and len(present) < len(names):
                absent = format_truncated_list([name for name in names if name not in present])
                raise ValueError(
                    f"There is no file or segment of {absent} for "
                    f'{self.images.format_sample(index)}. Pass absent_classes="empty" if such a '
                    'class does not occur in its image, or absent_classes="missing" if it was not '
                    "labelled there."
                )
            image = self.images.open_source(index)
            stacks.append(ChannelStack(image, sample_layers, names, absent_value))
        rules = [rule for entries in layers for layer in entries for rule in layer.rules]
        colors = {rule.name: rule.color for rule in reversed(rules) if rule.color}
        masks = create_multilabel_masks(stacks, names, colors)

        def validate_mask(index: int) -> None:
            if not stacks[index].windowed:
                masks.read(index)

        if validates or self.volumes is not None:
            list(masks.map(validate_mask, "Checking masks"))
        return masks


def _open_source(masks: LazySequence, index: int, file: _LabelFile) -> ImageSource:
    """Return a source that refers to no other sample, so that it pickles as one path."""
    source = LazySequence(masks.items[[index]], masks.reader).open_source(0)
    source.path = file.path if isinstance(file, VolumeFile) else file
    return source
