"""The torch backend, which predicts with an optimized copy of a network."""

import copy
import weakref
from collections import defaultdict
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sksegment._data.batch import as_tensor, to_device
from sksegment._devices.config import DeviceConfig, is_out_of_memory, suspend_autocast
from sksegment._devices.cuda_stream import CUDASideStream
from sksegment._devices.memory_format import move_module
from sksegment._models.fusion import fuse_conv_bn
from sksegment._models.layers import Network, list_module_attributes
from sksegment._utils.types import Size

# A CPU is fastest while a batch's feature maps stay near its cache, and a GPU when it is full.
_BATCH_BYTES = {"cpu": 100 << 20, "mps": 500 << 20, "cuda": 2000 << 20}
#: A large GPU needs larger batches to hide the time in which the host launches their kernels.
_CUDA_BATCH_MEMORY_FRACTION = 0.1
#: The first upload and the last download of a call overlap with nothing, so batches stay moderate.
_MAX_CUDA_BATCH_PIXELS = 1 << 23
#: Images this small are cheap in float32, where neither batching nor an export changes a result.
#: On a batch this small, an optimized copy gains less than it costs to validate that copy.
_SMALL_PIXEL_COUNT = 128 * 128
_CAST_LAYER_TYPES = (nn.Conv2d, nn.Conv3d, nn.Linear)


class _NetworkSnapshot:
    """The layers, settings and weights of a network at one time.

    Version counters would be cheaper, but miss changes through ``.data`` or NumPy.
    """

    def __init__(self, network: nn.Module) -> None:
        self._attributes = list_module_attributes(network)
        tensors = [value for value in self._attributes if isinstance(value, Tensor)]
        self._signatures = list(map(_get_signature, tensors))
        self._values = [values.detach().clone() for values in _pack_tensors(tensors)]

    def matches(self, network: nn.Module) -> bool:
        attributes = list_module_attributes(network)
        if list(map(id, attributes)) != list(map(id, self._attributes)):
            return False
        tensors = [value for value in attributes if isinstance(value, Tensor)]
        if list(map(_get_signature, tensors)) != self._signatures:
            return False
        return all(map(torch.equal, _pack_tensors(tensors), self._values))


def _get_signature(tensor: Tensor) -> tuple[torch.device, torch.dtype, torch.Size]:
    return tensor.device, tensor.dtype, tensor.shape


@torch.no_grad()
def _pack_tensors(tensors: list[Tensor]) -> list[Tensor]:
    """Concatenate the GPU tensors of each dtype, since every comparison synchronizes the device."""
    host_tensors = []
    groups = defaultdict(list)
    for tensor in tensors:
        if tensor.is_cpu:
            host_tensors.append(tensor)
        else:
            groups[tensor.device, tensor.dtype].append(tensor.flatten())
    return [*host_tensors, *map(torch.cat, groups.values())]


#: Copies of one network, by their device configuration and by whether they are optimized.
type _NetworkCopies = dict[tuple[DeviceConfig, bool], nn.Module]
_copy_cache: weakref.WeakKeyDictionary[nn.Module, tuple[_NetworkSnapshot, _NetworkCopies]]
_copy_cache = weakref.WeakKeyDictionary()


def _get_valid_copies(network: Network) -> _NetworkCopies:
    """Return the cached copies of `network`, which are dropped if it has changed."""
    snapshot, copies = _copy_cache.get(network, (None, {}))
    if snapshot is None or not snapshot.matches(network):
        copies = {}
        _copy_cache[network] = _NetworkSnapshot(network), copies
    return copies


def _optimize_network(network: Network, config: DeviceConfig, probe_size: Size) -> nn.Module:
    """Return a copy with batch norm fused, and weights in the compute dtype."""
    optimized = fuse_conv_bn(_copy_to_device(network, config.device), probe_size)
    move_module(optimized.requires_grad_(False), config.device)
    head_layers = {layer for head in optimized.get_head_modules() for layer in head.modules()}
    for layer in optimized.modules():
        if type(layer) in _CAST_LAYER_TYPES and layer not in head_layers:
            layer.to(config.dtype)
    return optimized


def _is_on_device(network: Network, device: torch.device) -> bool:
    current = network.mean.device
    return current.type == device.type and (current.index or 0) == (device.index or 0)


def _copy_to_device(network: Network, device: torch.device) -> Network:
    """Return `network` itself if it is on `device`, and otherwise a copy there."""
    if _is_on_device(network, device):
        return network
    moved = copy.deepcopy(network)
    move_module(moved, device)
    return moved


def copy_to_cpu[AnyNetwork: Network](network: AnyNetwork) -> AnyNetwork:
    return network if network.mean.is_cpu else copy.deepcopy(network).cpu()


def _choose_batch_pixels(network: Network, device: torch.device) -> int:
    batch_bytes = _BATCH_BYTES[device.type]
    if device.type != "cuda":
        return batch_bytes // network.bytes_per_pixel
    batch_bytes = max(batch_bytes, int(_CUDA_BATCH_MEMORY_FRACTION * _get_total_bytes(device)))
    return min(batch_bytes // network.bytes_per_pixel, _MAX_CUDA_BATCH_PIXELS)


@cache
def _get_total_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1]


class TorchBackend:
    """Runs a network on (n, *size, bands) pixels of any dtype. Outputs stay on the device."""

    is_out_of_memory = staticmethod(is_out_of_memory)

    def __init__(
        self, network: Network, config: DeviceConfig, *, probe_size: Size, auto_precision: bool
    ) -> None:
        """With `auto_precision`, small images are predicted in float32."""
        self._network = network
        self._config = config
        self._probe_size = probe_size
        self._auto_precision = auto_precision
        self._copies: _NetworkCopies | None = None
        self._is_training = network.training
        self.batch_pixels = _choose_batch_pixels(network, config.device)
        self.side_stream = CUDASideStream(config.device) if config.device.type == "cuda" else None

    @suspend_autocast()
    def __call__(self, pixels: np.ndarray, /) -> Any:
        images = as_tensor(pixels)
        config = self._config
        if self._auto_precision and images.shape[1:-1].numel() <= _SMALL_PIXEL_COUNT:
            config = replace(config, dtype=torch.float32)
        if images.dtype != torch.uint8:
            images = images.float()
        network = self._select_network(images.shape[:-1].numel(), config)
        if self.side_stream is None:
            images = to_device(images, config.device)
        else:
            images = self.side_stream.upload(images)
        training_layers = [layer for layer in network.modules() if layer.training]
        try:
            for layer in training_layers:
                layer.training = False
            with torch.no_grad(), config.autocast(), config.disable_tf32():
                return network(images.movedim(-1, 1))
        finally:
            for layer in training_layers:
                layer.training = True

    def _select_network(self, pixel_count: int, config: DeviceConfig) -> nn.Module:
        network = self._network
        # A network in training changes with every step, so a copy would be used only once.
        optimize = network.is_builtin and pixel_count > _SMALL_PIXEL_COUNT and not self._is_training
        if not optimize and _is_on_device(network, config.device):
            return network
        if self._copies is None:
            self._copies = _get_valid_copies(network)
        key = config, optimize
        if key not in self._copies and optimize:
            self._copies[key] = _optimize_network(network, config, self._probe_size)
        elif key not in self._copies:
            self._copies[key] = _copy_to_device(network, config.device)
        return self._copies[key]
