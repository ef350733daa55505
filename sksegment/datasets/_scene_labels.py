"""Vector and raster labels, aligned to the grid of a scene."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd

from sksegment._io.blocks import CachedSource
from sksegment._io.checks import check_same_size
from sksegment._io.geo import import_geo, open_raster
from sksegment._io.georeferencing import is_same_grid
from sksegment._io.raster import RasterSource
from sksegment._io.regrid import WarpedRaster
from sksegment._io.sequence import LazySequence, to_object_array
from sksegment._io.source import (
    DerivedSource,
    ImageSource,
    MappedSource,
    Window,
    clip_window,
    find_missing,
    get_window_size,
)
from sksegment._io.vectors import (
    VectorGeometries,
    VectorLabels,
    read_geometries,
    reproject_to_scene,
    warn_skipped_shapes,
)
from sksegment._targets.class_layers import (
    ChannelStack,
    ClassLayer,
    ClassRule,
    create_band_layer,
    create_multilabel_masks,
    list_class_names,
)
from sksegment._targets.colors import Color
from sksegment._targets.labels import (
    MAX_LABEL,
    MultilabelRequiredError,
    as_labels,
    check_class_count,
    mark_unlabelled,
)
from sksegment._targets.mask_files import MaskReader
from sksegment._targets.masks import check_masks, read_masks
from sksegment._targets.schema import LabelSchema
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.types import IgnoreIndex
from sksegment.datasets._multilabel import list_label_rules, rename_channels
from sksegment.datasets._occlusion import Layer, check_no_erased_classes, sample_by_class
from sksegment.datasets._pairing import normalize_name

#: The number of shapes of each class whose overlap is measured, at under a millisecond each.
_MAX_SAMPLED_SHAPES = 500


class SceneLabels(DerivedSource):
    """Labels on the grid of `scene`, set to -1 where the scene has no data."""

    def __init__(self, labels: ImageSource, scene: ImageSource, path: Path) -> None:
        super().__init__(labels)
        self.scene = scene
        self.path = str(path)
        self.windowed = scene.windowed

    def read(self, window: Window | None = None) -> np.ndarray:
        labels = self.source.read(window)
        if self.scene.dtype.kind != "f" or labels.max() < 0:
            return labels
        missing = find_missing(self.scene.read(window))
        if missing is None:
            return labels
        labels = mark_unlabelled(labels, None)
        labels[missing] = -1
        return labels


class _FilledRaster(DerivedSource):
    """The `values` of `raster` on a scene's grid, with `background` for no-data in its extent."""

    def __init__(self, values: ImageSource, raster: RasterSource, background: int) -> None:
        super().__init__(values)
        self.raster = raster
        self.background = background

    def read(self, window: Window | None = None) -> np.ndarray:
        values = self.source.read(window)
        is_background = np.isnan(values)
        if isinstance(self.source, WarpedRaster) and is_background.any():
            is_background &= self._read_extent(self.source, clip_window(window, self.size))
        return np.where(is_background, self.background, values)

    def _read_extent(self, warped: WarpedRaster, window: Window) -> np.ndarray:
        """Return whether each pixel of `window` is inside the raster, which warps as one pixel."""
        assert self.raster.georeference is not None and warped.georeference is not None
        affine = import_geo("rasterio").Affine
        height, width = self.raster.size
        extent = np.zeros(get_window_size(window), np.uint8)
        import_geo("rasterio.warp").reproject(
            np.ones((1, 1), np.uint8),
            extent,
            src_transform=affine(*self.raster.georeference.transform) @ affine.scale(width, height),
            src_crs=warped.source_crs,
            dst_transform=affine(*warped.georeference.crop(window).transform),
            dst_crs=warped.target_crs,
        )
        return extent[..., None] > 0


def _make_mask_sequence(
    labels: ImageSource, scene: ImageSource, path: Path, schema: LabelSchema | None
) -> LazySequence:
    source = SceneLabels(labels, scene, path)
    return LazySequence(to_object_array([source]), MaskReader(schema=schema))


def load_vector_labels(
    path: Path,
    scene: ImageSource,
    *,
    field: str | None,
    background: int | str | None,
    target_names: Sequence[str] | None,
    layer: str | None,
    ignore_index: IgnoreIndex,
    multilabel: bool = False,
) -> LazySequence:
    if background == "auto":
        background = 0 if field is None or multilabel else None
    if multilabel and background not in (0, None):
        raise ValueError(f"With multilabel=True, background must be 0 or None; got {background}.")
    background_label = -1 if background is None else max(int(background), -1)
    shapes, is_used = reproject_to_scene(read_geometries(path, field, layer), scene)
    names = dict(enumerate(() if target_names is None else target_names))
    has_value = np.ones(len(is_used), bool)
    if shapes.values is None:
        labels = np.full(len(is_used), 0 if background_label == 1 or multilabel else 1)
        names = names or {int(labels[0]): "object"}
    else:
        values = parse_field_values(shapes)
        has_value = values.notna().to_numpy()
        labels, names = encode_field_values(
            shapes, values, names, -1 if multilabel else background_label
        )
    if isinstance(ignore_index, int | np.integer):
        labels[labels == ignore_index] = -1
    if not (labels[is_used] >= 0).any():
        raise ValueError(f"No shape in {path} assigns a class to a pixel of {scene.path}.")
    if multilabel:
        names = names or {label: str(label) for label in np.unique(labels[labels > 0]).tolist()}
        if unnamed := set(labels[labels > 0].tolist()) - set(names):
            raise ValueError(f"{path} has the classes {sorted(unnamed)}. Add them to target_names.")
        order = np.flatnonzero(is_used)
        layers = [
            ClassLayer(
                _rasterize_class(
                    scene,
                    shapes.geometries[order],
                    labels[order],
                    has_value[order],
                    label,
                    background_label,
                ),
                [ClassRule(name)],
            )
            for label, name in names.items()
        ]
        return _make_multilabel_sequence(layers, scene, path)
    classes = {*labels[is_used].tolist(), background_label} - {-1}
    check_class_count(len(classes))
    if names and background_label >= 0:
        names.setdefault(background_label, "background")
    schema = LabelSchema((*classes, *names), names)
    # Shapes without a value, such as a region of interest, are drawn below all classes.
    order = np.append(np.flatnonzero(is_used & ~has_value), np.flatnonzero(is_used & has_value))
    rasterized = VectorLabels(scene, shapes.geometries[order], labels[order], background_label)
    if len(set(labels[order].tolist()) - {-1}) > 1:
        hint = "Later shapes overwrite earlier ones: sort the file's features by decreasing area."
        check_no_erased_classes([_measure_layers(rasterized, order, path, schema)], hint)
    return _make_mask_sequence(rasterized, scene, path, schema)


def _rasterize_class(
    scene: ImageSource,
    geometries: np.ndarray,
    labels: np.ndarray,
    has_value: np.ndarray,
    label: int,
    background: int,
) -> VectorLabels:
    """Draw the shapes without a value, those of other classes, the ignored ones, then `label`."""
    ranks = np.select([~has_value, labels < 0, labels == label], [0, 2, 3], 1)
    order = np.argsort(ranks, kind="stable")
    values = np.array([-1, 0, -1, 1])[ranks[order]]
    return VectorLabels(scene, geometries[order], values, background)


def _make_multilabel_sequence(
    layers: list[ClassLayer], scene: ImageSource, path: Path, names: Sequence[str] | None = None
) -> LazySequence:
    names = list_class_names(layers) if names is None else list(names)
    return create_multilabel_masks(
        [SceneLabels(ChannelStack(scene, layers, names), scene, path)], names
    )


def load_raster_channels(
    path: Path,
    scene: ImageSource,
    target_names: Sequence[str] | None,
    ignore_index: IgnoreIndex,
    background: int | str | None,
) -> LazySequence:
    """Load a raster with one band or one label for each class as a multilabel mask."""
    raster = RasterSource(path)
    if raster.bands == 1 and not any(band.name for band in raster.band_metadata):
        masks = load_raster_labels(path, scene, None, ignore_index, background)
        assert masks.schema is not None
        layer = ClassLayer(masks.open_source(0), list_label_rules(masks.schema))
    else:
        ignore = ignore_index if isinstance(ignore_index, int | np.integer) else None
        values: ImageSource = raster if _is_aligned(raster, scene) else WarpedRaster(raster, scene)
        if background == 0 and raster.dtype.kind == "f":
            values = _FilledRaster(values, raster, 0)
        layer = replace(create_band_layer(raster, ignore), source=values)
    if target_names is not None:
        layer = rename_channels(layer, target_names)
    return _make_multilabel_sequence([layer], scene, path, target_names)


def _is_aligned(raster: RasterSource, scene: ImageSource) -> bool:
    if raster.georeference is None or scene.georeference is None:
        check_same_size(scene.size, raster.size, f"the pair {scene.path} and {raster.path}")
        return True
    is_same_size = raster.size == scene.size
    return is_same_size and is_same_grid(scene.georeference, raster.georeference, scene.size)


def _measure_layers(
    rasterized: VectorLabels, feature_indices: np.ndarray, path: Path, schema: LabelSchema
) -> list[Layer]:
    labels = rasterized.labels.tolist()
    keys = ((label, index) for index, label in enumerate(labels) if label >= 0)
    sampled = sample_by_class(keys, _MAX_SAMPLED_SHAPES)
    layers = []
    for index, area in enumerate(rasterized.compute_pixel_areas().tolist()):
        top_indices = rasterized.sample_top_indices(index).tolist() if index in sampled else []
        # Shapes with the ignore value overwrite others on purpose.
        counts = Counter(top if labels[top] >= 0 else index for top in top_indices)
        top_areas = {top: area * count / len(top_indices) for top, count in counts.items()}
        source = f"feature {feature_indices[index]} of {path}"
        layers.append(Layer(source, schema.get_name(labels[index]), area, top_areas))
    return layers


def _parse_class_value(value: object) -> object:
    """Return the normalized name in a string or a JSON object, None if it is empty, or `value`."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(json.JSONDecodeError):
            value = json.loads(value)
    if isinstance(value, dict):
        # QuPath writes "names" for a derived class, and displays them joined in this way.
        name = value.get("name") or ": ".join(map(str, value.get("names") or ()))
        if value and not value.keys() & {"name", "names"}:
            raise ValueError(f'the field has the value {value}, which has no "name"')
        value = str(name)
    if isinstance(value, str):
        return normalize_name(value) or None
    return value


def parse_field_values(shapes: VectorGeometries) -> pd.Series:
    try:
        return pd.Series(shapes.values).map(_parse_class_value, na_action="ignore")
    except ValueError as error:
        raise ValueError(f"In {shapes.path}: {error}. Choose another field.") from error


def encode_field_values(
    shapes: VectorGeometries, values: pd.Series, names: dict[int, str], background_label: int
) -> tuple[np.ndarray, dict[int, str]]:
    """Return the label of each of `values`, or -1 if it is missing, and the class names."""
    has_value = values.notna().to_numpy()
    warn_skipped_shapes(shapes, ~has_value, "have no value in the field")
    present_values = values[has_value]
    # Strings of digits are also class ids.
    ids = pd.to_numeric(present_values, errors="coerce").to_numpy(float)
    if np.isnan(ids).any():
        texts = present_values.astype(str)
        free_labels = (label for label in count() if label != background_label)
        names = names or dict(zip(free_labels, sorted(set(texts))))
        labels_by_name = {normalize_name(str(name)): label for label, name in names.items()}
        ids = texts.map(labels_by_name).to_numpy(float)
        if np.isnan(ids).any():
            unknown = sorted(set(texts[np.isnan(ids)]))
            raise ValueError(f"{shapes.path} has the classes {unknown}. Add them to target_names.")
    is_invalid = (ids != np.rint(ids)) | (ids > MAX_LABEL)
    if is_invalid.any():
        raise ValueError(
            f"The field of {shapes.path} has the values {format_truncated_list(ids[is_invalid])}; "
            f"expected class names, or whole numbers up to {MAX_LABEL:,}. Choose another field."
        )
    labels = np.full(len(values), -1)
    labels[has_value] = np.maximum(ids, -1)
    return labels, names


def load_raster_labels(
    path: Path,
    scene: ImageSource,
    target_names: Sequence[str] | None,
    ignore_index: IgnoreIndex,
    background: int | str | None,
) -> LazySequence:
    background_label = None if background is None or background == "auto" else int(background)
    source, schema = _open_label_raster(path, scene, background_label)
    if target_names is not None:
        schema = replace(schema, names=dict(enumerate(target_names)))
    masks = read_masks(_make_mask_sequence(source, scene, path, schema), ignore_index=ignore_index)
    if not masks.schema.labels:
        raise ValueError(
            f"The labels in {path} miss the scene {scene.path}: they assign a class to none of "
            "its pixels. Check that the files overlap, and that both declare the correct CRS."
        )
    # A colour table has an entry for every value, used or not.
    used_labels = masks.schema.labels
    colors = {label: color for label, color in schema.colors.items() if label in used_labels}
    return replace(masks, schema=replace(masks.schema, colors=colors)).labels


def _open_label_raster(
    path: Path, scene: ImageSource, background: int | None
) -> tuple[ImageSource, LabelSchema]:
    raster = RasterSource(path)
    is_aligned = _is_aligned(raster, scene)
    if raster.dtype.kind != "f":  # it declares no no-data
        background = None
    is_plain_image = raster.bands > 1 or (raster.georeference is None and background is None)
    if is_aligned and is_plain_image and not raster.windowed:  # an ordinary mask file
        masks = check_masks([path])
        return CachedSource(masks.open_source(0)), masks.schema or LabelSchema((), settled=False)
    if raster.bands > 1:
        raise MultilabelRequiredError(
            f"{path} has {raster.bands} bands. A windowed or reprojected label raster "
            "must have one band of class ids. Convert colours with rgb2pct.py. If each band is "
            "one class, pass multilabel=True."
        )
    values: ImageSource = raster if is_aligned else WarpedRaster(raster, scene)
    if background is not None:
        values = _FilledRaster(values, raster, background)
    schema = LabelSchema((), colors=_read_color_table(path), settled=False)
    return MappedSource(values, as_labels), schema


def _read_color_table(path: Path) -> dict[int, Color]:
    with open_raster(path) as dataset:
        if dataset.colorinterp[0].name != "palette":
            return {}
        return {label: color[:3] for label, color in dataset.colormap(1).items()}
