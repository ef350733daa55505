"""Decoders for Pillow images, and for the common formats whose headers Pillow reads."""

from typing import BinaryIO

import numpy as np
from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    PpmImagePlugin,
    WebPImagePlugin,
)

from sksegment._io.decoding import ORIENTATION_TAG, DecodedImage, ImageHeader, make_stack_error
from sksegment._io.nodata_tag import NODATA_TAG, parse_nodata

# Image.open applies Pillow's global pixel limit, which is below MAX_PIXELS; the plugins do not.
_PLUGINS = (
    PngImagePlugin.PngImageFile,
    JpegImagePlugin.JpegImageFile,
    BmpImagePlugin.BmpImageFile,
    GifImagePlugin.GifImageFile,
    PpmImagePlugin.PpmImageFile,
    WebPImagePlugin.WebPImageFile,
    AvifImagePlugin.AvifImageFile,
)
_GRAY_MODES = ("1", "L", "LA", "La", "I", "F")
_ALPHA_MODES = ("RGBA", "LA", "PA")
_DESCRIPTION_TAG = 270
_END_OF_JPEG = b"\xff\xd9"
#: The offset of a PNG file's bit depth, which is followed by its color type.
_PNG_DEPTH_OFFSET = 24


class PillowImage:
    """The current frame of a Pillow image."""

    def __init__(self, image: Image.Image) -> None:
        self.image = image
        tags = getattr(image, "tag_v2", {})
        self.is_imagej = str(tags.get(_DESCRIPTION_TAG)).startswith("ImageJ=")
        is_gray = image.mode.partition(";")[0] in _GRAY_MODES
        has_display_palette = self.is_imagej and image.mode == "P"
        self.header = ImageHeader(
            (image.height, image.width),
            bands=1 if is_gray or has_display_palette else 3,
            pixel_bytes=4,
            orientation=_read_orientation(image),
            has_alpha=image.has_transparency_data,
            nodata=parse_nodata(tags.get(NODATA_TAG)),
        )

    def decode(self) -> DecodedImage:
        image = self.image
        if image.mode in ("CMYK", "YCbCr", "HSV", "LAB", "RGBX"):
            image = image.convert("RGB")
        pixels = np.asarray(image)
        if image.mode == "1":
            pixels = pixels.view(np.uint8) > 0  # Pillow stores True as the byte 255
        return DecodedImage(
            pixels,
            palette=_read_palette(image),
            has_alpha=image.mode in _ALPHA_MODES,
            is_lossy=self.image.format in ("JPEG", "MPO", "AVIF"),
            text=dict(image.info.items()),
            nodata=self.header.nodata,
            palette_alpha=_read_palette_alpha(image),
            palette_is_display=self.is_imagej,
        )


class PillowFile(PillowImage):
    """A PNG, JPEG, BMP, GIF, WebP, AVIF or PBM file."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        image = _open_image(file)
        if getattr(image, "is_animated", False):
            raise make_stack_error(f"{getattr(image, 'n_frames', 'several')} frames")
        super().__init__(image)

    def decode(self) -> DecodedImage:
        if self.image.format == "PNG" and self._is_16_bit_color_png():
            return self._decode_16_bit_png()
        if self.image.format == "JPEG" and self.image.mode in ("L", "RGB"):
            return self._decode_jpeg()
        return super().decode()

    def _read_content(self) -> bytes:
        self.file.seek(0)
        return self.file.read()

    def _is_16_bit_color_png(self) -> bool:
        self.file.seek(_PNG_DEPTH_OFFSET)
        depth, color_type = self.file.read(2)
        return depth == 16 and color_type != 0

    def _decode_16_bit_png(self) -> DecodedImage:
        """Decode with imagecodecs, since Pillow truncates multichannel 16-bit PNGs to 8 bits."""
        import imagecodecs

        pixels = imagecodecs.png_decode(self._read_content())
        return DecodedImage(pixels, has_alpha=pixels.shape[2] in (2, 4))

    def _decode_jpeg(self) -> DecodedImage:
        """Decode directly into an array. A truncated file goes to Pillow, which rejects it."""
        import imagecodecs

        content = self._read_content()
        if not content.endswith(_END_OF_JPEG):
            return super().decode()
        return DecodedImage(imagecodecs.jpeg8_decode(content), is_lossy=True)


def _open_image(file: BinaryIO) -> Image.Image:
    for plugin in _PLUGINS:
        if plugin is AvifImagePlugin.AvifImageFile and not _is_avif(file):
            continue  # this plugin raises other exception types for other formats
        try:
            file.seek(0)
            return plugin(file)
        except (SyntaxError, OSError):
            continue
    raise ValueError(
        "it is damaged, or not a PNG, JPEG, TIFF, BMP, WebP, AVIF, GIF, JPEG 2000, PNM or NumPy "
        "image"
    )


def _is_avif(file: BinaryIO) -> bool:
    file.seek(0)
    prefix = file.read(32)
    return prefix[4:8] == b"ftyp" and b"avi" in prefix[8:]


def _read_orientation(image: Image.Image) -> int:
    if "exif" not in image.info:
        return 1
    return image.getexif().get(ORIENTATION_TAG, 1)


def _read_palette(image: Image.Image) -> np.ndarray | None:
    if image.mode not in ("P", "PA"):
        return None
    entries = np.reshape(image.getpalette() or [], (-1, 3))
    palette = np.zeros((256, 3), np.uint8)
    palette[: len(entries)] = entries
    return palette


def _read_palette_alpha(image: Image.Image) -> np.ndarray | None:
    if image.mode != "P" or not image.has_transparency_data:
        return None
    entries = image.crop((0, 0, 256, 1))  # keeps the palette and its transparency
    entries.putdata(range(256))
    return np.asarray(entries.convert("RGBA"))[0, :, 3]
