"""The record beside a label image that ``sksegment label`` wrote, with its objects' classes."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np

from sksegment._targets.categories import attach_category_ids
from sksegment._utils.paths import atomic_path, is_path
from sksegment._utils.types import Label
from sksegment.datasets._parsing import read_json, wrap_file_errors

RECORD_SUFFIX = ".model-labelled.json"


def get_record_path(label_path: Path) -> Path:
    return label_path.with_name(label_path.stem + RECORD_SUFFIX)


def has_records(label_paths: Sequence[Path]) -> bool:
    return any(get_record_path(path).is_file() for path in label_paths)


def compute_label_digest(label_path: Path) -> str:
    return hashlib.sha256(label_path.read_bytes()).hexdigest()


@dataclass(frozen=True)
class ModelLabelRecord:
    model: str
    #: "boxes", "points" or "none".
    prompts: str
    #: The class of each id from 1, or None if the prompts have no classes.
    labels: list[Label] | None
    #: The COCO id of each class name.
    category_ids: dict[Label, int]
    #: The ids of the prompts that got no mask.
    missing_ids: list[int]
    #: The digest of the label image as it was written.
    sha256: str

    @classmethod
    def read(cls, label_path: Path) -> Self:
        path = get_record_path(label_path)
        with wrap_file_errors(path, "the record of a model-labelled image"):
            record = cls(**read_json(path))
            if not isinstance(record.labels, list | None):
                raise ValueError(f'"labels" must be a list or null; got {record.labels!r}.')
        return record

    def write(self, path: Path) -> None:
        with atomic_path(path) as temporary_path:
            temporary_path.write_text(json.dumps(asdict(self), indent=1) + "\n", "ascii")


def _make_entry(item: object, record: ModelLabelRecord | None) -> dict[str, object]:
    if record is None or record.labels is None:
        return {"instances": item}
    if compute_label_digest(Path(str(item))) != record.sha256:
        # With a dict, an object that was added since cannot take the class of a deleted one.
        return {"instances": item, "labels": dict(enumerate(record.labels, 1))}
    labels = attach_category_ids(np.array(record.labels), record.category_ids)
    return {"instances": item, "labels": labels}


def attach_records(items: Sequence[object]) -> tuple[Sequence[object], np.ndarray]:
    """Return instance targets with their records' classes, and whether each has a record."""
    records = [
        ModelLabelRecord.read(Path(item)) if is_path(item) and has_records([Path(item)]) else None
        for item in items
    ]
    is_model_labelled = np.array([record is not None for record in records])
    if any(record and record.labels for record in records):
        items = list(map(_make_entry, items, records))
    return items, is_model_labelled
