"""Support for user-defined torch modules."""

import copy
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

#: A network, or a function of (n_channels, n_classes) that builds one.
ModuleLike = nn.Module | Callable[[int, int], nn.Module]

#: The number of float32 values in the widest CPU vector register.
_SIMD_WIDTH = 16


def copy_user_module(source: ModuleLike, band_count: int, class_count: int) -> nn.Module:
    """Return a module to train that shares no weights with `source`, a module or a factory."""
    module = source if isinstance(source, nn.Module) else source(band_count, class_count)
    if not isinstance(module, nn.Module):
        raise ValueError(f"A callable `module` must return a torch Module; got {module!r}.")
    module = copy.deepcopy(module)
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d) and _is_narrow_strided_projection(layer):
            layer.register_forward_pre_hook(partial(_subsample_input, layer.stride))
            layer.stride = (1, 1)
    return module


def _is_narrow_strided_projection(conv: nn.Conv2d) -> bool:
    """Detect a strided 1x1 convolution with few channels, as in a first residual shortcut.

    On channels-last input, the CPU backward kernel of such a layer overruns its buffer and crashes
    the process. Subsampling first computes the same values with another kernel.
    """
    is_projection = conv.kernel_size == (1, 1) and conv.padding == (0, 0)
    return is_projection and conv.stride != (1, 1) and conv.in_channels < _SIMD_WIDTH


# Checkpoint names hash this hook's bytecode and constants, so its body must not change.
def _subsample_input(
    stride: tuple[int, ...], conv: nn.Module, inputs: tuple[Tensor, ...]
) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]


def find_output_layers(module: nn.Module, class_count: int) -> list[nn.Module]:
    """Return the last layer with `class_count` outputs in a list, which is empty if none has."""
    for layer in reversed(list(module.modules())):
        if isinstance(layer, nn.Conv2d | nn.Linear) and len(layer.weight) == class_count:
            return [layer]
    return []


def extract_class_logits(
    output: object, class_count: int, axes: tuple[str, ...], multilabel: bool = False
) -> Tensor:
    """Return the (n, class_count, *axes) logits in `output`: a tensor, dict or tuple."""
    if isinstance(output, dict):
        output = output.get("out", output.get("logits"))
    if isinstance(output, tuple | list):
        output = output[0]
    if isinstance(output, Tensor) and output.ndim == 2 + len(axes):
        if output.shape[1] == class_count:
            return output
        if (output.shape[1], class_count) == (1, 2) and not multilabel:  # class 0 gets logit 0
            return functional.pad(output, [0, 0] * len(axes) + [1, 0])
    actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
    expected = ", ".join(["n", str(class_count), *axes])
    raise ValueError(
        f"module must return logits of shape ({expected}) for {class_count} classes; got {actual}. "
        "To adapt it to the data, pass a function of (n_channels, n_classes) that builds it."
    )
