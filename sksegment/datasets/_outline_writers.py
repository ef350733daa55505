"""Writers of instances as outlines that ImageJ and QuPath can edit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from sksegment._io.checks import check_same_length, check_same_size
from sksegment._io.geojson import MultiPolygon, encode_features, instances_to_polygons
from sksegment._io.rois import encode_roi_archive
from sksegment._targets.image_instances import ImageInstances, iter_instances
from sksegment._utils.params import fill_docstring
from sksegment._utils.paths import PathLike
from sksegment._utils.types import ClassNames, ImagesLike, Label, TargetLike
from sksegment.datasets._annotations import IGNORE_LABEL
from sksegment.datasets._writing import DOCS, AnnotationOutput, resolve_class_names

OUTLINE_SUFFIXES = {"imagej": ".zip", "qupath": ".geojson"}
#: The subdirectory of `predict_to_folder`, which keeps outlines apart from label images.
OUTLINE_DIRECTORY = "outlines"

_DOCS = DOCS | {
    "y": """
        y : instances
            The target of each image, or the result of `predict` or `predict_iter`.
    """
}


@dataclass(frozen=True)
class Outlines:
    """The objects of one image as polygons along pixel edges."""

    shapes: list[MultiPolygon]
    labels: list[Label] | None
    #: The unlabelled pixels, which may be none.
    unlabelled: MultiPolygon

    @classmethod
    def from_instances(cls, objects: ImageInstances) -> Self:
        unlabelled_id = objects.count + 1
        image = np.where(objects.image < 0, np.int32(unlabelled_id), objects.image)
        shapes = instances_to_polygons(image)
        unlabelled = shapes.pop(unlabelled_id, [])
        labels = None
        if objects.labels is not None:
            labels = objects.labels[np.array(list(shapes), int) - 1].tolist()
        return cls(list(shapes.values()), labels, unlabelled)

    def encode(self, file_format: str, names: Mapping[Label, Label]) -> bytes:
        """Return the file's content. `names` has the class name of each label, in class order."""
        classes: Sequence[Label | None] = [None] * len(self.shapes)
        if self.labels is not None:
            classes = [names[label] for label in self.labels]
        object_names = [f"{index:04}" for index in range(1, len(self.shapes) + 1)]
        objects = list(zip(object_names, self.shapes, classes))
        if self.unlabelled:
            objects.append((IGNORE_LABEL, self.unlabelled, IGNORE_LABEL))
        if file_format == "imagej":
            return encode_roi_archive(objects, list(dict.fromkeys(names.values())))
        # QuPath edits annotations, but not detections.
        properties = [
            {"objectType": "annotation"}
            | ({} if label is None else {"classification": {"name": str(label)}})
            for _, _, label in objects
        ]
        shapes = [shape for _, shape, _ in objects]
        return encode_features({"type": "FeatureCollection"}, shapes, properties).encode()


def _write_outlines(
    file_format: str,
    output: AnnotationOutput,
    y: TargetLike,
    target_names: ClassNames | None,
    overwrite: bool,
) -> None:
    outlines = []
    for index, objects in enumerate(iter_instances(y)):
        if index < len(output.names):
            check_same_size(tuple(output.sizes[index]), objects.image.shape, f"sample {index}")
        outlines.append(Outlines.from_instances(objects))
    check_same_length(output.names, outlines)
    labels = (label for entry in outlines for label in entry.labels or ())
    names = resolve_class_names(labels, target_names)
    paths = output.list_annotation_paths(OUTLINE_SUFFIXES[file_format])
    contents = {path: entry.encode(file_format, names) for path, entry in zip(paths, outlines)}
    output.write_files(contents, overwrite)


@fill_docstring(_DOCS)
def write_imagej_rois(
    folder: PathLike,
    X: ImagesLike,
    y: TargetLike,
    *,
    target_names: ClassNames | None = None,
    overwrite: bool = False,
) -> None:
    """Write instances as one ImageJ ROI archive per image, for :func:`load_instance_folder`.

    Each object is one ROI, which is a composite if it has holes or several parts. Its class is its
    group, counted from 1. Unlabelled pixels are a ROI named ``__ignore__``.

    Parameters
    ----------
    {folder}
    {X}
    {y}
    {options}

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from sksegment.datasets import load_instance_folder, write_imagej_rois
    >>> X, L = np.zeros((1, 1, 5), np.uint8), np.array([[[1, 0, 2, 2, 0]]])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_imagej_rois(directory, X, L)
    ...     load_instance_folder(f"{directory}/images", directory).target[0].tolist()
    [[1, 0, 2, 2, 0]]
    """
    _write_outlines("imagej", AnnotationOutput(X, folder), y, target_names, overwrite)


@fill_docstring(_DOCS)
def write_qupath(
    folder: PathLike,
    X: ImagesLike,
    y: TargetLike,
    *,
    target_names: ClassNames | None = None,
    overwrite: bool = False,
) -> None:
    """Write instances as one QuPath GeoJSON file per image, for :func:`load_instance_folder`.

    Each object is one annotation in pixel coordinates, with its class as the classification.
    Unlabelled pixels are an annotation of the class ``__ignore__``.

    Parameters
    ----------
    {folder}
    {X}
    {y}
    {options}

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from sksegment.datasets import load_instance_folder, write_qupath
    >>> X, L = np.zeros((1, 1, 5), np.uint8), np.array([[[1, 0, 2, 2, 0]]])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_qupath(directory, X, L)
    ...     load_instance_folder(f"{directory}/images", directory).target[0].tolist()
    [[1, 0, 2, 2, 0]]
    """
    _write_outlines("qupath", AnnotationOutput(X, folder), y, target_names, overwrite)
