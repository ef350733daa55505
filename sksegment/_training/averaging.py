"""Averaging of a network's weights over the last part of training."""

import torch
from torch import Tensor, nn

#: Earlier weights are too far from the final ones for their mean to be a good model.
_START_PROGRESS = 0.7
#: In steps. Consecutive weights are nearly equal, so more frequent updates add nothing.
_UPDATE_INTERVAL = 4
_COUNT_KEY = "count"


class WeightAverager:
    """The running mean of the trainable parameters (stochastic weight averaging)."""

    def __init__(self, module: nn.Module) -> None:
        self._weights = {
            name: weight for name, weight in module.named_parameters() if weight.requires_grad
        }
        self._means: list[Tensor] = []
        self._count = 0

    @torch.no_grad()
    def update_means(self, step: int, progress: float) -> None:
        if progress < _START_PROGRESS or step % _UPDATE_INTERVAL:
            return
        self._count += 1
        weights: list[Tensor] = list(self._weights.values())
        if self._means:
            torch._foreach_lerp_(self._means, weights, 1 / self._count)
        else:
            self._means = [weight.clone() for weight in weights]

    @torch.no_grad()
    def apply_means(self) -> None:
        """Replace the module's weights with their means."""
        for weight, mean in zip(self._weights.values(), self._means):
            weight.copy_(mean)

    def get_state(self) -> dict[str, Tensor]:
        if not self._means:
            return {}
        return dict(zip(self._weights, self._means)) | {_COUNT_KEY: torch.tensor(self._count)}

    def load_state(self, state: dict[str, Tensor]) -> None:
        if state.keys() == {*self._weights, _COUNT_KEY}:
            self._count = int(state[_COUNT_KEY])
            self._means = [
                torch.empty_like(weight).copy_(state[name])
                for name, weight in self._weights.items()
            ]
