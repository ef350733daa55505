"""Detection of label errors from out-of-fold predictions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import check_cv

from sksegment._io.checks import check_same_size
from sksegment._io.sequence import LazySequence
from sksegment._preprocessing.preprocessor import InputPolicy, Preprocessor
from sksegment._targets.boxes import Boxes
from sksegment._targets.instance_volumes import infer_instance_axes
from sksegment._targets.masks import align_with_images, resolve_mask_labels
from sksegment._targets.multilabel import check_multilabel_masks
from sksegment._tasks.detection.base import Detector
from sksegment._tasks.detection.threshold import MIN_THRESHOLD
from sksegment._tasks.semantic.base import Segmenter
from sksegment._utils.types import ImagesLike, TargetLike
from sksegment.model_selection._estimators import (
    find_estimator,
    find_final_estimator,
    resolve_segmenter,
)
from sksegment.model_selection._mask_errors import (
    find_confusions,
    iter_channel_confusions,
    score_confusions,
)
from sksegment.model_selection._object_errors import score_object_errors, tabulate_matches
from sksegment.model_selection._objects import (
    BOX_COLUMNS,
    check_objects,
    get_score_threshold,
    iter_comparisons,
    validate_images,
)


def rank_label_errors(
    estimator: BaseEstimator,
    X: ImagesLike,
    y: TargetLike,
    cv: object = 5,
    *,
    groups: ArrayLike | None = None,
) -> pd.DataFrame:
    """Rank images or volumes by how confidently out-of-fold predictions contradict their labels.

    In masks, each confusion of two classes is divided by the typical one for that pair, so that a
    missing small object can outrank a ragged border between large ones. Instances and boxes are
    matched with the predicted ones, and each disagreement is discounted by how often the model
    makes that error on the other objects.

    Parameters
    ----------
    estimator : segmenter, detector or Pipeline
        It is cloned and fitted once per fold. For masks, ``FeatureSegmenter(head="linear")`` is
        the fastest, as its folds share their features.
    X : images or volumes
        The images.
    y : masks, instances or boxes
        Their labels, as `estimator` takes them.
    cv : int, splitter or iterable, default=5
        The folds, as ``cross_val_predict`` takes them. Each image must be tested once.
    groups : array-like of shape (n_images,), default=None
        For a splitter that keeps groups together.

    Returns
    -------
    table : DataFrame
        One row per image, with its index in `X`, by decreasing ``score``. Its worst error lies
        within ``x1``, ``y1``, ``x2`` and ``y2``, and in a volume ``z1`` and ``z2``. There, `y` has
        ``label`` and the model has ``predicted``. Where the model agrees throughout, the score is
        0 and the rest is missing.

        - For masks, ``score`` is the ratio of the worst confusion to the typical one. With
          ``multilabel=True``, ``label`` is missing if only the model has the class, and
          ``predicted`` if only `y` has it.
        - For instances and boxes, ``score`` is from 0 to 1, and ``error`` is "missing",
          "spurious", "shifted" or "mislabelled". A missing object has the predicted box and no
          ``label``. The others have the annotated box, and a spurious one has no ``predicted``.

    Examples
    --------
    >>> from sksegment import FeatureSegmenter
    >>> from sksegment.datasets import make_shapes
    >>> from sksegment.model_selection import rank_label_errors
    >>> _, Y = make_shapes(6, size=24, random_state=0)
    >>> X = 50.0 * Y
    >>> Y[5] = Y[5, ::-1]
    >>> model = FeatureSegmenter(encoder="test_vit", pretrained=False, random_state=0)
    >>> int(rank_label_errors(model, X, Y, cv=3).index[0])
    5
    """
    final_estimator = find_final_estimator(estimator)
    if isinstance(final_estimator, Segmenter):
        final_estimator = resolve_segmenter(final_estimator, y)
        axis_count = final_estimator._input_policy.spatial_axes
    else:
        axis_count = 2 if isinstance(final_estimator, Detector) else infer_instance_axes(y, X)
    view = Preprocessor(policy=InputPolicy(spatial_axes=axis_count)).validate_images(X)
    folds = _Folds(estimator, X, _split_images(cv, len(view), groups))
    if not isinstance(final_estimator, Segmenter):
        errors = _find_object_errors(folds, check_objects(final_estimator, y, view.source))
    elif final_estimator.multilabel:
        errors = _find_multilabel_errors(folds, final_estimator, y, view.source)
    else:
        errors = _find_mask_errors(folds, final_estimator, y, view.source)
    return _rank_images(errors, len(view), BOX_COLUMNS[axis_count])


def _split_images(
    cv: object, image_count: int, groups: ArrayLike | None
) -> list[tuple[np.ndarray, np.ndarray]]:
    splits = list(check_cv(cv).split(np.arange(image_count), groups=groups))
    tested = np.sort(np.concatenate([test for _, test in splits]))
    if not np.array_equal(tested, np.arange(image_count)):
        raise ValueError("cv must test every image exactly once, as KFold and GroupKFold do.")
    return splits


def _take_images(X: ImagesLike, indices: np.ndarray) -> ImagesLike:
    """Return the images at `indices`, without converting them."""
    if isinstance(X, list | tuple):
        return [X[index] for index in indices]
    if isinstance(X, pd.Series | pd.DataFrame):
        return X.iloc[indices]
    return X[indices]  # type: ignore[index, call-overload]


@dataclass(frozen=True)
class _Folds:
    estimator: BaseEstimator
    X: ImagesLike
    splits: list[tuple[np.ndarray, np.ndarray]]

    def iter_models(self, take_target: Callable[[np.ndarray], Any]) -> Iterator[tuple[Any, ...]]:
        """Fit each fold, and yield its final estimator, its test images and their indices."""
        for train, test in self.splits:
            model = clone(self.estimator).fit(_take_images(self.X, train), take_target(train))
            yield *find_estimator(model, _take_images(self.X, test)), test


def _find_mask_errors(
    folds: _Folds, template: Segmenter, y: TargetLike, images: LazySequence
) -> pd.DataFrame:
    masks = resolve_mask_labels(
        y, ignore_index=template.ignore_index, spatial_axes=images.spatial_axes, images=images
    )
    tables = []
    for segmenter, X_test, test in folds.iter_models(lambda train: masks.take(train).labels):
        model_classes = masks.encode(segmenter.classes_)
        for index, probabilities in zip(test, segmenter.predict_iter(X_test, proba=True)):
            mask = masks.encoded_masks.read(index)
            name = masks.raw_masks.format_sample(index)
            check_same_size(probabilities.shape[:-1], mask.shape, name)
            confusions = find_confusions(mask, probabilities, model_classes, len(masks.classes))
            tables.append(confusions.assign(image=index))
    pixel_counts = masks.pixel_counts
    errors = score_confusions(tables, pixel_counts / pixel_counts.sum(1, keepdims=True).clip(1))
    for column in ("label", "predicted"):
        errors[column] = np.array(masks.schema.labels)[errors[column].to_numpy(np.intp)]
    return errors


def _find_multilabel_errors(
    folds: _Folds, template: Segmenter, y: TargetLike, images: LazySequence
) -> pd.DataFrame:
    masks = check_multilabel_masks(
        y, spatial_axes=images.spatial_axes, ignore=template.ignore_index
    )
    masks = align_with_images(masks, images)
    assert masks.schema is not None
    fractions = np.zeros((len(masks), len(masks.schema.labels), 2))
    tables = []
    for segmenter, X_test, test in folds.iter_models(masks.__getitem__):
        for index, probabilities in zip(test, segmenter.predict_iter(X_test, proba=True)):
            mask = masks.read(index)
            check_same_size(probabilities.shape[:-1], mask.shape[:-1], masks.format_sample(index))
            confusions = iter_channel_confusions(mask, probabilities)
            tables.append(pd.concat(confusions).assign(image=index))
            pixels = mask.reshape(-1, mask.shape[-1])
            counts = np.stack([(pixels == value).sum(axis=0) for value in (0, 1)], axis=1)
            fractions[index] = counts / counts.sum(axis=1, keepdims=True).clip(1)
    errors = score_confusions(tables, fractions.reshape(len(masks), -1))
    for column in ("label", "predicted"):
        errors[column] = (errors[column] // 2).where(errors[column] % 2 == 1)
    return errors


def _find_object_errors(folds: _Folds, targets: Boxes | LazySequence) -> pd.DataFrame:
    def take_target(indices: np.ndarray) -> TargetLike:
        return targets.take(indices).to_target() if isinstance(targets, Boxes) else targets[indices]

    tables = []
    for estimator, X_test, test in folds.iter_models(take_target):
        view = validate_images(estimator, X_test)
        comparisons = iter_comparisons(estimator, view, targets, test, MIN_THRESHOLD)
        threshold = get_score_threshold(estimator)
        for comparison, index in zip(comparisons, test):
            tables.append(tabulate_matches(comparison, index, threshold))
    return score_object_errors(tables)


def _rank_images(errors: pd.DataFrame, image_count: int, box_columns: list[str]) -> pd.DataFrame:
    """Return the worst of each image's `errors`, by decreasing score."""
    worst = errors.sort_values("score").drop_duplicates("image", keep="last").set_index("image")
    details = worst.filter(["error", "label", "predicted", *box_columns])
    ranked = details.infer_objects().convert_dtypes()
    ranked = ranked.reindex(pd.RangeIndex(image_count, name="image"))
    ranked.insert(0, "score", worst["score"].reindex(ranked.index, fill_value=0.0))
    return ranked.sort_values("score", ascending=False, kind="stable")
