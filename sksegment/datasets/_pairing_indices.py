"""Pairing by the numbers that two series of file names share, as in t007 and man_seg007."""

import re
from collections.abc import Hashable
from pathlib import Path

from sksegment._utils.messages import format_truncated_list
from sksegment.datasets._pairing_names import (
    InapplicableStrategyError,
    Pairing,
    find_common_directory,
    find_scopes,
    get_stem,
)

type Indices = dict[Path, tuple[int, ...]]

_NUMBER = re.compile(r"[0-9]+")
_SPLIT_NAME = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")


def _parse_numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(text)))


def _parse_series(paths: list[Path]) -> tuple[Indices, set[str]]:
    """Return the numbers of each stem that has any, and the stems with placeholders for them."""
    stems = {path: stem for path in paths if _NUMBER.search(stem := get_stem(path))}
    indices = {path: _parse_numbers(stem) for path, stem in stems.items()}
    return indices, {_NUMBER.sub("#", stem) for stem in stems.values()}


def _drop_constant_numbers(indices: Indices) -> Indices:
    """Reduce ``plate2_t5`` and ``plate2_t6`` to 5 and 6."""
    if len(set(map(len, indices.values()))) > 1:
        return indices
    varying = [i for i, column in enumerate(zip(*indices.values())) if len(set(column)) > 1]
    if not varying:
        return indices
    return {path: tuple(numbers[i] for i in varying) for path, numbers in indices.items()}


def _is_same_series(image_templates: set[str], target_templates: set[str]) -> bool:
    """Return whether the numbers alone identify a file, and both sides are of the same split."""
    if len(image_templates) > 1 or len(target_templates) > 1:
        return False
    splits = {_SPLIT_NAME.search(template) for template in image_templates | target_templates}
    return len({match[1] for match in splits if match}) < 2


def _check_not_shifted(images: Indices, targets: Indices) -> None:
    """Reject series of equal length of which one starts at 0 and the other at 1."""
    series = [{numbers[-1] for numbers in side.values()} for side in (images, targets)]
    for shift in (1, -1):
        if len(series[0]) > 1 and {number + shift for number in series[0]} == series[1]:
            image = min(images, key=lambda path: abs(images[path][-1] - min(series[0]) - 1))
            same, shifted = (
                next((path for path in targets if targets[path][-1] == number), "nothing")
                for number in (images[image][-1], images[image][-1] + shift)
            )
            raise InapplicableStrategyError(
                f'Two pairings are possible: pair_by="index" pairs {image} with {same} and leaves '
                f'files unpaired; pair_by="order" pairs it with {shifted}, as the indices are '
                "offset by 1. Pass one as pair_by."
            )


def _get_keys(
    images: Indices, targets: Indices, always_scoped: bool
) -> dict[Path, tuple[Hashable, ...]]:
    """Add the subdirectory to each index where needed, and then the numbers in its path."""

    def is_unique(keys: dict[Path, tuple[Hashable, ...]]) -> bool:
        return all(len({keys[path] for path in side}) == len(side) for side in (images, targets))

    indices = images | targets
    keys: dict[Path, tuple[Hashable, ...]] = {path: (index,) for path, index in indices.items()}
    if always_scoped or not is_unique(keys):
        scopes = find_scopes(list(images), list(targets))
        keys = {path: (index, scopes[path]) for path, index in indices.items()}
    if not is_unique(keys):  # 01/t000 and 01_GT/SEG/man_seg000
        depth = len(find_common_directory(indices).parts)
        numbers = {path: _parse_numbers("/".join(path.parts[depth:-1])) for path in indices}
        numbered_keys: dict[Path, tuple[Hashable, ...]] = {
            path: (*key, numbers[path]) for path, key in keys.items()
        }
        if {numbered_keys[path] for path in images} & {numbered_keys[path] for path in targets}:
            return numbered_keys
    return keys


def pair_by_index(
    images: list[Path],
    targets: list[Path],
    *,
    strict: bool = False,
    crosses_directories: bool = False,
) -> Pairing:
    """Pair equal numbers. `strict` requires one series on each side.

    It also pairs only within equal subdirectories, unless `crosses_directories` is set.
    """
    image_indices, image_templates = _parse_series(images)
    target_indices, target_templates = _parse_series(targets)
    if not image_indices or not target_indices:
        return Pairing("index", {})
    if strict and not _is_same_series(image_templates, target_templates):
        return Pairing("index", {})
    if set(map(len, image_indices.values())).isdisjoint(map(len, target_indices.values())):
        image_indices = _drop_constant_numbers(image_indices)
        target_indices = _drop_constant_numbers(target_indices)
    keys = _get_keys(
        image_indices, target_indices, always_scoped=strict and not crosses_directories
    )
    target_keys = {keys[path] for path in target_indices}
    image_by_key: dict[Hashable, Path] = {}
    for image in image_indices:
        first = image_by_key.setdefault(keys[image], image)
        if first != image and keys[image] in target_keys:
            raise InapplicableStrategyError(
                f"Several images have the same index: {format_truncated_list([first, image])}."
            )
    pairs = {
        path: image_by_key[keys[path]] for path in target_indices if keys[path] in image_by_key
    }
    if strict and pairs:
        _check_not_shifted(image_indices, target_indices)
    return Pairing("index", pairs)
