"""The layout of an exported file, and its validation.

The main graph has the documented input and outputs. The runtime runs only the bare network within
it: the metadata holds that graph without its weights, which are initializers of the main graph.
"""

import base64
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sksegment._utils.paths import PathLike
from sksegment.runtime._protobuf import (
    Chunk,
    WireFormatError,
    encode_field,
    iter_fields,
    list_payloads,
    read_string,
)

FORMAT_VERSION = 1
#: The names of the network's nodes and initializers start with this.
NETWORK_PREFIX = "network/"

_VERSION_KEY = "sksegment.format_version"
_SETTINGS_KEY = "sksegment.settings"
_NETWORK_KEY = "sksegment.network"
_CHECKSUM_KEY = "sksegment.sha256"
#: The limit of a protocol buffer.
_MAX_FILE_BYTES = 2**31
#: The limit of protobuf's own parser.
_MAX_NESTING_DEPTH = 100

# Field numbers of onnx.proto.
_MODEL_GRAPH = 7
_MODEL_METADATA = 14
_ENTRY_KEY = 1
_ENTRY_VALUE = 2
_GRAPH_INITIALIZER = 5
_NODE_DOMAIN = 7
_TENSOR_NAME = 8
_TENSOR_EXTERNAL_DATA = 13
#: For each message type, the fields through which it can contain a node or a tensor.
_CHILD_TYPES = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_EXPORT_ADVICE = "Export the model again with sksegment.export_onnx."


@dataclass(frozen=True)
class ExportedFile:
    #: The JSON of the `ModelSettings`.
    settings: str
    #: A complete ONNX model of the bare network.
    network: bytes
    #: Of `settings` and `network`.
    checksum: str


def _assemble_file(settings: str, graph: bytes, initializers: Iterable[Chunk]) -> ExportedFile:
    """Add `initializers` to the model `graph`. A parser merges concatenated messages."""
    fields = [
        chunk for tensor in initializers for chunk in encode_field(_GRAPH_INITIALIZER, [tensor])
    ]
    network = b"".join([graph, *encode_field(_MODEL_GRAPH, fields)])
    digest = hashlib.sha256(settings.encode())
    digest.update(network)
    return ExportedFile(settings, network, digest.hexdigest())


def create_metadata(settings: str, graph: bytes, initializers: Iterable[bytes]) -> dict[str, str]:
    """Return the entries that `read_exported_file` needs. `graph` is a model without weights."""
    return {
        _VERSION_KEY: str(FORMAT_VERSION),
        _SETTINGS_KEY: settings,
        _NETWORK_KEY: base64.b64encode(graph).decode(),
        _CHECKSUM_KEY: _assemble_file(settings, graph, initializers).checksum,
    }


def encode_metadata_entry(key: bytes, value: bytes) -> bytes:
    """Return the field of a model that holds one metadata entry."""
    entry = [*encode_field(_ENTRY_KEY, [key]), *encode_field(_ENTRY_VALUE, [value])]
    return b"".join(encode_field(_MODEL_METADATA, entry))


def read_exported_file(path: PathLike) -> ExportedFile:
    """Return the validated content of a file. Raise a ValueError that names `path` otherwise."""
    path = Path(path).expanduser()
    if (byte_count := path.stat().st_size) > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is not an ONNX file: its {byte_count:,} bytes exceed 2 GiB.")
    try:
        return _parse_file(memoryview(path.read_bytes()), path)
    except WireFormatError as error:
        advice = "Copy it again, or export the model again with sksegment.export_onnx."
        if path.suffix == ".safetensors":
            advice = "Load a file of save_model with sksegment.load_model."
        raise ValueError(f"{path} is damaged, or is not an ONNX file: {error}. {advice}") from error


def _parse_file(model: memoryview, path: Path) -> ExportedFile:
    graphs = list_payloads(model, _MODEL_GRAPH)
    if not graphs:
        raise WireFormatError("it has no graph")
    metadata = {
        read_string(entry, _ENTRY_KEY): read_string(entry, _ENTRY_VALUE)
        for entry in list_payloads(model, _MODEL_METADATA)
    }
    _check_version(metadata, path)
    initializers = [
        tensor
        for tensor in list_payloads(graphs[0], _GRAPH_INITIALIZER)
        if read_string(tensor, _TENSOR_NAME).startswith(NETWORK_PREFIX)
    ]
    try:
        graph = base64.b64decode(metadata.get(_NETWORK_KEY, ""))
    except ValueError as error:
        raise WireFormatError(f"its entry {_NETWORK_KEY!r} is not Base64") from error
    file = _assemble_file(metadata.get(_SETTINGS_KEY, ""), graph, initializers)
    _check_self_contained(memoryview(file.network), "model", path)
    if file.checksum != metadata.get(_CHECKSUM_KEY):
        raise ValueError(
            f"{path} is damaged, or was modified after its export: its weights and settings do not "
            f"match their checksum. {_EXPORT_ADVICE}"
        )
    return file


def _check_version(metadata: dict[str, str], path: Path) -> None:
    version = metadata.get(_VERSION_KEY)
    if version is None and "classes" in metadata:
        raise ValueError(
            f"{path} lacks the settings that sksegment.runtime needs, as does every file exported "
            f"by sksegment 0.2. {_EXPORT_ADVICE}"
        )
    if version is None:
        raise ValueError(
            f"{path} has no sksegment metadata: another program wrote it, or an early release of "
            f"sksegment. Run it with onnxruntime.InferenceSession, or: {_EXPORT_ADVICE}"
        )
    if version != str(FORMAT_VERSION):
        raise ValueError(
            f"{path} has format version {version[:20]!r}, but this sksegment reads version "
            f"{FORMAT_VERSION}. Upgrade sksegment."
        )


def _check_self_contained(
    message: memoryview, message_type: str, path: Path, depth: int = 0
) -> None:
    """Raise if ONNX Runtime would open another file, for a tensor or for a vendor's operator."""
    if depth > _MAX_NESTING_DEPTH:
        raise WireFormatError(f"its messages are nested over {_MAX_NESTING_DEPTH} deep")
    child_types = _CHILD_TYPES[message_type]
    for number, payload in iter_fields(message):
        if number in child_types:
            _check_self_contained(payload, child_types[number], path, depth + 1)
        elif (message_type, number) == ("tensor", _TENSOR_EXTERNAL_DATA):
            raise ValueError(
                f"{path} refers to weights in another file, which sksegment.runtime does not read. "
                f"{_EXPORT_ADVICE}"
            )
        elif (message_type, number) == ("node", _NODE_DOMAIN) and payload not in (b"", b"ai.onnx"):
            raise ValueError(
                f"{path} has an operator of the domain {bytes(payload[:50])!r}, but "
                "sksegment.runtime runs only standard ONNX operators."
            )
