"""The choice of a segmenter from the labels, the time budget and the device."""

from sksegment._tasks.automatic.estimator import AutoSegmenter

__all__ = ["AutoSegmenter"]
