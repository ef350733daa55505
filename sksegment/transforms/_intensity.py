"""The public deterministic intensity transforms."""

import numpy as np
from torch import Tensor

from sksegment._data import equalization, intensity
from sksegment._data.batch import as_tensor
from sksegment._data.transformer import LazyTransformer


class RescaleIntensity(LazyTransformer, intensity.RescaleIntensity):
    """Scale each band of each image or volume by its own statistics, to float32.

    Use it where brightness has no fixed meaning, as in MRI and fluorescence. Images of any dtypes
    and ranges can then be mixed. No-data (NaN) is excluded from the statistics, and stays NaN.

    Parameters
    ----------
    method : "percentile" or "zscore", default="percentile"
        "percentile" maps the 1st percentile to 0 and the 99.8th to 1, and clips to -1..3. If both
        percentiles are in a constant or noisy background, the brightest object maps to 1 instead.
        "zscore" subtracts the mean and divides by the standard deviation.

    Attributes
    ----------
    background_ : tuple of (level, noise) pairs, or None
        In an estimator's ``intensity_step_``, each band's median and highest pixel noise in the
        rescaled training images. An image of pure noise is scaled to these.

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment.transforms import RescaleIntensity, apply
    >>> X = [np.uint8([[10, 20, 30]]), np.uint16([[1000, 3000, 5000]])]
    >>> apply(RescaleIntensity(), X)[0].tolist()
    [[[0.0, 0.5, 1.0]], [[0.0, 0.5, 1.0]]]
    """

    def _convert_array(self, array: np.ndarray) -> Tensor:
        # torch uses several threads, and checkpoint names hash the rounding of its sums.
        return as_tensor(array)


class EqualizeHistogram(LazyTransformer, equalization.EqualizeHistogram):
    """Equalize the histogram of each band of each image, in training and at prediction.

    Integers then span their dtype's range (16 bits at most), and floats 0 to 1.

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment.transforms import EqualizeHistogram, apply
    >>> apply(EqualizeHistogram(), np.uint8([[[10, 11, 12, 13, 14]]]))[0].tolist()
    [[[51, 102, 153, 204, 255]]]
    """
