"""An estimator's fitted attributes: copying them, and building components from them."""

from collections.abc import Iterable
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from sksegment._data.crops import resize_with_torch
from sksegment._data.intensity import RescaleIntensity
from sksegment._devices.config import CPU, DeviceConfig
from sksegment._inference.interfaces import Postprocessor
from sksegment._inference.predictor import Predictor
from sksegment._inference.torch_backend import TorchBackend
from sksegment._io.scaling import Scaling
from sksegment._models.layers import Network
from sksegment._models.registry import Architecture, ModelConfig, create_model, get_model_spec
from sksegment._preprocessing.alignment import Spacing, VoxelSpace
from sksegment._preprocessing.bands import BandSchema
from sksegment._preprocessing.framing import Framing
from sksegment._preprocessing.preprocessor import Preprocessor
from sksegment._utils.params import is_default
from sksegment._utils.types import Pretrained, Size

if TYPE_CHECKING:
    from sksegment._base.estimator import BaseImageEstimator


class FittedAttributes:
    """The types of the attributes that `fit` sets. Model files store them under these names."""

    classes_: np.ndarray
    class_weight_: np.ndarray
    module_: Network
    architecture_: Architecture
    input_size_: Size
    input_dtype_: str
    n_bands_in_: int
    #: The name of each band, which is empty for an unnamed one, or None if no band has a name.
    band_names_: list[str] | None
    #: The indices of the bands that have data in every training image.
    required_bands_: list[int]
    #: False in a file of format version 1 or 2, whose model was trained on stored values.
    uses_physical_values_: bool
    has_band_axis_: bool
    scaling_: Scaling
    intensity_step_: RescaleIntensity | None
    #: A sorted digest of each training image, or None in a file of format version 1 or 2.
    training_digests_: np.ndarray | None
    #: Only for a model that `sksegment train` fitted.
    label_options_: dict[str, str | int | None]
    history_: pd.DataFrame
    n_epochs_: int
    device_: str
    precision_: str
    # Only for volumes.
    orientation_: str | None
    spacing_: Spacing | None
    usual_spacing_: Spacing | None
    # Only for estimators with the parameters of gradient descent.
    best_epoch_: float | None
    average_weights_: bool
    batch_size_: int
    learning_rate_: float
    weight_decay_: float


def is_fitted_attribute(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def copy_unfitted[Estimator](estimator: Estimator) -> Estimator:
    """Return an unfitted copy. Unlike a clone, it shares the callbacks and the random state."""
    unfitted = object.__new__(type(estimator))
    for name, value in vars(estimator).items():
        if not is_fitted_attribute(name):
            setattr(unfitted, name, value)
    return unfitted


def copy_fitted_attributes(source: object, target: object) -> None:
    """Replace the fitted attributes of `target` with those of `source`."""
    for name in list(filter(is_fitted_attribute, vars(target))):
        delattr(target, name)
    for name in filter(is_fitted_attribute, vars(source)):
        setattr(target, name, getattr(source, name))


def get_changed_parameters(estimator: "BaseImageEstimator", names: Iterable[str]) -> dict[str, Any]:
    """Return the parameters among `names` that are not at their default."""
    defaults = {entry.name: entry.default for entry in fields(estimator)}
    values = {name: getattr(estimator, name) for name in names}
    return {name: value for name, value in values.items() if not is_default(value, defaults[name])}


def store_preprocessor(estimator: "BaseImageEstimator", preprocessor: Preprocessor) -> None:
    """Set the fitted attributes from which `load_preprocessor` rebuilds `preprocessor`."""
    assert preprocessor.scaling is not None
    schema = preprocessor.band_schema
    estimator.band_names_ = None if schema.names is None else list(schema.names)
    estimator.required_bands_ = list(schema.required_indices)
    estimator.uses_physical_values_ = schema.uses_physical_values
    estimator.scaling_ = preprocessor.scaling
    estimator.intensity_step_ = preprocessor.intensity_transform
    if (space := preprocessor.space) is not None:
        estimator.orientation_ = space.orientation
        estimator.spacing_ = space.spacing
        estimator.usual_spacing_ = space.default_spacing


def load_preprocessor(
    estimator: "BaseImageEstimator", framing: Framing | None = None
) -> Preprocessor:
    space = None
    if estimator._input_policy.spatial_axes == 3:
        space = VoxelSpace(estimator.orientation_, estimator.spacing_, estimator.usual_spacing_)
    names = estimator.band_names_
    band_schema = BandSchema(
        names=None if names is None else tuple(names),
        uses_physical_values=estimator.uses_physical_values_,
        required_indices=tuple(estimator.required_bands_),
    )
    return Preprocessor(
        policy=estimator._input_policy,
        n_bands=estimator.n_bands_in_,
        band_schema=band_schema,
        space=space,
        fixed_transforms=tuple(getattr(estimator, "transforms_", ())),
        intensity_transform=estimator.intensity_step_,
        scaling=estimator.scaling_,
        framing=framing or Framing(),
        resize_kernel=resize_with_torch,
    )


def build_network(
    estimator: "BaseImageEstimator", seed: int = 0, pretrained: Pretrained = False
) -> Network:
    """Build a new network of `estimator.architecture_`, without using the global generators."""
    config = ModelConfig(
        task=estimator._task_name,
        architecture=estimator.architecture_,
        scaling=estimator.scaling_,
        n_classes=len(estimator.classes_),
        pretrained=pretrained,
        module=getattr(estimator, "module", None),
    )
    with CPU.fork_rng(seed), torch.inference_mode(False):
        return create_model(config)


def get_probe_size(estimator: "BaseImageEstimator") -> Size:
    """Return a small input size that the fitted network accepts."""
    if get_model_spec(estimator._task_name, estimator.architecture_).needs_training_size:
        return estimator.input_size_
    # Twice the coarsest stride, so that every layer has several output values.
    return tuple(2 * stride for stride in estimator.module_.size_multiples)


def create_backend(estimator: "BaseImageEstimator", network: Network | None = None) -> TorchBackend:
    """Return a backend for `module_`, or for a `network` that wraps it."""
    return TorchBackend(
        estimator.module_ if network is None else network,
        DeviceConfig.from_params(estimator.device, estimator.precision, strict=False),
        probe_size=get_probe_size(estimator),
        auto_precision=estimator.precision == "auto",
    )


def assemble_predictor[Output, Results](
    estimator: "BaseImageEstimator",
    postprocessor: Postprocessor[Output, Results],
    framing: Framing | None = None,
) -> Predictor[Output, Results]:
    # Validation during a fit shows no progress bar of its own.
    show_progress = bool(estimator.verbose) and not estimator.module_.training
    preprocessor = load_preprocessor(estimator, framing)
    return Predictor(preprocessor, create_backend(estimator), postprocessor, show_progress)
