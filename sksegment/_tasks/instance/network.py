"""The U-Nets that predict a flow field at the scale of the objects, and their export module."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from sksegment._base.export import ExportModule
from sksegment._models.layers import SegmentationNetwork, pad_to_multiple, upsample_logits
from sksegment._models.unet import UNet
from sksegment._postprocessing.grouping import activate_field, count_shape_channels
from sksegment._postprocessing.instances import FlowFieldPostprocessor
from sksegment._tasks.instance.flow_field import FlowFieldTask
from sksegment._tasks.instance.volume_task import VolumeFlowFieldTask
from sksegment._tasks.volume.networks import UNet3d
from sksegment._utils.types import Pretrained, Size

_NODATA_LOGIT = -20.0


def rescale_to_grid(pixels: Tensor, multiple: int, encoder_stride: int) -> Tensor:
    """Resize padded images by exactly `encoder_stride` / `multiple`, so that tiles stay aligned."""
    if encoder_stride == multiple:
        return pixels
    size = [length // multiple * encoder_stride for length in pixels.shape[2:]]
    return functional.interpolate(
        pixels, size, mode="bilinear", antialias=encoder_stride < multiple
    )


class _FlowFieldMixin(SegmentationNetwork):
    """Takes unscaled images, and returns the logits of a flow field at their size."""

    predicts_flow_field = True
    postprocessor_type = FlowFieldPostprocessor

    @property
    def _scaled_multiple(self) -> int | Size:
        """The coarsest stride in pixels of the scaled image. `size_multiple` is before scaling."""
        raise NotImplementedError

    def _configure_field(self, n_bands: int, n_classes: int, area_scale: float) -> None:
        # A single class keeps its unused row of weights, so that a warm start can add others.
        self.n_channels = self.reserved_class_count + (n_classes if n_classes > 1 else 0)
        self.bytes_per_pixel = math.ceil(self.bytes_per_pixel * area_scale)
        # At the unscaled size, each band and channel takes three float32 maps.
        self.bytes_per_pixel += 12 * (n_bands + self.n_channels)

    def _rescale(self, pixels: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor, step: int | None = None) -> Tensor:
        """With `step`, take scaled training patches, and return every `step`-th pixel's logits."""
        size = images.shape[2:]
        if step is not None:
            pixels = pad_to_multiple(self.standardize_images(images), self._scaled_multiple)
            logits = self._predict_field(pixels, [length // step for length in pixels.shape[2:]])
            return logits[:, :, *(slice(length // step) for length in size)]
        pixels = pad_to_multiple(self.standardize_images(images), self.size_multiple)
        logits = self._predict_field(self._rescale(pixels), pixels.shape[2:])
        logits = logits[:, :, *(slice(length) for length in size)]
        if images.is_floating_point():
            logits[:, 0].masked_fill_(images.isnan().all(1), _NODATA_LOGIT)
        return logits

    def _predict_field(self, pixels: Tensor, size: Sequence[int]) -> Tensor:
        logits = self.compute_logits(pixels)[:, : self.n_channels]
        logits = logits.to(torch.float32, memory_format=torch.contiguous_format)
        return upsample_logits(logits, size)


class FlowFieldNetwork(_FlowFieldMixin, UNet):
    reserved_class_count = count_shape_channels(2)
    task_type = FlowFieldTask

    def __init__(
        self,
        n_bands: int,
        n_classes: int,
        *,
        pretrained: Pretrained,
        encoder: str,
        frozen: int,
        width: int,
        output_stride: int,
        scale: float,
        token_size: int | None = None,
    ) -> None:
        super().__init__(
            n_bands,
            self.reserved_class_count + n_classes,
            pretrained=pretrained,
            encoder=encoder,
            frozen=frozen,
            width=width,
            output_stride=output_stride,
            token_size=token_size,
        )
        self.size_multiple: int = max(1, round(self.encoder.size_multiple / scale))
        self._configure_field(n_bands, n_classes, scale**2)

    @property
    def _scaled_multiple(self) -> int:
        return self.encoder.size_multiple

    def _rescale(self, pixels: Tensor) -> Tensor:
        return rescale_to_grid(pixels, self.size_multiple, self.encoder.size_multiple)


class FlowFieldNetwork3d(_FlowFieldMixin, UNet3d):
    reserved_class_count = count_shape_channels(3)
    task_type = VolumeFlowFieldTask

    def __init__(
        self,
        n_bands: int,
        n_classes: int,
        *,
        width: int,
        poolings: Sequence[Sequence[int]],
        scale: float,
    ) -> None:
        channel_count = self.reserved_class_count + n_classes
        super().__init__(n_bands, channel_count, width=width, poolings=poolings)
        self._pooling_grid = self.size_multiples
        self._averaged_side = max(1, int(1 / scale))
        self.size_multiple = tuple(max(1, round(side / scale)) for side in self._pooling_grid)
        self._configure_field(n_bands, n_classes, scale**3)

    @property
    def _scaled_multiple(self) -> Size:
        return self._pooling_grid

    def _rescale(self, pixels: Tensor) -> Tensor:
        if self.size_multiples == self._pooling_grid:
            return pixels
        grids = list(zip(self.size_multiples, self._pooling_grid))
        size = [
            length // multiple * side for length, (multiple, side) in zip(pixels.shape[2:], grids)
        ]
        if self._averaged_side > 1:  # torch antialiases only 2-D images
            pixels = functional.avg_pool3d(pixels, self._averaged_side)
        if all(multiple == side * self._averaged_side for multiple, side in grids):
            return pixels
        return functional.interpolate(pixels, size, mode="trilinear")


class FlowFieldExportModule(ExportModule):
    """Returns the (n, *size, channels) fields that `group_pixels` takes."""

    output_names = ("field",)

    def forward(self, images: Tensor) -> Tensor:
        return activate_field(self.compute_pixel_logits(images)).movedim(1, -1)
