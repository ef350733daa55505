"""Validation of a stored architecture against the stored weights, without allocating it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sksegment._base.estimator import BaseImageEstimator
from sksegment._base.state import build_network, copy_unfitted
from sksegment._models.input_scale import is_input_scale_key
from sksegment._serialization.initialization import SkipInitializationMode
from sksegment._utils.params import InvalidParameterError, check_params

#: Options that cost time or memory before any weight's shape can contradict them. They have the
#: limits of the parameters with these names.
_BOUNDED_OPTIONS = ("depth", "token_size")


class InconsistentModelError(ValueError):
    """The entries of a model file contradict each other."""


def check_stored_shapes(model: BaseImageEstimator, weights: Mapping[str, Tensor]) -> None:
    """Raise unless the network that `model` declares has exactly the shapes of `weights`."""
    _check_sizes(model, len(weights))
    with torch.device("meta"), SkipInitializationMode():
        network = build_network(model)
    expected_shapes = _get_shapes(network.state_dict())
    stored_shapes = _get_shapes(weights)
    for name in expected_shapes | stored_shapes:
        if expected_shapes.get(name) != stored_shapes.get(name):
            raise InconsistentModelError(
                f"the tensor {name!r} has shape {stored_shapes.get(name)}; expected "
                f"{expected_shapes.get(name)} for architecture_={model.architecture_} with "
                f"{model.n_bands_in_} band(s) and {len(model.classes_)} class(es)"
            )


def _get_shapes(weights: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    """An encoder's input scale is optional, so only loading checks it."""
    return {
        name: tuple(value.shape) for name, value in weights.items() if not is_input_scale_key(name)
    }


def _check_sizes(model: BaseImageEstimator, tensor_count: int) -> None:
    band_count = len(model.scaling_.mean)
    if model.n_bands_in_ != band_count:
        raise InconsistentModelError(
            f"n_bands_in_={model.n_bands_in_}, but scaling_ has {band_count} band(s)"
        )
    architecture = model.architecture_
    if tuple(architecture.get("size", model.input_size_)) != tuple(model.input_size_):
        raise InconsistentModelError(
            f"input_size_={model.input_size_}, but architecture_ has size={architecture['size']}"
        )
    # Layers take time and memory even on the meta device, and each block has a tensor.
    if (block_count := len(architecture.get("channels", ()))) > tensor_count:
        raise InconsistentModelError(
            f"architecture_ has {block_count} blocks, but there are only {tensor_count} tensors"
        )
    estimator = copy_unfitted(model)
    for key in architecture.keys() & _BOUNDED_OPTIONS:
        setattr(estimator, key, architecture[key])
    try:
        check_params(estimator)
    except InvalidParameterError as error:
        raise InconsistentModelError(f"in architecture_, {str(error).rstrip('.')}") from error
