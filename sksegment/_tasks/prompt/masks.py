"""The mask of one prompt in one window, and the label image of many masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from sksegment._inference.arrays import interpolate_axis
from sksegment._io.source import Window, get_window_size
from sksegment._tasks.prompt.backend import (
    BOTTOM_RIGHT_CORNER,
    LOGITS_PER_TOKEN,
    NEGATIVE_POINT,
    POSITIVE_POINT,
    TOP_LEFT_CORNER,
    PromptBackend,
)
from sksegment._tasks.prompt.prompts import ObjectPrompt
from sksegment._tasks.prompt.windows import RGBReader, enclose_bounds, get_window_corners
from sksegment._utils.types import Size

#: The tokens around a box, and initially around points, that the decoder receives in full.
_BOX_MARGIN = 3
_POINT_MARGIN = 6
#: The candidate for unambiguous prompts. The others are a whole, a part and a subpart.
_DEFAULT_CANDIDATE = 0
#: The network rates parts above their whole, so a single point selects the largest candidate. One
#: that exceeds the best rated by more than this factor is rather a cluster or the background.
_MAX_AREA_RATIO = 16
#: Components below this fraction of the largest are noise.
_MIN_COMPONENT_FRACTION = 0.1


@dataclass(frozen=True)
class ObjectMask:
    #: The region of the image that the boolean `pixels` cover.
    window: Window
    pixels: np.ndarray
    #: The IoU with the true object, as the network predicts it.
    score: float
    #: The IoU of the masks at the logits -1 and 1.
    stability: float
    #: Whether the object continues beyond the decoded region.
    is_truncated: bool

    @cached_property
    def area(self) -> int:
        return int(np.count_nonzero(self.pixels))


class WindowDecoder:
    """Decodes prompts with the embedding of one window of an image of `size`."""

    def __init__(
        self,
        backend: PromptBackend,
        reader: RGBReader,
        window: Window,
        size: Size,
        min_score: float = 0.0,
    ) -> None:
        """A point prefers a larger candidate only if its predicted IoU is at least `min_score`."""
        self._min_score = min_score
        self._backend = backend
        self._embedding = backend(reader.read_window(window))
        self._size = size
        self._corners = get_window_corners(window)
        self._grid_size = (backend.grid_side, backend.grid_side)
        #: The (x, y) pixels of one token.
        self._token_size = (self._corners[1] - self._corners[0]) / backend.grid_side

    def decode_prompt(
        self, prompt: ObjectPrompt, other_points: np.ndarray, *, can_grow: bool = True
    ) -> ObjectMask:
        """Return the best mask. `other_points` are the positive points of the other objects.

        Without a box, the decoded region grows until it contains the mask, if it `can_grow`.
        """
        coordinates, codes = _list_coordinates(prompt)
        coordinates = self._to_tokens(coordinates)
        margin = _POINT_MARGIN if prompt.box is None else _BOX_MARGIN
        bounds = self._to_tokens(prompt.bounds) + np.array([[-margin], [margin]])
        while True:
            region = enclose_bounds(bounds, self._grid_size)
            corners = get_window_corners(region)
            logits, scores = self._backend.decode_masks(self._embedding, coordinates, codes, region)
            index = self._select_candidate(logits, scores, corners[0], prompt, other_points)
            is_touched = _find_touched_sides(logits[index] > 0) & (prompt.box is None)
            is_extendable = is_touched & (corners != [[0], [self._backend.grid_side]])
            if not is_extendable.any() or not can_grow:
                break
            bounds = corners + is_extendable * [[-1], [1]] * (corners[1] - corners[0])
        is_window_inner = self._corners != [(0, 0), self._size[::-1]]
        is_truncated = bool((is_extendable | (is_touched & is_window_inner)).any())
        window, pixels = self._resample_mask(logits[index], corners, prompt)
        stability = float(_compute_stability(logits[index]))
        return ObjectMask(window, pixels, float(scores[index]), stability, is_truncated)

    def _to_tokens(self, points: np.ndarray) -> np.ndarray:
        return (points - self._corners[0]) / self._token_size

    def _count_covered_points(
        self, logits: np.ndarray, origin: np.ndarray, points: np.ndarray
    ) -> np.ndarray:
        """Return the number of `points` in each candidate, whose first token is at `origin`."""
        cells = np.floor((self._to_tokens(points) - origin) * LOGITS_PER_TOKEN).astype(int)
        columns, rows = cells[((cells >= 0) & (cells < logits.shape[:0:-1])).all(axis=1)].T
        return (logits[:, rows, columns] > 0).sum(axis=1)

    def _select_candidate(
        self,
        logits: np.ndarray,
        scores: np.ndarray,
        origin: np.ndarray,
        prompt: ObjectPrompt,
        other_points: np.ndarray,
    ) -> int:
        """Choose among the candidates that contradict the fewest points."""
        areas = (logits > 0).sum(axis=(1, 2))
        own_errors = self._count_covered_points(logits, origin, prompt.negative_points)
        own_errors -= self._count_covered_points(logits, origin, prompt.points)
        errors = own_errors * (len(other_points) + 1.0)
        if prompt.box is None:
            errors += self._count_covered_points(logits, origin, other_points)
        errors[areas == 0] = np.inf
        is_allowed = errors == errors.min()
        is_ambiguous = prompt.box is None and len(prompt.points) + len(prompt.negative_points) == 1
        if not is_ambiguous and is_allowed[_DEFAULT_CANDIDATE]:
            return _DEFAULT_CANDIDATE
        qualities = np.where(is_allowed, scores * _compute_stability(logits), -np.inf)
        best = int(np.argmax(qualities))
        if not is_ambiguous:
            return best
        is_allowed &= (areas <= _MAX_AREA_RATIO * areas[best]) & (scores >= self._min_score)
        return int(np.argmax(areas * is_allowed)) if is_allowed.any() else best

    def _resample_mask(
        self, logits: np.ndarray, corners: np.ndarray, prompt: ObjectPrompt
    ) -> tuple[Window, np.ndarray]:
        """Interpolate the `logits` between the tokens `corners`, only around the object."""
        origin = self._corners[0] + corners[0] * self._token_size
        cell_size = self._token_size / LOGITS_PER_TOKEN
        bounds = prompt.bounds
        if prompt.box is None and (logits > 0).any():
            (cells,) = ndimage.find_objects((logits > 0).view(np.uint8))
            cell_bounds = get_window_corners(cells) + np.array([[-0.5], [0.5]])
            bounds = origin + cell_bounds.clip(0, logits.shape[::-1]) * cell_size
        window = enclose_bounds(bounds, self._size)
        for axis, span in enumerate(window):
            centres = np.arange(span.start, span.stop) + 0.5
            positions = (centres - origin[1 - axis]) / cell_size[1 - axis] - 0.5
            logits = interpolate_axis(logits, positions, axis)
        seeds = np.floor(prompt.points).astype(int) - get_window_corners(window)[0]
        return window, _remove_small_components(logits > 0, seeds)


def _list_coordinates(prompt: ObjectPrompt) -> tuple[np.ndarray, np.ndarray]:
    """Return the (n, 2) coordinates of `prompt`, and the network's code for each."""
    groups = [prompt.points, prompt.negative_points]
    codes = [POSITIVE_POINT] * len(prompt.points) + [NEGATIVE_POINT] * len(prompt.negative_points)
    if prompt.box is not None:
        groups.append(prompt.box)
        codes += [TOP_LEFT_CORNER, BOTTOM_RIGHT_CORNER]
    return np.concatenate(groups), np.array(codes, np.int64)


def _find_touched_sides(mask: np.ndarray) -> np.ndarray:
    """Return whether `mask` reaches the sides [[left, top], [right, bottom]] of its array."""
    return np.array([[mask[:, side].any(), mask[side].any()] for side in (0, -1)])


def _compute_stability(logits: np.ndarray) -> np.ndarray:
    return (logits > 1).sum(axis=(-2, -1)) / np.maximum((logits > -1).sum(axis=(-2, -1)), 1)


def _remove_small_components(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Keep the large components of `mask`, and those under the (x, y) indices `seeds`."""
    components, count = ndimage.label(mask)
    if count < 2:
        return mask
    areas = np.bincount(components.ravel())
    is_kept = areas >= _MIN_COMPONENT_FRACTION * areas[1:].max()
    columns, rows = seeds[((seeds >= 0) & (seeds < mask.shape[::-1])).all(axis=1)].T
    is_kept[components[rows, columns]] = True
    return mask & is_kept[components]


def draw_masks(
    masks: Sequence[ObjectMask], anchors: Sequence[np.ndarray], size: Size
) -> np.ndarray:
    """Return a label image in which mask k - 1 has the label k, and at least one pixel.

    Smaller masks cover larger ones, so that a part stays visible within its whole. A mask with no
    visible pixel gets one near its (x, y) anchor.
    """
    image = np.zeros(size, np.int32)
    for index in sorted(range(len(masks)), key=lambda index: (-masks[index].area, -index)):
        image[masks[index].window][masks[index].pixels] = index + 1
    # The background has the label 0, and may lose any pixel.
    areas = np.array(
        [image.size + 1]
        + [np.count_nonzero(image[mask.window] == label) for label, mask in enumerate(masks, 1)]
    )
    for label in np.flatnonzero(areas == 0).tolist():
        position = _find_spare_pixel(image, areas, anchors[label - 1])
        areas[image[position]] -= 1
        areas[label] = 1
        image[position] = label
    return image


def _find_spare_pixel(image: np.ndarray, areas: np.ndarray, anchor: np.ndarray) -> tuple[int, int]:
    """Return the (row, column) of a pixel near `anchor` that is not the last of its object."""
    radius = 0
    while True:
        window = enclose_bounds(anchor + np.array([[-radius], [radius]]), image.shape)
        indices = np.flatnonzero(areas[image[window]] > 1)
        if len(indices):
            row, column = np.unravel_index(indices[0], get_window_size(window))
            return window[0].start + int(row), window[1].start + int(column)
        radius = 2 * radius + 1
