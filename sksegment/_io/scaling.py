"""Pixel statistics learned in `fit`, and checks that later images are on the same scale."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from sksegment._io.checks import check_bands
from sksegment._io.summary import PixelSummary, find_levels, find_peak, find_polarities
from sksegment._utils.serialization_tags import serialization_tag

#: 12-bit values differ from 8-bit and 16-bit ones by 16; this allows for variation between images.
_BIT_DEPTH_FACTOR = 12
#: The minimum fraction of training images with one polarity, and the minimum image count.
_MIN_POLARITY_FRACTION = 0.9
_MIN_POLARITY_IMAGES = 10


@serialization_tag("Scaling")
@dataclass(frozen=True)
class Scaling:
    """The mean and standard deviation of each band, and the value range of the training images.

    Model files store these fields. A field at its default disables its check.
    """

    mean: np.ndarray
    std: np.ndarray
    dtype: str
    #: The minimum and maximum peak of the summaries.
    dimmest: float
    brightest: float
    #: The minimum and maximum level (see `find_levels`) of the images.
    lowest_level: float = 0.0
    highest_level: float = 0.0
    #: The polarity: -1 if the images had a dark background, and 1 if they had a bright one.
    ground: int = 0

    @classmethod
    def from_summaries(
        cls,
        summaries: Mapping[str, PixelSummary],
        previous: "Scaling | None",
        *,
        keep_polarity: bool = False,
    ) -> "Scaling":
        """Compute the scaling of a set. A warm start keeps `previous`, which the set must match.

        With `keep_polarity`, later images must have the background polarity of the set.
        """
        _check_same_bands_and_dtype(summaries)
        summary_list = list(summaries.values())
        mean, std = _pool_moments(summary_list)
        peaks = [summary.peak for summary in summary_list if summary.peak] or [0.0]
        levels = [level for summary in summary_list for level in summary.levels if level] or [0.0]
        # A constant band is scaled by the peak of the images, so that their unit does not matter.
        std = np.where(std > 1e-6 * np.abs(mean), std, max(peaks) or 1.0)
        learned = cls(
            mean,
            std,
            dtype=summary_list[0].dtype,
            dimmest=min(peaks),
            brightest=max(peaks),
            lowest_level=min(levels),
            highest_level=max(levels),
            ground=_detect_polarity(summary_list) if keep_polarity else 0,
        )
        return learned if previous is None else previous._extend(learned)

    def _extend(self, new: "Scaling") -> "Scaling":
        """Return this scaling, widened to accept the images that `new` was computed from."""
        # Represent the set by two pixels: its mean and its peak.
        typical = np.stack([new.mean, np.full_like(new.mean, new.brightest)]).astype(new.dtype)
        check_bands(typical[None].shape, len(self.mean), "the new images")
        self._check_range(typical[None, None], "the new images")
        if self._has_other_bit_depth(np.array([new.brightest]), np.array([new.highest_level])):
            raise self._make_range_error("the new images", new.dtype, new.brightest)
        return replace(
            self,
            lowest_level=min(self.lowest_level, new.lowest_level),
            highest_level=self.highest_level and max(self.highest_level, new.highest_level),
            ground=self.ground if new.ground == self.ground else 0,
        )

    def check(self, images: np.ndarray, name: str) -> None:
        """Raise ValueError if (n, *size, bands) `images` cannot be on the training scale."""
        check_bands(images.shape[1:], len(self.mean), name)
        self._check_range(images, name)
        self._check_bit_depth(images, name)
        if self.ground and images.ndim == 4:
            self._check_polarity(images, name)

    def _check_range(self, images: np.ndarray, name: str) -> None:
        """Raise ValueError for the range of another dtype, such as 0..1 instead of 0..255."""
        if images.dtype.kind != "f" and images.dtype.name == self.dtype:
            return
        peak = find_peak(images, name)
        if peak and (self._is_too_dark(peak, images.dtype) or self._is_too_bright(peak, images)):
            raise self._make_range_error(name, images.dtype.name, peak)

    def _is_too_dark(self, peak: float, dtype: np.dtype) -> bool:
        if _get_dtype_family(dtype) == _get_dtype_family(self.dtype):
            return peak <= 1 and self.dimmest > 64
        is_unit_range = peak <= 1 and self.brightest > 4
        is_eight_bit = dtype == np.uint8 and self.brightest > 1000
        return is_unit_range or is_eight_bit or peak < self.dimmest / 16

    def _is_too_bright(self, peak: float, images: np.ndarray) -> bool:
        if peak <= _BIT_DEPTH_FACTOR * self.brightest or not self.brightest:
            return False
        # A single hot pixel is not a change of scale, so the mean must have grown too.
        return bool(np.nanmean(np.abs(images)) > 6 * np.max(np.abs(self.mean) + self.std / 4))

    def _check_bit_depth(self, images: np.ndarray, name: str) -> None:
        """Raise ValueError for another bit depth in the same dtype, such as 12 bits for 16."""
        # If 8-bit training images used their range, other 8-bit images differ only in exposure.
        is_eight_bit = 255 / _BIT_DEPTH_FACTOR < self.brightest <= 255
        if not self.highest_level or (is_eight_bit and images.dtype == np.uint8):
            return
        peaks = np.fmax.reduce(np.abs(images.reshape(len(images), -1)), axis=1).astype(float)
        is_suspect = (peaks > 3 * self.brightest) | (peaks < self.brightest / 4)
        if is_suspect.any():
            peaks = peaks[is_suspect]
            if self._has_other_bit_depth(peaks, find_levels(images[is_suspect])):
                raise self._make_range_error(name, images.dtype.name, peaks.max())

    def _has_other_bit_depth(self, peaks: np.ndarray, levels: np.ndarray) -> bool:
        """Return whether peak and level both moved. Empty or full images move only one."""
        if not self.highest_level:
            return False
        is_brighter = (peaks > 3 * self.brightest) & (levels > 6 * self.highest_level)
        if self.brightest <= 255:  # dark frames are normal in an 8-bit or unit range
            return bool(is_brighter.any())
        is_darker = (peaks < self.brightest / _BIT_DEPTH_FACTOR) & (levels < self.lowest_level / 10)
        if self.brightest > 1000:  # a peak within 8 bits is further evidence
            is_darker |= (peaks <= 255) & (levels < self.lowest_level / 4)
        return bool((is_brighter | (is_darker & (levels > 0))).any())

    def _make_range_error(self, name: str, dtype: str, peak: float) -> ValueError:
        return ValueError(
            f"The value range of {name} ({dtype}, up to {peak:g}) does not match the training "
            f"images ({self.dtype}, up to {self.brightest:g}). Rescale it to that range, or train "
            "with intensity='image', which scales each image separately with RescaleIntensity."
        )

    def _check_polarity(self, images: np.ndarray, name: str) -> None:
        # Test the corners first: it is cheap, and they rarely have the foreground's intensity.
        corners = images[:, [0, 0, -1, -1], [0, -1, 0, -1]].mean(axis=(1, 2))
        is_suspect = (self.mean.mean() - corners) * self.ground > self.std.mean()
        if is_suspect.any() and (find_polarities(images[is_suspect]) == -self.ground).any():
            descriptions = ["light on a dark background", "dark on a light background"]
            expected, actual = descriptions if self.ground < 0 else descriptions[::-1]
            raise ValueError(
                f"The training images were all {expected}, but {name} has the other polarity, "
                f"{actual}. Invert such images (255 - image for 8 bits), or train on both "
                "polarities."
            )


def has_mixed_dtypes(summaries: Mapping[str, PixelSummary]) -> bool:
    """Return whether the images have dtypes that `Scaling.from_summaries` cannot pool."""
    return len({_get_dtype_family(summary.dtype) for summary in summaries.values()}) > 1


def _get_dtype_family(dtype: np.dtype | str) -> str:
    dtype = np.dtype(dtype)
    return "float" if dtype.kind == "f" else dtype.name


def _check_same_bands_and_dtype(summaries: Mapping[str, PixelSummary]) -> None:
    first = next(iter(summaries.values()))
    for name, summary in summaries.items():
        check_bands(summary.shape, first.shape[-1], name)
        if _get_dtype_family(summary.dtype) != _get_dtype_family(first.dtype):
            raise ValueError(
                f"The first image is {first.dtype} but {name} is {summary.dtype}, so their values "
                "may be on different scales. Convert all images to one dtype and range, or set "
                "intensity='image' to scale each image separately."
            )


def _pool_moments(summary_list: list[PixelSummary]) -> tuple[np.ndarray, np.ndarray]:
    """Return the pooled mean and standard deviation of each band."""
    counts = np.array([summary.count for summary in summary_list])
    weights = counts / np.maximum(counts.sum(axis=0), 1)
    means = np.array([summary.mean for summary in summary_list])
    mean = (weights * means).sum(axis=0)
    second_moments = np.array([summary.variance for summary in summary_list]) + (means - mean) ** 2
    return mean, np.sqrt((weights * second_moments).sum(axis=0))


def _detect_polarity(summary_list: list[PixelSummary]) -> int:
    polarities = np.array([polarity for summary in summary_list for polarity in summary.polarities])
    if len(polarities) < _MIN_POLARITY_IMAGES or np.ptp(polarities) == 2:
        return 0
    mean_polarity = polarities.mean()
    return int(np.sign(mean_polarity)) if abs(mean_polarity) >= _MIN_POLARITY_FRACTION else 0
