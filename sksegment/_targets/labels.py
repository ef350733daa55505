"""Validation, dtypes, value mapping and names of label arrays."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from sksegment._targets.colors import is_color_label
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.types import ClassNames, Label

MAX_CLASSES = 1024
#: The largest color label.
MAX_LABEL = 0x1FFFFFF
# The stride at which run lengths are estimated. A prime, so that every column is sampled.
_RUN_SAMPLING_STRIDE = 251
CHANNELS_HINT = "If it has one channel per class, take the argmax or set multilabel=True."
#: Common names of label 0.
BACKGROUND_PATTERN = re.compile(
    r"_*(background|bg|ground|void|none|unlabell?ed|ignored?)_*", re.IGNORECASE
)


class InstanceIdsError(ValueError):
    """Raised for masks that contain instance ids where class labels are expected."""


class MultilabelRequiredError(ValueError):
    """Raised for label files whose classes overlap, or have one channel each."""


def is_class(values: np.ndarray, ignore: int | None) -> np.ndarray:
    """Flag the `values` that are neither negative nor equal to `ignore`."""
    if ignore is None:
        return values >= 0
    return (values >= 0) & (values != ignore)


def get_signed_dtype(max_label: int) -> np.dtype:
    """Return the smallest dtype that represents -1 and `max_label`."""
    return np.min_scalar_type(-max(int(max_label), 0) - 1)


def check_class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise InstanceIdsError(
            f"The masks contain {count:,} distinct values, past the limit of {MAX_CLASSES:,} "
            "classes. If they are photographs, images and masks may be swapped. If the values are "
            "instance ids, use load_instance_folder and InstanceSegmenter."
        )


def compute_median_frequency_weights(
    pixel_counts: np.ndarray, image_pixel_counts: np.ndarray
) -> np.ndarray:
    frequencies = pixel_counts / image_pixel_counts
    return np.median(frequencies) / frequencies


def fill_masked(labels: np.ndarray) -> np.ndarray:
    """Convert a masked array to a plain array with -1 for the masked elements."""
    if not isinstance(labels, np.ma.MaskedArray):
        return labels
    filled = labels.data.astype(np.promote_types(labels.dtype, np.int8))
    filled[np.ma.getmaskarray(labels)] = -1
    return filled


def _get_shape_hint(mask: np.ndarray, spatial_axes: int) -> str:
    if spatial_axes == 3 and mask.ndim == 2:
        return "For 2-D images, use UNetSegmenter."
    if spatial_axes == 3:
        return "Pass one integer per voxel. " + CHANNELS_HINT
    if mask.ndim == 0 and mask.dtype.kind in "UO":
        return "Run-length codes and other encoded masks must be decoded first."
    if mask.ndim != 3:
        return "Pass one such array for each image."
    return (
        f"{CHANNELS_HINT} If it is a volume, use VolumeSegmenter. "
        "Pass color masks as files or PIL images. If it is a photograph, X and y may be swapped."
    )


def as_labels(mask: ArrayLike, spatial_axes: int = 2) -> np.ndarray:
    """Validate one `mask` and return it as integers, with -1 for NaN and masked pixels."""
    mask = fill_masked(np.asanyarray(mask))
    if mask.ndim == spatial_axes + 1 and mask.shape[-1] == 1:
        mask = mask[..., 0]
    if mask.ndim != spatial_axes or mask.size == 0 or mask.dtype.kind not in "buif":
        axes = ", ".join(("depth", "height", "width")[-spatial_axes:])
        raise ValueError(
            f"a mask must be a ({axes}) array of labels; got {mask.dtype} of shape {mask.shape}. "
            + _get_shape_hint(mask, spatial_axes)
        )
    mask = np.asarray(mask)
    if mask.dtype == bool:
        return mask.view(np.uint8)
    if mask.dtype.kind != "f":
        return mask
    mask = np.where(np.isnan(mask), -1, mask)
    if (mask != np.rint(mask)).any() or not np.isfinite(mask).all():
        raise ValueError(
            "a mask must contain whole numbers, but this one has fractions. Threshold soft masks, "
            "mark unlabelled pixels with -1, and check that X and y are not swapped."
        )
    if float(mask.max()) > MAX_LABEL:
        raise ValueError(
            f"labels must be at most {MAX_LABEL:,}; got {mask.max():g}. Renumber them."
        )
    return np.maximum(mask, -1).astype(np.int32)


def mark_unlabelled(mask: np.ndarray, ignore: int | None) -> np.ndarray:
    """Return `mask` in a small signed dtype, with -1 for negative values and `ignore`."""
    low = int(mask.min())
    high = int(mask.max())
    signed = mask.astype(get_signed_dtype(max(high, -low - 1)))
    if low < -1 or (ignore is not None and low <= ignore <= high):
        # -1 has every bit set, so OR assigns it without branching.
        signed |= -(~is_class(mask, ignore)).view(np.int8)
    return signed


def find_runs(
    *rows: np.ndarray, min_mean_length: int = 6
) -> tuple[list[np.ndarray], np.ndarray | None]:
    """Run-length encode flat arrays jointly, and return their run values and the run lengths.

    If the mean run is shorter than `min_mean_length`, return the arrays unchanged and None.
    """
    stride = _RUN_SAMPLING_STRIDE
    sampled_changes = np.any([row[1::stride] != row[:-1:stride] for row in rows], axis=0)
    if not len(rows[0]) or min_mean_length * np.count_nonzero(sampled_changes) > len(
        sampled_changes
    ):
        return list(rows), None
    is_boundary = np.ones(len(rows[0]) + 1, dtype=bool)
    np.not_equal(rows[0][1:], rows[0][:-1], out=is_boundary[1:-1])
    for row in rows[1:]:
        is_boundary[1:-1] |= row[1:] != row[:-1]
    boundaries = np.flatnonzero(is_boundary)
    return [row.take(boundaries[:-1]) for row in rows], np.diff(boundaries)


def map_values(mask: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Apply the elementwise function `convert`, evaluating it once per run of equal pixels."""
    (values,), run_lengths = find_runs(mask.reshape(-1))
    results = convert(values)
    if run_lengths is not None:
        results = np.repeat(results, run_lengths)
    return results.reshape(mask.shape)


@dataclass(frozen=True, eq=False)
class ValueMapping:
    """Maps each of the sorted `values` to its entry in `results`, and any other value to -1."""

    values: np.ndarray
    results: np.ndarray

    @classmethod
    def from_table(cls, table: dict[int, int]) -> "ValueMapping":
        values = sorted(table)
        dtype = get_signed_dtype(max(table.values(), default=0))
        return cls(np.array(values, np.int64), np.array([table[value] for value in values], dtype))

    def __call__(self, mask: np.ndarray) -> np.ndarray:
        if mask.dtype.itemsize == 1 and self.results.dtype == np.int8:
            # Several times faster than indexing a lookup table.
            table = self._byte_tables[mask.dtype == np.int8]
            translated = bytearray(np.ascontiguousarray(mask).data).translate(table)
            return np.frombuffer(translated, np.int8).reshape(mask.shape)
        return map_values(mask, self._look_up)

    @cached_property
    def _byte_tables(self) -> tuple[bytes, bytes]:
        """The translation tables for unsigned and for signed bytes."""
        unsigned = np.arange(256, dtype=np.uint8)
        return self._look_up(unsigned).tobytes(), self._look_up(unsigned.view(np.int8)).tobytes()

    def __getstate__(self) -> dict[str, np.ndarray]:
        # Omit cached properties, so that equal mappings pickle and hash identically.
        return {"values": self.values, "results": self.results}

    def _look_up(self, values: np.ndarray) -> np.ndarray:
        if not len(self.values):
            return np.full(values.shape, -1, self.results.dtype)
        indices = np.searchsorted(self.values, values).clip(max=len(self.values) - 1)
        results = self.results[indices]
        results[self.values[indices] != values] = -1
        return results


def format_label(label: Label) -> str:
    """Format `label` as text. A color label is formatted like ``#800000``."""
    if isinstance(label, int | np.integer) and is_color_label(label):
        return f"#{label & 0xFFFFFF:06x}"
    return str(label)


def format_labels(labels: Iterable[int]) -> str:
    return "{" + format_truncated_list([format_label(label) for label in labels], 8) + "}"


def get_class_names(labels: np.ndarray, target_names: ClassNames | None) -> list[str]:
    """Return the name of each of `labels`, from a dict or from a list indexed by label.

    A list is never zipped with the labels that occur, because those differ between data sets.
    """
    values = labels.tolist()
    if target_names is None or isinstance(target_names, Mapping):
        return [str((target_names or {}).get(label, format_label(label))) for label in values]
    if labels.dtype.kind in "UO":
        return [str(label) for label in values]
    names = [str(name) for name in target_names]
    if all(label in range(len(names)) for label in values):
        return [names[int(label)] for label in values]
    raise ValueError(
        f"A list of {len(names)} target_names names the labels 0 to {len(names) - 1}, but the "
        f"labels are {format_labels(values)}. Give a dict from label to name, such as "
        f"{dict(zip(values[:2], names))}."
    )


class IndexedNames(list[str]):
    """Class names from a loader, which are known to start at label 0."""


def check_class_names(labels: np.ndarray, target_names: ClassNames | None) -> None:
    """Reject a list of `target_names` that could start at 0 or 1, as `labels` has no 0."""
    if target_names is None or isinstance(target_names, Mapping | IndexedNames):
        return
    names = [str(name) for name in target_names]
    if labels.dtype.kind in "UO" or not len(labels) or labels.min() < 1 or not names:
        return
    if not BACKGROUND_PATTERN.fullmatch(names[0]):
        raise ValueError(
            f"The labels are {format_labels(labels.tolist())}, so the list of target_names could "
            "start at label 0 or at 1. Give a dict from label to name, such as "
            "dict(enumerate(names)) or dict(enumerate(names, 1))."
        )
