"""The choice between one intensity scale for a data set and one for each image."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sksegment._data.batch_transforms import apply_transforms
from sksegment._data.dataset import CachedDataset
from sksegment._data.intensity import Background, rescale_intensity, sample_adjacent_pixels
from sksegment._data.transform import UNUSED_RNG, get_deterministic_transforms
from sksegment._io.scaling import Scaling, has_mixed_dtypes
from sksegment._preprocessing.bands import list_incomplete_candidates
from sksegment._preprocessing.intensity_evidence import LabelledPixels, is_rescaling_helpful
from sksegment._preprocessing.pixel_samples import iter_pixel_samples
from sksegment._preprocessing.preprocessor import Preprocessor
from sksegment._targets.combinations import MultilabelTargets
from sksegment.transforms import RescaleIntensity

#: Foreground statistics come from about this many volumes and voxels in each, which is quick.
_SAMPLED_VOLUME_COUNT = 16
_SAMPLED_VOXEL_COUNT = 10_000
#: As a fraction of the data set's standard deviation. A constant object must not scale all other
#: values up without limit.
_MIN_FOREGROUND_STD = 0.05
# For the absolute value of a normal distribution.
_MEAN_TO_MEDIAN_RATIO = 1.18


def fit_normalization(
    preprocessor: Preprocessor, dataset: CachedDataset, intensity: str
) -> Preprocessor:
    """Learn the required bands and the intensity scaling, and apply the latter to `dataset`.

    A warm start keeps its own.
    """
    assert preprocessor.n_bands is not None
    schema = preprocessor.band_schema
    if preprocessor.scaling is None:
        schema = schema.fit_required_bands(dataset, preprocessor.n_bands)
    else:
        schema.check_required_bands(dataset.samples.images, list_incomplete_candidates(dataset))
    transform = preprocessor.intensity_transform
    is_volume = preprocessor.space is not None
    if preprocessor.scaling is None:
        if intensity == "auto" and has_mixed_dtypes(dataset.summaries):
            intensity = _resolve_mixed_dtypes(dataset, preprocessor.policy.is_microscopy)
        transform = choose_transform(dataset, intensity, "zscore" if is_volume else "percentile")
    elif intensity != "auto" and (intensity == "set") != (transform is None):
        raise ValueError(
            f"warm_start=True cannot change intensity to {intensity!r}. Set it back, or use "
            "warm_start=False."
        )
    if transform is not None:
        dataset.add_intensity_transform(transform)
    keep_polarity = preprocessor.policy.keeps_polarity
    scaling = Scaling.from_summaries(
        dataset.summaries, preprocessor.scaling, keep_polarity=keep_polarity
    )
    if is_volume and preprocessor.scaling is None and transform is None:
        scaling = center_on_foreground(scaling, dataset)
    return replace(preprocessor, band_schema=schema, intensity_transform=transform, scaling=scaling)


def _resolve_mixed_dtypes(dataset: CachedDataset, is_microscopy: bool) -> str:
    """Return the `intensity` for a data set of several dtypes, which "set" rejects."""
    if is_microscopy:  # sets from several microscopes commonly mix dtypes
        return "image"
    # Scaling each band would discard the colours of photographs, which one conversion preserves.
    has_photograph = any(
        summary.shape[-1] == 3 and np.dtype(summary.dtype) == np.uint8
        for summary in dataset.summaries.values()
    )
    return "set" if has_photograph else "auto"


def choose_transform(
    dataset: CachedDataset, intensity: str, method: str
) -> RescaleIntensity | None:
    """Resolve `intensity` to the transform that scales each image, or to None for one scale."""
    if intensity == "set" or (intensity == "auto" and np.count_nonzero(dataset.is_used) < 2):
        return None
    samples = list(iter_pixel_samples(dataset))
    object_samples = [sample for sample in samples if sample.has_several_classes] or samples
    rescaled_rows = {sample: rescale_intensity(sample.rows, method) for sample in object_samples}
    transform = RescaleIntensity(method)
    transform.background_ = _measure_background(list(rescaled_rows.values()))
    if intensity != "auto":
        return transform
    samples = [sample for sample in samples if len(sample.class_indices)]
    for sample in samples:
        if sample not in rescaled_rows:  # it may be pure noise
            rescaled_rows[sample] = rescale_intensity(sample.rows, method, transform.background_)
    class_indices = [sample.class_indices for sample in samples]
    original = [sample.select_pixels(sample.rows) for sample in samples]
    rescaled = [sample.select_pixels(rescaled_rows[sample]) for sample in samples]
    is_helpful = is_rescaling_helpful(
        LabelledPixels(original, class_indices), LabelledPixels(rescaled, class_indices)
    )
    return transform if is_helpful else None


def _measure_noise(images: Tensor) -> Tensor:
    """Return the (n, bands) mean difference of adjacent pixels due to noise, or 0 without any.

    It is estimated from the median, which ignores the edges of objects, outside constant regions.
    """
    sample, neighbours = sample_adjacent_pixels(images)
    differences = (sample - neighbours).abs()
    medians, _ = differences.masked_fill(differences == 0, torch.nan).nanmedian(dim=2)
    return _MEAN_TO_MEDIAN_RATIO * medians.nan_to_num()


def _measure_background(images: Sequence[Tensor]) -> Background:
    """Return each band's median and highest noise in rescaled (1, bands, rows, width) `images`."""
    # Medians are slow, and about 16 rows of each image estimate them well enough.
    images = [image[:, :, :: 1 + image.shape[2] // 16] for image in images]
    medians = [image.flatten(2).nanmedian(dim=2).values for image in images]
    level = torch.cat(medians).nanmedian(dim=0).values.nan_to_num()
    max_noise = torch.cat([_measure_noise(image) for image in images]).amax(dim=0)
    max_noise[max_noise == 0] = torch.inf  # a constant band sets no limit
    return tuple(zip(level.tolist(), max_noise.tolist()))


def _find_foreground(mask: Tensor, dataset: CachedDataset) -> Tensor:
    target = dataset.samples.raster_target
    if not isinstance(target, MultilabelTargets):
        return mask > 0
    return (mask > 0) & ~torch.from_numpy(target.find_region(mask.numpy(), 0))


def center_on_foreground(scaling: Scaling, dataset: CachedDataset) -> Scaling:
    """Standardize by the labelled objects, whose contrast is tiny beside that of air and bone."""
    transforms = get_deterministic_transforms(dataset.pending_transforms)
    indices = np.flatnonzero(dataset.is_used)
    samples = []
    for index in indices[:: 1 + len(indices) // _SAMPLED_VOLUME_COUNT]:
        batch = apply_transforms(transforms, dataset.get_batch(np.array([index])), UNUSED_RNG)
        assert batch.masks is not None
        is_foreground = _find_foreground(batch.masks[0].cpu(), dataset)
        values = batch.images[0].cpu()[is_foreground].numpy()
        samples.append(values[:: 1 + len(values) // _SAMPLED_VOXEL_COUNT])
    values = np.concatenate(samples).astype(np.float64)
    values = values[~np.isnan(values).any(axis=1)]
    if not len(values):
        return scaling
    std = np.maximum(values.std(axis=0), _MIN_FOREGROUND_STD * scaling.std)
    return replace(scaling, mean=values.mean(axis=0), std=std)
