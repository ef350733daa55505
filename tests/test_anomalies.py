"""`AnomalySegmenter`, its scores, its files and its commands."""

import copy
import warnings

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from helpers import make_fast_estimator, save_image
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

from sksegment import UNetSegmenter, export_onnx, load_model, runtime
from sksegment._cli import main
from sksegment.datasets import read_mask
from sksegment.metrics import evaluate_anomalies
from sksegment.transforms import CenterCrop, Resize


def make_parts(count, seed, has_defect=False):
    """Return noisy grey images, with or without a bright square, and their masks."""
    rng = np.random.default_rng(seed)
    images = rng.integers(90, 110, (count, 32, 48), np.uint8)
    masks = np.zeros_like(images)
    for mask, (row, column) in zip(masks, rng.integers(2, 20, (count, 2))):
        mask[row : row + 10, column : column + 10] = has_defect
    return np.where(masks, 255, images), masks


def make_model(**params):
    return make_fast_estimator("AnomalySegmenter", **{"false_alarm_rate": 0.1} | params)


GOOD = make_parts(19, 0)[0]
X, Y = map(np.concatenate, zip(make_parts(4, 1), make_parts(4, 2, has_defect=True)))


@pytest.fixture(scope="module")
def model():
    return make_model(max_bank_size=400).fit(GOOD)


def test_defects_are_detected_and_located(model):
    maps = model.predict_anomaly_map(X)
    assert maps.shape == Y.shape
    assert model.score(X, Y) == model.score(X, Y.any(axis=(1, 2))) == 1
    assert model.predict(X)[4:].any(axis=(1, 2)).all()
    assert roc_auc_score(Y.ravel(), maps.ravel()) > 0.9
    assert len(model.module_.bank) == 19 * (400 // 19)


def test_an_image_of_any_size_is_flagged_exactly_when_its_mask_is_not_empty(model):
    rng = np.random.default_rng(0)
    images = [X[index % 8, : rng.integers(3, 33), : rng.integers(5, 49)] for index in range(16)]
    scores = model.score_samples(images)
    maps = model.predict_anomaly_map(images)
    assert_array_equal(scores, [-values.max() for values in maps])
    for rate in (0.05, 0.5):
        changed = copy.copy(model).set_params(false_alarm_rate=rate)
        masks = changed.predict(images)
        assert [mask.shape for mask in masks] == [image.shape for image in images]
        assert_array_equal([mask.any() for mask in masks], scores < -changed.threshold_)


def test_images_keep_their_aspect_ratio():
    rng = np.random.default_rng(0)
    images = [rng.integers(90, 110, size, np.uint8) for size in [(56, 56), (28, 112), (112, 28)]]
    model = make_model(false_alarm_rate=0.5, image_size=56).fit(images)
    for image in images:  # each has the area of `image_size`, and so is not resized
        tokens = model.module_.encoder(torch.from_numpy(image)[None, None].float()).flatten(2).mT
        assert cdist(tokens[0].cpu(), model.module_.bank.cpu(), "cosine").min(axis=1).max() < 1e-5
    assert model.predict([np.full((1, 3000), 100, np.uint8)])[0].shape == (1, 3000)


def test_calibration_scores_are_distances_from_the_other_groups():
    groups = np.array([0, 0, 1, 1, 2])
    model = make_model(false_alarm_rate=0.5, image_size=(140, 168)).fit(GOOD[:5], groups=groups)
    resized = np.asarray(Resize((140, 168)).transform(GOOD[:5]))
    tokens = model.module_.encoder(torch.from_numpy(resized)[:, None].float()).cpu().flatten(2).mT
    expected = []
    for index, group in enumerate(groups):
        bank = tokens[groups != group].flatten(0, 1)
        distances = cdist(tokens[index], bank, "cosine").min(axis=1)
        expected.append(np.sort(distances)[-2:].mean())  # 1% of 120 tokens
    assert_allclose(model.calibration_scores_, np.sort(expected), rtol=0.02, atol=2e-6)
    assert model.threshold_ == model.calibration_scores_[2]


def test_exposures_of_one_part_are_held_out_together():
    groups = np.repeat(np.arange(6), 2)
    rng = np.random.default_rng(0)
    parts = rng.integers(40, 200, (6, 112, 112), np.uint8)
    images = parts[groups] + rng.integers(0, 5, (12, 112, 112), np.uint8)
    model = make_model(image_size=(112, 112))
    expected = clone(model).fit(images, groups=groups).calibration_scores_
    assert_allclose(clone(model).fit(images).calibration_scores_, expected, rtol=1e-3)
    assert model.fit(images, groups=np.arange(12)).calibration_scores_.max() < expected.min()


def test_false_alarm_rate_holds_for_new_images():
    model = make_model(false_alarm_rate=0.2, image_size=28).fit(make_parts(99, 3)[0])
    rate = model.predict(make_parts(99, 4)[0]).any(axis=(1, 2)).mean()
    assert 0.1 < rate < 0.3


def test_too_few_images_for_the_rate_are_reported(model):
    with pytest.warns(UserWarning, match="at least 99 good images; got 19.* about 0.05"):
        copy.copy(model).set_params(false_alarm_rate=0.01).predict(X[:1])
    with warnings.catch_warnings(action="error"):
        threshold = copy.copy(model).set_params(false_alarm_rate=0.05).threshold_
    assert threshold == model.calibration_scores_.max()
    with pytest.raises(ValueError, match="at least 2 good images"):
        make_model().fit(GOOD[:1])


def test_labelled_defects_are_left_out_of_the_fit(model):
    fitted = clone(model).fit(np.concatenate([X[4:], GOOD]), [*Y[4:], *0 * GOOD])
    assert_array_equal(fitted.calibration_scores_, model.calibration_scores_)
    with pytest.raises(ValueError, match="0 for each good image"):
        clone(model).fit(GOOD[:2], [1, -1])


def test_max_time_limits_the_images():
    model = make_model(max_time=1e-3, false_alarm_rate=0.5).fit(GOOD)
    assert len(model.calibration_scores_) == 2


def test_pipeline_resizes_but_does_not_crop():
    pipeline = make_pipeline(Resize(40), make_model()).fit(GOOD)
    assert pipeline.predict(X).shape == Y.shape
    assert pipeline.score_samples(X)[4:].max() < pipeline.score_samples(X)[:4].min()
    with pytest.raises(ValueError, match=r"CenterCrop.*misalign"):
        make_pipeline(CenterCrop(20), make_model()).fit(GOOD)


def test_segmenter_refusal_names_the_estimator():
    for y in (None, 0 * GOOD):
        with pytest.raises(ValueError, match="AnomalySegmenter"):
            UNetSegmenter().fit(GOOD, y)


def test_report_matches_scikit_learn():
    rng = np.random.default_rng(0)
    masks = rng.integers(-1, 2, (12, 5, 6)).clip(max=np.arange(12)[:, None, None] % 2)
    maps = (rng.normal(size=masks.shape) + 0.3 * masks).round(1)
    report = evaluate_anomalies(masks, iter(maps), threshold=1.95)
    scores = maps.max(axis=(1, 2))
    expected = [
        roc_auc_score(np.arange(12) % 2, scores),
        roc_auc_score(masks[masks >= 0], maps[masks >= 0]),
        np.mean(scores[::2] > 1.95),
        np.mean(scores[1::2] > 1.95),
    ]
    assert_allclose(report.summary, expected)
    with pytest.raises(ValueError, match="12 maps"):
        evaluate_anomalies(masks, maps[1:], threshold=1)


@pytest.mark.slow
def test_commands_train_on_good_parts_and_evaluate_on_the_test_split(tmp_path, capsys):
    root = tmp_path / "tile"
    for index, image in enumerate(GOOD):
        save_image(root / f"train/good/{index}.png", image)
    for index in range(4):
        save_image(root / f"test/good/{index}.png", X[index])
        save_image(root / f"test/spot/{index}.png", X[4 + index])
        save_image(root / f"ground_truth/spot/{index}_mask.png", 255 * Y[4 + index])
    path = str(tmp_path / "model.safetensors")
    options = ["-p", "encoder=test_vit", "-p", "pretrained=false", "-p", "random_state=0"]
    assert main(["--traceback", "train", str(root), "-o", path, *options]) == 0
    model = load_model(path)
    assert len(model.calibration_scores_) == len(GOOD)
    maps = model.predict_anomaly_map(X)
    for source, pixel_auroc in [
        (root, f"{roc_auc_score(Y.ravel(), maps.ravel()):.3f}"),
        (root / "test", "\N{EN DASH}"),
    ]:
        report = str(tmp_path / f"{source.name}.html")
        assert main(["--traceback", "evaluate", path, str(source), "-o", report]) == 0
        assert f"image_auroc: 1.000\npixel_auroc: {pixel_auroc}" in capsys.readouterr().out
    output = tmp_path / "predicted"
    image = str(root / "test/spot/0.png")
    assert main(["predict", path, image, "-o", str(output), "--overlays", "--probabilities"]) == 0
    assert_array_equal(read_mask(output / "0.png"), model.predict(X[4:5])[0])
    assert_allclose(tifffile.imread(output / "0_anomaly_map.tif"), maps[4], atol=1e-5)
    (row,) = pd.read_csv(output / "anomalies.csv").itertuples()
    assert (row.flagged, row.anomaly_score) == (True, pytest.approx(maps[4].max(), abs=1e-5))
    assert (output / "overlays/0.png.png").exists()


def test_time_lapse_gives_stacks_and_a_row_for_each_frame(model, tmp_path):
    tifffile.imwrite(tmp_path / "line.tif", X, imagej=True, metadata={"axes": "TYX"})
    output = tmp_path / "predicted"
    model.predict_to_folder(tmp_path / "line.tif", output, proba=True)
    assert_array_equal(tifffile.imread(output / "line.tif"), model.predict(X))
    maps = tifffile.imread(output / "line_anomaly_map.tif")
    assert_allclose(maps, model.predict_anomaly_map(X), atol=1e-5)
    assert pd.read_csv(output / "anomalies.csv")["frame"].tolist() == list(range(8))


@pytest.mark.slow
def test_exported_model_predicts_as_the_estimator(model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    export_onnx(model, path := tmp_path / "model.onnx")
    exported = runtime.load_model(path).set_params(false_alarm_rate=0.5)
    expected = model.predict_anomaly_map(X)
    assert exported.threshold_ == copy.copy(model).set_params(false_alarm_rate=0.5).threshold_
    assert_allclose(exported.predict_anomaly_map(X), expected, atol=1e-4)
    assert_allclose(exported.score_samples(X), model.score_samples(X), atol=1e-4)
    strips = [np.tile(X[5], (1, 9)), np.tile(X[6], (7, 1))]
    assert_allclose(exported.score_samples(strips), model.score_samples(strips), atol=1e-4)
    labels, maps = onnxruntime.InferenceSession(path).run(None, {"images": X})
    assert_allclose(maps, expected, atol=0.01 * expected.max())
    assert_array_equal(labels, maps > model.threshold_)
