"""Anomalous pixels and images, learned from good images alone."""

from sksegment._tasks.anomaly.estimator import AnomalySegmenter

__all__ = ["AnomalySegmenter"]
