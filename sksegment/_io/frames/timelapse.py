"""Read a TIFF stack with a time axis one frame at a time."""

import math
import weakref
from pathlib import Path

import numpy as np
import tifffile

from sksegment._io.decoding import check_image_size
from sksegment._io.files import apply_orientation
from sksegment._io.frames.base import FrameFile
from sksegment._io.intensities import fill_with_nan, find_nodata, to_intensities
from sksegment._io.source import add_band_axis
from sksegment._io.tiff import TiffFile
from sksegment._io.volumes.ome import find_pixels_element, list_series_files
from sksegment._utils.paths import PathLike

#: The time units of OME and ImageJ in seconds.
_TIME_UNITS = {
    **dict.fromkeys(["ns", "nsec"], 1e-9),
    **dict.fromkeys(["µs", "μs", r"\u00b5s", "us", "usec", "µsec"], 1e-6),
    **dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], 1e-3),
    **dict.fromkeys(["s", "sec", "second", "seconds"], 1.0),
    **dict.fromkeys(["min", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}


class _StackDecoder:
    def __init__(self, path: str) -> None:
        handle = Path(path).open("rb")  # noqa: SIM115
        weakref.finalize(self, handle.close)
        self.file = TiffFile(handle, as_frames=True)
        series = self.file.series
        self._axis = self.file.frame_axis
        # The leading axes enumerate the pages, and the others are within a page.
        page_axis = next(
            axis
            for axis in range(series.ndim + 1)
            if math.prod(series.shape[axis:]) <= series.keyframe.size
        )
        self._page_grid = series.shape[:page_axis]
        self._page_shape = series.shape[page_axis:]

    def is_near(self, index: int) -> bool:
        return True

    def _read_page(self, number: int) -> np.ndarray:
        series = self.file.series
        if series.dataoffset is None:
            return series[number].asarray()
        # ImageJ writes a large stack as one page header, followed by the pixels of all pages.
        tiff = self.file.tiff
        tiff.filehandle.seek(series.dataoffset + number * series.keyframe.nbytes)
        return tiff.filehandle.read_array(tiff.byteorder + series.dtype.char, series.keyframe.size)

    def _read_stored(self, index: int) -> np.ndarray:
        if self._axis >= len(self._page_grid):  # tifffile saves 3 or 4 frames as color samples
            return self.file.series.asarray().take(index, self._axis)
        axes = [range(length) for length in self._page_grid]
        axes[self._axis] = range(index, index + 1)
        numbers = np.ravel_multi_index(np.ix_(*axes), self._page_grid).take(0, self._axis)
        pages = np.stack([self._read_page(number) for number in np.ravel(numbers).tolist()])
        return pages.reshape(np.shape(numbers) + self._page_shape)

    def read(self, index: int) -> np.ndarray:
        image = self.file.convert(self._read_stored(index))
        pixels = to_intensities(image)
        if image.nodata is not None:
            pixels = fill_with_nan(pixels, find_nodata(image.pixels, image.nodata))
        return apply_orientation(pixels, self.file.header.orientation)


class TimeLapse(FrameFile):
    """A TIFF stack whose frames are its time points or, for labels, its slices."""

    def __init__(self, path: PathLike) -> None:
        super().__init__(path)
        try:
            decoder = _StackDecoder(self.path)
            file = decoder.file
            check_image_size(file.header.size, file.header.pixel_bytes)
            pixels = add_band_axis(decoder.read(0))
            self.times = _read_times(file.tiff, file.series, file.series.shape[file.frame_axis])
        except (MemoryError, ImportError, PermissionError):
            raise
        except Exception as error:
            raise ValueError(f"Cannot read the frames of {self.path}: {error}") from error
        self.size = pixels.shape[:2]
        self.bands = pixels.shape[2]
        self.dtype = pixels.dtype
        self.band_metadata = file.header.band_metadata
        self.spacing = file.header.spacing
        if file.series.is_multifile:
            self.paths += map(str, list_series_files(file.series))

    def open_decoder(self) -> _StackDecoder:
        return _StackDecoder(self.path)


def _to_seconds(value: str | float | None, unit: str) -> float:
    return np.nan if value is None else float(value) * _TIME_UNITS.get(unit.lower(), np.nan)


def _read_times(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries, count: int) -> np.ndarray:
    """Return each frame's own time if all have one, and otherwise multiples of the interval."""
    metadata = tiff.imagej_metadata or {}
    interval = _to_seconds(metadata.get("finterval"), str(metadata.get("tunit", "sec")))
    if series.kind == "ome":
        pixels = find_pixels_element(tiff, series)
        times = np.full(count, np.nan)
        for plane in pixels.iterfind("{*}Plane"):
            time = _to_seconds(plane.get("DeltaT"), plane.get("DeltaTUnit", "s"))
            if (index := int(plane.get("TheT", 0))) < count:
                times[index] = np.fmin(times[index], time)  # that of the first channel
        if np.isfinite(times).all() and times.any():
            return times.round(9)
        if "TimeIncrement" in pixels.attrib:
            unit = pixels.get("TimeIncrementUnit", "s")
            interval = _to_seconds(pixels.get("TimeIncrement"), unit)
    return (np.arange(count) * (interval or np.nan)).round(9)
