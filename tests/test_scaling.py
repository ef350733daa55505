"""The choice of an intensity scale, and the rejection of images on a different scale."""

import numpy as np
import pytest
from helpers import (
    ESTIMATORS,
    get_flat_outputs,
    make_block_images,
    make_fast_estimator,
    make_segmenter,
    make_training_data,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits

from sksegment import VolumeSegmenter, export_onnx, load_model, save_model
from sksegment.transforms import RescaleIntensity, apply

MASKS = (make_block_images(8)[1] > 0).astype(np.uint8)
NOISE = np.random.default_rng(0).integers(0, 80, MASKS.shape)


@pytest.mark.parametrize("dtype", ["u2", "f4"])
@pytest.mark.parametrize("offset", [0, 200])
def test_other_bit_depth_in_the_same_dtype_is_rejected(offset, dtype):
    X = (offset + 1500 * MASKS.astype(int) + NOISE).astype(dtype)
    model = make_segmenter(max_epochs=1).fit(X, MASKS)
    for images in (X * 16, X // 16, np.stack([X[0], X[1] // 16])):
        with pytest.raises(ValueError, match=r"value range.*RescaleIntensity"):
            model.predict(images)
    empty_image = offset + NOISE[0]
    hot_pixel_image = X[0].copy()
    hot_pixel_image[5, 5] = 65535
    accepted_images = np.stack(
        [X[0] // 2, X[0] * 2, empty_image, empty_image + 1500, hot_pixel_image, 0 * hot_pixel_image]
    ).astype(dtype)
    for image in accepted_images:
        assert model.predict([image])[0].shape == (32, 32)


def test_dark_photographs_are_predicted():
    X, Y = make_block_images()
    assert make_segmenter(max_epochs=1).fit(X, Y).predict(X // 20).shape == Y.shape


@pytest.mark.parametrize("is_dark_foreground", [False, True])
def test_inverted_digits_are_rejected(is_dark_foreground):
    X, y = load_digits(return_X_y=True)
    X = (X.reshape(-1, 8, 8) * 15).astype(np.uint8)
    X = 255 - X if is_dark_foreground else X
    model = make_fast_estimator("CNNDigitClassifier", max_epochs=1).fit(X[:100], y[:100])
    assert len(model.predict(X)) == len(X)
    for images in (255 - X[:1], np.concatenate([X[:50], 255 - X[:2]])):
        with pytest.raises(ValueError, match="polarity"):
            model.predict(images)
    mixed_polarity = np.concatenate([X[:50], 255 - X[:50]])
    assert len(model.fit(mixed_polarity, np.tile(y[:50], 2)).predict(255 - X)) == len(X)


SLICES = 100.0 + 200.0 * MASKS + NOISE
GAINS = np.geomspace(1, 30, 8)[:, None, None]
IS_EMPTY = (np.arange(8) < 4)[:, None, None]
SPARSE_MASKS = MASKS * ~IS_EMPTY
#: Classes that differ only in texture: the object has stripes.
STRIPES = 200.0 + np.where(MASKS, 60 * (np.arange(32) % 2), NOISE)
#: Slopes of 200 m that start at heights from 400 m to 1400 m.
HEIGHTS = np.linspace(400, 1400, 8)[:, None, None] + np.linspace(0, 200, 32) + NOISE / 8


def choose_intensity(X, y):
    model = make_segmenter(max_epochs=1).fit(X, y)
    return "set" if model.intensity_step_ is None else "image"


@pytest.mark.parametrize(
    "images, masks, expected",
    [
        pytest.param(SLICES, MASKS, "set", id="one scale"),
        pytest.param(SLICES * GAINS**0.05, MASKS, "set", id="small gains"),
        pytest.param(SLICES * GAINS, MASKS, "image", id="gains"),
        pytest.param(SLICES + 100 * GAINS, MASKS, "image", id="offsets"),
        pytest.param(SLICES * np.where(IS_EMPTY, 1, 16), MASKS, "image", id="bit depths"),
        pytest.param(STRIPES * GAINS, MASKS, "image", id="texture"),
        pytest.param(np.where(NOISE < 8, np.nan, SLICES * GAINS), MASKS, "image", id="no data"),
        pytest.param(
            SLICES * GAINS, np.where(NOISE < 16, MASKS, np.int8(-1)), "image", id="sparse"
        ),
        pytest.param(NOISE + 3e4 * SPARSE_MASKS, SPARSE_MASKS, "set", id="empty images"),
        pytest.param(HEIGHTS, HEIGHTS > 1000, "set", id="elevation"),
        pytest.param(np.stack([SLICES, HEIGHTS], -1), HEIGHTS > 1000, "set", id="elevation band"),
        pytest.param(SLICES[:1], MASKS[:1], "set", id="one image"),
    ],
)
def test_auto_intensity_follows_the_labels_in_any_unit(images, masks, expected):
    choices = [choose_intensity(images * unit, masks) for unit in (1, 10, 1e-9)]
    assert choices == [expected] * 3


def test_auto_intensity_is_independent_of_dtype():
    images = np.uint8(SLICES * GAINS / 50)
    assert {choose_intensity(images.astype(dtype), MASKS) for dtype in "Bhf"} == {"image"}


def test_absolute_height_is_learned():
    masks = HEIGHTS > 1000
    assert make_segmenter().fit(HEIGHTS, masks).score(HEIGHTS, masks) > 0.9


def compute_box(mask):
    rows, columns = np.nonzero(mask)
    return [1, columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("name", ["BoxDetector", "InstanceSegmenter"])
def test_auto_intensity_uses_boxes_and_instances(name):
    masks = (make_block_images(8)[1] == 2).astype(np.int32)
    y = np.array([compute_box(mask) for mask in masks]) if name == "BoxDetector" else masks
    images = 100.0 + 200 * masks + NOISE
    model = make_fast_estimator(name, max_epochs=1)
    assert model.fit(images, y).intensity_step_ is None
    assert model.fit(images * GAINS, y).intensity_step_.method == "percentile"


def test_auto_intensity_uses_image_classes():
    y = np.arange(8) % 2
    model = make_fast_estimator("CNNDigitClassifier", max_epochs=1)
    textures = np.where(y[:, None, None], STRIPES, SLICES)
    assert model.fit(textures * GAINS, y).intensity_step_ is not None
    # Here the gain is the class.
    assert model.fit(SLICES * GAINS, np.arange(8) // 4).intensity_step_ is None
    assert model.fit(SLICES * (1 + 99 * y[:, None, None]), y).intensity_step_ is None


def test_explicit_intensity_overrides_the_labels():
    model = make_segmenter(max_epochs=1, intensity="set").fit(SLICES * GAINS, MASKS)
    assert model.intensity_step_ is None
    with pytest.raises(ValueError, match="cannot change intensity to 'image'"):
        model.set_params(warm_start=True, intensity="image").fit(SLICES * GAINS, MASKS)
    model = make_segmenter(max_epochs=1, intensity="image").fit(SLICES, MASKS)
    assert_allclose(model.predict_proba(SLICES * GAINS), model.predict_proba(SLICES), atol=1e-4)


@pytest.mark.parametrize("intensity, gains", [("set", 1), ("image", GAINS)])
def test_explicit_intensity_finds_the_checkpoint_of_auto(tmp_path, intensity, gains):
    for value in ("auto", intensity):
        model = make_segmenter(max_epochs=1, intensity=value, checkpoint_dir=tmp_path)
        model.fit(SLICES * gains, MASKS)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("gains", [[1, 1, 1, 1], [1, 3, 10, 30]], ids=["set", "image"])
def test_noise_volume_gives_an_empty_mask(gains):
    rng = np.random.default_rng(0)
    masks = np.zeros((4, 8, 16, 16), np.uint8)
    masks[:, 1:6] = make_block_images(4)[1][:, None, ::2, ::2] == 2
    volumes = [gain * rng.normal(100 + 400.0 * mask, 10) for gain, mask in zip(gains, masks)]
    model = VolumeSegmenter(
        network="3d", width=4, max_epochs=30, learning_rate=0.02, random_state=0
    )
    assert model.fit(volumes, list(masks)).score(volumes, list(masks)) > 0.8
    assert (model.intensity_step_ is None) == (gains[-1] == 1)
    assert not model.predict([rng.normal(100, 10, (8, 32, 32))])[0].any()


@pytest.mark.parametrize("contrast", [400.0, -400.0])
def test_per_image_scaling_does_not_amplify_pure_noise(tmp_path, contrast):
    rng = np.random.default_rng(0)
    images = GAINS * rng.normal(500 + contrast * MASKS, 10)
    model = make_fast_estimator("SegNetSegmenter", depth=1, max_epochs=25).fit(images, MASKS)
    save_model(model, tmp_path / "model")
    noise = GAINS * rng.normal(500, 10, MASKS.shape)
    for fitted in (model, load_model(tmp_path / "model")):
        assert not fitted.predict(noise).any()
        assert fitted.score(images, MASKS) > 0.85
    # Images with objects are scaled as they are without the limit on noise.
    assert_array_equal(
        apply(model.intensity_step_, images)[0], apply(RescaleIntensity(), images)[0]
    )


def get_outputs(model, X):
    if hasattr(model, "object_sizes_"):  # intensities are in the unit of X
        return model.measure(X).select_dtypes("number").filter(regex="^(?!.*intensity)").to_numpy()
    return get_flat_outputs(model, X)


@pytest.mark.parametrize(
    "name, max_gain",
    [(name, 1) for name in ESTIMATORS]
    + [(name, 1000) for name in ("BoxDetector", "FeatureSegmenter", "InstanceSegmenter")],
)
def test_predictions_are_independent_of_the_unit(name, max_gain):
    X, y = make_training_data(name, count=4)
    gains = np.geomspace(1, max_gain, len(X))
    # The noise breaks ties between equal pixels, which rounding would break differently.
    rng = np.random.default_rng(0)
    X = np.stack([gain * (image + rng.random(image.shape)) for gain, image in zip(gains, X)])
    model = make_fast_estimator(name, intensity="auto")
    if name != "AnomalySegmenter":
        model.set_params(max_epochs=1)
    if name == "ProposalDetector":
        model.set_params(features="hog", encoder="auto", pretrained=True, image_size=32)
    elif name != "AnomalySegmenter":  # a short step keeps training from amplifying rounding errors
        model.set_params(optimizer="sgd", learning_rate=1e-3)
    expected = get_outputs(model.fit(X, y), X)
    expected_choice = model.intensity_step_ is None
    unit = 10 if max_gain == 1 else 0.1
    actual = get_outputs(model.fit(unit * X, y), unit * X)
    assert (model.intensity_step_ is None) == expected_choice
    assert_allclose(actual, expected, atol=5e-3, rtol=5e-3)


@pytest.mark.slow
def test_exported_model_scales_pure_noise_as_predict_does(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = make_segmenter(max_epochs=1).fit(np.float32(SLICES * GAINS), MASKS)
    export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    noise = np.float32(np.random.default_rng(0).normal(100, 10, (1, 32, 32)))
    (probabilities,) = session.run(["probabilities"], {session.get_inputs()[0].name: noise})
    assert_allclose(probabilities, model.predict_proba(noise), atol=1e-4)
