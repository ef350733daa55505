"""Images with their targets, and applying transforms to them in chunks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from sksegment._data.batch import LabelCodec, SampleBatch, TensorStack, as_tensor
from sksegment._data.batch_transforms import apply_transforms
from sksegment._data.chunks import iter_image_chunks, stack_arrays
from sksegment._data.transform import Transform
from sksegment._io.checks import check_images, check_same_size
from sksegment._io.sequence import ArrayCollector, LazySequence
from sksegment._targets.boxes import Boxes
from sksegment._targets.volume_masks import contains_volumes
from sksegment._utils.paths import is_path


class RasterTarget(LabelCodec, Protocol):
    """A target with one integer per pixel, such as class masks or instances."""

    @property
    def encoded_masks(self) -> LazySequence:
        """Each sample's mask of consecutive indices, with -1 for unlabelled."""

    @property
    def encoded_dtype(self) -> np.dtype:
        """A signed dtype that can represent every index."""


def check_images_or_volumes(items: np.ndarray | LazySequence) -> LazySequence:
    """Open `items` without an estimator to define their type. A 3-D array is an image."""
    if isinstance(items, LazySequence):
        return items
    first_item = items[0]
    if (is_path(first_item) and contains_volumes(items)) or getattr(first_item, "ndim", 0) == 4:
        return check_images(items, spatial_axes=3)
    return check_images(items)


@dataclass
class LabelledImages:
    """Images with their raster targets, boxes or classes."""

    images: LazySequence
    _: KW_ONLY
    raster_target: RasterTarget | None = None
    boxes: Boxes | None = None
    #: Each image's class. Batches do not carry it, because no transform changes it.
    class_indices: np.ndarray | None = None

    def make_batch(self, indices: range, chunk: np.ndarray) -> SampleBatch:
        """Combine the images in `chunk` with the targets at `indices`, validating mask sizes."""
        batch = SampleBatch(as_tensor(chunk), label_codec=self.raster_target)
        if self.boxes is not None:
            batch.boxes = self.boxes.take(indices)
        if self.raster_target is not None:
            masks = list(map(self.raster_target.encoded_masks.read, indices))
            for index, mask in zip(indices, masks):
                check_same_size(chunk.shape[1:], mask.shape, self.images.format_sample(index))
            batch.masks = as_tensor(
                stack_arrays(masks).astype(self.raster_target.encoded_dtype, copy=False)
            )
        return batch


def iter_transformed_batches(
    transforms: Sequence[Transform], samples: LabelledImages, rng: np.random.Generator
) -> Iterator[SampleBatch]:
    """Yield all `samples` with `transforms` applied, one chunk at a time."""
    for indices, chunk in iter_image_chunks(samples.images):
        yield apply_transforms(transforms, samples.make_batch(indices, chunk), rng)


def to_array_chunks(stack: TensorStack) -> list[np.ndarray]:
    """Return `stack` as a list of (n, *size, ...) arrays."""
    if isinstance(stack, Tensor):
        return [stack.numpy()]
    return [item.numpy()[None] for item in stack]


def collect_images(batches: Iterable[SampleBatch], images: LazySequence) -> np.ndarray:
    """Collect the transformed `images`. A single band keeps its axis only if the input has one."""
    keep_band_axis = images.read(0).shape[images.spatial_axes :] == (1,)
    collector = ArrayCollector(len(images))
    for batch in batches:
        for chunk in to_array_chunks(batch.images):
            if chunk.shape[-1] == 1 and not keep_band_axis:
                chunk = chunk[..., 0]
            collector.add(chunk)
    return collector.array


def read_transformed_images(
    items: np.ndarray | LazySequence, transforms: Sequence[Transform], rng: np.random.Generator
) -> np.ndarray:
    """Return the images or volumes in `items`, with `transforms` applied."""
    images = check_images_or_volumes(items)
    return collect_images(iter_transformed_batches(transforms, LabelledImages(images), rng), images)
