"""Plots of images and volumes with the outlines of their instances."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgb
from numpy.typing import ArrayLike

from sksegment._io.checks import check_same_size
from sksegment._targets.image_instances import ImageInstances, check_instances, read_instances
from sksegment._targets.instance_overlaps import find_instance_overlaps
from sksegment._targets.instance_volumes import infer_instance_axes
from sksegment._targets.labels import get_class_names
from sksegment._utils.params import UNIT_INTERVAL, check_param, fill_docstring
from sksegment._utils.types import ClassNames
from sksegment.plot._display import BandIndices, DisplayImage
from sksegment.plot._style import (
    DOCS,
    add_legend,
    make_palette,
    select_panels,
)
from sksegment.plot._views import (
    VIEW_DOCS,
    ImageView,
    OrthogonalViews,
    open_single_volume,
    wrap_single_sample,
)

# True positives, false negatives and false positives, from the colour-blind-safe Okabe-Ito palette.
_OUTCOME_COLORS = [to_rgb(color) for color in ("#009E73", "#56B4E9", "#E69F00")]
_HUE_STEP = 0.618  # The golden ratio gives consecutive instance ids dissimilar hues.
_FILL_ALPHA = 0.15  # Enough to show which side of an outline is the interior.
_ERROR_FILL_ALPHA = 0.55  # Errors are few and small, and must be visible among hundreds of matches.


def _read_objects(target: object) -> ImageInstances:
    return read_instances(check_instances(wrap_single_sample(target), spatial_axes=2), 0)


def _read_views(
    image: object,
    targets: list[object],
    voxel: Sequence[int] | None,
    spacing: Sequence[float] | None,
    bands: BandIndices,
    panel_inches: float,
) -> tuple[ImageView | OrthogonalViews, list[ImageInstances]]:
    """Return the views of `image`, which is a volume if `targets` are, and their objects."""
    if infer_instance_axes(wrap_single_sample(targets[0])) == 3:
        volumes = open_single_volume(image)
        objects = [
            read_instances(check_instances(wrap_single_sample(y), volumes), 0) for y in targets
        ]
        return OrthogonalViews(volumes, objects[0].image, voxel, spacing, bands, "\n"), objects
    if voxel is not None or spacing is not None:
        raise ValueError("voxel and spacing are for label volumes, but the labels are 2-D.")
    view = ImageView(image, bands, panel_inches)
    objects = list(map(_read_objects, targets))
    check_same_size(view.size, objects[0].image.shape, "this image")
    return view, objects


def _trace_outlines(label_image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixel edges on object borders as (n, 2, 2) segments, and their object indices."""
    padded = np.pad(label_image.clip(0), 1)
    segments = []
    object_indices = []
    for is_transposed, ids in enumerate((padded, padded.T)):
        rows, columns = np.nonzero(ids[1:] != ids[:-1])
        endpoints = np.stack([columns - 1, rows, columns, rows], axis=1).reshape(-1, 2, 2)
        segments.append(endpoints[..., ::-1] if is_transposed else endpoints)
        object_indices.append(np.maximum(ids[rows, columns], ids[rows + 1, columns]) - 1)
    return np.concatenate(segments), np.concatenate(object_indices)


def _draw_objects(ax: Axes, label_image: np.ndarray, colors: np.ndarray, alpha: float) -> None:
    """Fill and outline objects 1..n. The outlines are one artist whose width ignores the zoom."""
    height, width = label_image.shape
    fill_colors = np.zeros((len(colors) + 1, 4), np.uint8)
    fill_colors[1:, :3] = 255 * colors
    fill_colors[1:, 3] = 255 * alpha
    ax.imshow(
        fill_colors[label_image.clip(0)], extent=(0, width, height, 0), aspect=ax.get_aspect()
    )
    segments, object_indices = _trace_outlines(label_image)
    line_width = np.clip(400 / max(height, width), 0.5, 1.3)
    lines = LineCollection(
        list(segments), colors=colors[object_indices], linewidths=line_width, capstyle="projecting"
    )
    ax.add_collection(lines, autolim=False)


def _make_instance_colors(count: int) -> np.ndarray:
    hues = colormaps["hsv"](np.arange(count) * _HUE_STEP % 1)[:, :3]
    return 0.25 + 0.75 * hues  # Pure blue has too little contrast on a black micrograph.


def draw_instances(ax: Axes, target: object) -> None:
    """Outline each object of one image's `target` in a different colour."""
    objects = _read_objects(target)
    _draw_objects(ax, objects.image, _make_instance_colors(objects.count), _FILL_ALPHA)


@fill_docstring(DOCS | VIEW_DOCS)
def plot_instances(
    image: object,
    y_true: object = None,
    y_pred: object = None,
    *,
    voxel: Sequence[int] | None = None,
    spacing: Sequence[float] | None = None,
    target_names: ClassNames | None = None,
    colors: ArrayLike | None = None,
    bands: BandIndices = None,
    ax: Axes | ArrayLike | None = None,
) -> np.ndarray:
    """Outline the true and the predicted objects, side by side, and count them.

    Objects are coloured by class if there are several classes, and otherwise by instance. If `ax`
    is a single Axes, only the last panel is drawn.

    Label volumes are drawn as in :func:`plot_volume`, with a row of three slices each. An object
    has one colour in all three, and the counts are those of the whole volume.

    Parameters
    ----------
    {image}
    y_true : label image, path or dict, default=None
        The true objects.
    y_pred : label image, path or dict, default=None
        The predicted objects.
    {views}
    {names}
    {colors}
    {bands}
    {axes}

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment.plot import plot_instances
    >>> [ax.get_title() for ax in plot_instances(np.zeros((1, 3)), [[1, 0, 2]], [[1, 1, 1]])]
    ['Truth: 2 objects', 'Prediction: 1 object']
    """
    targets = select_panels(y_true, y_pred)
    if not targets:
        raise ValueError("y_true and y_pred are both None. Pass at least one of them.")
    views, instances = _read_views(image, list(targets.values()), voxel, spacing, bands, 5.5)
    panels = list(zip(targets, instances))
    if isinstance(ax, Axes):
        panels = panels[-1:]
    present = {label for _, y in panels if y.labels is not None for label in y.labels.tolist()}
    color_by_class = len(present) > 1 or colors is not None
    labels = np.array(sorted(present) if color_by_class else [])
    palette = make_palette(labels, colors)

    axes = views.prepare_axes(ax, len(panels), len(labels))
    for row, (title, objects) in zip(axes, panels):
        check_same_size(views.size, objects.image.shape, "this image")
        noun = "object" if objects.count == 1 else "objects"
        views.draw(row, views.displays, f"{title}: {objects.count:,} {noun}")
        object_colors = _make_instance_colors(objects.count)
        if color_by_class and objects.count and objects.labels is not None:
            object_colors = palette[np.searchsorted(labels, objects.labels.tolist())]
        for panel, label_image in zip(row, views.extract_slices(objects.image)):
            _draw_objects(panel, label_image, object_colors, _FILL_ALPHA)
    add_legend(axes[-1, -1], get_class_names(labels, target_names), palette)
    return axes[:, 0] if isinstance(views, ImageView) else axes


@fill_docstring(DOCS | VIEW_DOCS)
def plot_instance_errors(
    image: object,
    y_true: object,
    y_pred: object,
    *,
    iou_threshold: float = 0.5,
    voxel: Sequence[int] | None = None,
    spacing: Sequence[float] | None = None,
    bands: BandIndices = None,
    ax: Axes | ArrayLike | None = None,
) -> Any:
    """Fill false negatives and false positives, and outline matches, on a grayscale image.

    Label volumes are matched in 3-D and drawn in three slices. `ax` and the result are then three
    Axes.

    Parameters
    ----------
    {image}
    y_true : label image, path or dict
        The true objects.
    y_pred : label image, path or dict
        The predicted objects.
    iou_threshold : float, default=0.5
        The minimum IoU of a match.
    {views}
    {bands}
    {ax}

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment.plot import plot_instance_errors
    >>> ax = plot_instance_errors(np.zeros((1, 3)), [[1, 0, 2]], [[1, 0, 0]])
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['1 matched', '1 missed', '0 spurious']
    """
    check_param("iou_threshold", iou_threshold, UNIT_INTERVAL)
    views, (true, predicted) = _read_views(image, [y_true, y_pred], voxel, spacing, bands, 6)
    overlaps = find_instance_overlaps(true, predicted, "this image")
    matches = overlaps.match(iou_threshold)
    is_matched = overlaps.flag_matched(matches)
    is_false_negative = np.bincount(overlaps.true[matches], minlength=true.count) == 0
    layers = [
        ("matched", predicted, is_matched, 0.0),
        ("missed", true, is_false_negative, _ERROR_FILL_ALPHA),
        ("spurious", predicted, ~is_matched & ~overlaps.is_ignored, _ERROR_FILL_ALPHA),
    ]

    (row,) = views.prepare_axes(ax, 1, len(layers))
    title = f"Splits: {len(overlaps.find_splits()):,}, merges: {len(overlaps.find_merges()):,}"
    gray_images = ((0.7 * display.rgb.mean(axis=2)).astype(np.uint8) for display in views.displays)
    views.draw(row, list(map(DisplayImage.from_image, gray_images)), title)
    names = []
    for (name, objects, is_selected, alpha), color in zip(layers, _OUTCOME_COLORS):
        for panel, ids in zip(row, views.extract_slices(objects.image)):
            label_image = ids * np.append(False, is_selected)[ids.clip(0)]
            _draw_objects(panel, label_image, np.tile(color, (objects.count, 1)), alpha)
        names.append(f"{is_selected.sum():,} {name}")
    add_legend(row[-1], names, _OUTCOME_COLORS)
    return row[0] if isinstance(views, ImageView) else row
