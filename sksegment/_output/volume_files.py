"""The names and files of a volume's results, which have its format and its grid."""

import json
from pathlib import Path

import numpy as np

from sksegment._io.channels import get_case_path, split_file_name
from sksegment._io.files import TIFF_SUFFIXES
from sksegment._io.volumes.base import MultichannelVolume, VolumeFile
from sksegment._io.volumes.chunked import ChunkedVolume
from sksegment._io.volumes.slices import SliceDirectory
from sksegment._io.volumes.stacks import TiffStack
from sksegment._utils.paths import atomic_path


def get_template(volume: VolumeFile) -> VolumeFile:
    """Return the file whose format and grid the results of `volume` get."""
    return volume.first_file if isinstance(volume, MultichannelVolume) else volume


def _has_spacing_file(volume: VolumeFile) -> bool:
    return isinstance(volume, TiffStack) and volume.spacing_file is not None


def _get_slice_name(path: Path, suffix: str) -> str:
    return path.stem + (".tif" if path.suffix.lower() in TIFF_SUFFIXES else suffix)


def list_volume_outputs(
    volume: VolumeFile, name: Path, slice_suffix: str, *, proba: bool, multilabel: bool = False
) -> list[Path]:
    """Return the paths of the labels, the spacing file if any, and the probabilities.

    The labels of a directory of slices have one file for each slice, which has `slice_suffix`
    unless the slice is a TIFF. A `multilabel` mask is always one file.
    """
    path = volume.logical_path
    if isinstance(volume, MultichannelVolume):
        path = get_case_path(path)
    stem, suffix = split_file_name(path)
    template = get_template(volume)
    if isinstance(template, ChunkedVolume):
        stem = "_".join([stem, *Path(template.requested_member).parts])
    suffix = template.result_suffix or suffix
    names = [f"{stem}{suffix}"]
    if multilabel:
        names = [stem + (".seg.nrrd" if suffix == ".nrrd" else suffix or ".tif")]
    elif isinstance(template, SliceDirectory):
        names = [f"{stem}/{_get_slice_name(path, slice_suffix)}" for path in template.files]
    if _has_spacing_file(template):
        names.append(f"{stem}.json")
    if proba:
        names.append(f"{stem}_probabilities{suffix or '.tif'}")
    return [name.parent / output_name for output_name in names]


def get_label_path(volume: VolumeFile, paths: list[Path]) -> Path:
    """Return the file or directory of the labels, given the outputs of `volume`."""
    return paths[0].parent if isinstance(get_template(volume), SliceDirectory) else paths[0]


def write_volume(template: VolumeFile, path: Path, values: np.ndarray) -> None:
    with atomic_path(path) as temporary_path:
        template.write_with_same_geometry(temporary_path, values)


def write_spacing_file(template: VolumeFile, paths: list[Path]) -> None:
    """Write the spacing file among the outputs `paths`, if `template` has one."""
    if _has_spacing_file(template):
        with atomic_path(paths[1]) as temporary_path:
            temporary_path.write_text(json.dumps({"spacing": template.spacing}), "utf-8")
