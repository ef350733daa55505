"""A frozen token encoder with one of three heads, which also see the image."""

import math

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import Tensor, nn

from sksegment._devices.config import CPU
from sksegment._io.scaling import Scaling
from sksegment._models.layers import (
    SegmentationNetwork,
    disable_autocast,
    make_conv_block,
    upsample_logits,
)
from sksegment._tasks.semantic.features.filters import (
    FilterBank,
    LogCompression,
    RandomFourierFeatures,
)
from sksegment._tasks.semantic.features.tokens import TokenEncoder, pad_by_replication
from sksegment._utils.types import Pretrained

#: Attention is quadratic in the token count. This nominal memory cost limits a tile to about 3,000
#: tokens, at which attention takes half of the time.
_BYTES_PER_TOKEN = 260_000
#: A tile's context is a few tokens, and at least twice the widest filter's standard deviation.
_CONTEXT_TOKENS = 4
_MIN_CONTEXT_PIXELS = 36
#: Compression holds three float32 copies of each filter response.
_BYTES_PER_FILTER = 12
#: The principal components of the tokens that a classifier sees. With strokes, 24 do as well as
#: all; dense masks of many classes need more.
_CLASSIFIER_COMPONENTS = 64
#: Keeps the logit of a class with probability 0 finite, so that tiles can be merged.
_MIN_PROBABILITY = 1e-6
_DETAIL_WIDTH = 32
#: The fraction of token channels dropped in each patch, against overfitting.
_DROPOUT = 0.3
#: The skip connection from tokens to logits has hundreds of inputs, and would learn too fast.
_SKIP_GAIN = 0.1


class LinearHead(nn.Module):
    """A linear model on token channels, filter responses and Fourier features (`waves`)."""

    def __init__(self, bands: int, channels: int, class_count: int, waves: int) -> None:
        super().__init__()
        self.filter_bank = FilterBank(bands)
        self.compression = LogCompression(len(self.filter_bank))
        self.from_tokens = nn.Conv2d(channels, class_count, 1, bias=False)
        self.waves = RandomFourierFeatures(len(self.filter_bank), waves) if waves else None
        self.from_filters = nn.Conv2d(len(self.filter_bank) + waves, class_count, 1)
        for weights in self.parameters():
            nn.init.zeros_(weights)

    def forward(self, images: Tensor, tokens: Tensor) -> Tensor:
        with disable_autocast(images):
            coarse = upsample_logits(self.from_tokens(tokens).contiguous(), images.shape[2:])
            filters = self.compression(self.filter_bank.compute_features(images))
            if self.waves is not None:
                filters = torch.cat([filters, self.waves(filters)], dim=1)
            return self.from_filters(filters) + coarse


def _predict_log_proba(
    classifier: BaseEstimator | None, rows: np.ndarray, class_count: int
) -> np.ndarray:
    """Return a column for each of `class_count` classes, of which `classifier` may lack some."""
    probabilities = np.zeros((len(rows), class_count))
    if classifier is not None and hasattr(classifier, "predict_proba"):
        probabilities[:, classifier.classes_] = classifier.predict_proba(rows)
    elif classifier is not None:
        probabilities[np.arange(len(rows)), classifier.predict(rows)] = 1
    return np.log(probabilities.clip(_MIN_PROBABILITY))


class MultilabelClassifier(BaseEstimator):
    """One fitted binary classifier for each class."""

    def __init__(self, classifiers: list[BaseEstimator]) -> None:
        self.classifiers = classifiers

    def predict_log_odds(self, rows: np.ndarray) -> np.ndarray:
        return np.hstack([np.diff(_predict_log_proba(item, rows, 2)) for item in self.classifiers])


class ClassifierHead(nn.Module):
    """A scikit-learn classifier on filter responses and the tokens' principal components."""

    classifier: BaseEstimator
    filter_scale: Tensor
    filter_shift: Tensor

    def __init__(self, bands: int, channels: int, class_count: int) -> None:
        super().__init__()
        self.class_count = class_count
        self.filter_bank = FilterBank(bands)
        self.compression = LogCompression(len(self.filter_bank))
        self.components = nn.Conv2d(channels, min(channels, _CLASSIFIER_COMPONENTS), 1)
        self.register_buffer("filter_scale", torch.ones(len(self.filter_bank), 1, 1))
        self.register_buffer("filter_shift", torch.zeros(len(self.filter_bank), 1, 1))

    def forward(self, images: Tensor, tokens: Tensor) -> Tensor:
        with disable_autocast(images):
            coarse = upsample_logits(self.components(tokens), images.shape[2:])
        fine = self.compression(self.filter_bank.compute_features(images))
        fine.mul_(self.filter_scale).add_(self.filter_shift)
        features = torch.cat([coarse, fine], dim=1).detach().movedim(1, -1)
        rows = features.flatten(0, 2).cpu().numpy()
        classifier = getattr(self, "classifier", None)  # a summary before fit has none
        if isinstance(classifier, MultilabelClassifier):
            logits = classifier.predict_log_odds(rows)
        else:
            logits = _predict_log_proba(classifier, rows, self.class_count)
        output = torch.from_numpy(logits).float().to(images.device)
        return output.unflatten(0, features.shape[:3]).movedim(-1, 1)


class ConvHead(nn.Module):
    """A few narrow convolutions that refine the tokens with detail from the image."""

    token_mean: Tensor
    token_std: Tensor

    def __init__(
        self, bands: int, channels: int, class_count: int, width: int, stride: int
    ) -> None:
        super().__init__()
        self.register_buffer("token_mean", torch.zeros(channels, 1, 1))
        self.register_buffer("token_std", torch.ones(channels, 1, 1))
        self.dropout = nn.Dropout2d(_DROPOUT)
        self.narrow = nn.Sequential(
            make_conv_block(channels, width, kernel_size=1),
            make_conv_block(width, _DETAIL_WIDTH, kernel_size=1),
        )
        last_stride = min(2, stride)
        first_stride = stride // last_stride
        self.detail = nn.Sequential(
            make_conv_block(bands, _DETAIL_WIDTH // 2, first_stride + 2, first_stride),
            make_conv_block(_DETAIL_WIDTH // 2, _DETAIL_WIDTH, last_stride + 2, last_stride),
        )
        self.merge = make_conv_block(_DETAIL_WIDTH, _DETAIL_WIDTH)
        self.from_merged = nn.Conv2d(_DETAIL_WIDTH, class_count, 1)
        self.from_tokens = nn.Conv2d(channels, class_count, 1, bias=False)
        nn.init.zeros_(self.from_tokens.weight)

    def forward(self, images: Tensor, tokens: Tensor) -> Tensor:
        tokens = self.dropout((tokens - self.token_mean) / self.token_std)
        detail = self.detail(images)
        size = detail.shape[2:]
        merged = self.merge(detail + upsample_logits(self.narrow(tokens), size))
        skip_logits = _SKIP_GAIN * self.from_tokens(tokens).float()
        return self.from_merged(merged) + upsample_logits(skip_logits, size)


class FeatureNetwork(SegmentationNetwork):
    size_multiple: int
    head: LinearHead | ClassifierHead | ConvHead

    def __init__(
        self,
        bands: int,
        class_count: int,
        *,
        pretrained: Pretrained,
        scaling: Scaling,
        encoder: str,
        token_size: int,
        head: str,
        width: int,
        output_stride: int,
        waves: int = 0,
    ) -> None:
        super().__init__(bands)
        # Building an encoder draws random numbers, and copying a cached one does not.
        with CPU.fork_rng(int(torch.randint(2**31, ()))):
            self.encoder = TokenEncoder(bands, encoder, pretrained, token_size)
        self.encoder.set_intensity_range(scaling)
        channels = self.encoder.channels
        if head == "conv":
            self.head = ConvHead(bands, channels, class_count, width, output_stride)
        elif head == "linear":
            self.head = LinearHead(bands, channels, class_count, waves)
        else:
            self.head = ClassifierHead(bands, channels, class_count)
        self.stride = output_stride if head == "conv" else 1
        self.size_multiple = self.encoder.size_multiple
        self.tile_context = (max(_MIN_CONTEXT_PIXELS, _CONTEXT_TOKENS * token_size),) * 2
        # Equal for all heads, so that they use the same tiles and share cached tokens.
        feature_count = len(FilterBank(bands)) + _CLASSIFIER_COMPONENTS
        self.bytes_per_pixel = max(
            math.ceil(_BYTES_PER_TOKEN / token_size**2), _BYTES_PER_FILTER * feature_count
        )

    def get_encoder_modules(self) -> list[nn.Module]:
        """Return no layers: training reads cached tokens, and need not cast the encoder."""
        return []

    def get_head_modules(self) -> list[nn.Module]:
        if isinstance(self.head, ConvHead):
            return [self.head.from_merged, self.head.from_tokens]
        return [self.head]

    def forward(self, images: Tensor, step: int = 1, tokens: Tensor | None = None) -> Tensor:
        """Return float32 logits for every `step`-th pixel. `tokens` are computed unless given."""
        if tokens is None:
            tokens = self.encoder(images)
        height, width = images.shape[2:]
        logits = self.head(self.preprocess(images), tokens)
        logits = logits.to(torch.float32, memory_format=torch.contiguous_format)
        logits = upsample_logits(logits, [side * self.stride // step for side in logits.shape[2:]])
        return logits[:, :, : height // step, : width // step]

    def preprocess(self, images: Tensor) -> Tensor:
        """Standardize `images` for the head, and pad them to the token grid."""
        return pad_by_replication(self.standardize_images(images), self.size_multiple)
