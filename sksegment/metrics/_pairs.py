"""Streaming of pairs of true and predicted masks, and storage of per-image results."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sksegment._io.checks import check_same_length, check_sample_weight
from sksegment._io.sequence import LazySequence
from sksegment._io.source import cover_with_windows
from sksegment._targets.ignore_index import check_prediction_encoding
from sksegment._targets.labels import as_labels
from sksegment._targets.masks import as_mask_batch, check_masks, relabel_by_color
from sksegment._targets.segment_labels import relabel_segments
from sksegment._targets.volume_masks import reorient_like
from sksegment._utils.progress import parallel_map
from sksegment._utils.types import IgnoreIndex, TargetLike
from sksegment.metrics._shared import find_indices

MaskPair = tuple[np.ndarray, np.ndarray]
# Small masks are counted in batches of this many pixels, so that NumPy's overhead is amortized.
_BATCH_PIXEL_COUNT = 1 << 20


class MaskPairs:
    """The validated `y_true`, `y_pred` and `sample_weight` of a mask metric."""

    def __init__(
        self, y_true: TargetLike, y_pred: TargetLike, sample_weight: ArrayLike | None = None
    ) -> None:
        self.true = check_masks(as_mask_batch(y_true))
        #: Volumes are scored case by case and then averaged; images pool their pixel counts.
        self.is_volumetric = self.true.spatial_axes == 3
        self.predicted: Any = y_pred
        if not isinstance(y_pred, Iterator):
            self.predicted = self._check_predicted(y_pred)
        self.weights = check_sample_weight(sample_weight, self.true)

    def _check_predicted(self, y_pred: TargetLike) -> LazySequence:
        predicted = check_masks(as_mask_batch(y_pred), spatial_axes=self.true.spatial_axes)
        if predicted.spatial_axes > self.true.spatial_axes:
            raise ValueError(
                "The masks in y_pred have 3 axes, but those in y_true have 2. If y_pred contains "
                "probabilities, take the argmax over the classes."
            )
        check_same_length(self.true, predicted, "y_pred")
        if self.is_volumetric:
            predicted = relabel_segments(reorient_like(predicted, self.true), self.true.schema)
        return relabel_by_color(predicted, self.true.schema)

    def get_weights_or_ones(self) -> np.ndarray:
        return np.ones(len(self.true)) if self.weights is None else self.weights

    def check_encoding(
        self, true_values: np.ndarray, predicted_values: np.ndarray, ignore_index: IgnoreIndex
    ) -> None:
        """Raise ValueError if `y_true` and `y_pred` encode a class with different values."""
        check_prediction_encoding(true_values, predicted_values, self.true.schema, ignore_index)

    def map[T](self, func: Callable[[np.ndarray, np.ndarray], T]) -> Iterator[T]:
        """Yield `func(true, predicted)` for each image."""
        if isinstance(self.predicted, LazySequence):
            return self.true.map(lambda index: func(*self._read_pair(index)), "Scoring")
        return (func(*pair) for pair in self._iter_streamed_pairs())

    def map_windows[T](self, func: Callable[[Iterable[MaskPair]], T]) -> Iterator[T]:
        """Yield `func(pairs)` for each image, with one pair per window if it is windowed."""
        if isinstance(self.predicted, LazySequence):
            return self.true.map(lambda index: func(self._iter_windows(index)), "Scoring")
        return (func([pair]) for pair in self._iter_streamed_pairs())

    def map_batches[T](self, func: Callable[[Iterable[MaskPair]], T]) -> Iterator[T]:
        """Apply `func` as `map_windows` does, but combine small unweighted masks into batches."""
        mask_sets = (self.true, self.predicted)
        are_arrays = all(isinstance(masks, LazySequence) and masks.is_dense for masks in mask_sets)
        if not are_arrays or self.weights is not None:
            return self.map_windows(func)
        pixel_count = self._read_pair(0)[0].size
        batch_size = max(1, _BATCH_PIXEL_COUNT // pixel_count)

        def process_batch(start: int) -> T:
            batch = slice(start, start + batch_size)
            true, predicted = (masks.items[batch].reshape(-1, pixel_count) for masks in mask_sets)
            return func([(as_labels(true), as_labels(predicted))])

        return parallel_map(process_batch, range(0, len(self.true), batch_size))

    def _iter_windows(self, index: int) -> Iterator[MaskPair]:
        true = self.true.open_source(index)
        predicted = self.predicted.open_source(index)
        if not (true.windowed and predicted.windowed):
            yield self._read_pair(index)
            return
        self._check_shapes(index, true.size, predicted.size)
        for window in cover_with_windows(true.size):
            yield true.read(window), predicted.read(window)

    def _iter_streamed_pairs(self) -> Iterator[MaskPair]:
        for index, mask in zip_longest(range(len(self.true)), self.predicted):
            if index is None or mask is None:
                raise ValueError(f"y_pred must yield {len(self.true)} masks, the length of y_true.")
            yield self._read_pair(index, self._convert_streamed(mask))

    def _convert_streamed(self, mask: ArrayLike) -> np.ndarray:
        return as_labels(mask, self.true.spatial_axes)

    def _read_pair(self, index: int, predicted: np.ndarray | None = None) -> MaskPair:
        if predicted is None:
            predicted = self.predicted.read(index)
        true = self.true.read(index)
        self._check_shapes(index, true.shape, predicted.shape)
        return true, predicted

    def _check_shapes(self, index: int, true: tuple[int, ...], predicted: tuple[int, ...]) -> None:
        if true != predicted:
            raise ValueError(
                f"The true mask of {self.true.format_sample(index)} has shape {true}, but the "
                f"predicted mask has shape {predicted}."
            )


class MetricAccumulator:
    """Values of `metric_count` metrics per image and class, stored in one flat buffer."""

    def __init__(self, metric_count: int) -> None:
        self._metric_count = metric_count
        self._row_counts: list[int] = []
        self._rows = array("d")

    def append(self, labels: np.ndarray, *values: np.ndarray) -> None:
        """Record the `labels` of the next image, with one array of `values` per metric."""
        self._row_counts.append(len(labels))
        self._rows.frombytes(np.column_stack([labels, *values]).astype(np.float64).tobytes())

    def _get_columns(self) -> np.ndarray:
        return np.array(self._rows).reshape(-1, 1 + self._metric_count).T

    @property
    def labels(self) -> np.ndarray:
        return np.unique(self._get_columns()[0]).astype(np.int64)

    def to_array(self, labels: np.ndarray, fill_value: float = 0.0) -> np.ndarray:
        """Return shape (metrics, images, labels), with `fill_value` for absent classes."""
        columns = self._get_columns()
        image_count = len(self._row_counts)
        image_indices = np.repeat(np.arange(image_count), self._row_counts)
        values = np.full((self._metric_count, image_count, len(labels) + 1), fill_value)
        values[:, image_indices, find_indices(columns[0], labels)] = columns[1:]
        return values[..., :-1]
