"""Deep image segmentation, classification and box detection as scikit-learn estimators."""

from typing import TYPE_CHECKING

import lazy_loader

from sksegment._utils.imports import explain_missing_packages, pause_garbage_collector

if TYPE_CHECKING:
    from sksegment._serialization import *  # noqa: F403
    from sksegment._tasks.anomaly import *  # noqa: F403
    from sksegment._tasks.automatic import *  # noqa: F403
    from sksegment._tasks.classification import *  # noqa: F403
    from sksegment._tasks.detection import *  # noqa: F403
    from sksegment._tasks.ensemble import *  # noqa: F403
    from sksegment._tasks.instance import *  # noqa: F403
    from sksegment._tasks.prompt import *  # noqa: F403
    from sksegment._tasks.semantic import *  # noqa: F403
    from sksegment._tasks.volume import *  # noqa: F403

__version__ = "0.3.0"

_SUBMODULES = [
    "datasets",
    "instances",
    "metrics",
    "model_selection",
    "plot",
    "proposals",
    "runtime",
    "transforms",
]
_NAMES_BY_PACKAGE = {
    "_serialization": ["export_onnx", "load_model", "predict_to_folder", "save_model"],
    "_tasks.anomaly": ["AnomalySegmenter"],
    "_tasks.automatic": ["AutoSegmenter"],
    "_tasks.classification": ["CNNDigitClassifier"],
    "_tasks.detection": ["BoxDetector", "ProposalDetector"],
    "_tasks.ensemble": ["EnsembleSegmenter"],
    "_tasks.instance": ["InstanceSegmenter"],
    "_tasks.prompt": ["PromptSegmenter"],
    "_tasks.semantic": [
        "FCNSegmenter",
        "FeatureSegmenter",
        "SegNetSegmenter",
        "SelfTrainingSegmenter",
        "TorchSegmenter",
        "UNetSegmenter",
    ],
    "_tasks.volume": ["VolumeSegmenter"],
}
_import_attribute, _, _lazy_names = lazy_loader.attach(__name__, _SUBMODULES, _NAMES_BY_PACKAGE)
__all__ = [name for name in _lazy_names if name not in _SUBMODULES]


def __getattr__(name: str) -> object:
    """Import `name` on first use, so that metrics, readers and plots load without torch."""
    with explain_missing_packages(f"sksegment.{name}"), pause_garbage_collector():
        return _import_attribute(name)


def __dir__() -> list[str]:
    return [*_lazy_names, "__version__"]
