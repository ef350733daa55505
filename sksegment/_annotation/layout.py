"""The images of an annotation session, and the paths of its output files."""

import os
import re
from pathlib import Path

from sksegment._annotation.store import read_description
from sksegment._io.listing import list_files
from sksegment._utils.paths import PathLike, is_path
from sksegment._utils.types import FilesLike


class OutputLayout:
    """The labels mirror the tree of the images. Models and tables are numbered, never replaced."""

    def __init__(self, images: FilesLike, output_directory: PathLike | None) -> None:
        self.image_paths = [Path(os.path.normpath(path)) for path in list_files(images)]
        root = Path(os.path.commonpath([path.parent for path in self.image_paths]))
        is_directory = is_path(images) and Path(images).expanduser().is_dir()
        if is_path(images) and is_directory:
            root = Path(os.path.normpath(Path(images).expanduser().absolute()))
        self.image_directory = root
        self.directory = Path(output_directory or f"{root}_annotations").expanduser().absolute()
        self.label_directory = self.directory / "labels"
        if is_directory and self.label_directory.resolve().is_relative_to(root.resolve()):
            raise ValueError(
                f"The output directory {self.directory} is inside {root}, where labels would be "
                "read as images. Choose a directory outside it."
            )
        self.names = [path.relative_to(root).as_posix() for path in self.image_paths]
        self.label_paths = [
            (self.label_directory / name).with_suffix(".tif") for name in self.names
        ]
        name_by_path: dict[str, str] = {}
        for name, path in zip(self.names, self.label_paths):
            other_name = name_by_path.setdefault(str(path).casefold(), name)
            if other_name != name:
                raise ValueError(
                    f"{other_name} and {name} would share the label file {path}. Rename one, or "
                    "select the images with a pattern such as '*.png'."
                )

    def resolve_task(self, task: str) -> str:
        """Return the task of the saved labels, which `task` must match unless it is "auto"."""
        for path in filter(Path.exists, self.label_paths):
            saved_task = read_description(path)["task"]
            if task not in ("auto", saved_task):
                raise ValueError(
                    f"{path} has labels for the task {saved_task!r}; got {task!r}. Choose another "
                    "output directory for that task."
                )
            task = saved_task
        return "instances" if task == "auto" else task

    def find_latest_path(self, stem: str, suffix: str) -> Path | None:
        number = self._find_latest_number(stem, suffix)
        return self.directory / f"{stem}-{number}{suffix}" if number else None

    def choose_new_path(self, stem: str, suffix: str) -> Path:
        return self.directory / f"{stem}-{self._find_latest_number(stem, suffix) + 1}{suffix}"

    def _find_latest_number(self, stem: str, suffix: str) -> int:
        paths = self.directory.glob(f"{stem}-*{suffix}")
        matches = (re.fullmatch(rf"{stem}-([1-9][0-9]*)", path.stem) for path in paths)
        return max((int(match[1]) for match in matches if match), default=0)
