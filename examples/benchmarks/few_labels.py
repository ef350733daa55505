"""Sparse labels: strokes and land cover against a random forest, and a few CamVid frames."""

from collections.abc import Sequence

import data
import numpy as np
from masks import fit_and_score
from measuring import time_call
from results import record_result
from scipy.ndimage import uniform_filter
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GroupKFold

from sksegment import FeatureSegmenter
from sksegment.datasets import load_scene
from sksegment.metrics import jaccard_score
from sksegment.model_selection import split_scene


def fit_forest(features: Sequence, masks: Sequence) -> RandomForestClassifier:
    """Use ilastik's configuration: 50 trees of depth 10 on the labelled pixels."""
    rows = np.concatenate([values[mask >= 0] for values, mask in zip(features, masks)])
    labels = np.concatenate([mask[mask >= 0] for mask in masks])
    return RandomForestClassifier(50, max_depth=10, random_state=0).fit(rows, labels)


def score_forest(forest: RandomForestClassifier, features: Sequence, masks: Sequence) -> float:
    predicted = [forest.predict(np.vstack(values)).reshape(values.shape[:2]) for values in features]
    return jaccard_score(masks, predicted)


def extract_filter_features(images: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [
        multiscale_basic_features(
            image, sigma_min=1, sigma_max=16, channel_axis=-1 if image.ndim == 3 else None
        )
        for image in images
    ]


def extract_band_features(image: np.ndarray) -> np.ndarray:
    """Return the bands and their 5 and 15 pixel means. No-data stays NaN, which trees accept."""
    is_valid = ~np.isnan(image)
    features = [image]
    for size in (5, 15):
        total = uniform_filter(np.nan_to_num(image), (size, size, 1))
        valid_fraction = uniform_filter(is_valid.astype(np.float32), (size, size, 1))
        features.append(np.where(is_valid, total / np.maximum(valid_fraction, 1e-6), np.nan))
    return np.concatenate(features, axis=-1)


def benchmark_strokes() -> None:
    for name, title in data.SCRIBBLE_SETS.items():
        (X, Y), (X_test, Y_test) = train, test = data.split_scribbles(name)
        figures = fit_and_score(FeatureSegmenter(), train, test)
        features, feature_seconds = time_call(extract_filter_features, X)
        forest, forest_seconds = time_call(fit_forest, features, Y)
        peer_figures = {
            "mean IoU": score_forest(forest, extract_filter_features(X_test), Y_test),
            "s to fit": feature_seconds + forest_seconds,
        }
        record_result(f"Strokes, {title}", figures, "forest", peer_figures)


def benchmark_frames() -> None:
    test = data.take_samples(data.load_camvid("test"), slice(None, None, 8))
    for count in (5, 20):
        figures = fit_and_score(FeatureSegmenter(), data.load_camvid_frames(count), test)
        record_result(f"{count} CamVid frames", figures)


def benchmark_landsat() -> None:
    """Cross-validate on three folds of blocks. The forest's features use the whole scene."""
    directory = data.get_data_path("landsat")
    for kind in ("polygons", "points"):
        labels = directory / f"landsat96_{kind}.shp"
        X, Y = load_scene(directory / "lsat7_*.tif", labels, field="id", return_X_y=True)
        images, masks, groups = split_scene(X, Y, 64)
        features, _, _ = split_scene([extract_band_features(X[0])], Y, 64)
        scores = []
        forest_scores = []
        for train, test in GroupKFold(3).split(images, groups=groups):
            model = FeatureSegmenter(random_state=0).fit(images[train], masks[train])
            scores.append(model.score(images[test], masks[test]))
            forest = fit_forest(features[train], masks[train])
            forest_scores.append(score_forest(forest, features[test], masks[test]))
        figures, peer_figures = ({"mean IoU": np.mean(folds)} for folds in (scores, forest_scores))
        record_result(f"Landsat, from {kind}", figures, "forest", peer_figures)
