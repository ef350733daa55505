"""Plain Python and NumPy values as strict JSON. Subclasses add other types."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

#: The return type of `json.loads`.
Json = Any

#: NumPy pads every string to the declared length. This allows labels of 16,384 characters.
_MAX_ITEM_BYTES = 1 << 16


class OversizedItemError(ValueError):
    """An array's dtype would take far more memory than its text."""


class ValueEncoder:
    """Converts values to JSON. `path` is a value's dotted name, as in error messages."""

    def encode(self, value: object, path: str) -> Json:
        if isinstance(value, np.generic):
            value = value.item()
        match value:
            case float() if not math.isfinite(value):
                return {"type": "float", "value": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [self.encode(item, f"{path}.{i}") for i, item in enumerate(value)]
            case tuple():
                return {"type": "tuple", "items": self.encode(list(value), path)}
            case range():
                return list(value)
            case dict():
                return {"type": "dict", "items": self.encode(list(map(list, value.items())), path)}
            case np.ndarray():
                return self._encode_array(value, path)
        return self._encode_object(value, path)

    def _encode_named(self, items: Iterable[tuple[str, object]], path: str) -> dict[str, Json]:
        return {name: self.encode(item, f"{path}.{name}") for name, item in items}

    def _encode_array(self, array: np.ndarray, path: str) -> Json:
        items = self.encode(array.tolist(), path)
        return {"type": "array", "dtype": array.dtype.str, "items": items}

    def _encode_object(self, value: Any, path: str) -> Json:
        raise NotImplementedError


class ValueDecoder:
    """Inverts `ValueEncoder`."""

    def decode(self, entry: Json) -> Any:
        if isinstance(entry, list):
            return list(map(self.decode, entry))
        if not isinstance(entry, dict):
            return entry
        match entry["type"]:
            case "float":
                return float(entry["value"])
            case "tuple":
                return tuple(self.decode(entry["items"]))
            case "dict":
                return dict(self.decode(entry["items"]))
            case "array":
                return self._decode_array(entry)
        return self._decode_object(entry)

    def _decode_named(self, entries: dict[str, Json]) -> dict[str, Any]:
        return {name: self.decode(entry) for name, entry in entries.items()}

    def _decode_array(self, entry: Json) -> np.ndarray:
        dtype = np.dtype(entry["dtype"])
        if dtype.itemsize > _MAX_ITEM_BYTES:
            raise OversizedItemError(f"an array has {dtype.itemsize} bytes for each item")
        return np.array(self.decode(entry["items"]), dtype)

    def _decode_object(self, entry: Json) -> Any:
        raise NotImplementedError
