"""The predictor: images pass through a preprocessor, a backend and a postprocessor."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sksegment._inference.groups import ImageGroup
from sksegment._inference.interfaces import Backend, Merger, Postprocessor, get_side_stream
from sksegment._inference.tiling import Tile, Tiling
from sksegment._utils.progress import progress_bar
from sksegment._utils.types import ImagesLike, Size

if TYPE_CHECKING:
    from sksegment._data.view import TransformedView
    from sksegment._preprocessing.preprocessor import Preprocessor

#: A smaller image costs about as much as one of this many pixels, because deep layers are wide.
_MIN_PIXEL_COST = 1024


@dataclass(frozen=True)
class Predictor[Output, Results]:
    preprocessor: "Preprocessor"
    backend: Backend
    postprocessor: Postprocessor[Output, Results]
    show_progress: bool = False

    def with_probabilities(self, proba: bool = True) -> Self:
        if not proba:
            return self
        return replace(self, postprocessor=self.postprocessor.with_probabilities())

    def iter_results(self, view: "TransformedView") -> Iterator[tuple[ImageGroup, Results]]:
        """Yield each group of the validated images with its results, in order."""
        prefetch = len(view) > 1 and get_side_stream(self.backend) is not None
        groups = self.preprocessor.iter_groups(view, self.backend.batch_pixels, prefetch=prefetch)
        verbose = self.show_progress and "auto"
        with progress_bar("Predicting", len(view), verbose, unit="image") as bar:
            for group, results in InferenceLoop(groups, self.backend, self.postprocessor):
                bar.update(len(group))
                yield group, results

    def predict(self, X: ImagesLike) -> np.ndarray:
        """Return a dense array or, if the entries may differ in size, a 1-D object array.

        Only the type of `X` decides, so that `cross_val_predict` can concatenate its folds.
        """
        view = self.preprocessor.validate_images(X)
        is_dense = view.source.is_dense or not self.postprocessor.is_image_sized
        collected = np.empty(len(view), object)
        for group, results in self.iter_results(view):
            predictions = self.postprocessor.to_predictions(results)
            if not is_dense:
                for index, prediction in zip(group.indices, predictions):
                    collected[index] = prediction
                continue
            if len(group) == len(view):
                return predictions
            if group.indices.start == 0:
                collected = np.empty((len(view), *predictions.shape[1:]), predictions.dtype)
            collected[group.indices.start : group.indices.stop] = predictions
        return collected

    def predict_iter(self, X: ImagesLike) -> Iterator[Any]:
        """Yield each image's prediction. An iterator's images are predicted as they arrive."""
        return (
            prediction
            for view in self.preprocessor.validate_stream(X)
            for _, results in self.iter_results(view)
            for prediction in self.postprocessor.to_predictions(results)
        )


@dataclass(frozen=True)
class _TileInput[Output, Results]:
    """One tile of all the images of a group."""

    pixels: np.ndarray
    tile: Tile
    tiling: Tiling | None
    merger: Merger[Output, Results]
    is_last: bool

    @property
    def cost(self) -> int:
        return len(self.pixels) * _get_pixel_cost(self.pixels.shape[1:-1])

    def can_stack_with(self, other: Self) -> bool:
        has_same_shape = self.pixels.shape[1:] == other.pixels.shape[1:]
        return has_same_shape and self.pixels.dtype == other.pixels.dtype


@dataclass(frozen=True)
class _LaunchedBatch[Output, Results]:
    """A batch with its output, which the device may still be computing."""

    items: list[_TileInput[Output, Results]]
    output: Output
    #: The side stream's event for `output`, or None without a side stream.
    event: object


class InferenceLoop[Output, Results]:
    """Yields each group with its results, in order. Groups larger than a batch are split.

    With a side stream, each batch is merged after the next one is launched, so the device does not
    wait for the host. If memory runs out, the unfinished groups restart without that overlap, and
    then with smaller batches or tiles.
    """

    def __init__(
        self,
        groups: Iterable[ImageGroup],
        backend: Backend,
        postprocessor: Postprocessor[Output, Results],
    ) -> None:
        self._groups = iter(groups)
        self._backend = backend
        self._postprocessor = postprocessor
        self._batch_pixels = backend.batch_pixels
        self._tile_halving_count = 0
        self._side_stream = get_side_stream(backend)
        #: The number of batches that stay launched while the host merges an earlier one.
        self._lookahead_count = int(self._side_stream is not None)
        self._launched: deque[_LaunchedBatch[Output, Results]] = deque()
        self._pending: deque[ImageGroup] = deque()
        self._started: deque[tuple[ImageGroup, Merger[Output, Results]]] = deque()

    def __iter__(self) -> Iterator[tuple[ImageGroup, Results]]:
        batches = self._iter_batches()
        try:
            while True:
                try:
                    batch = next(batches, [])
                except Exception:
                    # An invalid image does not cost the results of the images before it.
                    yield from self._merge_batches(keep_count=0)
                    raise
                if not batch and not self._launched:
                    return
                try:
                    if batch:
                        self._launch_batch(batch)
                    yield from self._merge_batches(self._lookahead_count if batch else 0)
                except RuntimeError as error:
                    if not self._backend.is_out_of_memory(error):
                        raise
                    self._reduce_memory(batch, error)
                    self._requeue_started_groups()
                    batches = self._iter_batches()
        finally:
            self._requeue_started_groups()

    def _launch_batch(self, batch: list[_TileInput[Output, Results]]) -> None:
        pixels = batch[0].pixels
        if len(batch) > 1:
            pixels = np.concatenate([item.pixels for item in batch])
        output = self._postprocessor.run_network(self._backend, pixels)
        event = None if self._side_stream is None else self._side_stream.record_event()
        self._launched.append(_LaunchedBatch(batch, output, event))

    def _merge_batches(self, keep_count: int) -> Iterator[tuple[ImageGroup, Results]]:
        """Merge all but the last `keep_count` launched batches, and yield the finished groups."""
        while len(self._launched) > keep_count:
            batch = self._launched.popleft()
            start = 0
            for item in batch.items:
                rows = slice(start, start + len(item.pixels))
                start = rows.stop
                # The context is left before a yield, so the caller's code never runs inside it.
                with self._wait_for_output(batch):
                    item.merger.add_tile(item.tile, _select_rows(batch.output, rows))
                    if not item.is_last:
                        continue
                    results = item.merger.finish()
                group, _ = self._started.popleft()
                yield group, results

    def _wait_for_output(
        self, batch: _LaunchedBatch[Output, Results]
    ) -> AbstractContextManager[None]:
        if self._side_stream is None:
            return nullcontext()
        return self._side_stream.run_after(batch.event)

    def _iter_batches(self) -> Iterator[list[_TileInput[Output, Results]]]:
        """Batch consecutive tiles of one shape, even if their groups differ."""
        batch: list[_TileInput[Output, Results]] = []
        cost = 0
        tiles = self._iter_tiles()
        while True:
            try:
                item = next(tiles, None)
            except Exception:
                if batch:  # the images before an invalid one are still predicted
                    yield batch
                raise
            if item is None:
                break
            is_full = cost + item.cost > self._batch_pixels
            if batch and (is_full or not item.can_stack_with(batch[0])):
                yield batch
                batch = []
                cost = 0
            batch.append(item)
            cost += item.cost
            # Yield a full batch now, so that no image is read in advance.
            if cost + item.cost > self._batch_pixels:
                yield batch
                batch = []
                cost = 0
        if batch:
            yield batch

    def _iter_tiles(self) -> Iterator[_TileInput[Output, Results]]:
        while group := self._take_next_group():
            tiling = self._postprocessor.choose_tiling(group)
            tiles = [Tile.from_size(group.size)]
            if tiling is not None:
                tiling = tiling.halve_tiles(self._tile_halving_count)
                tiles = tiling.split_image(group.size)
            merger = self._postprocessor.create_merger(group, tiling)
            self._started.append((group, merger))
            for tile in tiles:
                yield _TileInput(group.read(tile.window), tile, tiling, merger, tile is tiles[-1])

    def _take_next_group(self) -> ImageGroup | None:
        group = self._pending.popleft() if self._pending else next(self._groups, None)
        if group is None:
            return None
        max_count = max(1, self._batch_pixels // _get_pixel_cost(group.size))
        if len(group) <= max_count:
            return group
        self._pending.appendleft(group.select(slice(max_count, None)))
        return group.select(slice(max_count))

    def _reduce_memory(self, batch: list[_TileInput[Output, Results]], error: RuntimeError) -> None:
        """Disable the lookahead, or halve the batch or, if it held a single tile, the tile size."""
        if self._lookahead_count:
            self._lookahead_count = 0
            return
        tiling = batch[0].tiling
        if len(batch) > 1 or len(batch[0].pixels) > 1:
            self._batch_pixels = sum(item.cost for item in batch) // 2
        elif tiling is None:
            raise error
        elif tiling.can_shrink:
            self._tile_halving_count += 1
        else:
            raise type(error)(
                f"Prediction ran out of memory with tile_size={max(tiling.tile_size)}. Lower "
                "tile_size."
            ) from error

    def _requeue_started_groups(self) -> None:
        self._launched.clear()
        while self._started:
            group, merger = self._started.pop()
            merger.discard()
            self._pending.appendleft(group)


def _get_pixel_cost(size: Size) -> int:
    return max(math.prod(size), _MIN_PIXEL_COST)


def _select_rows[Output](output: Output, rows: slice) -> Output:
    if isinstance(output, tuple):
        return type(output)(*(array[rows] for array in output))
    return output[rows]  # type: ignore[index]
