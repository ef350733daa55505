"""Calibration of class probabilities that preserves the order of the classes at every pixel.

A class's margin is the highest logit minus its own. Its calibrated logit is minus an increasing,
piecewise-linear function of that margin, whose slopes depend on the most probable class. With
equal slopes this is temperature scaling.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sksegment._inference.arrays import Array, softmax, to_array_like
from sksegment._utils.arrays import get_namespace

#: Keeps the logit of a class with probability 0 finite.
MIN_PROBABILITY = 1e-12
#: The margins at which the slope changes. With two classes, they are probabilities of 0.5, 0.38,
#: 0.27, 0.12, 0.05, 0.007 and 0.0003.
_KNOTS = (0.0, 0.5, 1.0, 2.0, 3.0, 5.0, 8.0)
SEGMENT_COUNT = len(_KNOTS)
#: A positive slope preserves the order. The upper limit applies if no pixel is misclassified.
_SLOPE_BOUNDS = (0.1, 10.0)
#: The weight of the prior on the slopes, in pixels. It matters only for rare classes and margins.
_PRIOR_WEIGHT = 10.0
#: The sampling priority of a certain and correct pixel, where a certain and wrong one has 1.
_MIN_PRIORITY = 0.01


class CalibrationSample(NamedTuple):
    #: The (n, classes) log probabilities.
    logits: np.ndarray
    #: The true class of each pixel.
    class_indices: np.ndarray
    #: The number of pixels that each one represents.
    weights: np.ndarray


def calibrate_logits(logits: Array, slopes: np.ndarray) -> Array:
    """Map (n, classes, *size) `logits` through the (classes, segments) `slopes`."""
    xp = get_namespace(logits)
    margins = xp.max(logits, axis=1, keepdims=True) - logits
    top_classes = xp.reshape(xp.argmax(logits, axis=1), (-1,))
    pixel_shape = (logits.shape[0], 1, *logits.shape[2:])
    calibrated = xp.zeros_like(logits)
    for class_slopes, segment in zip(slopes.T.tolist(), _iter_segments(margins)):
        pixel_slopes = xp.take(to_array_like(class_slopes, logits), top_classes, axis=0)
        calibrated -= segment * xp.reshape(pixel_slopes, pixel_shape)
    return calibrated


def calibrate_binary_logits(logits: Array, slopes: np.ndarray) -> Array:
    """Calibrate each channel of `logits` as two classes, with its own row of `slopes`."""
    xp = get_namespace(logits)
    shape = (len(slopes), *[1] * (logits.ndim - 2))
    margins = xp.zeros_like(logits)
    for class_slopes, segment in zip(slopes.T.tolist(), _iter_segments(abs(logits))):
        margins += segment * xp.reshape(to_array_like(class_slopes, logits), shape)
    return xp.where(logits < 0, -margins, margins)


def compute_log_odds(probabilities: Array) -> Array:
    """Invert the sigmoid, with finite results."""
    xp = get_namespace(probabilities)
    complements = (1 - probabilities).clip(MIN_PROBABILITY)
    return xp.log(probabilities.clip(MIN_PROBABILITY)) - xp.log(complements)


def _iter_segments(margins: Array) -> Iterator[Array]:
    """Yield the length of `margins` within each interval between knots."""
    for start, stop in zip(_KNOTS, (*_KNOTS[1:], None)):
        yield margins.clip(start, stop) - start


def draw_calibration_sample(
    probabilities: np.ndarray, class_indices: np.ndarray, fraction: float, rng: np.random.Generator
) -> CalibrationSample:
    """Draw about `fraction` of the rows of the (n, classes) `probabilities`.

    Uncertain and wrong pixels are few, and determine the fit. So they are drawn more often, and
    weighted down accordingly.
    """
    rows = np.arange(len(class_indices))
    priorities = 1 + _MIN_PRIORITY - probabilities[rows, class_indices]
    inclusion = np.ones(len(rows))
    if fraction < 1 and len(rows):
        inclusion = (priorities * (fraction / priorities.mean())).clip(max=1)
    rows = rows[rng.random(len(rows)) < inclusion]
    logits = np.log(probabilities[rows].clip(MIN_PROBABILITY))
    return CalibrationSample(logits, class_indices[rows], 1 / inclusion[rows])


def fit_calibration(samples: Sequence[CalibrationSample], class_count: int) -> np.ndarray:
    """Return the (classes, segments) slopes that minimize the cross-entropy of `samples`."""
    slopes = np.ones((class_count, SEGMENT_COUNT))
    if not samples:
        return slopes
    pooled = CalibrationSample(*map(np.concatenate, zip(*samples)))
    shared_slopes = _fit_slopes(pooled, np.ones(SEGMENT_COUNT))
    top_classes = pooled.logits.argmax(axis=1)
    for index in range(class_count):
        subset = CalibrationSample(*(values[top_classes == index] for values in pooled))
        slopes[index] = _fit_slopes(subset, shared_slopes)
    return slopes


def fit_binary_calibration(samples: Sequence[CalibrationSample], class_count: int) -> np.ndarray:
    """Return the slopes for `calibrate_binary_logits`.

    The logits of `samples` have two columns, and a class index is twice the channel plus the truth.
    """
    if not samples:
        return np.ones((class_count, SEGMENT_COUNT))
    pooled = CalibrationSample(*map(np.concatenate, zip(*samples)))
    channels, truth = np.divmod(pooled.class_indices, 2)
    pooled = pooled._replace(class_indices=truth)
    shared_slopes = _fit_slopes(pooled, np.ones(SEGMENT_COUNT))
    subsets = (
        CalibrationSample(*(values[channels == index] for values in pooled))
        for index in range(class_count)
    )
    return np.array([_fit_slopes(subset, shared_slopes) for subset in subsets])


def _fit_slopes(sample: CalibrationSample, prior: np.ndarray) -> np.ndarray:
    """Minimize the cross-entropy, which is convex in the slopes, plus a penalty towards `prior`."""
    from scipy.optimize import minimize  # a slow import, which prediction does not need

    if not sample.weights.any():
        return prior
    logits = sample.logits.T.astype(np.float64, order="C")
    segments = np.stack(list(_iter_segments(logits.max(axis=0) - logits)))
    true_segments = segments[:, sample.class_indices, np.arange(logits.shape[1])] @ sample.weights

    def compute_loss(slopes: np.ndarray) -> tuple[float, np.ndarray]:
        calibrated = -np.tensordot(slopes, segments, 1)
        probabilities = softmax(calibrated, 0)
        # The highest calibrated logit is 0, so its probability is 1 over the partition function.
        loss = slopes @ true_segments - sample.weights @ np.log(probabilities.max(axis=0))
        gradient = true_segments - np.tensordot(segments, probabilities * sample.weights, 2)
        offsets = slopes - prior
        return loss + _PRIOR_WEIGHT * offsets @ offsets, gradient + 2 * _PRIOR_WEIGHT * offsets

    bounds = [_SLOPE_BOUNDS] * SEGMENT_COUNT
    return minimize(compute_loss, prior, jac=True, bounds=bounds, method="L-BFGS-B").x
