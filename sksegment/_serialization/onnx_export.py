"""ONNX export."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

import sksegment
from sksegment._base.estimator import BaseImageEstimator
from sksegment._base.export import ExportModule
from sksegment._base.state import load_preprocessor
from sksegment._data.transform import Transform, get_deterministic_transforms
from sksegment._data.transformer import flatten_transforms
from sksegment._devices.config import suspend_autocast
from sksegment._devices.distributed import write_once
from sksegment._postprocessing.masks import MaskPostprocessor
from sksegment._prediction.base import get_predictor
from sksegment._prediction.masks import UncertaintyMixin
from sksegment._serialization.onnx_graphs import trace_graphs
from sksegment._utils.imports import make_missing_extra_error
from sksegment._utils.params import InvalidParameterError, check_params
from sksegment._utils.paths import PathLike, atomic_path
from sksegment._utils.pipelines import split_fitted_pipeline
from sksegment.runtime._file import NETWORK_PREFIX, create_metadata
from sksegment.runtime._models import MODEL_TYPES, STORED_ATTRIBUTES, list_prediction_parameters
from sksegment.runtime._settings import ModelSettings, encode_settings


@suspend_autocast()
def export_onnx(model: BaseEstimator, path: PathLike) -> None:
    """Export a fitted model, with its scaling and fixed steps, as an ONNX file in float32.

    :func:`sksegment.runtime.load_model` loads the file without torch, and predicts as `model` does.
    Other programs can run its graph, which omits tiling and the other steps that
    :ref:`plain_graph` lists.

    The graph's input ``images`` is a batch as `predict` takes it: channels-last, in the training
    dtype, of any length and size. The first output, ``labels``, holds your integer labels, or
    positions in ``classes_`` if those are strings. Segmenters and the classifier add
    ``probabilities``. Detectors add ``boxes`` and ``scores``, with a fixed number of rows an image,
    of which those with the score 0 are padding. An instance segmenter gives its ``field`` alone,
    for :func:`~sksegment.instances.group_pixels`. With ``multilabel=True``, ``labels`` is boolean,
    with a last axis of classes. An anomaly segmenter adds its ``anomaly_map`` to ``labels``.

    Parameters
    ----------
    model : estimator or Pipeline
        Any segmenter but Mask R-CNN, the classifier, or a "dense" or "regression" detector.
    path : str or path
        The output file. It is written atomically.

    Examples
    --------
    >>> import tempfile, onnxruntime
    >>> from sksegment import CNNDigitClassifier, export_onnx
    >>> from sksegment.datasets import make_shapes
    >>> X, y = make_shapes(20, size=16, target="labels", random_state=0)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     export_onnx(CNNDigitClassifier(max_epochs=1).fit(X, y), f"{directory}/model.onnx")
    ...     session = onnxruntime.InferenceSession(f"{directory}/model.onnx")
    >>> session.run(None, {"images": X})[0].shape
    (20,)
    """
    steps, estimator = split_fitted_pipeline(model)
    if not isinstance(estimator, BaseImageEstimator):
        raise InvalidParameterError(
            f"export_onnx takes an sksegment network, or a Pipeline ending in one; got {model!r}."
        )
    check_is_fitted(estimator)
    check_params(estimator)
    step_transforms = get_deterministic_transforms(list(flatten_transforms(steps)))
    transforms = load_preprocessor(estimator).append_intensity_transform(step_transforms)
    module = estimator._create_export_module(get_deterministic_transforms(transforms))
    with torch.no_grad():
        example_output = module.network(torch.zeros(1, estimator.n_bands_in_, *module.probe_size))
    settings = _collect_settings(estimator, step_transforms, module, example_output)
    encoded_settings = encode_settings(settings)  # fails before the slow trace
    if find_spec("onnxscript") is None:
        raise make_missing_extra_error("export_onnx", "onnx", "onnx onnxscript")
    if module.omitted_transforms:
        warnings.warn(
            f"The ONNX graph cannot apply {module.omitted_transforms}, and expects images after "
            "these steps. sksegment.runtime applies them; other programs must do so themselves.",
            stacklevel=3,
        )
    write_once(
        path, partial(_write_file, estimator, module, example_output, encoded_settings, path)
    )


def _collect_settings(
    estimator: BaseImageEstimator,
    step_transforms: Sequence[Transform],
    module: ExportModule,
    example_output: object,
) -> ModelSettings:
    predictor = get_predictor(estimator)
    preprocessor = module.make_portable(predictor.preprocessor)
    transforms = get_deterministic_transforms([*step_transforms, *preprocessor.fixed_transforms])
    model_type = "ensemble" if isinstance(estimator, UncertaintyMixin) else estimator._task_name
    # A meta-estimator's own parameters may be at defaults that its inner estimator overrides.
    postprocessor = predictor.postprocessor
    source = postprocessor if isinstance(postprocessor, MaskPostprocessor) else estimator
    parameter_names = list_prediction_parameters(MODEL_TYPES[model_type])
    attributes = {
        name: getattr(estimator, name) for name in STORED_ATTRIBUTES if hasattr(estimator, name)
    }
    return ModelSettings(
        release=sksegment.__version__,
        model_type=model_type,
        params={name: getattr(source, name) for name in parameter_names},
        attributes=attributes | {"estimator_name_": type(estimator).__name__},
        preprocessor=replace(preprocessor, fixed_transforms=tuple(transforms)),
        postprocessor=postprocessor,
        output_type=type(example_output).__name__ if isinstance(example_output, tuple) else None,
        bytes_per_pixel=estimator.module_.bytes_per_pixel,
    )


def _describe_graph(estimator: BaseImageEstimator, module: ExportModule) -> dict[str, str]:
    """Return the metadata for callers of the graph: the labels, and the steps that it omits."""
    labels = estimator.classes_.tolist()
    entries = {"classes": labels, "omitted": module.omitted_steps}
    if schema := getattr(estimator, "label_schema_", None):
        for key, values in (("names", schema.names), ("colors", schema.colors)):
            if values:
                entries[key] = [values.get(label) for label in labels]
    if spacing := getattr(estimator, "spacing_", None):
        entries["spacing"] = spacing
    return {key: json.dumps(value) for key, value in entries.items()}


def _write_file(
    estimator: BaseImageEstimator,
    module: ExportModule,
    example_output: object,
    settings: str,
    path: PathLike,
) -> None:
    graphs = trace_graphs(module, example_output, estimator.n_bands_in_)
    model = graphs.complete
    initializers = (
        tensor.SerializeToString()
        for tensor in model.graph.initializer
        if tensor.name.startswith(NETWORK_PREFIX)
    )
    metadata = create_metadata(settings, graphs.network.SerializeToString(), initializers)
    for key, value in (_describe_graph(estimator, module) | metadata).items():
        model.metadata_props.add(key=key, value=value)
    with atomic_path(path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
