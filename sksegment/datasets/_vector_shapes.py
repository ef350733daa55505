"""The polygons of QuPath GeoJSON, or of a GIS file, as the shapes of one image."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from sksegment._io.geo import import_geo
from sksegment._io.source import ImageSource
from sksegment._io.vectors import VectorGeometries, read_geometries, reproject_to_scene
from sksegment._utils.types import Label, Size
from sksegment.datasets import _parsing
from sksegment.datasets._annotations import IGNORE_LABEL, NO_CLASS, Shape
from sksegment.datasets._pairing import warn_skipped
from sksegment.datasets._parsing import JSONObject
from sksegment.datasets._regions import Region
from sksegment.datasets._scene_labels import parse_field_values

_POLYGON_DIMENSIONS = 2
#: The "id" of a feature up to QuPath 0.2, with the "objectType" of later versions.
_LEGACY_OBJECT_TYPES = {
    "PathAnnotationObject": "annotation",
    "PathDetectionObject": "detection",
    "PathCellObject": "cell",
}


def _list_features(content: JSONObject | list[JSONObject]) -> list[JSONObject]:
    """Return the features of a collection, or of QuPath's plain list of features or geometries."""
    if isinstance(content, dict):
        content = content["features"] if content["type"] == "FeatureCollection" else [content]
    features = [item if item["type"] == "Feature" else {"geometry": item} for item in content]
    return [feature | {"properties": feature.get("properties") or {}} for feature in features]


def _get_object_type(feature: JSONObject) -> str | None:
    properties = feature["properties"]
    legacy_type = _LEGACY_OBJECT_TYPES.get(str(feature.get("id")))
    return properties.get("objectType") or properties.get("object_type") or legacy_type


def _is_qupath_feature(feature: JSONObject) -> bool:
    has_qupath_class = isinstance(feature["properties"].get("classification"), dict)
    return has_qupath_class or _get_object_type(feature) in _LEGACY_OBJECT_TYPES.values()


def _parse_geometries(entries: Iterable[JSONObject | None]) -> np.ndarray:
    shapely = import_geo("shapely")
    geometries = []
    planes = set()
    for index, entry in enumerate(entries):
        with _parsing.wrap_object_errors(f"feature {index}"):
            try:
                geometries.append(shapely.geometry.shape(entry) if entry else None)
            except shapely.errors.ShapelyError as error:
                raise ValueError(error) from error
        if entry:
            plane = entry.get("plane", {})
            planes.add((plane.get("z", 0), plane.get("t", 0)))
    if len(planes) > 1:
        raise ValueError(
            f"the objects are on {len(planes)} slices or frames; expected one. Export one image "
            "and one file for each."
        )
    return shapely.force_2d(np.array(geometries, object))


def _get_field_values(features: list[JSONObject], field: str | None) -> np.ndarray:
    return np.fromiter((feature["properties"].get(field) for feature in features), object)


def _parse_labels(shapes: VectorGeometries) -> list[Label]:
    if shapes.values is None:
        return [NO_CLASS] * len(shapes.geometries)
    values = parse_field_values(shapes)
    labels: list[Label] = []
    for value, is_missing in zip(values.tolist(), values.isna()):
        is_whole_number = isinstance(value, float) and value.is_integer()
        labels.append(NO_CLASS if is_missing else str(int(value) if is_whole_number else value))
    return labels


def _create_shapes(
    path: Path, geometries: np.ndarray, labels: list[Label], is_used: np.ndarray, size: Size
) -> list[Shape]:
    """Convert the `geometries` that `is_used` selects, which are in pixel coordinates."""
    shapely = import_geo("shapely")
    is_used = is_used & ~shapely.is_missing(geometries) & ~shapely.is_empty(geometries)
    dimensions = shapely.get_dimensions(geometries)
    if len(invalid := np.flatnonzero(is_used & (dimensions < _POLYGON_DIMENSIONS))):
        raise ValueError(
            f"Feature {invalid[0]} of {path} is a {geometries[invalid[0]].geom_type}, which "
            "encloses no area. Buffer points and lines to polygons, or remove them."
        )
    shapes = []
    for index in np.flatnonzero(is_used).tolist():
        geometry = geometries[index]
        if geometry.geom_type != "Polygon":  # overlapping parts must not cancel each other
            parts = shapely.get_parts(shapely.get_parts(geometry))
            geometry = shapely.union_all(shapely.make_valid(parts, method="structure"))
        rings = shapely.get_rings(shapely.get_parts(geometry))
        with _parsing.wrap_object_errors(f"feature {index} of {path}"):
            region = Region(size, list(map(shapely.get_coordinates, rings)), even_odd=True)
        shapes.append(Shape(labels[index], region=region))
    return shapes


def _find_parents(features: list[JSONObject], geometries: np.ndarray) -> np.ndarray:
    """Return whether each feature is an annotation in which QuPath has detected objects."""
    shapely = import_geo("shapely")
    is_detection = np.array([_get_object_type(item) in ("detection", "cell") for item in features])
    tree = shapely.STRtree(shapely.centroid(geometries[is_detection]))
    annotation_indices = np.flatnonzero(~is_detection)
    is_parent = np.zeros(len(features), bool)
    is_parent[annotation_indices[tree.query(geometries[~is_detection], "intersects")[0]]] = True
    return is_parent


def _read_qupath_shapes(
    path: Path, features: list[JSONObject], size: Size, field: str | None, target_type: str
) -> list[Shape]:
    with _parsing.wrap_file_errors(path, "QuPath GeoJSON"):
        geometries = _parse_geometries(feature["geometry"] for feature in features)
    values = _get_field_values(features, field or "classification")
    labels = _parse_labels(VectorGeometries(path, geometries, values, None))
    labels = [IGNORE_LABEL if label == "Ignore*" else label for label in labels]
    is_parent = _find_parents(features, geometries)
    if target_type == "masks":  # a classified parent is a tissue class
        is_parent &= np.array([label == NO_CLASS for label in labels])
    is_parent |= np.array([label == "Region*" for label in labels])
    warn_skipped("annotation(s) that only delimit a region", [path] * int(is_parent.sum()))
    return _create_shapes(path, geometries, labels, ~is_parent, size)


def _convert_map_shapes(shapes: VectorGeometries, image: ImageSource) -> list[Shape]:
    shapely = import_geo("shapely")
    if (shapely.is_missing(shapes.geometries) | shapely.is_empty(shapes.geometries)).all():
        return []
    shapes, is_used = reproject_to_scene(shapes, image)
    geometries = shapes.geometries
    if image.georeference is not None:
        geometries = shapely.transform(geometries, image.georeference.to_pixel_coordinates)
    return _create_shapes(shapes.path, geometries, _parse_labels(shapes), is_used, image.size)


def read_vector_shapes(
    path: Path, image: ImageSource, field: str | None, target_type: str, compartment: str
) -> list[Shape]:
    """Return the shapes of `path` in the pixel coordinates of `image`."""
    if path.suffix.lower() not in (".geojson", ".json"):
        return _convert_map_shapes(read_geometries(path, field, None), image)
    with _parsing.wrap_file_errors(path, "GeoJSON"):
        content = _parsing.read_json(path)
        features = _list_features(content)
    header = content if isinstance(content, dict) else {}
    if any(map(_is_qupath_feature, features)):
        if compartment == "nucleus":
            features = [
                feature | {"geometry": feature.get("nucleusGeometry")}
                if _get_object_type(feature) == "cell"
                else feature
                for feature in features
            ]
        return _read_qupath_shapes(path, features, image.size, field, target_type)
    if field is None and header.get("generator") == "sksegment":
        field = "label" if any("label" in item["properties"] for item in features) else None
    if image.georeference is not None and features:
        return _convert_map_shapes(read_geometries(path, field, None), image)
    with _parsing.wrap_file_errors(path, "GeoJSON"):
        geometries = _parse_geometries(feature["geometry"] for feature in features)
        # Without a "crs", the coordinates for an image that is not georeferenced are pixels.
        crs = header["crs"]["properties"]["name"] if header.get("crs") else None
    values = _get_field_values(features, field)
    return _convert_map_shapes(VectorGeometries(path, geometries, values, crs), image)
