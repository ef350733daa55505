"""Find and open the files of volumes."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from sksegment._io.channels import find_channel_files, group_channels, parse_channel_path
from sksegment._io.files import IMAGE_SUFFIXES, TIFF_SUFFIXES
from sksegment._io.listing import get_natural_sort_key, list_candidates
from sksegment._io.sequence import LazySequence, as_items, to_object_array
from sksegment._io.volumes.base import MultichannelVolume, VolumeFile
from sksegment._io.volumes.dicom import DicomVolume
from sksegment._io.volumes.dicom_listing import (
    is_dicom,
    is_dicom_index,
    open_dicom_file,
    open_dicom_volumes,
)
from sksegment._io.volumes.formats import find_volume_format, format_readable_formats
from sksegment._io.volumes.grid import VoxelGrid
from sksegment._io.volumes.slices import SliceDirectory
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.paths import PathLike, is_path
from sksegment._utils.progress import track_progress
from sksegment._utils.types import FilesLike, ImagesLike

#: Unsupported volume formats, which are listed so that their error can name the fix.
_UNSUPPORTED_SUFFIXES = {".mgz", ".hdr", ".czi", ".lif", ".nd2"}
_SLICE_SUFFIXES = IMAGE_SUFFIXES - {".npy"}


def open_volume(item: PathLike | Sequence[PathLike]) -> VolumeFile:
    """Open a file, a directory of slices, or a list with one of those for each channel."""
    from sksegment._io.volumes.stacks import TiffStack

    if not is_path(item):
        return MultichannelVolume([open_volume(channel_path) for channel_path in item])  # type: ignore[union-attr]
    path = Path(item).expanduser()
    if volume_format := find_volume_format(path):
        return volume_format.open(path)
    if path.is_dir():
        return _open_directory(path)
    if path.suffix.lower() in TIFF_SUFFIXES:
        return TiffStack(path)
    path.stat()
    if is_dicom_index(path):
        return _open_directory(path.parent)
    if is_dicom(path):
        return open_dicom_file(path)
    if path.suffix.lower() in _SLICE_SUFFIXES:
        raise ValueError(
            f"{path} is a 2-D image. Pass the directory of a volume's slices, or use UNetSegmenter."
        )
    raise ValueError(f"Cannot read {path} as a volume. Convert it to {format_readable_formats()}.")


def _open_directory(path: Path) -> VolumeFile:
    """Open the only DICOM scan under `path`, beside any other files, or its only slice stack."""
    volumes = find_volumes(path)
    volumes = [volume for volume in volumes if isinstance(volume, DicomVolume)] or volumes
    if len(volumes) > 1 or not isinstance(volumes[0], SliceDirectory | DicomVolume):
        names = format_truncated_list([volume.path for volume in volumes])
        raise ValueError(
            f"{path} holds whole volumes, not the slices of one: {names}. Pass one of them, list "
            "them, or load the directory with load_volume_folder."
        )
    return volumes[0]


def _list_volume_files(source: PathLike) -> tuple[list[Path], dict[Path, list[Path]]]:
    """Return the files that may be volumes or slices, and the DICOM files of each directory."""
    suffixes = {*_SLICE_SUFFIXES, *_UNSUPPORTED_SUFFIXES, ".gz"}
    paths = []
    others = []
    for path in list_candidates(source):
        if path.suffix.lower() in suffixes or find_volume_format(path):
            paths.append(path)
        elif path.is_dir():  # a pattern may match the directory of a series
            others += sorted(path.glob("[!.]*"))
        else:
            others.append(path)
    dicom_paths = defaultdict(list)
    for path in dict.fromkeys(others):
        if not is_dicom_index(path) and is_dicom(path):
            dicom_paths[path.parent].append(path)
    if not paths and not dicom_paths:
        raise FileNotFoundError(f"Found no {format_readable_formats()} volume in {source}.")
    return paths, dicom_paths


def find_volumes(
    source: FilesLike, exclude: Callable[[Path], bool] = lambda path: False
) -> list[VolumeFile]:
    """Open the volumes in a directory, pattern or list. A directory of slices is one volume.

    Files for whose absolute path `exclude` is true are not opened, so the result may be empty.
    """
    from sksegment._io.volumes.stacks import TiffStack, is_stack

    volumes: list[VolumeFile] = []
    opened_parts: set[Path] = set()  # the resolved paths of multi-file OME sets

    def should_skip(path: Path) -> bool:
        return exclude(path) or (bool(opened_parts) and path.resolve() in opened_parts)

    def add_volume(item: PathLike | Sequence[PathLike]) -> None:
        volumes.append(volume := open_volume(item))
        if isinstance(volume, TiffStack):
            opened_parts.update(volume.other_parts)

    if not is_path(source):
        for item in source:  # type: ignore[union-attr]
            if not (is_path(item) and should_skip(Path(item).expanduser().absolute())):
                add_volume(item)
        return volumes
    paths, dicom_paths = _list_volume_files(source)
    slices = defaultdict(list)
    skipped = []
    for path in track_progress(paths, "Checking volumes"):
        if should_skip(path):
            continue
        if find_volume_format(path) or is_stack(path):
            add_volume(path)
        elif path.suffix.lower() in _SLICE_SUFFIXES:
            slices[path.parent].append(path)
        else:
            skipped.append(path)
    volume_directories = {Path(volume.path).parent for volume in volumes}
    for directory, files in track_progress(list(dicom_paths.items()), "Checking DICOM series"):
        scans, unused_files = open_dicom_volumes(files)
        volumes += scans
        skipped += unused_files
        if scans:
            volume_directories.add(directory)
    for directory, files in slices.items():
        if directory in volume_directories or len(files) == 1:  # previews and screenshots
            skipped += files
        else:
            volumes.append(SliceDirectory(files))
    if skipped and not volumes:
        open_volume(skipped[0])  # raises an error that explains why it is not a volume
    if skipped:
        message = f"Skipped {len(skipped)} file(s) that are not {format_readable_formats()} volumes"
        warnings.warn(f"{message}: {format_truncated_list(skipped)}.", stacklevel=3)
    return sorted(volumes, key=lambda volume: get_natural_sort_key(volume.path))


def index_volumes(files: Iterable[VolumeFile]) -> dict[Path, VolumeFile]:
    """Return `files` by their logical paths."""
    volumes: dict[Path, VolumeFile] = {}
    for file in files:
        first = volumes.setdefault(file.logical_path, file)
        if first.path != file.path:
            raise ValueError(
                f"The volumes in {first.path} and {file.path} are both named "
                f"{file.logical_path.name}. Move one to another directory."
            )
    return volumes


def parse_channel_name(file: VolumeFile) -> tuple[str, int] | None:
    """Parse a name like nnU-Net's "case_0000" into the case and the channel index."""
    return parse_channel_path(file.logical_path)


def join_channels(files: Sequence[VolumeFile]) -> list[VolumeFile]:
    """Stack the channels of each case, if all `files` are named as channels from 0000."""
    volumes = index_volumes(files)
    if not all(map(parse_channel_path, volumes)) or not find_channel_files(volumes):
        return list(files)
    groups = group_channels(list(volumes)).values()
    return [MultichannelVolume([volumes[path] for path in group]) for group in groups]


def open_volume_items(data: ImagesLike, description: str) -> np.ndarray:
    """Return the items of `data`, with each path or list of channel paths opened as a volume."""

    def open_item(item: object) -> object:
        is_path_list = isinstance(item, list | tuple) and item and all(map(is_path, item))
        if is_path(item) or is_path_list:
            return open_volume(item)  # type: ignore[arg-type]
        return item

    items = as_items(data, description)
    if items.dtype == object:
        return to_object_array(map(open_item, items))
    if items.ndim < 4:
        raise ValueError(
            f"Expected a list of {description} of shape (depth, height, width); got one array of "
            f"shape {items.shape}. Wrap a single volume in a list. For 2-D images, use "
            "UNetSegmenter."
        )
    return items


def find_grid(images: LazySequence, index: int) -> VoxelGrid:
    """Return the voxel grid of sample `index`. That of a plain array has only a size."""
    source = images.open_source(index)
    return source.grid or VoxelGrid(source.size)
