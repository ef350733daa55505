"""Deterministic transforms as JSON values, for files that are read without scikit-learn."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from sksegment._data.equalization import EqualizeHistogram
from sksegment._data.geometry import CenterCrop, Resize
from sksegment._data.intensity import RescaleIntensity
from sksegment._data.internal_transforms import ResizeLongestSide
from sksegment._data.transform import Transform
from sksegment._utils.params import InvalidParameterError, check_params

# Files store these names.
_TYPES: dict[str, Any] = {
    "CenterCrop": CenterCrop,
    "EqualizeHistogram": EqualizeHistogram,
    "RescaleIntensity": RescaleIntensity,
    "Resize": Resize,
    "ResizeLongestSide": ResizeLongestSide,
}


def encode_transform(transform: Transform) -> dict[str, Any]:
    """Return a deterministic `transform` as strict JSON values."""
    name = type(transform).__name__
    # A user's subclass may override what the transform does.
    if name not in _TYPES or not type(transform).__module__.startswith("sksegment."):
        raise InvalidParameterError(
            f"{transform!r} cannot be stored, because a file holds no code. Export the steps after "
            "it, as in export_onnx(pipe[1:], path), and apply it to the images yourself."
        )
    names = (field.name for field in fields(_TYPES[name]))
    params = {key: np.asarray(getattr(transform, key)).tolist() for key in names}
    entry: dict[str, Any] = {"type": name, "params": params}
    if isinstance(transform, RescaleIntensity) and transform.background_ is not None:
        # JSON has no infinity, so None means that the noise is unlimited.
        entry["background"] = [
            [level, None if math.isinf(noise) else noise] for level, noise in transform.background_
        ]
    return entry


def decode_transform(entry: Mapping[str, Any]) -> Transform:
    """Invert `encode_transform`. Raise ValueError if `entry` is invalid."""
    try:
        params = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in entry["params"].items()
        }
        transform = _TYPES[entry["type"]](**params)
        check_params(transform)
        if isinstance(transform, RescaleIntensity) and "background" in entry:
            transform.background_ = tuple(
                (float(level), math.inf if noise is None else float(noise))
                for level, noise in entry["background"]
            )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{entry!r:.200} is not a valid transform: {error!r:.200}") from error
    return transform
