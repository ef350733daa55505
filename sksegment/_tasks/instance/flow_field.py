"""The flow field of a label image, and the loss of its prediction.

`sksegment._postprocessing.grouping` describes the channels of a field, and decodes it.
"""

import math
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sksegment._data.batch import to_tensor_like
from sksegment._data.loader import TrainingBatch
from sksegment._models.layers import Network, SegmentationNetwork
from sksegment._postprocessing.grouping import count_shape_channels
from sksegment._tasks.instance.task import InstanceTask

_REPULSION_RADIUS = 2
#: The summed components across a straight border of the unit vectors to a pixel's 8 or 26
#: neighbours, by the number of axes.
_BORDER_COMPONENTS = {2: 1 + math.sqrt(2), 3: 1 + 4 / math.sqrt(2) + 4 / math.sqrt(3)}
#: An object that ends at unlabelled pixels on one side has at most this fraction of its border
#: along that axis unlabelled. With more, it lies in a labelled slice or slab.
_MAX_UNLABELLED_BORDER_FRACTION = 0.5
#: A pixel's weight is the inverse square root of its object's area relative to the median: between
#: equal weights for pixels and for objects. This floor limits the weight of cropped fragments.
_MIN_RELATIVE_AREA = 0.1
#: The weight of the background and of very large objects in the foreground loss.
_MIN_WEIGHT = 0.4
#: The few pixels where objects touch decide the count. On nuclei, this avoids one merge in four.
_CONTACT_WEIGHT = 4
#: Background pixels within this distance get an object's weight, or small objects would dilate.
_WEIGHT_RADIUS = 2


def _sum_by_object(ids: Tensor, values: Tensor, id_count: int) -> Tensor:
    """Return at each pixel the sum of the (n or 1, channels, *size) `values` over its object."""
    indices = ids.clamp_min(0).flatten(1)[:, None].expand(-1, values.shape[1], -1)
    values = values.flatten(2).expand(len(ids), -1, -1)
    sums = values.new_zeros(len(ids), values.shape[1], id_count)
    return sums.scatter_add_(2, indices, values).gather(2, indices).unflatten(2, ids.shape[1:])


def _list_neighbour_offsets(axis_count: int) -> list[tuple[int, ...]]:
    return [
        tuple(component * distance for component in direction)
        for distance in range(1, _REPULSION_RADIUS + 1)
        for direction in product((-1, 0, 1), repeat=axis_count)
        if any(direction)
    ]


def _compute_repulsion(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return vectors away from nearby labelled pixels of other ids, and where objects touch."""
    size = ids.shape[1:]
    # A straight border then repels its pixels twice as strongly as the centroid attracts them, so
    # that no vector points out of a concave object.
    unit_strength = 2 / (_REPULSION_RADIUS * _BORDER_COMPONENTS[len(size)])
    ids = ids.int()
    padded = functional.pad(ids, [_REPULSION_RADIUS] * 2 * len(size), value=-1)
    repulsion = torch.zeros(len(ids), len(size), *size, device=ids.device)
    max_other_id = torch.zeros_like(ids)
    for offset in _list_neighbour_offsets(len(size)):
        starts = (_REPULSION_RADIUS + component for component in offset)
        spans = (slice(start, start + length) for start, length in zip(starts, size))
        neighbour_ids = padded[:, *spans]
        is_border = (neighbour_ids != ids) & (neighbour_ids >= 0)
        max_other_id = torch.maximum(max_other_id, neighbour_ids * is_border)
        border = is_border.float()
        for axis, component in enumerate(offset):
            if component:
                strength = unit_strength * component / math.hypot(*offset)
                repulsion[:, axis].sub_(border, alpha=strength)
    return repulsion, max_other_id > 0


def _pad_axis(values: Tensor, axis: int, margin: int) -> Tensor:
    return functional.pad(values, [0, 0] * (values.ndim - 1 - axis) + [margin, margin])


def _find_known_components(ids: Tensor, id_count: int) -> Tensor:
    """Return (n, axes, *size) flags, which are False across the labelled slices of an object."""
    fractions = []
    for axis in range(1, ids.ndim):
        padded = _pad_axis(ids, axis, 1)
        neighbours = torch.stack([padded.narrow(axis, start, ids.shape[axis]) for start in (0, 2)])
        face_counts = torch.stack([(neighbours < 0).sum(0), (neighbours != ids).sum(0)], dim=1)
        unlabelled_count, count = _sum_by_object(ids, face_counts.float(), id_count).unbind(1)
        fractions.append(unlabelled_count / count.clamp_min(1))
    by_axis = torch.stack(fractions, dim=1)
    # An unlabelled outline all around an object hides no direction.
    return by_axis - by_axis.amin(1, keepdim=True) <= _MAX_UNLABELLED_BORDER_FRACTION


def _compute_squared_norm(vectors: Tensor) -> Tensor:
    return vectors.square().sum(1, keepdim=True)


def compute_flow_field(ids: Tensor, id_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each pixel's vector, the area of its object, and whether another object is near.

    The (n, axes, *size) vectors point to the centroid, and along any border in between.
    """
    axes = [torch.arange(length, device=ids.device).float() for length in ids.shape[1:]]
    coordinates = torch.stack(torch.meshgrid(*axes, indexing="ij"))
    homogeneous_coordinates = torch.cat([coordinates, torch.ones_like(coordinates[:1])])
    sums = _sum_by_object(ids, homogeneous_coordinates[None], id_count)
    areas = sums[:, -1:]
    attraction = sums[:, :-1] / areas - coordinates
    # The attraction decays to 0 within a pixel of the centroid.
    attraction = attraction * (_compute_squared_norm(attraction) + 1).rsqrt()
    repulsion, is_contact = _compute_repulsion(ids)
    vectors = attraction + repulsion
    return vectors * _compute_squared_norm(vectors).clamp_min(1).rsqrt(), areas[:, 0], is_contact


def _dilate_weights(weights: Tensor) -> Tensor:
    """Apply a maximum filter. Shifted maxima are several times faster than `max_pool2d`."""
    for axis in range(1, weights.ndim):
        length = weights.shape[axis]
        padded = _pad_axis(weights, axis, _WEIGHT_RADIUS)
        for start in range(2 * _WEIGHT_RADIUS + 1):
            weights = torch.maximum(weights, padded.narrow(axis, start, length))
    return weights


class FlowFieldTargets(NamedTuple):
    #: The instance id of every `step`-th pixel, from a random offset.
    ids: Tensor
    step: int
    class_of_id: Tensor
    class_weights: Tensor
    #: Whether `ids` may be labelled in some slices only.
    has_sparse_slices: bool = False


def compute_flow_field_loss(
    logits: Tensor, targets: FlowFieldTargets, median_area: float
) -> Tensor:
    """Return the loss of (n, channels, *size) `logits`. `median_area` is before `step`."""
    ids = targets.ids
    axis_count = ids.ndim - 1
    shape_count = count_shape_channels(axis_count)
    # The field is computed here, so that a CUDA graph captures its many small kernels too.
    vectors, areas, is_contact = compute_flow_field(ids, len(targets.class_of_id))
    foreground = (ids > 0).float()
    labelled = (ids >= 0).float()
    relative_areas = areas * (targets.step**axis_count / median_area)
    weights = foreground * relative_areas.clamp_min(_MIN_RELATIVE_AREA).rsqrt()

    foreground_losses = functional.binary_cross_entropy_with_logits(
        logits[:, 0], foreground, reduction="none"
    )
    losses = foreground_losses * _dilate_weights(weights).clamp_min(_MIN_WEIGHT) * labelled
    errors = logits[:, 1:shape_count] - vectors
    if targets.has_sparse_slices:
        errors = errors * _find_known_components(ids, len(targets.class_of_id))
    vector_losses = _compute_squared_norm(errors)[:, 0]
    losses = losses + vector_losses * weights * (1 + _CONTACT_WEIGHT * is_contact)
    if logits.shape[1] > shape_count:
        class_losses = functional.cross_entropy(
            logits[:, shape_count:],
            targets.class_of_id[ids.clamp_min(0)],
            weight=targets.class_weights,
            reduction="none",
        )
        losses = losses + class_losses * weights
    return losses.sum() / labelled.sum().clamp_min(1)


class FlowFieldTask(InstanceTask[FlowFieldTargets]):
    def encode_targets(self, network: Network, batch: TrainingBatch) -> FlowFieldTargets:
        assert isinstance(network, SegmentationNetwork)
        ids, class_of_id = self.get_instance_ids(batch)
        # Coarse logits cannot distinguish adjacent pixels, so the loss skips some.
        step = max(1, network.stride // 2)
        size = ids.shape[1:]
        offsets = batch.rng.integers(step, size=len(size))
        spans = (slice(start, length // step * step, step) for start, length in zip(offsets, size))
        class_weights = to_tensor_like(self.class_weights, ids.new_empty(0).float())
        return FlowFieldTargets(
            ids[:, *spans], step, class_of_id, class_weights, self.has_sparse_slices
        )

    def compute_loss(self, network: nn.Module, images: Tensor, targets: FlowFieldTargets) -> Tensor:
        median_area = self.object_sizes["typical_area"] * self.scale ** (images.ndim - 2)
        return compute_flow_field_loss(network(images, targets.step), targets, median_area)

    def classify_batch(
        self, network: Network, images: Tensor, targets: FlowFieldTargets
    ) -> tuple[Tensor, Tensor]:
        """Classify pixels as background or foreground."""
        return targets.ids.clamp_max(1), network(images, targets.step)[:, 0] > 0
