"""The data sets of the benchmarks and their splits, read from the directory of ``--data``."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.model_selection import KFold, train_test_split

from sksegment import datasets

#: Images and their targets.
type Split = tuple[Sequence, Sequence]

SCRIBBLE_SETS = {"em": "electron microscopy", "stain": "stained tissue", "fluorescence": "nuclei"}


def get_data_path(name: str) -> Path:
    return Path(os.environ["SKSEGMENT_DATA"], name)


def take_samples(split: Split, indices: slice | np.ndarray) -> Split:
    return split[0][indices], split[1][indices]


def load_camvid(split: str = "all") -> Split:
    return datasets.load_camvid(get_data_path("camvid"), split, return_X_y=True)


def load_camvid_arrays(split: str, count: int | None = None) -> Split:
    X, Y = load_camvid(split)
    return np.asarray(X[:count]), np.asarray(Y[:count])


def load_camvid_frames(count: int) -> Split:
    """Return `count` evenly spaced training frames."""
    return take_samples(load_camvid_arrays("train"), np.linspace(10, 356, count).astype(int))


def split_camvid_at_random() -> tuple[Split, Split]:
    X, X_test, Y, Y_test = train_test_split(*load_camvid(), train_size=421, random_state=0)
    return (X, Y), (X_test, Y_test)


def split_isbi() -> tuple[Split, Split]:
    directories = get_data_path("isbi2012/image"), get_data_path("isbi2012/label")
    X, Y = map(np.asarray, datasets.load_segmentation_folder(*directories, return_X_y=True))
    return (X[:24], Y[:24]), (X[24:], Y[24:])


def split_scribbles(name: str) -> tuple[Split, Split]:
    with np.load(get_data_path("scribbles") / f"{name}.npz") as arrays:
        X, Y, X_test, Y_test = (
            [arrays[key] for key in sorted(arrays) if key.startswith(prefix)]
            for prefix in ("X_train", "y_train", "X_test", "y_test")
        )
    return (X, Y), (X_test, Y_test)


def load_magnetic_tile(split: str) -> Split:
    directory = get_data_path("magnetic_tile") / split
    patterns = directory / "*.jpg", directory / "*.png"
    return datasets.load_segmentation_folder(*patterns, return_X_y=True)


def split_mnist() -> tuple[Split, Split]:
    mnist = np.load(get_data_path("mnist.npz"))
    return (mnist["X_train"], mnist["y_train"]), (mnist["X_test"], mnist["y_test"])


def load_instances(name: str) -> Split:
    directory = get_data_path(name)
    return datasets.load_instance_folder(directory / "images", directory / "masks", return_X_y=True)


def split_nuclei() -> tuple[Split, Split]:
    return load_instances("dsb2018/train"), load_instances("dsb2018/test")


def split_pedestrians() -> tuple[Split, Split]:
    """Load Penn-Fudan, with every fourth image in the test set."""
    samples = load_instances("pennfudan")
    is_test = np.arange(len(samples[0])) % 4 == 0
    return take_samples(samples, ~is_test), take_samples(samples, is_test)


def load_bccd(split: str) -> Split:
    stems = get_data_path(f"bccd/ImageSets/Main/{split}.txt").read_text().split()
    annotations = [get_data_path(f"bccd/Annotations/{stem}.xml") for stem in stems]
    images = [get_data_path(f"bccd/JPEGImages/{stem}.jpg") for stem in stems]
    return datasets.load_voc(annotations, images, return_X_y=True)


def load_aerial_cars(split: str) -> Split:
    return datasets.load_yolo(get_data_path("aerial_cars/data.yaml"), split=split, return_X_y=True)


def split_hippocampus() -> tuple[Split, Split]:
    """Return the first of five shuffled folds."""
    directories = get_data_path("hippocampus/images"), get_data_path("hippocampus/labels")
    samples = datasets.load_volume_folder(*directories, return_X_y=True)
    train, test = next(KFold(5, shuffle=True, random_state=12345).split(samples[0]))
    return take_samples(samples, train), take_samples(samples, test)
