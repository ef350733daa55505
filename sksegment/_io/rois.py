"""ImageJ ROIs: import of roifile, and conversion of polygons to a ROI archive."""

import io
import json
import zipfile
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from sksegment._io.geojson import MultiPolygon
from sksegment._utils.imports import explain_missing_extra
from sksegment._utils.types import Label

if TYPE_CHECKING:
    from roifile import ImagejRoi

#: The ROI property with the JSON list of classes. Group k of ImageJ is the class at index k - 1.
CLASSES_PROPERTY = "classes"
#: The segment types of java.awt.geom.PathIterator.
_MOVE_TO, _LINE_TO, _CLOSE = 0, 1, 4


def import_roifile() -> ModuleType:
    with explain_missing_extra("Reading or writing ImageJ ROIs", "imagej", "roifile"):
        import roifile
    return roifile


def _encode_path(rings: list[np.ndarray]) -> np.ndarray:
    segments = []
    for ring in rings:
        commands = np.insert(ring[:-1], 0, _LINE_TO, axis=1)
        commands[0, 0] = _MOVE_TO
        segments.append(np.append(commands, _CLOSE))
    return np.concatenate(segments).astype(np.float32)


def _create_roi(shape: MultiPolygon, name: str) -> "ImagejRoi":
    """Return a polygon ROI, or a composite ROI if `shape` has holes or several parts."""
    roifile = import_roifile()
    rings = [ring for polygon in shape for ring in polygon]
    if len(rings) == 1:
        roi = roifile.ImagejRoi.frompoints(rings[0][:-1].astype(np.int32), name=name)
        roi.roitype = roifile.ROI_TYPE.POLYGON
    else:
        path = _encode_path(rings)
        roi = roifile.ImagejRoi(
            roitype=roifile.ROI_TYPE.RECT,
            name=name,
            multi_coordinates=path,
            shape_roi_size=len(path),
        )
    points = np.concatenate(rings).astype(int)
    roi.left, roi.top = points.min(axis=0).tolist()
    roi.right, roi.bottom = points.max(axis=0).tolist()
    return roi


def encode_roi_archive(
    objects: Iterable[tuple[str, MultiPolygon, Label | None]], classes: Sequence[Label]
) -> bytes:
    """Return a RoiSet archive of (name, shape, class) `objects` with integer coordinates."""
    groups: dict[Label | None, int] = {label: group for group, label in enumerate(classes, 1)}
    properties = {CLASSES_PROPERTY: json.dumps(list(classes))} if classes else {}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, shape, label in objects:
            roi = _create_roi(shape, name)
            roi.group = groups.get(label, 0)
            roi.properties = properties
            # ZipInfo has a constant timestamp, so equal objects give equal files.
            archive.writestr(zipfile.ZipInfo(f"{name}.roi"), roi.tobytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
