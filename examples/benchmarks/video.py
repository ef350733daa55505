"""Prediction of a long video, against the same frames as an array."""

import tempfile
from collections import deque
from itertools import islice
from pathlib import Path

import numpy as np
from measuring import time_call
from results import record_result

from sksegment import SegNetSegmenter
from sksegment._io.frames.encoding import write_video
from sksegment.datasets import make_shapes, read_frames

FRAME_COUNT = 10_000
#: The routes alternate in blocks of this many frames, so that both see the same machine load.
BLOCK_LENGTH = 1000


def get_resident_megabytes() -> float:
    """Read the current value from Linux. The peak would be that of the fit."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmRSS:")[1].split()[0]) / 1000


def benchmark_long_video() -> None:
    X, Y = make_shapes(16, 32, random_state=0)
    model = SegNetSegmenter(encoder="basic", depth=1, max_epochs=1, random_state=0).fit(X, Y)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "long.mp4")
        pictures = (np.roll(X[index // 100 % 16], index, 1) for index in range(FRAME_COUNT))
        write_video(path, pictures, np.arange(FRAME_COUNT) / 25)
        array = np.asarray(read_frames(path)[:BLOCK_LENGTH])
        model.predict(array[:100])
        masks, video_seconds = time_call(model.predict_iter, path)
        array_seconds = 0.0
        megabytes = []
        for _ in range(FRAME_COUNT // BLOCK_LENGTH):
            video_seconds += time_call(deque, islice(masks, BLOCK_LENGTH), 0)[1]
            megabytes.append(get_resident_megabytes())
            array_seconds += time_call(lambda: deque(model.predict_iter(array), 0))[1]
    record_result(
        f"Video of {FRAME_COUNT:,} frames of 32 x 32",
        {"s": video_seconds, "MB of growth": round(megabytes[-1] - megabytes[0])},
        "as an array",
        {"s": array_seconds},
    )
