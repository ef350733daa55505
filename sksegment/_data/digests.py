"""Digests that identify an image by its shape and pixel values, whatever its file or dtype.

Model files store them, so a change to the values needs a new format version. A digest is a 53-bit
integer in a float64, because only arrays of floats are stored as tensors.
"""

import math
from functools import cache

import numpy as np

from sksegment._data.chunks import iter_strip_windows
from sksegment._io.overview import sample_pixels
from sksegment._io.sequence import LazySequence
from sksegment._io.source import ArraySource, ImageSource

#: An image with more values may be read by window, so only evenly spaced windows are hashed.
_MAX_HASHED_VALUES = 1 << 26
#: Blocks of this many 64-bit words fit in a core's L1 cache. A prime is no multiple of a row.
_BLOCK_WORDS = 4093
#: The number of values of each image that show, in most cases, that it does not fit in uint8.
_PROBED_VALUES = 64
#: The increment and the multipliers of SplitMix64.
_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.array([0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


@cache
def _get_weights() -> np.ndarray:
    """Return odd pseudo-random words. NumPy's generators may change between its releases."""
    words = np.arange(1, _BLOCK_WORDS + 1, dtype=np.uint64) * _INCREMENT
    for shift, multiplier in zip((30, 27), _MULTIPLIERS):
        words = (words ^ words >> shift) * multiplier
    return (words ^ words >> 31) | 1


def _sum_blocks(data: np.ndarray) -> np.ndarray:
    """Return the sum of the zero-padded blocks of each row of bytes, as 64-bit words."""
    count, length = data.shape
    block_count, remainder = divmod(length, 8 * _BLOCK_WORDS)
    if not block_count and not length % 8:
        return data.view(np.uint64)
    words = np.zeros((count, min(math.ceil(length / 8), _BLOCK_WORDS)), np.uint64)
    words.view(np.uint8)[:, :remainder] = data[:, length - remainder :]
    if block_count:
        blocks = data[:, : length - remainder].view(np.uint64)
        words += blocks.reshape(count, block_count, _BLOCK_WORDS).sum(axis=1)
    return words


def _hash_rows(rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a weighted sum of all words of each row. hashlib would take as long as decoding."""
    words = _sum_blocks(np.ascontiguousarray(rows).view(np.uint8))
    # Without this, a word's top byte would affect only the top byte of the sum.
    mixed = words >> 29
    mixed ^= words
    weights = _get_weights()
    hashes = mixed @ weights[: words.shape[1]]
    hashes += np.array(shape, np.uint64) @ weights[-len(shape) :]
    return (hashes >> 11).astype(np.float64)


def _fits_in_uint8(rows: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (rows.astype(np.uint8) == rows).all(axis=1)


def _hash_values(images: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Hash each of `images` as uint8 if that represents its values, and otherwise as float32."""
    rows = images.reshape(len(images), -1)
    if rows.dtype == np.uint8:
        return _hash_rows(rows, shape)
    digests = _hash_rows(rows.astype(np.float32, copy=False), shape)
    step = rows.shape[1] // _PROBED_VALUES | 1
    candidates = np.flatnonzero(_fits_in_uint8(rows[:, ::step]))
    if len(candidates):
        indices = candidates[_fits_in_uint8(rows[candidates])]
        digests[indices] = _hash_rows(rows[indices].astype(np.uint8), shape)
    return digests


def compute_source_digest(source: ImageSource, subsample: np.ndarray | None = None) -> float:
    """Return the digest of `source`. `subsample` is its `sample_pixels`, if that has been read."""
    if not source.windowed:
        return float(compute_chunk_digests(source.read()[None])[0])
    if math.prod(source.shape) > _MAX_HASHED_VALUES:
        pixels = sample_pixels(source) if subsample is None else subsample
    else:
        pixels = np.concatenate(
            [source.read(window) for window in iter_strip_windows(source.size)]
        )[None]
    return float(_hash_values(pixels, source.shape)[0])


def compute_chunk_digests(chunk: np.ndarray) -> np.ndarray:
    """Return the digest of each image in an (n, *size, bands) array."""
    if chunk[0].size <= _MAX_HASHED_VALUES:
        return _hash_values(chunk, chunk.shape[1:])
    axes = "ZYX"[2 - chunk.ndim :]
    subsamples = [sample_pixels(ArraySource(image, axes)) for image in chunk]
    return _hash_values(np.concatenate(subsamples), chunk.shape[1:])


def compute_image_digests(images: LazySequence) -> np.ndarray:
    """Read `images`, and return the digest of each."""
    digests = images.map(lambda index: compute_source_digest(images.open_source(index)))
    return np.fromiter(digests, np.float64)
