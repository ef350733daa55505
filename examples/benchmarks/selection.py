"""The images of `choose_to_label` against random draws from the same pool, on three sets."""

import data
import numpy as np
from data import Split
from PIL import Image
from results import record_result

from sksegment import FeatureSegmenter
from sksegment.model_selection import choose_to_label

POOL_SIZE = 80
TEST_SIZE = 24
#: (width, height). With 192 tokens an image, a fit on cached tokens takes about a second.
IMAGE_SIZE = (224, 168)


def resize_samples(samples: Split, count: int, *, binary: bool) -> Split:
    """Return `count` evenly spaced samples at `IMAGE_SIZE`. `binary` merges all objects."""
    X, Y = samples
    images = []
    masks = []
    for index in np.linspace(0, len(X) - 1, count).astype(int):
        image = np.asarray(X[index])
        if image.dtype != np.uint8:
            image = (image * (255 / image.max())).astype(np.uint8)
        mask = np.asarray(Y[index] > 0 if binary else Y[index], np.int32)
        images.append(Image.fromarray(image).convert("RGB").resize(IMAGE_SIZE))
        masks.append(Image.fromarray(mask).resize(IMAGE_SIZE, Image.Resampling.NEAREST))
    return np.stack(images), np.stack(masks)


def compare_with_random(title: str, pool: Split, test: Split, *, binary: bool) -> None:
    """Score a linear head on five images: chosen with three seeds, or in twelve random draws."""
    X, Y = resize_samples(pool, POOL_SIZE, binary=binary)
    test = resize_samples(test, TEST_SIZE, binary=binary)

    def score_subset(indices: np.ndarray) -> float:
        model = FeatureSegmenter(head="linear", token_size=14, random_state=0)
        return model.fit(X[indices], Y[indices]).score(*test)

    scores = [score_subset(choose_to_label(X, 5, random_state=seed)) for seed in range(3)]
    rng = np.random.default_rng(0)
    random_scores = [score_subset(rng.choice(len(X), 5, replace=False)) for _ in range(12)]
    record_result(
        f"``choose_to_label``, 5 of {POOL_SIZE} {title} images",
        {"mean IoU": np.mean(scores)},
        "random",
        {"mean IoU": np.mean(random_scores), "standard deviation": np.std(random_scores, ddof=1)},
    )


def benchmark_three_sets() -> None:
    compare_with_random("CamVid", *map(data.load_camvid, ("train", "test")), binary=False)
    compare_with_random("DSB 2018", *data.split_nuclei(), binary=True)
    compare_with_random("Penn-Fudan", *data.split_pedestrians(), binary=True)
