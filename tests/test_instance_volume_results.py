"""Instances in volumes: result files and the command."""

import shlex

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from test_instance_volume_files import make_balls, write_flipped_nifti, write_volume

from sksegment import InstanceSegmenter, load_model
from sksegment._base.estimator import BaseImageEstimator
from sksegment._cli import main
from sksegment._io.volumes.opening import open_volume
from sksegment._output.volume_objects import _write_labels
from sksegment._targets.image_instances import ImageInstances
from sksegment.datasets import read_volume
from sksegment.metrics import instance_score

SUFFIXES = [".tif", ".nii.gz", ".nrrd", ".mha", ".h5", ".zarr"]


def write_dataset(directory, samples):
    for index, (volume, ids) in enumerate(samples):
        write_volume(directory / "images" / f"{index}.tif", volume)
        write_volume(directory / "labels" / f"{index}.tif", ids)
    return shlex.join([str(directory / "images"), str(directory / "labels")])


@pytest.fixture
def detect_task(tmp_path, monkeypatch, capsys):
    """Return a function that gives the output of ``train`` up to its fit."""

    def interrupt_fit(estimator, X, y):
        raise KeyboardInterrupt

    def run(samples, options=""):
        monkeypatch.setattr(BaseImageEstimator, "fit", interrupt_fit)
        paths = write_dataset(tmp_path, samples)
        main([*shlex.split(f"train {paths} {options}"), "-o", str(tmp_path / "unused")])
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("counts", [(40,), (40, 33)])
def test_command_recognizes_many_instances(detect_task, counts):
    output = detect_task([make_balls(count, count, 32) for count in counts])
    assert "The task is instances" in output
    assert "Chose InstanceSegmenter" in output


@pytest.mark.parametrize("counts", [(6,), (5, 7), (10, 10)])
def test_command_asks_for_the_task_of_few_instances(detect_task, counts):
    samples = [make_balls(count, seed) for seed, count in enumerate(counts)]
    assert "--task instances. If each value is a class, add --task volumes" in detect_task(samples)
    assert "Chose InstanceSegmenter" in detect_task(samples, "--task instances")
    assert "The task is volumes" in detect_task(samples, "--task volumes")


def test_command_takes_regions_with_one_arrangement_for_classes(detect_task):
    assert "The task is volumes" in detect_task([make_balls(10)] * 2)


@pytest.mark.parametrize("suffix", [*SUFFIXES, "imagej"])
def test_ids_above_16_bits_are_written_exactly(tmp_path, suffix):
    ids = np.arange(42**3, dtype=np.int32).reshape(42, 42, 42)
    if suffix == "imagej":
        path = tmp_path / "a.tif"
        metadata = {"axes": "ZYX", "spacing": 2.0, "unit": "um"}
        tifffile.imwrite(path, ids.astype(np.uint8), imagej=True, metadata=metadata)
    else:
        path = write_volume(tmp_path / f"a{suffix}", ids.astype(np.uint8))
    result_path = path.with_name(f"result_{path.name}")
    _write_labels(open_volume(path), [result_path], ImageInstances.from_image(ids))
    labels, spacing = read_volume(result_path, return_spacing=True)
    np.testing.assert_array_equal(labels, ids)
    assert spacing == read_volume(path, return_spacing=True)[1]


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("training")
    paths = write_dataset(directory, [make_balls(4, seed) for seed in range(2)])
    parameters = ["max_epochs=10", "width=8", "score_threshold=0", "random_state=0"]
    arguments = ["train", *shlex.split(paths), "--task", "instances"]
    for parameter in [*parameters, "verbose=false"]:
        arguments += ["-p", parameter]
    path = directory / "model.safetensors"
    assert main([*arguments, "-o", str(path)]) == 0
    return path


@pytest.mark.parametrize("suffix", [*SUFFIXES, "flipped", "slices"])
def test_predict_to_folder_writes_the_prediction_and_its_table(tmp_path, model_path, suffix):
    model = load_model(model_path)
    assert isinstance(model, InstanceSegmenter)
    volume, _ = make_balls(4)
    if suffix == "flipped":
        path = write_flipped_nifti(tmp_path / "a.nii.gz", volume)
    elif suffix == "slices":
        (path := tmp_path / "a").mkdir()
        for index, pixels in enumerate(volume):
            Image.fromarray(pixels).save(path / f"{index}.tif")
    else:
        path = write_volume(tmp_path / f"a{suffix}", volume)
    (result_path,) = model.predict_to_folder([path], tmp_path / "results")
    assert result_path == tmp_path / "results" / path.name
    (expected,) = model.predict([path])
    assert expected.any()
    np.testing.assert_array_equal(read_volume(result_path), expected)
    assert instance_score([expected], [result_path]) == 1
    table = pd.read_csv(tmp_path / "results" / "objects.csv")
    assert table["id"].tolist() == np.unique(expected[expected > 0]).tolist()
    assert not (tmp_path / "results" / "objects.json").exists()


def test_command_draws_overlays_and_writes_a_report(tmp_path, model_path, capsys):
    volume, ids = make_balls(4)
    paths = shlex.split(write_dataset(tmp_path, [(volume, ids)]))
    results = tmp_path / "results"
    assert main(["predict", str(model_path), paths[0], "-o", str(results), "--overlays"]) == 0
    assert (results / "overlays" / "0.tif.png").exists()
    assert main(["evaluate", str(model_path), *paths, "-o", str(tmp_path / "report.html")]) == 0
    expected = instance_score([ids], [read_volume(results / "0.tif")])
    output = capsys.readouterr().out
    assert f"instance_score: {expected:.3f}" in output
    assert "trained on 1 of these 1" in output
    assert "data:image/png" in (tmp_path / "report.html").read_text()
