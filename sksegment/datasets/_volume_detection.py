"""Whether the files of a data set are volumes or 2-D images."""

import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from sksegment._io.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from sksegment._io.frames.opening import is_frame_file
from sksegment._io.listing import list_candidates, list_files
from sksegment._io.store_paths import is_store
from sksegment._io.volumes.dicom_listing import is_dicom
from sksegment._io.volumes.formats import find_volume_format
from sksegment._utils.types import FilesLike


def list_files_if_any(source: FilesLike, suffixes: Collection[str]) -> list[Path]:
    """List files without warnings, since the chosen loader reports those that it cannot read."""
    with warnings.catch_warnings(action="ignore"), suppress(FileNotFoundError):
        return list_files(source, suffixes)
    return []


def list_images_if_any(source: FilesLike) -> list[Path]:
    """Return the image and video files in `source`."""
    return list_files_if_any(source, IMAGE_SUFFIXES.union(VIDEO_SUFFIXES))


def has_volume_files(source: FilesLike) -> bool:
    """Return whether `source` has a format that only the volume readers open."""
    paths = list_candidates(source)
    others = [path for path in paths if path.suffix.lower() not in IMAGE_SUFFIXES]
    volumes = list(filter(find_volume_format, others))
    if not all(map(is_store, volumes)):
        return True
    # Among many images, an HDF5 file holds something else, such as a network's weights.
    min_count = max(1, len(paths) - len(others))
    return len(volumes) >= min_count or (len(others) >= min_count and any(map(is_dicom, others)))


def has_stacks(source: FilesLike) -> bool:
    from sksegment._io.volumes.stacks import is_stack  # tifffile is slow to import

    return any(map(is_stack, list_files_if_any(source, IMAGE_SUFFIXES)[:1]))


def is_volume_dataset(
    images: FilesLike, labels: FilesLike, has_frames: Callable[[Path], bool] = is_frame_file
) -> bool:
    """Return whether `labels` are label volumes. Directories of slices count as 2-D images.

    If the first image `has_frames`, the pages of a label stack are frames.
    """
    if has_volume_files(labels):
        return True
    image_files = list_images_if_any(images)
    if not image_files:
        return has_volume_files(images)
    return not has_frames(image_files[0]) and has_stacks(labels)
