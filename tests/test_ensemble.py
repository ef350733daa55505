"""EnsembleSegmenter: folds, averaging, calibration and files."""

import pickle

import nibabel
import numpy as np
import pytest
from helpers import (
    TINY_ENCODER,
    make_block_images,
    make_segmenter,
    save_image_mask_pairs,
)
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.special import softmax
from sklearn.base import clone
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    RepeatedKFold,
    StratifiedKFold,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline

from sksegment import (
    EnsembleSegmenter,
    FeatureSegmenter,
    UNetSegmenter,
    VolumeSegmenter,
    export_onnx,
    load_model,
    save_model,
)
from sksegment._cli import main
from sksegment._postprocessing.calibration import (
    calibrate_logits,
    draw_calibration_sample,
    fit_calibration,
)
from sksegment.datasets import load_volume_folder, make_volumes
from sksegment.transforms import RandomFlip, Resize

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, Y = make_block_images(6)
X_TEST, Y_TEST = make_block_images(3, seed=1)
GROUPS = [0, 1, 2, 0, 1, 2]


@pytest.fixture(scope="module")
def ensemble():
    return EnsembleSegmenter(make_segmenter(max_epochs=8), cv=3).fit(X, Y, groups=GROUPS)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Return an ensemble of pipelines, in which one fold lacks a class, and its file."""
    masks = Y.copy()
    masks[0, :8, :8] = 7
    member = make_pipeline(RandomFlip(), Resize(24), UNetSegmenter(**TINY_ENCODER, max_epochs=2))
    cv = RepeatedKFold(n_splits=2, n_repeats=1, random_state=0)
    model = EnsembleSegmenter(member, cv, random_state=0).fit(X, masks)
    path = tmp_path_factory.mktemp("ensemble") / "model.safetensors"
    save_model(model, path)
    return model, path


def predict_uncalibrated(model, images):
    copied = pickle.loads(pickle.dumps(model))
    copied.calibration_ = np.ones_like(model.calibration_)
    return copied.predict_proba(images)


def compute_member_mean(model, images):
    return np.mean([member.predict_proba(images) for member in model.estimators_], axis=0)


def compute_log_loss(probabilities, masks):
    return -np.log(np.take_along_axis(probabilities, masks[..., None], -1)).mean()


def test_cv_scores_equal_those_of_cross_val_score(ensemble):
    expected = cross_val_score(ensemble.estimator, X, Y, groups=GROUPS, cv=GroupKFold(3))
    assert_allclose(ensemble.cv_scores_, expected)


def test_calibration_lowers_the_log_loss_and_keeps_the_labels(ensemble):
    mean = compute_member_mean(ensemble, X_TEST)
    probabilities = ensemble.predict_proba(X_TEST)
    assert_allclose(predict_uncalibrated(ensemble, X_TEST), mean, atol=1e-5)
    assert compute_log_loss(probabilities, Y_TEST) < 0.8 * compute_log_loss(mean, Y_TEST)
    assert_array_equal(ensemble.predict(X_TEST), mean.argmax(-1))
    assert_array_equal(probabilities.argmax(-1), mean.argmax(-1))
    assert_allclose(ensemble.predict_uncertainty(X_TEST), 1 - probabilities.max(-1), atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_calibration_recovers_distorted_probabilities_from_a_sample(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(scale=2, size=(60_000, 2 + seed))
    expected = softmax(logits, axis=1)
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    temperatures = rng.uniform(0.4, 2.5, logits.shape[1])
    distorted = logits / temperatures[logits.argmax(axis=1), None]
    sample = draw_calibration_sample(softmax(distorted, axis=1), labels, 0.2, rng)
    assert len(sample.weights) < 0.21 * len(labels)
    calibrated = calibrate_logits(distorted, fit_calibration([sample], logits.shape[1]))
    assert np.abs(softmax(calibrated, axis=1) - expected).mean() < 0.015
    assert_array_equal(calibrated.argsort(axis=1), logits.argsort(axis=1))


def test_tiles_and_inherited_threshold_agree_with_predict_proba(ensemble):
    model = pickle.loads(pickle.dumps(ensemble))
    images = make_block_images(1, (70, 200))[0]
    probabilities = model.predict_proba(images)
    assert_allclose(model.set_params(tile_size=64).predict_proba(images), probabilities, atol=1e-4)
    threshold = float(np.quantile(1 - probabilities[..., 0], 0.4)) + 1e-5
    expected = 1 - model.predict_proba(images)[..., 0] >= threshold
    assert_array_equal(
        model.set_params(estimator__threshold=threshold).predict(images) > 0, expected
    )


def test_fold_without_a_class_does_not_lower_its_probability():
    masks = np.where(Y == 2, 9, Y)
    images = X.copy()
    images[3:][Y[3:] == 2] = 50
    masks[3:][Y[3:] == 2] = 0
    member = make_segmenter(max_epochs=20, class_weight={9: 2.0})
    model = EnsembleSegmenter(member, cv=2).fit(images, masks)
    assert [item.classes_.tolist() for item in model.estimators_] == [[0, 1], [0, 1, 9]]
    expected = model.estimators_[1].predict_proba(X_TEST)[..., 2]
    assert_allclose(predict_uncalibrated(model, X_TEST)[..., 2], expected, atol=1e-5)
    assert np.mean(model.predict(X_TEST)[Y_TEST == 2] == 9) > 0.8


def test_folds_use_the_same_intensity_scale_of_mixed_dtypes():
    images = [*X[:3, ..., 0], *(200 * X[3:, ..., 0].astype(np.uint16))]
    model = EnsembleSegmenter(make_segmenter(max_epochs=2), cv=2).fit(images, Y)
    assert all(member.intensity_step_ is not None for member in model.estimators_)
    images = X_TEST[..., 0]
    assert_allclose(
        predict_uncalibrated(model, images), compute_member_mean(model, images), atol=1e-5
    )


def test_folds_use_the_same_voxel_space(tmp_path):
    volumes, labels = make_volumes(4, (8, 12, 16), random_state=0)
    for name, arrays in (("images", volumes), ("labels", labels)):
        (tmp_path / name).mkdir()
        for index, array in enumerate(arrays):
            affine = np.diag([1, 1, 1, 1] if index < 2 else [-2, 2, 2, 1]).astype(float)
            image = nibabel.Nifti1Image(array.astype("f4" if name == "images" else "u1"), affine)
            nibabel.save(image, tmp_path / name / f"{index}.nii")
    files, masks = load_volume_folder(tmp_path / "images", tmp_path / "labels", return_X_y=True)
    member = VolumeSegmenter(width=4, max_epochs=2, network="3d", random_state=0)
    model = EnsembleSegmenter(member, cv=2).fit(files, masks)
    assert [item.spacing_ for item in model.estimators_] == [(1.5, 1.5, 1.5)] * 2
    assert model.cv_scores_[0] == model.estimators_[0].score(files[:2], masks[:2])
    arrays = np.stack(list(volumes))
    assert_allclose(
        predict_uncalibrated(model, arrays), compute_member_mean(model, arrays), atol=1e-5
    )
    assert model.predict_uncertainty(files)[3].shape == masks[3].shape


def test_feature_segmenters_are_averaged():
    model = EnsembleSegmenter(FeatureSegmenter(**TINY_ENCODER), cv=2, random_state=0).fit(X, Y)
    expected = compute_member_mean(model, X_TEST)
    assert_allclose(predict_uncalibrated(model, X_TEST), expected, atol=5e-3)


def test_pipeline_as_estimator_equals_pipeline_before_the_ensemble():
    member = make_segmenter(max_epochs=2)
    inner = EnsembleSegmenter(make_pipeline(Resize(16), member), cv=2).fit(X, Y)
    outer = make_pipeline(Resize(16), EnsembleSegmenter(member, cv=2)).fit(X, Y)
    assert_array_equal(inner.predict_proba(X_TEST), outer.predict_proba(X_TEST))
    assert inner.cv_scores_[0] == inner.estimators_[0].score(X[:3], Y[:3])


def test_search_sets_parameters_of_the_estimator():
    model = EnsembleSegmenter(make_segmenter(), cv=2)
    search = GridSearchCV(model, {"estimator__max_epochs": [1]}, cv=2).fit(X, Y)
    assert [member.n_epochs_ for member in search.best_estimator_.estimators_] == [1, 1]


def test_invalid_folds_are_rejected():
    model = EnsembleSegmenter(make_segmenter(max_epochs=1), cv=2)
    masks = (Y == 1).astype(np.uint8)
    masks[2:] = 0
    with pytest.raises(ValueError, match=r"fold 0 have only the classes \[0\].*StratifiedKFold"):
        model.fit(X, masks)
    assert len(clone(model).set_params(cv=StratifiedKFold(2)).fit(X, masks).estimators_) == 2
    with pytest.raises(ValueError, match=r"cv=2 needs at least 2 group"):
        model.fit(X, Y, groups=["a"] * 6)
    with pytest.raises(ValueError, match="expected disjoint"):
        model.set_params(cv=[([0, 1], [1, 2])]).fit(X, Y)


def test_model_file_stores_each_network_once(stored, tmp_path):
    model, path = stored
    loaded = load_model(path)
    assert_array_equal(loaded.predict_proba(X_TEST), model.predict_proba(X_TEST))
    assert_array_equal(loaded.cv_scores_, model.cv_scores_)
    assert repr(loaded.cv) == repr(model.cv)
    save_model(model.estimators_[0], tmp_path / "member")
    assert path.stat().st_size < 2.2 * (tmp_path / "member").stat().st_size


def test_command_reads_the_model_file(stored, tmp_path, capsys):
    model, path = stored
    images, masks = save_image_mask_pairs(tmp_path, X[:1], Y[:1])
    assert main(["predict", str(path), str(images), "-o", str(tmp_path / "out")]) == 0
    assert_array_equal(Image.open(tmp_path / "out" / "0.png"), model.predict(X[:1])[0])
    report = tmp_path / "report.html"
    assert main(["evaluate", str(path), str(images), str(masks), "-o", str(report)]) == 0
    assert main(["info", str(path)]) == 0
    output = capsys.readouterr().out
    assert "trained on 1 of these 1" in output
    assert f"2, with the out-of-fold scores {model.cv_scores_[0]:.3f}" in output


@pytest.mark.slow
def test_exported_graph_is_calibrated(stored, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, _ = stored
    export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    images = X_TEST[:, :24, :24]  # resizing would round some pixels differently
    labels, probabilities = session.run(None, {"images": images})
    assert_allclose(probabilities, model.predict_proba(images), atol=1e-3)
    assert np.mean(labels == model.predict(images)) > 0.999


@pytest.mark.slow
def test_worker_processes_give_the_same_model():
    member = UNetSegmenter(**TINY_ENCODER, max_epochs=1, precision="float32")
    model = EnsembleSegmenter(member, KFold(2), random_state=0)
    expected = model.fit(X, Y).predict_proba(X_TEST)
    assert_allclose(model.set_params(n_jobs=2).fit(X, Y).predict_proba(X_TEST), expected, atol=0.01)
