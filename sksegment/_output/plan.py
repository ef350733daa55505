"""The planned outputs of a call, and their comparison with the results of earlier calls."""

from dataclasses import dataclass, replace
from pathlib import Path

from sksegment._io.store_paths import get_stored_path
from sksegment._output.manifest import InputVersion, Manifest, ManifestEntry
from sksegment._utils.messages import format_truncated_list


@dataclass(frozen=True)
class PlannedInput:
    #: Its indices among the images of the call. Only a video or time-lapse has several.
    indices: range
    #: Its path relative to the root of the inputs.
    name: str
    version: InputVersion
    #: The files of the result format, and all files including the overlay.
    results: list[Path]
    outputs: list[str]
    georeference_digest: str | None = None
    #: Identifies the selected frames of a video or time-lapse. None for an image.
    frames_digest: str | None = None
    prompt_digest: str | None = None


def check_inputs_are_kept(manifest: Manifest, inputs: list[PlannedInput]) -> set[str]:
    """Raise ValueError if an output is an input. Return the earlier outputs that are inputs."""
    input_ids = {_get_file_id(Path(path)) for item in inputs for path in item.version.paths}
    outputs = [name for item in inputs for name in item.outputs]
    input_names = {
        name
        for name in {*outputs, *manifest.digests}
        if (path := manifest.directory / name).exists() and _get_file_id(path) in input_ids
    }
    if paths := [manifest.directory / name for name in outputs if name in input_names]:
        raise ValueError(
            f"The results would overwrite the inputs {format_truncated_list(paths)}. Choose "
            "another output directory."
        )
    return input_names


def drop_outdated_entries(
    manifest: Manifest,
    inputs: list[PlannedInput],
    settings: str,
    *,
    has_tables: bool,
    overwrite: bool,
) -> None:
    """Drop the entries that `inputs` supersede. The writer deletes their files when it finishes.

    The files of other inputs are kept, even if the input is gone: they cannot be recomputed.
    """
    by_name = {item.name: item for item in inputs}
    paths = {item.version.paths[0] for item in inputs}
    digests = {item.version.digest for item in inputs}
    outputs = {name for item in inputs for name in item.outputs}
    conflicts = []
    kept = {}
    for name, entry in manifest.entries.items():
        item = by_name.get(name)
        is_listed = entry.version.paths[0] in paths
        is_displaced = item is not None or not outputs.isdisjoint(entry.outputs)
        if entry.settings != settings:
            shares_tables = bool(entry.tables) or has_tables
            if is_listed or is_displaced or shares_tables:
                conflicts.append(name)
            elif not overwrite or entry.version.is_current():
                kept[name] = entry
        elif item is not None and item.version.digest == entry.version.digest:
            if _has_results(manifest, item, entry):
                kept[name] = replace(entry, version=item.version)
        elif is_listed or (entry.version.digest in digests and not entry.version.is_current()):
            continue  # the input was modified or renamed
        elif is_displaced:
            conflicts.append(name)
        else:
            kept[name] = entry
    if conflicts and not overwrite:
        raise FileExistsError(
            f"{manifest.directory} holds results of another model, input or options for "
            f"{format_truncated_list(conflicts)}. Choose another output directory, or pass "
            "overwrite=True (--overwrite on the command line)."
        )
    manifest.entries = kept


def _has_results(manifest: Manifest, item: PlannedInput, entry: ManifestEntry) -> bool:
    """Return whether `entry` has the files, georeference, frames and prompts of `item`."""
    return (
        item.outputs == entry.outputs
        and item.georeference_digest == entry.georeference_digest
        and item.frames_digest == entry.frames_digest
        and item.prompt_digest == entry.prompt_digest
        and all(map(manifest.exists, entry.outputs + entry.sidecars))
    )


def _get_file_id(path: Path) -> tuple[int, int]:
    """Return a value that is equal for every link to a file, and every spelling of its name."""
    stat = get_stored_path(path).stat()
    return stat.st_dev, stat.st_ino
