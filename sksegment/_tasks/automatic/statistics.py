"""The properties of a labelled data set on which the choice of a segmenter depends."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from sksegment._data.affine_chain import AffineTransformChain
from sksegment._data.internal_transforms import compute_deterministic_chain
from sksegment._data.view import TransformedView
from sksegment._io.checks import read_image_sizes
from sksegment._io.source import cover_with_windows
from sksegment._targets.masks import MaskTargets
from sksegment._tasks.semantic.features.task import estimate_encoded_fraction
from sksegment._tasks.semantic.statistics import BorderStatistics

#: Borders are counted in this many masks, and in this many windows of one that is read by window.
_SAMPLED_MASK_COUNT = 24
_SAMPLED_WINDOW_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class DatasetStatistics:
    """Of the images that have a label and a positive weight, after the pipeline's geometry."""

    image_count: int
    pixel_count: float
    max_side: int
    band_count: int
    labelled_fraction: float
    #: The fraction of the labelled pixels outside the most frequent class.
    foreground_fraction: float
    #: The fraction of the labelled pixels whose neighbour has another class.
    border_fraction: float
    #: The size of the pixels and masks that a feature model holds if it encodes every image.
    tile_bytes: float
    #: Whether transforms are pending on an image that is too large to be read whole.
    has_windowed_transforms: bool

    @classmethod
    def from_masks(
        cls, view: TransformedView, masks: MaskTargets, weights: np.ndarray | None
    ) -> Self:
        counts = masks.region_counts
        is_used = counts.any(axis=1)
        if weights is not None:
            is_used &= weights > 0
        indices = np.flatnonzero(is_used)
        if not len(indices):
            raise ValueError("No image with labelled pixels is left to train on.")
        images = view.source
        stored_sizes = read_image_sizes(images)[indices]
        stored_areas = stored_sizes.prod(axis=1)
        chain = AffineTransformChain.create_identity(stored_sizes)
        sizes = compute_deterministic_chain(view.transforms, chain).sizes
        areas = sizes.prod(axis=1)
        labelled_areas = masks.labelled_areas[indices]
        class_counts = counts[indices].sum(axis=0)
        largest = images.open_source(int(indices[stored_areas.argmax()]))
        pixel_bytes = largest.bands * largest.dtype.itemsize + masks.encoded_dtype.itemsize
        encoded_areas = areas * estimate_encoded_fraction(labelled_areas, stored_areas)
        return cls(
            image_count=len(indices),
            pixel_count=float(areas.sum()),
            max_side=int(sizes.max()),
            band_count=largest.bands,
            labelled_fraction=float(labelled_areas.sum() / stored_areas.sum()),
            foreground_fraction=float(1 - class_counts.max() / labelled_areas.sum()),
            border_fraction=_measure_border_fraction(masks, indices),
            tile_bytes=float(pixel_bytes * encoded_areas.sum()),
            has_windowed_transforms=bool(view.transforms and largest.windowed),
        )


def _measure_border_fraction(masks: MaskTargets, indices: np.ndarray) -> float:
    borders = BorderStatistics(1, masks)
    for index in indices[:: math.ceil(len(indices) / _SAMPLED_MASK_COUNT)].tolist():
        source = masks.encoded_masks.open_source(index)
        if not source.windowed:
            borders.add_mask(0, masks.encoded_masks.read(index))
            continue
        windows = list(cover_with_windows(source.size))
        step = math.ceil(len(windows) / _SAMPLED_WINDOW_COUNT)
        for window in windows[step // 2 :: step]:
            borders.add_mask(0, source.read(window)[..., 0])
    return borders.overall_fraction
