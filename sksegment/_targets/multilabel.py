"""Masks with one channel for each class, in which classes may overlap.

A validated mask is int8 of shape (*size, classes). 1 means that a pixel has the class, 0 that it
does not, and -1 that the class is unlabelled there. There is no background channel.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sksegment._io.sequence import LazySequence, SampleReader, as_items, to_object_array
from sksegment._io.source import ImageSource, MappedSource
from sksegment._targets.labels import fill_masked
from sksegment._targets.schema import LabelSchema, find_common_schema, get_schema
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.paths import is_path
from sksegment._utils.types import IgnoreIndex, TargetLike

#: Whole-body atlases have 100 to 300 classes. Each class costs a map of logits.
MAX_MULTILABEL_CLASSES = 1024

_EXCLUSIVE_HINT = "For masks with one label per pixel, set multilabel=False."


def is_multilabel(owner: object) -> bool:
    """Return whether a loader's masks, a schema or a fitted model declare overlapping classes."""
    schema = get_schema(owner)
    return schema is not None and schema.multilabel


def as_class_channels(
    mask: ArrayLike, spatial_axes: int | None = None, ignore: int | None = None
) -> np.ndarray:
    """Validate one `mask`. Negative values, NaN, masked elements and `ignore` become -1."""
    mask = np.asarray(fill_masked(np.asanyarray(mask)))
    axis_counts = (2, 3) if spatial_axes is None else (spatial_axes,)
    if mask.ndim - 1 not in axis_counts or mask.size == 0 or mask.dtype.kind not in "buif":
        axes = ", ".join(("depth", "height", "width")[-axis_counts[0] :])
        raise ValueError(
            f"with multilabel=True, a mask must be a boolean ({axes}, n_classes) array; got "
            f"{mask.dtype} of shape {mask.shape}. {_EXCLUSIVE_HINT}"
        )
    if mask.dtype == bool:
        return mask.view(np.int8)
    if mask.dtype == np.int8 and ignore is None and mask.min() >= -1 and mask.max() <= 1:
        return mask
    is_labelled = mask >= 0
    if ignore is not None:
        is_labelled &= mask != ignore
    is_positive = is_labelled & (mask != 0)
    is_invalid = is_positive & (mask != 1)
    if is_invalid.any():
        raise ValueError(
            "with multilabel=True, a mask must contain only 0, 1, and -1 or NaN for unlabelled; "
            f"got {mask[is_invalid][0]}. Convert it with `mask > 0`, or name an unlabelled value "
            f"with ignore_index. {_EXCLUSIVE_HINT}"
        )
    return is_positive.view(np.int8) - (~is_labelled).view(np.int8)


@dataclass(frozen=True, eq=False)
class MultilabelReader(SampleReader):
    """Validates arrays and sources that have one channel for each class of `schema`."""

    schema: LabelSchema
    spatial_axes: int = 2

    def __call__(self, item: Any, keep: bool = False) -> np.ndarray:
        return _check_channels(item, self.schema, self.spatial_axes)

    def open(self, item: Any) -> ImageSource | None:
        return MappedSource(item, self) if isinstance(item, ImageSource) else None


def _check_channels(mask: ArrayLike, schema: LabelSchema, spatial_axes: int) -> np.ndarray:
    channels = as_class_channels(mask, spatial_axes, schema.ignore)
    if channels.shape[-1] != len(schema.labels):
        raise ValueError(
            f"the mask has shape {channels.shape}; expected {len(schema.labels)} classes on its "
            "last axis, as in the other masks. Fill the channel of an unlabelled class with -1."
        )
    return channels


def check_multilabel_masks(
    y: TargetLike, *, spatial_axes: int | None = None, ignore: IgnoreIndex = None
) -> LazySequence:
    """Return `y` as a lazy sequence of validated masks, which has a multilabel schema."""
    if isinstance(y, LazySequence):
        return _check_lazy_masks(y, spatial_axes)
    ignore = None if isinstance(ignore, str) else ignore  # "auto" infers no value
    items = as_items(fill_masked(y) if isinstance(y, np.ndarray) else y, "masks")
    # Callers use dense `items` directly, which would bypass the reader.
    items = to_object_array(items)
    if path := next(filter(is_path, items), None):
        raise ValueError(
            f"With multilabel=True, y must hold arrays or come from a loader; got the path {path}. "
            "Pass multilabel=True to load_segmentation_folder or load_volume_folder."
        )
    schema = find_common_schema(items)
    _check_not_exclusive(schema)
    try:
        shape = as_class_channels(items[0], spatial_axes, ignore).shape
    except ValueError as error:
        raise ValueError(f"In sample 0: {error}") from error
    schema = schema or LabelSchema(tuple(range(shape[-1])), multilabel=True)
    return LazySequence(items, MultilabelReader(replace(schema, ignore=ignore), len(shape) - 1))


def _check_lazy_masks(masks: LazySequence, spatial_axes: int | None) -> LazySequence:
    schema = masks.schema or LabelSchema(())
    _check_not_exclusive(schema)
    if spatial_axes not in (None, masks.spatial_axes):
        raise ValueError(
            f"y holds masks of {masks.spatial_axes} spatial axes; expected {spatial_axes}. Use "
            "VolumeSegmenter for volumes, and UNetSegmenter for images."
        )
    if isinstance(masks.reader, MultilabelReader):
        return masks
    convert = partial(_check_channels, schema=schema, spatial_axes=masks.spatial_axes)
    return masks.map_pixels(convert, schema)


def _check_not_exclusive(schema: LabelSchema | None) -> None:
    if schema is not None and not schema.multilabel:
        raise ValueError(
            "multilabel=True needs one channel for each class, but y was loaded with one label per "
            "pixel. Set multilabel=False, or pass multilabel=True to the loader too."
        )


def check_not_multilabel(y: object) -> None:
    """Reject a loader's multilabel masks where each pixel must have one label."""
    if is_multilabel(y):
        raise ValueError(
            "y was loaded with one channel for each class, so that classes may overlap; expected "
            "one label per pixel. Set multilabel=True."
        )


def match_class_channels(masks: LazySequence, schema: LabelSchema) -> LazySequence:
    """Return validated `masks` with the channels of a model's `schema`.

    Channels are matched by name if both name all their classes, and otherwise by position. A named
    class that `masks` lack is unlabelled.
    """
    own_schema = masks.schema
    assert own_schema is not None
    if not (_has_unique_names(own_schema) and _has_unique_names(schema)):
        if len(own_schema.labels) != len(schema.labels):
            raise ValueError(
                f"y has {len(own_schema.labels)} classes on its last axis, but the model has "
                f"{len(schema.labels)}. Fill the channel of an unlabelled class with -1."
            )
        return masks.map_pixels(np.asarray, schema)
    channels = {name: label for label, name in own_schema.names.items()}
    names = [schema.names[label] for label in schema.labels]
    if unknown_names := [name for name in channels if name not in names]:
        raise ValueError(
            f"y has the classes {format_truncated_list(unknown_names)}, but the model has only "
            f"{format_truncated_list(names, 20)}. Load y with the model's classes."
        )
    indices = np.array([channels.get(name, -1) for name in names])
    return masks.map_pixels(partial(_select_channels, indices=indices), schema)


def extend_schema(schema: LabelSchema, other: LabelSchema) -> LabelSchema:
    """Return `schema` followed by the named classes of `other` that it lacks."""
    if not (_has_unique_names(schema) and _has_unique_names(other)):
        return schema
    names = dict(schema.names)
    colors = dict(schema.colors)
    for label, name in other.names.items():
        if name not in schema.names.values():
            if label in other.colors:
                colors[len(names)] = other.colors[label]
            names[len(names)] = name
    return replace(schema, labels=tuple(names), names=names, colors=colors)


def _has_unique_names(schema: LabelSchema) -> bool:
    return len(set(schema.names.values())) == len(schema.labels)


def _select_channels(mask: np.ndarray, indices: np.ndarray) -> np.ndarray:
    selected = mask[..., indices]
    selected[..., indices < 0] = -1
    return selected
