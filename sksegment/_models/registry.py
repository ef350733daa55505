"""The registry of networks, under the names that model files store."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from sksegment._io.scaling import Scaling
from sksegment._models.encoders import Encoder
from sksegment._models.layers import Network
from sksegment._models.user_modules import ModuleLike
from sksegment._utils.types import Pretrained

type TaskName = Literal["semantic", "instance", "detection", "classification", "anomaly"]
#: A network's name under "network", and its constructor's options as JSON values.
type Architecture = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A network's constructor and traits. Traits that depend on its options are on `Network`."""

    #: Takes the band count, the class count, the `config_arguments` and the architecture's options.
    constructor: Callable[..., Network]
    #: The fields of `ModelConfig` that the constructor takes as keyword arguments.
    config_arguments: tuple[str, ...] = ("pretrained",)
    #: Options that are inferred from the data. A warm start keeps them, unless the user set them.
    inferred_options: tuple[str, ...] = ()
    #: Options that change no weight's shape, and so may change in a warm start.
    mutable_options: tuple[str, ...] = ("frozen",)
    #: Whether the network may accept only inputs of its training size.
    needs_training_size: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    task: TaskName
    architecture: Architecture
    scaling: Scaling
    n_classes: int
    pretrained: Pretrained = False
    #: The user's own network, for the architectures that wrap one.
    module: ModuleLike | None = None


_MODEL_SPECS: dict[tuple[TaskName, str], ModelSpec] = {}


def register_models(task: TaskName, specs: dict[str, ModelSpec]) -> None:
    _MODEL_SPECS.update({(task, name): spec for name, spec in specs.items()})


def get_model_spec(task: TaskName, architecture: Architecture) -> ModelSpec:
    return _MODEL_SPECS[task, architecture["network"]]


def create_model(config: ModelConfig) -> Network:
    """Build a network that standardizes its input by `config.scaling`."""
    spec = get_model_spec(config.task, config.architecture)
    options = {name: value for name, value in config.architecture.items() if name != "network"}
    options |= {name: getattr(config, name) for name in spec.config_arguments}
    network = spec.constructor(len(config.scaling.mean), config.n_classes, **options)
    network.mean.view(-1).copy_(torch.from_numpy(config.scaling.mean))
    network.std.view(-1).copy_(torch.from_numpy(config.scaling.std))
    for encoder in network.get_encoder_modules():
        if isinstance(encoder, Encoder):
            encoder.set_input_scale(config.scaling, bool(config.pretrained))
    return network
