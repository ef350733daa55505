"""Write predictions of any size as tiled, compressed TIFFs with their scene's georeference."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from sksegment._io.geo import has_rasterio, import_geo
from sksegment._io.georeferencing import find_control_points
from sksegment._io.sinks import WindowSink
from sksegment._io.source import ImageSource, Window, clip_window, find_overlap, get_window_size
from sksegment._io.tile_writers import (
    TILE_SIDE,
    Colors,
    RasterioWriter,
    TifffileWriter,
    TiffLayout,
    TileWriter,
)
from sksegment._utils.paths import name_write_errors, sync_file

#: The label of a color is 0x1RRGGBB.
_COLOR_BIT = 1 << 24
#: A call to GDAL costs as much as compressing a tile of labels, so tiles are written in blocks.
#: A taller block would take more memory, since one row of blocks can be incomplete.
_BLOCK_SIZE = (TILE_SIDE, 8 * TILE_SIDE)


@dataclass
class _OpenBlock:
    values: np.ndarray
    missing_pixels: int


class _TiffSink:
    """Assembles windows into blocks, and writes each once. Only incomplete blocks are in memory."""

    def __init__(
        self,
        path: Path,
        source: ImageSource,
        layout: TiffLayout,
        convert: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        """`convert` maps the values of a window to (height, width, bands) stored pixels."""
        self._path = path
        self._layout = layout
        self._convert = convert
        self._open_blocks: dict[tuple[int, int], _OpenBlock] = {}
        self._missing_blocks = int(np.ceil(np.divide(layout.size, _BLOCK_SIZE)).prod())
        path.parent.mkdir(parents=True, exist_ok=True)
        self._writer = _open_tile_writer(path, source, layout)

    def write(self, window: Window, values: np.ndarray) -> None:
        size, nodata = self._layout.size, self._layout.nodata
        window = clip_window(window, size)
        stored = self._convert(np.asarray(values))
        rows, columns = (
            range(span.start - span.start % side, span.stop, side)
            for span, side in zip(window, _BLOCK_SIZE)
        )
        for corner in product(rows, columns):
            spans = (slice(start, start + side) for start, side in zip(corner, _BLOCK_SIZE))
            area = clip_window(tuple(spans), size)
            if corner not in self._open_blocks:
                block_size = get_window_size(area)
                empty = np.empty((*block_size, len(nodata)), nodata.dtype)
                self._open_blocks[corner] = _OpenBlock(empty, math.prod(block_size))
            block = self._open_blocks[corner]
            in_block, in_window = find_overlap(area, window)
            block.values[in_block] = stored[in_window]
            block.missing_pixels -= math.prod(get_window_size(in_block))
            if not block.missing_pixels:
                with name_write_errors(self._path):
                    self._writer.write_tiles(area, self._open_blocks.pop(corner).values)
                self._missing_blocks -= 1

    def close(self) -> None:
        try:
            if self._missing_blocks or self._open_blocks:
                raise RuntimeError(f"Not every pixel of {self._path} was written exactly once.")
            with name_write_errors(self._path):
                self._writer.close()
                sync_file(self._path)
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        self._open_blocks.clear()
        self._writer.discard()


def is_scene(source: ImageSource) -> bool:
    """Return whether the results of `source` are tiled TIFFs, for its size or its georeference."""
    return source.windowed or source.georeference is not None or bool(find_control_points(source))


def _open_tile_writer(path: Path, source: ImageSource, layout: TiffLayout) -> TileWriter:
    if (georeference := source.georeference) is not None:
        transform = import_geo("rasterio").Affine(*georeference.transform)
        return RasterioWriter(path, layout, {"crs": georeference.crs, "transform": transform})
    control_points = find_control_points(source)
    # GDAL needs no uncompressed copy on disk, which matters for an image larger than memory.
    if control_points or (source.windowed and has_rasterio()):
        return RasterioWriter(path, layout, control_points)
    return TifffileWriter(path, layout)


def _find_unused_value(used_values: Iterable[int], max_value: int) -> int | None:
    """Return the largest value from 0 to `max_value` that is not in `used_values`, or None."""
    used = set(used_values)
    return next((value for value in range(max_value, -1, -1) if value not in used), None)


def open_label_sink(
    path: Path, source: ImageSource, labels: Iterable[int], colors: Colors | None = None
) -> WindowSink:
    """Open a file for `labels` in the narrowest dtype. Negative values are written as no-data."""
    classes = sorted(int(label) for label in labels)
    if classes[-1] >= _COLOR_BIT and all(label <= 255 or label >= _COLOR_BIT for label in classes):
        sink = _open_color_sink(path, source, classes)
        if sink is not None:
            return sink
    layout = TiffLayout(source.size, np.array([-1], np.int32))
    for dtype in (np.uint8, np.uint16):
        max_value = np.iinfo(dtype).max
        unused_value = _find_unused_value(classes, max_value)
        if classes[-1] <= max_value and unused_value is not None:
            photometric = "palette" if colors else "minisblack"
            layout = TiffLayout(source.size, np.array([unused_value], dtype), photometric, colors)
            break

    def convert(values: np.ndarray) -> np.ndarray:
        stored = values.astype(layout.nodata.dtype)
        stored[values < 0] = layout.nodata[0]
        return stored[..., None]

    return _TiffSink(path, source, layout, convert)


def _open_color_sink(path: Path, source: ImageSource, classes: list[int]) -> WindowSink | None:
    """Open an RGB file for color labels, or return None if no level is free for no-data."""
    packed = np.array([label if label > 255 else label * 0x010101 for label in classes])
    table = (packed[:, None] >> [16, 8, 0]) & 255
    unused_value = _find_unused_value(table.ravel().tolist(), 255)
    if unused_value is None:
        return None
    table = np.vstack([[unused_value] * 3, table]).astype(np.uint8)

    def convert(values: np.ndarray) -> np.ndarray:
        return table[np.searchsorted(classes, values, side="right")]

    return _TiffSink(path, source, TiffLayout(source.size, table[0], "rgb"), convert)


def open_channel_sink(path: Path, source: ImageSource, names: list[str]) -> WindowSink:
    """Open a file with one band of 0 and 1 for each of `names`. Negative values are no-data."""
    layout = TiffLayout(source.size, np.full(len(names), 255, np.uint8), band_names=names)
    return _TiffSink(path, source, layout, lambda values: values.astype(np.uint8))  # -1 is 255


def open_probability_sink(path: Path, source: ImageSource, labels: Iterable[int]) -> WindowSink:
    """Open a file with one float32 band per label, named after it. NaN is no-data."""
    names = [str(int(label)) for label in labels]
    layout = TiffLayout(source.size, np.full(len(names), np.nan, np.float32), band_names=names)
    return _TiffSink(path, source, layout, np.asarray)
