"""A predictor whose windows depend on the prompts, so that it needs no tiling or merger."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from sksegment._data.transform import get_deterministic_transforms
from sksegment._data.view import TransformedView
from sksegment._inference.groups import ImageGroup, WindowedGroup
from sksegment._inference.predictor import Predictor
from sksegment._inference.tiling import Tiling
from sksegment._io.decoding import MAX_PIXELS, format_shape
from sksegment._io.sequence import LazySequence
from sksegment._io.source import ArraySource, ImageSource
from sksegment._postprocessing.instances import LabelImagePostprocessor
from sksegment._preprocessing.deterministic import apply_deterministic_transforms
from sksegment._targets.image_instances import ImageInstances
from sksegment._tasks.prompt.objects import ObjectFinder
from sksegment._tasks.prompt.prompts import ImagePrompts, PromptEntry, check_prompts
from sksegment._utils.params import InvalidParameterError
from sksegment._utils.progress import progress_bar

#: Returns the prompts of the image with the given index in the sequence.
type PromptLookup = Callable[[LazySequence, int], PromptEntry]


class PromptPostprocessor(LabelImagePostprocessor[Any]):
    def create_merger(self, group: ImageGroup, tiling: Tiling | None) -> NoReturn:
        raise NotImplementedError("PromptPredictor passes no tiles to a merger.")


@dataclass(frozen=True, kw_only=True)
class PromptPredictor(Predictor[Any, list[ImageInstances]]):
    finder: ObjectFinder
    get_prompts: PromptLookup

    def iter_results(
        self, view: TransformedView
    ) -> Iterator[tuple[ImageGroup, list[ImageInstances]]]:
        images = view.source
        # Invalid prompts fail before the first image is encoded.
        all_prompts = [
            check_sample_prompts(images, index, self.get_prompts(images, index))
            for index in range(len(images))
        ]
        verbose = self.show_progress and "auto"
        with progress_bar("Predicting", len(images), verbose, unit="image") as bar:
            for index, prompts in enumerate(all_prompts):
                source = self._open_image(view, index)
                if prompts is None:
                    objects = self.finder.find_all_objects(source)
                else:
                    objects = self.finder.segment_prompts(source, prompts)
                bar.update()
                yield WindowedGroup(range(index, index + 1), source.size, None, source), [objects]

    def _open_image(self, view: TransformedView, index: int) -> ImageSource:
        """Return a source whose windows are cheap to read, after the pending transforms."""
        transforms = get_deterministic_transforms(view.transforms)
        for transform in transforms:
            if transform.moves_pixels:
                raise InvalidParameterError(
                    f"{transform!r} would misalign the image with its prompts. Remove the step: "
                    "PromptSegmenter resizes its own windows, whose side is tile_size."
                )
        source = view.source.open_source(index)
        if source.windowed and not transforms:
            return source
        kernel = self.preprocessor.resize_kernel
        return ArraySource(
            apply_deterministic_transforms(transforms, source.read()[None], kernel)[0]
        )


def check_sample_prompts(
    images: LazySequence, index: int, entry: PromptEntry
) -> ImagePrompts | None:
    """Validate the size of one image and its prompts, and name the image in any error."""
    size = images.open_source(index).size
    if math.prod(size) > MAX_PIXELS:
        raise ValueError(
            f"The size of {images.format_sample(index)} is {format_shape(size)}, but objects are "
            f"found in images of up to {MAX_PIXELS:,} pixels. Split it with split_scene."
        )
    try:
        return None if entry is None else check_prompts(entry, size)
    except ValueError as error:
        raise ValueError(f"In the prompts of {images.format_sample(index)}: {error}") from error
