"""The deterministic geometric transforms, which `sksegment.transforms` makes transformers."""

from dataclasses import dataclass

import numpy as np

from sksegment._data.affine_chain import AffineTransformChain
from sksegment._data.transform import GeometricTransform
from sksegment._utils.params import (
    POSITIVE_INT,
    SIZE,
    Constraint,
    InvalidParameterError,
    declare_required_param,
    is_sequence_of,
)
from sksegment._utils.types import Size

#: A (low, high) pair, or one number that defines a range around the identity value.
ValueRange = float | tuple[float, float]

_IMAGE_OR_VOLUME_SIZE = Constraint(
    "an int, (height, width) or (depth, height, width), of at least 1",
    lambda value: SIZE.is_satisfied_by(value) or is_sequence_of(value, POSITIVE_INT, 3),
)


def draw_uniform(rng: np.random.Generator, bounds: ValueRange, shape: int | Size) -> np.ndarray:
    """Draw uniformly from a (low, high) pair, or from -`bounds` to `bounds`."""
    if isinstance(bounds, tuple | list):
        return rng.uniform(bounds[0], bounds[1], shape)
    return rng.uniform(-bounds, bounds, shape)


@dataclass(eq=False)
class FixedSizeTransform(GeometricTransform):
    size: int | Size = declare_required_param(_IMAGE_OR_VOLUME_SIZE)

    def get_output_size(self, axis_count: int) -> Size:
        """Return `size` as a tuple of length `axis_count`."""
        if not isinstance(self.size, tuple | list):
            return (self.size,) * axis_count
        if len(self.size) != axis_count:
            expected = {2: "(height, width) for images", 3: "(depth, height, width) for volumes"}
            raise InvalidParameterError(
                f"The 'size' parameter of {type(self).__name__} must be an int, or "
                f"{expected[axis_count]}; got {self.size!r}."
            )
        return tuple(self.size)


class Resize(FixedSizeTransform):
    """Resize images to `size`, with antialiasing."""

    def extend_chain(
        self, chain: AffineTransformChain, rng: np.random.Generator
    ) -> AffineTransformChain:
        return chain.resize(self.get_output_size(chain.axis_count))


class CenterCrop(FixedSizeTransform):
    """Crop `size` from the centre of each image, padding a smaller one."""

    def extend_chain(
        self, chain: AffineTransformChain, rng: np.random.Generator
    ) -> AffineTransformChain:
        size = self.get_output_size(chain.axis_count)
        return chain.crop(np.ceil((chain.sizes - size) / 2), size)
