"""The paths on a command line."""

import os
import shlex
from pathlib import Path

from sksegment._io.files import IMAGE_SUFFIXES, read_header
from sksegment._io.georeferencing import find_georeference
from sksegment._io.listing import is_system_file
from sksegment._io.volumes.formats import is_volume_store
from sksegment._utils.types import FilesLike


def unwrap_single_path(paths: list[str]) -> FilesLike:
    """Return the one directory or pattern, or the list into which the shell expanded one."""
    return paths[0] if len(paths) == 1 else paths


def is_georeferenced(path: Path) -> bool:
    return (
        path.suffix.lower() in IMAGE_SUFFIXES
        and find_georeference(path, read_header(path)) is not None
    )


def is_other_format(source: FilesLike) -> bool:
    """Return whether `source` starts with a file that only GDAL may read, such as a VRT."""
    first = source if isinstance(source, str | os.PathLike) else next(iter(source))
    path = Path(first).expanduser()
    return path.is_file() and path.suffix.lower() not in IMAGE_SUFFIXES


def format_command(*paths: Path) -> str:
    return f"sksegment train {shlex.join(map(str, paths))} -o MODEL"


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories that are neither hidden nor a single volume."""
    paths = (path for path in directory.glob("*/") if not is_system_file(path.name))
    return sorted(path for path in paths if not is_volume_store(path))
