"""The bands that a model was trained on, and the check of new images against them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from sksegment._io.band_names import BandNames, are_placeholders
from sksegment._io.bands import get_band_names
from sksegment._io.empty_bands import scan_empty_bands
from sksegment._io.files import is_file, read_header
from sksegment._io.reader import ImageReader
from sksegment._io.sequence import LazySequence

if TYPE_CHECKING:
    from sksegment._data.dataset import CachedDataset


@dataclass(frozen=True, kw_only=True)
class BandSchema:
    """What the bands of a model's input mean."""

    #: None if bands are matched by position.
    names: BandNames | None = None
    #: Whether declared scales and offsets are applied. Earlier releases trained on stored values.
    uses_physical_values: bool = True
    #: The indices of the bands that have data in every training image.
    required_indices: tuple[int, ...] = ()

    def configure_reader(self, images: LazySequence) -> LazySequence:
        """Return `images` as the model reads them. Raise ValueError if one lacks a named band."""
        if images.is_dense or not isinstance(images.reader, ImageReader):
            return images
        reader = replace(
            images.reader, band_names=self.names, physical_values=self.uses_physical_values
        )
        images = LazySequence(images.items, reader)
        if self.names is not None:
            for index in range(len(images)):
                images.read_band_metadata(index)
        return images

    def fit_names(self, images: LazySequence) -> Self:
        """Learn the names of the first image that names all its bands, or else any of them."""
        if images.is_dense:
            return self
        bands = map(images.read_band_metadata, range(len(images)))
        all_names = map(_blank_repeated_names, map(get_band_names, bands))
        named = {names: index for index, names in enumerate(all_names) if any(names)}
        if not named or _mixes_gray_and_color(images):
            return self
        first = min(named, key=lambda names: not all(names) or are_placeholders(names))
        # Different names of the only band describe the images, for example by their dates.
        if len(named) > 1 and all(len(names) == 1 for names in named):
            return self
        for names, index in named.items():
            if len(names) > len(first):  # matching would drop its other bands
                raise ValueError(
                    f"{images.format_sample(named[first])} has the bands {list(first)}, but "
                    f"{images.format_sample(index)} has {list(names)}. Give all training images "
                    "the same bands."
                )
        return replace(self, names=first)

    def fit_required_bands(self, dataset: "CachedDataset", band_count: int) -> Self:
        """Learn which bands have data in every image."""
        is_required = np.ones(band_count, bool)
        for index in list_incomplete_candidates(dataset):
            is_required &= ~_find_missing_bands(dataset.samples.images, index)
        return replace(self, required_indices=tuple(np.flatnonzero(is_required).tolist()))

    def check_required_bands(self, images: LazySequence, indices: Iterable[int]) -> None:
        """Raise ValueError if a required band is all NaN in one of the images at `indices`."""
        for index in indices:
            is_missing = _find_missing_bands(images, index)
            missing = [
                band
                for band in np.flatnonzero(is_missing).tolist()
                if band in self.required_indices
            ]
            if missing:
                names = [(self.names and self.names[band]) or band for band in missing]
                raise ValueError(
                    f"The band(s) {names} of {images.format_sample(index)} are all NaN or "
                    "no-data, but every training image had data in them. Supply these bands, or "
                    "train a model without them."
                )


def read_mixed_calibrations_as_float(images: LazySequence) -> LazySequence:
    """Read all training images as float if only some have a calibration."""
    if images.is_dense or not isinstance(images.reader, ImageReader):
        return images
    bands = map(images.read_band_metadata, range(len(images)))
    if len({any(band.has_calibration for band in item_bands) for item_bands in bands}) == 1:
        return images
    return LazySequence(images.items, replace(images.reader, as_float=True))


def _blank_repeated_names(names: BandNames) -> BandNames:
    return tuple(name if names.count(name) == 1 else "" for name in names)


def _mixes_gray_and_color(images: LazySequence) -> bool:
    if not isinstance(images.reader, ImageReader) or images.reader.bands != 3:
        return False
    return any(is_file(item) and read_header(item).bands == 1 for item in images.items)


def list_incomplete_candidates(dataset: "CachedDataset") -> list[int]:
    """Return the samples that may lack a band, so that a complete data set is not read again."""
    summaries = dataset.summaries.values()
    if any(len(set(summary.count)) > 1 for summary in summaries):
        return list(range(len(dataset.is_used)))
    if any(summary.dtype.startswith("float") and len(summary.count) > 1 for summary in summaries):
        return np.flatnonzero(~dataset.is_used).tolist()  # these have no summary
    return []


def _find_missing_bands(images: LazySequence, index: int) -> np.ndarray:
    """Return the mask of all-NaN bands. An image without any data is valid, and lacks none."""
    is_empty = scan_empty_bands(images.open_source(index))
    return is_empty & ~is_empty.all()
