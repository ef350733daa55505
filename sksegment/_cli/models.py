"""A loaded model file, and the check of a command's output file."""

import tempfile
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import sksegment
from sksegment._utils.imports import import_without_gc
from sksegment._utils.model_formats import is_onnx_file
from sksegment._utils.pipelines import split_pipeline
from sksegment._utils.types import ImagesLike

#: The value of ``--task`` for each task of the model registry.
_TASKS = {
    "semantic": "masks",
    "instance": "instances",
    "detection": "boxes",
    "classification": "classes",
    "anomaly": "anomalies",
}


def get_spatial_axes(estimator: Any) -> int:
    return estimator._input_policy.spatial_axes


def get_task(estimator: Any) -> str:
    """Return the ``--task`` of an estimator. Strokes and scenes are "masks"."""
    task = _TASKS[estimator._task_name]
    return "volumes" if task == "masks" and get_spatial_axes(estimator) == 3 else task


@dataclass(frozen=True)
class LoadedModel:
    #: The content of the file: an estimator, a runtime model, or `steps` and then `estimator`.
    pipeline: Any
    steps: list[Any]
    estimator: Any
    task: str

    @classmethod
    def from_options(cls, options: Namespace) -> Self:
        path = Path(options.model).expanduser()
        package = import_without_gc("sksegment.runtime") if is_onnx_file(path) else sksegment
        pipeline = package.load_model(path)
        steps, estimator = split_pipeline(pipeline)
        if not hasattr(estimator, "classes_"):
            raise ValueError(f"{options.model} holds {pipeline!r}; expected a fitted estimator.")
        estimator.set_params(**dict(getattr(options, "param", [])))
        return cls(pipeline, steps, estimator, get_task(estimator))

    @property
    def takes_volumes(self) -> bool:
        return get_spatial_axes(self.estimator) == 3

    def apply_steps(self, X: ImagesLike) -> ImagesLike:
        for step in self.steps:
            X = step.transform(X)
        return X


def check_output_file(options: Namespace, is_unmodified_result: Callable[[Path], bool]) -> Path:
    """Return the path of ``--output``, after checking that it can be written without loss."""
    path = Path(options.output).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Give -o the name of a file.")
    if path.exists() and not is_unmodified_result(path):
        raise FileExistsError(
            f"{path} was not written by this command, or was modified since. Choose another name."
        )
    if path.exists() and not options.overwrite:
        raise FileExistsError(f"{path} exists. Choose another name, or add --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path.parent):  # fails early if the directory is not writable
        return path
