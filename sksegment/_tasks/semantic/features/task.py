"""The task of a feature model, which resolves its head, token size and patch size."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sksegment._base.task import TaskDefaults, TrainingData
from sksegment._data.affine_chain import AffineTransformChain
from sksegment._data.dataset import CachedDataset
from sksegment._data.gain_offset import RandomGainOffset
from sksegment._data.internal_transforms import compute_deterministic_chain
from sksegment._data.loader import TrainingBatch
from sksegment._data.patches import limit_patch_size, round_up_sizes
from sksegment._io.scaling import Scaling
from sksegment._models.layers import Network
from sksegment._targets.combinations import MultilabelTargets
from sksegment._targets.masks import MaskTargets
from sksegment._tasks.semantic.features.filters import FilterBank
from sksegment._tasks.semantic.features.loader import TokenBatch
from sksegment._tasks.semantic.features.tiles import AUGMENTED_VIEW_COUNT
from sksegment._tasks.semantic.multilabel import compute_positive_weights
from sksegment._tasks.semantic.task import MaskBatchTargets, MaskOptions, MaskTask

#: The fraction of `max_time` that the encoder may take.
ENCODING_TIME_FRACTION = 0.5
#: Loading comes on top of encoding, so a head that always got the other half would finish late.
_MIN_TRAINING_TIME_FRACTION = 0.2
#: Coarsely spaced, so that folds and refits resolve to the same size and share cached tokens.
_TOKEN_SIZES = np.array([4, 6, 8, 10, 12, 14, 16, 20, 24, 32])
#: For the whole data set. With the default encoder, they take 0.8 GB.
_MAX_TOKENS = 1_000_000
#: Under `max_time`, the token size grows only until this many images can be encoded. On CamVid, 20
#: frames with small tokens give a better model than all 367 with large ones.
_MIN_IMAGES = 20
#: Only tiles with a label are encoded, and strokes cover about 1% of those.
_TILE_PIXELS_PER_LABEL = 100
#: Of the pixels of the labelled images. Sparser masks are strokes with few borders, on which the
#: convolutional head learns wrong borders.
MIN_DENSE_FRACTION = 0.2
#: With fewer labelled pixels, the linear head is as accurate and faster.
_CONV_MIN_PIXELS = 200_000
#: The side of a patch, in cells of the head's feature map.
_PATCH_CELLS = 34
#: The token count from which a convolutional head of twice the width has enough training data.
_WIDE_HEAD_MIN_TOKENS = 100_000
#: The wide head underfits at the default learning rate. On CamVid's validation split, a higher
#: one with more weight decay gains about 0.005 of mean IoU.
_WIDE_HEAD_LR_MULTIPLIER = 4.0
_WIDE_HEAD_WEIGHT_DECAY = 0.2
_BATCH_SIZE = 8
_GAIN_OFFSET_STRENGTH = 0.2


class FeatureTask(MaskTask):
    #: Set by `resolve_defaults`, which has the image sizes after the pipeline's transforms.
    token_size: int
    stride: int
    token_count: float
    #: The tokens that can be encoded within `max_time`.
    token_budget: float
    #: The images to train on. Under `max_time`, this may be a subset.
    is_encoded: np.ndarray

    def __init__(
        self,
        data: TrainingData,
        masks: MaskTargets,
        options: MaskOptions,
        *,
        head: str,
        token_size: int | str,
        compute_token_budget: Callable[[float], float],
    ) -> None:
        """`compute_token_budget` maps a requested token count to the count that time allows."""
        super().__init__(data, masks, options)
        self._requested_token_size = token_size
        self._compute_token_budget = compute_token_budget
        areas = data.sizes.prod(axis=1)
        labelled_areas = self.labelled_areas
        self._encoded_fraction = estimate_encoded_fraction(labelled_areas, areas)
        min_dense_area = MIN_DENSE_FRACTION * areas[self.is_labelled].sum()
        self.is_dense = bool(labelled_areas.sum() >= min_dense_area)
        self.is_multispectral = FilterBank(data.images.open_source(0).bands).is_multispectral
        self.head = head
        if head == "auto":
            has_enough_labels = self.is_dense and labelled_areas.sum() >= _CONV_MIN_PIXELS
            self.head = "conv" if has_enough_labels else "linear"
        if options.class_weight == "auto" and self.head != "conv":
            # The area of a class's strokes is unrelated to its frequency. That of a map's samples
            # is related, and with balanced weights its rare classes would take the mixed pixels.
            has_strokes = not (self.is_dense or self.is_multispectral)
            exponent = 1.0 if has_strokes else 0.5
            if isinstance(masks, MultilabelTargets):
                self.class_weights = compute_positive_weights(masks, exponent)
            else:
                counts = masks.pixel_counts.sum(axis=0).clip(1)
                self.class_weights = (np.median(counts) / counts) ** exponent

    def resolve_defaults(
        self, dataset: CachedDataset, weights: np.ndarray, scaling: Scaling, augment: bool
    ) -> TaskDefaults:
        defaults = super().resolve_defaults(dataset, weights, scaling, augment)
        is_used = (weights > 0) & self.is_labelled
        chain = AffineTransformChain.create_identity(dataset.sizes)
        sizes = compute_deterministic_chain(dataset.pending_transforms, chain).sizes[is_used]
        image_areas = sizes.prod(axis=1)
        is_augmented = any(transform.is_random for transform in dataset.pending_transforms)
        view_count = 1 + AUGMENTED_VIEW_COUNT * is_augmented
        areas = np.zeros(len(is_used))
        areas[is_used] = view_count * image_areas * self._encoded_fraction[is_used]
        median_area = float(np.median(image_areas))
        self.token_size, budget = self._choose_token_size(median_area, areas[is_used])
        self.token_budget = budget
        token_counts = areas / self.token_size**2
        self.is_encoded = is_used
        if token_counts.sum() > budget:
            pixel_counts = self.region_counts * is_used[:, None]
            self.is_encoded = choose_within_budget(pixel_counts, token_counts, budget)
        self.token_count = float(token_counts[self.is_encoded].sum())
        self.stride = self._choose_stride()
        size = round_up_sizes(defaults.input_size, 2 * self.token_size)
        if self.options.patch_size == "auto":
            size = limit_patch_size(sizes, _PATCH_CELLS * self.stride, 2 * self.token_size)
        if self.has_wide_head:
            defaults = replace(
                defaults,
                lr_multiplier=_WIDE_HEAD_LR_MULTIPLIER,
                weight_decay=_WIDE_HEAD_WEIGHT_DECAY,
            )
        gain_offset = RandomGainOffset(scaling.mean, scaling.std, _GAIN_OFFSET_STRENGTH)
        return replace(
            defaults,
            get_transforms=lambda epoch: [gain_offset] if augment else [],
            input_size=size,
            batch_size=_BATCH_SIZE,
            min_batch_size=2,
            min_time_fraction=_MIN_TRAINING_TIME_FRACTION,
        )

    @property
    def has_wide_head(self) -> bool:
        return self.token_count >= _WIDE_HEAD_MIN_TOKENS

    def encode_targets(self, network: Network, batch: TrainingBatch) -> MaskBatchTargets:
        """Add the batch's cached tokens, so that the network need not compute them."""
        assert isinstance(batch, TokenBatch)
        return super().encode_targets(network, batch)._replace(extra_inputs=(batch.tokens,))

    def _choose_token_size(self, median_area: float, areas: np.ndarray) -> tuple[int, float]:
        """Return the token size and the token budget. `areas` are the pixel counts to encode."""
        if self._requested_token_size != "auto":
            return int(self._requested_token_size), math.inf
        ideal_size = self.suggest_token_size(median_area)
        nearest = np.abs(np.log(_TOKEN_SIZES / ideal_size)).argmin()
        sizes = _TOKEN_SIZES[nearest:]
        requested_count = areas.sum() / sizes[0] ** 2
        budget = self._compute_token_budget(requested_count)
        min_area = min(areas.sum(), _MIN_IMAGES * areas.mean())
        fits = (areas.sum() / sizes**2 <= _MAX_TOKENS) & (min_area / sizes**2 <= budget)
        return int(sizes[fits.argmax() if fits.any() else -1]), budget

    def _choose_stride(self) -> int:
        """Return a stride that gives two to four cells per token, or more for dense borders."""
        stride = 2 ** math.floor(math.log2(max(1, self.token_size / 2.5)))
        if self.needs_full_resolution:
            stride = min(stride, 2)
        return math.gcd(stride, 2 * self.token_size)


def estimate_encoded_fraction(labelled_areas: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Return the fraction of each image that lies in tiles with a label."""
    return (_TILE_PIXELS_PER_LABEL * labelled_areas / areas).clip(max=1)


def count_min_tokens(pixel_count: float, image_count: int) -> float:
    """Return the tokens of the fewest images that a fit encodes, at the largest token size."""
    return pixel_count * min(1.0, _MIN_IMAGES / image_count) / float(_TOKEN_SIZES[-1]) ** 2


def choose_within_budget(
    pixel_counts: np.ndarray, token_counts: np.ndarray, budget: float
) -> np.ndarray:
    """Return a mask of the images or tiles to encode within `budget`.

    Images are sampled by their fraction of each class's `pixel_counts`, and every class is kept.
    """
    fractions = pixel_counts / pixel_counts.sum(axis=0).clip(1)
    candidates = np.flatnonzero(fractions.any(axis=1))
    weights = fractions[candidates].sum(axis=1)
    sort_keys = np.random.default_rng(0).exponential(size=len(candidates)) / weights
    order = candidates[sort_keys.argsort()]
    count = max(_MIN_IMAGES, np.count_nonzero(token_counts[order].cumsum() <= budget))
    is_selected = np.zeros(len(pixel_counts), bool)
    is_selected[order[:count]] = True
    is_missing = pixel_counts.any(axis=0) & ~pixel_counts[is_selected].any(axis=0)
    is_selected[pixel_counts.argmax(axis=0)[is_missing]] = True
    return is_selected


def compute_step_count(labelled_token_count: int) -> int:
    """Return 200 for five frames of 360x480, and 600 for twenty. With more, the head overfits."""
    return max(150, round(200 * (labelled_token_count / 8600) ** 0.8))
