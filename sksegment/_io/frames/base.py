"""A file of frames, its pool of open decoders, and one frame as an image source."""

import os
import threading
from abc import ABC, abstractmethod
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np

from sksegment._io.bands import BandMetadata
from sksegment._io.files import get_file_version
from sksegment._io.source import ImageSource, Window, add_band_axis, clip_window
from sksegment._utils.paths import PathLike
from sksegment._utils.types import Size

#: Prediction reads ahead of `measure`, so each needs a decoder of its own to avoid seeking.
_MAX_DECODERS_PER_FILE = 2
#: Bounds the file handles and decoder buffers of a data set of many clips.
_MAX_OPEN_FILES = 4


class FrameDecoder(Protocol):
    """An open file, which one thread uses at a time. It must not refer to its `FrameFile`."""

    def is_near(self, index: int) -> bool:
        """Return whether reading frame `index` needs no seek."""

    def read(self, index: int) -> np.ndarray:
        """Return the (height, width) or (height, width, bands) pixels of frame `index`."""


class FrameFile(ABC):
    """A video or a time-lapse stack. It is picklable and thread-safe, and holds no pixels."""

    size: Size
    bands: int
    dtype: np.dtype
    band_metadata: BandMetadata = ()
    #: The calibrated height and width of a pixel in millimetres.
    spacing: tuple[float, ...] | None = None
    #: The time of each readable frame in seconds, or NaN if the file declares none.
    times: np.ndarray
    #: Why the frames after those in `times` are missing, if the file is truncated or damaged.
    damage: str | None = None
    is_lossy: bool = False

    def __init__(self, path: PathLike) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
        #: Every file that stores some of the frames.
        self.paths = [self.path]
        self.version = get_file_version(self.path)

    @abstractmethod
    def open_decoder(self) -> FrameDecoder: ...

    def list_frames(self) -> list["Frame"]:
        """Return the frames. A damaged file has one more, which raises when it is read."""
        return [Frame(self, index) for index in range(len(self.times) + (self.damage is not None))]

    def check_complete(self) -> None:
        """Raise ValueError if the file is known to be truncated or damaged."""
        if self.damage is not None:
            raise self._make_error(len(self.times), self.damage)

    def read(self, index: int) -> np.ndarray:
        """Return the pixels of frame `index`. They may be shared: do not modify them."""
        if index >= len(self.times):
            self.check_complete()
        decoder = _pool.take(self, index)
        try:
            decoder = decoder or self.open_decoder()
            pixels = decoder.read(index)
        except (MemoryError, ImportError, PermissionError, FileNotFoundError):
            raise
        except Exception as error:
            raise self._make_error(index, str(error)) from error
        _pool.put(self, decoder)
        return pixels

    def _make_error(self, index: int, cause: str) -> ValueError:
        return ValueError(
            f"Cannot read frame {index} of {self.path}, which is truncated or damaged: {cause}. "
            f"Replace the file, or use read_frames(path)[:{index}] for the earlier frames."
        )


class _DecoderPool:
    """The idle decoders of the most recently read files. They are closed with their file."""

    def __init__(self) -> None:
        self._inherited: list[object] = []
        self._decoders: WeakKeyDictionary[FrameFile, list[FrameDecoder]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def reset_after_fork(self) -> None:
        """Neither use nor close the parent's decoders: their threads do not exist in a child."""
        self._inherited += self._decoders.values()
        self._decoders = WeakKeyDictionary()
        self._lock = threading.Lock()

    def take(self, file: FrameFile, index: int) -> FrameDecoder | None:
        """Remove and return the best decoder for frame `index`, or None to open another."""
        with self._lock:
            decoders = self._decoders.get(file, [])
            for position in reversed(range(len(decoders))):
                if decoders[position].is_near(index):
                    return decoders.pop(position)
            return decoders.pop(0) if len(decoders) >= _MAX_DECODERS_PER_FILE else None

    def put(self, file: FrameFile, decoder: FrameDecoder) -> None:
        with self._lock:
            decoders = [*self._decoders.pop(file, []), decoder]
            self._decoders[file] = decoders[-_MAX_DECODERS_PER_FILE:]
            if len(self._decoders) > _MAX_OPEN_FILES:
                del self._decoders[next(iter(self._decoders))]


_pool = _DecoderPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset_after_fork)


class Frame(ImageSource):
    """One frame of a file. A long video has many, so all metadata stays in `file`."""

    frame_index: int

    def __init__(self, file: FrameFile, frame_index: int) -> None:
        self.file = file
        self.frame_index = frame_index

    @property
    def size(self) -> Size:  # type: ignore[override]
        return self.file.size

    @property
    def bands(self) -> int:  # type: ignore[override]
        return self.file.bands

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.file.dtype

    @property
    def path(self) -> str:  # type: ignore[override]
        return self.file.path

    @property
    def band_metadata(self) -> BandMetadata:  # type: ignore[override]
        return self.file.band_metadata

    @property
    def spacing(self) -> tuple[float, ...] | None:  # type: ignore[override]
        return self.file.spacing

    @property
    def time(self) -> float:  # type: ignore[override]
        times = self.file.times
        return float(times[self.frame_index]) if self.frame_index < len(times) else np.nan

    def read(self, window: Window | None = None) -> np.ndarray:
        pixels = add_band_axis(self.file.read(self.frame_index))
        return pixels if window is None else pixels[clip_window(window, self.size)]
