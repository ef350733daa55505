"""Path types and atomic file writes."""

import itertools
import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeGuard

PathLike = str | os.PathLike[str]

#: No write takes this long, so another host's temporary file of this age is stale.
_STALE_AGE_SECONDS = 24 * 3600
#: A directory with more entries is searched for stale files once a process, not at every write.
_MAX_RESCANNED_ENTRIES = 256
_TEMPORARY_NAME = re.compile(r"\.(?P<host_id>[0-9a-f]{6})-(?P<pid>[0-9a-f]{1,7})-[0-9a-f]+\.tmp")
_FORMAT_SUFFIX = re.compile(r"(\.[A-Za-z0-9]{1,4}){0,2}$")

_large_directories: set[Path] = set()
#: The random start separates containers that have the same host name and process id.
_write_counter = itertools.count(secrets.randbits(16))


def is_path(value: object) -> TypeGuard[PathLike]:
    return isinstance(value, str | os.PathLike)


def get_format_suffix(name: str) -> str:
    """Return the suffixes from which libraries infer a format, such as .png or .nii.gz."""
    match = _FORMAT_SUFFIX.search(name)
    assert match is not None
    return match[0]


def sync_file(path: Path) -> None:
    """Write the content of `path` to disk, so that renaming it is safe against a power failure."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def list_directory_files(directory: Path) -> list[Path]:
    """Return all files below `directory` in sorted order, except the view settings of Finder."""
    walk = directory.walk(on_error=_raise_error, follow_symlinks=True)
    return sorted(root / name for root, _, names in walk for name in names if name != ".DS_Store")


def _raise_error(error: OSError) -> None:
    raise error


def remove_path(path: Path) -> None:
    """Delete a file, a symbolic link, or a directory with its content."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


@contextmanager
def name_write_errors(path: Path, temporary_path: Path | None = None) -> Iterator[None]:
    """Make an OSError name `path` if it names `temporary_path` or no file."""
    try:
        yield
    except OSError as error:
        is_other_file = error.filename is not None and str(error.filename) != str(temporary_path)
        if error.errno is None or is_other_file:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path with the same directory and suffix, which replaces `path` on success.

    The file inherits the permissions of that directory, and its name is short because Windows
    limits paths to 260 characters. Temporary files that killed processes left there are removed.
    """
    path = Path(path).expanduser()
    stem = f".{_get_host_id()}-{os.getpid():x}-{next(_write_counter):x}.tmp"
    temporary_path = path.with_name(stem + get_format_suffix(path.name))
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # a directory may be writable but not readable
        _remove_stale_files(path.parent.absolute())
    try:
        with name_write_errors(path, temporary_path):
            yield temporary_path
            sync_file(temporary_path)
            temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _remove_stale_files(directory: Path) -> None:
    if directory in _large_directories:
        return
    names = os.listdir(directory)  # noqa: PTH208
    if len(names) > _MAX_RESCANNED_ENTRIES:
        _large_directories.add(directory)
    for name in names:
        if match := _TEMPORARY_NAME.match(name):
            with suppress(OSError):  # it is another user's, or was renamed since the listing
                if _is_stale(directory / name, match["host_id"], int(match["pid"], 16)):
                    (directory / name).unlink()


def _get_host_id() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()) >> 8:06x}"


def _is_stale(path: Path, host_id: str, pid: int) -> bool:
    # Outside POSIX, signal 0 terminates the process instead of testing that it exists.
    if host_id != _get_host_id() or os.name != "posix":
        return time.time() - path.stat().st_mtime > _STALE_AGE_SECONDS
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
