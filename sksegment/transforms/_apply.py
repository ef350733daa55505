"""Applying transforms eagerly, outside a Pipeline."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
from sklearn.utils import check_random_state

from sksegment._data.batch import SampleBatch
from sksegment._data.samples import (
    LabelledImages,
    check_images_or_volumes,
    collect_images,
    iter_transformed_batches,
    to_array_chunks,
)
from sksegment._data.transformer import flatten_transforms
from sksegment._data.view import TransformedView
from sksegment._io.checks import check_images, check_same_length, read_image_sizes
from sksegment._io.sequence import ArrayCollector, LazySequence
from sksegment._targets.boxes import check_boxes, clip_to_images
from sksegment._targets.combinations import MultilabelTargets, index_combinations
from sksegment._targets.ignore_index import UINT8_MAX, resolve_ignore_index
from sksegment._targets.instances import resolve_instance_labels
from sksegment._targets.labels import get_signed_dtype, mark_unlabelled
from sksegment._targets.masks import check_masks, compute_label_histogram
from sksegment._targets.multilabel import check_multilabel_masks, is_multilabel
from sksegment._targets.target_types import infer_target_type
from sksegment._targets.volume_masks import contains_volumes, reorient_like
from sksegment._utils.types import IgnoreIndex, ImagesLike, Seed, TargetLike


@dataclass(frozen=True)
class _UnencodedMasks:
    """Masks with the identity encoding, so that the number and values of labels are unlimited."""

    encoded_masks: LazySequence
    encoded_dtype: np.dtype

    def encode(self, labels: np.ndarray) -> np.ndarray:
        return mark_unlabelled(labels, None).astype(np.int64)

    def decode(self, indices: np.ndarray) -> np.ndarray:
        return indices.copy()


def _read_masks(masks: LazySequence, ignore_index: IgnoreIndex) -> _UnencodedMasks:
    max_label = max(masks.map(lambda index: int(masks.read(index).max())))
    ignored_label = None
    # The label histogram is expensive, and only needed to decide whether 255 is ignored.
    if max_label >= UINT8_MAX or ignore_index != "auto" or masks.schema is not None:
        histogram = compute_label_histogram(masks)
        ignored_label, _ = resolve_ignore_index(
            histogram, ignore_index, masks.format_sample, masks.schema
        )
    signed_masks = masks.map_pixels(partial(mark_unlabelled, ignore=ignored_label))
    # At least 16 bits, so that the user can still write 255 into the result.
    return _UnencodedMasks(signed_masks, get_signed_dtype(max(max_label, UINT8_MAX)))


def apply(
    steps: object,
    X: ImagesLike,
    y: TargetLike | None = None,
    random_state: Seed = None,
    *,
    ignore_index: IgnoreIndex = "auto",
    multilabel: bool = False,
) -> tuple[np.ndarray, Any]:
    """Apply transforms eagerly to images and their target, with one random draw per sample.

    Parameters
    ----------
    steps : transform, list of transforms or Pipeline
        Transforms from this module. A Pipeline's final estimator is skipped.
    X : images or volumes
        Arrays, paths or a loader's lazy sequence. Arrays are volumes if each has four axes, or if
        each mask has three.
    y : masks, instances, boxes or class labels, default=None
        The target.
    random_state : int, RandomState or None, default=None
        Seed for reproducible random parameters.
    ignore_index : "auto", int or None, default="auto"
        The mask value that means unlabelled, in addition to negative values.
    multilabel : bool, default=False
        Whether each mask has a last axis of classes. A loader's multilabel masks declare it. The
        results are int8: 1, 0, or -1 for unlabelled.

    Returns
    -------
    Xt : ndarray
        The images in their input dtype: a dense array, or an object array if their sizes differ.
    yt : ndarray
        The target in its input format. Unlabelled and out-of-bounds pixels are -1. A box outside
        the image is dropped with its label, which in an ``(n, 5)`` array gives a row of NaN.

    Examples
    --------
    >>> from sksegment.datasets import make_shapes
    >>> from sksegment.transforms import RandomCrop, RandomFlip, apply
    >>> Xt, Yt = apply([RandomFlip(), RandomCrop(32)], *make_shapes(4), random_state=0)
    >>> Xt.shape, Yt.shape
    ((4, 32, 32, 3), (4, 32, 32))
    """
    view = TransformedView.from_images(X)
    transforms = [*view.transforms, *flatten_transforms(steps)]
    if y is not None and (multilabel or is_multilabel(y)):
        y = check_multilabel_masks(y, ignore=ignore_index)
    if contains_volumes(y):
        images = check_images(view.source, spatial_axes=3)
    else:
        images = check_images_or_volumes(view.source)
    rng = np.random.default_rng(check_random_state(random_state).randint(2**31))
    samples = LabelledImages(images)
    instances = None
    if y is not None:
        check_same_length(images, cast(Sized, y))
        match infer_target_type(y):
            case "masks" if isinstance(y, LazySequence) and is_multilabel(y):
                samples.raster_target = index_combinations(reorient_like(y, images))
            case "masks":
                masks = reorient_like(check_masks(y, spatial_axes=images.spatial_axes), images)
                samples.raster_target = _read_masks(masks, ignore_index)
            case "instances":
                samples.raster_target = instances = resolve_instance_labels(y)
            case "boxes":
                samples.boxes = clip_to_images(check_boxes(y), read_image_sizes(images))
            case _:
                _check_not_single_mask(np.shape(cast(np.ndarray, y)), images)
    batches = iter_transformed_batches(transforms, samples, rng)
    if samples.raster_target is None and samples.boxes is None:
        return collect_images(batches, images), y
    Xt, yt = _collect_images_and_targets(batches, images)
    if instances is not None:
        return Xt, instances.to_target(yt)
    return Xt, yt


def _check_not_single_mask(y_shape: tuple[int, ...], images: LazySequence) -> None:
    if len(y_shape) == 2 and y_shape == images.items.shape[:2]:
        raise ValueError(
            f"X and y are a single image and a mask of shape {y_shape}; expected sequences of "
            "samples. Call apply(steps, [image], [mask])."
        )


def _collect_images_and_targets(
    batches: Iterator[SampleBatch], images: LazySequence
) -> tuple[np.ndarray, np.ndarray]:
    masks = ArrayCollector(len(images))
    boxes = []

    def collect_target(batch: SampleBatch) -> SampleBatch:
        if batch.boxes is not None:
            boxes.append(batch.boxes.to_target())
        if batch.masks is not None:
            for chunk in to_array_chunks(batch.masks):
                if isinstance(batch.label_codec, MultilabelTargets):
                    chunk = batch.label_codec.table.get_rows()[chunk]
                masks.add(chunk)
        return batch

    Xt = collect_images(map(collect_target, batches), images)
    if boxes:
        return Xt, np.concatenate(boxes)
    return Xt, masks.array
