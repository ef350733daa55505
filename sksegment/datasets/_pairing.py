"""The pairing of images or volumes with their mask or annotation files, for every loader."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sksegment._utils.messages import format_truncated_list
from sksegment._utils.params import Constraint, check_param
from sksegment._utils.paths import is_path
from sksegment.datasets._pairing_cases import KeyFunction, pair_by_directory, pair_by_key
from sksegment.datasets._pairing_indices import pair_by_index
from sksegment.datasets._pairing_names import (
    InapplicableStrategyError,
    Pairing,
    TargetCount,
    casefold_name,
    find_byproducts,
    find_common_directory,
    get_stem,
    is_mvtec_mask,
    list_partitions,
    normalize_name,
    pair_by_name,
    reject_duplicates,
)

__all__ = [
    "PAIRING_DOCS",
    "PAIRING_STRATEGIES",
    "PairBy",
    "Sample",
    "casefold_name",
    "check_pair_by",
    "check_single_targets",
    "find_common_directory",
    "get_stem",
    "normalize_name",
    "pair_files",
    "pair_samples",
    "warn_skipped",
    "warn_unpaired",
]

type PairBy = str | re.Pattern[str] | KeyFunction

PAIRING_STRATEGIES = ("auto", "name", "index", "directory", "order")
PAIRING_DOCS = {
    "pair_by": """
        pair_by : str, re.Pattern or callable, default="auto"
            What an image shares with its labels: "name", "index" (the numbers in the name) or
            "directory" (one for each case). "auto" selects among these, and raises if the result
            is ambiguous. "order" pairs a list of images by position. Otherwise, files pair if the
            groups of a regular expression, or the results of a function of their
            :class:`~pathlib.Path`, are equal. See :doc:`/files`.
    """
}
_MERGE_HINT = " To composite the masks of an image, pass merge=True."


@dataclass(frozen=True)
class Sample:
    """The files of one image, in the order of its bands, and those of its labels."""

    channels: list[Path]
    targets: list[Path]
    #: The strategy that paired them.
    strategy: str = "name"

    @property
    def image(self) -> Path:
        return self.channels[0]


def warn_skipped(description: str, locations: Sequence[object]) -> None:
    """Warn that one item was skipped for each element of `locations`."""
    if locations:
        listing = format_truncated_list(list(dict.fromkeys(locations)))
        warnings.warn(f"Skipped {len(locations)} {description}, in {listing}.", stacklevel=3)


def warn_unpaired(names: Sequence[object]) -> None:
    if names:
        listing = format_truncated_list(names, 20)
        warnings.warn(f"Skipped {len(names)} unpaired file(s): {listing}.", stacklevel=4)


def _is_key_function(value: object) -> bool:
    if isinstance(value, str | re.Pattern):
        with suppress(re.error):
            return re.compile(value).groups > 0
    return callable(value)


def check_pair_by(pair_by: object, images: object = None) -> None:
    """Validate a loader's `pair_by`, given its argument `images`."""
    key_function = Constraint("a regular expression with a group, or a function", _is_key_function)
    check_param("pair_by", pair_by, *PAIRING_STRATEGIES, key_function)
    if pair_by == "order" and is_path(images):
        raise ValueError('With pair_by="order", pass images as a list, in the order of masks.')


def _pair_by_order(images: list[Path], targets: list[Path], file_type: str) -> list[Sample]:
    if len(set(images)) != len(images) or len(images) != len(targets):
        raise ValueError(
            f'pair_by="order" requires one {file_type} per image; got {len(set(images))} different '
            f"images and {len(targets)} {file_type}s. Omit the images that have no {file_type}."
        )
    return [Sample([image], [target], "order") for image, target in zip(images, targets)]


def _find_conflict(first: Pairing, second: Pairing) -> Path | None:
    """Return a target that the two pairings give to different images."""
    for target, image in first.image_by_target.items():
        other = second.image_by_target.get(target)
        if other is not None and first.get_channels(image) != second.get_channels(other):
            return target
    return None


def _check_unambiguous(first: Pairing, second: Pairing) -> None:
    if (target := _find_conflict(first, second)) is None:
        return
    alternatives = [
        f'pair_by="{pairing.strategy}" pairs {len(pairing.image_by_target)} file(s), and {target} '
        f"with {format_truncated_list(pairing.get_channels(pairing.image_by_target[target]))}"
        for pairing in (first, second)
    ]
    raise ValueError(f"Two pairings are possible: {'; '.join(alternatives)}. Pass one as pair_by.")


def _list_unpaired_images(images: Iterable[Path], pairing: Pairing) -> list[Path]:
    """Return the first file of each image that has no target."""
    excluded = set(pairing.image_by_target.values())
    excluded.update(path for paths in pairing.channels.values() for path in paths[1:])
    return [image for image in images if image not in excluded]


class _StrategySelector:
    """Applies strategies, and records why those that do not apply fail."""

    def __init__(self, target_count: TargetCount, optional: bool, joins_channels: bool) -> None:
        # If targets are optional, a lone image may be unrelated to a lone annotation file.
        self.pairs_single_files = not optional or target_count == "several"
        self.target_count = target_count
        self.joins_channels = joins_channels
        self.failures: dict[str, None] = {}

    def _apply(self, strategy: Callable[[], Pairing]) -> Pairing | None:
        try:
            pairing = strategy()
        except InapplicableStrategyError as error:
            self.failures[str(error)] = None
            return None
        if not self.joins_channels and any(len(paths) > 1 for paths in pairing.channels.values()):
            return None
        return pairing if pairing.image_by_target else None

    def match_names(self, images: list[Path], targets: list[Path]) -> Pairing | None:
        return self._apply(
            partial(
                pair_by_name,
                images,
                targets,
                self.target_count,
                self.pairs_single_files,
                self.joins_channels,
            )
        )

    def complete_by_index(self, images: list[Path], targets: list[Path], names: Pairing) -> Pairing:
        """Extend a pairing by name to the numbers that differ only in their zero padding."""
        if len(names.image_by_target) == len(targets) or not _list_unpaired_images(images, names):
            return names
        indices = self._apply(partial(pair_by_index, images, targets, strict=True))
        is_superset = indices and names.image_by_target.items() < indices.image_by_target.items()
        return indices if indices and is_superset and not _find_conflict(names, indices) else names

    def match_layout(self, images: list[Path], targets: list[Path]) -> Pairing | None:
        """Pair by index or by case directory. Raise ValueError if the two disagree."""
        indices = self._apply(partial(pair_by_index, images, targets, strict=True))
        cases = self._apply(partial(pair_by_directory, images, targets, strict=True))
        if cases is None:
            return indices
        unscoped = partial(pair_by_index, images, targets, strict=True, crosses_directories=True)
        if alternative := indices or self._apply(unscoped):
            _check_unambiguous(alternative, cases)
        if indices and len(indices.image_by_target) > len(cases.image_by_target):
            return indices
        return cases

    def select(
        self, partitions: list[tuple[list[Path], list[Path]]], pair_by: PairBy
    ) -> tuple[list[Path], list[Path], Pairing | None]:
        """Return the images and the targets of one of `partitions`, and their pairing."""
        if pair_by in ("auto", "name"):
            for images, targets in partitions:
                if names := self.match_names(images, targets):
                    if pair_by == "auto":
                        names = self.complete_by_index(images, targets, names)
                    return images, targets, names
        images, targets = partitions[-1]
        if pair_by == "name":
            pairing = None
        elif pair_by == "auto":
            pairing = self.match_layout(images, targets)
        elif pair_by == "index":
            pairing = self._apply(partial(pair_by_index, images, targets))
        elif pair_by == "directory":
            pairing = self._apply(partial(pair_by_directory, images, targets))
        else:
            pairing = self._apply(partial(pair_by_key, images, targets, pair_by))
        return images, targets, pairing


def _describe_failure(
    images: list[Path], targets: list[Path], file_type: str, pair_by: PairBy
) -> str:
    shared = {"auto": "name", "name": "name", "index": "index", "directory": "case directory"}
    key = shared.get(pair_by) if isinstance(pair_by, str) else None
    return (
        f"No image ({format_truncated_list(images, 2)}) has the same "
        f"{key or f'key under pair_by={pair_by!r}'} as any {file_type} "
        f"({format_truncated_list(targets, 2)}). Use matching names, such as 1.jpg with 1.png or "
        "1_mask.png, or one directory for each case, or pass a regular expression for the shared "
        "part of the names as pair_by."
    )


def check_single_targets(samples: Iterable[Sample], *, is_mergeable: bool = False) -> None:
    """Raise ValueError if a sample has several targets."""
    for sample in samples:
        if len(sample.targets) > 1:
            reject_duplicates([sample.image, *sample.targets], _MERGE_HINT if is_mergeable else "")


def pair_samples(
    images: list[Path],
    targets: list[Path],
    file_type: str,
    *,
    pair_by: PairBy = "auto",
    target_count: TargetCount = "one",
    optional: bool = False,
    keep_defect_free: bool = False,
    joins_channels: bool = True,
) -> list[Sample]:
    """Return the samples in the order of `images`, without reading any file.

    One warning counts the skipped files, apart from the images if targets are `optional`.
    A sample may have several targets even if `target_count` expects one: see
    `check_single_targets`. With `keep_defect_free`, MVTec's "good" images are samples with none.
    Without `joins_channels`, each image is one file.
    """
    check_pair_by(pair_by)
    if pair_by == "order":
        return _pair_by_order(images, targets, file_type)
    byproducts = dict.fromkeys(find_byproducts(images, targets) if isinstance(pair_by, str) else ())
    images = [path for path in images if path not in byproducts]
    targets = [path for path in targets if path not in byproducts]
    selector = _StrategySelector(target_count, optional, joins_channels)
    pairing = None
    if images and targets and all(map(all, partitions := list_partitions(images, targets))):
        images, targets, pairing = selector.select(partitions, pair_by)
    if pairing is None:
        failure = _describe_failure(images, targets, file_type, pair_by)
        raise ValueError(" ".join([*selector.failures, failure]))
    groups = defaultdict(list)
    for target in targets:
        if target in pairing.image_by_target:
            groups[pairing.image_by_target[target]].append(target)
    unpaired = _list_unpaired_images(images, pairing)
    if keep_defect_free and all(
        is_mvtec_mask(path) and path.parent.name != "good" for path in targets
    ):
        groups.update({image: [] for image in unpaired if image.parent.name == "good"})
    unpaired = [] if optional else [image for image in unpaired if image not in groups]
    unpaired += [path for path in targets if path not in pairing.image_by_target]
    samples = [
        Sample(pairing.get_channels(image), groups[image], pairing.strategy)
        for image in dict.fromkeys(images)
        if image in groups
    ]
    if target_count != "several" and pairing.strategy != "directory":  # those may be class files
        check_single_targets(samples, is_mergeable=target_count == "mergeable")
    warn_unpaired([*unpaired, *byproducts])
    return samples


def pair_files(
    images: list[Path],
    targets: list[Path],
    file_type: str,
    optional: bool = False,
    pair_by: PairBy = "auto",
) -> dict[Path, Path]:
    """Return the single target file of each image. `optional` permits images without a target."""
    samples = pair_samples(
        images, targets, file_type, pair_by=pair_by, optional=optional, joins_channels=False
    )
    check_single_targets(samples)
    return {sample.image: sample.targets[0] for sample in samples}
