"""The throughput of metrics, augmentation and reading, against other libraries."""

import os
from collections import deque
from collections.abc import Callable
from functools import partial

import data
import numpy as np
import peers
import torch
from measuring import time_alternately
from PIL import Image
from results import record_result

from sksegment.metrics import bf_score, jaccard_score
from sksegment.transforms import CenterCrop, ColorJitter, RandomAffine, RandomFlip, apply


def compare_speed(
    case: str, count: int, ours: Callable[[], object], peer_name: str, peer: Callable[[], object]
) -> None:
    seconds = time_alternately(ours, peer, repeat_count=3)
    figures, peer_figures = ({"ms a frame": 1000 * value / count} for value in seconds)
    record_result(case, figures, peer_name, peer_figures)


def benchmark_metrics() -> None:
    from torchmetrics.classification import MulticlassJaccardIndex

    Y = data.load_camvid_arrays("test", 61)[1]
    true, predicted = Y[:-1], Y[1:].clip(0)

    def run_torchmetrics() -> None:
        metric = MulticlassJaccardIndex(11, ignore_index=-1, validate_args=False)
        for pair in zip(torch.from_numpy(predicted), torch.from_numpy(true)):
            metric.update(*pair)
        metric.compute()

    ours = partial(jaccard_score, true, predicted)
    compare_speed("Mean IoU", len(true), ours, "torchmetrics", run_torchmetrics)
    pair = true[:8], predicted[:8]
    compare_speed(
        "Boundary F1",
        8,
        partial(bf_score, *pair),
        "SciPy",
        lambda: list(map(peers.compute_scipy_boundary_f1, *pair)),
    )


def benchmark_augmentation() -> None:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    X, Y = data.load_camvid_arrays("train", 200)
    steps = [
        ColorJitter(0.3, 0.4, 0.2),
        RandomFlip(),
        RandomAffine(30, (0.8, 1.5)),
        CenterCrop(256),
    ]
    chain = peers.make_albumentations_chain()
    compare_speed(
        "Jitter, flip, affine and crop",
        len(X),
        partial(apply, steps, X, Y),
        "albumentations",
        lambda: [chain(image=x, mask=y.view(np.uint8)) for x, y in zip(X, Y)],
    )


def benchmark_reading() -> None:
    os.environ["SKSEGMENT_CACHE_MB"] = "0"
    paths = sorted(data.get_data_path("camvid").glob("*/*"))
    compare_speed(
        "Loading CamVid's images and masks",
        len(paths) // 2,
        lambda: [deque(samples, 0) for samples in data.load_camvid()],
        "Pillow",
        lambda: deque((np.asarray(Image.open(path)) for path in paths), 0),
    )
