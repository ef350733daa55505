"""The labelled tiles of the training images."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sksegment._data.batch import SampleBatch
from sksegment._data.batch_transforms import apply_transforms
from sksegment._data.chunks import SPLIT_SCENE_HINT
from sksegment._data.dataset import CachedDataset
from sksegment._data.internal_transforms import get_whole_image_transforms
from sksegment._data.transform import UNUSED_RNG
from sksegment._data.windowed import WindowedTensor
from sksegment._inference.tiling import Tiling
from sksegment._utils.types import Size

#: The views of each image under a pipeline's random transforms. Each costs an encoder pass.
AUGMENTED_VIEW_COUNT = 3


@dataclass(frozen=True)
class LabelledTile:
    """A tile of a training image, from the same tiling as in prediction."""

    #: (height, width, bands), with the tile's context.
    pixels: Tensor
    #: (height, width) class indices, with -1 in the context, which belongs to other tiles.
    mask: Tensor
    #: The sample weight of its image.
    weight: float


def iter_labelled_tiles(
    dataset: CachedDataset, weights: np.ndarray, choose_tiling: Callable[[Size], Tiling], seed: int
) -> Iterator[LabelledTile]:
    """Yield every tile with a label, from the images whose weight is not 0."""
    for index in np.flatnonzero(weights).tolist():
        for view in _iter_views(dataset, index, np.random.default_rng([seed, index])):
            assert view.masks is not None
            image = view.images[0]
            image_mask = view.masks[0]
            size = tuple(image_mask.shape)
            for tile in choose_tiling(size).split_image(size):
                core_mask = image_mask[tile.core]
                if core_mask.max() < 0:
                    continue
                pixels = image[tile.window]
                mask = core_mask.new_full(pixels.shape[:2], -1)
                top, left = (core.start - full.start for core, full in zip(tile.core, tile.window))
                mask[top : top + core_mask.shape[0], left : left + core_mask.shape[1]] = core_mask
                if pixels.is_floating_point():
                    mask.masked_fill_(pixels.isnan().all(-1), -1)
                if mask.max() >= 0:
                    yield LabelledTile(pixels, mask, float(weights[index]))


def _iter_views(
    dataset: CachedDataset, index: int, rng: np.random.Generator
) -> Iterator[SampleBatch]:
    """Yield one sample after the data set's pending transforms, and then its augmented views."""
    sample = dataset.get_batch(np.array([index]))
    if not isinstance(sample.images[0], WindowedTensor):
        assert sample.masks is not None
        sample = sample.replace_pixels([sample.images[0].cpu()], [sample.masks[0].cpu()])
    elif dataset.pending_transforms:
        raise ValueError(
            f"FeatureSegmenter applies {dataset.pending_transforms[0]!r} to whole images, but "
            f"{dataset.samples.images.format_sample(index)} is too large for that. "
            f"{SPLIT_SCENE_HINT}"
        )
    deterministic = get_whole_image_transforms(
        dataset.pending_transforms, dataset.sizes[index].tolist()
    )
    yield apply_transforms(deterministic, sample, UNUSED_RNG)
    if any(transform.is_random for transform in dataset.pending_transforms):
        for _ in range(AUGMENTED_VIEW_COUNT):
            yield apply_transforms(dataset.pending_transforms, sample, rng)


def compute_token_moments(tokens: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of each channel, over (rows, columns, channels) grids."""
    count = sum(grid.shape[:2].numel() for grid in tokens)
    sums = torch.zeros(2, tokens[0].shape[2], dtype=torch.float64)
    for grid in tokens:
        values = grid.flatten(0, 1).float()
        sums[0] += values.sum(0)
        sums[1] += values.square_().sum(0)
    mean, mean_square = sums / count
    return mean.float(), (mean_square - mean.square()).clamp_min(0).float()
