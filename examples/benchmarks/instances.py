"""Instance segmentation: both presets on nuclei and pedestrians, and a very large image."""

from collections.abc import Iterable

import data
import numpy as np
from data import Split
from measuring import get_peak_gigabytes, scale_time, time_call
from results import Figures, record_result

from sksegment import InstanceSegmenter
from sksegment.metrics import evaluate_instances

#: The seconds of each preset's fit.
PRESET_BUDGETS = {"fast": 180, "accurate": 600}


def score_instances(true: Iterable, predicted: Iterable) -> Figures:
    summary = evaluate_instances(true, predicted).summary
    return {"at IoU 0.5": summary["instance_score_50"], "mean": summary["instance_score"]}


def fit_preset(title: str, preset: str, train: Split, test: Split) -> None:
    max_time = scale_time(PRESET_BUDGETS[preset])
    model = InstanceSegmenter(preset=preset, max_time=max_time, random_state=0)
    _, seconds = time_call(model.fit, *train)
    figures = score_instances(test[1], model.predict_iter(test[0]))
    record_result(f"{title}, {preset}", figures | {"s to fit": seconds})


def benchmark_nuclei() -> None:
    fit_preset("DSB 2018", "fast", *data.split_nuclei())


def benchmark_nuclei_accurate() -> None:
    fit_preset("DSB 2018", "accurate", *data.split_nuclei())


def benchmark_pedestrians() -> None:
    fit_preset("Penn-Fudan", "fast", *data.split_pedestrians())


def benchmark_pedestrians_accurate() -> None:
    fit_preset("Penn-Fudan", "accurate", *data.split_pedestrians())


def make_slide(size: int, block_size: int) -> np.ndarray:
    """Tile crowded test images. Black borders every `block_size` pixels separate the nuclei."""
    X, L = data.load_instances("dsb2018/test")
    crops = []
    for image, labels in zip(X, L):
        if len(np.unique(labels[:250, :250])) > 60:
            crop = image[:250, :250].astype(np.float32)
            low, high = np.percentile(crop, [1, 99.8])
            crops.append(np.uint8((200 * (crop - low) / (high - low)).clip(0, 255)))
    rng = np.random.default_rng(0)
    slide = np.zeros((size, size), np.uint8)
    for top in range(0, size, 250):
        for left in range(0, size, 250):
            crop = crops[rng.integers(len(crops))]
            slide[top : top + 250, left : left + 250] = np.rot90(crop, rng.integers(4))
    for border in range(block_size, size, block_size):
        slide[border - 4 : border + 4] = 0
        slide[:, border - 4 : border + 4] = 0
    return slide


def benchmark_slide() -> None:
    model = InstanceSegmenter(max_time=scale_time(30), random_state=0)
    model.fit(*data.load_instances("dsb2018/train"))
    slide = make_slide(10_000, block_size=1000)
    count, seconds = time_call(lambda: int(next(model.predict_iter([slide])).max()))
    figures = {"nuclei": count, "s": seconds, "GB": get_peak_gigabytes()}
    record_result("Instances in 10,000 x 10,000 pixels", figures)
