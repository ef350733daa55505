"""Subsamples of the training images, with the class of each pixel."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sksegment._data.batch import SampleBatch
from sksegment._data.batch_transforms import apply_transforms
from sksegment._data.dataset import CachedDataset
from sksegment._data.transform import (
    UNUSED_RNG,
    get_deterministic_transforms,
    select_cpu_transforms,
)
from sksegment._data.windowed import WindowedTensor
from sksegment._io.overview import list_sample_windows
from sksegment._io.source import Window, get_window_size
from sksegment._targets.instances import InstanceTargets

#: Enough images to include a minority of a tenth. Large images are slow to read, so fewer are used.
_IMAGE_COUNT_RANGE = (16, 48)
_MAX_READ_PIXELS = 1 << 24
#: Enough pixels of each image to include strokes, which label about 1% of them.
_SAMPLED_PIXEL_COUNT = 1 << 15
#: This limits the memory for hyperspectral images.
_MAX_VALUE_COUNT = 1 << 18
#: Enough pixels of each class in an image to estimate their deviation within about 10%.
_CLASS_PIXEL_COUNT = 48


@dataclass(frozen=True, eq=False)
class PixelSample:
    """Evenly spaced rows of one image or volume, which keep adjacent pixels adjacent."""

    #: Of shape (1, bands, rows, width), in float64.
    rows: Tensor
    #: The flat indices in `rows` of a few labelled pixels of each class, and their classes.
    pixel_indices: np.ndarray
    class_indices: np.ndarray

    @property
    def has_several_classes(self) -> bool:
        return len(np.unique(self.class_indices)) > 1

    def select_pixels(self, rows: Tensor) -> np.ndarray:
        """Return the (pixels, bands) labelled values of `rows`, a transformed `self.rows`."""
        return rows[0].flatten(1).numpy()[:, self.pixel_indices].T


def iter_pixel_samples(dataset: CachedDataset) -> Iterator[PixelSample]:
    """Sample some training images. The selection does not depend on their pixel values."""
    rng = np.random.default_rng(0)
    mean_pixel_count = dataset.sizes.prod(axis=1).mean()
    image_count = int(np.clip(_MAX_READ_PIXELS / mean_pixel_count, *_IMAGE_COUNT_RANGE))
    transforms = select_cpu_transforms(get_deterministic_transforms(dataset.pending_transforms))
    box_classes = np.unique([] if dataset.boxes is None else dataset.boxes.labels)
    for index in rng.permutation(np.flatnonzero(dataset.is_used))[:image_count].tolist():
        batch = apply_transforms(transforms, dataset.get_batch(np.array([index])), UNUSED_RNG)
        image = batch.images[0]
        windows, step = _select_rows(image)
        rows = torch.cat(
            [image[window].flatten(0, -3)[::step].cpu().double() for window in windows]
        )
        class_maps = [_read_classes(batch, window, box_classes)[::step] for window in windows]
        class_map = _merge_instances(dataset, np.concatenate(class_maps).astype(np.intp).ravel())
        if dataset.samples.class_indices is not None:
            class_map[:] = dataset.samples.class_indices[index]
        class_map[rows.isnan().any(dim=2).numpy().ravel()] = -1
        pixel_indices = _sample_each_class(class_map, rng)
        rows = rows.movedim(2, 0)[None].contiguous()
        yield PixelSample(rows, pixel_indices, class_map[pixel_indices])


def _select_rows(image: Tensor | WindowedTensor) -> tuple[list[Window], int]:
    """Return the windows of `image` to read, and the step between the rows to keep from each."""
    *size, band_count = image.shape
    windows: list[Window] = [tuple(slice(0, length) for length in size)]
    if isinstance(image, WindowedTensor):
        windows = list_sample_windows(tuple(size))
    pixel_count = len(windows) * math.prod(get_window_size(windows[0]))
    step = max(pixel_count // _SAMPLED_PIXEL_COUNT, pixel_count * band_count // _MAX_VALUE_COUNT)
    return windows, step | 1  # an odd step does not alias with the usual even height of a slice


def _read_classes(batch: SampleBatch, window: Window, box_classes: np.ndarray) -> np.ndarray:
    """Return the (rows, width) mask in `window`. A box's class fills the box."""
    if batch.masks is not None:
        return batch.masks[0][window].flatten(0, -2).cpu().numpy()
    class_map = np.zeros(get_window_size(window), np.int32)
    if batch.boxes is None:
        return class_map
    class_indices = np.searchsorted(box_classes, batch.boxes.labels)
    origin = np.tile([window[1].start, window[0].start], 2)
    corners = np.rint(batch.boxes.xyxy - origin).clip(0).astype(int)
    for (left, top, right, bottom), class_index in zip(corners, class_indices):
        class_map[top:bottom, left:right] = 1 + class_index
    return class_map


def _merge_instances(dataset: CachedDataset, class_map: np.ndarray) -> np.ndarray:
    """Replace the codes of instances by their classes, from 1. Other targets are unchanged."""
    target = dataset.samples.raster_target
    if isinstance(target, InstanceTargets):
        is_object = class_map > 0
        class_map[is_object] = 1 + target.class_index_by_code[class_map[is_object]]
    return class_map


def _sample_each_class(class_map: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of up to `_CLASS_PIXEL_COUNT` random pixels of each class."""
    indices = rng.permutation(np.flatnonzero(class_map >= 0))
    indices = indices[np.argsort(class_map[indices], kind="stable")]
    sorted_classes = class_map[indices]
    rank_in_class = np.arange(len(indices)) - np.searchsorted(sorted_classes, sorted_classes)
    return indices[rank_in_class < _CLASS_PIXEL_COUNT]
