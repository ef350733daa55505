"""Applying deterministic transforms to arrays, as prediction does."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from sksegment._data.affine_chain import AffineTransformChain, is_integral, region_to_window
from sksegment._data.internal_transforms import compute_deterministic_chain
from sksegment._data.resampling_plan import ResamplingPlan
from sksegment._data.resizing import ResizeKernel, get_float_dtype, round_to_dtype
from sksegment._data.transform import PixelTransform, Transform
from sksegment._inference.arrays import interpolate_axis


def apply_deterministic_transforms(
    transforms: Sequence[Transform], images: np.ndarray, resize_kernel: ResizeKernel
) -> np.ndarray:
    """Transform (n, *size, bands) `images`, resampling once for consecutive resizes and crops."""
    images = images.astype(images.dtype.newbyteorder("="), copy=False)
    for is_geometric, group in groupby(transforms, lambda transform: transform.moves_pixels):
        if is_geometric:
            chain = AffineTransformChain.create_identity(np.array([images.shape[1:-1]]))
            plan = ResamplingPlan(compute_deterministic_chain(list(group), chain))
            images = _resample_images(images, plan, resize_kernel)
            continue
        for transform in group:
            assert isinstance(transform, PixelTransform)
            images = transform.process_images(images)
    return images


def _resample_images(
    images: np.ndarray, plan: ResamplingPlan, resize_kernel: ResizeKernel
) -> np.ndarray:
    """Resample all `images` by the axis-aligned `plan` of one sample. Padding is 0."""
    (extent,), (matrix,) = plan.compute_crop_geometry(plan.prescale)
    crops = images[:, *region_to_window(plan.regions[0].tolist())]
    result = resize_kernel(crops, tuple(extent[::-1].tolist()))
    scales = np.diagonal(matrix)[:-1][::-1]
    shifts = matrix[:-1, -1][::-1]
    for axis, (length, scale, shift) in enumerate(zip(plan.size, scales, shifts), start=1):
        result = _sample_axis(result, scale * (np.arange(length) + 0.5) + shift - 0.5, axis)
    result = round_to_dtype(result, images.dtype)
    start, stop = (bound.reshape(*plan.size[:-1], 1) for bound in plan.compute_in_bounds_columns())
    if not start.any() and (stop == plan.size[-1]).all():
        return result
    columns = np.arange(plan.size[-1])
    is_in_bounds = (start <= columns) & (columns < stop)
    return np.where(is_in_bounds[..., None], result, result.dtype.type(0))


def _sample_axis(images: np.ndarray, positions: np.ndarray, axis: int) -> np.ndarray:
    if not is_integral(positions[None])[0]:
        floats = images.astype(get_float_dtype(images.dtype), copy=False)
        return interpolate_axis(floats, positions, axis)
    indices = np.rint(positions).astype(np.intp)
    if np.array_equal(indices, np.arange(images.shape[axis])):
        return images
    return images.take(indices, axis, mode="clip")
