"""How to apply an `AffineTransformChain` to pixels: crop, prescale with antialiasing, sample."""

import math

import numpy as np

from sksegment._data.affine_chain import (
    AffineTransformChain,
    compute_extents,
    is_axis_aligned,
    is_integral,
    is_pixel_exact,
    make_full_regions,
    make_matrices,
    round_outward,
    split_corners,
)
from sksegment._targets.boxes import transform_boxes

# Bilinear sampling aliases at scale factors below this.
_ALIASING_SCALE = 2 / 3
# A resize processes its whole frame, unless the result exceeds both this multiple of the output
# and this pixel count, in which case most of it is unused.
_MAX_RESIZE_OUTPUT_RATIO = 16
_MAX_RESIZE_PIXELS = 1 << 21


class ResamplingPlan:
    """The geometry of resampling by a `chain` whose samples all have the same output size."""

    def __init__(self, chain: AffineTransformChain) -> None:
        self.chain = chain
        self.size = tuple(int(length) for length in chain.sizes[0])
        self._inverse = np.linalg.inv(chain.matrices)
        self.regions, self.prescale = self._select_regions()

    def _select_regions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the region to crop from each image, and the factors by which to prescale it."""
        chain = self.chain
        output_regions = transform_boxes(self._inverse, make_full_regions(chain.sizes))
        required_regions = round_outward(output_regions, chain.source_regions, margin=1)
        scale = np.linalg.norm(chain.matrices[:, :-1, :-1], axis=1)
        full_extents = compute_extents(chain.source_regions)
        # A resize processes its whole frame, so that a later crop is an exact part of its result.
        is_resize = is_axis_aligned(chain.matrices) & is_integral(full_extents * scale)
        if is_resize.any():
            max_pixels = max(_MAX_RESIZE_OUTPUT_RATIO * math.prod(self.size), _MAX_RESIZE_PIXELS)
            is_resize &= ~is_pixel_exact(chain.matrices)
            is_resize &= (full_extents * scale).prod(axis=1) <= max_pixels
        prescale = np.where(is_resize[:, None] | (scale < _ALIASING_SCALE), scale, 1.0)
        return np.where(is_resize[:, None], chain.source_regions, required_regions), prescale

    def compute_crop_geometry(self, prescale: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """Return the crops' extents after `prescale`, and the matrices from output to crops."""
        source_extents = compute_extents(self.regions)
        extents = np.rint(source_extents * prescale).astype(np.intp).clip(1)
        factors = extents / source_extents
        corners, _ = split_corners(self.regions)
        source_to_crop = make_matrices(extents.shape, factors, -corners * factors)
        return extents, source_to_crop @ self._inverse

    def compute_in_bounds_columns(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and stop of the in-bounds columns in each output row."""
        stages = self.chain.stages[:-1]
        # One row per coordinate of each earlier frame, which must be between 0 and its limit.
        rows = np.concatenate([(stage.matrices @ self._inverse)[:, :-1] for stage in stages], 1)
        limits = np.concatenate([stage.sizes[:, ::-1] for stage in stages], axis=1)[..., None]
        row_centres = np.indices(self.size[:-1]).reshape(len(self.size) - 1, -1)[::-1] + 0.5
        # The epsilon resolves a pixel centre exactly on an edge in the same way as for labels.
        intercept = rows[..., 1:-1] @ row_centres + rows[..., -1:] + 1e-9
        slope = np.where(np.abs(rows[..., :1]) < 1e-12, 1e-12, rows[..., :1])
        at_zero = -intercept / slope
        at_limit = (limits - intercept) / slope
        start = np.ceil(np.minimum(at_zero, at_limit).max(axis=1) - 0.5)
        stop = np.floor(np.maximum(at_zero, at_limit).min(axis=1) + 0.5)
        return start.clip(0, self.size[-1]), stop.clip(0, self.size[-1])
