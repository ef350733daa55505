"""Good images as a training set without a target, and the size at which they are encoded."""

import math

import numpy as np

from sksegment._base.task import Task, TaskDefaults, TrainingData
from sksegment._data.affine_chain import AffineTransformChain
from sksegment._data.dataset import CachedDataset
from sksegment._data.geometry import Resize
from sksegment._data.intensity import RescaleIntensity
from sksegment._data.internal_transforms import compute_deterministic_chain
from sksegment._data.loader import PatchSampler
from sksegment._data.samples import LabelledImages
from sksegment._data.transform import get_deterministic_transforms
from sksegment._io.checks import check_same_length
from sksegment._io.scaling import Scaling
from sksegment._io.sequence import LazySequence
from sksegment._targets.anomalies import find_anomalous_images
from sksegment._tasks.anomaly.network import SIZE_MULTIPLE, TOKEN_SIZE
from sksegment._utils.params import InvalidParameterError, as_size
from sksegment._utils.types import Size, TargetLike

#: An image gets at least this many tokens if it has the pixels, and more up to the maximum if
#: they need no upsampling. At the maximum, which is 448 x 448 pixels, an image takes twice as long.
_TOKEN_COUNT_RANGE = (576, 1024)
#: Smaller tokens would magnify single pixels.
_MIN_PIXELS_PER_TOKEN = 4**2


def choose_input_size(median_size: np.ndarray) -> Size:
    """Scale `median_size` proportionally to a suitable token count."""
    pixel_count = float(median_size.prod())
    token_count = np.clip(pixel_count / TOKEN_SIZE**2, *_TOKEN_COUNT_RANGE)
    token_count = min(token_count, pixel_count / _MIN_PIXELS_PER_TOKEN)
    return round_to_tokens(median_size * TOKEN_SIZE * math.sqrt(token_count / pixel_count))


def round_to_tokens(size: np.ndarray) -> Size:
    return as_size(np.rint(size / SIZE_MULTIPLE).clip(1) * SIZE_MULTIPLE)


class AnomalyTask(Task[None]):
    def __init__(self, data: TrainingData, input_size: Size | None) -> None:
        """An `input_size` of None is inferred from the images."""
        for transform in get_deterministic_transforms(data.transforms):
            if transform.moves_pixels and not isinstance(transform, Resize | RescaleIntensity):
                raise InvalidParameterError(
                    f"AnomalySegmenter compares whole images, and {transform!r} would misalign "
                    "their anomaly maps. Remove that step, or apply it to the images beforehand."
                )
        self.samples = LabelledImages(data.images)
        self.classes = np.arange(2, dtype=np.uint8)
        self.class_weights = np.ones(2)
        start = AffineTransformChain.create_identity(data.sizes)
        sizes = compute_deterministic_chain(data.transforms, start).sizes
        self.input_size = input_size or choose_input_size(np.median(sizes, axis=0))
        self.fixed_transforms = [Resize(self.input_size)]

    def resolve_defaults(
        self, dataset: CachedDataset, weights: np.ndarray, scaling: Scaling, augment: bool
    ) -> TaskDefaults:
        """Each image is encoded once."""
        image_count = int(np.count_nonzero(weights))
        return TaskDefaults(
            get_transforms=lambda epoch: [],
            input_size=self.input_size,
            fill_value=None,
            sampler=PatchSampler(weights, image_count),
            batch_size=1,
            step_count=image_count,
        )

    def select_targets(self, indices: np.ndarray) -> np.ndarray:
        return np.zeros(len(indices), bool)

    def check_validation_target(self, images: LazySequence, y: TargetLike) -> np.ndarray:
        is_anomalous = find_anomalous_images(y)
        check_same_length(images, is_anomalous, "y_val")
        return is_anomalous
