"""The files that a data set's ``dataset.json`` lists for each split."""

from pathlib import Path

from sksegment._cli.directory_names import parse_split
from sksegment.datasets._parsing import read_json, wrap_file_errors


def _resolve_pair(root: Path, entry: object) -> tuple[Path, Path] | None:
    if not isinstance(entry, dict):
        return None
    image, label = entry.get("image"), entry.get("label")
    if not isinstance(image, str) or not isinstance(label, str):
        return None
    pair = root / image, root / label
    return pair if all(map(Path.exists, pair)) else None


def read_declared_splits(path: Path) -> dict[str, list[tuple[Path, Path]]]:
    """Return the (image, label) files of each labelled split, as the Decathlon lists them.

    A split is omitted unless its files exist, since nnU-Net 1 lists names without their channel.
    """
    if not path.is_file():
        return {}
    with wrap_file_errors(path, "nnU-Net's dataset.json"):
        content = dict(read_json(path))
    splits = {}
    for key, entries in content.items():
        if (split := parse_split(key)) and isinstance(entries, list):
            pairs = [pair for entry in entries if (pair := _resolve_pair(path.parent, entry))]
            if pairs and len(pairs) == len(entries):
                splits[split] = pairs
    return splits
