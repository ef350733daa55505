"""How the command resolves a task, stores its label options, and what ``evaluate`` reports."""

import json
import re
import shlex
import zipfile

import numpy as np
import pytest
from helpers import make_block_images, make_fast_estimator, save_image, save_image_mask_pairs
from numpy.testing import assert_array_equal
from sklearn.pipeline import make_pipeline

from sksegment import load_model, save_model
from sksegment._base.estimator import BaseImageEstimator
from sksegment._cli import main
from sksegment.datasets import load_scene, load_volume_folder, make_volumes
from sksegment.model_selection import split_scene
from sksegment.transforms import Resize

X, Y = make_block_images(6)
FAST_OPTIONS = "-p max_epochs=1 -p pretrained=false -p encoder=test_resnet -p verbose=false"
CROPS = {"maize": (2, 4, 14, 12), "rice": (14, 4, 22, 20), "wheat": (24, 24, 40, 30)}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_command(capsys):
    def run(line, expected_status=0):
        status = main(shlex.split(line))
        captured = capsys.readouterr()
        assert status == expected_status, captured.err
        return captured.err if status else captured.out

    return run


@pytest.fixture
def capture_fit(monkeypatch):
    """Return a function that gives the estimator and the target that ``train`` would fit."""

    def run(arguments):
        calls = []

        def record_fit(estimator, X, y):
            calls.append((estimator, y))
            raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(BaseImageEstimator, "fit", record_fit)
            assert main(shlex.split(f"--traceback train {arguments} -o unused")) == 130
        return calls[0]

    return run


def make_instance_labels(object_counts, first_ids=None):
    labels = np.zeros((len(object_counts), 40, 40), np.int32)
    for index, count in enumerate(object_counts):
        cells = np.random.default_rng(index).permutation(25)[:count]
        for instance_id, cell in enumerate(cells, first_ids[index] if first_ids else 1):
            row, column = 8 * (cell // 5), 8 * (cell % 5)
            labels[index, row + 1 : row + 6, column + 1 : column + 6] = instance_id
    return np.uint8(200) * (labels > 0), labels


def write_scene(path="scene.tif", pixels=X[0, ..., 0]):
    rasterio = pytest.importorskip("rasterio")
    grid = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 5e6)}
    with rasterio.open(path, "w", "GTiff", 32, 32, 1, dtype="uint8", **grid) as file:
        file.write(pixels, 1)


def write_polygons(path, boxes=CROPS, layer=None):
    """Write the (x1, y1, x2, y2) pixel `boxes` of `write_scene`, with their names as "crop"."""
    pyogrio, shapely = pytest.importorskip("pyogrio"), pytest.importorskip("shapely")
    corners = np.array(list(boxes.values())) * [10, -10, 10, -10] + [5e5, 5e6, 5e5, 5e6]
    geometries = shapely.to_wkb(shapely.box(*corners.T))
    options = {"layer": layer, "geometry_type": "Polygon", "crs": "EPSG:32633"}
    pyogrio.raw.write(path, geometries, [np.array(list(boxes), object)], ["crop"], **options)


def draw_crops(values, background):
    mask = np.full((32, 32), background)
    for value, (x1, y1, x2, y2) in zip(values, CROPS.values()):
        mask[y1:y2, x1:x2] = value
    return mask


def parse_score(output, name):
    return float(re.search(rf"^{name}: (.*)$", output, re.MULTILINE)[1])


def test_evaluate_uses_the_stored_label_options(run_command):
    write_scene()
    write_polygons("labels.gpkg", {"road": (0, 0, 32, 2)}, "roads")
    write_polygons("labels.gpkg", layer="fields")
    write_polygons("subset.fgb", {"rice": CROPS["rice"]})
    assert "--layer" in run_command("train scene.tif labels.gpkg -o model", 1)
    options = "--field crop --layer fields"
    run_command(f"train scene.tif labels.gpkg {options} -o model {FAST_OPTIONS}")
    assert f"--task scene {options}" in run_command("info model")
    predicted = load_model("model").predict([X[0, ..., 0]])[0]
    for labels, values in [("labels.gpkg", [0, 1, 2]), ("subset.fgb", [-1, 1, -1])]:
        output = run_command(f"evaluate model scene.tif {labels} -o report --overwrite")
        true = draw_crops(values, -1)
        expected = (predicted == true)[true >= 0].mean()
        assert parse_score(output, "global_accuracy") == pytest.approx(expected, abs=1e-3)
        assert "trained on 1 of these 1" in output
    error = run_command("evaluate model scene.tif labels.gpkg --layer roads -o other", 1)
    assert "['road']" in error


def test_evaluate_asks_for_the_field_of_a_model_fitted_on_blocks(run_command):
    write_scene()
    write_polygons("fields.gpkg")
    scene = load_scene("scene.tif", "fields.gpkg", field="crop")
    images, masks, _ = split_scene(scene.data, scene.target, 16)
    save_model(make_fast_estimator("SegNetSegmenter").fit(images, masks), "model")
    assert "--field" in run_command("evaluate model scene.tif fields.gpkg -o report", 1)
    output = run_command("evaluate model scene.tif fields.gpkg --field crop -o report")
    assert "trained on 1 of these 1" in output


@pytest.mark.parametrize("estimator", ["FeatureSegmenter", "UNetSegmenter"])
def test_strokes_have_no_unpainted_class_with_any_estimator(tmp_path, run_command, estimator):
    save_image_mask_pairs(tmp_path, X[:2], Y[:2])
    options = f"--task strokes --estimator {estimator} {FAST_OPTIONS}"
    run_command(f"train images masks {options} -o model")
    model = load_model("model")
    assert model.classes_.tolist() == [1, 2]
    assert model.label_options_ == {"task": "strokes", "ignore_index": 0}


def test_strokes_on_255_keep_class_0(tmp_path, capture_fit):
    strokes = np.full_like(Y, 255)
    strokes[:, ::3] = Y[:, ::3]
    save_image_mask_pairs(tmp_path, X, strokes)
    estimator, y = capture_fit("images masks --task strokes")
    assert estimator.ignore_index != 0
    assert_array_equal(y, strokes.view(np.int8))


@pytest.mark.parametrize(
    ("object_counts", "first_ids"),
    [([7, 9, 11, 12, 14], None), ([20, 20], [70_000, 80_000]), ([9], None), ([1, 3, 2], None)],
)
def test_few_label_images_ask_for_the_task(
    tmp_path, run_command, capture_fit, object_counts, first_ids
):
    images, labels = make_instance_labels(object_counts, first_ids)
    save_image_mask_pairs(tmp_path, images, labels, ".tif")
    assert "--task instances" in run_command("train images masks -o model", 1)
    estimator, y = capture_fit("images masks --task instances")
    assert type(estimator).__name__ == "InstanceSegmenter"
    assert_array_equal(y, labels)


def test_task_masks_overrides_the_detection_of_instance_ids(tmp_path, run_command):
    save_image_mask_pairs(tmp_path, *make_instance_labels([16, 18]), ".tif")
    options = f"--task masks --estimator UNetSegmenter {FAST_OPTIONS}"
    assert "task is masks, because" in run_command(f"train images masks {options} -o model")
    assert load_model("model").classes_.tolist() == list(range(19))


def test_unknown_directory_names_give_the_right_command(run_command, capture_fit):
    for name, arrays in [("bilder", X), ("masken", Y)]:
        for index, array in enumerate(arrays):
            save_image(f"data/{name}/{index}.png", array)
    error = run_command("train data -o model", 1)
    assert_array_equal(capture_fit(re.search(r"sksegment train (.*) -o", error)[1])[1], Y)


def test_classes_named_like_masks_are_classified(capture_fit):
    for index, image in enumerate(X):
        save_image(f"data/{['mask', 'no_mask'][index // 3]}/{index % 3}.png", image)
    assert capture_fit("data")[1].tolist() == ["mask"] * 3 + ["no_mask"] * 3


@pytest.mark.parametrize("arguments", ["data.yaml", ".", "images labels"])
def test_yolo_rows_decide_the_task(tmp_path, run_command, capture_fit, arguments):
    save_image("images/a.png", X[0])
    (tmp_path / "labels").mkdir()
    (tmp_path / "data.yaml").write_text("train: images\nnames: [part]\n")
    for values, expected in [
        (".5 .5 .2 .2", "BoxDetector"),
        (".1 .1 .6 .1 .6 .6 .1 .6", "BoxDetector"),
        (".1 .1 .6 .1 .8 .4 .6 .6 .1 .6", "InstanceSegmenter"),
        (".1 .4 .5 .1 .9 .5 .5 .8", None),
    ]:
        (tmp_path / "labels/a.txt").write_text(f"0 {values}\n")
        if expected is None:
            assert "--task instances" in run_command(f"train {arguments} -o model", 1)
        else:
            assert type(capture_fit(arguments)[0]).__name__ == expected


def test_label_options_apply_to_annotations_or_are_rejected(tmp_path, run_command, capture_fit):
    save_image("images/a.png", X[0])
    shapes = [
        {"label": name, "shape_type": "rectangle", "points": [box[:2], box[2:]]}
        for name, box in list(CROPS.items())[:2]
    ]
    (tmp_path / "a.json").write_text(json.dumps({"shapes": shapes, "imagePath": "images/a.png"}))
    assert np.unique(capture_fit("images a.json --task strokes")[1][0]).tolist() == [-1, 1, 2]
    assert "--field x does not apply" in run_command("train images a.json --field x -o model", 1)


def test_scene_formats_of_the_loader_are_accepted(tmp_path, capture_fit):
    shutil = pytest.importorskip("rasterio.shutil")
    expected = draw_crops([1, 1, 1], 0)
    write_scene("scene.gtif")
    write_scene("cover.gtif", expected.astype(np.uint8))
    save_image("cover.png", expected.astype(np.uint8))
    for name in ("scene", "cover"):
        shutil.copy(f"{name}.gtif", f"{name}.vrt", driver="VRT")
    write_polygons("fields.shp")
    write_polygons("polygons.fgb")
    with zipfile.ZipFile("archive.zip", "w") as archive:
        for path in tmp_path.glob("fields.*"):
            archive.write(path, path.name)
    for scene in ("scene.gtif", "scene.vrt"):
        for labels in ("archive.zip", "polygons.fgb", "cover.vrt", "cover.png"):
            assert_array_equal(capture_fit(f"{scene} {labels}")[1][0], expected)


@pytest.mark.parametrize("task", ["instances", "boxes"])
def test_polygons_on_a_scene_are_objects(run_command, capture_fit, task):
    write_scene()
    write_polygons("fields.gpkg")
    arguments = f"scene.tif fields.gpkg --field crop --task {task}"
    target = capture_fit(arguments)[1][0]
    assert target["labels"].tolist() == list(CROPS)
    if task == "boxes":
        assert_array_equal(target["boxes"], np.minimum(list(CROPS.values()), 32))
    else:
        assert_array_equal(target["instances"], draw_crops([1, 2, 3], 0))
    run_command(f"train {arguments} -o model {FAST_OPTIONS}")
    assert "wheat" in run_command("evaluate model scene.tif fields.gpkg -o report")


def test_report_has_false_alarms_relative_paths_and_training_images(tmp_path, run_command):
    model = make_pipeline(Resize((16, 16)), make_fast_estimator("SegNetSegmenter", max_epochs=10))
    save_model(model.fit(X[:3].astype(np.float64), Y[:3]), "model")
    images, masks = X.copy(), Y.copy()
    images[0, 0, 0, 0] += 1
    images[5] = 55
    masks[3:] = 0
    for index in range(6):
        save_image(f"images/{'ab'[index // 3]}/{index % 3}.png", images[index])
        save_image(f"masks/{'ab'[index // 3]}/{index % 3}.png", masks[index])
    output = run_command("evaluate model images masks -o report")
    page = (tmp_path / "report").read_text(encoding="utf-8")
    is_flagged = model.predict(images[3:]).any(axis=(1, 2))
    assert is_flagged.any()
    for text in (output, page):
        assert f"a rate of {is_flagged.mean():.3f}" in text
        assert "trained on 2 of these 6" in text
    assert "image_false_alarms" in output
    rows = re.findall(r"<tr><td>([^<]*png)</td>.*<td>(yes|no)</td></tr>", page)
    assert sorted(name for name, answer in rows if answer == "yes") == ["a/1.png", "a/2.png"]
    model[-1].training_digests_ = None
    save_model(model, "model")
    assert "Training images: unknown" in run_command("evaluate model images masks -o other")


def test_resampled_volumes_are_recognized_as_training_images(tmp_path, run_command):
    nibabel = pytest.importorskip("nibabel")
    for name, volumes in zip(("images", "labels"), make_volumes(3, 16, random_state=0)):
        (tmp_path / name).mkdir()
        for index, volume in enumerate(volumes):
            affine = np.diag([1 + index / 4, -1, 1, 1])
            nibabel.save(nibabel.Nifti1Image(volume, affine), f"{name}/{index}.nii")
    data = load_volume_folder("images", "labels")
    model = make_fast_estimator("VolumeSegmenter", max_epochs=1)
    save_model(model.fit(data.data, data.target, sample_weight=[1, 0, 1]), "model")
    assert "trained on 2 of these 3" in run_command("evaluate model images labels -o report")


def test_digests_differ_for_sparse_images_and_are_stable():
    images = 128 * np.eye(1024, dtype=np.uint8).reshape(-1, 32, 32)
    model = make_fast_estimator("CNNDigitClassifier", max_time=0.01)
    digests = model.fit(images, np.arange(1024) % 2).training_digests_
    assert len(digests) == 1024
    assert digests[0] == 6769188109604  # model files store these values


@pytest.mark.parametrize("intensity", ["auto", "image"])
def test_scene_read_by_window_has_the_digest_of_its_array(monkeypatch, intensity):
    monkeypatch.setattr("sksegment._data.digests._MAX_HASHED_VALUES", 100)
    model = make_fast_estimator("SegNetSegmenter", max_epochs=1, intensity=intensity)
    expected = model.fit(X[:1, ..., 0], Y[:1]).training_digests_
    assert len(expected) == 1
    monkeypatch.setattr("sksegment._io.raster.WINDOWED_PIXELS", 100)
    monkeypatch.setattr("sksegment._data.dataset.SPILL_THRESHOLD_PIXELS", 100)
    monkeypatch.setattr("sksegment._data.dataset.MAX_HOST_CACHE_BYTES", 100)
    write_scene()
    assert_array_equal(model.fit(load_scene("scene.tif").data, Y[:1]).training_digests_, expected)


def test_info_shows_band_names(run_command):
    for name in ("red", "nir"):
        write_scene(f"{name}.tif")
    write_polygons("fields.gpkg")
    run_command(f"train red.tif nir.tif fields.gpkg -o model {FAST_OPTIONS}")
    assert re.search(r"Bands: +red, nir", run_command("info model"))
    output = run_command("evaluate model nir.tif red.tif fields.gpkg -o report")
    assert "trained on 1 of these 1" in output
