"""The public geometric transforms. Each only draws matrices; pixels are resampled once, later."""

import math
from dataclasses import dataclass

import numpy as np

from sksegment._data import geometry
from sksegment._data.affine_chain import AffineTransformChain, make_matrices
from sksegment._data.geometry import FixedSizeTransform, ValueRange, draw_uniform
from sksegment._data.transform import GeometricTransform, Transform
from sksegment._data.transformer import LazyTransformer
from sksegment._utils.params import (
    BOOL,
    NON_NEGATIVE,
    POSITIVE,
    Constraint,
    InvalidParameterError,
    is_real,
    is_sequence_of,
    param,
)
from sksegment._utils.types import Size

_X, _Y, _Z = range(3)


def _make_range_constraint(low: float, high: float) -> Constraint:
    bound = Constraint("", lambda value: is_real(value) and low < value < high)
    text = "a pair (low, high)"
    if math.isfinite(low):
        text += f" between {low:g} and {high:g}"
    return Constraint(text, lambda pair: is_sequence_of(pair, bound, 2) and pair[0] <= pair[1])


_ANY_RANGE = _make_range_constraint(-math.inf, math.inf)
_ACUTE_ANGLE = Constraint("a number in [0, 90)", lambda value: is_real(value) and 0 <= value < 90)


class Resize(LazyTransformer, geometry.Resize):
    """Resize images, with antialiasing, and their targets.

    Predictions are returned at the size of the input.

    Parameters
    ----------
    size : int, (height, width) or (depth, height, width)
        The new size. An int gives a square, or a cube for volumes.

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment.transforms import Resize, apply
    >>> apply(Resize((1, 3)), np.zeros((1, 1, 9)), [[np.arange(9)]])[1].tolist()
    [[[1, 4, 7]]]
    """


class CenterCrop(LazyTransformer, geometry.CenterCrop):
    """Crop the centre of each image. A smaller image is padded with unlabelled pixels.

    Segmenters and detectors still predict the whole image.

    Parameters
    ----------
    size : int, (height, width) or (depth, height, width)
        The size of the crop.

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment.transforms import CenterCrop, apply
    >>> apply(CenterCrop((1, 2)), np.zeros((1, 1, 5)), [[np.arange(5)]])[1].tolist()
    [[[2, 3]]]
    """


class RandomCrop(LazyTransformer, FixedSizeTransform):
    """Crop each image at a random position. A smaller image is padded with unlabelled pixels.

    Segmenters and detectors still predict the whole image; a classifier uses a centre crop.

    Parameters
    ----------
    size : int, (height, width) or (depth, height, width)
        The size of the crop.

    Examples
    --------
    >>> from sksegment.datasets import make_shapes
    >>> from sksegment.transforms import RandomCrop, apply
    >>> apply(RandomCrop((16, 24)), *make_shapes(2))[1].shape
    (2, 16, 24)
    """

    is_random = True

    def get_deterministic_transform(self) -> Transform:
        return CenterCrop(self.size)

    def extend_chain(
        self, chain: AffineTransformChain, rng: np.random.Generator
    ) -> AffineTransformChain:
        size = self.get_output_size(chain.axis_count)
        min_corners, max_corners = chain.find_crop_range(size)
        return chain.crop(rng.integers(min_corners, max_corners, endpoint=True), size)


@dataclass(repr=False, eq=False)
class RandomFlip(LazyTransformer, GeometricTransform):
    """Flip each sample with probability 0.5, independently for each enabled axis.

    Parameters
    ----------
    horizontal : bool, default=True
        Swap left and right.
    vertical : bool, default=False
        Swap top and bottom.
    depth : bool, default=False
        Reverse the slices of a volume.

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment.transforms import RandomFlip, apply
    >>> _, boxes = apply(RandomFlip(), np.zeros((20, 8, 20)), [[0, 2, 1, 6, 4]] * 20, 0)
    >>> np.unique(boxes[:, 1:], axis=0).tolist()
    [[2.0, 1.0, 6.0, 4.0], [14.0, 1.0, 18.0, 4.0]]
    """

    horizontal: bool = param(True, BOOL)
    vertical: bool = param(False, BOOL)
    depth: bool = param(False, BOOL, added=True)
    is_random = True

    def extend_chain(
        self, chain: AffineTransformChain, rng: np.random.Generator
    ) -> AffineTransformChain:
        if self.depth:
            _check_is_volume(chain, self, "depth")
        is_enabled = np.array([self.horizontal, self.vertical, self.depth])[: chain.axis_count]
        flips = (rng.random(chain.sizes.shape) < 0.5) & is_enabled
        reflections = make_matrices(flips.shape, 1 - 2 * flips, flips * chain.sizes[:, ::-1])
        return chain.append_matrices(reflections, chain.sizes)


@dataclass(repr=False, eq=False)
class RandomAffine(LazyTransformer, GeometricTransform):
    """Shear, rotate and scale about the centre, then shift, with uniform draws for each sample.

    The size is unchanged, and out-of-bounds pixels are unlabelled. A box becomes the axis-aligned
    bounding box of its corners. In a volume, `rotation` and `shear` act within the slices.

    Parameters
    ----------
    rotation : float or (low, high), default=0
        Degrees, counter-clockwise. A number r means -r to r, as for all parameters except `scale`.
    scale : float or (low, high), default=1
        One factor for all axes. A number s means 1/s to s.
    shear : float or (low, high), default=0
        Degrees, along x.
    translation : float or (low, high), default=0
        Pixels, drawn for each axis.
    tilt : float or (low, high), default=0
        For volumes: degrees about the x axis and about the y axis, drawn independently.

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment.transforms import RandomAffine, apply
    >>> _, Y = apply(RandomAffine(rotation=(45, 45)), np.ones((1, 9, 9)), np.full((1, 9, 9), 2))
    >>> np.unique(Y).tolist()
    [-1, 2]
    """

    rotation: ValueRange = param(0, NON_NEGATIVE, _ANY_RANGE)
    scale: ValueRange = param(1, POSITIVE, _make_range_constraint(0, math.inf))
    shear: ValueRange = param(0, _ACUTE_ANGLE, _make_range_constraint(-90, 90))
    translation: ValueRange = param(0, NON_NEGATIVE, _ANY_RANGE)
    tilt: ValueRange = param(0, NON_NEGATIVE, _ANY_RANGE, added=True)
    is_random = True

    def extend_chain(
        self, chain: AffineTransformChain, rng: np.random.Generator
    ) -> AffineTransformChain:
        shape = chain.sizes.shape
        rotation = _draw_rotations(rng, self.rotation, shape, plane=(_X, _Y))
        shear = make_matrices(shape)
        shear[:, _X, _Y] = np.tan(np.radians(draw_uniform(rng, self.shear, len(chain))))
        scale = draw_uniform(rng, self._get_scale_range(), (len(chain), 1))
        shift = draw_uniform(rng, self.translation, shape)
        if np.any(self.tilt):
            _check_is_volume(chain, self, "tilt")
            for plane in ((_Y, _Z), (_Z, _X)):
                rotation = _draw_rotations(rng, self.tilt, shape, plane) @ rotation
        centre = chain.sizes[:, ::-1] / 2
        to_origin = make_matrices(shape, shift=-centre)
        from_origin = make_matrices(shape, scale, centre + shift)
        return chain.append_matrices(from_origin @ rotation @ shear @ to_origin, chain.sizes)

    def _get_scale_range(self) -> tuple[float, float]:
        if isinstance(self.scale, tuple | list):
            return self.scale
        low, high = sorted([self.scale, 1 / self.scale])
        return low, high


def _draw_rotations(
    rng: np.random.Generator, degrees: ValueRange, shape: Size, plane: tuple[int, int]
) -> np.ndarray:
    """Draw rotation matrices in `plane`, counter-clockwise if its second axis points down."""
    angles = np.radians(draw_uniform(rng, degrees, shape[0]))
    first, second = plane
    matrices = make_matrices(shape)
    matrices[:, first, first] = matrices[:, second, second] = np.cos(angles)
    matrices[:, first, second] = np.sin(angles)
    matrices[:, second, first] = -np.sin(angles)
    return matrices


def _check_is_volume(chain: AffineTransformChain, transform: Transform, parameter: str) -> None:
    if chain.axis_count != 3:
        raise InvalidParameterError(
            f"{type(transform).__name__}({parameter}={getattr(transform, parameter)!r}) is for "
            f"volumes, but X contains 2-D images. Use the default value of {parameter!r}."
        )
