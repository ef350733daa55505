"""Dense masks: accuracy for a time budget, and the choices of `AutoSegmenter`."""

import os
from collections.abc import Iterator
from functools import partial

import data
from data import Split
from measuring import DEVICE_CONFIG, scale_time, time_alternately, time_call
from peers import PeerConfig, TunedPeer, tune_peer
from results import Figures, record_result
from sklearn.base import BaseEstimator

from sksegment import AutoSegmenter, SegNetSegmenter, UNetSegmenter
from sksegment.metrics import jaccard_score

#: Each of the peer's nine tuning trials gets this fraction of its budget.
TRIAL_FRACTION = 1 / 6
#: In a shorter time on a CPU, the accurate preset makes too few steps to be a candidate.
MIN_ACCURATE_SECONDS = 600


def fit_and_score(model: BaseEstimator, train: Split, test: Split) -> Figures:
    _, seconds = time_call(model.set_params(random_state=0).fit, *train)
    return {"mean IoU": model.score(*test), "s to fit": seconds}


def benchmark_camvid() -> None:
    model = AutoSegmenter(max_time=scale_time(360))
    figures = fit_and_score(model, *map(data.load_camvid_arrays, ("train", "test")))
    record_result(f"CamVid, ``AutoSegmenter``, which chose {model.method_}", figures)


def compare_with_peer(peer_seconds: float) -> None:
    """Score ours after a tenth of `peer_seconds`, and the peer after all of it."""
    train, test = map(data.load_camvid_arrays, ("train", "test"))
    config = PeerConfig()
    model = AutoSegmenter(max_time=peer_seconds / 10)
    if DEVICE_CONFIG.device.type != "cpu":
        config = tune_peer(train, data.load_camvid_arrays("val"), TRIAL_FRACTION * peer_seconds)
        model.fit(*train)  # loads the kernels, as the peer's trials have
    figures = fit_and_score(model, train, test)
    peer = TunedPeer(3, 11, config=config).warm_up().fit(*train, peer_seconds)
    record_result(
        f"CamVid, ``AutoSegmenter``, which chose {model.method_}",
        figures,
        f"smp {config.architecture}",
        {"mean IoU": jaccard_score(test[1], peer.predict(test[0])), "s to fit": peer_seconds},
    )


def benchmark_peer() -> None:
    disable_token_cache()
    compare_with_peer(scale_time(600))


def benchmark_unet() -> None:
    """Compare with the peer on the same encoder, at an equal time."""
    train, (X, Y) = map(data.load_camvid_arrays, ("train", "test"))
    seconds = scale_time(60)
    model = UNetSegmenter(max_time=seconds)
    figures = fit_and_score(model, train, (X, Y))
    peer = TunedPeer(3, 11).warm_up().fit(*train, seconds)
    peer_figures = {"mean IoU": jaccard_score(Y, peer.predict(X)), "s to fit": seconds}
    calls = (partial(candidate.predict, X[:10]) for candidate in (model, peer))
    figures["ms a frame"], peer_figures["ms a frame"] = (
        100 * duration for duration in time_alternately(*calls)
    )
    record_result("CamVid, ``UNetSegmenter``", figures, "smp FPN", peer_figures)


def benchmark_segnet() -> None:
    """Score a quarter of the test frames, which `train_test_split` has shuffled."""
    train, test = data.split_camvid_at_random()
    model = SegNetSegmenter(max_time=scale_time(120))
    figures = fit_and_score(model, train, data.take_samples(test, slice(70)))
    record_result("CamVid at random, ``SegNetSegmenter``", figures)


def disable_token_cache() -> None:
    """Otherwise a fit would reuse the tokens of the previous one, and gain time."""
    os.environ["SKSEGMENT_FEATURE_CACHE_MB"] = "0"


def iter_datasets() -> Iterator[tuple[str, Split, Split]]:
    """The larger test splits are subsampled, since scoring would take longer than the fits."""
    test = data.take_samples(data.load_camvid("test"), slice(None, None, 8))
    yield "CamVid", data.load_camvid_arrays("train"), test
    yield "20 CamVid frames", data.load_camvid_frames(20), test
    yield "ISBI 2012", *data.split_isbi()
    test = data.take_samples(data.load_magnetic_tile("test"), slice(None, None, 4))
    yield "Magnetic tile", data.load_magnetic_tile("train"), test
    for name, title in data.SCRIBBLE_SETS.items():
        yield f"Strokes, {title}", *data.split_scribbles(name)


def benchmark_choices() -> None:
    """Compare the choice of `AutoSegmenter` with the best of the methods that it did not choose."""
    disable_token_cache()
    seconds = scale_time(60)
    methods = {"features", "fast"}
    if seconds >= MIN_ACCURATE_SECONDS or DEVICE_CONFIG.device.type != "cpu":
        methods.add("accurate")
    for title, train, test in iter_datasets():
        model = AutoSegmenter(max_time=seconds)
        figures = fit_and_score(model, train, test)
        others = {
            method: fit_and_score(AutoSegmenter(method=method, max_time=seconds), train, test)
            for method in sorted(methods - {model.method_})
        }
        best = max(others, key=lambda method: others[method]["mean IoU"])
        record_result(f"{title}: {model.method_}", figures, best, others[best])
