"""Prediction with exported models on ONNX Runtime, without torch or scikit-learn."""

from sksegment.runtime._models import RuntimeModel, load_model

__all__ = ["RuntimeModel", "load_model"]
