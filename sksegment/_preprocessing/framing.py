"""The size at which a network receives each image at prediction."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sksegment._data.affine_chain import AffineTransformChain
from sksegment._data.geometry import Resize
from sksegment._data.internal_transforms import (
    compute_deterministic_chain,
    get_whole_image_transforms,
)
from sksegment._data.transform import Transform, get_deterministic_transforms
from sksegment._inference.groups import ImageGroup
from sksegment._utils.types import Size

#: Images within this factor of one aspect ratio share a size. On magnetic tiles, whose ratios vary
#: fivefold, one size for all loses 0.03 of the image AUROC of anomaly detection.
_MAX_DISTORTION = 1.3


@dataclass(frozen=True)
class Framing:
    """Keeps images whole, at the scale at which their crops were trained on."""

    def resolve_transforms(self, transforms: Sequence[Transform], size: Size) -> list[Transform]:
        """Return the deterministic transforms that are applied to an image of `size`."""
        return get_whole_image_transforms(transforms, size)

    def adjust_group(
        self, group: ImageGroup, transforms: Sequence[Transform]
    ) -> Iterator[ImageGroup]:
        """Yield `group` after any resampling that is done window by window."""
        yield group


@dataclass(frozen=True)
class FixedSizeFraming(Framing):
    """Applies crops, and resizes every image to `input_size`."""

    input_size: Size

    def resolve_transforms(self, transforms: Sequence[Transform], size: Size) -> list[Transform]:
        transforms = get_deterministic_transforms(transforms)
        if not transforms and tuple(size) == self.input_size:
            return []
        return [*transforms, Resize(self.input_size)]


@dataclass(frozen=True)
class FixedAreaFraming(Framing):
    """Resizes each image to `input_size` or, if that would distort it, to the same area."""

    input_size: Size
    #: Both sides are multiples of this.
    multiple: int

    def resolve_transforms(self, transforms: Sequence[Transform], size: Size) -> list[Transform]:
        transforms = get_deterministic_transforms(transforms)
        start = AffineTransformChain.create_identity(np.array([size]))
        height, width = compute_deterministic_chain(transforms, start).sizes[0].tolist()
        return [*transforms, Resize(self._choose_size(height / width))]

    def _choose_size(self, aspect_ratio: float) -> Size:
        distortion = aspect_ratio * self.input_size[1] / self.input_size[0]
        if 1 / _MAX_DISTORTION <= distortion <= _MAX_DISTORTION:
            return self.input_size
        cell_count = math.prod(self.input_size) // self.multiple**2
        row_count = min(max(1, round(math.sqrt(cell_count * aspect_ratio))), cell_count)
        return row_count * self.multiple, round(cell_count / row_count) * self.multiple
