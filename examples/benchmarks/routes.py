"""Each estimator's prediction through every interface, on a tiny, a long and a large input."""

import io
import os
import tempfile
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
import torch
from data import Split
from measuring import time_call
from results import record_result
from sklearn.base import BaseEstimator
from sklearn.pipeline import make_pipeline

import sksegment
from sksegment import runtime
from sksegment._cli import main
from sksegment.datasets import make_shapes, make_volumes
from sksegment.transforms import RandomFlip

#: The sample count and the side of each input, by the number of axes. The large image has ten times
#: the pixels of 256 x 256, and the large volume ten times the voxels of a hippocampus scan.
INPUTS = {
    2: {"tiny": (1, 32), "long": (100, 32), "large": (1, 810)},
    3: {"tiny": (1, 16), "long": (30, 16), "large": (1, 86)},
}


def make_images(count: int, side: int, target: str = "masks") -> Split:
    return make_shapes(count, side, target=target, random_state=0)


def make_cubes(count: int, side: int, target: str = "masks") -> Split:
    return make_volumes(count, side, target=target, random_state=0)


def write_files(directory: Path, samples: np.ndarray, axis_count: int) -> list[Path]:
    directory.mkdir()
    paths = [directory / f"{index}.tif" for index in range(len(samples))]
    for path, values in zip(paths, samples):
        tifffile.imwrite(path, values, metadata={"axes": "ZYX"} if axis_count == 3 else None)
    return paths


def run_command(model_path: Path, paths: list[Path]) -> None:
    """Run in this process. `deployment.start` times the start of a new one."""
    arguments = ["predict", model_path, paths[0].parent, "-o", f"{paths[0].parent}_command"]
    with redirect_stdout(io.StringIO()):
        if main(list(map(str, arguments))):
            raise RuntimeError(f"sksegment predict failed for {model_path}.")


def time_routes(model: BaseEstimator, make_samples: Callable[[int, int], Split]) -> None:
    os.environ["SKSEGMENT_FEATURE_CACHE_MB"] = os.environ["SKSEGMENT_CACHE_MB"] = "0"
    axis_count = 3 if make_samples(1, 16)[0][0].shape[:3] == (16,) * 3 else 2
    with warnings.catch_warnings(action="ignore"):
        model.fit(*make_samples(20, 32))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        sksegment.save_model(model, directory / "model.safetensors")
        sksegment.export_onnx(model, directory / "model.onnx")
        exported = runtime.load_model(directory / "model.onnx", n_threads=torch.get_num_threads())
        pipeline = make_pipeline(RandomFlip(), model)
        figures = {}
        ratios = {}
        for size_name, shape in {"warm-up": (1, 24), **INPUTS[axis_count]}.items():
            X = np.asarray(make_samples(*shape)[0])
            paths = write_files(directory / size_name, X, axis_count)
            routes = {
                "arrays": partial(model.predict, X),
                "files": partial(model.predict, paths),
                "a pipeline": partial(pipeline.predict, X),
                "the runtime": partial(exported.predict, paths),
                "the command": partial(run_command, directory / "model.safetensors", paths),
            }
            seconds = {route: time_call(function)[1] for route, function in routes.items()}
            print(size_name, {route: round(1000 * value, 1) for route, value in seconds.items()})
            if size_name != "warm-up":
                figures[f"ms {size_name}"] = 1000 * seconds["arrays"]
                slowest = max(seconds, key=seconds.__getitem__)
                ratios[f"ms {size_name} by {slowest}"] = 1000 * seconds[slowest]
    record_result(f"``{type(model).__name__}``, {axis_count}-D", figures, "slowest route", ratios)


def benchmark_masks() -> None:
    unet = sksegment.UNetSegmenter(max_epochs=1)
    time_routes(unet, make_images)
    time_routes(sksegment.SegNetSegmenter(max_epochs=1), make_images)
    time_routes(sksegment.FeatureSegmenter(token_size=14, max_epochs=1), make_images)
    time_routes(sksegment.EnsembleSegmenter(unet, cv=2), make_images)


def benchmark_objects() -> None:
    time_routes(sksegment.InstanceSegmenter(max_epochs=5), partial(make_images, target="instances"))
    time_routes(sksegment.BoxDetector(max_epochs=5), partial(make_images, target="boxes"))
    time_routes(sksegment.CNNDigitClassifier(max_epochs=1), partial(make_images, target="labels"))
    time_routes(sksegment.AnomalySegmenter(), lambda *shape: (make_images(*shape)[0], None))


def benchmark_volumes() -> None:
    time_routes(sksegment.VolumeSegmenter(max_epochs=1), make_cubes)
    time_routes(sksegment.InstanceSegmenter(max_epochs=1), partial(make_cubes, target="instances"))
