"""Per-image, per-band intensity normalization of arrays or tensors, which an export can trace."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import cast

import numpy as np
from array_api_compat import is_torch_array

from sksegment._data.geometry import CenterCrop
from sksegment._data.transform import PixelTransform, Transform, split_after_cpu_transforms
from sksegment._io.overview import sample_pixels
from sksegment._io.source import ArraySource, ImageSource, MappedSource, cover_with_windows
from sksegment._io.summary import find_peak
from sksegment._utils.arrays import Array, get_namespace, select_minimum
from sksegment._utils.params import param

# The fractions of pixels mapped below 0 and above 1. Bright objects are more often sparse.
_LOWER_TAIL_FRACTION = 0.01
_UPPER_TAIL_FRACTION = 0.002
# Clipping keeps hot pixels from dominating the standard deviation of a training set.
_PERCENTILE_CLIP_RANGE = (-1.0, 3.0)
# Percentiles use at most this many pixels. It is prime, so that the sample covers every column.
_MAX_SAMPLED_PIXELS = 65_537
# The statistics need several float copies of an image. For a larger image they are estimated from
# a subsample, and it is rescaled in windows of about a million pixels.
_MAX_UNWINDOWED_PIXELS = 1 << 25
_WINDOW_SIDE_BY_AXIS_COUNT = {2: 1024, 3: 128}
# The noise of a rescaled image depends on how much of it the objects fill, so an ordinary image may
# have this many times the noise of the training images.
_NOISE_MARGIN = 2

#: For each band of rescaled images, the level of their background and their maximum noise.
Background = tuple[tuple[float, float], ...]


def rescale_intensity(images: Array, method: str, background: Background | None = None) -> Array:
    """Rescale (n, bands, *size) floats by "percentile" or "zscore". NaN is preserved.

    An image that is mostly noise, and far noisier than `background`, is scaled to match it.
    """
    return _normalize_images(images, *_compute_offset_and_scale(images, method, background), method)


def sample_adjacent_pixels(images: Array) -> tuple[Array, Array]:
    """Return (n, bands, count) evenly spaced pixels of `images`, and the pixel before each."""
    xp = get_namespace(images)
    values = _flatten_pixels(images)
    pixel_count = values.shape[2]
    sample_size = select_minimum(pixel_count, _MAX_SAMPLED_PIXELS)
    indices = xp.arange(0, sample_size, device=images.device) * pixel_count // sample_size
    return xp.take(values, indices, axis=2), xp.take(values, (indices - 1).clip(0), axis=2)


def _flatten_pixels(images: Array) -> Array:
    return images.reshape(images.shape[0], images.shape[1], -1)


def _is_mostly_noise(sample: Array, neighbours: Array) -> Array:
    """Return whether adjacent pixels have a correlation of at most 0.5."""
    _, std = _compute_mean_and_std(sample)
    _, difference_std = _compute_mean_and_std(sample - neighbours)
    return difference_std >= std


def _normalize_images(images: Array, offset: Array, scale: Array, method: str) -> Array:
    shape = (*offset.shape[:2], *[1] * (images.ndim - 2))
    rescaled = images - offset.reshape(shape)
    rescaled /= scale.reshape(shape)
    if method != "percentile":
        return rescaled
    if is_torch_array(rescaled):
        return rescaled.clamp_(*_PERCENTILE_CLIP_RANGE)
    return rescaled.clip(*_PERCENTILE_CLIP_RANGE, out=rescaled)


def _compute_offset_and_scale(
    images: Array, method: str, background: Background | None
) -> tuple[Array, Array]:
    """Return the (n, bands, 1) values to subtract from `images` and to divide them by."""
    xp = get_namespace(images)
    if method == "zscore":
        offset, scale = _compute_mean_and_std(_flatten_pixels(images))
    else:
        offset, scale = _compute_percentile_offset_and_scale(images)
    if background is not None:
        table = xp.asarray(background, dtype=images.dtype, device=images.device)
        level, max_noise = table[:, :1], table[:, 1:]
        sample, neighbours = sample_adjacent_pixels(images)
        min_scale = _compute_nanmean(abs(sample - neighbours)) / max_noise
        is_limited = _is_mostly_noise(sample, neighbours) & (min_scale > _NOISE_MARGIN * scale)
        increase = xp.where(is_limited, min_scale - scale, 0.0)
        # As the scale increases, the result contracts towards `level`.
        offset = offset - increase * level
        scale = scale + increase
    # A constant band has zero scale, up to rounding error.
    return offset, xp.where(scale > 1e-6 * abs(offset), scale, abs(offset).clip(1.0))


def _replace_nan(values: Array, replacement: float) -> tuple[Array, Array]:
    """Return `values` with NaN replaced, and the count of other values along the last axis."""
    xp = get_namespace(values)
    is_missing = xp.isnan(values)
    count = values.shape[-1] - is_missing.sum(axis=-1, keepdims=True)
    return xp.where(is_missing, replacement, values), count


def _compute_nanmean(values: Array) -> Array:
    """Return the mean along the last axis, ignoring NaN, or 0 if all `values` are NaN."""
    values, count = _replace_nan(values, 0.0)
    divisor = get_namespace(values).astype(count.clip(1), values.dtype)
    return values.sum(axis=2, keepdims=True) / divisor


def _compute_mean_and_std(values: Array) -> tuple[Array, Array]:
    xp = get_namespace(values)
    mean = _compute_nanmean(values)
    return mean, xp.sqrt(_compute_nanmean(xp.square(values - mean)))


def _compute_percentile_offset_and_scale(images: Array) -> tuple[Array, Array]:
    xp = get_namespace(images)
    sample, neighbours = sample_adjacent_pixels(images)
    low = -_compute_upper_quantile(-sample, _LOWER_TAIL_FRACTION)
    high = _compute_upper_quantile(sample, _UPPER_TAIL_FRACTION)

    # In a nearly empty image both percentiles are in the background, and would amplify its noise.
    # Then adjacent pixels differ about as much as arbitrary pairs, and the brightest object
    # determines the scale instead.
    sample = xp.minimum(xp.maximum(sample, low), high)
    neighbours = xp.minimum(xp.maximum(neighbours, low), high)
    is_noise = _is_mostly_noise(sample, neighbours) | (high <= low)
    without_nan = xp.where(xp.isnan(images), -math.inf, images)
    high = xp.where(is_noise, xp.maximum(high, _compute_eroded_maximum(without_nan)), high)
    maximum = xp.max(_flatten_pixels(without_nan), axis=2, keepdims=True)
    high = xp.where(high > low, high, xp.maximum(maximum, low))  # an all-NaN band has no maximum
    return low, high - low


def _compute_upper_quantile(values: Array, fraction: float) -> Array:
    """Return the value that `fraction` of the non-NaN `values` exceed, or 0 if all are NaN."""
    values, count = _replace_nan(values, -math.inf)
    divisor = round(1 / fraction)
    ranks = count // divisor
    if is_torch_array(values):  # the array API has no partial sort
        quantile = values.topk(values.shape[2] // divisor + 1).values.gather(2, ranks)
    else:
        quantile = np.take_along_axis(np.sort(values), -1 - ranks, axis=2)
    return get_namespace(values).where(count == 0, 0.0, quantile)


def _compute_eroded_maximum(images: Array) -> Array:
    """Return the maximum after a 2 x 2 minimum filter, which removes isolated hot pixels."""
    xp = get_namespace(images)
    for axis in (-2, -1):
        images = xp.minimum(images, xp.roll(images, 1, axis=axis))
    return xp.max(_flatten_pixels(images), axis=2, keepdims=True)


def _to_channels_last(images: Array) -> np.ndarray:
    return np.ascontiguousarray(np.moveaxis(np.asarray(images), 1, -1), np.float32)


@dataclass(eq=False)
class RescaleIntensity(PixelTransform):
    """Scale each band of each image or volume by its own statistics, to float32."""

    method: str = param("percentile", "percentile", "zscore")

    # Not a field, so that it is neither a parameter nor part of a checkpoint name.
    background_ = cast("Background | None", None)

    def process_images(self, images: np.ndarray) -> np.ndarray:
        if images.dtype.kind == "f":
            # Check for infinities and extreme no-data values before rescaling hides them.
            find_peak(images, f"an image passed to {self!r}")
        if math.prod(images.shape[1:-1]) <= _MAX_UNWINDOWED_PIXELS:
            values = self._to_channels_first(images)
            return _to_channels_last(rescale_intensity(values, self.method, self.background_))
        result = np.empty(images.shape, np.float32)
        side = _WINDOW_SIDE_BY_AXIS_COUNT[images.ndim - 2]
        for image, rescaled in zip(images, result):
            source = self.rescale_source(ArraySource(image, "ZYX"[4 - image.ndim :]))
            for window in cover_with_windows(source.size, side):
                rescaled[window] = source.read(window)
        return result

    def rescale_source(self, source: ImageSource) -> ImageSource:
        """Wrap `source` to rescale each window on reading, with statistics from a subsample."""
        subsample = self._to_channels_first(sample_pixels(source))
        offset, scale = _compute_offset_and_scale(subsample, self.method, self.background_)
        return MappedSource(source, partial(self._rescale_window, offset=offset, scale=scale))

    def _rescale_window(self, window: np.ndarray, offset: Array, scale: Array) -> np.ndarray:
        images = self._to_channels_first(window[None])
        return _to_channels_last(_normalize_images(images, offset, scale, self.method))[0]

    def _to_channels_first(self, images: np.ndarray) -> Array:
        """Convert channels-last `images` losslessly to contiguous (n, bands, *size) floats."""
        dtype = np.result_type(images.dtype, np.float32)
        return self._convert_array(np.ascontiguousarray(np.moveaxis(images, -1, 1), dtype))

    def _convert_array(self, array: np.ndarray) -> Array:
        """Return `array` in the library that computes with it."""
        return array


def move_rescaling_before_augmentation(
    transforms: Sequence[Transform], skip_crops: bool
) -> list[Transform]:
    """Move each `RescaleIntensity` before training-only transforms, but not past a `CPUTransform`.

    Otherwise its statistics would come from crops and padding in training, and from whole images
    at prediction. With `skip_crops`, crops count as training-only.
    """

    def runs_at_prediction(transform: Transform) -> bool:
        replacement = transform.get_deterministic_transform()
        return replacement is not None and not (skip_crops and isinstance(replacement, CenterCrop))

    ordered: list[Transform] = []
    for transform in transforms:
        index = len(ordered)
        if isinstance(transform, RescaleIntensity):
            prefix, suffix = split_after_cpu_transforms(ordered)
            index = len(prefix) + len(list(takewhile(runs_at_prediction, suffix)))
        ordered.insert(index, transform)
    return ordered
