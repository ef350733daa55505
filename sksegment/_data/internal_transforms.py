"""The transforms that estimators add internally: patches, default augmentation and scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from sksegment._data.affine_chain import AffineTransformChain, make_matrices
from sksegment._data.geometry import CenterCrop, Resize, draw_uniform
from sksegment._data.transform import (
    UNUSED_RNG,
    GeometricTransform,
    Transform,
    draw_affine_chain,
    get_deterministic_transforms,
)
from sksegment._utils.arrays import select_maximum
from sksegment._utils.params import POSITIVE_INT, declare_required_param
from sksegment._utils.serialization_tags import serialization_tag
from sksegment._utils.types import Size

# A point of interest is at least this fraction of the patch from its edges, to include context.
_FOCUS_MARGIN = 0.1


@dataclass(frozen=True)
class RandomPatchCrop(GeometricTransform):
    """A random crop that contains the sample's point of interest, if it has one."""

    size: Size
    #: The fraction of its size by which the crop may extend beyond an image that it nearly covers.
    max_padding_fraction: float = 0.0
    is_random = True

    def extend_chain(
        self, chain: AffineTransformChain, rng: np.random.Generator
    ) -> AffineTransformChain:
        size = np.array(self.size)
        min_corners, max_corners = chain.find_crop_range(size)
        # Corners up to a quarter patch out of range are clipped, to sample borders often enough.
        is_large = max_corners > size // 4
        overhang = (self.max_padding_fraction * np.minimum(size, chain.sizes)).astype(int)
        margin = np.where(is_large, size // 4, overhang)
        corners = rng.integers(min_corners - margin, max_corners + margin, endpoint=True)
        if chain.focus_points is not None:
            relative_position = rng.uniform(_FOCUS_MARGIN, 1 - _FOCUS_MARGIN, corners.shape)
            focus_corners = np.floor(chain.focus_points[:, ::-1] - relative_position * size)
            corners = np.where(is_large & ~np.isnan(focus_corners), focus_corners, corners)
        should_clip = is_large | (margin == 0)
        corners = np.where(should_clip, corners.clip(min_corners, max_corners), corners)
        return chain.crop(corners, size)


@dataclass(frozen=True)
class RandomZoom(GeometricTransform):
    """Random scaling that also scales the frame, so a crop must follow it."""

    max_factor: float
    #: The maximum additional factor, drawn independently for each axis.
    max_stretch: float = 1.0
    is_random = True

    def extend_chain(
        self, chain: AffineTransformChain, rng: np.random.Generator
    ) -> AffineTransformChain:
        factors = self.max_factor ** draw_uniform(rng, 1, (len(chain), 1))
        if self.max_stretch != 1:
            factors = factors * self.max_stretch ** draw_uniform(rng, 1, chain.sizes.shape)
        matrices = make_matrices(chain.sizes.shape, scale=factors)
        return chain.append_matrices(matrices, chain.sizes * factors[:, ::-1])


@serialization_tag("FitWithin")
@dataclass(frozen=True)
class ResizeLongestSide(GeometricTransform):
    """Resize each image so that its longest side is `side`, preserving the aspect ratio."""

    side: int = declare_required_param(POSITIVE_INT)

    def extend_chain(
        self, chain: AffineTransformChain, rng: np.random.Generator
    ) -> AffineTransformChain:
        longest = chain.sizes.max(axis=1, keepdims=True)
        sizes = _divide_rounded(chain.sizes * self.side, longest)
        return chain.resize(sizes.astype(np.intp).clip(1))


def drop_redundant_resizes(transforms: Sequence[Transform]) -> list[Transform]:
    """Keep only the last of consecutive `Resize` transforms."""
    return [
        transform
        for transform, successor in zip_longest(transforms, transforms[1:])
        if not (isinstance(transform, Resize) and isinstance(successor, Resize))
    ]


def get_whole_image_transforms(
    transforms: Sequence[Transform], size: Sequence[int]
) -> list[Transform]:
    """Return the transforms that resize a whole image of `size` to the scale of training crops.

    In an export, `size` and therefore the sizes in the result are symbolic.
    """
    full_size = tuple(size)
    # The size that the image would have at this point in training.
    training_size = full_size
    is_cropped = False
    result: list[Transform] = []
    for transform in get_deterministic_transforms(transforms):
        if isinstance(transform, CenterCrop):
            training_size = transform.get_output_size(len(size))
            is_cropped = True
        elif isinstance(transform, Resize | ResizeLongestSide):
            new_size = _get_output_size(transform, training_size)
            full_size = _scale_size(full_size, new_size, training_size) if is_cropped else new_size
            training_size = new_size
            result.append(Resize(full_size))
        else:
            result.append(transform)
    return drop_redundant_resizes(result)


def _get_output_size(transform: Resize | ResizeLongestSide, size: Size) -> Size:
    if isinstance(transform, Resize):
        return transform.get_output_size(len(size))
    longest: Any = size[0]  # symbolic in an export
    for length in size[1:]:
        longest = select_maximum(longest, length)
    return _scale_size(size, (transform.side,) * len(size), (longest,) * len(size))


def _scale_size(size: Size, numerators: Size, denominators: Size) -> tuple[Any, ...]:
    return tuple(
        select_maximum(1, _divide_rounded(length * numerator, denominator))
        for length, numerator, denominator in zip(size, numerators, denominators)
    )


def _divide_rounded[Length: (int, np.ndarray)](numerator: Length, denominator: Length) -> Length:
    """Divide ints, arrays or symbolic ints, rounding half up."""
    return (2 * numerator + denominator) // (2 * denominator)


def compute_deterministic_chain(
    transforms: Sequence[Transform], chain: AffineTransformChain
) -> AffineTransformChain:
    """Extend `chain` by the geometry that `transforms` have at prediction."""
    return draw_affine_chain(get_deterministic_transforms(transforms), chain, UNUSED_RNG)
