"""N-D image sources, which have metadata and are read by window, and window arithmetic."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import DTypeLike

from sksegment._io.bands import BandConversion, BandMetadata
from sksegment._io.metadata import NO_METADATA, SampleMetadata
from sksegment._io.volumes.grid import VoxelGrid
from sksegment._utils.types import Size

#: One slice for each spatial axis. Steps are not allowed.
Window = tuple[slice, ...]


@dataclass(frozen=True)
class Georeference:
    """The mapping from the pixels of an image to map coordinates."""

    #: The coordinate reference system as WKT, if the file names one.
    crs: str | None
    #: (a, b, c, d, e, f), where x = a * column + b * row + c and y = d * column + e * row + f.
    transform: tuple[float, ...]

    def to_map_coordinates(self, points: np.ndarray) -> np.ndarray:
        """Return the map coordinates of (..., 2) `points` in (column, row) pixel coordinates."""
        matrix = np.reshape(self.transform, (2, 3))
        return points @ matrix[:, :2].T + matrix[:, 2]

    def to_pixel_coordinates(self, points: np.ndarray) -> np.ndarray:
        """Return the (column, row) pixel coordinates of (..., 2) `points` in map coordinates."""
        matrix = np.reshape(self.transform, (2, 3))
        return (points - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T

    def crop(self, window: Window) -> "Georeference":
        """Return the georeference of `window`."""
        rows, columns = window
        x, y = self.to_map_coordinates(np.array([columns.start, rows.start])).tolist()
        a, b, _, d, e, _ = self.transform
        return Georeference(self.crs, (a, b, x, d, e, y))


def clip_window(window: Window | None, size: Size) -> Window:
    """Return `window` with explicit bounds within `size`. None selects the whole image."""
    if window is None:
        return tuple(slice(0, length) for length in size)
    return tuple(slice(*axis_slice.indices(length)[:2]) for axis_slice, length in zip(window, size))


def get_window_size(window: Window) -> Size:
    """Return the size of a `window` that has explicit bounds."""
    return tuple(axis_slice.stop - axis_slice.start for axis_slice in window)


def cover_with_windows(size: Size, side: int | Size = 1024, gap: int = 0) -> Iterator[Window]:
    """Yield windows in row-major order. With `gap` 0, they partition an image of `size`."""
    sides = np.broadcast_to(side, len(size)).tolist()
    axis_slices = [
        [slice(start, min(start + step, length)) for start in range(0, length, step + gap)]
        for length, step in zip(size, sides)
    ]
    return product(*axis_slices)


def find_overlap(first: Window, second: Window) -> tuple[Window, Window]:
    """Return the intersection of two windows, relative to `first` and relative to `second`."""
    in_first = []
    in_second = []
    for one, other in zip(first, second):
        start = max(one.start, other.start)
        stop = max(start, min(one.stop, other.stop))
        in_first.append(slice(start - one.start, stop - one.start))
        in_second.append(slice(start - other.start, stop - other.start))
    return tuple(in_first), tuple(in_second)


def find_missing(pixels: np.ndarray) -> np.ndarray | None:
    """Return the mask of the (..., bands) `pixels` that are NaN in all bands, or None if empty."""
    if pixels.dtype.kind != "f":
        return None
    missing = np.isnan(pixels[..., 0])
    if missing.any():
        for band in range(1, pixels.shape[-1]):
            missing &= np.isnan(pixels[..., band])
    return missing if missing.any() else None


def add_band_axis(image: np.ndarray, spatial_axes: int = 2) -> np.ndarray:
    """Add the band axis to an image that has none."""
    return image[..., None] if image.ndim == spatial_axes else image


class ImageSource(ABC):
    """An image, a volume or a label raster. Sources are picklable and thread-safe."""

    #: The lengths of the spatial axes.
    size: Size
    bands: int
    #: The dtype that `read` returns.
    dtype: np.dtype
    axes: str = "YX"
    georeference: Georeference | None = None
    #: The physical length of a pixel along each spatial axis, in the unit of `grid` or of
    #: `georeference`, and otherwise in millimetres.
    spacing: tuple[float, ...] | None = None
    #: The voxel grid of a volume, if its file declares one.
    grid: VoxelGrid | None = None
    #: Whether `read` decodes only the window. If so, the whole image may not fit in memory.
    windowed: bool = False
    #: The path of the underlying file, if any.
    path: str | None = None
    #: The name and calibration of each band. `ImageReader` applies them.
    band_metadata: BandMetadata = ()
    #: For a frame of a video or time-lapse, its index in the file and its time in seconds.
    frame_index: int | None = None
    time: float = np.nan

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.size, self.bands)

    @property
    def pixel_bytes(self) -> int:
        return self.bands * self.dtype.itemsize

    @abstractmethod
    def read(self, window: Window | None = None) -> np.ndarray:
        """Return the (*size, bands) pixels of `window`. They may be shared: do not modify them.

        No-data is NaN in an image, and -1 in labels.
        """

    def copy_metadata_from(self, other: "ImageSource") -> None:
        """Copy the size, axes and file metadata of `other`."""
        self.size = other.size
        self.axes = other.axes
        self.spacing = other.spacing
        self.grid = other.grid
        self.windowed = other.windowed
        self.path = other.path
        self.frame_index = other.frame_index
        self.time = other.time

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(), dtype=dtype)


class ArraySource(ImageSource):
    """An array in memory, with or without a band axis."""

    def __init__(
        self, array: np.ndarray, axes: str = "YX", *, georeference: Georeference | None = None
    ) -> None:
        self.array = add_band_axis(array, len(axes))
        self.size = self.array.shape[:-1]
        self.bands = self.array.shape[-1]
        self.dtype = array.dtype
        self.axes = axes
        self.georeference = georeference

    def read(self, window: Window | None = None) -> np.ndarray:
        return self.array[clip_window(window, self.size)]


class DecodedSource(ImageSource):
    """An image that can only be decoded whole. It decodes on demand and retains no pixels."""

    def __init__(
        self,
        decode: Callable[[], np.ndarray],
        axes: str = "YX",
        *,
        size: Size | None = None,
        metadata: SampleMetadata = NO_METADATA,
    ) -> None:
        self.decode = decode
        self.axes = axes
        self.metadata = metadata
        self.grid = metadata.grid
        self.spacing = metadata.spacing
        self.band_metadata = metadata.bands
        if size is not None:
            self.size = size

    @cached_property
    def georeference(self) -> Georeference | None:  # type: ignore[override]
        return self.metadata.georeference

    def read(self, window: Window | None = None) -> np.ndarray:
        array = add_band_axis(self.decode(), len(self.axes))
        return array[clip_window(window, array.shape[:-1])]

    @cached_property
    def _layout(self) -> tuple[tuple[int, ...], np.dtype]:
        array = self.read()
        return array.shape, array.dtype

    @cached_property
    def size(self) -> Size:  # type: ignore[override]
        return self._layout[0][:-1]

    @cached_property
    def bands(self) -> int:  # type: ignore[override]
        return self._layout[0][-1]

    @cached_property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self._layout[1]


class DerivedSource(ImageSource):
    """A view of another source. Properties that require decoding are evaluated lazily."""

    def __init__(self, source: ImageSource) -> None:
        self.source = source
        self.copy_metadata_from(source)
        self.band_metadata = source.band_metadata

    @property
    def georeference(self) -> Georeference | None:  # type: ignore[override]
        return self.source.georeference

    @cached_property
    def _first_pixel(self) -> np.ndarray:
        return self.read((slice(0, 1),) * len(self.axes)).copy()

    @property
    def bands(self) -> int:  # type: ignore[override]
        return self._first_pixel.shape[-1]

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self._first_pixel.dtype


class MappedSource(DerivedSource):
    """A view of another source through a pixelwise function."""

    def __init__(
        self,
        source: ImageSource,
        convert: Callable[[np.ndarray], np.ndarray],
        band_metadata: BandMetadata = (),
    ) -> None:
        super().__init__(source)
        self.band_metadata = band_metadata
        self.convert = convert

    def read(self, window: Window | None = None) -> np.ndarray:
        return add_band_axis(self.convert(self.source.read(window)), len(self.axes))


class ConvertedSource(MappedSource):
    """A view of the bands that a `BandConversion` selects and calibrates."""

    def __init__(self, source: ImageSource, conversion: BandConversion) -> None:
        super().__init__(source, conversion, conversion.get_output_bands(source.dtype))
        self._dtype = conversion.get_output_dtype(source.dtype)

    @property
    def bands(self) -> int:  # type: ignore[override]
        return len(self.band_metadata)

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self._dtype
