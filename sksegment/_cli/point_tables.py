"""Read tables of points, with plain column names or those of ImageJ and napari."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sksegment._utils.types import Label
from sksegment.datasets._parsing import parse_class_name, wrap_file_errors

TABLE_SUFFIXES = frozenset({".csv", ".tsv"})
#: The casefolded names of each column, in order of preference.
_COORDINATE_COLUMNS = (("x", "y"), ("xm", "ym"), ("axis-1", "axis-0"), ("column", "row"))
_IMAGE_COLUMNS = ("image", "file", "filename", "file_name", "image_name", "image_path", "path")
_CLASS_COLUMNS = ("class", "class_name", "label", "category", "type", "counter")
#: ImageJ appends the names of the ROI and the slice, as in "cells.tif:0012-0034".
_IMAGEJ_LABEL_SUFFIX = re.compile(r":(?![\\/]).*")


@dataclass(frozen=True)
class PointTable:
    path: Path
    #: One row of (x, y) for each point.
    points: np.ndarray
    #: One value for each point, or None if the table lacks the column.
    image_names: list[str] | None
    class_names: list[str] | None
    #: Whether it has the header of ImageJ's results, whose units are those of the image.
    is_imagej: bool


def _read_rows(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        delimiter = max(",;\t", key=file.readline().count)
        file.seek(0)
        try:
            rows = [[cell.strip() for cell in row] for row in csv.reader(file, delimiter=delimiter)]
        except csv.Error as error:
            raise ValueError(str(error)) from error
    return [row for row in rows if any(row)]


def _find_coordinate_columns(header: Sequence[str]) -> tuple[str, str] | None:
    names = set(map(str.casefold, header))
    return next((pair for pair in _COORDINATE_COLUMNS if names.issuperset(pair)), None)


def is_point_table(path: Path) -> bool:
    try:
        rows = _read_rows(path)
    except ValueError:
        return False
    return bool(rows) and _find_coordinate_columns(rows[0]) is not None


def _parse_coordinate(text: str) -> float:
    value = float(text.replace(",", "."))  # a decimal comma
    if not np.isfinite(value):
        raise ValueError(f"a coordinate is {text!r}; expected a finite number.")
    return value


def read_point_table(path: Path) -> PointTable:
    with wrap_file_errors(path, "a table of points"):
        header, *rows = _read_rows(path) or [[]]
        names = [name.casefold() for name in header]
        coordinate_columns = _find_coordinate_columns(header)
        if coordinate_columns is None:
            raise ValueError(
                f"its columns are {header}; expected x and y, or napari's axis-0 and axis-1, with "
                "an optional image and class."
            )
        if "axis-2" in names:
            raise ValueError("its points have three axes; expected the points of one 2-D image.")

        def read_column(*candidates: str) -> list[str] | None:
            name = next((name for name in candidates if name in names), None)
            if name is None:
                return None
            index = names.index(name)
            for number, row in enumerate(rows, 1):
                if len(row) != len(names) or not row[index]:
                    raise ValueError(f"row {number} must have {len(names)} cells and a {name!r}.")
            return [row[index] for row in rows]

        columns = [list(map(_parse_coordinate, read_column(x) or [])) for x in coordinate_columns]
        is_imagej = not header[0] and ("X" in header or "XM" in header)
        image_names = read_column(*_IMAGE_COLUMNS)
        class_columns = list(_CLASS_COLUMNS)
        has_file_labels = "Label" in header and all(
            "." in name for name in read_column("label") or []
        )
        if image_names is None and "Label" in header and (is_imagej or has_file_labels):
            image_names = [_IMAGEJ_LABEL_SUFFIX.sub("", x) for x in read_column("label") or []]
            class_columns.remove("label")
        return PointTable(
            path, np.column_stack(columns), image_names, read_column(*class_columns), is_imagej
        )


def parse_class_names(names: Sequence[str]) -> dict[str, Label]:
    """Return the label of each name: an integer if all `names` are integers."""
    if all(re.fullmatch(r"0|[1-9][0-9]{0,8}", name) for name in names):
        return {name: int(name) for name in names}
    return {name: parse_class_name(name) for name in names}
