"""A loaded data set, with the task that it serves."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sksegment._cli.label_options import LabelOptions
from sksegment._targets.masks import compute_label_histogram
from sksegment._utils.bunch import Bunch

#: Masks that label a smaller fraction are strokes.
MAX_STROKE_FRACTION = 0.2
#: Painting tools leave unpainted pixels transparent, black or white.
_UNPAINTED_VALUES = np.array([-1, 0, 255])


@dataclass(frozen=True)
class DetectedDataset:
    dataset: Bunch
    #: The options with which the labels were read. Their task is resolved.
    options: LabelOptions
    #: The label format, and why it implies the task. Both are printed for the user to check.
    description: str
    task_reason: str
    #: Whether an option declares that the masks' values are classes, whatever they look like.
    declares_classes: bool = False

    @property
    def task(self) -> str:
        assert self.options.task is not None
        return self.options.task

    @cached_property
    def _value_counts(self) -> tuple[np.ndarray, np.ndarray]:
        return compute_label_histogram(self.dataset.target).sum_over_masks()

    @property
    def labelled_fraction(self) -> float:
        values, counts = self._value_counts
        return float(counts[values >= 0].sum() / counts.sum())

    def with_task(self, task: str, reason: str) -> "DetectedDataset":
        return replace(self, options=replace(self.options, task=task), task_reason=reason)

    def find_unpainted_value(self) -> int:
        """Return the most frequent of `_UNPAINTED_VALUES` in these strokes."""
        values, counts = self._value_counts
        counts = counts * np.isin(values, _UNPAINTED_VALUES)
        if not counts.any():
            raise ValueError(
                "The strokes have no pixel that is 0, 255 or transparent. Name the value of "
                "unpainted pixels with --ignore-index."
            )
        return int(values[counts.argmax()])
