"""`sksegment.runtime` predicts from an ONNX file what the estimator predicts in float32."""

import base64
import json
import pickle
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from helpers import (
    make_block_images,
    make_fast_estimator,
    make_segmenter,
    run_python,
    save_image,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits
from sklearn.pipeline import make_pipeline
from torch import nn
from volume_files import save_niftis

from sksegment import TorchSegmenter, UNetSegmenter, export_onnx, predict_to_folder, runtime
from sksegment._targets.categories import attach_category_ids
from sksegment._utils.pipelines import split_pipeline
from sksegment.datasets import load_volume_folder, make_shapes, make_volumes
from sksegment.runtime._file import NETWORK_PREFIX, create_metadata
from sksegment.transforms import CenterCrop, EqualizeHistogram, RandomCrop, RandomFlip, Resize

X, Y = make_block_images(8)
SIDE = 40
MASK_PARAMS = {
    "tile_size": ["auto", 32, 64],
    "tta": [False, True, "mirror"],
    "threshold": [None, 0.3, 0.8],
    "min_size": [0, 12],
}
INSTANCE_PARAMS = {
    "tile_size": ["auto", 64],
    "min_area": ["auto", 0, 60],
    "score_threshold": [0.0, 0.5],
}
BOX_PARAMS = {
    "scale": ["auto", "image", "objects", 1.5],
    "score_threshold": ["auto", 0.03, 0.2],
    "max_detections": ["auto", 3],
}


def fit_shapes(name, *steps, target="masks", count=12, **params):
    params = {"max_epochs": 8, "precision": "float32"} | params
    model = make_pipeline(*steps, make_fast_estimator(name, **params))
    return model.fit(*make_shapes(count, SIDE, target=target, random_state=0))


def fit_pipeline():
    segmenter = make_segmenter(max_epochs=8, precision="float32", min_size=5, threshold=0.4)
    steps = EqualizeHistogram(), RandomFlip(), RandomCrop(24), Resize(32)
    return make_pipeline(*steps, segmenter).fit(X, 30 + 7 * Y)


def fit_detector():
    images, target = make_shapes(48, SIDE, target="boxes", random_state=0)
    names = attach_category_ids(np.array(["", "a", "b", "c"]), {"a": 7, "b": 3, "c": 90})
    target = [entry | {"labels": names[entry["labels"]]} for entry in target]
    return make_fast_estimator("BoxDetector", max_epochs=15, precision="float32").fit(
        images, target
    )


def fit_ensemble():
    member = UNetSegmenter(encoder="test_resnet", pretrained=False, tta=True)
    return fit_shapes("EnsembleSegmenter", estimator=make_pipeline(Resize(48), member))


#: How to fit each model, and the values of its prediction parameters.
CASES = {
    "pipeline": (fit_pipeline, MASK_PARAMS),
    "detector": (fit_detector, BOX_PARAMS),
    "segnet": (lambda: fit_shapes("SegNetSegmenter", intensity="image"), MASK_PARAMS),
    "automatic": (lambda: fit_shapes("AutoSegmenter"), MASK_PARAMS),
    "features": (lambda: fit_shapes("FeatureSegmenter", head="linear"), MASK_PARAMS),
    "ensemble": (fit_ensemble, MASK_PARAMS | {"tta": [True, "mirror"]}),
    "instances": (lambda: fit_shapes("InstanceSegmenter", target="instances"), INSTANCE_PARAMS),
    "regression": (lambda: fit_shapes("BoxDetector", target="box", network="regression"), {}),
    "classifier": (lambda: fit_shapes("CNNDigitClassifier", CenterCrop(33), target="labels"), {}),
}
parametrize_cases = pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=() if case == "pipeline" else pytest.mark.slow) for case in CASES],
)


@pytest.fixture(scope="module")
def get_exported(tmp_path_factory):
    """Return a function that fits and exports the model of a case once."""

    @cache
    def fit_and_export(case):
        model = CASES[case][0]()
        path = tmp_path_factory.mktemp(case) / "model.onnx"
        export_onnx(model, path)
        return pickle.dumps(model), path

    def get_copy(case):
        pickled, path = fit_and_export(case)
        return pickle.loads(pickled), path

    return get_copy


def make_test_images(rng):
    """Return images of the training size, of three times that, a mosaic, and a random size."""
    tiles = make_shapes(12, SIDE, random_state=int(rng.integers(1, 1000)))[0]
    row_count = rng.choice([1, 2, 3])
    mosaic = np.vstack([np.hstack(row) for row in np.split(tiles, row_count)])
    height, width = rng.integers(9, 120, 2)
    enlarged = tiles[2].repeat(3, axis=0).repeat(3, axis=1)
    return [tiles[0], tiles[1], enlarged, mosaic, np.tile(tiles[3], (3, 3, 1))[:height, :width]]


def assert_same_predictions(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype != object:
        assert_allclose(actual, expected, atol=0.1)
    elif isinstance(expected[0], dict):
        for actual_boxes, expected_boxes in zip(actual, expected):
            assert_array_equal(actual_boxes["labels"], expected_boxes["labels"])
            assert_allclose(actual_boxes["boxes"], expected_boxes["boxes"], atol=0.25)
            assert_allclose(actual_boxes["scores"], expected_boxes["scores"], atol=5e-3)
    else:
        for actual_mask, expected_mask in zip(actual, expected):
            assert actual_mask.dtype == expected_mask.dtype
            assert np.mean(actual_mask == expected_mask) >= 0.999


@pytest.mark.filterwarnings("ignore:An image of .* ambiguous scale")
@parametrize_cases
def test_predictions_match_estimator_for_random_sizes_and_parameters(get_exported, case):
    model, path = get_exported(case)
    loaded = runtime.load_model(path)
    estimator = split_pipeline(model)[1]
    assert_array_equal(loaded.classes_, estimator.classes_)
    rng = np.random.default_rng(0)
    for _ in range(5):  # the first round has the exported parameters
        images = make_test_images(rng)
        assert_same_predictions(loaded.predict(images), model.predict(images))
        params = {
            name: values[rng.integers(len(values))] for name, values in CASES[case][1].items()
        }
        estimator.set_params(**params)
        loaded.set_params(**params)
    for method in ("predict_proba", "predict_uncertainty"):
        assert hasattr(loaded, method) == hasattr(estimator, method)
    if hasattr(estimator, "predict_proba"):
        errors = np.abs(loaded.predict_proba(X) - model.predict_proba(X))
        assert np.quantile(errors, 0.999) < 2e-3


def test_segmenter_has_the_methods_of_its_estimator(get_exported):
    model, path = get_exported("pipeline")
    loaded = pickle.loads(pickle.dumps(runtime.load_model(path, device="cpu", n_threads=1)))
    assert loaded.label_schema_ == model[-1].label_schema_
    assert loaded.device_ == "cpu"
    assert_array_equal(list(loaded.predict_iter(iter(X))), model.predict(X))
    assert loaded.score(X, 30 + 7 * Y) == pytest.approx(model.score(X, 30 + 7 * Y), abs=1e-3)
    with pytest.raises(ValueError, match="band"):
        loaded.predict(X[..., :2])
    for params, message in [({"min_size": 1, "tta": 3}, "'tta'"), ({"loss": "dice"}, "'loss'")]:
        with pytest.raises(ValueError, match=message):
            loaded.set_params(**params)
    assert loaded.get_params()["min_size"] == 5
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        with pytest.raises(ValueError, match="onnxruntime-gpu"):
            runtime.load_model(path, device="cuda")


def test_output_directory_matches_estimator_and_depends_on_parameters(get_exported, tmp_path):
    model, path = get_exported("pipeline")
    for index in range(2):
        save_image(tmp_path / "images" / f"{index}.png", X[index])
    expected = predict_to_folder(model, tmp_path / "images", tmp_path / "expected")
    actual = runtime.load_model(path).predict_to_folder(tmp_path / "images", tmp_path / "actual")
    assert [file.read_bytes() for file in actual] == [file.read_bytes() for file in expected]
    save_image(tmp_path / "images" / "2.png", X[2])
    loaded = runtime.load_model(path).set_params(min_size=6)
    with pytest.raises(FileExistsError):
        loaded.predict_to_folder(tmp_path / "images", tmp_path / "actual")
    loaded.set_params(min_size=5)
    assert len(loaded.predict_to_folder(tmp_path / "images", tmp_path / "actual")) == 3


@pytest.mark.slow
def test_detector_tiles_and_chooses_scales_like_estimator(get_exported, tmp_path):
    model, path = get_exported("detector")
    loaded = runtime.load_model(path)
    images, target = make_shapes(36, SIDE, target="boxes", random_state=1)
    mosaic = np.vstack([np.hstack(row) for row in np.split(images, 6)])
    resized = [mosaic, images[0].repeat(3, axis=0).repeat(3, axis=1)]
    assert loaded.predict_scale(resized).tolist() == ["objects", "image"]
    # It exceeds one tile, and has more objects than the plain graph has rows.
    scene = np.tile(mosaic, (1, 6, 1))
    (actual,), (expected,) = loaded.predict([scene]), model.predict([scene])
    assert len(actual["boxes"]) == len(expected["boxes"]) > model.architecture_["most"]
    assert_allclose(np.sort(actual["boxes"], 0), np.sort(expected["boxes"], 0), atol=0.25)
    image_path = save_image(tmp_path / "images" / "0.png", images[0])
    coco_path, _ = loaded.predict_to_folder([image_path], tmp_path / "boxes")
    categories = json.loads(coco_path.read_text())["categories"]
    assert {entry["name"]: entry["id"] for entry in categories} == {"a": 7, "b": 3, "c": 90}
    target = [entry | {"labels": np.array(list(" abc"))[entry["labels"]]} for entry in target]
    assert loaded.score(images, target) == pytest.approx(model.score(images, target), abs=1e-3)


@pytest.mark.parametrize(
    "cases", [["pipeline"], pytest.param(list(CASES), marks=pytest.mark.slow)], ids=["one", "all"]
)
def test_runtime_imports_neither_torch_nor_scikit_learn(get_exported, tmp_path, cases):
    image_path = save_image(tmp_path / "images" / "0.png", np.tile(X[0], (3, 3, 1)))
    script = """if True:
        import sys
        from sksegment.runtime import load_model
        image_path, *model_paths = sys.argv[1:]
        for index, path in enumerate(model_paths):
            load_model(path).predict_to_folder([image_path], f"{image_path}.{index}")
        print(sorted({"torch", "timm", "sklearn", "onnx"} & sys.modules.keys()))
    """
    paths = [get_exported(case)[1] for case in cases]
    assert run_python("-c", script, image_path, *paths).strip() == "[]"


def test_plain_graph_has_documented_interface_and_one_copy_of_weights(get_exported):
    model, path = get_exported("pipeline")
    session = onnxruntime.InferenceSession(path)
    assert [entry.name for entry in session.get_inputs()] == ["images"]
    labels, _ = session.run(None, {"images": X})
    assert np.mean(labels == model.set_params(torchsegmenter__min_size=0).predict(X)) > 0.99
    assert json.loads(session.get_modelmeta().custom_metadata_map["omitted"]) == ["min_size"]
    content = path.read_bytes()
    onnx.checker.check_model(content)
    weights = max((tensor.raw_data for tensor in onnx.load(path).graph.initializer), key=len)
    assert content.count(weights) == 1
    assert not get_network(onnx.load(path)).graph.initializer


def get_metadata(proto):
    return {entry.key: entry.value for entry in proto.metadata_props}


def get_network(proto):
    return onnx.load_from_string(base64.b64decode(get_metadata(proto)["sksegment.network"]))


def list_weights(proto):
    return [tensor for tensor in proto.graph.initializer if tensor.name.startswith(NETWORK_PREFIX)]


def update_checksum(proto, settings=None, network=None):
    """Make the metadata consistent, as a program that writes such a file on purpose would."""
    metadata = create_metadata(
        settings or get_metadata(proto)["sksegment.settings"],
        (network or get_network(proto)).SerializeToString(),
        [tensor.SerializeToString() for tensor in list_weights(proto)],
    )
    onnx.helper.set_model_props(proto, metadata)


def change_weight(proto):
    tensor = list_weights(proto)[0]
    tensor.raw_data = bytes([tensor.raw_data[0] ^ 1]) + tensor.raw_data[1:]


def make_weight_external(proto):
    tensor = list_weights(proto)[0]
    onnx.external_data_helper.set_external_data(tensor, "weights.bin")
    update_checksum(proto)


def add_external_constant(proto):
    tensor = onnx.numpy_helper.from_array(np.zeros(4, np.float32))
    onnx.external_data_helper.set_external_data(tensor, "weights.bin")
    network = get_network(proto)
    network.graph.node.append(onnx.helper.make_node("Constant", [], ["extra"], value=tensor))
    update_checksum(proto, network=network)


def change_node(**changes):
    def edit_file(proto):
        network = get_network(proto)
        network.graph.node[0].MergeFrom(onnx.NodeProto(**changes))
        update_checksum(proto, network=network)

    return edit_file


def name_unlisted_type(proto):
    settings = get_metadata(proto)["sksegment.settings"]
    update_checksum(proto, settings.replace('"BandSchema"', '"ResultWriter"'))


def set_metadata(metadata):
    return lambda proto: onnx.helper.set_model_props(proto, metadata)


@pytest.mark.parametrize(
    ("edit_file", "message"),
    [
        (set_metadata({}), "no sksegment metadata"),
        (set_metadata({"classes": "[0, 1]"}), r"sksegment 0\.2\. Export the model again"),
        (set_metadata({"sksegment.format_version": "2"}), "version '2'.*Upgrade"),
        (set_metadata({"sksegment.format_version": "1"}), "checksum"),
        (change_weight, "checksum"),
        (make_weight_external, "another file"),
        (add_external_constant, "another file"),
        (change_node(domain="com.microsoft"), "only standard ONNX operators"),
        (change_node(op_type="Unknown"), "cannot load the network"),
        (name_unlisted_type, "ResultWriter"),
    ],
)
def test_invalid_file_raises_error_that_names_it(get_exported, tmp_path, edit_file, message):
    proto = onnx.load(get_exported("pipeline")[1])
    edit_file(proto)
    (tmp_path / "edited.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(ValueError, match=rf"edited\.onnx.*{message}"):
        runtime.load_model(tmp_path / "edited.onnx")


def test_damaged_file_raises_or_predicts_the_same(get_exported, tmp_path):
    path = get_exported("pipeline")[1]
    content = path.read_bytes()
    expected = runtime.load_model(path).predict(X[:1])
    damaged_path = tmp_path / "damaged.onnx"
    rng = np.random.default_rng(0)
    truncated = [content[:length] for length in rng.integers(len(content), size=20)]
    for damaged in [
        b"",
        b"not a model",
        save_image(tmp_path / "a.png", X[0]).read_bytes(),
        *truncated,
    ]:
        damaged_path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"damaged\.onnx is damaged, or is not an ONNX file"):
            runtime.load_model(damaged_path)
    for offset in rng.integers(len(content), size=60):
        damaged = bytearray(content)
        damaged[offset] ^= rng.integers(1, 256)
        damaged_path.write_bytes(damaged)
        try:
            loaded = runtime.load_model(damaged_path)
        except ValueError as error:
            assert "damaged.onnx" in str(error)
        else:  # the byte is in a part of the plain graph
            assert_array_equal(loaded.predict(X[:1]), expected)


@pytest.mark.slow
def test_measurements_match_estimator(get_exported):
    model, path = get_exported("instances")
    images, labels = make_shapes(4, SIDE, target="instances", random_state=1)
    loaded = runtime.load_model(path)
    expected = model[-1].measure(images)
    assert len(expected) >= 4
    actual = loaded.measure(images)
    pd.testing.assert_frame_equal(actual[["image", "id"]], expected[["image", "id"]])
    # A tie may give one pixel to another object, which changes the shape of both.
    actual_ids, expected_ids = loaded.predict(images), model[-1].predict(images)
    assert (actual_ids == expected_ids).mean() >= 0.999
    has_same_pixels = [
        np.array_equal(actual_ids[row.image] == row.id, expected_ids[row.image] == row.id)
        for row in expected.itertuples()
    ]
    assert has_same_pixels.count(False) <= 2
    pd.testing.assert_frame_equal(actual[has_same_pixels], expected[has_same_pixels], rtol=1e-3)
    assert loaded.score(images, labels) == pytest.approx(model.score(images, labels), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("network", ["3d", "slices"])
def test_volumes_are_reoriented_and_resampled_like_estimator(tmp_path, network):
    arrays, masks = make_volumes(4, (16, 20, 24), random_state=0)
    directories = save_niftis(tmp_path, arrays, masks, np.diag([-1, 1, 1, 1]), None)
    volumes, labels = load_volume_folder(*directories, return_X_y=True)
    params = {"encoder": "test_resnet", "pretrained": False, "precision": "float32"}
    model = make_fast_estimator(
        "VolumeSegmenter", network=network, spacing=1.5, intensity="image", max_epochs=8, **params
    ).fit(volumes, labels)
    export_onnx(model, tmp_path / "model.onnx")
    loaded = runtime.load_model(tmp_path / "model.onnx")
    metadata = get_metadata(onnx.load(tmp_path / "model.onnx"))
    assert (metadata["omitted"], metadata["spacing"]) == ('["spacing"]', "[1.5, 1.5, 1.5]")
    other_sizes = [np.tile(arrays[0], (3, 3, 3)), arrays[1][:5, :13]]
    for params in ({}, {"tile_size": 32, "min_size": 9}, {"tta": "mirror", "threshold": 0.4}):
        for inputs in (volumes[:2], other_sizes):
            actual = loaded.set_params(**params).predict(inputs)
            assert_same_predictions(actual, model.set_params(**params).predict(inputs))


@pytest.mark.slow
def test_classifier_takes_flat_rows_and_returns_string_labels(tmp_path):
    rows, digits = load_digits(return_X_y=True)
    labels = np.array(list("abcdefghij"), object)[digits]
    model = make_fast_estimator("CNNDigitClassifier").fit(rows[:300], labels[:300])
    export_onnx(model, tmp_path / "model.onnx")
    loaded = runtime.load_model(tmp_path / "model.onnx")
    assert_array_equal(loaded.predict(pd.DataFrame(rows[:50])), model.predict(rows[:50]))
    assert loaded.score(rows[:400], labels[:400]) == model.score(rows[:400], labels[:400])
    with pytest.raises(ValueError, match="64 values"):
        loaded.predict(rows[:, 1:])


class ConstantSizeModule(nn.Conv2d):
    def __init__(self, band_count, class_count):
        super().__init__(band_count, class_count, 1)

    def forward(self, images):
        return super().forward(images) + images.new_zeros(32, 32)


@pytest.mark.slow
def test_runtime_applies_steps_that_the_plain_graph_omits(tmp_path):
    images = X.astype(np.uint16) * 200
    segmenter = TorchSegmenter(ConstantSizeModule, max_epochs=4, patch_size=None, random_state=0)
    model = make_pipeline(EqualizeHistogram(), Resize(32), segmenter).fit(images, Y)
    with pytest.warns(UserWarning, match="cannot apply .*EqualizeHistogram"):
        export_onnx(model, tmp_path / "model.onnx")
    inputs = [images[0], np.tile(images[1], (2, 3, 1))]
    loaded = runtime.load_model(tmp_path / "model.onnx")
    assert_same_predictions(loaded.predict(inputs), model.predict(inputs))
