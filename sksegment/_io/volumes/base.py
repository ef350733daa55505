"""The base class of volume files, and views that reorient or stack them."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from sksegment._io.bands import fill_undeclared, omit_undeclared
from sksegment._io.source import DecodedSource, ImageSource, Window, clip_window
from sksegment._io.volumes.grid import AxisPermutation, VoxelGrid, check_same_grid
from sksegment._io.volumes.segments import Segment
from sksegment._utils.types import Size

#: The limit of one read. It allows 2048 x 2048 x 512 voxels of one band.
MAX_VOLUME_VALUES = 1 << 31


def check_volume_size(shape: tuple[int, ...]) -> None:
    """Raise ValueError if a volume of `shape` is empty or too large to read whole."""
    if not 0 < math.prod(shape) <= MAX_VOLUME_VALUES:
        raise ValueError(
            f"its shape is {shape}, but a volume must have 1 to {MAX_VOLUME_VALUES:,} values. "
            "Split it into smaller volumes."
        )


@contextmanager
def wrap_read_errors(path: str | Path) -> Iterator[None]:
    """Re-raise any decoding error as a ValueError that names `path`."""
    Path(path).stat()
    try:
        yield
    except (MemoryError, ImportError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(f"Cannot read the volume {path}: {error}") from error


class VolumeFile(ImageSource):
    """A volume on disk, of which only the header has been read."""

    axes = "ZYX"
    path: str
    #: The name of the volume, which is its `path` unless it spans several files.
    logical_path: Path
    grid: VoxelGrid
    #: For a volume that is read by window, the size of the blocks in which it is stored.
    chunk_size: Size | None = None
    #: The suffix of its results, if that is not its own.
    result_suffix: str | None = None
    #: The segments of a Slicer segmentation, whose layers are the bands.
    segments: tuple[Segment, ...] = ()
    #: Whether its values are labels that were assigned to segment names.
    is_segmentation = False
    #: The difference between adjacent values, if they are stored as scaled integers.
    quantization_step = 0.0

    def __init__(self, path: str | Path, grid: VoxelGrid, bands: int, dtype: np.dtype) -> None:
        self.path = str(Path(path).absolute())
        self.logical_path = Path(self.path)
        self.grid = grid
        self.size = grid.size
        self.spacing = grid.spacing
        self.bands = bands
        self.dtype = dtype.newbyteorder("=")
        if not self.windowed:
            check_volume_size(self.shape)

    @abstractmethod
    def decode(self) -> np.ndarray:
        """Return all (*size, bands) values."""

    def list_inputs(self) -> list[Path]:
        """Return every file that stores a part of the volume."""
        return [Path(self.path)]

    def copy_label_encoding_from(self, file: "VolumeFile") -> None:
        """Declare that this view has the values of `file`."""
        self.is_segmentation = file.is_segmentation
        self.quantization_step = file.quantization_step

    def write_with_same_geometry(self, path: Path, values: np.ndarray) -> None:
        """Write `values` on this volume's grid. A format with no writer gets a TIFF stack."""
        from sksegment._io.volumes.stacks import write_stack

        write_stack(path, values)

    def read(self, window: Window | None = None) -> np.ndarray:
        values = self.decode()
        if values.shape != self.shape:
            raise self._make_changed_error()
        return values[clip_window(window, self.size)].astype(self.dtype, copy=False)

    def _make_changed_error(self) -> ValueError:
        return ValueError(f"{self.path} has changed since it was loaded. Load it again.")

    def __repr__(self) -> str:
        return f"<volume of shape {self.shape} in {self.path}>"


def open_decoded_volume(decode: Callable[[], np.ndarray], file: VolumeFile) -> ImageSource:
    """Return a source with the metadata of `file`, whose values `decode` returns whole."""
    source = DecodedSource(decode, "ZYX")
    source.copy_metadata_from(file)
    source.windowed = False
    return source


class ReorientedVolume(VolumeFile):
    """A view of a volume file in another orientation."""

    def __init__(self, file: VolumeFile, orientation: str | None) -> None:
        super().__init__(file.path, file.grid.reorient(orientation), file.bands, file.dtype)
        self.file = file
        self.band_metadata = file.band_metadata
        self.copy_label_encoding_from(file)

    def decode(self) -> np.ndarray:
        permutation = AxisPermutation.between(self.file.grid.orientation, self.grid.orientation)
        return permutation.apply(self.file.read())

    def list_inputs(self) -> list[Path]:
        return self.file.list_inputs()


def align_to_grid(file: VolumeFile, reference: VolumeFile) -> VolumeFile:
    """Return `file` in the orientation of `reference`. Raise ValueError if the grids differ."""
    orientation = reference.grid.orientation
    if AxisPermutation.between(file.grid.orientation, orientation) != AxisPermutation():
        file = ReorientedVolume(file, orientation)
    check_same_grid(reference.grid, file.grid, f"{reference.path} and {file.path}")
    return file


class MultichannelVolume(VolumeFile):
    """A volume whose bands are stored in separate files."""

    def __init__(self, files: Sequence[VolumeFile]) -> None:
        self.first_file = files[0]
        self.files = [align_to_grid(file, self.first_file) for file in files]
        self.windowed = all(file.windowed for file in self.files)
        self.chunk_size = self.first_file.chunk_size
        bands = sum(file.bands for file in files)
        dtype = np.result_type(*(file.dtype for file in files))
        super().__init__(self.first_file.path, self.first_file.grid, bands, dtype)
        self.logical_path = self.first_file.logical_path
        # The order of the files identifies the bands, so only their calibration is kept.
        self.band_metadata = omit_undeclared(
            [
                band._replace(name="")
                for file in files
                for band in fill_undeclared(file.band_metadata, file.bands)
            ]
        )

    def decode(self) -> np.ndarray:
        return self.read()

    def read(self, window: Window | None = None) -> np.ndarray:
        return np.concatenate([file.read(window) for file in self.files], axis=3)

    def list_inputs(self) -> list[Path]:
        return [path for file in self.files for path in file.list_inputs()]
