"""The interface between the result writer and the file formats of a task."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sksegment._inference.predictor import Predictor
from sksegment._io.channels import split_file_name
from sksegment._io.frames.opening import is_video
from sksegment._io.sequence import LazySequence
from sksegment._utils.tables import write_table

if TYPE_CHECKING:
    from sksegment._data.view import TransformedView


@dataclass(frozen=True)
class Destination:
    """Where the results of one input are written."""

    #: The input's name in tables.
    name: str
    #: The temporary path to write for each result of `ResultFormat.list_outputs`.
    paths: list[Path]
    #: The paths to which the writer then moves those files.
    final_paths: list[Path]


@dataclass(frozen=True)
class ImageResult:
    #: The prediction as the plot functions accept it, which may be a final path.
    prediction: object = None
    #: The input's part of each table, as JSON values, by the name of the table.
    tables: dict[str, Any] = field(default_factory=dict)
    #: For a frame, its part of each result of `ResultFormat.list_frame_outputs`.
    arrays: tuple[np.ndarray, ...] = ()


class ResultFormat(ABC):
    """Names and writes the result files of one task. It never decides what may be replaced."""

    #: The files that cover all inputs.
    table_names: tuple[str, ...] = ()

    def __init__(self, predictor: Predictor[Any, Any], *, proba: bool) -> None:
        self.predictor = predictor
        self.postprocessor: Any = predictor.postprocessor
        self.proba = proba

    def list_outputs(self, images: LazySequence, index: int, name: Path) -> list[Path]:
        """Return the relative paths of the files for the input with the relative path `name`."""
        return []

    def compute_prompt_digest(self, images: LazySequence, index: int) -> str | None:
        """Return a digest of the prompts of an input, if its results depend on any."""
        return None

    @abstractmethod
    def write_results(
        self, view: "TransformedView", destinations: Sequence[Destination]
    ) -> Generator[ImageResult]:
        """Predict the images, and yield each result in order once its files are written."""

    def list_frame_outputs(self, name: Path) -> list[Path]:
        """Return the relative paths of the stacks for the video or time-lapse `name`."""
        return []

    def iter_frame_results(self, view: "TransformedView", name: str) -> Generator[ImageResult]:
        """Predict frames of the file `name`, and yield each result without writing a file."""
        return self.write_results(view, [Destination(name, [], [])] * len(view))

    def find_max_label(self, label_images: Iterable[np.ndarray]) -> int:
        """Return the largest value that the dtype of a stack of `label_images` must hold."""
        return max(int(image.max()) for image in label_images)

    def list_returned_paths(self, images: LazySequence, outputs: list[list[Path]]) -> list[Path]:
        """Return the relative paths that `predict_to_folder` returns, given each input's own."""
        return [paths[0] for paths in outputs if paths]

    def write_table(self, path: Path, parts: Mapping[str, Any]) -> None:
        """Write one of `table_names` from the part of each input, by the name of the input."""
        columns: dict[str, list[object]] = {
            name: [] for name in chain.from_iterable(parts.values())
        }
        if "frame" in columns:  # even if the first input is an image
            columns = {name: [] for name in [next(iter(columns)), "frame", "time", *columns]}
        for part in parts.values():
            row_count = len(next(iter(part.values())))
            for name, values in columns.items():
                values += part.get(name, [None] * row_count)
        table = pd.DataFrame(columns)
        write_table(path, table.astype({"frame": "Int64"}) if "frame" in columns else table)


def encode_columns(table: Mapping[str, ArrayLike] | pd.DataFrame) -> dict[str, list[object]]:
    """Return the columns of `table` as JSON values."""
    columns = {}
    for name, values in table.items():
        array = np.asarray(values)
        if array.dtype == np.float32:  # keep the short decimal representation
            array = array.astype(str).astype(np.float64)
        columns[str(name)] = array.tolist()
    return columns


def get_stack_name(name: Path, tag: str = "") -> Path:
    """Return the name of a result stack. It keeps the suffix of a TIFF, such as .ome.tif."""
    stem, suffix = (name.stem, ".tif") if is_video(name) else split_file_name(name)
    return name.with_name(stem + tag + suffix)


def replace_suffix(name: Path, suffix: str) -> Path:
    """Return `name` with another `suffix`, which need not start with a dot."""
    stem = Path(name.stem).stem if name.suffix.lower() == ".gz" else name.stem
    return name.with_name(stem + suffix)
