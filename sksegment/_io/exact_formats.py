"""Decoders for NumPy, JPEG 2000, PGM and PPM files, which Pillow rescales or cannot read."""

import math
import re
import struct
from typing import BinaryIO

import numpy as np

from sksegment._io.decoding import (
    AxisLayout,
    DecodedImage,
    ImageHeader,
    UnsupportedImageError,
    guess_axes,
)

#: The SOC and SIZ markers, which start a JPEG 2000 codestream.
CODESTREAM_START = b"\xff\x4f\xff\x51"

_PNM_COMMENT = rb"#[^\r\n]*[\r\n]"
_PNM_HEADER = re.compile(rb"P([2356])" + (rb"(?:\s|" + _PNM_COMMENT + rb")+(\d+)") * 3 + rb"\s")
#: Far longer than the comments that any tool writes.
_PNM_HEADER_BYTES = 1 << 16

CELLPOSE_PICKLE_CAUSE = (
    "it is a pickle, such as a Cellpose _seg.npy file, and loading one can run code. In Cellpose, "
    "choose File > Save masks as PNG/tif or run it with --save_tif; or save the array under "
    "'masks' with numpy.save"
)


class NumpyFile:
    """A file from `numpy.save`. Pickled content is rejected."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        if dtype.hasobject and not shape:
            raise UnsupportedImageError(CELLPOSE_PICKLE_CAUSE + ".")
        if dtype.kind not in "buif":
            raise UnsupportedImageError(
                f"it holds values of dtype {dtype}, not pixels. Save only the numeric array with "
                "numpy.save."
            )
        self.layout = AxisLayout(shape, guess_axes(shape))
        bands = self.layout.bands
        self.header = ImageHeader(self.layout.size, bands, pixel_bytes=bands * dtype.itemsize)

    def decode(self) -> DecodedImage:
        self.file.seek(0)
        pixels = self.layout.to_channels_last(np.load(self.file, allow_pickle=False))
        is_color = self.layout.bands == 3 and pixels.dtype == np.uint8
        return DecodedImage(
            pixels,
            has_channels=self.layout.bands > 1 and not is_color,
            may_be_stack=self.layout.band_axis == "Q",
        )


class Jpeg2000File:
    """A JP2 file or a raw codestream, decoded at its stored bit depth."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        _seek_codestream(file)
        # The SIZ segment: length, capabilities, image area, tile layout, band count, bit depth.
        right, bottom, left, top, bands, depth = struct.unpack(">8x4I16xHB", file.read(43))
        bits = (depth & 0x7F) + 1
        self.header = ImageHeader(
            (bottom - top, right - left),
            bands,
            pixel_bytes=bands * math.ceil(bits / 8),
            supports_windows=True,
        )

    def decode(self) -> DecodedImage:
        import imagecodecs

        self.file.seek(0)
        pixels = imagecodecs.jpeg2k_decode(self.file.read(), planar=False)
        bands = self.header.bands
        return DecodedImage(
            pixels, has_alpha=bands in (2, 4), alpha_may_be_band=True, has_channels=bands > 4
        )


def _seek_codestream(file: BinaryIO) -> None:
    """Seek to the start of the codestream, skipping any JP2 boxes before it."""
    start = 0
    while file.read(4) != CODESTREAM_START:
        file.seek(start)
        length, box_type = struct.unpack(">I4s", file.read(8))
        if length == 1:  # a 64-bit length follows
            (length,) = struct.unpack(">Q", file.read(8))
        if box_type == b"jp2c":
            return
        if length < 8:
            raise ValueError("it holds no image")
        start = file.seek(start + length)
    file.seek(start)


class PnmFile:
    """A PGM or PPM file, whose values are not rescaled by its declared maximum."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        match = _PNM_HEADER.match(file.read(_PNM_HEADER_BYTES))
        if match is None:
            raise ValueError("its header is damaged")
        magic_number, width, height, maximum = map(int, match.groups())
        self.data_offset = match.end()
        self.is_text = magic_number in (2, 3)
        self.dtype = np.dtype(">u2" if maximum > 255 else "u1")
        bands = 3 if magic_number in (3, 6) else 1
        self.header = ImageHeader((height, width), bands, pixel_bytes=bands * self.dtype.itemsize)

    def decode(self) -> DecodedImage:
        self.file.seek(self.data_offset)
        content = self.file.read()
        if self.is_text:
            values = np.array(re.sub(_PNM_COMMENT, b" ", content).split()).astype(self.dtype)
        else:
            values = np.frombuffer(content, self.dtype, len(content) // self.dtype.itemsize)
        size = self.header.stored_size
        shape = size if self.header.bands == 1 else (*size, 3)
        if len(values) < math.prod(shape):
            raise ValueError("it is truncated")
        return DecodedImage(values[: math.prod(shape)].reshape(shape))
