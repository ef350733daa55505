"""Reading images in chunks and strips of bounded size."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from sksegment._io.sequence import LazySequence
from sksegment._io.source import Window, add_band_axis, clip_window
from sksegment._utils.types import Size

#: The fix to suggest when a transform needs a whole scene in memory.
SPLIT_SCENE_HINT = "Split it with sksegment.model_selection.split_scene, or remove that transform."

# Large enough to amortize call overhead, and small in memory. Checkpoint names hash a digest that
# is computed chunk by chunk, so changing this value would change them.
_CHUNK_PIXELS = 1 << 20
# The typical tile height of a file, so that few tiles are decoded twice.
_MAX_STRIP_ROWS = 256
_MAX_STRIP_PIXELS = 1 << 24


def stack_arrays(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return ``np.stack(arrays)``, without copying a single array."""
    if len(arrays) == 1:
        return arrays[0][None]
    return np.stack(arrays)


def iter_image_chunks(
    images: LazySequence, max_pixels: int = _CHUNK_PIXELS
) -> Iterator[tuple[range, np.ndarray]]:
    """Yield the indices and (n, *size, bands) array of runs of images of one shape and dtype."""
    axis_count = images.spatial_axes
    if images.is_dense:
        items = add_band_axis(images.items, 1 + axis_count)
        chunk_length = max(1, max_pixels // math.prod(items.shape[1:-1]))
        for start in range(0, len(items), chunk_length):
            stop = min(start + chunk_length, len(items))
            yield range(start, stop), items[start:stop]
        return
    chunk: list[np.ndarray] = []
    decoded_images = images.map(images.read)
    for index in range(len(images)):
        try:
            image = add_band_axis(next(decoded_images), axis_count)
        except Exception:
            if chunk:  # the images before an invalid one are still predicted
                yield range(index - len(chunk), index), stack_arrays(chunk)
            raise
        if chunk and not _fits_in_chunk(image, chunk, max_pixels):
            yield range(index - len(chunk), index), stack_arrays(chunk)
            chunk = []
        chunk.append(image)
    next(decoded_images, None)  # ends its threads
    yield range(len(images) - len(chunk), len(images)), stack_arrays(chunk)


def _fits_in_chunk(image: np.ndarray, chunk: list[np.ndarray], max_pixels: int) -> bool:
    is_stackable = image.shape == chunk[0].shape and image.dtype == chunk[0].dtype
    return is_stackable and (len(chunk) + 1) * math.prod(image.shape[:-1]) <= max_pixels


def iter_strip_windows(size: Size) -> Iterator[Window]:
    """Yield consecutive strips along the first axis of an image of `size`."""
    length, *row_shape = size
    row_count = max(1, min(_MAX_STRIP_ROWS, _MAX_STRIP_PIXELS // math.prod(row_shape)))
    for start in range(0, length, row_count):
        yield clip_window((slice(start, start + row_count), *[slice(None)] * len(row_shape)), size)
