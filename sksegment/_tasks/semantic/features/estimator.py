"""The segmenter for few labels."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import NotFittedError

from sksegment._base.fitting import FitInputs, prepare_fit
from sksegment._base.parameters import NAME, PATH, TrainingParameters
from sksegment._base.presets import TOKEN_SIZE
from sksegment._base.state import create_backend
from sksegment._base.task import TrainingData
from sksegment._devices.config import DeviceConfig
from sksegment._devices.distributed import DistributedContext
from sksegment._inference.predictor import Predictor
from sksegment._models.registry import Architecture, ModelSpec, register_models
from sksegment._tasks.semantic.base import (
    SEGMENTER_DOCS,
    Segmenter,
    finish_mask_fit,
    get_mask_options,
    resolve_masks,
)
from sksegment._tasks.semantic.features.cache import CachedFeatureNetwork
from sksegment._tasks.semantic.features.fitting import fit_head
from sksegment._tasks.semantic.features.network import ClassifierHead, FeatureNetwork
from sksegment._tasks.semantic.features.task import ENCODING_TIME_FRACTION, FeatureTask
from sksegment._tasks.semantic.features.tokens import DEFAULT_TOKEN_ENCODER, measure_token_rate
from sksegment._utils.params import (
    BOOL,
    POSITIVE,
    Constraint,
    fill_docstring,
    param,
)
from sksegment._utils.types import Pretrained, TargetLike

#: Up to this token count, timing the encoder would add a quarter or more to the encoding time.
_MAX_UNTIMED_TOKENS = 4096
_HEAD_WIDTH = 64
#: Random Fourier features for multispectral images. They approximate the kernel to about 0.06.
_FOURIER_FEATURE_COUNT = 256

_CLASSIFIER = Constraint(
    "a scikit-learn classifier",
    lambda value: isinstance(value, BaseEstimator) and is_classifier(value),
)


@fill_docstring(SEGMENTER_DOCS)
@dataclass(kw_only=True, repr=False, eq=False)
class FeatureSegmenter(TrainingParameters, Segmenter):
    """A small head on frozen features: the most accurate segmenter from a few masks or strokes.

    A pretrained encoder encodes each image once, as a grid of tokens, and filters at several
    scales add the fine detail. Tokens are cached by the content of their image, up to
    ``SKSEGMENT_FEATURE_CACHE_MB`` (512), so that folds, searches and refits reuse them.

    The linear head and a classifier are fitted in one solver run, which counts as one epoch. So
    `loss`, `patch_size`, `augment`, `max_epochs`, `checkpoint_dir` and the optimizer's parameters
    apply only to the "conv" head.

    Parameters
    ----------
    head : {"auto", "linear", "conv"} or classifier, default="auto"
        "linear" is a logistic regression, with a Gaussian kernel on the spectrum where there are
        over three bands. "conv" is a few narrow convolutions. "auto" is "conv" from 200,000
        labelled pixels that fill a fifth of their images, and otherwise "linear". A scikit-learn
        classifier is cloned, and fitted to about 20,000 pixels at most.
    encoder : str, default="vit_small_patch14_dinov2.lvd142m"
        A timm model. More than three bands are averaged down to three for it; the filters and the
        "conv" head see them all.
    pretrained : bool or path, default=True
        Download the encoder's weights once, or read them from a file. False leaves them random.
    token_size : "auto" or int, default="auto"
        The side of the square of pixels that a token covers. "auto" gives the typical image
        about 1,700 tokens, and fewer for a very large set. Where they would take over half of
        `max_time`, only some of the images are used, down to 20, and then tokens are enlarged.
    alpha : "auto" or float, default="auto"
        The L2 penalty of the linear head. "auto" falls from 0.015 for strokes to 0.00001 for
        several whole masks.
    {segmentation}
    {training}

    {attributes}

    Examples
    --------
    >>> import numpy as np
    >>> from sksegment import FeatureSegmenter
    >>> from sksegment.datasets import make_shapes
    >>> X, Y = make_shapes(4, size=32, random_state=0)
    >>> strokes = np.full(Y.shape, -1)
    >>> strokes[:, ::8] = Y[:, ::8]
    >>> model = FeatureSegmenter(encoder="test_vit", pretrained=False).fit(X, strokes)
    >>> model.architecture_["head"], model.predict(X).shape
    ('linear', (4, 32, 32))
    """

    head: str | BaseEstimator = param("auto", "auto", "linear", "conv", _CLASSIFIER)
    encoder: str = param(DEFAULT_TOKEN_ENCODER, NAME)
    pretrained: Pretrained = param(True, BOOL, PATH)
    token_size: int | str = param("auto", "auto", TOKEN_SIZE)
    alpha: float | str = param("auto", "auto", POSITIVE)

    def _fit(self, inputs: FitInputs) -> None:
        with prepare_fit(self, inputs) as context:
            fit_head(context, self.head, self.alpha)
            finish_mask_fit(self, context)

    def _create_task(self, data: TrainingData, y: TargetLike, previous: Self | None) -> FeatureTask:
        options = {"head": _get_head_type(self), "token_size": self.token_size}
        if previous is not None:
            if options["head"] == "classifier":
                raise ValueError(
                    f"head={self.head!r} cannot continue from an earlier fit. Set "
                    "warm_start=False: the tokens are cached, so a refit is fast."
                )
            for name, value in options.items():
                if value == "auto":
                    options[name] = previous.architecture_[name]
        return FeatureTask(
            data,
            resolve_masks(self, data, y, previous),
            get_mask_options(self),
            head=str(options["head"]),
            token_size=options["token_size"],
            compute_token_budget=partial(_compute_token_budget, self),
        )

    def _resolve_architecture(self, task: FeatureTask | None) -> Architecture:
        architecture: Architecture = {"network": "features", "encoder": self.encoder}
        if task is None:
            return architecture | {
                "head": "conv" if self.head == "auto" else _get_head_type(self),
                "token_size": 8 if self.token_size == "auto" else int(self.token_size),
                "width": _HEAD_WIDTH,
                "output_stride": 2,
            }
        architecture |= {
            "head": task.head,
            "token_size": task.token_size,
            "width": _HEAD_WIDTH * (2 if task.has_wide_head else 1),
            "output_stride": task.stride,
        }
        if task.head == "linear" and task.is_multispectral:
            architecture["waves"] = _FOURIER_FEATURE_COUNT
        return architecture

    def _create_predictor(self) -> Predictor:
        assert isinstance(self.module_, FeatureNetwork)
        head = self.module_.head
        if isinstance(head, ClassifierHead) and not hasattr(head, "classifier"):
            raise NotFittedError(
                "This FeatureSegmenter has no fitted classifier: it was loaded from a model file "
                "of sksegment 0.2.0, which omitted the scikit-learn classifier given as head. Fit "
                "it again, and save it with joblib.dump."
            )
        backend = create_backend(self, CachedFeatureNetwork(self.module_))
        return replace(super()._create_predictor(), backend=backend)


def _get_head_type(segmenter: FeatureSegmenter) -> str:
    return segmenter.head if isinstance(segmenter.head, str) else "classifier"


def _compute_token_budget(segmenter: FeatureSegmenter, requested_count: float) -> float:
    """Return the number of tokens that can be encoded within `max_time`."""
    if segmenter.max_time is None or requested_count <= _MAX_UNTIMED_TOKENS:
        return math.inf
    config = DeviceConfig.from_params(segmenter.device, segmenter.precision)
    rate = measure_token_rate(segmenter.encoder, segmenter.pretrained, config)
    rate = DistributedContext.from_environment(config.device).broadcast_object(rate)
    return rate * ENCODING_TIME_FRACTION * segmenter.max_time


register_models(
    "semantic",
    {
        "features": ModelSpec(
            constructor=FeatureNetwork,
            config_arguments=("pretrained", "scaling"),
            inferred_options=("width", "output_stride", "waves"),
        )
    },
)
