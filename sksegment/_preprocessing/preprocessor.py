"""The preprocessor of every task, for images and volumes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, groupby
from typing import Self

import numpy as np

from sksegment._data.chunks import SPLIT_SCENE_HINT, iter_image_chunks
from sksegment._data.intensity import RescaleIntensity
from sksegment._data.resizing import ResizeKernel, resize_images
from sksegment._data.transform import Transform
from sksegment._data.view import TransformedView
from sksegment._inference.groups import ImageGroup, InMemoryGroup, WindowedGroup
from sksegment._io.checks import check_images
from sksegment._io.decoding import MAX_PIXELS
from sksegment._io.empty_bands import find_empty_bands
from sksegment._io.overview import sample_pixels
from sksegment._io.reader import ImageReader
from sksegment._io.scaling import Scaling
from sksegment._io.sequence import LazySequence
from sksegment._io.source import ImageSource
from sksegment._preprocessing.alignment import AlignedVolume, Spacing, VoxelSpace
from sksegment._preprocessing.bands import (
    BandSchema,
    read_mixed_calibrations_as_float,
)
from sksegment._preprocessing.deterministic import apply_deterministic_transforms
from sksegment._preprocessing.framing import Framing
from sksegment._utils.progress import iter_with_prefetch
from sksegment._utils.types import ImagesLike


@dataclass(frozen=True, kw_only=True)
class InputPolicy:
    """What an estimator class declares about its input."""

    spatial_axes: int = 2
    #: Whether NaN may mark pixels without data.
    allow_nan: bool = False
    #: Whether a data set commonly mixes instruments, and so grey with colour and dim with bright.
    is_microscopy: bool = False
    #: Whether dark-on-light images are rejected after training on light-on-dark, and the reverse.
    keeps_polarity: bool = False


@dataclass(frozen=True, kw_only=True)
class Preprocessor:
    """Validates images and converts them to network inputs. `fit_geometry` returns a copy.

    Each `ImageGroup` that it yields holds the size and the permutation that invert its geometry.
    """

    policy: InputPolicy
    n_bands: int | None = None
    band_schema: BandSchema = BandSchema()
    #: None for 2-D images, which are not reoriented or resampled.
    space: VoxelSpace | None = None
    #: The steps of a Pipeline within the estimator, which follow the user's transforms.
    fixed_transforms: tuple[Transform, ...] = ()
    #: Rescales each image separately, after the user's transforms.
    intensity_transform: RescaleIntensity | None = None
    scaling: Scaling | None = None
    framing: Framing = Framing()
    #: torch estimators pass torch's kernel, which is faster.
    resize_kernel: ResizeKernel = resize_images
    #: Converts input that is not yet images, such as flat rows of pixels.
    convert_input: Callable[[ImagesLike], ImagesLike] | None = None

    def validate_images(self, X: ImagesLike) -> TransformedView:
        """Return `X` as a lazy sequence, with the transforms that are pending on it."""
        view = TransformedView.from_images(
            X if self.convert_input is None else self.convert_input(X)
        )
        schema = self.band_schema
        images = check_images(view.source, self.n_bands, self.policy.spatial_axes, schema.names)
        if self.policy.is_microscopy:
            images = _read_grey_as_color(images, self.n_bands)
        if self.n_bands is None:
            images = read_mixed_calibrations_as_float(images)
            schema = schema.fit_names(images)
        return TransformedView(schema.configure_reader(images), view.transforms)

    def validate_stream(self, X: ImagesLike) -> Iterable[TransformedView]:
        """Validate `X` at once or, if it is an iterator, each image when it is requested."""
        view = X if isinstance(X, TransformedView) else TransformedView(X)
        if not isinstance(view.source, Iterator):
            return [self.validate_images(X)]
        return (
            self.validate_images(
                TransformedView(TransformedView.from_images([image]).source, view.transforms)
            )
            for image in view.source
        )

    def fit_geometry(self, images: LazySequence, spacing: Spacing | float | str) -> Self:
        """Learn the bands and the voxel space. A warm start keeps its band names and space."""
        space = self.space
        if images.spatial_axes == 3:
            space = space or VoxelSpace.from_volumes(images)
            if spacing != "auto":
                lengths = np.broadcast_to(spacing, 3).astype(float)
                space = replace(space, spacing=tuple(lengths.tolist()))
        schema = self.band_schema
        if self.n_bands is None:
            schema = schema.fit_names(images)
        return replace(self, n_bands=images.open_source(0).bands, band_schema=schema, space=space)

    def append_intensity_transform(self, transforms: Sequence[Transform]) -> list[Transform]:
        """Return the user's `transforms`, `fixed_transforms` and any `intensity_transform`."""
        if self.intensity_transform is None:
            return [*transforms, *self.fixed_transforms]
        return [*transforms, *self.fixed_transforms, self.intensity_transform]

    def iter_groups(
        self, view: TransformedView, max_pixels: int, *, prefetch: bool = False
    ) -> Iterator[ImageGroup]:
        """Read and preprocess validated images, about `max_pixels` at a time.

        With `prefetch`, a thread prepares the next group while the caller uses the current one.
        """
        transforms = self.append_intensity_transform(view.transforms)
        if self.space is None:
            groups = self._iter_image_groups(view.source, transforms, max_pixels)
        else:
            groups = self._iter_volume_groups(view.source, transforms, self.space)
        if prefetch:  # the framing may run the network, so it stays in the caller's thread
            groups = iter_with_prefetch(groups)
        for group in groups:
            yield from self.framing.adjust_group(group, transforms)

    def _iter_image_groups(
        self, images: LazySequence, transforms: Sequence[Transform], max_pixels: int
    ) -> Iterator[ImageGroup]:
        def open_windowed(index: int) -> WindowedGroup | None:
            return self._open_windowed(images.open_source(index), images, index, transforms)

        runs: Iterable[tuple[WindowedGroup | None, Iterable[int]]] = [(None, range(len(images)))]
        if not images.is_dense:
            runs = groupby(range(len(images)), open_windowed)
        for windowed_group, run in runs:
            if windowed_group is not None:
                yield windowed_group
                continue
            first, *others = run
            indices = range(first, first + 1 + len(others))
            subset = LazySequence(images.items[first : indices.stop], images.reader)
            for span, pixels in iter_image_chunks(subset, max_pixels):
                chunk_indices = indices[span.start : span.stop]
                yield self._transform_pixels(pixels, images, chunk_indices, transforms)

    def _iter_volume_groups(
        self, volumes: LazySequence, transforms: Sequence[Transform], space: VoxelSpace
    ) -> Iterator[ImageGroup]:
        for index, alignment in enumerate(space.compute_alignments(volumes)):
            source = AlignedVolume(volumes, index, alignment, self.resize_kernel, cache=True)
            group: ImageGroup | None = self._open_windowed(source, volumes, index, transforms)
            if group is None:
                indices = range(index, index + 1)
                group = self._transform_pixels(source.read()[None], volumes, indices, transforms)
            yield replace(
                group, output_size=alignment.reoriented_size, permutation=alignment.permutation
            )

    def _transform_pixels(
        self,
        pixels: np.ndarray,
        images: LazySequence,
        indices: range,
        transforms: Sequence[Transform],
    ) -> InMemoryGroup:
        assert self.scaling is not None
        size = pixels.shape[1:-1]
        transforms = self.framing.resolve_transforms(transforms, size)
        pixels = apply_deterministic_transforms(transforms, pixels, self.resize_kernel)
        self.scaling.check(pixels, images.format_samples(indices))
        self._check_required_bands(pixels, images, indices)
        return InMemoryGroup(indices, size, None, pixels, resize_kernel=self.resize_kernel)

    def _open_windowed(
        self, source: ImageSource, images: LazySequence, index: int, transforms: Sequence[Transform]
    ) -> WindowedGroup | None:
        """Return None unless `source` is read by windows and every transform allows that."""
        assert self.scaling is not None
        if not source.windowed:
            return None
        for transform in self.framing.resolve_transforms(transforms, source.size):
            if isinstance(transform, RescaleIntensity):
                source = transform.rescale_source(source)
            elif math.prod(source.size) > MAX_PIXELS:
                raise ValueError(
                    f"{transform!r} needs whole images, but {images.format_sample(index)} is too "
                    f"large for that. {SPLIT_SCENE_HINT}"
                )
            else:
                return None
        pixels = sample_pixels(source)
        indices = range(index, index + 1)
        self.scaling.check(pixels, images.format_sample(index))
        self._check_required_bands(pixels, images, indices)
        return WindowedGroup(indices, source.size, None, source, resize_kernel=self.resize_kernel)

    def _check_required_bands(
        self, pixels: np.ndarray, images: LazySequence, indices: range
    ) -> None:
        """Check the images whose transformed `pixels` lack a band. A transform may fill it."""
        has_empty_band = find_empty_bands(pixels).any(axis=1)
        self.band_schema.check_required_bands(images, compress(indices, has_empty_band))


@dataclass(frozen=True)
class _GreyAsColorReader(ImageReader):
    """Repeats the single band of an array, as `ImageReader` does for files."""

    def __call__(self, item: object, keep: bool = False) -> np.ndarray:
        return self._match_bands(super().__call__(item, keep))


def _read_grey_as_color(images: LazySequence, n_bands: int | None) -> LazySequence:
    """Read grey arrays in a list as colour, if the model or the other images have three bands."""
    if images.is_dense or type(images.reader) is not ImageReader:
        return images
    if n_bands is None:
        is_color = any(getattr(item, "shape", ())[2:] == (3,) for item in images.items)
    else:
        is_color = n_bands == 3
    if not is_color:
        return images
    return LazySequence(images.items, _GreyAsColorReader(**vars(replace(images.reader, bands=3))))
