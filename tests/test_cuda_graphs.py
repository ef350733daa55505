"""Training steps replayed from a CUDA graph give the same results as eager steps."""

import copy
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import make_block_images, make_fast_estimator, make_training_data
from numpy.testing import assert_allclose
from simulated_gpu import is_simulated
from sklearn.base import clone
from torch import nn

from sksegment import TorchSegmenter
from sksegment._training import cuda_graph
from sksegment._training.trainer import Trainer

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
REQUIRES_REAL_GPU = pytest.mark.skipif(
    is_simulated(), reason="the simulated GPU has no real transfers, streams or threads"
)
#: The batch norm warm-up takes 11 steps, and 2 more precede the first replay.
STEP_COUNT = 17


@pytest.fixture
def compare_with_eager_fit(monkeypatch):
    """Return a function that compares fits with and without graphs, and counts the replays."""
    replays = []
    replay_graph = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay_graph(graph))
    )
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def compare_fits(model, X, y, tolerance=0.01):
        replayed = clone(model).fit(X, y)
        monkeypatch.setattr(cuda_graph, "_INITIAL_WARMUP_STEPS", np.inf)
        eager = clone(model).fit(X, y)
        assert_allclose(replayed.history_["loss"], eager.history_["loss"], tolerance)
        replayed_weights, eager_weights = (
            nn.utils.parameters_to_vector(w.flatten() for w in fitted.module_.parameters())
            for fitted in (replayed, eager)
        )
        assert (replayed_weights - eager_weights).norm() < tolerance * eager_weights.norm()
        return len(replays)

    return compare_fits


def make_estimator_and_data(name, **params):
    # GPU sums are nondeterministic. Muon or a high learning rate would quickly amplify that noise.
    settings = {"max_epochs": STEP_COUNT, "batch_size": 2, "precision": "float32"}
    settings |= {"optimizer": "sgd", "learning_rate": 0.003}
    X, y = make_training_data(name, count=2)
    if name == "CNNDigitClassifier":
        y = [0, 1]  # the loss of a single class has no gradient
    return make_fast_estimator(name, **settings | params), X, y


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("UNetSegmenter", {}),
        ("UNetSegmenter", {"optimizer": "muon", "learning_rate": 1e-4}),
        ("UNetSegmenter", {"encoder": "test_vit", "preset": "accurate", "width": 16}),
        ("InstanceSegmenter", {}),
        ("CNNDigitClassifier", {"precision": "float16"}),
    ],
)
def test_replayed_steps_match_eager_steps(compare_with_eager_fit, name, params):
    assert compare_with_eager_fit(*make_estimator_and_data(name, **params)) >= STEP_COUNT - 13


def test_detector_graph_is_recaptured_after_its_network_changes(compare_with_eager_fit):
    def replace_buffer(model):
        if len(model.history_) == STEP_COUNT - 1:
            model.module_.std = 3 * model.module_.std

    model, X, y = make_estimator_and_data(
        "BoxDetector", max_epochs=STEP_COUNT + 5, callbacks=replace_buffer
    )
    assert compare_with_eager_fit(model, X, y) >= 4


def test_callback_can_freeze_a_layer():
    weight_and_copy = []

    def freeze_first_weight(model):
        if len(model.history_) == STEP_COUNT - 2:
            weight = next(model.module_.parameters()).requires_grad_(False)
            weight_and_copy.extend([weight, weight.clone()])

    model, X, y = make_estimator_and_data("CNNDigitClassifier", callbacks=freeze_first_weight)
    model.fit(X, y)
    assert torch.equal(*weight_and_copy)


@pytest.mark.parametrize(
    "sync_with_host",
    [
        lambda loss: loss * float(loss > 0),
        lambda loss: loss[None][loss[None] > 0].sum(),
        lambda loss: (loss * torch.ones(1).to(loss.device)).sum(),
        pytest.param(
            lambda loss: loss * torch.tensor(1.0, device=loss.device), marks=REQUIRES_REAL_GPU
        ),
        pytest.param(lambda loss: loss.cpu().to(loss.device), marks=REQUIRES_REAL_GPU),
    ],
)
def test_step_that_synchronizes_with_the_host_is_not_captured(monkeypatch, sync_with_host):
    compute_loss = Trainer._compute_loss
    monkeypatch.setattr(Trainer, "_compute_loss", lambda *args: sync_with_host(compute_loss(*args)))
    monkeypatch.setattr(torch.cuda, "graph", None)
    model, X, y = make_estimator_and_data("FCNSegmenter", max_epochs=4)
    assert len(model.fit(X, y).history_) == 4


class CallCountingConv(nn.Conv2d):
    call_count = 0

    def forward(self, images):
        self.call_count += 1
        return super().forward(images)


def test_user_module_is_called_at_every_step():
    model = TorchSegmenter(CallCountingConv(3, 3, 1), max_epochs=STEP_COUNT, batch_size=2).fit(
        *make_block_images(2)
    )
    assert model.module_.module.call_count >= STEP_COUNT


def make_small_classifier(**params):
    return make_estimator_and_data("CNNDigitClassifier", channels=(4,), **params)


@pytest.mark.parametrize("hook_type", ["forward", "gradient", "global"])
def test_hook_from_a_callback_runs_at_every_step(hook_type):
    calls, handles, call_counts = [], [], []

    def register_hook(model):
        call_counts.append(len(calls))
        if len(model.history_) != STEP_COUNT - 2:
            return
        register = {
            "forward": model.module_.head.register_forward_hook,
            "gradient": model.module_.head.weight.register_hook,
            "global": nn.modules.module.register_module_forward_hook,
        }[hook_type]
        handles.append(register(lambda *arguments: calls.append(None)))

    model, X, y = make_small_classifier(max_epochs=STEP_COUNT + 6, callbacks=register_hook)
    try:
        model.fit(X, y)
    finally:
        handles[0].remove()
    assert np.diff(call_counts)[-8:].all()


def test_layer_from_a_callback_is_moved_and_trained(compare_with_eager_fit):
    def replace_head(model):
        if len(model.history_) == STEP_COUNT - 2:
            model.module_.head = copy.deepcopy(model.module_.head).cpu()
            nn.init.zeros_(model.module_.head.weight)
        elif len(model.history_) == STEP_COUNT:
            assert model.module_.head.weight.any()

    model, X, y = make_small_classifier(max_epochs=STEP_COUNT + 5, callbacks=replace_head)
    assert compare_with_eager_fit(model, X, y) >= 5  # 2 before the change, and 3 after it


@pytest.mark.parametrize(
    "cause", ["memory", pytest.param("synchronization", marks=REQUIRES_REAL_GPU)]
)
def test_failed_capture_falls_back_to_eager_steps(monkeypatch, compare_with_eager_fit, cause):
    compute_loss = Trainer._compute_loss

    def fail_during_capture(*arguments):
        if torch.cuda.is_current_stream_capturing() and cause == "memory":
            raise torch.OutOfMemoryError
        if torch.cuda.is_current_stream_capturing():
            with ThreadPoolExecutor() as executor:
                executor.submit(torch.cuda.synchronize)
        return compute_loss(*arguments)

    model, X, y = make_small_classifier(precision="float16")
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_compute_loss", fail_during_capture)
        fallback = clone(model).fit(X, y)
    assert torch.rand(2, device="cuda").isfinite().all()
    assert compare_with_eager_fit(model, X, y) >= STEP_COUNT - 13
    assert_allclose(fallback.history_["loss"], model.fit(X, y).history_["loss"], 0.01)


@pytest.mark.parametrize("cause", ["little_free_memory", "out_of_memory_error"])
def test_validation_gets_the_memory_of_the_graph(monkeypatch, cause):
    live_graphs = weakref.WeakSet()
    replay_graph = torch.cuda.CUDAGraph.replay
    model, X, y = make_small_classifier()
    compute_score = type(model).score

    def record_and_replay(graph):
        live_graphs.add(graph)
        replay_graph(graph)

    def score_unless_a_graph_exists(*arguments):
        if live_graphs:
            assert cause == "out_of_memory_error"
            raise torch.OutOfMemoryError
        return compute_score(*arguments)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", record_and_replay)
    monkeypatch.setattr(type(model), "score", score_unless_a_graph_exists)
    if cause == "little_free_memory":
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (1 << 30, 8 << 30))
    assert model.fit(X, y, X_val=X, y_val=y).history_["val_score"].count() == STEP_COUNT


@REQUIRES_REAL_GPU
def test_fits_in_threads_match_a_serial_fit():
    model, X, y = make_estimator_and_data("CNNDigitClassifier")
    expected = clone(model).fit(X, y).history_["loss"]
    with ThreadPoolExecutor(4) as executor:
        for fitted in executor.map(lambda _: clone(model).fit(X, y), range(8)):
            assert_allclose(fitted.history_["loss"], expected, 0.02)
