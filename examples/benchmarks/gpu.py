"""GPU benchmarks: accuracy in seconds, training and prediction speed, and CUDA graphs."""

import statistics
import subprocess
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from unittest.mock import patch

import data
import numpy as np
import torch
from data import Split
from masks import compare_with_peer, disable_token_cache
from measuring import DEVICE_CONFIG, scale_time, time_alternately, time_call
from results import Figures, record_result
from skimage.measure import label, regionprops
from sklearn.base import BaseEstimator, clone

from sksegment import (
    AutoSegmenter,
    BoxDetector,
    CNNDigitClassifier,
    FeatureSegmenter,
    InstanceSegmenter,
    SegNetSegmenter,
    UNetSegmenter,
    VolumeSegmenter,
)
from sksegment._inference.tiling import Tile
from sksegment._training import cuda_graph
from sksegment._training.trainer import Trainer

IS_CUDA = DEVICE_CONFIG.device.type == "cuda"
#: Without a GPU, the speed benchmarks only show that they run, on this many frames.
FRAME_COUNT = None if IS_CUDA else 4
CAMVID_CAR = 8


#: Each estimator, and a loader of its training and test sets.
LOADERS: dict[type[BaseEstimator], Callable[[], tuple[Split, Split]]] = {
    UNetSegmenter: lambda: (data.load_camvid_arrays("train"), data.load_camvid_arrays("test")),
    CNNDigitClassifier: data.split_mnist,
    BoxDetector: lambda: (data.load_bccd("trainval"), data.load_bccd("test")),
    InstanceSegmenter: data.split_nuclei,
    VolumeSegmenter: data.split_hippocampus,
}


@contextmanager
def sample_gpu_utilization() -> Iterator[list[int]]:
    """Yield a list that collects the percentage of time in which a kernel runs."""
    samples: list[int] = []
    if not IS_CUDA:
        yield samples
        return
    uuid = torch.cuda.get_device_properties(DEVICE_CONFIG.device).uuid
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    command = ["nvidia-smi", f"--id=GPU-{uuid}", *query]
    is_finished = threading.Event()

    def poll_utilization() -> None:
        while not is_finished.wait(0.25):
            output = subprocess.run(command, capture_output=True, text=True).stdout.strip()
            if output.isdigit():
                samples.append(int(output))

    thread = threading.Thread(target=poll_utilization)
    thread.start()
    try:
        yield samples
    finally:
        is_finished.set()
        thread.join()


def measure_fit(model: BaseEstimator, train: Split) -> Figures:
    """Fit `model`. Return the time, the steps that replayed a graph, and the GPU's busy time."""
    counts: Counter[str] = Counter()

    def count_calls(owner: type, name: str) -> AbstractContextManager:
        method = getattr(owner, name)

        def call_and_count(*args: object, **kwargs: object) -> object:
            counts[name] += 1
            return method(*args, **kwargs)

        return patch.object(owner, name, call_and_count)

    with (
        count_calls(Trainer, "_train_on_batch"),
        count_calls(cuda_graph._CapturedStep, "replay"),
        sample_gpu_utilization() as samples,
    ):
        _, seconds = time_call(partial(model.fit, *train))
    figures = {"s to fit": seconds}
    if step_count := counts["_train_on_batch"]:
        figures[f"of {step_count:,} steps from a graph"] = counts["replay"]
    if samples:
        figures["% busy"] = statistics.mean(samples)
    return figures


def warm_up(model: BaseEstimator, train: Split) -> None:
    """Initialize CUDA, load the kernels and read the pretrained weights."""
    clone(model).set_params(max_time=scale_time(1)).fit(*train)


def measure_throughput(function: Callable[[], object], count: int) -> float:
    """Return the median items per second."""
    return count / time_alternately(function, repeat_count=3)[0]


def measure_bare_throughput(model: BaseEstimator, X: np.ndarray) -> float:
    """Return the best frames per second of the network that `predict` runs, over batch sizes.

    Its input is already resized and on the device, and its output is not decoded or downloaded.
    """
    predictor = model._create_predictor()
    view = predictor.preprocessor.validate_images(X)
    groups = list(predictor.preprocessor.iter_groups(view, predictor.backend.batch_pixels))
    pixels = np.concatenate([group.read(Tile.from_size(group.size).window) for group in groups])
    images = torch.from_numpy(pixels).to(DEVICE_CONFIG.device).movedim(-1, 1)
    network = predictor.backend._select_network(pixels[..., 0].size, DEVICE_CONFIG)

    def run_network(batch_size: int) -> None:
        with torch.no_grad(), DEVICE_CONFIG.autocast():
            for batch in images.split(batch_size):
                network(batch)

    batch_sizes = {len(groups[0]), 16, 64} if IS_CUDA else {len(groups[0])}
    return max(measure_throughput(partial(run_network, size), len(X)) for size in batch_sizes)


def find_car_boxes(mask: np.ndarray) -> dict[str, object]:
    regions = [region for region in regionprops(label(mask == CAMVID_CAR)) if region.area > 100]
    boxes = np.reshape([region.bbox for region in regions], (-1, 4))
    return {"boxes": boxes[:, [1, 0, 3, 2]], "labels": ["car"] * len(boxes)}


def measure_prediction(model: BaseEstimator) -> None:
    """Fit on CamVid for 3 s, and compare `predict` with the bare network."""
    case = f"``{model!r}``, frames a second"
    images, masks = data.load_camvid_arrays("train", FRAME_COUNT)
    target = list(map(find_car_boxes, masks)) if isinstance(model, BoxDetector) else masks
    model.set_params(max_time=scale_time(3), random_state=0).fit(images, target)
    files = data.load_camvid("test")[0][:FRAME_COUNT]
    X = np.asarray(files)
    figures = {
        f"from {name}": measure_throughput(partial(model.predict, frames), len(X))
        for name, frames in (("an array", X), ("files", files))
    }
    record_result(
        case, figures, "bare network", {"from the GPU": measure_bare_throughput(model, X)}
    )


def benchmark_prediction() -> None:
    disable_token_cache()
    accurate = UNetSegmenter(preset="accurate")
    for model in (UNetSegmenter(), accurate, SegNetSegmenter(), BoxDetector(), FeatureSegmenter()):
        measure_prediction(model)


def fit_and_record(title: str, model: BaseEstimator, train: Split, test: Split) -> None:
    case = f"{title}``{model!r}``"
    figures = measure_fit(model.set_params(random_state=0), train)
    record_result(case, {"score": model.score(*test)} | figures)


def benchmark_camvid() -> None:
    """There is no warm-up, so the time includes initializing CUDA."""
    model = AutoSegmenter(max_time=scale_time(60))
    fit_and_record("CamVid, ", model, *LOADERS[UNetSegmenter]())


def benchmark_peer() -> None:
    disable_token_cache()
    compare_with_peer(scale_time(60))


def benchmark_segnet() -> None:
    train, test = data.split_camvid_at_random()
    warm_up(SegNetSegmenter(), train)
    fit_and_record("CamVid at random, ", SegNetSegmenter(max_time=scale_time(5)), train, test)


def benchmark_default_fits() -> None:
    for estimator_class, load in LOADERS.items():
        train, test = load()
        warm_up(estimator_class(), train)
        fit_and_record("", estimator_class(), train, test)
