"""The "accurate" preset, trainable transformer encoders and weight averaging."""

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    get_flat_outputs,
    have_equal_weights,
    make_block_images,
    make_fast_estimator,
    make_segmenter,
    make_training_data,
)
from numpy.testing import assert_allclose
from safetensors.torch import save_file
from sklearn.base import clone
from timm import create_model

from sksegment import (
    BoxDetector,
    InstanceSegmenter,
    UNetSegmenter,
    VolumeSegmenter,
    export_onnx,
    load_model,
    save_model,
)

VIT = {"encoder": "test_vit", "pretrained": False}
X, Y = make_block_images(8)


@pytest.fixture(scope="module")
def vit_weights(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "test_vit.safetensors"
    save_file(create_model("test_vit").state_dict(), path)
    return path


@pytest.fixture(scope="module")
def segmenter():
    return UNetSegmenter(preset="accurate", batch_size=4, max_epochs=20, random_state=0, **VIT).fit(
        X, Y
    )


def get_blocks(model):
    return model.module_.encoder.model.model.blocks


def test_transformer_segmenter_learns_and_predicts_any_size(segmenter):
    assert segmenter.score(*make_block_images(4, seed=1)) > 0.9
    rng = np.random.default_rng(0)
    for size in rng.integers(20, 70, (4, 2)).tolist():
        assert segmenter.score(*make_block_images(2, size, seed=2)) > 0.7


def test_transformer_never_attends_over_a_whole_large_image(segmenter):
    token_counts = []
    images, masks = make_block_images(1, (300, 420))
    hook = get_blocks(segmenter)[0].register_forward_pre_hook(
        lambda block, inputs: token_counts.append(inputs[0].shape[1])
    )
    score = segmenter.score(images, masks)
    hook.remove()
    assert score > 0.8
    assert max(token_counts) < 6000 < masks.size / segmenter.architecture_["token_size"] ** 2


@pytest.mark.slow
def test_exported_transformer_matches_predict_at_another_size(segmenter, tmp_path):
    export_onnx(segmenter, tmp_path / "model.onnx")
    images, _ = make_block_images(2, (50, 70))
    outputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images})
    assert (outputs[0] == segmenter.predict(images)).mean() > 0.999


@pytest.mark.parametrize("name", ["UNetSegmenter", "InstanceSegmenter", "BoxDetector"])
@pytest.mark.parametrize(("token_size", "band_count"), [(5, 1), (11, 5)])
def test_token_size_and_bands_survive_saving(tmp_path, name, token_size, band_count):
    images, target = make_training_data(name, count=2)
    images = np.tile(images, 2)[..., :band_count]
    model = make_fast_estimator(name, token_size=token_size, max_epochs=1, **VIT)
    if name == "BoxDetector":
        model.set_params(score_threshold=0.0, image_size=64)
    model.fit(images, target)
    assert model.architecture_["token_size"] == token_size
    save_model(model, tmp_path / "model.safetensors")
    outputs = get_flat_outputs(load_model(tmp_path / "model.safetensors"), images)
    assert_allclose(outputs, get_flat_outputs(model, images))


def test_pretrained_blocks_train_with_layer_wise_decay(vit_weights):
    """Adam's first step moves each weight by its learning rate."""
    params = {"max_epochs": 1, "batch_size": 8, "schedule": "constant", "weight_decay": 0.0}
    model = UNetSegmenter(encoder="test_vit", pretrained=vit_weights, token_size=8, **params)
    torch.manual_seed(0)
    initial_blocks = create_model("test_vit").blocks
    steps = [
        (block.attn.qkv.weight - initial.attn.qkv.weight).abs().max().item()
        for block, initial in zip(get_blocks(model.fit(X, Y)), initial_blocks)
    ]
    assert steps[:2] == [0, 0]
    assert_allclose(np.divide(steps[2:-1], steps[3:]), 0.9, rtol=0.01)
    assert 0 < steps[-1] < 0.1 * model.learning_rate_


@pytest.mark.parametrize(
    "model",
    [
        UNetSegmenter(encoder="test_resnet"),
        InstanceSegmenter(network="mask_rcnn"),
        BoxDetector(network="ssd"),
    ],
)
def test_token_size_needs_a_transformer(model):
    with pytest.raises(ValueError, match="token_size=8 needs"):
        model.set_params(token_size=8).fit(*make_training_data(type(model).__name__))


def test_accurate_preset_resolves_only_auto_parameters():
    volumes, labels = make_training_data("VolumeSegmenter", count=2)
    model = VolumeSegmenter(preset="accurate", network="3d", max_epochs=1).fit(volumes, labels)
    assert (model.architecture_["width"], model.average_weights_) == (32, True)
    model.set_params(width=4, average_weights=False).fit(volumes, labels)
    assert (model.architecture_["width"], model.average_weights_) == (4, False)


def test_warm_start_keeps_the_token_size(segmenter):
    model = clone(segmenter).set_params(max_epochs=1, width=8).fit(X[:2], Y[:2])
    token_size = model.architecture_["token_size"]
    model.set_params(warm_start=True).fit(*make_block_images(1, (40, 1200)))
    assert model.architecture_["token_size"] == token_size


def test_averaged_weights_are_the_mean_of_late_iterates():
    iterates = []

    def record_weights(model):
        iterates.append(model.module_.module[0].weight.detach().clone())

    params = {"max_epochs": 20, "batch_size": 8, "schedule": "constant"}
    make_segmenter(callbacks=record_weights, **params).fit(X, Y)
    averaged = make_segmenter(average_weights=True, **params).fit(X, Y)
    expected = (iterates[15] + iterates[19]) / 2  # every fourth step of the last 30%
    assert_allclose(averaged.module_.module[0].weight.detach().cpu(), expected.cpu(), atol=1e-6)


def test_weight_averaging_resumes_exactly(tmp_path):
    model = make_segmenter(average_weights=True, max_epochs=20, batch_size=8)
    resumed = clone(model).set_params(
        checkpoint_dir=tmp_path, callbacks=lambda fitted: len(fitted.history_) == 17
    )
    resumed.fit(X, Y).set_params(callbacks=None).fit(X, Y)
    assert have_equal_weights(resumed, model.fit(X, Y))
