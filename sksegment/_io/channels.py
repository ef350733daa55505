"""nnU-Net's naming of channel files: a_0000.png and a_0001.png are the bands of the case a."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from sksegment._io.decoding import format_shape
from sksegment._io.files import IMAGE_SUFFIXES, read_header
from sksegment._io.inspection import create_image_reader
from sksegment._io.raster import StackedSource
from sksegment._io.sequence import to_object_array
from sksegment._io.source import Georeference, ImageSource
from sksegment._io.volumes.formats import VOLUME_SUFFIXES

_IMAGE_SUFFIX = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))
_VOLUME_SUFFIX = "|".join(map(re.escape, VOLUME_SUFFIXES))
_SUFFIX = re.compile(rf"({_VOLUME_SUFFIX}|(\.ome)?({_IMAGE_SUFFIX}))$", re.IGNORECASE)
_CHANNEL = re.compile(r"(.+)_(\d{4})")


def split_file_name(path: Path) -> tuple[str, str]:
    """Return the stem of an image's or a volume's name, and its full suffix, such as ".nii.gz"."""
    stem = _SUFFIX.sub("", path.name)
    return stem, path.name.removeprefix(stem)


def parse_channel_path(path: Path) -> tuple[str, int] | None:
    """Parse a name like "case_0000.png" into the case and the channel index."""
    match = _CHANNEL.fullmatch(split_file_name(path)[0])
    return None if match is None else (match[1], int(match[2]))


def get_case_path(path: Path) -> Path:
    """Return `path` without the channel index in its name."""
    channel = parse_channel_path(path)
    return path if channel is None else path.with_name(channel[0] + split_file_name(path)[1])


def find_channel_files(paths: Iterable[Path]) -> dict[int, Path]:
    """Return one of `paths` for each channel index. The result is empty if none has index 0."""
    files = {channel[1]: path for path in paths if (channel := parse_channel_path(path))}
    return files if 0 in files else {}


def group_channels(paths: Sequence[Path]) -> dict[Path, list[Path]]:
    """Return the channel files of each case, by its first. Any other path is a case of its own."""
    channel_count = 1 + max(find_channel_files(paths), default=-1)
    cases: dict[Path, dict[int, Path]] = defaultdict(dict)
    for path in paths:
        channel = parse_channel_path(path)
        if channel is None or not channel_count:
            continue
        case, index = channel
        first = cases[path.with_name(case)].setdefault(index, path)
        if first != path:
            raise ValueError(f"{first} and {path} are the same channel. Remove one.")
    groups = {path: [path] for path in paths}
    for case_path, channels in cases.items():
        for index in range(channel_count):
            if index not in channels:
                raise ValueError(f"The channel {case_path}_{index:04d} is missing. Add its file.")
            if index:
                groups[channels[0]] += groups.pop(channels[index])
    return groups


class MultichannelImage(StackedSource):
    """A 2-D image whose bands are stored in separate files. Creating it decodes none of them."""

    def __init__(self, sources: Sequence[ImageSource], bands: int) -> None:
        first = sources[0]
        for source in sources:
            if source.size != first.size:
                raise ValueError(
                    f"The channel {source.path} is {format_shape(source.size)}, but {first.path} "
                    f"is {format_shape(first.size)}. Save all channels at one size."
                )
        self.copy_metadata_from(first)
        self.sources = sources
        self.bands = bands

    @property
    def georeference(self) -> Georeference | None:  # type: ignore[override]
        return self.sources[0].georeference

    @cached_property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return np.result_type(*(source.dtype for source in self.sources))


def open_channel_groups(groups: Iterable[Sequence[Path]]) -> list[str | MultichannelImage]:
    """Return the path of each image that is one file, and a source for each of the others."""
    groups = list(groups)
    channels = zip(*(group for group in groups if len(group) > 1))
    readers = [create_image_reader(to_object_array(paths), bands=None) for paths in channels]
    bands = sum(reader.bands or 1 for reader in readers)

    def open_group(group: Sequence[Path]) -> str | MultichannelImage:
        if len(group) == 1:
            return str(group[0])
        sources = [reader.open(path) for reader, path in zip(readers, group)]
        return MultichannelImage([source for source in sources if source is not None], bands)

    return list(map(open_group, groups))


def join_image_channels(paths: Sequence[Path], n_bands: int) -> list[str | MultichannelImage]:
    """Return the images in `paths` for a model of `n_bands` bands.

    Numbered files are joined only if a case then has `n_bands` bands, since frame_0000 and
    frame_0001 may also be two images.
    """
    files = find_channel_files(paths).values()
    if 1 < len(files) <= n_bands and sum(read_header(path).bands for path in files) == n_bands:
        return open_channel_groups(group_channels(paths).values())
    return list(map(str, paths))
