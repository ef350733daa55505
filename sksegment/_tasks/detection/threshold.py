"""The score threshold at which a detector predicts as many boxes as there are objects."""

import math
from collections.abc import Callable

import numpy as np

from sksegment._targets.box_overlap import is_ignored_box, match_predictions
from sksegment._targets.boxes import Boxes

#: The threshold during training, and the range of a learned one.
INITIAL_THRESHOLD = 0.3
MIN_THRESHOLD = 0.06
_MAX_THRESHOLD = 0.95
_MATCH_IOU = np.array([0.5])
#: The allowed ratio of boxes to objects. The images can be balanced while the total is far off, if
#: a few of them contain most of the objects.
_BOX_RATIO_RANGE = (0.92, 1.04)
#: Flipping is evaluated on this many images. If it retains less than this fraction of the scores,
#: it changes the objects, as it does digits, and flipped images are not representative.
_FLIP_TRIAL_IMAGE_COUNT = 6
_MIN_FLIPPED_SCORE_RATIO = 0.7
#: These limits keep calibration under a tenth of a default fit. With `max_time`, the pixel count
#: grows only with its square root, because a short fit needs as many images: on aerial scenes, the
#: box count varies by 8% with 13 images, 3% with 26 and 1% with 58.
_MAX_IMAGE_COUNT = 100
_MAX_PIXELS = 40_000_000
_PIXELS_FOR_ONE_SECOND = 3_000_000
#: A pixel costs a transformer encoder about this many times as much as the default one.
_TRANSFORMER_COST = 8


def sample_calibration_images(
    true: Boxes, image_size: int, max_time: float | None, is_transformer: bool
) -> np.ndarray:
    """Return the shuffled indices of the images to learn the threshold on."""
    affordable_count = _PIXELS_FOR_ONE_SECOND * math.sqrt(max_time or np.inf)
    pixel_count = min(_MAX_PIXELS, affordable_count / (_TRANSFORMER_COST if is_transformer else 1))
    count = min(_MAX_IMAGE_COUNT, math.ceil(pixel_count / image_size**2))
    order = np.random.default_rng(0).permutation(len(true))
    # Start at an image with objects, so that the sample has at least one.
    return np.roll(order, -np.argmax(true.counts[order] > 0))[:count]


def choose_threshold(true: Boxes, predicted: Boxes) -> float:
    """Return the threshold at which as many images get too many boxes as get too few.

    Matching only the totals would compensate for undetectable objects, as in mislabelled images,
    with false positives in all the other images.
    """
    object_counts = np.bincount(true.image[~is_ignored_box(true)], minlength=len(true))
    (is_scored,) = match_predictions(true, predicted, _MATCH_IOU).is_scored
    predicted = predicted.where(is_scored)
    order = np.argsort(-predicted.scores, kind="stable")
    # An image stops having too few boxes at a surplus of 0, and has too many from 1 on.
    surplus = predicted.indices_in_image + 1 - object_counts[predicted.image]
    changes_balance = np.isin(surplus[order], (0, 1))
    # Entry k of these arrays is for keeping the k best boxes.
    balance = np.cumsum(np.append(-np.count_nonzero(object_counts), changes_balance))
    scores = np.concatenate([[1.0], predicted.scores[order], [MIN_THRESHOLD]])
    gaps = -np.diff(scores)

    limits = np.rint(np.multiply(_BOX_RATIO_RANGE, object_counts.sum())).astype(int)
    min_count, max_count = limits.clip(max=len(order))
    allowed_counts = np.arange(min_count, max_count + 1)
    imbalance = np.abs(balance[allowed_counts])
    # An imbalance of one image is noise, and a threshold is most robust in a wide gap of scores.
    balanced_counts = allowed_counts[imbalance <= max(1, imbalance.min())]
    count = balanced_counts[gaps[balanced_counts].argmax()]
    return float(np.clip(scores[count : count + 2].mean(), MIN_THRESHOLD, _MAX_THRESHOLD))


def compute_recall(true: Boxes, predicted: Boxes, threshold: float) -> float:
    (is_match,) = match_predictions(true, predicted, _MATCH_IOU).is_true_positive
    object_count = int(np.count_nonzero(~is_ignored_box(true)))
    match_count = np.count_nonzero(is_match & (predicted.scores >= threshold))
    return float(match_count / max(object_count, 1))


def _sum_best_scores(true: Boxes, predicted: Boxes) -> float:
    return float(predicted.scores[predicted.indices_in_image < true.counts[predicted.image]].sum())


def detect_flipped_if_invariant(true: Boxes, detect: Callable[[slice, bool], Boxes]) -> Boxes:
    """Return the boxes of horizontally flipped training images, unless flipping changes objects.

    A network has memorized its training images, but not their flipped versions. `detect` takes a
    slice of the images, and whether to flip them.
    """
    flipped = detect(slice(None), True)
    trial_count = min(len(true), _FLIP_TRIAL_IMAGE_COUNT)
    original_score = _sum_best_scores(true, detect(slice(trial_count), False))
    flipped_score = _sum_best_scores(true, flipped.take(range(trial_count)))
    if flipped_score >= _MIN_FLIPPED_SCORE_RATIO * original_score:
        return flipped
    return detect(slice(None), False)
