"""Loading training batches from cached samples: volumes, scenes, label encoding and uploads."""

import hashlib
from contextlib import closing

import numpy as np
import pytest
import torch
from helpers import make_block_images
from numpy.testing import assert_allclose, assert_array_equal
from simulated_gpu import CUDA, SIMULATED_GPU, count_operations, requires_simulated_gpu

from sksegment._data import dataset as dataset_module
from sksegment._data.dataset import CachedDataset
from sksegment._data.gain_offset import RandomGainOffset
from sksegment._data.internal_transforms import RandomPatchCrop, RandomZoom
from sksegment._data.loader import BatchLoader, PatchSampler, SamplingPoints
from sksegment._data.samples import LabelledImages
from sksegment._devices.distributed import DistributedContext
from sksegment._io.checks import check_images, read_image_sizes
from sksegment._io.sequence import LazySequence, SampleReader, to_object_array
from sksegment._io.source import ImageSource, clip_window, get_window_size
from sksegment._targets.masks import read_masks
from sksegment.transforms import (
    MapImages,
    MapPairs,
    RandomAffine,
    RandomFlip,
    RescaleIntensity,
    Resize,
    apply,
)

CPU = torch.device("cpu")
AUGMENTATION = [
    RandomZoom(1.35),
    RandomPatchCrop((48, 48)),
    RandomGainOffset(np.zeros(1), np.ones(1), 0.2),
]


def load_dataset(images, masks, transforms=(), *, visit=lambda *_: None, digest=False, device=None):
    if not isinstance(images, LazySequence):
        images = check_images(images)
    rasters = read_masks(masks, spatial_axes=images.spatial_axes)
    dataset = CachedDataset(
        LabelledImages(images, raster_target=rasters), read_image_sizes(images), transforms, device
    )
    dataset.load_samples(np.ones(len(images), bool), visit, digest, verbose=False)
    return dataset


def draw_batches(dataset, transforms, device=CPU, points=None, batch_count=3):
    """Return the images and class indices of `batch_count` batches of four, on `device`."""
    sampler = PatchSampler(np.ones(len(dataset.sizes)), 4 * batch_count, points)
    loader = BatchLoader(dataset, lambda epoch: transforms, sampler, 0.0, device)
    with closing(dataset):
        batches = [
            loaded.samples
            for loaded in loader.iter_batches(
                0, 1, 4 * batch_count, 0, 4, DistributedContext.from_environment(CPU)
            )
        ]
    images = torch.cat([batch.images for batch in batches])
    return images, torch.cat([batch.masks for batch in batches])


class StripedSource(ImageSource):
    """A striped scene of any `size` that records the pixel count of the largest window read."""

    windowed = True
    bands = 1

    def __init__(self, size, levels):
        self.size = size
        self.levels = np.array(levels, np.int16)
        self.dtype = self.levels.dtype
        self.max_window_pixels = 0

    def read(self, window=None):
        window = clip_window(window, self.size)
        self.max_window_pixels = max(self.max_window_pixels, np.prod(get_window_size(window)))
        rows, columns = np.ogrid[window]
        return self.levels[(rows // 37 + columns // 50) % 3][..., None]


class CountingReader(SampleReader):
    read_count = 0

    def __call__(self, item, keep=False):
        self.read_count += 1
        return item.copy()


def test_volume_patches_contain_the_sampling_point_with_aligned_labels():
    labels = np.zeros((30, 40, 50), np.uint8)
    labels[22:27, 5:10, 38:43] = 7
    dataset = load_dataset(check_images([labels * np.float32(10)], spatial_axes=3), [labels])
    points = SamplingPoints(np.array([0]), np.array([[40.5, 7.5, 24.5]]), np.array([1.0]))
    images, class_indices = draw_batches(
        dataset, [RandomZoom(1.3), RandomPatchCrop((8, 12, 16))], points=points
    )
    assert images.shape == (12, 8, 12, 16, 1)
    assert (class_indices == 1).flatten(1).any(1).all()
    assert images[class_indices == 1].mean() > 55
    assert images[class_indices == 0].mean() < 2


def test_windowed_scene_matches_in_memory_array(monkeypatch):
    monkeypatch.setattr("sksegment._data.chunks._MAX_STRIP_PIXELS", 100_000)
    monkeypatch.setattr(dataset_module, "MAX_HOST_CACHE_BYTES", 0)
    image = StripedSource((1100, 1000), [100, 900, 2000])
    mask = StripedSource((1100, 1000), [0, 3, 300])
    visited = np.full(mask.size, -2)

    def record_strip(index, class_indices, origin):
        visited[origin[0] : origin[0] + len(class_indices), origin[1] :] = class_indices

    rasters = read_masks([mask]).labels
    scene = load_dataset([image], rasters, [RandomFlip()], visit=record_strip, digest=True)
    actual = draw_batches(scene, AUGMENTATION)
    assert image.max_window_pixels <= 100_000
    in_memory = load_dataset([image.read()], [mask.read()], [RandomFlip()], digest=True)
    assert_array_equal(visited, np.searchsorted([0, 3, 300], mask.read()[..., 0]))
    assert scene.get_identity()[0] == in_memory.get_identity()[0]
    (estimate,), (exact,) = scene.summaries.values(), in_memory.summaries.values()
    assert_allclose(estimate.mean, exact.mean, rtol=0.05)
    assert_allclose(estimate.count, exact.count, rtol=0.5)
    for tensor, expected in zip(actual, draw_batches(in_memory, AUGMENTATION)):
        assert_array_equal(tensor, expected)


def test_windowed_scene_supports_rescaling_and_rejects_map_images():
    scene = StripedSource((40_000, 40_000), [100, 500, 900])
    images = check_images([scene])
    sizes = read_image_sizes(images)
    dataset = CachedDataset(LabelledImages(images), sizes, [RescaleIntensity()])
    dataset.load_samples(np.ones(1, bool), None, compute_digest=False, verbose=False)
    window = dataset.get_batch(np.array([0])).images[0][slice(0, 100), slice(0, 100)]
    assert np.unique(window).tolist() == [0, 0.5, 1]
    assert scene.max_window_pixels <= 512 * 512
    with pytest.raises(ValueError, match=r"MapImages.*split_scene"):
        CachedDataset(LabelledImages(images), sizes, [MapImages(np.sqrt)])


def test_digest_hashes_images_and_original_labels():
    X, Y = make_block_images(3)
    labels = np.array([0, 5, 300], np.int16)[Y]
    labels[:, 0] = -1
    expected = hashlib.blake2b(X.tobytes() + labels.tobytes(), digest_size=16).digest()
    assert load_dataset(X, labels.astype(np.int64), digest=True).get_identity()[0] == expected


def test_map_pairs_receives_labels_and_batches_contain_class_indices():
    X, Y = make_block_images(4)
    labels = np.array([0, 0x1800000, 0x1FFFFFF])[Y]
    received_labels = set()

    def flip_vertically(image, mask):
        received_labels.update(np.unique(mask).tolist())
        return image[::-1], mask[::-1]

    images, class_indices = draw_batches(load_dataset(X, labels, [MapPairs(flip_vertically)]), [])
    assert received_labels == {0, 0x1800000, 0x1FFFFFF}
    assert_array_equal(class_indices, (images[..., 0] > 150) + 2 * (images[..., 1] > 150))


@pytest.mark.parametrize("pending_transforms", [[], [RandomFlip(False), MapImages(np.copy)]])
def test_cached_dataset_is_rescaled_without_reading_again(pending_transforms):
    X, Y = make_block_images(4)
    mixed = [X[0], X[1].astype(np.uint16) * 200, X[2] / 255, X[3]]
    images = LazySequence(to_object_array(mixed), CountingReader())
    dataset = load_dataset(images, Y, pending_transforms)
    read_count = images.reader.read_count
    dataset.add_intensity_transform(RescaleIntensity())
    assert {summary.dtype for summary in dataset.summaries.values()} == {"float32"}
    actual, _ = draw_batches(dataset, [])
    assert images.reader.read_count == read_count
    expected, _ = draw_batches(
        load_dataset(apply(RescaleIntensity(), X)[0], Y, pending_transforms), []
    )
    assert_allclose(actual, expected, atol=1e-5)


@requires_simulated_gpu
@pytest.mark.parametrize("side", [60, 900])
@pytest.mark.parametrize(
    "transforms",
    [
        AUGMENTATION,
        [RandomAffine(45, (0.7, 1)), RandomPatchCrop((48, 48))],
        [RandomFlip(), Resize(48)],
    ],
)
def test_only_crops_are_uploaded(monkeypatch, side, transforms):
    monkeypatch.setattr(SIMULATED_GPU, "free_bytes", 0)
    X, Y = make_block_images(2, (side, side))
    dataset = load_dataset(X, Y)
    with count_operations() as counts:
        images, class_indices = draw_batches(dataset, transforms, CUDA)
    assert images.is_cuda and class_indices.is_cuda
    assert counts.uploaded_bytes <= 3 * (images.numel() + class_indices.numel())
    assert not counts.pageable_bytes
    assert not counts.host_syncs
    assert counts.launches.total() <= 3 * 35
    expected_images, expected_indices = draw_batches(load_dataset(X, Y), transforms)
    assert_allclose(images.cpu(), expected_images, atol=0.51)
    assert (class_indices.cpu() != expected_indices).float().mean() < 1e-4


@requires_simulated_gpu
def test_dataset_exceeding_host_limit_is_cached_on_gpu(monkeypatch):
    monkeypatch.setattr(dataset_module, "MAX_HOST_CACHE_BYTES", 0)
    X, Y = make_block_images(4, (200, 200))
    images = LazySequence(to_object_array(X), CountingReader())
    dataset = load_dataset(images, Y, device=CUDA)
    read_count = images.reader.read_count
    with count_operations() as counts:
        patches, _ = draw_batches(dataset, AUGMENTATION, CUDA)
    assert images.reader.read_count == read_count
    assert patches.is_cuda
    assert counts.uploaded_bytes < patches.numel() / 2
    assert not counts.host_syncs
