"""The lazy view that transforms pass along a Pipeline."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from sksegment._data.transform import Transform, get_deterministic_transforms
from sksegment._io.sequence import LazySequence, as_items, normalize_sample_key
from sksegment._utils.params import InvalidParameterError, is_int
from sksegment._utils.serialization_tags import serialization_tag
from sksegment._utils.types import ImagesLike

# scikit-learn and Dask test for these attributes to detect arrays, so a view must not have them.
_HIDDEN_ATTRIBUTES = {"dtype", "ndim", "take", "device", "to_device", "nbytes"}
_ARRAY_ATTRIBUTES = {name for name in dir(np.ndarray) if name[0] != "_"} - _HIDDEN_ATTRIBUTES


@serialization_tag("View")
@dataclass(frozen=True, eq=False, repr=False)
class TransformedView(NDArrayOperatorsMixin):
    """Images with pending transforms, which the final estimator also applies to the target."""

    #: An iterator stays unconsumed only for `predict_iter`. Any read materializes it.
    source: Any
    transforms: tuple[Transform, ...] = ()
    #: Whether reading the view also applies its random transforms.
    is_training: bool = False
    #: Whether applying geometric transforms to the images alone would misalign the target.
    has_spatial_target: bool = False

    @classmethod
    def from_images(cls, X: ImagesLike) -> "TransformedView":
        if isinstance(X, TransformedView):
            X._materialize_source()
            return X
        if isinstance(X, LazySequence):
            return cls(X)
        return cls(as_items(X, "images"))

    def _materialize_source(self) -> None:
        if isinstance(self.source, Iterator):
            object.__setattr__(self, "source", as_items(self.source, "images"))

    def __len__(self) -> int:
        self._materialize_source()
        return len(self.source)

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def __getitem__(self, key: Any) -> Any:
        self._materialize_source()
        key = normalize_sample_key(key)
        if is_int(key):
            return self[[key]]._read_images(seed=key % len(self))[0]
        if isinstance(key, tuple) or key is None:
            return self._read_images()[key]
        return replace(self, source=self.source[key])

    def __iter__(self) -> Iterator[np.ndarray]:
        self._check_readable()
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._read_images(), dtype=dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any) -> Any:
        if isinstance(options.get("out", [None])[0], TransformedView):
            del options["out"]  # `X /= 255` must not write into the source
        arrays = (x._read_images() if isinstance(x, TransformedView) else x for x in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name in _ARRAY_ATTRIBUTES:
            return getattr(self._read_images(), name)
        raise AttributeError(
            f"A view of images with pending transforms has no attribute {name!r}. To change pixel "
            "values in a Pipeline, wrap your function in sksegment.transforms.MapImages."
        )

    def __repr__(self) -> str:
        return f"<View of {len(self)} images with pending transforms {list(self.transforms)}>"

    def _check_readable(self) -> None:
        geometric = [transform for transform in self.transforms if transform.moves_pixels]
        if self.has_spatial_target and geometric:
            raise InvalidParameterError(
                f"A third-party Pipeline step read the images after {geometric[0]!r}, which would "
                "misalign them with their masks or boxes. Wrap a function of pixel values in "
                "sksegment.transforms.MapImages, or one of image and target in MapPairs; move the "
                "step before the geometric transforms; or use transforms.apply."
            )

    def _read_images(self, seed: int = 0) -> np.ndarray:
        # This imports torch, for augmentation. The predictor reads `source` instead.
        from sksegment._data.samples import read_transformed_images

        self._check_readable()
        self._materialize_source()
        transforms = (
            self.transforms if self.is_training else get_deterministic_transforms(self.transforms)
        )
        return read_transformed_images(self.source, transforms, np.random.default_rng(seed))


def get_source(X: ImagesLike) -> ImagesLike:
    """Return `X` without any pending transforms."""
    return X.source if isinstance(X, TransformedView) else X
