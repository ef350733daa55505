"""Decode the frames of a video: sequentially in order, and by exact seeks otherwise."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from sksegment._io.decoding import check_image_size
from sksegment._io.files import apply_orientation
from sksegment._io.frames.base import FrameFile
from sksegment._io.frames.video_index import (
    VideoIndex,
    import_av,
    open_video_stream,
    read_video_index,
)
from sksegment._utils.paths import PathLike

if TYPE_CHECKING:
    from av import VideoFrame

#: The EXIF orientation, by whether the axes are swapped, and the columns and the rows reversed.
_ORIENTATIONS = np.array([[[1, 4], [2, 3]], [[5, 8], [6, 7]]])
#: A seek flushes the decoder, and costs about as much as decoding this many frames.
_SEEK_COST_FRAMES = 8


@dataclass(frozen=True)
class _FrameLayout:
    """How decoded frames are converted to arrays."""

    width: int
    height: int
    pixel_format: str
    orientation: int

    @classmethod
    def from_frame(cls, frame: "VideoFrame") -> Self:
        components = [item for item in frame.format.components if not item.is_alpha]
        bits = max(component.bits for component in components)
        pixel_format = "rgb24" if bits <= 8 else "rgb48le"
        if len(components) == 1 and not frame.format.has_palette:
            pixel_format = "gray" if bits <= 8 else f"gray{min(bits, 16)}le"
        return cls(frame.width, frame.height, pixel_format, _read_orientation(frame))


def _read_orientation(frame: "VideoFrame") -> int:
    """Return the quarter turn and reflection of the display matrix as an EXIF orientation."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    # A stored (x, y) is displayed at (a * x + c * y, b * x + d * y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        return int(_ORIENTATIONS[1, int(c < 0), int(b < 0)])
    return int(_ORIENTATIONS[0, int(a < 0), int(d < 0)])


class _VideoDecoder:
    def __init__(self, path: str, index: VideoIndex, layout: _FrameLayout | None = None) -> None:
        self._path = path
        self._index = index
        self.layout = layout
        self._reformatter = import_av().video.reformatter.VideoReformatter()
        self._open()
        #: Whether the codec can lose values. Few files declare whether it did.
        self.is_lossy = self._stream.cctx.codec.lossy

    def _open(self) -> None:
        self._container, self._stream = open_video_stream(self._path)
        self._close = weakref.finalize(self, self._container.close)
        self._reset_position()

    def _reset_position(self) -> None:
        self._frames = _decode_from_keyframe(self._container.demux(self._stream))
        #: The index and the pixels of the last frame that was read.
        self._position = -1
        self._pixels = np.empty(0)

    def _find_keyframe(self, index: int) -> int:
        """Return the position in `keyframes` of the last one at or before frame `index`."""
        return int(self._index.keyframes.searchsorted(index, "right")) - 1

    def is_near(self, index: int) -> bool:
        if index <= self._position + 1:
            return index >= self._position
        keyframe = self._index.keyframes[self._find_keyframe(index)]
        return bool(keyframe <= self._position + _SEEK_COST_FRAMES)

    def read(self, index: int) -> np.ndarray:
        if index != self._position:
            frame = self._advance(index) if self.is_near(index) else self._seek(index)
            self._pixels = self._convert(frame)
            self._position = index
        return self._pixels

    def _seek(self, index: int) -> "VideoFrame":
        """Some containers seek past the keyframe, so fall back to earlier ones, and the start."""
        keyframe = self._find_keyframe(index)
        for start in self._index.keyframes[max(keyframe - 2, 1) : keyframe + 1][::-1]:
            assert self._index.timestamps is not None
            with suppress(ValueError, import_av().FFmpegError):
                self._container.seek(int(self._index.timestamps[start]), stream=self._stream)
                self._reset_position()
                return self._advance(index)
        self._close()
        self._open()
        return self._advance(index)

    def _advance(self, index: int) -> "VideoFrame":
        """Decode up to frame `index`. Raise ValueError if it, or a frame it needs, is damaged."""
        timestamps = self._index.timestamps
        is_damaged = False
        for position, frame in enumerate(self._frames, self._position + 1):
            is_damaged = frame.is_corrupt or (is_damaged and not frame.key_frame)
            if timestamps is None:
                distance = index - position
            else:
                distance = 1 if frame.pts is None else timestamps[index] - frame.pts
            if distance == 0 and not is_damaged:
                return frame
            if distance <= 0:
                break
        raise ValueError("its data is corrupt" if is_damaged else "the frame is missing")

    def _convert(self, frame: "VideoFrame") -> np.ndarray:
        layout = self.layout = self.layout or _FrameLayout.from_frame(frame)
        converted = self._reformatter.reformat(
            frame, layout.width, layout.height, layout.pixel_format, threads=1
        )
        pixels = apply_orientation(converted.to_ndarray(), layout.orientation)
        # The array may be a view of a buffer that the decoder still predicts frames from.
        return pixels if pixels.flags.owndata else pixels.copy()


def _decode_from_keyframe(packets: Iterator) -> Iterator["VideoFrame"]:
    has_started = False
    for packet in packets:
        has_started = has_started or packet.is_keyframe
        # An empty packet flushes the decoder, so skip all but the last, which has no time.
        if has_started and (packet.size or packet.dts is None):
            try:
                yield from packet.decode()
            except import_av().FFmpegError as error:
                raise ValueError(error.strerror) from error


class VideoFile(FrameFile):
    """The main video stream of a file, as it is displayed."""

    def __init__(self, path: PathLike) -> None:
        super().__init__(path)
        av = import_av()
        try:
            self._index = read_video_index(self.version)
            if not len(self._index.times):
                raise ValueError(self._index.damage or "it has no frames")
            decoder = _VideoDecoder(self.path, self._index)
            pixels = decoder.read(0)
        except PermissionError:
            raise
        except (ValueError, av.FFmpegError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ValueError(
                f"Cannot read the video {self.path}: {cause}. It may be truncated or damaged, or "
                "its recording was not finished. Replace or remove the file."
            ) from error
        self._layout = decoder.layout
        self.size = pixels.shape[:2]
        self.bands = 1 if pixels.ndim == 2 else 3
        self.dtype = pixels.dtype
        self.times = self._index.times
        self.damage = self._index.damage
        self.is_lossy = decoder.is_lossy
        check_image_size(self.size, self.bands * self.dtype.itemsize)

    def open_decoder(self) -> _VideoDecoder:
        return _VideoDecoder(self.path, self._index, self._layout)
