"""The networks of all folds as one network."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sksegment._inference.tiling import DEFAULT_CONTEXT
from sksegment._models.layers import Network
from sksegment._postprocessing.calibration import MIN_PROBABILITY, compute_log_odds
from sksegment._tasks.semantic.features.network import FeatureNetwork

#: The size of one float32 probability.
_BYTES_PER_CLASS = 4
#: Beside the postprocessor's own maps: the running sum, and the temporaries of the calibration.
_EXTRA_MAP_COUNT = 3


class EnsembleNetwork(Network):
    """Returns the log of its members' mean probabilities or, if `multilabel`, their log odds.

    Each member standardizes, pads and upsamples for itself, so their scalings and strides may
    differ. They run one after another, so the memory is about that of one.
    """

    def __init__(
        self,
        members: Sequence[Network],
        class_indices: Sequence[Sequence[int]],
        class_count: int,
        multilabel: bool = False,
    ) -> None:
        """`class_indices` has, for each member, the ensemble's index of each of its classes."""
        first = members[0]
        axis_count = len(first.size_multiples)
        super().__init__(len(first.mean), axis_count)
        self.mean = first.mean.clone()
        self.std = first.std.clone()
        self.members = nn.ModuleList(members)
        self.class_indices = [list(indices) for indices in class_indices]
        self.class_count = class_count
        self.multilabel = multilabel
        self.training = False
        # A feature network predicts in its own precision, and never through an optimized copy.
        self.is_builtin = all(
            member.is_builtin and not isinstance(member, FeatureNetwork) for member in members
        )
        multiples = (member.size_multiples for member in members)
        self.size_multiple = tuple(math.lcm(*values) for values in zip(*multiples))
        contexts = (
            getattr(member, "tile_context", (DEFAULT_CONTEXT,) * axis_count) for member in members
        )
        self.tile_context = tuple(max(values) for values in zip(*contexts))
        limits = (getattr(member, "max_tile_size", (None,) * axis_count) for member in members)
        self.max_tile_size = tuple(
            min(filter(None, values), default=None) for values in zip(*limits)
        )
        self.max_window_pixels = min(member.max_window_pixels for member in members)
        map_count = _EXTRA_MAP_COUNT + sum(len(known) < class_count for known in class_indices)
        self.bytes_per_pixel = max(member.bytes_per_pixel for member in members)
        self.bytes_per_pixel += _BYTES_PER_CLASS * class_count * map_count

    def get_head_modules(self) -> list[nn.Module]:
        members = (member for member in self.members if isinstance(member, Network))
        return [head for member in members for head in member.get_head_modules()]

    def forward(self, images: Tensor) -> Tensor:
        if self.multilabel:  # every member has all channels
            maps = (member(images).sigmoid() for member in self.members)
            return compute_log_odds(sum(maps, next(maps)) / len(self.members))
        complete_sum = None
        incomplete = []
        for member, indices in zip(self.members, self.class_indices):
            probabilities = member(images).softmax(1)
            if len(indices) < self.class_count:
                incomplete.append(dict(zip(indices, probabilities.unbind(1))))
            elif complete_sum is None:
                complete_sum = probabilities
            else:
                complete_sum = complete_sum + probabilities
        total = self._add_incomplete(complete_sum, incomplete) if incomplete else complete_sum
        assert total is not None
        return (total / len(self.members)).clamp_min(MIN_PROBABILITY).log()

    def _add_incomplete(
        self, complete_sum: Tensor | None, incomplete: list[dict[int, Tensor]]
    ) -> Tensor:
        """Add the probabilities of members that lack classes, which are keyed by class index.

        Such a member has no evidence against a class that it lacks. It takes the mean of the other
        members for that class, and divides the remaining probability among its own classes.
        """
        zeros = torch.zeros_like(next(iter(incomplete[0].values())))
        totals = [zeros] * self.class_count if complete_sum is None else [*complete_sum.unbind(1)]
        means = []
        for index, total in enumerate(totals):
            known_sum = sum((maps[index] for maps in incomplete if index in maps), total)
            known_count = sum(index in indices for indices in self.class_indices)
            means.append(known_sum / max(1, known_count))
        for maps in incomplete:
            missing = (mean for index, mean in enumerate(means) if index not in maps)
            remainder = (1 - sum(missing, zeros)).clamp_min(0)
            for index, mean in enumerate(means):
                totals[index] = totals[index] + (maps[index] * remainder if index in maps else mean)
        return torch.stack(totals, dim=1)
