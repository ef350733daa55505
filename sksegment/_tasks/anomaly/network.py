"""A frozen token encoder with a memory bank of good tokens."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from sksegment._devices.config import CPU
from sksegment._io.scaling import Scaling
from sksegment._models.layers import Network, disable_autocast
from sksegment._models.transformer import is_transformer
from sksegment._tasks.semantic.features.tokens import TokenEncoder
from sksegment._utils.types import Pretrained, Size

#: The side of a token in input pixels, which is the patch size of DINOv2.
TOKEN_SIZE = 14
#: A transformer takes an even number of tokens a side without padding.
SIZE_MULTIPLE = 2 * TOKEN_SIZE
#: The transformer block that is read, as a fraction of the depth. On magnetic tiles, the blocks
#: before it lose 0.04 image AUROC or more, and those after it 0.01 to 0.03.
_OUTPUT_DEPTH = 3 / 4
#: An image's score is the mean distance of one in this many tokens, the most distant ones. On
#: magnetic tiles, that gains 0.02 image AUROC over the maximum, and 0.08 over a 3 x 3 average.
_TOKENS_PER_SCORED_TOKEN = 100
#: The bank is searched in chunks of this many tokens, which bounds the matrix of similarities.
_SEARCH_CHUNK_SIZE = 4096
#: The activations of a token, and its similarities to one chunk.
_BYTES_PER_TOKEN = 60_000
#: A distance is positive even for a token of the bank, whose similarity may be rounded above 1.
_MIN_DISTANCE = 1e-6


def to_unit_vectors(tokens: Tensor) -> Tensor:
    """Convert (..., rows, columns, channels) tokens to float32 vectors of length 1."""
    return functional.normalize(tokens.float(), dim=-1)


def compute_distances(vectors: Tensor, bank: Tensor) -> Tensor:
    """Return the cosine distance of each of the unit `vectors` from the nearest row of `bank`."""
    similarities = [(vectors @ chunk.T).amax(-1) for chunk in bank.split(_SEARCH_CHUNK_SIZE)]
    return (1 - torch.stack(similarities).amax(0)).clamp_min(_MIN_DISTANCE)


def clip_to_image_scores(grids: Tensor) -> Tensor:
    """Clip (n, rows, columns) distances, so that the maximum of each grid is its image's score."""
    distances = grids.flatten(1)
    count = (distances.shape[1] - 1) // _TOKENS_PER_SCORED_TOKEN + 1  # symbolic in an export
    largest = distances.topk(count).values
    return grids.minimum(largest.mean(1)[:, None, None])


class MemoryBankNetwork(Network):
    """Returns the (n, rows, columns) distance of each token from the nearest token in `bank`."""

    size_multiple: int
    bytes_per_pixel = math.ceil(_BYTES_PER_TOKEN / TOKEN_SIZE**2)
    #: The (tokens, channels) unit vectors of good images.
    bank: Tensor

    def __init__(
        self,
        bands: int,
        class_count: int,
        *,
        pretrained: Pretrained,
        scaling: Scaling,
        encoder: str,
        size: Size,
        bank_size: int,
    ) -> None:
        """The layers do not depend on `class_count` or on the input `size`."""
        super().__init__(bands)
        # Building an encoder draws random numbers, and copying a cached one does not.
        with CPU.fork_rng(int(torch.randint(2**31, ()))):
            self.encoder = TokenEncoder(bands, encoder, pretrained, TOKEN_SIZE)
        self.encoder.set_intensity_range(scaling)
        if is_transformer(encoder):
            self.encoder.encoder.truncate_transformer(_OUTPUT_DEPTH)
        self.size_multiple = self.encoder.size_multiple
        self.register_buffer("bank", torch.zeros(bank_size, self.encoder.channels))

    def forward(self, images: Tensor, tokens: Tensor | None = None) -> Tensor:
        """`tokens` are computed unless given."""
        if tokens is None:
            tokens = self.encoder(images)
        with disable_autocast(images):
            vectors = to_unit_vectors(crop_padding(tokens.movedim(1, -1), images.shape[2:]))
            return clip_to_image_scores(compute_distances(vectors, self.bank))


def crop_padding(tokens: Tensor, image_size: Size) -> Tensor:
    """Drop the (..., rows, columns, channels) `tokens` that cover only the encoder's padding."""
    row_count, column_count = ((length - 1) // TOKEN_SIZE + 1 for length in image_size)
    return tokens[..., :row_count, :column_count, :]
