"""Slices that represent a volume in a thumbnail or a figure."""

import numpy as np

from sksegment._io.source import ImageSource, clip_window


def find_slice_axis(source: ImageSource) -> int:
    """Return the axis of acquisition: that of the coarsest spacing, and then the shortest."""
    spacing = np.round(np.divide(source.spacing, min(source.spacing)), 1) if source.spacing else 1
    return int(np.lexsort((source.size, -np.broadcast_to(spacing, 3)))[0])


def read_slices(source: ImageSource, axis: int, indices: list[int]) -> list[np.ndarray]:
    """Return the (height, width, bands) slices of a volume at `indices` along `axis`."""
    if not source.windowed:
        return list(np.moveaxis(source.read().take(indices, axis), axis, 0))
    window = clip_window(None, source.size)
    return [
        source.read((*window[:axis], slice(index, index + 1), *window[axis + 1 :])).squeeze(axis)
        for index in indices
    ]
