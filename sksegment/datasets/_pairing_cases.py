"""Pairing of the files of a case: those in one directory, or those with the user's key."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sksegment._io.listing import get_natural_sort_key
from sksegment._utils.messages import format_truncated_list
from sksegment.datasets._pairing_names import (
    MASK_NAME,
    DirectoryParts,
    InapplicableStrategyError,
    Pairing,
    casefold_name,
    find_common_directory,
    find_scopes,
    get_stem,
)

type KeyFunction = Callable[[Path], Hashable | None]


@dataclass(frozen=True)
class _Case:
    images: list[Path] = field(default_factory=list)
    targets: list[Path] = field(default_factory=list)


def _group_cases[Key](
    images: list[Path], targets: list[Path], keys: Mapping[Path, Key | None]
) -> dict[Key, _Case]:
    """Return the cases that have both an image and a target. The key None belongs to no case."""
    cases: dict[Key, _Case] = defaultdict(_Case)
    for path in images:
        if (key := keys.get(path)) is not None:
            cases[key].images.append(path)
    for path in targets:
        if (key := keys.get(path)) is not None:
            cases[key].targets.append(path)
    return {key: case for key, case in cases.items() if case.images and case.targets}


def _name_bands(images: list[Path]) -> dict[str, Path]:
    """Return `images` by the part of their path that differs, such as "flair", in natural order."""
    if len(images) == 1:
        return {"": images[0]}
    depth = len(find_common_directory(images).parts)
    names = ["/".join(path.parts[depth:-1]).casefold() for path in images]
    if len(set(names)) < len(names):
        words = [re.split(r"[-_. ]", get_stem(path)) for path in images]
        shared_words = set.intersection(*map(set, words))
        names = [
            "_".join(word for word in (directory, *stem) if word and word not in shared_words)
            for directory, stem in zip(names, words)
        ]
    if len(set(names)) < len(names):
        raise InapplicableStrategyError(
            f"The images of one case differ only in their format: {format_truncated_list(images)}."
        )
    return dict(sorted(zip(names, images), key=lambda band: get_natural_sort_key(band[0])))


def _pair_cases(strategy: str, cases: Iterable[_Case]) -> Pairing:
    """Pair the targets of each case with its images, which must be the same bands in all cases."""
    image_by_target: dict[Path, Path] = {}
    channels = {}
    expected: dict[str, Path] = {}
    for case in cases:
        if len(case.images) > 1 and len(case.targets) > 1:
            raise InapplicableStrategyError(
                f"One case has several images ({format_truncated_list(case.images, 2)}) and "
                f"several label files ({format_truncated_list(case.targets, 2)})."
            )
        bands = _name_bands(case.images)
        expected = expected or bands
        if bands.keys() != expected.keys():
            raise InapplicableStrategyError(
                "The images of a case are its bands, but one case has "
                f"{format_truncated_list(list(expected.values()), 8)}, and another has "
                f"{format_truncated_list(list(bands.values()), 8)}. Give all cases the same bands, "
                "or select the images with a glob pattern."
            )
        paths = list(bands.values())
        channels[paths[0]] = paths
        image_by_target |= dict.fromkeys(case.targets, paths[0])
    return Pairing(strategy, image_by_target, channels)


def _iter_ancestors(parts: DirectoryParts) -> Iterable[DirectoryParts]:
    return (parts[:end] for end in range(len(parts) - 1, 0, -1))


def _find_case_directories(images: list[Path], targets: list[Path]) -> dict[DirectoryParts, _Case]:
    """Return the innermost directories that contain both an image and a target."""
    image_parents = {path.parts[:-1] for path in images}
    image_ancestors = {parts for path in images for parts in _iter_ancestors(path.parts)}
    keys = {
        path: next(filter(image_ancestors.__contains__, _iter_ancestors(path.parts)), ())
        for path in targets
    }
    directories = set(keys.values())
    directories -= {parts for directory in directories for parts in _iter_ancestors(directory)}
    for path in images:
        keys[path] = next(filter(directories.__contains__, _iter_ancestors(path.parts)), ())
    cases = _group_cases(images, targets, {p: key for p, key in keys.items() if key in directories})
    subdirectories = {key: case.targets[0].parts[len(key) : -1] for key, case in cases.items()}
    counts = Counter(subdirectories.values())
    # Otherwise, a case without labels would pair with a neighbouring case without an image.
    return {
        key: cases[key]
        for key, parts in subdirectories.items()
        if not parts
        or counts[parts] > 1
        or MASK_NAME.fullmatch(casefold_name(parts[0]))
        or (key in image_parents and len(cases) == 1)
    }


def _is_evident_case(directory: DirectoryParts, case: _Case, images: list[Path]) -> bool:
    """Return whether a lone `case` is one, rather than a data set whose names do not match."""
    other_images = set(images).difference(case.images)
    if len(case.images) > 1:
        name = casefold_name(directory[-1]) if directory else ""
        stems = set(map(get_stem, case.images))
        is_prefixed = all(get_stem(path).startswith(name) for path in case.images + case.targets)
        return is_prefixed or stems <= set(map(get_stem, other_images))
    if other_images:
        return True
    parent = case.images[0].parent
    return parent.parts == directory and all(path.parent != parent for path in case.targets)


def pair_by_directory(images: list[Path], targets: list[Path], *, strict: bool = False) -> Pairing:
    """Pair the files of each case directory. With `strict`, a single case needs more evidence."""
    cases = _find_case_directories(images, targets)
    if len(cases) < 2:  # images/case and labels/case
        scopes = find_scopes(images, targets)
        mirrored = _group_cases(images, targets, {p: key for p, key in scopes.items() if key})
        if not mirrored and len({path.parent for path in images}) > 1:
            mirrored = _group_cases(images, targets, {p: (p.parent.name,) for p in scopes})
        root = find_common_directory(images + targets).parts
        if mirrored and cases.keys() <= {root}:
            cases = mirrored
    if strict and len(cases) == 1 and not _is_evident_case(*next(iter(cases.items())), images):
        cases = {}
    return _pair_cases("directory", cases.values())


def _search_keys(pattern: re.Pattern[str], paths: list[Path]) -> dict[Path, Hashable]:
    """Search the file names, or else the innermost directories in which `pattern` is found."""
    if "/" in pattern.pattern.replace("[^/]", ""):
        levels: Iterable[dict[Path, str]] = [{path: path.as_posix() for path in paths}]
    else:
        levels = (
            {path: path.parts[-level] for path in paths if level <= len(path.parts)}
            for level in range(1, 1 + max(len(path.parts) for path in paths))
        )
    for texts in levels:
        keys: dict[Path, Hashable] = {
            path: tuple(
                int(text) if text.isdecimal() else text for text in match.groups("") if text
            )
            for path, name in texts.items()
            if (match := pattern.search(name))
        }
        if keys:
            return keys
    return {}


def pair_by_key(
    images: list[Path], targets: list[Path], key: str | re.Pattern[str] | KeyFunction
) -> Pairing:
    """Pair the files for which a function's result or a regular expression's groups are equal."""
    if isinstance(key, str | re.Pattern):
        keys = _search_keys(re.compile(key), images) | _search_keys(re.compile(key), targets)
    else:
        keys = {path: key(path) for path in images + targets}
    return _pair_cases("key", _group_cases(images, targets, keys).values())
