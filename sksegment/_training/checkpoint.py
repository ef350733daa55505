"""Checkpoints: the state of a fit, in a file named by the hash of its data and parameters."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sksegment._devices.tensor_files import read_tensors, write_tensors
from sksegment._training.fingerprint import Fingerprint
from sksegment._training.muon import Muon
from sksegment._training.state import TrainerState
from sksegment._utils.paths import PathLike

_FORMAT_NAME = "sksegment checkpoint"
_FORMAT_VERSION = 1
_TRAINING_TO_WRITING_RATIO = 20  # limits writing to about 5% of the fit's duration
_MIN_MID_EPOCH_INTERVAL = 60  # seconds between writes that do not follow a new history row

StateDict = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class CheckpointData:
    state: TrainerState
    weights: StateDict
    best_weights: StateDict
    #: The state of the `WeightAverager`.
    averages: StateDict
    #: The result of `flatten_optimizer_state` for each optimizer.
    optimizers: list[StateDict]
    scaler: dict[str, Any]
    #: The names of the frozen parameters, which a callback may have changed. None in older files.
    frozen_names: list[str] | None


class Checkpoint:
    def __init__(self, directory: PathLike, fingerprint: Fingerprint) -> None:
        paths = [Path(directory, f"{name}.safetensors").expanduser() for name in fingerprint.names]
        self.path = next(filter(Path.exists, paths), paths[0])
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._has_unique_name = fingerprint.is_complete
        self._last_write_time = time.monotonic()
        self._write_seconds = 0.0

    def is_write_due(self, has_new_row: bool) -> bool:
        interval = _TRAINING_TO_WRITING_RATIO * self._write_seconds
        if not has_new_row:
            interval = max(interval, _MIN_MID_EPOCH_INTERVAL)
        return time.monotonic() - self._last_write_time >= interval

    def write(self, data: CheckpointData) -> None:
        start_time = time.monotonic()
        sections = {"module": data.weights, "best": data.best_weights, "averages": data.averages}
        sections |= {f"optimizer{index}": state for index, state in enumerate(data.optimizers)}
        content = {"state": asdict(data.state), "scaler": data.scaler, "frozen": data.frozen_names}
        write_tensors(
            self.path, _FORMAT_NAME, _flatten_keys(sections), content, version=_FORMAT_VERSION
        )
        self._last_write_time = time.monotonic()
        self._write_seconds = self._last_write_time - start_time

    def read(self) -> CheckpointData | None:
        """Return the data to resume from, or None if the fit must start from the beginning."""
        if not self.path.exists():
            return None
        tensors, content, _ = read_tensors(self.path, _FORMAT_NAME, max_version=_FORMAT_VERSION)
        state = TrainerState(**content["state"])
        if state.done and not self._has_unique_name:  # it may be the result of another fit
            return None
        sections = _unflatten_keys(tensors)
        return CheckpointData(
            state=state,
            weights=sections["module"],
            best_weights=sections["best"],
            averages=sections["averages"],
            optimizers=[sections["optimizer0"], sections["optimizer1"]],
            scaler=content["scaler"],
            frozen_names=content.get("frozen"),
        )


def flatten_optimizer_state(optimizer: Optimizer) -> StateDict:
    """Return the state of `optimizer` with keys of the form "parameter index/name"."""
    return _flatten_keys(optimizer.state_dict()["state"])


def load_optimizer_state(optimizer: Optimizer, flat_state: StateDict) -> None:
    """Load a result of `flatten_optimizer_state`, unless it belongs to other parameters."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    states = {int(index): state for index, state in _unflatten_keys(flat_state).items()}
    if not _is_compatible(states, weights, isinstance(optimizer, Muon)):
        return
    for index, state in states.items():
        for key, value in state.items():
            if value.shape == weights[index].shape:
                # Fused optimizers read their state in the memory format of the weight.
                state[key] = torch.empty_like(weights[index]).copy_(value)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": states})


def _is_compatible(states: dict[int, StateDict], weights: list[Tensor], is_muon: bool) -> bool:
    """Another release may have assigned the layers of a user's module to other optimizers."""
    if is_muon and len(states) != len(weights):
        return False
    for index, state in states.items():
        if index >= len(weights) or ("velocity" in state) != is_muon:
            return False
        if any(value.ndim and value.shape != weights[index].shape for value in state.values()):
            return False
    return True


def _flatten_keys(nested: Mapping[Any, StateDict]) -> StateDict:
    return {f"{prefix}/{key}": value for prefix in nested for key, value in nested[prefix].items()}


def _unflatten_keys(flat: StateDict) -> defaultdict[str, StateDict]:
    nested: defaultdict[str, StateDict] = defaultdict(dict)
    for path, value in flat.items():
        prefix, _, key = path.partition("/")
        nested[prefix][key] = value
    return nested
