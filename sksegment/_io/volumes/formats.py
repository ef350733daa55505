"""The table of formats that a path identifies as a volume.

TIFF stacks, slice directories and DICOM series are not in it, since their content identifies them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from sksegment._io.store_paths import HDF5_SUFFIXES, ZARR_SUFFIXES, is_hdf5_address, is_zarr_address

if TYPE_CHECKING:
    from sksegment._io.volumes.base import VolumeFile


@dataclass(frozen=True)
class VolumeFileFormat:
    """How to recognize and open a format. The opened `VolumeFile` writes its results."""

    name: str
    #: The lowercase suffixes, which are not part of a volume's stem.
    suffixes: tuple[str, ...]
    #: "module:callable" in this package, which takes a path. It is imported on first use.
    opener: str
    #: For a format that is a directory: whether the given directory is one volume.
    is_store: Callable[[Path], bool] | None = None

    def matches(self, path: Path) -> bool:
        if self.is_store is not None:
            return self.is_store(path)
        return path.name.lower().endswith(self.suffixes)

    def open(self, path: Path) -> "VolumeFile":
        return resolve_name(f"{__package__}.{self.opener}")(path)


VOLUME_FORMATS = (
    VolumeFileFormat("NIfTI", (".nii", ".nii.gz"), "nifti:NiftiFile"),
    VolumeFileFormat("NRRD", (".seg.nrrd", ".seg.nhdr", ".nrrd", ".nhdr"), "itk_files:NrrdFile"),
    VolumeFileFormat("MetaImage", (".mha", ".mhd"), "itk_files:MetaImageFile"),
    VolumeFileFormat("HDF5", HDF5_SUFFIXES, "hdf5:HDF5Volume", is_hdf5_address),
    VolumeFileFormat("OME-Zarr", ZARR_SUFFIXES, "ome_zarr:ZarrVolume", is_zarr_address),
)
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
VOLUME_SUFFIXES = (
    *(suffix for entry in VOLUME_FORMATS for suffix in entry.suffixes),
    *DICOM_SUFFIXES,
)


def find_volume_format(path: Path) -> VolumeFileFormat | None:
    """Return the format of the file or store at `path`, or None if the table has none."""
    return next((entry for entry in VOLUME_FORMATS if entry.matches(path)), None)


def is_volume_store(path: Path) -> bool:
    """Return whether `path` is a directory that is one volume, which listings do not enter."""
    return any(entry.is_store is not None and entry.is_store(path) for entry in VOLUME_FORMATS)


def format_readable_formats() -> str:
    """Return the names of all volume formats that are read, for messages."""
    return ", ".join(entry.name for entry in VOLUME_FORMATS) + ", DICOM or TIFF"
