"""Comparison of the two scale rules on an image whose size is unlike the training images'."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from sksegment._inference.groups import ImageGroup, InMemoryGroup
from sksegment._inference.interfaces import Backend
from sksegment._inference.predictor import InferenceLoop
from sksegment._io.decoding import format_shape
from sksegment._io.source import Window, get_window_size
from sksegment._postprocessing.boxes import BoxPostprocessor
from sksegment._prediction.detection.scale import TrainingScale
from sksegment._preprocessing.zoom import ZoomedGroup
from sksegment._targets.boxes import Boxes, concatenate_images
from sksegment._utils.types import Size

#: Coverage is measured on up to this many windows of the training size along each axis.
_MAX_SAMPLED_WINDOWS = 3
#: A rule wins with this many times the other's coverage, if that is at least the coverage of one
#: confident object on 0.03% of the windows.
_MIN_COVERAGE_RATIO = 1.5
_MIN_COVERAGE = 3e-4
#: A sparse scene has this many times the box quality of "image". Parts of enlarged objects, which
#: many windows give a chance to look like whole ones, reach a ratio of 1.6.
_MIN_QUALITY_RATIO = 4
#: The quality of one box a quarter of the way from the threshold to 1, and of a typical box.
_MIN_QUALITY = 0.02
_CONCLUSIVE_QUALITY = 0.1
#: This many boxes give a stable mean quality, so the search of a scene stops there.
_MAX_SEARCHED_BOX_COUNT = 32
#: Warn about a tie only if the two sizes differ by this ratio. Detectors tolerate a smaller error.
_MIN_WARNING_RATIO = 2


@dataclass(frozen=True)
class ScaleTrial:
    """The rule whose boxes cover more of the image wins, unless the image is a sparse scene."""

    backend: Backend
    #: It has the learned threshold, so the user's `score_threshold` does not change the result.
    postprocessor: BoxPostprocessor
    training_scale: TrainingScale
    image_size: int

    def choose_rule(self, image: ImageGroup, input_sizes: dict[str, Size]) -> str:
        """Return the rule that clearly suits `image` better, or else that of training."""
        training = self.training_scale
        threshold = self.postprocessor.threshold
        groups = {rule: ZoomedGroup.from_group(image, size) for rule, size in input_sizes.items()}
        boxes: dict[str, Boxes] = {}
        coverage: dict[str, float] = {}
        for rule, group in groups.items():
            windows = _list_windows(group.size, self.image_size, _MAX_SAMPLED_WINDOWS)
            boxes[rule] = self._detect_boxes(group, windows)
            window_size = get_window_size(windows[0])
            coverage[rule] = training.compute_coverage(boxes[rule], window_size, threshold)
        best, worst = sorted(coverage, key=coverage.__getitem__, reverse=True)
        has_winner = coverage[best] > max(_MIN_COVERAGE_RATIO * coverage[worst], _MIN_COVERAGE)
        if has_winner and best == "objects":
            return best
        if training.searches_scenes and self._is_sparse_scene(groups["objects"], boxes["image"]):
            return "objects"
        if has_winner:
            return best
        is_empty = training.searches_scenes and coverage[best] <= _MIN_COVERAGE
        smaller_side, larger_side = sorted(map(max, input_sizes.values()))
        if not is_empty and larger_side >= _MIN_WARNING_RATIO * smaller_side:
            warnings.warn(
                f"An image of {format_shape(image.output_size)} is unlike the training images in "
                "size, and its objects have an ambiguous scale. It was read as "
                f'scale={training.rule!r}. Set scale="image" for the same view at another '
                'resolution, or scale="objects" for a wider or narrower view.',
                stacklevel=2,
            )
        return training.rule

    def _is_sparse_scene(self, scene: ImageGroup, whole_image_boxes: Boxes) -> bool:
        """Return whether the windows of `scene` have far better boxes than the image as a whole.

        A sample of windows can miss every object, so all are searched, in a fixed random order.
        """
        threshold = self.postprocessor.threshold
        image_quality = self.training_scale.compute_mean_quality(whole_image_boxes, threshold)
        if image_quality >= _CONCLUSIVE_QUALITY or max(scene.size) <= self.image_size:
            return False
        min_quality = max(_MIN_QUALITY_RATIO * image_quality, _MIN_QUALITY)
        windows = _list_windows(scene.size, self.image_size)
        order = np.random.default_rng(0).permutation(len(windows))
        tables: list[Boxes] = []
        for indices in np.array_split(order, math.ceil(len(order) / _MAX_SAMPLED_WINDOWS**2)):
            new_boxes = self._detect_boxes(scene, [windows[index] for index in indices])
            tables = [concatenate_images([*tables, new_boxes])]
            quality = self.training_scale.compute_mean_quality(tables[0], threshold)
            is_conclusive = quality >= max(min_quality, _CONCLUSIVE_QUALITY)
            if is_conclusive or len(tables[0].image) >= _MAX_SEARCHED_BOX_COUNT:
                break
        return quality >= min_quality

    def _detect_boxes(self, image: ImageGroup, windows: Sequence[Window]) -> Boxes:
        """Return the boxes of `windows`, each of which is a separate image to the network."""
        pixels = np.concatenate([image.read(window) for window in windows])
        group = InMemoryGroup(range(len(pixels)), pixels.shape[1:3], None, pixels)
        loop = InferenceLoop([group], self.backend, self.postprocessor)
        return concatenate_images([boxes for _, boxes in loop])


def _list_windows(size: Size, side: int, max_count: int | None = None) -> list[Window]:
    """Return evenly spaced windows, which cover `size` unless `max_count` limits an axis."""
    spans = []
    for length in size:
        extent = min(side, length)
        count = math.ceil(length / extent)
        starts = np.linspace(0, length - extent, min(count, max_count or count)).astype(int)
        spans.append([slice(start, start + extent) for start in starts.tolist()])
    return list(product(*spans))
