"""Maps of a fitted model's uncertainty, from 0 to 1, for every task."""

from collections.abc import Iterator

import numpy as np

from sksegment._io.checks import read_image_sizes
from sksegment._targets.boxes import Boxes
from sksegment._targets.multilabel import is_multilabel
from sksegment._tasks.detection.threshold import MIN_THRESHOLD
from sksegment._tasks.semantic.base import Segmenter
from sksegment._utils.types import ImagesLike
from sksegment.model_selection._estimators import SpatialEstimator
from sksegment.model_selection._objects import (
    find_bounding_boxes,
    get_score_threshold,
    iter_predictions,
    validate_images,
)

#: The maximum side of a map of objects. It is several times that of a thumbnail's token grid.
_MAX_MAP_SIDE = 64
#: The uncertainty of a score at the threshold, which equals that of a tie between two classes.
_MAX_UNCERTAINTY = 0.5


def iter_uncertainties(estimator: SpatialEstimator, X: ImagesLike) -> Iterator[np.ndarray]:
    """Yield a map for each image. It covers the whole image, possibly at a lower resolution."""
    if isinstance(estimator, Segmenter):
        for probabilities in estimator.predict_iter(X, proba=True):
            if is_multilabel(estimator):
                yield np.minimum(probabilities, 1 - probabilities).max(axis=-1)
            else:
                yield 1 - probabilities.max(axis=-1)
        return
    view = validate_images(estimator, X)
    threshold = get_score_threshold(estimator)
    predictions = iter_predictions(estimator, view, MIN_THRESHOLD)
    for objects, size in zip(predictions, read_image_sizes(view.source)):
        assert objects.scores is not None
        boxes = objects.xyxy if isinstance(objects, Boxes) else find_bounding_boxes(objects.image)
        uncertainties = np.interp(objects.scores, [0, threshold, 1], [0, _MAX_UNCERTAINTY, 0])
        yield _rasterize_boxes(boxes, uncertainties, size)


def _rasterize_boxes(boxes: np.ndarray, values: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return a coarse map of an image of `size`, with the highest value of each cell's boxes."""
    raster = np.zeros(np.minimum(size, _MAX_MAP_SIDE), np.float32)
    corners = boxes.reshape(-1, 2, len(size))[..., ::-1] * (raster.shape / size)
    starts = np.floor(corners[:, 0]).astype(int)
    stops = np.ceil(corners[:, 1]).astype(int)
    for index in np.argsort(values):
        raster[tuple(map(slice, starts[index], stops[index]))] = values[index]
    return raster
