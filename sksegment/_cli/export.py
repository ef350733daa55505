"""``sksegment export``."""

import hashlib
from argparse import Namespace
from pathlib import Path

import sksegment
from sksegment._cli.console import make_printable
from sksegment._cli.models import LoadedModel, check_output_file
from sksegment._utils.model_formats import is_onnx_file
from sksegment._utils.paths import atomic_path
from sksegment.runtime._file import encode_metadata_entry

_DIGEST_KEY = b"sksegment.file_sha256"


def _encode_digest(content: bytes | memoryview) -> bytes:
    """Return a metadata entry to append to `content`. A parser merges concatenated messages.

    The runtime's checksum covers only what it runs, and would miss an edit of the main graph.
    """
    return encode_metadata_entry(_DIGEST_KEY, hashlib.sha256(content).hexdigest().encode())


def _is_unmodified_export(path: Path) -> bool:
    if not is_onnx_file(path):
        return False
    content = memoryview(path.read_bytes())
    entry_length = len(_encode_digest(b""))
    return content[-entry_length:] == _encode_digest(content[:-entry_length])


def run_command(options: Namespace) -> int:
    if is_onnx_file(options.model):
        raise ValueError(
            f"{options.model} is an ONNX file; expected the safetensors file of a fitted model."
        )
    path = check_output_file(options, _is_unmodified_export)
    model = LoadedModel.from_options(options)
    with atomic_path(path) as temporary_path:
        sksegment.export_onnx(model.pipeline, temporary_path)
        digest_entry = _encode_digest(temporary_path.read_bytes())
        with temporary_path.open("ab") as file:
            file.write(digest_entry)
    print(make_printable(f"Wrote {path}."))
    return 0
