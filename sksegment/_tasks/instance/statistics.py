"""The sizes and orientations of the training objects, and the defaults that follow from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from sksegment._targets.image_instances import read_instances
from sksegment._targets.instances import InstanceTargets

_MAX_MEASURED_IMAGES = 32
#: The diameter of a disc or ball, as a multiple of its pixel count per pixel face on its border.
_THICKNESS_FACTORS = {2: 5, 3: 9}
#: Objects are scaled to this range of thickness, in which the encoder's first stride of 4 separates
#: them and the decoder's receptive field covers them.
_MIN_THICKNESS = 8
_MAX_THICKNESS = 44
#: From this thickness on, an output stride of 4 is as accurate as 2, at two thirds of the cost.
_MIN_COARSE_THICKNESS = 30
_MAX_SCALE = 2.0
#: The 3-D network has no stride. It separates thinner balls too, in a fraction of the time.
_MAX_VOLUME_THICKNESS = 18
#: An object has an orientation from an aspect ratio of about 1.1 on.
_MIN_ANISOTROPY = 0.1
#: The mean of 30 uniformly random orientations has a length of about 0.2.
_MIN_ORIENTATION_COUNT = 30
_MAX_RESULTANT_LENGTH = 0.3


def _measure_shapes(label_image: np.ndarray, zoom: np.ndarray) -> pd.DataFrame:
    """Return a row for each object 1..n, as it is after scaling the axes by `zoom`."""
    padded = np.pad(label_image.clip(0), 1)
    pixels = np.flatnonzero(padded)
    ids = padded.reshape(-1)
    object_indices = ids[pixels] - 1
    areas = np.bincount(object_indices)

    def compute_means(values: np.ndarray) -> np.ndarray:
        return np.bincount(object_indices, values) / areas

    border_lengths = np.zeros(len(object_indices))
    offsets = []
    for axis, length in enumerate(padded.shape):
        stride = math.prod(padded.shape[axis + 1 :])
        face_size = np.delete(zoom, axis).prod()
        for shift in (-stride, stride):
            border_lengths += face_size * (ids[pixels + shift] != object_indices + 1)
        coordinates = pixels // stride % length
        offsets.append(zoom[axis] * (coordinates - compute_means(coordinates)[object_indices]))
    # In a volume, the length and the orientation are those within the slices.
    y, x = offsets[-2:]
    variance = compute_means(x**2 + y**2).clip(1e-9)
    # Its angle is twice that of the major axis, and its modulus is 0 for a disc and 1 for a line.
    anisotropy = (compute_means(x**2 - y**2) + 2j * compute_means(x * y)) / variance
    return pd.DataFrame(
        {
            # The diameter of a disc or ball, or about twice the width of a line.
            "thickness": _THICKNESS_FACTORS[len(zoom)]
            * zoom.prod()
            / compute_means(border_lengths),
            "length": 4 * np.sqrt(variance * (1 + np.abs(anisotropy)) / 2),
            "anisotropy": anisotropy,
        }
    )


def _has_uniform_orientations(anisotropies: np.ndarray) -> bool:
    anisotropies = anisotropies[np.abs(anisotropies) > _MIN_ANISOTROPY]
    if len(anisotropies) < _MIN_ORIENTATION_COUNT:
        return False
    orientations = anisotropies / np.abs(anisotropies)
    # The second moment detects a mix of vertical and horizontal objects, which cancel in the first.
    resultant_length = max(abs(orientations.mean()), abs((orientations**2).mean()))
    return bool(resultant_length < _MAX_RESULTANT_LENGTH)


@dataclass(frozen=True)
class ObjectStatistics:
    """Lengths are in pixels after the user's deterministic transforms."""

    #: The median.
    thickness: float
    #: The 90th percentile.
    length: float
    #: Whether the objects of every class occur in all orientations, as in overhead images.
    is_isotropic: bool

    @classmethod
    def from_instances(
        cls, instances: InstanceTargets, indices: Sequence[int], zooms: np.ndarray
    ) -> Self:
        """Measure a subset of the images at `indices`, which must all contain objects."""
        tables = []
        for index in indices[:: math.ceil(len(indices) / _MAX_MEASURED_IMAGES)]:
            table = _measure_shapes(read_instances(instances.targets, index).image, zooms[index])
            tables.append(table.assign(class_index=instances.class_indices(index)))
        table = pd.concat(tables)
        by_class = table.groupby("class_index")["anisotropy"]
        return cls(
            thickness=float(table["thickness"].median()),
            length=float(table["length"].quantile(0.9)),
            is_isotropic=all(_has_uniform_orientations(rows.to_numpy()) for _, rows in by_class),
        )

    def choose_scale(self, axis_count: int) -> float:
        if axis_count == 3:
            return 1 / math.ceil(self.thickness / _MAX_VOLUME_THICKNESS)
        if self.thickness < _MIN_THICKNESS:
            return _MAX_SCALE
        return 1 / math.ceil(self.thickness / _MAX_THICKNESS)

    def choose_stride(self, scale: float) -> int:
        return 4 if self.thickness * scale >= _MIN_COARSE_THICKNESS else 2
