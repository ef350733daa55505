"""A segmenter's `predict` as a traceable module."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sksegment._base.estimator import BaseImageEstimator
from sksegment._base.export import ExportModule
from sksegment._base.state import load_preprocessor
from sksegment._data.transform import Transform
from sksegment._io.volumes.grid import AxisPermutation
from sksegment._postprocessing.masks import MaskPostprocessor
from sksegment._postprocessing.multilabel import MultilabelPostprocessor
from sksegment._utils.params import InvalidParameterError


class SegmenterExportModule(ExportModule):
    """Like `predict` for arrays, it takes and returns volumes with the training files' axes."""

    def __init__(
        self,
        estimator: BaseImageEstimator,
        transforms: Sequence[Transform],
        postprocessor: MaskPostprocessor,
    ) -> None:
        if estimator.architecture_.get("head") == "classifier":
            raise InvalidParameterError(
                'A scikit-learn classifier cannot be exported. Use head="linear" or "conv".'
            )
        space = load_preprocessor(estimator).space
        super().__init__(estimator, transforms)
        self.postprocessor = postprocessor
        self.permutation = None if space is None else space.get_permutation()
        self.omitted_steps += [name for name in ("tta", "min_size") if getattr(postprocessor, name)]
        if space is not None and space.default_spacing not in (None, space.spacing):
            self.omitted_steps.append("spacing")

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if self.permutation is not None:
            images = _permute_axes(images.to(torch.float32), self.permutation)
        logits = self.compute_pixel_logits(images)
        logits = self.postprocessor.adjust_logits(
            logits, (0,) * self.spatial_axes, logits.shape[2:]
        )
        probabilities = self.postprocessor.compute_probabilities(logits)
        if isinstance(self.postprocessor, MultilabelPostprocessor):
            labels = self.postprocessor.select_classes(probabilities)
        else:
            labels = self.classes[self.postprocessor.apply_threshold(logits).argmax(1)]
        if self.permutation is None:
            return labels, probabilities
        inverse = self.permutation.inverse
        return _permute_axes(labels, inverse), _permute_axes(probabilities, inverse)


def _permute_axes(batch: Tensor, permutation: AxisPermutation) -> Tensor:
    permuted = batch.permute(0, *(1 + axis for axis in permutation.axes), *range(4, batch.ndim))
    flipped_axes = [1 + axis for axis in range(3) if permutation.reversed[axis]]
    return permuted.flip(flipped_axes) if flipped_axes else permuted
