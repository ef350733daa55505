"""The options with which a command reads labels, resolved against a fitted model."""

from argparse import Namespace
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from sksegment._cli.detected_dataset import DetectedDataset
from sksegment._cli.label_options import LabelOptions
from sksegment._cli.models import get_task
from sksegment._targets.ignore_index import UINT8_MAX
from sksegment._targets.masks import read_masks
from sksegment._targets.multilabel import is_multilabel
from sksegment._targets.schema import get_schema
from sksegment._utils.bunch import Bunch

#: The tasks that train on 2-D class masks.
_MASK_TASKS = {"masks", "strokes", "scene"}


def get_target_type(task: str) -> str:
    return "masks" if task in _MASK_TASKS else task


@dataclass(frozen=True)
class LabelRequest:
    user_options: LabelOptions
    #: The value of ``--split``.
    split: str | None = None
    #: The value of ``--pair-by``. It describes file names, so the model does not store it.
    pair_by: str = "auto"
    #: The Label Studio user whose annotations are read.
    annotator: str | None = None
    #: The fitted estimator to load labels for. With None, the labels are for training.
    estimator: Any = None

    @classmethod
    def from_arguments(cls, arguments: Namespace, estimator: Any = None) -> Self:
        options = LabelOptions.from_arguments(arguments)
        return cls(options, arguments.split, arguments.pair_by, arguments.annotator, estimator)

    @property
    def default_splits(self) -> tuple[str, ...]:
        """The splits to read without ``--split``, in order of preference."""
        return ("train",) if self.estimator is None else ("val", "test")

    def check_no_pair_by(self, description: str) -> None:
        if self.pair_by != "auto":
            raise ValueError(f"--pair-by does not apply to {description}. Omit it.")

    @cached_property
    def options(self) -> LabelOptions:
        """The user's options, with those of `estimator` as defaults."""
        if self.estimator is None:
            return self.user_options
        task = get_task(self.estimator)
        if get_target_type(self.user_options.task or task) != task:
            raise ValueError(f"The model's task is {task}; got --task {self.user_options.task}.")
        defaults = LabelOptions(task=task)
        # A few masks cannot show what 255 means, so the model decides.
        schema = get_schema(self.estimator)
        if schema is not None and UINT8_MAX in (schema.ignore, *schema.labels):
            defaults = replace(defaults, ignore_index=schema.ignore)
        if is_multilabel(self.estimator):
            defaults = LabelOptions(task=task, multilabel=True)
        stored = LabelOptions.from_estimator(self.estimator)
        return self.user_options.with_defaults(stored.with_defaults(defaults))

    @property
    def multilabel(self) -> bool:
        return self.options.multilabel is True

    @property
    def may_be_multilabel(self) -> bool:
        """Whether the labels decide, because neither an option nor a model does."""
        is_undeclared = self.estimator is None and self.options.multilabel == "auto"
        return is_undeclared and self.options.task not in ("instances", "boxes", "classes")

    def with_multilabel(self) -> Self:
        return replace(self, user_options=replace(self.user_options, multilabel=True))

    @cached_property
    def class_names(self) -> list[str] | None:
        """The estimator's class names by label, for formats that do not number their classes."""
        schema = get_schema(self.estimator)
        if schema is None or sorted(schema.names) != list(range(len(schema.names))):
            return None
        return [schema.names[label] for label in sorted(schema.names)] or None

    def build_dataset(
        self, dataset: Bunch, task: str, description: str, reason: str, **is_applied: bool
    ) -> DetectedDataset:
        """Check that the labels serve the requested task, and keep the options that apply."""
        requested = self.options.task or task
        if get_target_type(requested) != get_target_type(task):
            raise ValueError(f"The labels are {description}, which cannot serve for {requested}.")
        has_channels = is_multilabel(dataset.target)
        is_applied["multilabel"] = has_channels or not self.multilabel
        is_applied["absent_classes"] = has_channels
        applied = {name: getattr(self.options, name) for name in is_applied if is_applied[name]}
        options = LabelOptions(task="strokes" if requested == "strokes" else task, **applied)
        return DetectedDataset(dataset, options, description, reason)

    def build_annotated_dataset(
        self, dataset: Bunch, target: str, description: str, reason: str, **is_applied: bool
    ) -> DetectedDataset:
        """Also apply `ignore_index`, which the annotation loaders lack."""
        detected = self.build_dataset(
            dataset, target, description, reason, ignore_index=target == "masks", **is_applied
        )
        value = detected.options.ignore_index
        if isinstance(value, int):
            if self.multilabel:
                raise ValueError(f"--ignore-index does not apply to multilabel {description}.")
            dataset.target = read_masks(dataset.target, ignore_index=value).labels
        return detected

    def choose_target(self, default: str) -> str:
        target = get_target_type(self.options.task or ("masks" if self.multilabel else default))
        return default if target == "volumes" else target
