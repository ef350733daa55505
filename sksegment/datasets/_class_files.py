"""Labels that are stored as one binary mask or label volume for each class."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sksegment._io.channels import split_file_name
from sksegment._io.checks import check_images, check_same_size
from sksegment._io.listing import get_natural_sort_key
from sksegment._io.sequence import to_object_array
from sksegment._io.volumes.base import VolumeFile
from sksegment._targets.labels import MultilabelRequiredError
from sksegment._targets.schema import LabelSchema
from sksegment._targets.volume_masks import check_volume_masks, reorient_like
from sksegment._utils.messages import format_truncated_list
from sksegment.datasets._pairing import PairBy, Sample, get_stem, pair_samples, warn_unpaired


@dataclass(frozen=True)
class ClassFiles:
    """Samples whose classes have separate files. A class without a file is absent."""

    names: list[str]
    samples: list[Sample]
    #: The files of each sample, by index in `names`, in ascending order.
    files: list[dict[int, list[Path]]]

    @property
    def schema(self) -> LabelSchema:
        return LabelSchema.from_names(["background", *self.names])

    def list_by_name(self) -> list[dict[str, list[str]]]:
        """Return the Bunch field `class_files`."""
        return [
            {self.names[index]: list(map(str, paths)) for index, paths in files.items()}
            for files in self.files
        ]


def pair_class_files(
    images: list[Path], files_by_class: Mapping[str, list[Path]], file_type: str, pair_by: PairBy
) -> ClassFiles:
    """Pair `images` with the files of each class that the user has named."""
    if not files_by_class:
        raise ValueError("masks is an empty dict. Give the files of at least one class.")
    targets = {path for paths in files_by_class.values() for path in paths}
    images = [image for image in images if image not in targets]
    files: dict[Path, dict[int, list[Path]]] = defaultdict(dict)
    channels: dict[Path, list[Path]] = {}
    for index, (name, paths) in enumerate(files_by_class.items()):
        description = f"{file_type} of {name!r}"
        for sample in pair_samples(
            images, paths, description, pair_by=pair_by, target_count="several", optional=True
        ):
            files[sample.image][index] = sample.targets
            channels[sample.image] = sample.channels
    paired = {path for paths in channels.values() for path in paths}
    warn_unpaired([image for image in images if image not in paired])
    samples = [
        Sample(channels[image], [path for paths in files[image].values() for path in paths])
        for image in images
        if image in files
    ]
    return ClassFiles(list(files_by_class), samples, [files[sample.image] for sample in samples])


def _get_class_name(path: Path) -> str:
    """Return the stem of `path` in its original case."""
    stem = split_file_name(path)[0]
    return stem[: len(get_stem(path))] if stem.isascii() else get_stem(path)


def find_class_files(samples: list[Sample]) -> ClassFiles | None:
    """Recognize files that are named after classes, in a subdirectory of each case."""
    pairs = [(sample, path) for sample in samples for path in sample.targets]
    if any(s.strategy != "directory" or path.parent == s.image.parent for s, path in pairs):
        return None
    name_by_path = {path: _get_class_name(path) for _, path in pairs}
    counts = Counter(name_by_path.values())
    # Names that differ only in a number are those of objects, raters or cases.
    if len({re.sub(r"\d+", "", name) for name in counts}) < 2:
        return None
    has_several = len(pairs) > len(samples)
    is_recurring = 2 * sum(count > 1 for count in counts.values()) >= len(counts)
    is_totalsegmentator = all(path.parent.name == "segmentations" for _, path in pairs)
    if has_several + is_recurring + is_totalsegmentator < 2:
        return None
    names = sorted(counts, key=get_natural_sort_key)
    indices = {name: index for index, name in enumerate(names)}
    files = []
    for sample in samples:
        paths_by_index = defaultdict(list)
        for path in sample.targets:
            paths_by_index[indices[name_by_path[path]]].append(path)
        files.append(dict(sorted(paths_by_index.items())))
    return ClassFiles(names, samples, files)


def merge_class_layers(
    layers: Iterable[tuple[str, int, np.ndarray]], names: Sequence[str]
) -> np.ndarray:
    """Merge binary (path, index in `names`, array) layers. Raise ValueError if classes overlap."""
    merged = None
    for path, index, layer in layers:
        if merged is None:
            merged = np.zeros(layer.shape, np.int16)
        check_same_size(merged.shape, layer.shape, f"the class file {path}")
        foreground = layer > 0
        if len(values := layer[foreground]) and values.min() != values.max():
            raise ValueError(
                f"{path} must be the binary mask of the class {names[index]!r}, but has the values "
                f"{format_truncated_list(np.unique(values))}. Exclude it with a glob pattern."
            )
        previous = merged[foreground]
        if len(overlap := previous[(previous > 0) & (previous != index + 1)]):
            others = [repr(names[label - 1]) for label in np.unique(overlap).tolist()]
            raise MultilabelRequiredError(
                f"The class {names[index]!r} in {path} overlaps {format_truncated_list(others)} "
                f"at {len(overlap):,} position(s), but each position has one class. To keep "
                "overlapping classes, pass multilabel=True."
            )
        if layer.min() < 0:
            merged[(layer < 0) & (merged == 0)] = -1
        merged[foreground] = index + 1
    assert merged is not None
    return merged


class ClassVolume(VolumeFile):
    """A label volume on the grid of `image`, from (index in `names`, binary volume) pairs."""

    def __init__(
        self, files: Sequence[tuple[int, VolumeFile]], names: Sequence[str], image: VolumeFile
    ) -> None:
        references = check_images(to_object_array([image] * len(files)), spatial_axes=3)
        layers = check_volume_masks(to_object_array(file for _, file in files))
        self.layers = reorient_like(layers, references)
        self.class_indices = [index for index, _ in files]
        self.names = names
        super().__init__(files[0][1].path, image.grid, 1, np.dtype(np.int16))

    def decode(self) -> np.ndarray:
        layers = (
            (self.layers.items[position].path, index, self.layers.read(position))
            for position, index in enumerate(self.class_indices)
        )
        return merge_class_layers(layers, self.names)[..., None]

    def list_inputs(self) -> list[Path]:
        return [path for file in self.layers.items for path in file.list_inputs()]
