"""Object counting, prediction at other image sizes, output files and ProposalDetector."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
from helpers import TINY_ENCODER, make_fast_estimator, save_image
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from torch import as_tensor
from torchvision.ops import box_iou

from sksegment import BoxDetector, ProposalDetector, load_model, save_model
from sksegment._targets.boxes import check_boxes
from sksegment._tasks.detection.threshold import choose_threshold
from sksegment.datasets import load_coco
from sksegment.metrics import average_precision_scorer, evaluate_detection
from sksegment.transforms import RandomFlip

SIDE = 64


def make_squares(count, seed):
    """Return images with at most one square per quadrant, in two indistinguishable classes."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 60, (count, SIDE, SIDE), np.uint8)
    y = []
    for image in X:
        quadrants = rng.permutation([[0, 0], [0, 1], [1, 0], [1, 1]])[: rng.integers(1, 5)]
        corners = 32 * quadrants + rng.integers(2, 12, quadrants.shape)
        boxes = np.hstack([corners, corners + rng.integers(14, 20, (len(corners), 1))])
        for x1, y1, x2, y2 in boxes:
            image[y1:y2, x1:x2] += 150
        y.append({"boxes": boxes, "labels": rng.choice(["=a", "b"], len(boxes))})
    return X, y


def make_mosaic(X, y, columns):
    shifts = [SIDE * np.tile(divmod(index, columns)[::-1], 2) for index in range(len(X))]
    boxes = np.vstack([entry["boxes"] + shift for entry, shift in zip(y, shifts)])
    return np.vstack([np.hstack(row) for row in X.reshape(-1, columns, SIDE, SIDE)]), boxes


def compute_f1(boxes, predicted):
    """Return the class-agnostic F1 score."""
    targets = [[{"boxes": xyxy, "labels": [0] * len(xyxy)}] for xyxy in (boxes, predicted["boxes"])]
    return evaluate_detection(*targets).summary["f1"]


X_TRAIN, Y_TRAIN = make_squares(24, seed=0)
X, Y = make_squares(30, seed=1)


@pytest.fixture(scope="module")
def fitted_model():
    model = BoxDetector(image_size=SIDE, max_epochs=20, random_state=0, **TINY_ENCODER)
    return model.fit(X_TRAIN, Y_TRAIN)


@pytest.fixture
def model(fitted_model):
    return copy.deepcopy(fitted_model)


def test_default_threshold_gives_one_box_per_object(model):
    predicted = model.predict(X)
    assert abs(evaluate_detection(Y, predicted).summary["count_error"]) < 0.05
    assert min(entry["scores"].min() for entry in predicted) >= model.score_threshold_

    def compute_max_iou(entries):
        tables = (as_tensor(entry["boxes"]) for entry in entries)
        return max(box_iou(boxes, boxes).triu(1).max() for boxes in tables)

    assert compute_max_iou(predicted) < 0.7
    assert compute_max_iou(model.set_params(score_threshold=0.05).predict(X)) > 0.7
    assert max(len(entry["boxes"]) for entry in model.set_params(max_detections=2).predict(X)) == 2


def test_mislabelled_image_does_not_lower_threshold():
    labels = copy.deepcopy(list(Y))
    labels[0]["boxes"] = np.vstack([Y[0]["boxes"], *[[0, 30, 4, 34]] * 5])
    labels[0]["labels"] = ["b"] * len(labels[0]["boxes"])
    predicted = [
        {
            "boxes": np.vstack([entry["boxes"], [28, 28, 36, 36]]),
            "labels": [*entry["labels"], "b"],
            "scores": [0.8] * len(entry["boxes"]) + [0.3 + index / 1000],
        }
        for index, entry in enumerate(Y)
    ]
    assert 0.33 < choose_threshold(check_boxes(labels), check_boxes(predicted)) < 0.8


def test_threshold_compensates_scattered_false_negatives():
    """Six of 50 images have a false negative, and each other one has a low-scoring extra box."""
    box = [0, 0, 4, 4]
    labels = [{"boxes": [box] * count, "labels": [0] * count} for count in [3] * 6 + [2] * 44]
    predicted = [{"boxes": [box] * 2, "labels": [0] * 2, "scores": [0.7, 0.7]}] * 6
    predicted += [
        {"boxes": [box] * 3, "labels": [0] * 3, "scores": [0.7, 0.7, 0.6 - index / 100]}
        for index in range(44)
    ]
    threshold = choose_threshold(check_boxes(labels), check_boxes(predicted))
    count = sum(score >= threshold for entry in predicted for score in entry["scores"])
    assert abs(count - 106) <= 1


def test_scorers_rank_all_boxes(model):
    expected = model.score(X, Y)
    model.set_params(score_threshold=0.99)
    search = GridSearchCV(model, {})
    search.best_estimator_ = make_pipeline(RandomFlip(), model)
    assert expected > 0.1
    assert average_precision_scorer(search, X, Y) == model.score(X, Y) == expected
    assert model.score_threshold == 0.99


def test_auto_scale_distinguishes_wider_view_from_higher_resolution(model):
    mosaic, boxes = make_mosaic(X, Y, 6)
    enlarged = X[0].repeat(5, axis=0).repeat(6, axis=1)
    scene, upscaled, crop = model.predict([mosaic, enlarged, X[0, :32, :32]])
    assert compute_f1(boxes, scene) > 0.95
    assert compute_f1(Y[0]["boxes"] * [6, 5, 6, 5], upscaled) == 1
    assert len(crop["boxes"]) == (Y[0]["boxes"].max(axis=1) < 32).sum()
    assert model.scale_ == "image"
    assert model.predict_scale([mosaic, enlarged, X[0]]).tolist() == ["objects", "image", "image"]
    assert compute_f1(boxes, model.set_params(scale="image").predict([mosaic])[0]) < 0.1
    doubled = mosaic.repeat(2, axis=0).repeat(2, axis=1)
    assert compute_f1(2 * boxes, model.set_params(scale=2).predict([doubled])[0]) > 0.95


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("columns", "indices"), [(10, [11, 36, 78]), (12, [14]), (4, [])])
def test_auto_scale_finds_objects_in_mostly_empty_mosaic(model, columns, indices):
    tiles = np.random.default_rng(0).integers(0, 60, (columns**2, SIDE, SIDE), np.uint8)
    targets = [{"boxes": np.empty((0, 4))} for _ in tiles]
    for index, image, target in zip(indices, X, Y):
        tiles[index] = image
        targets[index] = target
    mosaic, boxes = make_mosaic(tiles, targets, columns)
    (predicted,) = model.predict([mosaic])
    assert len(predicted["boxes"]) == len(boxes)
    if indices:
        assert compute_f1(boxes, predicted) == 1


@pytest.mark.parametrize("scale", [1, 1.3])
def test_tiled_prediction_matches_untiled_without_box_limit(model, monkeypatch, scale):
    mosaic, boxes = make_mosaic(*make_squares(64, seed=2), 8)
    rows = (np.arange(15 * scale, len(mosaic) * scale) / scale).astype(int)  # seams cross objects
    scene = mosaic[rows][:, rows]
    (untiled,) = model.set_params(scale=scale).predict([scene])
    monkeypatch.setattr("sksegment._prediction.detection.framing.TILE_PIXELS", 256 * 256)
    (tiled,) = model.predict([scene])
    assert len(untiled["boxes"]) > 140
    assert compute_f1(untiled["boxes"], tiled) > 0.99
    assert compute_f1((boxes - 15).clip(0) * scale, tiled) > 0.9


@pytest.mark.parametrize(("objects_grow", "rule"), [(True, "image"), (False, "objects")])
def test_scale_rule_is_inferred_from_training_sizes(objects_grow, rule):
    sides = range(40, 120, 10)
    images = [X[:4].reshape(128, 128)[:side, :side] for side in sides]
    y = [
        {"boxes": [[0, 0, *[side / 2 if objects_grow else 20] * 2]], "labels": [0]}
        for side in sides
    ]
    model = make_fast_estimator("BoxDetector", max_epochs=1).fit(images, y)
    assert model.scale_ == rule


def test_predict_iter_consumes_frames_lazily(model):
    frames = iter(X[:3])
    predictions = model.predict_iter(frames)
    assert_allclose(next(predictions)["boxes"], model.predict(X[:1])[0]["boxes"])
    assert len(list(frames)) == 2


def test_predict_to_folder_writes_coco_and_csv(model, tmp_path):
    for name, image in zip(["a.png", "sub/a.png", "blank.png"], [X[0], X[1], X[2] % 60]):
        save_image(tmp_path / "images" / name, image)
    coco, table = model.predict_to_folder(tmp_path / "images", tmp_path / "out")
    loaded = load_coco(coco, tmp_path / "images")
    expected = model.predict(loaded.data)
    for entry, expected_entry in zip(loaded.target, expected):
        assert_allclose(entry["boxes"], expected_entry["boxes"])
        assert_array_equal(entry["labels"], expected_entry["labels"])
    rows = pd.read_csv(table)
    assert rows["file"].value_counts()["sub/a.png"] == len(Y[1]["boxes"])
    assert set(rows["label"]) <= {"'=a", "b"}
    model.predict_to_folder(tmp_path / "images", tmp_path / "out", overwrite=True)
    coco.write_text("{}")
    with pytest.raises(FileExistsError, match="did not write"):
        model.predict_to_folder(tmp_path / "images", tmp_path / "out", overwrite=True)


def test_georeferenced_images_get_geojson(model, tmp_path):
    rasterio = pytest.importorskip("rasterio")
    georeference = {"crs": "EPSG:4326", "transform": rasterio.Affine(0.01, 0, 8, 0, -0.01, 50)}
    with rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", SIDE, SIDE, 1, dtype="uint8", **georeference
    ) as raster:
        raster.write(X[:1])
    path = model.predict_to_folder([tmp_path / "a.tif"], tmp_path / "out")[-1]
    feature = json.loads(path.read_text())["features"][0]
    ring = np.array(feature["geometry"]["coordinates"]).reshape(-1, 2)
    x1, _, _, y2 = model.predict(X[:1])[0]["boxes"][0]
    assert_allclose(ring.min(axis=0), [8 + x1 / 100, 50 - y2 / 100], atol=1e-5)


@pytest.mark.parametrize(
    "params",
    [
        {"proposals": "sliding_window", "features": "hog"},
        {"proposals": "selective_search", **TINY_ENCODER},
    ],
)
@pytest.mark.slow
def test_proposal_detector_finds_squares_and_reloads(tmp_path, params):
    y = [{"boxes": entry["boxes"], "labels": [7] * len(entry["boxes"])} for entry in Y]
    model = ProposalDetector(image_size=96, random_state=0, **params)
    model = make_pipeline(RandomFlip(), model).fit(X[:12], y[:12])
    predicted = model.predict(X[12:18])
    summary = evaluate_detection(y[12:18], predicted).summary
    assert summary["f1"] > 0.8
    assert summary["box_iou"] > 0.7
    save_model(model, tmp_path / "model")
    (reloaded,) = load_model(tmp_path / "model").predict(X[12:13])
    assert_allclose(reloaded["boxes"], predicted[0]["boxes"], atol=1e-3)


def test_proposal_detector_accepts_custom_proposer_and_classifier():
    def propose_boxes(image):
        corners = np.argwhere(np.ones((12, 12))) * 4
        return np.hstack([corners, corners + 17])

    model = ProposalDetector(
        propose_boxes, "hog", KNeighborsClassifier(3), image_size=SIDE, max_epochs=1
    )
    with pytest.raises(ValueError, match="class_weight=None"):
        model.fit(X[:5], Y[:5])
    model.set_params(class_weight=None).fit(X[:5], Y[:5])
    assert compute_f1(Y[6]["boxes"], model.predict(X[6:7])[0]) > 0.6
    empty_predictions = model.set_params(proposals=lambda image: []).predict(X[:2])
    assert empty_predictions[0]["boxes"].shape == (0, 4)
