"""The digest by which the result writer recognizes a fitted estimator."""

import hashlib
import json
import os
import uuid
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.pipeline import Pipeline

from sksegment._base.state import is_fitted_attribute
from sksegment._data.transform import Transform
from sksegment._models.layers import Network
from sksegment._training.fingerprint import compute_fingerprint


def compute_estimator_digest(estimator: object, steps: Sequence[Transform]) -> str:
    """Return a digest of the weights, parameters and `steps`. Saving and loading preserve it."""
    content = json.dumps(_encode_value([estimator, steps]), sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()


def _encode_value(value: Any) -> object:
    """Return JSON that ignores what a model file does not store, such as NumPy's scalar types."""
    match value:
        case np.generic() | np.ndarray():
            return _encode_value(value.tolist())
        case None | int() | float() | str():
            return value
        case os.PathLike():
            return str(value)
        case list() | tuple():
            return list(map(_encode_value, value))
        case dict():
            return _encode_value(list(value.items()))
        case pd.DataFrame():  # the training history
            return None
        case Pipeline():
            return _encode_value(value.steps)
        case Network():
            return _encode_value(value.state_dict())
        case torch.Tensor():
            data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
            return hashlib.sha256(data.numpy().data).hexdigest()
    if is_dataclass(value) and type(value).__module__.startswith("sksegment."):
        names = [field.name for field in fields(value) if field.metadata.get("role") != "runtime"]
        names += filter(is_fitted_attribute, vars(value))
        return type(value).__name__, {name: _encode_value(getattr(value, name)) for name in names}
    fingerprint = compute_fingerprint(value)  # the user's own code or objects
    # Two models that cannot be inspected completely must never have the same digest.
    return fingerprint.names[0] if fingerprint.is_complete else uuid.uuid4().hex
