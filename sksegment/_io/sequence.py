"""The lazy sequence behind every set of images or masks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image

from sksegment._io.bands import BandMetadata
from sksegment._io.frames.base import Frame
from sksegment._io.frames.opening import is_frame_file
from sksegment._io.geo import has_rasterio
from sksegment._io.metadata import NO_METADATA, SampleMetadata, attach_metadata, get_metadata
from sksegment._io.source import DecodedSource, ImageSource, MappedSource
from sksegment._utils.params import is_int
from sksegment._utils.paths import is_path
from sksegment._utils.progress import parallel_map
from sksegment._utils.types import Verbosity

if TYPE_CHECKING:
    from sksegment._targets.schema import LabelSchema

#: A longer string is pixel data, not a path, and is omitted from error messages.
_MAX_PATH_LENGTH = 1024


class SampleReader(ABC):
    """Reads the items of a lazy sequence with the settings that a loader resolved for the set."""

    #: 2 for images, and 3 for volumes.
    spatial_axes: int = 2
    #: The meaning of the labels, if a loader has resolved it.
    schema: "LabelSchema | None" = None

    @abstractmethod
    def __call__(self, item: Any, keep: bool = False) -> np.ndarray:
        """Return the array of `item`. `keep` allows the decoded file to be cached."""

    def open(self, item: Any) -> ImageSource | None:
        """Return a source with the same values, or None if `item` can only be read whole."""
        return item if isinstance(item, ImageSource) else None

    def read_band_metadata(self, item: Any) -> BandMetadata:
        """Return the metadata of the bands of the array that this reader returns for `item`."""
        return ()

    def read_metadata(self, item: Any) -> SampleMetadata:
        """Return the geometry that `item` declares, with the schema of this reader."""
        if isinstance(item, ImageSource):
            georeference = (
                item.georeference if has_rasterio() else None
            )  # reading it needs rasterio
            return SampleMetadata(self.schema, item.grid, item.spacing, georeference)
        metadata = get_metadata(item) or NO_METADATA
        return metadata if metadata.schema is self.schema else replace(metadata, schema=self.schema)


@dataclass(frozen=True)
class _MappedReader(SampleReader):
    reader: SampleReader
    convert: Callable[[np.ndarray], np.ndarray]
    spatial_axes: int = 2
    schema: "LabelSchema | None" = None

    def __call__(self, item: Any, keep: bool = False) -> np.ndarray:
        return self.convert(self.reader(item, keep))

    def open(self, item: Any) -> ImageSource | None:
        source = self.reader.open(item)
        return None if source is None else MappedSource(source, self.convert)

    def read_metadata(self, item: Any) -> SampleMetadata:
        return replace(self.reader.read_metadata(item), schema=self.schema)


def to_object_array(items: Iterable[object]) -> np.ndarray:
    """Return a 1-D object array of `items`, even if NumPy could stack them."""
    return np.fromiter(items, dtype=object)


class ArrayCollector:
    """Collects `count` arrays into one dense array, or an object array once their shapes differ."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.filled_count = 0
        self.array = np.empty(0)

    def add(self, stack: np.ndarray) -> None:
        """Append the samples along the first axis of `stack`."""
        self._ensure_capacity(stack)
        destination = self.array[self.filled_count : self.filled_count + len(stack)]
        if self.array.dtype == object:
            destination[:] = to_object_array(item.copy() for item in stack)
        elif stack.ndim == 4 and stack.strides[3] > stack.strides[2]:
            for band in range(stack.shape[3]):  # much faster than an interleaving copy
                destination[..., band] = stack[..., band]
        else:
            destination[:] = stack
        self.filled_count += len(stack)

    def _ensure_capacity(self, stack: np.ndarray) -> None:
        """Allocate or convert `array` so that its shape and dtype can hold `stack`."""
        if not self.filled_count:
            self.array = np.empty((self.count, *stack.shape[1:]), stack.dtype)
        if self.array.dtype != object and self.array.shape[1:] != stack.shape[1:]:
            collected = self.array[: self.filled_count].copy()
            self.array = np.empty(self.count, object)
            self.array[: self.filled_count] = to_object_array(collected)
        self.array = self.array.astype(np.promote_types(self.array.dtype, stack.dtype), copy=False)


def as_items(data: object, description: str) -> np.ndarray:
    """Return a container of samples as a dense or 1-D object array, without copying pixels."""
    if is_frame_file(data):
        return to_object_array([data])
    if is_path(data) or isinstance(data, Image.Image | ImageSource):
        raise ValueError(
            f"Expected several {description}; got the single {data!r}. Wrap it in a list, or read "
            "a directory with a loader from sksegment.datasets."
        )
    if isinstance(data, np.ma.MaskedArray) and data.ndim > 2 and data.mask.any():
        items = to_object_array(data)  # each sample keeps its mask
    elif hasattr(data, "__array__"):
        items = _unpack_array(np.asarray(data))
    elif isinstance(data, Iterable) and not isinstance(data, dict):
        items = to_object_array(data)
    else:
        raise ValueError(f"Expected an array or list of {description}; got {type(data).__name__}.")
    if items.ndim == 0 or len(items) == 0:
        raise ValueError(f"Expected at least one sample; got no {description}.")
    return items


def _unpack_array(items: np.ndarray) -> np.ndarray:
    if items.dtype.kind == "U":  # paths
        items = items.astype(object)
    if items.dtype == object and items.shape[1:] == (1,):  # a single-column table
        return items[:, 0]
    if items.dtype == object and items.ndim > 2:  # np.array(equal_masks, dtype=object)
        return np.array(items.tolist())
    return items


def normalize_sample_key(key: Any) -> Any:
    """Strip the Ellipsis with which scikit-learn indexes samples."""
    if isinstance(key, tuple) and len(key) == 2 and key[1] is Ellipsis:
        return key[0]
    return key


class LazySequence:
    """Images or masks that are read on access.

    An integer index returns an array with the sample's metadata. A slice, index array or boolean
    mask returns another lazy sequence, which pickles as its paths. ``np.asarray`` reads all
    samples.
    """

    def __init__(self, items: np.ndarray, reader: SampleReader) -> None:
        self.items = items
        self.reader = reader

    def __len__(self) -> int:
        return len(self.items)

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    @property
    def is_dense(self) -> bool:
        """Whether the items are one dense array."""
        return self.items.dtype != object

    @property
    def has_frames(self) -> bool:
        """Whether some item is a frame of a video or a time-lapse."""
        return not self.is_dense and any(type(item) is Frame for item in self.items)

    @property
    def spatial_axes(self) -> int:
        return self.reader.spatial_axes

    @property
    def schema(self) -> "LabelSchema | None":
        return self.reader.schema

    def open_source(self, index: int) -> ImageSource:
        """Return sample `index` as a source, which has its metadata and reads by window."""
        item = self.items[index]
        source = self.reader.open(item)
        if source is not None:
            return source
        axes = "ZYX"[-self.spatial_axes :]
        metadata = get_metadata(item) or NO_METADATA
        if metadata.bands:
            metadata = replace(metadata, bands=self.read_band_metadata(index))
        return DecodedSource(partial(self.read, index, cache=True), axes, metadata=metadata)

    def read_band_metadata(self, index: int) -> BandMetadata:
        """Return the metadata of the bands of sample `index`, without decoding it."""
        try:
            return self.reader.read_band_metadata(self.items[index])
        except ValueError as error:
            raise ValueError(f"In {self.format_sample(index)}: {error}") from error

    def map_pixels(
        self, convert: Callable[[np.ndarray], np.ndarray], schema: "LabelSchema | None" = None
    ) -> Self:
        """Return a lazy view through `convert`, which must be pixelwise and picklable."""
        return type(self)(
            self.items, _MappedReader(self.reader, convert, self.spatial_axes, schema)
        )

    def format_sample(self, index: int) -> str:
        """Return the index and path of a sample, for error messages."""
        item = self.items[index]
        if isinstance(item, Frame):
            return f"sample {index} (frame {item.frame_index} of {item.path})"
        if isinstance(item, ImageSource):
            item = item.path
        if not is_path(item) or len(str(item)) > _MAX_PATH_LENGTH:
            return f"sample {index}"
        return f"sample {index} ({item})"

    def format_samples(self, indices: range) -> str:
        """Return the names of the first and last sample of `indices`, for error messages."""
        if len(indices) == 1:
            return self.format_sample(indices[0])
        return f"{self.format_sample(indices[0])} to {self.format_sample(indices[-1])}"

    def read(self, index: int, cache: bool = False) -> np.ndarray:
        """Return the array of sample `index`. It may be shared, and must not be modified."""
        try:
            return self.reader(self.items[index], cache)
        except ValueError as error:
            raise ValueError(f"In {self.format_sample(index)}: {error}") from error

    def _read_with_metadata(self, index: int) -> np.ndarray:
        array = self.read(index, cache=True)
        if not array.flags.writeable:
            array = array.copy()
        return attach_metadata(array, self.reader.read_metadata(self.items[index]))

    def map[T](
        self,
        func: Callable[[int], T],
        progress_label: str | None = None,
        verbose: Verbosity = "auto",
    ) -> Iterator[T]:
        """Yield `func(index)` for every sample, in parallel where files must be decoded."""
        indices = range(len(self))
        if indices and isinstance(self.items[0], np.ndarray):
            return map(func, indices)
        if self.has_frames:  # a decoder has its own threads, and is fastest in order
            return map(func, indices)
        return parallel_map(func, indices, progress_label, verbose)

    def __getitem__(self, key: Any) -> np.ndarray | Self:
        key = normalize_sample_key(key)
        if is_int(key):
            return self._read_with_metadata(key)
        if isinstance(key, tuple):
            raise IndexError("A lazy sequence has one axis. Read it with np.asarray first.")
        return type(self)(self.items[key], self.reader)

    def __iter__(self) -> Iterator[np.ndarray]:
        return self.map(self._read_with_metadata)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        collector = ArrayCollector(len(self))
        for array in self.map(self.read, "Reading"):
            collector.add(array[None])
        return np.asarray(collector.array, dtype=dtype)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} samples>"


class FrameSequence(LazySequence):
    """The frames of a video or a stack, which may be images or labels."""

    @property
    def times(self) -> np.ndarray:
        """The time of each frame in seconds, or NaN if the file declares none."""
        return np.array([frame.time for frame in self.items], float)
