"""The prediction methods and parameters of instance segmenters."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from sksegment._io.checks import check_same_length
from sksegment._prediction.base import INPUT_DOCS, PredictionMixin, get_predictor
from sksegment._utils.params import NON_NEGATIVE, POSITIVE_INT, UNIT_INTERVAL, fill_docstring, param
from sksegment._utils.types import ImagesLike, Size, TargetLike

if TYPE_CHECKING:
    import pandas as pd


class InstancePredictionMixin(PredictionMixin):
    architecture_: dict[str, Any]
    input_size_: Size
    object_sizes_: dict[str, Any]

    @fill_docstring(INPUT_DOCS)
    def measure(self, X: ImagesLike) -> "pd.DataFrame":
        """Predict the objects, and measure each in its input image or volume.

        For a Pipeline, call ``pipe[-1].measure(pipe[:-1].transform(X))``.

        Parameters
        ----------
        {X}

        Returns
        -------
        table : DataFrame
            A row for each object: its ``image`` (the index in `X`), its ``id`` in the label
            image, ``class``, ``score``, and its size, position, shape and intensity. A calibrated
            file adds physical columns such as ``area_um2``. See :doc:`/measurements`.
        """
        from sksegment._postprocessing.measurements import concatenate_tables, measure_objects

        predictor = get_predictor(self)
        view = predictor.preprocessor.validate_images(X)
        tables = [
            measure_objects(objects, view.source.open_source(index), index)
            for group, results in predictor.iter_results(view)
            for index, objects in zip(group.indices, results)
        ]
        return concatenate_tables(tables)

    @fill_docstring(INPUT_DOCS)
    def score(self, X: ImagesLike, y: TargetLike, sample_weight: ArrayLike | None = None) -> float:
        """Return :func:`~sksegment.metrics.instance_score`, the mean over IoUs from 0.5 to 0.9.

        Parameters
        ----------
        {X}
        {y}

        Returns
        -------
        score : float
            From 0 to 1.
        """
        from sksegment._targets.image_instances import check_instances
        from sksegment.metrics import instance_score

        predictor = get_predictor(self)
        view = predictor.preprocessor.validate_images(X)
        targets = check_instances(y, view.source)
        check_same_length(view, targets)
        return instance_score(targets, predictor.predict_iter(view), sample_weight=sample_weight)


@dataclass(kw_only=True, repr=False, eq=False)
class InstanceParameters(InstancePredictionMixin):
    tile_size: int | str = param("auto", "auto", POSITIVE_INT, role="prediction")
    min_area: float | str = param("auto", "auto", NON_NEGATIVE, role="prediction")
    score_threshold: float = param(0.65, UNIT_INTERVAL, role="prediction")


def resolve_instance_options(model: InstanceParameters) -> dict[str, Any]:
    """Return the fields of an `InstancePostprocessor` that the parameters determine.

    `grouping` is in pixels of the training images before any transform.
    """
    from sksegment._postprocessing.grouping import GroupingConfig

    zoom = model.object_sizes_["zoom"]
    min_area = model.min_area
    if min_area == "auto":
        min_area = model.object_sizes_["scrap_area"] / zoom ** len(model.input_size_)
    stride = model.architecture_.get("output_stride", 1)
    grouping = GroupingConfig(
        resolution=stride / model.architecture_["scale"] / zoom,
        min_area=float(min_area),
        score_threshold=model.score_threshold,
    )
    return {
        "grouping": grouping,
        "is_min_area_automatic": model.min_area == "auto",
        "tile_size": model.tile_size,
    }
