"""Plots of volumes with their labels, in three orthogonal views."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sksegment._io.checks import check_same_size
from sksegment._io.sequence import LazySequence
from sksegment._targets.labels import InstanceIdsError, check_class_count, get_class_names
from sksegment._targets.mask_validation import check_not_instance_ids
from sksegment._targets.masks import compute_label_histogram, read_masks, read_masks_with_schema
from sksegment._targets.multilabel import is_multilabel
from sksegment._targets.schema import LabelSchema, find_names
from sksegment._targets.target_types import infer_target_type
from sksegment._targets.volume_masks import check_volume_masks, reorient_like
from sksegment._utils.params import (
    check_param,
    fill_docstring,
)
from sksegment._utils.types import IgnoreIndex
from sksegment.plot._display import BandIndices, open_channel_masks
from sksegment.plot._instances import plot_instances
from sksegment.plot._style import DOCS, add_legend, resolve_palette, select_panels
from sksegment.plot._views import VIEW_DOCS, OrthogonalViews, open_single_volume, wrap_single_sample


def _read_label_volumes(
    volumes: LazySequence, targets: dict[str, object], ignore_index: IgnoreIndex
) -> tuple[dict[str, np.ndarray], LabelSchema | None]:
    """Read all `targets` with the schema of the first. Return them by title, and that schema."""
    masks = {}
    schema = None
    for title, target in targets.items():
        aligned = reorient_like(check_volume_masks(wrap_single_sample(target)), volumes)
        if schema is None:
            schema = read_masks(aligned, ignore_index=ignore_index, spatial_axes=3).schema
        masks[title] = read_masks_with_schema(aligned, schema).read(0)
        check_same_size(volumes.open_source(0).size, masks[title].shape, "this volume")
    return masks, schema


def _read_channel_volumes(
    volumes: LazySequence, targets: dict[str, object], ignore_index: IgnoreIndex
) -> tuple[dict[str, np.ndarray], LabelSchema | None]:
    """Read multilabel `targets` as `_read_label_volumes` reads labels."""
    sequences = open_channel_masks(list(targets.values()), ignore_index, 3)
    masks = {title: reorient_like(y, volumes).read(0) for title, y in zip(targets, sequences)}
    for mask in masks.values():
        check_same_size(volumes.open_source(0).size, mask.shape[:3], "this volume")
    return masks, sequences[0].schema


def _has_instance_ids(y: object) -> bool:
    """Return whether `VolumeSegmenter` would reject the values of `y` as instance ids."""
    masks = check_volume_masks(wrap_single_sample(y))
    if masks.schema is not None and masks.schema.names:
        return False
    histogram = compute_label_histogram(masks)
    try:
        check_class_count(len(histogram.values))
        check_not_instance_ids(masks, histogram)
    except InstanceIdsError:
        return True
    return False


@fill_docstring(DOCS | VIEW_DOCS)
def plot_volume(
    volume: object,
    y_true: object = None,
    y_pred: object = None,
    *,
    target: str = "auto",
    voxel: Sequence[int] | None = None,
    spacing: Sequence[float] | None = None,
    target_names: Any = None,
    colors: Any = None,
    alpha: float = 0.5,
    bands: BandIndices = None,
    ignore_index: IgnoreIndex = "auto",
    multilabel: bool = False,
    ax: Any = None,
) -> np.ndarray:
    """Draw three orthogonal slices of a volume, with one row each for `y_true` and `y_pred`.

    The background, 0, has no overlay. A file that declares its orientation is shown upright, with
    the patient's right on the right.

    Parameters
    ----------
    volume : array, path or lazy sequence of one
        A loader's ``X[0]`` and the result of ``read_volume`` keep the spacing and orientation of
        their file.
    y_true : array, path or lazy sequence of one, default=None
        The true labels.
    y_pred : array, path or lazy sequence of one, default=None
        The predicted labels.
    target : {"auto", "masks", "instances"}, default="auto"
        Whether each value is a class or an object, which :func:`plot_instances` outlines. "auto"
        is "instances" for a dict or a loader's instances, and for dozens of values with one
        region each if the classes have no names or colours.
    {views}
    {mask_options}

    Examples
    --------
    >>> from sksegment.datasets import make_volumes
    >>> from sksegment.plot import plot_volume
    >>> (volume,), (labels,) = make_volumes(1, size=16, random_state=0)
    >>> plot_volume(volume, labels, labels).shape
    (2, 3)
    """
    check_param("target", target, "auto", "masks", "instances")
    targets = select_panels(y_true, y_pred)
    has_channels = multilabel or any(map(is_multilabel, (y_true, y_pred, target_names)))
    multilabel = has_channels and bool(targets)
    if target == "auto" and targets and not multilabel:
        first = next(iter(targets.values()))
        is_declared = infer_target_type(wrap_single_sample(first)) == "instances"
        has_class_options = target_names is not None or colors is not None or ignore_index != "auto"
        is_instances = is_declared or (not has_class_options and _has_instance_ids(first))
        target = "instances" if is_instances else "masks"
    if target == "instances":
        return plot_instances(
            volume,
            y_true,
            y_pred,
            voxel=voxel,
            spacing=spacing,
            target_names=target_names,
            colors=colors,
            bands=bands,
            ax=ax,
        )
    volumes = open_single_volume(volume)
    read_targets = _read_channel_volumes if multilabel else _read_label_volumes
    masks, schema = read_targets(volumes, targets, ignore_index)
    masks = masks or {"Image": np.zeros(volumes.open_source(0).size, np.int8)}
    first_mask = next(iter(masks.values()))
    foreground = first_mask.max(axis=3) if multilabel else first_mask
    views = OrthogonalViews(volumes, foreground, voxel, spacing, bands)
    slices = {title: views.extract_slices(mask) for title, mask in masks.items()}
    labels = np.unique(np.concatenate([mask.ravel() for row in slices.values() for mask in row]))
    labels = np.array(schema.labels) if schema and multilabel else labels[labels > 0]
    palette = resolve_palette(labels, colors, target_names, schema)

    axes = views.prepare_axes(ax, len(masks))
    for row, (title, mask_slices) in zip(axes, slices.items()):
        blended = [
            display.blend_mask(np.where(mask > 0, mask, -1), labels, palette, alpha)
            for display, mask in zip(views.displays, mask_slices)
        ]
        views.draw(row, blended, title)
    add_legend(axes[0, -1], get_class_names(labels, find_names(target_names, schema)), palette)
    return axes
