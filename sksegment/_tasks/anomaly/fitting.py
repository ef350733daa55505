"""Encoding of the good images, selection of the memory bank, and held-out scores."""

import math
import time

import numpy as np
import torch
from torch import Tensor

from sksegment._base.fitting import FitContext
from sksegment._base.state import create_backend, load_preprocessor
from sksegment._data.view import TransformedView
from sksegment._devices.memory_format import move_module
from sksegment._preprocessing.framing import FixedAreaFraming
from sksegment._tasks.anomaly.duplicates import find_duplicates
from sksegment._tasks.anomaly.network import (
    SIZE_MULTIPLE,
    TOKEN_SIZE,
    MemoryBankNetwork,
    clip_to_image_scores,
    compute_distances,
    crop_padding,
    to_unit_vectors,
)
from sksegment._tasks.anomaly.task import AnomalyTask
from sksegment._tasks.semantic.features.cache import CachedTokenEncoder
from sksegment._utils.progress import progress_bar

#: The memory limit for the training tokens, which is 1,365 images of 448 x 448 by default.
_MAX_TOKEN_BYTES = 1 << 30
#: The fraction of `max_time` for encoding. Selection and calibration take most of the rest.
_ENCODING_TIME_FRACTION = 0.65


def fit_memory_bank(
    context: FitContext[AnomalyTask], group_indices: np.ndarray, max_bank_size: int
) -> np.ndarray:
    """Set the network's bank, and return each encoded image's score without its group's tokens."""
    estimator = context.estimator
    network = estimator.module_
    assert isinstance(network, MemoryBankNetwork)
    device = context.device_config.device
    move_module(network.eval(), device)
    order = _order_images(group_indices, np.random.default_rng(context.seed))
    token_count = math.prod(estimator.input_size_) // TOKEN_SIZE**2
    max_image_count = _MAX_TOKEN_BYTES // (2 * token_count * network.encoder.channels)
    order = order[: max(2, min(max_image_count, max_bank_size))]
    tokens = _encode_images(context, network, order)
    groups = torch.from_numpy(group_indices[order[: len(tokens)]]).to(device)
    is_held_out = groups[:, None] == groups
    if context.inputs.groups is None:
        is_held_out |= find_duplicates(tokens).to(device)
    with torch.no_grad(), context.device_config.disable_tf32():
        bank, image_indices = _select_bank(tokens, max_bank_size, device, context.seed)
        scores = np.empty(len(tokens), np.float32)
        for index in progress_bar(
            "Calibrating", len(tokens), estimator.verbose, iterable=range(len(tokens))
        ):
            vectors = to_unit_vectors(tokens[index].to(device))
            distances = compute_distances(vectors[None], bank[~is_held_out[index, image_indices]])
            scores[index] = clip_to_image_scores(distances).max().item()
    network.bank = bank
    estimator.architecture_["bank_size"] = len(bank)
    return scores


def _order_images(group_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random order that starts with one image of each group, so any prefix is diverse."""
    order = rng.permutation(len(group_indices))
    is_first = np.zeros(len(order), bool)
    is_first[np.unique(group_indices[order], return_index=True)[1]] = True
    return np.concatenate([order[is_first], order[~is_first]])


def _encode_images(
    context: FitContext[AnomalyTask], network: MemoryBankNetwork, indices: np.ndarray
) -> list[Tensor]:
    """Return the tokens of as many images as `max_time` allows, preprocessed as in `predict`."""
    estimator = context.estimator
    preprocessor = load_preprocessor(
        estimator, FixedAreaFraming(estimator.input_size_, SIZE_MULTIPLE)
    )
    backend = create_backend(estimator, CachedTokenEncoder(network.encoder))
    view = TransformedView(context.data.images, context.data.transforms)[indices]
    deadline = context.start_time + _ENCODING_TIME_FRACTION * (estimator.max_time or math.inf)
    tokens: list[Tensor] = []
    with progress_bar("Encoding", len(indices), estimator.verbose) as bar:
        for group in preprocessor.iter_groups(view, backend.batch_pixels):
            for pixels in group.read((slice(None), slice(None))):
                tokens.append(crop_padding(backend(pixels[None])[0], group.size))
                bar.update(1)
                if len(tokens) >= 2 and time.monotonic() > deadline:
                    return tokens
    return tokens


def _select_bank(
    tokens: list[Tensor], max_size: int, device: torch.device, seed: int
) -> tuple[Tensor, Tensor]:
    """Return the bank, and the image index of each of its rows.

    Each image in turn adds the tokens that are farthest from the bank so far. Like a greedy
    coreset, this keeps the rare appearances that a random sample would miss, but in one pass.
    """
    counts = [min(grid.shape[:2].numel(), max_size // len(tokens)) for grid in tokens]
    bank = torch.empty(sum(counts), tokens[0].shape[2], device=device)
    start = 0
    for grid, count in zip(tokens, counts):
        vectors = to_unit_vectors(grid.to(device)).flatten(0, 1)
        if count < len(vectors) and start == 0:
            vectors = vectors[
                np.random.default_rng(seed).permutation(len(vectors))[:count].tolist()
            ]
        elif count < len(vectors):
            vectors = vectors[compute_distances(vectors, bank[:start]).topk(count).indices]
        bank[start : start + count] = vectors
        start += count
    return bank, torch.repeat_interleave(torch.tensor(counts)).to(device)
