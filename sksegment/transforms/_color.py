"""Random colour augmentation."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sksegment._data.batch import to_tensor_like
from sksegment._data.transform import IntensityTransform
from sksegment._data.transformer import LazyTransformer
from sksegment._utils.params import NON_NEGATIVE, UNIT_INTERVAL, param

_EPSILON = 1e-7
# The offsets of red, green and blue in the HSV-to-RGB formula, in hue sectors of 60 degrees.
_SECTOR_OFFSETS = (5.0, 3.0, 1.0)


class _JitterAmounts(NamedTuple):
    hue: Tensor
    saturation: Tensor
    brightness: Tensor
    contrast: Tensor


def _compute_value_range(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's minimum (at most 0), and its maximum rounded up to 2**bits - 1."""
    finite = images.nan_to_num()
    axes = tuple(range(1, images.ndim))
    maximum = finite.amax(axes, keepdim=True).clamp_min(0)
    bits = (maximum.round() + 1).log2().ceil()
    return finite.amin(axes, keepdim=True).clamp_max(0), (bits.exp2() - 1).maximum(maximum)


def _compute_band_maximum(images: Tensor) -> Tensor:
    """Return the maximum of three bands. This is several times faster than amax on a CPU."""
    red, green, blue = images.split(1, dim=1)
    return torch.maximum(red, green).clamp_min_(blue)


def _shift_hue(deficit: Tensor, hue_shift: Tensor) -> Tensor:
    """Shift the hue by `hue_shift`. `deficit` is (max band - band) / chroma, from 0 to 1."""
    red, green, blue = deficit.split(1, dim=1)
    hue = torch.where(green == 0, 2 + red - blue, 4 + green - red)
    hue = torch.where(red == 0, blue - green, hue)
    offsets = to_tensor_like(_SECTOR_OFFSETS, deficit).view(3, *[1] * (deficit.ndim - 2))
    sector = (hue + 6 * hue_shift + offsets).remainder_(6)
    return torch.minimum(sector, 4 - sector).clamp_(0, 1)


@dataclass(repr=False, eq=False)
class ColorJitter(IntensityTransform, LazyTransformer):
    """Change hue, saturation, brightness and contrast in HSV, randomly for each sample.

    Amounts are fractions of the value range: 255 for uint8, and otherwise the range of the smallest
    bit depth that represents the image. Hue and saturation apply only to three-band images.

    Parameters
    ----------
    brightness : float, default=0
        Adds a draw from -brightness to brightness to the value.
    contrast : float, default=0
        Scales the value about its mean, by a draw from max(0, 1 - contrast) to 1 + contrast.
    saturation : float, default=0
        Adds a draw from -saturation to saturation.
    hue : float, default=0
        Adds a draw from -hue to hue, as a fraction of the hue circle.

    Examples
    --------
    >>> from sksegment.datasets import make_shapes
    >>> from sksegment.transforms import ColorJitter, apply
    >>> X, Y = make_shapes(2)
    >>> Xt, Yt = apply(ColorJitter(brightness=0.3, hue=0.1), X, Y)
    >>> bool((Xt == X).all()), bool((Yt == Y).all())
    (False, True)
    """

    brightness: float = param(0, UNIT_INTERVAL)
    contrast: float = param(0, NON_NEGATIVE)
    saturation: float = param(0, UNIT_INTERVAL)
    hue: float = param(0, UNIT_INTERVAL)

    def adjust_intensity(
        self, images: Tensor, dtype: torch.dtype, in_bounds: Tensor | None, rng: np.random.Generator
    ) -> Tensor:
        low = [-self.hue, -self.saturation, -self.brightness, max(0, 1 - self.contrast)]
        high = [self.hue, self.saturation, self.brightness, 1 + self.contrast]
        shape = (len(images), *[1] * (images.ndim - 1), 4)
        amounts = _JitterAmounts(*to_tensor_like(rng.uniform(low, high, shape), images).unbind(-1))
        if dtype == torch.uint8:
            return self._jitter_images(images, amounts, 255.0, in_bounds)
        minimum, maximum = _compute_value_range(images)
        span = maximum.clamp_min(1 if dtype.is_floating_point else 255) - minimum
        jittered = self._jitter_images(images.sub_(minimum).div_(span), amounts, 1.0, in_bounds)
        return jittered.mul_(span).add_(minimum)

    def _jitter_images(
        self, images: Tensor, amounts: _JitterAmounts, max_value: float, in_bounds: Tensor | None
    ) -> Tensor:
        """Jitter `images` in place. Their values range from 0 to `max_value`."""
        if images.shape[1] != 3:
            return self._adjust_value(images, amounts, max_value, in_bounds)
        # Represent a colour by its HSV value and each band's deficit, to avoid computing the hue.
        value = _compute_band_maximum(images)
        deficit = torch.sub(value, images, out=images)
        deficit[:, 1:].add_(_EPSILON * max_value)  # gives grey the hue 0
        chroma = _compute_band_maximum(deficit)
        # Saturation is undefined for black, so clamp to a hundredth of an 8-bit level.
        value.clamp_min_(0.01 / 255 * max_value)
        saturation = (chroma / value).add_(amounts.saturation).clamp_(0, 1)
        value = self._adjust_value(value, amounts, max_value, in_bounds)
        if self.hue:
            deficit = _shift_hue(
                (deficit - deficit.amin(1, keepdim=True)).div_(chroma), amounts.hue
            )
        else:
            saturation.div_(chroma)
        return torch.addcmul(value, deficit, saturation.mul_(value), value=-1, out=deficit)

    def _adjust_value(
        self, value: Tensor, amounts: _JitterAmounts, max_value: float, in_bounds: Tensor | None
    ) -> Tensor:
        value.add_(amounts.brightness * max_value).clamp_(0, max_value)
        if not self.contrast:
            return value
        axes = tuple(range(2, value.ndim))
        if in_bounds is None:
            mean = value.nansum(axes, keepdim=True) / value[0, 0].numel()
        else:
            area = in_bounds.sum(axes, keepdim=True) + _EPSILON
            mean = (value * in_bounds).nansum(axes, keepdim=True) / area
        return value.mul_(amounts.contrast).add_((1 - amounts.contrast) * mean).clamp_(0, max_value)
