"""The sksegment command, from directories to predictions and a report."""

import json
import re
import shutil
from html.parser import HTMLParser

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from helpers import (
    make_block_images,
    make_fast_estimator,
    run_python,
    save_image,
    save_image_mask_pairs,
)
from matplotlib.figure import Figure
from numpy.testing import assert_array_equal
from safetensors.numpy import save_file

import sksegment
from sksegment import load_model, save_model
from sksegment._cli import main
from sksegment.datasets import (
    load_coco,
    load_segmentation_folder,
    make_shapes,
    read_mask,
    write_yolo,
)

X, Y = make_block_images(6)
FAST_OPTIONS = ["-p", "max_epochs=1", "-p", "pretrained=false", "-p", "encoder=test_resnet"]


def run_command(*arguments):
    return main(list(map(str, arguments)))


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += f" {text}"


def write_masks(directory):
    return save_image_mask_pairs(directory, *make_block_images(21))


def write_strokes(directory):
    strokes = np.full_like(Y, 255)
    strokes[:, ::8] = Y[:, ::8]
    return save_image_mask_pairs(directory, X, strokes)


def write_instances(directory):
    labels = np.zeros((4, 32, 32), np.uint8)
    for index, image in enumerate(labels):
        for number, cell in enumerate(np.random.default_rng(index).permutation(64)[: 20 + index]):
            row, column = 4 * (cell // 8), 4 * (cell % 8)
            image[row : row + 3, column : column + 3] = 1 + number
    return save_image_mask_pairs(directory, np.uint8(200) * (labels > 0), labels)


def write_boxes(directory):
    images, target = make_shapes(4, target="boxes", random_state=0)
    paths = [save_image(directory / "images" / f"{i}.png", image) for i, image in enumerate(images)]
    write_yolo(directory / "labels", paths, target)
    return directory / "images", directory / "labels"


def write_classes(directory):
    for index, image in enumerate(X):
        save_image(directory / "images" / "ab"[index % 2] / f"{index}.png", image)
    return (directory / "images",)


def write_volumes(directory):
    nibabel = pytest.importorskip("nibabel")
    for name, volumes in zip(("images", "labels"), sksegment.datasets.make_volumes(2, 16)):
        (directory / name).mkdir()
        for index, volume in enumerate(volumes):
            nibabel.save(
                nibabel.Nifti1Image(volume, np.eye(4)), directory / name / f"{index}.nii.gz"
            )
    return directory / "images", directory / "labels"


def write_scene(directory):
    rasterio = pytest.importorskip("rasterio")
    grid = {"crs": "EPSG:32617", "transform": rasterio.Affine(30, 0, 5e5, 0, -30, 4e6)}
    (directory / "images").mkdir()
    planes = {f"images/band{i}.tif": X[0, ..., i] for i in range(3)} | {"cover.tif": Y[0]}
    for name, plane in planes.items():
        with rasterio.open(
            directory / name, "w", "GTiff", 32, 32, 1, dtype="uint8", **grid
        ) as file:
            file.write(plane, 1)
    return directory / "images", directory / "cover.tif"


@pytest.mark.parametrize(
    ("write_dataset", "estimator", "result"),
    [
        (write_masks, "UNetSegmenter", "3.png"),
        (write_strokes, "FeatureSegmenter", "3.png"),
        (write_instances, "InstanceSegmenter", "objects.csv"),
        (write_boxes, "BoxDetector", "boxes.json"),
        (write_classes, "CNNDigitClassifier", "predictions.csv"),
        (write_volumes, "VolumeSegmenter", "1.nii.gz"),
        (write_scene, "UNetSegmenter", "band0.tif"),
    ],
)
def test_train_predict_and_evaluate_every_task(tmp_path, capsys, write_dataset, estimator, result):
    paths, model, output_directory = write_dataset(tmp_path), tmp_path / "model", tmp_path / "out"
    assert (
        run_command(
            "train",
            *paths,
            "-o",
            model,
            *FAST_OPTIONS[: 2 if write_dataset is write_volumes else 6],
        )
        == 0
    )
    assert f"Chose {estimator}, because" in capsys.readouterr().out
    overlays = ["--overlays"] * (write_dataset is not write_masks)
    assert run_command("predict", model, paths[0], "-o", output_directory, *overlays) == 0
    assert (output_directory / result).exists()
    assert (output_directory / "overlays").exists() == (
        write_dataset not in (write_masks, write_classes)
    )
    assert run_command("evaluate", model, *paths, "-o", tmp_path / "report.html") == 0
    sources = ParsedPage(tmp_path / "report.html").sources
    assert sources and all(source.startswith("data:image/png") for source in sources)
    assert run_command("info", model) == 0
    assert estimator in capsys.readouterr().out


@pytest.fixture(scope="module")
def markup_model(tmp_path_factory):
    """A model whose class names would be markup, and its images and masks."""
    directory = tmp_path_factory.mktemp("markup_model")
    paths = save_image_mask_pairs(directory, X[:3], Y[:3])
    data = load_segmentation_folder(*paths, classes={"<b>x": 0, "$a$": 1, "<script>": 2})
    save_model(
        make_fast_estimator("SegNetSegmenter").fit(data.data, data.target), directory / "model"
    )
    return directory / "model", *paths


def test_report_has_the_score_and_escapes_class_names(markup_model, tmp_path, capsys):
    model, images, masks = markup_model
    assert run_command("evaluate", model, images, masks, "-o", tmp_path / "a.html") == 0
    page = ParsedPage(tmp_path / "a.html")
    assert not {"script"} & page.tags
    assert "<script>" in page.text
    assert re.search(rf"{load_model(model).score(X[:3], Y[:3]):.3f}\s+mean iou", page.text)
    run_command("info", model)
    assert "2: <script>, shown as #" in capsys.readouterr().out


def test_invalid_file_is_skipped_and_rerun_resumes(markup_model, tmp_path, capsys):
    model, output_directory = markup_model[0], tmp_path / "out"
    images = shutil.copytree(markup_model[1], tmp_path / "in")
    (images / "1.png").write_text("damaged")
    assert run_command("predict", model, images, "-o", output_directory, "--probabilities") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "1.png" in line
    mtime = (output_directory / "0.png").stat().st_mtime_ns
    save_image(images / "1.png", X[1])
    (output_directory / "2.png").unlink()
    assert run_command("predict", model, images, "-o", output_directory, "--probabilities") == 0
    assert (output_directory / "0.png").stat().st_mtime_ns == mtime
    masks = [read_mask(output_directory / f"{index}.png") for index in range(3)]
    assert_array_equal(masks, load_model(model).predict(X[:3]))
    assert run_command("predict", model, images, "-o", output_directory, "-p", "tta=true") == 1
    assert "--overwrite" in capsys.readouterr().err


def test_tables_are_complete_after_an_interruption(tmp_path, monkeypatch):
    images, _ = write_boxes(tmp_path)
    pixels, target = make_shapes(4, target="boxes", random_state=0)
    detector = make_fast_estimator("BoxDetector", score_threshold=0, max_detections=3).fit(
        pixels, target
    )
    save_model(detector, tmp_path / "model")
    arguments = "predict", tmp_path / "model", images, "-o", tmp_path / "out", "--overlays"
    original_draw = Figure.draw
    figures = []

    def interrupt_third_overlay(figure, renderer):
        figures.append(figure)
        if len(figures) == 3:
            plt.close(figure)
            raise KeyboardInterrupt
        return original_draw(figure, renderer)

    monkeypatch.setattr(Figure, "draw", interrupt_third_overlay)
    assert (run_command(*arguments), run_command(*arguments), len(figures)) == (130, 0, 5)
    expected = [detector.predict([image])[0]["boxes"] for image in pixels]
    table = pd.read_csv(tmp_path / "out/boxes.csv")
    assert np.allclose(table[["x1", "y1", "x2", "y2"]], np.vstack(expected), atol=0.01)
    loaded = load_coco(tmp_path / "out/boxes.json", images).target
    assert all(np.allclose(one["boxes"], boxes, atol=0.01) for one, boxes in zip(loaded, expected))


def test_cross_validation_and_invalid_arguments(markup_model, tmp_path, capsys):
    _, images, masks = markup_model
    train = "train", images, masks, "--estimator", "UNetSegmenter", *FAST_OPTIONS, "-o"
    assert run_command(*train, tmp_path / "model", "--cv", 3) == 0
    assert re.search(r"mean IoU: 0\.\d+ \((0\.\d+,? ?){3}\)", capsys.readouterr().out)
    for arguments, message in [
        ([tmp_path / "model"], "--overwrite"),
        ([images / "0.png", "--overwrite"], "Choose another name"),
        ([tmp_path / "new", "-p", "depht=2"], "depht"),
        ([tmp_path / "new", "--task", "boxes"], "cannot serve for boxes"),
    ]:
        assert run_command(*train, *arguments) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert run_command(*train, tmp_path / "model", "--overwrite") == 0


def test_train_does_not_replace_a_foreign_safetensors_file(markup_model, tmp_path, capsys):
    path = tmp_path / "other.safetensors"
    save_file({"weight": np.ones(4, np.float32)}, path, metadata={"format": "pt"})
    content = path.read_bytes()
    assert run_command("train", *markup_model[1:], *FAST_OPTIONS, "-o", path, "--overwrite") == 1
    assert "Choose another name" in capsys.readouterr().err
    assert path.read_bytes() == content


def test_evaluate_replaces_only_an_unmodified_report(markup_model, tmp_path):
    path = tmp_path / "report.html"
    arguments = "evaluate", *markup_model, "-o", path, "--overwrite"
    assert (run_command(*arguments), run_command(*arguments)) == (0, 0)
    content = path.read_bytes().replace(b"<h1>", b"<h1>Reviewed: ")
    path.write_bytes(content)
    assert run_command(*arguments) == 1
    assert path.read_bytes() == content


def test_overwrite_removes_stale_overlays_unless_edited(markup_model, tmp_path):
    arguments = "predict", *markup_model[:2], "-o", tmp_path
    assert run_command(*arguments, "--overlays", "--probabilities") == 0
    (tmp_path / "overlays/1.png.png").write_text("edited")
    assert run_command(*arguments, "--overwrite") == 0
    names = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("[!.]*.*")}
    assert names == {"0.png", "1.png", "2.png", "overlays/1.png.png"}


def test_help_imports_no_numerical_library():
    source = """if True:
        import contextlib, json, runpy, sys
        sys.argv = ["sksegment", "train", "--help"]
        with contextlib.suppress(SystemExit):
            runpy.run_module("sksegment", run_name="__main__")
        print(json.dumps(sorted({"numpy", "torch", "sklearn"} & set(sys.modules))))
    """
    output = run_python("-c", source)
    assert "--max-time" in output
    assert json.loads(output.splitlines()[-1]) == []
