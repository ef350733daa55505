"""Construction of a network whose weights will be replaced, without initializing them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

#: Drawing random weights takes most of the time of building a network.
_RANDOM_FILLS = {
    *(Tensor.uniform_, Tensor.normal_),
    *(nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_),
}
#: The other steps of timm's truncated normal distribution. They are slow on the meta device.
_ELEMENTWISE_UPDATES = {Tensor.erfinv_, Tensor.mul_, Tensor.add_, Tensor.clamp_}


class SkipInitializationMode(TorchFunctionMode):
    """Fills with zeros where a constructor would draw weights, also on the meta device."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _RANDOM_FILLS:
            return nn.init.zeros_(args[0] if args else kwargs["tensor"])
        if func in _ELEMENTWISE_UPDATES and args[0].is_meta:
            return args[0]
        if func is torch.randint:  # a constructor reads its value as a seed
            kwargs |= {"device": "cpu"}
        return func(*args, **kwargs)
