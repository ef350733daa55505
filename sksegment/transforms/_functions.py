"""Transforms that call a function on each sample's arrays."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from sksegment._data.batch import LabelCodec, SampleBatch, as_tensor
from sksegment._data.chunks import stack_arrays
from sksegment._data.transform import CPUTransform, PixelTransform, SampleTransform
from sksegment._data.transformer import LazyTransformer
from sksegment._io.checks import check_same_size
from sksegment._io.decoding import format_shape
from sksegment._io.reader import ImageReader
from sksegment._io.source import add_band_axis
from sksegment._targets.boxes import check_boxes
from sksegment._targets.labels import as_labels
from sksegment._targets.multilabel import MultilabelReader
from sksegment._targets.schema import get_schema
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.params import CALLABLE, declare_required_param


def _copy_for_user(image: np.ndarray) -> np.ndarray:
    """Return a copy of `image` that a user's function may modify. A single band loses its axis."""
    return (image[..., 0] if image.shape[-1] == 1 else image).copy()


def _check_image(image: ArrayLike, axis_count: int) -> np.ndarray:
    """Validate the image or volume that a user's function returned, and give it a band axis."""
    reader = ImageReader(spatial_axes=axis_count)
    return add_band_axis(reader(np.asanyarray(image)), axis_count)


@contextmanager
def _wrap_validation_errors(transform: CPUTransform) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In the result of {transform!r}: {error}") from error


@dataclass(repr=False, eq=False)
class MapImages(PixelTransform, LazyTransformer):
    """Apply your function to the pixel values of each image, in training and at prediction.

    Parameters
    ----------
    func : callable
        Takes an array of shape (height, width, bands), or (height, width) for one band, and
        returns one of the same height and width. It may change the bands and the dtype, but must
        not move pixels. A volume has an additional leading depth axis.

    Examples
    --------
    >>> from sksegment.datasets import make_shapes
    >>> from sksegment.transforms import MapImages, apply
    >>> apply(MapImages(lambda image: image.mean(axis=2)), *make_shapes(2))[0].shape
    (2, 64, 64)
    """

    func: Callable[[np.ndarray], np.ndarray] = declare_required_param(CALLABLE)
    may_mix_outputs = True

    def process_images(self, images: np.ndarray) -> np.ndarray:
        return stack_arrays(list(map(self._map_image, images)))

    def _map_image(self, image: np.ndarray) -> np.ndarray:
        returned = self.func(_copy_for_user(image))
        with _wrap_validation_errors(self):
            result = _check_image(returned, image.ndim - 1)
        if result.shape[:-1] != image.shape[:-1]:
            raise ValueError(
                f"{self!r} changed an image's size from {format_shape(image.shape[:-1])} to "
                f"{format_shape(result.shape[:-1])}. Use Resize or a crop, or MapPairs to also "
                "transform the target."
            )
        return result


@dataclass(repr=False, eq=False)
class MapPairs(SampleTransform, LazyTransformer):
    """Apply your augmentation to each image and its target, each time training uses them.

    It is skipped at prediction, so it should keep the images' scale, bands and value range.

    Parameters
    ----------
    func : callable
        Takes ``(image, target)`` and returns the new pair. The target is a mask or label image
        with -1 for unlabelled, a dict with "boxes" and "labels", or None for class labels. If
        `func` has a parameter ``rng``, it receives a NumPy Generator seeded from the estimator's
        `random_state`.

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment.datasets import make_shapes
    >>> from sksegment.transforms import MapPairs, apply
    >>> def rotate_90(image, mask, rng):
    ...     count = rng.integers(4)
    ...     return np.rot90(image, count), np.rot90(mask, count)
    >>> apply(MapPairs(rotate_90), *make_shapes(2))[1].shape
    (2, 64, 64)
    """

    func: Callable[..., tuple[np.ndarray, Any]] = declare_required_param(CALLABLE)

    def process_batch(self, batch: SampleBatch, rng: np.random.Generator) -> SampleBatch:
        options = {}
        if "rng" in inspect.signature(self.func).parameters:
            options["rng"] = rng
        pairs = [
            self.func(_copy_for_user(image.numpy()), target, **options)
            for image, target in zip(batch.images, _copy_targets(batch))
        ]
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise ValueError(f"The func of {self!r} must return a pair (image, target).")
        with _wrap_validation_errors(self):
            return _check_pairs(pairs, batch)


def _copy_targets(batch: SampleBatch) -> list[object]:
    """Return a copy of each sample's target, with the user's original labels."""
    if batch.boxes is not None:
        return list(batch.boxes.to_dicts())
    if batch.masks is None or batch.label_codec is None:
        return [None] * len(batch)
    return [batch.label_codec.decode(mask.numpy()) for mask in batch.masks]


def _check_pairs(pairs: list[tuple[np.ndarray, Any]], source: SampleBatch) -> SampleBatch:
    """Validate the `pairs` that a user's function returned for `source`, as a new batch."""
    axis_count = source.images[0].ndim - 1
    images, targets = zip(*pairs)
    result = SampleBatch([as_tensor(_check_image(image, axis_count)) for image in images])
    if source.boxes is not None:
        result.boxes = replace(check_boxes(targets), single=source.boxes.single)
    if source.label_codec is not None:
        result.label_codec = source.label_codec
        result.masks = [_encode_mask(mask, axis_count, source.label_codec) for mask in targets]
        for image, mask in zip(result.images, result.masks):
            check_same_size(tuple(image.shape), tuple(mask.shape), "an (image, mask) pair")
    return result


def _encode_mask(mask: ArrayLike, axis_count: int, codec: LabelCodec) -> Tensor:
    schema = get_schema(codec)
    if schema is not None and schema.multilabel:
        reader = MultilabelReader(schema, axis_count)
        return as_tensor(codec.encode(reader(mask)))
    labels = as_labels(mask, axis_count)
    indices = codec.encode(labels)
    is_unknown = (indices < 0) & (labels >= 0)
    if is_unknown.any():
        unknown = format_truncated_list(np.unique(labels[is_unknown]).tolist())
        raise ValueError(
            f"a mask has labels that are not classes in y: {unknown}. Use -1 for unlabelled pixels."
        )
    return as_tensor(indices)
