"""2-D images in chunked stores."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from sksegment._io.decoding import VOLUME_HINT
from sksegment._io.raster import needs_windows
from sksegment._io.source import ImageSource, Window, clip_window
from sksegment._io.store_paths import has_store_suffix
from sksegment._io.volumes.chunked import ChunkedVolume
from sksegment._io.volumes.formats import find_volume_format
from sksegment._utils.paths import is_path


class StoreImage(ImageSource):
    """A dataset that has one slice."""

    def __init__(self, volume: ChunkedVolume) -> None:
        if volume.size[0] > 1:
            raise ValueError(f"{volume.path} has {volume.size[0]} slices. {VOLUME_HINT}.")
        self.volume = volume
        self.path = volume.path
        self.size = volume.size[1:]
        self.spacing = volume.grid.plane_spacing_mm
        self.bands = volume.bands
        self.dtype = volume.dtype
        self.band_metadata = volume.band_metadata
        self.windowed = needs_windows(self.size, self.pixel_bytes)

    def read(self, window: Window | None = None) -> np.ndarray:
        return self.volume.read((slice(0, 1), *clip_window(window, self.size)))[0]


def open_store_images(items: Iterable[object]) -> Iterator[object]:
    """Yield `items`, with a source instead of each path of a store."""
    for item in items:
        if is_path(item) and has_store_suffix(os.fspath(item)):
            path = Path(item).expanduser()
            volume_format = find_volume_format(path)
            if volume_format and isinstance(volume := volume_format.open(path), ChunkedVolume):
                yield StoreImage(volume)
                continue
        yield item
