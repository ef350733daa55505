"""The heat map of an image's anomalies."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from sksegment._io.checks import check_same_size
from sksegment._io.sequence import to_object_array
from sksegment._targets.masks import check_masks
from sksegment._utils.params import POSITIVE, UNIT_INTERVAL, check_param, fill_docstring
from sksegment.plot._display import BandIndices, DisplayImage
from sksegment.plot._style import DOCS, compute_panel_size, prepare_axes

#: The top of the colour scale, as a multiple of the threshold. It is equal for all images, so that
#: a good image looks dark.
_SCALE_TO_THRESHOLD_RATIO = 1.5
_PREDICTION_COLOR = "cyan"
_TRUTH_COLOR = "lime"


def _draw_outline(ax: Axes, mask: np.ndarray, stride: int, color: str) -> None:
    """Outline boolean `mask`. The padding closes an outline at the border of the image."""
    if mask.any():
        rows, columns = ((np.arange(length + 2) - 0.5) * stride for length in mask.shape)
        limits = {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}
        ax.contour(columns, rows, np.pad(mask, 1), [0.5], colors=color, linewidths=1.2)
        ax.set(**limits)


@fill_docstring(DOCS)
def plot_anomaly_map(
    image: object,
    anomaly_map: ArrayLike,
    y_true: object = None,
    *,
    threshold: float | None = None,
    alpha: float = 0.5,
    bands: BandIndices = None,
    ax: Any = None,
) -> np.ndarray:
    """Draw an image beside its anomaly map as a heat map. A single Axes gets the heat map.

    Parameters
    ----------
    {image}
    anomaly_map : array of shape (height, width)
        One entry of the result of ``predict_anomaly_map``.
    y_true : array or path, default=None
        A mask whose positive pixels are outlined on the image.
    threshold : float, default=None
        A model's ``threshold_``. Pixels above it are outlined on the heat map, and the colour scale
        is the same for every image. With None, it spans the values of this map.
    alpha : float, default=0.5
        The opacity of the heat map.
    {bands}
    {axes}

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment.plot import plot_anomaly_map
    >>> axes = plot_anomaly_map(np.eye(4), 0.8 * np.eye(4), threshold=0.5)
    >>> [ax.get_title() for ax in axes]
    ['Image', 'Anomalous, score 0.8']
    """
    check_param("threshold", threshold, None, POSITIVE)
    check_param("alpha", alpha, UNIT_INTERVAL)
    display = DisplayImage.from_image(image, bands)
    values = np.asarray(anomaly_map, np.float32)
    if values.ndim != 2:
        raise ValueError(f"anomaly_map must have shape (height, width); got {values.shape}.")
    check_same_size(display.size, values.shape, "this image")
    score = values.max()
    values = values[:: display.stride, :: display.stride]
    panel_count = 1 if isinstance(ax, Axes) else 2
    axes = prepare_axes(ax, panel_count, compute_panel_size(display.rgb, 3.4))
    if panel_count == 2:
        display.draw(axes[0], "Image")
    title = f"Score {score:.3g}"
    limits: dict[str, float] = {}
    if threshold is not None:
        title = f"{'Anomalous' if score > threshold else 'Good'}, {title.lower()}"
        limits = {"vmin": 0, "vmax": _SCALE_TO_THRESHOLD_RATIO * threshold}
    display.to_light_gray().draw(axes[-1], title)
    height, width = display.size
    heat_map = axes[-1].imshow(
        values, "inferno", alpha=alpha, extent=(0, width, height, 0), **limits
    )
    axes[-1].figure.colorbar(heat_map, ax=axes[-1], shrink=0.8)
    if threshold is not None:
        _draw_outline(axes[-1], values > threshold, display.stride, _PREDICTION_COLOR)
    if y_true is not None:
        mask = display.read_mask(check_masks(to_object_array([y_true])), 0)
        _draw_outline(axes[0], mask > 0, display.stride, _TRUTH_COLOR)
    return axes
