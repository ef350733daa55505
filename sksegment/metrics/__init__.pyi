from ._anomalies import evaluate_anomalies
from ._boundary import bf_score
from ._box_scorers import average_precision_scorer, box_iou_scorer, make_box_scorer
from ._detection import (
    average_precision_score,
    box_iou_score,
    evaluate_detection,
)
from ._instances import (
    evaluate_instances,
    instance_score,
    panoptic_quality_score,
)
from ._overlap import (
    confusion_matrix,
    dice_score,
    iou_score,
    jaccard_score,
    pixel_accuracy_score,
    precision_score,
    recall_score,
)
from ._report import Report
from ._scorers import (
    bf_scorer,
    dice_scorer,
    instance_scorer,
    iou_scorer,
    jaccard_scorer,
    make_mask_scorer,
)
from ._segmentation import evaluate_segmentation
from ._surface import surface_distance

__all__ = [
    "Report",
    "average_precision_score",
    "average_precision_scorer",
    "bf_score",
    "bf_scorer",
    "box_iou_score",
    "box_iou_scorer",
    "confusion_matrix",
    "dice_score",
    "dice_scorer",
    "evaluate_anomalies",
    "evaluate_detection",
    "evaluate_instances",
    "evaluate_segmentation",
    "instance_score",
    "instance_scorer",
    "iou_score",
    "iou_scorer",
    "jaccard_score",
    "jaccard_scorer",
    "make_box_scorer",
    "make_mask_scorer",
    "panoptic_quality_score",
    "pixel_accuracy_score",
    "precision_score",
    "recall_score",
    "surface_distance",
]
