"""Training and prediction on a GPU. Without one, these run on the simulated device."""

import os
import pickle
import shutil
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ESTIMATORS,
    get_flat_outputs,
    have_equal_weights,
    make_block_images,
    make_fast_estimator,
    make_segmenter,
    make_training_data,
)
from numpy.testing import assert_allclose, assert_array_equal
from simulated_gpu import SIMULATED_GPU, count_operations, requires_simulated_gpu
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from torch import nn

from sksegment import TorchSegmenter, UNetSegmenter
from sksegment._data import dataset
from sksegment._devices import config, memory_format
from sksegment._training import casting
from sksegment._training.trainer import Trainer
from sksegment.transforms import ColorJitter, MapImages, RandomAffine, Resize

DEVICE = "cuda" if torch.cuda.is_available() else "mps"
NETWORK_ESTIMATORS = [
    name for name in ESTIMATORS if "optimizer" in make_fast_estimator(name).get_params()
]
X, Y = make_block_images(8)


def requires_gpu(test):
    is_missing = not (torch.cuda.is_available() or torch.backends.mps.is_available())
    return pytest.mark.gpu(pytest.mark.skipif(is_missing, reason="needs a GPU")(test))


@pytest.mark.skipif(
    torch.version.cuda is None or not hasattr(torch._C, "_ensureCUDADeviceGuardSet"),
    reason="the simulation needs a recent CUDA build of torch",
)
@pytest.mark.slow
def test_on_the_simulated_gpu():
    """Run every test that is marked "gpu", and the common tests of every estimator."""
    test_directory = Path(__file__).parent
    files = {file for file in test_directory.glob("test_*.py") if "gpu" in file.read_text("utf-8")}
    files = sorted(files | {test_directory / "test_common.py"})
    environment = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    options = ["-q", "-p", "no:cacheprovider", "-m", "gpu", "--tb=short"]
    command = [sys.executable, test_directory / "simulated_gpu.py", *options, *files]
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stdout[-6000:] + process.stderr[-2000:]


@requires_gpu
@pytest.mark.parametrize("name", NETWORK_ESTIMATORS)
def test_pickled_model_is_on_the_cpu_and_predicts_the_same(name):
    images, target = make_training_data(name, count=4)
    model = make_fast_estimator(name, precision="float32", max_epochs=1).fit(images, target)
    loaded = pickle.loads(pickle.dumps(model)).set_params(device="cpu")
    assert next(model.module_.parameters()).device.type == DEVICE
    assert next(loaded.module_.parameters()).is_cpu
    assert_allclose(
        get_flat_outputs(loaded, images)[:4],
        get_flat_outputs(model, images)[:4],
        rtol=0.05,
        atol=0.05,
    )
    assert_array_equal(
        get_flat_outputs(loaded.set_params(device=DEVICE), images), get_flat_outputs(model, images)
    )


@requires_gpu
def test_float32_predictions_match_the_cpu_and_restore_the_tf32_setting():
    model = make_fast_estimator("UNetSegmenter", precision="float32").fit(X, Y)
    precisions = []
    model.module_.register_forward_hook(
        lambda *_: precisions.append(torch.backends.cudnn.conv.fp32_precision)
    )
    probabilities = model.predict_proba(X)
    assert precisions == ["ieee"] or DEVICE == "mps"
    assert torch.backends.cudnn.allow_tf32
    assert_allclose(probabilities, model.set_params(device="cpu").predict_proba(X), atol=2e-5)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_prediction_does_not_pin_an_inherited_precision(request):
    cudnn = torch.backends.cudnn

    def get_inherited_precisions():
        precisions = []
        for parent_precision in ("ieee", "tf32"):
            with torch.backends.flags(fp32_precision=parent_precision):
                precisions.append((cudnn.fp32_precision, cudnn.conv.fp32_precision))
        return precisions

    model = make_segmenter(max_epochs=1, precision="float32").fit(X[:2], Y[:2])
    request.addfinalizer(partial(setattr, cudnn.conv, "fp32_precision", cudnn.conv.fp32_precision))
    cudnn.conv.fp32_precision = "none"
    with torch.backends.flags(fp32_precision="tf32"):
        model.predict(X[:1])
    assert get_inherited_precisions() == [("ieee", "ieee"), ("tf32", "tf32")]


@requires_simulated_gpu
@pytest.mark.parametrize("local_rank", ["-1", "1", "first"])
def test_local_rank_without_a_device_is_named_in_the_error(monkeypatch, local_rank):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    with pytest.raises(ValueError, match=f"LOCAL_RANK={local_rank} .* 1 visible.*'cuda:0'"):
        make_segmenter().fit(X, Y)
    assert make_segmenter(max_epochs=1, device="cuda:0").fit(X[:2], Y[:2]).device_ == "cuda:0"


@requires_gpu
@pytest.mark.parametrize(
    ("data_path", "dtype", "precision"),
    [
        ("device_cache", np.uint8, "float16"),
        ("device_cache", np.uint16, "auto"),
        ("device_cache", np.float64, "float32"),
        ("streamed", np.uint16, "float32"),
        ("streamed", np.float64, "float32"),
        ("cpu_transform", np.uint8, "float32"),
    ],
)
def test_augmentation_on_the_device(monkeypatch, data_path, dtype, precision):
    steps = [ColorJitter(0.1, 0.1, 0.1, 0.02), RandomAffine(rotation=20), Resize(24)]
    if data_path == "streamed":
        monkeypatch.setattr(dataset, "MAX_HOST_CACHE_BYTES", 0)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (0, 0))
    elif data_path == "cpu_transform":
        steps.append(MapImages(np.copy))
    model = make_pipeline(*steps, make_segmenter(precision=precision, max_epochs=15))
    assert model.fit(X.astype(dtype), Y).score(X.astype(dtype), Y) > 0.8


@requires_gpu
def test_checkpoint_resumes_on_another_device(tmp_path):
    def stop_at_epochs_2_and_4(model):
        return len(model.history_) in (2, 4)

    model = make_fast_estimator("SegNetSegmenter", depth=1, max_epochs=5, precision="float32")
    expected = clone(model).fit(X[:2], Y[:2]).history_["loss"]
    model.set_params(checkpoint_dir=tmp_path, callbacks=stop_at_epochs_2_and_4)
    for device in (DEVICE, "cpu", DEVICE):
        model.set_params(device=device).fit(X[:2], Y[:2])
    assert_allclose(model.history_["loss"], expected, rtol=0.02)


@pytest.fixture
def count_step_operations(monkeypatch):
    """Return a function that counts the kernel launches and host syncs of a fit's second step."""
    train_on_batch = Trainer._train_on_batch

    def count_step(model, images, target):
        snapshots = []

        def record_and_train(*arguments):
            snapshots.append((counts.launches.total(), counts.host_syncs.copy()))
            if len(snapshots) == 3:
                raise InterruptedError
            train_on_batch(*arguments)

        monkeypatch.setattr(Trainer, "_train_on_batch", record_and_train)
        monkeypatch.setattr(Trainer, "_finalize_interrupted_fit", lambda trainer: None)
        with count_operations() as counts, pytest.raises(InterruptedError):
            model.set_params(max_epochs=3, batch_size=2).fit(images[:2], target[:2])
        return snapshots[2][0] - snapshots[1][0], snapshots[2][1] - snapshots[1][1]

    return count_step


@requires_simulated_gpu
@pytest.mark.parametrize(
    ("name", "params"),
    [
        *((name, {}) for name in NETWORK_ESTIMATORS),
        ("BoxDetector", {"network": "regression"}),
        ("BoxDetector", {"encoder": "test_vit", "preset": "accurate"}),
        ("CNNDigitClassifier", {"precision": "float16"}),
    ],
)
def test_training_step_has_no_host_sync(count_step_operations, name, params):
    images, target = make_training_data(name)
    if params.get("network") == "regression":
        target = np.tile([0, 4, 4, 20, 20], (len(images), 1))
    launch_count, host_syncs = count_step_operations(
        make_fast_estimator(name, **params), images, target
    )
    assert launch_count
    assert not host_syncs


@requires_simulated_gpu
def test_unet_step_has_few_kernel_launches(count_step_operations):
    """bfloat16, no pretraining and output_stride=1 give the largest launch count."""
    launch_count, host_syncs = count_step_operations(
        UNetSegmenter(pretrained=False, output_stride=1), X, Y
    )
    assert launch_count < 700
    assert not host_syncs


@requires_simulated_gpu
def test_foreach_weight_cast_matches_autocast(monkeypatch):
    foreach_model = make_fast_estimator("UNetSegmenter", batch_size=2).fit(X[:2], Y[:2])
    monkeypatch.setattr(casting, "_CASTABLE_LAYER_TYPES", ())
    assert have_equal_weights(clone(foreach_model).fit(X[:2], Y[:2]), foreach_model)
    assert all(weight.dtype == torch.float32 for weight in foreach_model.module_.parameters())


class GradientScalingModule(nn.Module):
    """Multiplies the gradient of its logits by `gain`. Muon trains its middle layer."""

    def __init__(self, gain):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Conv2d(16, 16, 1), nn.Conv2d(16, 3, 1))
        self.gain = gain

    def forward(self, images):
        logits = self.layers(images).float()
        return logits.detach() + self.gain * (logits - logits.detach())


@requires_gpu
def test_float16_skips_the_steps_that_overflow():
    module = GradientScalingModule(gain=1e9)
    model = TorchSegmenter(module, precision="float16", weight_decay=0, max_epochs=3).fit(X, Y)
    for fitted, initial in zip(model.module_.parameters(), module.parameters()):
        assert torch.equal(fitted.cpu(), initial)
    model.set_params(
        module=GradientScalingModule(gain=1), random_state=0, max_epochs=8, learning_rate=0.01
    )
    float16_losses = model.fit(X, Y).history_["loss"]
    assert_allclose(
        float16_losses, model.set_params(precision="float32").fit(X, Y).history_["loss"], 0.02
    )


@requires_gpu
def test_float16_nan_error_suggests_changing_precision():
    with pytest.raises(ValueError, match="precision='float32'") as caught:
        TorchSegmenter(GradientScalingModule(gain=np.inf), precision="float16", max_epochs=2).fit(
            X, Y
        )
    assert "learning_rate" not in str(caught.value)


@requires_simulated_gpu
@pytest.mark.parametrize(
    ("name", "capability", "precision"),
    [
        ("NVIDIA GeForce GTX 1660 Ti", (7, 5), "float32"),
        ("NVIDIA T600 Laptop GPU", (7, 5), "float32"),
        ("Quadro T2000", (7, 5), "float32"),
        ("Tesla T4", (7, 5), "float16"),
        ("Quadro RTX 4000", (7, 5), "float16"),
        ("NVIDIA GeForce GTX 1080", (6, 1), "float32"),
        ("NVIDIA GeForce RTX 4090", (8, 9), "bfloat16"),
        ("NVIDIA GeForce RTX 5090", (12, 0), "bfloat16"),
    ],
)
def test_auto_precision_depends_on_the_gpu_model(monkeypatch, name, capability, precision):
    monkeypatch.setattr(SIMULATED_GPU, "name", name)
    monkeypatch.setattr(SIMULATED_GPU, "capability", capability)
    monkeypatch.setattr(SIMULATED_GPU, "kernels", ("sm_60", "sm_75", "sm_86", "compute_90"))
    model = make_segmenter(max_epochs=1).fit(X[:2], Y[:2])
    assert (model.device_, model.precision_) == ("cuda:0", precision)


def assert_cpu_fallback_warns_once(reason):
    config._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = make_segmenter(max_epochs=1).fit(X, Y)
        model.predict(X)
    assert model.device_ == "cpu"
    assert sum(reason in str(warning.message) for warning in caught) == 1
    with pytest.raises(ValueError, match=reason):
        make_segmenter(device="cuda").fit(X, Y)


@requires_simulated_gpu
@pytest.mark.parametrize("capability", [(6, 1), (7, 0), (12, 0)])
def test_auto_device_falls_back_to_cpu_on_unsupported_gpu(monkeypatch, capability):
    monkeypatch.setattr(SIMULATED_GPU, "capability", capability)
    assert_cpu_fallback_warns_once("has no kernels for this GPU")


def test_cpu_only_build_with_nvidia_driver_warns_once(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(shutil, "which", {"nvidia-smi": "nvidia-smi.exe"}.get)
    assert_cpu_fallback_warns_once("CPU-only build")


class ChannelsLastDetector(torch.overrides.TorchFunctionMode):
    """Records the batch norm and pooling functions that receive channels-last input."""

    def __init__(self):
        super().__init__()
        self.function_names = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        is_affected = "batch_norm" in name or "pool" in name
        if is_affected and args[0].requires_grad and not args[0].is_contiguous():
            self.function_names.add(name)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "params"),
    [
        *((name, {}) for name in NETWORK_ESTIMATORS),
        ("UNetSegmenter", {"encoder": "test_convnext"}),
        ("BoxDetector", {"network": "regression"}),
        ("BoxDetector", {"encoder": "test_vit", "preset": "accurate"}),
        ("BoxDetector", {"network": "ssd"}),
    ],
)
def test_mps_memory_format_applies_to_every_batch_norm_and_pooling(monkeypatch, name, params):
    monkeypatch.setattr(memory_format, "CHANNELS_FIRST_DEVICES", {"cpu"})
    images, target = make_training_data(name)
    if params.get("network") == "regression":
        target = np.tile([0, 4, 4, 20, 20], (len(images), 1))
    with ChannelsLastDetector() as detector:
        make_fast_estimator(name, device="cpu", max_epochs=1, batch_size=2, **params).fit(
            images[:2], target[:2]
        )
    assert not detector.function_names
