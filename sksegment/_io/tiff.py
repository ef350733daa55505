"""The decoder for TIFF files, which follows their tags."""

from typing import BinaryIO

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from sksegment._io.decoding import (
    ORIENTATION_TAG,
    OUTPUT_MARKER,
    AxisLayout,
    DecodedImage,
    ImageHeader,
    guess_axes,
    make_stack_error,
)
from sksegment._io.imagej import apply_imagej_calibration
from sksegment._io.nodata_tag import NODATA_TAG, parse_nodata
from sksegment._io.tiff_bands import read_tiff_bands
from sksegment._io.tiff_spacing import read_tiff_grid
from sksegment._io.volumes.ome import check_no_missing_planes

#: Pixel scale, tie points, transformation, and the three parts of the key directory.
GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737)

_YCBCR_COEFFICIENTS_TAG = 529
_REFERENCE_BLACK_WHITE_TAG = 532
_JPEG_COMPRESSIONS = (
    COMPRESSION.JPEG,
    COMPRESSION.OJPEG,
    COMPRESSION.JPEG_LOSSY,
    COMPRESSION.ALT_JPEG,
)
_UNCONVERTED_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)
_ALPHA_SAMPLES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
#: The names of the auxiliary images that microscopes and slide scanners store.
_PREVIEW_NAMES = ("thumbnail", "label", "macro", "overview", "preview", "map")


class TiffFile:
    """The single image of a TIFF file, ignoring its previews, overviews and masks."""

    def __init__(self, file: BinaryIO, *, as_frames: bool = False) -> None:
        """With `as_frames`, describe one frame of a stack, which the caller passes to `convert`."""
        self.tiff = tifffile.TiffFile(file)
        self.series = _find_only_series(self.tiff)
        if self.series.kind == "ome":
            check_no_missing_planes(self.tiff, self.series)
        self.page = self.series.keyframe
        shape, axes = self.series.shape, _resolve_axes(self.series)
        if as_frames:
            axis = self.frame_axis = _find_frame_axis(self.series)
            axes = self.series.axes
            shape, axes = shape[:axis] + shape[axis + 1 :], axes[:axis] + axes[axis + 1 :]
        self.layout = AxisLayout(shape, axes)
        self.has_alpha = self.layout.band_axis == "S" and _ends_in_alpha(self.page)
        self.is_microscopy = self.tiff.is_imagej or self.tiff.is_ome
        self.header = self._read_header()

    def _read_header(self) -> ImageHeader:
        page = self.page
        bands = self.layout.bands
        is_indexed = page.photometric == PHOTOMETRIC.PALETTE and not self.is_microscopy
        band_metadata = read_tiff_bands(self.tiff, self.series, bands)
        if is_indexed or self._is_cmyk():
            bands = 3
            band_metadata = ()
        is_calibrated_by_imagej = any(band.stored_dtype for band in band_metadata)
        orientation = page.tags.valueof(ORIENTATION_TAG, 1)
        geotags = tuple((code, page.tags.valueof(code)) for code in GEO_TAGS if code in page.tags)
        has_windows = (
            orientation == 1 and self._is_readable_by_gdal() and not is_calibrated_by_imagej
        )
        has_mask = any(series.keyframe.is_mask for series in self.tiff.series)
        spacing = read_tiff_grid(self.tiff, self.series, self.layout.size).plane_spacing_mm
        if spacing and orientation in (5, 6, 7, 8):
            spacing = spacing[::-1]
        return ImageHeader(
            self.layout.size,
            bands,
            pixel_bytes=self.layout.bands * self.series.dtype.itemsize,
            orientation=orientation,
            spacing=spacing,
            nodata=parse_nodata(page.tags.valueof(NODATA_TAG)),
            geotags=geotags,
            supports_windows=has_windows,
            has_palette=is_indexed,
            has_footprint=has_windows and bool(geotags) and (self.has_alpha or has_mask),
            band_metadata=band_metadata,
            dtype=self.series.dtype,
        )

    def _is_readable_by_gdal(self) -> bool:
        """Return whether GDAL reads the same values as `decode`."""
        page = self.page
        is_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression in _JPEG_COMPRESSIONS
        is_unconverted = is_jpeg or page.photometric in _UNCONVERTED_PHOTOMETRICS
        page_shape = (page.imagelength, page.imagewidth, page.samplesperpixel)
        is_single_page = (*self.layout.size, self.layout.bands) == page_shape
        return is_unconverted and is_single_page and page.bitspersample != 1

    def _is_cmyk(self) -> bool:
        ink_count = self.page.samplesperpixel - len(self.page.extrasamples)
        return self.page.photometric == PHOTOMETRIC.SEPARATED and ink_count == 4

    def decode(self) -> DecodedImage:
        return self.convert(self.series.asarray())

    def convert(self, array: np.ndarray) -> DecodedImage:
        """Interpret the stored `array` of one image according to the tags."""
        page = self.page
        stored = self.layout.to_channels_last(array)
        pixels = apply_imagej_calibration(stored, self.tiff)
        decoded_image = DecodedImage(
            pixels,
            has_alpha=self.has_alpha,
            alpha_may_be_band=page.photometric != PHOTOMETRIC.PALETTE,
            is_lossy=page.compression in _JPEG_COMPRESSIONS,
            nodata=self.header.nodata,
            has_channels=self.layout.bands > 1 and not self._is_color(),
            may_be_stack=self.layout.band_axis == "Q",
        )
        if page.software == OUTPUT_MARKER and pixels.dtype.kind != "f":
            unlabelled = -1 if decoded_image.nodata is None else int(decoded_image.nodata)
            decoded_image.text[OUTPUT_MARKER] = str(unlabelled)
        if pixels is not stored:  # calibrated values do not index the display table
            return decoded_image
        if page.photometric == PHOTOMETRIC.PALETTE:
            decoded_image.palette = _read_palette(page)
            decoded_image.palette_is_display = self.is_microscopy
        elif page.photometric == PHOTOMETRIC.MINISWHITE:
            self._apply_min_is_white(decoded_image)
        elif self._is_cmyk():
            decoded_image.pixels = _convert_cmyk(pixels)
            decoded_image.has_alpha = False
        elif page.photometric == PHOTOMETRIC.YCBCR and not self._decodes_to_rgb():
            decoded_image.pixels = _convert_ycbcr(pixels, page)
        elif page.photometric == PHOTOMETRIC.CIELAB and self.layout.bands == 3:
            decoded_image.pixels = _convert_lab(pixels)
        return decoded_image

    def _is_color(self) -> bool:
        """Return whether the bands are color components, and not independent channels."""
        if self.layout.band_axis != "S":
            return False
        is_gray = self.page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
        return not is_gray or (self.has_alpha and self.layout.bands == 2)

    def _decodes_to_rgb(self) -> bool:
        """Return whether the codec has already converted YCbCr to RGB."""
        is_interleaved = self.page.planarconfig == tifffile.PLANARCONFIG.CONTIG
        return is_interleaved and self.page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS

    def _apply_min_is_white(self, decoded_image: DecodedImage) -> None:
        if self.tiff.is_imagej:  # ImageJ uses MINISWHITE for an inverting display table
            return
        if decoded_image.pixels.dtype == bool:
            # tifffile writes MINISWHITE for every boolean array, without inverting it.
            if not (self.tiff.is_shaped or self.page.software == "tifffile.py"):
                decoded_image.pixels = ~decoded_image.pixels
        elif decoded_image.pixels.dtype.kind == "u":
            decoded_image.black = 2**self.page.bitspersample - 1


def list_image_series(tiff: tifffile.TiffFile) -> list[tifffile.TiffPageSeries]:
    """Return the series of `tiff` that are neither previews nor masks."""

    def is_image(series: tifffile.TiffPageSeries) -> bool:
        page = series.keyframe
        is_preview = page.is_reduced or series.name.lower().startswith(_PREVIEW_NAMES)
        return not (is_preview or page.is_mask)

    return list(filter(is_image, tiff.series)) or tiff.series[:1]


def has_undeclared_pages(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> bool:
    """Return whether pages were appended to an ImageJ file after its description was written."""
    return tiff.is_imagej and len(series.levels) == 1 and len(tiff.pages) > len(series)


def _find_only_series(tiff: tifffile.TiffFile) -> tifffile.TiffPageSeries:
    images = list_image_series(tiff)
    if not images:
        raise ValueError("it holds no image")
    if len(images) > 1:
        raise make_stack_error(f"{len(images)} pages or positions")
    frame_count = (tiff.imagej_metadata or {}).get("frames", 1)
    if frame_count > 1 and images[0].kind == "generic":  # tifffile's fallback for missing data
        raise ValueError(f"it declares {frame_count} frames, but is truncated or damaged")
    if has_undeclared_pages(tiff, images[0]):
        raise make_stack_error(f"{len(tiff.pages)} pages")
    return images[0]


def _resolve_axes(series: tifffile.TiffPageSeries) -> str:
    """Return the axes of `series`. tifffile names all but the last two axes of an array Q."""
    if series.kind == "shaped" and "Q" in series.axes and series.ndim == 3:
        return guess_axes(series.shape)
    if series.kind == "shaped" and series.axes == "QQYX" and series.shape[0] == 1:
        return "Q" + guess_axes(series.shape[1:])
    return series.axes


def _find_frame_axis(series: tifffile.TiffPageSeries) -> int:
    """Return the index of the time axis or, if there is none, of the first axis of slices."""
    if "T" in series.axes:
        return series.axes.index("T")
    if series.axes[0] in "YC":
        raise ValueError(f"it holds one image with the axes {series.axes}. Use read_image.")
    return 0


def _ends_in_alpha(page: tifffile.TiffPage) -> bool:
    return len(page.extrasamples) == 1 and page.extrasamples[0] in _ALPHA_SAMPLES


def _read_palette(page: tifffile.TiffPage) -> np.ndarray:
    colors = page.colormap.T
    if colors.max() > 255:  # 16 bits, as specified; some writers store 8-bit values
        colors = colors >> 8
    return colors.astype(np.uint8)


def _get_full_scale(dtype: np.dtype) -> float:
    return 1.0 if dtype.kind == "f" else float(np.iinfo(dtype).max)


def _scale_to_dtype(colors: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Scale `colors` from [0, 1] to the range of `dtype`."""
    scaled = colors.clip(0, 1) * _get_full_scale(dtype)
    return (scaled if dtype.kind == "f" else np.rint(scaled)).astype(dtype)


def _convert_cmyk(pixels: np.ndarray) -> np.ndarray:
    transmittance = 1 - pixels[..., :4].astype(np.float32) / _get_full_scale(pixels.dtype)
    return _scale_to_dtype(transmittance[..., :3] * transmittance[..., 3:], pixels.dtype)


def _convert_ycbcr(pixels: np.ndarray, page: tifffile.TiffPage) -> np.ndarray:
    """Follow section 21 of TIFF 6.0, with libtiff's defaults for tags that are absent."""

    def read_fractions(code: int, default: list[float]) -> list[float]:
        rationals = page.tags.valueof(code)
        return default if rationals is None else np.divide(rationals[::2], rationals[1::2]).tolist()

    full_scale = _get_full_scale(pixels.dtype)
    middle = (full_scale + 1) / 2
    weights = read_fractions(_YCBCR_COEFFICIENTS_TAG, [0.299, 0.587, 0.114])
    default_levels = [0, full_scale, middle, full_scale, middle, full_scale]
    reference_levels = read_fractions(_REFERENCE_BLACK_WHITE_TAG, default_levels)
    black_levels, white_levels = np.array(reference_levels, np.float32).reshape(3, 2).T
    spans = np.array([full_scale, middle - 1, middle - 1], np.float32) / full_scale
    normalized = (pixels[..., :3] - black_levels) * spans / (white_levels - black_levels)
    luma, blue_chroma, red_chroma = np.moveaxis(normalized, -1, 0)
    red = luma + red_chroma * (2 - 2 * weights[0])
    blue = luma + blue_chroma * (2 - 2 * weights[2])
    green = (luma - weights[0] * red - weights[2] * blue) / weights[1]
    return _scale_to_dtype(np.dstack([red, green, blue]), pixels.dtype)


def _convert_lab(pixels: np.ndarray) -> np.ndarray:
    """Convert CIELAB to 8-bit sRGB with Pillow's color management."""
    high_bytes = (pixels >> 8 * (pixels.itemsize - 1)).astype(np.uint8)
    lab = Image.frombytes("LAB", pixels.shape[1::-1], high_bytes.tobytes())
    return np.asarray(lab.convert("RGB"))
