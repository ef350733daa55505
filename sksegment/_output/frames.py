"""Result files of a video or a time-lapse: label stacks, table rows and an overlay video."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sksegment._io.frames.base import Frame
from sksegment._io.frames.encoding import write_video
from sksegment._io.frames.timelapse import TimeLapse
from sksegment._io.volumes.stacks import read_stack_options, write_stack_pages
from sksegment._output.errors import USER_ERRORS
from sksegment._output.formats import ImageResult, ResultFormat
from sksegment._output.spool import FrameSpool
from sksegment._utils.paths import atomic_path

if TYPE_CHECKING:
    from sksegment._data.view import TransformedView

#: Returns the 8-bit RGB overlay of a result on its frame's pixels.
type FrameRenderer = Callable[[np.ndarray, ImageResult], np.ndarray]

#: The playback rate of a time-lapse's overlay, whose true interval may be hours.
_TIME_LAPSE_FRAMES_PER_SECOND = 10


def compute_selection_digest(frames: Sequence[Frame]) -> str:
    """Return a digest of which frames of their file `frames` are."""
    indices = np.fromiter((frame.frame_index for frame in frames), np.int64)
    return hashlib.sha256(indices.tobytes()).hexdigest()


class FrameResults:
    """Predicts the frames of one file into a spool, and assembles their result files from it."""

    def __init__(
        self, result_format: ResultFormat, view: "TransformedView", spool: FrameSpool
    ) -> None:
        self._format = result_format
        self._view = view
        self._spool = spool

    @property
    def _finished_frames(self) -> Sequence[Frame]:
        return self._view.source.items[: self._spool.count]

    def predict(self, name: str, advance: Callable[[], object]) -> Exception | None:
        """Predict the unfinished frames. Return the error of the first invalid one, if any."""
        if self._spool.count == len(self._view):
            return None
        results = self._format.iter_frame_results(self._view[self._spool.count :], name)
        with closing(results):
            while True:
                try:
                    result = next(results, None)
                except USER_ERRORS as error:
                    return error
                if result is None:
                    return None
                self._spool.append(result)
                advance()

    def collect_tables(self) -> dict[str, Any]:
        """Return the file's part of each table, with the index and the time of each frame."""
        tables: dict[str, Any] = {}
        if not self._format.table_names:
            return tables
        for frame, result in zip(
            self._finished_frames, self._spool.iter_results(with_arrays=False)
        ):
            time = None if math.isnan(frame.time) else frame.time
            position = {"frame": frame.frame_index, "time": time}
            for name, part in result.tables.items():
                table = tables.setdefault(name, {})
                if name.endswith(".json"):
                    table.setdefault("frames", []).append(part | {"position": position})
                    continue
                first_column, *_ = part
                row_count = len(part[first_column])
                columns = {key: [value] * row_count for key, value in position.items()}
                for key, values in ({first_column: None} | columns | part | columns).items():
                    table.setdefault(key, []).extend(values)
        return tables

    def write_files(self, paths: list[Path], render: FrameRenderer | None) -> None:
        """Write the stacks of the finished frames and, to the last of `paths`, any overlay."""
        if render is not None:
            *paths, overlay_path = paths
            self._write_overlay(overlay_path, render)
        for array_index, path in enumerate(paths):
            self._write_stack(path, array_index)

    def _write_stack(self, path: Path, array_index: int) -> None:
        """Write one of the `arrays` of all results as a TYX or TCYX stack."""

        def iter_arrays() -> Iterator[np.ndarray]:
            return (result.arrays[array_index] for result in self._spool.iter_results())

        frames = self._finished_frames
        first = next(iter_arrays())
        dtype = np.promote_types(first.dtype, np.uint8)  # a multilabel mask is boolean
        if first.ndim == 2:
            dtype = np.min_scalar_type(self._format.find_max_label(iter_arrays()))
        pages = (
            page.astype(dtype, copy=False)
            for array in iter_arrays()
            for page in np.moveaxis(np.atleast_3d(array), 2, 0)
        )
        shape = (len(frames), *first.shape[2:], *first.shape[:2])
        with atomic_path(path) as temporary_path:
            options = _get_stack_options(frames, shape, dtype)
            write_stack_pages(temporary_path, pages, shape, dtype, "T", **options)

    def _write_overlay(self, path: Path, render: FrameRenderer) -> None:
        frames = self._finished_frames
        times = np.array([frame.time for frame in frames])
        # Times less than 0.1 ms apart may be equal in the video's time base.
        if isinstance(frames[0].file, TimeLapse) or not (np.diff(times) >= 1e-4).all():
            times = np.arange(len(frames)) / _TIME_LAPSE_FRAMES_PER_SECOND
        overlays = (
            render(self._view.source.read(index), result)
            for index, result in enumerate(self._spool.iter_results())
        )
        with atomic_path(path) as temporary_path:
            write_video(temporary_path, overlays, np.nan_to_num(times))


def _get_stack_options(
    frames: Sequence[Frame], shape: tuple[int, ...], dtype: np.dtype
) -> dict[str, Any]:
    """Keep the variant and calibration of a stack. Only OME-TIFF stores the time of each frame."""
    file = frames[0].file
    is_consecutive = all(frame.frame_index == index for index, frame in enumerate(frames))
    options: dict[str, Any] = {"ome": True, "metadata": {}}
    if isinstance(file, TimeLapse):
        options = read_stack_options(file.path, dtype, as_ome=not is_consecutive)
    if not is_consecutive:
        options["metadata"].pop("TimeIncrement", None)
    times = np.repeat([frame.time for frame in frames], math.prod(shape[1:-2]))
    if options["ome"] and np.isfinite(times).all():
        options["metadata"]["Plane"] = {"DeltaT": times.tolist()}
    return options
