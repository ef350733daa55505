"""Headers, voxels and geometry through SimpleITK, whose (x, y, z) axes are reversed in arrays."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Self

import numpy as np

from sksegment._io.volumes.grid import VoxelGrid, find_orientation
from sksegment._utils.imports import explain_missing_extra

if TYPE_CHECKING:
    from SimpleITK import Image, ImageFileReader

#: ITK's world coordinates run to the left and the back, and NIfTI's to the right and the front.
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_DTYPE_NAMES = (
    *("UInt8", "Int8", "UInt16", "Int16", "UInt32", "Int32", "UInt64", "Int64"),
    *("Float32", "Float64"),
)


def import_simpleitk() -> ModuleType:
    with explain_missing_extra("Reading DICOM, NRRD or MetaImage", "volumes", "SimpleITK nibabel"):
        import SimpleITK
    return SimpleITK


@cache
def _get_dtypes() -> dict[int, np.dtype]:
    sitk = import_simpleitk()
    return {
        getattr(sitk, prefix + name): np.dtype(name.lower())
        for prefix in ("sitk", "sitkVector")
        for name in _DTYPE_NAMES
    }


def get_dtype(header: "ImageFileReader") -> np.dtype:
    if header.GetPixelID() not in _get_dtypes():
        raise ValueError("its values are not real numbers. Save their magnitude.")
    return _get_dtypes()[header.GetPixelID()]


def get_pixel_id(dtype: np.dtype, bands: int) -> int:
    name = next(name for name in _DTYPE_NAMES if name.lower() == dtype.name)
    return getattr(import_simpleitk(), f"sitkVector{name}" if bands > 1 else f"sitk{name}")


class _WritableBuffer:
    """Presents the voxels of an image to NumPy as writable, and keeps the image alive."""

    def __init__(self, image: "Image") -> None:
        self._view = import_simpleitk().GetArrayViewFromImage(image)
        self._image = image
        interface = self._view.__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], False)}


def take_voxels(image: "Image") -> np.ndarray:
    """Return the voxels of `image` without a copy. The caller must not use `image` again."""
    return np.asarray(_WritableBuffer(image))


def read_itk_header(path: str | Path, image_io: str) -> "ImageFileReader":
    """Return a reader that has read the header of `path` with ITK's class `image_io`."""
    reader = import_simpleitk().ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


@dataclass(frozen=True)
class ItkGeometry:
    """The geometry of the first three axes of an ITK image, in ITK's order and coordinates."""

    size: tuple[int, ...]
    spacing: tuple[float, ...]
    origin: tuple[float, ...]
    #: The row-major (3, 3) matrix whose columns are the directions of the axes.
    direction: tuple[float, ...]

    @classmethod
    def from_image(cls, image: "Image | ImageFileReader") -> Self:
        direction = image.GetDirection()
        if (axis_count := image.GetDimension()) > 3:
            direction = tuple(np.reshape(direction, (axis_count, -1))[:3, :3].ravel().tolist())
        return cls(image.GetSize()[:3], image.GetSpacing()[:3], image.GetOrigin()[:3], direction)

    @property
    def affine(self) -> np.ndarray:
        """The matrix from (x, y, z) indices to NIfTI's world coordinates."""
        affine = np.eye(4)
        affine[:3, :3] = np.reshape(self.direction, (3, 3)) * self.spacing
        affine[:3, 3] = self.origin
        return _LPS_TO_RAS @ affine

    def to_grid(self) -> VoxelGrid:
        affine = self.affine[:, [2, 1, 0, 3]]
        return VoxelGrid(self.size[::-1], self.spacing[::-1], 1.0, affine, find_orientation(affine))

    def create_image(self, values: np.ndarray) -> "Image":
        """Return (z, y, x) or (z, y, x, bands) `values` as an image with no other metadata."""
        image = import_simpleitk().GetImageFromArray(values, isVector=values.ndim == 4)
        image.SetSpacing(self.spacing)
        image.SetOrigin(self.origin)
        image.SetDirection(self.direction)
        return image
