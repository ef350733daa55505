"""The napari plugin: its session class, and its window under Xvfb."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import CancelledError
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

import sksegment
from sksegment._annotation.session import AnnotationSession
from sksegment._cli import main

FAST_PARAMETERS = {"pretrained": False, "max_epochs": 1, "width": 8, "random_state": 0}


class ThresholdPromptSegmenter:
    """Outlines bright regions, and cuts them at the column of each negative point."""

    def predict(self, X, prompts=None):
        regions, _ = ndimage.label(np.asarray(X[0]) > 128)
        if prompts is None:
            return [regions]
        (prompt,) = prompts
        centres = prompt["boxes"].reshape(2, 2).mean(axis=0)[None] if "boxes" in prompt else None
        x, y = (prompt["points"][0] if centres is None else centres)[0].round().astype(int)
        mask = regions == regions[y, x]
        for x, _ in prompt["negative_points"][0]:
            mask[:, round(x) :] = False
        return [mask.astype(np.int32)]


def write_images(directory):
    """Write three images with the same two objects, and return their label image."""
    truth = np.zeros((48, 64), np.int32)
    truth[4:18, 5:21] = 1
    truth[27:41, 31:51] = 2
    directory.mkdir()
    for index in range(3):
        noise = np.random.default_rng(index).integers(0, 40, truth.shape)
        Image.fromarray((noise + 180 * (truth > 0)).astype(np.uint8)).save(
            directory / f"{index}.png"
        )
    return truth


@pytest.fixture
def truth(tmp_path):
    return write_images(tmp_path / "images")


@pytest.fixture
def session(tmp_path, truth):
    session = AnnotationSession(tmp_path / "images", parameters=FAST_PARAMETERS)
    session.prompt_segmenter = ThresholdPromptSegmenter()
    return session


def read_target(session):
    return tifffile.imread(session.sample.file.path)


def test_unmarked_pixels_are_unlabelled_until_the_image_is_complete(session, truth):
    session.outline_object((12, 10))
    np.testing.assert_array_equal(read_target(session), np.where(truth == 1, 1, -1))
    with pytest.raises(ValueError, match="No pixel is labelled as background"):
        session.train_model()
    session.outline_all_objects()
    session.set_complete(True)
    np.testing.assert_array_equal(read_target(session), truth)
    with tifffile.TiffFile(session.sample.file.path) as file:
        assert '"model-labelled": ["ThresholdPromptSegmenter"]' in file.pages.first.description


def test_refinement_and_undo_keep_later_strokes(session, truth):
    session.outline_object(box=[31, 27, 51, 41])
    session.annotation.labels[30, 48] = 7
    session.refine_object((45, 30), is_inside=False)
    assert read_target(session)[30, [44, 45, 48]].tolist() == [1, -1, 7]
    session.undo_edit()
    assert np.argwhere(read_target(session) >= 0).tolist() == [[30, 48]]
    session.remove_object((48, 30))
    assert not session.sample.file.path.exists()


def test_random_annotations_are_restored_on_reopening(session, tmp_path):
    rng = np.random.default_rng(0)
    for is_complete in [True, False] * 3:
        labels = rng.integers(0, 100_000, (48, 64)) * rng.integers(0, 2, (48, 64))
        background = rng.integers(0, 2, (48, 64))
        session.annotation.labels[:] = labels
        session.annotation.background[:] = background
        session.annotation.is_complete = is_complete
        session.select_sample(session.read_sample(1))
        restored = AnnotationSession(tmp_path / "images").annotation
        np.testing.assert_array_equal(restored.labels, labels)
        np.testing.assert_array_equal(restored.background, background)
        assert restored.is_complete == is_complete
        session.select_sample(session.read_sample(0))


def test_foreign_file_is_kept_and_labels_are_recovered(session, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    session.sample.file.path.write_bytes(b"foreign")
    session.annotation.labels[3, 4] = 9
    with pytest.raises(FileExistsError, match="Another program"):
        session.select_sample(session.read_sample(1))
    assert tifffile.imread(session.save_or_recover_labels())[3, 4] == 9
    with pytest.raises(FileExistsError, match="was not written by"):
        AnnotationSession(tmp_path / "images")
    assert session.sample.file.path.read_bytes() == b"foreign"


def test_labels_of_another_task_or_image_are_rejected(session, tmp_path):
    images = tmp_path / "images"
    session.outline_object((12, 10))
    with pytest.raises(ValueError, match="for the task 'instances'"):
        AnnotationSession(images, task="masks")
    with pytest.raises(ValueError, match="is inside"):
        AnnotationSession(images, images / "output")
    shutil.copy(images / "1.png", images / "0.png")
    with pytest.raises(ValueError, match="another image"):
        AnnotationSession(images)


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize(
    ("task", "parameters"),
    [("instances", FAST_PARAMETERS), ("masks", {"encoder": "test_vit", "pretrained": False})],
)
def test_partial_labels_train_in_session_and_command(tmp_path, truth, task, parameters):
    images = tmp_path / "images"
    session = AnnotationSession(images, task=task, parameters=parameters)
    session.annotation.labels[truth == 1] = 1
    session.annotation.background[:24] = 1

    def cancel_work(fraction):
        if fraction > 0:
            raise CancelledError

    with pytest.raises(CancelledError):
        session.train_model(report_progress=cancel_work)
    assert session.model is None
    model_path = session.train_model()
    reopened = AnnotationSession(images)
    table, table_path = reopened.measure_images()
    expected = sksegment.load_model(model_path).measure(session.layout.image_paths)
    assert table["image"].tolist() == [f"{index}.png" for index in expected["image"]]
    assert pd.read_csv(table_path)["area"].tolist() == expected["area"].tolist()
    if task == "masks":
        reopened.accept_prediction()
        assert np.mean(reopened.annotation.labels == (truth > 0)) > 0.95
        assert reopened.annotation.model_names == {"FeatureSegmenter"}

    arguments = [str(images), str(session.layout.label_directory), "--task", task]
    arguments += ["--estimator", type(session.model).__name__]
    arguments += [f"--param={name}={value}" for name, value in parameters.items()]
    assert main(["train", *arguments, "-o", str(tmp_path / "model.safetensors")]) == 0


@pytest.mark.slow
@pytest.mark.skipif(
    not (find_spec("napari") and shutil.which("xvfb-run")), reason="needs napari and Xvfb"
)
def test_window_leads_from_clicks_to_a_table(tmp_path):
    script = Path(__file__).with_name("annotation_window.py")
    environment = os.environ | {
        "QT_QPA_PLATFORM": "xcb",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "XDG_CONFIG_HOME": str(tmp_path / "config"),
    }
    command = ["xvfb-run", "-a", "-s", "-screen 0 1280x800x24", sys.executable, script, tmp_path]
    subprocess.run(command, env=environment, check=True, timeout=300)
    assert (tmp_path / "images_annotations" / "measurements-1.csv").exists()
