"""The ONNX Runtime backend of the predictor."""

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from sksegment._utils.imports import make_missing_extra_error
from sksegment._utils.params import Constraint

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

DEVICE = Constraint(
    '"auto", "cpu", "cuda" or "cuda:<index>"',
    lambda value: isinstance(value, str) and bool(re.fullmatch(r"auto|cpu|cuda(:\d+)?", value)),
)

_CPU_PROVIDER = "CPUExecutionProvider"
_CUDA_PROVIDER = "CUDAExecutionProvider"
_DIRECTML_PROVIDER = "DmlExecutionProvider"
#: The providers that "auto" tries, in order, with the name of their device. TensorRT, MIGraphX and
#: Core ML compile the network for each input size, which takes longer than most predictions.
_DEVICE_NAMES = {_CUDA_PROVIDER: "cuda", _DIRECTML_PROVIDER: "directml", _CPU_PROVIDER: "cpu"}
#: TF32 would change the results, and an exhaustive search is repeated for each input size.
_CUDA_OPTIONS = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
# A CPU is fastest while a batch's feature maps stay near its cache, and a GPU when it is full.
_CPU_BATCH_BYTES = 100 << 20
_GPU_BATCH_BYTES = 2000 << 20
_OUT_OF_MEMORY = re.compile(r"failed to allocate|bad.alloc|out of memory|ALLOC_FAILED", re.I)


class OnnxBackend:
    """Runs a bare network on (n, *size, bands) pixels of any dtype, and returns NumPy arrays."""

    def __init__(
        self, session: "InferenceSession", output_type: type | None, bytes_per_pixel: int
    ) -> None:
        """`output_type` is the named tuple of a network with several outputs."""
        self._session = session
        self._input_name = session.get_inputs()[0].name
        self._output_type = output_type
        self.device = _DEVICE_NAMES[session.get_providers()[0]]
        batch_bytes = _CPU_BATCH_BYTES if self.device == "cpu" else _GPU_BATCH_BYTES
        self.batch_pixels = batch_bytes // bytes_per_pixel

    def __call__(self, pixels: np.ndarray, /) -> Any:
        inputs = {self._input_name: np.ascontiguousarray(pixels, np.float32)}
        try:
            outputs = self._session.run(None, inputs)
        except Exception as error:  # ONNX Runtime's exceptions have no closer common base
            raise RuntimeError(
                f"ONNX Runtime failed on a batch of shape {pixels.shape}: {error}"
            ) from error
        return outputs[0] if self._output_type is None else self._output_type(*outputs)

    def is_out_of_memory(self, error: BaseException) -> bool:
        return bool(_OUT_OF_MEMORY.search(str(error)))


class InvalidNetworkError(ValueError):
    """ONNX Runtime rejected a network."""


def create_session(network: bytes, device: str, thread_count: int | None) -> "InferenceSession":
    """Return a session for the ONNX model `network`, which must not refer to other files."""
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise make_missing_extra_error("sksegment.runtime", "onnx", "onnxruntime") from error

    device_type, _, device_index = device.partition(":")
    installed = onnxruntime.get_available_providers()
    providers = [
        provider
        for provider, name in _DEVICE_NAMES.items()
        if provider in installed and (device_type in ("auto", name) or name == "cpu")
    ]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count or 0
    options.add_session_config_entry("session.load_model_format", "ONNX")
    # Idle threads would spin after each batch, and compete with reading and postprocessing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # DirectML does not support memory patterns, and others keep one for every input size.
    options.enable_mem_pattern = False
    if _CUDA_PROVIDER in providers:
        onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed
    cuda_options = _CUDA_OPTIONS | {"device_id": device_index or "0"}
    try:
        session = onnxruntime.InferenceSession(
            network,
            options,
            [(name, cuda_options if name == _CUDA_PROVIDER else {}) for name in providers],
            read_config_from_model=False,
            enable_fallback=device_type == "auto" and len(providers) > 1,
        )
    except Exception as error:
        raise InvalidNetworkError(f"ONNX Runtime cannot load the network: {error}") from error
    if device_type == "cuda" and _CUDA_PROVIDER not in session.get_providers():
        raise ValueError(
            f"device={device!r} needs ONNX Runtime's CUDA provider, which is not usable here. "
            'Install onnxruntime-gpu instead of onnxruntime, or set device="cpu".'
        )
    return session
