"""The base class of volumes in chunked stores, which are read and written by window."""

import math
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from sksegment._io.sinks import WindowSink
from sksegment._io.source import Window, clip_window, get_window_size
from sksegment._io.store_paths import StoreAddress, parse_store_address
from sksegment._io.volumes.base import VolumeFile, check_volume_size, wrap_read_errors
from sksegment._io.volumes.grid import VoxelGrid
from sksegment._utils.types import Size

#: The words in the name of a dataset of labels.
_LABEL_WORDS = re.compile(
    r"(?<![a-z])(labels?|masks?|seg|segmentations?|gt|ground_?truth|annotations?|instances?)"
    r"(?![a-z])",
    re.IGNORECASE,
)
#: Tiles are not aligned with chunks, so a chunk on a border is rewritten. Small ones limit that.
_RESULT_CHUNK_SIZE = (64, 64, 64)


class ChunkedArray(Protocol):
    """An array of h5py or zarr."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, key: Window, /) -> np.ndarray: ...

    def __setitem__(self, key: Window, values: np.ndarray, /) -> None: ...


@dataclass(frozen=True)
class AxisLayout:
    """The mapping between a stored array and (depth, height, width, bands)."""

    #: One letter of "tczyx" for each stored axis.
    axes: str
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        axes = set(self.axes)
        if not len(axes) == len(self.axes) == len(self.shape) or not {*"yx"} <= axes <= {*"tczyx"}:
            raise ValueError(
                f"it declares the axes {self.axes!r} for the shape {self.shape}. Declare y, x and "
                "any of t, c and z, once each."
            )
        if self._get_length("t") > 1 and self._get_length("z") > 1:
            raise ValueError(
                f"its axes are {self.axes} of shape {self.shape}, but a volume has one axis of "
                "slices. Save each time point as a dataset."
            )

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> Self:
        """Without declared axes, the bands are the shorter of the outer two of four axes."""
        if len(shape) <= 3:
            return cls("zyx"[-len(shape) :], shape)
        if shape[:-4] not in ((), (1,)) or shape[-4] == shape[-1] > 1:
            raise ValueError(
                f"it declares no axes for its shape {shape}. Add an axistags attribute, or save "
                "it as (depth, height, width, bands)."
            )
        axes = "tczyx" if shape[-4] < shape[-1] else "tzyxc"
        return cls(axes[-len(shape) :], shape)

    def _get_length(self, axis: str) -> int:
        return dict(zip(self.axes, self.shape)).get(axis, 1)

    @property
    def spatial_axes(self) -> str:
        """The depth axis may also be time, as in a TIFF stack."""
        return "tyx" if self._get_length("t") > 1 else "zyx"

    @property
    def size(self) -> Size:
        return tuple(map(self._get_length, self.spatial_axes))

    @property
    def bands(self) -> int:
        return self._get_length("c")

    def select_spatial[T](self, values: Sequence[T], default: T) -> tuple[T, ...]:
        """Return the depth, height and width entries of `values`, which has one for each axis."""
        by_axis = dict(zip(self.axes, values, strict=True))
        return tuple(by_axis.get(axis, default) for axis in self.spatial_axes)

    def expand_spatial[T](self, values: Sequence[T], default: T) -> tuple[T, ...]:
        """Return an entry for each stored axis from the depth, height and width `values`."""
        by_axis = dict(zip(self.spatial_axes, values))
        return tuple(by_axis.get(axis, default) for axis in self.axes)

    @property
    def _order(self) -> list[int]:
        """The stored axes in the order of depth, height, width, bands and the remaining one."""
        axes = dict.fromkeys(self.spatial_axes + "ctz")
        return [self.axes.index(axis) for axis in axes if axis in self.axes]

    def read_window(self, array: ChunkedArray, window: Window) -> np.ndarray:
        values = array[self.expand_spatial(window, slice(None))].transpose(self._order)
        return values.reshape(*get_window_size(window), self.bands)

    def write_window(self, array: ChunkedArray, window: Window, values: np.ndarray) -> None:
        lengths = dict(zip(self.spatial_axes, values.shape), c=self.bands)
        values = values.reshape([lengths.get(self.axes[axis], 1) for axis in self._order])
        values = values.transpose(np.argsort(self._order).tolist())
        array[self.expand_spatial(window, slice(None))] = values

    def with_bands(self, bands: int) -> "AxisLayout":
        """Return this layout for `bands` bands. A new band axis follows time, as in OME-Zarr."""
        axes = self.axes
        if bands > 1 and "c" not in axes:
            index = int(axes.startswith("t"))
            axes = f"{axes[:index]}c{axes[index:]}"
        shape = tuple(bands if axis == "c" else self._get_length(axis) for axis in axes)
        return AxisLayout(axes, shape)

    @property
    def result_chunks(self) -> tuple[int, ...]:
        return tuple(map(min, self.expand_spatial(_RESULT_CHUNK_SIZE, 1), self.shape))


@dataclass(frozen=True)
class StoreSink:
    """Writes each window to an array of a new store."""

    array: ChunkedArray
    layout: AxisLayout
    dtype: np.dtype
    close: Callable[[], None]
    discard: Callable[[], None]

    def write(self, window: Window, values: np.ndarray) -> None:
        self.layout.write_window(self.array, window, values.astype(self.dtype, copy=False))


@dataclass(frozen=True)
class ResultContent:
    """What a result store holds: labels with their colours, or a band for each class."""

    dtype: np.dtype
    bands: int = 1
    #: The RGB colour of each label. None for probabilities.
    colors: Mapping[int, Sequence[int]] | None = None


def choose_member(store: Path, shapes: Mapping[str, tuple[int, ...]], as_labels: bool) -> str:
    """Return the only dataset of `shapes`, or else the only image or the only labels."""
    if not shapes:
        raise ValueError("it holds no array of numbers with the axes of an image.")
    if len(shapes) == 1:
        return next(iter(shapes))
    names = [name for name in shapes if bool(_LABEL_WORDS.search(name)) == as_labels]
    if len(names) == 1:
        return names[0]
    listing = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
    raise ValueError(
        f"it holds several datasets that may be the {'labels' if as_labels else 'image'}: "
        f"{listing}. Append one to the path, as in {store.name}/{(names or [*shapes])[0]}."
    )


def create_grid_from_attributes(layout: AxisLayout, attributes: Mapping[str, object]) -> VoxelGrid:
    """Return the grid of `element_size_um`, which Fiji's HDF5 plugin and PlantSeg write."""
    if "element_size_um" not in attributes:
        return VoxelGrid(layout.size)
    lengths = np.ravel(np.asarray(attributes["element_size_um"], float)).tolist()
    if len(lengths) != 3 or not all(0 < length < math.inf for length in lengths):
        return VoxelGrid(layout.size)
    return VoxelGrid(layout.size, tuple(lengths), 1e-3)


class ChunkedVolume(VolumeFile):
    """One dataset of a store. Its `path` is that of the store, which stays closed between reads."""

    windowed = True
    #: The path within the store that the user gave, and that of the dataset that it resolves to.
    requested_member: str
    member: str
    layout: AxisLayout

    def __init__(self, path: Path, as_labels: bool = False) -> None:
        """Open the dataset at `path`, or the image or the labels of the group there."""
        self._read_header(parse_store_address(path) or StoreAddress(path), as_labels)

    @abstractmethod
    def _read_header(self, address: StoreAddress, as_labels: bool) -> None:
        """Set `member`, `layout` and `chunk_size`, and call `_set_header`."""

    def _set_header(self, address: StoreAddress, grid: VoxelGrid, dtype: np.dtype) -> None:
        if dtype.kind not in "buif" or 0 in self.layout.shape:
            raise ValueError(
                f"it holds {dtype} values of shape {self.layout.shape}. Save real numbers."
            )
        self.requested_member = address.member
        super().__init__(address.store, grid, self.layout.bands, dtype)

    @abstractmethod
    def _open_array(self) -> AbstractContextManager[ChunkedArray]: ...

    @abstractmethod
    def create_sink(self, path: Path, content: ResultContent) -> WindowSink:
        """Create a store at `path` with the format, axes and geometry of this volume."""

    def open_labels(self) -> Self:
        """Return the labels that the address of this volume holds, which may be this dataset."""
        labels = type(self)(Path(self.path, self.requested_member), as_labels=True)
        labels.requested_member = labels.member
        return labels

    def list_inputs(self) -> list[Path]:
        return [Path(self.path, self.requested_member)]

    def decode(self) -> np.ndarray:
        return self.read()

    def read(self, window: Window | None = None) -> np.ndarray:
        window = clip_window(window, self.size)
        with wrap_read_errors(self.path), self._open_array() as array:
            check_volume_size((*get_window_size(window), self.bands))
            if array.shape != self.layout.shape:
                raise ValueError("it has changed since it was loaded. Load it again.")
            return self.layout.read_window(array, window).astype(self.dtype, copy=False)

    def __repr__(self) -> str:
        return f"<volume of shape {self.shape} in {Path(self.path, self.member)}>"


def select_labels[T](item: T) -> T:
    """Return the labels of a store that also holds their image, and any other `item` itself."""
    return item.open_labels() if isinstance(item, ChunkedVolume) else item


def pair_within_stores(
    volumes: Sequence[VolumeFile], masks: Sequence[VolumeFile]
) -> dict[VolumeFile, VolumeFile]:
    """Pair each volume with the labels in its own store. Return no pair if no store has both."""
    mask_by_store = {mask.path: mask for mask in masks if isinstance(mask, ChunkedVolume)}
    pairs: dict[VolumeFile, VolumeFile] = {
        volume: mask
        for volume in volumes
        if isinstance(volume, ChunkedVolume)
        and (mask := mask_by_store.get(volume.path)) is not None
        and mask.member != volume.member
    }
    if pairs and (unpaired := [volume for volume in volumes if volume not in pairs]):
        raise ValueError(
            f"{unpaired[0].path} holds no labels, unlike {next(iter(pairs)).path}. Add them, or "
            "list only the stores that have labels."
        )
    return pairs
