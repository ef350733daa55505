"""Read and write NIfTI files with nibabel."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sksegment._io.decoding import OUTPUT_MARKER
from sksegment._io.volumes.base import VolumeFile, wrap_read_errors
from sksegment._io.volumes.grid import VoxelGrid, find_orientation
from sksegment._utils.imports import explain_missing_extra

if TYPE_CHECKING:
    from nibabel import Nifti1Image

#: Millimetres per unit. A file without a unit is in millimetres.
_UNITS = {"meter": 1000.0, "micron": 0.001}


def _load_nifti(path: str | Path) -> "Nifti1Image":
    with explain_missing_extra(f"Reading {path}", "volumes", "nibabel"):
        import nibabel
    return nibabel.load(path, mmap=False)  # type: ignore[return-value]


def _read_grid(image: "Nifti1Image") -> VoxelGrid:
    size = (*image.shape, 1, 1)[:3]
    header = image.header
    unit_name = header.get_xyzt_units()[0]
    unit = _UNITS.get(unit_name, 1.0)
    is_unit_declared = unit_name != "unknown"
    spacing = tuple(np.linalg.norm(image.affine[:3, :3], axis=0).tolist())
    if not (header["sform_code"] or header["qform_code"]):  # the affine is nibabel's default
        return VoxelGrid(size, spacing, unit, is_unit_declared=is_unit_declared)
    orientation = find_orientation(image.affine)
    return VoxelGrid(size, spacing, unit, image.affine, orientation, is_unit_declared)


def _is_scaled(image: "Nifti1Image") -> bool:
    return (image.dataobj.slope, image.dataobj.inter) != (1, 0)  # type: ignore[attr-defined]


class NiftiFile(VolumeFile):
    """A NIfTI volume in its stored axis order. A fourth axis holds the bands."""

    def __init__(self, path: Path) -> None:
        with wrap_read_errors(path):
            image = _load_nifti(path)
            dtype = image.get_data_dtype()
            band_lengths = [length for length in image.shape[3:] if length > 1]
            if dtype.names:  # RGB or RGBA
                band_lengths.append(3)
                dtype = dtype[0]
            if len(band_lengths) > 1 or dtype.kind not in "uif":
                raise ValueError(
                    f"it holds {image.get_data_dtype()} values of shape {image.shape}. Save real "
                    "numbers, with at most one axis of bands."
                )
            if _is_scaled(image):
                if dtype.kind != "f":
                    self.quantization_step = abs(float(image.dataobj.slope))  # type: ignore[attr-defined]
                dtype = np.dtype(np.float32)
            super().__init__(path, _read_grid(image), max(band_lengths, default=1), dtype)

    def decode(self) -> np.ndarray:
        from numpy.lib.recfunctions import structured_to_unstructured

        with wrap_read_errors(self.path):
            image = _load_nifti(self.path)
            values = image.dataobj.get_unscaled()  # type: ignore[attr-defined]
        if self.grid.find_difference(_read_grid(image)):
            raise self._make_changed_error()
        if values.dtype.names:
            values = structured_to_unstructured(values)[..., :3]
        if _is_scaled(image):  # nibabel would scale in float64, at twice the memory
            values = values.astype(np.float32)
            values *= image.dataobj.slope  # type: ignore[attr-defined]
            values += image.dataobj.inter  # type: ignore[attr-defined]
        return values.reshape(*self.size, -1, order="A")

    def write_with_same_geometry(self, path: Path, values: np.ndarray) -> None:
        """Write `values` with the geometry of this volume, and no other field of its header."""
        source = _load_nifti(self.path)
        image = type(source)(values, None, dtype=values.dtype)
        header = image.header
        for field in _GEOMETRY_FIELDS:
            header[field] = source.header[field]
        if values.ndim == 3:
            header.set_intent("label")
        header["descrip"] = OUTPUT_MARKER
        image.to_filename(path)


_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "sform_code", "srow_x", "srow_y", "srow_z", "qform_code"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
