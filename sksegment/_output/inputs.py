"""The input files of a prediction, and the names that their results get."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from sksegment._io.channels import join_image_channels
from sksegment._io.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, read_header
from sksegment._io.frames.base import Frame
from sksegment._io.frames.opening import group_by_file, is_frame_file
from sksegment._io.listing import list_files
from sksegment._io.raster import StackedSource
from sksegment._io.scenes import group_band_files, open_scene
from sksegment._io.sidecars import find_band_sidecars
from sksegment._io.source import ImageSource
from sksegment._io.store_images import StoreImage
from sksegment._io.store_paths import ZARR_SUFFIXES, get_stored_path, is_store
from sksegment._io.volumes.base import VolumeFile
from sksegment._io.volumes.opening import find_volumes, join_channels, parse_channel_name
from sksegment._output.errors import USER_ERRORS
from sksegment._output.manifest import Manifest
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.paths import PathLike, is_path
from sksegment._utils.types import FilesLike


def make_absolute(path: PathLike) -> Path:
    """Do not resolve symbolic links, since results are named after the link."""
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def get_input_path(item: object) -> Path:
    """Return the absolute path of an item of a lazy sequence."""
    path = item.path if isinstance(item, ImageSource) else item
    if not is_path(path):
        raise ValueError(
            "Results are named after their files, so X must be paths. Use write_mask for arrays."
        )
    return make_absolute(path)


def list_input_files(item: object) -> list[Path]:
    """Return every file that stores a part of an item of a lazy sequence."""
    if isinstance(item, Frame):
        return list(map(Path, item.file.paths))
    if isinstance(item, StoreImage):
        item = item.volume
    if isinstance(item, VolumeFile):
        return list(map(make_absolute, item.list_inputs()))
    if isinstance(item, StackedSource):
        paths = [get_input_path(source if source.path else item) for source in item.sources]
    else:
        paths = [get_input_path(item)]
    return paths + [sidecar for path in paths for sidecar in find_band_sidecars(path)]


def find_inputs(
    source: FilesLike, spatial_axes: int, n_bands: int, band_names: Sequence[str] | None = None
) -> list[Any]:
    """Return the images, scenes or volumes in `source`, except earlier predictions' results."""
    is_result = _create_result_filter()
    items = find_volumes(source, is_result) if spatial_axes == 3 else _list_images(source)
    inputs: list[Any] = [item for item in items if not is_result(list_input_files(item)[0])]
    if not inputs:
        raise FileNotFoundError(
            f"Found only results of earlier predictions in {source}. To use them as inputs, copy "
            "them to another directory."
        )
    if spatial_axes == 2:
        return _join_image_files(inputs, n_bands, band_names)
    # For a model of one band, scan_0000 and scan_0001 are two cases.
    channel_indices = {channel[1] for channel in map(parse_channel_name, inputs) if channel}
    if channel_indices == {0} or inputs[0].bands < n_bands:
        return join_channels(inputs)
    return inputs


def _join_image_files(
    paths: list[Path], n_bands: int, band_names: Sequence[str] | None
) -> list[Any]:
    """Join the files that are bands of one image. A video or time-lapse is never such a file."""
    frame_files = dict.fromkeys(filter(is_frame_file, paths))
    files = [path for path in paths if path not in frame_files]
    images: list[Any] = join_image_channels(files, n_bands)
    if files and len(images) == len(files) and band_names and _are_band_files(files, n_bands):
        images = list(map(open_scene, group_band_files(files, tuple(band_names))))
    if not frame_files:
        return images
    order = {make_absolute(path): index for index, path in enumerate(paths)}
    return sorted([*images, *frame_files], key=lambda item: order.get(get_input_path(item), 0))


def _list_images(source: FilesLike) -> list[Path]:
    """List images and videos. A VRT is read only if named, since its directory holds its parts."""
    names = [source] if isinstance(source, str | os.PathLike) else list(source)
    if names and all(Path(name).suffix.lower() == ".vrt" for name in names):
        return list_files(source, {".vrt"})
    return list_files(source, IMAGE_SUFFIXES.union(VIDEO_SUFFIXES, ZARR_SUFFIXES))


def _are_band_files(paths: list[Path], n_bands: int) -> bool:
    try:
        return all(read_header(path).bands < n_bands for path in paths)
    except USER_ERRORS:  # an invalid file is reported later
        return False


def list_original_files(paths: Sequence[Path]) -> list[Path]:
    """Return the `paths` that are not results of earlier predictions."""
    is_result = _create_result_filter()
    return [path for path in paths if not is_result(path)]


def _create_result_filter() -> Callable[[Path], bool]:
    """Return a predicate for whether a manifest lists a file. An edited mask is still a result."""

    @cache
    def list_results(directory: Path) -> frozenset[Path]:
        try:
            return frozenset(directory / name for name in Manifest.load(directory).digests)
        except PermissionError:  # another user's manifest in a shared parent directory
            return frozenset()

    def is_result(path: Path) -> bool:
        path = get_stored_path(path)
        return any(
            alias in list_results(directory)
            for alias in {path, path.resolve()}
            for directory in alias.parents
        )

    return is_result


def resolve_root(root: PathLike | None, source: object, items: Sequence[object]) -> Path:
    """Return `root`, or the directory `source`, or the directory that holds all `items`."""
    paths = [get_input_path(items[run.start]) for run in group_by_file(items)]
    if root is None and is_path(source) and make_absolute(source).is_dir():
        root = None if is_store(make_absolute(source)) else source
    if root is None or make_absolute(root) in paths:  # the directory of one volume's slices
        root = os.path.commonpath([path.parent for path in paths])
    root = make_absolute(root)
    if outside_paths := [path for path in paths if not path.is_relative_to(root)]:
        raise ValueError(
            f"The images {format_truncated_list(outside_paths)} are not under root={root}."
        )
    return root
