"""The protocol for writing a prediction by window."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from sksegment._io.source import Window


class WindowSink(Protocol):
    """Receives each pixel of one prediction once. The caller ends with `close` or `discard`."""

    def write(self, window: Window, values: np.ndarray) -> None:
        """Store the (*size) labels or (*size, classes) probabilities of `window`."""

    def close(self) -> None:
        """Complete the file."""

    def discard(self) -> None:
        """Abort writing, and delete what was written."""


@contextmanager
def close_or_discard(sink: WindowSink) -> Iterator[None]:
    """Close `sink` after the block, or discard it after an error."""
    try:
        yield
        sink.close()
    except BaseException:
        sink.discard()
        raise
