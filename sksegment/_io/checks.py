"""Validation of sets of images, and of their consistency with targets and sample weights."""

from collections.abc import Sized
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from sksegment._io.band_names import BandNames
from sksegment._io.decoding import format_shape
from sksegment._io.files import read_header
from sksegment._io.frames.opening import expand_frame_files
from sksegment._io.inspection import create_image_reader
from sksegment._io.reader import LAYOUT_HINT, ImageReader
from sksegment._io.sequence import LazySequence, as_items, to_object_array
from sksegment._io.store_images import open_store_images
from sksegment._io.volumes.opening import open_volume_items
from sksegment._io.volumes.slices import SliceDirectory
from sksegment._utils.paths import is_path
from sksegment._utils.types import ImagesLike, Size

#: The error for a lazy sequence with other spatial axes, by the expected number of axes.
_SPATIAL_AXES_ERRORS = {
    2: "Expected 2-D images, but X holds volumes. Use VolumeSegmenter.",
    3: "Expected volumes, but X holds 2-D images. Use UNetSegmenter, or load volumes with "
    "load_volume_folder.",
}


def check_images(
    X: ImagesLike,
    bands: int | None = None,
    spatial_axes: int = 2,
    band_names: BandNames | None = None,
) -> LazySequence:
    """Validate `X`, and return it as a lazy sequence of images with 2 or 3 `spatial_axes`.

    `bands` is the band count that a fitted model expects. 2-D files are converted to it where that
    is lossless. Every volume must have it, or by default the band count of the first volume,
    once the model's `band_names` are selected from it.
    """
    if isinstance(X, LazySequence) and X.spatial_axes != spatial_axes:
        raise ValueError(_SPATIAL_AXES_ERRORS[spatial_axes])
    if spatial_axes == 3:
        return _open_volumes(X, bands, band_names)
    if isinstance(X, LazySequence):
        if bands is None or not isinstance(X.reader, ImageReader):
            return X
        return LazySequence(X.items, replace(X.reader, bands=bands))
    items = as_items(X, "images")
    if items.dtype == object:
        items = to_object_array(open_store_images(expand_frame_files(items)))
        return LazySequence(items, create_image_reader(items, bands))
    if items.ndim not in (3, 4):
        raise ValueError(
            "Expected images of shape (n, height, width) or (n, height, width, bands); got "
            f"{items.shape}. Wrap a single image in a list, and reshape flat rows. Volumes are "
            "for VolumeSegmenter."
        )
    images = LazySequence(items, ImageReader())
    images.read(0)  # validates the shape and dtype, which all samples share
    return images


def _open_volumes(X: ImagesLike, bands: int | None, band_names: BandNames | None) -> LazySequence:
    if isinstance(X, LazySequence):
        volumes = X
    else:
        volumes = LazySequence(open_volume_items(X, "volumes"), ImageReader(spatial_axes=3))
        for item in volumes.items:
            if isinstance(item, SliceDirectory):
                item.band_metadata = item.slices.read_band_metadata(0)
    if band_names is not None and isinstance(volumes.reader, ImageReader):
        volumes = LazySequence(volumes.items, replace(volumes.reader, band_names=band_names))
    for index in range(1 if volumes.is_dense else len(volumes)):
        volumes.read_band_metadata(index)  # raises if a named band is missing
        shape = volumes.open_source(index).shape
        bands = bands or shape[-1]
        check_bands(shape, bands, volumes.format_sample(index))
    return volumes


def read_image_sizes(images: LazySequence) -> np.ndarray:
    """Return the spatial size of every image, without decoding any file."""
    if images.is_dense:
        return np.tile(images.items.shape[1 : 1 + images.spatial_axes], (len(images), 1))

    def read_size(index: int) -> Size:
        item = images.items[index]
        if is_path(item) and images.spatial_axes == 2:
            return read_header(item).size
        return images.open_source(index).size

    return np.array([read_size(index) for index in range(len(images))])


def check_bands(shape: tuple[int, ...], expected: int, name: str) -> None:
    """Raise ValueError unless the (*size, bands) `shape` has the `expected` band count."""
    bands = shape[-1]
    if bands == expected:
        return
    hint = "Give all images the same bands (channels)."
    if shape[0] == expected:
        hint = LAYOUT_HINT
    if bands == 1:
        hint += " If X is one image, wrap it in a list."
    raise ValueError(
        f"Expected {expected} band(s), as in training, but {name} has {bands}: its shape is "
        f"{shape}. {hint}"
    )


def check_same_size(shape: tuple[int, ...], mask_size: Size, name: str) -> None:
    """Raise ValueError unless the image `shape`, which may end in bands, matches `mask_size`."""
    size = shape[: len(mask_size)]
    if size == mask_size:
        return
    hint = "Masks are never resized to fit: export them at the size of their images."
    if len(size) == 2 and size == mask_size[::-1]:
        hint = (
            "Files are rotated by their EXIF orientation; if the mask was drawn on the unrotated "
            "image, remove that tag or rotate the mask."
        )
    elif shape[1:] == mask_size:
        hint = LAYOUT_HINT
    raise ValueError(
        f"The image of {name} is {format_shape(size)} but its mask is {format_shape(mask_size)}. "
        f"{hint}"
    )


def check_same_length(images: Sized, targets: Sized, target_name: str = "y") -> None:
    if len(images) != len(targets):
        raise ValueError(
            f"Found inconsistent numbers of samples: {len(images)} images, and {len(targets)} in "
            f"{target_name}. Give one entry for each image."
        )


def check_sample_weight(weights: ArrayLike | None, samples: Sized) -> np.ndarray | None:
    if weights is None:
        return None
    weights = np.asarray(weights, dtype=np.float64)
    if weights.ndim != 1:
        raise ValueError(f"sample_weight must have shape (n_samples,); got {weights.shape}.")
    check_same_length(samples, weights, "sample_weight")
    if not np.isfinite(weights).all() or weights.min() < 0 or weights.max() == 0:
        raise ValueError("sample_weight must be finite, non-negative and not all zero.")
    return weights
