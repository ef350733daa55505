"""Conversion of images and masks of any size and bit depth for display."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes

from sksegment._io.checks import check_same_size
from sksegment._io.overview import read_overview
from sksegment._io.reader import ImageReader
from sksegment._io.sequence import LazySequence, to_object_array
from sksegment._io.source import add_band_axis, find_missing
from sksegment._targets.class_layers import fill_channel_colors, open_multilabel_masks
from sksegment._targets.histogram import LabelHistogram, count_values
from sksegment._targets.ignore_index import check_prediction_encoding, resolve_ignore_index
from sksegment._targets.labels import is_class, mark_unlabelled
from sksegment._targets.masks import check_masks, relabel_by_color
from sksegment._targets.multilabel import is_multilabel, match_class_channels
from sksegment._targets.schema import LabelSchema
from sksegment._utils.params import UNIT_INTERVAL, check_param
from sksegment._utils.types import IgnoreIndex, Size
from sksegment.plot._style import LITERAL_TEXT

#: One or three zero-based band indices.
BandIndices = int | Sequence[int] | None

# Clouds and specular reflections would leave a scene's land dark. Other images have few outliers.
_SCENE_PERCENTILES = (2, 98)
_DEFAULT_PERCENTILES = (0.5, 99.5)
#: A panel is about this many screen pixels wide.
_PIXELS_PER_OUTLINE_WIDTH = 350


def _select_bands(pixels: np.ndarray, bands: BandIndices) -> np.ndarray:
    count = pixels.shape[2]
    if bands is None:
        return pixels[..., :3] if count >= 3 else pixels[..., :1]
    indices = np.atleast_1d(bands)
    is_valid = indices.dtype.kind in "iu" and ((-count <= indices) & (indices < count)).all()
    if indices.shape not in ((1,), (3,)) or not is_valid:
        raise ValueError(f"bands must be 1 or 3 indices from 0 to {count - 1}; got {bands!r}.")
    return pixels[..., indices]


def _stretch_contrast(
    pixels: np.ndarray, percentiles: tuple[float, float], keep_unit_range: bool = False
) -> np.ndarray:
    """Map `percentiles` to 0 and 255. With `keep_unit_range`, values in [0, 1] are only scaled."""
    sample = pixels[:: 1 + len(pixels) // 512, :: 1 + pixels.shape[1] // 512]
    finite = sample[np.isfinite(sample)].astype(np.float64)
    low, high = 0.0, 1.0
    if len(finite) and not (keep_unit_range and finite.min() >= 0 and finite.max() <= 1):
        low, high = np.percentile(finite, percentiles)
        if high <= low:
            low, high = finite.min(), finite.max() + 1e-9
    scaled = (pixels.astype(np.float32) - low) * (255 / (high - low))
    return np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)


def _to_uint8(pixels: np.ndarray, is_scene: bool) -> np.ndarray:
    if is_scene:
        # The bands of a scene have unrelated ranges; a photograph must keep its colour balance.
        bands = np.split(pixels, pixels.shape[2], axis=2)
        return np.dstack([_stretch_contrast(band, _SCENE_PERCENTILES) for band in bands])
    if pixels.dtype == np.uint8:
        return pixels
    return _stretch_contrast(pixels, _DEFAULT_PERCENTILES, keep_unit_range=True)


def _find_outline(mask: np.ndarray) -> np.ndarray:
    """Return the inner boundary of boolean `mask`, thick enough to survive a figure's scaling."""
    from scipy import ndimage

    width = 1 + max(mask.shape) // _PIXELS_PER_OUTLINE_WIDTH
    return mask & ~ndimage.minimum_filter(mask, 2 * width + 1, mode="nearest")


def open_channel_masks(
    targets: Sequence[object], ignore_index: IgnoreIndex, spatial_axes: int = 2
) -> list[LazySequence]:
    """Return single multilabel masks with the channels and the schema of the first."""
    first, *others = (
        open_multilabel_masks(
            y if isinstance(y, LazySequence) else to_object_array([y]), ignore_index, spatial_axes
        )
        for y in targets
    )
    assert first.schema is not None
    schema = fill_channel_colors(first.schema)
    return [match_class_channels(masks, schema) for masks in (first, *others)]


def _unwrap_single_sample(sample: object) -> Any:
    if isinstance(sample, LazySequence) and len(sample) == 1:
        return sample.open_source(0)
    return sample


def _wrap_single_mask(mask: object) -> LazySequence:
    if isinstance(mask, LazySequence) and len(mask) == 1:
        return mask
    return check_masks(to_object_array([mask]))


@dataclass(frozen=True)
class DisplayImage:
    """An image of `size` as 8-bit RGB, subsampled by `stride` if it is too large for memory."""

    rgb: np.ndarray
    size: Size
    stride: int = 1
    #: The no-data mask, if any. `rgb` is white there.
    missing: np.ndarray | None = None

    @classmethod
    def from_image(cls, image: object, bands: BandIndices = None) -> Self:
        image = _unwrap_single_sample(image)
        source = ImageReader().open(image)
        if source is not None and source.windowed:
            pixels, stride = read_overview(source)
            size = source.size
        else:
            pixels = add_band_axis(ImageReader()(image))
            stride = 1
            size = pixels.shape[:2]
        selected = _select_bands(pixels, bands)
        missing = find_missing(selected)
        is_scene = pixels.shape[2] > 4 or (pixels.shape[2] == 4 and pixels.dtype != np.uint8)
        rgb = np.broadcast_to(_to_uint8(selected, is_scene), (*selected.shape[:2], 3)).copy()
        if missing is not None:
            rgb[missing] = 255
        return cls(rgb, size, stride, missing)

    @classmethod
    def from_full_image(cls, image: object, bands: BandIndices = None) -> Self:
        """Convert `image` at full resolution. No-data pixels are white and not transparent."""
        pixels = ImageReader()(_unwrap_single_sample(image))
        return replace(cls.from_image(pixels, bands), missing=None)

    def read_mask(self, masks: LazySequence, index: int) -> np.ndarray:
        """Return `masks[index]`, subsampled like `rgb`."""
        source = masks.open_source(index)
        if source.windowed and self.stride > 1:
            check_same_size(self.size, source.size, "this image")
            overview, _ = read_overview(source)
            return overview if is_multilabel(masks) else overview[..., 0]
        mask = masks.read(index)
        size = mask.shape[:-1] if is_multilabel(masks) else mask.shape
        check_same_size(self.size, size, "this image")
        return mask[:: self.stride, :: self.stride]

    def to_light_gray(self) -> Self:
        """Return a low-contrast grayscale copy, on which every overlay colour is visible."""
        gray = (80 + 0.6 * self.rgb.mean(axis=2, keepdims=True)).astype(np.uint8)
        return replace(self, rgb=np.repeat(gray, 3, axis=2))

    def blend_mask(
        self, mask: np.ndarray, labels: np.ndarray, palette: np.ndarray, alpha: float
    ) -> Self:
        """Return a copy with the colour of each of the sorted `labels` blended over its pixels.

        In a multilabel `mask`, overlaps get the mean colour, and each class has an outline.
        """
        check_param("alpha", alpha, UNIT_INTERVAL)
        channels = mask[..., labels] > 0 if mask.ndim == 3 else None
        is_blended = mask >= 0 if channels is None else channels.any(axis=2)
        if self.missing is not None:
            is_blended &= ~self.missing
        # The image's hue would shift the class colour: green on purple is teal. So the image is
        # desaturated under the overlay, and completely from alpha=0.5 on.
        saturation = max(0.0, 1 - 2 * alpha)
        color_matrix = (1 - alpha) * (saturation * np.eye(3) + (1 - saturation) / 3)
        overlay_colors = (255 * alpha * palette).astype(np.float32)
        blended = self.rgb[is_blended] @ color_matrix.astype(np.float32)
        if channels is None:
            blended += overlay_colors[np.searchsorted(labels, mask[is_blended])]
        else:
            weights = channels[is_blended].astype(np.float32)
            blended += weights @ overlay_colors / weights.sum(axis=1, keepdims=True)
            for channel, color in zip(np.moveaxis(channels, 2, 0), 255 * palette):
                is_outline = _find_outline(channel)[is_blended]
                blended[is_outline] += min(1, 2 * alpha) * (color - blended[is_outline])
        rgb = self.rgb.copy()
        rgb[is_blended] = blended.round()
        return replace(self, rgb=rgb)

    def draw(self, ax: Axes, title: str = "") -> None:
        """Draw on `ax`, in the pixel coordinates of the full-resolution image."""
        pixels = self.rgb
        if self.missing is not None:
            pixels = np.dstack([pixels, np.uint8(255) * ~self.missing])
        height, width = self.size
        ax.imshow(pixels, extent=(0, width, height, 0))
        ax.set_axis_off()
        if title:
            ax.set_title(title, **LITERAL_TEXT)


@dataclass(frozen=True)
class DisplayMasks:
    """Masks at display resolution, with -1 for unlabelled, and the `labels` that they contain."""

    masks: list[np.ndarray]
    labels: np.ndarray
    schema: LabelSchema | None

    @classmethod
    def _from_arrays(
        cls, y: LazySequence, masks: list[np.ndarray], true_count: int, ignore_index: IgnoreIndex
    ) -> Self:
        """Resolve `ignore_index` from the first `true_count` masks; the others are predictions."""
        if y.schema is not None and y.schema.multilabel:
            return cls(masks, np.array(y.schema.labels), y.schema)
        histogram = LabelHistogram.from_counts(map(count_values, masks))
        true = histogram.take(range(true_count))
        ignore, _ = resolve_ignore_index(true, ignore_index, y.format_sample, y.schema)
        predicted = histogram.take(range(true_count, len(masks)))
        check_prediction_encoding(true.values, predicted.values, y.schema, ignore_index)
        signed_masks = [mark_unlabelled(mask, ignore) for mask in masks]
        return cls(signed_masks, histogram.values[is_class(histogram.values, ignore)], y.schema)

    @classmethod
    def from_pair(
        cls,
        image: DisplayImage,
        y_true: object,
        y_pred: object,
        ignore_index: IgnoreIndex,
        multilabel: bool = False,
    ) -> Self:
        targets = [y for y in (y_true, y_pred) if y is not None]
        if multilabel or any(map(is_multilabel, targets)):
            sequences = open_channel_masks(targets, ignore_index)
        else:
            first, *others = map(_wrap_single_mask, targets)
            sequences = [first, *(relabel_by_color(other, first.schema) for other in others)]
        return cls._from_arrays(
            sequences[0], [image.read_mask(y, 0) for y in sequences], 1, ignore_index
        )

    @classmethod
    def from_dataset(
        cls, images: list[DisplayImage], y: Any, ignore_index: IgnoreIndex, multilabel: bool = False
    ) -> Self:
        if not isinstance(y, LazySequence):
            y = to_object_array(islice(y, len(images)))
        if multilabel or is_multilabel(y):
            (y,) = open_channel_masks([open_multilabel_masks(y, ignore_index)], ignore_index)
        elif not isinstance(y, LazySequence):
            y = check_masks(y)
        masks = [image.read_mask(y, index) for index, image in enumerate(images)]
        return cls._from_arrays(y, masks, len(masks), ignore_index)
