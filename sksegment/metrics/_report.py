"""Evaluation reports, with text and HTML representations."""

from typing import Any

import numpy as np
import pandas as pd

from sksegment._targets.colors import is_color_label
from sksegment._targets.labels import check_class_names, get_class_names
from sksegment._utils.bunch import Bunch
from sksegment._utils.types import ClassNames


class Report(Bunch):
    """The tables of an evaluation, as attributes or keys.

    Printing it shows ``summary`` and ``per_class``, and lists the other tables.

    Examples
    --------
    >>> from sksegment.metrics import evaluate_segmentation
    >>> list(evaluate_segmentation([[0, 1]], [[0, 1]]))
    ['summary', 'per_class', 'per_image', 'confusion', 'rates']
    """

    def _list_displayed_tables(self) -> list[tuple[pd.DataFrame, dict[str, Any]]]:
        style = {"float_format": "{:.3f}".format}
        return [(self.summary.to_frame().T, {"index": False, **style}), (self.per_class, style)]

    def _format_footer(self) -> str:
        return "Also: " + ", ".join(f".{key}" for key in list(self)[2:])

    def __repr__(self) -> str:
        tables = [table.to_string(**style) for table, style in self._list_displayed_tables()]
        return "\n\n".join([*tables, self._format_footer()])

    def _repr_html_(self) -> str:
        tables = [table.to_html(**style) for table, style in self._list_displayed_tables()]
        return "".join([*tables, f"<p>{self._format_footer()}</p>"])


def make_class_index(
    labels: np.ndarray, target_names: ClassNames | None, present: np.ndarray | None = None
) -> pd.Index:
    """Return a table index of `labels`, or of their names if they are named or are colours.

    `present` lists all classes of the data set, if `labels` is a subset.
    """
    check_class_names(labels if present is None else present, target_names)
    has_color_labels = labels.dtype.kind in "iu" and any(map(is_color_label, labels.tolist()))
    if target_names is None and not has_color_labels:
        return pd.Index(labels, name="class")
    return pd.Index(get_class_names(labels, target_names), name="class")
