"""Small models and files that several test modules use."""

import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import sksegment
from sksegment import TorchSegmenter
from sksegment.datasets import make_shapes


def make_small_network(band_count, class_count):
    return nn.Sequential(
        nn.Conv2d(band_count, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, class_count, 1),
    )


TINY_ENCODER = {"encoder": "test_resnet", "pretrained": False}
#: The estimators that learn from their data. tests/test_prompts.py covers PromptSegmenter.
ESTIMATORS = [
    name
    for name in sksegment.__all__
    if isinstance(getattr(sksegment, name), type) and name != "PromptSegmenter"
]


def _load_config(name):
    """Return an estimator's `PARAMS` and, unless it trains on 2-D masks, its `make_data`."""
    return runpy.run_path(str(Path(__file__).parent / "estimator_configs" / f"{name}.py"))


def make_fast_estimator(name, **params):
    """Return a small estimator of the class `name` that trains for two epochs."""
    estimator_class = getattr(sksegment, name)
    defaults = {"max_epochs": 2, "random_state": 0}
    defaults = {
        key: value for key, value in defaults.items() if key in estimator_class().get_params()
    }
    return estimator_class(**defaults | _load_config(name)["PARAMS"] | params)


def make_segmenter(**params):
    """Return a small segmenter that converges on `make_block_images`."""
    defaults = {"max_epochs": 30, "learning_rate": 0.03, "random_state": 0}
    return TorchSegmenter(make_small_network, **defaults | params)


def make_training_data(name, count=6, size=32):
    if make_data := _load_config(name).get("make_data"):
        return make_data(count, size)
    return make_shapes(count, size, random_state=0)


def make_block_images(count=8, size=(32, 32), seed=0):
    """Return images and masks of a red (1) and a green (2) block on a dark background (0)."""
    rng = np.random.default_rng(seed)
    Y = np.zeros((count, *size), np.uint8)
    for mask in Y:
        for label in (1, 2):
            y, x = rng.integers(0, np.array(size) * 2 // 3)
            mask[y : y + size[0] // 3, x : x + size[1] // 3] = label
    colors = np.array([[40, 40, 40], [200, 60, 60], [60, 200, 60]])
    return (colors[Y] + rng.integers(0, 30, (*Y.shape, 3))).astype(np.uint8), Y


def save_image(path, pixels, palette=None, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(np.asarray(pixels))
    if palette is not None:
        image.putpalette(np.uint8(palette).tobytes())
    image.save(path, **options)
    return Path(path)


def save_image_mask_pairs(directory, X, Y, suffix=".png", **options):
    for index, (image, mask) in enumerate(zip(X, Y)):
        save_image(directory / "images" / f"{index}.png", image)
        save_image(directory / "masks" / f"{index}{suffix}", mask, **options)
    return directory / "images", directory / "masks"


def have_equal_weights(first, second):
    first_state, second_state = first.module_.state_dict(), second.module_.state_dict()
    return first_state.keys() == second_state.keys() and all(
        torch.equal(first_state[key].cpu(), second_state[key].cpu()) for key in first_state
    )


def get_flat_outputs(model, X):
    """Return all the numeric outputs of `model` for `X` as one 1-D array."""
    if hasattr(model, "predict_proba"):
        return np.concatenate([np.ravel(item) for item in model.predict_proba(X)])
    steps = getattr(model, "steps", [(None, model)])
    if hasattr(steps[-1][1], "predict_anomaly_map"):
        return model.score_samples(X)
    if hasattr(model, "measure"):
        table = model.measure(X).select_dtypes("number")
        # Files also get physical columns, and each mean again under its band's name.
        extra_columns = table.filter(regex=r"^mean_intensity_\D|_[um]?m\d?$").columns
        return table.drop(columns=extra_columns).to_numpy().ravel()
    predictions = model.predict(X)
    if predictions.ndim == 3:
        return predictions.ravel()
    if predictions.ndim == 2:
        return predictions[:, 1:].astype(float).ravel()
    return np.concatenate([np.append(entry["boxes"], entry["scores"]) for entry in predictions])


def write_script(directory, source):
    """Write a script that can import these helpers."""
    header = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    (path := directory / "script.py").write_text(header + textwrap.dedent(source))
    return path


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout
