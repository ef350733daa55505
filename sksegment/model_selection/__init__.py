"""Choose what to label, find wrong labels, split scenes and tune thresholds."""

from sksegment._utils.imports import explain_missing_packages

with explain_missing_packages(__name__):
    from sksegment.model_selection._active_learning import choose_to_label
    from sksegment.model_selection._blocks import split_scene
    from sksegment.model_selection._label_errors import rank_label_errors
    from sksegment.model_selection._threshold import tune_threshold

__all__ = [
    "choose_to_label",
    "rank_label_errors",
    "split_scene",
    "tune_threshold",
]
