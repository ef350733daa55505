"""The target of anomaly detection: masks of defects, or one label for each image."""

import numpy as np

from sksegment._io.sequence import LazySequence, as_items
from sksegment._targets.masks import check_masks
from sksegment._targets.schema import LabelSchema
from sksegment._targets.target_types import infer_target_type
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.types import TargetLike

ANOMALY_SCHEMA = LabelSchema.from_names(["good", "anomalous"])


def check_anomaly_target(y: TargetLike) -> LazySequence | np.ndarray:
    """Return masks, in which positive values are anomalous, or whether each image is anomalous."""
    target = y if isinstance(y, LazySequence) else as_items(y, "targets")
    if infer_target_type(target) != "labels":
        return check_masks(target)
    labels = np.asarray(target).tolist()
    if invalid_labels := [label for label in labels if label not in (0, 1)]:
        raise ValueError(
            "y must hold masks, or 0 for each good image and 1 for each anomalous one; got "
            f"{format_truncated_list(sorted(set(map(str, invalid_labels))))}."
        )
    return np.array(labels, bool)


def find_anomalous_images(y: TargetLike) -> np.ndarray:
    """Return whether each image has the label 1, or a positive pixel in its mask."""
    target = check_anomaly_target(y)
    if isinstance(target, np.ndarray):
        return target
    return np.array([target.read(index).max() > 0 for index in range(len(target))])
