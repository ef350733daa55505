"""Encoding of the labelled tiles, and fitting of a feature model's head to their tokens."""

from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from sklearn.base import BaseEstimator
from torch import Tensor

from sksegment._base.convergence import check_agreement
from sksegment._base.fitting import FitContext
from sksegment._base.state import create_backend
from sksegment._base.training import train_network
from sksegment._data.transform import IntensityTransform
from sksegment._devices.memory_format import move_module
from sksegment._targets.combinations import MultilabelTargets
from sksegment._tasks.semantic.base import Segmenter, create_postprocessor
from sksegment._tasks.semantic.features import solver
from sksegment._tasks.semantic.features.cache import CachedTokenEncoder
from sksegment._tasks.semantic.features.loader import TokenBatchLoader
from sksegment._tasks.semantic.features.network import (
    ClassifierHead,
    ConvHead,
    FeatureNetwork,
    LinearHead,
)
from sksegment._tasks.semantic.features.task import (
    FeatureTask,
    choose_within_budget,
    compute_step_count,
)
from sksegment._tasks.semantic.features.tiles import (
    LabelledTile,
    compute_token_moments,
    iter_labelled_tiles,
)
from sksegment._utils.progress import progress_bar

#: The memory limit for the labelled tiles and their tokens.
MAX_TRAINING_BYTES = 4 << 30
#: Tokens have a variance of 1, so a channel below this is constant.
_MIN_VARIANCE = 1e-6
#: The factor by which the tiles' context may add to the token budget.
_BUDGET_TOLERANCE = 1.25


class TileMemoryError(ValueError):
    """The labelled tiles and their tokens exceed `MAX_TRAINING_BYTES`."""


def fit_head(
    context: FitContext[FeatureTask], head: str | BaseEstimator, alpha: float | str
) -> None:
    network = context.estimator.module_
    assert isinstance(network, FeatureNetwork)
    move_module(network, context.device_config.device)
    tiles = _limit_tiles(_collect_tiles(context, network), context.task)
    backend = create_backend(context.estimator, CachedTokenEncoder(network.encoder))
    with progress_bar("Encoding", len(tiles), context.estimator.verbose, iterable=tiles) as bar:
        tokens = [backend(tile.pixels.numpy()[None])[0] for tile in bar]
    if isinstance(network.head, ConvHead):
        _train_conv_head(context, network.head, tiles, tokens)
    else:
        _solve_head(context, network.eval(), tiles, tokens, head, alpha)


def _collect_tiles(context: FitContext[FeatureTask], network: FeatureNetwork) -> list[LabelledTile]:
    """Return the labelled tiles, or raise before any time is spent on their tokens."""
    assert isinstance(context.estimator, Segmenter)
    token_bytes_per_pixel = 2 * network.encoder.channels / network.encoder.token_size**2
    postprocessor = replace(create_postprocessor(context.estimator), tile_size="auto", tta=False)
    choose_tiling = postprocessor.choose_tiling_for_size
    weights = context.weights * context.task.is_encoded
    tiles = []
    byte_count = 0.0
    for tile in iter_labelled_tiles(context.dataset, weights, choose_tiling, context.seed):
        tiles.append(tile)
        byte_count += tile.pixels.nbytes + tile.mask.nbytes
        byte_count += token_bytes_per_pixel * tile.mask.numel()
        if byte_count > MAX_TRAINING_BYTES:
            raise TileMemoryError(
                f"These labelled images and their tokens would take over "
                f"{MAX_TRAINING_BYTES / 2**30:g} GiB. Fit to fewer or smaller images, or use "
                "UNetSegmenter, which streams a set of any size."
            )
    if not tiles:
        raise ValueError("No labelled pixel with image data remains after the transforms.")
    return tiles


def _limit_tiles(tiles: list[LabelledTile], task: FeatureTask) -> list[LabelledTile]:
    """Return the tiles that `max_time` allows. A few large images can have many more."""
    token_counts = np.array([tile.mask.numel() for tile in tiles]) / task.token_size**2
    if token_counts.sum() <= _BUDGET_TOLERANCE * task.token_budget:
        return tiles
    pixel_counts = [task.masks.count_regions(tile.mask.numpy()) for tile in tiles]
    is_selected = choose_within_budget(np.array(pixel_counts), token_counts, task.token_budget)
    return list(compress(tiles, is_selected))


def _train_conv_head(
    context: FitContext[FeatureTask],
    head: ConvHead,
    tiles: list[LabelledTile],
    tokens: list[Tensor],
) -> None:
    if context.inputs.previous is None:
        mean, variance = compute_token_moments(tokens)
        head.token_mean.view(-1).copy_(mean)
        head.token_std.view(-1).copy_(variance.clamp_min(_MIN_VARIANCE).sqrt())
    context.task.prepare_network(context.estimator.module_)
    transforms = context.defaults.get_transforms(1)
    loader = TokenBatchLoader(
        tiles,
        tokens,
        token_size=context.task.token_size,
        patch_size=context.defaults.input_size,
        masks=context.task.masks,
        oversampling=context.task.compute_oversampling(),
        intensity_transforms=[item for item in transforms if isinstance(item, IntensityTransform)],
        device=context.device_config.device,
    )
    step_count = compute_step_count(len(loader.token_coordinates))
    defaults = replace(context.defaults, sampler=loader.sampler, step_count=step_count)
    # Under `max_time`, the token size depends on the machine, so it is part of a checkpoint's name.
    train_network(replace(context, defaults=defaults), loader, context.estimator.architecture_)


def _sample_labelled_pixels(
    context: FitContext[FeatureTask],
    network: FeatureNetwork,
    tiles: list[LabelledTile],
    tokens: list[Tensor],
    rng: np.random.Generator,
) -> solver.PixelSample:
    task = context.task
    is_warm_start = context.inputs.previous is not None
    if not isinstance(task.masks, MultilabelTargets):
        return solver.sample_pixels(network, tiles, tokens, task.class_weights, rng, is_warm_start)
    assert task.decoder is not None
    combination_weights = np.ones(len(task.masks.table))
    sample = solver.sample_pixels(network, tiles, tokens, combination_weights, rng, is_warm_start)
    channels = task.decoder.decode_channels(sample.class_indices)
    return sample.with_channels(channels, torch.from_numpy(task.class_weights).float())


def _solve_head(
    context: FitContext[FeatureTask],
    network: FeatureNetwork,
    tiles: list[LabelledTile],
    tokens: list[Tensor],
    classifier: str | BaseEstimator,
    alpha: float | str,
) -> None:
    """Fit a linear or scikit-learn head to a sample of pixels, which counts as one epoch."""
    estimator = context.estimator
    head = network.head
    rng = np.random.default_rng(context.seed)
    is_warm_start = context.inputs.previous is not None
    sample = _sample_labelled_pixels(context, network, tiles, tokens, rng)
    row = {"epoch": 1, "loss": np.nan, "learning_rate": np.nan}
    penalty = np.nan
    if isinstance(head, LinearHead):
        if head.waves is not None:
            sample = solver.add_fourier_features(head, sample, rng, is_warm_start=is_warm_start)
        if alpha == "auto":
            alpha = solver.choose_penalty(sample.labelled_pixel_count, context.task.is_dense)
        penalty = float(alpha)
        row["loss"] = solver.fit_linear_head(head, sample, penalty)
        # The fraction of the labels' entropy that the model explains.
        if entropy := sample.compute_entropy():
            check_agreement(estimator, 1 - row["loss"] / entropy)
    else:
        assert isinstance(head, ClassifierHead)
        assert isinstance(classifier, BaseEstimator)
        solver.fit_classifier_head(head, classifier, sample, rng)
    estimator.weight_decay_ = penalty
    estimator.learning_rate_ = np.nan
    estimator.batch_size_ = len(sample.class_indices)
    estimator.best_epoch_ = None
    estimator.n_epochs_ = 1
    row["seconds"] = context.elapsed_seconds
    context.record_history([row])
    if context.validation is not None:
        row["val_score"] = context.score_validation()
    context.run_callbacks([row])
