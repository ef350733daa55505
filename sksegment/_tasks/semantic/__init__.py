"""A class for every pixel."""

from sksegment._tasks.semantic.estimators import (
    FCNSegmenter,
    SegNetSegmenter,
    TorchSegmenter,
    UNetSegmenter,
)
from sksegment._tasks.semantic.features.estimator import FeatureSegmenter
from sksegment._tasks.semantic.self_training import SelfTrainingSegmenter

__all__ = [
    "FCNSegmenter",
    "FeatureSegmenter",
    "SegNetSegmenter",
    "SelfTrainingSegmenter",
    "TorchSegmenter",
    "UNetSegmenter",
]
