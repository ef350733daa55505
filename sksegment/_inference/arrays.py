"""Operations on backend outputs, which are NumPy arrays or torch tensors on any device.

Postprocessing is written once against the array API standard. This module adds the operations
that the standard lacks or that are slow through it.
"""

from collections.abc import Sequence

import numpy as np
from array_api_compat import is_torch_array
from numpy.typing import ArrayLike

from sksegment._utils.arrays import Array, get_namespace


def to_numpy(array: Array) -> np.ndarray:
    if not is_torch_array(array):
        return array
    if not array.is_cpu:
        array = array.contiguous()  # a download keeps the strides, and the host transposes slowly
    return array.numpy(force=True)


def to_array_like(values: ArrayLike, like: Array) -> Array:
    """Convert `values` to the library, device and dtype of `like`."""
    return get_namespace(like).asarray(values, dtype=like.dtype, device=like.device)


def sigmoid(logits: Array) -> Array:
    if is_torch_array(logits):
        return logits.sigmoid()
    with np.errstate(over="ignore"):  # 1 / inf is the correct limit
        return 1 / (1 + np.exp(-logits))


def softmax(logits: Array, axis: int) -> Array:
    if is_torch_array(logits):
        return logits.softmax(axis)
    # scipy.special takes longer to import than a small network takes to predict.
    probabilities = logits - logits.max(axis, keepdims=True)
    np.exp(probabilities, out=probabilities)
    probabilities /= probabilities.sum(axis, keepdims=True)
    return probabilities


def logsumexp(logits: Array, axis: int) -> Array:
    """Reduce `axis` to length 1."""
    if is_torch_array(logits):
        return logits.logsumexp(axis, keepdim=True)
    return np.logaddexp.reduce(logits, axis, keepdims=True)


def argmax_classes(logits: Array) -> np.ndarray:
    """Return the index of the first maximum along axis 1. `logits` may be overwritten."""
    if is_torch_array(logits):
        class_count = logits.shape[1]
        indices = _find_maxima(logits)
        indices = to_numpy(indices.byte() if class_count < 256 else indices.short())
        has_nan = indices.max() == class_count
    else:
        indices = logits.argmax(axis=1)
        has_nan = np.isnan(logits.max())
    if has_nan:
        raise ValueError("The network gave NaN scores. If it overflows, set precision='float32'.")
    return indices


def _find_maxima(logits: Array) -> Array:
    """Return the argmax along axis 1 of a tensor, or the length of that axis where it has NaN."""
    class_count = logits.shape[1]
    if logits.is_cuda:
        maxima, indices = logits.max(1)
        return indices.masked_fill_(maxima.isnan(), class_count)
    # On a CPU, torch's argmax is several times slower than these vectorized operations.
    ranks = to_array_like(np.arange(class_count, 0, -1), logits)
    ranks = ranks.view(-1, *[1] * (logits.ndim - 2))
    # NaN equals nothing, so no class has a rank there.
    best_rank = logits.eq_(logits.amax(1, keepdim=True)).mul_(ranks).amax(1)
    return best_rank.neg_().add_(class_count)


def interpolate_axis(array: Array, positions: np.ndarray, axis: int) -> Array:
    """Sample `axis` linearly at `positions`, in units of indices. Its end values repeat."""
    xp = get_namespace(array)
    last_index = array.shape[axis] - 1
    positions = positions.clip(0, last_index)
    lower_indices = positions.astype(np.int64)
    fractions = (positions - lower_indices).reshape(-1, *[1] * (array.ndim - 1 - axis))
    shape = (*array.shape[:axis], len(positions), *array.shape[axis + 1 :])
    # torch gathers along the last axis three times faster if there is only one other.
    array = xp.reshape(array, (-1, *array.shape[axis:]))
    lower, upper = (
        xp.take(array, xp.asarray(indices, device=array.device), axis=1)
        for indices in (lower_indices, np.minimum(lower_indices + 1, last_index))
    )
    return xp.reshape(blend_in_place(lower, upper, fractions), shape)


def blend_in_place(target: Array, other: Array, fractions: np.ndarray) -> Array:
    """Move `target` towards `other` by `fractions`, which broadcast."""
    weights = to_array_like(fractions, target)
    if is_torch_array(target):
        return target.lerp_(other, weights)
    target += weights * (other - target)
    return target


def resize_linear(array: Array, size: Sequence[int], first_axis: int) -> Array:
    """Resize the axes from `first_axis` on to `size`, without antialiasing."""
    for axis, length in reversed(list(enumerate(size, first_axis))):
        if length != array.shape[axis]:
            positions = (np.arange(length) + 0.5) * array.shape[axis] / length - 0.5
            array = interpolate_axis(array, positions, axis)
    return array
