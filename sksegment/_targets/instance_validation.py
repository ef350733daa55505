"""Checks that reject instance targets from which no usable model can be trained."""

from collections.abc import Sequence

import numpy as np

from sksegment._io.sequence import LazySequence
from sksegment._io.source import add_band_axis
from sksegment._targets.instance_volumes import select_labelled_slice
from sksegment._targets.instances import InstanceTargets

#: Holes inside outlines give a few background pixels; one stroke gives more than this fraction.
_MIN_BACKGROUND_FRACTION = 0.002
#: Objects that fill their images need no background, and may have unlabelled borders or crowds.
_MAX_UNLABELLED_FRACTION = 0.1
#: An id whose area is this multiple of the next largest is not one of the objects.
_BACKGROUND_AREA_RATIO = 10
#: An object of fewer than 2 x 2 pixels has no outline.
_MIN_OBJECT_AREA = 4
#: LabelMe draws a point as a disc of about 80 pixels.
_MAX_POINT_AREA = 100
#: One brush draws all points, so the interquartile range of their areas is below this fraction.
_MAX_POINT_AREA_RANGE = 0.25
#: The contrast at an outline is above this fraction of the contrast with the whole background.
_MIN_EDGE_CONTRAST = 0.25
#: The contrast at an outline is this multiple of the contrast that texture gives beside the object.
_MIN_TEXTURE_RATIO = 2
#: In pixels, more than the diameter of a point.
_TEXTURE_OFFSET = 13
_MAX_SAMPLED_IMAGES = 8


def check_has_background(instances: InstanceTargets, indices: Sequence[int]) -> None:
    """Reject targets whose images at `indices` have a background that is not labelled 0."""
    summaries = [instances.summaries[index] for index in indices]
    labelled_count = sum(summary.n_labelled for summary in summaries)
    background_count = labelled_count - sum(summary.areas.sum() for summary in summaries)
    if background_count > _MIN_BACKGROUND_FRACTION * labelled_count:
        return
    unlabelled_fraction = 1 - labelled_count / sum(summary.n_pixels for summary in summaries)
    if unlabelled_fraction > _MAX_UNLABELLED_FRACTION:
        raise ValueError(
            f"The label images in y, such as {instances.targets.format_sample(indices[0])}, have "
            f"no background: {unlabelled_fraction:.0%} of the pixels are negative, which means "
            "unlabelled, so the model would predict objects everywhere. If every object is "
            "outlined, use np.maximum(label_image, 0). Otherwise set the background around the "
            "outlined objects to 0. If objects fill the images, crop them to the labelled region."
        )
    dominated = [index for index in indices if _has_dominant_id(instances.summaries[index].areas)]
    if 2 * len(dominated) > len(indices):
        summary = instances.summaries[dominated[0]]
        raise ValueError(
            "The label images in y have no background of 0. In "
            f"{instances.targets.format_sample(dominated[0])}, the id "
            f"{summary.instance_ids[summary.areas.argmax()]} covers most of the image, and would "
            "be learned as an object. Set the background to 0."
        )


def _has_dominant_id(areas: np.ndarray) -> bool:
    if len(areas) < 2:
        return False
    second, first = np.sort(areas)[-2:]
    return bool(2 * first > areas.sum() and first > _BACKGROUND_AREA_RATIO * second)


def _measure_edge_contrast(image: np.ndarray, label_image: np.ndarray, rings: np.ndarray) -> float:
    """Return the median distance between the mean colors of an object and of its ring."""
    import pandas as pd

    inside, adjacent = (
        pd.DataFrame(image[ids > 0]).groupby(ids[ids > 0]).mean() for ids in (label_image, rings)
    )
    return float(np.sqrt(((inside - adjacent) ** 2).sum(axis=1, skipna=False).median()))


def _lacks_edges(image: np.ndarray, label_image: np.ndarray) -> bool:
    """Return whether the outlines of `label_image` follow no edges in `image`."""
    from skimage.segmentation import expand_labels

    if image.shape[:-1] != label_image.shape:
        return False
    if label_image.ndim == 3:
        window = select_labelled_slice(label_image)
        image, label_image = image[window], label_image[window]
    image = image.astype(np.float32)
    label_image = label_image.clip(0)
    rings = expand_labels(label_image, 2) - label_image
    is_valid = np.isfinite(image).all(axis=2)
    inside = image[is_valid & (label_image > 0)]
    background = image[is_valid & (label_image + rings == 0)]
    if not len(inside) or not len(background):
        return False
    edge_contrast = _measure_edge_contrast(image, label_image, rings)
    object_contrast = np.linalg.norm(inside.mean(axis=0) - background.mean(axis=0))
    background_std = np.linalg.norm(background.std(axis=0))
    if object_contrast > background_std and edge_contrast < _MIN_EDGE_CONTRAST * object_contrast:
        return True
    # Textured objects, as in photographs, need not differ from the mean background.
    shifted = np.roll(image, _TEXTURE_OFFSET, axis=1)
    texture_contrast = _measure_edge_contrast(shifted, label_image, rings)
    # An image of noise has no edges to follow.
    is_smooth = np.linalg.norm(np.nanstd(np.diff(image, axis=1), axis=(0, 1))) < background_std
    max_contrast = min(_MIN_TEXTURE_RATIO * texture_contrast, _MIN_EDGE_CONTRAST * background_std)
    return bool(is_smooth and edge_contrast < max_contrast)


def check_not_points(
    images: LazySequence, instances: InstanceTargets, indices: Sequence[int]
) -> None:
    """Reject targets that mark the objects of the images at `indices` with one point each."""
    areas = np.concatenate([instances.summaries[index].areas for index in indices])
    low, median, high = np.percentile(areas, [25, 50, 75])
    if median >= _MIN_OBJECT_AREA:
        max_area = _MAX_POINT_AREA ** (instances.targets.spatial_axes / 2)
        if median > max_area or high - low > _MAX_POINT_AREA_RANGE * median:
            return
        sample = indices[:: 1 + (len(indices) - 1) // _MAX_SAMPLED_IMAGES]
        lacks_edges = [
            _lacks_edges(
                add_band_axis(images.read(index), images.spatial_axes),
                instances.targets.read(index),
            )
            for index in sample
            if not images.open_source(index).windowed
        ]
        if 2 * sum(lacks_edges) <= len(lacks_edges):
            return
    raise ValueError(
        f"The objects in y, as in {instances.targets.format_sample(indices[0])}, are points with a "
        f"median area of {median:g} pixel(s); expected the outline of each object, as the pixels "
        "around a point would be learned as background. Turn the points into outlines with "
        "`sksegment label IMAGES DOTS -o MASKS` or PromptSegmenter, or grow them to their radius "
        "with skimage.segmentation.expand_labels(label_image, radius)."
    )
