"""Overlapping classes: nested hippocampus regions, and shapes that partly overlap."""

import numpy as np
from data import split_hippocampus
from measuring import scale_time
from results import record_result
from skimage import draw

from sksegment import UNetSegmenter, VolumeSegmenter

REGIONS = ("anterior", "posterior", "whole")


def compute_dice(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the Dice score of each channel."""
    axes = tuple(range(true.ndim - 1))
    return 2 * (true & predicted).sum(axes) / (true.sum(axes) + predicted.sum(axes))


def to_regions(labels: np.ndarray) -> np.ndarray:
    return np.stack([labels == 1, labels == 2, labels > 0], axis=-1)


def benchmark_hippocampus() -> None:
    (X, Y), (X_test, Y_test) = split_hippocampus()
    figures = []
    for multilabel in (True, False):
        model = VolumeSegmenter(multilabel=multilabel, max_time=scale_time(120), random_state=0)
        masks = model.fit(X, list(map(to_regions, Y)) if multilabel else Y).predict_iter(X_test)
        predictions = masks if multilabel else map(to_regions, masks)
        scores = np.mean(list(map(compute_dice, map(to_regions, Y_test), predictions)), axis=0)
        figures.append(dict(zip(REGIONS, scores)))
    case = f"Hippocampus, multilabel, Dice after {scale_time(120):g} s"
    record_result(case, figures[0], "exclusive classes", figures[1])


def make_overlapping_shapes(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return noisy images of a translucent disc, rectangle and triangle, and their masks."""
    rng = np.random.default_rng(seed)
    size = (64, 64)
    Y = np.zeros((count, *size, 3), bool)
    for mask in Y:
        centres = rng.uniform(20, 44, (3, 2))
        mask[*draw.disk(centres[0], rng.uniform(10, 18), shape=size), 0] = True
        extent = rng.uniform(9, 17, 2)
        (top, left), (bottom, right) = (centres[1] + [-extent, extent]).astype(int)
        mask[top:bottom, left:right, 1] = True
        angles = rng.uniform(0, 2 * np.pi) + 2 * np.pi * np.arange(3) / 3
        corners = centres[2] + 22 * np.column_stack([np.sin(angles), np.cos(angles)])
        mask[..., 2] = draw.polygon2mask(size, corners)
    colors = 70 * np.eye(3) + rng.uniform(10, 50, (count, 3, 3))
    X = 20 + np.einsum("nyxk,nkb->nyxb", Y, colors) + rng.normal(0, 15, Y.shape)
    return X.clip(0, 255).astype(np.uint8), Y


def benchmark_shapes() -> None:
    model = UNetSegmenter(multilabel=True, max_epochs=10, random_state=0)
    model.fit(*make_overlapping_shapes(64, seed=0))
    X, Y = make_overlapping_shapes(50, seed=1)
    is_overlap = Y.sum(axis=-1, keepdims=True) > 1
    scores = compute_dice(Y & is_overlap, model.predict(X) & is_overlap)
    record_result("Overlapping shapes, multilabel", {"lowest Dice inside overlaps": scores.min()})
