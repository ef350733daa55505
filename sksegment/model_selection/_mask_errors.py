"""Evidence of errors in masks, from the regions that out-of-fold probabilities contradict."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from skimage import measure

from sksegment.model_selection._objects import BOX_COLUMNS, find_bounding_boxes

_PAIR_COLUMNS = ["label", "predicted"]
#: A confusion that occurs in a quarter of the masks is an error of the model, not of the labels.
_TYPICAL_QUANTILE = 0.75
#: The typical confusion of two classes is at least this fraction of the smaller one's mean area, so
#: that a few pixels do not outrank a missing object.
_MIN_TYPICAL_FRACTION = 0.05


def find_confusions(
    mask: np.ndarray, probabilities: np.ndarray, model_classes: np.ndarray, n_classes: int
) -> pd.DataFrame:
    """Return each class pair's total evidence, and the box of its strongest region."""
    regions = _find_contradictions(mask, probabilities, model_classes, n_classes)
    by_pair = regions.sort_values("evidence").groupby(_PAIR_COLUMNS, as_index=False)
    return by_pair.agg({"evidence": "sum"} | dict.fromkeys(BOX_COLUMNS[mask.ndim], "last"))


def iter_channel_confusions(mask: np.ndarray, probabilities: np.ndarray) -> Iterator[pd.DataFrame]:
    """Yield the confusions of each channel of a multilabel `mask`, as a binary problem.

    The absence of class `c` has the index ``2 * c``, and its presence ``2 * c + 1``.
    """
    for channel in range(mask.shape[-1]):
        positive = probabilities[..., channel]
        binary = np.stack([1 - positive, positive], axis=-1)
        confusions = find_confusions(mask[..., channel], binary, np.arange(2), 2)
        confusions[_PAIR_COLUMNS] += 2 * channel
        yield confusions


def _find_contradictions(
    mask: np.ndarray, probabilities: np.ndarray, model_classes: np.ndarray, n_classes: int
) -> pd.DataFrame:
    """Return the connected regions in which `mask` and the prediction differ.

    `model_classes` has the class index of each probability column. A region's evidence is the sum
    of its squared probability margins, divided by the mask's labelled pixel count.
    """
    predicted = model_classes[probabilities.argmax(axis=-1)].astype(np.int32)
    is_wrong = (mask >= 0) & (mask != predicted)
    labels = mask[is_wrong].astype(np.int32)
    wrong_probabilities = probabilities[is_wrong]
    # A class that the fold has not seen has the probability 0.
    margins = wrong_probabilities.max(axis=1) - (
        wrong_probabilities * (model_classes == labels[:, None])
    ).sum(axis=1)
    pairs = np.zeros(mask.shape, np.int32)
    pairs[is_wrong] = 1 + labels * n_classes + predicted[is_wrong]
    regions = measure.label(pairs)
    region_indices = regions[is_wrong] - 1
    _, first_pixels = np.unique(region_indices, return_index=True)
    return pd.DataFrame(find_bounding_boxes(regions), columns=BOX_COLUMNS[mask.ndim]).assign(
        label=labels[first_pixels],
        predicted=predicted[is_wrong][first_pixels],
        evidence=np.bincount(region_indices, np.square(margins))
        / max(1, int(np.count_nonzero(mask >= 0))),
    )


def score_confusions(tables: Sequence[pd.DataFrame], fractions: np.ndarray) -> pd.DataFrame:
    """Return the rows of `tables` with the ratio of their evidence to the typical one as `score`.

    `fractions` is (images, classes), and has each class's fraction of the labelled pixels.
    """
    confusions = pd.concat(tables, ignore_index=True)
    mask_counts = np.count_nonzero(fractions, axis=0)
    mean_areas = fractions.sum(axis=0) / mask_counts.clip(1)
    scores = pd.Series(0.0, confusions.index)
    for (label, predicted), pair_evidence in confusions.groupby(_PAIR_COLUMNS)["evidence"]:
        # Masks that contain the class without this confusion count as 0.
        evidence = np.pad(pair_evidence.to_numpy(), (0, mask_counts[label] - len(pair_evidence)))
        typical = (
            np.quantile(evidence, _TYPICAL_QUANTILE, method="lower") if len(evidence) > 1 else 0
        )
        offset = _MIN_TYPICAL_FRACTION * min(mean_areas[label], mean_areas[predicted])
        scores[pair_evidence.index] = pair_evidence / (typical + offset)
    return confusions.assign(score=scores)
