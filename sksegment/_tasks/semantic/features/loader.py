"""Batches for the convolutional head: image patches with their tokens."""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sksegment._data.batch import SampleBatch, pin_memory_for, to_device
from sksegment._data.loader import BatchLoader, BatchShard, PatchSampler, TrainingBatch
from sksegment._data.transform import IntensityTransform
from sksegment._devices.memory_format import to_memory_format
from sksegment._targets.masks import MaskTargets
from sksegment._tasks.semantic.features.tiles import LabelledTile
from sksegment._utils.types import Size

#: The minimum fraction of patches drawn from all labelled tokens, however rare the classes.
_MIN_UNIFORM_FRACTION = 0.1


@dataclass(frozen=True)
class TokenBatch(TrainingBatch):
    #: (n, channels, rows, columns).
    tokens: Tensor


class TokenBatchLoader(BatchLoader):
    """Crops patches around labelled tokens, on the token grid, since tokens cannot be warped."""

    def __init__(
        self,
        tiles: list[LabelledTile],
        tokens: list[Tensor],
        *,
        token_size: int,
        patch_size: Size,
        masks: MaskTargets,
        oversampling: np.ndarray,
        intensity_transforms: Sequence[IntensityTransform],
        device: torch.device,
    ) -> None:
        """`oversampling` is the fraction of all patches that is drawn from each region."""
        self.masks = masks
        self.tiles = tiles
        self.tokens = tokens
        self.token_size = token_size
        #: The size of a patch in tokens.
        self.patch_grid = np.array(patch_size) // token_size
        self.intensity_transforms = intensity_transforms
        self.device = device
        #: The tile index, row and column of each labelled token.
        self.token_coordinates, weights = self._find_labelled_tokens(oversampling)
        # An epoch covers every labelled token once.
        self.sampler = PatchSampler(weights, math.ceil(len(weights) / self.patch_grid.prod()))

    def _find_labelled_tokens(self, oversampling: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coordinates and the sampling weight of each labelled token."""
        classes = np.flatnonzero(oversampling)
        coordinates = []
        tile_weights = []
        for index, tile in enumerate(self.tiles):
            mask = tile.mask.numpy()
            class_masks = [self.masks.find_region(mask, region) for region in classes.tolist()]
            indicators = torch.from_numpy(np.stack([mask >= 0, *class_masks])).float()
            presence = functional.max_pool2d(indicators, self.token_size, ceil_mode=True)
            rows, columns = np.nonzero(presence[0].numpy())
            coordinates.append(np.column_stack([np.full_like(rows, index), rows, columns]))
            tile_weights.append(tile.weight * presence.numpy()[:, rows, columns])
        weights = np.hstack(tile_weights)
        weights /= weights.sum(axis=1, keepdims=True).clip(1e-12)
        uniform_fraction = max(1 - oversampling.sum(), _MIN_UNIFORM_FRACTION)
        fractions = np.append(uniform_fraction, oversampling[classes])
        return np.vstack(coordinates), fractions @ weights

    def load_shards(
        self, shards: Iterator[BatchShard], epoch: int
    ) -> Generator[TrainingBatch, None, None]:
        for shard in shards:
            rng = shard.rng
            coordinates = self.token_coordinates[shard.indices]
            patches = [self._crop_patch(coordinate, rng) for coordinate in coordinates]
            pixels, masks, tokens = map(self._upload_batch, zip(*patches))
            images = pixels.movedim(-1, 1).float()
            for transform in self.intensity_transforms:
                images = transform.adjust_intensity(images, pixels.dtype, None, rng)
            batch = SampleBatch(images.movedim(1, -1), masks.long())
            tokens = to_memory_format(tokens.movedim(-1, 1).float())
            yield TokenBatch(coordinates[:, 0], batch, rng, epoch, tokens)

    def _crop_patch(self, coordinate: np.ndarray, rng: np.random.Generator) -> tuple[Tensor, ...]:
        tile = self.tiles[coordinate[0]]
        tokens = self.tokens[coordinate[0]]
        max_corner = (np.array(tokens.shape[:2]) - self.patch_grid).clip(0)
        corner = (coordinate[1:] - rng.integers(self.patch_grid)).clip(0, max_corner)
        first_pixel = corner * self.token_size
        size = self.patch_grid * self.token_size
        mask = _crop_with_padding(tile.mask, first_pixel, size)
        mask[tile.mask.shape[0] - first_pixel[0] :] = -1
        mask[:, tile.mask.shape[1] - first_pixel[1] :] = -1
        pixels = _crop_with_padding(tile.pixels, first_pixel, size)
        return pixels, mask, _crop_with_padding(tokens, corner, self.patch_grid)

    def _upload_batch(self, tensors: Sequence[Tensor]) -> Tensor:
        return to_device(pin_memory_for(torch.stack(list(tensors)), self.device), self.device)


def _crop_with_padding(values: Tensor, corner: np.ndarray, size: np.ndarray) -> Tensor:
    """Return a copy of a rectangle, with the bottom and right edges replicated to fill `size`."""
    crop = values.numpy()[corner[0] : corner[0] + size[0], corner[1] : corner[1] + size[1]]
    padding = [(0, 0)] * crop.ndim
    padding[:2] = [(0, missing) for missing in size - crop.shape[:2]]
    return torch.from_numpy(np.pad(crop, padding, mode="edge"))
