"""Instance masks from boxes and points, with SAM 2."""

from sksegment._tasks.prompt.estimator import PromptSegmenter

__all__ = ["PromptSegmenter"]
