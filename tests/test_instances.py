"""InstanceSegmenter, and the grouping of pixels."""

import copy
import tracemalloc

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import have_equal_weights, make_fast_estimator, run_python, save_image
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage.draw import ellipse
from skimage.measure import regionprops
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from sksegment import export_onnx, load_model, predict_to_folder, save_model
from sksegment._inference.groups import InMemoryGroup
from sksegment._inference.tiling import Tile
from sksegment._postprocessing.grouping import GroupingConfig, activate_field
from sksegment._postprocessing.instances import MaskedBoxes, MaskedBoxPostprocessor
from sksegment._targets.instances import resolve_instance_labels
from sksegment._tasks.instance.flow_field import (
    FlowFieldTargets,
    compute_flow_field,
    compute_flow_field_loss,
)
from sksegment._tasks.instance.statistics import ObjectStatistics
from sksegment.datasets import load_coco, load_instance_folder
from sksegment.instances import group_pixels
from sksegment.metrics import instance_score, instance_scorer
from sksegment.transforms import RandomFlip, Resize


def make_cells(count, size=32, radius=6, seed=0):
    """Return touching discs that darken towards their borders. Odd ids are red, even ones green."""
    rng = np.random.default_rng(seed)
    coordinates = np.mgrid[:size, :size].transpose(1, 2, 0)
    grid = np.mgrid[radius : size : 1.8 * radius, radius : size : 1.8 * radius].reshape(2, -1).T
    images = []
    label_images = []
    for _ in range(count):
        centres = rng.permutation(grid)[: 1 + len(grid) // 2]
        centres += rng.uniform(-0.2, 0.2, centres.shape) * radius
        distances = np.linalg.norm(coordinates[:, :, None] - centres, axis=3) / radius
        min_distances = distances.min(axis=2, keepdims=True)
        ids = (distances.argmin(axis=2) + 1) * (min_distances[..., 0] < 1)
        colors = np.array([[80, 220, 80], [220, 80, 80]])[ids % 2]
        images.append(
            colors * (1 - 0.6 * min_distances**2) * (min_distances < 1)
            + rng.uniform(10, 30, colors.shape)
        )
        label_images.append(ids)
    return np.uint8(images), np.array(label_images)


def add_class_labels(L, names=("red", "green")):
    return [{"instances": image, "labels": np.resize(names, image.max())} for image in L]


def make_segmenter(**params):
    return make_fast_estimator("InstanceSegmenter", **{"max_epochs": 1} | params)


X, L = make_cells(16)
X_NEW, L_NEW = make_cells(4, seed=1)


@pytest.fixture(scope="module")
def model():
    params = {"max_epochs": 50, "width": 32, "score_threshold": 0.5, "learning_rate": 0.01}
    return make_segmenter(**params).fit(X, add_class_labels(L))


def make_field(image):
    vectors, _, _ = compute_flow_field(torch.tensor(image[None]).long(), image.max() + 1)
    return np.dstack([image > 0, *vectors[0]])


def test_round_long_bent_and_nested_objects_are_grouped_from_their_field():
    rows, columns = np.mgrid[-30:30, -30:170]
    distance = np.hypot(rows, columns)
    image = np.digitize(distance, [8, 16, 26], right=True) + 1  # a disc within two rings
    image[(image == 4) | ((image == 3) & (columns > 12))] = 0  # the outer one is a C
    image[10:16, 60:] = 4
    image[16:22, 60:] = 5
    image[30:55, 60:66] = image[49:55, 60:150] = 6
    assert instance_score(image, group_pixels(make_field(image), min_area=10)) == 1


@pytest.mark.parametrize("seed", range(3))
def test_random_cells_are_grouped_from_their_field(seed):
    (image,) = make_cells(1, size=66, seed=seed)[1]
    assert instance_score(image, group_pixels(make_field(image), resolution=1)) == 1


def test_grouping_memory_is_proportional_to_area():
    field = np.tile(make_field(np.pad(np.ones((6, 6), int), 2)), (60, 60, 1))
    tracemalloc.start()
    predicted = group_pixels(field)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(predicted["scores"]) == 3600
    assert peak < 60 * 600 * 600


def test_group_pixels_does_not_import_torch():
    code = (
        "import sys; from sksegment.instances import group_pixels; "
        "group_pixels([[[1, 0, 0]]]); assert 'torch' not in sys.modules"
    )
    run_python("-c", code)


@pytest.mark.parametrize("n_channels", [3, 5])
def test_field_activation_is_equal_for_numpy_and_torch(n_channels):
    logits = np.random.default_rng(0).normal(size=(2, n_channels, 4, 4)).astype(np.float32)
    assert_allclose(activate_field(logits), activate_field(torch.tensor(logits)), rtol=1e-6)


def test_masks_are_pasted_by_decreasing_score_without_duplicates():
    postprocessor = MaskedBoxPostprocessor(
        classes=np.array(["green", "red"]),
        target_form="instances",
        grouping=GroupingConfig(resolution=1, min_area=1, score_threshold=0.5),
        training_zoom=1,
        is_min_area_automatic=False,
        scale=1,
        grid=(1, 1),
        bytes_per_pixel=1,
        tile_size="auto",
    )
    # An overlapped object, the best one, its duplicate, and one below the threshold.
    boxes = np.float32([[[4, 2, 12, 6], [0, 0, 6, 8], [0, 0, 7, 8], [12, 6, 16, 10]]])
    scores = np.float32([[0.7, 0.9, 0.8, 0.4]])
    masks = np.ones((1, 4, 1, 28, 28), np.float32)
    masks[0, 0, 0, 14:] = 0
    group = InMemoryGroup(range(1), (20, 16), None, np.zeros((1, 10, 16, 1)))
    merger = postprocessor.create_merger(group, None)
    output = MaskedBoxes(np.array([[0, 1, 1, 0]]), boxes, scores, masks)
    merger.add_tile(Tile.from_size(group.size), output)
    (objects,) = merger.finish()
    expected = np.zeros((20, 16), int)
    expected[4:8, 4:12] = 2
    expected[:16, :6] = 1
    assert_array_equal(objects.image, expected)
    assert objects.labels.tolist() == ["red", "green"]


def test_touching_objects_are_separated_and_classified(model):
    predicted = model.predict(X_NEW)
    assert instance_score(add_class_labels(L_NEW), predicted, iou_threshold=0.5) > 0.85
    components = [ndimage.label(image)[0] for image in L_NEW]
    assert instance_score(L_NEW, components, iou_threshold=0.5) < 0.5
    for entry in predicted:
        assert_array_equal(np.unique(entry["instances"]), np.arange(len(entry["labels"]) + 1))
        assert ((entry["scores"] >= 0.5) & (entry["scores"] <= 1)).all()


def test_tiling_neither_splits_nor_duplicates_objects(model):
    large_images = np.tile(make_cells(1, size=64, seed=2)[0], (1, 1, 6, 1))
    tiled = copy.copy(model).set_params(tile_size=32).predict(large_images)
    assert len(tiled[0]["labels"]) > 80
    assert instance_score(model.predict(large_images), tiled, iou_threshold=0.8) > 0.98


def test_nodata_pixels_contain_no_objects(model):
    images = X_NEW.astype(np.float32)
    images[:, :16] = np.nan
    predicted = np.stack([entry["instances"] for entry in model.predict(images)])
    assert predicted[:, 16:].any()
    assert not predicted[:, :16].any()


def test_measure_matches_region_properties(model):
    images = [X_NEW[0], np.full((20, 40, 3), 20, np.uint8), X_NEW[1]]
    table = model.measure(images)
    assert set(table["image"]) == {0, 2}
    entry = model.predict(images)[2]
    rows = table[table["image"] == 2]
    assert rows["class"].tolist() == entry["labels"].tolist()
    for row, region in zip(rows.itertuples(), regionprops(entry["instances"]), strict=True):
        mask = entry["instances"] == row.id
        assert (row.y1, row.x1, row.y2, row.x2) == region.bbox
        assert row.area == mask.sum()
        assert_allclose([row.centroid_y, row.centroid_x], np.argwhere(mask).mean(axis=0))
        assert row.mean_intensity_1 == pytest.approx(images[2][mask, 1].mean())
    assert list(model.measure(images[1:2])) == list(table)


def test_written_results_load_as_the_predictions(model, tmp_path):
    for index, image in enumerate(X_NEW):
        save_image(tmp_path / f"in/plate/{index}.png", image)
    paths = predict_to_folder(model, tmp_path / "in", tmp_path / "out")
    assert paths[1] == tmp_path / "out/plate/1.png"
    predicted = model.predict(X_NEW)
    assert instance_score(predicted, load_instance_folder(tmp_path / "in", paths).target) == 1
    coco = load_coco(tmp_path / "out/objects.json", tmp_path / "in", target="instances")
    assert instance_score(predicted, coco.target) == 1
    assert coco.target[0]["labels"].tolist() == predicted[0]["labels"].tolist()
    table = pd.read_csv(tmp_path / "out/objects.csv")
    assert table["image"][0] == "plate/0.png"
    assert_array_equal(table["area"], model.measure(X_NEW)["area"])

    with pytest.raises(FileExistsError):
        predict_to_folder(model, tmp_path / "in", tmp_path / "out")
    predict_to_folder(model, tmp_path / "in", tmp_path / "out", overwrite=True)
    (tmp_path / "out/objects.csv").write_text("user content")
    with pytest.raises(FileExistsError, match=r"objects\.csv"):
        predict_to_folder(model, tmp_path / "in", tmp_path / "out", overwrite=True)


def test_written_objects_keep_the_georeference(model, tmp_path):
    rasterio = pytest.importorskip("rasterio")
    pyogrio = pytest.importorskip("pyogrio")
    georeference = {"crs": "EPSG:4326", "transform": rasterio.Affine(0.001, 0, 10, 0, -0.001, 50)}
    with rasterio.open(
        tmp_path / "a.tif", "w", "GTiff", 32, 32, 3, dtype="uint8", **georeference
    ) as file:
        file.write(X_NEW[0].transpose(2, 0, 1))
    (path,) = model.predict_to_folder([tmp_path / "a.tif"], tmp_path / "out")
    with rasterio.open(path) as file:
        assert file.transform == georeference["transform"]
        assert_array_equal(file.read(1), model.predict(X_NEW[:1])[0]["instances"])
    table = model.measure(X_NEW[:1])
    _, bounds = pyogrio.read_bounds(path.with_suffix(".geojson"))
    assert_allclose(bounds[0], 10 + 0.001 * table["x1"])


def test_saved_model_predicts_identically(model, tmp_path):
    save_model(model, tmp_path / "model")
    pd.testing.assert_frame_equal(load_model(tmp_path / "model").measure(X), model.measure(X))


@pytest.mark.slow
def test_exported_field_groups_into_the_predicted_objects(model, tmp_path):
    scaled = copy.copy(model).set_params(warm_start=True, scale=0.8, max_epochs=1)
    scaled.set_params(learning_rate=1e-4).fit(X, add_class_labels(L))
    export_onnx(scaled, tmp_path / "model.onnx")
    images = make_cells(2, size=50, seed=3)[0][:, :45]
    (fields,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images})
    for field, entry in zip(fields, scaled.predict(images), strict=True):
        predicted = group_pixels(field, **scaled.grouping_)
        assert len(predicted["labels"]) > 3
        assert instance_score(entry["instances"], predicted, iou_threshold=0.95) == 1
        assert_array_equal(scaled.classes_[predicted["labels"]], entry["labels"])


def test_warm_start_adds_a_class_and_keeps_the_others(model):
    extended = copy.copy(model).set_params(warm_start=True, max_epochs=1, learning_rate=1e-5)
    extended.fit(X, add_class_labels(L, ("red", "blue")))
    assert extended.classes_.tolist() == ["blue", "green", "red"]
    assert extended.score(X_NEW, add_class_labels(L_NEW)) > 0.8 * model.score(
        X_NEW, add_class_labels(L_NEW)
    )


def test_target_form_sets_prediction_form_and_not_weights():
    masks = [
        {"masks": torch.tensor(np.equal.outer(np.arange(1, 6), x)), "labels": [1] * 5} for x in L
    ]
    from_images, from_other_ids, from_masks = (
        make_segmenter().fit(X, y) for y in (L, list(L * 255), masks)
    )
    assert have_equal_weights(from_images, from_other_ids)
    assert have_equal_weights(from_images, from_masks)
    predicted = from_images.predict(X)
    assert predicted.shape == L.shape
    entry = from_masks.predict(X)[0]
    assert_array_equal(
        entry["masks"], np.equal.outer(np.arange(1, predicted[0].max() + 1), predicted[0])
    )


def test_unlabelled_pixels_have_zero_gradient():
    ids = torch.tensor(np.where(L > 3, -1, L))
    logits = torch.full((len(L), 5, 32, 32), 0.3, requires_grad=True)
    targets = FlowFieldTargets(ids, 1, torch.tensor([0, 0, 1, 0]), torch.ones(2))
    compute_flow_field_loss(logits, targets, median_area=100).backward()
    assert_array_equal(logits.grad.any(1), ids >= 0)


@pytest.mark.parametrize(("radius", "scale"), [(3, 2), (10, 1), (35, 0.5)])
def test_auto_scale_depends_on_object_size(radius, scale):
    images, y = make_cells(2, size=4 * radius, radius=radius)
    fitted = make_segmenter().fit(images, y)
    assert fitted.architecture_["scale"] == scale
    assert fitted.predict(images).shape == y.shape


@pytest.mark.parametrize(
    ("angles", "names", "is_isotropic"),
    [
        (np.arange(0, 180, 2.5), ["rod"], True),
        (np.arange(0, 36, 0.5), ["rod"], False),
        (np.tile([0, 90], 36), ["rod"], False),
        (np.arange(0, 180, 2.5), ["rising"] * 36 + ["falling"] * 36, False),
        (np.arange(0, 180, 30), ["rod"], False),
    ],
)
def test_rotation_requires_all_orientations_in_every_class(angles, names, is_isotropic):
    image = np.zeros((20, 20 * len(angles)), int)
    for index, angle in enumerate(np.radians(angles)):
        image[ellipse(10, 10 + 20 * index, 3, 8, rotation=angle)] = index + 1
    instances = resolve_instance_labels(add_class_labels([image], names))
    statistics = ObjectStatistics.from_instances(instances, [0], np.ones((1, 2)))
    assert statistics.is_isotropic == is_isotropic


def test_fit_accepts_mixed_sizes_brightness_and_bands():
    images = [X[0], X[1, :20, :, 0] // 8, X[2].astype(np.uint16) * 16, X[3, ..., 1] / 255]
    fitted = make_segmenter().fit(images, [L[0], L[1, :20], L[2], L[3]])
    assert [item.shape for item in fitted.predict(images)] == [x.shape[:2] for x in images]
    assert_array_equal(*fitted.predict([X[0], X[0] * 4.0]))


def test_grid_search_over_pipeline_with_early_stopping():
    pipeline = make_pipeline(Resize(24), RandomFlip(), make_segmenter(early_stopping=True))
    grid = {"instancesegmenter__min_area": [0, 2000]}
    search = GridSearchCV(pipeline, grid, scoring=instance_scorer, cv=2, error_score="raise")
    search.fit(X[:8], add_class_labels(L[:8]))
    assert search.cv_results_["mean_test_score"][1] == 0
    assert search.predict(X[:1])[0]["instances"].shape == (32, 32)


def test_interrupted_fit_resumes_exactly(tmp_path):
    def raise_interrupt(estimator):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_segmenter(max_epochs=2, checkpoint_dir=tmp_path, callbacks=raise_interrupt).fit(X, L)
    resumed = make_segmenter(max_epochs=2, checkpoint_dir=tmp_path).fit(X, L)
    assert have_equal_weights(resumed, make_segmenter(max_epochs=2).fit(X, L))


def test_mask_rcnn_predicts_in_tiles_and_after_saving(tmp_path):
    y = add_class_labels([L[0], L[1], 0 * L[2]])
    fitted = make_segmenter(network="mask_rcnn", batch_size=2, width=4, min_area=0).fit(X[:3], y)
    fitted.module_.model.roi_heads.mask_predictor[-1].bias.data.fill_(9)
    save_model(fitted.set_params(tile_size=32), tmp_path / "model")
    wide_images = np.hstack(X[:2])[None]
    table = load_model(tmp_path / "model").measure(wide_images)
    pd.testing.assert_frame_equal(table, fitted.measure(wide_images))
    assert table["score"].is_monotonic_decreasing
    assert table["x2"].max() > 32
    with pytest.raises(ValueError, match="dense"):
        export_onnx(fitted, tmp_path / "model.onnx")
