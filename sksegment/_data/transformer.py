"""The scikit-learn interface of transforms."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, TransformerTags

from sksegment._data.transform import Transform
from sksegment._data.view import TransformedView
from sksegment._targets.target_types import infer_target_type
from sksegment._utils.params import InvalidParameterError, check_params
from sksegment._utils.types import ImagesLike, TargetLike


class LazyTransformer(BaseEstimator, Transform):
    """A stateless scikit-learn transformer that appends itself to a `TransformedView`."""

    def fit(self, X: ImagesLike, y: TargetLike | None = None) -> Self:
        """Validate the parameters. Transforms have no fitted state.

        Parameters
        ----------
        X : images
            Not used.
        y : target, default=None
            Not used.

        Returns
        -------
        self : object
            This transform.
        """
        check_params(self)
        return self

    def transform(self, X: ImagesLike) -> TransformedView:
        """Append this transform for prediction, where random transforms are skipped.

        Parameters
        ----------
        X : images
            The images, or the view that a preceding transform returned.

        Returns
        -------
        view : lazy sequence
            The images with this transform pending.
        """
        snapshot = clone(self.fit(X))
        if isinstance(X, TransformedView):
            return TransformedView(X.source, (*X.transforms, snapshot))
        if isinstance(X, Iterator):
            return TransformedView(X, (snapshot,))
        return TransformedView(TransformedView.from_images(X).source, (snapshot,))

    def fit_transform(self, X: ImagesLike, y: TargetLike | None = None) -> TransformedView:
        """Append this transform for training, with new random parameters at each use of a sample.

        Parameters
        ----------
        X : images
            The images, or the view that a preceding transform returned.
        y : target, default=None
            Masks, boxes or class labels.

        Returns
        -------
        view : lazy sequence
            The images with this transform pending.
        """
        view = TransformedView.from_images(self.transform(X))
        return replace(view, is_training=True, has_spatial_target=infer_target_type(y) != "labels")

    def set_output(self, *, transform: str | None = None) -> Self:
        """Do nothing, because images are not tabular data.

        Parameters
        ----------
        transform : str, default=None
            Not used.

        Returns
        -------
        self : object
            This transform.
        """
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.transformer_tags = TransformerTags(preserves_dtype=[])
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags


def flatten_transforms(steps: object) -> Iterator[Transform]:
    """Yield the validated transforms in a transform, list or Pipeline, skipping predictors."""
    if isinstance(steps, LazyTransformer):
        yield steps.fit(())
    elif isinstance(steps, Pipeline):
        transformers = [step for _, step in steps.steps if not hasattr(step, "predict")]
        yield from flatten_transforms(transformers)
    elif isinstance(steps, list | tuple):
        is_named = bool(steps) and isinstance(steps[0], str)
        for step in steps[is_named:]:
            yield from flatten_transforms(step)
    elif steps not in (None, "passthrough"):
        raise InvalidParameterError(
            f"Expected transforms from sksegment.transforms; got {steps!r}. Wrap a function in "
            "MapImages or MapPairs."
        )
