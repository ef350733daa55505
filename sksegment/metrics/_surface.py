"""Distances between true and predicted surfaces, in physical units."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.spatial import KDTree

from sksegment._io.sequence import LazySequence
from sksegment._io.source import ImageSource
from sksegment._targets.histogram import count_values
from sksegment._targets.masks import as_mask_batch, read_masks
from sksegment._utils.params import check_param, fill_docstring
from sksegment._utils.types import IgnoreIndex, TargetLike
from sksegment.metrics._multilabel import MultilabelPairs, iter_channels, resolve_multilabel
from sksegment.metrics._pairs import MaskPairs, MetricAccumulator
from sksegment.metrics._shared import DOCS, compute_nanmean, select_labels

#: For each class of a case, the (n, axes) coordinates of its true and its predicted surface.
_ClassSurfaces = dict[int, tuple[np.ndarray, np.ndarray]]
_PERCENTILES = {"hausdorff95": 95, "hausdorff": 100}


def _find_surface(mask: np.ndarray) -> np.ndarray:
    """Return the voxels of boolean `mask` with a face neighbour outside it or outside the array."""
    boxes = ndimage.find_objects(mask.view(np.uint8))
    if not boxes:
        return np.empty((0, mask.ndim))
    crop = mask[boxes[0]]
    return np.argwhere(crop ^ ndimage.binary_erosion(crop)) + [extent.start for extent in boxes[0]]


def _compute_distance(true: np.ndarray, predicted: np.ndarray, metric: str) -> float:
    if not len(true) or not len(predicted):
        return np.inf
    distances = [KDTree(true).query(predicted)[0], KDTree(predicted).query(true)[0]]
    if metric == "mean":
        return float(np.concatenate(distances).mean())
    return float(max(np.percentile(directed, _PERCENTILES[metric]) for directed in distances))


def _wrap_single_volume(y: Any, spacing: ArrayLike | None) -> Any:
    """Treat a 3-D array `y` as one volume, unless `spacing` has two axes."""
    is_volume = isinstance(y, np.ndarray) and y.ndim == 3 and np.asarray(spacing).shape[-1:] != (2,)
    return [y] if is_volume else y


def _read_file_spacings(pairs: MaskPairs) -> np.ndarray:
    """Return the spacing that each case's files declare, in the unit of the first such case."""
    mask_sets = [y for y in (pairs.true, pairs.predicted) if isinstance(y, LazySequence)]
    spacings = np.ones((len(pairs.true), pairs.true.spatial_axes))
    missing_indices = []
    unit = None
    for index, items in enumerate(zip(*(masks.items for masks in mask_sets))):
        grids = [
            item.grid
            for item in items
            if isinstance(item, ImageSource) and item.grid and item.spacing
        ]
        if grids:
            unit = unit or grids[0].unit
            spacings[index] = np.asarray(grids[0].spacing) * grids[0].unit / unit
        else:
            missing_indices.append(index)
    if missing_indices and unit:
        raise ValueError(
            f"Some cases declare a spacing, but {pairs.true.format_sample(missing_indices[0])} "
            "does not. Pass spacing with one row per case."
        )
    return spacings


def _check_spacings(spacing: ArrayLike, pairs: MaskPairs) -> np.ndarray:
    shape = (len(pairs.true), pairs.true.spatial_axes)
    lengths = np.asarray(spacing, float)
    if lengths.shape not in ((), shape[1:], shape) or not (lengths > 0).all():
        raise ValueError(
            f"spacing must be positive: a scalar, one value for each of the {shape[1]} axes, or "
            f"one such row for each of the {shape[0]} cases; got {spacing!r}."
        )
    return np.broadcast_to(lengths, shape)


@fill_docstring(DOCS)
def surface_distance(
    y_true: TargetLike,
    y_pred: TargetLike,
    *,
    metric: str = "hausdorff95",
    spacing: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    average: str | None = "macro",
    ignore_index: IgnoreIndex = "auto",
    sample_weight: ArrayLike | None = None,
    multilabel: bool = False,
) -> Any:
    """Compute the distance between each class's predicted and true surface, averaged over cases.

    The definitions are MONAI's. Voxels that are unlabelled in `y_true` are excluded.

    Parameters
    ----------
    y_true : label volume or set of them
        Arrays, paths or a loader's lazy sequence. 2-D masks work too.
    y_pred : label volume or set of them
        The predicted labels. An iterator such as ``predict_iter(X)`` is streamed.
    metric : {"hausdorff95", "hausdorff", "mean"}, default="hausdorff95"
        The larger of the two directions' 95th percentiles, the maximum distance, or the
        mean over the voxels of both surfaces.
    spacing : float or array-like of shape (n_axes,) or (n_cases, n_axes), default=None
        The size of a voxel. By default, the spacing that the files declare, and 1 for arrays
        without metadata.
    labels : array-like, default=None
        The classes to score, in order. By default, all that occur except the background 0.
    average : "macro" or None, default="macro"
        The mean over classes, or one distance per class.
    {ignore_index}
    {sample_weight}
    {multilabel}

    Returns
    -------
    distance : float, or ndarray of shape (n_classes,) if ``average=None``
        In the units of the spacing; lower is better. It is infinite if a class occurs in only one
        of a case's two masks. Cases in which it occurs in neither are skipped.

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment.metrics import surface_distance
    >>> cube = np.pad(np.ones((4, 4, 4), int), 3)
    >>> surface_distance(cube, np.roll(cube, 1, axis=0), spacing=(2.5, 1, 1))
    2.5
    """
    check_param("metric", metric, *_PERCENTILES, "mean")
    check_param("average", average, "macro", None)
    pairs: MaskPairs
    channels = None
    if resolve_multilabel(multilabel, y_true):
        ndim = 2 if np.asarray(spacing).shape[-1:] == (2,) else 3
        pairs = MultilabelPairs(y_true, y_pred, sample_weight, ignore_index, ndim)
        channels = pairs.select_channels(labels)
    else:
        cases = _wrap_single_volume(y_true, spacing)
        ndim = 3 if cases is not y_true or np.asarray(spacing).shape[-1:] == (3,) else 2
        true_masks = read_masks(
            as_mask_batch(cases), ignore_index=ignore_index, spatial_axes=ndim
        ).labels
        pairs = MaskPairs(true_masks, _wrap_single_volume(y_pred, spacing), sample_weight)
    spacings = _read_file_spacings(pairs) if spacing is None else _check_spacings(spacing, pairs)

    def find_surfaces(true: np.ndarray, predicted: np.ndarray) -> _ClassSurfaces:
        if channels is not None:
            return {
                channel: (_find_surface(mask > 0), _find_surface(prediction > 0))
                for channel, (mask, prediction) in zip(
                    channels.tolist(), iter_channels(true, predicted, channels)
                )
            }
        is_labelled = true >= 0
        present = np.union1d(count_values(true)[0], count_values(predicted)[0])
        selected = select_labels(labels, present, exclude_background=True)
        return {
            label: (_find_surface(true == label), _find_surface((predicted == label) & is_labelled))
            for label in np.intersect1d(present[present >= 0], selected).tolist()
        }

    accumulator = MetricAccumulator(1)
    predicted_labels: set[int] = set()
    for surfaces, voxel_size in zip(pairs.map(find_surfaces), spacings):
        distances = {
            label: _compute_distance(true * voxel_size, predicted * voxel_size, metric)
            for label, (true, predicted) in surfaces.items()
            if len(true) or len(predicted)
        }
        accumulator.append(np.array(list(distances)), np.array(list(distances.values())))
        predicted_labels.update(label for label in distances if len(surfaces[label][1]))
    classes = channels
    if classes is None:
        predicted_values = np.array(sorted(predicted_labels), int)
        pairs.check_encoding(np.zeros(0, int), predicted_values, ignore_index)
        classes = select_labels(labels, accumulator.labels, exclude_background=True)
    (per_case,) = accumulator.to_array(classes, fill_value=np.nan)
    weights = pairs.get_weights_or_ones()
    per_class = compute_nanmean(per_case[weights > 0], weights[weights > 0, None], axis=0)
    return per_class if average is None else float(compute_nanmean(per_class))
