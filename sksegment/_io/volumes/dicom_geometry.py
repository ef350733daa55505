"""The headers of DICOM files, and the checks that slices form one regular grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np

from sksegment._io.volumes.itk import ItkGeometry, get_dtype, read_itk_header
from sksegment._utils.messages import format_truncated_list

#: The only attributes that are read. None of them is written to a result.
_TAGS = {
    "SOPClassUID": "0008|0016",
    "Modality": "0008|0060",
    "SeriesDescription": "0008|103e",
    "EchoTime": "0018|0081",
    "EchoNumbers": "0018|0086",
    "SeriesInstanceUID": "0020|000e",
    "SeriesNumber": "0020|0011",
    "InstanceNumber": "0020|0013",
    "ImagePositionPatient": "0020|0032",
}
#: Some scanners round positions to this many millimetres.
_POSITION_ROUNDING_MM = 0.1
#: Rounding may displace a slice by at most this fraction of a voxel. One missing slice displaces
#: another by a third or more.
_MAX_DISPLACEMENT_VOXELS = 0.2
#: Direction cosines and pixel spacings are decimal strings, often of four digits.
_COSINE_TOLERANCE = 1e-3
_CONVERSION_HINT = "Resample the series to a regular grid, for example with 3D Slicer."


@dataclass(frozen=True)
class DicomHeader:
    path: Path
    geometry: ItkGeometry
    bands: int
    #: The dtype after the rescale slope and intercept are applied.
    dtype: np.dtype
    #: The text of each of `_TAGS`, which is empty if the file lacks it.
    attributes: dict[str, str]

    @classmethod
    def from_path(cls, path: Path) -> Self:
        header = read_itk_header(path, "GDCMImageIO")
        attributes = {
            name: header.GetMetaData(tag).strip(" \0") if header.HasMetaDataKey(tag) else ""
            for name, tag in _TAGS.items()
        }
        geometry = ItkGeometry.from_image(header)
        return cls(path, geometry, header.GetNumberOfComponents(), get_dtype(header), attributes)

    @property
    def frame_count(self) -> int:
        return self.geometry.size[2]


def has_positions(headers: Sequence[DicomHeader]) -> bool:
    return any(
        header.attributes["ImagePositionPatient"] or any(header.geometry.origin)
        for header in headers
    )


def stack_slices(headers: Sequence[DicomHeader]) -> tuple[list[DicomHeader], ItkGeometry]:
    """Return the slices of one series in spatial order, and the geometry of their volume."""
    _check_same_plane(headers)
    _check_one_echo(headers, "EchoNumbers")
    plane = headers[0].geometry
    size = (*plane.size[:2], len(headers))
    if not has_positions(headers):
        return _sort_by_instance_number(headers), replace(plane, size=size)
    axes = np.reshape(plane.direction, (3, 3)).copy()
    axes[:, 2] = np.cross(axes[:, 0], axes[:, 1])
    # The position of each slice along its rows, its columns and its normal.
    positions = np.linalg.solve(axes, np.transpose([item.geometry.origin for item in headers])).T
    order = np.argsort(positions[:, 2], kind="stable")
    headers = [headers[index] for index in order]
    positions = positions[order] - positions[order[0]]
    _check_even_spacing(headers, positions[:, 2])
    _check_no_tilt(headers, positions)
    spacing = (*plane.spacing[:2], float(positions[-1, 2]) / (len(headers) - 1))
    direction = tuple(axes.ravel().tolist())
    return headers, ItkGeometry(size, spacing, headers[0].geometry.origin, direction)


def _check_same_plane(headers: Sequence[DicomHeader]) -> None:
    properties: dict[str, list[tuple[float, ...]]] = {
        "size": [(*header.geometry.size, header.bands) for header in headers],
        "pixel spacing": [header.geometry.spacing[:2] for header in headers],
        "orientation": [header.geometry.direction for header in headers],
    }
    for name, values in properties.items():
        differs = (np.abs(np.subtract(values, np.median(values, axis=0))) > _COSINE_TOLERANCE).any(
            axis=1
        )
        if differs.any():
            names = [headers[index].path.name for index in np.flatnonzero(differs).tolist()]
            raise ValueError(
                f"the {name} of {format_truncated_list(names)} differs from that of the other "
                "slices. Move localizers and other stacks to another directory."
            )


def _check_one_echo(headers: Sequence[DicomHeader], attribute: str) -> None:
    examples = {header.attributes[attribute]: header.path.name for header in reversed(headers)}
    examples.pop("", None)
    if len(examples) > 1:
        echoes = [f"{attribute} {value} in {name}" for value, name in sorted(examples.items())]
        raise ValueError(
            f"its series has {len(echoes)} echoes: {format_truncated_list(echoes)}. Move each echo "
            "to its own directory. A list of those directories is one volume with a band for each."
        )


def _sort_by_instance_number(headers: Sequence[DicomHeader]) -> list[DicomHeader]:
    def get_number(header: DicomHeader) -> int:
        return int(header.attributes["InstanceNumber"] or 0)

    headers = sorted(headers, key=get_number)
    for previous, header in pairwise(headers):
        if get_number(header) != get_number(previous) + 1:
            raise ValueError(
                f"its slices have no ImagePositionPatient, and the InstanceNumber of "
                f"{header.path.name} does not follow that of {previous.path.name}. Restore the "
                "missing slices, or export the series with its positions."
            )
    return headers


def _compute_tolerance(spacing: float) -> float:
    return min(_POSITION_ROUNDING_MM, _MAX_DISPLACEMENT_VOXELS * spacing)


def _check_even_spacing(headers: Sequence[DicomHeader], depths: np.ndarray) -> None:
    def format_pair(index: int) -> str:
        return f"{headers[index].path.name} and {headers[index + 1].path.name}"

    steps = np.diff(depths)
    mean_step = float(steps.mean())
    if steps.min() <= _compute_tolerance(mean_step) / 10:
        _check_one_echo(headers, "EchoTime")
        raise ValueError(
            f"{format_pair(int(steps.argmin()))} are at the same position. Remove duplicate "
            "files, and move each time point or acquisition to its own directory."
        )
    if np.abs(depths - mean_step * np.arange(len(depths))).max() <= _compute_tolerance(mean_step):
        return
    median_step = np.quantile(steps, 0.5, method="lower")
    step_counts = np.rint(steps / median_step)
    is_multiple = np.abs(steps - step_counts * median_step) <= 2 * _compute_tolerance(median_step)
    if is_multiple.all() and step_counts.min() == 1 and step_counts.max() > 1:
        gaps = [
            f"between {format_pair(index)}" for index in np.flatnonzero(step_counts > 1).tolist()
        ]
        raise ValueError(
            f"{int((step_counts - 1).sum())} slice(s) are missing at a spacing of "
            f"{median_step:.4g} mm: {format_truncated_list(gaps)}. Restore those files."
        )
    raise ValueError(
        f"its slice spacing is uneven: {format_pair(int(steps.argmin()))} are {steps.min():.4g} mm "
        f"apart, and {format_pair(int(steps.argmax()))} {steps.max():.4g} mm. {_CONVERSION_HINT}"
    )


def _check_no_tilt(headers: Sequence[DicomHeader], positions: np.ndarray) -> None:
    shifts = np.linalg.norm(positions[:, :2], axis=1)
    index = int(shifts.argmax())
    pixel_spacing = min(headers[0].geometry.spacing[:2])
    # Rounded direction cosines shift the far end of a long stack.
    rounding = 2 * _compute_tolerance(pixel_spacing) + _COSINE_TOLERANCE * positions[index, 2]
    if shifts[index] > rounding:
        angle = np.degrees(np.arctan2(shifts[index], positions[index, 2]))
        raise ValueError(
            f"it has a gantry tilt of {angle:.3g} degrees: {headers[index].path.name} is shifted "
            f"by {shifts[index]:.3g} mm in its plane from {headers[0].path.name}. "
            f"{_CONVERSION_HINT}"
        )
