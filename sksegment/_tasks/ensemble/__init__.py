"""An ensemble of the models of a cross-validation."""

from sksegment._tasks.ensemble.estimator import EnsembleSegmenter

__all__ = ["EnsembleSegmenter"]
