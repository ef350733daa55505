"""Detection of training images that show the same part, such as several exposures of it."""

import math
import statistics

import torch
from torch import Tensor
from torch.nn import functional

#: Tokens are projected to this many channels, so that all pairs of images are cheap to compare.
_CHANNEL_COUNT = 16
#: On magnetic tiles, 99% of the pairs of different parts are below 0.15, and most pairs of
#: exposures of one part are above 0.4.
_MIN_CORRELATION = 0.25
#: At most this fraction of the images count as duplicates of one, so that enough others remain.
_MAX_DUPLICATE_FRACTION = 0.25


def _compute_layout_correlations(tokens: list[Tensor]) -> Tensor:
    """Return the (n, n) correlations of token grids, without what all good parts have in common."""
    generator = torch.Generator().manual_seed(0)
    projection = torch.randn(tokens[0].shape[-1], _CHANNEL_COUNT, generator=generator)
    maps = [(grid.cpu().float() @ projection).movedim(-1, 0)[None] for grid in tokens]
    size = statistics.mode(grid.shape[:2] for grid in tokens)
    resized = [functional.interpolate(values, size, mode="bilinear") for values in maps]
    layouts = torch.cat(resized).flatten(2).mT
    layouts -= layouts.mean(0)  # the shape of a part
    layouts -= layouts.mean(1, keepdim=True)  # an image's overall texture and exposure
    layouts = functional.normalize(layouts.flatten(1), dim=1)
    return layouts @ layouts.T


def find_duplicates(tokens: list[Tensor]) -> Tensor:
    """Return (n, n) flags of the other images that have the same individual marks as each image."""
    correlations = _compute_layout_correlations(tokens).fill_diagonal_(-1)
    values, indices = correlations.topk(math.floor(_MAX_DUPLICATE_FRACTION * len(tokens)))
    is_duplicate = torch.zeros_like(correlations, dtype=torch.bool)
    return is_duplicate.scatter_(1, indices, values >= _MIN_CORRELATION)
