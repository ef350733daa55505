"""Antialiased resizing in NumPy, with the results of the torch kernel that training uses."""

import math
from collections.abc import Callable
from itertools import product

import numpy as np

from sksegment._utils.types import Size

#: Resizes (n, *size, bands) images. Dtypes other than uint8 and float64 may become float32.
type ResizeKernel = Callable[[np.ndarray, Size], np.ndarray]

# A block of this many values and its taps fit in a core's cache.
_BLOCK_VALUES = 1 << 17
# For uint8, torch rounds the weights to int16 fixed-point numbers with at most 22 fractional bits.
_MAX_FIXED_POINT_WEIGHT = np.iinfo(np.int16).max
_MAX_FRACTION_BITS = 22
# float32 has 24 significant bits, of which a uint8 pixel needs 8.
_MAX_FLOAT32_FRACTION_BITS = 16


def resize_images(images: np.ndarray, size: Size) -> np.ndarray:
    """Resize (n, *size, bands) images or volumes with a triangle filter.

    uint8 results equal torch's. Pillow rounds its weights differently, and has no float64.
    """
    for axis, length in reversed(list(enumerate(size, start=1))):
        if length != images.shape[axis]:
            images = _resize_axis(images, axis, length)
    return images


def get_float_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which pixels of `dtype` are interpolated."""
    return np.dtype(np.float64 if dtype.type is np.float64 else np.float32)


def round_to_dtype(images: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert resampled `images` back to `dtype`."""
    if images.dtype.kind == "f" and dtype.kind != "f":
        images = np.rint(images)
    return images.astype(dtype, copy=False)


def compute_taps(
    old_length: int, new_length: int, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (new_length, taps) source indices and weights of each output pixel."""
    # torch rounds positions to `dtype`, which decides how far NaN spreads.
    scale = float(dtype.type(old_length / new_length))
    radius = max(scale, 1.0)
    centres = (scale * (np.arange(new_length)[:, None] + 0.5)).astype(dtype)
    bounds = np.stack([centres - radius, centres + radius], dtype=np.float64)
    starts, stops = (bounds + 0.5).astype(np.intp).clip(0, old_length)
    indices = starts + np.arange((stops - starts).max())
    weights = (1 - np.abs((indices - centres + 0.5) * (1 / radius))).clip(0) * (indices < stops)
    # An unused tap repeats the last one, because 0 * NaN is NaN.
    return np.minimum(indices, stops - 1), weights / weights.sum(axis=1, keepdims=True)


def _quantize_weights(weights: np.ndarray) -> np.ndarray:
    """Round `weights` as torch does for uint8, in a float dtype that keeps their sums exact."""
    bit_count = math.floor(math.log2((_MAX_FIXED_POINT_WEIGHT + 0.5) / weights.max()))
    bit_count = min(bit_count, _MAX_FRACTION_BITS)
    dtype = np.float32 if bit_count <= _MAX_FLOAT32_FRACTION_BITS else np.float64
    return (np.floor(weights * 2**bit_count + 0.5) / 2**bit_count).astype(dtype)


def _resize_axis(images: np.ndarray, axis: int, length: int) -> np.ndarray:
    is_uint8 = images.dtype == np.uint8
    dtype = np.dtype(np.float64) if is_uint8 else get_float_dtype(images.dtype)
    indices, weights = compute_taps(images.shape[axis], length, dtype)
    weights = _quantize_weights(weights) if is_uint8 else weights.astype(dtype)
    source = images.reshape(math.prod(images.shape[:axis]), images.shape[axis], -1)
    outer_count, _, inner_count = source.shape
    result = np.empty((outer_count, length, inner_count), np.uint8 if is_uint8 else weights.dtype)
    line_count = max(1, 2 * _BLOCK_VALUES // indices.size)
    inner_step = min(inner_count, line_count)
    outer_step = line_count // inner_step
    for outer, inner in product(
        range(0, outer_count, outer_step), range(0, inner_count, inner_step)
    ):
        block = np.s_[outer : outer + outer_step, :, inner : inner + inner_step]
        # With `axis` first, each tap is one contiguous row.
        lines = np.ascontiguousarray(source[block].transpose(1, 2, 0), weights.dtype)
        taps = lines.reshape(len(lines), -1).take(indices, axis=0)
        sums = np.matmul(weights[:, None], taps)
        if is_uint8:
            sums += 0.5  # the assignment truncates
        result[block] = sums.reshape(length, *lines.shape[1:]).transpose(2, 0, 1)
    return result.reshape(*images.shape[:axis], length, *images.shape[axis + 1 :])
