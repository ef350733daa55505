"""AutoSegmenter's choice, its time budget, and its equivalence to the chosen estimator."""

import time

import numpy as np
import pytest
import timm
from helpers import TINY_ENCODER, make_block_images, save_image_mask_pairs
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import save_file
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from sksegment import (
    AutoSegmenter,
    FeatureSegmenter,
    UNetSegmenter,
    VolumeSegmenter,
    export_onnx,
    load_model,
    save_model,
)
from sksegment._cli import main
from sksegment._tasks.automatic import rules
from sksegment._tasks.semantic.features import estimator as feature_estimator
from sksegment._tasks.semantic.features import fitting
from sksegment.datasets import make_shapes, make_volumes
from sksegment.model_selection import rank_label_errors, tune_threshold
from sksegment.transforms import RandomFlip, Resize

X, Y = make_block_images(4)
STROKES = np.full(Y.shape, -1)
STROKES[:, ::8] = Y[:, ::8]
VOLUMES, LABELS = make_volumes(4, (16, 16, 16), random_state=0)
FAST = TINY_ENCODER | {"max_epochs": 1, "random_state": 0}
#: Tokens per second, at which 1,000 steps of fine-tuning take 480 s.
TOKEN_RATE = 6000


@pytest.fixture
def capture_choice(monkeypatch):
    """Return a function that gives the estimator which a model would fit, without fitting it."""

    class ChoiceMadeError(Exception):
        pass

    def raise_choice(estimator, *arguments):
        raise ChoiceMadeError(estimator)

    for estimator_class in (FeatureSegmenter, UNetSegmenter, VolumeSegmenter):
        monkeypatch.setattr(estimator_class, "fit", raise_choice)
    monkeypatch.setattr(rules, "measure_token_rate", lambda *arguments: TOKEN_RATE)

    def capture(model, images, masks):
        with pytest.raises(ChoiceMadeError) as caught:
            model.fit(images, masks)
        return caught.value.args[0]

    return capture


def get_method(estimator):
    return getattr(estimator, "preset", "features")


def make_stripes(count=20, side=256, period=128, width=64, bands=3):
    mask = np.broadcast_to(np.arange(side) % period < width, (count, side, side)).astype(np.uint8)
    return np.repeat(100 * mask[..., None], bands, axis=-1), mask


@pytest.mark.parametrize(
    ("data", "max_time", "expected"),
    [
        ({}, None, "features"),
        ({}, 1, "fast"),
        ({}, 20, "features"),
        ({}, 470, "features"),
        ({}, 490, "accurate"),
        ({"period": 8, "width": 4}, 490, "fast"),
        ({"period": 8, "width": 4}, 1500, "accurate"),
        ({"period": 8, "width": 4, "count": 2}, 20, "features"),
        ({"width": 2}, 120, "fast"),
        ({"bands": 7}, 120, "fast"),
        ({"side": 64, "period": 64, "width": 32}, 120, "fast"),
    ],
)
def test_choice_follows_the_data_and_the_budget(capture_choice, data, max_time, expected):
    estimator = capture_choice(AutoSegmenter(max_time=max_time), *make_stripes(**data))
    assert get_method(estimator) == expected


def test_choice_uses_the_sizes_after_the_pipeline(capture_choice):
    model = make_pipeline(Resize(64), AutoSegmenter())
    assert get_method(capture_choice(model, *make_stripes())) == "fast"


def test_choice_is_independent_of_label_values_and_image_order(capture_choice):
    rng = np.random.default_rng(0)
    for width, expected in [(2, "fast"), (64, "features")] * 3:
        images, masks = make_stripes(width=width)
        labels = rng.choice(20, 2, replace=False)
        order = rng.permutation(len(images))
        estimator = capture_choice(AutoSegmenter(), images[order], labels[masks[order]])
        assert get_method(estimator) == expected


def test_set_beyond_the_memory_limit_is_streamed(capture_choice, monkeypatch):
    monkeypatch.setattr(rules, "_MAX_TILE_BYTES", 1 << 20)
    assert get_method(capture_choice(AutoSegmenter(), *make_stripes())) == "fast"


def test_underestimated_tiles_are_streamed(monkeypatch):
    monkeypatch.setattr(fitting, "MAX_TRAINING_BYTES", 100)
    model = AutoSegmenter(**FAST).fit(X, STROKES)
    assert model.method_ == "fast"
    assert "memory limit" in model.reason_


def test_choice_counts_against_max_time(capture_choice, monkeypatch):
    clock = [0.0]

    def measure_slowly(*arguments):
        clock[0] += 7
        return TOKEN_RATE

    monkeypatch.setattr(rules, "measure_token_rate", measure_slowly)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    assert capture_choice(AutoSegmenter(max_time=30), *make_stripes()).max_time == 23


@pytest.mark.slow
def test_tiles_of_one_scene_are_limited_to_the_budget(monkeypatch):
    tile_counts = []

    def record_tiles(context, network, tiles, *arguments):
        tile_counts.append(len(tiles))
        raise KeyboardInterrupt

    monkeypatch.setattr(fitting, "_solve_head", record_tiles)
    monkeypatch.setattr(feature_estimator, "measure_token_rate", lambda *arguments: 1)
    monkeypatch.setattr(fitting, "create_backend", lambda *arguments: lambda pixels: [None])
    images, masks = make_stripes(count=1, side=8192, bands=1)
    with pytest.raises(KeyboardInterrupt):
        FeatureSegmenter(head="linear", max_time=10, **TINY_ENCODER).fit(images, masks)
    assert tile_counts == [20]


def test_parameters_limit_the_choice(capture_choice, tmp_path):
    data = make_stripes()
    estimator = capture_choice(AutoSegmenter(estimator_params={"width": 8}), *data)
    assert (type(estimator), estimator.width) == (UNetSegmenter, 8)
    assert get_method(capture_choice(AutoSegmenter(method="accurate"), *data)) == "accurate"
    for encoder, expected in [("test_resnet", "fast"), ("test_vit", "features")]:
        save_file(
            timm.create_model(encoder).state_dict(), path := tmp_path / f"{encoder}.safetensors"
        )
        assert get_method(capture_choice(AutoSegmenter(pretrained=path), *data)) == expected
    with pytest.raises(ValueError, match="No estimator for labels of 3 axes has method='features'"):
        AutoSegmenter(method="features").fit(VOLUMES, LABELS)


@pytest.mark.parametrize(("step_seconds", "expected"), [(0.1, "fast"), (0.01, "accurate")])
def test_volume_preset_follows_the_speed(capture_choice, monkeypatch, step_seconds, expected):
    monkeypatch.setattr(rules, "estimate_step_seconds", lambda *arguments: step_seconds)
    estimator = capture_choice(AutoSegmenter(max_time=600), VOLUMES, LABELS)
    assert (type(estimator), estimator.preset) == (VolumeSegmenter, expected)


@pytest.mark.parametrize(
    ("estimator_class", "images", "masks"),
    [(UNetSegmenter, X, Y), (FeatureSegmenter, X, STROKES), (VolumeSegmenter, VOLUMES, LABELS)],
)
def test_model_equals_its_choice(tmp_path, capsys, estimator_class, images, masks):
    model = AutoSegmenter(verbose=True, **FAST).fit(images, masks)
    assert f"Chose {estimator_class.__name__}, because {model.reason_}." in capsys.readouterr().err
    assert type(model.estimator_) is estimator_class
    reference = estimator_class(**FAST).fit(images, masks)
    expected = np.stack(reference.predict_proba(images))
    save_model(model, tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    for candidate in (model, model.estimator_, loaded):
        assert_array_equal(np.stack(candidate.predict_proba(images)), expected)
    assert loaded.reason_ == model.reason_
    assert model.score(images, masks) == reference.score(images, masks)


@pytest.mark.parametrize(
    ("target", "name"), [("boxes", "BoxDetector"), ("instances", "InstanceSegmenter")]
)
def test_other_targets_name_their_estimator(target, name):
    with pytest.raises(ValueError, match=name):
        AutoSegmenter(**FAST).fit(*make_shapes(12, 64, target=target, random_state=0))


@pytest.mark.slow
def test_search_pipeline_and_threshold():
    pipeline = make_pipeline(RandomFlip(), AutoSegmenter(**FAST))
    grid = {"autosegmenter__method": ["features", "fast"]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, Y)
    threshold = tune_threshold(search, X, Y, recall=0.99)
    assert search.best_estimator_[-1].estimator_.threshold == threshold
    assert (search.predict(X)[Y > 0] > 0).mean() >= 0.99


def test_label_errors_of_volumes_have_three_axes():
    assert "z1" in rank_label_errors(AutoSegmenter(**FAST), VOLUMES, LABELS, cv=2)


def test_warm_start_keeps_the_method():
    model = AutoSegmenter(warm_start=True, **FAST).fit(X, Y).fit(X, STROKES)
    assert model.method_ == "fast"
    assert model.history_["epoch"].tolist() == [1, 2]


def test_command_passes_parameters_to_the_choice(tmp_path, capsys):
    paths = map(str, save_image_mask_pairs(tmp_path, X, Y))
    options = ["-p", "pretrained=false", "-p", "encoder=test_resnet", "-p", "head=linear"]
    assert main(["train", *paths, "-o", str(tmp_path / "model"), *options]) == 0
    assert "Chose FeatureSegmenter, because" in capsys.readouterr().out
    assert load_model(tmp_path / "model").estimator_.head == "linear"


@pytest.mark.slow
def test_exported_model_matches(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = AutoSegmenter(**FAST).fit(X, Y)
    export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (probabilities,) = session.run(["probabilities"], {"images": X})
    assert_allclose(probabilities, model.predict_proba(X), atol=1e-4)
