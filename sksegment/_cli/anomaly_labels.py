"""Load good images to train on, or good and defective images to score, for anomaly detection."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sksegment._cli.dataset_roots import is_mvtec_root
from sksegment._cli.detected_dataset import DetectedDataset
from sksegment._cli.label_files import ANNOTATION_SUFFIXES, has_own_labels
from sksegment._cli.label_options import LabelOptions
from sksegment._cli.label_request import LabelRequest
from sksegment._cli.paths import list_subdirectories
from sksegment._io.listing import list_files
from sksegment.datasets._bunch import make_dataset
from sksegment.datasets._volume_detection import list_files_if_any, list_images_if_any

#: The names of a directory of good parts, in MVTec AD, VisA, BTAD and the magnetic tile set.
_GOOD_NAMES = ("good", "ok", "normal", "free")

type PathLoader = Callable[[list[str], LabelRequest], DetectedDataset]


def _is_good_directory(path: Path) -> bool:
    return path.name.lower() in _GOOD_NAMES and path.is_dir()


def find_good_directory(paths: list[str], request: LabelRequest) -> Path | None:
    """Return the directory of good parts, if the paths of ``train`` contain no other labels."""
    may_be_anomalies = request.estimator is None and request.options.task in (None, "anomalies")
    if not may_be_anomalies or len(paths) > 1 or request.split not in (None, "train"):
        return None
    root = Path(paths[0]).expanduser()
    for parent in (root / "train", root):
        children = list_subdirectories(parent)
        if len(children) == 1 and _is_good_directory(children[0]):
            root = children[0]
            break
    if not _is_good_directory(root) or list_files_if_any(root, ANNOTATION_SUFFIXES):
        return None
    return None if has_own_labels(list_images_if_any(root)) else root


def load_anomaly_labels(
    paths: list[str], request: LabelRequest, load_masks: PathLoader
) -> DetectedDataset:
    """Load masks where there are any. Otherwise, directories give the class of each image."""
    options = LabelOptions(task="anomalies")
    reason = "the training images show only good parts"
    source: Any = find_good_directory(paths, request) or paths[0]
    root = Path(source).expanduser()
    if len(paths) > 1 or is_mvtec_root(root) or has_own_labels(list_images_if_any(source)):
        # Any positive value is a defect, so 255 never means unlabelled unless the user says so.
        defaults = LabelOptions(ignore_index=None)
        mask_options = replace(request.user_options, task="masks").with_defaults(defaults)
        split = request.split or ("test" if len(paths) == 1 and is_mvtec_root(root) else None)
        mask_request = replace(request, user_options=mask_options, split=split, estimator=None)
        detected = load_masks(paths, mask_request)
        options = replace(request.user_options, task="anomalies")
        return replace(detected, options=options, declares_classes=False)
    request.check_no_pair_by("directories of good and defective images")
    splits = [request.split] if request.split else request.default_splits
    if split_directory := next((root / name for name in splits if (root / name).is_dir()), None):
        source = root = split_directory
    elif request.split not in (None, "train"):
        raise ValueError(f"{root} has no directory {request.split!r}. Omit --split.")
    files = list_files(source)
    children = list_subdirectories(root)
    good_directories = [path.absolute() for path in children if _is_good_directory(path)]
    if good_directories:
        is_good = [any(map(Path(path).is_relative_to, good_directories)) for path in files]
        description = f"their directory in {root}, of which {good_directories[0].name} is good"
    elif request.estimator is None or _is_good_directory(root):
        is_good = [True] * len(files)
        description = f"the assumption that all of {root} are good"
    else:
        raise ValueError(
            f"{root} has no masks, and no subdirectory with one of the names {_GOOD_NAMES}. Give "
            "IMAGES and LABELS, or put good and defective images in separate subdirectories."
        )
    dataset: Any = make_dataset(files, ~np.array(is_good), return_X_y=False)
    return DetectedDataset(dataset, options, description, reason)
