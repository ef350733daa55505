"""``sksegment label``. A stand-in for the model returns the bright region at each prompt."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from skimage.measure import label as label_components
from sklearn.base import BaseEstimator

import sksegment
from sksegment._cli import main
from sksegment.datasets import (
    load_instance_folder,
    read_image,
    write_coco,
    write_mask,
    write_voc,
    write_yolo,
)

pytest.importorskip("transformers")

BOXES = np.array([[4, 6, 14, 18], [30, 20, 42, 30]])
EMPTY_BOX = [20, 2, 26, 8]
POINTS = [(8, 10), (35, 25)]
CLASSES = ["dog", "cat"]


def draw_objects(boxes):
    label_image = np.zeros((36, 48), np.int32)
    for instance_id, (left, top, right, bottom) in enumerate(boxes, 1):
        label_image[top:bottom, left:right] = instance_id
    return label_image


EXPECTED = draw_objects(BOXES)


@dataclass(repr=False)
class RegionSegmenter(BaseEstimator):
    pretrained: bool = False
    verbose: bool = False

    def predict(self, X, prompts=None):
        regions = label_components(read_image(X[0]) > 127)
        if prompts is None:
            return regions[None]
        (coordinates,) = prompts[0].values()
        points = coordinates.reshape(len(coordinates), -1, 2).mean(axis=1).astype(int)
        label_image = np.zeros_like(regions)
        for instance_id, (x, y) in enumerate(points, 1):
            label_image[y, x] = instance_id
            if regions[y, x]:
                label_image[regions == regions[y, x]] = instance_id
        return label_image[None]


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    paths = [tmp_path / "images" / name for name in ("a.png", "b.png")]
    for path in paths:
        Image.fromarray(np.uint8(255 * (EXPECTED > 0))).save(path)
    return paths


@pytest.fixture
def run_label(images, monkeypatch):
    monkeypatch.setitem(vars(sksegment), "PromptSegmenter", RegionSegmenter)
    return lambda *arguments: main(["label", *arguments, "-o", "masks"])


def write_boxes(images, boxes=BOXES, labels=CLASSES, **columns):
    target = {"boxes": boxes, "labels": labels, **columns}
    write_coco("boxes.json", images, [target] * 2, overwrite=True)


def assert_labels(expected_classes, count=2):
    dataset = load_instance_folder("images", "masks")
    assert dataset.model_labelled.tolist() == [True] * count
    for target in dataset.target:
        if expected_classes is not None:
            assert target["labels"].tolist() == expected_classes
            target = target["instances"]
        np.testing.assert_array_equal(target, EXPECTED)


@pytest.mark.parametrize(
    ("write", "path"), [(write_coco, "boxes.json"), (write_voc, "voc"), (write_yolo, "yolo")]
)
def test_boxes_become_masks_with_classes(images, run_label, write, path):
    write(path, images, [{"boxes": BOXES, "labels": CLASSES}] * 2)
    assert run_label("images", path) == 0
    assert_labels(CLASSES)


@pytest.mark.parametrize(
    ("header", "row", "expected_classes"),
    [
        ("image,x,y,class", "{name},{x},{y},{label}", CLASSES),
        ("Y;X;File", "{y},0;{x},0;{name}", None),
        (" ,Label,X,Y,Counter", "1,{name}:0010-0008,{x},{y},{index}", [0, 1]),
    ],
)
def test_table_of_points(run_label, tmp_path, header, row, expected_classes):
    rows = [
        row.format(name=name, x=x, y=y, label=CLASSES[index], index=index)
        for index, (x, y) in enumerate(POINTS)
        for name in ("b.png", "a.png")
    ]
    (tmp_path / "points.csv").write_text("\n".join([header, *rows]))
    assert run_label("images", "points.csv") == 0
    assert_labels(expected_classes)


def test_napari_tables_pair_by_name(run_label, tmp_path, capsys):
    (tmp_path / "b.csv").write_text("index,axis-0,axis-1\n0,10,8\n1,25,35\n")
    assert run_label("images", "b.csv") == 0
    assert "Skipped 1 image(s)" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="a.png"):
        assert_labels(None, count=1)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("image,x,y\na.png,8,40", "outside"),
        ("image,x,y\nc.png,8,10", "not found: c.png"),
        ("image,x,y\na.png,8,", "row 1"),
        ("x,y\n8,10", "no image column"),
        ("image,u,v\na.png,8,10", "expected x and y"),
    ],
)
def test_invalid_table_writes_nothing(run_label, tmp_path, capsys, table, message):
    (tmp_path / "points.csv").write_text(table)
    assert run_label("images", "points.csv") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "masks").exists()


@pytest.mark.parametrize(
    ("values", "expected_classes"),
    [
        ([(255, 255), (255, 255)], [None] * 2),
        ([(1, 2), (1, 2)], [None] * 2),
        ([(3, 3), (5, 3)], [[3, 3], [5, 3]]),
    ],
)
def test_dots(images, run_label, tmp_path, values, expected_classes):
    (tmp_path / "dots").mkdir()
    for path, image_values in zip(images, values):
        dots = np.zeros_like(EXPECTED)
        dots[tuple(np.transpose(POINTS)[::-1])] = image_values
        write_mask(tmp_path / "dots" / path.name, dots)
    assert run_label("images", "dots") == 0
    _, y = load_instance_folder("images", "masks", return_X_y=True)
    for target, classes in zip(y, expected_classes):
        np.testing.assert_array_equal(target["instances"] if classes else target, EXPECTED)
        assert classes is None or target["labels"].tolist() == classes


def test_bare_images_skip_a_damaged_file(run_label, tmp_path, capsys):
    (tmp_path / "images/c.png").write_bytes(b"damaged")
    assert run_label("images") == 1
    assert "skipped c.png" in capsys.readouterr().err
    (tmp_path / "images/c.png").unlink()
    assert_labels(None)


def test_missing_objects_and_crowds_are_unlabelled(images, run_label, capsys):
    crowd = [0, 15, 20, 36]
    labels = ["dog", "bird", "cat", "cat"]
    write_boxes(images, [BOXES[0], EMPTY_BOX, BOXES[1], crowd], labels, iscrowd=[0, 0, 0, 1])
    assert run_label("images", "boxes.json") == 0
    assert "no mask for 2 object(s)" in capsys.readouterr().err
    table = pd.read_csv("masks/missing_objects.csv")
    assert table.to_numpy().tolist()[0] == ["a.png", 2, "bird", *EMPTY_BOX]
    expected = np.where(draw_objects([EMPTY_BOX, crowd]), -1, 0)
    expected[EXPECTED > 0] = 2 * EXPECTED[EXPECTED > 0] - 1
    target = load_instance_folder("images", "masks").target[0]
    np.testing.assert_array_equal(target["instances"], expected)


def test_random_prompt_orders_keep_their_classes(images, run_label):
    rng = np.random.default_rng(0)
    for _ in range(4):
        order = rng.permutation(2)
        labels = rng.choice(list("abcdef"), 2).tolist()
        write_boxes(images, BOXES[order], labels)
        assert run_label("images", "boxes.json") == 0
        target = load_instance_folder("images", "masks").target[1]
        np.testing.assert_array_equal(target["instances"], draw_objects(BOXES[order]))
        assert target["labels"].tolist() == labels


def test_rerun_resumes_and_keeps_edits(images, run_label, tmp_path, capsys):
    write_boxes(images)
    assert run_label("images", "boxes.json") == 0
    write_mask("masks/a.png", np.where(EXPECTED == 1, 3, EXPECTED))
    edited = (tmp_path / "masks/a.png").read_bytes()
    assert run_label("images", "boxes.json") == 0
    assert "Resumed: 2" in capsys.readouterr().err
    write_boxes(images, BOXES[::-1])
    assert run_label("images", "boxes.json", "--overwrite") == 1
    assert "modified since" in capsys.readouterr().err
    assert (tmp_path / "masks/a.png").read_bytes() == edited
    assert main(["train", "images", "masks", "-o", "model.safetensors"]) == 1
    assert "lacks the object numbers 3" in capsys.readouterr().err


def test_train_shows_model_labels(images, run_label, capsys):
    write_boxes(images)
    run_label("images", "boxes.json")
    options = ["-p", "max_epochs=1", "-p", "pretrained=False", "-p", "width=8"]
    assert main(["train", "images", "masks", "-o", "model.safetensors", *options]) == 0
    assert "2 model-labelled" in capsys.readouterr().out
    assert sksegment.load_model("model.safetensors").classes_.tolist() == ["cat", "dog"]


@pytest.mark.slow
def test_prompt_segmenter_is_recorded(images, tmp_path):
    write_boxes(images)
    assert main(["label", "images", "boxes.json", "-o", "masks", "-p", "pretrained=False"]) == 0
    record = json.loads((tmp_path / "masks/a.model-labelled.json").read_text())
    assert record["model"].startswith("PromptSegmenter(")
    assert record["labels"] == CLASSES
