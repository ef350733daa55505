"""The manifest of an output directory: which files were written, and from which inputs."""

import errno
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sksegment._io.geo import METADATA_SUFFIX
from sksegment._io.store_paths import get_stored_path
from sksegment._output.sidecars import detach_sidecars
from sksegment._output.staging import TEMPORARY_PREFIX
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.paths import atomic_path, list_directory_files, remove_path

MANIFEST_NAME = ".sksegment-progress.jsonl"
#: Release 0.2.0 wrote version 1, which has a list of settings as its first line and no digests.
_VERSION = 2


class ForeignFileError(FileExistsError, ValueError):
    """An output path holds a file that the user created or modified."""


def compute_file_digest(path: Path) -> str:
    """Return the digest of a file, or of the names and content of all files in a directory."""
    if path.is_dir():
        digests = [
            (file.relative_to(path).as_posix(), compute_file_digest(file))
            for file in list_directory_files(path)
        ]
        return hashlib.sha256(json.dumps(digests).encode()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_stats(path: Path) -> list[int]:
    """Return numbers that change with the content of a file or a directory."""
    if path.is_dir():
        stats = [(str(file), _read_stats(file)) for file in list_directory_files(path)]
        return [int.from_bytes(hashlib.sha256(json.dumps(stats).encode()).digest())]
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino]


@dataclass(frozen=True)
class InputVersion:
    """The files of one input, and their content at some time."""

    paths: list[str]
    #: The size, timestamps and inode of each file. While they are equal, `digest` is reused.
    stats: list[list[int]]
    digest: str

    @classmethod
    def from_paths(cls, paths: list[str], previous: "InputVersion | None") -> "InputVersion":
        stored_paths = [get_stored_path(Path(path)) for path in paths]
        stats = list(map(_read_stats, stored_paths))
        if previous is not None and (previous.paths, previous.stats) == (paths, stats):
            return previous
        # The datasets of one store differ by their paths within it.
        digests = "".join(
            compute_file_digest(stored_path) + path.removeprefix(str(stored_path))
            for path, stored_path in zip(paths, stored_paths)
        )
        return cls(paths, stats, hashlib.sha256(digests.encode()).hexdigest())

    def is_current(self) -> bool:
        """Return whether the files still exist with the same content."""
        try:
            return InputVersion.from_paths(self.paths, self).digest == self.digest
        except OSError:
            return False


@dataclass(frozen=True)
class ManifestEntry:
    """The finished prediction of one input."""

    #: The input's path relative to the root of the inputs.
    name: str
    version: InputVersion
    #: Identifies the model and the options.
    settings: str
    #: The input's own result files.
    outputs: list[str]
    #: Its part of each file that covers all inputs, by the name of that file.
    tables: dict[str, Any]
    #: The sidecar files that GDAL wrote for `outputs`.
    sidecars: list[str] = field(default_factory=list)
    #: Identifies the input's georeference, which a sidecar file changes without `version`.
    georeference_digest: str | None = None
    #: Identifies the frames of a video or time-lapse that `outputs` and `tables` cover.
    frames_digest: str | None = None
    #: Identifies the boxes or points from which `outputs` were computed.
    prompt_digest: str | None = None


@dataclass
class Manifest:
    """An append-only log of JSON lines. File names are POSIX paths relative to `directory`.

    A file's digest is logged before the file is moved into place, and its entry afterwards. So a
    process that is killed at any point leaves no file that the next run treats as foreign.
    """

    directory: Path
    #: The digests of each file that was written. While it is being replaced, it has two.
    digests: dict[str, list[str]] = field(default_factory=dict)
    entries: dict[str, ManifestEntry] = field(default_factory=dict)
    #: Whether the last run reached its end.
    is_finished: bool = False

    @classmethod
    def load(cls, directory: Path) -> "Manifest":
        """Read the manifest of `directory`. It is empty if there is none."""
        manifest = cls(directory)
        if (directory / MANIFEST_NAME).is_file():
            with (directory / MANIFEST_NAME).open("rb") as file:
                for line in file:
                    # A killed process may have left a truncated line.
                    with suppress(ValueError, TypeError, KeyError, AttributeError):
                        manifest._apply_record(json.loads(line))
        return manifest

    def _apply_record(self, record: dict[str, Any]) -> None:
        if "stamps" in record:  # without digests, a file of release 0.2.0 is never replaced
            record = {"digests": dict.fromkeys(record["outputs"], ())}
        for name, digests in record.get("digests", {}).items():
            if not Path(name).anchor and ".." not in Path(name).parts:
                self.digests.setdefault(name, []).extend(digests)
        self.is_finished = record.get("is_finished", self.is_finished)
        if entry := record.get("entry"):
            version = InputVersion(**entry["version"])
            self.entries[entry["name"]] = ManifestEntry(**entry | {"version": version})

    def _append_record(self, record: dict[str, Any]) -> None:
        with (self.directory / MANIFEST_NAME).open("a", encoding="ascii") as file:
            file.write(_encode_record(record))

    def _iter_records(self) -> Iterator[dict[str, Any]]:
        yield {"version": _VERSION, "is_finished": self.is_finished, "digests": self.digests}
        for entry in self.entries.values():
            yield {"entry": entry}

    def save(self) -> None:
        """Replace the log with the current state. Call this before appending to it."""
        with (
            atomic_path(self.directory / MANIFEST_NAME) as temporary_path,
            temporary_path.open("w", encoding="ascii") as file,
        ):
            file.writelines(map(_encode_record, self._iter_records()))

    def exists(self, name: str) -> bool:
        return os.path.lexists(self.directory / name)

    def is_unmodified(self, name: str) -> bool:
        """Return whether the file `name` has the content that was written to it."""
        path = self.directory / name
        if not self.digests.get(name) or path.is_symlink() or not (path.is_file() or path.is_dir()):
            return False
        return compute_file_digest(path) in self.digests[name]

    def check_replaceable(self, names: Collection[str]) -> None:
        """Raise ForeignFileError if the user created or modified any of the files `names`."""
        foreign_paths = [
            self.directory / name
            for name in names
            if self.exists(name) and not self.is_unmodified(name)
        ]
        if foreign_paths:
            raise ForeignFileError(
                f"{format_truncated_list(foreign_paths)} would be replaced, but sksegment did not "
                "write them as results, or they were modified since. Move them, or choose another "
                "output directory."
            )

    def add_entry(self, entry: ManifestEntry) -> None:
        """Log `entry`, whose files have been committed."""
        self._append_record({"entry": entry})
        self.entries[entry.name] = entry

    def commit_files(self, temporary_paths: Mapping[str, Path]) -> list[str]:
        """Move each temporary file and its sidecar into place. Return the names of the sidecars."""
        if not temporary_paths:
            return []
        self.check_replaceable(temporary_paths)
        sidecars = {
            name + METADATA_SUFFIX: sidecar
            for name, path in temporary_paths.items()
            if (sidecar := Path(f"{path}{METADATA_SUFFIX}")).exists()
        }
        for name in temporary_paths:
            self._detach_sidecars(name)
        paths = {**sidecars, **temporary_paths}
        digests = {name: [compute_file_digest(path)] for name, path in paths.items()}
        self._append_record({"digests": digests})
        self._apply_record({"digests": digests})
        for name, path in paths.items():
            move = _move_directory if path.is_dir() else _move_file
            move(path, self.directory / name)
            self.digests[name] = digests[name]
        return list(sidecars)

    def _detach_sidecars(self, name: str) -> None:
        if self.is_unmodified(name + METADATA_SUFFIX):
            (self.directory / (name + METADATA_SUFFIX)).unlink()
        detach_sidecars(self.directory / name)

    def remove_stale_files(self, keep: Collection[str]) -> None:
        """Delete the unmodified files that are neither in `keep` nor the output of an entry."""
        outputs = {name for entry in self.entries.values() for name in entry.outputs}
        # A sidecar is sorted after its raster, and is deleted only with it.
        for name in sorted(self.digests.keys() - outputs - set(keep)):
            raster_name = name.removesuffix(METADATA_SUFFIX)
            has_raster = raster_name != name and self.exists(raster_name)
            if not has_raster and self.is_unmodified(name):
                self._detach_sidecars(name)
                _delete_result(self.directory / name)
                with suppress(OSError):  # stop at the first directory that is not empty
                    for parent in Path(name).parents[:-1]:
                        (self.directory / parent).rmdir()
            if not self.exists(name):
                del self.digests[name]


def _encode_record(record: dict[str, Any]) -> str:
    def encode_object(value: object) -> object:
        return vars(value) if isinstance(value, ManifestEntry | InputVersion) else str(value)

    return json.dumps(record, default=encode_object) + "\n"


def _create_hidden_path(path: Path) -> Path:
    return path.with_name(f"{TEMPORARY_PREFIX}-{secrets.token_hex(4)}")


def _delete_result(path: Path) -> None:
    """Rename a directory first, since a partly deleted one would look modified by the user."""
    remove_path(path.rename(_create_hidden_path(path)) if path.is_dir() else path)


def _move_directory(source: Path, destination: Path) -> None:
    """Replace `destination`. At any time it is the old directory, absent, or the new one."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    # This copies if `destination` is on another file system.
    source = Path(shutil.move(source, _create_hidden_path(destination)))
    if destination.exists():
        _delete_result(destination)
    source.rename(destination)


def _move_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(destination)
    except OSError as error:
        if error.errno != errno.EXDEV:  # a subdirectory may be on another file system
            raise
        with atomic_path(destination) as temporary_path:
            shutil.copyfile(source, temporary_path)
        source.unlink()
