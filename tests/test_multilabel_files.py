"""Loaders, scores, plots, writers and the command for masks whose classes overlap."""

import json
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
import tifffile
from helpers import save_image
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as sklearn_metrics

import sksegment
from sksegment import datasets, metrics, plot
from sksegment._cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.* has not learned its training data")

IMAGE = np.random.default_rng(0).integers(0, 255, (32, 32), np.uint8)
#: Rectangles as (left, top, right, bottom).
BOXES = {"lung": (4, 4, 24, 24), "heart": (16, 10, 30, 18)}
MASK = np.zeros((32, 32, 2), bool)
for channel, (left, top, right, bottom) in enumerate(BOXES.values()):
    MASK[top:bottom, left:right, channel] = True
VOLUME_MASK = np.stack([np.roll(MASK[::2, ::2], shift, axis=0) for shift in range(8)])


def write_class_directories(directory):
    for stem in "abc":
        save_image(directory / f"images/{stem}.png", IMAGE)
        for channel, name in enumerate(BOXES):
            save_image(directory / f"masks/{name}/{stem}.png", np.uint8(255) * MASK[..., channel])
    return directory / "images", {name: directory / "masks" / name for name in BOXES}


def write_volume(path, values):
    sitk = pytest.importorskip("SimpleITK")
    path.parent.mkdir(parents=True, exist_ok=True)
    image = sitk.GetImageFromArray(values.astype(np.uint8))
    image.SetSpacing((1, 1, 2))
    sitk.WriteImage(image, str(path))
    return path


def write_scene(path, pixels):
    rasterio = pytest.importorskip("rasterio")
    grid = ("EPSG:4326", rasterio.Affine(1, 0, 0, 0, 1, 0.001))
    with rasterio.open(path, "w", "GTiff", 32, 32, 1, *grid, pixels.dtype) as file:
        file.write(pixels, 1)
    return path


def test_class_directories_keep_overlaps(tmp_path):
    images, masks = write_class_directories(tmp_path)
    with pytest.warns(UserWarning, match="192 pixel.*'lung' by 'heart'.*multilabel=True"):
        datasets.load_segmentation_folder(images, masks)
    dataset = datasets.load_segmentation_folder(images, masks, multilabel=True)
    assert dataset.target_names == ["lung", "heart"]
    assert_array_equal(pickle.loads(pickle.dumps(dataset.target))[0], MASK, strict=True)


@pytest.mark.parametrize(("absent_classes", "value"), [("empty", 0), ("missing", -1)])
def test_absent_class_file_needs_a_meaning(tmp_path, absent_classes, value):
    images, masks = write_class_directories(tmp_path)
    (masks["heart"] / "b.png").unlink()
    with pytest.raises(ValueError, match=r"heart.*b\.png.*absent_classes"):
        datasets.load_segmentation_folder(images, masks, multilabel=True)
    dataset = datasets.load_segmentation_folder(
        images, masks, multilabel=True, absent_classes=absent_classes
    )
    assert_array_equal(dataset.target[1], np.dstack([MASK[..., 0], np.full((32, 32), value)]))


@pytest.mark.parametrize("suffix", [".tif", ".npy", ".png"])
def test_channels_are_classes(tmp_path, suffix):
    expected = np.dstack([MASK, ~MASK[..., 0]])
    image = save_image(tmp_path / "a.png", IMAGE)
    path = tmp_path / f"a_mask{suffix}"
    if suffix == ".tif":
        tifffile.imwrite(path, np.uint8(np.moveaxis(expected, 2, 0)), imagej=True)
    elif suffix == ".npy":
        np.save(path, expected)
    else:
        save_image(path, np.uint8(255) * expected)
    dataset = datasets.load_segmentation_folder([image], [path], multilabel=True, classes=[*"xyz"])
    assert dataset.target_names == [*"xyz"]
    assert_array_equal(dataset.target[0], expected)


def test_polygons_overlap_and_ignored_shapes_apply_to_all_classes(tmp_path):
    save_image(tmp_path / "a.png", IMAGE)
    shapes = [
        {"label": label, "shape_type": "rectangle", "points": [box[:2], box[2:]]}
        for label, box in (BOXES | {"__ignore__": (0, 0, 8, 8)}).items()
    ]
    (tmp_path / "a.json").write_text(json.dumps({"shapes": shapes}))
    expected = MASK.astype(int)
    expected[:8, :8] = -1
    dataset = datasets.load_labelme(tmp_path, target_names=[*BOXES], multilabel=True)
    assert_array_equal(dataset.target[0], expected)


def test_vector_features_overlap(tmp_path):
    shapely = pytest.importorskip("shapely")
    features = [
        {
            "type": "Feature",
            "properties": {"class": name},
            "geometry": shapely.box(*box).__geo_interface__,
        }
        for name, box in BOXES.items()
    ]
    path = tmp_path / "a.geojson"
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    scene = write_scene(tmp_path / "a.tif", IMAGE)
    dataset = datasets.load_scene(scene, path, field="class", multilabel=True)
    assert dataset.target_names == ["heart", "lung"]
    assert_array_equal(dataset.target[0], MASK[..., ::-1])
    dataset = datasets.load_segmentation_folder(
        [scene], [path], field="class", classes=[*BOXES], multilabel=True
    )
    assert_array_equal(dataset.target[0], MASK)


def test_nnunet_regions_need_not_be_nested(tmp_path):
    labels = np.arange(5 * 6 * 7).reshape(5, 6, 7) % 5
    write_volume(tmp_path / "imagesTr/a_0000.nrrd", labels)
    write_volume(tmp_path / "labelsTr/a.nrrd", labels)
    regions = {"background": 0, "a": [1, 2], "b": [2, 3], "ignore": 4}
    content = {"labels": regions, "regions_class_order": [1, 2]}
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    paths = tmp_path / "imagesTr", tmp_path / "labelsTr"
    with pytest.raises(ValueError, match="multilabel=True"):
        datasets.load_volume_folder(*paths)
    dataset = datasets.load_volume_folder(*paths, multilabel=True)
    assert dataset.target_names == ["a", "b"]
    expected = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [-1, -1]])[labels]
    assert_array_equal(dataset.target[0], expected)


@pytest.mark.parametrize("name", ["jaccard", "dice", "precision", "recall"])
@pytest.mark.parametrize("seed", range(3))
def test_scores_match_scikit_learn(name, seed):
    rng = np.random.default_rng(seed)
    true = rng.integers(-1, 2, (3, 6, 7, 4))
    predicted = rng.random(true.shape) < 0.4
    weights = rng.random(3)
    pixel_weights = weights[:, None, None, None] * (true >= 0)
    reference = getattr(sklearn_metrics, f"{name.replace('dice', 'f1')}_score")
    true_rows, predicted_rows, weight_rows = (
        array.reshape(-1, 4).T for array in (true > 0, predicted, pixel_weights)
    )
    expected = [
        reference(*pair, sample_weight=row)
        for *pair, row in zip(true_rows, predicted_rows, weight_rows)
    ]
    score = getattr(metrics, f"{name}_score")
    options = {"multilabel": True, "sample_weight": weights}
    assert_allclose(score(true, predicted, average=None, **options), expected)
    assert_allclose(score(true, iter(predicted), labels=[0], **options), expected[0])


@pytest.mark.parametrize(
    ("score", "mask"),
    [
        (metrics.bf_score, MASK),
        (metrics.surface_distance, MASK),
        (metrics.surface_distance, VOLUME_MASK),
        (metrics.dice_score, VOLUME_MASK),
    ],
)
def test_each_channel_scores_as_a_binary_mask(score, mask):
    true = [mask, mask[::-1]]
    predicted = [np.roll(mask, 3, axis=1), mask]
    expected = [
        score(*([item[..., channel] for item in y] for y in (true, predicted)), labels=[1])
        for channel in range(2)
    ]
    assert_allclose(score(true, predicted, average=None, multilabel=True), expected)


def test_report_has_a_row_for_each_channel():
    predicted = MASK & [True, False]
    report = metrics.evaluate_segmentation(MASK, predicted, target_names=[*BOXES], multilabel=True)
    assert report.per_class[["dice", "bf", "pixels"]].T.to_dict("list") == {
        "lung": [1, 1, 400],
        "heart": [0, 0, 112],
    }
    assert report.rates["object_recall"].tolist() == [1, 0]


def test_overlay_mixes_colors_and_outlines_classes():
    rgb = plot.overlay(0 * IMAGE, MASK, colors=["red", "blue"], alpha=1, multilabel=True)
    expected = [[0, 0, 0], [255, 0, 0], [128, 0, 128], [0, 0, 255]]
    assert rgb[14, [0, 8, 20, 16]].tolist() == expected
    title = plot.plot_errors(IMAGE, MASK, MASK & [True, False], multilabel=True).get_title()
    assert title.startswith(f"{112 / 1024:.1%}")
    (ax,) = plot.plot_montage([IMAGE], [MASK], target_names=[*BOXES], multilabel=True)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [*BOXES]
    axes = plot.plot_volume(np.zeros((8, 16, 16)), VOLUME_MASK, VOLUME_MASK, multilabel=True)
    assert len(axes[0, -1].get_legend().get_texts()) == 2
    plt.close("all")


def test_command_detects_class_directories_and_results_load_again(tmp_path, capsys):
    images, _ = write_class_directories(tmp_path)
    path = tmp_path / "model.safetensors"
    options = ["-p", "max_epochs=1", "-p", "pretrained=false", "-p", "encoder=test_resnet"]
    options += ["--estimator", "UNetSegmenter"]
    for arguments in [
        ["train", images, tmp_path / "masks", "-o", path, *options],
        ["evaluate", path, images, tmp_path / "masks", "-o", tmp_path / "report.html"],
        ["predict", path, images, "-o", tmp_path / "results", "--overlays"],
    ]:
        assert main(list(map(str, arguments))) == 0
    assert "classes may overlap" in capsys.readouterr().out
    assert "heart" in (tmp_path / "report.html").read_text()
    model = sksegment.load_model(path)
    dataset = datasets.load_segmentation_folder(images, tmp_path / "results/*.tif", multilabel=True)
    assert dataset.target_names == ["heart", "lung"]
    assert_array_equal(list(dataset.target), list(model.predict(dataset.data)))

    pixels = IMAGE.astype(np.float32)
    pixels[:4] = np.nan
    scene = write_scene(tmp_path / "scene.tif", pixels)
    (result,) = model.predict_to_folder([scene], tmp_path / "scenes")
    expected = model.predict([scene])[0].astype(int)
    expected[:4] = -1
    assert_array_equal(datasets.load_scene(scene, result, multilabel=True).target[0], expected)
    with pytest.importorskip("rasterio").open(result) as file:
        assert (file.read()[:, :4] == file.nodata).all()


@pytest.mark.parametrize("suffix", [".nrrd", ".nii.gz"])
def test_volume_results_load_again(tmp_path, suffix):
    image = write_volume(tmp_path / f"images/a{suffix}", VOLUME_MASK @ [60, 120])
    masks = {
        name: [write_volume(tmp_path / f"{name}/a{suffix}", VOLUME_MASK[..., channel])]
        for channel, name in enumerate(BOXES)
    }
    X, Y = datasets.load_volume_folder([image], masks, multilabel=True, return_X_y=True)
    assert_array_equal(Y[0][..., 0] * 60 + Y[0][..., 1] * 120, X[0])
    model = sksegment.VolumeSegmenter(multilabel=True, width=4, max_epochs=1, random_state=0)
    results = model.fit(X, Y).predict_to_folder(X, tmp_path / "results")
    classes = None if suffix == ".nrrd" else [*BOXES]
    dataset = datasets.load_volume_folder([image], results, multilabel=True, classes=classes)
    assert dataset.target_names == [*BOXES]
    assert_array_equal(dataset.target[0], model.predict(X)[0])
    assert metrics.dice_score(Y, results) == metrics.dice_scorer(model, X, Y)
    plot.plot_volume(X, Y[0], results[0], target_names=model)
    plt.close("all")
