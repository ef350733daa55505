"""A DICOM series or multi-frame file as a volume, whose results are NIfTI files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sksegment._io.decoding import OUTPUT_MARKER
from sksegment._io.volumes.base import VolumeFile, wrap_read_errors
from sksegment._io.volumes.dicom_geometry import DicomHeader, has_positions, stack_slices
from sksegment._io.volumes.grid import VoxelGrid
from sksegment._io.volumes.itk import get_pixel_id, import_simpleitk, take_voxels


class DicomVolume(VolumeFile):
    """Rescaled values as (slice, row, column, bands). The path of a series is its directory."""

    result_suffix = ".nii.gz"

    def __init__(self, headers: Sequence[DicomHeader]) -> None:
        """Take the slices of one series in any order, or one multi-frame file."""
        is_series = len(headers) > 1
        path = headers[0].path.parent if is_series else headers[0].path
        with wrap_read_errors(path):
            if headers[0].attributes["Modality"] == "SEG":
                raise ValueError("it is a DICOM segmentation. Export it as .seg.nrrd or NIfTI.")
            self.geometry = headers[0].geometry
            if is_series:
                headers, self.geometry = stack_slices(headers)
            elif headers[0].frame_count == 1:
                raise ValueError("it is one DICOM slice. Pass the directory of its series.")
            grid = self.geometry.to_grid()
            if is_series and not has_positions(headers):
                grid = VoxelGrid(grid.size)
            # Each slice may have its own rescale slope, and so its own dtype.
            dtype = np.result_type(*{header.dtype for header in headers})
            if dtype.kind == "f":  # ITK rescales to float64, at twice the memory
                dtype = np.dtype(np.float32)
            super().__init__(path, grid, headers[0].bands, dtype)
        self.files = [header.path.absolute() for header in headers]

    def decode(self) -> np.ndarray:
        sitk = import_simpleitk()
        if len(self.files) == 1:
            reader = sitk.ImageFileReader()
            reader.SetFileName(self.path)
        else:
            reader = sitk.ImageSeriesReader()
            reader.SetFileNames(list(map(str, self.files)))
            reader.SetSpacingWarningRelThreshold(1.0)  # the spacing has been validated
        reader.SetImageIO("GDCMImageIO")
        reader.SetOutputPixelType(get_pixel_id(self.dtype, self.bands))
        with wrap_read_errors(self.path):
            image = reader.Execute()
        if not np.allclose(image.GetOrigin(), self.geometry.origin):
            raise self._make_changed_error()
        values = take_voxels(image)
        return values.reshape(*values.shape[:3], -1)

    def list_inputs(self) -> list[Path]:
        return self.files

    def write_with_same_geometry(self, path: Path, values: np.ndarray) -> None:
        """Write a NIfTI file with the geometry of this volume, and none of its attributes."""
        from nibabel import Nifti1Image

        affine = self.geometry.affine
        image = Nifti1Image(values.swapaxes(0, 2), affine, dtype=values.dtype)
        image.set_qform(affine, "scanner")
        image.set_sform(affine, "scanner")
        image.header.set_xyzt_units("mm")
        if values.ndim == 3:
            image.header.set_intent("label")
        image.header["descrip"] = OUTPUT_MARKER
        image.to_filename(path)
