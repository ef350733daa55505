"""Model files."""

from functools import partial

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

import sksegment
from sksegment._devices.distributed import write_once
from sksegment._devices.tensor_files import read_tensors, write_tensors
from sksegment._serialization.encoding import ModelDecoder, ModelEncoder
from sksegment._serialization.migrations import FORMAT_VERSION
from sksegment._serialization.shape_check import InconsistentModelError
from sksegment._utils.model_formats import is_onnx_file
from sksegment._utils.paths import PathLike
from sksegment._utils.pipelines import split_fitted_pipeline

_FILE_TYPE = "sksegment model"


def save_model(model: BaseEstimator, path: PathLike) -> None:
    """Save a fitted estimator, or a Pipeline of this package's steps, as one safetensors file.

    The file holds no code, and is written atomically. `callbacks` are omitted, and a search is
    stored as its ``best_estimator_``. Under ``torchrun``, the first process writes it.

    Parameters
    ----------
    model : estimator, Pipeline, search or FrozenEstimator
        The fitted model. One that holds your own function or module needs ``joblib.dump``.
    path : str or path
        The output file.

    Examples
    --------
    >>> import tempfile
    >>> from sksegment import CNNDigitClassifier, load_model, save_model
    >>> from sksegment.datasets import make_shapes
    >>> X, y = make_shapes(20, size=16, target="labels", random_state=0)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = f"{directory}/model.safetensors"
    ...     save_model(CNNDigitClassifier(max_epochs=1).fit(X, y), path)
    ...     load_model(path).classes_.tolist()
    [1, 2, 3]
    """
    estimator = split_fitted_pipeline(model)[1]
    if hasattr(estimator, "predict"):
        check_is_fitted(estimator)
    encoder = ModelEncoder()
    content = {"sksegment": sksegment.__version__, "model": encoder.encode(model, "model")}
    write = partial(
        write_tensors, path, _FILE_TYPE, encoder.tensors, content, version=FORMAT_VERSION
    )
    write_once(path, write)


def load_model(path: PathLike) -> BaseEstimator:
    """Load a model that :func:`save_model` wrote, offline and without running code from it.

    Parameters
    ----------
    path : str or path
        The model file.

    Returns
    -------
    model : estimator, Pipeline or FrozenEstimator
        The fitted model.

    Examples
    --------
    >>> import tempfile
    >>> from sksegment import load_model, save_model
    >>> from sksegment.transforms import Resize
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     save_model(Resize((36, 48)), f"{directory}/step.safetensors")
    ...     load_model(f"{directory}/step.safetensors")
    Resize(size=(36, 48))
    """
    if is_onnx_file(path):
        raise ValueError(
            f"{path} is an ONNX file; expected a safetensors file. Load it with "
            "sksegment.runtime.load_model."
        )
    file = read_tensors(path, _FILE_TYPE, max_version=FORMAT_VERSION)
    try:
        return ModelDecoder(file.tensors, file.version).decode(file.content["model"])
    except InconsistentModelError as error:
        raise ValueError(
            f"{path} holds no model that this sksegment can build: {error}. Save the model again, "
            "or use joblib.dump if its layers were replaced."
        ) from error
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise ValueError(
            f"{path} holds no model that this sksegment can build ({error!r}). If a newer release "
            "wrote it, upgrade sksegment."
        ) from error
