"""Statistics that are collected while masks are read: border density and points on each class."""

from dataclasses import dataclass

import numpy as np

from sksegment._data.loader import SamplingPoints
from sksegment._data.patches import make_sampling_points, sample_pixel_centres
from sksegment._targets.combinations import MultilabelTargets
from sksegment._targets.masks import MaskTargets
from sksegment._utils.types import Size

#: Borders are counted on about this many lines along each axis of about this many masks.
_SAMPLED_LINE_COUNT = 32
_SAMPLED_MASK_COUNT = 64
#: The fractions of border pixels, overall and in the average class, above which logits at stride 4
#: cost accuracy. Street scenes are below both, and membranes and cracks above one.
_DENSE_OVERALL_FRACTION = 0.03
_DENSE_CLASS_FRACTION = 0.08
#: A class gets this many points in a mask, and as many again for each block of pixels in the mask.
_POINTS_PER_CLASS = 16
_PIXELS_PER_BLOCK = 500_000


class BorderStatistics:
    """Counts each class's pixels and its borders with other classes, on a sample of lines."""

    def __init__(self, n_masks: int, masks: MaskTargets) -> None:
        self._mask_step = 1 + n_masks // _SAMPLED_MASK_COUNT
        self._masks = masks
        self._region_flags = masks.flag_regions() if isinstance(masks, MultilabelTargets) else None
        self._pixel_counts = np.zeros(masks.region_counts.shape[1])
        self._border_counts = np.zeros_like(self._pixel_counts)

    def add_mask(self, index: int, mask: np.ndarray) -> None:
        if index % self._mask_step:
            return
        for axis in (-1, -2):
            lines = np.moveaxis(mask, axis, -1)
            steps = (max(1, length // _SAMPLED_LINE_COUNT) for length in lines.shape[:-1])
            lines = lines[*(slice(None, None, step) for step in steps)]
            current = lines[..., 1:]
            previous = lines[..., :-1]
            is_border = (current != previous) & (current >= 0) & (previous >= 0)
            self._pixel_counts += self._masks.count_regions(current)
            self._border_counts += self._count_borders(current[is_border], previous[is_border])

    def _count_borders(self, current: np.ndarray, previous: np.ndarray) -> np.ndarray:
        if (flags := self._region_flags) is None:
            return self._masks.count_regions(current)
        # The border of one class is no border of another class that covers both sides.
        return np.count_nonzero(flags[current] & ~flags[previous], axis=0)

    @property
    def overall_fraction(self) -> float:
        return float(self._border_counts.sum() / max(1, self._pixel_counts.sum()))

    @property
    def is_dense(self) -> bool:
        is_present = self._pixel_counts > 0
        if not is_present.any():
            return False
        overall = self.overall_fraction
        per_class = np.mean(self._border_counts[is_present] / self._pixel_counts[is_present])
        return bool(overall > _DENSE_OVERALL_FRACTION or per_class > _DENSE_CLASS_FRACTION)


@dataclass(frozen=True)
class _PointSet:
    """Points on one class in one mask, or in one strip of it."""

    image_index: int
    class_index: int
    pixel_count: int
    #: As bytes, because thousands of small arrays would keep the heap from shrinking.
    points: bytes


class ClassPointCollector:
    """Collects points on the classes that are oversampled."""

    def __init__(self, masks: MaskTargets, fractions: np.ndarray, spatial_axes: int) -> None:
        """`fractions` has the fraction of all patches that is centred on each region of `masks`."""
        self._masks = masks
        self._pixel_counts = masks.region_counts
        self._fractions = fractions
        self._spatial_axes = spatial_axes
        self._point_sets: list[_PointSet] = []

    def add_mask(self, index: int, mask: np.ndarray, corner: Size) -> None:
        max_count = _POINTS_PER_CLASS * (1 + mask.size // _PIXELS_PER_BLOCK)
        for class_index in np.flatnonzero(self._fractions * self._pixel_counts[index]).tolist():
            is_class = self._masks.find_region(mask, class_index)
            if pixel_count := int(np.count_nonzero(is_class)):
                points = sample_pixel_centres(is_class, min(pixel_count, max_count)) + corner[::-1]
                self._point_sets.append(
                    _PointSet(index, class_index, pixel_count, points.tobytes())
                )

    def get_sampling_points(self, weights: np.ndarray) -> SamplingPoints | None:
        """Weight images by the square root of a class's area, so that small regions count too."""
        point_sets = [entry for entry in self._point_sets if weights[entry.image_index]]
        if not point_sets:
            return None
        images, classes, pixel_counts = np.array(
            [(entry.image_index, entry.class_index, entry.pixel_count) for entry in point_sets]
        ).T
        totals = np.zeros(self._pixel_counts.shape)
        np.add.at(totals, (images, classes), pixel_counts)
        fractions = np.sqrt(self._pixel_counts[images, classes]) * weights[images]
        fractions = fractions * pixel_counts / totals[images, classes]
        fractions *= self._fractions[classes] / np.bincount(classes, fractions)[classes]
        points = [
            np.frombuffer(entry.points).reshape(-1, self._spatial_axes) for entry in point_sets
        ]
        return make_sampling_points(images, points, fractions)
