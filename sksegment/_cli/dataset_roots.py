"""Find the images and the labels of one split under the root directory of a data set."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from sksegment._cli.declared_splits import read_declared_splits
from sksegment._cli.directory_names import (
    NamedDirectory,
    find_named_directories,
    find_split_directories,
    parse_split,
    split_words,
)
from sksegment._cli.label_files import ANNOTATION_SUFFIXES, has_own_labels, pair_files_if_any
from sksegment._cli.label_request import LabelRequest
from sksegment._cli.paths import format_command, list_subdirectories
from sksegment._cli.task_ambiguity import check_class_directories
from sksegment._io.files import IMAGE_SUFFIXES
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.types import FilesLike
from sksegment.datasets._parsing import read_lines
from sksegment.datasets._volume_detection import has_stacks, has_volume_files, list_files_if_any

#: Pascal VOC's label directory for each task, and the directory of its splits in ImageSets.
_VOC_DIRECTORIES = {
    "boxes": ("Annotations", "Main"),
    "masks": ("SegmentationClass", "Segmentation"),
    "instances": ("SegmentationObject", "Segmentation"),
}


@dataclass(frozen=True)
class DatasetLayout:
    #: The directory that holds the images.
    directory: Path
    #: None if the subdirectories of `directory` are classes.
    labels: FilesLike | None
    #: Which part of the root is read. It follows the description of the label format.
    description: str = ""
    #: The images of the split, if `directory` also holds others.
    image_files: list[Path] | None = None
    #: Whether `image_files` and `labels` are lists that correspond by index.
    is_ordered: bool = False

    @property
    def images(self) -> FilesLike:
        return self.image_files or self.directory


def find_layout(root: Path, request: LabelRequest) -> DatasetLayout:
    if not root.is_dir():
        return _find_unnamed_layout(root, request)
    if request.options.task != "classes":
        if is_mvtec_root(root):
            return _find_mvtec_layout(root, request)
        for find in (_find_declared_layout, _find_voc_layout, _find_named_layout):
            if layout := find(root, request):
                return layout
    if splits := find_split_directories(root):
        split = _choose_split(root, set(splits.values()), request)
        directories = [path for path in splits if splits[path] == split]
        directory = _get_only_directory(directories)
        layout = _find_unnamed_layout(directory, request)
        return replace(layout, description=f" in {directory}")
    children = list_subdirectories(root)
    if nested_roots := [child for child in children if _has_splits(child)]:
        if len(nested_roots) == 1:
            return find_layout(nested_roots[0], request)
        raise ValueError(
            f"{root} holds several data sets with splits: {format_truncated_list(nested_roots)}. "
            f"Give one, as in: {format_command(nested_roots[0])}."
        )
    if len(children) == 1 and find_named_directories(children[0]):  # an extracted archive
        return find_layout(children[0], request)
    _check_no_split(root, request)
    return _find_unnamed_layout(root, request)


def _has_splits(directory: Path) -> bool:
    has_image_sets = (directory / "ImageSets").is_dir()
    return has_image_sets or any(entry.split for entry in find_named_directories(directory))


def _check_no_split(root: Path, request: LabelRequest) -> None:
    if request.split is not None:
        raise ValueError(f"{root} has no splits; got --split {request.split}. Omit it.")


def _list_requested_splits(request: LabelRequest) -> tuple[str, ...]:
    if request.split is not None:
        return request.split, parse_split(request.split) or request.split
    return ("train", "trainval") if request.estimator is None else request.default_splits


def _choose_split(root: Path, splits: Collection[str], request: LabelRequest) -> str:
    """Return the requested one of `splits`. Only ``--split`` can select a test split to train."""
    for split in _list_requested_splits(request):
        if split in splits:
            return split
    expected = " or ".join(map(repr, [request.split] if request.split else request.default_splits))
    raise ValueError(
        f"{root} has no labelled split {expected}, but only {sorted(splits)}. Name one with "
        "--split, or give IMAGES and LABELS."
    )


def _get_only_directory(directories: list[Path]) -> Path:
    if len(directories) > 1:
        raise ValueError(
            f"The data set is ambiguous: {format_truncated_list(directories)} have the same role "
            "and split. Give IMAGES and LABELS as two paths, each a directory or a pattern."
        )
    return directories[0]


def _find_declared_layout(root: Path, request: LabelRequest) -> DatasetLayout | None:
    path = root / "dataset.json"
    splits = read_declared_splits(path)
    for split in _list_requested_splits(request):
        if split in splits:
            images, labels = map(list, zip(*splits[split]))
            description = f" of the split {split!r} in {path}"
            return DatasetLayout(root, labels, description, images, is_ordered=True)
    return None


def is_mvtec_root(root: Path) -> bool:
    """Return whether "ground_truth" has the masks of the defect directories in "test"."""
    defects = list_subdirectories(root / "ground_truth")
    return (
        bool(defects)
        and all((root / "test" / defect.name).is_dir() for defect in defects)
        and not find_split_directories(root / "ground_truth")
    )


def _find_mvtec_layout(root: Path, request: LabelRequest) -> DatasetLayout:
    if request.split is not None:
        _choose_split(root, ["test"], request)
    elif request.estimator is None:
        warnings.warn(
            f"MVTec's layout has masks only for {root / 'test'}, so the model is trained on those "
            "images, and its scores on them are too high. For held-out scores, add --cv 5.",
            stacklevel=2,
        )
    labels = root / "ground_truth"
    return DatasetLayout(root / "test", labels, f" in {labels}")


def _find_voc_layout(root: Path, request: LabelRequest) -> DatasetLayout | None:
    images = root / "JPEGImages"
    tasks = [task for task, (name, _) in _VOC_DIRECTORIES.items() if any((root / name).glob("*"))]
    # DAVIS has directories of the same names, with masks in "Annotations".
    if tasks == ["boxes"] and not any((root / "Annotations").glob("*.xml")):
        return None
    if not tasks or not images.is_dir():
        return None
    task = tasks[0] if len(tasks) == 1 else request.choose_target("")
    if task not in tasks:
        choices = ", ".join(f"--task {task} for {_VOC_DIRECTORIES[task][0]}" for task in tasks)
        raise ValueError(f"The task is ambiguous: {root} has several label types. Add {choices}.")
    label_name, list_name = _VOC_DIRECTORIES[task]
    labels = root / label_name
    # The lists of single classes are named like "cat_train.txt".
    lists = {path.stem: path for path in (root / "ImageSets" / list_name).glob("*.txt")}
    splits = [name for name in lists if parse_split(name) and len(split_words(name)) == 1]
    if not splits:
        _check_no_split(root, request)
        return DatasetLayout(images, labels, f" in {labels}")
    path = lists[_choose_split(root, splits, request)]
    stems = set(read_lines(path))
    image_files, label_files = (
        [file for file in list_files_if_any(directory, suffixes) if file.stem in stems]
        for directory, suffixes in [
            (images, IMAGE_SUFFIXES),
            (labels, IMAGE_SUFFIXES | ANNOTATION_SUFFIXES),
        ]
    )
    if not image_files or not label_files:
        raise ValueError(f"{path} names no file in {labels if image_files else images}.")
    return DatasetLayout(images, label_files, f" of {path}", image_files)


def _list_coco_files(directory: Path) -> list[Path]:
    """Return the JSON files of `directory`, without COCO's captions and keypoints."""
    files = sorted(directory.glob("[!.]*.json"))
    files = [path for path in files if path.name != "dataset.json"]
    return [path for path in files if "instances" in split_words(path.stem)] or files


def _find_label_sources(directories: list[NamedDirectory]) -> list[NamedDirectory]:
    """Return the label directories, or the annotation files that are named after splits."""
    sources = []
    for entry in directories:
        if entry.role == "labels":
            files = [] if entry.split else _list_coco_files(entry.path)
            splits = [NamedDirectory(path, "labels", parse_split(path.stem)) for path in files]
            # "train_001.json" and "train_002.json" are the files of single images.
            is_file_per_split = len({source.split for source in splits} - {None}) == len(files)
            sources += splits if files and is_file_per_split else [entry]
    if sources:
        return sources
    images = [entry for entry in directories if entry.role == "images"]
    if len({entry.split for entry in images}) < len(images):  # cases, such as "scan_1"
        return []
    for entry in images:
        sources += [
            NamedDirectory(path, "labels", parse_split(path.stem) or entry.split)
            for path in _list_coco_files(entry.path.parent)
        ]
    return list(dict.fromkeys(sources))


def _find_named_layout(root: Path, request: LabelRequest) -> DatasetLayout | None:
    """Return the layout of directories that are named as images and labels, as nnU-Net's are."""
    directories = find_named_directories(root)
    labels = _find_label_sources(directories)
    # A directory that is named only by its split holds images, as CamVid's "train" does.
    images = [entry for entry in directories if entry.role == "images"] or [
        entry for entry in directories if entry.role is None
    ]
    if not images or not labels:
        return None
    image_splits, label_splits = ({entry.split for entry in group} for group in (images, labels))
    split = None
    if None in image_splits and None in label_splits:
        # "images" beside "test_images" is the training split.
        splits = {name or "train" for name in image_splits & label_splits}
        if len(splits) > 1:
            split = _choose_split(root, splits, request)
        else:
            _check_no_split(root, request)
    else:
        if None in label_splits:
            label_splits = image_splits
        elif None in image_splits:
            image_splits = label_splits
        if not (splits := {name for name in image_splits & label_splits if name}):
            return None
        split = _choose_split(root, splits, request)
    image_source, label_source = (
        _get_only_directory(_select_split(group, split)) for group in (images, labels)
    )
    layout = DatasetLayout(image_source, label_source, f" in {label_source}")
    if split and all(entry.split is None for entry in images):
        # To VOC and YOLO, the images of the other splits would be images without objects.
        annotations = list_files_if_any(label_source, {".xml", ".txt"})
        pairs = pair_files_if_any(list_files_if_any(image_source, IMAGE_SUFFIXES), annotations)
        return replace(layout, image_files=list(pairs))
    return layout


def _select_split(directories: list[NamedDirectory], split: str | None) -> list[Path]:
    """Return the directories of `split`, or else those that hold all splits."""
    paths = [entry.path for entry in directories if entry.split == split]
    return paths or [entry.path for entry in directories if entry.split is None]


def _find_unnamed_layout(directory: Path, request: LabelRequest) -> DatasetLayout:
    """Distinguish class directories from images beside their labels, or one directory per case."""
    task = request.options.task
    if task == "classes":
        return DatasetLayout(directory, None)
    is_declared = task is not None or request.pair_by != "auto"
    if is_declared or has_volume_files(directory) or has_stacks(directory):
        return DatasetLayout(directory, directory)
    images = list_files_if_any(directory, IMAGE_SUFFIXES)
    annotations = list_files_if_any(directory, ANNOTATION_SUFFIXES)
    is_flat = bool(images) and all(path.parent == directory.absolute() for path in images)
    is_annotated = 2 * len(pair_files_if_any(images, annotations)) > len(images)
    if (is_flat and annotations) or is_annotated or has_own_labels(images):
        return DatasetLayout(directory, directory)
    check_class_directories(directory)
    return DatasetLayout(directory, None)
