"""Plots of images with their masks."""

from itertools import islice
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from sksegment._io.sequence import LazySequence
from sksegment._targets.labels import get_class_names
from sksegment._targets.multilabel import is_multilabel
from sksegment._targets.schema import find_names
from sksegment._targets.target_types import infer_target_type
from sksegment._utils.params import INT, POSITIVE_INT, check_param, fill_docstring
from sksegment._utils.types import IgnoreIndex, ImagesLike, TargetLike
from sksegment.plot._boxes import draw_boxes
from sksegment.plot._display import BandIndices, DisplayImage, DisplayMasks
from sksegment.plot._instances import draw_instances
from sksegment.plot._style import (
    DOCS,
    LITERAL_TEXT,
    add_legend,
    compute_panel_size,
    prepare_axes,
    resolve_palette,
    select_panels,
)

# Violet and orange are distinguishable for colour-blind readers, and all three contrast with gray.
_ERROR_COLORS = {
    "Missed": (0.45, 0.15, 0.95),
    "Added": (1.0, 0.6, 0.0),
    "Wrong class": (0.9, 0.1, 0.2),
}


def _describe_classes(
    masks: DisplayMasks, target_names: Any, colors: Any
) -> tuple[list[str], np.ndarray]:
    """Return the name and the colour of each class in `masks`."""
    names = get_class_names(masks.labels, find_names(target_names, masks.schema))
    return names, resolve_palette(masks.labels, colors, target_names, masks.schema)


@fill_docstring(DOCS)
def overlay(
    image: object,
    mask: object,
    *,
    colors: Any = None,
    alpha: float = 0.5,
    bands: BandIndices = None,
    ignore_index: IgnoreIndex = "auto",
    multilabel: bool = False,
) -> np.ndarray:
    """Blend the class colours of `mask` over `image`. Unlabelled pixels are unchanged.

    The image is desaturated under the overlay, so that a class has the same hue everywhere.

    Parameters
    ----------
    {image}
    mask : array or path
        The label of each pixel.
    {colors}
    {alpha}
    {bands}
    {ignore_index}
    {multilabel}

    Returns
    -------
    rgb : uint8 ndarray of shape (height, width, 3)
        The blended image. :func:`plot_segmentation` draws it with a legend.

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment.plot import overlay
    >>> overlay(np.uint8([[100, 100]]), [[0, -1]], colors=["black"]).tolist()
    [[[50, 50, 50], [100, 100, 100]]]
    """
    display = DisplayImage.from_image(image, bands)
    target = DisplayMasks.from_pair(display, mask, None, ignore_index, multilabel)
    _, palette = _describe_classes(target, None, colors)
    return display.blend_mask(target.masks[0], target.labels, palette, alpha).rgb


@fill_docstring(DOCS)
def plot_segmentation(
    image: object,
    y_true: object = None,
    y_pred: object = None,
    *,
    target_names: Any = None,
    colors: Any = None,
    alpha: float = 0.5,
    bands: BandIndices = None,
    ignore_index: IgnoreIndex = "auto",
    multilabel: bool = False,
    ax: Any = None,
) -> np.ndarray:
    """Draw an image, its true mask and its predicted mask side by side, with a legend.

    If `ax` is a single Axes, only the last overlay is drawn.

    Parameters
    ----------
    {image}
    y_true : array or path, default=None
        The true mask.
    y_pred : array or path, default=None
        The predicted mask.
    {mask_options}

    Examples
    --------
    >>> from sksegment.datasets import make_shapes
    >>> from sksegment.plot import plot_segmentation
    >>> X, Y = make_shapes(1, random_state=0)
    >>> [ax.get_title() for ax in plot_segmentation(X[0], Y[0], Y[0])]
    ['Image', 'Truth', 'Prediction']
    """
    if y_true is None and y_pred is None:
        raise ValueError("y_true and y_pred are both None. Pass at least one of them.")
    display = DisplayImage.from_image(image, bands)
    multilabel = multilabel or is_multilabel(target_names)
    targets = DisplayMasks.from_pair(display, y_true, y_pred, ignore_index, multilabel)
    names, palette = _describe_classes(targets, target_names, colors)
    panels = [("Image", display)]
    for title, mask in zip(select_panels(y_true, y_pred), targets.masks):
        panels.append((title, display.blend_mask(mask, targets.labels, palette, alpha)))
    if isinstance(ax, Axes):
        panels = panels[-1:]
    size = compute_panel_size(display.rgb, 3.4, len(names), len(panels))
    axes = prepare_axes(ax, len(panels), size)
    for panel, (title, content) in zip(axes, panels):
        content.draw(panel, title)
    add_legend(axes[-1], names, palette)
    return axes


def _classify_errors(
    true: np.ndarray, predicted: np.ndarray, labels: np.ndarray, label: int | None
) -> np.ndarray:
    """Return each pixel's index in `_ERROR_COLORS`, or -1 if it has no error."""
    if true.ndim == 3:
        if label is not None and label not in labels:
            raise ValueError(f"label must be a channel index from 0 to {labels[-1]}; got {label}.")
        channels = labels if label is None else [label]
        is_missed = ((true > 0) & (predicted <= 0))[..., channels].any(axis=2)
        is_added = ((true == 0) & (predicted > 0))[..., channels].any(axis=2)
        return np.select([is_missed & is_added, is_missed, is_added], [2, 0, 1], -1)
    is_error = (true >= 0) & (true != predicted)
    if label is not None:
        return np.select([is_error & (true == label), is_error & (predicted == label)], [0, 1], -1)
    if not is_error.any():
        return np.full(true.shape, -1)
    is_background = true == labels[0]
    # With over two classes, the lowest label is the background only if it covers half the image.
    if len(labels) > 2 and 2 * np.count_nonzero(is_background) < np.count_nonzero(true >= 0):
        return np.where(is_error, 2, -1)
    return np.select([~is_error, is_background, predicted <= labels[0]], [-1, 1, 0], 2)


@fill_docstring(DOCS)
def plot_errors(
    image: object,
    y_true: object,
    y_pred: object,
    *,
    label: int | None = None,
    bands: BandIndices = None,
    ignore_index: IgnoreIndex = "auto",
    multilabel: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Highlight the misclassified labelled pixels on a grayscale copy of the image.

    False negatives, false positives and confusions between foreground classes each have a colour.
    The background is the lowest label, if there are only two or it covers half the image.

    Parameters
    ----------
    {image}
    y_true : array or path
        The true mask.
    y_pred : array or path
        The predicted mask.
    label : int, default=None
        Highlight only the false negatives and false positives of this class.
    {bands}
    {ignore_index}
    {multilabel}
    {ax}

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment.plot import plot_errors
    >>> plot_errors(np.zeros((2, 2)), [[0, 0], [1, 1]], [[0, 1], [1, 1]]).get_title()
    '25.0% of labelled pixels wrong'
    """
    check_param("label", label, None, INT)
    display = DisplayImage.from_image(image, bands)
    targets = DisplayMasks.from_pair(display, y_true, y_pred, ignore_index, multilabel)
    true, predicted = targets.masks
    error_types = _classify_errors(true, predicted, targets.labels, label)
    is_labelled = (np.atleast_3d(true) >= 0).any(axis=2)
    error_rate = int((error_types >= 0).sum()) / max(int(is_labelled.sum()), 1)
    palette = np.array(list(_ERROR_COLORS.values()))
    present = np.unique(error_types[error_types >= 0])
    (panel,) = prepare_axes(ax, 1, compute_panel_size(display.rgb, 5, len(present)))
    blended = display.to_light_gray().blend_mask(error_types, np.arange(len(palette)), palette, 0.9)
    blended.draw(panel, f"{error_rate:.1%} of labelled pixels wrong")
    add_legend(panel, [list(_ERROR_COLORS)[index] for index in present], palette[present])
    return panel


@fill_docstring(DOCS)
def plot_montage(
    X: ImagesLike,
    y: TargetLike | None = None,
    *,
    max_images: int = 16,
    n_columns: int = 4,
    target_names: Any = None,
    colors: Any = None,
    alpha: float = 0.5,
    bands: BandIndices = None,
    ignore_index: IgnoreIndex = "auto",
    multilabel: bool = False,
    ax: Any = None,
) -> np.ndarray:
    """Draw a grid of images with their masks, boxes or class labels.

    To preview augmentation, pass it the result of :func:`sksegment.transforms.apply`.

    Parameters
    ----------
    X : images
        An array, a list or a lazy sequence.
    y : masks, boxes or class labels, default=None
        The targets of `X`.
    max_images : int, default=16
        The maximum number of images to draw, starting with the first.
    n_columns : int, default=4
        The number of grid columns.
    {mask_options}

    Examples
    --------
    >>> from sksegment.datasets import make_shapes
    >>> from sksegment.plot import plot_montage
    >>> from sksegment.transforms import RandomAffine, apply
    >>> len(plot_montage(*apply(RandomAffine(rotation=30), *make_shapes(4))))
    4
    """
    check_param("max_images", max_images, POSITIVE_INT)
    check_param("n_columns", n_columns, POSITIVE_INT)
    images: Any = X
    if isinstance(X, LazySequence):
        images = map(X.open_source, range(len(X)))
    displays = [DisplayImage.from_image(image, bands) for image in islice(images, max_images)]
    column_count = min(n_columns, len(displays))
    target_type = infer_target_type(y)
    targets: list[Any] = []
    names: list[str] = []
    if target_type == "masks":
        multilabel = multilabel or is_multilabel(target_names)
        dataset = DisplayMasks.from_dataset(displays, y, ignore_index, multilabel)
        names, palette = _describe_classes(dataset, target_names, colors)
        displays = [
            display.blend_mask(mask, dataset.labels, palette, alpha)
            for display, mask in zip(displays, dataset.masks)
        ]
    elif y is not None:
        targets = list(islice(y, len(displays)))  # type: ignore[arg-type]
    size = compute_panel_size(displays[0].rgb, 2.2, len(names), column_count)
    axes = prepare_axes(ax, len(displays), size, column_count)
    for panel, display in zip(axes, displays):
        display.draw(panel)
    for panel, target in zip(axes, targets):
        if target_type == "boxes":
            draw_boxes(panel, target, None, target_names, colors)
        elif target_type == "instances":
            draw_instances(panel, target)
        else:
            panel.set_title(get_class_names(np.array([target]), target_names)[0], **LITERAL_TEXT)
    if names:
        add_legend(axes[column_count - 1], names, palette)
    return axes
