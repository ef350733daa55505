"""The class weights, batch targets and initial biases of a fit to multilabel masks."""

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor, nn

from sksegment._data.batch import to_tensor_like
from sksegment._models.layers import Network
from sksegment._targets.combinations import MultilabelTargets

#: A lower initial probability takes more steps to raise than it saves, as in RetinaNet.
_MIN_PRIOR = 0.01


def compute_positive_weights(masks: MultilabelTargets, exponent: float) -> np.ndarray:
    """Return this power of each class's ratio of negative to positive pixels, or 1 without both."""
    positives = masks.pixel_counts.sum(axis=0)
    negatives = masks.negative_counts.sum(axis=0)
    has_both = (positives > 0) & (negatives > 0)
    return np.where(has_both, negatives / positives.clip(1), 1.0) ** exponent


class ChannelDecoder:
    """Converts the combination indices of a batch to class channels, on the batch's device."""

    def __init__(self, masks: MultilabelTargets) -> None:
        self._table = masks.table
        is_labelled = (masks.pixel_counts + masks.negative_counts).any(axis=0)
        #: These are trained as absent. Without any loss, their output would be arbitrary.
        self._is_never_labelled = ~is_labelled & (not masks.continues_fit)
        self._columns = torch.empty(0, 0)

    def decode_channels(self, indices: Tensor) -> Tensor:
        """Return the int8 (n, classes, *size) channels of (n, *size) `indices`."""
        rows = self._table.get_rows()
        # A user's augmentation may add combinations.
        if self._columns.shape[1] != len(rows) or self._columns.device != indices.device:
            columns = rows.T.copy()
            columns[self._is_never_labelled, :-1] = 0
            self._columns = to_tensor_like(columns, indices.new_empty(0, dtype=torch.int8))
        channels = self._columns.index_select(1, indices.flatten().remainder(len(rows)))
        return channels.unflatten(1, indices.shape).movedim(0, 1).contiguous()


@torch.no_grad()
def initialize_class_biases(network: Network, masks: MultilabelTargets) -> None:
    """Start each sigmoid at its class's frequency, since 0.5 would take many steps to unlearn."""
    positives = masks.pixel_counts.sum(axis=0)
    frequencies = positives / (positives + masks.negative_counts.sum(axis=0)).clip(1)
    log_odds = logit(frequencies.clip(_MIN_PRIOR, 1 - _MIN_PRIOR))
    for head in network.get_head_modules():
        for layer in head.modules():
            if not isinstance(layer, nn.Conv2d | nn.Conv3d):
                continue
            if layer.bias is not None and len(layer.bias) == len(log_odds):
                layer.bias.copy_(to_tensor_like(log_odds, layer.bias))
                return
