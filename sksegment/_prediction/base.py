"""The prediction methods of every model.

The writers and the metrics are imported by the methods that use them, because their imports take
longer than a runtime model's first prediction.
"""

from collections.abc import Iterator, Sequence
from functools import singledispatch
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sksegment._data.transform import Transform
from sksegment._inference.predictor import Predictor
from sksegment._output.docs import OUTPUT_DOCS
from sksegment._utils.params import check_params, fill_docstring
from sksegment._utils.paths import PathLike, is_path
from sksegment._utils.types import FilesLike, ImagesLike, TargetLike

INPUT_DOCS = {
    "X": """
        X : images
            A channels-last array; a list of arrays, PIL images or paths; or a lazy sequence.
    """,
    "y": """
        y : target
            One mask, set of boxes or class label for each image.
        sample_weight : array-like of shape (n_images,), default=None
            The weight of each image.
    """,
}


class PredictionMixin:
    """A subclass is a dataclass of parameters, and implements `_create_predictor`."""

    classes_: np.ndarray

    def _create_predictor(self) -> Predictor[Any, Any]:
        raise NotImplementedError

    @fill_docstring(INPUT_DOCS)
    def predict(self, X: ImagesLike) -> np.ndarray:
        """Predict each image, in the form of the training target.

        Parameters
        ----------
        {X}

        Returns
        -------
        predictions : ndarray
            One entry for each image:

            - Segmenters give a mask of the image's size. Masks are stacked if `X` is one array,
              and otherwise in a 1-D object array.
            - ``InstanceSegmenter`` gives label images in that way, with 0 and then 1..n. After a
              fit on dicts, it gives dicts of that image as "instances", "labels" and "scores".
            - Detectors give a dict of "boxes", "labels" and "scores", by decreasing score. After a
              fit on an (n_images, 5) array, they give such an array with the best box.
            - The classifier gives a value of ``classes_``.
        """
        return get_predictor(self).predict(X)

    @fill_docstring(INPUT_DOCS)
    def predict_iter(self, X: ImagesLike, *, proba: bool = False) -> Iterator[Any]:
        """Predict one image at a time, in constant memory. `X` may be a generator.

        For a Pipeline, call ``pipe[-1].predict_iter(pipe[:-1].transform(X))``.

        Parameters
        ----------
        {X}
        proba : bool, default=False
            Yield probabilities, if the estimator has `predict_proba`, or else anomaly maps.

        Returns
        -------
        predictions : iterator
            Each image's entry of the result of `predict` or `predict_proba`.
        """
        return get_predictor(self).with_probabilities(proba).predict_iter(X)

    @fill_docstring(OUTPUT_DOCS)
    def predict_to_folder(
        self,
        X: FilesLike,
        folder: PathLike,
        *,
        overwrite: bool = False,
        root: PathLike | None = None,
        proba: bool = False,
        outlines: str | None = None,
    ) -> list[Path]:
        """Predict image files, and write each result under its image's name and subdirectory.

        - Masks are PNG files in the classes' colours. Those of georeferenced or very large images
          are tiled TIFF files with the same georeference, which are written window by window.
        - The labels of a volume have its format, affine, spacing and name, without nnU-Net's
          ``_0000``.
        - Instances are label images. ``objects.csv`` gets the table of `measure`, and
          ``objects.json`` the objects as COCO.
        - Boxes go to ``boxes.csv`` and, as COCO, to ``boxes.json``.
        - Image classes and their probabilities go to ``predictions.csv``.
        - Anomalies are masks, and each image's score goes to ``anomalies.csv``.

        The instances or boxes of a georeferenced image are also written as GeoJSON.

        Parameters
        ----------
        {output}
        proba : bool, default=False
            For masks, also write ``<name>_probabilities``, with a band for each class. For image
            classes, add a column with the probability of each class. For anomalies, also write
            ``<name>_anomaly_map``.
        outlines : {"imagej", "qupath"}, default=None
            For instances, also write an ImageJ ROI archive or a QuPath GeoJSON file for each image
            in the subdirectory ``outlines``, which `load_instance_folder` reads after correction.

        Returns
        -------
        paths : list of Path
            The masks, label images or volumes, in the order of the images. For boxes,
            ``boxes.json``, ``boxes.csv`` and the GeoJSON files. For classes, ``predictions.csv``.
        """
        from sksegment._output.inputs import resolve_root
        from sksegment._output.writer import ResultWriter

        predictor = get_predictor(self)
        images: Any = find_model_inputs(self, X) if is_path(X) else X
        view = predictor.preprocessor.validate_images(images)
        model_digest = compute_model_digest(self, view.transforms)
        writer = ResultWriter(
            predictor,
            folder,
            model_digest=model_digest,
            proba=proba,
            outlines=outlines,
            overwrite=overwrite,
        )
        return writer.write(view, resolve_root(root, X, view.source.items))

    def score(self, X: ImagesLike, y: TargetLike, sample_weight: ArrayLike | None = None) -> float:
        raise NotImplementedError


@singledispatch
def check_fitted(model: object) -> None:
    """Raise if `model` is not fitted. Only estimators can be unfitted, and register a check."""


@singledispatch
def compute_model_digest(model: object, steps: Sequence[Transform]) -> str:
    """Return a digest of the weights, the parameters and `steps`, for the result writer."""
    raise NotImplementedError


def get_predictor(model: PredictionMixin) -> Predictor[Any, Any]:
    """Return the predictor of a fitted model, with its current parameters."""
    check_fitted(model)
    check_params(model)
    return model._create_predictor()


def find_model_inputs(model: Any, source: FilesLike) -> list[Any]:
    """Return the images or volumes in `source`, as the fitted `model` expects them."""
    from sksegment._output.inputs import find_inputs

    check_fitted(model)
    spatial_axes = model._input_policy.spatial_axes
    return find_inputs(source, spatial_axes, model.n_bands_in_, model.band_names_)
