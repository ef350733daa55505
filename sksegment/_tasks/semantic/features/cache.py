"""A cache of tokens, keyed by image content, that folds, searches and refits share."""

import hashlib

import torch
from torch import Tensor

from sksegment._devices.memory_format import to_memory_format
from sksegment._models.layers import Network
from sksegment._tasks.semantic.features.tokens import TokenEncoder
from sksegment._utils.bounded_cache import BoundedCache

#: The default size holds the tokens of 400 frames of 360x480, and fits in a laptop's memory.
_token_cache: BoundedCache[Tensor] = BoundedCache("SKSEGMENT_FEATURE_CACHE_MB", 512)


def _hash_tensors(*tensors: Tensor) -> bytes:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tensor.shape}".encode())
        digest.update(tensor.contiguous().cpu().numpy().data)
    return digest.digest()


class _NetworkProxy(Network):
    """Wraps a network for the duration of one `fit` or `predict` call."""

    # A cache hit skips the layers, so an optimized copy of them would not pay off.
    is_builtin = False

    def __init__(self, network: Network) -> None:
        super().__init__(len(network.mean))
        self.mean = network.mean
        self.std = network.std
        self.bytes_per_pixel = network.bytes_per_pixel
        self.training = network.training


class CachedTokenEncoder(_NetworkProxy):
    """Returns each image's (rows, columns, channels) tokens, as float16 in host memory."""

    def __init__(self, encoder: TokenEncoder) -> None:
        super().__init__(encoder)
        self.encoder = encoder
        self._fingerprints: dict[bool, bytes] = {}

    def _get_fingerprint(self) -> bytes:
        """Return a hash of the encoder's output on a probe input.

        It changes with the weights, the device and the precision.
        """
        encoder = self.encoder
        is_autocast = torch.is_autocast_enabled(encoder.mean.device.type)
        if is_autocast not in self._fingerprints:
            probe = encoder.make_probe_image(encoder.size_multiples)
            tensors = encoder.mean, encoder.std, probe, encoder(probe)
            self._fingerprints[is_autocast] = _hash_tensors(*tensors)
        return self._fingerprints[is_autocast]

    def _encode_image(self, image: Tensor) -> Tensor:
        key = self._get_fingerprint(), _hash_tensors(image.movedim(0, -1))
        tokens = _token_cache.get_value(key)
        if tokens is None:
            # Encode one image at a time: in a batch, rounding depends on the other images.
            tokens = self.encoder(image[None])[0].movedim(0, -1).half().contiguous().cpu()
            _token_cache.put_value(key, tokens)
        return tokens

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(map(self._encode_image, images))


class CachedFeatureNetwork(_NetworkProxy):
    """Returns a network's output, from cached tokens where available, except on CUDA."""

    def __init__(self, network: Network) -> None:
        """`network` has a `TokenEncoder` as `encoder`, and takes its output as `tokens`."""
        super().__init__(network)
        assert isinstance(network.encoder, TokenEncoder)
        self.network = network
        self.tokens = CachedTokenEncoder(network.encoder)

    def forward(self, images: Tensor) -> Tensor:
        if images.is_cuda:
            # The cache would download and hash each image, and encode it in a batch of its own.
            return self.network(images)
        # Cast to float32 first: under bfloat16 autocast, a CPU cannot stack float16.
        tokens = torch.stack([grid.to(images.device).float() for grid in self.tokens(images)])
        return self.network(images, tokens=to_memory_format(tokens.movedim(-1, 1)))
