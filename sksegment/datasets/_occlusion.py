"""Detection of classes that are erased when overlapping regions are drawn into one mask."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sksegment._targets.labels import MultilabelRequiredError
from sksegment._utils.messages import format_truncated_list

#: Smaller regions on top are nested parts, such as the cup of an optic disc. They only erase a
#: region if they cover this fraction of it.
_MAX_NESTED_FRACTION = 0.95
#: Back-to-front annotation hides parts of a region on purpose, but not this fraction of it.
_MAX_OCCLUDED_FRACTION = 0.9
_MULTILABEL_HINT = "To keep overlapping classes in masks, pass multilabel=True."


@dataclass(frozen=True)
class Layer:
    """One region of a mask, whose pixels have one class."""

    #: The file or shape, for messages.
    source: str
    class_name: str
    area: float
    #: The area of this region in which each layer is on top, by index. Empty if not measured.
    top_areas: Mapping[int, float]


@dataclass(frozen=True)
class _Erasure:
    layer: Layer
    area: float
    #: The class that overwrites the most.
    top_class_name: str

    def __str__(self) -> str:
        return f"{self.layer.class_name!r} by {self.top_class_name!r} in {self.layer.source}"


def count_top_layers(top_indices: np.ndarray) -> dict[int, float]:
    """Return `Layer.top_areas` from the index of the top layer at each pixel of a region."""
    counts = np.bincount(top_indices)
    return {int(index): float(counts[index]) for index in np.flatnonzero(counts)}


def sample_by_class[Key](keys: Iterable[tuple[object, Key]], max_count: int) -> set[Key]:
    """Select at most `max_count` evenly spaced keys of each class, from (class, key) pairs."""
    keys_by_class: dict[object, list[Key]] = {}
    for label, key in keys:
        keys_by_class.setdefault(label, []).append(key)
    return {
        key
        for class_keys in keys_by_class.values()
        for key in class_keys[:: math.ceil(len(class_keys) / max_count)]
    }


def _measure_erasures(layers: Sequence[Layer]) -> Iterator[_Erasure]:
    for layer in layers:
        if not layer.top_areas:
            continue
        covers = [
            (layers[index], area)
            for index, area in layer.top_areas.items()
            if layers[index].class_name != layer.class_name
        ]
        if sum(area for _, area in covers) < _MAX_NESTED_FRACTION * layer.area:
            covers = [(top, area) for top, area in covers if top.area >= layer.area]
        top, _ = max(covers, key=lambda cover: cover[1], default=(layer, 0))
        yield _Erasure(layer, sum(area for _, area in covers), top.class_name)


def check_no_erased_classes(
    masks: Iterable[Sequence[Layer]], hint: str, *, check_each_layer: bool = False
) -> None:
    """Reject `masks` in which other classes overwrite most of a class. `hint` names the fix.

    Single layers that are mostly overwritten are counted in a warning. `check_each_layer` rejects
    those that are almost wholly overwritten, for formats in which each file has its own order.
    """
    areas: Counter[str] = Counter()
    erased_areas: Counter[str] = Counter()
    erasures = []
    for layers in masks:
        for erasure in _measure_erasures(layers):
            areas.update({erasure.layer.class_name: erasure.layer.area})
            erased_areas.update({erasure.layer.class_name: erasure.area})
            if 2 * erasure.area > erasure.layer.area:
                erasures.append(erasure)
    errors = [
        erasure
        for erasure in erasures
        if 2 * erased_areas[erasure.layer.class_name] > areas[erasure.layer.class_name]
        or (check_each_layer and erasure.area >= _MAX_OCCLUDED_FRACTION * erasure.layer.area)
    ]
    if errors:
        raise MultilabelRequiredError(
            "A pixel has one class, so a class would be overwritten: "
            f"{format_truncated_list(errors, 3)}. {hint} {_MULTILABEL_HINT}"
        )
    if erasures:
        warnings.warn(
            f"At least {len(erasures)} region(s) are mostly overwritten by another class: "
            f"{format_truncated_list(erasures, 3)}. {hint} {_MULTILABEL_HINT}",
            stacklevel=4,
        )


def warn_partial_overlaps(masks: Iterable[Sequence[Layer]]) -> None:
    """Warn about classes that overlap without nesting, whose shapes a mask cannot preserve."""
    overlaps = [
        _Erasure(layer, area, layers[top].class_name)
        for layers in masks
        for layer in layers
        for top, area in layer.top_areas.items()
        if layers[top].class_name != layer.class_name
        and area < _MAX_NESTED_FRACTION * layers[top].top_areas[top]
    ]
    if overlaps:
        warnings.warn(
            f"{sum(overlap.area for overlap in overlaps):,.0f} pixel(s) of one class are "
            f"overwritten by another: {format_truncated_list(overlaps, 3)}. {_MULTILABEL_HINT}",
            stacklevel=5,
        )
