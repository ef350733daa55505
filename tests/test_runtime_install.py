"""The install without torch, and the command on ONNX files.

SKSEGMENT_RUNTIME_VENV names a virtual environment that has that install. Without it, the tests run
this Python with the training packages made unimportable.
"""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from helpers import make_block_images, make_fast_estimator, save_image, save_image_mask_pairs
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.metrics import precision_recall_fscore_support
from sklearn.pipeline import make_pipeline

from sksegment import SegNetSegmenter, load_model, save_model
from sksegment._cli import main
from sksegment._utils.model_formats import is_onnx_file
from sksegment.datasets import make_shapes
from sksegment.transforms import Resize

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ROOT = Path(__file__).parents[1]
#: The import name of each distribution that only the full install has.
TRAINING_PACKAGES = {
    "huggingface-hub": "huggingface_hub",
    "safetensors": "safetensors",
    "scikit-learn": "sklearn",
    "timm": "timm",
    "torch": "torch",
    "torchvision": "torchvision",
}
X, Y = make_block_images(4, size=(40, 48))


@pytest.fixture(scope="module")
def run_without_torch(tmp_path_factory):
    """Return a function that runs ``python`` or ``sksegment`` outside the checkout."""
    directory = tmp_path_factory.mktemp("packages")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if venv := os.environ.get("SKSEGMENT_RUNTIME_VENV"):
        programs = {name: [Path(venv, "bin", name)] for name in ("python", "sksegment")}
    else:
        programs = {"python": [sys.executable], "sksegment": [sys.executable, "-m", "sksegment"]}
        environment["PYTHONPATH"] = os.pathsep.join(map(str, [directory, ROOT]))
        for name in TRAINING_PACKAGES.values():
            (directory / f"{name}.py").write_text("raise ModuleNotFoundError(name=__name__)")

    def run_program(name, *arguments, exit_status=0):
        command = list(map(str, [*programs[name], *arguments]))
        process = subprocess.run(
            command, capture_output=True, text=True, cwd=directory, env=environment, timeout=200
        )
        assert process.returncode == exit_status, process.stderr[-3000:]
        return process.stderr if exit_status else process.stdout

    return run_program


def run_command(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a directory with images, masks, a model file, and its export with `min_size=5`."""
    directory = tmp_path_factory.mktemp("deployment")
    save_image_mask_pairs(directory, X, Y)
    network = SegNetSegmenter(encoder="basic", depth=1, max_epochs=10, precision="float32")
    model = make_pipeline(Resize(32), network.set_params(random_state=0)).fit(X, Y)
    save_model(model, path := directory / "model.safetensors")
    assert run_command("export", path, "-o", directory / "model.onnx", "-p", "min_size=5") == 0
    return directory


def test_runtime_requires_the_same_versions_without_training_packages():
    full, runtime = (
        tomllib.loads((ROOT / name).read_text())["project"]
        for name in ("pyproject.toml", "runtime/pyproject.toml")
    )
    extras = full["optional-dependencies"]
    expected = [
        requirement
        for requirement in full["dependencies"] + extras["onnx"]
        if requirement.partition(">=")[0] not in (*TRAINING_PACKAGES, "onnx", "onnxscript")
    ]
    assert runtime["dependencies"] == sorted(expected)
    assert runtime["optional-dependencies"].items() <= extras.items()
    full_extras = {"all", "docs", "napari", "onnx", "prompt", "test"}
    assert extras.keys() == {*runtime["optional-dependencies"], *full_extras}
    for key in ("name", "requires-python", "scripts"):
        assert runtime[key] == full[key]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("model", b"\x08\x0a\x12\x07pytorch", True),
        ("model.ONNX", b"damaged", True),
        ("model.onnx", b"\x08\x01\0\0\0\0\0\0{}", False),
        ("model.safetensors", b"\x08\x01", False),
        ("model", b"", False),
    ],
)
def test_format_is_detected_by_content_and_then_by_name(name, content, expected, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert is_onnx_file(tmp_path / name) is expected


@pytest.mark.slow
def test_training_without_torch_names_the_install_command(run_without_torch):
    for code in (
        "from sksegment import UNetSegmenter",
        "from sksegment.transforms import Resize",
        "import sksegment.model_selection",
    ):
        error = run_without_torch("python", "-c", code, exit_status=1)
        assert "pip install ." in error.splitlines()[-1]
    error = run_without_torch("sksegment", "train", "a", "b", "-o", "c", exit_status=1)
    assert error.startswith("error: sksegment train needs") and "pip install ." in error


@pytest.mark.slow
def test_runtime_and_command_predict_as_the_estimator(run_without_torch, directory, tmp_path):
    model = load_model(directory / "model.safetensors")
    model[-1].set_params(min_size=5)
    expected = model.predict(X)
    assert len(np.unique(expected)) > 1
    code = """
import importlib, sys, numpy
from sksegment.runtime import load_model
for name in sys.argv[4:]:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError:
        continue
    sys.exit(f"{name} is installed")
model, X = load_model(sys.argv[1]), numpy.load(sys.argv[2])
numpy.savez(sys.argv[3], masks=model.predict(X), probabilities=model.predict_proba(X))
"""
    np.save(tmp_path / "X.npy", X)
    paths = [directory / "model.onnx", tmp_path / "X.npy", tmp_path / "results.npz"]
    run_without_torch("python", "-c", code, *paths, *TRAINING_PACKAGES.values())
    with np.load(paths[-1]) as results:
        masks = results["masks"]
        assert np.mean(masks == expected) >= 0.999
        assert_allclose(results["probabilities"], model.predict_proba(X), atol=0.01)
    output = tmp_path / "output"
    run_without_torch(
        "sksegment", "predict", paths[0], directory / "images", "-o", output, "--overlays"
    )
    assert_array_equal([Image.open(output / f"{index}.png") for index in range(len(X))], masks)


@pytest.mark.slow
def test_command_describes_and_evaluates_onnx_file(run_without_torch, directory, tmp_path, capsys):
    def read_lines(text):
        return dict(line.split(":", 1) for line in text.splitlines() if ":" in line)

    data = [directory / "images", directory / "masks"]
    run_command("info", directory / "model.safetensors")
    report_options = ["-o", tmp_path / "expected.html", "-p", "min_size=5"]
    run_command("evaluate", directory / "model.safetensors", *data, *report_options)
    expected = read_lines(capsys.readouterr().out)
    path = directory / "model.onnx"
    text = run_without_torch("sksegment", "info", path)
    text += run_without_torch("sksegment", "evaluate", path, *data, "-o", tmp_path / "report.html")
    lines = read_lines(text)
    for title in ("Expects", "Predicts", "Classes", "Scored on", "Training images"):
        assert lines[title] == expected[title]
    assert float(lines["mean_iou"]) == pytest.approx(float(expected["mean_iou"]), abs=0.003)


@pytest.mark.slow
def test_command_evaluates_exported_classifier(run_without_torch, tmp_path):
    images, labels = make_shapes(12, size=16, target="labels", random_state=0)
    for index, (image, label) in enumerate(zip(images, labels)):
        save_image(tmp_path / "images" / str(label) / f"{index}.png", image)
    model = make_fast_estimator("CNNDigitClassifier", precision="float32").fit(images, labels)
    save_model(model, tmp_path / "model.safetensors")
    path = tmp_path / "model.onnx"
    assert run_command("export", tmp_path / "model.safetensors", "-o", path) == 0
    text = run_without_torch(
        "sksegment", "evaluate", path, tmp_path / "images", "-o", tmp_path / "report.html"
    )
    rows = [line.replace("-", "nan").split() for line in text.splitlines() if line[0].isdigit()]
    expected = precision_recall_fscore_support(
        labels, model.predict(images), average=None, zero_division=np.nan
    )
    assert_allclose(np.array(rows, float)[:, 1:].T, expected[:2], atol=0.001)


@pytest.mark.slow
def test_export_replaces_only_its_unmodified_file(directory, tmp_path, capsys):
    original = (directory / "model.onnx").read_bytes()
    path = tmp_path / "model.onnx"
    arguments = ["export", directory / "model.safetensors", "-o", path]
    middle = len(original) // 2
    edited = original[:middle] + bytes([original[middle] ^ 1]) + original[middle + 1 :]
    for content in (b"notes", edited, (directory / "model.safetensors").read_bytes()):
        path.write_bytes(content)
        assert run_command(*arguments, "--overwrite") == 1
        assert "was not written by this command" in capsys.readouterr().err
        assert path.read_bytes() == content
    path.write_bytes(original)
    assert run_command(*arguments) == 1
    assert "add --overwrite" in capsys.readouterr().err
    assert run_command(*arguments, "--overwrite") == 0
    assert path.read_bytes() != original


@pytest.mark.slow
def test_wrong_model_format_names_the_fix(directory, tmp_path, capsys):
    assert run_command("export", directory / "model.onnx", "-o", tmp_path / "copy.onnx") == 1
    assert "is an ONNX file; expected the safetensors file" in capsys.readouterr().err
    assert run_command("train", "images", "masks", "-o", tmp_path / "model.onnx") == 1
    assert "sksegment export" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"sksegment\.runtime\.load_model"):
        load_model(directory / "model.onnx")
