"""The labels of one image, and the TIFF file that stores them."""

import base64
import hashlib
import json
import threading
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import tifffile

from sksegment._utils.paths import atomic_path

_DESCRIPTION_KEY = "sksegment_annotation"


@dataclass(eq=False)
class Annotation:
    """The viewer paints in `labels` and `background`, so they are only modified in place."""

    #: Instance ids or classes, and 0 elsewhere.
    labels: np.ndarray
    #: 1 where the user marked background. `labels` takes precedence.
    background: np.ndarray
    #: Whether all pixels without a label are background.
    is_complete: bool = False
    #: The class names of the models that made any of the labels.
    model_names: set[str] = field(default_factory=set)

    @classmethod
    def create_empty(cls, size: tuple[int, ...]) -> Self:
        return cls(np.zeros(size, np.int32), np.zeros(size, np.uint8))

    @property
    def is_empty(self) -> bool:
        return not (self.is_complete or self.labels.any() or self.background.any())

    def copy(self) -> Self:
        return replace(
            self,
            labels=self.labels.copy(),
            background=self.background.copy(),
            model_names=set(self.model_names),
        )

    def is_equal(self, other: "Annotation") -> bool:
        return (
            (self.is_complete, self.model_names) == (other.is_complete, other.model_names)
            and np.array_equal(self.labels, other.labels)
            and np.array_equal(self.background, other.background)
        )

    def to_target(self) -> np.ndarray:
        """Return the training target, in which unlabelled pixels are -1."""
        is_labelled = (self.labels > 0) | (self.background > 0) | self.is_complete
        return np.where(is_labelled, self.labels, np.int32(-1))


def compute_digest(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()


def read_description(path: Path) -> dict[str, Any]:
    """Return the metadata of a label file, or raise FileExistsError if another program wrote it."""
    try:
        with tifffile.TiffFile(path) as file:
            return json.loads(file.pages.first.description)[_DESCRIPTION_KEY]
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise FileExistsError(
            f"{path} was not written by sksegment annotate, which would overwrite it. Move it, or "
            "choose another output directory."
        ) from error


def _read_file_stats(path: Path) -> tuple[int, ...] | None:
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


class AnnotationFile:
    """A label image with all other state in its description, so that one rename saves both."""

    def __init__(self, path: Path, image: np.ndarray, task: str) -> None:
        self.path = path
        self._identity = {"task": task, "image_sha256": compute_digest(image)}
        self._lock = threading.Lock()
        self._file_stats = _read_file_stats(path)
        size = image.shape[:2]
        self.annotation = self._read(size) if self._file_stats else Annotation.create_empty(size)
        self._saved = self.annotation.copy()

    def _read(self, size: tuple[int, ...]) -> Annotation:
        description = read_description(self.path)
        target = tifffile.imread(self.path)
        is_same_image = description["image_sha256"] == self._identity["image_sha256"]
        if not is_same_image or target.shape != size:
            raise ValueError(
                f"{self.path} has the labels of another image with the same name. Move it, or "
                "choose another output directory."
            )
        packed = np.frombuffer(zlib.decompress(base64.b64decode(description["strokes"])), np.uint8)
        return Annotation(
            labels=target.clip(0).astype(np.int32),
            background=np.unpackbits(packed, count=target.size).reshape(size),
            is_complete=description["complete"],
            model_names=set(description["model-labelled"]),
        )

    def save(self) -> None:
        """Write the annotation if it has changed. Any thread may call this."""
        with self._lock:
            if self.annotation.is_equal(self._saved):
                return
            if _read_file_stats(self.path) not in (self._file_stats, None):
                raise FileExistsError(
                    f"Another program wrote {self.path} after this image was opened. Move that "
                    "file to save the labels in this window."
                )
            snapshot = self.annotation.copy()
            if snapshot.is_empty:
                self.path.unlink(missing_ok=True)
            else:
                self.write_copy(self.path, snapshot)
            self._file_stats = _read_file_stats(self.path)
            self._saved = snapshot

    def write_copy(self, path: Path, annotation: Annotation) -> None:
        strokes = zlib.compress(np.packbits(annotation.background > 0).tobytes())
        description = self._identity | {
            "complete": annotation.is_complete,
            "model-labelled": sorted(annotation.model_names),
            "strokes": base64.b64encode(strokes).decode(),
        }
        with atomic_path(path) as temporary_path:
            tifffile.imwrite(
                temporary_path,
                annotation.to_target(),
                photometric="minisblack",
                compression="zlib",
                description=json.dumps({_DESCRIPTION_KEY: description}),
                metadata=None,
            )
