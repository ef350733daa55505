"""Exported models give the same results in ONNX Runtime as `predict`."""

import numpy as np
import onnxruntime
import pytest
from helpers import (
    make_block_images,
    make_fast_estimator,
    make_segmenter,
    make_training_data,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits
from sklearn.pipeline import make_pipeline

from sksegment import export_onnx
from sksegment.datasets import make_shapes
from sksegment.transforms import (
    CenterCrop,
    EqualizeHistogram,
    MapImages,
    RandomCrop,
    Resize,
)

X, Y = make_block_images(8)


def run_onnx(model, directory, *batches):
    export_onnx(model, directory / "model.onnx")
    assert [file.name for file in directory.iterdir()] == ["model.onnx"]
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    return [session.run(None, {"images": np.ascontiguousarray(batch)}) for batch in batches]


@pytest.mark.parametrize(
    ("name", "steps", "convert"),
    [
        ("SegNetSegmenter", [], np.asarray),
        ("UNetSegmenter", [], lambda images: images[..., 0].astype(np.uint16) * 200),
        ("FCNSegmenter", [], lambda images: images / 255),
        ("TorchSegmenter", [EqualizeHistogram(), RandomCrop(24), Resize(32)], np.asarray),
        ("TorchSegmenter", [Resize((24, 40))], np.asarray),
    ],
)
@pytest.mark.slow
def test_exported_segmenter_matches_predict(tmp_path, name, steps, convert):
    params = {"learning_rate": 0.03} if name == "TorchSegmenter" else {}
    model = make_pipeline(
        *steps, make_fast_estimator(name, max_epochs=15, precision="float32", **params)
    )
    model.fit(convert(X), 30 + 7 * Y)
    batches = [
        convert(make_block_images(count, size)[0])
        for count, size in ((1, (37, 51)), (3, (64, 64)), (2, (90, 33)))
    ]
    for batch, (labels, probabilities) in zip(batches, run_onnx(model, tmp_path, *batches)):
        assert (labels == model.predict(batch)).mean() >= 0.995
        # Ties in max pooling change a few pixels, and resized uint8 values may round differently.
        errors = np.abs(probabilities - model.predict_proba(batch))
        assert np.quantile(errors, 0.99) < (0.02 if steps else 2e-3)


@pytest.mark.slow
def test_exported_classifier_matches_predict(tmp_path):
    rows, digits = load_digits(return_X_y=True)
    model = make_fast_estimator("CNNDigitClassifier").fit(rows, digits + 10)
    ((labels, probabilities),) = run_onnx(model, tmp_path, rows[:50])
    assert_array_equal(labels, model.predict(rows[:50]))
    assert_allclose(probabilities, model.predict_proba(rows[:50]), atol=1e-4)
    images, shape_labels = make_shapes(20, 32, target="labels", random_state=0)
    model = make_pipeline(CenterCrop(25), make_fast_estimator("CNNDigitClassifier")).fit(
        images, shape_labels
    )
    assert_allclose(
        run_onnx(model, tmp_path, images[:, 1:])[0][1],
        model.predict_proba(images[:, 1:]),
        atol=1e-4,
    )


@pytest.mark.parametrize("network", ["dense", "regression"])
@pytest.mark.slow
def test_exported_detector_matches_predict(tmp_path, network):
    images, target = make_shapes(
        24, 64, target="boxes" if network == "dense" else "box", random_state=0
    )
    model = make_fast_estimator(
        "BoxDetector", network=network, max_epochs=15, precision="float32"
    ).fit(images / 255, target)
    batch = images[:3, :57] / 255
    ((labels, boxes, scores),) = run_onnx(model, tmp_path, batch)
    for index, expected in enumerate(model.predict(batch)):
        if network == "dense":
            assert_array_equal(labels[index, :1], expected["labels"][:1])
            assert_allclose(boxes[index, :1], expected["boxes"][:1], atol=0.1)
            assert_allclose(scores[index, :1], expected["scores"][:1], atol=1e-3)
        else:
            assert_allclose([labels[index], *boxes[index]], expected, atol=0.1)


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("TorchSegmenter", [RandomCrop(16), Resize(24)]),
        ("TorchSegmenter", [Resize(8), Resize(40)]),
        ("CNNDigitClassifier", [Resize(8), Resize(24)]),
        ("BoxDetector", []),
        ("BoxDetector", [Resize((20, 30))]),
        ("BoxDetector", [RandomCrop((21, 30))]),
    ],
)
@pytest.mark.slow
def test_exported_model_rescales_any_size_like_predict(tmp_path, name, steps):
    images, target = make_training_data(name, 12)
    is_detector = name == "BoxDetector"
    params = {"image_size": 48, "score_threshold": 0} if is_detector else {}
    model = make_pipeline(*steps, make_fast_estimator(name, **params)).fit(images / 255, target)
    # Some of these sizes scale to a length that ends in .5, which tests the rounding mode.
    sizes = [(35, 39), (43, 96), (45, 96), (50, 31)]
    batches = [make_shapes(1, size, random_state=1)[0] / 255 for size in sizes]
    for batch, outputs in zip(batches, run_onnx(model, tmp_path, *batches)):
        expected = (
            model.predict(batch)[0]["scores"][:3] if is_detector else model.predict_proba(batch)
        )
        assert_allclose(outputs[2][0, :3] if is_detector else outputs[1], expected, atol=2e-4)


def test_export_error_names_unsupported_transform(tmp_path):
    with pytest.raises(ValueError, match="MapImages"):
        export_onnx(
            make_pipeline(MapImages(np.invert), make_segmenter(max_epochs=1)).fit(X, Y),
            tmp_path / "m",
        )
