"""Decoding of one mask, from an array or a file, to integer labels."""

from collections.abc import Container
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from sksegment._io.cache import decode_cached
from sksegment._io.decoding import OUTPUT_MARKER, DecodedImage
from sksegment._io.files import FileVersion, get_file_version, is_file
from sksegment._io.sequence import SampleReader
from sksegment._io.source import ImageSource, MappedSource
from sksegment._targets.colors import colors_to_labels, pack_colors, packed_colors_to_labels
from sksegment._targets.histogram import LabelHistogram, ValueCounts, count_values
from sksegment._targets.labels import (
    MultilabelRequiredError,
    ValueMapping,
    as_labels,
    format_labels,
    get_signed_dtype,
    map_values,
)
from sksegment._targets.schema import LabelSchema
from sksegment._targets.snapping import snap_to_class_values
from sksegment._utils.paths import is_path


@dataclass(frozen=True, eq=False)
class FileEncoding:
    """How the integers of a mask file encode labels."""

    #: "labels" is the exact output of `write_mask`, "alpha" is one color of varying opacity, and
    #: "filled" is one opaque color.
    mode: Literal["labels", "grey", "bit", "palette", "rgb", "alpha", "filled"]
    #: The color label of each palette entry.
    palette: np.ndarray | None = None
    #: The packed color of an "alpha" or "filled" mask.
    fill_color: int | None = None


#: The encoding of a file, and its stored integers.
_UnpackedMask = tuple[FileEncoding, np.ndarray]


def _unpack_alpha(color: np.ndarray, alpha: np.ndarray) -> _UnpackedMask | None:
    """Unpack a file whose `color` is uniform. Return None if `alpha` has no information."""
    is_uniform_alpha = alpha.min() == alpha.max()
    if not (color == color[0, 0]).all():
        if is_uniform_alpha:
            return None
        raise ValueError(
            "the mask is partly transparent, which could mean background or unlabelled. Flatten "
            "it onto a color that no class has."
        )
    fill_color = int(pack_colors(np.broadcast_to(color[0, 0], 3)))
    if not is_uniform_alpha or not alpha.any():
        return FileEncoding("alpha", fill_color=fill_color), alpha
    if color.dtype != np.uint8:
        return None
    return FileEncoding("filled", fill_color=fill_color), np.full(alpha.shape, fill_color, np.int32)


def _unpack_channels(image: DecodedImage, pixels: np.ndarray) -> _UnpackedMask:
    is_rgb = pixels.shape[2] == 3 and pixels.dtype == np.uint8
    if is_rgb and not image.has_channels:
        return FileEncoding("rgb"), pack_colors(pixels)
    if (pixels == pixels[..., :1]).all():
        return FileEncoding("grey"), as_labels(pixels[..., 0])
    raise MultilabelRequiredError(
        f"the mask has {pixels.shape[2]} channels of {pixels.dtype}; expected one channel or 8-bit "
        "RGB. If each channel is one class, save their argmax, or load it with multilabel=True."
    )


def _unpack_written_labels(image: DecodedImage) -> np.ndarray:
    """Unpack a file of `write_mask`, whose text chunk declares the unlabelled value."""
    if image.pixels.ndim == 3:
        labels = map_values(pack_colors(image.pixels), packed_colors_to_labels)
    else:
        labels = image.pixels.astype(np.int32)
    labels[labels == int(str(image.text[OUTPUT_MARKER]))] = -1
    return labels.astype(get_signed_dtype(labels.max()))


def unpack_mask(image: DecodedImage, declared_values: Container[float] = ()) -> _UnpackedMask:
    """Return the encoding of `image` and one integer per pixel.

    No-data is -1, unless its value is one of `declared_values`.
    """
    palette = None if image.palette is None else colors_to_labels(image.palette)
    if OUTPUT_MARKER in image.text:
        return FileEncoding("labels", palette), _unpack_written_labels(image)
    pixels = image.pixels
    if pixels.ndim == 3:
        # Some writers do not declare the fourth channel, which is alpha if it is fully opaque.
        may_have_alpha = pixels.shape[2] == 4 and not image.has_channels
        if image.has_alpha or (may_have_alpha and pixels[..., 3].min() == 255):
            if unpacked := _unpack_alpha(pixels[..., :-1], pixels[..., -1]):
                return unpacked
            pixels = pixels[..., :-1]
        if pixels.shape[2] > 1:
            return _unpack_channels(image, pixels)
    if image.nodata is not None and image.nodata not in declared_values:
        pixels = np.ma.masked_array(pixels, pixels == image.nodata)
    if palette is not None:
        return FileEncoding("palette", palette), as_labels(pixels)
    return FileEncoding("bit" if pixels.dtype == bool else "grey"), as_labels(pixels)


@dataclass(frozen=True, eq=False)
class DecodingRules:
    """Rules that give a class the same value in all files of a data set, whatever their modes."""

    #: Whether palette files are read by index rather than by color.
    palette_indices: bool = True
    #: Maps colors to indices in the data set's palette, for files without that palette.
    color_indices: ValueMapping | None = None
    #: The label of a set bit.
    true_label: int = 1
    #: The packed color of the masks that are stored in the alpha channel.
    alpha_color: int | None = None

    @property
    def yields_indices(self) -> bool:
        """Whether palette files are decoded to indices, directly or through their colors."""
        return self.palette_indices or self.color_indices is not None

    def changes_values(self, encoding: FileEncoding) -> bool:
        if encoding.mode == "palette":
            return not self.palette_indices
        if encoding.mode == "bit":
            return self.true_label != 1
        return encoding.mode in ("rgb", "filled")

    def decode_values(self, encoding: FileEncoding, stored: np.ndarray) -> np.ndarray:
        """Return the labels of the `stored` integers of a file."""
        if not self.changes_values(encoding):
            return stored
        if encoding.mode == "bit":
            return np.where(stored > 0, self.true_label, stored.astype(np.int16))
        if encoding.mode == "filled" and encoding.fill_color == self.alpha_color:
            return np.full(stored.shape, 255)
        if encoding.palette is None:
            colors = packed_colors_to_labels(stored)
        else:
            colors = np.where(stored < 0, -1, encoding.palette.take(stored, mode="clip"))
        if self.color_indices is None:
            return colors
        indices = self.color_indices(colors)
        return np.where(indices < 0, colors, indices)


@dataclass(frozen=True, eq=False)
class HistogramCache:
    """The label counts of mask files, each valid until its file changes."""

    histogram: LabelHistogram
    #: The index in `histogram` of each file.
    indices: dict[FileVersion, int]
    #: The number of pixels that were snapped to a class value, for each file that has any.
    snapped_counts: dict[str, int]


@dataclass(frozen=True, eq=False)
class MaskReader(SampleReader):
    """Reads masks from arrays, polygons, sources, and files with their data set's convention."""

    decoding_rules: DecodingRules = DecodingRules()
    #: Maps the decoded values of a file or a source to labels.
    value_mapping: ValueMapping | None = None
    schema: LabelSchema | None = None
    spatial_axes: int = 2
    #: The values that the files contained when they were loaded.
    loaded_values: np.ndarray | None = None
    cache: HistogramCache | None = None
    #: The values in the loader's `classes`, which take precedence over a file's no-data value.
    declared_values: frozenset[int] = frozenset()
    #: Whether some file has other values than those of `value_mapping`, which may snap to them.
    has_unmapped_values: bool = False

    def __call__(self, item: Any, keep: bool = False) -> np.ndarray:
        if is_file(item):
            return self._read_file(item, keep)
        if isinstance(item, ImageSource):
            return self._convert_window(np.asarray(item))
        return as_labels(item.draw() if hasattr(item, "draw") else item, self.spatial_axes)

    def open(self, item: Any) -> ImageSource | None:
        return MappedSource(item, self._convert_window) if isinstance(item, ImageSource) else None

    def get_cached_counts(self, item: object) -> ValueCounts | None:
        """Return the label counts of a file that has not changed since it was loaded."""
        if self.cache is None or not is_path(item):
            return None
        index = self.cache.indices.get(get_file_version(item))
        return None if index is None else self.cache.histogram[index]

    def _convert_window(self, window: np.ndarray) -> np.ndarray:
        labels = as_labels(window, self.spatial_axes)
        return labels if self.value_mapping is None else self.value_mapping(labels)

    def _read_file(self, item: Any, keep: bool) -> np.ndarray:
        image = decode_cached(item, keep)
        encoding, stored = unpack_mask(image, self.declared_values)
        if self.loaded_values is not None and self.get_cached_counts(item) is None:
            values = self.decoding_rules.decode_values(encoding, count_values(stored)[0])
            new_values = np.setdiff1d(values[values >= 0], self.loaded_values)
            if len(new_values):
                raise ValueError(
                    "the file has changed since it was loaded, and contains the new values "
                    f"{format_labels(new_values)}. Load the masks again."
                )
        if self.has_unmapped_values and self.value_mapping is not None:
            mask = map_values(stored, partial(self.decoding_rules.decode_values, encoding))
            classes = self.value_mapping.values
            snapping = snap_to_class_values(mask, count_values(mask), image.is_lossy, classes)
            return ValueMapping(snapping.values, self.value_mapping(snapping.results))(mask)
        if not self.decoding_rules.changes_values(encoding):
            return stored if self.value_mapping is None else self.value_mapping(stored)
        return map_values(stored, partial(self._decode_labels, encoding))

    def _decode_labels(self, encoding: FileEncoding, stored: np.ndarray) -> np.ndarray:
        values = self.decoding_rules.decode_values(encoding, stored)
        if self.value_mapping is not None:
            return self.value_mapping(values)
        max_value = int(values.max())
        is_byte = values.min() >= 0 and max_value <= 255
        return values.astype(np.uint8 if is_byte else get_signed_dtype(max_value), copy=False)

    def __getstate__(self) -> dict[str, Any]:
        # A slice pickles as its own paths, without the counts of the whole data set.
        return vars(self) | {"cache": None}
