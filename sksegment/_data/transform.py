"""The base classes of transforms. Importing them needs neither torch nor scikit-learn."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sksegment._data.affine_chain import AffineTransformChain

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from sksegment._data.batch import SampleBatch

#: Deterministic transforms take a generator but never draw from it.
UNUSED_RNG = np.random.default_rng(0)


class Transform:
    #: Whether the transform draws new parameters each time it is applied to a sample.
    is_random = False
    #: Whether masks and boxes must be transformed together with the image.
    moves_pixels = False

    def get_deterministic_transform(self) -> "Transform | None":
        """Return the transform to use at prediction, or None if it is skipped."""
        if self.is_random:
            return None
        return self


class GeometricTransform(Transform):
    """A transform that only appends matrices to an `AffineTransformChain`."""

    moves_pixels = True

    def extend_chain(
        self, chain: AffineTransformChain, rng: np.random.Generator, /
    ) -> AffineTransformChain:
        raise NotImplementedError


class IntensityTransform(Transform):
    """A random change of pixel values, applied after resampling and on the same device."""

    is_random = True

    def adjust_intensity(
        self,
        images: "Tensor",
        dtype: "torch.dtype",
        in_bounds: "Tensor | None",
        rng: np.random.Generator,
    ) -> "Tensor":
        """Transform the (n, bands, *size) float `images`, possibly in place.

        `dtype` is their dtype before resampling. `in_bounds` is 0 for out-of-bounds pixels and 1
        elsewhere, or None if all pixels are in bounds.
        """
        raise NotImplementedError


class CPUTransform(Transform):
    """A transform that needs whole samples in host memory."""


class PixelTransform(CPUTransform):
    """A deterministic change of pixel values, which training and prediction both apply."""

    #: Whether images of one dtype and band count may give results that differ in these.
    may_mix_outputs = False

    def process_images(self, images: np.ndarray, /) -> np.ndarray:
        """Return the transformed (n, *size, bands) `images`, without modifying them."""
        raise NotImplementedError


class SampleTransform(CPUTransform):
    """A random change of images and their targets."""

    is_random = True
    moves_pixels = True

    def process_batch(self, batch: "SampleBatch", rng: np.random.Generator) -> "SampleBatch":
        raise NotImplementedError


def get_deterministic_transforms(transforms: Sequence[Transform]) -> list[Transform]:
    """Return the transforms to use at prediction instead of `transforms`."""
    replacements = (transform.get_deterministic_transform() for transform in transforms)
    return [transform for transform in replacements if transform is not None]


def select_cpu_transforms(transforms: Sequence[Transform]) -> list[CPUTransform]:
    return [transform for transform in transforms if isinstance(transform, CPUTransform)]


def split_after_cpu_transforms(
    transforms: Sequence[Transform],
) -> tuple[list[Transform], list[Transform]]:
    """Split `transforms` after the last `CPUTransform`. The remainder runs on any device."""
    stop = len(transforms)
    while stop and not isinstance(transforms[stop - 1], CPUTransform):
        stop -= 1
    return list(transforms[:stop]), list(transforms[stop:])


def draw_affine_chain(
    transforms: Sequence[Transform], chain: AffineTransformChain, rng: np.random.Generator
) -> AffineTransformChain:
    """Extend `chain` by each geometric transform in `transforms`."""
    for transform in transforms:
        if isinstance(transform, GeometricTransform):
            chain = transform.extend_chain(chain, rng)
    return chain
