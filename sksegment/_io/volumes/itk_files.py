"""Read and write NRRD and MetaImage files with SimpleITK."""

import glob
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sksegment._io.volumes.base import VolumeFile, wrap_read_errors
from sksegment._io.volumes.grid import UNIT_LENGTHS, VoxelGrid
from sksegment._io.volumes.itk import (
    ItkGeometry,
    get_dtype,
    import_simpleitk,
    read_itk_header,
    take_voxels,
)
from sksegment._io.volumes.segments import Segment, format_segments, parse_segments

#: The fields that SimpleITK does not report are searched in this many leading bytes, which hold
#: the header of a segmentation with a hundred segments.
_MAX_HEADER_BYTES = 1 << 16
_DATA_FILE_FIELD = re.compile(r"^(?:data ?file:|ElementDataFile *=) *(.*?)\s*$", re.M | re.I)
_NRRD_UNIT_FIELD = re.compile(r'^(?:space )?units:.*?"([^"]+)"', re.M)


class _ItkFile(VolumeFile):
    """A volume as (z, y, x, bands). A fourth axis or the components of a voxel are the bands."""

    _image_io: str

    def __init__(self, path: Path) -> None:
        with wrap_read_errors(path):
            header = read_itk_header(path, self._image_io)
            size = header.GetSize()
            band_lengths = (*size[3:], header.GetNumberOfComponents())
            if len(size) < 3:
                raise ValueError("it is a 2-D image. Convert it to TIFF, and use UNetSegmenter.")
            if sum(length > 1 for length in band_lengths) > 1:
                raise ValueError(
                    f"its size is {size} with {band_lengths[-1]} component(s). Save it with at "
                    "most one axis of bands."
                )
            self.geometry = ItkGeometry.from_image(header)
            super().__init__(
                path, self._read_grid(path), math.prod(band_lengths), get_dtype(header)
            )
            keys = [key for key in header.GetMetaDataKeys() if key.startswith("Segment")]
            fields = {key: header.GetMetaData(key) for key in keys}
            self.segments = parse_segments(fields, self.bands)

    def _read_grid(self, path: Path) -> VoxelGrid:
        return replace(self.geometry.to_grid(), is_unit_declared=False)

    def decode(self) -> np.ndarray:
        sitk = import_simpleitk()
        with wrap_read_errors(self.path):
            image = sitk.ReadImage(self.path, imageIO=self._image_io)
        if ItkGeometry.from_image(image) != self.geometry:
            raise self._make_changed_error()
        values = take_voxels(image)
        if math.prod(image.GetSize()[3:]) > 1:
            return np.moveaxis(values.reshape(-1, *self.size), 0, 3)
        return values.reshape(*self.size, -1)

    def list_inputs(self) -> list[Path]:
        path = Path(self.path)
        text = _read_header_text(path)
        field = _DATA_FILE_FIELD.search(text)
        if field is None or field[1].upper() == "LOCAL":
            return [path]
        names = [field[1]]
        if field[1].startswith("LIST"):
            names = text[field.end() :].splitlines()
        elif numbered := re.match(r"(.*)%\d*d(\S*) ", field[1]):
            pattern = "[0-9]*".join(map(glob.escape, numbered.groups()))
            names = sorted(glob.glob(pattern, root_dir=path.parent))  # noqa: PTH207
        data_paths = (path.parent / name.strip() for name in names)
        return [path, *filter(Path.is_file, data_paths)]

    def write_with_same_geometry(self, path: Path, values: np.ndarray) -> None:
        self._write(path, values, {})

    def _write(self, path: Path, values: np.ndarray, fields: dict[str, str]) -> None:
        image = self.geometry.create_image(values)
        for key, text in fields.items():
            image.SetMetaData(key, text)
        try:
            import_simpleitk().WriteImage(image, str(path), True, imageIO=self._image_io)
        except RuntimeError as error:
            raise OSError(f"Cannot write the result of {self.path}: {error}") from error


def _read_header_text(path: Path) -> str:
    with path.open("rb") as file:
        header = re.split(rb"\n\r?\n", file.read(_MAX_HEADER_BYTES), maxsplit=1)[0]
    return header.decode(errors="surrogateescape")


class MetaImageFile(_ItkFile):
    _image_io = "MetaImageIO"
    result_suffix = ".mha"


class NrrdFile(_ItkFile):
    _image_io = "NrrdImageIO"
    result_suffix = ".nrrd"

    def _read_grid(self, path: Path) -> VoxelGrid:
        """Omit the geometry that is only ITK's default, and add the unit, which ITK ignores."""
        grid = super()._read_grid(path)
        text = _read_header_text(path)
        if not re.search(r"^space ?directions:", text, re.M):
            has_spacing = re.search(r"^spacings:", text, re.M)
            grid = VoxelGrid(grid.size, grid.spacing if has_spacing else None)
        field = _NRRD_UNIT_FIELD.search(text)
        unit = UNIT_LENGTHS.get(field[1].lower()) if field else None
        return replace(grid, unit=unit or 1.0, is_unit_declared=unit is not None)

    def write_segmentation(
        self, path: Path, labels: np.ndarray, segments: Sequence[Segment]
    ) -> None:
        """Write `labels` with the fields from which Slicer reads names and colors."""
        self._write(path, labels, format_segments(segments, self.geometry.size))
