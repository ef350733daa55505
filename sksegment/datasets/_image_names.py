"""Resolution of the image names in annotation files, which may come from another machine."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path, PurePath, PureWindowsPath

from sksegment._utils.messages import format_truncated_list
from sksegment.datasets._pairing import casefold_name, find_common_directory, get_stem

#: The casefolded components of a path, starting with the file name.
type ReversedParts = tuple[str, ...]


def _reverse_parts(path: PurePath) -> ReversedParts:
    return tuple(casefold_name(part) for part in reversed(path.parts) if part != "..")


def _collect_directory_suffixes(paths: Iterable[ReversedParts]) -> set[ReversedParts]:
    return {parts[1:end] for parts in paths for end in range(2, len(parts) + 1)}


class _ImageIndex:
    def __init__(self, names: list[ReversedParts], files: Sequence[Path], match_stem: bool) -> None:
        self.parts = {path: _reverse_parts(path) for path in files}
        self.root_depth = len(find_common_directory(files).parts)
        self.declared_directories = _collect_directory_suffixes(names)
        self.actual_directories = _collect_directory_suffixes(self.parts.values())
        self.by_name: dict[str, list[Path]] = defaultdict(list)
        self.by_stem: dict[str, list[Path]] = defaultdict(list)
        self.by_suffix: dict[ReversedParts, list[Path]] = defaultdict(list)
        lengths = {len(name) for name in names}
        for path, parts in self.parts.items():
            for suffix in {parts[:length] for length in lengths}:
                self.by_suffix[suffix].append(path)
            self.by_name[parts[0]].append(path)
            self.by_stem[get_stem(path)].append(path)
        # Extensions are ignored only if no name matches, as after a bulk format conversion.
        self.match_stem = match_stem and not any(name[0] in self.by_name for name in names)

    def _count_common_directories(self, name: ReversedParts, path: Path) -> int:
        """Count the matching innermost directories; -1 if `name` refers to another directory."""
        parts = self.parts[path]
        count = sum(takewhile(bool, map(operator.eq, name[1:], parts[1:])))
        if count + 1 in (len(name), len(parts)):
            return count
        # Diverging paths indicate a moved data set only if neither directory is on the other side.
        end = count + 2
        if name[1:end] in self.actual_directories or parts[1:end] in self.declared_directories:
            return -1
        return count

    def find_candidates(self, name: ReversedParts) -> list[Path]:
        if name in self.by_suffix:  # avoids a scan of every directory's file with this name
            return self.by_suffix[name]
        matches = self.by_name.get(name[0]) or self.by_stem.get(name[0], [])
        if not matches and self.match_stem:
            matches = self.by_stem.get(get_stem(Path(name[0])), [])
        counts = [self._count_common_directories(name, path) for path in matches]
        best_count = max([0, *counts])
        return [path for path, count in zip(matches, counts) if count == best_count]

    def is_nested(self, name: ReversedParts, path: Path) -> bool:
        """Return whether `path` is in a subdirectory of the data set that `name` omits."""
        return len(path.parent.parts) - self._count_common_directories(name, path) > self.root_depth


def resolve_image_names(
    names: Sequence[str], files: Sequence[Path], *, match_stem: bool = True
) -> list[Path | None]:
    """Return the element of `files` that each name refers to, or None if it is missing.

    The whole data set may have been moved or, with `match_stem`, converted to another format.
    """
    name_parts = [_reverse_parts(PureWindowsPath(name.strip())) or ("",) for name in names]
    index = _ImageIndex(name_parts, files, match_stem)
    candidates = [index.find_candidates(name) for name in name_parts]
    direct_candidates = [
        [path for path in matches if not index.is_nested(name, path)]
        for name, matches in zip(name_parts, candidates)
    ]
    if any(direct_candidates):  # the names are relative to the root, so nested files are unrelated
        candidates = direct_candidates
    for name, matches in zip(names, candidates):
        if len(matches) > 1:
            raise ValueError(
                f"the name {name!r} matches several images: {format_truncated_list(matches)}. "
                "Restrict `images` to the intended directory or files."
            )
    return [matches[0] if matches else None for matches in candidates]
