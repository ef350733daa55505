"""Loader for Pascal VOC XML."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from sksegment._io.files import read_header
from sksegment._io.listing import list_files
from sksegment._utils.params import fill_docstring
from sksegment._utils.types import FilesLike
from sksegment.datasets import _parsing
from sksegment.datasets._annotations import AnnotatedImage, Shape, build_dataset, iter_shapes
from sksegment.datasets._bunch import DOCS, Dataset
from sksegment.datasets._pairing import (
    PAIRING_DOCS,
    PairBy,
    check_pair_by,
    normalize_name,
    pair_files,
)

COORDINATE_TAGS = ("xmin", "ymin", "xmax", "ymax")
#: The offset from a box's edges to VOC's inclusive, 1-based pixel coordinates.
COORDINATE_OFFSET = np.array([1, 1, 0, 0])
#: The XML attributes of a <name> that is an integer label.
INTEGER_ATTRIBUTES = {"type": "int"}


def _get_text(element: ElementTree.Element, path: str) -> str:
    text = normalize_name(element.findtext(path) or "")
    if not text:
        raise KeyError(f"<{path}>")
    return text


def _parse_box(element: ElementTree.Element) -> np.ndarray:
    box = np.array([float(_get_text(element, f"bndbox/{tag}")) for tag in COORDINATE_TAGS])
    degrees = float(element.findtext("attributes/attribute[name='rotation']/value") or 0)
    if degrees:  # only CVAT writes rotated boxes, and it writes edge coordinates
        return _parsing.bound_rotated_box(_parsing.check_corners(box), degrees)
    # Tools with 0-based coordinates write 0 for the image border.
    return _parsing.check_corners(box - COORDINATE_OFFSET).clip(min=0)


def _parse_shape(element: ElementTree.Element) -> Shape:
    name = _get_text(element, "name")
    is_integer = element.findall("name")[0].attrib == INTEGER_ATTRIBUTES
    shape = Shape(int(name) if is_integer else name, _parse_box(element))
    for key in ("difficult", "iscrowd"):
        if (flag := element.findtext(key)) is not None:
            shape.columns[key] = _parsing.parse_flag(flag)
    if score := element.findtext("score"):
        shape.columns["scores"] = _parsing.parse_score(score)
    return shape


def _read_annotation(path: Path, image: Path) -> AnnotatedImage:
    with _parsing.wrap_file_errors(path, "VOC XML"):
        root = ElementTree.fromstring(path.read_bytes().lstrip())
        if root.tag != "annotation":
            raise ValueError(f"the root element is <{root.tag}>; expected <annotation>.")
        height, width = (root.findtext(f"size/{tag}", "").strip() for tag in ("height", "width"))
        size = read_header(image).size
        _parsing.check_declared_size(image, size, height, width)
        shapes = []
        for index, element in enumerate(root.findall("object"), 1):
            with _parsing.wrap_object_errors(f"object {index}"):
                shapes.append(_parse_shape(element))
    return AnnotatedImage(image, path, size, shapes)


@fill_docstring(DOCS | PAIRING_DOCS)
def load_voc(
    annotations: FilesLike, images: FilesLike, *, pair_by: PairBy = "auto", return_X_y: bool = False
) -> Dataset:
    """Load boxes from Pascal VOC XML files.

    Labels are the class names. VOC counts pixels from 1 and includes both corners, so a box is
    ``(xmin - 1, ymin - 1, xmax, ymax)``. "difficult" objects are trained on but not scored.

    Parameters
    ----------
    annotations : str, path or list of paths
        The XML files: a directory, a glob pattern or a list.
    {images}
    {pair_by}
    {return_X_y}

    {annotated_dataset}

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from PIL import Image
    >>> from sksegment.datasets import load_voc
    >>> box = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>4</xmax><ymax>6</ymax></bndbox>"
    >>> xml = f"<annotation><object><name>cell</name>{box}</object></annotation>"
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     Image.new("RGB", (8, 8)).save(f"{directory}/a.png")
    ...     _ = pathlib.Path(directory, "a.xml").write_text(xml)
    ...     load_voc(directory, directory).target[0]["labels"].tolist()
    ['cell']
    """
    check_pair_by(pair_by, images)
    paths = list_files(annotations, {".xml"})
    pairs = pair_files(list_files(images), paths, "XML file", pair_by=pair_by)
    samples = [_read_annotation(path, image) for image, path in pairs.items()]
    if any(isinstance(shape.label, str) for shape in iter_shapes(samples)):
        for shape in iter_shapes(samples):  # labels must not mix strings and integers
            shape.label = str(shape.label)
    return build_dataset(samples, "boxes", None, return_X_y, required_column="difficult")
