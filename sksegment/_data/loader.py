"""Sampling the images of an epoch, and loading them as augmented batches."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sksegment._data.affine_chain import AffineTransformChain
from sksegment._data.batch import SampleBatch
from sksegment._data.batch_transforms import FillValue, apply_transforms, resample_batch
from sksegment._data.dataset import CachedDataset
from sksegment._data.resampler import BatchResampler
from sksegment._data.transform import Transform, draw_affine_chain, split_after_cpu_transforms
from sksegment._devices.distributed import DistributedContext
from sksegment._utils.progress import get_thread_count, map_with_prefetch

# Training on a CPU occupies its cores, and two reader threads are fast enough for it.
_CPU_READER_COUNT = 2


@dataclass(frozen=True)
class SamplingPoints:
    """Points that patches should contain, with each one's image index and fraction of all draws."""

    image_indices: np.ndarray
    #: (x, y) or (x, y, z).
    points: np.ndarray
    fractions: np.ndarray


@dataclass(frozen=True)
class PatchSampler:
    """Draws images in proportion to their `weights`, by systematic sampling."""

    weights: np.ndarray
    samples_per_epoch: int
    sampling_points: SamplingPoints | None = None

    def draw_samples(
        self, rng: np.random.Generator, count: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return `count` image indices and, with `sampling_points`, each one's point or NaN."""
        image_indices = np.arange(len(self.weights))
        fractions = self.weights / self.weights.sum()
        if self.sampling_points is None:
            return _draw_systematic_sample(rng, fractions, count), None
        missing_points = np.full((len(image_indices), self.sampling_points.points.shape[1]), np.nan)
        points = np.vstack([missing_points, self.sampling_points.points])
        fractions = np.append(
            fractions * max(0.0, 1 - self.sampling_points.fractions.sum()),
            self.sampling_points.fractions,
        )
        selected = _draw_systematic_sample(rng, fractions, count)
        return np.append(image_indices, self.sampling_points.image_indices)[selected], points[
            selected
        ]


def _draw_systematic_sample(
    rng: np.random.Generator, weights: np.ndarray, count: int
) -> np.ndarray:
    """Return `count` indices, evenly spaced on the cumulative sum of the shuffled `weights`."""
    order = rng.permutation(np.flatnonzero(weights))
    cumulative = np.cumsum(weights[order])
    start = rng.uniform(0.001, 0.999)  # excludes the endpoints, which rounding could exceed
    positions = (np.arange(count) + start) / count * cumulative[-1]
    return rng.permutation(order[np.searchsorted(cumulative, positions)])


@dataclass(frozen=True)
class TrainingBatch:
    """Float images and int64 class indices on the device, with the generator that drew them."""

    indices: np.ndarray
    samples: SampleBatch
    rng: np.random.Generator
    epoch: int


@dataclass(frozen=True)
class BatchShard:
    """One rank's draws of a batch, and the generator for their augmentation."""

    indices: np.ndarray
    points: np.ndarray | None
    rng: np.random.Generator


#: A shard that is cropped but not yet resampled.
_CroppedBatch = tuple[BatchShard, BatchResampler]


class BatchLoader:
    """Loads batches that depend only on the seed, epoch and offset, so resuming is exact."""

    def __init__(
        self,
        dataset: CachedDataset,
        get_epoch_transforms: Callable[[int], list[Transform]],
        sampler: PatchSampler,
        fill_value: FillValue,
        device: torch.device,
    ) -> None:
        """`get_epoch_transforms(epoch)` returns device transforms to follow those of `dataset`."""
        self.dataset = dataset
        self.get_epoch_transforms = get_epoch_transforms
        self.sampler = sampler
        self.fill_value = fill_value
        self.device = device
        self._host_transforms, self._device_transforms = split_after_cpu_transforms(
            dataset.pending_transforms
        )
        self._is_resident = dataset.move_to_device(device)

    def get_epoch_length(self, batch_size: int) -> int:
        """Return the samples per epoch, rounded up because batch norm needs full batches."""
        return math.ceil(self.sampler.samples_per_epoch / batch_size) * batch_size

    def iter_batches(
        self,
        seed: int,
        epoch: int,
        length: int,
        start: int,
        batch_size: int,
        distributed: DistributedContext,
    ) -> Generator[TrainingBatch, None, None]:
        """Yield this rank's shard of each batch of `epoch`, from the sample offset `start`."""
        indices, points = self.sampler.draw_samples(np.random.default_rng([seed, epoch, 0]), length)

        def make_shard(offset: int) -> BatchShard:
            rows = (
                np.arange(offset + distributed.rank, offset + batch_size, distributed.world_size)
                % length
            )
            rng = np.random.default_rng([seed, epoch, 1 + offset, distributed.rank])
            return BatchShard(indices[rows], None if points is None else points[rows], rng)

        return self.load_shards(map(make_shard, range(start, length, batch_size)), epoch)

    def load_shards(
        self, shards: Iterator[BatchShard], epoch: int
    ) -> Generator[TrainingBatch, None, None]:
        """Yield one batch per shard. A subclass may override this; it must set `sampler`."""
        transforms = [*self._device_transforms, *self.get_epoch_transforms(epoch)]
        needs_upload = not self._is_resident and self.device.type != "cpu"
        upload_device = self.device if needs_upload else None

        def crop_shard(shard: BatchShard) -> _CroppedBatch:
            batch = self.dataset.get_batch(shard.indices)
            batch.focus_points = shard.points
            batch = apply_transforms(self._host_transforms, batch, shard.rng)
            chain = AffineTransformChain.create_identity(
                batch.sizes, batch.boxes, batch.focus_points
            )
            chain = draw_affine_chain(transforms, chain, shard.rng)
            return shard, BatchResampler(chain, batch, upload_device)

        with closing(self._prefetch_batches(crop_shard, shards)) as cropped_batches:
            for shard, resampler in cropped_batches:
                batch = resample_batch(resampler, transforms, shard.rng, self.fill_value)
                if isinstance(batch.masks, Tensor):
                    batch = replace(batch, masks=batch.masks.long())
                yield TrainingBatch(shard.indices, batch, shard.rng, epoch)

    def _prefetch_batches(
        self, crop_shard: Callable[[BatchShard], _CroppedBatch], shards: Iterator[BatchShard]
    ) -> Generator[_CroppedBatch, None, None]:
        """Yield batches on the device. Unless the dataset is resident, threads read and crop."""
        if self._is_resident:
            yield from map(crop_shard, shards)
        elif self.device.type == "cpu":
            yield from map_with_prefetch(crop_shard, shards, _CPU_READER_COUNT, _CPU_READER_COUNT)
        else:
            count = get_thread_count()
            yield from _prefetch_to_device(map_with_prefetch(crop_shard, shards, count, count + 1))


def _prefetch_to_device(batches: Iterator[_CroppedBatch]) -> Iterator[_CroppedBatch]:
    """Start each batch's upload before the training step on the previous batch."""
    previous = None
    for shard, resampler in batches:
        resampler.upload_crops()
        if previous is not None:
            yield previous
        previous = shard, resampler
    if previous is not None:
        yield previous
