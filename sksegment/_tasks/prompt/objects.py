"""The objects of one image: one for each prompt, or all that a grid of points finds."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage

from sksegment._io.source import ImageSource, Window, get_window_size
from sksegment._targets.image_instances import ImageInstances
from sksegment._tasks.prompt.backend import PromptBackend
from sksegment._tasks.prompt.masks import ObjectMask, WindowDecoder, draw_masks
from sksegment._tasks.prompt.prompts import NO_POINTS, ImagePrompts, ObjectPrompt
from sksegment._tasks.prompt.windows import (
    RGBReader,
    choose_window_side,
    find_window,
    get_window_corners,
    list_windows,
)
from sksegment._utils.progress import progress_bar
from sksegment._utils.types import Size, Verbosity

#: The class of objects whose prompts have no labels.
DEFAULT_LABEL = 1
#: Without prompts, windows have the resolution of the encoder's input.
_SEARCH_WINDOW_SIDE = 1024
#: Without prompts, a mask whose area depends more on the threshold is discarded.
_MIN_STABILITY = 0.8
#: A mask is a duplicate or a cluster if masks with higher scores cover more of it than this.
_MAX_COVERED_FRACTION = 0.3
#: A mask whose box covers more of its window than this is the background.
_MAX_BOX_FRACTION = 0.8


@dataclass(frozen=True, kw_only=True)
class ObjectFinder:
    backend: PromptBackend
    tile_size: int | str
    points_per_side: int
    score_threshold: float
    verbose: Verbosity

    def segment_prompts(self, source: ImageSource, prompts: ImagePrompts) -> ImageInstances:
        """Return object k for prompt k - 1."""
        objects = prompts.objects
        masks_by_index = {}
        with progress_bar("Segmenting", len(objects), self.verbose, leave=False) as bar:
            for index, mask in self._iter_prompt_masks(source, objects):
                masks_by_index[index] = mask
                bar.update()
        masks = [masks_by_index[index] for index in range(len(objects))]
        image = draw_masks(masks, [prompt.anchor for prompt in objects], source.size)
        return _create_instances(image, masks, prompts.labels)

    def _iter_prompt_masks(
        self, source: ImageSource, objects: list[ObjectPrompt]
    ) -> Iterator[tuple[int, ObjectMask]]:
        """Encode each window once a pass. Truncated masks get larger windows in the next pass."""
        size = source.size
        reader = RGBReader(source)
        points = np.concatenate([NO_POINTS, *(prompt.points for prompt in objects)])
        owners = np.repeat(np.arange(len(objects)), [len(prompt.points) for prompt in objects])
        sides = {
            index: choose_window_side(size, prompt.box, self.tile_size)
            for index, prompt in enumerate(objects)
        }
        while sides:
            indices_by_window = defaultdict(list)
            for index, side in sides.items():
                indices_by_window[find_window(size, side, objects[index].bounds)].append(index)
            sides = {}
            for window, indices in indices_by_window.items():
                decoder = WindowDecoder(self.backend, reader, window, size)
                start, stop = get_window_corners(window)
                nearby = np.flatnonzero(((points >= start) & (points < stop)).all(axis=1))
                for index in indices:
                    other_points = points[nearby[owners[nearby] != index]]
                    mask = decoder.decode_prompt(objects[index], other_points)
                    if mask.is_truncated:
                        sides[index] = 2 * max(get_window_size(window))
                    else:
                        yield index, mask

    def find_all_objects(self, source: ImageSource) -> ImageInstances:
        """Return the objects that a grid of points finds, by decreasing score."""
        size = source.size
        reader = RGBReader(source)
        side = _SEARCH_WINDOW_SIDE if isinstance(self.tile_size, str) else self.tile_size
        # Each coarser level finds the objects that exceed the overlap of the previous one.
        windows = list_windows(size, side)
        while side < max(size):
            side *= 4
            windows += list_windows(size, side)
        masks = []
        point_count = len(windows) * self.points_per_side**2
        with progress_bar("Searching", point_count, self.verbose, leave=False) as bar:
            for window in windows:
                decoder = WindowDecoder(self.backend, reader, window, size, self.score_threshold)
                for mask in self._search_window(decoder, window):
                    bar.update()
                    if mask is not None:
                        masks.append(mask)
        image, masks = _suppress_duplicates(masks, size)
        return _create_instances(image, masks, None)

    def _search_window(self, decoder: WindowDecoder, window: Window) -> Iterator[ObjectMask | None]:
        """Yield an accepted mask or None for each point of the grid."""
        start, stop = get_window_corners(window)
        fractions = (np.arange(self.points_per_side) + 0.5) / self.points_per_side
        points = np.floor(start + np.array(list(product(fractions, repeat=2))) * (stop - start))
        is_in_object = np.zeros(len(points), bool)
        # Large masks are slow to decode, so each is decoded from only one of its points.
        is_in_large_mask = np.zeros(len(points), bool)
        for index, point in enumerate(points):
            if is_in_object[index]:
                yield None
                continue
            prompt = ObjectPrompt.from_point(point + 0.5)
            mask = decoder.decode_prompt(prompt, NO_POINTS, can_grow=False)
            is_confident = mask.score >= self.score_threshold
            if mask.is_truncated and is_confident and not is_in_large_mask[index]:
                mask = decoder.decode_prompt(prompt, NO_POINTS)
                is_in_large_mask |= _find_covered_points(mask, points)
            is_accepted = (
                not mask.is_truncated
                and mask.score >= self.score_threshold
                and mask.stability >= _MIN_STABILITY
                and mask.area > 0
                and mask.pixels.size <= _MAX_BOX_FRACTION * (stop - start).prod()
            )
            if is_accepted:
                is_in_object |= _find_covered_points(mask, points)
            yield mask if is_accepted else None


def _find_covered_points(mask: ObjectMask, points: np.ndarray) -> np.ndarray:
    """Return whether `mask` contains each of the (x, y) pixel indices `points`."""
    offsets = (points - get_window_corners(mask.window)[0]).T[::-1]
    return ndimage.map_coordinates(mask.pixels.view(np.uint8), offsets, order=0) > 0


def _suppress_duplicates(
    masks: list[ObjectMask], size: Size
) -> tuple[np.ndarray, list[ObjectMask]]:
    """Draw `masks` by decreasing score. Return the label image and the masks that are in it."""
    image = np.zeros(size, np.int32)
    kept: list[ObjectMask] = []
    for mask in sorted(masks, key=lambda mask: -mask.score):
        is_free = mask.pixels & (image[mask.window] == 0)
        if np.count_nonzero(is_free) >= (1 - _MAX_COVERED_FRACTION) * mask.area:
            kept.append(mask)
            image[mask.window][is_free] = len(kept)
    return image, kept


def _create_instances(
    image: np.ndarray, masks: list[ObjectMask], labels: np.ndarray | None
) -> ImageInstances:
    if labels is None:
        labels = np.full(len(masks), DEFAULT_LABEL)
    scores = np.array([mask.score for mask in masks], np.float32)
    return ImageInstances(image, np.arange(1, len(masks) + 1), labels, scores)
