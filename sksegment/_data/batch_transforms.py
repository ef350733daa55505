"""Applying transforms to a batch of tensors with its targets, as training does."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from sksegment._data.affine_chain import AffineTransformChain
from sksegment._data.batch import SampleBatch, as_tensor, restore_dtype, to_tensor_like
from sksegment._data.resampler import BatchResampler
from sksegment._data.transform import (
    CPUTransform,
    IntensityTransform,
    PixelTransform,
    SampleTransform,
    Transform,
    draw_affine_chain,
    select_cpu_transforms,
)

#: The value of out-of-bounds pixels, for all bands or per band. None replicates the edge pixels.
FillValue = np.ndarray | float | None


def apply_transforms(
    transforms: Sequence[Transform], batch: SampleBatch, rng: np.random.Generator
) -> SampleBatch:
    """Apply `transforms`, preserving dtypes and resampling once between two CPU transforms."""
    for needs_cpu, group in groupby(transforms, lambda item: isinstance(item, CPUTransform)):
        if needs_cpu:
            for transform in select_cpu_transforms(list(group)):
                batch = _apply_cpu_transform(transform, batch, rng)
        else:
            batch = _apply_device_transforms(list(group), batch, rng)
    return batch


def _apply_cpu_transform(
    transform: CPUTransform, batch: SampleBatch, rng: np.random.Generator
) -> SampleBatch:
    if isinstance(transform, SampleTransform):
        return transform.process_batch(batch, rng)
    assert isinstance(transform, PixelTransform)
    if isinstance(batch.images, Tensor) and not transform.may_mix_outputs:
        return replace(batch, images=as_tensor(transform.process_images(batch.images.numpy())))
    results = (transform.process_images(image.numpy()[None]) for image in batch.images)
    return replace(batch, images=[as_tensor(result[0]) for result in results])


def _apply_device_transforms(
    transforms: Sequence[Transform], batch: SampleBatch, rng: np.random.Generator
) -> SampleBatch:
    """Apply geometric and intensity transforms. The output sizes may differ between samples."""
    chain = AffineTransformChain.create_identity(batch.sizes, batch.boxes, batch.focus_points)
    chain = draw_affine_chain(transforms, chain, rng)

    def resample_to_source_dtype(resampler: BatchResampler) -> SampleBatch:
        result = resample_batch(resampler, transforms, rng, fill_value=0.0)
        assert isinstance(result.images, Tensor)
        images = restore_dtype(result.images, resampler.source_dtype)
        return replace(result, images=images, label_codec=batch.label_codec)

    has_one_dtype = isinstance(batch.images, Tensor) or len({i.dtype for i in batch.images}) == 1
    if has_one_dtype and (chain.sizes == chain.sizes[0]).all():
        return resample_to_source_dtype(BatchResampler(chain, batch))
    images = []
    masks = []
    for index in range(len(batch)):
        sample = SampleBatch([batch.images[index]])
        if batch.masks is not None:
            sample.masks = [batch.masks[index]]
        sample = resample_to_source_dtype(BatchResampler(chain.select_sample(index), sample))
        images.append(sample.images[0])
        if sample.masks is not None:
            masks.append(sample.masks[0])
    return SampleBatch(images, masks or None, chain.boxes, chain.focus_points, batch.label_codec)


def resample_batch(
    resampler: BatchResampler,
    transforms: Sequence[Transform],
    rng: np.random.Generator,
    fill_value: FillValue,
) -> SampleBatch:
    """Resample to floats, apply the intensity `transforms` and fill out-of-bounds pixels."""
    dtype = resampler.source_dtype
    pixels = resampler.images.sample_pixels()
    in_bounds = None
    if fill_value is not None:
        in_bounds = resampler.compute_in_bounds_mask(pixels)
    for transform in transforms:
        if isinstance(transform, IntensityTransform):
            pixels = transform.adjust_intensity(pixels, dtype, in_bounds, rng)
    if in_bounds is not None:
        pixels = _fill_out_of_bounds(pixels, in_bounds, fill_value, dtype.is_floating_point)
    labels = None
    if resampler.masks is not None:
        labels = resampler.masks.sample_labels()
        if in_bounds is not None:
            # All bits of -1 are set. This is several times faster than masked_fill on a CPU.
            labels |= in_bounds[:, 0].to(labels.dtype).sub_(1)
    return SampleBatch(
        pixels.movedim(1, -1), labels, resampler.chain.boxes, resampler.chain.focus_points
    )


def _fill_out_of_bounds(
    pixels: Tensor, in_bounds: Tensor, fill_value: FillValue, may_have_nan: bool
) -> Tensor:
    band_values = np.asarray(fill_value).reshape((-1,) + (1,) * (pixels.ndim - 2))
    if may_have_nan:
        return torch.where(in_bounds > 0, pixels, to_tensor_like(band_values, pixels))
    pixels.mul_(in_bounds)
    if band_values.any():
        pixels.addcmul_(1 - in_bounds, to_tensor_like(band_values, pixels))
    return pixels
