"""Exported models: agreement with float32 `predict` on real images, and throughput."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial

import data
import numpy as np
import torch
from data import Split
from measuring import scale_time, time_alternately
from results import Figures, record_result
from sklearn.base import BaseEstimator

from sksegment import BoxDetector, InstanceSegmenter, UNetSegmenter, VolumeSegmenter, export_onnx
from sksegment.metrics import average_precision_score, instance_score
from sksegment.runtime import load_model

IMAGE_COUNT = 6


def compare_masks(expected: Sequence, actual: Sequence) -> Figures:
    fraction = min(np.mean(first == second) for first, second in zip(expected, actual))
    return {"of the pixels equal": fraction}


def compare_instances(expected: Sequence, actual: Sequence) -> Figures:
    return {"instance score against ``predict``": instance_score(expected, actual)}


def compare_boxes(expected: Sequence, actual: Sequence) -> Figures:
    return {"AP against ``predict``": average_precision_score(expected, actual)}


def compare_models(
    model: BaseEstimator,
    train: Split,
    X: Sequence,
    compare: Callable[[Sequence, Sequence], Figures],
) -> None:
    model.set_params(max_time=scale_time(20), random_state=0)
    model.fit(*data.take_samples(train, slice(20)))
    model.set_params(precision="float32", device="cpu")
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/model.onnx"
        export_onnx(model, path)
        exported = load_model(path, device="cpu", n_threads=torch.get_num_threads())
    images = list(X[:IMAGE_COUNT])
    calls = [partial(candidate.predict, images) for candidate in (model, exported)]
    peer_figures, figures = (
        {"ms an image": 1000 * seconds / len(images)}
        for seconds in time_alternately(*calls, repeat_count=3)
    )
    figures |= compare(*(call() for call in calls))
    record_result(f"Exported ``{type(model).__name__}``", figures, "``predict``", peer_figures)


def benchmark_agreement() -> None:
    X = data.load_camvid("test")[0]
    compare_models(UNetSegmenter(), data.load_camvid("train"), X, compare_masks)
    train, (X, _) = data.split_nuclei()
    compare_models(InstanceSegmenter(), train, X, compare_instances)
    compare_models(BoxDetector(), data.load_bccd("train"), data.load_bccd("test")[0], compare_boxes)
    train, (X, _) = data.split_hippocampus()
    compare_models(VolumeSegmenter(), train, X, compare_masks)
