"""Test-time augmentation of segmentation networks."""

from functools import partial

import numpy as np

from sksegment._inference.arrays import Array, resize_linear, sigmoid, softmax
from sksegment._inference.interfaces import Backend
from sksegment._postprocessing.calibration import compute_log_odds
from sksegment._utils.arrays import get_namespace

#: These span most of the range over which training zooms.
_SCALES = (1, 0.8, 1.25)


def average_augmented_outputs(
    backend: Backend, pixels: np.ndarray, mirror: bool, multilabel: bool = False
) -> Array:
    """Return logits of the probabilities that are averaged over three scales and mirroring."""
    activate = sigmoid if multilabel else partial(softmax, axis=1)
    size = pixels.shape[1:-1]
    pixels = pixels.astype(np.float32, copy=False)

    def predict_at_scale(scale: float) -> Array:
        scaled = resize_linear(pixels, [max(1, round(length * scale)) for length in size], 1)
        probabilities = activate(backend(scaled))
        if mirror:
            mirrored = activate(backend(np.flip(scaled, -2)))
            probabilities += get_namespace(mirrored).flip(mirrored, axis=-1)
        return resize_linear(probabilities, size, 2)

    total = predict_at_scale(_SCALES[0])
    for scale in _SCALES[1:]:
        total += predict_at_scale(scale)
    if multilabel:
        return compute_log_odds(total / (len(_SCALES) * (1 + mirror)))
    total += 1e-12  # keeps the log finite
    return get_namespace(total).log(total)
