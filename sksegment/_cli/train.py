"""``sksegment train``."""

import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.model_selection import GroupKFold, cross_val_score

import sksegment
from sksegment._cli.console import make_printable, print_stderr
from sksegment._cli.dataset_detection import load_dataset
from sksegment._cli.detected_dataset import DetectedDataset
from sksegment._cli.label_options import LabelOptions
from sksegment._cli.label_request import LabelRequest, get_target_type
from sksegment._cli.models import check_output_file, get_task
from sksegment._io.checks import read_image_sizes
from sksegment._tasks.automatic.estimator import AutoSegmenter, describe_choice, set_parameters
from sksegment._utils.model_formats import has_onnx_suffix
from sksegment.model_selection import split_scene

#: Images with a longer side than this are photographs rather than glyphs.
_MAX_GLYPH_SIDE = 64
_PHOTO_ENCODER = "convnext_atto.d2_in1k"
#: A scene is split into about this many blocks for each fold, so that every fold has most classes.
_BLOCKS_PER_FOLD = 5
_SCORE_NAMES = {
    "masks": "mean IoU",
    "volumes": "mean Dice",
    "instances": "instance score",
    "boxes": "average precision",
    "classes": "accuracy",
    "anomalies": "image AUROC",
}


def _choose_estimator(detected: DetectedDataset) -> tuple[BaseEstimator, str | None]:
    """Return the estimator for the `detected` data set, and the reason unless `fit` finds it."""
    X = detected.dataset.data
    match detected.task:
        case "instances":
            return sksegment.InstanceSegmenter(), "each object has an outline of its own"
        case "anomalies":
            return sksegment.AnomalySegmenter(), "it needs no example of a defect"
        case "boxes":
            return sksegment.BoxDetector(), "objects are marked by boxes"
        case "classes" if np.median(read_image_sizes(X).max(axis=1)) > _MAX_GLYPH_SIDE:
            model = sksegment.CNNDigitClassifier(encoder=_PHOTO_ENCODER)
            return model, "each image has one class, and they are large enough for an encoder"
        case "classes":
            return sksegment.CNNDigitClassifier(), "each small image has one class"
    return AutoSegmenter(), None


def _list_tasks(estimator: BaseEstimator) -> list[str]:
    """Return the values of `get_task` that an unfitted `estimator` can have after its fit."""
    return ["masks", "volumes"] if isinstance(estimator, AutoSegmenter) else [get_task(estimator)]


def _create_named_estimator(name: str, task: str) -> BaseEstimator:
    classes = (getattr(sksegment, public) for public in sksegment.__all__ if public[0].isupper())
    trainable = (cls for cls in classes if cls is not sksegment.PromptSegmenter)
    suitable = {cls.__name__: cls for cls in trainable if task in _list_tasks(cls())}
    suitable.pop("TorchSegmenter", None)  # it takes code, which no model file holds
    if name not in suitable:
        raise ValueError(
            f"For {task}, --estimator must be one of {', '.join(suitable)}; got {name!r}."
        )
    return suitable[name]()


def _cross_validate(estimator: BaseEstimator, detected: DetectedDataset, fold_count: int) -> None:
    X: Any = detected.dataset.data
    y: Any = detected.dataset.target
    groups = detected.dataset.get("groups")
    if detected.task == "anomalies":
        raise ValueError(
            "--cv does not apply to anomalies, whose threshold already comes from held-out images. "
            "Omit it, and score the model with: sksegment evaluate."
        )
    if "crs" in detected.dataset and detected.task in ("scene", "strokes"):  # one scene
        side = math.isqrt(int(read_image_sizes(X).prod()) // (_BLOCKS_PER_FOLD * fold_count))
        X, y, groups = split_scene(X, y, side)
    # Images of one subdirectory are correlated, so splitting them would inflate the score.
    is_grouped = (
        groups is not None and len(set(groups)) >= fold_count and detected.task != "classes"
    )
    cv_options = (
        {"cv": GroupKFold(fold_count), "groups": groups} if is_grouped else {"cv": fold_count}
    )
    scores = cross_val_score(estimator, X, y, error_score="raise", **cv_options)
    fold_scores = ", ".join(f"{score:.3f}" for score in scores)
    score_name = _SCORE_NAMES[get_target_type(detected.task)]
    print(f"Cross-validated {score_name}: {scores.mean():.3f} ({fold_scores})", flush=True)


def _is_unmodified_model(path: Path) -> bool:
    try:
        sksegment.load_model(path)  # verifies the format and the checksum
    except ValueError:
        return False
    return True


def _save_model(estimator: Any, label_options: LabelOptions, path: Path) -> None:
    estimator.label_options_ = label_options.to_dict()
    sksegment.save_model(estimator, path)


def run_command(options: Namespace) -> int:
    if has_onnx_suffix(options.output):
        raise ValueError(
            f"train writes a safetensors file; got -o {options.output}. Give -o model.safetensors, "
            f"and then run: sksegment export model.safetensors -o {options.output}"
        )
    path = check_output_file(options, _is_unmodified_model)
    detected = load_dataset(options.paths, LabelRequest.from_arguments(options))
    estimator, reason = _choose_estimator(detected)
    if options.estimator:
        estimator = _create_named_estimator(options.estimator, get_target_type(detected.task))
        reason = "--estimator names it"
    if detected.declares_classes:
        # An explicit value skips the checks of `fit` for labels that belong to another task.
        estimator.set_params(ignore_index=detected.dataset.target.schema.ignore)
    if detected.options.multilabel is True:
        estimator.set_params(multilabel=True)
    if options.max_time is not None:
        estimator.set_params(max_time=options.max_time)
    set_parameters(estimator, dict(options.param))
    X = detected.dataset.data
    print(make_printable(f"Found {len(X)} image(s), labelled by {detected.description}."))
    task_reason = "--task names it" if options.task else detected.task_reason
    print(f"The task is {detected.task}, because {task_reason}.", flush=True)
    if reason is not None:
        print(f"Chose {type(estimator).__name__}, because {reason}.", flush=True)
    if options.cv is not None:
        _cross_validate(estimator, detected, options.cv)
    try:
        estimator.fit(X, detected.dataset.target)
    except BaseException:
        if hasattr(estimator, "classes_"):
            _save_model(estimator, detected.options, path)
            print_stderr(f"Training was interrupted. Saved the partly trained model to {path}.")
        raise
    _save_model(estimator, detected.options, path)
    if isinstance(estimator, AutoSegmenter):
        print(f"Chose {describe_choice(estimator)}.")
    print(f"Saved {path}.")
    return 0
