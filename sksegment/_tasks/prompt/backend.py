"""SAM 2's image encoder behind a cache, and its mask decoder on a region of the embedding."""

import hashlib
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sksegment._devices.config import DeviceConfig, is_out_of_memory, suspend_autocast
from sksegment._io.source import Window, get_window_size
from sksegment._tasks.prompt.weights import WeightsVersion, load_network
from sksegment._utils.bounded_cache import BoundedCache

#: The mask logits along each side of a token.
LOGITS_PER_TOKEN = 4
#: The network's codes for the coordinates of a prompt.
NEGATIVE_POINT, POSITIVE_POINT, TOP_LEFT_CORNER, BOTTOM_RIGHT_CORNER = range(4)
#: Outside the decoded region, one token in this many along each axis represents the others.
_CONTEXT_STRIDE = 4
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Embedding:
    #: (rows * columns, channels).
    tokens: Tensor
    #: (1, channels, height, width), at two and four times the resolution of the tokens.
    medium_features: Tensor
    fine_features: Tensor

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + self.medium_features.nbytes + self.fine_features.nbytes


#: An embedding takes 16 MB.
_EMBEDDINGS: BoundedCache[Embedding] = BoundedCache("SKSEGMENT_EMBEDDING_CACHE_MB", 512)


@lru_cache(maxsize=2)
def _compute_token_positions(version: WeightsVersion, device: torch.device) -> Tensor:
    network: Any = load_network(version, device)
    return network.get_image_wide_positional_embeddings()[0].flatten(1).T.contiguous()


class PromptBackend:
    """Only the encoder runs in reduced precision, because coordinates need float32."""

    def __init__(self, version: WeightsVersion, config: DeviceConfig) -> None:
        self.version = version
        self._config = config
        self._network = cast(Any, load_network(version, config.device))
        self._input_side: int = self._network.prompt_encoder.input_image_size
        #: The tokens along each side of an embedding.
        self.grid_side: int = self._network.prompt_encoder.image_embedding_size[0]
        self.batch_pixels = self._input_side**2

    def is_out_of_memory(self, error: BaseException) -> bool:
        return is_out_of_memory(error)

    def __call__(self, pixels: np.ndarray, /) -> Embedding:
        """Return the embedding of (height, width, 3) uint8 `pixels`, from the cache if possible."""
        digest = hashlib.sha256(np.ascontiguousarray(pixels).data).digest()
        key = (self.version, self._config, pixels.shape, digest)
        embedding = _EMBEDDINGS.get_value(key)
        if embedding is None:
            with torch.inference_mode(), suspend_autocast(), self._config.disable_tf32():
                embedding = self._encode_image(pixels)
            _EMBEDDINGS.put_value(key, embedding)
        return embedding

    def _encode_image(self, pixels: np.ndarray) -> Embedding:
        images = torch.tensor(pixels).permute(2, 0, 1)[None].float()
        size = (self._input_side, self._input_side)
        images = functional.interpolate(images, size, mode="bilinear", antialias=True)
        mean, std = torch.tensor([_IMAGENET_MEAN, _IMAGENET_STD])[..., None, None]
        images = ((images / 255 - mean) / std).to(self._config.device)
        with self._config.autocast():
            fine, medium, coarse = self._network.get_image_embeddings(images)
        tokens = coarse[0].flatten(1).T.float() + self._network.prompt_encoder.no_mask_embed.weight
        return Embedding(tokens.contiguous(), medium.float(), fine.float())

    def decode_masks(
        self, embedding: Embedding, coordinates: np.ndarray, codes: np.ndarray, region: Window
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits of four candidate masks in `region`, and the predicted IoU of each.

        `coordinates` are (x, y) in tokens, and `region` is a window of tokens. Image tokens
        interact only through the prompt's tokens, so a weighted sample replaces those outside
        `region`. For the whole grid, the result equals that of ``Sam2Model``.
        """
        decoder = self._network.mask_decoder
        with torch.inference_mode(), suspend_autocast():
            prompt_tokens = self._encode_prompt(coordinates, codes)
            outputs, image_tokens = self._run_transformer(embedding, prompt_tokens, region)
            features = self._upscale_tokens(embedding, image_tokens, region)
            heads = zip(decoder.output_hypernetworks_mlps, outputs[2:])
            filters = torch.stack([head(token) for head, token in heads])
            logits = torch.tensordot(filters, features, dims=1)
            return logits.cpu().numpy(), decoder.iou_prediction_head(outputs[1]).cpu().numpy()

    def _encode_prompt(self, coordinates: np.ndarray, codes: np.ndarray) -> Tensor:
        device = self._config.device
        decoder = self._network.mask_decoder
        # The prompt encoder adds half a pixel.
        pixels = (coordinates * self._input_side / self.grid_side - 0.5).astype(np.float32)
        points = torch.tensor(pixels[None, None], device=device)
        labels = torch.tensor(codes[None, None], device=device)
        sparse_tokens, _ = self._network.prompt_encoder(points, labels, None, None)
        output_tokens = (decoder.obj_score_token, decoder.iou_token, decoder.mask_tokens)
        return torch.cat([*(token.weight for token in output_tokens), sparse_tokens[0, 0]])

    def _run_transformer(
        self, embedding: Embedding, prompt_tokens: Tensor, region: Window
    ) -> tuple[Tensor, Tensor]:
        """Return the updated `prompt_tokens`, and the updated image tokens of `region`."""
        device = self._config.device
        transformer = self._network.mask_decoder.transformer
        sampled_indices, log_weights = _sample_tokens(self.grid_side, region)
        indices = torch.tensor(sampled_indices, device=device)
        bias = torch.tensor(log_weights, device=device)[None, None, None]
        keys = embedding.tokens[indices][None, None]
        positions = _compute_token_positions(self.version, device)[indices][None, None]
        queries = prompt_tokens = prompt_tokens[None, None]
        for layer in transformer.layers:
            queries, keys, _ = layer(queries, keys, prompt_tokens, positions, bias)
        update, _ = transformer.final_attn_token_to_image(
            queries + prompt_tokens, keys + positions, keys, bias
        )
        queries = transformer.layer_norm_final_attn(queries + update)
        return queries[0, 0], keys[0, 0, : math.prod(get_window_size(region))]

    def _upscale_tokens(self, embedding: Embedding, tokens: Tensor, region: Window) -> Tensor:
        decoder = self._network.mask_decoder
        features = tokens.reshape(1, *get_window_size(region), -1).permute(0, 3, 1, 2)
        medium = embedding.medium_features[:, :, *scale_window(region, 2)]
        fine = embedding.fine_features[:, :, *scale_window(region, LOGITS_PER_TOKEN)]
        features = decoder.upscale_layer_norm(decoder.upscale_conv1(features) + medium)
        features = decoder.upscale_conv2(decoder.activation(features)) + fine
        return decoder.activation(features)[0]


def scale_window(window: Window, factor: int) -> Window:
    return tuple(slice(span.start * factor, span.stop * factor) for span in window)


def _sample_tokens(grid_side: int, region: Window) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices of `region` and of a sample of the rest, with their log weights."""
    indices = np.arange(grid_side**2).reshape(grid_side, grid_side)
    is_outside = np.ones(indices.shape, bool)
    is_outside[region] = False
    sample = (slice(_CONTEXT_STRIDE // 2, None, _CONTEXT_STRIDE),) * 2
    context = indices[sample][is_outside[sample]]
    sampled = np.concatenate([indices[region].ravel(), context])
    log_weights = np.zeros(len(sampled), np.float32)
    if len(context):
        log_weights[-len(context) :] = np.log(is_outside.sum() / len(context))
    return sampled, log_weights
