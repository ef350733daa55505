"""List the files of a directory, a glob pattern or a list of paths."""

import glob
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from sksegment._io.exact_formats import CELLPOSE_PICKLE_CAUSE
from sksegment._io.files import IMAGE_SUFFIXES, get_unsupported_reason, read_header
from sksegment._io.store_paths import is_store, split_store_pattern
from sksegment._io.volumes.formats import is_volume_store
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.paths import PathLike, is_path
from sksegment._utils.types import FilesLike


def get_natural_sort_key(path: PathLike) -> list[str | tuple[int, str]]:
    """Return a sort key that orders 2 before 10."""
    parts = re.split(r"([0-9]+)", os.fspath(path))
    # re.split puts the digit groups at the odd indices.
    return [(int(part), part) if index % 2 else part for index, part in enumerate(parts)]


def is_system_file(name: str) -> bool:
    """Return whether `name` is hidden, or a metadata directory of macOS or a Synology drive."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def list_files(source: FilesLike, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """Return the files under a directory or matching a pattern, in natural order.

    A list keeps its order. If `suffixes` includes the image formats, a warning counts the
    unsupported image files, and an image that spans several OME files is listed once.
    """
    from sksegment._io.volumes.ome import drop_repeated_images

    candidates = list_candidates(source)
    matched_paths = [path for path in candidates if path.suffix.lower() in suffixes]
    skipped_summary = ""
    if IMAGE_SUFFIXES.issubset(suffixes):
        causes = {path: get_unsupported_reason(path) for path in candidates}
        if is_path(source) and Path(source).expanduser().is_dir():
            causes |= _find_auxiliary_arrays(matched_paths)
        matched_paths = [path for path in matched_paths if causes[path] is None]
        matched_paths = drop_repeated_images(matched_paths)
        skipped_summary = _format_skipped_files(causes)
    if not matched_paths:
        location = source if is_path(source) else "the list"
        file_type = "image" if IMAGE_SUFFIXES.issubset(suffixes) else ", ".join(sorted(suffixes))
        message = f"Found no {file_type} file in {location}. {skipped_summary}"
        raise FileNotFoundError(message.strip())
    if skipped_summary:
        warnings.warn(skipped_summary, stacklevel=3)
    return matched_paths


def list_candidates(source: FilesLike) -> list[Path]:
    """Return the files and volume stores in `source`, whatever their suffixes."""
    if not isinstance(source, str | os.PathLike):
        paths = [Path(path).expanduser().absolute() for path in source]
        return [path for path in paths if not is_system_file(path.name)]
    root = Path(source).expanduser().absolute()
    if root.is_dir() and not is_volume_store(root):
        return sorted(_walk_directory(root), key=get_natural_sort_key)
    if root.exists():
        return [root]
    store_pattern, member = split_store_pattern(os.fspath(root))
    stores = [Path(store_pattern)] if Path(store_pattern).exists() else _match_glob(store_pattern)
    matches = [store / member for store in stores if is_store(store)] if member else stores
    if member and not matches:  # a plain directory may have the suffix of a store
        matches = _match_glob(os.fspath(root))
    return sorted(
        (path for path in matches if "__MACOSX" not in path.parts), key=get_natural_sort_key
    )


def _match_glob(pattern: str) -> list[Path]:
    return list(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207


def _walk_directory(root: Path) -> list[Path]:
    matched_paths: list[Path] = []
    visited = set()  # symbolic links may form a cycle
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(directory))
        subdirectories[:] = [
            child
            for child in subdirectories
            if not is_system_file(child) and os.path.realpath(Path(directory, child)) not in visited
        ]
        stores = {child for child in subdirectories if is_volume_store(Path(directory, child))}
        subdirectories[:] = [child for child in subdirectories if child not in stores]
        names += stores
        matched_paths += [Path(directory, name) for name in names if not is_system_file(name)]
    return matched_paths


def _find_auxiliary_arrays(paths: list[Path]) -> dict[Path, str]:
    """Return the .npy files among image files that are caches or tables, each with its cause."""
    arrays = [path for path in paths if path.suffix.lower() == ".npy"]
    if not arrays or len(arrays) == len(paths):
        return {}
    image_stems = {path.with_suffix("") for path in set(paths).difference(arrays)}
    causes = {}
    for path in arrays:
        if path.with_suffix("") in image_stems:
            causes[path] = "an image has the same name. To read these, pass the pattern '*.npy'"
            continue
        try:
            read_header(path)
        except ValueError:
            causes[path] = "it is not the array of one image"
            if path.name.endswith("_seg.npy"):
                causes[path] = CELLPOSE_PICKLE_CAUSE
    return causes


def _format_skipped_files(causes: dict[Path, str | None]) -> str:
    by_cause = defaultdict(list)
    for path, cause in causes.items():
        if cause is not None:
            by_cause[cause].append(path)
    return " ".join(
        f"Skipped {len(paths)} file(s) ({format_truncated_list(paths, 3)}): {cause}."
        for cause, paths in by_cause.items()
    )
