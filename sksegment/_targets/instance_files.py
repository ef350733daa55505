"""Reading of instance label images from arrays, files, and one mask file per object."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sksegment._io.cache import decode_cached
from sksegment._io.files import ImageFile, is_file
from sksegment._io.volumes.base import VolumeFile
from sksegment._io.volumes.slices import SliceDirectory
from sksegment._targets.labels import as_labels
from sksegment._targets.mask_files import unpack_mask
from sksegment._targets.volume_masks import VolumeMaskReader


def read_label_image(item: Any, cache: bool = False) -> np.ndarray:
    """Return one label image as 2-D integers. It may be shared, so it must not be modified."""
    if hasattr(item, "draw"):
        return item.draw()
    if is_file(item):
        return _read_instance_ids(item, cache)
    array = np.asanyarray(item)
    if array.ndim == 3 and array.shape[2] > 1:
        raise ValueError(
            f"a label image must be a (height, width) array; got the shape {array.shape}. Pass one "
            'mask per object as {"masks": ..., "labels": ...}, and color label images as files. '
            "Label images and label volumes cannot be mixed."
        )
    return as_labels(array)


def read_label_volume(item: Any) -> np.ndarray:
    """Return one label volume as 3-D integers. It may be shared, so it must not be modified."""
    if isinstance(item, SliceDirectory):
        return np.stack([read_label_image(path) for path in item.files])
    if isinstance(item, VolumeFile):
        return VolumeMaskReader()(item)
    if np.ndim(item) == 2:
        raise ValueError(
            "a label volume must be a (depth, height, width) array; got the shape "
            f"{np.shape(item)}. Label images and label volumes cannot be mixed."
        )
    return as_labels(item, 3)


def _read_instance_ids(file: ImageFile, keep: bool) -> np.ndarray:
    """Return the ids, palette indices, grey levels or 0xRRGGBB colors in `file`."""
    image = decode_cached(file, keep)
    if image.is_lossy:
        raise ValueError(
            "the label image has lossy compression, such as JPEG, which corrupts instance ids. "
            "Export it again as PNG or TIFF. If it is a photograph, the images and the label "
            "images are swapped."
        )
    if image.nodata == 0:  # GIS tools declare the background of polygons as no-data
        image = replace(image, nodata=None)
    encoding, instance_ids = unpack_mask(image)
    if encoding.mode in ("rgb", "filled") and instance_ids.all():
        raise ValueError(
            "the label image is in color but has no black, which is the background. Paint the "
            "background black, or save the instance ids as grey levels. If it is a "
            "photograph, the images and the label images are swapped."
        )
    return instance_ids


def stack_objects(masks: Iterable[np.ndarray], size: tuple[int, ...]) -> np.ndarray:
    """Merge boolean `masks` into one label image, with ids from 1 and small objects on top."""
    objects = [np.flatnonzero(mask) for mask in masks]
    image = np.zeros(size, np.int32)
    for index in np.argsort([-len(pixels) for pixels in objects], kind="stable"):
        image.flat[objects[index]] = index + 1
    return image


@dataclass(frozen=True)
class ObjectMaskFiles:
    """A label image of `size` that is stored as one binary mask file per object."""

    paths: tuple[Path, ...]
    size: tuple[int, ...]

    def draw(self) -> np.ndarray:
        return stack_objects(map(self._read_object, self.paths), self.size)

    def _read_object(self, path: Path) -> np.ndarray:
        try:
            instance_ids = read_label_image(path)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        is_foreground = instance_ids > 0
        if (instance_ids[is_foreground] != instance_ids.max()).any():
            raise ValueError(
                f"{path} is one of several files for its image, so it must contain one object, but "
                "it has several numbers. Provide one label image per image, or one binary mask "
                "file per object."
            )
        return is_foreground
