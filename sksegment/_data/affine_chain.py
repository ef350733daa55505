"""Affine transforms of a batch, composed but not yet applied to pixels.

Points are (x, y) or (x, y, z) in pixels, with the image's first corner at 0 and its first pixel's
centre at 0.5. Sizes are in array order, which is the reverse: (height, width) or (depth, height,
width). Like a box, a region is its minimum corner followed by its maximum corner. A frame is the
image rectangle after a transform.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sksegment._io.source import Window
from sksegment._targets.boxes import Boxes, transform_boxes

# Far above the rounding error of composed float64 matrices, and far below a visible shift.
_TOLERANCE = 1e-6


def make_matrices(shape: tuple[int, ...], scale: ArrayLike = 1, shift: ArrayLike = 0) -> np.ndarray:
    """Return homogeneous matrices that `scale` and then `shift`. `shape` is (samples, axes)."""
    sample_count, axis_count = shape
    matrices = np.zeros((sample_count, axis_count + 1, axis_count + 1))
    diagonal = np.arange(axis_count)
    matrices[:, diagonal, diagonal] = scale
    matrices[:, :-1, -1] = shift
    matrices[:, -1, -1] = 1
    return matrices


def make_full_regions(sizes: np.ndarray) -> np.ndarray:
    """Return the regions that cover whole images of `sizes`."""
    return np.concatenate([np.zeros_like(sizes), sizes[:, ::-1]], axis=1)


def split_corners(regions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    axis_count = regions.shape[1] // 2
    return regions[:, :axis_count], regions[:, axis_count:]


def region_to_window(region: list[int]) -> Window:
    axis_count = len(region) // 2
    return tuple(map(slice, region[:axis_count], region[axis_count:]))[::-1]


def compute_extents(regions: np.ndarray) -> np.ndarray:
    low, high = split_corners(regions)
    return high - low


def round_outward(regions: np.ndarray, bounds: np.ndarray, margin: int = 0) -> np.ndarray:
    """Expand `regions` to integers, add `margin` and clip to `bounds`, keeping at least a pixel."""
    low, high = split_corners(regions)
    start, stop = split_corners(bounds)
    low = (np.floor(low + _TOLERANCE) - margin).clip(start, stop - 1)
    high = (np.ceil(high - _TOLERANCE) + margin).clip(low + 1, stop)
    return np.concatenate([low, high], axis=1).astype(np.intp)


def is_integral(values: np.ndarray) -> np.ndarray:
    """Return for each sample whether all its `values` are integers."""
    is_close = np.abs(values - np.rint(values)) < _TOLERANCE
    return is_close.reshape(len(values), -1).all(axis=1)


def is_axis_aligned(matrices: np.ndarray) -> np.ndarray:
    """Return for each matrix whether it has neither rotation nor shear."""
    linear = matrices[:, :-1, :-1]
    off_diagonal = linear * (1 - np.eye(linear.shape[1]))
    return np.abs(off_diagonal).sum(axis=(1, 2)) < 1e-12


def is_pixel_exact(matrices: np.ndarray) -> np.ndarray:
    """Return for each matrix whether it maps pixels onto pixels, without interpolation."""
    linear = matrices[:, :-1, :-1]
    is_signed_permutation = np.abs(linear).sum(axis=(1, 2)) < linear.shape[1] + 0.5
    return is_integral(matrices) & is_signed_permutation


class ChainStage(NamedTuple):
    """The frames after a transform, and the matrices from the source images into them."""

    matrices: np.ndarray
    sizes: np.ndarray


@dataclass(frozen=True)
class AffineTransformChain:
    """The composed transforms of each sample, with its transformed boxes and point of interest."""

    #: The source images, followed by the result of each transform.
    stages: tuple[ChainStage, ...]
    #: The region of each source image that remains after the crops that precede any interpolation.
    source_regions: np.ndarray
    boxes: Boxes | None
    focus_points: np.ndarray | None

    @classmethod
    def create_identity(
        cls, sizes: np.ndarray, boxes: Boxes | None = None, focus: np.ndarray | None = None
    ) -> "AffineTransformChain":
        source = ChainStage(make_matrices(sizes.shape), sizes)
        return cls((source,), make_full_regions(sizes), boxes, focus)

    def __len__(self) -> int:
        return len(self.source_regions)

    @property
    def matrices(self) -> np.ndarray:
        return self.stages[-1].matrices

    @property
    def sizes(self) -> np.ndarray:
        return self.stages[-1].sizes

    @property
    def axis_count(self) -> int:
        return self.sizes.shape[1]

    def append_matrices(self, matrices: np.ndarray, sizes: ArrayLike) -> "AffineTransformChain":
        """Append `matrices`, which map the current frames into frames of `sizes`."""
        stage = ChainStage(matrices @ self.matrices, np.broadcast_to(sizes, self.sizes.shape))
        boxes = self.boxes
        if boxes is not None:
            boxes = boxes.transform(matrices, stage.sizes)
        focus = self.focus_points
        if focus is not None:
            focus = transform_boxes(matrices, np.tile(focus, 2))[:, : self.axis_count]
        return AffineTransformChain((*self.stages, stage), self._crop_regions(stage), boxes, focus)

    def _crop_regions(self, stage: ChainStage) -> np.ndarray:
        regions = self.source_regions
        is_crop = is_pixel_exact(stage.matrices)
        if is_crop.any():
            is_crop &= is_pixel_exact(self.matrices)
        if not is_crop.any():
            return regions
        cropped = transform_boxes(np.linalg.inv(stage.matrices), make_full_regions(stage.sizes))
        return np.where(is_crop[:, None], round_outward(cropped, regions), regions)

    def resize(self, sizes: ArrayLike) -> "AffineTransformChain":
        factors = np.divide(sizes, self.sizes)
        return self.append_matrices(make_matrices(self.sizes.shape, scale=factors[:, ::-1]), sizes)

    def crop(self, corners: np.ndarray, size: ArrayLike) -> "AffineTransformChain":
        """Append a crop of `size` at `corners`, which are in array order."""
        return self.append_matrices(make_matrices(self.sizes.shape, shift=-corners[:, ::-1]), size)

    def find_crop_range(self, size: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the minimum and maximum corner of a crop that is inside or contains its frame."""
        margins = np.floor(self.sizes - np.asarray(size) + 1e-9).astype(np.intp)
        return np.minimum(margins, 0), np.maximum(margins, 0)

    def select_sample(self, index: int) -> "AffineTransformChain":
        """Return the chain of sample `index`, without boxes or a point of interest."""
        row = slice(index, index + 1)
        stages = tuple(ChainStage(stage.matrices[row], stage.sizes[row]) for stage in self.stages)
        return AffineTransformChain(stages, self.source_regions[row], boxes=None, focus_points=None)
