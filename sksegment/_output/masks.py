"""Result files of semantic segmentation in 2-D."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sksegment._io.blocks import CachedSource
from sksegment._io.sequence import LazySequence
from sksegment._io.sinks import WindowSink
from sksegment._io.source import ImageSource, Window, find_missing
from sksegment._io.tiff_sink import (
    is_scene,
    open_channel_sink,
    open_label_sink,
    open_probability_sink,
)
from sksegment._output.formats import (
    Destination,
    ImageResult,
    ResultFormat,
    get_stack_name,
    replace_suffix,
)
from sksegment._postprocessing.masks import MaskSinks
from sksegment._targets.mask_writer import choose_mask_suffix, write_mask
from sksegment._utils.types import Size

if TYPE_CHECKING:
    from sksegment._data.view import TransformedView


class BufferedSink:
    """Collects all windows in memory, for a format that is written in one piece."""

    def __init__(self, size: Size, write: Callable[[np.ndarray], None]) -> None:
        self._size = size
        self._write = write
        self._array: np.ndarray | None = None

    def write(self, window: Window, values: np.ndarray) -> None:
        if self._array is None:
            self._array = np.empty(self._size + values.shape[len(window) :], values.dtype)
        self._array[window] = values

    def close(self) -> None:
        assert self._array is not None
        self._write(self._array)
        self.discard()

    def discard(self) -> None:
        self._array = None


class _NoDataSink:
    """Writes no-data to another sink wherever the input image has no data."""

    def __init__(self, sink: WindowSink, image: ImageSource) -> None:
        self._sink = sink
        # An image without windowed reads would be decoded again for every block.
        self._image = image if image.windowed else CachedSource(image)

    def write(self, window: Window, values: np.ndarray) -> None:
        is_missing = find_missing(self._image.read(window))
        if is_missing is not None:
            is_mask = values.ndim == is_missing.ndim or values.dtype == bool
            values = values.astype(np.int32 if is_mask else np.float32)
            values[is_missing] = -1 if is_mask else np.nan
        self._sink.write(window, values)

    def close(self) -> None:
        self._sink.close()

    def discard(self) -> None:
        self._sink.discard()


class MaskFormat(ResultFormat):
    """An input's outputs are its mask and then, with `proba`, its probabilities."""

    def list_outputs(self, images: LazySequence, index: int, name: Path) -> list[Path]:
        suffixes = [choose_mask_suffix(self.postprocessor.schema.labels)]
        if self.postprocessor.schema.multilabel or is_scene(images.open_source(index)):
            suffixes = [".tif"]
        if self.proba:
            suffixes.append("_probabilities.tif")
        return [replace_suffix(name, suffix) for suffix in suffixes]

    def write_results(
        self, view: "TransformedView", destinations: Sequence[Destination]
    ) -> Generator[ImageResult]:
        def open_sinks(index: int) -> MaskSinks:
            return self.open_sinks(view.source, index, destinations[index].paths)

        postprocessor = replace(self.postprocessor, open_sinks=open_sinks)
        for group, _ in replace(self.predictor, postprocessor=postprocessor).iter_results(view):
            for index in group.indices:
                paths = destinations[index].final_paths
                yield ImageResult(self.get_mask_path(view.source, index, paths))

    def list_frame_outputs(self, name: Path) -> list[Path]:
        return [get_stack_name(name, tag) for tag in ("", "_probabilities")[: 1 + self.proba]]

    def iter_frame_results(self, view: "TransformedView", name: str) -> Generator[ImageResult]:
        arrays: dict[int, list[np.ndarray]] = {}

        def open_sinks(index: int) -> MaskSinks:
            arrays[index] = []  # the mask's sink is closed first
            size = view.source.items[index].size
            return MaskSinks(
                *(BufferedSink(size, arrays[index].append) for _ in range(1 + self.proba))
            )

        postprocessor = replace(self.postprocessor, open_sinks=open_sinks)
        for group, _ in replace(self.predictor, postprocessor=postprocessor).iter_results(view):
            for index in group.indices:
                yield ImageResult(arrays=tuple(arrays.pop(index)))

    def find_max_label(self, label_images: Iterable[np.ndarray]) -> int:
        return self.postprocessor.schema.labels[-1]

    def list_returned_paths(self, images: LazySequence, outputs: list[list[Path]]) -> list[Path]:
        return [self.get_mask_path(images, *item) for item in enumerate(outputs) if item[1]]

    def get_mask_path(self, images: LazySequence, index: int, paths: list[Path]) -> Path:
        return paths[0]

    def open_sinks(self, images: LazySequence, index: int, paths: list[Path]) -> MaskSinks:
        image = images.open_source(index)
        mask_sink = self.open_mask_sink(image, paths[0])
        if not self.proba:
            return MaskSinks(mask_sink)
        probability_sink = open_probability_sink(paths[1], image, self.postprocessor.schema.labels)
        return MaskSinks(mask_sink, _mask_nodata(probability_sink, image))

    def open_mask_sink(self, image: ImageSource, path: Path) -> WindowSink:
        schema = self.postprocessor.schema
        if schema.multilabel:
            names = list(map(schema.get_name, schema.labels))
            return _mask_nodata(open_channel_sink(path, image, names), image)
        if is_scene(image):
            colors = {label: schema.get_color(label) for label in schema.labels}
            return _mask_nodata(open_label_sink(path, image, schema.labels, colors), image)
        return BufferedSink(image.size, partial(write_mask, path, colors=schema))


def _mask_nodata(sink: WindowSink, image: ImageSource) -> WindowSink:
    """Only floating-point images can hold no-data, so others need not be read again."""
    return _NoDataSink(sink, image) if image.dtype.kind == "f" else sink
