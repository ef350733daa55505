"""The results of a file's finished frames, on disk until they are assembled into result files."""

import hashlib
import json
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from sksegment._output.formats import ImageResult
from sksegment._utils.paths import name_write_errors

#: The length and the CRC-32 of a record.
_RECORD_HEADER = struct.Struct("<QI")
#: Masks are long runs, which the fastest level compresses well.
_COMPRESSION_LEVEL = 1


def _compute_short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


class FrameSpool:
    """A hidden, append-only file with a record for each frame. It outlasts a killed process."""

    def __init__(self, directory: Path, input_name: str, identity: str) -> None:
        """Resume the spool of `input_name`, unless it has another `identity` of input and model."""
        prefix = f".sksegment-frames-{_compute_short_digest(input_name)}-"
        self._path = directory / (prefix + _compute_short_digest(identity))
        for path in set(directory.glob(f"{prefix}*")) - {self._path}:
            path.unlink()
        #: The number of finished frames.
        self.count = 0
        self._path.touch()
        with self._path.open("rb+") as file:
            end = 0
            for _ in self._iter_records(file):
                self.count += 1
                end = file.tell()
            file.truncate(end)  # a killed process may have left a part of a record

    def _iter_records(self, file: BinaryIO) -> Iterator[bytes]:
        file_length = self._path.stat().st_size
        while len(header := file.read(_RECORD_HEADER.size)) == _RECORD_HEADER.size:
            length, checksum = _RECORD_HEADER.unpack(header)
            record = file.read(min(length, file_length))
            if not record or zlib.crc32(record) != checksum:
                return
            yield record

    def append(self, result: ImageResult) -> None:
        layouts = [(array.dtype.str, array.shape) for array in result.arrays]
        record = json.dumps([result.tables, layouts], default=str).encode() + b"\n"
        pixels = b"".join(array.tobytes() for array in result.arrays)
        record += zlib.compress(pixels, _COMPRESSION_LEVEL)
        with name_write_errors(self._path), self._path.open("ab") as file:
            file.write(_RECORD_HEADER.pack(len(record), zlib.crc32(record)) + record)
        self.count += 1

    def iter_results(self, *, with_arrays: bool = True) -> Iterator[ImageResult]:
        with self._path.open("rb") as file:
            for record in self._iter_records(file):
                text, _, compressed = record.partition(b"\n")
                tables, layouts = json.loads(text)
                arrays = _split_arrays(zlib.decompress(compressed), layouts) if with_arrays else ()
                yield ImageResult(tables=tables, arrays=tuple(arrays))

    def delete(self) -> None:
        self._path.unlink()


def _split_arrays(data: bytes, layouts: Iterable[tuple[str, list[int]]]) -> Iterator[np.ndarray]:
    offset = 0
    for dtype, shape in layouts:
        array = np.ndarray(shape, dtype, data, offset)
        offset += array.nbytes
        yield array
