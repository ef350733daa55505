"""Predictions drawn on their images, as PNG data or as the frames of a video."""

import io
from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image, ImageDraw
from skimage.segmentation import find_boundaries

from sksegment import plot
from sksegment._cli.models import LoadedModel
from sksegment._output.formats import ImageResult
from sksegment._targets.class_layers import fill_channel_colors
from sksegment._targets.colors import get_display_color, get_display_colors
from sksegment._targets.schema import get_schema
from sksegment.plot._display import DisplayImage
from sksegment.plot._style import resolve_palette

_DPI = 110
#: The highest of zlib's fast levels.
_PNG_COMPRESSION = 3
#: Boxes have a line of one pixel for each multiple of this in the longer side of a frame.
_PIXELS_PER_LINE_WIDTH = 500

_PLOT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "masks": plot.plot_segmentation,
    "volumes": plot.plot_volume,
    "instances": plot.plot_instances,
    "boxes": plot.plot_boxes,
}


def render_png(axes: Any) -> bytes:
    """Return the figure of `axes` as PNG data, and close it."""
    figure = np.ravel(axes)[0].figure
    figure.set_dpi(_DPI)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # `savefig` would draw twice
    plt.close(figure)
    buffer = io.BytesIO()
    pil_image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    pil_image.save(buffer, "png", compress_level=_PNG_COMPRESSION)
    return buffer.getvalue()


def draw_prediction(
    model: LoadedModel, image: object, prediction: Any, target: Any = None
) -> bytes:
    if model.task == "classes":
        return render_png(plot.plot_montage([image]))
    if model.task == "anomalies":  # the prediction is an anomaly map
        mask = target if np.ndim(target) == 2 else None
        threshold = model.estimator.threshold_
        return render_png(plot.plot_anomaly_map(image, prediction, mask, threshold=threshold))
    options = {"target_names": model.estimator} if get_schema(model.estimator) else {}
    return render_png(_PLOT_FUNCTIONS[model.task](image, target, prediction, **options))


def draw_frame(model: LoadedModel, pixels: np.ndarray, result: ImageResult) -> np.ndarray:
    """Return a frame with its result as 8-bit RGB. A figure for each frame would be too slow."""
    image = DisplayImage.from_image(pixels)
    classes = model.estimator.classes_
    if model.task == "boxes":
        return _draw_boxes(image.rgb, result.tables["boxes.csv"], classes.tolist())
    labels = result.arrays[0].astype(np.int32)
    if model.task in ("masks", "anomalies"):
        classes = classes.astype(np.int32)
        schema = model.estimator.label_schema_
        palette = resolve_palette(
            classes, fill_channel_colors(schema) if schema.multilabel else schema
        )
        return image.blend_mask(labels, classes, palette, 0.5).rgb
    is_outline = find_boundaries(labels, mode="inner")
    image.rgb[is_outline] = get_display_colors(np.arange(labels.max() + 1))[labels[is_outline]]
    return image.rgb


def _draw_boxes(rgb: np.ndarray, table: dict[str, list[Any]], classes: list[object]) -> np.ndarray:
    pil_image = Image.fromarray(rgb)
    draw = ImageDraw.Draw(pil_image)
    line_width = 1 + max(pil_image.size) // _PIXELS_PER_LINE_WIDTH
    columns = (table[name] for name in ("label", "score", "x1", "y1", "x2", "y2"))
    for label, score, *box in zip(*columns):
        color = get_display_color(1 + classes.index(label))
        draw.rectangle(box, outline=color, width=line_width)
        corner = (box[0] + line_width + 1, box[1] + line_width)
        draw.text(corner, f"{label} {score:.2f}", color, font_size=4 + 6 * line_width)
    return np.asarray(pil_image)
