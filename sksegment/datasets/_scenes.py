"""Loader for one large georeferenced scene."""

import os
from collections.abc import Sequence
from pathlib import Path

from sksegment._io.files import as_file_path
from sksegment._io.listing import list_files
from sksegment._io.reader import ImageReader
from sksegment._io.scenes import open_scene
from sksegment._io.sequence import LazySequence, to_object_array
from sksegment._io.vectors import VECTOR_SUFFIXES
from sksegment._utils.params import BOOL, INT, check_param, fill_docstring
from sksegment._utils.paths import PathLike
from sksegment._utils.types import FilesLike, IgnoreIndex
from sksegment.datasets._bunch import DOCS, Dataset, describe_classes, make_dataset
from sksegment.datasets._scene_labels import (
    load_raster_channels,
    load_raster_labels,
    load_vector_labels,
)


@fill_docstring(DOCS)
def load_scene(
    image: FilesLike,
    labels: PathLike | None = None,
    *,
    field: str | None = None,
    background: int | str | None = "auto",
    target_names: Sequence[str] | None = None,
    layer: str | None = None,
    ignore_index: IgnoreIndex = "auto",
    multilabel: bool = False,
    return_X_y: bool = False,
) -> Dataset:
    """Load a satellite or drone scene, with labels from any CRS reprojected to its grid.

    The scene is not loaded into memory: training and prediction read windows. No-data is NaN in
    the image, and unlabelled where every band lacks data. Declared scales and offsets are applied.
    Bands are named by their descriptions or their files, and a model matches them by name. This
    requires the extra ``geo``.

    Parameters
    ----------
    image : str, path or list of paths
        One GeoTIFF, COG, JPEG 2000 or VRT file; or one file per band, as a list, a directory or a
        glob pattern. Coarser bands with the same extent are upsampled to the finest grid.
    labels : str or path, default=None
        A raster of labels, or polygons, lines or points in GeoJSON, a shapefile, a GeoPackage,
        FlatGeobuf or GeoParquet, which also requires the extra ``parquet``. A polygon labels the
        pixels whose centres it contains.
    field : str, default=None
        The attribute with each shape's class. Integers are used as labels, and names are numbered
        in sorted order. By default, every shape has the label 1.
    background : "auto", int or None, default="auto"
        The label of pixels outside all shapes, or of a label raster's no-data pixels; None leaves
        them unlabelled. "auto" is 0 for shapes without `field`, and otherwise None.
    target_names : list of str, default=None
        The name of each label from 0, so that a `field` of names is numbered consistently.
    layer : str, default=None
        The layer to read, in a file that has several.
    ignore_index : "auto", int or None, default="auto"
        A value that is read as unlabelled, besides a raster's own no-data value. "auto" is 255 in
        a raster that also has a label in 1..25.
    {multilabel}
    {return_X_y}

    Returns
    -------
    dataset : Bunch
        ``data`` and ``target`` are lazy sequences of one image and one mask, in which unlabelled
        pixels are -1. It also holds ``target_names``, ``colors``, the bands' ``filenames``, the
        ``crs`` as WKT and the six numbers of the affine ``transform``.

    See Also
    --------
    sksegment.model_selection.split_scene : Blocks of a scene, for cross-validation.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np, rasterio
    >>> from sksegment.datasets import load_scene
    >>> def write_row(path, values, metres):
    ...     grid = "EPSG:32633", rasterio.Affine(metres, 0, 5e5, 0, -metres, 5e6)
    ...     with rasterio.open(path, "w", "GTiff", len(values), 1, 1, *grid, "uint8") as file:
    ...         file.write(np.uint8([[values]]))
    ...     return path
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     scene = write_row(f"{directory}/scene.tif", [9, 8, 7, 6, 5], metres=10)
    ...     cover = write_row(f"{directory}/cover.tif", [1, 2], metres=20)
    ...     X, Y = load_scene(scene, cover, return_X_y=True)
    ...     Y[0].tolist()
    [[1, 1, 2, 2, -1]]
    """
    check_param("background", background, "auto", None, INT)
    check_param("multilabel", multilabel, BOOL)
    files = _list_band_files(image, labels)
    scene = open_scene(files)
    data = LazySequence(to_object_array([scene]), ImageReader())
    if labels is None:
        target = None
    elif Path(labels).suffix.lower() in VECTOR_SUFFIXES:
        target = load_vector_labels(
            as_file_path(labels),
            scene,
            field=field,
            background=background,
            target_names=target_names,
            layer=layer,
            ignore_index=ignore_index,
            multilabel=multilabel,
        )
    elif field is not None or layer is not None:
        raise ValueError(f"field and layer need vector labels; {labels} is a raster.")
    else:
        load_raster = load_raster_channels if multilabel else load_raster_labels
        target = load_raster(as_file_path(labels), scene, target_names, ignore_index, background)
    georeference = scene.georeference
    fields = {} if target is None else describe_classes(target.schema)
    fields["crs"] = georeference and georeference.crs
    fields["transform"] = georeference and georeference.transform
    return make_dataset(files, target, return_X_y, data, **fields)


def _list_band_files(image: FilesLike, labels: PathLike | None) -> list[Path]:
    if not isinstance(image, str | os.PathLike):
        files = [as_file_path(path).absolute() for path in image]
    elif as_file_path(image).is_file():
        files = [as_file_path(image).absolute()]
    else:
        # A label raster in the same directory must not be read as a band.
        label_path = None if labels is None else as_file_path(labels).resolve()
        files = [path for path in list_files(image) if path.resolve() != label_path]
    if not files:
        raise FileNotFoundError(f"Found no image file in {image}.")
    return files
