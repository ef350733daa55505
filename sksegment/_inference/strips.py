"""Storage of the overlap strips that await a neighbouring tile."""

import math
import os
import tempfile
import weakref
from collections import defaultdict
from functools import cached_property
from typing import IO, NamedTuple

import numpy as np
from array_api_compat import is_torch_array

from sksegment._inference.arrays import Array, to_array_like, to_numpy
from sksegment._utils.arrays import get_namespace

#: The strips of a large volume cover a cross-section, at 130 MB a class for 512 x 2048 voxels.
#: They also outlive many tiles, and so fragment the heap between the network's freed maps. Those
#: of a wide scene or a medical scan with a few classes fit within this limit.
_MAX_RESIDENT_BYTES = 128 << 20

type _Key = tuple[int, ...]


class _FileSlot(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class StripStore:
    """Holds copies of arrays. Host arrays beyond a memory limit go to a temporary file."""

    def __init__(self) -> None:
        self._arrays: dict[_Key, Array] = {}
        self._resident_bytes = 0
        self._slots: dict[_Key, _FileSlot] = {}
        #: The reusable offsets in the file, by their byte count.
        self._free_offsets: defaultdict[int, list[int]] = defaultdict(list)

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def put(self, key: _Key, strip: Array) -> None:
        is_on_host = not is_torch_array(strip) or strip.is_cpu
        if not is_on_host or self._resident_bytes + strip.nbytes <= _MAX_RESIDENT_BYTES:
            self._arrays[key] = get_namespace(strip).asarray(strip, copy=True)
            self._resident_bytes += strip.nbytes
            return
        values = np.ascontiguousarray(to_numpy(strip))
        offsets = self._free_offsets[values.nbytes]
        offset = self._file.seek(offsets.pop()) if offsets else self._file.seek(0, os.SEEK_END)
        self._file.write(values.data)
        self._slots[key] = _FileSlot(offset, values.shape, values.dtype)

    def pop(self, key: _Key, like: Array) -> Array | None:
        """Remove and return the strip of `key`, if any, in the array library of `like`."""
        if (strip := self._arrays.pop(key, None)) is not None:
            self._resident_bytes -= strip.nbytes
            return strip
        if (slot := self._slots.pop(key, None)) is None:
            return None
        self._file.seek(slot.offset)
        values = np.fromfile(self._file, slot.dtype, math.prod(slot.shape))
        self._free_offsets[values.nbytes].append(slot.offset)
        return to_array_like(values.reshape(slot.shape), like)
