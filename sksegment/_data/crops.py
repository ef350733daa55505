"""Cropping the source regions that a batch needs, and sampling output pixels from the crops."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sksegment._data.affine_chain import is_axis_aligned, is_pixel_exact, region_to_window
from sksegment._data.batch import TensorStack, as_tensor, restore_dtype, to_tensor_like
from sksegment._utils.types import Size


def get_resampling_dtype(pixels: Tensor) -> torch.dtype:
    if pixels.dtype == torch.float64 and pixels.is_cpu:
        return torch.float64
    return torch.float32


def resize_pixels(images: Tensor, size: Size) -> Tensor:
    """Resize (n, bands, *size) images or volumes with antialiasing."""
    if images.shape[2:] == size:
        return images
    # torch has a fast uint8 kernel on the CPU only.
    if not (images.dtype == torch.uint8 and images.is_cpu):
        images = images.to(get_resampling_dtype(images))
    if len(size) == 2:
        return functional.interpolate(images, size, mode="bilinear", antialias=True)
    # torch antialiases only two axes, so resize the slices first and the depth axis second.
    slices = resize_pixels(images.flatten(1, 2), size[1:])
    flat_slices = slices.reshape(*images.shape[:3], -1)
    return resize_pixels(flat_slices, (size[0], flat_slices.shape[3])).unflatten(3, size[1:])


def resize_with_torch(images: np.ndarray, size: Size) -> np.ndarray:
    """Return `resize_images(images, size)` by the kernel that training uses."""
    return resize_pixels(as_tensor(images).movedim(-1, 1), size).movedim(1, -1).numpy()


def iter_crops(
    stack: TensorStack, regions: np.ndarray, extents: np.ndarray, dtype: torch.dtype
) -> Iterator[Tensor]:
    """Yield each sample's region resized to its extent. Crops that need no resize are views."""
    for index, (region, extent) in enumerate(zip(regions.tolist(), extents.tolist())):
        yield _resize_crop(stack[index][region_to_window(region)][None], tuple(extent[::-1]), dtype)


def stack_padded_crops(
    stack: TensorStack, regions: np.ndarray, extents: np.ndarray, dtype: torch.dtype
) -> Tensor:
    """Return the crops of `iter_crops` as one (n, *size, ...) tensor, padded at the far ends."""
    first_sample = stack[0]
    size = tuple(extents.max(axis=0)[::-1].tolist())
    band_shape = first_sample.shape[len(size) :]
    padded = torch.empty(len(stack), *size, *band_shape, dtype=dtype, device=first_sample.device)
    has_padding = (extents != extents[0]).any()
    if isinstance(stack, Tensor) and not has_padding and (regions == regions[0]).all():
        return padded.copy_(
            _resize_crop(stack[:, *region_to_window(regions[0].tolist())], size, dtype)
        )
    if band_shape and has_padding:
        padded.zero_()  # padding has zero interpolation weight, but 0 * NaN is NaN
    for index, crop in enumerate(iter_crops(stack, regions, extents, dtype)):
        padded[index : index + 1, *map(slice, crop.shape[1:])] = crop
    return padded


def _resize_crop(crop: Tensor, size: Size, dtype: torch.dtype) -> Tensor:
    """Resize the channels-last `crop` to `size`, rounding if `dtype` is an integer type."""
    if crop.shape[1 : 1 + len(size)] == size:
        return crop
    resized = resize_pixels(crop.movedim(-1, 1), size).movedim(1, -1)
    if dtype.is_floating_point:
        return resized
    return restore_dtype(resized, dtype)


def _upload_arrays(arrays: list[np.ndarray], like: Tensor) -> list[Tensor]:
    """Convert `arrays`, which differ only in their last axis, with a single device transfer."""
    uploaded = to_tensor_like(np.concatenate(arrays, axis=-1), like)
    return list(uploaded.split([array.shape[-1] for array in arrays], dim=-1))


def _compute_outer_sum(terms: list[Tensor]) -> Tensor:
    """Return the sum at each (z, y, x) of `terms`, whose last axes run along x, y and z."""
    total = terms[0]
    for axis_count, term in enumerate(terms[1:], start=1):
        total = total.unsqueeze(-1 - axis_count) + term.view(term.shape + (1,) * axis_count)
    return total


@dataclass(frozen=True, kw_only=True)
class _CropBatch:
    """The mapping from an output of `size` into one crop of each sample."""

    #: The size of each crop, as (x, y) or (x, y, z).
    extents: np.ndarray
    #: From output coordinates to crop coordinates.
    matrices: np.ndarray
    size: Size

    def _make_normalized_grid(self, like: Tensor, extents: np.ndarray, snap: bool) -> Tensor:
        """Return the grid for `grid_sample`, with -1 and 1 at the outer edges of `extents`."""
        return self._make_grid(like, snap, scale=2 / extents, origin=-1).movedim(1, -1)

    def _make_grid(self, like: Tensor, snap: bool, scale: np.ndarray, origin: float) -> Tensor:
        """Return the (n, axes, *size) crop coordinates, as ``origin + scale * pixels``.

        The grid is a sum of one term per output axis, so only those terms are uploaded.
        """
        terms = self._compute_axis_terms(snap)
        first_centres = np.full((*self.extents.shape, 1), 0.5)
        last_centres = self.extents[..., None] - 0.5
        arrays = [array * scale[..., None] for array in (*terms, first_centres, last_centres)]
        for array in (arrays[0], arrays[-2], arrays[-1]):
            array += origin
        *uploaded_terms, low, high = _upload_arrays(arrays, like)
        grid = _compute_outer_sum(uploaded_terms)
        limit_shape = low.shape[:2] + (1,) * len(self.size)
        return grid.clamp_min_(low.view(limit_shape)).clamp_max_(high.view(limit_shape))

    def _compute_axis_terms(self, snap: bool) -> list[np.ndarray]:
        """Return the contribution of the output's x, y and z to each crop coordinate."""
        is_aligned = is_axis_aligned(self.matrices)
        terms = []
        for axis, length in enumerate(self.size[::-1]):
            term = self.matrices[:, :-1, axis, None] * (np.arange(length) + 0.5)
            term[:, axis] += self.matrices[:, axis, -1, None]
            if snap:
                # Snapping to pixel centres resolves nearest-neighbour ties here, in float64.
                term[is_aligned, axis] = np.floor(term[is_aligned, axis] + 1e-9) + 0.5
            terms.append(term)
        return terms


@dataclass(frozen=True, kw_only=True)
class UnpaddedCropBatch(_CropBatch):
    """Image crops as separate tensors. Sampling one at a time keeps it in the CPU cache."""

    #: Each has the shape (1, *crop size, bands).
    values: list[Tensor]

    def sample_pixels(self) -> Tensor:
        """Return the (n, bands, *size) floats, replicating edge pixels outside each crop."""
        like = torch.empty(0, dtype=get_resampling_dtype(self.values[0]))
        grids = self._make_normalized_grid(like, self.extents, snap=False).split(1)
        crops = (crop.to(like.dtype).movedim(-1, 1) for crop in self.values)
        sample_crop = partial(functional.grid_sample, mode="bilinear", align_corners=False)
        return torch.cat(list(map(sample_crop, crops, grids)))


@dataclass(frozen=True, kw_only=True)
class PaddedCropBatch(_CropBatch):
    """Image or mask crops in one tensor, which needs few kernel launches and one upload."""

    #: (n, *padded size, bands) for images, and (n, *padded size) for masks.
    values: Tensor

    @property
    def _padded_size(self) -> Size:
        return tuple(self.values.shape[1 : 1 + len(self.size)])

    def _is_identity(self) -> bool:
        identity = np.eye(len(self.size) + 1)
        return self._padded_size == self.size and np.abs(self.matrices - identity).max() < 1e-9

    def sample_pixels(self) -> Tensor:
        """Return the (n, bands, *size) floats, replicating edge pixels outside each crop."""
        pixels = self.values.to(get_resampling_dtype(self.values)).movedim(-1, 1)
        if self._is_identity():
            return pixels
        is_exact = bool(is_pixel_exact(self.matrices).all())
        grid = self._make_normalized_grid(pixels, np.array([self._padded_size[::-1]]), is_exact)
        mode = "nearest" if is_exact else "bilinear"
        return functional.grid_sample(pixels, grid, mode, "zeros", align_corners=False)

    def sample_labels(self) -> Tensor:
        """Return the (n, *size) nearest labels. Integer indexing keeps any value exact."""
        if self._is_identity():
            return self.values
        if is_axis_aligned(self.matrices).all():
            indices = self._compute_separable_indices()
        else:
            indices = self._compute_grid_indices()
        return self.values.flatten(1).gather(1, indices.flatten(1)).view(indices.shape)

    def _compute_separable_indices(self) -> Tensor:
        """Return each output pixel's flat index into its crop, for axis-aligned matrices."""
        terms = []
        for axis, term in enumerate(self._compute_axis_terms(snap=True)):
            coordinates = term[:, axis].clip(0, self.extents[:, axis, None] - 1).astype(np.int64)
            terms.append(coordinates * self.values.stride(-1 - axis))
        like = self.values.new_empty(0, dtype=torch.int64)
        return _compute_outer_sum(_upload_arrays(terms, like))

    def _compute_grid_indices(self) -> Tensor:
        like = self.values.new_empty(0, dtype=torch.float32)
        grid = self._make_grid(like, snap=True, scale=np.ones(len(self.size)), origin=0)
        # Floats convert to int32 much faster than to int64.
        coordinates = grid.to(torch.int32 if self.values.stride(0) < 2**31 else torch.int64)
        indices = coordinates[:, 0]
        for axis in range(1, len(self.size)):
            indices.add_(coordinates[:, axis], alpha=self.values.stride(-1 - axis))
        return indices.long()
