"""Figure layout, class colours, legends and parameter documentation shared by the plots."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch

from sksegment._targets.colors import Color, get_display_color
from sksegment._targets.schema import get_schema

#: Text properties that prevent dollar signs and backslashes from being parsed as formulas.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}

_TITLE_INCHES = 0.35
_LEGEND_COLUMN_INCHES = 1.3
_LEGEND_ROW_INCHES = 0.22
_MAX_LEGEND_ROWS = 14
#: Thin outlines are hard to distinguish if their 8-bit RGB colours are closer than this.
_MIN_COLOR_DISTANCE = 90
_COLOR_CANDIDATE_COUNT = 8

DOCS = {
    "image": """
        image : array, PIL image or path
            Of any dtype and band count. Its contrast is stretched, unless it is a photograph in
            8 bits or within 0..1. No-data pixels are blank.
    """,
    "names": """
        target_names : list or dict, default=None
            The name of each label.
    """,
    "mask_names": """
        target_names : list, dict, lazy masks or fitted model, default=None
            The name of each label, or an object whose label schema has the names and colours. By
            default, the schema of lazy masks is used.
    """,
    "colors": """
        colors : list, array or dict, default=None
            The colour of each label, as a matplotlib colour or as (r, g, b) up to 255. By default,
            a colour depends only on its label.
    """,
    "alpha": """
        alpha : float, default=0.5
            The opacity of the class colours.
    """,
    "bands": """
        bands : int or three ints, default=None
            The bands to show. By default, the first three.
    """,
    "ignore_index": """
        ignore_index : "auto", int or None, default="auto"
            The value that means unlabelled, besides negative ones.
    """,
    "multilabel": """
        multilabel : bool, default=False
            Whether masks have one channel for each class. Overlaps get the mean colour, and each
            class an outline. The masks of a loader, and a model as `target_names`, declare it.
    """,
    "ax": """
        ax : matplotlib Axes, default=None
            The axes to draw on. By default, a new figure is created.

        Returns
        -------
        ax : matplotlib Axes
            The axes that contain the plot.
    """,
    "axes": """
        ax : sequence of matplotlib Axes, default=None
            One for each panel. By default, a new figure is created.

        Returns
        -------
        axes : ndarray of matplotlib Axes
            The panels.
    """,
    "overlay_options": "{mask_names}\n{colors}\n{alpha}\n{bands}\n{ignore_index}\n{axes}",
    "mask_options": (
        "{mask_names}\n{colors}\n{alpha}\n{bands}\n{ignore_index}\n{multilabel}\n{axes}"
    ),
}


def _to_float_rgb(color: Any) -> np.ndarray:
    if isinstance(color, str):
        return np.array(to_rgb(color))
    values = np.asarray(color)[:3]
    is_8_bit = values.dtype.kind in "iu" or values.max() > 1
    return values / 255 if is_8_bit else values


def _assign_default_colors(labels: list[int | str]) -> dict[int | str, Color]:
    """Give each label the same colour in every plot, unless it is too close to an earlier one."""
    assigned: dict[int | str, Color] = {}

    def is_distinct(color: Color) -> bool:
        return all(math.dist(color, other) > _MIN_COLOR_DISTANCE for other in assigned.values())

    for label in labels:
        if not isinstance(label, str):
            assigned[label] = get_display_color(label)
            continue
        # Unlike `hash`, CRC-32 is equal in every process. From 24 on, every sixth colour is bright.
        offset = zlib.crc32(label.encode()) % 997
        candidates = [
            get_display_color(24 + 6 * (offset + i)) for i in range(_COLOR_CANDIDATE_COUNT)
        ]
        assigned[label] = next(filter(is_distinct, candidates), candidates[0])
    return assigned


def make_palette(labels: np.ndarray, colors: Any = None) -> np.ndarray:
    """Return RGB rows in [0, 1]. A list of `colors` is indexed by label, or has one per label."""
    keys = [label if isinstance(label, str) else int(label) for label in labels.tolist()]
    if colors is None:
        colors = {}
    elif not isinstance(colors, Mapping):
        is_indexed = all(key in range(len(colors)) for key in keys)
        if not is_indexed and len(colors) != len(keys):
            raise ValueError(f"colors has {len(colors)} entries for labels {keys}. Give a dict.")
        colors = dict(enumerate(colors) if is_indexed else zip(keys, colors))
    defaults = _assign_default_colors(keys)
    return np.array([_to_float_rgb(colors.get(key, defaults[key])) for key in keys]).reshape(-1, 3)


def resolve_palette(labels: np.ndarray, colors: Any, *schema_sources: object) -> np.ndarray:
    """Return the palette for explicit `colors`, or else from the first schema that has colours."""
    if colors is None or get_schema(colors) is not None:
        schemas = map(get_schema, (colors, *schema_sources))
        colors = next((schema.colors for schema in schemas if schema and schema.colors), None)
    return make_palette(labels, colors)


def select_panels[T](y_true: T, y_pred: T) -> dict[str, T]:
    """Return the targets that are not None, by panel title."""
    targets = {"Truth": y_true, "Prediction": y_pred}
    return {title: target for title, target in targets.items() if target is not None}


def prepare_axes(
    ax: Any, count: int, size: tuple[float, float], column_count: int | None = None
) -> np.ndarray:
    """Return the first `count` axes of `ax`, or those of a new figure with `size` inches each."""
    if ax is not None:
        if np.size(ax) < count:
            raise ValueError(f"ax must contain {count} axes; got {np.size(ax)}.")
        return np.ravel(ax)[:count]
    column_count = column_count or count
    row_count = math.ceil(count / column_count)
    figure = plt.figure(figsize=(size[0] * column_count, size[1] * row_count), layout="constrained")
    return np.array([figure.add_subplot(row_count, column_count, i + 1) for i in range(count)])


def add_legend(ax: Axes, names: Sequence[str], colors: Any) -> None:
    if not len(names):
        return
    patches = [Patch(facecolor=color, edgecolor="0.4", linewidth=0.5) for color in colors]
    legend = ax.legend(
        patches,
        [" "] * len(names),
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        borderaxespad=0,
        frameon=False,
        fontsize="small",
        ncols=math.ceil(len(names) / _MAX_LEGEND_ROWS),
    )
    for text, name in zip(legend.get_texts(), names):  # legend() would drop a name like "_x".
        text.set(text=name, **LITERAL_TEXT)


def compute_panel_size(
    rgb: np.ndarray, width: float, class_count: int = 0, column_count: int = 1
) -> tuple[float, float]:
    """Return the size of one panel in inches, including its fraction of the legend's width."""
    # An extreme aspect ratio is padded, so that the figure fits on a page.
    aspect = np.clip(rgb.shape[0] / rgb.shape[1], 0.4, 1.6)
    height = width * aspect + _TITLE_INCHES
    legend_width = _LEGEND_COLUMN_INCHES * math.ceil(class_count / _MAX_LEGEND_ROWS)
    if column_count < 4:  # Beside a wider grid, the legend may extend below the first row.
        height = max(height, _LEGEND_ROW_INCHES * min(class_count, _MAX_LEGEND_ROWS))
    return width + legend_width / column_count, height
