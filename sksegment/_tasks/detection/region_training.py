"""Collection of positive and negative boxes, and the fit of the classifier and the regression."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier, SGDClassifier
from sklearn.svm import LinearSVC
from sklearn.utils.validation import has_fit_parameter
from torch import Tensor, nn

from sksegment._base.parameters import ClassWeight
from sksegment._base.task import TaskDefaults, TrainingData
from sksegment._data.affine_chain import AffineTransformChain
from sksegment._data.batch_transforms import apply_transforms
from sksegment._data.dataset import CachedDataset
from sksegment._data.internal_transforms import RandomPatchCrop, compute_deterministic_chain
from sksegment._data.loader import PatchSampler
from sksegment._data.patches import create_patch_sampler
from sksegment._io.scaling import Scaling
from sksegment._targets.box_overlap import find_box_overlaps
from sksegment._targets.boxes import Boxes
from sksegment._tasks.detection.region_search import RegionSearch, expand_class_columns
from sksegment._tasks.detection.regions import RegionNetwork, encode_offsets
from sksegment._tasks.detection.task import BoxTask, select_visible_boxes
from sksegment._utils.types import Size, TargetLike

#: The 5th percentile of the object sizes is scaled to this many pixels, which is about a HOG
#: window, and a few cells of an encoder's coarse maps.
_SMALL_OBJECT_SIZE = 64
#: Larger images are sampled in patches of this side.
_PATCH_SIDE = 1024
#: A box is a positive from the first IoU on, and a negative up to the second.
_POSITIVE_IOU = 0.5
_NEGATIVE_IOU = 0.35
#: liblinear takes 16 bytes per feature value, so the examples of a fit take about 500 MB.
_MAX_VALUE_COUNT = 25_000_000
#: The positives, and the negatives of each of this many last epochs, get equal parts of that.
_RETAINED_EPOCH_COUNT = 2
#: Feature vectors have unit length, so these suit all of them.
_SVM_C = 1.0
_RIDGE_ALPHA = 0.3
#: Every fourth image is held out to calibrate the threshold, if there are enough images.
_HOLD_OUT_INTERVAL = 4
_MIN_HOLD_OUT_IMAGE_COUNT = 12
#: The margin of a class without examples.
_ABSENT_CLASS_MARGIN = -100.0
_LINEAR_CLASSIFIERS = (LinearSVC, LogisticRegression, RidgeClassifier, SGDClassifier)


class RegionTask(BoxTask):
    def __init__(
        self,
        data: TrainingData,
        y: TargetLike,
        *,
        class_weight: ClassWeight,
        image_size: int | None,
    ) -> None:
        super().__init__(data, y, previous_classes=None, class_weight=class_weight)
        self.image_size = image_size or self._choose_image_size(_SMALL_OBJECT_SIZE)
        self.fixed_transforms = [RegionNetwork.make_resize(self.image_size)]

    def resolve_defaults(
        self, dataset: CachedDataset, weights: np.ndarray, scaling: Scaling, augment: bool
    ) -> TaskDefaults:
        start = AffineTransformChain.create_identity(dataset.sizes)
        self._sizes = compute_deterministic_chain(dataset.pending_transforms, start).sizes
        return TaskDefaults(
            get_transforms=lambda epoch: [],
            input_size=tuple(np.minimum(self._sizes.max(axis=0), _PATCH_SIDE).tolist()),
            fill_value=scaling.mean,
            # The weights apply to the examples, and so not to the sampling.
            sampler=create_patch_sampler(self._sizes, (_PATCH_SIDE,) * 2, weights > 0, None),
            batch_size=1,
            step_count=0,
        )

    def iter_epoch(
        self, dataset: CachedDataset, sampler: PatchSampler, rng: np.random.Generator
    ) -> Iterator[tuple[int, np.ndarray, Boxes]]:
        """Yield each sample's index, its pixels, and its boxes with class indices as labels."""
        indices, _ = sampler.draw_samples(rng, sampler.samples_per_epoch)
        for index in indices.tolist():
            transforms = list(dataset.pending_transforms)
            if self._sizes[index].max() > _PATCH_SIDE:
                patch_size = np.minimum(self._sizes[index], _PATCH_SIDE)
                transforms.append(RandomPatchCrop(tuple(patch_size.tolist())))
            batch = apply_transforms(transforms, dataset.get_batch(np.array([index])), rng)
            assert batch.boxes is not None
            boxes = replace(batch.boxes, columns={"labels": self.encode_labels(batch.boxes)})
            yield index, batch.images[0].numpy(force=True), boxes


class Examples(NamedTuple):
    """Boxes to train on. Negatives have the class index -1."""

    features: np.ndarray
    class_indices: np.ndarray
    #: The regression targets, from each box to that of its object.
    offsets: np.ndarray
    weights: np.ndarray
    image_indices: np.ndarray

    def exclude_images(self, indices: Sequence[int]) -> "Examples":
        is_kept = ~np.isin(self.image_indices, indices)
        return Examples(*(column[is_kept] for column in self))


def _concatenate_examples(chunks: Sequence[Examples]) -> Examples:
    return Examples(*map(np.concatenate, zip(*chunks)))


def _match_objects(boxes: np.ndarray, true_boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each box's best match and their IoU, which is 0 for a negative."""
    overlaps = find_box_overlaps(boxes, true_boxes, iou_threshold=_NEGATIVE_IOU)
    overlaps = overlaps.where(np.argsort(overlaps.iou))  # the last assignment wins
    matches = np.zeros(len(boxes), np.intp)
    iou = np.zeros(len(boxes))
    matches[overlaps.first] = overlaps.second
    iou[overlaps.first] = overlaps.iou
    return matches, iou


@dataclass
class ExamplePool:
    """The positives of the first epoch, and the negatives of the last ones."""

    search: RegionSearch
    class_weights: np.ndarray
    image_weights: np.ndarray
    samples_per_epoch: int
    rng: np.random.Generator

    def __post_init__(self) -> None:
        max_count = _MAX_VALUE_COUNT / self.search.network.n_features / (1 + _RETAINED_EPOCH_COUNT)
        #: The maximum number of positives, and of negatives, from one sample.
        self._quota = max(1, int(max_count / self.samples_per_epoch))
        self.positives: list[Examples] = []
        self._negatives_by_epoch: list[list[Examples]] = []

    def start_epoch(self) -> None:
        self._negatives_by_epoch = [*self._negatives_by_epoch, []][-_RETAINED_EPOCH_COUNT:]

    def add_image(
        self, index: int, image: np.ndarray, feature_maps: Sequence[Tensor], true: Boxes
    ) -> None:
        size = image.shape[:2]
        proposals = self.search.propose_boxes(image)
        _, iou = _match_objects(proposals, true.xyxy)
        negatives = proposals[iou == 0]
        if len(self._negatives_by_epoch) == 1:
            visible = select_visible_boxes(true, size)
            self._add_positives(index, feature_maps, size, proposals, visible)
            order = self.rng.permutation(len(negatives))
        else:  # hard negatives first
            chunks = self.search.iter_scored_chunks(feature_maps, size, negatives)
            max_scores = [scores.max(axis=1) for _, _, scores in chunks]
            order = np.argsort(-np.concatenate([np.zeros(0), *max_scores]), kind="stable")
        features = self.search.extract_features(feature_maps, size, negatives[order[: self._quota]])
        count = len(features)
        self._negatives_by_epoch[-1].append(
            Examples(
                features,
                np.full(count, -1),
                np.zeros((count, 4)),
                np.full(count, self.image_weights[index]),
                np.full(count, index),
            )
        )

    def _add_positives(
        self,
        index: int,
        feature_maps: Sequence[Tensor],
        size: Size,
        proposals: np.ndarray,
        true: Boxes,
    ) -> None:
        if not len(true.image):
            return
        boxes = np.concatenate([true.xyxy, proposals])
        matches, iou = _match_objects(boxes, true.xyxy)
        rows = np.flatnonzero(iou >= _POSITIVE_IOU)
        # Each class in the image is equally probable, however many boxes match its objects.
        class_indices = true.labels[matches[rows]]
        class_count = len(np.unique(class_indices))
        probabilities = 1 / np.bincount(class_indices)[class_indices] / class_count
        rows = self.rng.choice(rows, min(self._quota, len(rows)), replace=False, p=probabilities)
        class_indices = true.labels[matches[rows]]
        self.positives.append(
            Examples(
                self.search.extract_features(feature_maps, size, boxes[rows]),
                class_indices,
                encode_offsets(boxes[rows], true.xyxy[matches[rows]]),
                self.image_weights[index] * self.class_weights[class_indices],
                np.full(len(rows), index),
            )
        )

    def choose_held_out_images(self) -> np.ndarray:
        """Return the indices of some images with objects, or none if there are too few."""
        indices = np.unique([chunk.image_indices[0] for chunk in self.positives])
        if len(indices) < _MIN_HOLD_OUT_IMAGE_COUNT:
            return indices[:0]
        return indices[::_HOLD_OUT_INTERVAL]

    def fit_heads(self, classifier: Any, seed: int, held_out: Sequence[int]) -> float:
        """Fit the classifier and the box regression. Return the error rate on the examples."""
        negatives = [chunk for chunks in self._negatives_by_epoch for chunk in chunks]
        if not self.positives or not any(len(chunk.features) for chunk in negatives):
            raise ValueError(
                "Training needs both objects and proposals that miss every object, and found only "
                "one kind. Add images with some background, or try other `proposals`."
            )
        positives = _concatenate_examples(self.positives).exclude_images(held_out)
        examples = _concatenate_examples(
            [positives, *(chunk.exclude_images(held_out) for chunk in negatives)]
        )
        network = self.search.network
        ridge = Ridge(_RIDGE_ALPHA).fit(positives.features, positives.offsets, positives.weights)
        _set_weights(network.box_head, ridge.coef_, ridge.intercept_)
        classifier = _fit_classifier(classifier, examples, seed)
        if isinstance(classifier, _LINEAR_CLASSIFIERS):
            _copy_linear_classifier(classifier, network.class_head)
        else:
            self.search = replace(self.search, classifier=classifier)
        return float(np.mean(classifier.predict(examples.features) != examples.class_indices))


def _fit_classifier(classifier: Any, examples: Examples, seed: int) -> Any:
    model = LinearSVC(C=_SVM_C, dual=True, tol=0.01) if classifier is None else clone(classifier)
    # Without a seed, it would draw from NumPy's global generator.
    params = model.get_params()
    unseeded = [key for key in params if key.endswith("random_state") and params[key] is None]
    model.set_params(**dict.fromkeys(unseeded, seed))
    weights = examples.weights / examples.weights.mean()
    if np.allclose(weights, 1):
        return model.fit(examples.features, examples.class_indices)
    if not has_fit_parameter(model, "sample_weight"):
        raise ValueError(
            f"{type(model).__name__} takes no sample_weight. Set class_weight=None and pass no "
            "sample_weight, or choose another classifier."
        )
    return model.fit(examples.features, examples.class_indices, sample_weight=weights)


@torch.no_grad()
def _set_weights(head: nn.Linear, weight: np.ndarray, bias: np.ndarray) -> None:
    head.weight.copy_(torch.as_tensor(weight))
    head.bias.copy_(torch.as_tensor(bias))


def _copy_linear_classifier(classifier: Any, head: nn.Linear) -> None:
    weight = np.atleast_2d(classifier.coef_)
    bias = np.broadcast_to(classifier.intercept_, len(weight))
    (bias,) = expand_class_columns(classifier, bias[None], head.out_features)
    bias[~np.isin(np.arange(len(bias)), classifier.classes_)] = _ABSENT_CLASS_MARGIN
    _set_weights(head, expand_class_columns(classifier, weight.T, head.out_features).T, bias)
