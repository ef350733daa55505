"""Prediction's NumPy preprocessing, against the tensor code that training uses."""

import json
import math

import numpy as np
import pytest
from helpers import run_python
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from sksegment._data.crops import resize_with_torch
from sksegment._data.internal_transforms import ResizeLongestSide
from sksegment._data.resizing import resize_images
from sksegment._data.transform_encoding import decode_transform, encode_transform
from sksegment._preprocessing.deterministic import apply_deterministic_transforms
from sksegment.transforms import (
    CenterCrop,
    EqualizeHistogram,
    MapImages,
    RescaleIntensity,
    Resize,
    apply,
)


def round_trip_transform(transform):
    return decode_transform(json.loads(json.dumps(encode_transform(transform), allow_nan=False)))


def draw_size(rng, axis_count, max_length):
    return tuple(rng.integers(1, max_length, axis_count, endpoint=True).tolist())


@pytest.mark.parametrize("seed", range(4))
def test_uint8_resize_equals_torch(seed):
    rng = np.random.default_rng(seed)
    for axis_count, max_length, max_new_length in [(2, 90, 90), (2, 700, 40), (3, 20, 20)] * 4:
        shape = (2, *draw_size(rng, axis_count, max_length), rng.integers(1, 6))
        images = rng.integers(256, size=shape, dtype=np.uint8)
        size = draw_size(rng, axis_count, max_new_length)
        assert_array_equal(
            resize_images(images, size), resize_with_torch(images, size), strict=True
        )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-12)])
@pytest.mark.parametrize("size", [(17, 23), (50, 31), (83, 97)])
def test_float_resize_spreads_nan_as_torch_does(dtype, tolerance, size):
    images = np.random.default_rng(0).random((2, 50, 61, 2)).astype(dtype)
    images[0, [0, 20, 49], [60, 30, 7], 0] = np.nan
    expected = resize_with_torch(images, size)
    assert_allclose(resize_images(images, size), expected, atol=tolerance, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("axis_count", [2, 3])
def test_decoded_geometry_equals_training_geometry(dtype, axis_count):
    rng = np.random.default_rng(axis_count)
    for _ in range(25):
        images = (255 * rng.random((2, *draw_size(rng, axis_count, 24), 2))).astype(dtype)
        classes = rng.choice([Resize, CenterCrop], rng.integers(1, 4, endpoint=True))
        steps = [cls(draw_size(rng, axis_count, 24)) for cls in classes]
        decoded = list(map(round_trip_transform, steps))
        actual = apply_deterministic_transforms(decoded, images, resize_images)
        expected, _ = apply(steps, images)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        # An interpolated value that is halfway between two integers may round either way.
        assert_allclose(actual, expected, atol=0.01 if dtype == np.float32 else 1, err_msg=steps)
        assert np.abs(actual - expected.astype(float)).mean() < 0.3


@pytest.mark.parametrize("method", ["percentile", "zscore"])
@pytest.mark.parametrize("background", [None, ((0.1, 0.02), (0.3, math.inf), (0.0, 0.5))])
@pytest.mark.parametrize("size", [(300, 260), (9, 20, 30)])
def test_decoded_rescaling_equals_training_rescaling(method, background, size):
    images = np.random.default_rng(0).normal(900, 50, (3, *size, 3)).astype(np.float32)
    images[0] += np.linspace(0, 900, size[-1])[:, None]
    images[1, :3] = np.nan
    images[2, ..., 1] = np.nan
    images[2, ..., 2] = 7
    step = RescaleIntensity(method)
    step.background_ = background
    decoded = round_trip_transform(step)
    assert decoded.background_ == background
    assert_allclose(decoded.process_images(images), apply(step, images)[0], atol=1e-4, strict=True)


def test_equalization_and_longest_side_survive_encoding():
    steps = map(round_trip_transform, [EqualizeHistogram(), ResizeLongestSide(np.int64(2))])
    images = np.uint8([10, 10, 12, 12] * 2).reshape(1, 2, 4, 1)
    result = apply_deterministic_transforms(list(steps), images, resize_images)
    # The levels become 128 and 255, and the filter's weights are 3/7, 3/7 and 1/7.
    assert result[0, ..., 0].tolist() == [[146, 237]]


def test_transforms_with_code_are_not_encoded():
    user_subclass = type("Resize", (Resize,), {"__module__": "user_module"})
    for step in (MapImages(np.sqrt), user_subclass(4)):
        with pytest.raises(ValueError, match="holds no code"):
            encode_transform(step)


@pytest.mark.parametrize(
    "entry",
    [
        None,
        {"type": "MapImages", "params": {}},
        {"type": "Resize", "params": {"size": [0, 4]}},
        {"type": "ResizeLongestSide", "params": {"side": "4"}},
        {"type": "RescaleIntensity", "params": {}, "background": [[1]]},
    ],
)
def test_invalid_entries_are_rejected(entry):
    with pytest.raises(ValueError, match="not a valid transform"):
        decode_transform(entry)


def run_without_packages(packages, source, *arguments):
    preamble = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))\n"
    return run_python("-c", preamble + source, *map(str, arguments))


TRAINING_PACKAGES = ["sklearn", "timm", "torch", "torchvision"]
SLOW_PACKAGES = ["joblib", "matplotlib", "pandas", "scipy", "skimage", "tifffile", "tqdm"]


def test_preprocessing_a_jpeg_needs_only_numpy_and_pillow(tmp_path):
    Image.new("RGB", (40, 30), (90, 90, 90)).save(tmp_path / "image.jpg")
    source = """
import numpy as np
import sksegment.runtime
from sksegment._data.geometry import Resize
from sksegment._io.scaling import Scaling
from sksegment._io.summary import summarize_pixels
from sksegment._preprocessing.preprocessor import InputPolicy, Preprocessor

pixels = np.arange(192, dtype=np.uint8).reshape(1, 8, 8, 3)
scaling = Scaling.from_summaries({"image": summarize_pixels(pixels, "image")}, None)
preprocessor = Preprocessor(
    policy=InputPolicy(), n_bands=3, scaling=scaling, fixed_transforms=(Resize((1, 2)),)
)
(group,) = preprocessor.iter_groups(preprocessor.validate_images(sys.argv[1:]), 1 << 20)
print(group.pixels.tolist())
"""
    output = run_without_packages(TRAINING_PACKAGES + SLOW_PACKAGES, source, tmp_path / "image.jpg")
    assert json.loads(output) == [[[[90] * 3] * 2]]


def test_loaders_metrics_and_plots_work_without_training_packages(tmp_path):
    for directory in ("images", "masks"):
        (tmp_path / directory).mkdir()
        Image.fromarray(np.uint8([[0, 0, 1, 1]] * 4)).save(tmp_path / directory / "a.png")
    source = """
from sksegment import datasets, metrics, plot
dataset = datasets.load_segmentation_folder(*sys.argv[1:])
predicted = [[0, 1, 1, 1]] * 4
plot.overlay(dataset.data[0], predicted)
print(metrics.evaluate_segmentation(dataset.target, [predicted]).summary["mean_iou"])
"""
    output = run_without_packages(
        TRAINING_PACKAGES, source, tmp_path / "images", tmp_path / "masks"
    )
    assert float(output) == pytest.approx((1 / 2 + 2 / 3) / 2)
