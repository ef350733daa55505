"""Ensembles: Dice and calibration on the hippocampus task, against the single models."""

from collections.abc import Iterable

import numpy as np
from data import split_hippocampus
from measuring import scale_time, time_call
from results import Figures, record_result

from sksegment import EnsembleSegmenter, VolumeSegmenter
from sksegment.metrics import dice_score

BIN_COUNT = 15
#: Voxels below this probability of foreground are nearly all background, and would hide any error.
MIN_FOREGROUND_PROBABILITY = 0.05


def compute_calibration_error(probabilities: np.ndarray, outcomes: np.ndarray) -> float:
    """Return the expected calibration error, over bins of equal width."""
    bins = (probabilities * BIN_COUNT).astype(int).clip(max=BIN_COUNT - 1)
    return np.abs(np.bincount(bins, probabilities - outcomes)).sum() / len(bins)


def measure_model(model: VolumeSegmenter | EnsembleSegmenter, X: Iterable, Y: Iterable) -> Figures:
    maps = list(model.predict_iter(X, proba=True))
    probabilities = np.concatenate([values.reshape(-1, values.shape[-1]) for values in maps])
    true = np.concatenate([labels.ravel() for labels in Y])
    predicted = probabilities.argmax(axis=1)
    foreground = 1 - probabilities[:, 0]
    is_candidate = foreground >= MIN_FOREGROUND_PROBABILITY
    is_foreground = (true > 0) | (predicted > 0)
    return {
        "Dice": dice_score(Y, [values.argmax(axis=-1) for values in maps]),
        "foreground ECE": compute_calibration_error(
            foreground[is_candidate], true[is_candidate] > 0
        ),
        "top-class ECE": compute_calibration_error(
            probabilities[is_foreground].max(axis=1), (predicted == true)[is_foreground]
        ),
    }


def benchmark_hippocampus() -> None:
    train, test = split_hippocampus()
    model = EnsembleSegmenter(VolumeSegmenter(max_time=scale_time(90)), cv=5, random_state=0)
    _, seconds = time_call(model.fit, *train)
    rows = [measure_model(member, *test) for member in model.estimators_]
    record_result(
        "Hippocampus, five folds",
        measure_model(model, *test) | {"s to fit": seconds},
        "one fold",
        {name: np.mean([row[name] for row in rows]) for name in rows[0]},
    )
