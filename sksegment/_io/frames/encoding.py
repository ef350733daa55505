"""Encode images as a video that common players open."""

from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import numpy as np

from sksegment._io.frames.video_index import import_av

#: MPEG's clock, in which the common frame rates are exact.
_TIME_BASE = Fraction(1, 90000)
#: Outlines of one pixel stay sharp, and encoding is faster than prediction.
_ENCODER_OPTIONS = {"crf": "18", "preset": "veryfast"}


def write_video(path: Path, images: Iterable[np.ndarray], times: np.ndarray) -> None:
    """Write 8-bit RGB `images` as H.264 in MP4, each at its increasing time in seconds."""
    av = import_av()
    timestamps = np.rint((times - times[0]) / float(_TIME_BASE)).astype(np.int64)
    duration = int(np.median(np.diff(timestamps))) if len(times) > 1 else _TIME_BASE.denominator
    with av.open(str(path.absolute()), "w", format="mp4") as container:
        stream = container.add_stream("h264", 1 / (duration * _TIME_BASE), _ENCODER_OPTIONS)
        stream.cctx.time_base = _TIME_BASE
        stream.cctx.colorspace = av.video.reformatter.Colorspace.ITU601
        stream.cctx.max_b_frames = 0  # with them, MP4 misstates a variable rate's length
        for index, (pixels, timestamp) in enumerate(zip(images, timestamps.tolist())):
            height, width = pixels.shape[:2]
            # Chroma subsampling needs even sides.
            pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
            if index == 0:
                stream.cctx.height, stream.cctx.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.time_base = _TIME_BASE
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
