"""Choosing samples, ranking label errors and tuning thresholds for objects and volumes."""

import copy

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY_ENCODER, make_fast_estimator, make_segmenter, make_training_data
from scipy import ndimage
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from torchvision.ops import box_iou

from sksegment import AutoSegmenter, BoxDetector, EnsembleSegmenter, InstanceSegmenter
from sksegment.model_selection import choose_to_label, rank_label_errors, tune_threshold
from sksegment.plot import plot_images_to_label, plot_label_errors
from sksegment.transforms import RandomFlip

TINY_VIT = {"encoder": "test_vit", "pretrained": False}
SIDE = 10
BOX_COLUMNS = ["x1", "y1", "x2", "y2"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def make_squares(count, seed):
    """Return images with a square in three of their quadrants, and the boxes of those."""
    rng = np.random.default_rng(seed)
    X = rng.integers(20, 50, (count, 48, 48, 3)).astype(np.uint8)
    y = []
    for image in X:
        quadrants = rng.permutation([[0, 0], [0, 24], [24, 0], [24, 24]])[:3]
        corners = quadrants + rng.integers(2, 9, (3, 2))
        labels = rng.permutation(["red", "green", rng.choice(["red", "green"])])
        for (left, top), label in zip(corners, labels):
            image[top : top + SIDE, left : left + SIDE, int(label == "green")] += 180
        y.append({"boxes": np.hstack([corners, corners + SIDE]), "labels": labels})
    return X, y


def convert_target(model, y):
    """Return the boxes `y` in the form that `model` takes."""
    if isinstance(model, BoxDetector):
        return y
    entries = []
    for entry in y:
        image = np.zeros((48, 48), int)
        for instance_id, (x1, y1, x2, y2) in enumerate(entry["boxes"], 1):
            image[y1:y2, x1:x2] = instance_id
        entries.append({"instances": image, "labels": entry["labels"]})
    return entries


@pytest.fixture(scope="module", params=["boxes", pytest.param("instances", marks=pytest.mark.slow)])
def object_model(request):
    params = TINY_ENCODER | {"max_epochs": 40, "learning_rate": 0.01, "random_state": 0}
    if request.param == "boxes":
        model = BoxDetector(image_size=64, **params)
    else:
        model = InstanceSegmenter(width=16, patch_size=None, scale=1, **params)
    X, y = make_squares(16, seed=0)
    return model.fit(X, convert_target(model, y))


def plant_errors(y):
    """Corrupt the last object of images 1, 3, 5 and 7, and return the expected rows."""
    missing_box, missing_label = y[1]["boxes"][-1], y[1]["labels"][-1]
    y[1] = {key: values[:-1] for key, values in y[1].items()}
    occupied = {tuple(box[:2] // 24) for box in y[3]["boxes"]}
    (free,) = {(0, 0), (0, 1), (1, 0), (1, 1)} - occupied
    spurious_box = np.tile(24 * np.array(free) + 6, 2) + np.array([0, 0, SIDE, SIDE])
    y[3] = {"boxes": np.vstack([y[3]["boxes"], spurious_box]), "labels": [*y[3]["labels"], "red"]}
    y[5]["boxes"][-1] += [6, 0, 6, 0]
    true_label = y[7]["labels"][-1]
    wrong_label = "red" if true_label == "green" else "green"
    y[7]["labels"][-1] = wrong_label
    return {
        1: ("missing", None, missing_label, missing_box),
        3: ("spurious", "red", None, spurious_box),
        5: ("shifted", y[5]["labels"][-1], y[5]["labels"][-1], y[5]["boxes"][-1]),
        7: ("mislabelled", wrong_label, true_label, y[7]["boxes"][-1]),
    }


@pytest.mark.parametrize("seed", [1, 2])
def test_planted_object_errors_are_ranked_first_named_and_located(object_model, seed):
    X, y = make_squares(12, seed)
    expected = plant_errors(y)
    y = convert_target(object_model, y)
    table = rank_label_errors(FrozenEstimator(object_model), X, y, cv=2)
    assert set(table.index[:4]) == set(expected), table.to_string()
    assert table["score"].between(0, 1).all()
    for index, (*description, box) in expected.items():
        row = table.loc[index]
        actual = [
            None if pd.isna(value) else value for value in row[["error", "label", "predicted"]]
        ]
        assert actual == description, table.to_string()
        tolerance = 2 if description[0] == "missing" else 0
        np.testing.assert_allclose(row[BOX_COLUMNS].astype(float), box, atol=tolerance)
    axes = plot_label_errors(X, y, table.loc[[1, 3, 5, 7]])
    assert [ax.get_title() for ax in axes] == [
        f"Image 1\n{expected[1][2]} may be missing",
        "Image 3\nred may be spurious",
        f"Image 5\n{expected[5][1]} may be shifted",
        f"Image 7\n{expected[7][1]} may be {expected[7][2]}",
    ]
    assert axes[1].patches[-1].get_xy() == tuple(expected[3][3][:2])


def test_objects_in_crowds_and_unlabelled_regions_are_not_missing(object_model):
    X, y = make_squares(6, seed=3)
    y = convert_target(object_model, y)
    if isinstance(object_model, BoxDetector):
        y[0]["iscrowd"] = [False, False, True]
    else:
        y[0]["instances"][y[0]["instances"] == 3] = -1
    table = rank_label_errors(FrozenEstimator(object_model), X, y, cv=2)
    assert table.loc[0, "score"] < 0.4


@pytest.mark.parametrize("name", ["BoxDetector", "InstanceSegmenter"])
def test_untrained_pipelines_rank_every_image(name):
    X, y = make_training_data(name, count=4)
    pipeline = make_pipeline(RandomFlip(), make_fast_estimator(name, max_epochs=1))
    table = rank_label_errors(pipeline, X, y, cv=2)
    assert sorted(table.index) == [0, 1, 2, 3]
    assert table["score"].is_monotonic_decreasing
    assert len(plot_label_errors(X, y, table)) == 4


def compute_iou_matrix(true, predicted):
    if "instances" in true:
        ids = [np.arange(1, len(entry["labels"]) + 1) for entry in (true, predicted)]
        first = np.equal.outer(ids[0], true["instances"].ravel()).astype(float)
        second = np.equal.outer(ids[1], predicted["instances"].ravel()).astype(float)
        intersections = first @ second.T
        return intersections / (first.sum(1)[:, None] + second.sum(1) - intersections)
    return box_iou(torch.tensor(true["boxes"]), torch.tensor(predicted["boxes"])).numpy()


def measure_recall(y, predictions, by):
    if by == "image":
        return np.mean([len(predicted["labels"]) > 0 for predicted in predictions])
    is_detected = []
    for true, predicted in zip(y, predictions):
        has_same_label = np.asarray(true["labels"])[:, None] == predicted["labels"]
        is_detected += list(((compute_iou_matrix(true, predicted) >= 0.5) & has_same_label).any(1))
    return np.mean(is_detected)


@pytest.mark.parametrize("by", ["auto", "image"])
@pytest.mark.parametrize("recall", np.random.default_rng(0).uniform(0.1, 0.9, 3).round(2))
def test_the_score_threshold_is_the_highest_that_reaches_the_recall(object_model, by, recall):
    model = copy.copy(object_model)
    X, y = make_squares(8, seed=4)
    y = convert_target(model, y)
    threshold = tune_threshold(make_pipeline(RandomFlip(), model), X, y, recall=recall, by=by)
    assert model.score_threshold == threshold
    assert measure_recall(y, model.predict(X), by) >= recall
    model.set_params(score_threshold=min(1.0, threshold * 1.0003))
    assert measure_recall(y, model.predict(X), by) < recall


def test_an_unreachable_recall_leaves_the_model_unchanged(object_model):
    X, y = make_squares(2, seed=4)
    y[0]["labels"] = ["blue"] * 3
    y = convert_target(object_model, y)
    previous = object_model.score_threshold
    with pytest.raises(ValueError, match="at most 3 of 6 objects"):
        tune_threshold(object_model, X, y)
    with pytest.raises(ValueError, match="by='pixel' is for masks"):
        tune_threshold(object_model, X, y, by="pixel")
    assert object_model.score_threshold == previous


def test_images_with_objects_near_the_threshold_are_chosen(object_model):
    X, _ = make_squares(4, seed=5)
    X[[0, 1, 3]] = np.random.default_rng(0).integers(20, 50, (3, 48, 48, 3))
    scores = object_model.predict(X[2:3])[0]["scores"]
    model = copy.copy(object_model).set_params(score_threshold=float(np.median(scores)))
    assert choose_to_label(X, 1, make_pipeline(model), **TINY_VIT).tolist() == [2]


def make_cubes(count, seed):
    """Return volumes with two bright cubes, and their instance labels."""
    rng = np.random.default_rng(seed)
    L = np.zeros((count, 12, 16, 24), int)
    for labels in L:
        for instance_id in (1, 2):
            z, y, x = rng.integers(1, 5, 3) + np.array([0, 0, 12 * (instance_id - 1)])
            labels[z : z + 6, y : y + 6, x : x + 6] = instance_id
    return (rng.normal(0, 0.1, L.shape) + (L > 0)).astype(np.float32), L


def get_volume_box(mask):
    ((z, y, x),) = ndimage.find_objects(mask.astype(int))
    return [x.start, y.start, z.start, x.stop, y.stop, z.stop]


def test_distinct_volumes_are_chosen_and_drawn():
    X = np.repeat(make_cubes(1, seed=0)[0], 5, axis=0)
    X[3] = np.indices(X.shape[1:])[2] % 4
    selected = choose_to_label(X, 1, labelled=[0], spatial_axes=3, **TINY_VIT)
    assert selected.tolist() == [3]
    assert choose_to_label(X[..., None], 1, labelled=[0], **TINY_VIT).tolist() == [3]
    (ax,) = plot_images_to_label(X, selected, spatial_axes=3)
    assert ax.get_title() == "Volume 3"
    assert ax.images[0].get_array()[0, :4, 0].tolist() == [0, 85, 170, 255]


def test_an_unfitted_automatic_ensemble_ranks_volumes():
    X, L = make_cubes(4, seed=0)
    member = AutoSegmenter(method="fast", max_epochs=1, estimator_params={"width": 4})
    table = rank_label_errors(EnsembleSegmenter(member, cv=2), X, L > 0, cv=2)
    assert list(table) == ["score", "label", "predicted", "x1", "y1", "z1", "x2", "y2", "z2"]


def test_volume_masks_are_ranked_drawn_and_tuned():
    X, L = make_cubes(6, seed=0)
    Y = (L > 0).astype(int)
    model = make_fast_estimator("VolumeSegmenter", max_epochs=25, learning_rate=0.03).fit(X, Y)
    threshold = tune_threshold(model, X, Y, recall=0.8)
    assert threshold == pytest.approx(np.quantile(model.predict_proba(X)[Y > 0, 1], 0.2), abs=0.01)
    assert choose_to_label(X, 2, model, **TINY_VIT).shape == (2,)
    Y[L == 2] *= np.repeat(np.arange(6) != 4, 6**3)
    table = rank_label_errors(FrozenEstimator(model), X, Y, cv=2)
    assert table.index[0] == 4
    np.testing.assert_allclose(table.iloc[0, 3:].astype(int), get_volume_box(L[4] == 2), atol=1)
    (ax,) = plot_label_errors(X, Y, table, max_images=1)
    depth = (table.loc[4, "z1"] + table.loc[4, "z2"]) // 2
    assert ax.get_title() == f"Volume 4, slice {depth}\n0 may be 1"


@pytest.mark.slow
def test_volume_instances_are_ranked_drawn_and_tuned():
    X, L = make_cubes(6, seed=0)
    model = InstanceSegmenter(width=8, max_epochs=40, learning_rate=0.02, random_state=0)
    model.set_params(score_threshold=0.4, patch_size=16, batch_size=2).fit(X, L)
    tune_threshold(model, X, L, recall=0.5)
    assert sum(labels.max() for labels in model.predict(X)) == 6
    assert choose_to_label(X, 2, model, **TINY_VIT).shape == (2,)
    expected_box = get_volume_box(L[4] == 2)
    L[4][L[4] == 2] = 0
    table = rank_label_errors(FrozenEstimator(model), X, L, cv=2)
    assert (table.index[0], table["error"].iloc[0]) == (4, "missing")
    np.testing.assert_allclose(table.iloc[0, 4:].astype(int), expected_box, atol=1)
    (ax,) = plot_label_errors(X, L, table, max_images=1)
    assert ax.get_title().endswith("1 may be missing")


def make_overlapping_classes(count, seed):
    """Return noisy images whose bands 0 and 1 are bright in the overlapping classes 0 and 1."""
    rng = np.random.default_rng(seed)
    Y = np.zeros((count, 24, 24, 2), bool)
    for mask in Y:
        for channel in range(2):
            top, left = rng.integers(2, 10, 2)
            mask[top : top + 12, left : left + 12, channel] = True
    return (Y + rng.normal(0, [0.1, 0.3], Y.shape)).astype(np.float32), Y


@pytest.fixture(scope="module")
def multilabel_model():
    return make_segmenter(multilabel=True).fit(*make_overlapping_classes(8, seed=0))


@pytest.mark.parametrize("min_size", [0, 12])
def test_multilabel_thresholds_reach_the_recall_of_each_class(multilabel_model, min_size):
    model = copy.copy(multilabel_model).set_params(min_size=min_size)
    X, Y = make_overlapping_classes(4, seed=1)
    partial = Y.astype(np.int8)
    partial[0, ..., 1] = -1

    def measure_recalls():
        return (model.predict(X) & (partial == 1)).sum((0, 1, 2)) / (partial == 1).sum((0, 1, 2))

    thresholds = tune_threshold(model, X, partial, recall=0.6)
    assert model.threshold == thresholds
    assert (measure_recalls() >= 0.6).all()
    model.set_params(threshold=[min(1.0, value * 1.001) for value in thresholds])
    assert (measure_recalls() < 0.6).all()
    with pytest.raises(ValueError, match="no pixel of the classes 1"):
        tune_threshold(model, X[:1], partial[:1])


def test_multilabel_errors_name_their_class(multilabel_model):
    X, Y = make_overlapping_classes(8, seed=1)
    Y[2, ..., 1] = False
    Y[5, ..., 0] = True
    table = rank_label_errors(FrozenEstimator(multilabel_model), X, Y, cv=2)
    assert set(table.index[:2]) == {2, 5}
    assert [ax.get_title() for ax in plot_label_errors(X, Y, table.loc[[2, 5]])] == [
        "Image 2\n1 may be missing",
        "Image 5\n0 may be spurious",
    ]
    assert choose_to_label(X, 1, multilabel_model, **TINY_VIT).shape == (1,)
