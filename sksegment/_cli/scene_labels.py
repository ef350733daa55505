"""Load a scene and its raster or vector labels, for any task that they can serve."""

from pathlib import Path
from typing import Any

from sksegment._cli.detected_dataset import DetectedDataset
from sksegment._cli.label_options import LabelOptions
from sksegment._cli.label_request import LabelRequest
from sksegment._cli.mask_labels import check_classes
from sksegment._cli.paths import is_georeferenced, is_other_format
from sksegment._io.frames.opening import is_frame_file
from sksegment._io.geo import import_geo
from sksegment._io.vectors import VECTOR_SUFFIXES
from sksegment._targets.labels import BACKGROUND_PATTERN
from sksegment._targets.schema import get_schema
from sksegment._utils.bunch import Bunch
from sksegment._utils.types import FilesLike
from sksegment.datasets import load_scene
from sksegment.datasets._scene_objects import load_scene_objects


def _resolve_layer(path: Path, layer: str | None, stored_layer: str | None) -> str | None:
    """Return the layer to read. The layer of training applies only to a file that has several."""
    pyogrio = import_geo("pyogrio")
    try:
        layers = [name for name, geometry in pyogrio.list_layers(path) if geometry is not None]
    except pyogrio.errors.DataSourceError:  # the loader reports it
        return layer
    if layer is None and len(layers) == 1:
        return None
    layer = layer or stored_layer
    if layer not in layers:
        raise ValueError(f"{path} has the layers {layers}. Name one of them with --layer.")
    return layer


def _has_one_object_class(estimator: Any) -> bool:
    schema = get_schema(estimator)
    if schema is None or schema.multilabel:
        return len(estimator.classes_) == 1
    is_background = BACKGROUND_PATTERN.fullmatch(schema.names.get(0, "background"))
    return schema.labels == (0, 1) and bool(is_background)


def _load_vector_dataset(
    bands: FilesLike,
    path: Path,
    user_options: LabelOptions,
    options: LabelOptions,
    estimator: Any,
    target_names: list[str] | None,
) -> tuple[Bunch, str | None]:
    """Return the data set, and the layer that was selected.

    `options` are `user_options` with the defaults of the fitted `estimator`, if there is one.
    """
    layer = _resolve_layer(path, user_options.layer, options.layer)
    needs_field = estimator is not None and options.field is None and options.background == "auto"
    if needs_field and not _has_one_object_class(estimator):
        raise ValueError(
            f"The model has the classes {target_names or estimator.classes_.tolist()}, but without "
            f"--field all shapes in {path} have one class. Name the attribute with --field."
        )
    if options.task not in ("instances", "boxes"):
        dataset: Any = load_scene(
            bands,
            path,
            field=options.field,
            background=options.background,
            target_names=target_names,
            layer=layer,
            ignore_index=options.ignore_index,
            multilabel=options.multilabel is True,
        )
        return dataset, layer
    objects: Any = load_scene(bands)
    objects.target = load_scene_objects(
        path,
        objects.data.open_source(0),
        options.task,
        field=options.field,
        layer=layer,
        default_label=1 if estimator is None else estimator.classes_.tolist()[0],
    )
    return objects, layer


def is_scene(request: LabelRequest, images: FilesLike, label_images: list[Path]) -> bool:
    if request.user_options.task == "scene":
        return True
    if len(label_images) > 1 or request.options.task == "instances":
        return False
    if is_frame_file(label_images[0]):
        return False
    if request.options.task == "scene" or is_other_format(images):
        return True
    return is_georeferenced(label_images[0])


def load_scene_labels(
    request: LabelRequest, images: FilesLike, label_files: list[Path]
) -> DetectedDataset:
    if len(label_files) != 1:
        raise ValueError("Give one file as the labels of a scene, and not a directory of several.")
    (path,) = label_files
    request.check_no_pair_by("one scene")
    if isinstance(images, list):
        images = [band for band in images if not path.samefile(band)]
    if path.suffix.lower() in VECTOR_SUFFIXES:
        return _load_vector_scene(request, images, path)
    dataset: Any = load_scene(
        images,
        path,
        background=request.options.background,
        target_names=request.class_names,
        ignore_index=request.options.ignore_index,
        multilabel=request.multilabel,
    )
    description = f"a raster over a scene of {len(dataset.filenames)} file(s)"
    reason = "the labels are one raster of classes"
    return check_classes(
        request,
        request.build_dataset(
            dataset, "scene", description, reason, background=True, ignore_index=True
        ),
    )


def _load_vector_scene(request: LabelRequest, images: FilesLike, path: Path) -> DetectedDataset:
    options = request.options
    dataset, layer = _load_vector_dataset(
        images, path, request.user_options, options, request.estimator, request.class_names
    )
    classes = "all of one class, as no --field is given"
    if options.field:
        classes = f"classed by {options.field!r}"
    target = request.choose_target("masks")
    return request.build_dataset(
        dataset,
        "scene" if target == "masks" else target,
        f"shapes, {classes}, over a scene of {len(dataset.filenames)} file(s)",
        "shapes label areas unless --task is instances or boxes",
        field=True,
        layer=layer is not None,
        background=target == "masks",
        ignore_index=target == "masks",
    )
