"""A CUDA device that computes on the CPU, and needs no driver.

    python tests/simulated_gpu.py -m gpu     # or any other arguments of pytest

Python sees cuda:0, while torch's C++ sees the CPU, because autograd on a real CUDA tensor asks the
driver for its context. Like CUDA, it rejects mixed devices and `.numpy()`. It counts kernel
launches, host syncs and uploaded bytes. It does not test real kernels, NCCL or speed.

It patches torch for the whole process, and the device exists only in the thread that runs the
tests. In this process, the common tests count as marked "gpu".
"""

import sys
import threading
import traceback
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch.optim.optimizer import _foreach_supported_types
from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

aten = torch.ops.aten
CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
PACKAGE_DIRECTORY = Path(__file__).parents[1] / "sksegment"

_INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
#: These operators synchronize, because the host needs their result or its shape.
_SYNCING_OPERATORS = {
    *(aten._local_scalar_dense, aten.nonzero, aten.equal, aten.allclose),
    *(aten._unique2, aten.masked_select, aten.bincount),
}
_NO_KERNEL_OPERATORS = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten._unsafe_view,
}
_MATMUL_OPERATORS = {
    aten.convolution,
    aten.convolution_backward,
    aten.mm,
    aten.addmm,
    aten.bmm,
    aten.baddbmm,
}
# CUDA's autocast policy, from the lists in ATen/autocast_mode.h.
_AUTOCAST_LOWER = {
    *("conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d", "linear", "matmul"),
    *("__matmul__", "mm", "bmm", "baddbmm", "einsum", "scaled_dot_product_attention"),
}
_AUTOCAST_FLOAT32 = {
    *("exp", "log", "log2", "pow", "__pow__", "square", "rsqrt", "sum", "cumsum"),
    *("layer_norm", "group_norm", "rms_norm", "softmax", "log_softmax", "interpolate"),
    *("cross_entropy", "smooth_l1_loss", "binary_cross_entropy_with_logits", "nms", "roi_align"),
}


@dataclass
class DeviceProperties:
    """The reported device properties. A test may monkeypatch the fields of `SIMULATED_GPU`."""

    name: str = "Simulated GPU"
    capability: tuple[int, int] = (9, 0)
    kernels: tuple[str, ...] = ("sm_75", "sm_80", "sm_90")
    free_bytes: int = 78 << 30


@dataclass
class OperationCounts:
    #: Kernel launches by operator, and host syncs by cause and source line.
    launches: Counter = field(default_factory=Counter)
    host_syncs: Counter = field(default_factory=Counter)
    #: The host syncs outside any `torch.cuda.stream` context, which wait for the network.
    default_stream_syncs: Counter = field(default_factory=Counter)
    uploaded_bytes: int = 0
    #: The uploaded bytes that did not come from pinned memory.
    pageable_bytes: int = 0


SIMULATED_GPU = DeviceProperties()
_active_counts = []


@contextmanager
def count_operations():
    """Yield the `OperationCounts` of the device operations within the block."""
    _active_counts.append(OperationCounts())
    try:
        yield _active_counts[-1]
    finally:
        _active_counts.pop()


def is_simulated():
    return DeviceTensor in _foreach_supported_types


def requires_simulated_gpu(test):
    """Mark a test that reads counts or changes device properties, and skip it elsewhere."""
    is_missing = not is_simulated()
    return pytest.mark.gpu(pytest.mark.skipif(is_missing, reason="needs the simulated GPU")(test))


class _CallState(threading.local):
    #: Within a call on the device, a tensor that C++ creates on the CPU is a device tensor.
    depth = 0
    #: The number of enclosing `torch.cuda.stream` contexts.
    stream_depth = 0


_call_state = _CallState()


class DeviceTensor(torch.Tensor):
    device = CUDA
    is_cuda = True
    is_cpu = False

    def __new__(cls, host):
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=CPU
        )
        self.host = host
        return self

    def __repr__(self):
        return f"DeviceTensor({self.host})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy

    def numpy(self, *, force=False):
        if force:
            return self.cpu().numpy(force=True)
        raise TypeError("can't convert cuda:0 device type tensor to numpy.")

    def record_stream(self, stream):
        pass

    def tolist(self):
        return self.cpu().tolist()

    def cpu(self):
        return self.to(CPU)

    def to(self, *args, copy=False, **options):
        if args and isinstance(args[0], torch.Tensor):
            args = args[0].device, args[0].dtype
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **options)
        options = {"dtype": dtype or self.dtype, "memory_format": layout or torch.preserve_format}
        if device != CPU:
            return torch.Tensor.to(self, copy=copy, **options)
        _count_transfer(self, non_blocking)
        return self.host.to(copy=True, **options)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        _call_state.depth += 1
        try:
            with torch._C.DisableTorchFunctionSubclass():
                args, kwargs = _autocast_arguments(
                    getattr(func, "__name__", ""), (args, kwargs or {})
                )
                return func(*args, **kwargs)
        finally:
            _call_state.depth -= 1

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run_operator(func, args, kwargs or {})


def _map_tensors(tensor_type, function, tree):
    """Equivalent to torch's tree_map_only, which would dominate the simulation's run time."""
    if isinstance(tree, tensor_type):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)([_map_tensors(tensor_type, function, item) for item in tree])
    if type(tree) is dict:
        return {key: _map_tensors(tensor_type, function, item) for key, item in tree.items()}
    return tree


def _autocast_arguments(name, arguments):
    if not torch.is_autocast_enabled("cuda"):
        return arguments
    if name in _AUTOCAST_LOWER:
        dtype = torch.get_autocast_dtype("cuda")
    elif name in _AUTOCAST_FLOAT32:
        dtype = torch.float32
    else:
        return arguments
    return _map_tensors(
        DeviceTensor, lambda t: t.to(dtype) if t.is_floating_point() else t, arguments
    )


class SimulatedGraph:
    """Replays the captured operators on the same tensors, without any Python side effects."""

    #: The graph that is being captured.
    capturing = None

    def __init__(self):
        self.operations = []
        self.has_just_run = True  # capturing computes here, which counts as the first replay

    @contextmanager
    def capture(self, **options):
        SimulatedGraph.capturing = self
        try:
            yield
        finally:
            SimulatedGraph.capturing = None

    def add_operation(self, func, *tensors):
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if not (is_view or func.overloadpacket in _NO_KERNEL_OPERATORS):
            self.operations.append(
                (func, *_map_tensors(torch.Tensor, torch.Tensor.detach, tensors))
            )

    def reset(self):
        self.operations.clear()

    def replay(self):
        for counts in _active_counts:
            counts.launches["graph"] += 1
        for func, args, kwargs, outputs in () if self.has_just_run else self.operations:
            result = _compute_on_host(func, args, kwargs)
            for old, new in zip(_list_tensors(outputs), _list_tensors(result)):
                old.copy_(new)
        self.has_just_run = False


def _list_tensors(tree):
    tensors = []
    _map_tensors(torch.Tensor, tensors.append, tree)
    return tensors


def _count_host_sync(cause):
    if SimulatedGraph.capturing:
        raise RuntimeError(f"operation not permitted when stream is capturing: {cause}")
    for counts in _active_counts:
        frames = ((Path(f.f_code.co_filename), line) for f, line in traceback.walk_stack(None))
        locations = (
            f"{file.name}:{line}" for file, line in frames if PACKAGE_DIRECTORY in file.parents
        )
        description = f"{cause} in {next(locations, 'a test')}"
        counts.host_syncs[description] += 1
        if not _call_state.stream_depth:
            counts.default_stream_syncs[description] += 1


def _count_transfer(source, non_blocking):
    if SimulatedGraph.capturing:
        raise RuntimeError("a graph would copy from host memory that has since been reused")
    for counts in _active_counts if source.is_cpu else ():
        counts.uploaded_bytes += source.nbytes
        counts.pageable_bytes += 0 if source.is_pinned() else source.nbytes
    if not non_blocking:
        _count_host_sync("upload" if source.is_cpu else "download")


def _check_devices(func, args, tensors):
    """Raise the device and layout errors that CUDA raises, and count host syncs."""
    operator = func.overloadpacket
    indices = (
        [index for index in args[1] if index is not None] if operator in _INDEXING_OPERATORS else []
    )
    if operator in _SYNCING_OPERATORS or any(i.is_cpu or i.dtype == torch.bool for i in indices):
        _count_host_sync(operator.__name__)
    allowed = {id(index) for index in indices if args[0].is_cuda}
    on_host = [t for t in tensors if t.is_cpu and t.ndim and id(t) not in allowed]
    if on_host and any(tensor.is_cuda for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
    if operator in (aten._fused_adam_, aten._fused_adamw_) and not _have_equal_strides(args[:4]):
        raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same layout")


def _have_equal_strides(lists):
    def get_strides(tensor):
        return tuple(stride for stride, length in zip(tensor.stride(), tensor.shape) if length > 1)

    return all(len(set(map(get_strides, tensors))) == 1 for tensors in zip(*lists))


def _count_launches(func, args):
    operator = func.overloadpacket
    if func.is_view or operator in _NO_KERNEL_OPERATORS:
        return 0
    if operator.__name__.startswith("_foreach"):
        lists = [a for a in args if isinstance(a, list) and isinstance(a[0], torch.Tensor)]
        if not _have_equal_strides(lists):  # CUDA then launches one kernel per tensor
            return len(lists[0])
    return 1


def _compute_on_host(func, args, kwargs):
    """Accumulate 16-bit products in float32, as tensor cores do. Many CPUs are slow otherwise."""
    if func.overloadpacket not in _MATMUL_OPERATORS or args[0].dtype.itemsize != 2:
        return func(*args, **kwargs)
    if len({arg.dtype for arg in args if isinstance(arg, torch.Tensor)}) > 1:
        raise RuntimeError(f"Expected all tensors to have the same dtype, in {func}")
    result = func(*_map_tensors(torch.Tensor, torch.Tensor.float, args), **kwargs)
    return _map_tensors(torch.Tensor, lambda tensor: tensor.to(args[0].dtype), result)


def _run_operator(func, args, kwargs):
    operator = func.overloadpacket
    tensors = _list_tensors((args, kwargs))
    is_cuda_requested = kwargs.get("device") is not None and kwargs["device"].type == "cuda"
    is_created_in_device_call = (
        _call_state.depth and not tensors and operator is not aten.scalar_tensor
    )
    if not (
        is_cuda_requested
        or is_created_in_device_call
        or any(isinstance(t, DeviceTensor) for t in tensors)
    ):
        return func(*args, **kwargs)

    if operator is aten.copy_:
        if args[0].device != args[1].device and args[1].ndim:
            _count_transfer(args[1], len(args) > 2 and args[2])
    elif operator is aten._to_copy:
        if args[0].is_cpu and args[0].ndim:
            _count_transfer(args[0], kwargs.get("non_blocking"))
    else:
        _check_devices(func, args, tensors)
    for counts in _active_counts:
        counts.launches[operator.__name__] += _count_launches(func, args)

    host_args, host_kwargs = _map_tensors(DeviceTensor, lambda t: t.host, (args, kwargs))
    if "device" in host_kwargs:
        host_kwargs["device"] = CPU
    result = _compute_on_host(func, host_args, host_kwargs)
    if SimulatedGraph.capturing:
        SimulatedGraph.capturing.add_operation(func, host_args, host_kwargs, result)
    # An in-place operator must return the same tensor object that it received.
    inputs_by_id = {id(getattr(t, "host", t)): t for t in tensors if func._schema.is_mutable}
    result = _map_tensors(
        torch.Tensor,
        lambda t: inputs_by_id[id(t)] if id(t) in inputs_by_id else DeviceTensor(t),
        result,
    )
    if torch.Tag.inplace_view in func.tags:
        return return_and_correct_aliasing(func, args, kwargs, result)
    return result


class _DeviceMode(TorchDispatchMode):
    """Intercepts the calls that create a device tensor without a device tensor argument."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # Otherwise each access to a shape would pass through `DeviceTensor.__torch_function__`.
        with torch._C.DisableTorchFunctionSubclass():
            return _run_operator(func, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing here is compiled, and the guard against it is slow


def _pin_memory(tensor):
    pinned = tensor.clone()
    pinned.untyped_storage().is_simulated_pinned = True
    return pinned


@contextmanager
def _enter_stream(stream):
    _call_state.stream_depth += 1
    try:
        yield
    finally:
        _call_state.stream_depth -= 1


def _group_by_device(lists, with_indices=False):
    """Group tensors for optimizers by their Python device. C++ reports the CPU for all."""
    groups = _group_tensors_by_device_and_dtype(lists, with_indices)
    return {(lists[0][0].device, dtype): group for (_, dtype), group in groups.items()}


def install_simulated_gpu():
    """Patch torch permanently, and return the context in which the device exists."""
    roi_align = import_module("torchvision.ops.roi_align")  # before it could see the device
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.Tensor.pin_memory = _pin_memory
    torch.Tensor.is_pinned = lambda self: hasattr(self.untyped_storage(), "is_simulated_pinned")
    torch._C._cuda_endAllocateToPool = torch._C._cuda_releasePool = lambda index, pool: None
    generator = torch.Generator()
    stream = Mock()
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        synchronize=lambda device=None: _count_host_sync("synchronize"),
        get_arch_list=lambda: list(SIMULATED_GPU.kernels),
        get_device_name=lambda device=None: SIMULATED_GPU.name,
        get_device_capability=lambda device=None: SIMULATED_GPU.capability,
        is_bf16_supported=lambda *args, **kwargs: True,
        is_current_stream_capturing=lambda: SimulatedGraph.capturing is not None,
        CUDAGraph=SimulatedGraph,
        graph=SimulatedGraph.capture,
        graph_pool_handle=lambda: None,
        Stream=lambda device, priority=0: Mock(device=device),
        current_stream=lambda device=None: stream,
        stream=_enter_stream,
        device=nullcontext,
        mem_get_info=lambda device=None: (SIMULATED_GPU.free_bytes, SIMULATED_GPU.free_bytes),
        default_generators=(generator,),
        get_rng_state=lambda index: generator.get_state(),
        set_rng_state=lambda state, index: generator.set_state(state),
    )
    torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda self: None
    torch.optim.Optimizer._group_tensors_by_device_and_dtype = staticmethod(_group_by_device)
    # In deterministic mode torchvision would compile its RoIAlign, which needs a real GPU.
    roi_align.is_compile_supported = lambda device_type: False
    _foreach_supported_types.append(DeviceTensor)
    return _DeviceMode()


def pytest_itemcollected(item):
    needs_no_device = any(word in item.name for word in ("docstring", "parameters", "not_fitted"))
    if item.path.name == "test_common.py" and not needs_no_device:
        item.add_marker(pytest.mark.gpu)


def pytest_configure(config):
    device = install_simulated_gpu()
    device.__enter__()
    config.add_cleanup(lambda: device.__exit__(None, None, None))


if __name__ == "__main__":
    sys.exit(pytest.main(["-p", "simulated_gpu", *sys.argv[1:]]))
