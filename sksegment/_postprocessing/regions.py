"""The region properties of all objects of a label image at once, on two or three axes.

They have scikit-image's definitions. Its `regionprops` loops over objects in Python, needs the
whole intensity image, and has no perimeter for volumes or anisotropic pixels.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement, product
from typing import Self

import numpy as np

from sksegment._io.source import ImageSource, Window, cover_with_windows
from sksegment._utils.types import Size

#: The side of a block by the number of axes. Its temporary arrays take at most about 200 MB.
_BLOCK_SIDES = {2: 1024, 3: 128}
#: The reciprocal of the mean of ``abs(cos(angle))`` over all directions, by the number of axes.
_CROFTON_FACTORS = {2: np.pi / 2, 3: 2.0}


def iter_blocks(size: Size) -> Iterator[Window]:
    return cover_with_windows(size, _BLOCK_SIDES[len(size)])


def _list_directions(axis_count: int) -> np.ndarray:
    """Return one of each two opposite offsets to a neighbour: 4 in an image, and 13 in a volume."""
    offsets = np.array(list(product((-1, 0, 1), repeat=axis_count)))
    return offsets[len(offsets) // 2 + 1 :]


def _weigh_directions(vectors: np.ndarray) -> np.ndarray:
    """Return the fraction of all directions that is closest to the line of each of `vectors`."""
    from scipy.spatial import SphericalVoronoi

    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    if vectors.shape[1] == 3:
        areas = SphericalVoronoi(np.concatenate([vectors, -vectors])).calculate_areas()
        return areas[: len(vectors)] / (2 * np.pi)
    angles = np.arctan2(*vectors.T)
    gaps = (angles[:, None] - angles) % np.pi
    np.fill_diagonal(gaps, np.inf)
    return (gaps.min(axis=0) + gaps.min(axis=1)) / (2 * np.pi)


def _pad_block(labels: np.ndarray, window: Window) -> np.ndarray:
    """Return `window` with a margin of one pixel, which is 0 outside the image."""
    block = labels[tuple(slice(max(span.start - 1, 0), span.stop + 1) for span in window)]
    widths = [
        (int(span.start == 0), int(span.stop == length))
        for span, length in zip(window, labels.shape)
    ]
    return np.ascontiguousarray(np.pad(block, widths))


@dataclass(frozen=True)
class Regions:
    """The geometry of the objects 1..n in pixels. Each array has a row for each object."""

    pixel_counts: np.ndarray
    #: The bounding boxes, as (n, n_axes) indices.
    starts: np.ndarray
    stops: np.ndarray
    centroids: np.ndarray
    covariances: np.ndarray
    #: How often the lines in each of `_list_directions` leave the object.
    exit_counts: np.ndarray

    @classmethod
    def from_labels(cls, labels: np.ndarray, count: int) -> Self:
        """`labels` has each value from 1 to `count`. All lower values are the background."""
        from scipy.ndimage import find_objects

        axis_count = labels.ndim
        boxes = find_objects(labels, count) if count else []
        bounds = np.array([[(span.start, span.stop) for span in box] for box in boxes], np.int64)
        starts, stops = np.moveaxis(bounds.reshape(count, axis_count, 2), -1, 0)
        directions = _list_directions(axis_count)
        pixel_counts = np.zeros(count, np.int64)
        exit_counts = np.zeros((len(directions), count), np.int64)
        sums = np.zeros((axis_count, count))
        products = np.zeros((axis_count, axis_count, count))
        for window in iter_blocks(labels.shape):
            padded = _pad_block(labels, window)
            coordinates = np.nonzero(labels[window] > 0)
            positions = np.ravel_multi_index(tuple(axis + 1 for axis in coordinates), padded.shape)
            ids = padded.take(positions)
            rows = ids.astype(np.intp) - 1
            np.add.at(pixel_counts, rows, 1)
            strides = np.array(padded.strides) // padded.itemsize
            for counts, offset in zip(exit_counts, directions @ strides):
                np.add.at(counts, rows[padded.take(positions + offset) != ids], 1)
            # Offsets from the corner of the box keep the sums of squares exact.
            offsets = [
                (indices + span.start - corners[rows]).astype(np.float64)
                for indices, span, corners in zip(coordinates, window, starts.T)
            ]
            for total, values in zip(sums, offsets):
                np.add.at(total, rows, values)
            for first, second in combinations_with_replacement(range(axis_count), 2):
                np.add.at(products[first, second], rows, offsets[first] * offsets[second])
        products = np.maximum(products, products.swapaxes(0, 1))  # fills the lower triangle
        means = sums / pixel_counts
        covariances = np.moveaxis(products / pixel_counts - means * means[:, None], -1, 0)
        return cls(pixel_counts, starts, stops, starts + means.T, covariances, exit_counts.T)

    def compute_sizes(self, metric: np.ndarray) -> np.ndarray:
        """Return the areas or volumes under the (1 or n, n_axes, n_axes) `metric`."""
        return self.pixel_counts * np.sqrt(np.linalg.det(metric))

    def compute_boundaries(self, metric: np.ndarray) -> np.ndarray:
        """Return the perimeters or surface areas by the Cauchy-Crofton formula."""
        if not len(self.pixel_counts):
            return np.empty(0)
        axis_count = metric.shape[-1]
        directions = _list_directions(axis_count)
        step_lengths = np.sqrt(np.einsum("ki,nij,kj->nk", directions, metric, directions))
        line_spacings = np.sqrt(np.linalg.det(metric))[:, None] / step_lengths
        weights = _weigh_directions(directions @ np.linalg.cholesky(metric.mean(axis=0)))
        return _CROFTON_FACTORS[axis_count] * (2 * self.exit_counts * line_spacings) @ weights

    def transform_covariances(self, metric: np.ndarray) -> np.ndarray:
        """Return the covariances in an orthonormal frame whose first axis is the array's."""
        factor = np.linalg.cholesky(metric)
        return factor.mT @ self.covariances @ factor


def measure_intensities(
    labels: np.ndarray, count: int, source: ImageSource
) -> dict[str, np.ndarray]:
    """Return the (bands, count) "mean", "std", "min" and "max" of the values that are not NaN."""
    counts, sums, squares = np.zeros((3, source.bands, count))
    minimums = np.full_like(sums, np.inf)
    maximums = np.full_like(sums, -np.inf)
    for window in iter_blocks(labels.shape):
        is_object = labels[window] > 0
        if not is_object.any():
            continue
        object_rows = labels[window][is_object].astype(np.intp) - 1
        pixels = source.read(window)
        for band in range(source.bands):
            values = pixels[..., band][is_object].astype(np.float64)
            rows = object_rows
            if (is_missing := np.isnan(values)).any():
                rows, values = rows[~is_missing], values[~is_missing]
            np.add.at(counts[band], rows, 1.0)
            np.add.at(sums[band], rows, values)
            np.add.at(squares[band], rows, values**2)
            np.minimum.at(minimums[band], rows, values)
            np.maximum.at(maximums[band], rows, values)
    minimums[counts == 0] = maximums[counts == 0] = np.nan
    with np.errstate(invalid="ignore"):  # an object without data in a band gets NaN
        means = sums / counts
        variances = (squares / counts - means**2).clip(0)
    variances[minimums == maximums] = 0  # without rounding error
    return {"mean": means, "std": np.sqrt(variances), "min": minimums, "max": maximums}
