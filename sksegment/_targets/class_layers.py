"""Multilabel masks that are assembled on access from the files or shapes of their classes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sksegment._io.checks import check_same_size
from sksegment._io.reader import ImageReader
from sksegment._io.sequence import LazySequence, SampleReader, as_items, to_object_array
from sksegment._io.source import ImageSource, Window, clip_window, get_window_size
from sksegment._io.volumes.base import VolumeFile
from sksegment._io.volumes.chunked import select_labels
from sksegment._io.volumes.opening import open_volume
from sksegment._targets.colors import Color, get_display_color
from sksegment._targets.multilabel import check_multilabel_masks
from sksegment._targets.schema import LabelSchema
from sksegment._targets.volume_masks import VolumeMaskReader, contains_volumes, reorient_like
from sksegment._utils.paths import PathLike, is_path
from sksegment._utils.types import Size


@dataclass(frozen=True)
class ClassRule:
    """The pixels of a source that have the class `name`."""

    name: str
    band: int = 0
    #: None selects all positive values.
    values: tuple[int, ...] | None = None
    color: Color | None = None


@dataclass(frozen=True)
class ClassLayer:
    """A source and the classes that it labels. NaN, `ignore` and negative values are unlabelled."""

    source: ImageSource
    rules: Sequence[ClassRule]
    ignore: int | None = None
    #: Whether a band with several positive values is an error.
    is_binary: bool = False

    def iter_channels(self, stored: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yield the name, the positive pixels and the unlabelled pixels of each class."""
        for rule in self.rules:
            band = stored[..., rule.band]
            is_labelled = band >= 0
            if self.ignore is not None:
                is_labelled &= band != self.ignore
            is_positive = band > 0 if rule.values is None else np.isin(band, rule.values)
            is_positive &= is_labelled
            if self.is_binary and len(values := band[is_positive]) and values.min() != values.max():
                raise ValueError(
                    f"{self.source.path} must have a binary mask for the class {rule.name!r}, but "
                    f"has values from {values.min():g} to {values.max():g}. Threshold it, or name "
                    "an unlabelled value with ignore_index."
                )
            yield rule.name, is_positive, ~is_labelled


class ChannelStack(ImageSource):
    """The int8 (*size, classes) union of `layers`. A class that none labels has `absent_value`."""

    dtype = np.dtype(np.int8)

    def __init__(
        self,
        reference: ImageSource | Size,
        layers: Sequence[ClassLayer],
        names: Sequence[str],
        absent_value: int = 0,
    ) -> None:
        """`reference` is a source on the same grid, or else the size of an image."""
        self.reference = reference
        if isinstance(reference, ImageSource):
            self.copy_metadata_from(reference)
        else:
            self.size = reference
        self.windowed = self.windowed and all(layer.source.windowed for layer in layers)
        self.path = layers[0].source.path if layers else None
        self.layers = layers
        self.names = names
        self.bands = len(names)
        self.absent_value = absent_value

    @property
    def georeference(self) -> Any:  # type: ignore[override]
        return getattr(self.reference, "georeference", None)

    def read(self, window: Window | None = None) -> np.ndarray:
        size = get_window_size(clip_window(window, self.size))
        # Each class is contiguous while it is filled, which is several times faster.
        stack = np.full((self.bands, *size), self.absent_value, np.int8)
        channels = dict(zip(self.names, stack))
        if self.absent_value:
            for rule in (rule for layer in self.layers for rule in layer.rules):
                channels[rule.name].fill(0)
        for layer in self.layers:
            stored = layer.source.read(window)
            check_same_size(size, stored.shape[:-1], f"the class file {layer.source.path}")
            for name, is_positive, is_unlabelled in layer.iter_channels(stored):
                channel = channels[name]
                if is_unlabelled.any():
                    channel[is_unlabelled & (channel == 0)] = -1
                channel[is_positive] = 1
        return np.moveaxis(stack, 0, -1)


@dataclass(frozen=True, eq=False)
class _StackReader(SampleReader):
    """Returns a boolean mask, or an int8 mask if it has unlabelled pixels."""

    schema: LabelSchema
    spatial_axes: int = 2

    def __call__(self, item: Any, keep: bool = False) -> np.ndarray:
        channels = np.asarray(item)
        return channels if channels.min() < 0 else channels.view(bool)


def create_multilabel_masks(
    stacks: Iterable[ImageSource], names: Sequence[str], colors: Mapping[str, Color] | None = None
) -> LazySequence:
    """Return `stacks` as a loader's target. Names that are only channel indices are omitted."""
    items = to_object_array(stacks)
    if not names:
        raise ValueError("With multilabel=True, the labels must have a class; all are background.")
    colors = colors or {}
    indexed_names = dict(enumerate(names))
    has_names = any(name != str(index) for index, name in indexed_names.items())
    schema = LabelSchema(
        tuple(indexed_names),
        indexed_names if has_names else {},
        {index: colors[name] for index, name in indexed_names.items() if name in colors},
        multilabel=True,
    )
    return LazySequence(items, _StackReader(schema, len(items[0].size)))


def fill_channel_colors(schema: LabelSchema) -> LabelSchema:
    """Give each channel a color. Channel 0 is a class, so it skips the background's color."""
    defaults = {label: get_display_color(label + 1) for label in schema.labels}
    return replace(schema, colors=defaults | schema.colors)


def align_volume(file: VolumeFile, image: LazySequence) -> VolumeFile:
    """Return all bands of `file` on the grid of the only volume in `image`."""
    file = copy(file)
    file.is_segmentation = bool(file.segments)
    return reorient_like(LazySequence(to_object_array([file]), VolumeMaskReader()), image).items[0]


def open_channel_file(file: PathLike | VolumeFile, ignore: int | None = None) -> ClassLayer:
    """Open a file whose classes are its Slicer segments, or else its bands."""
    source = file if isinstance(file, VolumeFile) else ImageReader(physical_values=False).open(file)
    assert source is not None
    if segments := getattr(source, "segments", ()):
        rules = [
            ClassRule(
                item.name, item.layer, None if item.value is None else (item.value,), item.color
            )
            for item in segments
            if item.name.casefold() != "background"
        ]
        return ClassLayer(source, rules)
    return create_band_layer(source, ignore)


def create_band_layer(source: ImageSource, ignore: int | None) -> ClassLayer:
    """Return one class for each band, named after it if all bands have distinct names."""
    names = [band.name for band in source.band_metadata]
    if len(set(filter(None, names))) != source.bands:
        names = list(map(str, range(source.bands)))
    rules = [ClassRule(name, band) for band, name in enumerate(names)]
    return ClassLayer(source, rules, ignore, is_binary=True)


def list_class_names(layers: Iterable[ClassLayer]) -> list[str]:
    return list(dict.fromkeys(rule.name for layer in layers for rule in layer.rules))


def open_multilabel_masks(
    y: Any, ignore_index: object = None, spatial_axes: int | None = None
) -> LazySequence:
    """Validate a set of masks, which may be the paths that `predict_to_folder` returns."""
    if isinstance(y, LazySequence):
        return check_multilabel_masks(y, spatial_axes=spatial_axes)
    ignore = int(ignore_index) if isinstance(ignore_index, int | np.integer) else None
    if not isinstance(y, np.ma.MaskedArray):
        y = as_items(y, "masks")
    if y.dtype == object and all(map(is_path, y)):
        if spatial_axes == 3 or (spatial_axes is None and contains_volumes(y)):
            y = [select_labels(open_volume(path)) for path in y]
        layers = [open_channel_file(file, ignore) for file in y]
        names = list_class_names(layers)
        y = create_multilabel_masks(
            (ChannelStack(layer.source, [layer], names) for layer in layers), names
        )
    return check_multilabel_masks(y, spatial_axes=spatial_axes, ignore=ignore)
