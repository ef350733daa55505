"""Selection of the images to label next."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.cluster import MiniBatchKMeans
from sklearn.utils import check_random_state
from torch import Tensor
from torch.nn import functional

from sksegment._data.batch import as_tensor
from sksegment._data.crops import resize_pixels
from sksegment._data.intensity import rescale_intensity
from sksegment._devices.config import CPU, DeviceConfig
from sksegment._devices.memory_format import move_module
from sksegment._inference.torch_backend import TorchBackend
from sksegment._io.overview import read_overview
from sksegment._io.sequence import LazySequence
from sksegment._io.slicing import find_slice_axis, read_slices
from sksegment._io.source import ImageSource
from sksegment._prediction.base import get_predictor
from sksegment._targets.sample_axes import check_images_or_volumes
from sksegment._tasks.semantic.features.cache import CachedTokenEncoder
from sksegment._tasks.semantic.features.tokens import DEFAULT_TOKEN_ENCODER, TokenEncoder
from sksegment._utils.params import POSITIVE_INT, check_param
from sksegment._utils.progress import progress_bar
from sksegment._utils.types import ImagesLike, Pretrained, Seed, Size
from sksegment.model_selection._estimators import find_estimator
from sksegment.model_selection._uncertainty import iter_uncertainties

#: The token count and token size of a thumbnail. They match the pretraining input of most encoders,
#: and cost an eighth of an image in a fit.
_THUMBNAIL_TOKENS = 224
_TOKEN_SIZE = 14
#: The cluster count, and the number of images to which the clusters are fitted.
_MAX_CLUSTERS = 256
_MAX_CLUSTERED_IMAGES = 128
#: Small sets get fewer clusters, so that each is more than a few tokens of one image.
_MIN_TOKENS_PER_CLUSTER = 32
#: Added to every uncertainty, so that diversity still decides where the model is confident.
_UNCERTAINTY_OFFSET = 0.02
#: A token's weight is this power of its distance from its neighbours, plus the minimum. So small
#: objects and borders, which cost the most IoU, outweigh uniform areas.
_DETAIL_EXPONENT = 3
_MIN_DETAIL_WEIGHT = 0.01
#: The weight of further examples of a covered cluster. It matters when `n` is large.
_REPEAT_WEIGHT = 0.5
#: A volume is represented by the middle slices of this many slabs, at the cost of as many images.
_SLAB_COUNT = 5


def choose_to_label(
    X: ImagesLike,
    n: int,
    model: BaseEstimator | None = None,
    *,
    labelled: ArrayLike = (),
    spatial_axes: int | str = "auto",
    encoder: str = DEFAULT_TOKEN_ENCODER,
    pretrained: Pretrained = True,
    device: str | torch.device = "auto",
    random_state: Seed = 0,
) -> np.ndarray:
    """Choose images or volumes that cover the content of `X`, to label them first.

    The tokens of all images are clustered. Each step selects the image that adds the most to the
    clusters that earlier selections cover poorly, so near-duplicates are skipped. Small objects
    and borders have a higher weight than uniform areas. A volume is represented by five slices.

    Expect a small gain over a random choice, or none. See :doc:`/benchmarks` for the
    measurements, and :doc:`/few_labels` for the workflow.

    Parameters
    ----------
    X : images or volumes
        The images to choose from.
    n : int
        The number of images to choose.
    model : segmenter, detector, Pipeline or search, default=None
        A fitted model. Each token is then weighted by the model's uncertainty there. An
        instance or a box is the more uncertain, the closer its score is to `score_threshold`.
    labelled : array-like of int or bool, default=()
        The images of `X` that are labelled already. They are not chosen, and their content counts
        as covered.
    spatial_axes : "auto", 2 or 3, default="auto"
        3 for volumes. "auto" follows `model`, or else the files or the loader. Without those, an
        array of three axes is an image with bands.
    encoder : str, default="vit_small_patch14_dinov2.lvd142m"
        The timm model that encodes the images.
    pretrained : bool or path, default=True
        Download its weights once, or read them from a file. False leaves them random.
    device : str or torch.device, default="auto"
        The device of the encoder.
    random_state : int, RandomState or None, default=0
        Seeds the clustering.

    Returns
    -------
    indices : ndarray of shape (n,)
        Indices into `X`, in the order of their selection.

    Examples
    --------
    >>> from sksegment.datasets import make_shapes
    >>> from sksegment.model_selection import choose_to_label
    >>> X, _ = make_shapes(6, size=32, random_state=0)
    >>> choose_to_label(X, 2, encoder="test_vit", pretrained=False).shape
    (2,)
    """
    check_param("n", n, POSITIVE_INT)
    X = list(X) if isinstance(X, Iterator) else X
    uncertainties = None
    if model is not None:
        estimator, model_inputs = find_estimator(model, X)
        uncertainties = iter_uncertainties(estimator, model_inputs)
        if spatial_axes == "auto":
            spatial_axes = get_predictor(estimator).preprocessor.policy.spatial_axes
    images = check_images_or_volumes(X, spatial_axes)
    is_labelled = np.zeros(len(images), bool)
    if np.size(labelled):
        is_labelled[np.asarray(labelled)] = True
    if n > np.count_nonzero(~is_labelled):
        raise ValueError(f"n is {n}, but X has only {np.sum(~is_labelled)} images to choose from.")
    seed = int(check_random_state(random_state).randint(2**31))
    with CPU.fork_rng(seed):
        network = TokenEncoder(images.open_source(0).bands, encoder, pretrained, _TOKEN_SIZE)
    thumbnail_encoder = _ThumbnailEncoder(images, network, DeviceConfig.from_params(device, "auto"))
    return _select_by_coverage(
        _compute_cluster_histograms(thumbnail_encoder, uncertainties, seed), is_labelled, n
    )


class _ThumbnailEncoder:
    """Encodes each sample's thumbnails as (slices, rows, columns, channels) tokens."""

    def __init__(self, images: LazySequence, network: TokenEncoder, config: DeviceConfig) -> None:
        self.images = images
        network.mean.fill_(0.5)  # thumbnails range from 0 to 1
        move_module(network, config.device)
        self._multiple = network.size_multiple
        self._backend = TorchBackend(
            CachedTokenEncoder(network.eval()),
            config,
            probe_size=network.size_multiples,
            auto_precision=False,
        )

    def encode_image(self, index: int) -> Tensor:
        pixels = as_tensor(_read_planes(self.images.open_source(index))).movedim(-1, 1)
        size = pixels.shape[2:]
        scale = _TOKEN_SIZE * math.sqrt(_THUMBNAIL_TOKENS / size.numel()) / self._multiple
        thumbnail_size = tuple(self._multiple * max(1, round(side * scale)) for side in size)
        thumbnail = resize_pixels(pixels.float(), thumbnail_size)
        if pixels.dtype == torch.uint8:
            thumbnail = thumbnail / 255
        else:
            thumbnail = rescale_intensity(thumbnail, "percentile")
        return torch.stack(list(self._backend(thumbnail.movedim(1, -1).numpy()))).float()


def _read_planes(source: ImageSource) -> np.ndarray:
    """Return an image's overview, or slices of a volume, as (slices, height, width, bands)."""
    if len(source.size) == 2:
        return read_overview(source)[0][None]
    axis = find_slice_axis(source)
    centres = (np.arange(_SLAB_COUNT) + 0.5) * source.size[axis] / _SLAB_COUNT
    return np.stack(read_slices(source, axis, centres.astype(int).tolist()))


def _pool_uncertainty(uncertainty: np.ndarray, source: ImageSource, grid_size: Size) -> np.ndarray:
    """Return the mean `uncertainty` of each token in a (slices, rows, columns) grid."""
    is_image = uncertainty.ndim == 2
    planes = uncertainty[None] if is_image else np.moveaxis(uncertainty, find_slice_axis(source), 0)
    slices, rows, columns = grid_size
    pooled = functional.adaptive_avg_pool3d(torch.from_numpy(planes)[None], (slices, rows, columns))
    return pooled.flatten().numpy()


def _compute_detail_weights(tokens: Tensor) -> np.ndarray:
    """Return the weight of each token, from its distance to the mean of its neighbourhood."""
    directions = functional.normalize(tokens, dim=-1).movedim(-1, 1)
    local_mean = functional.avg_pool2d(directions, 3, stride=1, padding=1, count_include_pad=False)
    distances = (directions - local_mean).norm(dim=1).flatten().numpy()
    return distances**_DETAIL_EXPONENT + _MIN_DETAIL_WEIGHT


def _compute_cluster_histograms(
    thumbnail_encoder: _ThumbnailEncoder, uncertainties: Iterator[np.ndarray] | None, seed: int
) -> np.ndarray:
    """Return the (images, clusters) sums of token weights."""
    images = thumbnail_encoder.images
    image_count = len(images)
    max_count = _MAX_CLUSTERED_IMAGES // (_SLAB_COUNT if images.spatial_axes == 3 else 1)
    sample_indices = np.linspace(
        0, image_count - 1, min(image_count, max_count), dtype=int
    ).tolist()
    with progress_bar(
        "Clustering", len(sample_indices), iterable=sample_indices, unit="image"
    ) as progress:
        sample = torch.cat(
            [thumbnail_encoder.encode_image(index).flatten(0, 2) for index in progress]
        ).numpy()
    cluster_count = min(_MAX_CLUSTERS, max(1, len(sample) // _MIN_TOKENS_PER_CLUSTER))
    kmeans = MiniBatchKMeans(cluster_count, n_init=1, max_iter=10, random_state=seed).fit(sample)
    centre = torch.from_numpy(sample.mean(axis=0))
    histograms = np.zeros((image_count, cluster_count))
    with progress_bar(
        "Encoding", image_count, iterable=range(image_count), unit="image"
    ) as progress:
        for index in progress:
            tokens = thumbnail_encoder.encode_image(index)
            weights = _compute_detail_weights(tokens - centre)
            if uncertainties is not None:
                source = images.open_source(index)
                pooled = _pool_uncertainty(next(uncertainties), source, tokens.shape[:3])
                weights *= pooled + _UNCERTAINTY_OFFSET
            cluster_indices = kmeans.predict(tokens.flatten(0, 2).numpy())
            histograms[index] = np.bincount(cluster_indices, weights, cluster_count)
    return histograms


def _select_by_coverage(histograms: np.ndarray, is_labelled: np.ndarray, n: int) -> np.ndarray:
    """Select `n` images greedily by cluster coverage. Square roots favour small clusters."""
    is_selected = is_labelled.copy()
    selected = []
    for _ in range(n):
        covered = histograms[is_selected]
        max_coverage = np.sqrt(np.maximum(covered.max(axis=0, initial=0), histograms))
        total_coverage = np.sqrt(covered.sum(axis=0) + histograms)
        gains = (max_coverage + _REPEAT_WEIGHT * total_coverage).sum(axis=1)
        selected.append(np.where(is_selected, -np.inf, gains).argmax())
        is_selected[selected[-1]] = True
    return np.array(selected)
