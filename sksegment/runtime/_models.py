"""The models that `load_model` returns: one class for each task."""

import hashlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from sksegment._data.transform import Transform, get_deterministic_transforms
from sksegment._inference.predictor import Predictor
from sksegment._io.checks import check_same_length
from sksegment._prediction.anomalies import AnomalyParameters, AnomalyPredictionMixin
from sksegment._prediction.base import PredictionMixin, compute_model_digest, get_predictor
from sksegment._prediction.boxes import BoxParameters, resolve_box_options
from sksegment._prediction.classes import ClassPredictionMixin
from sksegment._prediction.instances import InstanceParameters, resolve_instance_options
from sksegment._prediction.masks import (
    MaskParameters,
    MaskPredictionMixin,
    UncertaintyMixin,
    resolve_mask_options,
)
from sksegment._preprocessing.preprocessor import InputPolicy
from sksegment._utils.params import (
    BOOL,
    INT,
    POSITIVE_INT,
    InvalidParameterError,
    check_params,
    is_default,
    param,
)
from sksegment._utils.paths import PathLike
from sksegment._utils.types import ImagesLike, TargetLike, Verbosity
from sksegment.runtime._backend import DEVICE, InvalidNetworkError, OnnxBackend, create_session
from sksegment.runtime._file import ExportedFile, read_exported_file
from sksegment.runtime._settings import (
    ModelSettings,
    decode_settings,
    encode_settings,
    import_stored_type,
)

#: The fitted attributes that a runtime model copies, if its estimator has them.
STORED_ATTRIBUTES = (
    "architecture_",
    "band_names_",
    "calibration_scores_",
    "category_ids_",
    "classes_",
    "cv_scores_",
    "ignore_index_",
    "input_size_",
    "intensity_step_",
    "label_options_",
    "label_schema_",
    "method_",
    "n_bands_in_",
    "object_sizes_",
    "orientation_",
    "reason_",
    "scale_",
    "scaling_",
    "score_threshold_",
    "single_object_",
    "spacing_",
    "target_form_",
    "training_digests_",
    "usual_spacing_",
)


class _LoadedState:
    estimator_name_: str
    n_bands_in_: int
    band_names_: list[str] | None
    _file: ExportedFile
    _settings: ModelSettings
    #: The backend, after the `device` and `n_threads` that it was created for.
    _cached_backend: tuple[tuple[str, int | None], OnnxBackend] | None = None


@dataclass(kw_only=True, repr=False, eq=False)
class RuntimeModel(_LoadedState, PredictionMixin):
    """An exported model, which :func:`load_model` returns.

    It has the prediction methods and the prediction parameters of the exported estimator.

    Parameters
    ----------
    device : str, default="auto"
        See :func:`load_model`.
    n_threads : int, default=None
        See :func:`load_model`.
    verbose : "auto" or bool, default="auto"
        "auto" shows a progress bar for long work in a terminal or notebook.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    label_schema_ : object
        For masks, the ``labels`` with their ``names`` and ``colors``.
    n_bands_in_ : int
        The bands of the training images.
    band_names_ : list of str or None
        The names by which bands are selected and ordered.
    estimator_name_ : str
        The class of the exported estimator.

    Examples
    --------
    >>> from sksegment.runtime import load_model
    >>> load_model("model.onnx").set_params(min_size=20).predict(X)  # doctest: +SKIP
    """

    _task_name: ClassVar[str]

    device: str = param("auto", DEVICE, role="runtime")
    n_threads: int | None = param(None, None, POSITIVE_INT, role="runtime")
    verbose: Verbosity = param("auto", "auto", BOOL, INT, role="runtime")

    @property
    def device_(self) -> str:
        """The device that runs the network: "cpu", "cuda" or "directml"."""
        return self._get_backend().device

    @property
    def _input_policy(self) -> InputPolicy:
        return self._settings.preprocessor.policy

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters.

        Parameters
        ----------
        deep : bool, default=True
            Not used, because a runtime model has no nested estimators.

        Returns
        -------
        params : dict
            The value of each parameter, by its name.
        """
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **params: Any) -> Self:
        """Set prediction parameters. If one is invalid, none is changed.

        Parameters
        ----------
        **params : dict
            Values for the names that `get_params` returns.

        Returns
        -------
        self : object
            This model.
        """
        names = sorted(self.get_params())
        if unknown_names := sorted(params.keys() - names):
            raise InvalidParameterError(
                f"Invalid parameter {unknown_names[0]!r} for an exported {self.estimator_name_}. "
                f"Valid parameters are: {names}."
            )
        check_params(replace(self, **params))
        vars(self).update(params)
        return self

    def _get_backend(self) -> OnnxBackend:
        key = self.device, self.n_threads
        if self._cached_backend is None or self._cached_backend[0] != key:
            type_name = self._settings.output_type
            output_type = None if type_name is None else import_stored_type(type_name)
            session = create_session(self._file.network, *key)
            backend = OnnxBackend(session, output_type, self._settings.bytes_per_pixel)
            self._cached_backend = key, backend
        return self._cached_backend[1]

    def _resolve_options(self) -> dict[str, Any]:
        """Return the fields of the postprocessor that the parameters determine."""
        return {}

    def _create_predictor(self) -> Predictor[Any, Any]:
        stored: Any = self._settings.postprocessor
        postprocessor = replace(stored, **self._resolve_options())
        preprocessor = self._settings.preprocessor
        return Predictor(preprocessor, self._get_backend(), postprocessor, bool(self.verbose))

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        """Omit the session, which cannot be pickled."""
        return vars(self) | {"_cached_backend": None}

    def __repr__(self) -> str:
        changed = (
            f"{field.name}={getattr(self, field.name)!r}"
            for field in fields(self)
            if not is_default(getattr(self, field.name), field.default)
        )
        return f"<Exported {self.estimator_name_}({', '.join(changed)})>"


@dataclass(kw_only=True, repr=False, eq=False)
class RuntimeSegmenter(MaskParameters, MaskPredictionMixin, RuntimeModel):
    _task_name: ClassVar[str] = "semantic"

    def _resolve_options(self) -> dict[str, Any]:
        return resolve_mask_options(self)


@dataclass(kw_only=True, repr=False, eq=False)
class RuntimeEnsemble(UncertaintyMixin, RuntimeSegmenter):
    pass


@dataclass(kw_only=True, repr=False, eq=False)
class RuntimeInstanceSegmenter(InstanceParameters, RuntimeModel):
    _task_name: ClassVar[str] = "instance"

    def _resolve_options(self) -> dict[str, Any]:
        return resolve_instance_options(self)


@dataclass(kw_only=True, repr=False, eq=False)
class RuntimeDetector(BoxParameters, RuntimeModel):
    _task_name: ClassVar[str] = "detection"

    def _resolve_options(self) -> dict[str, Any]:
        stored: Any = self._settings.postprocessor
        return resolve_box_options(self, takes_whole_images=stored.tile_limits is None)

    def _create_predictor(self) -> Predictor[Any, Any]:
        predictor = super()._create_predictor()
        stored: Any = predictor.preprocessor.framing
        framing = replace(stored, scale=self.scale, backend=predictor.backend)
        return replace(predictor, preprocessor=replace(predictor.preprocessor, framing=framing))


@dataclass(kw_only=True, repr=False, eq=False)
class RuntimeClassifier(ClassPredictionMixin, RuntimeModel):
    _task_name: ClassVar[str] = "classification"

    def score(self, X: ImagesLike, y: TargetLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy."""
        predictor = get_predictor(self)
        view = predictor.preprocessor.validate_images(X)
        labels = np.ravel(np.asarray(y))
        check_same_length(view, labels)
        weights = None if sample_weight is None else np.asarray(sample_weight, np.float64)
        return float(np.average(predictor.predict(view) == labels, weights=weights))


@dataclass(kw_only=True, repr=False, eq=False)
class RuntimeAnomalySegmenter(AnomalyParameters, AnomalyPredictionMixin, RuntimeModel):
    _task_name: ClassVar[str] = "anomaly"

    def _resolve_options(self) -> dict[str, Any]:
        return {"false_alarm_rate": self.false_alarm_rate}


#: By the name that a file stores.
MODEL_TYPES: dict[str, type[RuntimeModel]] = {
    "semantic": RuntimeSegmenter,
    "ensemble": RuntimeEnsemble,
    "instance": RuntimeInstanceSegmenter,
    "detection": RuntimeDetector,
    "classification": RuntimeClassifier,
    "anomaly": RuntimeAnomalySegmenter,
}


def list_prediction_parameters(model_type: type[RuntimeModel]) -> list[str]:
    """Return the names of the parameters that change the predictions, and that a file stores."""
    return [field.name for field in fields(model_type) if field.metadata["role"] != "runtime"]


@compute_model_digest.register
def _compute_runtime_digest(model: RuntimeModel, steps: Sequence[Transform]) -> str:
    params = {name: getattr(model, name) for name in list_prediction_parameters(type(model))}
    transforms = get_deterministic_transforms(steps)
    try:
        content = encode_settings([model._file.checksum, params, transforms])
    except InvalidParameterError:  # a step holds the user's code, which may have changed
        return uuid.uuid4().hex
    return hashlib.sha256(content.encode()).hexdigest()


def load_model(
    path: PathLike, *, device: str = "auto", n_threads: int | None = None
) -> RuntimeModel:
    """Load a model that :func:`~sksegment.export_onnx` wrote, to predict as its estimator does.

    Loading runs no code from the file, and reads no other file.

    Parameters
    ----------
    path : str or path
        The ONNX file.
    device : {"auto", "cpu", "cuda"} or str, default="auto"
        "auto" takes ONNX Runtime's CUDA or DirectML provider where one is installed, and otherwise
        the CPU. "cuda:1" is the second GPU.
    n_threads : int, default=None
        The CPU threads of the network. None is one for each physical core.

    Returns
    -------
    model : RuntimeModel
        It also applies the steps of an exported Pipeline.

    Examples
    --------
    >>> from sksegment.runtime import load_model
    >>> masks = load_model("model.onnx").predict(["frame.png"])  # doctest: +SKIP
    """
    file = read_exported_file(path)
    try:
        settings = decode_settings(file.settings)
        model = MODEL_TYPES[settings.model_type](**settings.params)
        check_params(model)
        for name in settings.attributes.keys() & {*STORED_ATTRIBUTES, "estimator_name_"}:
            setattr(model, name, settings.attributes[name])
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{path} holds no model that this sksegment can build ({error!r}). If a newer release "
            "wrote it, upgrade sksegment."
        ) from error
    model._file = file
    model._settings = settings
    model.set_params(device=device, n_threads=n_threads)
    try:
        get_predictor(model)
    except InvalidNetworkError as error:
        raise ValueError(f"{path}: {error}") from error
    return model
