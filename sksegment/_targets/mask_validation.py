"""Checks that reject 2-D and 3-D targets that are not class masks."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from sksegment._io.sequence import LazySequence
from sksegment._io.source import add_band_axis
from sksegment._targets.class_values import (
    MIN_PHOTOGRAPH_VALUES,
    RegionStatistics,
    count_region_pixels,
    find_class_values,
    looks_like_photograph,
    may_be_grey_levels,
)
from sksegment._targets.colors import has_colors
from sksegment._targets.histogram import LabelHistogram, ValueCounts
from sksegment._targets.labels import (
    InstanceIdsError,
    ValueMapping,
    format_labels,
    get_signed_dtype,
)
from sksegment._targets.mask_files import MaskReader
from sksegment._targets.schema import LabelSchema, get_schema
from sksegment._utils.messages import format_truncated_list

_SKIP_CHECK_HINT = "set ignore_index to None or an int, which skips this check."
# The number of masks, and of label volumes, whose pixels a check reads.
_MAX_SAMPLED_MASKS = 12
_MAX_SAMPLED_VOLUMES = 5
# The median color of fewer pixels is unreliable.
_MIN_STROKE_PIXELS = 8
# Fewer labelled slices do not establish a pattern.
_MIN_LABELLED_SLICES = 3
# Fewer repeated occurrences of labels give no reliable estimate of their size variance.
_MIN_DEGREES_OF_FREEDOM = 16
# Fewer pairs of adjacent voxels could all belong to one thin structure.
_MIN_VOXEL_PAIRS = 256
# Fewer labels are connected, or have correlated distances, by chance.
_MIN_COMPARED_LABELS = 8
# Anatomical labels are near 1. Ids in random order are near 0, and in raster order near 0.4.
_MIN_DISTANCE_CORRELATION = 0.6


def _is_2d_array_input(masks: LazySequence) -> bool:
    """Loaders check 2-D mask files, and rasterized polygons have no artifacts."""
    if masks.spatial_axes != 2 or not isinstance(masks.items[0], np.ndarray | list):
        return False
    if masks.schema is None:
        return True
    # Plain arrays that are mixed with a loader's masks have not been checked.
    return isinstance(masks.reader, MaskReader) and not all(map(get_schema, masks.items))


def sample_indices(masks: LazySequence, candidates: np.ndarray) -> list[int]:
    """Return evenly spaced `candidates`, without masks that may not fit in memory."""
    max_count = _MAX_SAMPLED_MASKS if masks.spatial_axes == 2 else _MAX_SAMPLED_VOLUMES
    step = 1 + (len(candidates) - 1) // max_count
    indices = candidates[:: max(step, 1)].tolist()
    return [index for index in indices if not masks.open_source(index).windowed]


def _label_components(mask: np.ndarray) -> np.ndarray:
    """Label the connected components of a boolean `mask`, with full connectivity."""
    from scipy import ndimage

    return ndimage.label(mask, np.ones((3,) * mask.ndim))[0]


def describe_outlier_values(
    histogram: LabelHistogram, outlier_values: np.ndarray, get_name: Callable[[int], str]
) -> str:
    """List the masks that contain `outlier_values`, with their pixel counts."""
    counts = histogram.count_pixels(outlier_values)
    indices = np.flatnonzero(counts).tolist()
    return format_truncated_list([f"{get_name(i)}: {counts[i]} pixels" for i in indices], 10)


def _are_small_structures(volume: np.ndarray, values: np.ndarray, classes: np.ndarray) -> bool:
    """Return whether the other `values` are many and connected. Those of an edge are scattered."""
    others = np.setdiff1d(values[values > 0], classes)
    if len(others) < _MIN_COMPARED_LABELS:
        return False
    regions = describe_regions(volume, others[:: len(others) // _MIN_COMPARED_LABELS])
    return bool(np.mean([is_connected for is_connected, _ in regions]) >= 0.8)


def check_no_outlier_values(masks: LazySequence, histogram: LabelHistogram) -> None:
    """Reject arrays and volumes whose interpolated or noisy values would become classes."""
    if has_colors(histogram.values) or not may_be_grey_levels(histogram):
        return
    if masks.spatial_axes == 3 and not (masks.schema and masks.schema.names):
        # The volumes with the most distinct values show any soft edges.
        value_counts = np.bincount(histogram.row_masks)
        ranked = np.argsort(-value_counts, kind="stable")[:_MAX_SAMPLED_VOLUMES].tolist()
        indices = [index for index in ranked if not masks.open_source(index).windowed]
        histogram = histogram.select_rows(np.isin(histogram.row_masks, indices))
        if not len(histogram.values):
            return
    elif not _is_2d_array_input(masks):
        return

    def count_pixels(index: int) -> list[ValueCounts]:
        counts = histogram[index]
        return count_region_pixels(masks.read(index), counts, lossy=False) if len(counts[0]) else []

    regions = RegionStatistics.from_counts(histogram, masks.map(count_pixels))
    classes = find_class_values(histogram, regions, lossy=False)
    if masks.spatial_axes == 3:
        # A structure that is labelled on one slice has no interior.
        classes = np.union1d(classes, histogram.values[regions.find_strokes(histogram.counts)])
        if _are_small_structures(masks.read(indices[0]), histogram[indices[0]][0], classes):
            return
    outlier_values = np.setdiff1d(histogram.values, classes)
    if len(outlier_values):
        raise ValueError(
            f"The masks contain the classes {format_truncated_list(classes)}, and also in-between "
            f"values ({format_truncated_list(outlier_values)}) that look like anti-aliased edges, "
            "JPEG noise or outliers, in "
            f"{describe_outlier_values(histogram, outlier_values, masks.format_sample)}. Threshold "
            f"the masks or set those pixels to -1. If they are classes, {_SKIP_CHECK_HINT}"
        )


def _looks_like_intensities(mask: np.ndarray, counts: ValueCounts) -> bool:
    """Test a 2-D `mask` itself, or the central slice along each axis of a volume."""
    if mask.ndim == 2:
        return looks_like_photograph(mask, counts)
    planes = [mask.take(length // 2, axis) for axis, length in enumerate(mask.shape)]
    if any(looks_like_photograph(plane, counts) for plane in planes):
        return True
    # Scans are often too dark or noisy for that test, but most adjacent voxels still differ.
    differs = np.concatenate([(np.diff(plane) != 0)[plane[:, 1:] > 0] for plane in planes])
    return len(differs) >= _MIN_VOXEL_PAIRS and bool(differs.mean() > 0.75)


def check_not_photographs(masks: LazySequence, histogram: LabelHistogram) -> None:
    """Reject intensity images, which indicate that `X` and `y` are swapped."""
    if masks.spatial_axes == 2 and not _is_2d_array_input(masks):
        return
    value_counts = np.bincount(histogram.row_masks)
    for index in sample_indices(masks, np.flatnonzero(value_counts > MIN_PHOTOGRAPH_VALUES)):
        if _looks_like_intensities(masks.read(index), histogram[index]):
            raise ValueError(
                f"The mask of {masks.format_sample(index)} has {value_counts[index]} distinct "
                "values that vary like the intensities of a photograph or scan; expected class "
                "labels. Check that X and y are not swapped. If the values are classes, "
                f"{_SKIP_CHECK_HINT}"
            )


def _number_regions(mask: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Replace the sorted `values` by 1, 2, ..., and any other value by 0."""
    region_ids = np.arange(1, len(values) + 1, dtype=get_signed_dtype(len(values)))
    return ValueMapping(values, region_ids)(mask).clip(0)


def describe_regions(mask: np.ndarray, values: np.ndarray) -> list[tuple[bool, bool]]:
    """Return for each positive value whether it is connected, and mostly borders background."""
    from scipy import ndimage

    region_ids = _number_regions(mask, values[values > 0])
    descriptions = []
    for region_id, box in enumerate(ndimage.find_objects(region_ids), 1):
        crop = region_ids[tuple(slice(max(span.start - 1, 0), span.stop + 1) for span in box)]
        region = crop == region_id
        component_sizes = np.bincount(_label_components(region).ravel())[1:]
        border = crop[ndimage.binary_dilation(region) & ~region]
        # Occlusion can split small fragments off an object.
        is_connected = component_sizes.max() >= 0.8 * component_sizes.sum()
        borders_background = 2 * np.count_nonzero(border) < len(border)
        descriptions.append((bool(is_connected), bool(borders_background)))
    return descriptions


def labels_predict_sizes(histogram: LabelHistogram) -> bool:
    """Return whether each positive label has a characteristic size across the masks."""
    is_positive = histogram.row_values > 0
    labels, label_indices = np.unique(histogram.row_values[is_positive], return_inverse=True)
    degrees_of_freedom = len(label_indices) - len(labels)
    if degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM:
        return False
    log_sizes = np.log(histogram.row_counts[is_positive])
    label_means = np.bincount(label_indices, log_sizes) / np.bincount(label_indices)
    residual_variance = np.square(log_sizes - label_means[label_indices]).sum() / degrees_of_freedom
    # The ratio is about 1 for instance ids. The margin excludes objects that all have one size.
    return bool(residual_variance + 1e-6 < 0.4 * log_sizes.var())


def _find_centers(volume: np.ndarray, values: np.ndarray) -> dict[int, np.ndarray]:
    """Return twice the center of the bounding box of each positive value."""
    from scipy import ndimage

    values = values[values > 0]
    boxes = ndimage.find_objects(_number_regions(volume, values))
    return {
        value: np.array([span.start + span.stop for span in box])
        for value, box in zip(values.tolist(), boxes)
    }


def labels_predict_positions(
    masks: LazySequence, histogram: LabelHistogram, indices: list[int]
) -> bool:
    """Return whether the distances between labels agree across volumes, or cannot be compared.

    Unlike positions, distances do not depend on the field of view or the order of the axes.
    """
    from scipy.spatial.distance import pdist

    centers = [_find_centers(masks.read(index), histogram[index][0]) for index in indices]
    correlations = []
    for pair in pairwise(centers):
        shared_labels = sorted(pair[0].keys() & pair[1].keys())
        if len(shared_labels) < _MIN_COMPARED_LABELS:
            continue
        distances = [pdist([volume[label] for label in shared_labels]) for volume in pair]
        if np.ptp(distances, axis=1).all():
            correlations.append(np.corrcoef(distances)[0, 1])
    return not correlations or bool(np.median(correlations) > _MIN_DISTANCE_CORRELATION)


def check_not_instance_ids(masks: LazySequence, histogram: LabelHistogram) -> None:
    """Reject instance ids: values 1 to n, with n varying and one connected component each.

    Organs are connected too, but every mask has the same ones or an arbitrary subset.
    """
    if has_colors(histogram.values):
        return
    id_counts = np.bincount(histogram.row_masks[histogram.row_values > 0], minlength=len(histogram))
    max_ids = np.zeros(len(histogram), np.int64)
    np.maximum.at(max_ids, histogram.row_masks, histogram.row_values)
    nonempty = np.flatnonzero(id_counts)
    if not len(nonempty):
        return
    consecutive_fraction = np.mean(id_counts[nonempty] == max_ids[nonempty])
    distinct_counts = len(np.unique(id_counts[nonempty]))
    # A few classes can be consecutive by chance, so fewer objects need more masks as evidence.
    has_many_ids = id_counts.max() >= 16 and distinct_counts > 1 and consecutive_fraction >= 0.8
    has_few_ids = len(nonempty) >= 6 and distinct_counts >= 4 and consecutive_fraction >= 0.9
    # Tiles of a larger image, and ids that are unique in the whole data set, leave gaps.
    has_unique_ids = histogram.count_masks_per_value()[histogram.values > 0].mean() < 1.5
    has_large_counts = distinct_counts > 1 and id_counts.max() >= 32
    has_sparse_ids = len(histogram.values) > 64 and (has_unique_ids or has_large_counts)
    is_single_dense_mask = len(nonempty) == 1 and id_counts.max() >= 32
    is_suspect = has_many_ids or has_few_ids or has_sparse_ids or is_single_dense_mask
    is_volume = masks.spatial_axes == 3
    if not is_suspect and not (is_volume and id_counts.max() >= 32):
        return
    indices = sample_indices(masks, nonempty)
    # Atlases and whole-body scans have as many connected regions, some outside the field of view.
    may_be_atlas = is_volume and (not is_suspect or labels_predict_sizes(histogram))
    if may_be_atlas and labels_predict_positions(masks, histogram, indices):
        return
    regions = [
        region
        for index in indices
        for region in describe_regions(masks.read(index), histogram[index][0])
    ]
    if not regions:
        return
    connected_fraction, isolated_fraction = np.mean(regions, axis=0)
    if connected_fraction < 0.8 or (not has_many_ids and isolated_fraction < 0.6):
        return
    index = int(id_counts.argmax())
    raise InstanceIdsError(
        f"The masks contain instance ids; expected class labels: {masks.format_sample(index)} has "
        f"{id_counts[index]} values with one connected component each, and each would become a "
        "class. To separate objects, use InstanceSegmenter and load_instance_folder; for one "
        f"class, fit on `mask > 0`. If the values are classes, {_SKIP_CHECK_HINT}"
    )


def check_min_class_count(
    schema: LabelSchema, raw_histogram: LabelHistogram, label_histogram: LabelHistogram
) -> None:
    """Reject training masks that have no labelled pixel, or fewer than two classes."""
    if not len(label_histogram.values):
        raise ValueError(
            "Every pixel of every mask is unlabelled (negative, or equal to ignore_index), so "
            "there is nothing to learn."
        )
    if len(schema.labels) > 1:
        return
    hint = "Add masks that contain another class. With only good parts, use AnomalySegmenter."
    if raw_histogram.row_values.min() < 0 or len(raw_histogram.values) > 1:
        hint = (
            "Negative values and ignore_index mean unlabelled, not background: give the "
            "background a label such as 0, or add strokes on it. If the files declare the "
            "background as no-data, pass background=0 to load_scene, or list it in the `classes` "
            "of load_segmentation_folder."
        )
    raise ValueError(
        f"The masks contain one class only, {format_labels(schema.labels)}; expected at least two. "
        f"{hint}"
    )


def _is_elongated(mask: np.ndarray) -> bool:
    """Return whether the components of a boolean `mask`, if any, are much longer than wide."""
    from scipy import ndimage

    boxes = ndimage.find_objects(_label_components(mask))
    squared_diagonals = sum((span.stop - span.start) ** 2 for box in boxes for span in box)
    # The squared diagonal is 2 areas for a square, 2.5 for a disc, and 4 for a bar of 4 to 1.
    return bool(squared_diagonals >= 4 * np.count_nonzero(mask))


def _measure_stroke_colors(image: np.ndarray, mask: np.ndarray, label: int) -> np.ndarray:
    """Return the median color of `label` and of the adjacent background, or NaN if too small."""
    from scipy import ndimage

    stroke = mask == label
    # The blur of a thin object can extend two pixels beyond it.
    dilated = ndimage.maximum_filter(stroke, 5)
    background = ndimage.maximum_filter(dilated, 3) & ~dilated & (mask == 0)
    if min(np.count_nonzero(stroke), np.count_nonzero(background)) < _MIN_STROKE_PIXELS:
        return np.full((2, image.shape[2]), np.nan)
    return np.array([np.median(image[region], axis=0) for region in (stroke, background)])


def check_not_strokes(images: LazySequence, masks: LazySequence, histogram: LabelHistogram) -> None:
    """Reject 2-D strokes whose unlabelled pixels are 0, which would become the majority class.

    A thin object has contrast with the adjacent pixels. A stroke on the background has none.
    """
    values = histogram.values
    if masks.spatial_axes != 2 or len(values) < 3 or values[0] != 0:
        return
    # Stroke annotations have few classes and cover few pixels.
    if len(values) > 12 or histogram.counts[0] < 0.85 * histogram.sizes.sum():
        return
    classes = values[1:]
    colors = []
    image_stds = []
    for index in sample_indices(masks, np.flatnonzero(histogram.count_pixels(classes)))[:4]:
        mask = masks.read(index)
        if not all(_is_elongated(mask == label) for label in classes):
            return
        image = np.nan_to_num(add_band_axis(images.read(index)).astype(np.float32))
        if image.shape[:2] != mask.shape:
            return
        colors.append([_measure_stroke_colors(image, mask, label) for label in classes])
        image_stds.append(image.std())
    if not colors:
        return
    mean_colors = np.ma.masked_invalid(colors).mean(axis=0).filled(np.nan)
    mean_colors = mean_colors[~np.isnan(mean_colors[:, 0, 0])]
    if len(mean_colors) < 2:
        return
    class_separation = np.ptp(mean_colors[:, 0], axis=0).max()
    min_contrast = np.abs(mean_colors[:, 0] - mean_colors[:, 1]).max(axis=1).min()
    if class_separation > np.mean(image_stds) and min_contrast < 0.1 * class_separation:
        raise ValueError(
            f"The masks look like strokes of {format_labels(classes)} on a background of 0, so "
            "nearly every pixel would be predicted as 0. If 0 means unlabelled, set "
            "ignore_index=0. If it is a class, set ignore_index=None."
        )


def _has_unlabelled_slices(volume: np.ndarray, axis: int) -> bool:
    """Return whether objects continue along `axis` across slices that are all background."""
    slices = np.moveaxis(volume, axis, 0)
    labelled = np.flatnonzero(slices.max(axis=(1, 2)) > 0)
    if len(labelled) < _MIN_LABELLED_SLICES or (np.diff(labelled) == 1).mean() > 0.1:
        return False
    skipped = np.setdiff1d(np.arange(labelled[0], labelled[-1]), labelled)
    if (slices[skipped] < 0).mean() > 0.5:
        return False
    overlaps = [
        (first & second).sum() / min(first.sum(), second.sum())
        for first, second in pairwise(slices[index] > 0 for index in labelled)
    ]
    return bool(np.median(overlaps) > 0.3)


def check_no_unlabelled_slices(class_indices: LazySequence) -> None:
    """Reject volumes that are labelled on every n-th slice, with background in between."""
    indices = range(0, len(class_indices), 1 + len(class_indices) // _MAX_SAMPLED_VOLUMES)
    matches = []
    for index in indices:
        volume = class_indices.read(index)
        matches += [(index, axis) for axis in range(3) if _has_unlabelled_slices(volume, axis)][:1]
    if 2 * len(matches) < len(indices):
        return
    index, axis = matches[0]
    other_axes = tuple(other for other in range(3) if other != axis)
    raise ValueError(
        f"In {class_indices.format_sample(index)}, only separate slices along axis {axis} are "
        "labelled, and those between them would be learned as background. Mark them as unlabelled, "
        f"with [np.where(y.any(axis={other_axes}, keepdims=True), y.astype(int), -1) for y in Y]. "
        "If they are background, pass ignore_index=None."
    )
