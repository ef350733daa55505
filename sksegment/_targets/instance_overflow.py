"""Detection of instance ids that have saturated or wrapped around in a small integer type."""

import numpy as np

from sksegment._targets.histogram import count_values
from sksegment._targets.instance_volumes import select_labelled_slice

_MIN_COMPONENT_FRACTION = 0.1  # of an object's largest; smaller ones are annotation errors
#: Deleted objects leave gaps in the ids, so the largest ones are only this close to the limit.
_MAX_ID_GAP = 8
#: An occluded object has two components, and two adjacent ids are split by chance.
_MIN_SPLIT_COUNT = 3


def count_components(label_image: np.ndarray) -> np.ndarray:
    """Count the connected regions of each id from 1, ignoring small fragments.

    Unlabelled voxels may split objects, so a volume that has any is represented by one slice.
    """
    from skimage.measure import label as label_components

    max_id = max(int(label_image.max()), 0)
    if label_image.ndim == 3 and label_image.min() < 0:
        label_image = label_image[select_labelled_slice(label_image)]
    label_image = label_image.clip(0)
    components = label_components(label_image, connectivity=label_image.ndim)
    areas = np.bincount(components.ravel())[1:]
    instance_ids = np.zeros(len(areas) + 1, np.intp)
    instance_ids[components] = label_image
    instance_ids = instance_ids[1:]
    max_areas = np.zeros(instance_ids.max(initial=0) + 1)
    np.maximum.at(max_areas, instance_ids, areas)
    is_counted = areas >= _MIN_COMPONENT_FRACTION * max_areas[instance_ids]
    return np.bincount(instance_ids[is_counted], minlength=max_id + 1)[1:]


def _describe_overflow(label_image: np.ndarray, instance_ids: np.ndarray, limit: int) -> str | None:
    values, areas = count_values(label_image)
    if np.count_nonzero((-limit - 1 <= values) & (values < _MAX_ID_GAP - limit)) > 1:
        return f"wrap around from {limit} to negative values, which are unlabelled"
    component_counts = count_components(label_image)[instance_ids - 1]
    if np.count_nonzero(component_counts[: _MIN_SPLIT_COUNT + 1] > 1) >= _MIN_SPLIT_COUNT:
        return f"wrap around after {limit}, so several objects share each low id"
    # Objects that share the last id form one large component if they touch.
    is_oversized = areas[-1] > 2 * areas[values > 0][:-1].max()
    if values[-1] == limit and (component_counts[-1] >= _MIN_SPLIT_COUNT or is_oversized):
        return f"saturate at {limit}, so several objects share that id"
    return None


def check_no_id_overflow(label_image: np.ndarray, instance_ids: np.ndarray) -> None:
    """Reject a `label_image` whose sorted `instance_ids` have exceeded an 8-bit or 16-bit type."""
    if len(instance_ids) <= _MAX_ID_GAP:
        return
    for dtype in (np.int8, np.uint8, np.int16, np.uint16):
        limit = np.iinfo(dtype).max
        if instance_ids[-2] < limit - _MAX_ID_GAP or instance_ids[-1] > limit:
            continue
        if overflow := _describe_overflow(label_image, instance_ids, limit):
            raise ValueError(
                f"the instance ids {overflow}: the image has more objects than {dtype.__name__} "
                "can number. Export the label image again with a wider type, such as a 32-bit "
                "TIFF. If the objects never touch, renumber them with "
                "skimage.measure.label(label_image)."
            )
