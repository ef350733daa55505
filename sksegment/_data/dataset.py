"""Training samples that are validated once, cached up to a limit and streamed beyond it."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

import numpy as np
import torch
from torch import Tensor

from sksegment._data.affine_chain import AffineTransformChain
from sksegment._data.batch import SampleBatch, TensorStack, stack_samples
from sksegment._data.batch_transforms import apply_transforms
from sksegment._data.chunks import SPLIT_SCENE_HINT, iter_image_chunks
from sksegment._data.digests import compute_chunk_digests, compute_source_digest
from sksegment._data.intensity import RescaleIntensity, move_rescaling_before_augmentation
from sksegment._data.internal_transforms import compute_deterministic_chain
from sksegment._data.sample_cache import SPILL_THRESHOLD_PIXELS, SampleCache
from sksegment._data.samples import LabelledImages
from sksegment._data.transform import (
    UNUSED_RNG,
    Transform,
    get_deterministic_transforms,
    select_cpu_transforms,
    split_after_cpu_transforms,
)
from sksegment._data.windowed import WindowedTensor
from sksegment._io.blocks import BlockSource, open_sources
from sksegment._io.checks import check_same_size
from sksegment._io.decoding import MAX_PIXELS
from sksegment._io.overview import sample_pixels
from sksegment._io.sequence import LazySequence
from sksegment._io.source import add_band_axis
from sksegment._io.summary import PixelSummary, summarize_pixels
from sksegment._targets.colors import is_color_label
from sksegment._targets.schema import get_schema
from sksegment._utils.progress import progress_bar
from sksegment._utils.types import Verbosity

#: The host cache limit: small enough for a laptop, and for several concurrent jobs.
MAX_HOST_CACHE_BYTES = 1 << 30

#: Called with a sample's index, its encoded mask or a strip of it, and the strip's origin.
MaskVisitor = Callable[[int, np.ndarray, tuple[int, ...]], None]


def _transform_images(transforms: Sequence[Transform], images: Tensor) -> Tensor:
    return stack_samples(apply_transforms(transforms, SampleBatch(images), UNUSED_RNG).images)


class CachedDataset:
    """Caches the samples after their `cached_transforms` deterministic transforms.

    `pending_transforms` are not cached. `sizes` and `boxes` describe the cached samples.
    """

    def __init__(
        self,
        samples: LabelledImages,
        sizes: np.ndarray,
        transforms: Sequence[Transform],
        device: torch.device | None = None,
    ) -> None:
        """A dataset that exceeds the host cache limit may be cached on the training `device`."""
        self.samples = samples
        has_spatial_target = samples.raster_target is not None or samples.boxes is not None
        transforms = move_rescaling_before_augmentation(transforms, skip_crops=has_spatial_target)
        self.cached_transforms = list(
            takewhile(lambda transform: not transform.is_random, transforms)
        )
        self.pending_transforms = list(transforms[len(self.cached_transforms) :])
        self._is_windowed = self._select_windowed_samples(sizes)
        chain = AffineTransformChain.create_identity(sizes, samples.boxes)
        chain = compute_deterministic_chain(self.cached_transforms, chain)
        self.sizes = chain.sizes
        self.boxes = chain.boxes
        self.summaries: dict[str, PixelSummary] = {}
        self._device = None if self._is_windowed.any() or self._has_cpu_transforms else device
        self._cache = self._create_cache()
        self._digest = hashlib.blake2b(digest_size=16)
        self._image_digests = np.full(len(sizes), np.nan)
        #: Whether each sample is used for training.
        self.is_used = np.ones(len(sizes), bool)
        self._chunk_ranges: list[range] = []
        self._added_transforms: list[Transform] = []

    @property
    def _has_cpu_transforms(self) -> bool:
        return bool(select_cpu_transforms(self.pending_transforms))

    def _create_cache(self) -> SampleCache:
        total_pixels = int(self.sizes[~self._is_windowed].prod(axis=1).sum())
        return SampleCache(len(self.sizes), total_pixels, MAX_HOST_CACHE_BYTES, self._device)

    def _select_windowed_samples(self, sizes: np.ndarray) -> np.ndarray:
        """Return which samples to read by window. This may defer `cached_transforms` transforms."""
        images = self.samples.images
        pixel_counts = sizes.prod(axis=1)
        is_windowed = np.zeros(len(sizes), bool)
        windowed_bytes = 0
        for index in np.flatnonzero(pixel_counts > SPILL_THRESHOLD_PIXELS).tolist():
            source = images.open_source(index)
            if source.windowed:
                is_windowed[index] = True
                windowed_bytes += math.prod(source.shape) * source.dtype.itemsize
        # If the images and their masks fit, caching is faster than decoding for each patch.
        if not self.cached_transforms and windowed_bytes <= MAX_HOST_CACHE_BYTES // 2:
            return np.zeros_like(is_windowed)
        pixelwise = list(
            takewhile(lambda item: isinstance(item, RescaleIntensity), self.cached_transforms)
        )
        remaining = [*self.cached_transforms[len(pixelwise) :], *self.pending_transforms]
        cpu_transforms = select_cpu_transforms(remaining)
        if not cpu_transforms and len(pixelwise) == len(self.cached_transforms):
            return is_windowed
        # Other transforms are best applied to whole images, if those can be read.
        is_too_large = is_windowed & (pixel_counts > MAX_PIXELS)
        if not is_too_large.any():
            return is_too_large
        if cpu_transforms:
            index = int(is_too_large.argmax())
            raise ValueError(
                f"{cpu_transforms[0]!r} needs whole images at its position in the pipeline, but "
                f"{images.format_sample(index)} has {pixel_counts[index]:,} pixels; the maximum is "
                f"{MAX_PIXELS:,}. {SPLIT_SCENE_HINT}"
            )
        self.cached_transforms = pixelwise
        self.pending_transforms = remaining
        return is_windowed

    def load_samples(
        self, is_used: np.ndarray, visit_mask: MaskVisitor, compute_digest: bool, verbose: Verbosity
    ) -> None:
        """Read and cache every sample. Only the `is_used` ones contribute to `summaries`."""
        self.is_used = is_used
        with progress_bar("Reading", len(self.sizes), verbose and "auto", unit="image") as bar:
            for indices, chunk in self._iter_chunks():
                if chunk is None:
                    self._load_windowed_sample(indices.start, visit_mask, compute_digest)
                else:
                    self._load_chunk(indices, chunk, visit_mask, compute_digest)
                self._chunk_ranges.append(indices)
                bar.update(len(indices))

    def _iter_chunks(self) -> Iterator[tuple[range, np.ndarray | None]]:
        """Yield each chunk's indices and pixels. A windowed sample is yielded alone, with None."""
        images = self.samples.images
        start = 0
        for is_windowed, group in groupby(self._is_windowed.tolist()):
            indices = range(start, start + len(list(group)))
            start = indices.stop
            if is_windowed:
                yield from ((range(index, index + 1), None) for index in indices)
                continue
            subset = images if len(indices) == len(images) else images[indices.start : indices.stop]
            assert isinstance(subset, LazySequence)
            for offsets, chunk in iter_image_chunks(subset):
                yield indices[offsets.start : offsets.stop], chunk

    def _load_chunk(
        self, indices: range, chunk: np.ndarray, visit: MaskVisitor, digest: bool
    ) -> None:
        self._image_digests[indices.start : indices.stop] = compute_chunk_digests(chunk)
        tensors = self._preprocess_chunk(indices, chunk)
        self._update_summaries(indices, tensors[0])
        if digest:
            self._digest.update(tensors[0].contiguous().numpy().data)
        for masks in tensors[1:]:
            for index, mask in zip(indices, masks.numpy()):
                visit(index, mask, (0,) * mask.ndim)
            if digest:
                self._hash_masks(masks.numpy())
        item = self.samples.images.items[indices.start]
        is_view = isinstance(item, np.ndarray) and np.may_share_memory(chunk, item)
        self._cache.put_chunk(indices, tensors, is_shared=is_view and not self.cached_transforms)

    def _load_windowed_sample(self, index: int, visit: MaskVisitor, digest: bool) -> None:
        image, *masks = self._open_windowed_sample(index)
        if digest:
            for _, strip in image.read_strips():
                self._digest.update(strip.contiguous().numpy().data)
        for mask in masks:
            check_same_size(image.shape, mask.shape, self.samples.images.format_sample(index))
            for origin, strip in mask.read_strips():
                visit(index, strip.numpy(), origin)
                if digest:
                    self._hash_masks(strip.numpy())

    def _open_windowed_sample(self, index: int) -> list[WindowedTensor]:
        """Open sample `index` for reading by window, and add it to the cache and `summaries`."""
        stored = source = self.samples.images.open_source(index)
        for transform in self.cached_transforms:
            assert isinstance(transform, RescaleIntensity)
            source = transform.rescale_source(source)
        if self.is_used[index]:
            name = self.samples.images.format_sample(index)
            subsample = sample_pixels(source)
            if np.isnan(self._image_digests[index]):
                stored_subsample = subsample if source is stored else None
                self._image_digests[index] = compute_source_digest(stored, stored_subsample)
            summary = summarize_pixels(subsample, name)
            # Weight the subsample as the whole image, relative to the other images.
            weight = max(1, self.sizes[index].prod() // subsample[..., 0].size)
            counts = tuple(int(weight) * count for count in summary.count)
            self.summaries[name] = replace(summary, count=counts)
        tensors = [WindowedTensor(source)]
        rasters = self.samples.raster_target
        if rasters is not None:
            masks = rasters.encoded_masks
            (mask_source,) = open_sources(LazySequence(masks.items[[index]], masks.reader))
            tensors.append(WindowedTensor(mask_source, rasters.encoded_dtype))
        self._cache.put_windowed_sample(index, tensors)
        return tensors

    def _preprocess_chunk(self, indices: range, chunk: np.ndarray) -> list[Tensor]:
        """Apply `cached_transforms`. Return the images, followed by the masks if any."""
        batch = replace(self.samples.make_batch(indices, chunk), boxes=None)
        batch = apply_transforms(self.cached_transforms, batch, UNUSED_RNG)
        return [stack_samples(stack) for stack in (batch.images, batch.masks) if stack is not None]

    def _update_summaries(self, indices: range, images: Tensor) -> None:
        """Summarize the network's input: `images` after the pending CPU transforms."""
        is_used = self.is_used[indices.start : indices.stop]
        if not is_used.any():
            return
        cpu_transforms = select_cpu_transforms(
            get_deterministic_transforms(self.pending_transforms)
        )
        pixels = _transform_images(cpu_transforms, images).numpy()
        if not is_used.all():
            pixels = pixels[is_used]
        name = self.samples.images.format_samples(indices)
        self.summaries[name] = summarize_pixels(pixels, name)

    def _hash_masks(self, masks: np.ndarray) -> None:
        """Hash class masks as labels and other masks as indices, as stored checkpoint names do."""
        schema = get_schema(self.samples.raster_target)
        has_class_labels = schema is not None and not any(map(is_color_label, schema.labels))
        if schema is not None and has_class_labels and not schema.multilabel:
            masks = schema.decode(masks)
        self._digest.update(np.ascontiguousarray(masks).data)

    def add_intensity_transform(self, transform: RescaleIntensity) -> None:
        """Rescale the cached samples and recompute `summaries`, without decoding them again.

        `transform` follows every other deterministic transform that changes pixel values.
        """
        self._added_transforms.append(transform)
        self.summaries = {}
        if self._has_cpu_transforms:
            host_transforms, device_transforms = split_after_cpu_transforms(self.pending_transforms)
            self.pending_transforms = [*host_transforms, transform, *device_transforms]
            for indices in self._chunk_ranges:
                self._update_summaries(indices, self._get_chunk(indices)[0])
            return
        new_cache = self._create_cache()
        for indices in self._chunk_ranges:
            if self._is_windowed[indices.start]:
                continue
            images, *masks = self._get_chunk(indices)
            self._cache.evict_samples(indices)
            images = _transform_images([transform], images)
            self._update_summaries(indices, images)
            new_cache.put_chunk(indices, [images, *masks])
        self._cache.close()
        self._cache = new_cache
        self.cached_transforms.append(transform)
        for index in np.flatnonzero(self._is_windowed).tolist():
            self._open_windowed_sample(index)

    def get_identity(self) -> tuple[bytes, np.ndarray, list[Transform]]:
        """Return the values that identify the samples and transforms, after `load_samples`."""
        return (
            self._digest.digest(),
            self.sizes,
            [*self.pending_transforms, *self._added_transforms],
        )

    def get_image_digests(self) -> np.ndarray:
        """Return the sorted, unique digests of the images that are trained on.

        A block of a scene adds the digest of the whole scene. Volumes are hashed after alignment.
        """
        images = self.samples.images
        items: Iterable[object] = [] if images.is_dense else images.items[self.is_used]
        scenes = {item.source for item in items if isinstance(item, BlockSource)}
        scene_digests = list(map(compute_source_digest, scenes))
        digests = np.sort(np.append(self._image_digests[self.is_used], scene_digests))
        return digests[np.diff(digests, prepend=-1) > 0]  # faster than np.unique, which hashes

    def close(self) -> None:
        self._cache.close()

    def move_to_device(self, device: torch.device) -> bool:
        """Move the cache to `device` if it fits. Return whether batches are cropped there."""
        return not self._has_cpu_transforms and self._cache.move_to_device(device)

    def get_batch(self, indices: np.ndarray) -> SampleBatch:
        stacks: list[TensorStack] = self._cache.get_stacked_samples(indices)
        if not stacks:
            stacks = [list(tensors) for tensors in zip(*map(self._get_sample, indices.tolist()))]
        batch = SampleBatch(stacks[0], label_codec=self.samples.raster_target)
        if self.samples.raster_target is not None:
            batch.masks = stacks[1]
        if self.boxes is not None:
            batch.boxes = self.boxes.take(indices)
        return batch

    def _get_chunk(self, indices: range) -> list[Tensor]:
        samples = map(self._get_sample, indices)
        return [stack_samples(list(tensors)).cpu() for tensors in zip(*samples)]

    def _get_sample(self, index: int) -> list[Tensor]:
        if tensors := self._cache.get_sample(index):
            return tensors
        images = self.samples.images
        image = add_band_axis(images.read(index), images.spatial_axes)
        return [stack[0] for stack in self._preprocess_chunk(range(index, index + 1), image[None])]
