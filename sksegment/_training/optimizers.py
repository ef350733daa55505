"""Assignment of parameters to optimizers, and learning rate schedules."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sksegment._models.encoders import Encoder
from sksegment._models.layers import Network
from sksegment._training.muon import Muon, is_muon_eligible


class OptimizerDefaults(NamedTuple):
    learning_rate: float
    #: The L2 penalty. None means that weight decay is decoupled and the task chooses it.
    l2_penalty: float | None


OPTIMIZER_DEFAULTS = {
    "muon": OptimizerDefaults(2e-3, None),
    "adamw": OptimizerDefaults(2e-3, None),
    "adam": OptimizerDefaults(1e-3, 0.0),
    "sgd": OptimizerDefaults(0.02, 5e-4),
}
SCHEDULES = ("linear", "cosine", "constant")

_WARMUP_FRACTION = 0.05  # early gradients differ too much from later ones for a high learning rate
_ADAM_BETA2 = 0.99  # the default of 0.999 averages over more steps than most fits have


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    optimizer: str
    learning_rate: float
    #: Whether the encoder is pretrained, and its learning rate multiplier if it is.
    pretrained: bool
    encoder_lr_multiplier: float
    #: Whether an encoder's own multipliers apply, such as a transformer's layer-wise decay.
    uses_layer_multipliers: bool = False
    momentum: float
    weight_decay: float
    schedule: str

    def compute_learning_rate(self, progress: float) -> float:
        """Return the learning rate at `progress`, the completed fraction of training."""
        if self.schedule == "constant":
            return self.learning_rate
        decay = min(1.0, max(0.0, 1 - progress) / (1 - _WARMUP_FRACTION))
        if self.schedule == "cosine":
            decay = math.sin(decay * math.pi / 2) ** 2
        return self.learning_rate * min(progress / _WARMUP_FRACTION, decay)

    def build_optimizers(self, network: Network, dtype: torch.dtype) -> list[Optimizer]:
        """Return optimizers whose parameter groups each have an "lr_multiplier".

        Checkpoints store state by index, so the order of optimizers and parameters must not change.
        """
        pretrained_modules = network.get_encoder_modules() if self.pretrained else []
        pretrained = set(nn.ModuleList(pretrained_modules).parameters())
        excluded = pretrained.union(nn.ModuleList(network.get_head_modules()).parameters())
        multipliers = dict.fromkeys(pretrained, self.encoder_lr_multiplier)
        for module in pretrained_modules:
            if self.uses_layer_multipliers and isinstance(module, Encoder):
                multipliers |= module.get_lr_multipliers()
        muon_weights = []
        weights_by_multiplier = defaultdict(list)
        for weight in network.parameters():
            if not weight.requires_grad:
                continue
            if self.optimizer == "muon" and weight not in excluded and is_muon_eligible(weight):
                muon_weights.append(weight)
            else:
                weights_by_multiplier[multipliers.get(weight, 1.0)].append(weight)

        optimizers: list[Optimizer] = []
        if muon_weights:
            # The range of float16 is too small for the Newton-Schulz iteration.
            muon_dtype = dtype if dtype == torch.bfloat16 else torch.float32
            group = _make_param_group(1.0, muon_weights)
            optimizers.append(Muon([group], self.momentum, self.weight_decay, muon_dtype))
        if weights_by_multiplier:
            groups = [_make_param_group(*item) for item in weights_by_multiplier.items()]
            build_optimizer = self._build_sgd if self.optimizer == "sgd" else self._build_adam
            optimizers.append(build_optimizer(groups))
        if not optimizers:
            raise ValueError("The network has no parameter with requires_grad=True to train.")
        return optimizers

    def _build_adam(self, groups: list[dict[str, Any]]) -> Optimizer:
        adam_class = torch.optim.Adam if self.optimizer == "adam" else torch.optim.AdamW
        betas = (self.momentum, _ADAM_BETA2)
        return adam_class(groups, lr=0.0, betas=betas, weight_decay=self.weight_decay, fused=True)

    def _build_sgd(self, groups: list[dict[str, Any]]) -> Optimizer:
        # Only the fused kernel reads the learning rate from the device.
        fused = isinstance(groups[0]["lr"], Tensor) or None
        sgd = torch.optim.SGD(
            groups, lr=0.0, momentum=self.momentum, weight_decay=self.weight_decay, fused=fused
        )
        if fused and self.momentum:  # the buffers stay uninitialized if the first step overflows
            for group in groups:
                for weight in group["params"]:
                    sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return sgd


def transfer_optimizer_state(sources: list[Optimizer], targets: list[Optimizer]) -> None:
    """Keep the momentum of each parameter that stays with the same type of optimizer."""
    states = {type(source): source.state for source in sources}
    for target in targets:
        if (state := states.get(type(target))) is None:
            continue
        for group in target.param_groups:
            target.state.update({key: state[key] for key in group["params"] if key in state})


def set_learning_rate(optimizer: Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(learning_rate * group["lr_multiplier"])
        else:
            group["lr"] = learning_rate * group["lr_multiplier"]


def step_optimizer(
    optimizer: Optimizer, scaler: torch.amp.GradScaler, device: torch.device
) -> None:
    # Adam requires this flag during graph capture, and warns if it is set at other times.
    for group in optimizer.param_groups:
        group["capturable"] = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    scaler.step(optimizer)


def _make_param_group(lr_multiplier: float, weights: list[nn.Parameter]) -> dict[str, Any]:
    # On CUDA the learning rate is a device tensor, so that a captured graph reads its updates.
    learning_rate = torch.zeros((), device=weights[0].device) if weights[0].is_cuda else 0.0
    return {"params": weights, "lr_multiplier": lr_multiplier, "lr": learning_rate}
