"""Prediction on CUDA, where the transfers and postprocessing of batches overlap the network."""

import copy

import numpy as np
import pytest
import torch
from helpers import make_block_images, make_fast_estimator, make_training_data, save_image
from numpy.testing import assert_allclose, assert_array_equal
from simulated_gpu import count_operations, is_simulated, requires_simulated_gpu
from torch import nn

from sksegment._inference import torch_backend

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
X, Y = make_block_images(8)
#: About 5 ms, after which a missing dependency between streams gives stale values.
DELAY_CYCLES = 10**7


class DelayedNetwork(nn.Module):
    """Is pixelwise, and keeps a real GPU busy before it reads its input."""

    def __init__(self, band_count, class_count):
        super().__init__()
        self.conv = nn.Conv2d(band_count, class_count, 1)

    def forward(self, images):
        if images.is_cuda and not self.training and not is_simulated():
            torch.cuda._sleep(DELAY_CYCLES)
        return self.conv(images)


@pytest.fixture(scope="module")
def cpu_model():
    params = {"module": DelayedNetwork, "device": "cpu", "precision": "float32"}
    return make_fast_estimator("TorchSegmenter", **params).fit(X, Y)


@pytest.fixture
def model(cpu_model, monkeypatch):
    """The same model on CUDA, with two images of `X` in a batch."""
    monkeypatch.setattr(torch_backend, "_MAX_CUDA_BATCH_PIXELS", 2 * Y[0].size)
    model = copy.deepcopy(cpu_model).set_params(device="cuda")
    model.module_.cuda()
    return model


@pytest.mark.parametrize("seed", range(4))
def test_overlapped_batches_match_the_cpu(cpu_model, model, seed):
    rng = np.random.default_rng(seed)
    sizes = np.repeat(rng.integers(20, 100, (3, 2)), 3, axis=0)
    images = [rng.integers(0, 256, (*size, 3), np.uint8) for size in sizes]
    model.set_params(tile_size=40 if seed % 2 else "auto")
    results = zip(model.predict_proba(images), model.predict(images), strict=True)
    for (probabilities, mask), expected in zip(results, cpu_model.predict_proba(images)):
        assert_allclose(probabilities, expected, atol=1e-4)
        assert np.mean(mask == expected.argmax(axis=-1)) > 0.995


def test_next_batch_is_launched_before_results_are_downloaded(model):
    batch_sizes = []
    model.module_.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    launch_counts = [len(batch_sizes) for _ in model.predict_iter(X)]
    assert batch_sizes == [2, 2, 2, 2]
    assert launch_counts == [2, 2, 3, 3, 4, 4, 4, 4]


@pytest.mark.parametrize("failing_call", range(4))
@pytest.mark.parametrize("failure_count", [1, 2])
def test_out_of_memory_loses_and_repeats_no_result(cpu_model, model, failing_call, failure_count):
    batch_sizes = []

    def raise_out_of_memory(_, inputs):
        batch_sizes.append(len(inputs[0]))
        if failing_call < len(batch_sizes) <= failing_call + failure_count:
            raise torch.OutOfMemoryError

    model.module_.register_forward_pre_hook(raise_out_of_memory)
    assert_array_equal(list(model.predict_iter(X)), cpu_model.predict(X))
    assert batch_sizes[-1] == (2 if failure_count == 1 else 1)


def test_results_before_an_invalid_file_are_yielded(cpu_model, model, tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(len(X))]
    for path, image in zip(paths, X):
        save_image(path, image)
    paths[5].write_bytes(paths[5].read_bytes()[:100])
    masks = []
    with pytest.raises(ValueError, match=r"5\.png"):
        masks.extend(model.predict_iter(paths))
    assert_array_equal(masks, cpu_model.predict(X[:5]))


def test_nan_scores_raise(model):
    model.module_.register_forward_hook(lambda _, inputs, logits: logits * torch.nan)
    with pytest.raises(ValueError, match="NaN scores"):
        model.predict(X)


@pytest.fixture(scope="module")
def unet():
    return make_fast_estimator("UNetSegmenter", max_epochs=1).fit(X[:2], Y[:2])


def test_cached_network_copy_follows_changed_weights(unet):
    model = copy.deepcopy(unet)
    images = make_block_images(1, (160, 160))[0]
    model.predict(images)
    model.module_.head.bias.data[2] += 1000
    assert (model.predict(images) == 2).all()


@requires_simulated_gpu
def test_uploads_are_pinned_and_batches_do_not_synchronize_the_default_stream(unet, monkeypatch):
    images = make_block_images(3, (160, 160))[0]
    monkeypatch.setattr(torch_backend, "_MAX_CUDA_BATCH_PIXELS", 160 * 160)
    unet.predict(images[:1])
    with count_operations() as counts:
        unet.predict(images)
    assert (counts.uploaded_bytes, counts.pageable_bytes) == (images.nbytes, 0)
    # The weights are compared once for each dtype.
    assert counts.default_stream_syncs.total() <= 2, counts.default_stream_syncs


@requires_simulated_gpu
@pytest.mark.parametrize("name", ["SegNetSegmenter", "BoxDetector", "FeatureSegmenter"])
def test_network_does_not_synchronize_with_the_host(name):
    images, target = make_training_data(name, count=4)
    model = make_fast_estimator(name).fit(images, target)
    model.predict(images)
    with count_operations() as counts:
        model.predict(images)
    syncs = [cause for cause in counts.default_stream_syncs if "torch_backend.py" not in cause]
    assert not syncs
