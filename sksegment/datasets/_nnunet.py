"""The labels in the dataset.json of nnU-Net and of the Medical Segmentation Decathlon."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from sksegment._io.sequence import LazySequence
from sksegment._targets.ignore_index import UINT8_MAX
from sksegment._targets.labels import MultilabelRequiredError, ValueMapping, format_labels
from sksegment._utils.types import IgnoreIndex
from sksegment.datasets._parsing import read_json, wrap_file_errors

#: The directories whose masks are described by the dataset.json beside them.
_MASK_DIRECTORY = re.compile(r"labels(Tr|Ts|Val?)|gt_segmentations")


@dataclass(frozen=True)
class DeclaredLabels:
    path: Path = field(compare=False)
    names: dict[int, str]
    #: Maps each stored value to its label. They differ only for regions.
    labels: dict[int, int]
    ignore: int | None
    #: The stored values of each class other than the background. Classes may share values.
    regions: dict[str, list[int]]

    def resolve_ignore_index(self, ignore_index: IgnoreIndex) -> IgnoreIndex:
        """Return the `ignore_index` with which to read the masks, given the user's."""
        if ignore_index == "auto" and (self.ignore is not None or UINT8_MAX in self.labels):
            return self.ignore
        return ignore_index

    def relabel_masks(self, masks: LazySequence) -> LazySequence:
        """Return a loader's `masks` with the declared labels and names."""
        schema = masks.schema
        assert schema is not None
        if undeclared := sorted(set(schema.labels) - {*self.labels, self.ignore}):
            index = next(i for i in range(len(masks)) if np.isin(masks.read(i), undeclared).any())
            raise ValueError(
                f"The masks contain {format_labels(undeclared)}, first in "
                f'{masks.format_sample(index)}, but the "labels" of {self.path} are '
                f"{format_labels(sorted(self.labels))}. Declare every value there, or pass an "
                "unlabelled value as ignore_index."
            )
        table = {value: label for value, label in self.labels.items() if value != schema.ignore}
        names = {label: self.names[label] for label in sorted(table.values())}
        colors = {label: color for label, color in schema.colors.items() if label in names}
        ignore = self.ignore if schema.ignore is None else schema.ignore
        schema = replace(schema, labels=tuple(names), names=names, colors=colors, ignore=ignore)
        return masks.map_pixels(ValueMapping.from_table(table), schema)


def find_declared_labels(
    masks: Iterable[Path], *, multilabel: bool = False
) -> DeclaredLabels | None:
    """Return the labels that a dataset.json declares for the files `masks`, if there is one.

    With `multilabel`, `labels` keeps the stored values, to which `regions` refer.
    """
    directories = dict.fromkeys(path.parent for path in masks)
    paths = [
        directory.with_name("dataset.json")
        for directory in directories
        if _MASK_DIRECTORY.fullmatch(directory.name)
    ]
    declarations = [
        labels for path in paths if path.is_file() and (labels := _read_labels(path, multilabel))
    ]
    for other in declarations[1:]:
        if other != declarations[0]:
            raise ValueError(
                f"{declarations[0].path} and {other.path} declare different labels. Load each "
                "data set separately."
            )
    return declarations[0] if declarations else None


def _read_labels(path: Path, multilabel: bool) -> DeclaredLabels | None:
    with wrap_file_errors(path, "nnU-Net's dataset.json"):
        content = read_json(path)
        entries: dict[str, Any] = dict(content.get("labels") or {})
        if not entries:
            return None
        if all(key.isdecimal() for key in entries):  # version 1 and the Decathlon
            names = {0: "background"} | {int(value): str(name) for value, name in entries.items()}
            members: dict[str, list[int]] = {}
            for value in sorted(names)[1:]:
                members.setdefault(names[value], []).append(value)
            return DeclaredLabels(path, names, {value: value for value in names}, None, members)
        ignore = int(entries.pop("ignore")) if "ignore" in entries else None
        regions = {name: set(map(int, np.atleast_1d(entry))) for name, entry in entries.items()}
        background = next((name for name, values in regions.items() if values == {0}), "background")
        regions = {name: values for name, values in regions.items() if values != {0}}
        members = {name: sorted(values) for name, values in regions.items()}
        if multilabel:
            names = {value: str(value) for value in {0}.union(*regions.values())}
            return DeclaredLabels(path, names, {value: value for value in names}, ignore, members)
        class_order = [min(values) for values in regions.values()]
        if any(len(values) > 1 for values in regions.values()):
            class_order = list(map(int, content["regions_class_order"]))
        labels = _resolve_regions(regions, class_order)
        return DeclaredLabels(
            path, {0: background} | dict(zip(class_order, regions)), labels, ignore, members
        )


def _resolve_regions(regions: dict[str, set[int]], class_order: list[int]) -> dict[int, int]:
    """Map each stored value to the class of the last region that contains it, as nnU-Net does."""
    if len(class_order) != len(regions):
        raise ValueError(
            f"regions_class_order has {len(class_order)} entries for {len(regions)} regions. Give "
            "each region one."
        )
    labels = {0: 0}
    for values, label in zip(regions.values(), class_order):
        labels |= dict.fromkeys(values, label)
    last_regions = dict(zip(class_order, regions))
    for name, values in regions.items():
        # A region can be recovered from the masks only if it is a union of whole classes.
        inside = {labels[value] for value in values}
        outside = {label for value, label in labels.items() if value not in values}
        if split_labels := inside & outside:
            other = last_regions[min(split_labels)]
            raise MultilabelRequiredError(
                f"one class per pixel cannot represent both the regions {name!r} and {other!r}. "
                "List a region before those that it encloses, or give each value its own name in "
                '"labels". To keep all regions, pass multilabel=True.'
            )
    return labels
