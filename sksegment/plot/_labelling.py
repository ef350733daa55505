"""Plots for active learning and for the review of suspected label errors."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from numpy.typing import ArrayLike

from sksegment._io.checks import check_images
from sksegment._io.sequence import LazySequence, to_object_array
from sksegment._io.slicing import find_slice_axis, read_slices
from sksegment._io.source import ImageSource
from sksegment._targets.boxes import check_boxes
from sksegment._targets.image_instances import check_instances
from sksegment._targets.labels import get_class_names
from sksegment._targets.masks import check_masks
from sksegment._targets.multilabel import check_multilabel_masks, is_multilabel
from sksegment._targets.sample_axes import check_images_or_volumes
from sksegment._targets.schema import LabelSchema, find_names, get_schema
from sksegment._targets.target_types import infer_target_type
from sksegment._targets.volume_masks import reorient_like
from sksegment._utils.params import POSITIVE_INT, check_param, fill_docstring
from sksegment._utils.types import ClassNames, IgnoreIndex, ImagesLike, Label, TargetLike
from sksegment.plot._display import BandIndices
from sksegment.plot._masks import plot_montage
from sksegment.plot._style import DOCS, LITERAL_TEXT

#: By the number of spatial axes.
_SAMPLE_NOUNS = {2: "Image", 3: "Volume"}


def _read_middle_slice(source: ImageSource) -> np.ndarray:
    axis = find_slice_axis(source)
    return read_slices(source, axis, [source.size[axis] // 2])[0]


@fill_docstring(DOCS)
def plot_images_to_label(
    X: ImagesLike,
    indices: ArrayLike,
    *,
    spatial_axes: int | str = "auto",
    n_columns: int = 5,
    bands: BandIndices = None,
    ax: Any = None,
) -> np.ndarray:
    """Draw the images that :func:`~sksegment.model_selection.choose_to_label` selected, in order.

    A volume is shown by its middle slice.

    Parameters
    ----------
    X : images or volumes
        All candidate images.
    indices : array-like of int
        The selected indices into `X`.
    spatial_axes : "auto", 2 or 3, default="auto"
        3 for volumes. "auto" follows the files or the loader. Without those, an array of three axes
        is an image with bands.
    n_columns : int, default=5
        The number of grid columns.
    {bands}
    {axes}

    Examples
    --------
    >>> from sksegment.datasets import make_shapes
    >>> from sksegment.plot import plot_images_to_label
    >>> [ax.get_title() for ax in plot_images_to_label(make_shapes(5)[0], [4, 1])]
    ['Image 4', 'Image 1']
    """
    indices = np.asarray(indices)
    images: Any = check_images_or_volumes(X, spatial_axes)[indices]
    noun = _SAMPLE_NOUNS[images.spatial_axes]
    if images.spatial_axes == 3:
        images = [_read_middle_slice(images.open_source(row)) for row in range(len(images))]
    axes = plot_montage(images, max_images=len(indices), n_columns=n_columns, bands=bands, ax=ax)
    for panel, index in zip(axes, indices):
        panel.set_title(f"{noun} {index}")
    return axes


@fill_docstring(DOCS)
def plot_label_errors(
    X: ImagesLike,
    y: TargetLike,
    table: pd.DataFrame,
    *,
    max_images: int = 6,
    n_columns: int = 3,
    target_names: Any = None,
    colors: Any = None,
    alpha: float = 0.5,
    bands: BandIndices = None,
    ignore_index: IgnoreIndex = "auto",
    ax: Any = None,
) -> np.ndarray:
    """Draw the labels most likely to be wrong, with a box where the prediction disagrees.

    A volume is shown by the slice through the middle of that box, and a multilabel mask by the
    class in question.

    Parameters
    ----------
    X : images or volumes
        All the images that were ranked.
    y : masks, instances or boxes
        The labels of `X`.
    table : DataFrame
        The result of :func:`~sksegment.model_selection.rank_label_errors`, or some of its rows.
    max_images : int, default=6
        The maximum number of images to draw, starting with the first row.
    n_columns : int, default=3
        The number of grid columns.
    {overlay_options}

    Examples
    --------
    >>> import pandas as pd
    >>> from sksegment.datasets import make_shapes
    >>> from sksegment.plot import plot_label_errors
    >>> row = {"label": 0, "predicted": 2, "x1": 4, "y1": 4, "x2": 20, "y2": 12}
    >>> plot_label_errors(*make_shapes(5), pd.DataFrame(row, index=[3]))[0].get_title()
    'Image 3\\n0 may be 2'
    """
    check_param("max_images", max_images, POSITIVE_INT)
    top_rows = table.head(max_images)
    images = check_images(X, spatial_axes=3 if "z1" in table else 2)
    targets: TargetLike
    if "error" not in table:
        targets, schema = _select_masks(y, images, top_rows, ignore_index)
    else:
        targets, schema = _select_objects(y, images, top_rows), None
    names = find_names(target_names, schema, y)
    if schema is not None:  # the slices of volumes and channels do not carry it
        if colors is None and schema.colors and get_schema(target_names) is None:
            colors = schema
        if ignore_index == "auto" and schema.ignore is not None:
            ignore_index = schema.ignore
    selected: Any = images[top_rows.index.to_numpy()]
    titles = [f"{_SAMPLE_NOUNS[images.spatial_axes]} {index}" for index in top_rows.index]
    if images.spatial_axes == 3:
        depths = [_find_depth(row, images) for row in top_rows.itertuples()]
        titles = [f"{title}, slice {depth}" for title, depth in zip(titles, depths)]
        selected = [
            read_slices(selected.open_source(row), 0, [depth])[0]
            for row, depth in enumerate(depths)
        ]
    axes = plot_montage(
        selected,
        targets,
        max_images=max_images,
        n_columns=n_columns,
        target_names=names if target_names is None else target_names,
        colors=colors,
        alpha=alpha,
        bands=bands,
        ignore_index=ignore_index,
        ax=ax,
    )
    for panel, title, row in zip(axes, titles, top_rows.itertuples()):
        if not pd.isna(row.x1):
            title += f"\n{_describe_error(row, names)}"
            _draw_error_box(panel, row)
        panel.set_title(title, fontsize="medium", **LITERAL_TEXT)
    return axes


def _find_depth(row: Any, volumes: LazySequence) -> int:
    """Return the index of the slice through the middle of a row's box, or else of its volume."""
    if pd.isna(row.z1):
        return volumes.open_source(row.Index).size[0] // 2
    return int(row.z1 + row.z2) // 2


def _read_plane(targets: LazySequence, images: LazySequence, row: Any) -> np.ndarray:
    labels = targets.read(row.Index)
    return labels[_find_depth(row, images)] if images.spatial_axes == 3 else labels


def _select_objects(y: TargetLike, images: LazySequence, rows: pd.DataFrame) -> np.ndarray:
    """Return the 2-D boxes or instances to draw for `rows`."""
    if infer_target_type(y) == "boxes":
        return check_boxes(y).take(rows.index).to_dicts()
    targets = check_instances(y, images)
    planes = (_read_plane(targets, images, row) for row in rows.itertuples())
    return to_object_array({"instances": plane} for plane in planes)


def _select_masks(
    y: TargetLike, images: LazySequence, rows: pd.DataFrame, ignore_index: IgnoreIndex
) -> tuple[TargetLike, LabelSchema | None]:
    """Return the 2-D masks to draw for `rows`, and the schema of `y`."""
    axis_count = images.spatial_axes
    if _has_class_channels(y, rows, axis_count):
        masks = check_multilabel_masks(y, spatial_axes=axis_count, ignore=ignore_index)
        masks = reorient_like(masks, images)
        planes = [_select_class(_read_plane(masks, images, row), row) for row in rows.itertuples()]
    elif axis_count == 3:
        masks = reorient_like(check_masks(y, spatial_axes=3), images)
        planes = [_read_plane(masks, images, row) for row in rows.itertuples()]
    else:
        masks = check_masks(y)
        return masks[rows.index.to_numpy()], masks.schema
    return check_masks(planes), masks.schema


def _has_class_channels(y: Any, rows: pd.DataFrame, axis_count: int) -> bool:
    """Return whether `y` is multilabel. Only then does an error in a mask name a single class."""
    if isinstance(y, LazySequence):
        return is_multilabel(y)
    names_two_classes = rows["label"].notna() & rows["predicted"].notna()
    return not names_two_classes.any() and np.ndim(next(iter(y))) == axis_count + 1


def _select_class(channels: np.ndarray, row: Any) -> np.ndarray:
    """Return a mask with only the class of `row`, and -1 elsewhere."""
    label = row.predicted if pd.isna(row.label) else row.label
    if pd.isna(label):
        return np.full(channels.shape[:-1], -1)
    return np.where(channels[..., int(label)] > 0, int(label), -1)


def _describe_error(row: Any, names: ClassNames | None) -> str:
    def get_name(label: Label) -> str:
        return get_class_names(np.array([label]), names)[0]

    if pd.isna(row.label):
        return f"{get_name(row.predicted)} may be missing"
    if pd.isna(row.predicted):
        return f"{get_name(row.label)} may be spurious"
    if row.label == row.predicted:
        return f"{get_name(row.label)} may be shifted"
    return f"{get_name(row.label)} may be {get_name(row.predicted)}"


def _draw_error_box(panel: Axes, row: Any) -> None:
    size = row.x2 - row.x1, row.y2 - row.y1
    # A white line on a black one is visible on every class colour.
    for color, width in (("black", 3.0), ("white", 1.2)):
        panel.add_patch(Rectangle((row.x1, row.y1), *size, fill=False, ec=color, lw=width))
