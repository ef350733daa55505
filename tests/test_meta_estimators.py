"""Searches, frozen estimators and ensembles in model files, exports and output directories."""

import numpy as np
import onnxruntime
import pytest
from helpers import TINY_ENCODER, make_block_images, save_image_mask_pairs
from numpy.testing import assert_array_equal
from PIL import Image
from sklearn import config_context
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline

from sksegment import (
    AutoSegmenter,
    EnsembleSegmenter,
    SegNetSegmenter,
    export_onnx,
    load_model,
    predict_to_folder,
    save_model,
)
from sksegment._tasks.automatic import estimator as automatic
from sksegment._tasks.automatic.rules import Choice
from sksegment.datasets import make_volumes
from sksegment.transforms import RandomFlip, Resize

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, Y = make_block_images(4)


def make_network(**params):
    return SegNetSegmenter(encoder="basic", depth=1, max_epochs=1, random_state=0, **params)


@pytest.fixture(scope="module")
def search():
    pipeline = make_pipeline(RandomFlip(), make_network())
    return GridSearchCV(pipeline, {"segnetsegmenter__learning_rate": [0.01]}, cv=2).fit(X, Y)


def wrap_randomly(search, rng):
    """Return a random nesting of meta-estimators that resizes, and then predicts as `search`."""
    wrappers = [FrozenEstimator, make_pipeline, lambda step: make_pipeline("passthrough", step)]

    def wrap(model):
        for index in rng.integers(len(wrappers), size=rng.integers(3)):
            model = wrappers[index](model)
        return model

    return wrap(make_pipeline(wrap(Resize(16).fit(X)), wrap(search)))


@pytest.mark.parametrize("seed", range(6))
def test_nested_meta_estimators_are_saved_and_predict_files(search, seed, tmp_path):
    model = wrap_randomly(search, np.random.default_rng(seed))
    expected = search.predict(Resize(16).fit(X).transform(X))
    assert not np.array_equal(expected, search.predict(X))
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors")
    assert type(loaded) is type(model)
    assert_array_equal(loaded.predict(X), expected)
    images, _ = save_image_mask_pairs(tmp_path, X, Y)
    paths = predict_to_folder(model, images, tmp_path / "output")
    assert_array_equal([np.asarray(Image.open(path)) for path in paths], expected)


@pytest.mark.slow
def test_nested_meta_estimators_are_exported(search, tmp_path):
    steps = FrozenEstimator(make_pipeline(Resize(16)).fit(X))
    model = FrozenEstimator(make_pipeline(steps, FrozenEstimator(search)))
    export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert np.mean(session.run(["labels"], {"images": X})[0] == model.predict(X)) > 0.99


def test_search_without_best_estimator_is_refused(tmp_path):
    search = GridSearchCV(make_network(), {"depth": [1]}, cv=2, refit=False)
    with pytest.raises(NotFittedError):
        save_model(search, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="refit=False"):
        save_model(search.fit(X, Y), tmp_path / "model.safetensors")


def test_metadata_requests_are_saved(tmp_path):
    with config_context(enable_metadata_routing=True):
        network = make_network().set_fit_request(sample_weight="weights", X_val=False)
        network.set_score_request(sample_weight=True)
        model = Pipeline([("network", network)], transform_input=["weights"]).fit(X, Y)
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors")
    assert loaded.transform_input == ["weights"]
    with config_context(enable_metadata_routing=True):
        assert str(loaded.get_metadata_routing()) == str(model.get_metadata_routing())
        assert loaded.get_metadata_routing().consumes("fit", ["weights"]) == {"weights"}


def test_ensemble_does_not_refit_frozen_estimator_or_search(search):
    frozen = FrozenEstimator(search.best_estimator_[-1])
    for member in (frozen, make_pipeline(Resize(16), frozen), search):
        with pytest.raises(ValueError, match="'estimator' parameter of EnsembleSegmenter"):
            EnsembleSegmenter(member, cv=2).fit(X, Y)


def test_ensemble_chooses_one_method_for_all_folds(monkeypatch):
    calls = []

    def rank_methods(statistics, budget):
        calls.append((statistics.image_count, budget.seconds))
        yield Choice("fast", f"of call {len(calls)}")

    monkeypatch.setattr(automatic, "rank_image_methods", rank_methods)
    member = AutoSegmenter(**TINY_ENCODER, max_epochs=1, random_state=0)
    model = EnsembleSegmenter(member, cv=2, max_time=1000).fit(X, Y)
    assert calls == [(len(X), pytest.approx(450, abs=20))]
    assert [(fold.method_, fold.reason_) for fold in model.estimators_] == [
        ("fast", "of call 1")
    ] * 2


def test_ensemble_of_automatic_segmenters_fits_volumes(tmp_path):
    volumes, labels = make_volumes(4, 16, random_state=0)
    params = {"width": 4, "spacing": (2.0, 1.0, 1.0)}
    member = AutoSegmenter(estimator_params=params, max_epochs=1, random_state=0)
    model = EnsembleSegmenter(member, cv=2).fit(volumes, labels)
    assert [fold.estimator_.spacing_ for fold in model.estimators_] == [model.spacing_] * 2
    assert [mask.shape for mask in model.predict(volumes)] == [mask.shape for mask in labels]
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors")
    assert_array_equal(loaded.predict_proba(volumes)[0], model.predict_proba(volumes)[0])
