"""Position rules, which divide the probability of a group of classes by image position."""

from collections.abc import Iterable, Sequence

import numpy as np

from sksegment._inference.arrays import Array, logsumexp, to_array_like
from sksegment._utils.arrays import get_namespace

#: The indices of some classes, and for each the intercept and the weights of the position
#: features that give its log odds.
type PositionRule = tuple[np.ndarray, np.ndarray]


def compute_position_features(coordinates: Sequence[Array]) -> list[Array]:
    """Coordinates from -1 to 1 separate the sides, and their squares the centre from the edge."""
    return [*coordinates, *(values * values for values in coordinates)]


def apply_position_rules(
    logits: Array, rules: Iterable[PositionRule], start: Sequence[int], image_size: Sequence[int]
) -> Array:
    """Apply `rules` to the (n, classes, *size) logits of a block whose corner is `start`."""
    xp = get_namespace(logits)
    class_count = logits.shape[1]
    spatial_shape = (1,) * len(image_size)
    for members, weights in rules:
        coordinates = []
        for axis, length in enumerate(logits.shape[2:]):
            centres = xp.arange(length, dtype=logits.dtype, device=logits.device)
            centres = 2 * (centres + start[axis] + 0.5) / image_size[axis] - 1
            coordinates.append(xp.reshape(centres, (-1, *spatial_shape[axis + 1 :])))
        odds, *slopes = to_array_like(weights.T.reshape(-1, len(members), *spatial_shape), logits)
        for slope, feature in zip(slopes, compute_position_features(coordinates)):
            odds = odds + slope * feature
        member_logits = xp.take(logits, xp.asarray(members, device=logits.device), axis=1)
        member_logits = logsumexp(member_logits, 1) + odds - logsumexp(odds, 0)
        channels = np.arange(class_count)
        channels[members] = class_count + np.arange(len(members))
        logits = xp.concat([logits, member_logits], axis=1)
        logits = xp.take(logits, xp.asarray(channels, device=logits.device), axis=1)
    return logits
