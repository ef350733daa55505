"""The conventions by which file names distinguish images from their targets, and pair them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, NoReturn

from sksegment._io.channels import find_channel_files, group_channels
from sksegment._io.files import IMAGE_SUFFIXES
from sksegment._utils.messages import format_truncated_list

type DirectoryParts = tuple[str, ...]
#: How many targets an image may have. "mergeable" is one, in a loader with the parameter `merge`.
type TargetCount = Literal["one", "mergeable", "several"]

_IMAGE_TOKENS = "image|img|leftimg8bit|sat|rgb|raw|input|training|test|orig|original"
_UNAMBIGUOUS_MASK_TOKENS = (
    "mask|masks|label|labels|lbl|gt|groundtruth|seg|segmentation|annot|annotation|ann|truth"
)
_MASK_TOKENS = (
    f"{_UNAMBIGUOUS_MASK_TOKENS}|l|p|m|cp_masks|gtfine_labelids|labelids|manual1|1stho|target|pred"
)
_SEPARATOR = r"[-_. ]"
#: What an additional mask appends to its image's stem, such as "_mask_1" or "_lesion_mask".
_MASK_SUFFIX = re.compile(rf".*{_SEPARATOR}(?:{_UNAMBIGUOUS_MASK_TOKENS})\d*(?:{_SEPARATOR}.*)?")
_NUMBER_OR_MASK_SUFFIX = re.compile(rf"{_SEPARATOR}\(?\d+\)?|{_MASK_SUFFIX.pattern}")
_ANY_SUFFIX = re.compile(".+")
#: The suffix of a mask visualization, which annotation tools save next to the mask.
_PREVIEW_SUFFIX = re.compile(rf".*{_SEPARATOR}(?:vis|viz|colou?r|overlay|preview)")
#: The whole name of a mask, or of a directory of masks.
MASK_NAME = re.compile(
    rf"(?:{_UNAMBIGUOUS_MASK_TOKENS}|ground{_SEPARATOR}truth)s?(?:tr|ts)?|\d+_gt"
)
_NEGATED_NAME = re.compile(rf"(?:no|non|not|without){_SEPARATOR}?(.+)")
_CELLPOSE_MASK = re.compile(r"(.+?)(?:_cp)?_masks")
_CELLPOSE_BYPRODUCT = re.compile(r"(.+?)(?:_cp)?_(?:outlines|output|flows|dp)(?:_cp)?")
_PREFIX_TEMPLATE = rf"^(?:%s)(?:{_SEPARATOR}|(?=\d))"
_SUFFIX_TEMPLATE = rf"(?:{_SEPARATOR}|(?<=\d))(?:%s)$"


@dataclass(frozen=True)
class Pairing:
    """The result of one strategy."""

    strategy: str
    image_by_target: dict[Path, Path]
    #: The files of each image that has one file per band, by its first file.
    channels: dict[Path, list[Path]] = field(default_factory=dict)

    def get_channels(self, image: Path) -> list[Path]:
        return self.channels.get(image) or [image]


class InapplicableStrategyError(ValueError):
    """The files do not follow a strategy's convention, but may follow another's."""


def _make_stripper(pattern: str) -> Callable[[str], str]:
    return partial(re.compile(pattern).sub, "", count=1)


_strip_mask_prefix = _make_stripper(_PREFIX_TEMPLATE % _MASK_TOKENS)
#: Functions from a stem to its lookup key, in order of priority.
_MASK_KEYS = (
    str,
    _make_stripper(_SUFFIX_TEMPLATE % _MASK_TOKENS),
    _strip_mask_prefix,
    _make_stripper(r"^label_\d+_"),  # newer MATLAB versions append the image's stem to Label_N
)
_IMAGE_KEYS = (
    str,
    _make_stripper(_SUFFIX_TEMPLATE % _IMAGE_TOKENS),
    _make_stripper(_PREFIX_TEMPLATE % _IMAGE_TOKENS),
)
#: nnU-Net's first channel stands for its case.
_CASE_KEYS = (*_IMAGE_KEYS, _make_stripper("_0000$"))


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def casefold_name(name: str) -> str:
    return normalize_name(name).casefold()


def get_stem(path: Path) -> str:
    """Return the casefolded name of a directory, or of a file without extensions (``.ome.tif``)."""
    is_directory = path.suffix.lower() not in IMAGE_SUFFIXES and path.is_dir()
    name = casefold_name(path.name if is_directory else path.stem)
    return re.sub(r"(\.(png|jpe?g|tiff?|bmp|ome|nii|zarr))+$", "", name).strip()


def find_common_directory(paths: Iterable[Path]) -> Path:
    return Path(os.path.commonpath({path.parent for path in paths}))


def _find_subdirectories(paths: list[Path]) -> dict[Path, DirectoryParts]:
    depth = len(find_common_directory(paths).parts)
    return {path: tuple(map(casefold_name, path.parts[depth:-1])) for path in paths}


def _drop_common_parts(directories: dict[Path, DirectoryParts]) -> dict[Path, DirectoryParts]:
    """Reduce ``a/images`` and ``b/images`` to ``a`` and ``b``."""
    common_parts = set.intersection(*map(set, set(directories.values())))
    return {
        path: tuple(part for part in parts if part not in common_parts)
        for path, parts in directories.items()
    }


def is_mvtec_mask(path: Path) -> bool:
    return path.parent.parent.name == "ground_truth"


def find_scopes(images: list[Path], targets: list[Path]) -> dict[Path, DirectoryParts]:
    """Return the subdirectory within which each file is paired; () if the two trees share none."""
    scopes: dict[Path, DirectoryParts]
    if all(map(is_mvtec_mask, targets)):  # category/test/defect and category/ground_truth/defect
        scopes = {path: (*path.parts[:-3], path.parent.name) for path in images + targets}
        if {scopes[path] for path in targets} <= {scopes[path] for path in images}:
            return scopes
    trees = [_find_subdirectories(images), _find_subdirectories(targets)]
    for image_tree, target_tree in (trees, map(_drop_common_parts, trees)):
        if set(image_tree.values()) & set(target_tree.values()) - {()}:
            return image_tree | target_tree
    if len({path.name for path in images}) < len(images):
        scopes = {path: (casefold_name(path.parent.name),) for path in images + targets}
        if {scopes[path] for path in targets} <= {scopes[path] for path in images}:
            return scopes
    return dict.fromkeys(images + targets, ())


def find_byproducts(images: list[Path], targets: list[Path]) -> list[Path]:
    """Return the outlines, flows and figures that Cellpose saves beside a label image."""
    matches = (_CELLPOSE_MASK.fullmatch(casefold_name(path.stem)) for path in targets)
    image_stems = {match[1] for match in matches if match}
    if not image_stems:
        return []
    return [
        path
        for path in dict.fromkeys(images + targets)
        if (match := _CELLPOSE_BYPRODUCT.fullmatch(casefold_name(path.stem)))
        and match[1] in image_stems
        and match[0] not in image_stems
    ]


def _detect_masks(paths: list[Path]) -> set[Path]:
    """Return the masks among `paths`, which also contain their images."""
    stems = {path: get_stem(path) for path in paths}
    jpeg_stems = {stems[path] for path in paths if path.suffix.lower() in (".jpg", ".jpeg")}
    png_masks = {p for p in paths if p.suffix.lower() == ".png" and stems[p] in jpeg_stems}
    base_stems = {path: {key(stem) for key in _MASK_KEYS} - {stem} for path, stem in stems.items()}
    # "eye_L" has a mask suffix, but is an image if "eye_L_mask" exists.
    image_stems = {stems[path] for path in png_masks}.union(*base_stems.values())
    masks = {
        path
        for path, stem in stems.items()
        if (base_stems[path] or _MASK_SUFFIX.fullmatch(stem)) and stem not in image_stems
    }
    return masks | png_masks if 2 * len(png_masks) > len(masks) else masks


def _detect_masks_by_layout(paths: list[Path]) -> set[Path]:
    """Return the `paths` such as ``a/segmentation.nii`` and ``a/masks/b.png``."""
    subdirectories = _find_subdirectories(paths)
    names = {name for directories in subdirectories.values() for name in directories}
    # Beside "no_mask", the directory "mask" holds the images of a class.
    class_names = {match[1] for name in names if (match := _NEGATED_NAME.fullmatch(name))}
    mask_names = set(filter(MASK_NAME.fullmatch, names - class_names))
    return {
        path
        for path, directories in subdirectories.items()
        if mask_names.intersection(directories) or MASK_NAME.fullmatch(get_stem(path))
    }


def list_partitions(images: list[Path], masks: list[Path]) -> list[tuple[list[Path], list[Path]]]:
    """Return the ways to assign the files that are in both lists: by name, then also by layout."""
    mask_set, image_set = set(masks), set(images)
    if mask_set != image_set:
        mask_sets = [mask_set if mask_set < image_set else mask_set - image_set]
    else:
        by_name = _detect_masks(masks)
        by_layout = by_name | _detect_masks_by_layout(masks)
        mask_sets = [by_name] if by_name == by_layout else [by_name, by_layout]
        mask_sets = [paths for paths in mask_sets if 0 < len(paths) < len(image_set)]
    if not mask_sets:
        raise ValueError(
            f"Cannot distinguish images from masks in {images[0].parent}. Pass a glob pattern "
            "for each."
        )
    return [
        ([path for path in images if path not in paths], [path for path in masks if path in paths])
        for paths in mask_sets
    ]


def reject_duplicates(paths: list[Path], hint: str = "") -> NoReturn:
    raise ValueError(
        f"Cannot pair files that share a name: {format_truncated_list(paths)}. Remove the "
        f"duplicates, or select files with a glob pattern.{hint}"
    )


class _FileMatcher:
    """Assigns each target file to an image, by one naming convention per `match_*` method."""

    def __init__(
        self,
        images: list[Path],
        targets: list[Path],
        image_keys: Iterable[Callable[[str], str]] = _CASE_KEYS,
    ) -> None:
        self.images, self.targets = images, targets
        self.image_by_target: dict[Path, Path] = {}
        self.stems = {path: get_stem(path) for path in self.images + self.targets}
        self.indexes: list[dict[tuple[DirectoryParts, str], list[Path]]] = []
        self.scopes = find_scopes(self.images, self.targets)
        for key in image_keys:
            index = defaultdict(list)
            for image in self.images:
                index[self.scopes[image], key(self.stems[image])].append(image)
            self.indexes.append(index)

    @property
    def unassigned_targets(self) -> list[Path]:
        return [path for path in self.targets if path not in self.image_by_target]

    def _find_image(self, target: Path, stems: list[str]) -> Path | None:
        for index in self.indexes:
            for stem in stems:
                if matches := index.get((self.scopes[target], stem)):
                    if len(matches) > 1:
                        reject_duplicates([*matches, target])
                    return matches[0]
        return None

    def match_stems(self) -> None:
        for target in self.targets:
            if image := self._find_image(target, [key(self.stems[target]) for key in _MASK_KEYS]):
                self.image_by_target[target] = image

    def _iter_prefix_matches(self) -> Iterator[tuple[Path, Path, str]]:
        """Yield (target, image, suffix) where the target's stem is the image's plus `suffix`."""
        for target in self.unassigned_targets:
            stem = self.stems[target]
            for separator in reversed(list(re.finditer(_SEPARATOR, stem))):
                prefix = stem[: separator.start()]
                if image := self._find_image(target, [prefix, _strip_mask_prefix(prefix)]):
                    yield target, image, stem.removeprefix(prefix)
                    break

    def match_suffixes(self, pattern: re.Pattern[str]) -> None:
        matches = list(self._iter_prefix_matches())
        # A suffix that all targets share is the data set's own mask suffix.
        is_uniform = not self.image_by_target and len({suffix for _, _, suffix in matches}) == 1
        for target, image, suffix in matches:
            if is_uniform or (pattern.fullmatch(suffix) and not _PREVIEW_SUFFIX.fullmatch(suffix)):
                self.image_by_target[target] = image

    def match_directories(self) -> None:
        """Assign to each image the targets in a directory that is named after it."""
        images_by_stem = defaultdict(list)
        for image in self.images:
            images_by_stem[self.stems[image]].append(image)
        for target in self.unassigned_targets:
            for directory in target.parents[:2]:
                matches = images_by_stem.get(casefold_name(directory.name), [])
                if len(matches) == 1:
                    self.image_by_target.setdefault(target, matches[0])

    def match_single_pair(self) -> None:
        if len(self.images) == len(self.targets) == 1:
            self.image_by_target[self.targets[0]] = self.images[0]


def _find_channel_groups(images: list[Path], targets: list[Path]) -> dict[Path, list[Path]]:
    """Return the channel files of each image, by its first file.

    Files such as a_0000 and a_0001 are channels, unless one of them has a target of its own.
    """
    if len(find_channel_files(images)) > 1:
        matcher = _FileMatcher(images, targets, _IMAGE_KEYS)
        matcher.match_directories()
        matcher.match_stems()
        matcher.match_suffixes(_ANY_SUFFIX)
        if not matcher.image_by_target:
            try:
                return group_channels(images)
            except ValueError as error:  # the numbers may be the indices of frames
                raise InapplicableStrategyError(str(error)) from error
    return {image: [image] for image in images}


def pair_by_name(
    images: list[Path],
    targets: list[Path],
    target_count: TargetCount,
    pairs_single_files: bool,
    joins_channels: bool,
) -> Pairing:
    """Pair equal stems. `target_count` decides which suffixes a target may add to its image's."""
    channels = _find_channel_groups(images, targets) if joins_channels else {}
    matcher = _FileMatcher(list(channels) or images, targets)
    if target_count == "several":
        matcher.match_directories()
    matcher.match_stems()
    suffixes = {"one": _MASK_SUFFIX, "mergeable": _NUMBER_OR_MASK_SUFFIX, "several": _ANY_SUFFIX}
    matcher.match_suffixes(suffixes[target_count])
    if pairs_single_files:
        matcher.match_single_pair()
    return Pairing("name", matcher.image_by_target, channels)
