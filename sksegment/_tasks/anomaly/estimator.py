"""The anomaly segmenter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.callback import with_callbacks
from sklearn.utils import Tags
from torch import Tensor

from sksegment._base.estimator import BaseImageEstimator, run_fit
from sksegment._base.export import ExportModule
from sksegment._base.fitting import FitInputs, prepare_fit
from sksegment._base.parameters import DOCS, NAME, PATH
from sksegment._base.state import assemble_predictor, create_backend
from sksegment._base.task import TrainingData
from sksegment._data.geometry import Resize
from sksegment._data.internal_transforms import drop_redundant_resizes
from sksegment._data.transform import Transform
from sksegment._data.view import TransformedView
from sksegment._inference.predictor import Predictor
from sksegment._io.checks import check_same_length
from sksegment._models.layers import upsample_logits
from sksegment._models.registry import Architecture, ModelSpec, TaskName, register_models
from sksegment._postprocessing.anomalies import (
    AnomalyPostprocessor,
    compute_threshold,
    restore_peaks,
)
from sksegment._prediction.anomalies import AnomalyParameters, AnomalyPredictionMixin
from sksegment._preprocessing.framing import FixedAreaFraming
from sksegment._preprocessing.preprocessor import Preprocessor
from sksegment._targets.anomalies import ANOMALY_SCHEMA, find_anomalous_images
from sksegment._tasks.anomaly.fitting import fit_memory_bank
from sksegment._tasks.anomaly.network import SIZE_MULTIPLE, MemoryBankNetwork
from sksegment._tasks.anomaly.task import AnomalyTask, choose_input_size, round_to_tokens
from sksegment._tasks.semantic.features.cache import CachedFeatureNetwork
from sksegment._tasks.semantic.features.tokens import DEFAULT_TOKEN_ENCODER
from sksegment._utils.params import BOOL, SIZE, Constraint, as_size, fill_docstring, is_int, param
from sksegment._utils.types import ImagesLike, Pretrained, Size, TargetLike

_BANK_SIZE = Constraint("an int of at least 2", lambda value: is_int(value) and value >= 2)


@fill_docstring(DOCS)
@dataclass(kw_only=True, repr=False, eq=False)
class AnomalySegmenter(AnomalyParameters, AnomalyPredictionMixin, BaseImageEstimator):
    """Finds and outlines defects after a fit to good images alone.

    A pretrained encoder encodes each image as a grid of tokens, and a memory bank keeps a diverse
    subset of the good images' tokens. A region is anomalous if its tokens are far from all of
    those. An image is flagged exactly when its mask is not empty. See :doc:`/anomalies`.

    Parameters
    ----------
    false_alarm_rate : float, default=0.05
        The expected fraction of new good images that are flagged. It needs at least
        ``1 / false_alarm_rate - 1`` good images, and can be set on a fitted model.
    encoder : str, default="vit_small_patch14_dinov2.lvd142m"
        A timm model. More than three bands are averaged down to three for it.
    pretrained : bool or path, default=True
        Download the encoder's weights once, or read them from a file. False leaves them random.
    image_size : "auto", int or (height, width), default="auto"
        The size that images are resized to, rounded to multiples of 28. A token covers 14 pixels a
        side. "auto" keeps the median aspect ratio, with 576 to 1,024 tokens, or fewer for tiny
        images. An image of a very different aspect ratio keeps its own, at the same area. Raise
        `image_size` for defects that are smaller than a token.
    max_bank_size : int, default=16384
        The maximum token count of the memory bank. It bounds the model's size and the search time.
    intensity : {"auto", "image", "set"}, default="auto"
        "set" keeps one intensity scale for all images, and "image" scales each by its own
        statistics. "auto" is "set", since a wrong brightness may be the defect.
    max_time : float, default=None
        Seconds for `fit`. Only the random subset of the images that fits this budget is used.
    callbacks : callable or list of callables, default=None
        Each is called with the estimator once it is fitted.
    device : str or torch.device, default="auto"
        "auto" takes CUDA, then MPS, then the CPU.
    precision : {"auto", "float32", "bfloat16", "float16"}, default="auto"
        That of the encoder. "auto" uses mixed precision where the hardware has it natively.
    random_state : int, RandomState or None, default=None
        The order in which images add their tokens to the bank.
    verbose : "auto" or bool, default="auto"
        "auto" shows a progress bar for long work in a terminal or notebook.

    Attributes
    ----------
    calibration_scores_ : ndarray of shape (n_images,)
        The sorted anomaly scores of the good images, each without its group's tokens in the bank.
    classes_ : ndarray of shape (2,)
        0 for good, and 1 for anomalous.
    module_ : torch.nn.Module
        The encoder and the ``bank``. It returns the distance of each token.
    input_size_ : tuple
        The resolved value of `image_size`.
    {intensity_step}

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment import AnomalySegmenter
    >>> good = np.random.default_rng(0).integers(90, 110, (20, 32, 32), np.uint8)
    >>> model = AnomalySegmenter(encoder="test_vit", pretrained=False, random_state=0).fit(good)
    >>> scratched = good[:1].copy()
    >>> scratched[:, 8:16] = 255
    >>> model.predict(scratched).any(axis=(1, 2)).tolist()
    [True]
    """

    _task_name: ClassVar[TaskName] = "anomaly"
    # A class variable removes an inherited parameter. Nothing is trained, so these do not apply.
    max_epochs: ClassVar[str] = "auto"  # type: ignore[misc]
    class_weight: ClassVar[None] = None  # type: ignore[misc]

    encoder: str = param(DEFAULT_TOKEN_ENCODER, NAME)
    pretrained: Pretrained = param(True, BOOL, PATH)
    image_size: Size | int | str = param("auto", "auto", SIZE)
    max_bank_size: int = param(16384, _BANK_SIZE)

    @with_callbacks
    @fill_docstring(DOCS)
    def fit(  # type: ignore[override]
        self,
        X: ImagesLike,
        y: TargetLike | None = None,
        *,
        groups: ArrayLike | None = None,
        X_val: ImagesLike | None = None,
        y_val: TargetLike | None = None,
        **params: object,
    ) -> Self:
        """Fit the memory bank and the threshold. If this fails, the estimator is unchanged.

        Parameters
        ----------
        {X}
        y : masks or array-like of shape (n_images,), default=None
            None means that every image is good. Otherwise, the images with a positive pixel or the
            label 1 are excluded, so that a labelled set can be cross-validated.
        groups : array-like of shape (n_images,), default=None
            The part that each image shows, if a part has several. Its images are held out together
            for the threshold, which would otherwise be too low for new parts. By default, images
            whose individual marks coincide are held out together.
        X_val : images, default=None
            Images whose `score` is recorded in ``history_``.
        y_val : target, default=None
            The target of `X_val`.
        **params : dict
            With metadata routing, further metadata for the callbacks of `set_callbacks`.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        run_fit(self, X, y, None, X_val, y_val, params, groups)
        return self

    def _fit(self, inputs: FitInputs) -> None:
        view = Preprocessor(policy=self._input_policy).validate_images(inputs.X)
        view, group_indices = _select_good_images(view, inputs.y, inputs.groups)
        with prepare_fit(self, replace(inputs, X=view)) as context:
            scores = fit_memory_bank(context, group_indices, self.max_bank_size)
            self.calibration_scores_ = np.sort(scores)
            self.label_schema_ = ANOMALY_SCHEMA
            compute_threshold(scores, self.false_alarm_rate)  # warns if there are too few images
            self.n_epochs_ = 1
            row = {"epoch": 1, "loss": np.nan, "learning_rate": np.nan}
            row["seconds"] = context.elapsed_seconds
            if context.validation is not None:
                row["val_score"] = context.score_validation()
            context.run_callbacks([row])

    def _create_task(self, data: TrainingData, y: TargetLike, previous: None) -> AnomalyTask:
        return AnomalyTask(data, _resolve_image_size(self))

    def _resolve_architecture(self, task: AnomalyTask | None) -> Architecture:
        if task is None:
            size = np.array(self.input_size_)
            self.input_size_ = _resolve_image_size(self) or choose_input_size(size)
        return {
            "network": "memory_bank",
            "encoder": self.encoder,
            "size": list(self.input_size_),
            "bank_size": 1,  # `fit_memory_bank` replaces the bank
        }

    def _create_predictor(self) -> Predictor:
        postprocessor = AnomalyPostprocessor(
            schema=self.label_schema_,
            calibration_scores=self.calibration_scores_,
            false_alarm_rate=self.false_alarm_rate,
        )
        framing = FixedAreaFraming(self.input_size_, SIZE_MULTIPLE)
        predictor = assemble_predictor(self, postprocessor, framing)
        return replace(predictor, backend=create_backend(self, CachedFeatureNetwork(self.module_)))

    def _create_export_module(self, transforms: Sequence[Transform]) -> ExportModule:
        transforms = drop_redundant_resizes([*transforms, Resize(self.input_size_)])
        return _AnomalyExportModule(self, transforms)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        return tags


def _resolve_image_size(segmenter: AnomalySegmenter) -> Size | None:
    if segmenter.image_size == "auto":
        return None
    return round_to_tokens(np.array(as_size(segmenter.image_size)))


def _select_good_images(
    view: TransformedView, y: TargetLike | None, groups: ArrayLike | None
) -> tuple[TransformedView, np.ndarray]:
    """Return the good images, and the index of each one's group."""
    is_good = np.ones(len(view), bool) if y is None else ~find_anomalous_images(y)
    check_same_length(view, is_good)
    group_labels = np.arange(len(view)) if groups is None else np.ravel(groups)
    check_same_length(view, group_labels, "groups")
    unique_groups, group_indices = np.unique(group_labels[is_good], return_inverse=True)
    if len(unique_groups) < 2:
        unit = "good images" if groups is None else "groups of good images"
        raise ValueError(
            f"AnomalySegmenter needs at least 2 {unit}, so that one can be held out for the "
            f"threshold; got {len(unique_groups)}. Add images without a defect."
        )
    return view if is_good.all() else view[np.flatnonzero(is_good)], group_indices


class _AnomalyExportModule(ExportModule):
    output_names = ("labels", "anomaly_map")

    def __init__(self, segmenter: AnomalySegmenter, transforms: Sequence[Transform]) -> None:
        super().__init__(segmenter, transforms)
        self._threshold = segmenter.threshold_

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        grids = self.network(self.apply_transforms(images, self.transforms))
        maps = restore_peaks(upsample_logits(grids[:, None], images.shape[1:3])[:, 0], grids)
        return (maps > self._threshold).to(torch.int64), maps


register_models(
    "anomaly",
    {
        "memory_bank": ModelSpec(
            constructor=MemoryBankNetwork,
            config_arguments=("pretrained", "scaling"),
            needs_training_size=True,
        )
    },
)
