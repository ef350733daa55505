"""Image naming, class naming and file output that the annotation writers share."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from sksegment._io.checks import check_images, check_same_length, read_image_sizes
from sksegment._io.listing import list_files
from sksegment._targets.boxes import Boxes, check_boxes
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.paths import PathLike, atomic_path, is_path
from sksegment._utils.types import ClassNames, ImagesLike, Label, TargetLike
from sksegment.datasets._pairing import find_common_directory

DOCS = {
    "folder": """
        folder : str or path
            The output directory. Files get the names and subdirectories of their images.
    """,
    "X": """
        X : images
            The image files: a directory, a list of paths or a loader's lazy sequence. In-memory
            images are also saved, in a directory ``images`` near the annotations.
    """,
    "options": """
        target_names : list or dict, default=None
            The name of each integer label; for string labels, the classes in order.
        overwrite : bool, default=False
            Whether to replace existing files.
    """,
}
#: Line breaks and control characters, which are invalid in XML and in class name files.
_INVALID_CHARACTER = re.compile("[\x00-\x1f\x85\u2028\u2029]")


class AnnotationOutput:
    """The images `X` with their relative file names, for annotations in `directory`."""

    def __init__(
        self, X: ImagesLike | PathLike, directory: PathLike, image_directory: Path | None = None
    ) -> None:
        """In-memory images are saved in `image_directory`, by default ``directory/images``."""
        self.directory = Path(directory).expanduser()
        self.images = check_images(list_files(X) if isinstance(X, str | os.PathLike) else X)
        self.sizes = read_image_sizes(self.images)
        self.images_are_files = all(map(is_path, self.images.items))
        if self.images_are_files:
            paths = list(map(normalize_path, self.images.items))
            self.image_directory = find_common_directory(paths)
            names = [path.relative_to(self.image_directory) for path in paths]
            self.names = check_unique_paths(names)
        else:
            self.image_directory = image_directory or self.directory / "images"
            self.names = [self._name_image(index) for index in range(len(self.images))]

    def _name_image(self, index: int) -> Path:
        source = self.images.open_source(index)
        fits_png = source.dtype == np.uint8 and source.bands in (1, 3)
        return Path(f"{index}.png" if fits_png else f"{index}.tif")

    def check_boxes(self, y: TargetLike) -> Boxes:
        boxes = check_boxes(y)
        check_same_length(self.names, boxes)
        return boxes

    def list_annotation_paths(self, suffix: str) -> list[Path]:
        return check_unique_paths(
            [self.directory / name.with_suffix(suffix) for name in self.names]
        )

    def write_files(self, contents: Mapping[Path, str | bytes], overwrite: bool) -> None:
        """Write the annotation files `contents`, and the images if they are in memory."""
        image_paths = []
        if not self.images_are_files:
            image_paths = [self.image_directory / name for name in self.names]
        if not overwrite and (existing := list(filter(Path.exists, [*contents, *image_paths]))):
            raise FileExistsError(
                f"Nothing was written, because these files exist: {format_truncated_list(existing)}"
                ". Choose another output path, or pass overwrite=True."
            )
        for index, path in enumerate(image_paths):
            _write_image(path, self.images.open_source(index).read())
        for path, content in contents.items():
            with atomic_path(path) as temp_path:
                temp_path.write_bytes(content.encode() if isinstance(content, str) else content)


def normalize_path(path: PathLike) -> Path:
    """Return an absolute path without "..". Links stay, as data sets often link their images."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def check_unique_paths(paths: list[Path]) -> list[Path]:
    first_indices: dict[str, int] = {}
    for index, path in enumerate(paths):
        if (first := first_indices.setdefault(str(path).casefold(), index)) != index:
            raise ValueError(f"Samples {first} and {index} both map to {path}. Rename one.")
    return paths


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as temp_path:
        temp_path.write_text(text, encoding="utf-8", newline="\n")


def _write_image(path: Path, pixels: np.ndarray) -> None:
    pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels
    with atomic_path(path) as temp_path:
        if path.suffix == ".png":
            Image.fromarray(pixels).save(temp_path)
        else:
            layout = "contig" if pixels.ndim == 3 else None
            tifffile.imwrite(temp_path, pixels, photometric="minisblack", planarconfig=layout)


def resolve_class_names(
    labels: Iterable[Label], target_names: ClassNames | None, declared: Iterable[Label] = ()
) -> dict[Label, Label]:
    """Return the name or integer to write for each label, in class order.

    Without `target_names`, string labels follow the classes that their source has `declared`.
    """
    classes = sorted(set(labels))
    if any(isinstance(label, float) for label in classes):
        listing = format_truncated_list(classes)
        raise ValueError(f"Labels must be strings or whole numbers; got {listing}.")
    names: dict[Label, Label]
    if target_names is None:
        if all(isinstance(label, str) for label in classes):
            classes = [*declared, *classes]
        names = {label: label for label in classes}
    elif isinstance(target_names, Mapping):
        names = {label: str(name) for label, name in target_names.items()}
    elif classes and isinstance(classes[0], str):
        names = {str(name): str(name) for name in target_names}
    else:
        names = {label: str(name) for label, name in enumerate(target_names)}
    if missing := [label for label in classes if label not in names]:
        raise ValueError(f"target_names lacks the labels {format_truncated_list(missing)}.")
    for name in names.values():
        if isinstance(name, str) and (not name.strip() or _INVALID_CHARACTER.search(name)):
            raise ValueError(f"The class name {name!r} is blank or has a control character.")
    return names
