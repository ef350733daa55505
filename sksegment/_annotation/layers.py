"""The napari layers of one image, and the mouse gestures that prompt an outline."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from napari.utils.colormaps import DirectLabelColormap

from sksegment._annotation.session import Point, Sample

#: In screen pixels. A shorter drag is a click.
_MIN_DRAG_DISTANCE = 5
_RIGHT_BUTTON = 2
_NO_VECTORS = np.empty((0, 2, 2))


@dataclass(frozen=True)
class Gesture:
    point: Point
    #: xyxy in pixel-edge coordinates, for a drag.
    box: list[float] | None
    is_right_button: bool
    modifiers: frozenset[str]


def _copy_replaced_data(layer: Any, array: np.ndarray, event: object) -> None:
    """Keep `layer` painting in `array` after napari or the console assigns other data to it."""
    if layer.data is not array and layer.data.shape == array.shape:
        array[...] = layer.data
        layer.data = array


class SampleLayers:
    """Shows a sample. The label layers share their arrays with its annotation."""

    def __init__(self, viewer: Any, handle_gesture: Callable[[Gesture], None]) -> None:
        self._viewer = viewer
        self._handle_gesture = handle_gesture
        self._sample: Sample | None = None
        self._layers: dict[str, Any] = {}

    def show_sample(self, sample: Sample) -> None:
        has_all_layers = all(layer in self._viewer.layers for layer in self._layers.values())
        if sample is not self._sample or not has_all_layers:
            self._create_layers(sample)
        prediction = self._layers["prediction"]
        prediction.visible = sample.prediction is not None
        if sample.prediction is not None:
            prediction.data = sample.prediction
        self._layers["labels"].refresh()

    def get_selected_label(self) -> int:
        return max(1, int(self._layers["labels"].selected_label))

    def select_tool(self, name: str, label: int | None = None) -> None:
        """Activate the "prompts" layer, or the brush of "labels" or "background"."""
        layer = self._layers[name]
        self._viewer.layers.selection.active = layer
        if name != "prompts":
            layer.mode = "paint"
        if label is not None:
            layer.selected_label = label

    def _create_layers(self, sample: Sample) -> None:
        """New layers have no undo history, which would apply to the previous image."""
        viewer = self._viewer
        for layer in self._layers.values():
            if layer in viewer.layers:
                viewer.layers.remove(layer)
        image = np.asarray(sample.image)
        is_rgb = image.shape[2:] == (3,) and image.dtype == np.uint8
        if image.ndim == 3 and not is_rgb:
            bands = viewer.add_image(image, name="image", channel_axis=2)
        else:
            bands = [viewer.add_image(image, name="image", rgb=is_rgb)]
        annotation = sample.file.annotation
        colormap = DirectLabelColormap(color_dict={0: "transparent", None: "steelblue"})
        layers = {f"band {index}": layer for index, layer in enumerate(bands)}
        for name, array, options in [
            ("background", annotation.background, {"colormap": colormap}),
            ("labels", annotation.labels, {}),
        ]:
            layer = layers[name] = viewer.add_labels(array, name=name, opacity=0.45, **options)
            layer.events.data.connect(partial(_copy_replaced_data, layer, array))
        prediction = viewer.add_labels(np.zeros_like(annotation.labels), name="prediction")
        prediction.contour = 1
        prompts = viewer.add_vectors(
            _NO_VECTORS, name="prompts", edge_color="yellow", vector_style="line"
        )
        prompts.mouse_pan = False
        prompts.mouse_drag_callbacks.append(self._track_drag)
        self._layers = layers | {"prediction": prediction, "prompts": prompts}
        self._sample = sample
        # The camera reads mouse_pan when a layer becomes active.
        viewer.layers.selection.active = None
        self.select_tool("prompts")
        viewer.reset_view()

    def _track_drag(self, layer: Any, event: Any) -> Iterator[None]:
        assert self._sample is not None
        if not layer.mouse_pan and "Alt" not in event.modifiers:  # napari pans, or zooms to a box
            size = np.array(self._sample.image.shape[:2])
            start = end = np.array(layer.world_to_data(event.position))
            screen_start = np.array(event.pos)
            is_right_button = event.button == _RIGHT_BUTTON
            modifiers = frozenset(key.name for key in event.modifiers)
            is_drag = False
            yield
            while event.type == "mouse_move":
                end = np.array(layer.world_to_data(event.position))
                is_drag = bool(np.abs(event.pos - screen_start).max() >= _MIN_DRAG_DISTANCE)
                corners = np.array([start, (start[0], end[1]), end, (end[0], start[1])])
                layer.data = np.stack([corners, np.roll(corners, -1, axis=0) - corners], axis=1)
                yield
            layer.data = _NO_VECTORS
            low, high = np.clip(np.sort([start, end], axis=0) + 0.5, 0, size)
            box = [*low[::-1].tolist(), *high[::-1].tolist()] if is_drag else None
            is_in_image = high > low if is_drag else (low > 0) & (low < size)
            if is_in_image.all():
                row, column = np.clip(start, 0, size - 1).tolist()
                self._handle_gesture(Gesture((column, row), box, is_right_button, modifiers))
