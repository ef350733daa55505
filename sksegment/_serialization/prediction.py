"""Prediction of image files into an output directory, with any fitted model."""

from pathlib import Path

from sklearn.base import BaseEstimator

from sksegment._output.docs import OUTPUT_DOCS
from sksegment._output.inputs import resolve_root
from sksegment._prediction.base import find_model_inputs
from sksegment._utils.params import InvalidParameterError, fill_docstring
from sksegment._utils.paths import PathLike, is_path
from sksegment._utils.pipelines import split_fitted_pipeline
from sksegment._utils.types import FilesLike


@fill_docstring(OUTPUT_DOCS)
def predict_to_folder(
    model: BaseEstimator,
    X: FilesLike,
    folder: PathLike,
    *,
    overwrite: bool = False,
    root: PathLike | None = None,
    **options: object,
) -> list[Path]:
    """Predict image files, and write each result under its image's name and subdirectory.

    What is written depends on the task: see the estimator's method of this name.

    Parameters
    ----------
    model : estimator, Pipeline, search or FrozenEstimator
        The fitted model.
    {output}
    **options : dict
        Further parameters of the estimator's method.

    Returns
    -------
    paths : list of Path
        The files written.

    Examples
    --------
    >>> import tempfile
    >>> from PIL import Image
    >>> from sklearn.pipeline import make_pipeline
    >>> from sksegment import SegNetSegmenter, predict_to_folder
    >>> from sksegment.datasets import make_shapes
    >>> from sksegment.transforms import Resize
    >>> X, Y = make_shapes(4, random_state=0)
    >>> model = make_pipeline(Resize(16), SegNetSegmenter(encoder="basic", max_epochs=1)).fit(X, Y)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     Image.fromarray(X[0]).save(f"{directory}/part.jpg")
    ...     [path.name for path in predict_to_folder(model, directory, f"{directory}/masks")]
    ['part.png']
    """
    steps, estimator = split_fitted_pipeline(model)
    if not hasattr(estimator, "predict_to_folder"):
        raise InvalidParameterError(
            "predict_to_folder takes an sksegment estimator, or a Pipeline ending in one; got "
            f"{model!r}."
        )
    if steps and is_path(X):
        items = find_model_inputs(estimator, X)
        root = resolve_root(root, X, items)
        X = items
    for step in steps:
        X = step.transform(X)
    return estimator.predict_to_folder(X, folder, overwrite=overwrite, root=root, **options)
