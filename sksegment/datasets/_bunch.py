"""The return value and docstring entries that all loaders share."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sksegment._io.checks import check_images
from sksegment._io.sequence import LazySequence, to_object_array
from sksegment._targets.class_layers import fill_channel_colors
from sksegment._targets.labels import IndexedNames
from sksegment._targets.schema import LabelSchema
from sksegment._utils.bunch import Bunch

#: A Bunch, or ``(data, target)``. The type of `target` depends on the loader's arguments.
type Dataset = Bunch | tuple[LazySequence, Any]

DOCS = {
    "images": """
        images : str, path or list of paths
            The image files: a directory (searched recursively), a glob pattern or a list.
    """,
    "return_X_y": """
        return_X_y : bool, default=False
            Return ``(data, target)`` instead of a Bunch.
    """,
    "multilabel": """
        multilabel : bool, default=False
            Return each mask as a boolean array with one channel for each class, so that classes
            may overlap. There is no background channel. A mask with unlabelled pixels is int8,
            with -1 for those. See :doc:`/multilabel_files`.
    """,
    "absent_classes": """
        absent_classes : {"empty", "missing"} or None, default=None
            With `multilabel`, whether a class without a file or segment does not occur in that
            sample, or is unlabelled there. With None, such a sample is an error.
    """,
    "mask_dataset": """
        Returns
        -------
        dataset : Bunch
            ``data`` and ``target`` are lazy sequences of images and masks, in which unlabelled
            pixels are -1. It also holds ``target_names``, ``filenames``, and ``colors`` and
            ``groups`` if available. Names and colours are dicts if the labels are not contiguous.
    """,
    "annotated_dataset": """
        Returns
        -------
        dataset : Bunch
            ``data`` is a lazy sequence of images. For each, ``target`` has a dict of "boxes" and
            "labels"; or a mask, with 0 for the background and -1 for unlabelled pixels; or a dict
            of "instances" and "labels". It also holds ``target_names`` and ``filenames``.
    """,
}


def to_path_array(paths: Iterable[object]) -> np.ndarray:
    return to_object_array(map(str, paths))


def describe_classes(schema: LabelSchema | None) -> dict[str, Any]:
    """Return the Bunch fields `target_names` and `colors` for `schema`."""
    assert schema is not None
    if schema.multilabel and schema.colors:
        schema = fill_channel_colors(schema)
    names = {label: schema.get_name(label) for label in schema.labels}
    colors = {label: np.array(schema.get_color(label), np.uint8) for label in schema.labels}
    # A list is indexed by label, so non-contiguous labels need a dict.
    if schema.labels != tuple(range(len(names))):
        return {"target_names": names, "colors": colors if schema.colors else None}
    palette = np.array(list(colors.values())) if schema.colors else None
    return {"target_names": IndexedNames(names.values()), "colors": palette}


def make_dataset(
    paths: Iterable[object],
    target: object,
    return_X_y: bool,
    data: LazySequence | None = None,
    **fields: object,
) -> Dataset:
    """Return ``(data, target)``, or a Bunch with `fields`. By default, `data` reads `paths`."""
    filenames = to_path_array(paths)
    if data is None:
        data = check_images(filenames)
    if return_X_y:
        return data, target
    return Bunch(data=data, target=target, filenames=filenames.astype(str), **fields)
