"""save_model and load_model."""

import os

import joblib
import numpy as np
import pytest
import torch
from helpers import (
    ESTIMATORS,
    TINY_ENCODER,
    get_flat_outputs,
    make_block_images,
    make_fast_estimator,
    make_segmenter,
    make_training_data,
    run_python,
    write_script,
)
from numpy.testing import assert_array_equal
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

from sksegment import FeatureSegmenter, SelfTrainingSegmenter, load_model, save_model
from sksegment.transforms import MapImages, RandomAffine, Resize

X, Y = make_block_images(8)
STORABLE = [name for name in ESTIMATORS if name != "TorchSegmenter"]


@pytest.mark.slow
def test_models_predict_identically_in_a_new_offline_process(tmp_path):
    for name in STORABLE:
        estimator = make_fast_estimator(name)
        params = {"class_weight": {1: 2.0}, "random_state": np.random.RandomState(0)}
        if name.endswith("Detector"):
            del params["class_weight"]
        params = {key: params[key] for key in params.keys() & estimator.get_params().keys()}
        size = (40, 36) if name != "VolumeSegmenter" else None
        steps = make_pipeline(
            make_pipeline(Resize(size), "passthrough"), RandomAffine(scale=(1, 2))
        )
        model = make_pipeline(*(steps if size else []), estimator.set_params(**params))
        images, target = make_training_data(name)
        save_model(model.fit(images, target), tmp_path / name)
        np.save(tmp_path / f"{name}.npy", get_flat_outputs(model, images))
        with torch.inference_mode():
            loaded = load_model(tmp_path / name)
            assert len(loaded.predict(images)) == len(images)
        assert vars(loaded[-1]).keys() == vars(estimator).keys()
        if hasattr(estimator, "history_"):
            assert loaded[-1].history_.equals(estimator.history_)
        if "class_weight" in params:
            assert loaded[-1].class_weight == {1: 2.0}
        assert not size or loaded[1].scale == (1, 2)
    source = f"""
        import numpy as np, helpers, sksegment
        for name in {STORABLE}:
            images, _ = helpers.make_training_data(name)
            actual = helpers.get_flat_outputs(sksegment.load_model(name), images)
            print(np.array_equal(actual, np.load(name + ".npy")))
    """
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    output = run_python(write_script(tmp_path, source), cwd=tmp_path, env=offline)
    assert output.split() == ["True"] * len(STORABLE)


def test_user_code_is_rejected_by_name_and_the_existing_file_is_kept(tmp_path):
    path = tmp_path / "model"
    path.write_text("earlier")
    with pytest.raises(
        ValueError, match=r"module is the function or class 'make_small_network'.*joblib"
    ):
        save_model(make_segmenter(max_epochs=1).fit(X, Y), path)
    with pytest.raises(ValueError, match=r"mapimages\.func.*joblib"):
        save_model(
            make_pipeline(MapImages(np.invert), make_fast_estimator("SegNetSegmenter")).fit(X, Y),
            path,
        )
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def fit_with_classifier_head(role):
    """Fit a feature model with a classifier head, alone or as a "teacher" or "student"."""
    model = FeatureSegmenter(head=LogisticRegression(), **TINY_ENCODER, random_state=0)
    if role is not None:
        linear = FeatureSegmenter(head="linear", **TINY_ENCODER, random_state=0)
        model = SelfTrainingSegmenter(linear, linear).set_params(**{role: model})
    return model.fit(X[:2], Y[:2])


@pytest.mark.parametrize("role", [None, "teacher", "student"])
def test_fitted_classifier_head_requires_joblib(tmp_path, role):
    model = fit_with_classifier_head(role)
    with pytest.raises(ValueError, match=r"head\.classifier .* LogisticRegression.*joblib\.dump"):
        save_model(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())
    joblib.dump(model, tmp_path / "model")
    assert_array_equal(joblib.load(tmp_path / "model").predict(X), model.predict(X))


def test_fitted_classifier_is_rejected_after_its_parameter_is_reset(tmp_path):
    segmenter = fit_with_classifier_head(None).set_params(head="auto")
    tree = DecisionTreeClassifier(max_depth=2, max_features=8)
    detector = make_fast_estimator("ProposalDetector", classifier=tree)
    detector.fit(*make_training_data("ProposalDetector")).set_params(classifier=None)
    for model in (segmenter, detector):
        with pytest.raises(ValueError, match=r"classifier.*joblib\.dump"):
            save_model(model, tmp_path / "model")


@pytest.mark.slow
def test_linear_classifier_of_a_proposal_detector_is_stored(tmp_path):
    images, boxes = make_training_data("ProposalDetector")
    model = make_fast_estimator("ProposalDetector", classifier=LogisticRegression(max_iter=200))
    save_model(model.fit(images, boxes), tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    assert loaded.classifier.max_iter == 200
    assert_array_equal(get_flat_outputs(loaded, images), get_flat_outputs(model, images))


@pytest.mark.parametrize("role", [None, "teacher", "student"])
def test_file_without_its_fitted_classifier_does_not_predict(tmp_path, role):
    model = fit_with_classifier_head(role)
    # Release 0.2.0 wrote such files.
    del (model.teacher_ if role == "teacher" else model).module_.head.classifier
    save_model(model, tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    if role == "teacher":
        assert_array_equal(loaded.predict(X), model.predict(X))
        loaded = loaded.teacher_
    with pytest.raises(NotFittedError, match=r"no fitted classifier.*joblib\.dump"):
        loaded.predict(X)
    assert loaded.fit(X[:2], Y[:2]).score(X, Y) > 0.8


def test_a_model_file_has_the_permissions_of_any_new_file(tmp_path):
    save_model(make_fast_estimator("SegNetSegmenter").fit(X, Y), tmp_path / "model")
    (tmp_path / "plain").touch()
    assert (tmp_path / "model").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_damaged_and_newer_files(tmp_path):
    path = tmp_path / "model"
    save_model(make_fast_estimator("SegNetSegmenter").fit(X, Y), path)
    content = path.read_bytes()
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    for damaged in (content[:-100], content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], b""):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            load_model(path)
    for changed, message in (
        (metadata | {"format_version": "99"}, "Upgrade"),
        (None, "not a sksegment model file"),
    ):
        save_file(tensors, path, changed)
        with pytest.raises(ValueError, match=message):
            load_model(path)


def test_a_model_from_a_gpu_predicts_without_one():
    model = make_segmenter().fit(X, Y)
    assert model.set_params(device="cuda:99").score(X, Y) > 0.9
