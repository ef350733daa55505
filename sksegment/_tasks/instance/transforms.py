"""The geometric transforms that an instance segmenter appends to the user's."""

from dataclasses import dataclass

import numpy as np

from sksegment._data.affine_chain import AffineTransformChain, make_matrices
from sksegment._data.transform import GeometricTransform
from sksegment._utils.serialization_tags import serialization_tag


@serialization_tag("Rescale")
@dataclass(frozen=True)
class Rescale(GeometricTransform):
    """Scale every image by one factor."""

    factor: float

    def extend_chain(
        self, chain: AffineTransformChain, rng: np.random.Generator
    ) -> AffineTransformChain:
        return chain.resize(np.rint(chain.sizes * self.factor).astype(np.intp).clip(1))


@dataclass(frozen=True)
class RandomRotation(GeometricTransform):
    """Rotate by any angle. The output size is that of the nearest multiple of 90 degrees."""

    is_random = True

    def extend_chain(
        self, chain: AffineTransformChain, rng: np.random.Generator
    ) -> AffineTransformChain:
        quadrants = rng.integers(4, size=len(chain))
        # Half the angles are multiples of 90 degrees, which keep the image's edges and corners.
        offsets = rng.uniform(-0.5, 0.5, len(chain)) * rng.integers(2, size=len(chain))
        angles = (quadrants + offsets) * np.pi / 2
        rotations = make_matrices(chain.sizes.shape, scale=np.cos(angles)[:, None])
        rotations[:, 0, 1] = np.sin(angles)
        rotations[:, 1, 0] = -np.sin(angles)
        sizes = np.where(quadrants[:, None] % 2, chain.sizes[:, ::-1], chain.sizes)
        to_centre = make_matrices(sizes.shape, shift=-chain.sizes[:, ::-1] / 2)
        from_centre = make_matrices(sizes.shape, shift=sizes[:, ::-1] / 2)
        return chain.append_matrices(from_centre @ rotations @ to_centre, sizes)


@dataclass(frozen=True)
class RandomAxisPermutation(GeometricTransform):
    """Flip each axis at random, and shuffle some axes in physical space."""

    #: The relative lengths of a voxel.
    aspect: tuple[float, ...]
    shuffled_axes: tuple[int, ...]
    is_random = True

    def extend_chain(
        self, chain: AffineTransformChain, rng: np.random.Generator
    ) -> AffineTransformChain:
        count, axis_count = chain.sizes.shape
        rows = np.arange(count)[:, None]
        source_axes = np.tile(np.arange(axis_count), (count, 1))
        shuffled_axes = list(self.shuffled_axes)
        source_axes[:, shuffled_axes] = rng.permuted(source_axes[:, shuffled_axes], axis=1)
        source_sizes = chain.sizes[rows, source_axes]
        zooms = np.take(self.aspect, source_axes) / self.aspect
        sizes = np.rint(source_sizes * zooms).astype(np.intp).clip(1)
        is_flipped = rng.random(sizes.shape) < 0.5
        factors = np.where(is_flipped, -1, 1) * sizes / source_sizes
        matrices = make_matrices(sizes.shape, shift=(is_flipped * sizes)[:, ::-1])
        matrices[:, :axis_count, :axis_count] = 0
        last_axis = axis_count - 1  # points have x first
        matrices[rows, last_axis - np.arange(axis_count), last_axis - source_axes] = factors
        return chain.append_matrices(matrices, sizes)
