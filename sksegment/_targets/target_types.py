"""Inference of the target type, for functions that accept any target."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from sksegment._io.files import IMAGE_SUFFIXES
from sksegment._io.frames.opening import is_video
from sksegment._io.sequence import LazySequence, as_items
from sksegment._io.source import ImageSource
from sksegment._targets.image_instances import LazyInstances
from sksegment._targets.volume_masks import contains_volumes
from sksegment._utils.paths import is_path
from sksegment._utils.types import TargetLike


def infer_target_type(y: TargetLike | None) -> str:
    """Return "masks", "instances", "boxes", or "labels" for image-level targets.

    Instance label images outside a dict are indistinguishable from masks, and return "masks".
    """
    if y is None:
        return "labels"
    if isinstance(y, LazyInstances):
        return "instances"
    if isinstance(y, LazySequence):
        return "masks"
    first = as_items(y, "targets")[0]
    if is_path(first):
        is_raster = Path(first).suffix.lower() in IMAGE_SUFFIXES or contains_volumes([first])
        is_raster = is_raster or is_video(first)
        return "masks" if is_raster else "labels"
    if isinstance(first, ImageSource):
        return "masks"
    if isinstance(first, Mapping):
        return "instances" if "instances" in first or "masks" in first else "boxes"
    if np.shape(first) == (5,):
        return "boxes"
    return "masks" if np.ndim(first) > 1 else "labels"
