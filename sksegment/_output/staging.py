"""The lock of an output directory, and temporary names for its result files."""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from sksegment._utils.paths import get_format_suffix, remove_path

_LOCK_NAME = ".sksegment.lock"
TEMPORARY_PREFIX = ".sksegment-tmp"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Wait for other writers. The operating system releases the lock of a killed process."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / _LOCK_NAME)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        warnings.warn(f"Waiting for another prediction into {directory} to finish.", stacklevel=2)
        lock.acquire()
    try:
        yield
    finally:
        # filelock retries if the file that it locked was unlinked. On Windows, unlinking fails.
        with suppress(OSError):
            (directory / _LOCK_NAME).unlink()
        lock.release()


class Staging:
    """Short, hidden file names in an output directory, for the process that holds its lock."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._counter = itertools.count()
        #: The final path of each temporary path.
        self._final_paths: dict[str, Path] = {}

    def create_path(self, name: str) -> Path:
        """Return an unused temporary path for the result with the relative path `name`."""
        stem = f"{TEMPORARY_PREFIX}{next(self._counter)}"
        path = self._directory / (stem + get_format_suffix(name))
        self._final_paths[str(path)] = self._directory / name
        return path

    @contextmanager
    def open(self) -> Iterator[None]:
        """Remove temporary files on entry and exit, and name the final path in an OSError."""
        self._remove_files()
        try:
            yield
        except OSError as error:
            if (path := self._final_paths.get(str(error.filename))) is None:
                raise
            raise OSError(error.errno, error.strerror, str(path)) from error
        finally:
            self._remove_files()

    def _remove_files(self) -> None:
        for path in self._directory.glob(f"{TEMPORARY_PREFIX}*"):
            with suppress(OSError):
                remove_path(path)
