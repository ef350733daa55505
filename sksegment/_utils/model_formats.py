"""Distinguishing ONNX files from safetensors files, without the library of either."""

from pathlib import Path

from sksegment._utils.paths import PathLike

#: The protobuf key of ``ir_version``, which is the first field of an ONNX model.
_ONNX_FIRST_BYTE = b"\x08"
#: In a safetensors file, the JSON header follows its length, which has this many bytes.
_HEADER_LENGTH_BYTES = 8


def has_onnx_suffix(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def is_onnx_file(path: PathLike) -> bool:
    """Return whether `path` starts as an ONNX file. If it has neither format, its name decides."""
    path = Path(path).expanduser()
    if not path.is_file():
        return has_onnx_suffix(path)
    with path.open("rb") as file:
        start = file.read(_HEADER_LENGTH_BYTES + 1)
    if start[_HEADER_LENGTH_BYTES:] == b"{":
        return False
    if path.suffix.lower() == ".safetensors":  # the length of a damaged header can be any byte
        return False
    return start.startswith(_ONNX_FIRST_BYTE) or has_onnx_suffix(path)
