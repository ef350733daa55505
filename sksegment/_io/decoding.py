"""Format-independent types for decoded files, their axis layout and their size limits."""

import math
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from sksegment._io.bands import BandMetadata
from sksegment._utils.types import Size

#: The limits for one image in memory.
MAX_PIXELS = 1 << 30
MAX_BYTES = 16 << 30
#: Marks files that this package wrote. In a PNG, its text is the value for unlabelled pixels.
OUTPUT_MARKER = "sksegment:unlabelled"
#: The code of the orientation tag, in EXIF and in TIFF.
ORIENTATION_TAG = 274

VOLUME_HINT = (
    "Read volumes with sksegment.datasets.read_volume or load_volume_folder, and segment them "
    "with VolumeSegmenter"
)


class UnsupportedImageError(ValueError):
    """A valid file that cannot be read as one image. The message includes the fix."""


class TimeLapseError(UnsupportedImageError):
    """A stack whose time points are each one image."""


@dataclass
class DecodedImage:
    """The stored pixels of a file, with EXIF orientation applied and no palette lookup."""

    pixels: np.ndarray
    palette: np.ndarray | None = None
    #: Whether the file declares its last band as alpha.
    has_alpha: bool = False
    is_lossy: bool = False
    text: dict[object, object] = field(default_factory=dict)
    #: The stored value that the file declares to mean no data.
    nodata: float | None = None
    #: Whether a third axis holds independent channels, not color components.
    has_channels: bool = False
    #: Whether the alpha band may be data: TIFF writers declare any fourth band as alpha.
    alpha_may_be_band: bool = False
    #: Whether the palette is only a display lookup table, as in ImageJ.
    palette_is_display: bool = False
    #: The alpha of each palette entry, if some are transparent.
    palette_alpha: np.ndarray | None = None
    #: The stored value of black, in a file where 0 is white.
    black: int | None = None
    #: Whether the bands were an unnamed leading axis, which could also be slices.
    may_be_stack: bool = False

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes


@dataclass(frozen=True)
class ImageHeader:
    """The properties of a file that are known without decoding its pixels."""

    stored_size: tuple[int, int]
    #: The band count when the file is read as an image.
    bands: int
    #: The size of one decoded pixel.
    pixel_bytes: int
    orientation: int = 1
    #: The calibrated height and width of a pixel in millimetres, after `orientation` is applied.
    spacing: tuple[float, ...] | None = field(default=None, kw_only=True)
    #: Whether it has transparency that an image does not keep as a band.
    has_alpha: bool = False
    nodata: float | None = None
    #: The GeoTIFF tags. Files with equal size and tags have the same georeference.
    geotags: tuple[tuple[int, object], ...] = ()
    #: Whether GDAL can read the same stored values by window.
    supports_windows: bool = False
    has_palette: bool = False
    #: Whether an alpha band or a mask page may mark where a georeferenced file has no data.
    has_footprint: bool = False
    band_metadata: BandMetadata = ()
    #: The stored dtype, in the formats that have `band_metadata`.
    dtype: np.dtype | None = None

    @property
    def size(self) -> tuple[int, int]:
        """The (height, width) after the EXIF orientation is applied."""
        height, width = self.stored_size
        if self.orientation in (5, 6, 7, 8):
            return width, height
        return height, width


class ImageDecoder(Protocol):
    """An open file of one format, whose header has been read."""

    header: ImageHeader

    def decode(self) -> DecodedImage:
        """Return the pixels, without applying the EXIF orientation."""


def format_shape(size: Size) -> str:
    return " x ".join(map(str, size))


def check_image_size(size: Size, pixel_bytes: int) -> None:
    """Raise ValueError if an image of `size` exceeds `MAX_PIXELS` or `MAX_BYTES`."""
    pixel_count = math.prod(size)
    byte_count = pixel_count * pixel_bytes
    if pixel_count > MAX_PIXELS or byte_count > MAX_BYTES:
        raise UnsupportedImageError(
            f"at {format_shape(size)} and {byte_count / 2**30:.1f} GiB, the image is past the "
            f"limit of {MAX_PIXELS:,} pixels or {MAX_BYTES >> 30} GiB in memory. Split it into "
            "tiles, or pass the path of a tiled TIFF, which the extra 'geo' reads by window."
        )


def guess_axes(shape: tuple[int, ...]) -> str:
    """Return axis names for an array saved without them. C is bands; Q is bands or slices."""
    if len(shape) != 3:
        return "Q" * (len(shape) - 2) + "YX"
    first, middle, last = shape
    has_few_bands = last <= 4 or last < min(first, middle)
    is_square_cube = first == middle and first > 4  # a hyperspectral tile
    return "YXC" if has_few_bands or is_square_cube else "QYX"


def make_stack_error(contents: str) -> UnsupportedImageError:
    """Return the error for a file that holds several images."""
    return UnsupportedImageError(
        f"it holds {contents}, not one image. {VOLUME_HINT}; or save each slice as a file. If "
        "these are the bands of one image, declare the axes: tifffile.imwrite(path, bands, "
        "metadata=dict(axes='CYX'))."
    )


class AxisLayout:
    """Locates the single (height, width[, bands]) image in an array with named axes."""

    #: tifffile's codes for samples, channels, wavelengths and an unnamed axis.
    _BAND_AXES = "SCEQ"

    def __init__(self, shape: tuple[int, ...], axes: str) -> None:
        if len(shape) < 2 or 0 in shape or "Y" not in axes or "X" not in axes:
            raise UnsupportedImageError(
                f"its shape is {shape}. Save a (height, width) or (height, width, bands) image."
            )
        spatial_axes = [axes.index("Y"), axes.index("X")]
        other_axes = [axis for axis in range(len(shape)) if axis not in spatial_axes]
        nonsingleton_axes = "".join(axes[axis] for axis in other_axes if shape[axis] > 1)
        if nonsingleton_axes in ("T", "TC", "CT", "TS"):
            raise TimeLapseError(
                f"it holds a time-lapse of {format_shape(shape)} with the axes {axes}, not one "
                "image. Read its frames with sksegment.datasets.read_frames, or pass its path to "
                f"an estimator. {VOLUME_HINT}."
            )
        if len(nonsingleton_axes) > 1 or nonsingleton_axes not in self._BAND_AXES:
            raise make_stack_error(f"a stack of {format_shape(shape)} with the axes {axes}")
        self.size = (shape[spatial_axes[0]], shape[spatial_axes[1]])
        self.bands = math.prod(shape[axis] for axis in other_axes)
        self.band_axis = nonsingleton_axes
        self._order = spatial_axes + other_axes
        self._keeps_band_axis = self.bands > 1 or axes == "YXC"

    def to_channels_last(self, array: np.ndarray) -> np.ndarray:
        image = array.transpose(self._order).reshape(*self.size, self.bands)
        return image if self._keeps_band_axis else image[..., 0]
