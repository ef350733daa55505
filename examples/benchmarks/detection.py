"""Box detection: both presets on blood cells and aerial images, and a very large image."""

from collections.abc import Sequence

import data
import numpy as np
from data import Split
from instances import PRESET_BUDGETS
from measuring import get_peak_gigabytes, scale_time, time_call
from results import record_result

from sksegment import BoxDetector
from sksegment.datasets import make_shapes
from sksegment.metrics import evaluate_detection


def fit_preset(title: str, preset: str, train: Split, test: Split) -> None:
    max_time = scale_time(PRESET_BUDGETS[preset])
    model = BoxDetector(preset=preset, max_time=max_time, random_state=0)
    _, seconds = time_call(model.fit, *train)
    threshold = model.score_threshold_
    predicted = model.set_params(score_threshold=0.001).predict(test[0])
    count = sum(int((boxes["scores"] >= threshold).sum()) for boxes in predicted)
    true_count = sum(len(boxes["boxes"]) for boxes in test[1])
    figures = {
        "AP": evaluate_detection(test[1], predicted).summary["ap"],
        "% count error": 100 * (count / true_count - 1),
        "s to fit": seconds,
    }
    record_result(f"{title}, {preset}", figures)


def benchmark_bccd() -> None:
    fit_preset("BCCD", "fast", *map(data.load_bccd, ("trainval", "test")))


def benchmark_bccd_accurate() -> None:
    fit_preset("BCCD", "accurate", *map(data.load_bccd, ("trainval", "test")))


def benchmark_aerial() -> None:
    fit_preset("Aerial cars", "fast", *map(data.load_aerial_cars, ("train", "valid")))


def benchmark_aerial_accurate() -> None:
    fit_preset("Aerial cars", "accurate", *map(data.load_aerial_cars, ("train", "valid")))


def make_mosaic(X: Sequence, y: Sequence, rows: int, columns: int) -> Split:
    """Tile the equally sized images `X` into one, repeating them if there are too few."""
    tiles = np.asarray(X)
    height, width = tiles.shape[1:3]
    scene = np.empty((rows * height, columns * width, *tiles.shape[3:]), tiles.dtype)
    boxes = []
    labels = []
    for index in range(rows * columns):
        top, left = np.multiply(divmod(index, columns), (height, width))
        scene[top : top + height, left : left + width] = tiles[index % len(tiles)]
        boxes.append(y[index % len(tiles)]["boxes"] + np.tile([left, top], 2))
        labels.extend(y[index % len(tiles)]["labels"])
    return [scene], [{"boxes": np.vstack(boxes), "labels": labels}]


def benchmark_large_scene() -> None:
    X, y = make_shapes(300, 100, target="boxes", max_objects=3, random_state=0)
    model = BoxDetector(image_size=96, max_epochs=3, random_state=0).fit(X[:100], y[:100])
    scene, (target,) = make_mosaic(X[100:], y[100:], 100, 100)
    (predicted,), seconds = time_call(model.predict, scene)
    figures = {
        f"of {len(target['boxes']):,} boxes": len(predicted["boxes"]),
        "s": seconds,
        "GB": get_peak_gigabytes(),
    }
    record_result("Boxes in 10,000 x 10,000 pixels", figures)
