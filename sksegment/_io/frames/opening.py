"""Recognize the files that hold frames, and replace them by their frames."""

import os
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TypeGuard

from sksegment._io.decoding import TimeLapseError
from sksegment._io.files import TIFF_SUFFIXES, VIDEO_SUFFIXES, read_header
from sksegment._io.frames.base import Frame, FrameFile
from sksegment._io.frames.video import VideoFile
from sksegment._utils.paths import PathLike, is_path


def is_video(item: object) -> TypeGuard[PathLike]:
    return is_path(item) and os.fspath(item).lower().endswith(VIDEO_SUFFIXES)


def is_frame_file(item: object) -> TypeGuard[PathLike]:
    """Return whether `item` is the path of a video, or of a TIFF with a time axis and no depth."""
    if not is_path(item) or not os.fspath(item).lower().endswith(TIFF_SUFFIXES):
        return is_video(item)
    try:
        read_header(item)
    except (ValueError, OSError) as error:  # other errors are reported when the image is read
        return isinstance(error, TimeLapseError)
    return False


def open_frame_file(path: PathLike) -> FrameFile:
    if not os.fspath(path).lower().endswith(TIFF_SUFFIXES):
        return VideoFile(path)
    from sksegment._io.frames.timelapse import TimeLapse  # tifffile is slow to import

    return TimeLapse(path)


def expand_frame_files(items: Iterable[object]) -> Iterator[object]:
    """Yield `items`, with the frames of each video or time-lapse instead of its path."""
    for item in items:
        if is_frame_file(item):
            yield from open_frame_file(item).list_frames()
        else:
            yield item


def group_by_file(items: Iterable[object]) -> Iterator[range]:
    """Yield the indices of each run of frames of one file, and of each other item."""

    def get_key(entry: tuple[int, object]) -> object:
        return entry[1].file if isinstance(entry[1], Frame) else entry[0]

    start = 0
    for _, run in groupby(enumerate(items), get_key):
        stop = start + sum(1 for _ in run)
        yield range(start, stop)
        start = stop
