"""The components that a `Predictor` is composed of, apart from its preprocessor."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self

import numpy as np

from sksegment._inference.groups import ImageGroup
from sksegment._inference.tiling import Tile, Tiling
from sksegment._utils.params import InvalidParameterError


class Backend(Protocol):
    """Runs a network during one call of an estimator's method.

    A backend whose calls return before the device has finished may also have a `side_stream`.
    """

    #: The number of input pixels in a batch of a good size for the device.
    batch_pixels: int

    def __call__(self, pixels: np.ndarray, /) -> Any:
        """Return the output for (n, *size, bands) `pixels`: an array or a tuple of arrays."""

    def is_out_of_memory(self, error: BaseException) -> bool: ...


class SideStream(Protocol):
    """Postprocesses the output of one batch while the device runs the network on the next."""

    def record_event(self) -> Any:
        """Return an event that completes with the backend's calls so far."""

    def run_after(self, event: Any, /) -> AbstractContextManager[None]:
        """Return a context whose operations wait for `event`, but not for later calls."""


def get_side_stream(backend: Backend) -> SideStream | None:
    return getattr(backend, "side_stream", None)


class Merger[Output, Results](ABC):
    """Builds the results of one image group from the network's output for each tile."""

    @abstractmethod
    def add_tile(self, tile: Tile, output: Output) -> None:
        """Add one tile of all the group's images. Tiles arrive in `Tiling`'s order."""

    @abstractmethod
    def finish(self) -> Results: ...

    def discard(self) -> None:  # noqa: B027
        """Release whatever was allocated or written for results that will not be finished."""


class Postprocessor[Output, Results](ABC):
    """Converts a network's `Output` for tiles to the `Results` of image groups.

    Subclasses are frozen dataclasses of plain values, with no reference to an estimator.
    """

    #: Whether a prediction has the size of its image, so that those of a list cannot be stacked.
    is_image_sized = False

    def choose_tiling(self, group: ImageGroup) -> Tiling | None:
        """Return None to pass each image to the network whole."""
        return None

    def run_network(self, backend: Backend, pixels: np.ndarray) -> Output:
        """Return the output for a batch of (n, *size, bands) windows."""
        return backend(pixels)

    @abstractmethod
    def create_merger(self, group: ImageGroup, tiling: Tiling | None) -> Merger[Output, Results]:
        """Return a merger that allocates nothing before its first tile."""

    @abstractmethod
    def to_predictions(self, results: Results) -> np.ndarray:
        """Return the results as `predict` does, with one entry for each image."""

    def with_probabilities(self) -> Self:
        """Return a postprocessor whose predictions are class probabilities."""
        raise InvalidParameterError(
            "proba=True is for masks and image classes. This model gives each object a score, "
            "and has no probability maps."
        )
