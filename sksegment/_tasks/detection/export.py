"""A detector's `predict` as a traceable module.

`BoxPostprocessor` compares only neighbouring boxes, in arrays whose lengths depend on the data. A
graph needs constant shapes, so it compares all pairs, and suppresses a box by zeroing its score.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sksegment._base.estimator import BaseImageEstimator
from sksegment._base.export import ExportModule
from sksegment._data.transform import Transform
from sksegment._postprocessing.boxes import (
    CROSS_CLASS_IOU,
    PEAK_VOTE,
    SAME_CLASS_IOU,
    VOTING_IOU,
    BoxPostprocessor,
    Candidates,
    Detections,
)
from sksegment._preprocessing.preprocessor import Preprocessor
from sksegment._tasks.detection.box_tensors import compute_iou, gather_boxes
from sksegment._tasks.detection.dense import VOTERS_PER_PEAK


class DetectorExportModule(ExportModule):
    output_names = ("labels", "boxes", "scores")

    def __init__(
        self,
        detector: BaseImageEstimator,
        transforms: Sequence[Transform],
        postprocessor: BoxPostprocessor,
    ) -> None:
        super().__init__(detector, transforms)
        self.postprocessor = postprocessor
        #: The rows for each image. Padding has the score 0.
        self.row_count = 1
        capacity = detector.architecture_.get("most")
        self.peak_count = max(capacity or 1, postprocessor.max_detections or 1)
        if capacity is not None and not postprocessor.single_object:
            self.row_count = postprocessor.max_detections or capacity

    def make_portable(self, preprocessor: Preprocessor) -> Preprocessor:
        """Remove the scale trial's backend, which a runtime model replaces with its own."""
        framing: Any = preprocessor.framing
        return replace(super().make_portable(preprocessor), framing=replace(framing, backend=None))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        postprocessor = self.postprocessor
        pixels = self.transform_whole_images(images)
        output = self.network(pixels)
        if isinstance(output, Candidates):
            peaks = _take_first_rows(output.peaks, self.peak_count)
            voters = _take_first_rows(output.voters, VOTERS_PER_PEAK * self.peak_count)
            output = _refine_peaks(peaks, voters)
        class_indices, boxes, scores = output
        limits = _get_coordinate_limits(images.shape[1:3])
        boxes = boxes * (limits / _get_coordinate_limits(pixels.shape[2:]))
        boxes = boxes.clamp_min(0).minimum(limits)
        if not postprocessor.single_object:
            scores = scores * (scores >= postprocessor.threshold)
        if postprocessor.suppresses_across_classes:
            is_same_object = compute_iou(boxes[:, :, None], boxes[:, None]) > CROSS_CLASS_IOU
            scores = _suppress_duplicates(scores, is_same_object & (scores > 0)[:, :, None])
        scores, order = scores.topk(self.row_count, dim=1)
        results = self.classes[class_indices.gather(1, order)], gather_boxes(boxes, order), scores
        if postprocessor.single_object:
            return tuple(result[:, 0] for result in results)
        return results


def _take_first_rows(detections: Detections, count: int) -> Detections:
    """Return exactly `count` rows of each image. The network's row count grows with the image."""
    padded = (functional.pad(array.movedim(1, -1), (0, count)) for array in detections)
    return Detections(*(array[..., torch.arange(count)].movedim(-1, 1) for array in padded))


def _get_coordinate_limits(size: Sequence[int]) -> Tensor:
    height, width = size
    return torch.tensor([width, height, width, height]).float()


def _refine_peaks(peaks: Detections, voters: Detections) -> Detections:
    """Apply box voting, and suppress duplicates within each class."""
    votes = _match_within_class(peaks, voters, VOTING_IOU).float() * voters.scores[:, None].square()
    weighted_sums = votes @ voters.boxes + PEAK_VOTE * peaks.boxes
    peaks = peaks._replace(boxes=weighted_sums / (votes.sum(2, keepdim=True) + PEAK_VOTE))
    is_same_object = _match_within_class(peaks, peaks, SAME_CLASS_IOU)
    return peaks._replace(scores=_suppress_duplicates(peaks.scores, is_same_object))


def _match_within_class(first: Detections, second: Detections, iou_threshold: float) -> Tensor:
    is_same_class = first.class_indices[:, :, None] == second.class_indices[:, None]
    iou = compute_iou(first.boxes[:, :, None], second.boxes[:, None])
    return (iou > iou_threshold) & is_same_class


def _suppress_duplicates(scores: Tensor, is_same_object: Tensor) -> Tensor:
    """Zero the score of each box that `is_same_object` pairs with an earlier one."""
    return scores * (1 - is_same_object.float().triu(1).amax(1))
