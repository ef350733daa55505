"""The number of spatial axes of images that come without labels."""

from sksegment._io.checks import check_images
from sksegment._io.metadata import get_metadata
from sksegment._io.sequence import LazySequence, as_items
from sksegment._io.source import ImageSource
from sksegment._targets.volume_masks import contains_volumes
from sksegment._utils.params import Constraint, check_param, is_int
from sksegment._utils.paths import is_path
from sksegment._utils.types import ImagesLike

_AXIS_COUNT = Constraint("2 or 3", lambda value: is_int(value) and value in (2, 3))


def check_images_or_volumes(X: ImagesLike, spatial_axes: int | str = "auto") -> LazySequence:
    """Validate `X`. With "auto", a plain array of three axes is an image with bands."""
    check_param("spatial_axes", spatial_axes, "auto", _AXIS_COUNT)
    if spatial_axes != "auto":
        return check_images(X, spatial_axes=int(spatial_axes))
    if isinstance(X, LazySequence):
        return X
    items = as_items(X, "images")
    return check_images(items, spatial_axes=3 if _is_volume(items[0]) else 2)


def _is_volume(item: object) -> bool:
    if is_path(item) or isinstance(item, ImageSource):
        return contains_volumes([item])
    metadata = get_metadata(item)
    return getattr(item, "ndim", 0) == 4 or (metadata is not None and metadata.grid is not None)
