"""Conversion of a detection network's output for each tile to the boxes of whole images."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sksegment._inference.arrays import Array, to_numpy
from sksegment._inference.groups import ImageGroup
from sksegment._inference.interfaces import Backend, Merger, Postprocessor
from sksegment._inference.tiling import Tile, Tiling, choose_tiling
from sksegment._io.source import Window, get_window_size
from sksegment._targets.box_overlap import (
    find_box_overlaps,
    find_duplicates,
    group_by_image_and_label,
    suppress_duplicates,
)
from sksegment._targets.boxes import (
    Boxes,
    compute_centers,
    compute_coordinate_limits,
    concatenate_rows,
    has_area,
)
from sksegment._utils.types import Size

#: A cell votes on a peak's box if their IoU exceeds this.
VOTING_IOU = 0.7
#: The weight of a peak's own box, which keeps it defined if there is no voter.
PEAK_VOTE = 1e-6
#: Above these IoUs, two boxes are one object: the first within a class, the second across classes.
SAME_CLASS_IOU = 0.6
CROSS_CLASS_IOU = 0.7
#: Above this threshold, boxes are for counting. Otherwise they are a ranking for average
#: precision, in which an object keeps its second and third labels.
MAX_RANKING_THRESHOLD = 0.05
#: Votes are squared scores, so cells this many times below the threshold change nothing.
_VOTER_SCORE_RATIO = 30
#: Two tiles may disagree on an object's centre by this fraction of its size, so each keeps boxes
#: that far beyond its core. Of two such boxes above `_SEAM_IOU`, the higher score is kept.
_SEAM_MARGIN = 0.25
_SEAM_IOU = 0.4


class Detections(NamedTuple):
    """A fixed number of boxes for each image, by decreasing score. Padding has the score 0."""

    class_indices: Array
    boxes: Array
    scores: Array

    def decode_boxes(self, min_score: float) -> Boxes:
        """Return the boxes that reach `min_score`, with class indices as their labels."""
        class_indices, boxes, scores = map(to_numpy, self)
        is_kept = (scores > 0) & (scores >= min_score)
        columns = {"labels": class_indices[is_kept], "scores": scores[is_kept]}
        xyxy = boxes[is_kept].astype(np.float64)
        return Boxes(len(scores), np.nonzero(is_kept)[0], xyxy, columns)


class Candidates(NamedTuple):
    """The local maxima of a score map, and its best cells, which vote on the maxima's boxes."""

    class_indices: Array
    boxes: Array
    scores: Array
    voter_class_indices: Array
    voter_boxes: Array
    voter_scores: Array

    @property
    def peaks(self) -> Detections:
        return Detections(*self[:3])

    @property
    def voters(self) -> Detections:
        return Detections(*self[3:])

    def decode_boxes(self, min_score: float) -> Boxes:
        """Return the peaks that reach `min_score`, after box voting and duplicate suppression."""
        peaks = self.peaks.decode_boxes(min_score)
        voters = self.voters.decode_boxes(min_score / _VOTER_SCORE_RATIO)
        groups, voter_groups = group_by_image_and_label(peaks, voters)
        pairs = find_box_overlaps(
            peaks.xyxy, voters.xyxy, groups, voter_groups, iou_threshold=VOTING_IOU
        )
        votes = np.square(voters.scores[pairs.second])
        weighted_sums = PEAK_VOTE * peaks.xyxy
        np.add.at(weighted_sums, pairs.first, votes[:, None] * voters.xyxy[pairs.second])
        total_votes = PEAK_VOTE + np.bincount(pairs.first, votes, len(weighted_sums))
        xyxy = weighted_sums / total_votes[:, None]
        groups, _ = group_by_image_and_label(peaks, peaks)
        return replace(peaks, xyxy=xyxy).where(~find_duplicates(xyxy, groups, SAME_CLASS_IOU))


type DetectorOutput = Detections | Candidates


@dataclass(frozen=True)
class TileLimits:
    """The largest pixel count of a network's input, and the context on each side of a tile."""

    max_pixels: int
    context: int
    grid: Size


@dataclass(frozen=True, kw_only=True)
class BoxPostprocessor(Postprocessor[DetectorOutput, Boxes]):
    """A group's results are its boxes by decreasing score, with `classes` as their labels."""

    classes: np.ndarray
    #: With None, images are never tiled.
    tile_limits: TileLimits | None
    threshold: float
    max_detections: int | None
    #: Whether each image gets exactly its best box, regardless of `threshold`.
    single_object: bool
    #: Whether the network receives horizontally flipped images. The boxes are flipped back.
    flip: bool = False

    @property
    def min_score(self) -> float:
        return 0.0 if self.single_object else self.threshold

    @property
    def suppresses_across_classes(self) -> bool:
        return not self.single_object and self.threshold > MAX_RANKING_THRESHOLD

    def choose_tiling(self, group: ImageGroup) -> Tiling | None:
        limits = self.tile_limits
        if limits is None or math.prod(group.size) <= limits.max_pixels:
            return None
        context = (limits.context,) * 2
        return choose_tiling(group.size, limits.max_pixels, context=context, grid=limits.grid)

    def run_network(self, backend: Backend, pixels: np.ndarray) -> DetectorOutput:
        return backend(np.flip(pixels, 2) if self.flip else pixels)

    def create_merger(self, group: ImageGroup, tiling: Tiling | None) -> "_BoxMerger":
        return _BoxMerger(self, group)

    def to_predictions(self, results: Boxes) -> np.ndarray:
        return results.to_target()


def _window_to_box(window: Window) -> np.ndarray:
    rows, columns = window
    return np.array([columns.start, rows.start, columns.stop, rows.stop], np.float64)


class _BoxMerger(Merger[DetectorOutput, Boxes]):
    """An object belongs to the tile whose core has its centre, and whose context has all of it."""

    def __init__(self, postprocessor: BoxPostprocessor, group: ImageGroup) -> None:
        self._postprocessor = postprocessor
        self._group = group
        self._tile_boxes: list[Boxes] = []

    def add_tile(self, tile: Tile, output: DetectorOutput) -> None:
        boxes = output.decode_boxes(self._postprocessor.min_score)
        limits = compute_coordinate_limits(get_window_size(tile.window))
        xyxy = boxes.xyxy.clip(0, limits)
        if self._postprocessor.flip:
            xyxy[:, [0, 2]] = limits[0] - xyxy[:, [2, 0]]
        core = _window_to_box(tile.core) - np.tile(_window_to_box(tile.window)[:2], 2)
        margins = _SEAM_MARGIN * (xyxy[:, 2:] - xyxy[:, :2])
        centers = compute_centers(xyxy)
        is_in_core = ((centers >= core[:2] - margins) & (centers <= core[2:] + margins)).all(axis=1)
        boxes = replace(boxes, xyxy=self._to_image_coordinates(xyxy, tile.window))
        self._tile_boxes.append(boxes.where(is_in_core & has_area(xyxy)))

    def _to_image_coordinates(self, xyxy: np.ndarray, window: Window) -> np.ndarray:
        source_window, source_size = self._group.locate_window(window)
        zoom = compute_coordinate_limits(
            get_window_size(source_window)
        ) / compute_coordinate_limits(get_window_size(window))
        xyxy = xyxy * zoom + np.tile(_window_to_box(source_window)[:2], 2)
        limits = compute_coordinate_limits(self._group.output_size)
        return (xyxy * (limits / compute_coordinate_limits(source_size))).clip(0, limits)

    def finish(self) -> Boxes:
        postprocessor = self._postprocessor
        boxes = self._tile_boxes[0] if len(self._tile_boxes) == 1 else self._merge_tiles()
        if postprocessor.single_object:
            boxes = self._select_best_boxes(boxes)
        if postprocessor.suppresses_across_classes:
            boxes = boxes.where(~find_duplicates(boxes.xyxy, boxes.image, CROSS_CLASS_IOU))
        if postprocessor.max_detections is not None:
            boxes = boxes.where(boxes.indices_in_image < postprocessor.max_detections)
        columns = boxes.columns | {"labels": postprocessor.classes[boxes.labels]}
        return replace(boxes, columns=columns, single=postprocessor.single_object)

    def _merge_tiles(self) -> Boxes:
        boxes = concatenate_rows(self._tile_boxes)
        box_counts = [len(tile_boxes.image) for tile_boxes in self._tile_boxes]
        tile_indices = np.repeat(np.arange(len(box_counts)), box_counts)
        groups = boxes.image * len(self._postprocessor.classes) + boxes.labels
        pairs = find_box_overlaps(boxes.xyxy, boxes.xyxy, groups, groups, iou_threshold=_SEAM_IOU)
        seam_pairs = pairs.where(tile_indices[pairs.first] != tile_indices[pairs.second])
        return boxes.where(suppress_duplicates(seam_pairs, boxes.scores)).sort_by_score()

    def _select_best_boxes(self, boxes: Boxes) -> Boxes:
        """Return each image's best box, or the whole image if it has none."""
        best = boxes.where(boxes.indices_in_image == 0)
        count = len(boxes)
        xyxy = np.tile(
            compute_coordinate_limits(self._group.output_size) * [0.0, 0, 1, 1], (count, 1)
        )
        xyxy[best.image] = best.xyxy
        columns = {key: np.zeros(count, values.dtype) for key, values in best.columns.items()}
        for key, values in columns.items():
            values[best.image] = best.columns[key]
        return Boxes(count, np.arange(count), xyxy, columns)
