"""What the tasks' exported graphs share: the network, and transforms in a traceable form."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sksegment._base.state import get_probe_size
from sksegment._data.geometry import CenterCrop, Resize
from sksegment._data.intensity import RescaleIntensity, rescale_intensity
from sksegment._data.internal_transforms import ResizeLongestSide, get_whole_image_transforms
from sksegment._data.resizing import resize_images
from sksegment._data.transform import Transform
from sksegment._inference.torch_backend import copy_to_cpu
from sksegment._models.fusion import fuse_conv_bn
from sksegment._models.layers import upsample_logits
from sksegment._preprocessing.preprocessor import Preprocessor
from sksegment._utils.params import as_size
from sksegment._utils.types import Size
from sksegment.transforms import EqualizeHistogram

if TYPE_CHECKING:
    from sksegment._base.estimator import BaseImageEstimator

#: The size of the traced example, by the number of axes. Its lengths are primes, so that the
#: exporter infers no relation between them.
EXAMPLE_SIZES = {2: (197, 229), 3: (37, 41, 43)}


class ExportModule(nn.Module):
    """`predict` for one batch: deterministic transforms, the network and decoding."""

    output_names: tuple[str, ...] = ("labels", "probabilities")
    #: The label of each class, or its index if the labels are not integers.
    classes: Tensor
    #: The input size of a network that never receives another.
    fixed_size: Size | None = None

    def __init__(self, estimator: "BaseImageEstimator", transforms: Sequence[Transform]) -> None:
        super().__init__()
        self.spatial_axes = len(estimator.input_size_)
        transforms = list(transforms)
        omitted_count = _count_untraceable_prefix(estimator, transforms)
        #: The graph receives the images after these, which only `sksegment.runtime` applies.
        self.omitted_transforms = transforms[:omitted_count]
        self.transforms = transforms[omitted_count:]
        #: The transforms and parameters in effect that the graph does not apply.
        self.omitted_steps = [type(transform).__name__ for transform in self.omitted_transforms]
        self.input_dtype = _get_input_dtype(estimator, self.transforms)
        if any(isinstance(item, RescaleIntensity) for item in self.omitted_transforms):
            self.input_dtype = np.dtype(np.float32)
        self.band_shape = (estimator.n_bands_in_,) if estimator.has_band_axis_ else ()
        #: A small size that `network` accepts.
        self.probe_size = get_probe_size(estimator)
        self.network: nn.Module = fuse_conv_bn(copy_to_cpu(estimator.module_), self.probe_size)
        for weight in self.network.parameters():  # ONNX has no other memory format
            weight.data = weight.data.contiguous()
        labels = estimator.classes_
        if labels.dtype.kind not in "biuf" or (labels % 1).any():
            labels = np.arange(len(labels))
        self.register_buffer("classes", torch.tensor(labels.astype(np.int64)))

    def make_portable(self, preprocessor: Preprocessor) -> Preprocessor:
        """Return the estimator's `preprocessor` without any reference to it or to torch."""
        return replace(preprocessor, resize_kernel=resize_images)

    def make_example_input(self) -> tuple[Tensor, range]:
        """Return an input in the form of the training data, and its dynamic axes."""
        shape = (2, *EXAMPLE_SIZES[self.spatial_axes], *self.band_shape)
        return torch.from_numpy(np.zeros(shape, self.input_dtype)), range(1 + self.spatial_axes)

    def apply_transforms(self, images: Tensor, transforms: Sequence[Transform]) -> Tensor:
        """Convert a batch as `predict` takes it to transformed (n, bands, *size) floats."""
        if images.ndim == 1 + self.spatial_axes:
            images = images[..., None]
        is_integer = not images.is_floating_point()
        images = images.movedim(-1, 1).float()
        for transform in transforms:
            if isinstance(transform, EqualizeHistogram):
                images = _equalize_histogram(images)
            elif isinstance(transform, RescaleIntensity):
                images = rescale_intensity(images, transform.method, transform.background_)
                is_integer = False
            elif isinstance(transform, CenterCrop):
                images = _crop_centre(images, as_size(transform.size))
            elif isinstance(transform, Resize):
                size = transform.size
                images = functional.interpolate(images, size, mode="bilinear", antialias=True)
                images = images.round() if is_integer else images
        return images

    def transform_whole_images(self, images: Tensor) -> Tensor:
        """Return the uncropped images, at the scale at which their crops were trained on."""
        size = images.shape[1 : 1 + self.spatial_axes]
        return self.apply_transforms(images, get_whole_image_transforms(self.transforms, size))

    def compute_pixel_logits(self, images: Tensor) -> Tensor:
        """Return the (n, channels, *size) output of a dense network, at the size of `images`."""
        logits = self.network(self.transform_whole_images(images))
        if any(isinstance(transform, Resize) for transform in self.transforms):
            return upsample_logits(logits, images.shape[1 : 1 + self.spatial_axes])
        return logits


def _get_input_dtype(estimator: "BaseImageEstimator", transforms: Sequence[Transform]) -> np.dtype:
    is_rescaled = any(isinstance(transform, RescaleIntensity) for transform in transforms)
    # `scaling_` describes the pixels after they were converted to floats, if they were.
    is_converted = is_rescaled or len(estimator.input_size_) == 3
    return np.dtype(estimator.input_dtype_ if is_converted else estimator.scaling_.dtype)


def _count_untraceable_prefix(
    estimator: "BaseImageEstimator", transforms: Sequence[Transform]
) -> int:
    """Return the number of `transforms` up to the last one that a graph cannot apply."""
    is_2d = len(estimator.input_size_) == 2
    is_uint8 = is_2d and _get_input_dtype(estimator, transforms) == np.uint8
    count = 0
    for position, transform in enumerate(transforms, 1):
        if isinstance(transform, RescaleIntensity):
            is_uint8 = False
            continue
        is_equalization = isinstance(transform, EqualizeHistogram) and is_uint8
        # ONNX antialiases only 2-D images.
        is_2d_geometry = is_2d and isinstance(transform, Resize | CenterCrop | ResizeLongestSide)
        if not (is_equalization or is_2d_geometry):
            count = position
    return count


def _crop_centre(images: Tensor, size: Size) -> Tensor:
    """Padding first avoids a branch on whether the images are smaller than `size`."""
    height, width = size
    top = (images.shape[2] + height + 1) // 2
    left = (images.shape[3] + width + 1) // 2
    images = functional.pad(images, (width, width, height, height))
    rows = images.index_select(2, top + torch.arange(height))
    return rows.index_select(3, left + torch.arange(width))


def _equalize_histogram(images: Tensor) -> Tensor:
    """Map each band of 8-bit images through its own cumulative histogram."""
    levels = images.flatten(2).long()
    counts = images.new_zeros(*images.shape[:2], 256)
    cumulative = counts.scatter_add(2, levels, torch.ones_like(levels).float()).cumsum(2)
    return (255 * cumulative / cumulative[..., -1:]).round().gather(2, levels).view_as(images)
