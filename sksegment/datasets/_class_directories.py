"""Loader for classification data sets with one directory per class."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from sksegment._io.listing import get_natural_sort_key, list_files
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.params import fill_docstring
from sksegment._utils.paths import PathLike
from sksegment.datasets._bunch import DOCS, make_dataset
from sksegment.datasets._pairing import normalize_name

_SPLIT_NAME = re.compile(
    r"(?:\w+[-_ ])?(?:train|training|val|valid|validation|dev|test|testing)"
    r"(?:[-_ ]?(?:set|data|\d+))?",
    re.IGNORECASE,
)


def _check_not_splits(root: Path, path_parts: list[tuple[str, ...]]) -> None:
    """Reject a `root` whose subdirectories are training and test splits."""
    names = sorted({parts[0] for parts in path_parts})
    splits = [name for name in names if _SPLIT_NAME.fullmatch(name)]
    is_nested = any(len(parts) > 2 for parts in path_parts if parts[0] in splits)
    # Two indicators are required, because "train" is also a valid class name.
    if (len(splits) > 1) + (splits == names) + is_nested >= 2:
        raise ValueError(
            f"The directories {format_truncated_list(splits)} in {root} divide a set into splits, "
            f"not classes. Load each separately: load_image_folder({str(root / splits[0])!r})."
        )


@fill_docstring(DOCS)
def load_image_folder(root: PathLike, *, return_X_y: bool = False) -> Any:
    """Load images for classification from one directory per class.

    The labels are the directory names, so they are consistent between training and test sets.

    Parameters
    ----------
    root : str or path
        The parent of the class directories.
    {return_X_y}

    Returns
    -------
    dataset : Bunch
        ``data`` is a lazy sequence of images and ``target`` an array of names. It also holds
        ``target_names`` and ``filenames``.

    Examples
    --------
    >>> import os, tempfile
    >>> from PIL import Image
    >>> from sksegment.datasets import load_image_folder
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     os.mkdir(f"{directory}/cat")
    ...     Image.new("RGB", (2, 2)).save(f"{directory}/cat/a.png")
    ...     load_image_folder(directory).target.tolist()
    ['cat']
    """
    paths = list_files(root)
    root = Path(root).expanduser().absolute()
    if root.is_dir():
        path_parts = [path.relative_to(root).parts for path in paths]
    else:
        path_parts = [path.parts[-2:] for path in paths]
    if unlabelled := [path for path, parts in zip(paths, path_parts) if len(parts) < 2]:
        listing = format_truncated_list(unlabelled)
        raise ValueError(
            f"These images are in no class directory: {listing}. Move them into one. If they all "
            "show good parts, use AnomalySegmenter, which is --task anomalies in the command."
        )
    if root.is_dir():
        _check_not_splits(root, path_parts)
    target = np.array([normalize_name(parts[0]) for parts in path_parts])
    target_names = sorted(set(target.tolist()), key=get_natural_sort_key)
    return make_dataset(paths, target, return_X_y, target_names=target_names)
