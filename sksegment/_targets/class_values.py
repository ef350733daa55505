"""Heuristics that separate class values from anti-aliased edges, JPEG noise and outliers."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sksegment._targets.colors import has_colors, labels_to_colors
from sksegment._targets.histogram import LabelHistogram, ValueCounts, count_values
from sksegment._targets.ignore_index import LOW_IDS, UINT8_MAX
from sksegment._targets.labels import ValueMapping, check_class_count

#: The largest error that JPEG compression causes in one pixel, and in a whole uniform block.
JPEG_PIXEL_TOLERANCE = 48
JPEG_BLOCK_TOLERANCE = 12
#: A photograph has more distinct values than this.
MIN_PHOTOGRAPH_VALUES = 32
# Grey levels chosen for display differ by at least this much; class ids are consecutive.
_MIN_LEVEL_GAP = 16
#: Fewer pixels of one value are an annotation error, not a stroke.
MIN_STROKE_PIXELS = 8
# More values without a solid region indicate resampling or compression artifacts.
_MAX_THIN_VALUES = 16
# Thin white objects peak above this value after blurring.
_MIN_BLURRED_WHITE = 192

# By axis count: the 8 neighbors of a pixel, and the 6 that share a face with a voxel.
_NEIGHBOR_OFFSETS = {
    2: np.array([(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx]),
    3: np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)]),
}


def _to_channels(values: np.ndarray, is_color: bool) -> np.ndarray:
    if is_color:
        return labels_to_colors(values.astype(np.int64)).astype(np.int16)
    return values[..., None].astype(np.int64)


def compute_distances(values: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the (values, classes) Chebyshev distances between grey levels or colors."""
    is_color = has_colors(values) or has_colors(classes)
    differences = _to_channels(values, is_color)[:, None] - _to_channels(classes, is_color)
    return np.abs(differences).max(axis=2)


def may_be_grey_levels(histogram: LabelHistogram) -> bool:
    """Return whether the counts are consistent with a few distant grey levels plus outliers."""
    values, counts = histogram.values, histogram.counts
    if len(values) < 3 or values[-1] < 64:
        return False
    second, first = np.argsort(counts)[-2:]
    if abs(values[first] - values[second]) >= _MIN_LEVEL_GAP:
        return True
    return len(values) > 2 * _MAX_THIN_VALUES and 5 * counts[first] > counts.sum()


def _count_interior_pixels(mask: np.ndarray) -> ValueCounts:
    """Count, by value, the pixels whose neighborhood of side 3 is uniform."""
    center = mask
    is_interior = np.ones(mask.shape, bool)
    for axis in range(mask.ndim):
        before, middle, after = (
            (slice(None),) * axis + (span,) for span in (slice(-2), slice(1, -1), slice(2, None))
        )
        is_interior = is_interior[before] & is_interior[middle] & is_interior[after]
        is_interior &= (center[middle] == center[before]) & (center[middle] == center[after])
        center = center[middle]
    return count_values(center[is_interior])


def fills_regions(counts: np.ndarray, interior_counts: np.ndarray) -> np.ndarray:
    # A 4x4 block has four interior pixels, and a third of a band of width 3 is interior.
    return (interior_counts >= 4) & (20 * interior_counts >= counts)


def _align_counts(counts: ValueCounts, values: np.ndarray) -> np.ndarray:
    """Return one count for each of the sorted `values`."""
    aligned = np.zeros(len(values), np.int64)
    is_present = np.isin(counts[0], values)
    aligned[np.searchsorted(values, counts[0][is_present])] = counts[1][is_present]
    return aligned


def count_region_pixels(mask: np.ndarray, counts: ValueCounts, lossy: bool) -> list[ValueCounts]:
    """Count the pixels of `mask` by value, for the leading fields of `RegionStatistics`."""
    interior_counts = _count_interior_pixels(mask)
    values = counts[0]
    is_thin = ~fills_regions(counts[1], _align_counts(interior_counts, values))
    thin_values = values[is_thin & (values >= 0)]
    if lossy or not len(thin_values):
        return [interior_counts]
    # On bytes, a ValueMapping is several times faster than np.isin.
    mark_thin = ValueMapping(thin_values, np.zeros(len(thin_values), np.int8))
    coordinates = np.unravel_index(np.flatnonzero(mark_thin(mask) == 0), mask.shape)
    centers = mask[coordinates]
    # Reflection gives border pixels the same type of neighborhood as inner pixels.
    padded = np.pad(mask, 1, mode="reflect")
    offsets = np.ravel_multi_index(tuple(1 + _NEIGHBOR_OFFSETS[mask.ndim].T), padded.shape)
    neighbors = padded.take(np.ravel_multi_index(coordinates, padded.shape) + offsets[:, None])
    is_color = has_colors(values)
    neighbor_channels = _to_channels(np.where(neighbors < 0, centers, neighbors), is_color)
    low, high = neighbor_channels.min(axis=0), neighbor_channels.max(axis=0)
    center_channels = _to_channels(centers, is_color)
    is_between = (low < center_channels) & (center_channels < high)
    # A channel in which the two sides barely differ shows no interpolation.
    is_blended = is_between.any(axis=1) & (is_between | (high - low < _MIN_LEVEL_GAP)).all(axis=1)
    is_line = (neighbors == centers).sum(axis=0) >= 2
    is_sharp = is_line & ((neighbors == centers) | (mark_thin(neighbors) < 0)).all(axis=0)
    return [interior_counts, *(count_values(centers[s]) for s in (is_blended, is_line, is_sharp))]


@dataclass(frozen=True)
class RegionStatistics:
    """For each value of a histogram, its pixel counts by type of neighborhood."""

    #: Inside a region of that value.
    interior: np.ndarray
    #: Between a darker and a brighter neighbor, as on an anti-aliased edge.
    blended: np.ndarray
    #: With at least two neighbors of that value.
    line: np.ndarray
    #: In a line that has regions on both sides, and no adjacent other thin values.
    sharp_line: np.ndarray

    @classmethod
    def from_counts(
        cls, histogram: LabelHistogram, per_mask: Iterable[list[ValueCounts]]
    ) -> "RegionStatistics":
        totals = np.zeros((4, len(histogram.values)), np.int64)
        for region_counts in per_mask:
            for total, (values, counts) in zip(totals, region_counts):
                is_labelled = values >= 0
                total[np.searchsorted(histogram.values, values[is_labelled])] += counts[is_labelled]
        return cls(*totals)

    def find_lines(self, counts: np.ndarray) -> np.ndarray:
        """Flag the values whose `counts` of pixels mostly form lines or regions."""
        return (counts >= MIN_STROKE_PIXELS) & (2 * self.line >= counts)

    def find_strokes(self, counts: np.ndarray) -> np.ndarray:
        """Flag the lines that do not interpolate between their neighbors."""
        return self.find_lines(counts) & (2 * self.blended < counts)


def find_class_values(
    histogram: LabelHistogram, regions: RegionStatistics, lossy: bool
) -> np.ndarray:
    """Return the values that are classes. The others are anti-aliasing, JPEG noise or outliers.

    A class fills regions, is drawn as lines, or is one of a few recurring thin values. Grey values
    are only excluded if the classes are far apart, as grey levels are and class ids are not.
    """
    values, counts = histogram.values, histogram.counts
    is_color = has_colors(values)
    is_class = fills_regions(counts, regions.interior)
    is_line = ~is_class & regions.find_lines(counts)
    is_stroke = ~is_class & regions.find_strokes(counts)
    is_sharp = is_stroke & (2 * regions.sharp_line >= counts)
    is_blurred = lossy or (~is_class & ~is_sharp).sum() > _MAX_THIN_VALUES
    has_thin_objects = False
    if is_blurred:
        is_class = _drop_block_artifacts(histogram, is_class)
        has_thin_objects = is_class.sum() == 1 and not is_color and not is_class[-1]
        is_class[-1] |= has_thin_objects  # bright objects on a uniform background
        is_class |= _select_distant(values, is_sharp, values[is_class])
    else:
        is_class |= is_sharp | _select_distant(values, is_stroke, values[is_class])
        is_class |= _find_thin_classes(histogram, ~is_class, is_line)
        if not is_color:
            is_class &= ~_find_rare_low_ids(histogram)
    classes = values[is_class]
    if has_thin_objects and _MIN_BLURRED_WHITE <= classes[-1] < UINT8_MAX:
        classes[-1] = UINT8_MAX
    if len(classes) < 2 or (not is_color and np.diff(classes).min() < _MIN_LEVEL_GAP):
        return values
    # The classes must explain enough pixels. Blur affects more pixels than outliers do.
    min_fraction = 0.2 if is_blurred else 0.5
    if lossy or counts[is_class].sum() > min_fraction * counts.sum():
        return classes
    return values


def _select_distant(values: np.ndarray, selected: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Flag the `selected` values that are too far from all `classes` to be their noise."""
    is_distant = selected.copy()
    if selected.any() and len(classes):
        distances = compute_distances(values[selected], classes).min(axis=1)
        is_distant[selected] = distances > JPEG_PIXEL_TOLERANCE
    return is_distant


def _drop_block_artifacts(histogram: LabelHistogram, is_class: np.ndarray) -> np.ndarray:
    """Unflag the values of uniform JPEG blocks that are close to a more frequent value."""
    check_class_count(is_class.sum())
    values = histogram.values[is_class]
    counts = histogram.counts[is_class]
    is_close = compute_distances(values, values) <= JPEG_BLOCK_TOLERANCE
    is_artifact = (is_close & (counts[:, None] < counts)).any(axis=1)
    return np.isin(histogram.values, values[~is_artifact])


def _find_thin_classes(
    histogram: LabelHistogram, is_thin: np.ndarray, is_line: np.ndarray
) -> np.ndarray:
    """Flag outlines, as in a trimap, and recurring points. Anti-aliasing has more values."""
    mask_counts = histogram.count_masks_per_value()
    counts = histogram.counts
    recurs = (2 * mask_counts >= len(histogram)) & (counts >= MIN_STROKE_PIXELS * mask_counts)
    is_frequent = 100 * counts > counts.sum()
    is_candidate = is_thin & (recurs | is_frequent | is_line)
    # Downsampling a binary mask by 2 already produces three greys.
    max_count = 8 if has_colors(histogram.values) else 2
    are_low_ids = (histogram.values[is_candidate] <= LOW_IDS[-1]).all()
    return is_candidate & (is_candidate.sum() <= max_count or are_low_ids)


def _find_rare_low_ids(histogram: LabelHistogram) -> np.ndarray:
    """Flag low values that are too rare to be the class ids that make 255 unlabelled."""
    is_low = np.isin(histogram.values, LOW_IDS)
    is_white = histogram.values == UINT8_MAX
    mask_counts = histogram.count_masks_per_value()
    has_few_pixels = 100 * histogram.counts[is_low].sum() < histogram.counts[is_white].sum()
    has_few_masks = 3 * mask_counts[is_low].sum() <= mask_counts[is_white].sum()
    return is_low & has_few_pixels & has_few_masks


def looks_like_photograph(mask: np.ndarray, counts: ValueCounts, lossy: bool = False) -> bool:
    """Detect gradients and texture. Labels vary only at their edges, even in a JPEG file."""
    values, pixel_counts = counts
    if len(values) <= MIN_PHOTOGRAPH_VALUES or min(mask.shape) < 16:
        return False
    if np.sort(pixel_counts)[-2:].sum() > 0.9 * pixel_counts.sum():
        return False
    # The central crop of a large image is representative.
    top, left = (max(0, length - 512) // 16 * 8 for length in mask.shape)
    channels = _to_channels(mask[top : top + 512, left : left + 512].clip(0), has_colors(values))
    return _has_gradients(channels, lossy) or _has_texture(channels.sum(axis=2))


def _has_gradients(channels: np.ndarray, lossy: bool) -> bool:
    """Return whether many 8x8 tiles vary throughout, without a strong edge in or near them."""
    from scipy import ndimage

    rows, columns = channels.shape[0] // 8, channels.shape[1] // 8
    tiles = channels[: 8 * rows, : 8 * columns].reshape(rows, 8, columns, 8, -1)
    horizontal = (np.diff(tiles, axis=3) != 0).any(axis=4).mean(axis=(1, 3))
    vertical = (np.diff(tiles, axis=1) != 0).any(axis=4).mean(axis=(1, 3))
    # JPEG removes fine noise but keeps a uniform tile uniform. Small label regions vary a little.
    varies = horizontal + vertical > 0 if lossy else np.minimum(horizontal, vertical) > 0.3
    high = ndimage.maximum_filter(tiles.max(axis=(1, 3)), (5, 5, 1), mode="nearest")
    low = ndimage.minimum_filter(tiles.min(axis=(1, 3)), (5, 5, 1), mode="nearest")
    is_gradient = varies & ((high - low).max(axis=2) < JPEG_PIXEL_TOLERANCE)
    return is_gradient.mean() > 0.1


def _has_texture(brightness: np.ndarray) -> bool:
    """Return whether adjacent pixels fluctuate, over a wide range of midtones."""
    low, high = np.percentile(brightness, [1, 99])
    is_midtone = abs(brightness - (low + high) / 2) < 0.35 * (high - low)
    if is_midtone.mean() < 0.2:
        return False
    differences = np.diff(brightness, axis=1)
    signs = np.sign(differences)
    is_extremum = (signs[:, 1:] * signs[:, :-1] < 0)[is_midtone[:, 1:-1]]
    # The differences between random labels exceed their standard deviation.
    is_smooth = np.abs(differences).mean() < 0.7 * brightness.std()
    return bool(is_smooth and is_extremum.size and is_extremum.mean() > 0.1)
