"""Fitting of the linear head or a scikit-learn classifier to a sample of labelled pixels."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import stats
from sklearn.base import BaseEstimator, clone
from sklearn.dummy import DummyClassifier
from sklearn.utils.validation import has_fit_parameter
from torch import Tensor
from torch.nn import functional

from sksegment._models.losses import weight_channels
from sksegment._tasks.semantic.features.filters import FilterBank
from sksegment._tasks.semantic.features.network import (
    ClassifierHead,
    FeatureNetwork,
    LinearHead,
    MultilabelClassifier,
)
from sksegment._tasks.semantic.features.tiles import LabelledTile, compute_token_moments

#: Neighbouring pixels are correlated, so a larger sample hardly improves a linear model.
_MAX_SAMPLE_SIZE = 20_000
#: The number of pixels, labelled or not, from which the filter statistics are estimated.
_REFERENCE_PIXELS = 5_000
#: In standard deviations of a band. A filter that varies less is not amplified further.
_MIN_STD = 1e-3
#: The weight of all token channels, against 1 for the base filters. A higher one blurs the borders
#: between strokes, and a lower one confuses objects of similar colour.
_TOKEN_WEIGHT = 0.75
#: The weight of all Fourier features. On Landsat, they gain 0.02 to 0.06 mean IoU.
_FOURIER_WEIGHT = 7.0
#: The constant feature for the intercept. It is large, so that the intercept is barely penalized.
_INTERCEPT = 3.0
#: The automatic penalty for strokes, which decays by a power law beyond `_STROKES_PIXELS`. Strokes
#: contain no borders, so the penalty determines them.
_STROKES_PENALTY = 0.015
_STROKES_PIXELS = 10_000
_PENALTY_EXPONENT = 1.5
#: Dense masks need a far lower penalty: this value divided by their labelled pixel count.
_DENSE_PENALTY = 6.0
_MIN_PENALTY = 1e-5
#: The typical curvature of the logistic loss, by which the solver's steps are scaled.
_CURVATURE = 0.1
_MAX_ITERATIONS = 40


@dataclass(frozen=True)
class PixelSample:
    """Labelled pixels, one per row."""

    #: Each pixel's token, followed by its filter responses.
    features: Tensor
    class_indices: Tensor
    #: They sum to 1.
    weights: Tensor
    #: ``(features - mean) * scale`` standardizes and weights the features.
    mean: Tensor
    scale: Tensor
    #: The number of labelled pixels from which the sample was drawn.
    labelled_pixel_count: int
    #: For multilabel masks, whether each pixel has each class, and the weight of that value. The
    #: weights of a class sum to 1, or are all 0.
    channels: tuple[Tensor, Tensor] | None = None

    def with_channels(self, channels: Tensor, class_weights: Tensor) -> "PixelSample":
        """Return the sample with the (pixels, classes) multilabel targets `channels`."""
        weights = weight_channels(channels[:, :, None], class_weights)[:, :, 0]
        weights = functional.normalize(weights * self.weights[:, None], p=1, dim=0, eps=1e-30)
        return replace(self, channels=((channels > 0).float(), weights))

    def compute_loss(self, logits: Tensor) -> Tensor:
        if self.channels is None:
            losses = functional.cross_entropy(logits, self.class_indices, reduction="none")
            return losses @ self.weights
        return functional.binary_cross_entropy_with_logits(logits, *self.channels, reduction="sum")

    def compute_entropy(self) -> float:
        """Return the loss of the best constant prediction."""
        if self.channels is None:
            return float(stats.entropy(np.bincount(self.class_indices, self.weights)))
        targets, weights = self.channels
        fractions = (targets * weights).sum(0).clamp(0, 1).numpy()
        return float(stats.entropy([fractions, 1 - fractions]).sum())

    def scale_features(self) -> Tensor:
        return (self.features - self.mean).mul_(self.scale)


@torch.no_grad()
def sample_pixels(
    network: FeatureNetwork,
    tiles: list[LabelledTile],
    tokens: list[Tensor],
    class_weights: np.ndarray,
    rng: np.random.Generator,
    is_warm_start: bool,
) -> PixelSample:
    """Sample each class by the square root of its pixel count, and correct with sample weights."""
    labelled_indices = [np.flatnonzero(tile.mask.numpy() >= 0) for tile in tiles]
    tile_classes = [
        tile.mask.numpy().ravel()[indices] for tile, indices in zip(tiles, labelled_indices)
    ]
    counts = sum(np.bincount(classes, minlength=len(class_weights)) for classes in tile_classes)
    roots = np.sqrt(counts)
    probabilities = (_MAX_SAMPLE_SIZE / (roots.sum() * roots.clip(1))).clip(max=1)
    reference_count = -(-_REFERENCE_PIXELS // len(tiles))
    token_rows = []
    filter_rows = []
    reference_rows = []
    selected_classes = []
    weights = []
    for tile, grid, indices, classes in zip(tiles, tokens, labelled_indices, tile_classes):
        is_selected = rng.random(len(classes), np.float32) < probabilities[classes]
        selected = torch.from_numpy(indices[is_selected])
        reference_indices = torch.from_numpy(rng.integers(tile.mask.numel(), size=reference_count))
        filters = _sample_filters(network, tile, torch.cat([selected, reference_indices]))
        width = tile.mask.shape[1]
        token_rows.append(_sample_tokens(grid, selected, width, network.encoder.token_size))
        filter_rows.append(filters[: len(selected)])
        reference_rows.append(filters[len(selected) :])
        selected_classes.append(classes[is_selected])
        weights.append(tile.weight * (class_weights / probabilities)[selected_classes[-1]])
    sample_weights = np.concatenate(weights)
    reference = torch.cat(reference_rows)
    head = network.head
    assert isinstance(head, LinearHead | ClassifierHead)
    if not is_warm_start:  # a warm start's weights depend on the previous compression
        head.compression.fit(reference, head.filter_bank.get_spectral_mask())
    mean, scale = _compute_feature_scaling(tokens, head.compression(reference), head.filter_bank)
    filters = head.compression(torch.cat(filter_rows))
    return PixelSample(
        features=torch.cat([torch.cat(token_rows), filters], dim=1),
        class_indices=torch.from_numpy(np.concatenate(selected_classes)).long(),
        weights=torch.from_numpy(sample_weights / sample_weights.sum()).float(),
        mean=mean,
        scale=scale,
        labelled_pixel_count=int(np.sum(counts)),
    )


def _sample_filters(network: FeatureNetwork, tile: LabelledTile, pixel_indices: Tensor) -> Tensor:
    device = network.mean.device
    image = network.preprocess(tile.pixels.float().to(device).movedim(-1, 0)[None])
    width = tile.mask.shape[1]
    points = (pixel_indices // width).to(device), (pixel_indices % width).to(device)
    return FilterBank(image.shape[1]).compute_features(image, points)[0].T.cpu()


def _sample_tokens(grid: Tensor, pixel_indices: Tensor, width: int, token_size: int) -> Tensor:
    """Interpolate the token `grid` bilinearly at flat `pixel_indices`."""
    points = torch.stack([pixel_indices % width, pixel_indices // width], dim=1) + 0.5
    extent = token_size * torch.tensor([grid.shape[1], grid.shape[0]])
    sampled = functional.grid_sample(
        grid.float().movedim(-1, 0)[None],
        (2 * points / extent - 1)[None, None],
        padding_mode="border",
        align_corners=False,
    )
    return sampled[0, :, 0].T


def _compute_feature_scaling(
    tokens: list[Tensor], filters: Tensor, filter_bank: FilterBank
) -> tuple[Tensor, Tensor]:
    """Return each feature's mean and scale. Tokens share one scale, to keep relative variances."""
    token_mean, token_variance = compute_token_moments(tokens)
    token_weight = _TOKEN_WEIGHT * filter_bank.texture_weight
    token_scale = token_weight / token_variance.sum().sqrt().clamp_min(_MIN_STD)
    filter_scale = filter_bank.get_feature_weights() / filters.std(0).clamp_min(_MIN_STD)
    mean = torch.cat([token_mean, filters.mean(0)])
    return mean, torch.cat([token_scale.expand_as(token_mean), filter_scale])


@torch.no_grad()
def add_fourier_features(
    head: LinearHead, sample: PixelSample, rng: np.random.Generator, is_warm_start: bool
) -> PixelSample:
    """Return `sample` with the head's Fourier features appended."""
    assert head.waves is not None
    filters = sample.features[:, -len(head.filter_bank) :]
    if not is_warm_start:
        head.waves.fit(filters, head.filter_bank.get_spectral_mask(), rng)
    feature_maps = filters[:, :, None, None].to(head.waves.phases.device)
    fourier_features = head.waves(feature_maps).flatten(1).cpu()
    feature_count = fourier_features.shape[1]
    scale = torch.full([feature_count], _FOURIER_WEIGHT * (2 / feature_count) ** 0.5)
    return replace(
        sample,
        features=torch.cat([sample.features, fourier_features], dim=1),
        mean=torch.cat([sample.mean, fourier_features.mean(0)]),
        scale=torch.cat([sample.scale, scale]),
    )


def choose_penalty(pixel_count: int, is_dense: bool) -> float:
    if is_dense:
        penalty = _DENSE_PENALTY / pixel_count
    else:
        penalty = _STROKES_PENALTY * (_STROKES_PIXELS / pixel_count) ** _PENALTY_EXPONENT
    return float(np.clip(penalty, _MIN_PENALTY, _STROKES_PENALTY))


@torch.no_grad()
def fit_linear_head(head: LinearHead, sample: PixelSample, penalty: float) -> float:
    """Solve a logistic regression, and return its loss.

    `penalty` applies to the change from the head's weights, which are 0 except in a warm start.
    """
    token_weights = head.from_tokens.weight[:, :, 0, 0]
    filter_weights = head.from_filters.weight[:, :, 0, 0]
    bias = head.from_filters.bias
    assert bias is not None
    weights = torch.cat([token_weights, filter_weights], dim=1)
    current_logits = sample.features @ weights.cpu().T + bias.cpu()
    features = functional.pad(sample.scale_features(), (0, 1), value=_INTERCEPT)
    solution, loss = _solve_logistic(features, current_logits, sample, penalty)
    update = solution[:-1].T * sample.scale
    bias += (_INTERCEPT * solution[-1] - update @ sample.mean).to(bias.device)
    update = update.to(bias.device)
    token_weights += update[:, : token_weights.shape[1]]
    filter_weights += update[:, token_weights.shape[1] :]
    return loss


def _solve_logistic(
    features: Tensor, offsets: Tensor, sample: PixelSample, penalty: float
) -> tuple[Tensor, float]:
    """Run L-BFGS in whitened coordinates. scikit-learn's needs ten times the iterations."""
    variances, directions = _compute_principal_axes(features)
    whitening = directions / (_CURVATURE * variances + penalty).sqrt()
    # In a warm start, a previous class without samples keeps its weights.
    if sample.channels is None:
        is_seen = torch.bincount(sample.class_indices, minlength=offsets.shape[1]) > 0
    else:
        is_seen = sample.channels[1].any(dim=0)
    is_trainable = is_seen | ~offsets.any(dim=0)
    coefficients = torch.zeros(features.shape[1], offsets.shape[1], requires_grad=True)
    solver = torch.optim.LBFGS(
        [coefficients], max_iter=_MAX_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        solver.zero_grad()
        weights = whitening @ coefficients * is_trainable
        logits = torch.addmm(offsets, features, weights)
        loss = sample.compute_loss(logits) + penalty / 2 * weights.square().sum()
        loss.backward()
        return loss.detach()

    solver.step(compute_loss)
    with torch.enable_grad():
        loss = float(compute_loss())
    return whitening @ coefficients.detach() * is_trainable, loss


def _compute_principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variances, largest first, and the principal axes of centred `rows`."""
    rows = rows[:: 1 + len(rows) // _REFERENCE_PIXELS]
    variances, directions = torch.linalg.eigh((rows.T @ rows).double() / len(rows))
    return variances.flip(0).clamp_min(0).float(), directions.flip(1).float()


@torch.no_grad()
def fit_classifier_head(
    head: ClassifierHead, classifier: BaseEstimator, sample: PixelSample, rng: np.random.Generator
) -> None:
    """Fit a clone of `classifier`, and store it and its feature scaling in `head`."""
    channels = head.components.in_channels
    tokens, filters = sample.scale_features().tensor_split([channels], dim=1)
    directions = _compute_principal_axes(tokens)[1][:, : head.components.out_channels]
    projection = directions.T * sample.scale[:channels]
    head.components.load_state_dict(
        {"weight": projection[:, :, None, None], "bias": -projection @ sample.mean[:channels]}
    )
    head.filter_scale.view(-1).copy_(sample.scale[channels:])
    head.filter_shift.view(-1).copy_(-(sample.mean * sample.scale)[channels:])
    rows = torch.cat([tokens @ directions, filters], dim=1).numpy()
    if sample.channels is None:
        weights = sample.weights.double().numpy()
        head.classifier = _fit_clone(classifier, rows, sample.class_indices.numpy(), weights, rng)
        return
    classifiers = []
    for targets, weights in zip(*(values.T.double().numpy() for values in sample.channels)):
        is_used = weights > 0
        labels = targets[is_used].astype(int)
        if labels.any() and not labels.all():
            classifiers.append(_fit_clone(classifier, rows[is_used], labels, weights[is_used], rng))
        else:
            classifiers.append(DummyClassifier().fit(rows[:1], [int(labels.any())]))
    head.classifier = MultilabelClassifier(classifiers)


def _fit_clone(
    classifier: BaseEstimator,
    rows: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    rng: np.random.Generator,
) -> BaseEstimator:
    """Return a fitted clone of `classifier`. `weights` sum to 1."""
    fitted = _clone_with_seed(classifier, int(rng.integers(2**31)))
    if has_fit_parameter(classifier, "sample_weight"):
        fitted.fit(rows, labels, sample_weight=weights * len(weights))
    else:
        resampled = rng.choice(len(rows), len(rows), p=weights / weights.sum())
        fitted.fit(rows[resampled], labels[resampled])
    return fitted


def _clone_with_seed(classifier: BaseEstimator, seed: int) -> BaseEstimator:
    """Return a clone with `seed` for every `random_state` that is None, nested ones included."""
    unseeded = [
        name
        for name, value in classifier.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    ]
    return clone(classifier).set_params(**dict.fromkeys(unseeded, seed))
