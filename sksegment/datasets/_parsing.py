"""Field parsers and error wrappers that the annotation formats share."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import numpy as np
from yaml import YAMLError

from sksegment._io.decoding import format_shape
from sksegment._targets.boxes import transform_boxes
from sksegment._utils.paths import PathLike
from sksegment._utils.types import Size
from sksegment.datasets._pairing import normalize_name

type JSONObject = dict[str, Any]


@contextmanager
def wrap_file_errors(path: PathLike, format_name: str) -> Iterator[None]:
    """Re-raise parsing errors as a ValueError that names `path`."""
    prefix = f"Cannot read {path} as {format_name}"
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{prefix}: {error} is missing.") from error
    except UnicodeError as error:
        raise ValueError(f"{prefix}: save it with the UTF-8 encoding ({error}).") from error
    except (TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(f"{prefix}: a field has the wrong type or range ({error}).") from error
    except (ValueError, ParseError, YAMLError) as error:
        raise ValueError(f"{prefix}: {error}") from error


@contextmanager
def wrap_object_errors(name: str) -> Iterator[None]:
    """Re-raise parsing errors as a ValueError that names one object of a file."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"in {name}, {error} is missing. Fix or remove it.") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"in {name}, {str(error).rstrip('.')}. Fix or remove it.") from error


def read_json(path: PathLike) -> Any:
    return json.loads(Path(path).expanduser().read_bytes())


def read_lines(path: PathLike) -> list[str]:
    text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    return [normalize_name(line) for line in text.rstrip().splitlines()]


def parse_class_name(value: object) -> str:
    if not isinstance(value, str | int | float):  # some tools write names as numbers
        raise ValueError(f"the class name is {value!r}; expected a string")
    return normalize_name(str(value))


def parse_flag(value: object) -> bool:
    text = str(value).strip().lower()
    if text in ("1", "1.0", "true", "yes"):
        return True
    if text in ("0", "0.0", "false", "no", "", "none", "unspecified"):
        return False
    raise ValueError(f"a flag is {value!r}; expected 0 or 1")


def parse_score(value: float | str) -> float:
    if not np.isfinite(float(value)):
        raise ValueError(f"the score is {value}; expected a finite number")
    return float(value)


def check_declared_size(
    image_name: object, size: Size, height: float | str | None, width: float | str | None
) -> None:
    """Check that an annotation's `height` and `width`, if set, equal the image's `size`."""
    declared_size = (round(float(height or 0)), round(float(width or 0)))
    if all(declared_size) and declared_size != size:
        cause = "rotated by its EXIF tag" if declared_size == size[::-1] else "resized"
        raise ValueError(
            f"the declared image size is {format_shape(declared_size)}, but {image_name} is "
            f"{format_shape(size)}. Check whether the image was {cause} after annotation."
        )


def check_corners(box: np.ndarray) -> np.ndarray:
    if not np.isfinite(box).all():
        raise ValueError(f"the box {box.tolist()} has a null or non-finite coordinate")
    if (box[2:] < box[:2]).any():
        raise ValueError(f"the box {box.tolist()} has a negative width or height")
    return box


def bound_rotated_box(box: np.ndarray, degrees: float) -> np.ndarray:
    """Return the axis-aligned bounds of `box` rotated about its centre, as CVAT defines it."""
    if not np.isfinite(degrees):
        raise ValueError(f"the rotation is {degrees}; expected a finite number")
    if not degrees:
        return box
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    center = (box[:2] + box[2:]) / 2
    matrix = np.eye(3)
    matrix[:2, :2] = [[cos, -sin], [sin, cos]]
    matrix[:2, 2] = center - matrix[:2, :2] @ center
    return transform_boxes(matrix[None], box[None])[0].round(9)  # keeps right angles exact
