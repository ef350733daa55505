"""The role and the split that the name of a data set's directory declares."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sksegment._cli.paths import list_subdirectories

type Role = Literal["images", "labels"]

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SPLIT_WORDS = {
    "trainval": "trainval",
    "train": "train|training|tr",
    "val": "val|valid|validation|dev|eval",
    "test": "test|testing|ts|holdout",
}
#: Labels come first, because "mask_images" and "label_volumes" are labels.
_ROLE_WORDS: dict[Role, str] = {
    "labels": "masks?|labels?|lbls?|anns?|annos?|annot(ation)?s?|gts?|(ground)?truths?|segs?"
    "|segmentations?|targets?|manual|rois?|geojsons?|xmls?",
    "images": "(jpeg)?images?|imgs?|photos?|pictures?|frames?|inputs?|raw|volumes?|scans?|tiles?"
    "|rgb|originals?",
}
#: Words that may accompany a split, as in "seg_train_set". With any other, "train" is a noun.
_FILLER_WORDS = {"set", "data", "dataset", "split"}
#: More subdirectories are mostly classes or cases, such as "test_tube", "ski_mask" or "scan_12".
_MAX_ROOT_DIRECTORIES = 12
#: SegNet's "trainannot", and "testset".
_JOINED_SPLIT = re.compile(
    rf"(train|val|test)(?=({'|'.join([*_ROLE_WORDS.values(), *_FILLER_WORDS])})\b)"
)


def split_words(name: str) -> list[str]:
    """Return the lower-case words of a name such as "imagesTr", "train2017" or "val_masks"."""
    return _JOINED_SPLIT.sub(r"\1 ", " ".join(_WORD.findall(name)).lower()).split()


def parse_split(name: str) -> str | None:
    """Return "train", "val", "trainval" or "test". The last such word of `name` decides."""
    for word in reversed(split_words(name)):
        for split, pattern in _SPLIT_WORDS.items():
            if re.fullmatch(pattern, word):
                return split
    return None


def parse_role(name: str) -> Role | None:
    if name == "ImageSets":  # Pascal VOC's lists of names
        return None
    for role, pattern in _ROLE_WORDS.items():
        if any(re.fullmatch(pattern, word) for word in split_words(name)):
            return role
    return None


@dataclass(frozen=True)
class NamedDirectory:
    path: Path
    #: What its own name or that of its parent declares.
    role: Role | None
    split: str | None


def _is_split_name(name: str) -> bool:
    return all(word in _FILLER_WORDS or parse_split(word) for word in split_words(name))


def _has_only_known_words(name: str) -> bool:
    return all(parse_role(word) or _is_split_name(word) for word in split_words(name))


def find_split_directories(parent: Path) -> dict[Path, str]:
    """Return the split of each subdirectory that is one. A lone "train" may be a class."""
    children = list_subdirectories(parent)
    splits = {path: split for path in children if (split := parse_split(path.name))}
    if len(children) > _MAX_ROOT_DIRECTORIES:
        splits = {path: split for path, split in splits.items() if _is_split_name(path.name)}
    if len(set(splits.values())) > 1:
        return splits
    is_explicit = all(_is_split_name(path.name) for path in splits)
    has_test_split = "test" in splits.values()
    return splits if is_explicit and (has_test_split or len(splits) == len(children)) else {}


def find_named_directories(root: Path) -> list[NamedDirectory]:
    """Return directories such as "images", "imagesTr", "train/images" and "images/train"."""
    directories = []
    split_directories = find_split_directories(root)
    children = list_subdirectories(root)
    for path in children:
        if len(children) > _MAX_ROOT_DIRECTORIES and not _has_only_known_words(path.name):
            continue
        role, split = parse_role(path.name), parse_split(path.name)
        nested = []
        if role and not split:
            splits = find_split_directories(path)
            nested = [NamedDirectory(child, role, name) for child, name in splits.items()]
        elif split and not role:
            roles = {child: parse_role(child.name) for child in list_subdirectories(path)}
            # Without images, "mask" and "no_mask" are classes.
            if "images" in roles.values():
                nested = [
                    NamedDirectory(child, name, split) for child, name in roles.items() if name
                ]
            elif path not in split_directories and not _is_split_name(path.name):
                continue
        if role or split:
            directories += nested or [NamedDirectory(path, role, split)]
    return directories
