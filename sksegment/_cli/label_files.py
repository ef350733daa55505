"""What the files of a directory are, according to the readers and the pairing function."""

import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from sksegment.datasets._pairing import find_common_directory, get_stem, pair_files, pair_samples
from sksegment.datasets._pairing_names import MASK_NAME
from sksegment.datasets._shape_files import SHAPE_SUFFIXES

#: The formats of load_voc and load_yolo, and the JSON and outline files of the other loaders.
ANNOTATION_SUFFIXES = frozenset({".xml", ".txt", *SHAPE_SUFFIXES})


def pair_files_if_any(images: list[Path], labels: list[Path]) -> dict[Path, Path]:
    """Pair files without warnings or errors, which the chosen loader reports."""
    with warnings.catch_warnings(action="ignore"), suppress(ValueError):
        return pair_files(images, labels, "label")
    return {}


def has_own_labels(paths: list[Path]) -> bool:
    """Return whether the image files `paths` are images and their masks, and not classes."""
    if not paths:
        return False
    depth = len(find_common_directory(paths).parts)
    try:
        with warnings.catch_warnings(action="ignore"):
            samples = pair_samples(paths, paths, "mask", target_count="several")
    except ValueError:
        return _has_mask_in_majority_of_cases(paths, depth)  # then the loader reports the error
    groups = [sample.channels + sample.targets for sample in samples]
    # Files in different subdirectories, such as "mask" and "no_mask", may be of two classes.
    cases = [
        group for group in groups if len({path.parent.parts[: depth + 1] for path in group}) == 1
    ]
    return 2 * sum(map(len, cases)) > len(paths)


def _has_mask_in_majority_of_cases(paths: list[Path], depth: int) -> bool:
    """Return whether most subdirectories at `depth` have both a named mask and another file."""
    mask_flags = defaultdict(set)
    for path in paths:
        names = [*map(str.casefold, path.parts[depth + 1 : -1]), get_stem(path)]
        mask_flags[path.parent.parts[: depth + 1]].add(any(map(MASK_NAME.fullmatch, names)))
    return 2 * sum(len(flags) == 2 for flags in mask_flags.values()) > len(mask_flags)
