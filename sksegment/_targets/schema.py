"""The classes, names, colors and ignore value of a mask data set, which a fitted model stores."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from sksegment._io.metadata import get_metadata
from sksegment._targets.colors import Color, color_to_label, get_display_color, is_color_label
from sksegment._targets.labels import ValueMapping, format_label, get_signed_dtype
from sksegment._utils.pipelines import split_pipeline
from sksegment._utils.serialization_tags import serialization_tag
from sksegment._utils.types import ClassNames


@serialization_tag("LabelSchema")
@dataclass(frozen=True)
class LabelSchema:
    """The classes of a mask data set, and which non-negative value is unlabelled.

    The fields are stored in model files: ``LabelSchema(**dataclasses.asdict(schema))`` is a copy.
    """

    #: The sorted class labels. The position of a label is its class index.
    labels: tuple[int, ...]
    #: The names and colors that the user or the files declared. Both may be empty.
    names: dict[int, str] = field(default_factory=dict)
    colors: dict[int, Color] = field(default_factory=dict)
    ignore: int | None = None
    #: False if `ignore` has been neither declared nor inferred from the masks.
    settled: bool = True
    #: Whether classes may overlap. A mask then has one channel for each of the labels 0, 1, ...
    multilabel: bool = field(default=False, metadata={"added": True})

    def __post_init__(self) -> None:
        labels = tuple(sorted({int(label) for label in self.labels}))
        names = {int(label): str(name) for label, name in self.names.items()}
        colors = {int(label): tuple(map(int, color)) for label, color in self.colors.items()}
        object.__setattr__(self, "labels", labels)
        object.__setattr__(self, "names", names)
        object.__setattr__(self, "colors", colors)

    @classmethod
    def from_names(
        cls, names: Iterable[str], colors: Iterable[Any] = (), *, multilabel: bool = False
    ) -> "LabelSchema":
        """Create the classes 0, 1, ... with `names` and optional (r, g, b) `colors`."""
        names_by_label = dict(enumerate(names))
        labels = tuple(names_by_label)
        return cls(labels, names_by_label, dict(enumerate(colors)), multilabel=multilabel)

    @property
    def encoded_dtype(self) -> np.dtype:
        return get_signed_dtype(len(self.labels) - 1)

    @property
    def label_dtype(self) -> np.dtype:
        return get_signed_dtype(max(self.labels, default=0))

    @cached_property
    def _encoder(self) -> ValueMapping:
        return ValueMapping.from_table({label: index for index, label in enumerate(self.labels)})

    def encode(self, labels: np.ndarray) -> np.ndarray:
        """Return the class index of each of `labels`, or -1 if it is not a class."""
        return self._encoder(np.asarray(labels))

    def decode(self, class_indices: np.ndarray) -> np.ndarray:
        """Return the label of each of `class_indices`. -1 stays -1."""
        return np.array([*self.labels, -1], self.label_dtype)[class_indices]

    def get_name(self, label: int) -> str:
        return self.names.get(label, format_label(label))

    def get_color(self, label: int) -> Color:
        return self.colors.get(label, get_display_color(label))

    def __getstate__(self) -> dict[str, Any]:
        # Omit cached properties, so that equal schemas pickle and hash identically.
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}


def _get_unique_colors(schema: LabelSchema) -> dict[int, int]:
    """Map each class whose color no other class has to the label of that color."""
    counts = Counter(schema.colors.values())
    return {
        label: color_to_label(color) for label, color in schema.colors.items() if counts[color] == 1
    }


def match_labels_by_color(source: LabelSchema | None, target: LabelSchema | None) -> dict[int, int]:
    """Map labels of `source` to the different labels that have the same color in `target`.

    This makes a palette file and its RGB copy equivalent.
    """
    if source is None or target is None:
        return {}
    target_labels = {color: label for label, color in _get_unique_colors(target).items()}
    matches = {
        label: target_labels[color]
        for label, color in _get_unique_colors(source).items()
        if color in target_labels
    }
    has_color_labels = any(map(is_color_label, source.labels + target.labels))
    # Two palettes can share a few colors by chance, and names take precedence over colors.
    is_same_palette = len(matches) == len(source.labels) and not source.names and not target.names
    if not has_color_labels and not is_same_palette:
        return {}
    return {label: match for label, match in matches.items() if label != match}


def _describe_conflict(first: LabelSchema, second: LabelSchema) -> str | None:
    """Describe a label that has different meanings in two schemas, if there is one."""
    if first.multilabel != second.multilabel:
        return "only one of them has multilabel=True"
    for label, name in first.names.items():
        if second.names.get(label, name) != name:
            return f"label {label} is both {name!r} and {second.names[label]!r}"
        if label not in second.names and name in second.names.values():
            return f"the class {name!r} has two labels"
    for one, other in ((first, second), (second, first)):
        if one.ignore in other.labels:
            return f"{one.ignore} is both unlabelled and a class"
    if None not in (first.ignore, second.ignore) and first.ignore != second.ignore:
        return f"ignore_index is both {first.ignore} and {second.ignore}"
    for label, match in match_labels_by_color(first, second).items():
        return f"the labels {format_label(label)} and {format_label(match)} have the same color"
    return None


def _merge_schemas(first: LabelSchema, second: LabelSchema) -> LabelSchema:
    """Return the union of two compatible schemas, without the colors on which they differ."""
    colors = {
        label: color
        for label, color in (first.colors | second.colors).items()
        if first.colors.get(label, color) == color
    }
    ignore = second.ignore if first.ignore is None else first.ignore
    # A schema that never contained 255 does not resolve the 255 of the other one.
    resolved = [schema for schema in (first, second) if schema.settled]
    is_resolved = ignore is not None or len(resolved) == 2 or any(255 in s.labels for s in resolved)
    names = first.names | second.names
    labels = first.labels + second.labels
    return LabelSchema(labels, names, colors, ignore, is_resolved, first.multilabel)


def find_common_schema(items: Iterable[object]) -> LabelSchema | None:
    """Merge the schemas of arrays that were taken from loaders. Other `items` are skipped."""
    if isinstance(items, np.ndarray) and items.dtype != object:
        return None
    common = previous = None
    for index, item in enumerate(items):
        metadata = get_metadata(item)
        if metadata is None or metadata.schema is None or metadata.schema is previous:
            continue
        previous = metadata.schema
        if common is None or common == previous:
            common = previous
            continue
        if conflict := _describe_conflict(common, previous):
            raise ValueError(
                f"The mask of sample {index} was loaded with other classes than the masks before "
                f"it: {conflict}. Load all masks with the same `classes` and `ignore_index`."
            )
        common = _merge_schemas(common, previous)
    return common


def get_schema(owner: object) -> LabelSchema | None:
    """Return the schema of a loader's masks, or of a fitted estimator, pipeline or search."""
    if isinstance(owner, LabelSchema):
        return owner
    if isinstance(owner, list | tuple | np.ndarray):
        return find_common_schema([owner] if get_metadata(owner) else owner)
    _, owner = split_pipeline(owner)
    schema = getattr(owner, "label_schema_", None) or getattr(owner, "schema", None)
    return schema if isinstance(schema, LabelSchema) else None


def find_names(target_names: Any, *owners: object) -> ClassNames | None:
    """Return `target_names` or the names in its schema, else the first names in `owners`."""
    if target_names is not None and get_schema(target_names) is None:
        return target_names
    schemas = map(get_schema, (target_names, *owners))
    names = next((schema.names for schema in schemas if schema and schema.names), None)
    return None if names is None else {label: name for label, name in names.items()}  # noqa: C416
