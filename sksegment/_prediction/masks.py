"""The prediction methods and parameters of semantic segmenters."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from sksegment._io.checks import check_same_length, read_image_sizes
from sksegment._io.sequence import LazySequence
from sksegment._postprocessing.masks import MaskPostprocessor, Threshold
from sksegment._prediction.base import INPUT_DOCS, PredictionMixin, get_predictor
from sksegment._targets.schema import LabelSchema
from sksegment._utils.params import (
    BOOL,
    POSITIVE_INT,
    UNIT_INTERVAL,
    Constraint,
    fill_docstring,
    is_int,
    is_sequence_of,
    param,
)
from sksegment._utils.types import ImagesLike, TargetLike

if TYPE_CHECKING:
    import pandas as pd

MAX_PROBABILITY_BYTES = 8 << 30

_PIXEL_COUNT = Constraint("an int of at least 0", lambda value: is_int(value) and value >= 0)
_THRESHOLDS = Constraint(
    "one such number for each class",
    lambda value: is_sequence_of(
        value.tolist() if isinstance(value, np.ndarray) else value, UNIT_INTERVAL
    ),
)


class TooLargeError(MemoryError, ValueError):
    """A result that would not fit in memory, rejected before any of it is computed."""


@dataclass(kw_only=True, repr=False, eq=False)
class MaskParameters:
    """Each is also a field of `MaskPostprocessor`."""

    tile_size: int | str = param("auto", "auto", POSITIVE_INT, role="prediction")
    tta: bool | str = param(False, BOOL, "mirror", role="prediction")
    threshold: Threshold = param(None, None, UNIT_INTERVAL, _THRESHOLDS, role="prediction")
    min_size: int = param(0, _PIXEL_COUNT, role="prediction")


def resolve_mask_options(source: object) -> dict[str, Any]:
    """Return the `MaskParameters` of a model or of a `MaskPostprocessor`."""
    return {field.name: getattr(source, field.name) for field in fields(MaskParameters)}


def score_masks(
    masks: LazySequence, predictions: Iterator[np.ndarray], sample_weight: ArrayLike | None
) -> float:
    """Return a segmenter's `score`, for `masks` that have its schema."""
    from sksegment.metrics import dice_score, jaccard_score

    metric = dice_score if masks.spatial_axes == 3 else jaccard_score
    multilabel = masks.schema is not None and masks.schema.multilabel
    return metric(masks, predictions, sample_weight=sample_weight, multilabel=multilabel)


class MaskPredictionMixin(PredictionMixin):
    label_schema_: LabelSchema

    @fill_docstring(INPUT_DOCS)
    def predict_proba(self, X: ImagesLike) -> np.ndarray:
        """Predict the probability of each class at every pixel, for up to 8 GiB of results.

        Parameters
        ----------
        {X}

        Returns
        -------
        probabilities : ndarray
            Of shape (n_images, height, width, n_classes) for a dense `X`, and otherwise a 1-D
            object array. Classes are in the order of ``classes_``.
        """
        predictor = get_predictor(self).with_probabilities()
        view = predictor.preprocessor.validate_images(X)
        byte_count = 4 * len(self.classes_) * int(read_image_sizes(view.source).prod(axis=1).sum())
        if byte_count > MAX_PROBABILITY_BYTES:
            raise TooLargeError(
                f"These probabilities would take {byte_count / 2**30:.0f} GiB. Stream them with "
                "predict_iter(X, proba=True), or use predict."
            )
        return predictor.predict(view)

    @fill_docstring(INPUT_DOCS)
    def measure(self, X: ImagesLike) -> "pd.DataFrame":
        """Predict the masks, and measure each connected component of each class.

        For a Pipeline, call ``pipe[-1].measure(pipe[:-1].transform(X))``.

        Parameters
        ----------
        {X}

        Returns
        -------
        table : DataFrame
            A row for each component that is not background: its ``image`` (the index in `X`),
            ``id``, ``class``, and its size, position, shape and intensity. A calibrated file adds
            physical columns such as ``area_um2``. See :doc:`/measurements`.
        """
        from sksegment._postprocessing.measurements import concatenate_tables, measure_components

        predictor = get_predictor(self)
        view = predictor.preprocessor.validate_images(X)
        names = self.label_schema_.names
        tables = [
            measure_components(mask, self.classes_, names, view.source.open_source(index), index)
            for index, mask in enumerate(predictor.predict_iter(view))
        ]
        return concatenate_tables(tables)

    @fill_docstring(INPUT_DOCS)
    def score(self, X: ImagesLike, y: TargetLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the mean IoU over classes, from counts pooled over all images.

        For volumes, return the mean Dice over cases and classes, without the background. With
        ``multilabel=True``, every channel counts, and its unlabelled pixels do not.

        Parameters
        ----------
        {X}
        {y}

        Returns
        -------
        score : float
            From 0 to 1.
        """
        from sksegment._targets.masks import read_masks_with_schema

        predictor = get_predictor(self)
        view = predictor.preprocessor.validate_images(X)
        images = view.source
        masks = read_masks_with_schema(
            y, self.label_schema_, spatial_axes=images.spatial_axes, images=images
        )
        check_same_length(view, masks)
        return score_masks(masks, predictor.predict_iter(view), sample_weight)


class UncertaintyMixin(PredictionMixin):
    """For a segmenter with calibrated probabilities."""

    @fill_docstring(INPUT_DOCS)
    def predict_uncertainty(self, X: ImagesLike) -> np.ndarray:
        """Predict the calibrated probability that each pixel's most probable class is wrong.

        Parameters
        ----------
        {X}

        Returns
        -------
        uncertainty : ndarray
            1 minus the highest value of `predict_proba`, as float32 in the shape of `predict`. With
            ``multilabel=True``, the lower of each probability and its complement.
        """
        predictor = get_predictor(self)
        assert isinstance(predictor.postprocessor, MaskPostprocessor)
        postprocessor = replace(predictor.postprocessor, proba=True, uncertainty=True)
        return replace(predictor, postprocessor=postprocessor).predict(X)
