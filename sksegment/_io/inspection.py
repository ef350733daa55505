"""Choose how a set of 2-D images is read, from the headers of its files."""

from dataclasses import replace

import numpy as np

from sksegment._io.cache import decode_cached
from sksegment._io.files import is_file, read_header
from sksegment._io.frames.base import Frame
from sksegment._io.intensities import is_drawn_in_alpha
from sksegment._io.raster import RasterSource
from sksegment._io.reader import ImageReader, needs_gdal
from sksegment._io.sequence import LazySequence
from sksegment._io.sidecars import find_band_sidecars
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.paths import is_path
from sksegment._utils.progress import track_progress

#: The first non-blank file determines the role of alpha in a set, so a few files suffice.
_MAX_ALPHA_PROBE_FILES = 32


def create_image_reader(items: np.ndarray, bands: int | None) -> ImageReader:
    """Return the reader for all `items`. `bands` is the band count of a fitted model, if any."""
    reader = ImageReader(
        bands,
        as_float=any(isinstance(item, np.ma.MaskedArray) and item.mask.any() for item in items),
        use_alpha_only=_detect_alpha_only(items),
    )
    if bands is not None or not any(is_file(item) or isinstance(item, Frame) for item in items):
        return reader
    images = LazySequence(items, reader)
    band_counts, has_nodata = zip(
        *(_inspect_image(images, i) for i in track_progress(range(len(items)), "Checking images"))
    )
    bands = _resolve_band_count(images, band_counts)
    return replace(reader, bands=bands, as_float=reader.as_float or any(has_nodata))


def _inspect_image(images: LazySequence, index: int) -> tuple[int, bool]:
    """Return the band count of image `index` and whether it declares no-data, without decoding."""
    item = images.items[index]
    if isinstance(item, Frame):
        return item.bands, False
    if not is_file(item):
        return images.open_source(index).bands, False
    header = read_header(item)
    if is_path(item) and (needs_gdal(header) or find_band_sidecars(item)):
        source = RasterSource(item)
        bands = source.bands if needs_gdal(header) else header.bands
        return bands, source.dtype != source.stored_dtype
    return header.bands, header.nodata is not None


def _detect_alpha_only(items: np.ndarray) -> bool | None:
    """Return whether the first non-blank file is drawn in alpha only, or None if unknown."""
    for item in items[:_MAX_ALPHA_PROBE_FILES]:
        if not is_file(item) or not read_header(item).has_alpha:
            return None
        is_alpha_only = is_drawn_in_alpha(decode_cached(item))
        if is_alpha_only is not None:
            return is_alpha_only
    return None


def _resolve_band_count(images: LazySequence, band_counts: tuple[int, ...]) -> int:
    """Return the common band count, which is 3 for a mix of grayscale and color files."""
    if 3 in band_counts and set(band_counts) <= {1, 3, 4}:
        return 3
    mismatched = [
        images.format_sample(index)
        for index, bands in enumerate(band_counts)
        if bands != band_counts[0]
    ]
    if mismatched:
        raise ValueError(
            f"The first image has {band_counts[0]} band(s), unlike "
            f"{format_truncated_list(mismatched)}. Give all images the same bands. For stacks of "
            "slices, use VolumeSegmenter."
        )
    return band_counts[0]
