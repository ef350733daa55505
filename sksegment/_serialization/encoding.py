"""Models as JSON plus named tensors. Decoding builds nothing but the classes listed here."""

import inspect
import os
from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn import config_context, model_selection
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.pipeline import Pipeline
from sklearn.svm import LinearSVC
from torch import Tensor, nn

import sksegment
from sksegment import transforms
from sksegment._base.estimator import BaseImageEstimator
from sksegment._base.state import build_network, is_fitted_attribute
from sksegment._devices.config import CPU
from sksegment._devices.memory_format import move_module
from sksegment._io.scaling import Scaling
from sksegment._serialization.initialization import SkipInitializationMode
from sksegment._serialization.migrations import migrate_model
from sksegment._serialization.shape_check import InconsistentModelError, check_stored_shapes
from sksegment._targets.schema import LabelSchema
from sksegment._tasks.ensemble.estimator import EnsembleSegmenter
from sksegment._tasks.ensemble.fitting import assemble_network
from sksegment._utils.json_values import Json, OversizedItemError, ValueDecoder, ValueEncoder
from sksegment._utils.params import InvalidParameterError, check_params
from sksegment._utils.serialization_tags import get_serialization_tag

#: Dataclasses of plain values, which fitted attributes may hold.
_RECORD_TYPES = {get_serialization_tag(record): record for record in (Scaling, LabelSchema)}
_CLASSIFIER_TYPES = {
    cls.__name__: cls for cls in (LinearSVC, LogisticRegression, RidgeClassifier, SGDClassifier)
}
_SPLITTER_TYPES = {
    name: cls
    for name, cls in vars(model_selection).items()
    if isinstance(cls, type) and hasattr(cls, "get_n_splits")
}
#: These monitor one run, and are not part of the model.
_EXCLUDED_PARAMETERS = ("callbacks",)
#: The methods for which a ``set_<method>_request`` call is stored.
_ROUTED_METHODS = ("fit", "score", "predict", "predict_proba", "transform", "inverse_transform")
#: Longer arrays of floats are stored as tensors, which are five times smaller than their text.
_MAX_INLINE_ARRAY_SIZE = 256


def _find_class(name: str) -> type[BaseEstimator] | None:
    """Return the public estimator or transform class of this name."""
    for package in (sksegment, transforms):
        if name in package.__all__ and isinstance(candidate := getattr(package, name), type):
            return candidate
    return None


def _is_unfitted_classifier(value: object) -> bool:
    """Return whether `value` is one of scikit-learn's linear classifiers, given as a parameter."""
    return type(value) in _CLASSIFIER_TYPES.values() and not any(
        map(is_fitted_attribute, vars(value))
    )


def _get_changed_params(estimator: BaseEstimator, default: BaseEstimator) -> dict[str, object]:
    """Return only the non-default values, because a later scikit-learn may drop a parameter."""
    defaults = default.get_params(deep=False)
    params = estimator.get_params(deep=False)
    return {name: value for name, value in params.items() if repr(value) != repr(defaults[name])}


def _get_metadata_requests(model: BaseEstimator) -> dict[str, dict[str, bool | str]]:
    """Return the arguments of each ``set_<method>_request`` call on `model`, by method."""
    routing = BaseEstimator.get_metadata_routing(model)
    requests_by_method = {}
    for method in _ROUTED_METHODS:
        items = getattr(routing, method).requests.items()
        if requests := {name: alias for name, alias in items if alias is not None}:
            requests_by_method[method] = requests
    return requests_by_method


class ModelEncoder(ValueEncoder):
    """Converts values to JSON, and collects their `tensors` under their dotted paths."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def _encode_array(self, array: np.ndarray, path: str) -> Json:
        if array.dtype.kind == "f" and array.size > _MAX_INLINE_ARRAY_SIZE:
            self.tensors[path] = torch.tensor(np.ascontiguousarray(array))
            return {"type": "tensor", "name": path}
        return super()._encode_array(array, path)

    def _encode_object(self, value: Any, path: str) -> Json:
        match value:
            case os.PathLike() | torch.device():
                return str(value)
            case np.random.RandomState():
                return {"type": "RandomState", "state": self.encode(value.get_state(), path)}
            case pd.DataFrame():
                columns = ((name, value[name].to_numpy()) for name in value)
                return {"type": "table", "columns": self._encode_named(columns, path)}
        cls = type(value)
        if cls is Pipeline:
            steps = self._encode_named(value.steps, path)
            entry: Json = {"type": "Pipeline", "steps": list(map(list, steps.items()))}
            if "transform_input" in _get_changed_params(value, Pipeline([])):
                entry["transform_input"] = self.encode(value.transform_input, path)
            return entry
        if cls is FrozenEstimator:
            estimator = self.encode(value.estimator, f"{path}.estimator")
            return {"type": "FrozenEstimator", "estimator": estimator}
        if hasattr(value, "best_estimator_"):
            return self.encode(value.best_estimator_, path)
        if cls in _RECORD_TYPES.values():
            items = ((field.name, getattr(value, field.name)) for field in fields(value))
            return {"type": get_serialization_tag(cls), "fields": self._encode_named(items, path)}
        if _is_unfitted_classifier(value):
            params = self._encode_named(_get_changed_params(value, cls()).items(), path)
            return {"type": "classifier", "name": cls.__name__, "params": params}
        if cls in _SPLITTER_TYPES.values():
            # A repeated splitter keeps the arguments of its inner splitter in `cvargs`.
            values = vars(value) | getattr(value, "cvargs", {})
            items = ((name, values[name]) for name in inspect.signature(cls).parameters)
            params = self._encode_named(items, path)
            return {"type": "splitter", "name": cls.__name__, "params": params}
        if _find_class(cls.__name__) is not cls:
            raise _make_unstorable_error(value, path)
        return self._encode_estimator(value, path)

    def _encode_estimator(self, model: BaseEstimator, path: str) -> Json:
        params = [
            item
            for item in model.get_params(deep=False).items()
            if item[0] not in _EXCLUDED_PARAMETERS
        ]
        entry: Json = {"type": type(model).__name__, "params": self._encode_named(params, path)}
        check_params(model)  # or the file could not be loaded
        if requests := _get_metadata_requests(model):
            entry["requests"] = requests
        fitted = {name: value for name, value in vars(model).items() if is_fitted_attribute(name)}
        if isinstance(model, EnsembleSegmenter):  # `estimators_` has the same weights
            fitted.pop("module_", None)
        if isinstance(model, BaseImageEstimator) and fitted.pop("module_", None) is not None:
            _check_no_embedded_estimator(model.module_, f"{path}.module_")
            entry["weights"] = f"{path}/"
            for name, tensor in model.module_.state_dict().items():
                self.tensors[f"{path}/{name}"] = tensor
        if fitted:
            entry["fitted"] = self._encode_named(fitted.items(), path)
        return entry


def _check_no_embedded_estimator(network: nn.Module, path: str) -> None:
    """Raise if a layer holds a scikit-learn estimator, which the state dict would omit."""
    for layer_path, layer in network.named_modules(prefix=path):
        for name, value in vars(layer).items():
            if isinstance(value, BaseEstimator):
                raise _make_unstorable_error(value, f"{layer_path}.{name}")


def _make_unstorable_error(value: object, path: str) -> InvalidParameterError:
    description = f"an instance of {type(value).__name__}"
    if name := getattr(value, "__qualname__", None):
        description = f"the function or class {name!r}"
    return InvalidParameterError(
        f"{path} is {description}, and a model file holds no code. Save the model with "
        "joblib.dump, export it with export_onnx, or save it without that part."
    )


class ModelDecoder(ValueDecoder):
    """Builds values from the JSON and the tensors of a file of some format version."""

    def __init__(self, tensors: dict[str, Tensor], version: int) -> None:
        self._tensors = tensors
        self._version = version

    def _decode_object(self, entry: Json) -> Any:
        match entry["type"]:
            case "tensor":
                return self._tensors[entry["name"]].numpy()
            case "RandomState":
                generator = np.random.RandomState()
                generator.set_state(self.decode(entry["state"]))
                return generator
            case "table":
                return pd.DataFrame(self._decode_named(entry["columns"]))
            case "Pipeline":
                pipeline = Pipeline(list(self._decode_named(dict(entry["steps"])).items()))
                if "transform_input" in entry:
                    pipeline.transform_input = self.decode(entry["transform_input"])
                return pipeline
            case "FrozenEstimator":
                return FrozenEstimator(self.decode(entry["estimator"]))
            case "classifier":
                return _CLASSIFIER_TYPES[entry["name"]](**self._decode_named(entry["params"]))
            case "splitter":
                return _SPLITTER_TYPES[entry["name"]](**self._decode_named(entry["params"]))
            case tag if tag in _RECORD_TYPES:
                return _RECORD_TYPES[tag](**self._decode_named(entry["fields"]))
        return self._decode_estimator(entry)

    def _decode_array(self, entry: Json) -> np.ndarray:
        try:
            return super()._decode_array(entry)
        except OversizedItemError as error:
            raise InconsistentModelError(*error.args) from None

    def _decode_estimator(self, entry: Json) -> BaseEstimator:
        cls = _find_class(entry["type"])
        if cls is None:
            raise KeyError(entry["type"])
        model = cls(**self._decode_named(entry["params"]))
        with config_context(enable_metadata_routing=True):
            for method, requests in entry.get("requests", {}).items():
                getattr(model, f"set_{method}_request")(**requests)
        fitted = self._decode_named(entry.get("fitted", {}))
        vars(model).update(
            {name: value for name, value in fitted.items() if is_fitted_attribute(name)}
        )
        if isinstance(model, BaseImageEstimator) and "weights" in entry:
            self._restore_network(model, entry["weights"])
            migrate_model(model, self._version)
        if isinstance(model, EnsembleSegmenter) and fitted:
            model.module_ = assemble_network(model)
        return model

    def _restore_network(self, model: BaseImageEstimator, prefix: str) -> None:
        check_params(model)
        weights = {
            name.removeprefix(prefix): tensor
            for name, tensor in self._tensors.items()
            if name.startswith(prefix)
        }
        check_stored_shapes(model, weights)
        with SkipInitializationMode():
            network = build_network(model)
        with torch.inference_mode(False):
            move_module(network, CPU.device)
            network.load_state_dict(weights)
        model.module_ = network.eval()
