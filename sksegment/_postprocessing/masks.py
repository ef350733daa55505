"""Conversion of per-pixel class logits to masks or probability maps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sksegment._inference.arrays import Array, argmax_classes, softmax, to_numpy
from sksegment._inference.groups import ImageGroup
from sksegment._inference.interfaces import Backend, Merger, Postprocessor
from sksegment._inference.merging import OverlapMerger
from sksegment._inference.tiling import Tile, Tiling, choose_tiling
from sksegment._io.sinks import WindowSink
from sksegment._io.source import Window
from sksegment._postprocessing.calibration import calibrate_logits
from sksegment._postprocessing.positions import PositionRule, apply_position_rules
from sksegment._postprocessing.tta import average_augmented_outputs
from sksegment._targets.schema import LabelSchema
from sksegment._utils.arrays import get_namespace
from sksegment._utils.params import InvalidParameterError
from sksegment._utils.types import Size

#: The working memory of one tile. A laptop has it, and context stays under a third of the work.
_TILE_BYTES = 800 << 20
#: A class takes three float32 maps: its raw logits, the upsampled ones and their comparison.
_BYTES_PER_CLASS = 12
#: Test-time augmentation upsamples by 1.25, and keeps sums beside the logits.
_TTA_MEMORY_FACTOR = 3

type Threshold = float | Sequence[float] | np.ndarray | None


def check_threshold(threshold: Threshold, schema: LabelSchema) -> None:
    """Reject a sequence of thresholds, unless a multilabel `schema` has a class for each."""
    if not isinstance(threshold, Sequence | np.ndarray):
        return
    if not schema.multilabel:
        raise InvalidParameterError(
            f"threshold={threshold!r} has one value for each class, which needs multilabel=True. "
            "For exclusive classes, pass one number."
        )
    if len(threshold) != len(schema.labels):
        raise InvalidParameterError(
            f"threshold has {len(threshold)} values; expected one number, or one for each of the "
            f"{len(schema.labels)} classes."
        )


@dataclass(frozen=True)
class MaskSinks:
    """Destinations of one image's mask and, optionally, its probabilities, along its own axes."""

    mask: WindowSink
    probabilities: WindowSink | None = None

    def list_sinks(self) -> list[WindowSink]:
        return [sink for sink in (self.mask, self.probabilities) if sink is not None]


@dataclass(frozen=True, kw_only=True)
class MaskPostprocessor(Postprocessor[Array, np.ndarray | None]):
    """Logits are (n, classes, *size). The first class is the background, where one is needed.

    A group's results are its masks or probabilities, or None if they were written to sinks.
    """

    is_image_sized = True

    classes: np.ndarray
    schema: LabelSchema
    position_rules: Sequence[PositionRule] = ()
    #: The slopes for `calibrate_logits`, if the model is calibrated.
    calibration: np.ndarray | None = None
    #: The foreground probability from which a pixel gets a class other than the background.
    threshold: Threshold = None
    min_size: int = 0
    tta: bool | str = False
    proba: bool = False
    #: With `proba`, the result is 1 minus each pixel's highest probability.
    uncertainty: bool = False
    #: Opens the sinks of the image with the given index in the call.
    open_sinks: Callable[[int], MaskSinks] | None = None

    grid: Size
    context: Size
    bytes_per_pixel: int
    #: The network's own limit on the pixels of a tile with its context.
    max_window_pixels: float = math.inf
    tile_size: int | str = "auto"
    #: For a network that limits the tile size along some axes, the limit along each axis.
    max_tile_size: tuple[int | None, ...] = ()

    def __post_init__(self) -> None:
        check_threshold(self.threshold, self.schema)

    def with_probabilities(self) -> Self:
        return replace(self, proba=True)

    def choose_tiling(self, group: ImageGroup) -> Tiling:
        return self.choose_tiling_for_size(group.size)

    def choose_tiling_for_size(self, size: Size) -> Tiling:
        pixel_bytes = self.bytes_per_pixel + _BYTES_PER_CLASS * len(self.classes)
        if self.tta:
            pixel_bytes *= _TTA_MEMORY_FACTOR
        limits = np.array([limit or np.inf for limit in self.max_tile_size] or np.inf)
        window_size = np.minimum(size, limits + 2 * np.array(self.context)).astype(int)
        tiling = choose_tiling(
            tuple(window_size.tolist()),
            min(_TILE_BYTES / pixel_bytes, self.max_window_pixels),
            context=self.context,
            grid=self.grid,
            tile_size=self.tile_size,
        )
        tile_size = np.minimum(tiling.tile_size, limits).astype(int)
        return replace(tiling, tile_size=tuple(tile_size.tolist()))

    def run_network(self, backend: Backend, pixels: np.ndarray) -> Array:
        if self.tta:
            return average_augmented_outputs(
                backend, pixels, mirror=self.tta == "mirror", multilabel=self.schema.multilabel
            )
        return backend(pixels)

    def create_merger(self, group: ImageGroup, tiling: Tiling | None) -> "_MaskMerger":
        assert tiling is not None
        return _MaskMerger(self, group, tiling)

    def to_predictions(self, results: np.ndarray | None) -> np.ndarray:
        assert results is not None
        return results

    def adjust_logits(self, logits: Array, start: Sequence[int], image_size: Size) -> Array:
        """Apply the position rules and the calibration to a block whose corner is `start`."""
        logits = apply_position_rules(logits, self.position_rules, start, image_size)
        if self.calibration is None:
            return logits
        return calibrate_logits(logits, self.calibration)

    def compute_probabilities(self, logits: Array) -> Array:
        """Return the (n, *size, classes) probabilities."""
        return get_namespace(logits).moveaxis(softmax(logits, 1), 1, -1)

    def decode_probabilities(self, logits: Array) -> np.ndarray:
        """Return the (n, *size, classes) probabilities, or the (n, *size) uncertainty."""
        if self.uncertainty:
            return to_numpy(1 - get_namespace(logits).max(softmax(logits, 1), axis=1))
        return to_numpy(self.compute_probabilities(logits))

    def apply_threshold(self, logits: Array) -> Array:
        """Return logits in which the background wins exactly where `threshold` says so."""
        if self.threshold is None:
            return logits
        xp = get_namespace(logits)
        is_foreground = 1 - softmax(logits, 1)[:, :1] >= self.threshold
        margin = 1 - 2 * xp.astype(is_foreground, logits.dtype)
        foreground = logits[:, 1:]
        return xp.concat([xp.max(foreground, axis=1, keepdims=True) + margin, foreground], axis=1)

    def decode_labels(self, logits: Array) -> np.ndarray:
        """Return the (n, *size) labels. `logits` is overwritten."""
        class_indices = argmax_classes(self.apply_threshold(logits))
        if self.classes[-1] == len(self.classes) - 1 and self.classes.dtype.kind != "f":
            return class_indices.astype(self.classes.dtype, copy=False)
        return self.classes.take(class_indices)

    def remove_small_regions(self, mask: np.ndarray) -> None:
        """Set each connected region of fewer than `min_size` pixels to the background."""
        clear_small_regions(mask, self.min_size, self.classes[0])


def clear_small_regions(mask: np.ndarray, min_size: int, background: float) -> None:
    from skimage import measure

    # Corners connect, or a thin diagonal crack would be split into single pixels.
    regions = measure.label(mask.astype(np.int32), int(background), connectivity=mask.ndim)
    is_small = np.bincount(regions.ravel()) < min_size
    mask[is_small[regions]] = background


class _MaskMerger(Merger[Array, np.ndarray | None]):
    """Writes each block to the sinks at once, unless `min_size` requires whole masks."""

    def __init__(self, postprocessor: MaskPostprocessor, group: ImageGroup, tiling: Tiling) -> None:
        self._postprocessor = postprocessor
        self._group = group
        self._overlap_merger = OverlapMerger(group, tiling)
        self._removes_regions = postprocessor.min_size > 1 and not postprocessor.proba
        self._results: np.ndarray | None = None
        self._sinks: list[MaskSinks] = []

    def add_tile(self, tile: Tile, output: Array) -> None:
        postprocessor = self._postprocessor
        group = self._group
        if postprocessor.open_sinks is not None:
            for index in group.indices[len(self._sinks) :]:
                self._sinks.append(postprocessor.open_sinks(index))
        for block in self._overlap_merger.add_tile(tile, output):
            logits = postprocessor.adjust_logits(block.logits, block.start, group.output_size)
            if postprocessor.proba:
                self._store(block.window, postprocessor.decode_probabilities(logits))
                continue
            for row, sinks in enumerate(self._sinks):
                if sinks.probabilities is not None:
                    values = to_numpy(postprocessor.compute_probabilities(logits[row : row + 1]))
                    window, values = group.restore_axes(block.window, values)
                    sinks.probabilities.write(window, values[0])
            labels = postprocessor.decode_labels(logits)
            if self._sinks and not self._removes_regions:
                self._write_masks(*group.restore_axes(block.window, labels))
            else:
                self._store(block.window, labels)

    def _store(self, window: Window, values: np.ndarray) -> None:
        window, values = self._group.restore_axes(window, values)
        if self._results is None:
            shape = (len(values), *self._group.stored_size, *values.shape[1 + len(window) :])
            if values.shape == shape and values.flags.c_contiguous:  # the only block
                self._results = values
                return
            self._results = np.empty(shape, values.dtype)
        self._results[:, *window] = values

    def _write_masks(self, window: Window, masks: np.ndarray) -> None:
        for sinks, mask in zip(self._sinks, masks):
            sinks.mask.write(window, mask)

    def finish(self) -> np.ndarray | None:
        if self._removes_regions:
            assert self._results is not None
            for mask in self._results:
                self._postprocessor.remove_small_regions(mask)
            self._write_masks(Tile.from_size(self._group.stored_size).core, self._results)
        if not self._sinks:
            return self._results
        while self._sinks:
            for sink in self._sinks[0].list_sinks():
                sink.close()
            del self._sinks[0]
        return None

    def discard(self) -> None:
        for sinks in self._sinks:
            for sink in sinks.list_sinks():
                sink.discard()
