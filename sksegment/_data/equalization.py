"""Histogram equalization."""

from dataclasses import dataclass

import numpy as np

from sksegment._data.chunks import stack_arrays
from sksegment._data.transform import PixelTransform


def _equalize_band(band: np.ndarray) -> np.ndarray:
    if band.dtype.kind == "f":
        from skimage import exposure  # a slow import

        result = band.copy()
        is_valid = ~np.isnan(band)
        if is_valid.any():
            result[is_valid] = exposure.equalize_hist(band[is_valid])
        return result
    # equalize_hist interpolates at every pixel, and has a bin for every value of wide integers.
    if band.itemsize > 2:
        ranks = np.searchsorted(np.unique(band), band)
    else:
        ranks = band.astype(np.intp) - int(band.min())
    cdf = np.bincount(ranks.ravel()).cumsum() / band.size
    max_value = 1 if band.dtype == bool else min(np.iinfo(band.dtype).max, 65535)
    return np.rint(max_value * cdf).astype(band.dtype).take(ranks)


def _equalize_image(image: np.ndarray) -> np.ndarray:
    return np.stack([_equalize_band(band) for band in np.moveaxis(image, -1, 0)], axis=-1)


@dataclass(eq=False)
class EqualizeHistogram(PixelTransform):
    """Equalize the histogram of each band of each image."""

    def process_images(self, images: np.ndarray) -> np.ndarray:
        return stack_arrays(list(map(_equalize_image, images)))
