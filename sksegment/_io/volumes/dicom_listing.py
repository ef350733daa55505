"""Recognize DICOM files, and group those of one directory into volumes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from sksegment._io.volumes.base import wrap_read_errors
from sksegment._io.volumes.dicom import DicomVolume
from sksegment._io.volumes.dicom_geometry import DicomHeader
from sksegment._io.volumes.formats import DICOM_SUFFIXES
from sksegment._utils.messages import format_truncated_list

#: A file names its SOP class within this many leading bytes.
_PREFIX_BYTES = 512
#: Images that are derived from a scan, and are exported into its directory.
_DERIVED_MODALITIES = ("SEG", "RTDOSE")


def _read_prefix(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_PREFIX_BYTES)


def _has_signature(prefix: bytes) -> bool:
    return prefix[128:132] == b"DICM"


def is_dicom_index(path: Path) -> bool:
    return path.name.upper() == "DICOMDIR"


def is_dicom(path: Path) -> bool:
    """Return whether `path` is a DICOM file, by its suffix or its leading bytes."""
    if not path.is_file():
        return False
    if path.suffix.lower() in DICOM_SUFFIXES:
        return True
    try:
        prefix = _read_prefix(path)
    except PermissionError:  # an unrelated file of another user
        return False
    # A file without the preamble starts with an attribute of group 8, and names its SOP class.
    return _has_signature(prefix) or (prefix[:2] == b"\x08\0" and b"1.2.840.10008." in prefix)


def open_dicom_file(path: Path) -> DicomVolume:
    with wrap_read_errors(path):
        header = DicomHeader.from_path(path)
    return DicomVolume([header])


def open_dicom_volumes(paths: Sequence[Path]) -> tuple[list[DicomVolume], list[Path]]:
    """Return the volumes in the DICOM files of one directory, and the files that are in none."""
    headers = _read_image_headers(paths)
    scans = [item for item in headers if item.attributes["Modality"] not in _DERIVED_MODALITIES]
    groups = [[header] for header in scans if header.frame_count > 1]
    slices = [header for header in scans if header.frame_count == 1]
    if len(slices) > 1:
        with wrap_read_errors(paths[0].parent):
            _check_one_series(scans)
        groups = [scans]
    used_paths = {header.path for group in groups for header in group}
    return list(map(DicomVolume, groups)), [path for path in paths if path not in used_paths]


def _read_image_headers(paths: Sequence[Path]) -> list[DicomHeader]:
    """Skip reports and other objects without pixels. A damaged image is an error."""
    headers = []
    errors = {}
    for path in paths:
        try:
            headers.append(DicomHeader.from_path(path))
        except RuntimeError as error:
            errors[path] = error
    image_classes = {header.attributes["SOPClassUID"].encode() for header in headers}
    for path, cause in errors.items():
        prefix = _read_prefix(path)
        uids = set(re.findall(rb"1\.2\.840\.10008\.[\d.]+", prefix))
        if not uids or not image_classes.isdisjoint(uids):
            raise ValueError(
                f"Cannot read {path}: it is damaged, or is not DICOM. Replace or remove the file."
            ) from cause
    return headers


def _check_one_series(headers: Sequence[DicomHeader]) -> None:
    series = defaultdict(list)
    for header in headers:
        series[header.attributes["SeriesInstanceUID"]].append(header)
    if len(series) == 1:
        return
    descriptions = []
    for uid, (first, *others) in series.items():
        names = [first.attributes[key] for key in ("SeriesNumber", "SeriesDescription")]
        name = " ".join(filter(None, [*names, uid]))
        descriptions.append(f"{name} ({1 + len(others)} file(s), such as {first.path.name})")
    raise ValueError(
        f"it holds {len(series)} DICOM series: {format_truncated_list(descriptions, 10)}. Move "
        "each series to its own directory."
    )
