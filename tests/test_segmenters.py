import copy
import tracemalloc

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    ESTIMATORS,
    have_equal_weights,
    make_block_images,
    make_fast_estimator,
    make_segmenter,
    save_image_mask_pairs,
)
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from sksegment import (
    SegNetSegmenter,
    TorchSegmenter,
    UNetSegmenter,
    export_onnx,
    load_model,
    save_model,
)
from sksegment._models.losses import compute_false_alarm_loss, compute_segmentation_loss
from sksegment.datasets import make_shapes
from sksegment.metrics import jaccard_score
from sksegment.transforms import RandomAffine, RandomFlip, Resize

X, Y = make_block_images(8)
SEGMENTERS = [
    name
    for name in ESTIMATORS
    if name.endswith("Segmenter")
    and name not in ("AnomalySegmenter", "InstanceSegmenter", "VolumeSegmenter")
]


@pytest.mark.parametrize("estimator_class", [SegNetSegmenter, UNetSegmenter])
@pytest.mark.slow
def test_default_parameters_fit_twenty_small_images(weights, estimator_class):
    images, masks = make_shapes(20, random_state=0)
    assert estimator_class(random_state=0).fit(images, masks).score(images, masks) > 0.85


@pytest.mark.parametrize("name", SEGMENTERS)
def test_single_and_batched_predictions_agree(name):
    model = make_fast_estimator(
        name,
        max_epochs=40,
        batch_size=4,
        **({"learning_rate": 0.03} if name == "TorchSegmenter" else {}),
    )
    batched = model.fit(X[:4], Y[:4]).predict(X[:4])
    assert jaccard_score(Y[:4], batched) > 0.8
    assert np.mean([model.predict(X[i : i + 1])[0] == batched[i] for i in range(4)]) > 0.998
    assert_allclose(model.predict_proba(X).sum(axis=3), 1, atol=1e-5)


@pytest.mark.parametrize("name", SEGMENTERS)
@pytest.mark.parametrize(
    ("count", "size", "batch_size"),
    [(2, (37, 51), "auto"), (2, (3, 3), "auto"), (1, (32, 32), 1), (5, (32, 32), 4)],
)
def test_irregular_image_and_batch_sizes(name, count, size, batch_size):
    if name == "EnsembleSegmenter":
        count = max(count, 2)  # one image for each fold
    images, masks = make_block_images(count, size)
    model = make_fast_estimator(name, max_epochs=1, batch_size=batch_size).fit(images, masks)
    assert model.predict(images).shape == masks.shape


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        (np.uint8([0, 255, 255]), [0, 255]),
        (np.uint8([0, 128, 255]), [0, 128, 255]),
        (np.uint8([0, 1, 255]), [0, 1]),
        (np.array([7, 26, 70000]), [7, 26, 70000]),
        (np.int8([-5, 3, 4]), [3, 4]),
        (np.array([False, True, True]), [False, True]),
    ],
)
def test_predictions_preserve_label_values_and_dtype(values, classes):
    model = make_segmenter().fit(X, values[Y])
    assert model.classes_.tolist() == np.unique(model.predict(X)).tolist() == classes
    assert model.predict(X).dtype == values.dtype
    assert model.score(X, values[Y]) > 0.9


def test_output_container_depends_on_input_type():
    model = make_segmenter().fit(list(map(Image.fromarray, X)), list(map(Image.fromarray, Y)))
    assert model.predict(X).shape == Y.shape
    assert model.predict(list(X)).shape == model.predict_proba(list(X)).shape == (8,)
    assert_array_equal(list(model.predict_iter(X)), model.predict(X))
    assert_array_equal(np.argmax(list(model.predict_iter(X, proba=True)), axis=3), model.predict(X))


def test_unlabelled_masks_and_missing_classes():
    masks = Y.astype(int)
    masks[0], masks[masks == 2] = -1, 0
    model = make_segmenter(class_weight={0: 0, 1: 1, 2: 5}).fit(X, masks)
    assert np.isfinite(model.history_["loss"]).all()
    assert np.isfinite(model.score(X, Y))
    with pytest.raises(ValueError, match="unlabelled"):
        model.fit(X, np.full_like(masks, -1))
    with pytest.raises(ValueError, match="class_weight names sky"):
        make_segmenter(class_weight={"sky": 2}).fit(X, Y)


def test_errors_identify_invalid_sample():
    with pytest.raises(ValueError, match="sample 3 is 32 x 32 but its mask is 30 x 32"):
        make_segmenter().fit(X, [mask[:30] if i == 3 else mask for i, mask in enumerate(Y)])
    with pytest.raises(ValueError, match="sample 2 is float64"):
        make_segmenter().fit([image / 255 if i == 2 else image for i, image in enumerate(X)], Y)
    with pytest.raises(ValueError, match="channels-last"):
        make_segmenter().fit(np.moveaxis(X, 3, 1), Y)


@pytest.mark.parametrize("term", ["cross_entropy", "dice", "focal"])
def test_losses_are_finite_in_half_precision_and_ignore_unlabelled_pixels(term):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(1, 2, 600, 600, generator=generator).half()
    targets = torch.randint(-1, 2, (1, 600, 600), generator=generator)
    loss = compute_segmentation_loss(logits, targets, torch.ones(2), [term])
    assert 0 < loss < 2
    perturbed = torch.where(targets < 0, 9 * logits, logits)
    assert compute_segmentation_loss(perturbed, targets, torch.ones(2), [term]) == loss
    assert compute_segmentation_loss(logits, 0 * targets - 1, torch.ones(2), [term]) == 0


@pytest.mark.slow
def test_classes_that_differ_by_horizontal_flip_are_learned(weights):
    rng, wedge = np.random.default_rng(0), np.tri(12, dtype=np.uint8)
    masks = np.zeros((24, 32, 32), np.uint8)
    for index, mask in enumerate(masks):
        y, x = rng.integers(20, size=2)
        mask[y : y + 12, x : x + 12] = 2 * wedge[:, ::-1] if index % 2 else wedge
    images = np.uint8(150 * (masks > 0) + rng.integers(0, 40, masks.shape))
    predicted = SegNetSegmenter(random_state=0).fit(images[:16], masks[:16]).predict(images[16:])
    assert jaccard_score(masks[16:], predicted, average=None).min() > 0.7


@pytest.mark.slow
def test_rare_class_is_learned(weights):
    rng, masks = np.random.default_rng(0), np.zeros((10, 180, 180), np.uint8)
    for mask in masks:
        y, x = rng.integers(172, size=2)
        mask[y : y + 8, x : x + 8] = 1
    images = np.uint8(60 * masks + rng.integers(60, 140, masks.shape))
    predicted = UNetSegmenter(random_state=0).fit(images[:6], masks[:6]).predict(images[6:])
    assert jaccard_score(masks[6:], predicted, labels=[1]) > 0.7


@pytest.mark.parametrize(
    ("estimator_class", "band_count", "dtype"),
    [
        (UNetSegmenter, 13, np.uint16),
        (SegNetSegmenter, 5, np.float32),
        (UNetSegmenter, 1, np.float64),
    ],
)
@pytest.mark.slow
def test_multiband_images_with_low_contrast_are_learned(
    weights, estimator_class, band_count, dtype
):
    """Only the last band separates the classes, and it has the lowest variance."""
    images = np.random.default_rng(0).normal(30000, 5000, (*Y.shape, band_count))
    images[..., -1] = 500 + 10.0 * Y
    model = estimator_class(max_epochs=50, random_state=0).fit(images.astype(dtype), Y)
    assert model.score(images.astype(dtype), Y) > 0.8


def test_nan_pixels_are_treated_as_nodata():
    images, masks = X.astype(np.float32), Y.copy()
    images[:, :12], masks[:, :12] = np.nan, 1
    model = make_segmenter(augment=False).fit(images, masks)
    masks[:, :12] = 2
    assert have_equal_weights(
        model.set_params(class_weight=None).fit(images, masks),
        clone(model).fit(images, np.where(np.isnan(images[..., 0]), 0, Y)),
    )
    assert np.isfinite(model.predict_proba(images)).all()
    assert make_segmenter().fit(images, masks).score(X, Y) > 0.85


def test_scribbles_in_large_images_are_learned():
    images, masks = make_block_images(2, (600, 600))
    scribbles = np.full(masks.shape, -1)
    for label in range(3):
        rows, columns = np.nonzero(masks[0] == label)
        scribbles[0, rows[len(rows) // 2 :][:30], columns[len(rows) // 2 :][:30]] = label
    assert make_segmenter(max_epochs=10).fit(images, scribbles).score(images, masks) > 0.85


def test_published_segnet_architecture_and_hyperparameters():
    optimizer_params = {
        "optimizer": "sgd",
        "learning_rate": 1e-3,
        "weight_decay": 5e-4,
        "schedule": "constant",
        "batch_size": 4,
    }
    task_params = {"class_weight": "median_frequency", "loss": "cross_entropy", "patch_size": None}
    model = SegNetSegmenter(
        decoder="mirror",
        pretrained=False,
        max_epochs=1,
        random_state=0,
        **optimizer_params,
        **task_params,
    )
    make_pipeline(RandomFlip(), RandomAffine(translation=10), model).fit(X[:4], Y[:4])
    table = model.summary()
    widths = [shape[0] for shape in table["output"][table["type"] == "Conv2d"]]
    assert widths[:13] == [64, 64, 128, 128, 256, 256, 256, *[512] * 6]
    assert widths[13:] == [*[512] * 5, 256, 256, 256, 128, 128, 64, 64, 3]
    assert round(table["parameters"].sum() / 1e6, 1) == 29.4
    assert model.history_["learning_rate"].tolist() == [1e-3]
    vgg19 = (
        SegNetSegmenter(encoder="vgg19", pretrained=False, max_epochs=1).fit(X[:1], Y[:1]).summary()
    )
    assert (vgg19["layer"].str.startswith("encoder") & (vgg19["type"] == "Conv2d")).sum() == 16


def test_pretrained_weights_load_from_file_or_raise(tmp_path, monkeypatch):
    import huggingface_hub
    import timm
    from safetensors.torch import save_file

    path, source = tmp_path / "w.safetensors", timm.create_model("test_resnet")
    save_file(source.state_dict(), path)
    model = make_fast_estimator("UNetSegmenter", pretrained=path, freeze_encoder=True).fit(X, Y)
    assert torch.equal(model.module_.encoder.model.conv1[0].weight, source.conv1[0].weight)
    for mismatched_model in (SegNetSegmenter(), UNetSegmenter(encoder="mobilenetv3_small_050")):
        with pytest.raises(ValueError, match="does not hold"):
            mismatched_model.set_params(pretrained=path).fit(X, Y)

    def raise_connection_error(*args):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    with pytest.raises(OSError, match=r"pretrained='path/to/file'.*pretrained=False"):
        SegNetSegmenter().fit(X, Y)


@pytest.mark.parametrize(
    "encoder",
    [
        "mobilenetv3_small_050",
        "test_efficientnet",
        "test_convnext",
        "test_vit",
        "test_nfnet",
        "swin_tiny_patch4_window7_224",
    ],
)
def test_timm_encoders_are_supported(encoder):
    # Batch norm needs many values at stride 32, or the logits grow until softmax saturates.
    model = make_fast_estimator(
        "UNetSegmenter", encoder=encoder, max_epochs=1, batch_size=8, precision="float32"
    )
    model.fit(*make_block_images(8, (64, 96)))
    image = make_block_images(1, (37, 70))[0]
    expected = model.module_(torch.tensor(image).permute(0, 3, 1, 2)).softmax(1).permute(0, 2, 3, 1)
    assert expected.max(3).values.median() < 0.99
    assert_allclose(model.predict_proba(image), expected.detach(), atol=1e-4)


def make_torchvision_module(band_count, class_count):
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    return lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=class_count)


def make_smp_module(band_count, class_count):
    import segmentation_models_pytorch as smp

    return smp.Unet("resnet18", encoder_weights=None, in_channels=band_count, classes=class_count)


@pytest.mark.parametrize("factory", [make_torchvision_module, make_smp_module])
@pytest.mark.slow
def test_custom_module_is_copied_before_training(factory):
    module, (X, Y) = factory(3, 3), make_block_images(8, (64, 64))
    initial_state = copy.deepcopy(module.state_dict())
    model = TorchSegmenter(module, max_epochs=40, random_state=0).fit(X, Y)
    assert model.score(X, Y) > 0.7
    assert model.predict(make_block_images(1, (37, 51))[0]).shape == (1, 37, 51)
    assert all(torch.equal(value, initial_state[key]) for key, value in module.state_dict().items())
    assert clone(model).module is not module
    with pytest.raises(ValueError, match="n_channels, n_classes"):
        model.fit(X, Y > 0)


@pytest.mark.parametrize("name", ["SegNetSegmenter", "UNetSegmenter"])
def test_tiled_prediction_matches_untiled(name):
    model = make_fast_estimator(name, max_epochs=20, precision="float32").fit(X, Y)
    image, _ = make_block_images(1, (333, 410))
    untiled = model.predict_proba(image)
    assert_allclose(model.set_params(tile_size=150).predict_proba(image), untiled, atol=2e-3)


def test_tiling_and_tta_after_resize():
    images, masks = make_block_images(4, (301, 203))
    model = make_pipeline(Resize((150, 260)), make_segmenter(max_epochs=15)).fit(images, masks)
    untiled = model.predict(images)
    tiled = model.set_params(torchsegmenter__tile_size=64).predict(images)
    assert (tiled == untiled).mean() > 0.999
    model.set_params(torchsegmenter__tile_size="auto")
    without_tta = model.predict_proba(images)
    for tta in (True, "mirror"):
        assert model.set_params(torchsegmenter__tta=tta).score(images, masks) > 0.9
        assert not np.allclose(model.predict_proba(images), without_tta)


@pytest.mark.slow
def test_score_uses_constant_memory_and_oversized_probabilities_are_rejected(tmp_path):
    model, peaks = make_segmenter().fit(X, Y), []
    image_path, mask_path = (
        next(directory.iterdir())
        for directory in save_image_mask_pairs(tmp_path, *make_block_images(1, (1000, 1000)))
    )
    for count in (20, 60):
        tracemalloc.start()
        model.score([image_path] * count, [mask_path] * count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 20e6
    with pytest.raises(MemoryError, match="predict_iter"):
        model.predict_proba([image_path] * 7000)


def make_left_right_blocks(count, seed, by_side):
    """Return identical blocks whose class is their image half if `by_side`, or else random."""
    rng, masks = np.random.default_rng(seed), np.zeros((count, 24, 160), np.uint8)
    for mask in masks:
        for half in (0, 1):
            y, x = rng.integers(16), 80 * half + rng.integers(72)
            mask[y : y + 8, x : x + 8] = 1 + (half if by_side else rng.integers(2))
    return np.uint8(150 * (masks > 0) + rng.integers(0, 40, masks.shape)), masks


def test_classes_that_differ_only_by_position_are_learned(tmp_path):
    model = make_segmenter(max_epochs=10, tile_size=64, position_prior=True).fit(
        *make_left_right_blocks(10, 0, by_side=True)
    )
    images, masks = make_left_right_blocks(10, 1, by_side=True)
    assert model.score(images, masks) > 0.9
    export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    wider = images.repeat(2, axis=2)
    assert_allclose(session.run(None, {"images": wider})[1], model.predict_proba(wider), atol=1e-3)
    assert not model.fit(*make_left_right_blocks(10, 0, by_side=False)).position_rules_


def test_early_stopping_on_one_image_holds_out_blocks():
    images, masks = make_block_images(25)
    scene, scene_mask = (
        np.vstack([np.hstack(row) for row in np.split(array, 5)]) for array in (images, masks)
    )
    model = make_segmenter(max_epochs=12, patch_size=32, early_stopping=True).fit(
        [scene], [scene_mask]
    )
    assert model.history_["val_score"].max() > 0.9


@pytest.mark.slow
def test_images_with_different_value_ranges_are_normalized_individually(tmp_path):
    gains = np.geomspace(1, 1e4, len(X))[:, None, None]
    images = ((100 + 100 * Y + X[..., 2] % 30) * gains).astype(np.float32)
    model = make_fast_estimator("SegNetSegmenter", depth=1, max_epochs=25).fit(images, Y)
    # A shared scale would leave these two, which have the lowest gains, nearly constant.
    assert model.score(images[:2], Y[:2]) > 0.8
    save_model(model, tmp_path / "model")
    assert_array_equal(load_model(tmp_path / "model").predict(1024 * images), model.predict(images))
    export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_allclose(
        session.run(None, {"images": images})[1], model.predict_proba(images), atol=1e-3
    )


def test_batch_norm_statistics_exclude_unlabelled_pixels():
    images, masks = X.copy(), Y.astype(np.int8)
    images[:, :, 16:], masks[:, :, 14:] = 255, -1
    model = make_segmenter(augment=False, max_epochs=3, precision="float32").fit(images, masks)
    conv, norm = model.module_.cpu().module[:2]
    pixels = (images - model.scaling_.mean) / model.scaling_.std
    with torch.no_grad():
        features = conv(torch.tensor(pixels).permute(0, 3, 1, 2).float())
    assert_allclose(norm.running_mean, features[..., :14].mean((0, 2, 3)), atol=0.02)
    assert (norm.running_mean - features.mean((0, 2, 3))).abs().max() > 0.2


def test_strided_pointwise_convolution_trains_and_preserves_outputs():
    module = torch.nn.Conv2d(3, 3, 1, stride=2)
    model = TorchSegmenter(module, max_epochs=30, learning_rate=1e-12, random_state=0).fit(X, Y)
    pixels = torch.rand(1, 3, 9, 12)
    assert_allclose(model.module_.cpu().module(pixels).detach(), module(pixels).detach(), atol=1e-6)


def test_false_alarm_loss_uses_maximum_logit_of_each_background_patch():
    log_odds = torch.tensor([[[-5.0, 1.0, 9.0]], [[-5.0, 7.0, 7.0]], [[8.0, 8.0, 8.0]]])
    targets = torch.tensor([[[0, 0, -1]], [[0, 0, 1]], [[-1, -1, -1]]])
    loss = compute_false_alarm_loss(torch.stack([0 * log_odds, log_odds], dim=1), targets)
    assert loss.item() == pytest.approx(np.log1p(np.exp(1 + 2)) / 3)


@pytest.mark.parametrize("empty_count", [0, 4])
def test_false_alarm_loss_applies_only_with_background_only_images(empty_count):
    masks = np.zeros((8, 32, 32), int)
    masks[empty_count:, 8:16, 8:16] = 1
    images = np.random.default_rng(0).normal(size=masks.shape) + masks
    automatic = make_segmenter().fit(images, masks)
    explicit = make_segmenter(class_weight=dict(enumerate(automatic.class_weight_))).fit(
        images, masks
    )
    extra_loss = automatic.history_["loss"][0] - explicit.history_["loss"][0]
    assert automatic.false_alarm_weight_ == (0.04 if empty_count else 0)
    disabled = make_segmenter(false_alarm_weight=0).fit(images, masks)
    assert disabled.history_["loss"][0] == explicit.history_["loss"][0]
    if empty_count:
        assert extra_loss > 0.01
    else:
        assert extra_loss == 0


def test_frozen_vgg_uses_smaller_batch_on_small_dataset(weights):
    images, masks = make_block_images(2, (128, 128))
    assert SegNetSegmenter(max_epochs=1, patch_size=128).fit(images, masks).batch_size_ == 4
