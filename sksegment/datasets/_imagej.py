"""ImageJ ROI files and archives as shapes, filled as ImageJ fills them."""

import json
import math
import struct
import zipfile
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sksegment._io.rois import CLASSES_PROPERTY, import_roifile
from sksegment._utils.types import Label, Size
from sksegment.datasets import _parsing
from sksegment.datasets._annotations import IGNORE_LABEL, NO_CLASS, Shape
from sksegment.datasets._regions import Region, find_patch_runs

if TYPE_CHECKING:
    from roifile import ImagejRoi

_AREA_TYPES = ("POLYGON", "RECT", "OVAL", "FREEHAND", "TRACED")
_OVERLAY_SUBTYPES = ("TEXT", "ARROW", "IMAGE")
#: ImageJ evaluates a spline at every second pixel, and at no fewer points than this.
_MIN_SPLINE_POINTS = 100


def list_roi_members(archive: zipfile.ZipFile) -> list[str]:
    """Return the names of the ROIs in `archive`, without the resource forks that macOS adds."""
    names = [name for name in archive.namelist() if name.lower().endswith(".roi")]
    return [name for name in names if not Path(name).name.startswith("._")]


def _read_rois(path: Path) -> list["ImagejRoi"]:
    parse = import_roifile().ImagejRoi.frombytes
    try:
        if path.suffix.lower() == ".roi":
            return [parse(path.read_bytes())]
        with zipfile.ZipFile(path) as archive:
            names = set(list_roi_members(archive))
            members = [member for member in archive.infolist() if member.filename in names]
            return [parse(archive.read(member)) for member in members]
    except (zipfile.BadZipFile, zlib.error, struct.error) as error:
        raise ValueError(f"the file is damaged ({error}). Save it again.") from error


def _fill_rounded_box(roi: "ImagejRoi", size: Size) -> Region:
    """Fill a rectangle or an oval. ImageJ fills both within whole-pixel bounds."""
    left, top, width, height = roi.left, roi.top, roi.right - roi.left, roi.bottom - roi.top
    if roi.subpixelrect:
        left, top = int(roi.xd), int(roi.yd)
        width, height = math.ceil(roi.widthd), math.ceil(roi.heightd)
    corner_diameter = math.inf if roi.roitype.name == "OVAL" else roi.rounded_rect_arc_size
    distances = []
    for start, length, limit in [(top, height, size[0]), (left, width, size[1])]:
        centers = np.arange(max(start, 0), min(start + length, limit)) + 0.5
        radius = max(min(corner_diameter, length), 1) / 2
        offsets = np.abs(centers - start - length / 2) - (length / 2 - radius)
        distances.append((offsets.clip(0) / radius) ** 2)
    patch = distances[0][:, None] <= 1 - distances[1]
    return Region(size, runs=find_patch_runs(patch, max(left, 0), max(top, 0), size))


def _interpolate_spline(nodes: np.ndarray) -> np.ndarray:
    """Return the closed spline through `nodes`, whose parameter grows as the root of distance."""
    from scipy.interpolate import CubicSpline

    nodes = np.vstack([nodes, nodes[:1]])
    lengths = np.linalg.norm(np.diff(nodes, axis=0), axis=1)
    knots = np.append(0, np.sqrt(lengths).clip(1e-3).cumsum())
    point_count = max(int(lengths.sum() / 2), _MIN_SPLINE_POINTS)
    return CubicSpline(knots, nodes, bc_type="periodic")(np.linspace(0, knots[-1], point_count))


def _parse_region(roi: "ImagejRoi", size: Size) -> Region:
    is_overlay = roi.subtype.name in _OVERLAY_SUBTYPES
    if is_overlay or roi.roitype.name not in _AREA_TYPES:
        roi_type = (roi.subtype if is_overlay else roi.roitype).name.lower()
        raise ValueError(
            f"the type is {roi_type!r}, which encloses no area. Edit > Selection > Line to Area "
            "converts a line, and Enlarge converts a point"
        )
    if roi.roitype.name in ("RECT", "OVAL") and not roi.composite:
        return _fill_rounded_box(roi, size)
    try:
        rings = [np.asarray(ring, np.float64) for ring in roi.coordinates(multi=True)]
    except RuntimeError as error:
        raise ValueError(
            f"the composite has curved or invalid segments ({error}). Edit > Selection > Create "
            "Mask, then Create Selection, converts it to a polygon"
        ) from error
    rings = [ring for ring in rings if len(ring)]
    if roi.options & import_roifile().ROI_OPTIONS.SPLINE_FIT:
        rings = list(map(_interpolate_spline, rings))
    return Region(size, rings, even_odd=True)


def _check_single_plane(rois: list["ImagejRoi"]) -> None:
    # A position of 0 means every plane. ROIs of different channels belong to one image.
    for attribute in ("position", "z_position", "t_position"):
        positions = {getattr(roi, attribute) for roi in rois} - {0}
        if len(positions) > 1:
            raise ValueError(
                f"the ROIs are on {len(positions)} slices or frames; expected one. Save one image "
                "and one archive for each. If the slices are channels, use More > Remove Positions."
            )


def _get_label(roi: "ImagejRoi", classes: list[Label]) -> Label:
    if roi.name == IGNORE_LABEL:
        return IGNORE_LABEL
    if not roi.group:
        return NO_CLASS
    return classes[roi.group - 1] if roi.group <= len(classes) else roi.group


def read_roi_shapes(path: Path, size: Size) -> list[Shape]:
    """Return one shape for each ROI. Its group, if any, is its class."""
    with _parsing.wrap_file_errors(path, "ImageJ ROIs"):
        rois = _read_rois(path)
        _check_single_plane(rois)
        class_lists = (roi.properties.get(CLASSES_PROPERTY) for roi in rois)
        classes = json.loads(next(filter(None, class_lists), "[]"))
        shapes = []
        for index, roi in enumerate(rois, 1):
            with _parsing.wrap_object_errors(f"ROI {roi.name or index!r}"):
                shapes.append(Shape(_get_label(roi, classes), region=_parse_region(roi, size)))
    return shapes
