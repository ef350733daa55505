"""Conversion of flow fields, or of boxes with masks, to objects."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sksegment._inference.arrays import Array, to_numpy
from sksegment._inference.groups import ImageGroup
from sksegment._inference.interfaces import Merger, Postprocessor
from sksegment._inference.merging import OverlapMerger
from sksegment._inference.tiling import DEFAULT_CONTEXT, Tile, Tiling, choose_tiling
from sksegment._io.decoding import MAX_PIXELS, format_shape
from sksegment._io.sequence import to_object_array
from sksegment._postprocessing.grouping import (
    GroupingConfig,
    QuantizedField,
    activate_field,
    find_objects,
)
from sksegment._targets.image_instances import ImageInstances
from sksegment._targets.instances import make_instance_dict
from sksegment._utils.types import Size

#: The working memory of one tile, in addition to the field of the whole image.
_TILE_BYTES = 350 << 20
#: Context surrounds a volume's tile on six sides, and would otherwise be most of the work.
_VOLUME_TILE_BYTES = 800 << 20
#: The side of a tile with its context, after scaling, for a network with a limited object count.
MAX_WINDOW_SIDE = 640
#: Two tiles may each locate an object's centre just inside the other. Within this fraction of its
#: side, both keep the object, and the second is dropped as a duplicate.
_SEAM_MARGIN = 0.25
#: A mask is a duplicate if objects with higher scores leave less than this fraction of it.
_MIN_VISIBLE_FRACTION = 0.5


@dataclass(frozen=True, kw_only=True)
class LabelImagePostprocessor[Output](Postprocessor[Output, list[ImageInstances]]):
    """A group's results are the objects of each of its images, with labels from `classes`."""

    is_image_sized = True

    classes: np.ndarray
    #: The form of the training target, and so of predictions: "image", "instances" or "masks".
    target_form: str

    def to_predictions(self, results: list[ImageInstances]) -> np.ndarray:
        if self.target_form != "image":
            return to_object_array(
                make_instance_dict(objects, self.target_form) for objects in results
            )
        if len(results) == 1:
            return results[0].image[None]  # avoids a copy of a large image
        return np.stack([objects.image for objects in results])


@dataclass(frozen=True, kw_only=True)
class InstancePostprocessor[Output](LabelImagePostprocessor[Output]):
    """Finds the objects in the tiles of a trained network."""

    #: For images that the user's transforms scale by `training_zoom`, as they did in training.
    grouping: GroupingConfig
    training_zoom: float
    is_min_area_automatic: bool
    #: The factor by which the network resizes its input.
    scale: float
    grid: Size
    bytes_per_pixel: int
    #: The network's own limit on a tile's pixels, and the context that it needs, after `scale`.
    network_window_pixels: float = math.inf
    context: int = DEFAULT_CONTEXT
    tile_size: int | str

    @property
    @abstractmethod
    def max_window_pixels(self) -> float:
        """The largest automatic tile with its context, in pixels before `scale`."""

    def choose_tiling(self, group: ImageGroup) -> Tiling:
        if math.prod(group.output_size) > MAX_PIXELS:
            hint = "Split it with split_scene." if len(group.size) == 2 else "Crop the volume."
            raise ValueError(
                f"Sample {group.indices.start} is {format_shape(group.output_size)}, but objects "
                f"are found in images of up to {MAX_PIXELS:,} pixels. {hint}"
            )
        return choose_tiling(
            group.size,
            min(self.max_window_pixels, self.network_window_pixels / self.scale ** len(group.size)),
            context=(math.ceil(self.context / self.scale),) * len(group.size),
            grid=self.grid,
            tile_size=self.tile_size,
        )

    def resolve_grouping(self, group: ImageGroup) -> GroupingConfig:
        """Return `grouping` for `group`, which may be resampled unlike the training images."""
        axis_count = len(group.size)
        area_ratio = math.prod(group.output_size) / math.prod(group.size)
        factor = self.training_zoom * area_ratio ** (1 / axis_count)
        factors = np.full(axis_count, factor)
        if axis_count == 3:  # files often differ in their slice spacing alone
            factors = self.training_zoom * np.divide(group.output_size, group.size)
        resolution = (factors * self.grouping.resolution).tolist()
        grouping = replace(self.grouping, resolution=resolution)
        if self.is_min_area_automatic:
            return replace(grouping, min_area=grouping.min_area * factor**axis_count)
        return grouping


@dataclass(frozen=True, kw_only=True)
class FlowFieldPostprocessor(InstancePostprocessor[Array]):
    """Blends the tiles into one field for each image, so that grouping sees no seams."""

    @property
    def max_window_pixels(self) -> float:
        tile_bytes = _TILE_BYTES if len(self.grid) == 2 else _VOLUME_TILE_BYTES
        return tile_bytes / self.bytes_per_pixel

    def create_merger(self, group: ImageGroup, tiling: Tiling | None) -> "_FlowFieldMerger":
        assert tiling is not None
        return _FlowFieldMerger(self, group, tiling)


class _FlowFieldMerger(Merger[Array, list[ImageInstances]]):
    def __init__(
        self, postprocessor: FlowFieldPostprocessor, group: ImageGroup, tiling: Tiling
    ) -> None:
        self._classes = postprocessor.classes
        self._grouping = postprocessor.resolve_grouping(group)
        self._size = group.output_size
        self._permutation = group.permutation
        self._overlap_merger = OverlapMerger(group, tiling)
        self._fields: list[QuantizedField] = []

    def add_tile(self, tile: Tile, output: Array) -> None:
        if not self._fields:
            self._fields = [QuantizedField(self._size, output.shape[1]) for _ in output]
        for block in self._overlap_merger.add_tile(tile, output):
            for field, values in zip(self._fields, to_numpy(activate_field(block.logits))):
                field.write(block.window, values)

    def finish(self) -> list[ImageInstances]:
        results = [find_objects(field, self._grouping) for field in self._fields]
        self._fields.clear()
        return [
            replace(
                objects,
                image=self._restore_axes(objects.image),
                labels=self._classes[objects.labels],
            )
            for objects in results
        ]

    def _restore_axes(self, image: np.ndarray) -> np.ndarray:
        if self._permutation is None:
            return image
        return np.ascontiguousarray(self._permutation.inverse.apply(image))


class MaskedBoxes(NamedTuple):
    """A fixed number of rows for each image. Rows with the score 0 are padding."""

    class_indices: Array
    boxes: Array
    scores: Array
    #: Probabilities on a grid over each box, so that memory does not grow with the image size.
    masks: Array


@dataclass(frozen=True, kw_only=True)
class MaskedBoxPostprocessor(InstancePostprocessor[MaskedBoxes]):
    """Each tile keeps the objects centred in its core. They are pasted by decreasing score."""

    @property
    def max_window_pixels(self) -> float:
        return (MAX_WINDOW_SIDE / self.scale) ** 2

    def create_merger(self, group: ImageGroup, tiling: Tiling | None) -> "_MaskedBoxMerger":
        return _MaskedBoxMerger(self, group)


class _MaskedBoxMerger(Merger[MaskedBoxes, list[ImageInstances]]):
    def __init__(self, postprocessor: MaskedBoxPostprocessor, group: ImageGroup) -> None:
        self._classes = postprocessor.classes
        self._grouping = postprocessor.resolve_grouping(group)
        self._size = group.output_size
        self._output_scale = np.divide(group.output_size, group.size, dtype=np.float32)[::-1]
        #: For each image, the detections of each tile.
        self._detections: list[list[MaskedBoxes]] = [[] for _ in group.indices]

    def add_tile(self, tile: Tile, output: MaskedBoxes) -> None:
        origin = np.array([span.start for span in tile.window[::-1]], np.float32)
        core_start, core_stop = np.array([(span.start, span.stop) for span in tile.core[::-1]]).T
        for detections, *arrays in zip(self._detections, *map(to_numpy, output)):
            class_indices, boxes, scores, masks = arrays
            corners = boxes.reshape(-1, 2, 2) + origin
            centres = corners.mean(axis=1)
            margins = _SEAM_MARGIN * (corners[:, 1] - corners[:, 0])
            is_in_core = (centres + margins >= core_start) & (centres - margins < core_stop)
            is_confident = (scores > 0) & (scores >= self._grouping.score_threshold)
            rows = is_in_core.all(axis=1) & is_confident
            boxes = (corners[rows] * self._output_scale).reshape(-1, 4)
            detections.append(MaskedBoxes(class_indices[rows], boxes, scores[rows], masks[rows]))

    def finish(self) -> list[ImageInstances]:
        return [
            self._paste_masks(MaskedBoxes(*map(np.concatenate, zip(*detections))))
            for detections in self._detections
        ]

    def _paste_masks(self, detections: MaskedBoxes) -> ImageInstances:
        image = np.zeros(self._size, np.int32)
        min_area = max(1, self._grouping.min_area)
        rows = []
        for row in np.argsort(-detections.scores, stable=True):
            left, top, right, bottom = detections.boxes[row].tolist()
            probabilities = detections.masks[row, 0]
            y_span, y_weights = _map_mask_axis(top, bottom, len(probabilities), self._size[0])
            x_span, x_weights = _map_mask_axis(left, right, len(probabilities), self._size[1])
            mask = y_weights @ probabilities @ x_weights.T > 0.5
            region = image[y_span, x_span]
            is_visible = mask & (region == 0)
            if is_visible.sum() >= max(min_area, _MIN_VISIBLE_FRACTION * mask.sum()):
                rows.append(row)
                region[is_visible] = len(rows)
        labels = self._classes[detections.class_indices[rows]]
        return ImageInstances(image, np.arange(1, len(rows) + 1), labels, detections.scores[rows])


def _map_mask_axis(
    box_start: float, box_stop: float, mask_length: int, image_length: int
) -> tuple[slice, np.ndarray]:
    """Return the pixels that a box overlaps on one axis, and their linear interpolation weights.

    The weights are (pixels, `mask_length`), and treat the mask as 0 outside the box.
    """
    start = min(max(0, math.floor(box_start)), image_length - 1)
    stop = min(max(start + 1, math.ceil(box_stop)), image_length)
    centres = np.arange(start, stop, dtype=np.float32) + 0.5
    positions = (centres - box_start) * (mask_length / max(box_stop - box_start, 1e-3)) - 0.5
    distances = np.abs(positions[:, None] - np.arange(mask_length, dtype=np.float32))
    return slice(start, stop), np.maximum(1 - distances, 0)
