"""Open a video with PyAV, and list its frames without relying on a declared frame count."""

import os
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from sksegment._io.files import FileVersion
from sksegment._utils.imports import explain_missing_extra
from sksegment._utils.progress import get_thread_count

if TYPE_CHECKING:
    from av import Packet
    from av.container import InputContainer
    from av.video import VideoStream

#: These containers store presentation times. Others, such as AVI, only have the decoding order.
_TIMED_FORMATS = ("mov", "matroska", "mpegts", "nut", "flv")
#: These codecs have packets that display no frame.
_CODECS_WITH_HIDDEN_FRAMES = ("vp8",)
#: FFmpeg's field orders "unknown" and "progressive". Interlaced video may have a packet per field.
_PROGRESSIVE_FIELD_ORDERS = (0, 1)
#: A smaller frame decodes in less time than handing it to another thread takes.
_MIN_THREADED_PIXELS = 256 * 256
_EBML_SIGNATURE = b"\x1a\x45\xdf\xa3"
#: More than the headers that Matroska stores around one packet.
_MAX_PACKET_OVERHEAD_BYTES = 128
_TRUNCATION_CAUSE = "the file ends before its declared end"


def import_av() -> ModuleType:
    with explain_missing_extra("Reading or writing video", "video", "av"):
        import av
    return av


def open_video_stream(path: str) -> tuple["InputContainer", "VideoStream"]:
    """Return the container of `path`, which the caller closes, and its main video stream."""
    # A file may be a playlist, whose URLs must not be opened.
    options = {"protocol_whitelist": "file"}
    container = import_av().open(path, container_options=options)
    stream = container.streams.best("video")
    if stream is None or stream.cctx is None:
        container.close()
        raise ValueError("it has no video stream that FFmpeg can decode")
    context = stream.cctx
    is_large = context.width * context.height >= _MIN_THREADED_PIXELS
    context.thread_type = "AUTO"
    context.thread_count = min(get_thread_count(), 16) if is_large else 1  # FFmpeg's own limit
    return container, stream


@dataclass(frozen=True)
class VideoIndex:
    """The frames of a video in presentation order."""

    #: In seconds from the first frame.
    times: np.ndarray
    #: In the stream's time base. None if they do not identify frames, which are then counted.
    timestamps: np.ndarray | None
    #: The indices of the frames from which decoding can start. The first is 0.
    keyframes: np.ndarray
    damage: str | None


@dataclass
class _Scan:
    timestamps: array
    keyframe_timestamps: array
    damage: str | None = None
    #: The number of frames without a timestamp, which have 0 in `timestamps`.
    untimed_count: int = 0

    def add(self, timestamp: int | None, is_keyframe: bool) -> None:
        self.timestamps.append(timestamp or 0)
        self.untimed_count += timestamp is None
        if is_keyframe:
            self.keyframe_timestamps.append(timestamp or 0)


@lru_cache(16)  # one call validates its input several times
def read_video_index(version: FileVersion) -> VideoIndex:
    """List the frames from the packets or, where packets and frames may differ, by decoding."""
    container, stream = open_video_stream(version.path)
    with container:
        time_base = float(stream.time_base or 0)
        frame_rate = float(stream.guessed_rate or stream.average_rate or np.nan)
        scan = _scan_packets(container, stream, version) if _has_packet_times(stream) else None
    scan = scan or _scan_frames(version)
    timestamps = np.array(scan.timestamps, np.int64)
    if not scan.untimed_count and (np.diff(timestamps) > 0).all():
        keyframes = np.flatnonzero(np.isin(timestamps, scan.keyframe_timestamps))
        times = (timestamps - timestamps[:1]) * time_base
        return VideoIndex(times.round(9), timestamps, np.union1d(0, keyframes), scan.damage)
    times = np.arange(len(timestamps)) / frame_rate
    if not scan.untimed_count and (np.diff(timestamps) >= 0).all():
        times = (timestamps - timestamps[0]) * time_base
    return VideoIndex(times.round(9), None, np.array([0]), scan.damage)


def _has_packet_times(stream: "VideoStream") -> bool:
    """Return whether each packet is one frame, and has the time at which that is displayed."""
    context = stream.cctx
    if context.name in _CODECS_WITH_HIDDEN_FRAMES:
        return False
    if context.field_order not in _PROGRESSIVE_FIELD_ORDERS:
        return False
    return context.codec.intra_only or stream.container.format.name.startswith(_TIMED_FORMATS)


def _iter_intact_packets(
    container: "InputContainer", stream: "VideoStream", scan: _Scan
) -> Iterator["Packet"]:
    """Stop where a packet is incomplete or lost. Demuxers skip damaged data without an error."""
    is_matroska = container.format.name.startswith("matroska")
    # The alpha plane is side data, whose size packets do not include.
    checks_gaps = is_matroska and "alpha_mode" not in map(str.lower, stream.metadata)
    entries = stream.index_entries if container.format.name == "avi" else ()
    # FFmpeg extends the index while it reads, and skips empty chunks.
    declared_sizes = iter([entry.size for entry in entries if entry.size])
    expected_position: int | None = None
    end_timestamp = 0
    for packet in container.demux():
        if packet.stream_index != stream.index:
            if expected_position is not None:
                expected_position += packet.size + _MAX_PACKET_OVERHEAD_BYTES
            continue
        is_after_loss = bool(packet.size) and next(declared_sizes, packet.size) != packet.size
        if checks_gaps and packet.pos is not None and packet.pts is not None:
            if expected_position is not None and packet.duration:
                # Unread bytes alone may be padding, and a pause alone a variable frame rate.
                has_pause = packet.pts >= end_timestamp + packet.duration / 2
                is_after_loss = packet.is_keyframe and has_pause and packet.pos > expected_position
            expected_position = packet.pos + packet.size + _MAX_PACKET_OVERHEAD_BYTES
            end_timestamp = max(end_timestamp, packet.pts + (packet.duration or 0))
        if packet.is_corrupt or is_after_loss:
            scan.damage = scan.damage or "a packet is incomplete or lost"
            return
        yield packet


def _scan_packets(
    container: "InputContainer", stream: "VideoStream", version: FileVersion
) -> _Scan | None:
    """Return None if the stream was cut within a group of pictures, or lacks unique times."""
    scan = _Scan(array("q"), array("q"), _find_truncation(stream, version))
    first_timestamp = last_decode_timestamp = None
    try:
        for packet in _iter_intact_packets(container, stream, scan):
            if not packet.size:
                continue
            if packet.pts is None or (first_timestamp is None and not packet.is_keyframe):
                return None
            first_timestamp = packet.pts if first_timestamp is None else first_timestamp
            last_decode_timestamp = packet.dts
            if not packet.is_discard:  # an edit list may hide the first frames
                scan.add(packet.pts, packet.is_keyframe)
    except import_av().FFmpegError as error:
        scan.damage = scan.damage or error.strerror
    timestamps = np.sort(scan.timestamps)
    if not len(timestamps) or timestamps[0] < first_timestamp or not np.diff(timestamps).all():
        return None
    if scan.damage is not None and last_decode_timestamp is not None:
        # Lost packets may be displayed before the later frames, whose indices are thus unknown.
        timestamps = timestamps[timestamps <= last_decode_timestamp]
    scan.timestamps = array("q", timestamps.tobytes())
    return scan


def _scan_frames(version: FileVersion) -> _Scan:
    container, stream = open_video_stream(version.path)
    with container:
        scan = _Scan(array("q"), array("q"), _find_truncation(stream, version))
        has_started = False
        try:
            for packet in _iter_intact_packets(container, stream, scan):
                has_started = has_started or packet.is_keyframe
                is_end = not packet.size and packet.dts is None
                # Flushing the decoder of a damaged file would skip the lost frames.
                if is_end and scan.damage is not None:
                    break
                for frame in packet.decode() if has_started and (packet.size or is_end) else ():
                    scan.add(frame.pts, frame.key_frame)
        except import_av().FFmpegError as error:
            scan.damage = scan.damage or error.strerror
    return scan


def _find_truncation(stream: "VideoStream", version: FileVersion) -> str | None:
    """Compare the file's length with the declared one. FFmpeg ends a truncated file silently."""
    declared_length = 0
    if len(entries := stream.index_entries):
        last_entry = entries[len(entries) - 1]
        declared_length = last_entry.pos + last_entry.size
    with Path(version.path).open("rb") as file:
        signature = file.read(4)
        file.seek(0)
        if signature == b"RIFF":
            declared_length = _read_riff_length(file)
        elif signature == _EBML_SIGNATURE:
            declared_length = _read_matroska_length(file)
    return _TRUNCATION_CAUSE if declared_length > version.byte_count else None


def _read_riff_length(file: BinaryIO) -> int:
    """Return the end of the last RIFF chunk. An AVI file has one for each gigabyte."""
    while file.read(4) == b"RIFF":
        length = int.from_bytes(file.read(4), "little")
        if length == 0xFFFFFFFF:  # written to a pipe
            return 0
        end = file.seek(length, os.SEEK_CUR)
    return end


def _read_matroska_length(file: BinaryIO) -> int:
    """Return the end of the segment after the EBML header, or 0 for a live recording."""
    for _ in range(2):
        file.seek(4, os.SEEK_CUR)
        first_byte = file.read(1)
        # The leading zeros of the first byte count the further bytes of the length.
        byte_count = 9 - max(int.from_bytes(first_byte).bit_length(), 1)
        unknown_length = (1 << 7 * byte_count) - 1
        length = int.from_bytes(first_byte + file.read(byte_count - 1)) & unknown_length
        if length == unknown_length:
            return 0
        end = file.tell() + length
        file.seek(min(end, os.fstat(file.fileno()).st_size))
    return end
