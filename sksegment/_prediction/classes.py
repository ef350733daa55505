"""The prediction methods of image classifiers, and their input of flat rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from sksegment._data.view import TransformedView, get_source
from sksegment._io.sequence import LazySequence
from sksegment._prediction.base import INPUT_DOCS, PredictionMixin, get_predictor
from sksegment._utils.params import (
    fill_docstring,
    is_real,
)
from sksegment._utils.types import ImagesLike, Size


class ClassPredictionMixin(PredictionMixin):
    @fill_docstring(INPUT_DOCS)
    def predict_proba(self, X: ImagesLike) -> np.ndarray:
        """Predict the probability of each class.

        Parameters
        ----------
        {X}

        Returns
        -------
        probabilities : ndarray of shape (n_images, n_classes)
            Classes are in the order of ``classes_``.
        """
        return get_predictor(self).with_probabilities().predict(X)


def is_flat_rows(X: ImagesLike) -> bool:
    """Distinguish a table of pixel values from images, and from one column of paths."""
    X = get_source(X)
    if isinstance(X, LazySequence | Iterator):
        return False
    if isinstance(X, list | tuple):
        return bool(X) and (is_real(X[0]) or np.ndim(X[0]) == 1)
    if hasattr(X, "toarray"):  # a SciPy sparse matrix
        return True
    if not hasattr(X, "__array__"):
        return False
    table = np.asarray(X)
    if table.dtype.kind in "OU" and table.size and table.shape[1:] in ((), (1,)):
        return is_real(table.flat[0])
    return table.ndim <= 2


@dataclass(frozen=True)
class RowReshaper:
    """Reshapes flat rows of pixels to images of `shape`, and returns other input unchanged."""

    shape: Size

    def __call__(self, X: ImagesLike) -> ImagesLike:
        if not is_flat_rows(X):
            return X
        rows = np.asarray(get_source(X))
        length = math.prod(self.shape)
        if rows.shape[1:] != (length,):
            raise ValueError(
                f"Flat rows must hold the {length} values of a {self.shape} image; got "
                f"{rows.shape}. Check image_shape, or wrap a single image in a list."
            )
        if rows.dtype.kind == "O":
            rows = rows.astype(np.float64)
        images = rows.reshape(len(rows), *self.shape)
        return replace(X, source=images) if isinstance(X, TransformedView) else images
