"""Segmenters with `multilabel=True`."""

import pickle

import numpy as np
import pytest
import torch
from scipy import ndimage
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from torch import nn

from sksegment import (
    AutoSegmenter,
    EnsembleSegmenter,
    FCNSegmenter,
    FeatureSegmenter,
    SegNetSegmenter,
    SelfTrainingSegmenter,
    TorchSegmenter,
    UNetSegmenter,
    VolumeSegmenter,
    export_onnx,
    load_model,
    runtime,
    save_model,
)
from sksegment._io.sequence import LazySequence, to_object_array
from sksegment._targets.multilabel import MultilabelReader
from sksegment._targets.schema import LabelSchema
from sksegment.transforms import MapPairs, RandomAffine, RandomFlip, apply

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

TINY = {"encoder": "test_resnet", "pretrained": False}
COMMON = {"multilabel": True, "random_state": 0, "device": "cpu", "precision": "float32"}


def make_overlaps(count, size=(32, 32), class_count=3, seed=0):
    """Return images in which band k is bright inside one box, which is class k."""
    rng = np.random.default_rng(seed)
    Y = np.zeros((count, *size, class_count), bool)
    for index, channel in np.ndindex(count, class_count):
        starts = rng.integers(np.array(size) // 2)
        box = [slice(start, start + length // 2) for start, length in zip(starts, size)]
        Y[index, *box, channel] = True
    return (40 + 150 * Y + rng.integers(20, size=Y.shape)).astype(np.uint8), Y


def make_pixel_network(band_count, class_count):
    return nn.Conv2d(band_count, class_count, 1)


def make_pixel_model(**params):
    defaults = {"max_epochs": 15, "batch_size": 4, "learning_rate": 0.2, "augment": False}
    return TorchSegmenter(make_pixel_network, **COMMON | defaults | params)


def declare_classes(Y, names):
    schema = LabelSchema.from_names(names, multilabel=True)
    return LazySequence(to_object_array(Y), MultilabelReader(schema))


def compute_ious(Y, predicted):
    axes = tuple(range(Y.ndim - 1))
    return ((Y > 0) & predicted).sum(axes) / ((Y > 0) | (predicted & (Y == 0))).sum(axes)


@pytest.fixture(scope="module")
def data():
    return make_overlaps(8)


@pytest.fixture(scope="module")
def model(data):
    return make_pixel_model().fit(*data)


@pytest.fixture(scope="module")
def unet(data):
    return UNetSegmenter(**TINY, **COMMON, max_epochs=3).fit(*data)


def test_predicts_overlapping_classes(model):
    X, Y = make_overlaps(2, size=(40, 56), seed=1)
    predicted = model.predict(X)
    assert predicted.dtype == bool
    assert (Y.sum(axis=-1) > 1).any()
    np.testing.assert_array_equal(predicted, Y)
    np.testing.assert_array_equal(model.classes_, [0, 1, 2])


@pytest.mark.parametrize("threshold", [0.3, [0.05, 0.5, 0.99], np.array([0.9, 0.02, 0.4])])
def test_threshold_applies_to_each_probability(unet, data, threshold):
    copy = pickle.loads(pickle.dumps(unet)).set_params(threshold=threshold)
    expected = unet.predict_proba(data[0]) >= np.float32(threshold)
    np.testing.assert_array_equal(copy.predict(data[0]), expected)


def test_min_size_applies_to_each_class(model):
    Y = np.zeros((1, 32, 32, 3), bool)
    Y[0, 4:20, 4:20, 0] = Y[0, 8:10, 8:10, 1] = Y[0, 8:12, 8:12, 2] = True
    X = (50 + 150 * Y).astype(np.uint8)
    np.testing.assert_array_equal(model.predict(X), Y)
    Y[..., 1] = False
    copy = pickle.loads(pickle.dumps(model)).set_params(min_size=5)
    np.testing.assert_array_equal(copy.predict(X), Y)


def test_tiling_and_tta_keep_probabilities(model):
    X, Y = make_overlaps(1, size=(96, 160), seed=2)
    expected = model.predict_proba(X)
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_allclose(copy.set_params(tile_size=64).predict_proba(X), expected, atol=1e-5)
    averaged = copy.set_params(tta="mirror").predict_proba(X)
    is_interior = ndimage.minimum_filter(Y, (1, 7, 7, 1)) | ~ndimage.maximum_filter(Y, (1, 7, 7, 1))
    assert np.abs(averaged - expected)[is_interior].max() < 0.1


def test_score_is_mean_iou_of_labelled_pixels(model, data):
    X, Y = data
    shifted = np.roll(Y, 3, axis=1).astype(np.int8)
    shifted[:4, :16, :, 1] = -1
    assert model.score(X, shifted) == pytest.approx(compute_ious(shifted, model.predict(X)).mean())


@pytest.mark.parametrize(("value", "ignore_index"), [(-1, "auto"), (np.nan, "auto"), (255, 255)])
def test_unlabelled_class_is_not_learned_as_absent(data, value, ignore_index):
    X, Y = data
    partial = Y.astype(type(value))
    partial[2:, :, :, 0] = value
    fitted = make_pixel_model(ignore_index=ignore_index, class_weight=None).fit(X, partial)
    assert compute_ious(Y, fitted.predict(X)).min() > 0.99


def test_class_without_any_label_is_never_predicted(data):
    X, Y = data
    partial = Y.astype(np.int8)
    partial[..., 1] = -1
    assert not make_pixel_model().fit(X, partial).predict(X)[..., 1].any()


def test_balanced_weights_are_ratios_of_negatives_to_positives(data):
    fitted = make_pixel_model(class_weight="balanced", max_epochs=1).fit(*data)
    np.testing.assert_allclose(fitted.class_weight_, 3)


def test_loss_matches_torch(data):
    X, Y = data
    layer = nn.Conv2d(3, 3, 1)
    nn.init.zeros_(layer.weight)
    layer.bias.data = torch.tensor([-1.0, 0.5, 2.0])
    params = {"loss": "cross_entropy", "class_weight": None, "learning_rate": 1e-9}
    fitted = make_pixel_model(max_epochs=1, batch_size=8, **params).set_params(module=layer)
    logits = layer.bias.data.expand(Y.shape)
    expected = 3 * nn.BCEWithLogitsLoss()(logits, torch.tensor(Y).float())
    assert fitted.fit(X, Y).history_["loss"][0] == pytest.approx(float(expected), rel=1e-3)


@pytest.mark.parametrize(("seed", "class_count"), [(0, 1), (1, 5), (2, 130)])
def test_joint_transform_equals_that_of_each_channel(seed, class_count):
    rng = np.random.default_rng(seed)
    X = rng.integers(256, size=(2, 12, 16), dtype=np.uint8)
    Y = rng.integers(-1, 2, size=(2, 12, 16, class_count))
    steps = [RandomFlip(), RandomAffine(rotation=40)]
    _, transformed = apply(steps, X, Y, random_state=seed, multilabel=True)
    assert (transformed == -1).all(axis=-1).any()
    for channel in {0, class_count // 2, class_count - 1}:
        _, expected = apply(steps, X, Y[..., channel], random_state=seed)
        np.testing.assert_array_equal(transformed[..., channel], expected)


def test_user_augmentation_may_create_combinations(data):
    def hide_first_class(image, mask):
        mask[:16, :, 0] = -1
        return image, mask

    X, Y = data
    pipeline = make_pipeline(MapPairs(hide_first_class), RandomFlip(), make_pixel_model())
    assert compute_ious(Y, pipeline.fit(X, Y).predict(X)).min() > 0.99


def test_warm_start_matches_classes_by_name(data):
    X, Y = data
    fitted = make_pixel_model(warm_start=True).fit(X, declare_classes(Y[..., :2], "ab"))
    fitted.fit(X, declare_classes(Y[..., [2, 0]], "ca"))
    assert fitted.label_schema_.names == {0: "a", 1: "b", 2: "c"}
    assert compute_ious(Y, fitted.predict(X)).min() > 0.99
    with pytest.raises(ValueError, match="cannot change multilabel"):
        fitted.set_params(multilabel=False).fit(X, Y[..., 0])


@pytest.mark.parametrize(("count", "side", "epoch_count"), [(8, 32, 20), (1, 256, 8)])
def test_early_stopping_scores_held_out_data(count, side, epoch_count):
    X, Y = make_overlaps(count, (side, side))
    fitted = make_pixel_model(early_stopping=True, patch_size=32, max_epochs=epoch_count).fit(X, Y)
    assert fitted.history_["val_score"].max() > 0.99


def test_rare_class_is_sampled():
    X = np.full((1, 256, 256, 2), 40, np.uint8)
    Y = np.zeros(X.shape, bool)
    Y[0, :128, :, 0] = Y[0, 20:24, 200:204, 1] = True
    X[Y] = 190
    fitted = make_pixel_model(patch_size=32, max_epochs=2, intensity="set").fit(X, Y)
    np.testing.assert_array_equal(fitted.predict(X), Y)


@pytest.mark.parametrize(
    "estimator",
    [
        SegNetSegmenter(encoder="basic", depth=1, max_epochs=1),
        pytest.param(FCNSegmenter(pretrained=False, max_epochs=1), marks=pytest.mark.slow),
        FeatureSegmenter(**TINY, head="conv", max_epochs=1),
        AutoSegmenter(**TINY, max_epochs=1),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_network_predicts_channels(data, estimator):
    X, Y = data
    predicted = clone(estimator).set_params(**COMMON).fit(X[:2], Y[:2]).predict(X[:1])
    assert (predicted.shape, predicted.dtype) == (Y[:1].shape, bool)


@pytest.mark.parametrize("head", ["linear", LogisticRegression()], ids=["linear", "classifier"])
def test_feature_segmenter_learns_from_strokes(data, head):
    X, Y = data
    strokes = np.full(Y.shape, -1)
    strokes[:, ::4] = Y[:, ::4]
    strokes[:4, :, :, 2] = -1
    fitted = FeatureSegmenter(**TINY, **COMMON, head=head).fit(X, strokes)
    assert compute_ious(Y, fitted.predict(X)).min() > 0.85


def test_self_training_fills_in_missing_labels(data):
    X, Y = data
    teacher = make_pixel_model(multilabel=False, batch_size=2)
    fitted = SelfTrainingSegmenter(teacher, make_pixel_model(), confidence=0.6)
    fitted.fit(X, [*Y[:4]] + [None] * 4)
    assert compute_ious(Y, fitted.predict(X)).min() > 0.99


def test_ensemble_averages_sigmoids(data):
    X, Y = data
    fitted = EnsembleSegmenter(make_pixel_model(batch_size=2), cv=2).fit(X, Y)
    assert fitted.cv_scores_.min() > 0.99
    calibrated = fitted.predict_proba(X)
    expected = np.minimum(calibrated, 1 - calibrated)
    np.testing.assert_allclose(fitted.predict_uncertainty(X), expected, atol=1e-6)
    fitted.calibration_ = np.ones_like(fitted.calibration_)
    mean = np.mean([member.predict_proba(X) for member in fitted.estimators_], axis=0)
    np.testing.assert_allclose(fitted.predict_proba(X), mean, atol=1e-5)
    assert np.abs(calibrated - Y).mean() < np.abs(mean - Y).mean()


@pytest.mark.parametrize(
    "estimator", [VolumeSegmenter(width=4), AutoSegmenter(estimator_params={"width": 4})]
)
def test_volumes_are_scored_by_dice(estimator):
    X, Y = make_overlaps(2, size=(16, 16, 24), class_count=2)
    fitted = clone(estimator).set_params(**COMMON, pretrained=False, max_epochs=2, threshold=0.25)
    predicted = fitted.fit(X, Y).predict(X)
    assert predicted.shape == Y.shape
    dice = 2 * (predicted & Y).sum((1, 2, 3)) / (predicted.sum((1, 2, 3)) + Y.sum((1, 2, 3)))
    assert fitted.score(X, Y) == pytest.approx(dice.mean())


def test_model_file_keeps_predictions(unet, data, tmp_path):
    save_model(unet, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded.predict(data[0]), unet.predict(data[0]))


@pytest.mark.slow
def test_exported_ensemble_predicts_as_the_estimator(data, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    X, Y = data
    fitted = EnsembleSegmenter(make_pixel_model(), cv=2, threshold=[0.2, 0.5, 1.0]).fit(X, Y)
    path = str(tmp_path / "model.onnx")
    export_onnx(fitted, path)
    labels, probabilities = onnxruntime.InferenceSession(path).run(None, {"images": X})
    np.testing.assert_allclose(probabilities, fitted.predict_proba(X), atol=1e-4)
    np.testing.assert_array_equal(labels, probabilities >= np.float32([0.2, 0.5, 1.0]))
    params = {"threshold": 0.5, "tta": True, "min_size": 3}
    exported = runtime.load_model(path).set_params(**params)
    np.testing.assert_array_equal(exported.predict(X), fitted.set_params(**params).predict(X))


@pytest.mark.parametrize(
    ("params", "convert", "message"),
    [
        ({"multilabel": False}, lambda Y: declare_classes(Y, "abc"), "Set multilabel=True"),
        ({"multilabel": False}, lambda Y: list(declare_classes(Y, "abc")), "Set multilabel=True"),
        ({"multilabel": False}, np.asarray, "multilabel=True"),
        ({}, lambda Y: Y.argmax(axis=-1), "set multilabel=False"),
        ({}, lambda Y: np.moveaxis(Y, -1, 1), "np.moveaxis"),
        ({}, lambda Y: 255 * Y, "only 0, 1"),
        ({}, lambda Y: [*Y[:7], Y[7, :, :, :2]], "sample 7.*expected 3 classes"),
        ({}, np.zeros_like, "both 1 and 0"),
        ({}, lambda Y: np.tile(Y[..., :1], 1025), "limit of 1,024"),
        ({"threshold": [0.5, 0.5]}, np.asarray, "threshold has 2 values"),
        ({"threshold": [0.5, 0.5], "multilabel": False}, lambda Y: Y[..., 0], "needs multilabel"),
        ({"position_prior": True}, np.asarray, "position_prior"),
        ({"module": nn.Conv2d(3, 1, 1)}, lambda Y: Y[..., :2], "for 2 classes"),
    ],
)
def test_invalid_input_is_rejected(data, params, convert, message):
    X, Y = data
    with pytest.raises(ValueError, match=message):
        make_pixel_model().set_params(**params).fit(X, convert(Y))
