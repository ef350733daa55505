"""Everything that a prediction needs besides the network, as JSON.

A dataclass is stored field by field, so a new field needs no code here, and a file that lacks it
gets its default. A new dataclass needs an entry in `_MODULES_BY_TYPE`.
"""

import json
from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any

import numpy as np

from sksegment._data.transform import Transform
from sksegment._data.transform_encoding import decode_transform, encode_transform
from sksegment._inference.interfaces import Postprocessor
from sksegment._preprocessing.preprocessor import Preprocessor
from sksegment._targets.categories import attach_category_ids, get_category_ids
from sksegment._utils.json_values import Json, ValueDecoder, ValueEncoder
from sksegment._utils.params import InvalidParameterError

#: The only types that a file can name. Each module is imported when a file needs it.
_MODULES_BY_TYPE = {
    "AnomalyPostprocessor": "_postprocessing.anomalies",
    "BandSchema": "_preprocessing.bands",
    "BoxPostprocessor": "_postprocessing.boxes",
    "Candidates": "_postprocessing.boxes",
    "ClassPostprocessor": "_postprocessing.classes",
    "Detections": "_postprocessing.boxes",
    "DetectorFraming": "_prediction.detection.framing",
    "FixedAreaFraming": "_preprocessing.framing",
    "FixedSizeFraming": "_preprocessing.framing",
    "FlowFieldPostprocessor": "_postprocessing.instances",
    "Framing": "_preprocessing.framing",
    "GroupingConfig": "_postprocessing.grouping",
    "InputPolicy": "_preprocessing.preprocessor",
    "LabelSchema": "_targets.schema",
    "MaskPostprocessor": "_postprocessing.masks",
    "ModelSettings": "runtime._settings",
    "MultilabelPostprocessor": "_postprocessing.multilabel",
    "Preprocessor": "_preprocessing.preprocessor",
    "RowReshaper": "_prediction.classes",
    "Scaling": "_io.scaling",
    "TileLimits": "_postprocessing.boxes",
    "TrainingScale": "_prediction.detection.scale",
    "VoxelSpace": "_preprocessing.alignment",
}


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    #: The version of sksegment that wrote the file.
    release: str
    #: A key of `MODEL_TYPES`.
    model_type: str
    #: The prediction parameters at the time of the export.
    params: dict[str, Any]
    #: Fitted attributes, by their names.
    attributes: dict[str, Any]
    #: Its `fixed_transforms` start with the steps of the exported Pipeline.
    preprocessor: Preprocessor
    postprocessor: Postprocessor[Any, Any]
    #: The name of the network's named tuple of outputs, or None if it returns one array.
    output_type: str | None
    bytes_per_pixel: int


def import_stored_type(name: str) -> type:
    """Return the class `name`. Raise KeyError unless it is one that files may name."""
    return getattr(import_module(f"sksegment.{_MODULES_BY_TYPE[name]}"), name)


class _SettingsEncoder(ValueEncoder):
    def _encode_array(self, array: np.ndarray, path: str) -> Json:
        entry = super()._encode_array(array, path)
        if category_ids := get_category_ids(array):
            entry["category_ids"] = self.encode(category_ids, path)
        return entry

    def _encode_object(self, value: Any, path: str) -> Json:
        if isinstance(value, Transform):
            return {"type": "transform", "value": encode_transform(value)}
        name = type(value).__name__
        if name not in _MODULES_BY_TYPE or import_stored_type(name) is not type(value):
            raise InvalidParameterError(
                f"{path} is an instance of {name}, which an ONNX file cannot hold."
            )
        items = (
            (field.name, item)
            for field in fields(value)  # type: ignore[arg-type]
            # A function cannot be stored, but a field gets its default again on loading.
            if not (callable(item := getattr(value, field.name)) and item is field.default)
        )
        return {"type": name, "fields": self._encode_named(items, path)}


class _SettingsDecoder(ValueDecoder):
    def _decode_array(self, entry: Json) -> np.ndarray:
        category_ids = self.decode(entry.get("category_ids"))
        return attach_category_ids(super()._decode_array(entry), category_ids)

    def _decode_object(self, entry: Json) -> Any:
        if entry["type"] == "transform":
            return decode_transform(entry["value"])
        return import_stored_type(entry["type"])(**self._decode_named(entry["fields"]))


def encode_settings(settings: object) -> str:
    """Return the JSON of `ModelSettings`, or of any of the values that those can hold."""
    return json.dumps(_SettingsEncoder().encode(settings, "model"), allow_nan=False)


def decode_settings(text: str) -> ModelSettings:
    return _SettingsDecoder().decode(json.loads(text))
