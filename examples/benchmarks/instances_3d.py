"""Objects in volumes: nuclei against a watershed, touching balls, and a large volume."""

import tempfile
from itertools import permutations, product
from pathlib import Path

import nibabel
import numpy as np
from data import get_data_path
from measuring import get_peak_gigabytes, scale_time, time_call
from results import record_result
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.feature import peak_local_max
from skimage.segmentation import watershed

from sksegment import InstanceSegmenter, VolumeSegmenter
from sksegment.datasets import read_volume
from sksegment.metrics import instance_score

BALL_PITCH = 12


def split_by_watershed(mask: np.ndarray, distances: np.ndarray, min_distance: int) -> np.ndarray:
    peaks = peak_local_max(distances, min_distance, threshold_abs=1, exclude_border=False)
    markers = np.zeros(mask.shape, np.int32)
    markers[*peaks.T] = np.arange(1, len(peaks) + 1)
    return watershed(-distances, markers, mask=mask)


def score_best_watershed(mask: np.ndarray, labels: np.ndarray) -> float:
    """Tune on the scored volume itself, which favours the watershed."""
    distances = ndimage.distance_transform_edt(mask)
    scores = []
    for sigma, min_distance in product((1, 2), (3, 6)):
        objects = split_by_watershed(mask, ndimage.gaussian_filter(distances, sigma), min_distance)
        for min_size in (30, 300):
            kept = objects * (np.bincount(objects.ravel()) >= min_size)[objects]
            scores.append(instance_score([labels], [kept], iou_threshold=0.5))
    return max(scores)


def benchmark_nuclei() -> None:
    for train, test in permutations(sorted(get_data_path("nuclei_3d").glob("*.h5"))):
        volume, labels = read_volume(f"{train}/raw"), np.asarray(read_volume(f"{train}/label"))
        test_volume = read_volume(f"{test}/raw")
        test_labels = np.asarray(read_volume(f"{test}/label"))
        params = {"max_time": scale_time(180), "random_state": 0}
        objects = InstanceSegmenter(**params).fit([volume], [labels]).predict([test_volume])
        binary = VolumeSegmenter(**params).fit([volume], [(labels > 0).astype(np.uint8)])
        foreground = binary.predict([test_volume])[0] > 0
        record_result(
            f"3-D nuclei, scored on {test.stem} after {params['max_time']:.0f} s",
            {"at IoU 0.5": instance_score([test_labels], objects, iou_threshold=0.5)},
            "watershed",
            {"at IoU 0.5": score_best_watershed(foreground, test_labels)},
        )


def make_balls(side: int, seed: int, pitch: float = BALL_PITCH) -> tuple[np.ndarray, np.ndarray]:
    """Return a cube of noisy balls that overlap their neighbours, and its labels."""
    rng = np.random.default_rng(seed)
    centres = (np.indices([int(side // pitch)] * 3).reshape(3, -1).T + 0.5) * pitch
    centres += rng.uniform(-0.12, 0.12, centres.shape) * pitch
    distances, indices = KDTree(centres).query(np.moveaxis(np.indices([side] * 3), 0, -1))
    labels = np.where(distances < 0.55 * pitch, indices + 1, 0)
    volume = ndimage.gaussian_filter((labels > 0).astype(np.float32), 0.7)
    return volume + rng.normal(0, 0.1, labels.shape).astype(np.float32), labels


def benchmark_balls() -> None:
    volume, labels = make_balls(48, seed=0)
    test_volume, test_labels = make_balls(60, seed=1)
    files = {
        "original": (test_volume, (1, 1, 1)),
        "flipped": (test_volume[::-1], (-1, 1, 1)),
        "finer": (ndimage.zoom(test_volume, 1.5, grid_mode=True, mode="nearest"), (2 / 3,) * 3),
        "thicker": ((test_volume[::2] + test_volume[1::2]) / 2, (2, 1, 1)),
    }
    with tempfile.TemporaryDirectory() as directory:

        def write_volume(name: str, values: np.ndarray, spacing: tuple[float, ...]) -> Path:
            image = nibabel.Nifti1Image(values, np.diag([*spacing, 1.0]))
            image.header.set_xyzt_units("micron")
            nibabel.save(image, path := Path(directory, f"{name}.nii"))
            return path

        volume = read_volume(write_volume("training", volume, (1, 1, 1)))
        model = InstanceSegmenter(max_time=scale_time(120), random_state=0)
        model.fit([volume], [labels])
        for name, (values, spacing) in files.items():
            (objects,) = model.predict([write_volume(name, values, spacing)])
            volumes = np.bincount(objects.ravel())[1:] * abs(np.prod(spacing))
            figures = {
                f"of {test_labels.max()}": len(volumes),
                "cubic microns each": volumes.mean(),
            }
            record_result(f"Touching balls, {name} file", figures)


def benchmark_large() -> None:
    """The volume repeats a block of 27 balls. The network is narrow, to shorten the run."""
    block, labels = make_balls(64, seed=0, pitch=64 / 3)
    block = (150 * block + 50).clip(0, 255).astype(np.uint8)
    model = InstanceSegmenter(width=8, max_time=scale_time(60), random_state=0)
    model.fit([np.tile(block, (1, 1, 2))], [np.dstack([labels, labels + 27 * (labels > 0)])])
    for repeat_count in (4, 8):
        volume = np.tile(block, (repeat_count,) * 3)
        count, seconds = time_call(lambda X: int(next(model.predict_iter(X)).max()), [volume])
        figures = {
            f"of {labels.max() * repeat_count**3:,} objects": count,
            "s": seconds,
            "GB": get_peak_gigabytes(),
        }
        record_result(f"Instances in {len(volume)} cubed, ``width=8``", figures)
