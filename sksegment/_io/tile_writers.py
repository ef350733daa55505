"""Write the tiles of a compressed TIFF in any order, with rasterio or with tifffile."""

import errno
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol
from xml.etree import ElementTree

import numpy as np
import tifffile

from sksegment._io.decoding import OUTPUT_MARKER
from sksegment._io.geo import METADATA_SUFFIX, ignore_missing_georeference, import_geo
from sksegment._io.nodata_tag import NODATA_TAG
from sksegment._io.source import Window, cover_with_windows
from sksegment._utils.types import Size

#: GDAL's default tile side.
TILE_SIDE = 256
#: The fastest deflate. Higher levels take several times as long, for a fifth fewer bytes.
_COMPRESSION_LEVEL = 1
#: Classic TIFF is limited to 4 GiB, including the tags.
_CLASSIC_BYTES = 4_000_000_000
_GDAL_METADATA_TAG = 42112

Colors = Mapping[int, Sequence[int]]


@dataclass(frozen=True)
class TiffLayout:
    size: Size
    #: One no-data pixel, with the dtype and the (bands,) shape of the stored pixels.
    nodata: np.ndarray
    #: "minisblack", "rgb", or "palette" with `colors`.
    photometric: str = "minisblack"
    colors: Colors | None = None
    band_names: Sequence[str] = ()


class TileWriter(Protocol):
    def write_tiles(self, window: Window, pixels: np.ndarray) -> None:
        """Store the (height, width, bands) `pixels` of a `window` that holds whole tiles."""

    def close(self) -> None:
        """Complete the file."""

    def discard(self) -> None:
        """Release all resources, and delete what was written."""


class RasterioWriter:
    """GDAL compresses whole tiles at once, so its block cache does not grow with the image."""

    def __init__(self, path: Path, layout: TiffLayout, georeference: Mapping[str, object]) -> None:
        """`georeference` holds arguments of `rasterio.open`."""
        self._path = path
        self._has_crs = bool(georeference.get("crs"))
        path.touch()  # raises the specific OSError, where GDAL has only a message
        with ignore_missing_georeference():
            self._dataset = import_geo("rasterio").open(
                path.absolute(),
                "w",
                driver="GTiff",
                height=layout.size[0],
                width=layout.size[1],
                count=len(layout.nodata),
                dtype=layout.nodata.dtype,
                nodata=layout.nodata[0].item(),
                photometric=layout.photometric,
                tiled=True,
                blockxsize=TILE_SIDE,
                blockysize=TILE_SIDE,
                compress="deflate",
                zlevel=_COMPRESSION_LEVEL,
                bigtiff="if_safer",
                **georeference,
            )
        self._dataset.update_tags(TIFFTAG_SOFTWARE=OUTPUT_MARKER)
        if layout.colors:
            self._dataset.write_colormap(1, layout.colors)
        if layout.band_names:
            self._dataset.descriptions = layout.band_names

    def write_tiles(self, window: Window, pixels: np.ndarray) -> None:
        bounds = tuple((span.start, span.stop) for span in window)
        try:
            self._dataset.write(pixels.transpose(2, 0, 1), window=bounds)
        except OSError as error:
            raise self._make_write_error() from error

    def close(self) -> None:
        self._dataset.close()
        if not self._is_complete():
            raise self._make_write_error()

    def _is_complete(self) -> bool:
        """Check the file, since rasterio does not raise the errors that occur while closing it."""
        try:
            with tifffile.TiffFile(self._path) as tiff:
                page = tiff.pages.first
                ends = np.add(page.dataoffsets, page.databytecounts)
                has_tiles = all(page.databytecounts) and ends.max() <= tiff.filehandle.size
            with ignore_missing_georeference(), import_geo("rasterio").open(self._path) as dataset:
                has_crs = bool(dataset.crs or dataset.gcps[1])
        except (OSError, ValueError, IndexError):
            return False
        return bool(has_tiles) and (has_crs or not self._has_crs)

    def _make_write_error(self) -> OSError:
        message = "GDAL could not write the file. Check that the disk has free space"
        return OSError(errno.EIO, message, str(self._path))

    def discard(self) -> None:
        self._dataset.close()
        self._path.unlink(missing_ok=True)
        Path(f"{self._path}{METADATA_SUFFIX}").unlink(missing_ok=True)


class TifffileWriter:
    """Writes no georeference or colors. tifffile needs the tiles in order, so they are spooled."""

    def __init__(self, path: Path, layout: TiffLayout) -> None:
        self._path = path
        self._layout = layout
        self._tile_counts = [math.ceil(side / TILE_SIDE) for side in layout.size]
        self._tile = np.zeros((TILE_SIDE, TILE_SIDE, len(layout.nodata)), layout.nodata.dtype)
        # In the output directory, since the temporary directory may be small or in memory.
        self._spool = tempfile.TemporaryFile(dir=path.parent, prefix=".")  # noqa: SIM115

    def write_tiles(self, window: Window, pixels: np.ndarray) -> None:
        for tile_window in cover_with_windows(pixels.shape[:2], TILE_SIDE):
            row, column = (
                (outer.start + inner.start) // TILE_SIDE
                for outer, inner in zip(window, tile_window)
            )
            values = pixels[tile_window]
            self._tile.fill(0)
            self._tile[: values.shape[0], : values.shape[1]] = values
            self._spool.seek((row * self._tile_counts[1] + column) * self._tile.nbytes)
            self._spool.write(self._tile.data)

    def _read_tiles(self) -> Iterator[np.ndarray]:
        self._spool.seek(0)
        while content := self._spool.read(self._tile.nbytes):
            yield np.frombuffer(content, self._tile.dtype).reshape(self._tile.shape)

    def close(self) -> None:
        layout = self._layout
        band_count = len(layout.nodata)
        descriptions = ElementTree.Element("GDALMetadata")
        for band, name in enumerate(layout.band_names):
            attributes = {"name": "DESCRIPTION", "sample": str(band), "role": "description"}
            ElementTree.SubElement(descriptions, "Item", attributes).text = name
        tifffile.imwrite(
            self._path,
            self._read_tiles(),
            shape=(*layout.size, band_count) if band_count > 1 else layout.size,
            dtype=layout.nodata.dtype,
            photometric="rgb" if layout.photometric == "rgb" else "minisblack",
            planarconfig="contig",
            tile=(TILE_SIDE, TILE_SIDE),
            compression="zlib",
            compressionargs={"level": _COMPRESSION_LEVEL},
            maxworkers=1,  # with more, tifffile buffers hundreds of megabytes of tiles
            bigtiff=math.prod(self._tile_counts) * self._tile.nbytes > _CLASSIC_BYTES,
            software=OUTPUT_MARKER,
            metadata=None,
            extratags=[
                (NODATA_TAG, "s", 0, f"{layout.nodata[0]:g}", True),
                (_GDAL_METADATA_TAG, "s", 0, ElementTree.tostring(descriptions), True),
            ],
        )
        self._spool.close()

    def discard(self) -> None:
        self._spool.raw.close()  # without flushing, which would fail again on a full disk
        self._path.unlink(missing_ok=True)
