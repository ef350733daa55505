"""Output files are written atomically, and never replace a file of the user's."""

import errno
import os
import sys

import numpy as np
import pandas as pd
import pytest
from helpers import (
    make_block_images,
    make_fast_estimator,
    make_segmenter,
    run_python,
    save_image,
    write_script,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from sksegment import load_model, predict_to_folder, save_model
from sksegment.datasets import read_mask, write_mask
from sksegment.transforms import Resize

X, Y = make_block_images(6)
MANIFEST = ".sksegment-progress.jsonl"


@pytest.fixture(scope="module")
def model():
    return make_pipeline(Resize(24), make_segmenter(max_epochs=10)).fit(X, Y)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_pipeline_and_search_write_their_predictions(model, tmp_path):
    for index, image in enumerate(X):
        save_image(tmp_path / "in/day" / f"{index}.png", image)
    search = GridSearchCV(model, {"torchsegmenter__max_epochs": [1]}, cv=2).fit(X, Y)
    for name, fitted in (("pipeline", model), ("search", search)):
        paths = predict_to_folder(fitted, tmp_path / "in", tmp_path / name)
        assert paths == [tmp_path / name / "day" / f"{index}.png" for index in range(len(X))]
        assert_array_equal([read_mask(path) for path in paths], fitted.predict(X))


@pytest.mark.parametrize("inputs", ["photos", "photos/*.png", "paths"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_photographs_are_never_replaced(model, tmp_path, inputs, overwrite):
    paths = [save_image(tmp_path / "photos" / f"{index}.png", X[index]) for index in range(2)]
    save_image(tmp_path / "photos/day2/1.png", X[2])
    original_files = read_files(tmp_path)
    source = paths if inputs == "paths" else tmp_path / inputs
    with pytest.raises(ValueError, match=r"day2.1\.png.*another output directory"):
        predict_to_folder(model, source, tmp_path / "photos/day2", overwrite=overwrite)
    assert read_files(tmp_path) == original_files


def test_results_next_to_their_images_are_not_inputs(model, tmp_path):
    save_image(tmp_path / "a.jpg", X[0])
    first = predict_to_folder(model, tmp_path, tmp_path)
    assert predict_to_folder(model, tmp_path, tmp_path, overwrite=True) == first
    assert sorted(path.name for path in tmp_path.iterdir()) == [MANIFEST, "a.jpg", "a.png"]


def test_classifier_table_escapes_formulas(tmp_path):
    labels = ["=1+1", "plain"] * 3
    classifier = make_fast_estimator("CNNDigitClassifier", channels=(4,)).fit(X, labels)
    save_image(tmp_path / "in/@a.png", X[0])
    save_image(tmp_path / "in/sub/b.png", X[1])
    (path,) = predict_to_folder(classifier, tmp_path / "in", tmp_path / "out", proba=True)
    table = pd.read_csv(path)
    assert table["image"].tolist() == ["'@a.png", "sub/b.png"]
    assert table["label"].tolist() == [x.replace("=", "'=") for x in classifier.predict(X[:2])]
    assert_allclose(table[["p(=1+1)", "p(plain)"]], classifier.predict_proba(X[:2]), atol=1e-6)
    path.write_text("my own notes")
    with pytest.raises(FileExistsError, match="did not write"):
        classifier.predict_to_folder(tmp_path / "in", tmp_path / "out", overwrite=True)


def test_inputs_whose_results_would_share_a_name_are_rejected(model, tmp_path):
    paths = [save_image(tmp_path / name, X[0]) for name in ("a.jpg", "a.png")]
    classifier = make_fast_estimator("CNNDigitClassifier", channels=(4,)).fit(X, [0, 1] * 3)
    for fitted, inputs in ((model, paths), (classifier, paths[:1] * 2)):
        with pytest.raises(ValueError, match=r"a\.jpg.*would share a name"):
            predict_to_folder(fitted, inputs, tmp_path / "out")


def test_home_directory_is_expanded(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save_model(Resize(8), "~/step")
    write_mask("~/mask.png", Y[0])
    assert load_model("~/step").size == 8
    assert_array_equal(read_mask("~/mask.png"), Y[0])
    assert sorted(read_files(tmp_path)) == [tmp_path / "home/mask.png", tmp_path / "home/step"]


@pytest.mark.parametrize("invalid", [{"resize__size": -1}, {"segnetsegmenter__device": 0}])
def test_model_with_invalid_parameters_is_not_saved(tmp_path, invalid):
    pipeline = make_pipeline(Resize(16), make_fast_estimator("SegNetSegmenter")).fit(X, Y)
    save_model(pipeline, tmp_path / "model")
    original_files = read_files(tmp_path)
    with pytest.raises(ValueError, match="must be"):
        save_model(pipeline.set_params(**invalid), tmp_path / "model")
    assert read_files(tmp_path) == original_files


def test_full_disk_error_names_the_path_and_keeps_the_old_file(tmp_path, monkeypatch):
    def fail_fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save_model(Resize(8), tmp_path / "model")
    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(OSError, match="No space") as caught:
        save_model(Resize(9), tmp_path / "model")
    assert caught.value.filename == str(tmp_path / "model")
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]
    assert load_model(tmp_path / "model").size == 8


@pytest.mark.skipif(sys.platform == "win32", reason="there, temporary files expire by age")
def test_next_write_removes_temporary_files_of_a_killed_write(tmp_path):
    source = """
        import os
        from sksegment.datasets import write_mask
        os.fsync = lambda descriptor: os._exit(0)
        write_mask("out/mask.png", [[1]])
    """
    run_python(write_script(tmp_path, source), cwd=tmp_path)
    (temporary_path,) = (tmp_path / "out").iterdir()
    assert temporary_path.match(".*.tmp.png")
    write_mask(tmp_path / "out/mask.png", np.ones((1, 1), int))
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["mask.png"]
