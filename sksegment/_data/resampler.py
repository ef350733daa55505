"""Resampling a batch once: the source regions to crop, and the out-of-bounds output pixels."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sksegment._data.affine_chain import (
    AffineTransformChain,
    compute_extents,
    is_pixel_exact,
    make_matrices,
)
from sksegment._data.batch import (
    SampleBatch,
    TensorStack,
    pin_memory_for,
    restore_dtype,
    to_device,
    to_tensor_like,
)
from sksegment._data.crops import (
    PaddedCropBatch,
    UnpaddedCropBatch,
    get_resampling_dtype,
    iter_crops,
    stack_padded_crops,
)
from sksegment._data.resampling_plan import ResamplingPlan

# One copy of all whole frames is faster than one copy per sample, up to this multiple of the
# required pixels. On a CPU, the excess must also be below the overhead of one call, in pixels.
_MAX_FULL_COPY_RATIO = 4
_CALL_OVERHEAD_PIXELS = 1 << 14
# Crops above this multiple of the output are resampled before upload. The default zoom needs 1.9.
_MAX_UPLOAD_RATIO = 2.5


class BatchResampler:
    """Resamples `batch` by a `chain` whose samples all have the same output size.

    The constructor crops the source images on their own device. With an `upload_device`, they are
    on the host, the crops are as small as possible, and `upload_crops` transfers them.
    """

    def __init__(
        self,
        chain: AffineTransformChain,
        batch: SampleBatch,
        upload_device: torch.device | None = None,
    ) -> None:
        self.chain = chain
        self.upload_device = upload_device
        self._plan = ResamplingPlan(chain)
        self.size = self._plan.size
        first_image = batch.images[0]
        self.source_dtype = first_image.dtype
        if upload_device is None and (self._plan.prescale == 1).all():
            self._prefer_whole_frames(on_cpu=first_image.is_cpu)
        self.images = self._crop_images(batch.images, self._plan.prescale)
        self.masks = None
        if batch.masks is not None:
            extents, matrices = self._plan.compute_crop_geometry(prescale=1.0)
            self.masks = self._stack_crops(batch.masks, extents, matrices, batch.masks[0].dtype)

    def _prefer_whole_frames(self, on_cpu: bool) -> None:
        """Crop whole frames if one copy of them is faster than a copy of each required region."""
        plan = self._plan
        required_pixels = compute_extents(plan.regions).prod(axis=1).mean()
        full_pixels = compute_extents(self.chain.source_regions).prod(axis=1).mean()
        is_cheap = not on_cpu or full_pixels - required_pixels < _CALL_OVERHEAD_PIXELS
        if is_cheap and full_pixels < _MAX_FULL_COPY_RATIO * required_pixels:
            plan.regions = self.chain.source_regions

    def _crop_images(
        self, images: TensorStack, prescale: np.ndarray
    ) -> PaddedCropBatch | UnpaddedCropBatch:
        extents, matrices = self._plan.compute_crop_geometry(prescale)
        first_image = images[0]
        dtype = get_resampling_dtype(first_image)
        is_large = math.prod(self.size) >= _CALL_OVERHEAD_PIXELS
        if self.upload_device is not None:
            dtype = first_image.dtype if first_image.dtype.itemsize < 4 else torch.float32
        elif first_image.is_cpu and is_large and not is_pixel_exact(matrices).all():
            views = list(iter_crops(images, self._plan.regions, extents, dtype))
            return UnpaddedCropBatch(
                values=views, extents=extents, matrices=matrices, size=self.size
            )
        return self._stack_crops(images, extents, matrices, dtype)

    def _stack_crops(
        self, stack: TensorStack, extents: np.ndarray, matrices: np.ndarray, dtype: torch.dtype
    ) -> PaddedCropBatch:
        """Crop images or masks into one tensor. For an upload, keep it small and pin it."""
        values = stack_padded_crops(stack, self._plan.regions, extents, dtype)
        crops = PaddedCropBatch(values=values, extents=extents, matrices=matrices, size=self.size)
        if self.upload_device is None:
            return crops
        if extents.max(axis=0).prod() > _MAX_UPLOAD_RATIO * math.prod(self.size):
            if values.ndim == 1 + len(self.size):  # masks have no band axis
                values = crops.sample_labels()
            else:
                values = restore_dtype(crops.sample_pixels(), dtype).movedim(1, -1)
            extents = np.tile(self.size[::-1], (len(values), 1))
            crops = replace(crops, extents=extents, matrices=make_matrices(extents.shape))
        return replace(crops, values=pin_memory_for(values, self.upload_device))

    def upload_crops(self) -> None:
        """Start an asynchronous copy of the crops to `upload_device`."""
        device = self.upload_device
        assert device is not None and isinstance(self.images, PaddedCropBatch)
        self.images = replace(self.images, values=to_device(self.images.values, device))
        if self.masks is not None:
            self.masks = replace(self.masks, values=to_device(self.masks.values, device))

    def compute_in_bounds_mask(self, like: Tensor) -> Tensor | None:
        """Return an (n, 1, *size) mask that is 1 where a pixel is inside every frame of the chain.

        Return None if all pixels are.
        """
        if len(self.chain.stages) == 1:
            return None
        width = self.size[-1]
        start, stop = self._plan.compute_in_bounds_columns()
        if not start.any() and (stop == width).all():
            return None
        # Express each row's range from `start` to `stop` as a centre and a radius.
        ranges = np.stack([start + stop - 1, stop - start + 1]) / 2
        centre, radius = to_tensor_like(ranges.reshape(2, -1, 1, *self.size[:-1], 1), like)
        columns = torch.arange(width, dtype=like.dtype, device=like.device)
        distance = (columns - centre).abs_()
        return torch.sub(radius, distance, out=distance).clamp_(0, 1)
