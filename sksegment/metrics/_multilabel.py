"""Pairs of multilabel masks, in which each channel is scored as a binary mask."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sksegment._io.checks import check_same_length, check_sample_weight
from sksegment._io.metadata import NO_METADATA, get_metadata
from sksegment._io.sequence import LazySequence
from sksegment._targets.class_layers import open_multilabel_masks
from sksegment._targets.multilabel import as_class_channels, is_multilabel, match_class_channels
from sksegment._targets.volume_masks import reorient_like
from sksegment._utils.params import BOOL, check_param
from sksegment._utils.paths import is_path
from sksegment._utils.types import IgnoreIndex, TargetLike
from sksegment.metrics._pairs import MaskPair, MaskPairs
from sksegment.metrics._shared import select_labels


def resolve_multilabel(multilabel: bool, y_true: object) -> bool:
    """Return whether the parameter or the loader of `y_true` declares one channel per class."""
    check_param("multilabel", multilabel, BOOL)
    return bool(multilabel) or is_multilabel(y_true)


def _add_sample_axis(y: Any, spatial_axes: int) -> Any:
    """Wrap `y` in a list if it is one file, or one mask of `spatial_axes`."""
    if is_path(y):
        return [y]
    if isinstance(y, LazySequence):
        return y
    if isinstance(y, list | tuple) and y and not is_path(y[0]):
        return [y] if np.ndim(y[0]) == 2 else y
    return [y] if getattr(y, "ndim", None) in (3, spatial_axes + 1) else y


class MultilabelPairs(MaskPairs):
    """Yields int8 (*size, classes) masks. One array of `spatial_axes` + 1 axes is one mask."""

    def __init__(
        self,
        y_true: TargetLike,
        y_pred: TargetLike,
        sample_weight: ArrayLike | None = None,
        ignore_index: IgnoreIndex = "auto",
        spatial_axes: int = 2,
    ) -> None:
        if (get_metadata(y_true) or NO_METADATA).grid is not None:  # one volume of a loader
            spatial_axes = 3
        self.true = open_multilabel_masks(_add_sample_axis(y_true, spatial_axes), ignore_index)
        assert self.true.schema is not None
        self.classes = np.array(self.true.schema.labels)
        self.is_volumetric = self.true.spatial_axes == 3
        self.predicted = y_pred
        if not isinstance(y_pred, Iterator):
            axes = self.true.spatial_axes
            predicted = open_multilabel_masks(_add_sample_axis(y_pred, axes), spatial_axes=axes)
            check_same_length(self.true, predicted, "y_pred")
            if self.is_volumetric:
                predicted = reorient_like(predicted, self.true)
            self.predicted = match_class_channels(predicted, self.true.schema)
        self.weights = check_sample_weight(sample_weight, self.true)

    def _convert_streamed(self, mask: ArrayLike) -> np.ndarray:
        return as_class_channels(mask, self.true.spatial_axes)

    def select_channels(self, labels: ArrayLike | None) -> np.ndarray:
        selected = select_labels(labels, self.classes)
        if not np.isin(selected, self.classes).all():
            raise ValueError(
                f"labels must be channel indices from 0 to {self.classes[-1]}; got {labels!r}."
            )
        return selected.astype(np.intp)

    def count_marginals(self, channels: np.ndarray) -> np.ndarray:
        """Return the (3, images, channels) true positive, true and predicted pixel counts."""

        def count_image(windows: Iterable[MaskPair]) -> np.ndarray:
            return np.sum([count_channels(*pair, channels) for pair in windows], axis=0)

        return np.stack(list(self.map_windows(count_image)), axis=1)


def iter_channels(
    true: np.ndarray, predicted: np.ndarray, channels: np.ndarray
) -> Iterator[MaskPair]:
    """Yield the int8 true mask of each channel, and its prediction at the labelled pixels."""
    for channel in channels.tolist():
        labels = np.ascontiguousarray(true[..., channel])
        yield labels, ((predicted[..., channel] > 0) & (labels >= 0)).view(np.int8)


def count_channels(true: np.ndarray, predicted: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """Return the (3, channels) true positive, true and predicted pixel counts."""
    counts = []
    for labels, is_predicted in iter_channels(true, predicted, channels):
        is_true = (labels > 0).view(np.int8)
        counts.append(list(map(np.count_nonzero, (is_true & is_predicted, is_true, is_predicted))))
    return np.array(counts, np.int64).T
