"""Conversion of a flow field to objects, in time and memory proportional to the image area.

The channels of a flow field are the foreground probability; a vector of length up to 1, with a
component for each spatial axis, that points into the pixel's object; and, if there are several
classes, the probability of each. A pixel may be a voxel, and an area a volume.

Each pixel follows the vectors to an endpoint, and pixels with adjacent endpoints form a *fragment*.
Adjacent fragments are merged unless the vectors diverge along their border.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from sksegment._inference.arrays import Array, sigmoid, softmax
from sksegment._io.source import Window
from sksegment._targets.image_instances import ImageInstances
from sksegment._targets.instances import make_instance_dict
from sksegment._utils.arrays import get_namespace
from sksegment._utils.params import (
    NON_NEGATIVE,
    POSITIVE,
    UNIT_INTERVAL,
    Constraint,
    check_param,
    is_sequence_of,
)
from sksegment._utils.types import Size

#: The int8 value that represents 1.0.
_QUANTIZATION_SCALE = 127
#: Slightly below 0.5, because an outline that is too small costs more IoU than one too large.
_FOREGROUND_THRESHOLD = round(0.45 * _QUANTIZATION_SCALE)
#: As a fraction of the resolution, so that pixels that oscillate about one endpoint stay in
#: adjacent cells.
_STEP_LENGTH = 0.75
#: 512 steps. On a longer path, the endpoints form a connected chain, which is still one fragment.
_POINTER_DOUBLING_COUNT = 9
#: Opposite unit vectors diverge by 2. From 0.1 on, faint borders between nuclei are lost.
_MAX_DIVERGENCE = 0.05
_CHUNK_SIZE = 1 << 20


def count_shape_channels(axis_count: int) -> int:
    """Return the number of channels of a field before those of the classes."""
    return 1 + axis_count


def activate_field(logits: Array) -> Array:
    """Convert a network's (n, channels, *size) output to probabilities and vectors."""
    shape_count = count_shape_channels(logits.ndim - 2)
    channels = [sigmoid(logits[:, :1]), logits[:, 1:shape_count]]
    if logits.shape[1] > shape_count:
        channels.append(softmax(logits[:, shape_count:], 1))
    return get_namespace(logits).concat(channels, axis=1)


class QuantizedField:
    """The flow field of a whole image in three to five bytes a pixel, written block by block."""

    def __init__(self, size: Size, n_channels: int) -> None:
        shape_count = count_shape_channels(len(size))
        self.n_classes = max(1, n_channels - shape_count)
        self.channels = np.zeros((shape_count, *size), np.int8)
        #: The most probable class. With one class it is never written, and so takes no memory.
        self.class_indices = np.zeros(size, np.min_scalar_type(self.n_classes))

    def write(self, window: Window, block: np.ndarray) -> None:
        """Store a (channels, *size) `block`."""
        if not np.isfinite(block).all():
            raise ValueError(
                "The field contains NaN or infinities. If the network overflows, set "
                "precision='float32'."
            )
        shape_channels = block[: len(self.channels)]
        self.channels[:, *window] = np.rint(shape_channels.clip(-1, 1) * _QUANTIZATION_SCALE)
        if self.n_classes > 1:
            self.class_indices[window] = block[len(self.channels) :].argmax(axis=0)


def _iter_chunks(length: int, chunk_size: int = _CHUNK_SIZE) -> Iterator[slice]:
    return (slice(start, start + chunk_size) for start in range(0, length, chunk_size))


def _remap_indices(indices: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Replace `indices` with their entries of `table`, without a second array of their size."""
    for chunk in _iter_chunks(len(indices)):
        indices[chunk] = table[indices[chunk]]
    return indices


def _iter_foreground(probabilities: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield chunks of the foreground pixels: their ranks among those, and their flat indices.

    Indices are recomputed where they are needed, since a large volume's would take 0.3 GB.
    """
    flat = probabilities.reshape(-1)
    rank = 0
    for chunk in _iter_chunks(len(flat)):
        indices = np.flatnonzero(flat[chunk] > _FOREGROUND_THRESHOLD) + chunk.start
        yield slice(rank, rank + len(indices)), indices.astype(np.int32)
        rank += len(indices)


def _find_foreground_pixels(probabilities: np.ndarray) -> np.ndarray:
    """Return the flat index of every foreground pixel."""
    return np.concatenate([indices for _, indices in _iter_foreground(probabilities)])


def _draw_foreground(ids: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return a label image in which the foreground pixels have `ids`."""
    image = np.zeros(probabilities.shape, np.int32)
    for ranks, indices in _iter_foreground(probabilities):
        image.reshape(-1)[indices] = ids[ranks]
    return image


def _find_ranks(pixels: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the position of each of `queries` in the sorted `pixels`, or -1."""
    low, high = queries.min(), queries.max()
    start, stop = pixels.searchsorted(low), pixels.searchsorted(high, "right")
    ranks = np.full(high - low + 1, -1, np.int32)
    ranks[pixels[start:stop] - low] = np.arange(start, stop, dtype=np.int32)
    return ranks[queries - low]


def _unravel_indices(indices: np.ndarray, size: Size) -> list[np.ndarray]:
    """Unlike `np.unravel_index`, this keeps the int32 of `indices`, and so is faster."""
    coordinates = []
    for length in size[:0:-1]:
        indices, remainders = np.divmod(indices, length)
        coordinates.append(remainders)
    return [indices, *coordinates[::-1]]


def _ravel_coordinates(coordinates: Sequence[np.ndarray], size: Size) -> np.ndarray:
    indices = coordinates[0]
    for values, length in zip(coordinates[1:], size[1:]):
        indices = indices * length + values
    return indices


def _follow_vectors(channels: np.ndarray, pixels: np.ndarray, cell_size: Size) -> np.ndarray:
    """Return the flat index of each pixel's endpoint. No step leaves the foreground."""
    size = channels.shape[1:]
    step_lengths = np.maximum(1, _STEP_LENGTH * np.array(cell_size, np.float32))[:, None]
    flat_vectors = channels[1:].reshape(len(size), -1)
    successors = np.arange(len(pixels), dtype=np.int32)
    for chunk in _iter_chunks(len(pixels)):
        vectors = flat_vectors.take(pixels[chunk], axis=1).astype(np.float32)
        vectors *= step_lengths / np.sqrt(np.square(vectors).sum(axis=0)).clip(1)
        steps = np.rint(vectors).astype(np.int32)
        starts = _unravel_indices(pixels[chunk], size)
        ends = [
            (start + step).clip(0, length - 1) for start, step, length in zip(starts, steps, size)
        ]
        next_ranks = _find_ranks(pixels, _ravel_coordinates(ends, size))
        successors[chunk] = np.where(next_ranks < 0, successors[chunk], next_ranks)
    for _ in range(_POINTER_DOUBLING_COUNT):
        successors = successors[successors]
    return _remap_indices(successors, pixels)


def _label_fragments(endpoints: np.ndarray, size: Size, cell_size: Size) -> np.ndarray:
    """Overwrite `endpoints` with fragment ids from 1: the connected components of their cells."""
    from scipy import ndimage

    has_endpoint = np.zeros([-(-length // side) for length, side in zip(size, cell_size)], bool)
    cells = endpoints
    for chunk in _iter_chunks(len(endpoints)):
        coordinates = _unravel_indices(endpoints[chunk], size)
        cell_coordinates = [values // side for values, side in zip(coordinates, cell_size)]
        cells[chunk] = _ravel_coordinates(cell_coordinates, has_endpoint.shape)
    has_endpoint.reshape(-1)[cells] = True
    component_ids, _ = ndimage.label(has_endpoint, np.ones((3,) * len(size)))
    return _remap_indices(cells, component_ids.reshape(-1))


def _measure_divergences(
    fragment_image: np.ndarray, channels: np.ndarray, cell_size: Size
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2, n) pairs of adjacent fragments, and the mean divergence on their borders.

    Vectors are read half a cell from the border, beyond the network's blur.
    """
    id_count = int(fragment_image.max()) + 1
    keys = []
    divergences = []
    size = fragment_image.shape
    ids = fragment_image.reshape(-1)
    for axis, (length, side) in enumerate(zip(size, cell_size)):
        stride = math.prod(size[axis + 1 :])
        contacts = _find_contacts(ids, stride, length)
        pairs = np.sort([ids[contacts], ids[contacts + stride]], axis=0).astype(np.int64)
        keys.append(pairs[0] * id_count + pairs[1])
        components = channels[1 + axis].reshape(-1)
        positions = contacts // stride % length
        after = components[contacts + stride * np.minimum(1 + side // 2, length - 1 - positions)]
        before = components[contacts - stride * np.minimum(side // 2, positions)]
        divergences.append(after / _QUANTIZATION_SCALE - before / _QUANTIZATION_SCALE)
    unique_keys, pair_indices, border_lengths = np.unique(
        np.concatenate(keys), return_inverse=True, return_counts=True
    )
    means = np.bincount(pair_indices, np.concatenate(divergences)) / border_lengths
    return np.array(np.divmod(unique_keys, id_count)), means


def _find_contacts(ids: np.ndarray, stride: int, length: int) -> np.ndarray:
    """Return the indices in flat `ids` before another fragment, along an axis of `length`."""
    first = ids[:-stride]
    second = ids[stride:]
    indices = [np.zeros(0, np.intp)]
    for chunk in _iter_chunks(len(first)):
        is_contact = (first[chunk] != second[chunk]) & (first[chunk] > 0) & (second[chunk] > 0)
        indices.append(np.flatnonzero(is_contact) + chunk.start)
    contacts = np.concatenate(indices)
    return contacts[contacts // stride % length < length - 1]


def _sum_by_id(ids: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Run `np.bincount` in chunks, because it copies 16 bytes for each element."""
    id_count = int(ids.max()) + 1
    sums = np.zeros(id_count)
    for chunk in _iter_chunks(len(ids), max(_CHUNK_SIZE, id_count)):
        sums += np.bincount(ids[chunk], None if weights is None else weights[chunk], id_count)
    return sums


def _merge_fragments(
    pairs: np.ndarray, divergences: np.ndarray, areas: np.ndarray, min_area: float
) -> np.ndarray:
    """Return the object id of each fragment."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first, second = pairs
    smaller = np.where(areas[first] < areas[second], first, second)
    # A fragment below `min_area` merges with one neighbour only, or it would connect two objects.
    order = np.argsort(divergences, kind="stable")
    _, best_ranks = np.unique(smaller[order], return_index=True)
    is_best_pair = np.bincount(order[best_ranks], minlength=len(divergences)) > 0
    is_merged = np.where(areas[smaller] < min_area, is_best_pair, divergences < _MAX_DIVERGENCE)
    graph = coo_array((np.ones(is_merged.sum()), pairs[:, is_merged]), (len(areas), len(areas)))
    return connected_components(graph, directed=False)[1]


def _compute_confidences(channels: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return each pixel's confidence. A network shortens a vector whose direction is uncertain."""
    confidences = np.empty(len(pixels), np.float32)
    for chunk in _iter_chunks(len(pixels)):
        values = channels.reshape(len(channels), -1).take(pixels[chunk], axis=1).astype(np.float32)
        values /= _QUANTIZATION_SCALE
        length = np.sqrt(np.square(values[1:]).sum(axis=0)).clip(max=1)
        confidences[chunk] = values[0] * (1 + length) / 2
    return confidences


def _find_majority_classes(
    field: QuantizedField, pixels: np.ndarray, object_ids: np.ndarray
) -> np.ndarray:
    id_count = int(object_ids.max()) + 1
    if field.n_classes == 1:
        return np.zeros(id_count, np.intp)
    keys = object_ids.astype(np.int64) * field.n_classes + field.class_indices.reshape(-1)[pixels]
    counts = np.bincount(keys, minlength=id_count * field.n_classes)
    return counts.reshape(id_count, -1).argmax(axis=1)


@dataclass(frozen=True)
class GroupingConfig:
    """The keyword parameters of :func:`group_pixels`."""

    #: One value, or one for each axis.
    resolution: float | Sequence[float]
    min_area: float
    score_threshold: float


def find_objects(field: QuantizedField, config: GroupingConfig) -> ImageInstances:
    """Return the objects in `field`, with class indices as labels."""
    channels = field.channels
    size = channels.shape[1:]
    pixels = _find_foreground_pixels(channels[0])
    if not len(pixels):
        empty = np.zeros(0, np.intp)
        return ImageInstances(np.zeros(size, np.int32), empty, empty, np.zeros(0, np.float32))
    resolutions = np.broadcast_to(config.resolution, len(size)).tolist()
    cell_size = tuple(max(1, round(resolution)) for resolution in resolutions)
    endpoints = _follow_vectors(channels, pixels, cell_size)
    del pixels
    fragment_ids = _label_fragments(endpoints, size, cell_size)
    pairs, divergences = _measure_divergences(
        _draw_foreground(fragment_ids, channels[0]), channels, cell_size
    )
    fragment_areas = _sum_by_id(fragment_ids)
    object_of_fragment = _merge_fragments(pairs, divergences, fragment_areas, config.min_area)
    object_ids = _remap_indices(fragment_ids, object_of_fragment)

    areas = _sum_by_id(object_ids)
    pixels = _find_foreground_pixels(channels[0])
    class_indices = _find_majority_classes(field, pixels, object_ids)
    scores = _sum_by_id(object_ids, _compute_confidences(channels, pixels)) / areas.clip(1)
    is_kept = (areas >= max(1, config.min_area)) & (scores >= config.score_threshold)
    del pixels
    image = _draw_foreground(_remap_indices(object_ids, np.cumsum(is_kept) * is_kept), channels[0])
    kept_ids = np.arange(1, is_kept.sum() + 1)
    return ImageInstances(
        image, kept_ids, class_indices[is_kept], scores[is_kept].astype(np.float32)
    )


def group_pixels(
    field: ArrayLike,
    *,
    resolution: float | Sequence[float] = 2.0,
    min_area: float = 1.0,
    score_threshold: float = 0.0,
) -> dict[str, np.ndarray]:
    """Find the objects in the output of an exported :class:`~sksegment.InstanceSegmenter`.

    ``group_pixels(field, **model.grouping_)`` finds the same objects as ``model.predict``. It does
    not need torch.

    Parameters
    ----------
    field : array of shape (height, width, channels) or (depth, height, width, channels)
        For one image or volume: the foreground probability, a (y, x) or (z, y, x) vector that
        points into the pixel's object and, if there are several classes, the probability of each.
    resolution : float or sequence of floats, default=2.0
        The network's output stride, in pixels of `field`: for all axes, or for each.
    min_area : float, default=1.0
        Objects of fewer pixels are merged with a neighbour, or dropped.
    score_threshold : float, default=0.0
        Objects with a lower score are dropped.

    Returns
    -------
    objects : dict
        "instances" is a label image with the ids 1..n. "labels" has each object's index in
        ``classes_``, and "scores" its score from 0 to 1.

    Examples
    --------
    >>> from sksegment.instances import group_pixels
    >>> field = [[[1, 0, x] for x in (1, 1, -1, -1, 1, 1, -1, -1)]]
    >>> group_pixels(field, resolution=1)["instances"].tolist()
    [[1, 1, 1, 1, 2, 2, 2, 2]]
    """
    check_param("min_area", min_area, NON_NEGATIVE)
    check_param("score_threshold", score_threshold, UNIT_INTERVAL)
    field = np.asarray(field)
    size = field.shape[:-1]
    if (
        len(size) not in (2, 3)
        or not field.size
        or field.shape[-1] < count_shape_channels(len(size))
    ):
        raise ValueError(
            "field must have the shape (height, width, 3 or more channels) or (depth, height, "
            f"width, 4 or more channels); got {field.shape}. Group the images of a batch one at a "
            "time."
        )
    per_axis = Constraint(
        f"{len(size)} such numbers", lambda value: is_sequence_of(value, POSITIVE, len(size))
    )
    check_param("resolution", resolution, POSITIVE, per_axis)
    quantized = QuantizedField(size, field.shape[-1])
    for rows in _iter_chunks(len(field), max(1, _CHUNK_SIZE // math.prod(size[1:]))):
        quantized.write((rows,), np.moveaxis(field[rows], -1, 0))
    config = GroupingConfig(resolution, min_area, score_threshold)
    return make_instance_dict(find_objects(quantized, config))
