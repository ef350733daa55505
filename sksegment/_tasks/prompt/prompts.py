"""Validation of the boxes and points of one image."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sksegment._utils.types import Size

#: The prompts of one image as the user passes them. None requests every object.
type PromptEntry = Mapping[str, Any] | ArrayLike | None
type PromptsLike = Iterable[PromptEntry]

NO_POINTS = np.empty((0, 2))


@dataclass(frozen=True)
class ObjectPrompt:
    """All coordinates are (x, y), with the centre of the first pixel at (0.5, 0.5)."""

    #: The (2, 2) top-left and bottom-right corners.
    box: np.ndarray | None
    points: np.ndarray
    negative_points: np.ndarray

    @classmethod
    def from_point(cls, point: np.ndarray) -> "ObjectPrompt":
        return cls(None, point[None], NO_POINTS)

    @property
    def bounds(self) -> np.ndarray:
        """The (2, 2) corners of the smallest rectangle that contains the box and `points`."""
        corners = self.points if self.box is None else np.concatenate([self.box, self.points])
        return np.stack([corners.min(axis=0), corners.max(axis=0)])

    @property
    def anchor(self) -> np.ndarray:
        """The first positive point, or the centre of the box."""
        return self.points[0] if len(self.points) else self.bounds.mean(axis=0)


@dataclass(frozen=True)
class ImagePrompts:
    objects: list[ObjectPrompt]
    labels: np.ndarray | None


def check_prompts(entry: PromptEntry, size: Size) -> ImagePrompts:
    """Validate the prompts of an image of `size`. Boxes are clipped to the image."""
    if not isinstance(entry, Mapping):
        entry = {"boxes": entry}
    columns: dict[str, Any] = {}
    if entry.get("boxes") is not None:
        columns["boxes"] = _check_boxes(entry["boxes"], size)
    for key in ("points", "negative_points"):
        if entry.get(key) is not None:
            columns[key] = _check_point_groups(entry[key], key, size)
    if not columns.keys() & {"boxes", "points"}:
        raise ValueError(
            f'a dict of prompts must contain "boxes" or "points"; got {list(entry)}. Pass None to '
            "find every object."
        )
    if entry.get("labels") is not None:
        columns["labels"] = np.asarray(entry["labels"]).reshape(-1)
    counts = {key: len(values) for key, values in columns.items()}
    count = max(counts.values())
    if min(counts.values()) != count:
        raise ValueError(
            f"every key must have one entry for each object; got the lengths {counts}. Pass an "
            "empty list for an object without points, and four NaN for one without a box."
        )
    if count > size[0] * size[1]:
        raise ValueError(f"there are {count} prompts, but only {size[0] * size[1]} pixels.")
    rows = zip(
        columns.get("boxes", [None] * count),
        columns.get("points", [NO_POINTS] * count),
        columns.get("negative_points", [NO_POINTS] * count),
    )
    objects = [ObjectPrompt(*row) for row in rows]
    for index, prompt in enumerate(objects):
        if prompt.box is None and not len(prompt.points):
            raise ValueError(f"prompt {index} has neither a box nor a positive point.")
    return ImagePrompts(objects, columns.get("labels"))


def _to_coordinates(values: Any, key: str) -> np.ndarray:
    try:
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f'"{key}" must hold rows of numbers ({error}).') from error


def _check_boxes(values: Any, size: Size) -> list[np.ndarray | None]:
    boxes = _to_coordinates(values, "boxes")
    if boxes.size and (boxes.ndim != 2 or boxes.shape[1] != 4):
        raise ValueError(
            f'"boxes" must have the shape (n_objects, 4), as x1, y1, x2, y2; got {boxes.shape}. '
            'Pass points as {"points": xy}.'
        )
    checked: list[np.ndarray | None] = []
    for index, box in enumerate(boxes.reshape(-1, 2, 2)):
        if np.isnan(box).all():
            checked.append(None)
            continue
        description = f"box {index} is {box.ravel().tolist()}"
        if not np.isfinite(box).all() or (box[1] < box[0]).any():
            raise ValueError(f"{description}; expected finite x1 <= x2 and y1 <= y2.")
        if (box[1] < 0).any() or (box[0] > size[::-1]).any():
            raise ValueError(f"{description}, which is outside {_describe_size(size)}.")
        checked.append(box.clip(0, size[::-1]))
    return checked


def _check_point_groups(groups: Any, key: str, size: Size) -> list[np.ndarray]:
    """Return the (n_points, 2) points of each object."""
    if not isinstance(groups, list | tuple):
        groups = np.atleast_1d(np.asarray(groups))
    checked = []
    for index, group in enumerate(groups):
        points = NO_POINTS if group is None else _to_coordinates(group, key)
        if points.size and (points.ndim not in (1, 2) or points.shape[-1] != 2):
            raise ValueError(
                f'"{key}" must have an (x, y) point or an (n_points, 2) array for each object; '
                f"entry {index} has the shape {points.shape}. Pass one point as [[x, y]]."
            )
        points = points.reshape(-1, 2)
        # The far edge is accepted, for points in pixel-edge coordinates.
        is_inside = ((points >= -0.5) & (points <= size[::-1])).all(axis=1)
        if not is_inside.all():
            raise ValueError(
                f'entry {index} of "{key}" has the point {points[~is_inside][0].tolist()}, which '
                f"is outside {_describe_size(size)}. Points are (x, y), that is (column, row)."
            )
        checked.append(np.minimum(points + 0.5, np.subtract(size[::-1], 0.5)))
    return checked


def _describe_size(size: Size) -> str:
    return f"the image of width {size[1]} and height {size[0]}"
