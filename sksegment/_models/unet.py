"""A U-Net made of a timm encoder and a lightweight decoder."""

from torch import Tensor, nn

from sksegment._models.decoder import SkipDecoder
from sksegment._models.layers import SegmentationNetwork, upsample_logits
from sksegment._models.transformer import create_encoder
from sksegment._utils.types import Pretrained

UNET_WIDTH = 64
# Decoder channels by stride, as multiples of `width`. High-resolution levels cost the most time.
_WIDTH_MULTIPLIERS = {32: 2, 16: 1.5, 8: 1, 4: 0.5, 2: 0.25, 1: 0.25}
_MIN_WIDTH = 4


class UNet(SegmentationNetwork):
    def __init__(
        self,
        band_count: int,
        class_count: int,
        *,
        pretrained: Pretrained,
        encoder: str,
        frozen: int,
        width: int,
        output_stride: int,
        token_size: int | None = None,
    ) -> None:
        super().__init__(band_count)
        self.encoder = create_encoder(encoder, band_count, pretrained, frozen, token_size)
        self.stride = output_stride
        self.size_multiple = self.encoder.size_multiple
        self.bytes_per_pixel = 200 + 3 * width // output_stride**2 + self.encoder.bytes_per_pixel
        self.max_window_pixels = self.encoder.max_window_pixels
        if self.encoder.context is not None:
            self.tile_context = (self.encoder.context,) * 2
        widths = {
            stride: max(_MIN_WIDTH, round(multiplier * width))
            for stride, multiplier in _WIDTH_MULTIPLIERS.items()
            if stride >= output_stride
        }
        self.decoder = SkipDecoder(self.encoder, band_count, widths)
        # Logits from a coarse level shorten the path of the gradient to the encoder.
        self._coarse_level = min(1, len(self.decoder.widths) - 1)
        self.coarse_head = nn.Conv2d(self.decoder.widths[self._coarse_level], class_count, 1)
        self.head = nn.Conv2d(self.decoder.widths[-1], class_count, 1)

    def get_head_modules(self) -> list[nn.Module]:
        return [self.coarse_head, self.head]

    def compute_logits(self, images: Tensor) -> Tensor:
        levels = self.decoder(images, self.encoder(images))
        fine_logits = self.head(levels[-1])
        coarse_logits = self.coarse_head(levels[self._coarse_level]).float()
        return upsample_logits(coarse_logits, fine_logits.shape[2:]) + fine_logits
