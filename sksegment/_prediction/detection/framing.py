"""The size at which a detector's network receives each image at prediction."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from sksegment._data.affine_chain import AffineTransformChain
from sksegment._data.geometry import CenterCrop, Resize
from sksegment._data.internal_transforms import (
    compute_deterministic_chain,
    get_whole_image_transforms,
)
from sksegment._data.transform import Transform
from sksegment._inference.groups import ImageGroup
from sksegment._inference.interfaces import Backend
from sksegment._postprocessing.boxes import BoxPostprocessor, TileLimits
from sksegment._prediction.detection.scale import TrainingScale
from sksegment._prediction.detection.scale_trial import ScaleTrial
from sksegment._preprocessing.framing import Framing
from sksegment._preprocessing.zoom import ZoomedGroup
from sksegment._utils.types import Size

if TYPE_CHECKING:
    from sksegment._tasks.detection.network import DetectionNetwork

#: In a tile of this many pixels, context is a small part, and feature maps take about 250 MB.
TILE_PIXELS = 1024 * 1024
#: A tile's context is this fraction of the largest object, so it holds half of it with a margin.
_CONTEXT_FRACTION = 0.65
_MIN_CONTEXT = 64
#: A model whose file lacks the training sizes warns if it downscales by more than this factor.
_MAX_SILENT_DOWNSCALING = 4


@dataclass(frozen=True)
class TrialGroup(ZoomedGroup):
    """One image at the size of the `rule` that its scale trial chose."""

    rule: str


@dataclass(frozen=True, kw_only=True)
class DetectorFraming(Framing):
    """Resizes each image so that its objects have the sizes that they had in training."""

    scale: str | float
    #: What "auto" means for an image that gets no trial.
    default_rule: str
    image_size: int
    #: The transform that scaled each training image to `image_size`.
    resize: Transform
    #: None for a model from a file of format 1.
    training_scale: TrainingScale | None
    #: Whether every image shows one object, and so is never a wider scene.
    is_single_object: bool
    #: These detect the boxes by which the two rules are compared.
    backend: Backend
    postprocessor: BoxPostprocessor

    def get_scale_transforms(self, rule: str | None = None) -> list[Transform]:
        """Return the transforms for `rule` or, by default, for an image that is not ambiguous."""
        training = self.training_scale
        scale = rule or self.scale
        if scale == "auto":
            scale = self.default_rule
        if scale == "image":
            return [self.resize]
        if training is None:
            raise ValueError(
                f"scale={scale!r} needs the size of the training images, which this model's file "
                "does not hold. Fit on them again, with warm_start=True and max_epochs=1."
            )
        magnification = 1.0 if scale == "objects" else float(scale)
        # At prediction, a crop removes nothing. It only sets the size that `resize` is relative to.
        crop_size = tuple(max(1, round(magnification * length)) for length in training.usual)
        return [CenterCrop(crop_size), self.resize]

    def resolve_transforms(self, transforms: Sequence[Transform], size: Size) -> list[Transform]:
        if not self._is_zoomed_by_window(transforms, size):
            transforms = [*transforms, *self.get_scale_transforms()]
        return get_whole_image_transforms(transforms, size)

    def adjust_group(
        self, group: ImageGroup, transforms: Sequence[Transform]
    ) -> Iterator[ImageGroup]:
        size = group.output_size
        if not self._is_zoomed_by_window(transforms, size):
            yield group
        elif not self._is_ambiguous(transforms, size):
            yield ZoomedGroup.from_group(group, self._compute_input_size(transforms, size))
        else:
            input_sizes = {
                rule: self._compute_input_size(transforms, size, rule)
                for rule in ("image", "objects")
            }
            assert self.training_scale is not None
            trial = ScaleTrial(
                self.backend, self.postprocessor, self.training_scale, self.image_size
            )
            for index in range(len(group)):
                image = group.select(slice(index, index + 1))
                rule = trial.choose_rule(image, input_sizes)
                yield TrialGroup(
                    **vars(ZoomedGroup.from_group(image, input_sizes[rule])), rule=rule
                )

    def _compute_input_size(
        self, transforms: Sequence[Transform], size: Size, rule: str | None = None
    ) -> Size:
        """Return the size at which the network receives a whole image of `size`."""
        transforms = [*transforms, *self.get_scale_transforms(rule)]
        resize = get_whole_image_transforms(transforms, size)[-1]
        assert isinstance(resize, Resize)
        return resize.get_output_size(2)

    def _is_zoomed_by_window(self, transforms: Sequence[Transform], size: Size) -> bool:
        is_large = math.prod(self._compute_input_size(transforms, size)) > TILE_PIXELS
        return is_large or self._is_ambiguous(transforms, size)

    def _is_ambiguous(self, transforms: Sequence[Transform], size: Size) -> bool:
        if self.scale != "auto" or self.is_single_object:
            return False
        start = AffineTransformChain.create_identity(np.array([size]))
        transformed_size = compute_deterministic_chain(transforms, start).sizes[0]
        if self.training_scale is not None:
            return self.training_scale.is_ambiguous(transformed_size)
        if transformed_size.max() > _MAX_SILENT_DOWNSCALING * self.image_size:
            warnings.warn(
                f"Images are shrunk to {self.image_size} pixels, because this model's file does "
                'not hold the size of its training images. If that is intended, set scale="image". '
                "If they are wider scenes, first fit the model again with warm_start=True.",
                stacklevel=2,
            )
        return False


def choose_tile_limits(
    network: "DetectionNetwork", image_size: int, training_scale: TrainingScale | None
) -> TileLimits | None:
    if network.is_single_object:
        return None
    largest_object = image_size if training_scale is None else training_scale.largest_object
    context = max(_MIN_CONTEXT, math.ceil(_CONTEXT_FRACTION * largest_object))
    if network.has_fixed_input_size:
        return TileLimits(image_size**2, min(context, image_size // 3), (1, 1))
    if network.has_fixed_proposal_count:
        max_pixels = min(image_size, math.isqrt(TILE_PIXELS)) ** 2
    else:
        # An image of the training size is tiled only if it is very large.
        max_pixels = max(TILE_PIXELS, min(image_size**2, 4 * TILE_PIXELS))
    max_pixels = int(min(max_pixels, network.max_window_pixels))
    # A tile's core is at least as wide as its context on both sides.
    return TileLimits(max(max_pixels, (4 * context) ** 2), context, network.size_multiples)
