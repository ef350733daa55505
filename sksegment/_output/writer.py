"""The result writer: resumable, locked output that never replaces a file of the user's."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sksegment._inference.predictor import Predictor
from sksegment._io.channels import MultichannelImage, get_case_path
from sksegment._io.frames.base import Frame
from sksegment._io.frames.opening import group_by_file
from sksegment._io.frames.video_index import import_av
from sksegment._io.listing import get_natural_sort_key
from sksegment._io.sequence import LazySequence
from sksegment._io.volumes.chunked import ChunkedVolume
from sksegment._output.anomalies import AnomalyFormat
from sksegment._output.classes import ClassFormat
from sksegment._output.errors import USER_ERRORS
from sksegment._output.formats import Destination, ResultFormat
from sksegment._output.frames import FrameRenderer, FrameResults, compute_selection_digest
from sksegment._output.inputs import get_input_path, list_input_files
from sksegment._output.manifest import InputVersion, Manifest, ManifestEntry, compute_file_digest
from sksegment._output.masks import MaskFormat
from sksegment._output.objects import BoxFormat, InstanceFormat, enable_outlines
from sksegment._output.plan import PlannedInput, check_inputs_are_kept, drop_outdated_entries
from sksegment._output.spool import FrameSpool
from sksegment._output.staging import Staging, lock_directory
from sksegment._output.volume_objects import VolumeInstanceFormat
from sksegment._output.volumes import VolumeFormat
from sksegment._postprocessing.anomalies import AnomalyPostprocessor
from sksegment._postprocessing.boxes import BoxPostprocessor
from sksegment._postprocessing.classes import ClassPostprocessor
from sksegment._postprocessing.instances import LabelImagePostprocessor
from sksegment._postprocessing.masks import MaskPostprocessor
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.paths import PathLike, atomic_path
from sksegment._utils.progress import progress_bar

if TYPE_CHECKING:
    from sksegment._data.view import TransformedView


class ResultWriter:
    """Predicts image files into one directory, for any task. An instance serves one call.

    An input is skipped if the manifest has its results for the same content, model and options.
    Tables are rebuilt from the manifest, for all the inputs that still exist unchanged.
    """

    def __init__(
        self,
        predictor: Predictor[Any, Any] | ResultFormat,
        output_directory: PathLike,
        *,
        model_digest: str,
        proba: bool = False,
        outlines: str | None = None,
        overwrite: bool = False,
        accept_finished: bool = False,
        draw_overlay: Callable[[Any, object], bytes] | None = None,
        draw_frame: FrameRenderer | None = None,
        on_error: Callable[[str, Exception], None] | None = None,
    ) -> None:
        """Configure the writer.

        A call that has nothing left to do succeeds with `accept_finished`. Otherwise it predicts
        everything again with `overwrite`, and raises FileExistsError without. `draw_overlay`
        returns a PNG of an input and its prediction, and `draw_frame` a frame of an overlay
        video. With `on_error`, an input that cannot be predicted is passed to it by name, and
        skipped. `predictor` may also be a format that computes its own results.
        """
        show_progress = isinstance(predictor, ResultFormat) or predictor.show_progress
        self._show_progress = show_progress and "auto"
        if isinstance(predictor, ResultFormat):
            self._format = predictor
        else:
            predictor.with_probabilities(proba)  # raises if the task has no probabilities
            self._format = _create_format(replace(predictor, show_progress=False), proba)
        self._directory = Path(output_directory).expanduser()
        self._staging = Staging(self._directory)
        settings = [model_digest, bool(proba), draw_overlay is not None]
        if outlines is not None:
            enable_outlines(self._format, outlines)
            settings.append(outlines)
        self._settings = json.dumps(settings)
        self._overwrite = overwrite
        self._accept_finished = accept_finished
        self._draw_overlay = draw_overlay
        self._draw_frame = draw_frame
        self._on_error = on_error
        self._manifest = Manifest(self._directory)
        #: The number of images and frames whose results were already there.
        self.resumed_count = 0

    def write(self, view: "TransformedView", root: Path) -> list[Path]:
        """Predict the validated images under `root`. Return what `predict_to_folder` does."""
        with lock_directory(self._directory):
            self._manifest = Manifest.load(self._directory)
            inputs = self._drop_name_collisions(list(self._plan_inputs(view, root)))
            input_files = check_inputs_are_kept(self._manifest, inputs)
            drop_outdated_entries(
                self._manifest,
                inputs,
                self._settings,
                has_tables=bool(self._format.table_names),
                overwrite=self._overwrite,
            )
            with self._staging.open():
                pending = self._select_pending(inputs)
                pending_count = sum(len(item.indices) for item in pending)
                self.resumed_count = sum(len(item.indices) for item in inputs) - pending_count
                self._manifest.is_finished = False
                self._manifest.save()
                bar = progress_bar("Predicting", pending_count, self._show_progress, unit="image")
                with bar:
                    images = [item for item in pending if item.frames_digest is None]
                    self._predict_or_bisect(view, images, bar.update)
                    errors = {
                        item.name: self._predict_frames(view, item, bar.update)
                        for item in pending
                        if item.frames_digest is not None
                    }
                tables = self._stage_tables(inputs)
                self._manifest.commit_files(self._select_changed(tables))
                self._manifest.remove_stale_files(keep=[*tables, *input_files])
                self._manifest.is_finished = True
                self._manifest.save()
        for name, error in errors.items():  # only now, so that the tables have the finished frames
            if error is not None:
                self._handle_error(name, error)
        sources = view.source[[item.indices.start for item in inputs]]
        paths = self._format.list_returned_paths(sources, [item.results for item in inputs])
        return [self._directory / path for path in paths]

    def _handle_error(self, name: str, error: Exception) -> None:
        if self._on_error is None:
            raise error
        self._on_error(name, error)

    def _plan_inputs(self, view: "TransformedView", root: Path) -> Iterator[PlannedInput]:
        for indices in group_by_file(view.source.items):
            index = indices.start
            item = view.source.items[index]
            relative_path = get_input_path(item).relative_to(root)
            name = relative_path.as_posix()
            if isinstance(item, ChunkedVolume):
                name = (relative_path / item.requested_member).as_posix()
            if isinstance(item, MultichannelImage):
                relative_path = get_case_path(relative_path)
            entry = self._manifest.entries.get(name)
            try:
                paths = list(map(str, list_input_files(item)))
                version = InputVersion.from_paths(paths, entry.version if entry else None)
                if isinstance(item, Frame):
                    yield self._plan_frames(view, indices, relative_path, version)
                    continue
                results = self._format.list_outputs(view.source, index, relative_path)
                georeference_digest = _compute_georeference_digest(view.source, index, results)
            except USER_ERRORS as error:
                self._handle_error(name, error)
                continue
            outputs = [path.as_posix() for path in results]
            if self._draw_overlay is not None:
                outputs.append(f"overlays/{name}.png")
            prompt_digest = self._format.compute_prompt_digest(view.source, index)
            yield PlannedInput(
                indices, name, version, results, outputs, georeference_digest, None, prompt_digest
            )

    def _plan_frames(
        self, view: "TransformedView", indices: range, name: Path, version: InputVersion
    ) -> PlannedInput:
        results = self._format.list_frame_outputs(name)
        outputs = [path.as_posix() for path in results]
        if self._draw_frame is not None:
            import_av()  # fail before predicting
            outputs.append(f"overlays/{name.as_posix()}.mp4")
        digest = compute_selection_digest(view.source.items[indices])
        return PlannedInput(
            indices, name.as_posix(), version, results, outputs, frames_digest=digest
        )

    def _drop_name_collisions(self, inputs: list[PlannedInput]) -> list[PlannedInput]:
        """Reject inputs such as a.jpg and a.png, whose results would have the same path."""
        counts = Counter(name.casefold() for item in inputs for name in item.outputs)
        input_counts = Counter(item.name for item in inputs)
        colliding = [
            item.name
            for item in inputs
            if input_counts[item.name] > 1
            or any(counts[name.casefold()] > 1 for name in item.outputs)
        ]
        for name in colliding:
            message = f"The results of {format_truncated_list(colliding)} would share a name."
            self._handle_error(name, ValueError(f"{message} Rename the images."))
        dropped_names = set(colliding)
        return [item for item in inputs if item.name not in dropped_names]

    def _select_pending(self, inputs: list[PlannedInput]) -> list[PlannedInput]:
        """Return the inputs to predict, after checking that all their files may be written."""
        pending = [item for item in inputs if item.name not in self._manifest.entries]
        if not pending and not self._accept_finished and self._is_finished(inputs):
            if not self._overwrite:
                raise FileExistsError(
                    f"The results already exist in {self._directory}. Choose another output "
                    "directory, or pass overwrite=True."
                )
            pending = inputs
            for item in inputs:
                self._manifest.entries.pop(item.name, None)
        if pending:
            outputs = chain.from_iterable(item.outputs for item in pending)
            self._manifest.check_replaceable([*outputs, *self._format.table_names])
        return pending

    def _is_finished(self, inputs: list[PlannedInput]) -> bool:
        return self._manifest.is_finished and not self._select_changed(self._stage_tables(inputs))

    def _predict_or_bisect(
        self, view: "TransformedView", inputs: list[PlannedInput], advance: Callable[[], object]
    ) -> None:
        """Predict `inputs` in batches. After an error, bisect the rest to find the invalid one."""
        if not inputs:
            return
        try:
            self._predict(view, inputs, advance)
        except USER_ERRORS as error:
            if self._on_error is None or isinstance(error, FileExistsError):
                raise
            if len(inputs) == 1:
                self._on_error(inputs[0].name, error)
                advance()
                return
        else:
            return
        remaining = [item for item in inputs if item.name not in self._manifest.entries]
        middle = len(remaining) // 2
        self._predict_or_bisect(view, remaining[:middle], advance)
        self._predict_or_bisect(view, remaining[middle:], advance)

    def _predict(
        self, view: "TransformedView", inputs: list[PlannedInput], advance: Callable[[], object]
    ) -> None:
        destinations = [
            Destination(
                item.name,
                [self._staging.create_path(path.as_posix()) for path in item.results],
                [self._directory / path for path in item.results],
            )
            for item in inputs
        ]
        subset = view[[item.indices.start for item in inputs]]
        with closing(self._format.write_results(subset, destinations)) as results:
            for item, destination, result in zip(inputs, destinations, results, strict=True):
                sidecars = self._manifest.commit_files(dict(zip(item.outputs, destination.paths)))
                if self._draw_overlay is not None:
                    image = view.source.items[item.indices.start]
                    overlay = self._draw_overlay(image, result.prediction)
                    overlay_path = self._staging.create_path(item.outputs[-1])
                    with atomic_path(overlay_path) as temporary_path:
                        temporary_path.write_bytes(overlay)
                    self._manifest.commit_files({item.outputs[-1]: overlay_path})
                entry = ManifestEntry(
                    item.name,
                    item.version,
                    self._settings,
                    item.outputs,
                    result.tables,
                    sidecars,
                    item.georeference_digest,
                    prompt_digest=item.prompt_digest,
                )
                self._manifest.add_entry(entry)
                advance()

    def _predict_frames(
        self, view: "TransformedView", item: PlannedInput, advance: Callable[..., object]
    ) -> Exception | None:
        """Write the results of the frames before the first invalid one, and return its error."""
        identity = json.dumps([self._settings, item.version.digest, item.frames_digest])
        spool = FrameSpool(self._directory, item.name, identity)
        self.resumed_count += spool.count
        advance(spool.count)
        frames = view[item.indices.start : item.indices.stop]
        results = FrameResults(self._format, frames, spool)
        error = results.predict(item.name, advance)
        if spool.count:
            paths = {name: self._staging.create_path(name) for name in item.outputs}
            results.write_files(list(paths.values()), self._draw_frame)
            self._manifest.commit_files(paths)
            entry = ManifestEntry(
                item.name,
                item.version,
                self._settings,
                item.outputs,
                results.collect_tables(),
                frames_digest=compute_selection_digest(frames.source.items[: spool.count]),
            )
            self._manifest.add_entry(entry)
        if error is None or not spool.count:
            spool.delete()
        return error

    def _stage_tables(self, inputs: list[PlannedInput]) -> dict[str, Path]:
        """Write the tables, and return their temporary paths."""
        entries = self._manifest.entries
        if not self._format.table_names:
            return {}
        names = [item.name for item in inputs if item.name in entries]
        other_names = [
            name for name in entries.keys() - set(names) if entries[name].version.is_current()
        ]
        if other_names:
            names = sorted([*names, *other_names], key=get_natural_sort_key)
        paths = {}
        for table_name in self._format.table_names if names else ():
            paths[table_name] = self._staging.create_path(table_name)
            parts = {name: entries[name].tables[table_name] for name in names}
            self._format.write_table(paths[table_name], parts)
        return paths

    def _select_changed(self, tables: dict[str, Path]) -> dict[str, Path]:
        """Omit the `tables` that were already written with this content, even if edited since."""
        return {
            name: path
            for name, path in tables.items()
            if self._manifest.digests.get(name) != [compute_file_digest(path)]
            or not self._manifest.exists(name)
        }


def _compute_georeference_digest(
    images: LazySequence, index: int, results: list[Path]
) -> str | None:
    """Return a digest of the georeference of an input, if its `results` can store one."""
    if not any(path.suffix in (".tif", ".geojson") for path in results):
        return None
    georeference = images.open_source(index).georeference
    if georeference is None:
        return None
    return hashlib.sha256(repr((georeference.crs, georeference.transform)).encode()).hexdigest()


def _create_format(predictor: Predictor[Any, Any], proba: bool) -> ResultFormat:
    is_volume = predictor.preprocessor.policy.spatial_axes == 3
    format_types: dict[type, Callable[..., ResultFormat]] = {
        MaskPostprocessor: VolumeFormat if is_volume else MaskFormat,
        LabelImagePostprocessor: VolumeInstanceFormat if is_volume else InstanceFormat,
        BoxPostprocessor: BoxFormat,
        ClassPostprocessor: ClassFormat,
        AnomalyPostprocessor: AnomalyFormat,
    }
    base = next(cls for cls in type(predictor.postprocessor).__mro__ if cls in format_types)
    return format_types[base](predictor, proba=proba)
