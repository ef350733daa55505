"""The table of the geometry and intensity of predicted objects, in images and volumes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from sksegment._io.pixel_geometry import find_pixel_geometry
from sksegment._io.source import ArraySource, ImageSource, find_missing
from sksegment._postprocessing.regions import Regions, iter_blocks, measure_intensities
from sksegment._targets.image_instances import ImageInstances

if TYPE_CHECKING:
    import pandas as pd

type Columns = dict[str, np.ndarray]

#: By the number of axes.
_SIZE_NAMES = {2: "area", 3: "volume"}
_BOUNDARY_NAMES = {2: "perimeter", 3: "surface_area"}
_UNIT_BALL_SIZES = {2: np.pi, 3: 4 / 3 * np.pi}


def measure_objects(objects: ImageInstances, source: ImageSource, name: int | str) -> Columns:
    """Return a row for each object of one image or volume, with `name` in the "image" column."""
    identity = {"id": objects.instance_ids, "class": objects.labels, "score": objects.scores}
    columns = _measure_regions(objects.image, objects.count, source, _load_pixels(source))
    return _repeat_scalars(_describe_image(source, name) | identity, objects.count) | columns


def measure_components(
    mask: np.ndarray,
    classes: np.ndarray,
    class_names: dict[int, str],
    source: ImageSource,
    name: int | str,
) -> Columns:
    """Return a row for each connected component of a mask, which may have a channel per class."""
    pixels = _load_pixels(source)
    tables = []
    row_count = 0
    for labels, object_classes in _iter_components(mask, classes, pixels):
        count = len(object_classes)
        identity = {"id": row_count + np.arange(1, count + 1), "class": object_classes}
        if class_names:
            names = [class_names.get(label, str(label)) for label in object_classes.tolist()]
            identity["class_name"] = np.array(names, str)
        columns = _measure_regions(labels, count, source, pixels)
        tables.append(_repeat_scalars(_describe_image(source, name) | identity, count) | columns)
        row_count += count
    return _concatenate_columns(tables)


def concatenate_tables(tables: Sequence[Columns]) -> "pd.DataFrame":
    """Build one DataFrame for each run of tables with the same columns, which is slow per table."""
    import pandas as pd

    runs = groupby(_skip_empty_tables(tables), key=_list_column_types)
    frames = [pd.DataFrame(_concatenate_columns(list(run))) for _, run in runs]
    return pd.concat(frames, ignore_index=True)


def _list_column_types(table: Columns) -> list[tuple[str, str]]:
    return [(name, values.dtype.kind) for name, values in table.items()]


def _skip_empty_tables(tables: Sequence[Columns]) -> Sequence[Columns]:
    """Keep at least one. The columns of an empty table may have other dtypes."""
    return [table for table in tables if len(table["id"])] or tables[:1]


def _concatenate_columns(tables: Sequence[Columns]) -> Columns:
    tables = _skip_empty_tables(tables)
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def _repeat_scalars(values: Mapping[str, object], row_count: int) -> Columns:
    return {name: np.broadcast_to(np.asarray(value), row_count) for name, value in values.items()}


def _load_pixels(source: ImageSource) -> ImageSource:
    """Return a source with the values of `source`, whose windows are cheap to read."""
    return source if source.windowed else ArraySource(source.read(), source.axes)


def _iter_components(
    mask: np.ndarray, classes: np.ndarray, pixels: ImageSource
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield label images with the class of each object. Label 0 and no-data are the background."""
    from skimage.measure import label

    is_multilabel = mask.ndim > len(pixels.size)
    if pixels.dtype.kind == "f":
        mask = mask.copy()
        for window in iter_blocks(pixels.size):
            if (is_missing := find_missing(pixels.read(window))) is not None:
                mask[window][is_missing] = 0
    if is_multilabel:
        for index in range(len(classes)):
            labels, count = label(mask[..., index], return_num=True)
            yield labels, np.full(count, classes[index])
        return
    labels, count = label(mask, return_num=True)
    object_classes = np.zeros(count + 1, classes.dtype)
    object_classes[labels] = mask
    yield labels, object_classes[1:]


def _describe_image(source: ImageSource, name: int | str) -> dict[str, object]:
    if source.frame_index is None:
        return {"image": name}
    return {"image": name, "frame": source.frame_index, "time": source.time}


def _measure_regions(
    labels: np.ndarray, count: int, source: ImageSource, pixels: ImageSource
) -> Columns:
    """`source` provides the metadata, and `pixels` the values."""
    regions = Regions.from_labels(labels, count)
    size_name = _SIZE_NAMES[labels.ndim]
    columns = {size_name: regions.pixel_counts} | _list_position_columns(regions)
    columns |= _name_intensities(measure_intensities(labels, count, pixels), source)
    columns["touches_border"] = ((regions.starts == 0) | (regions.stops == labels.shape)).any(1)

    metric = np.eye(labels.ndim)[None]
    dimensions = _measure_dimensions(regions, metric)
    columns |= {name: values for (name, _), values in dimensions.items() if name != size_name}
    if (geometry := find_pixel_geometry(source, regions.centroids)) is not None:
        metric = geometry.metric
        dimensions = _measure_dimensions(regions, metric)
    columns |= _measure_shape(regions, metric, dimensions)
    for unit, factor in geometry.unit_factors.items() if geometry else ():
        for (name, power), values in dimensions.items():
            columns[f"{name}_{unit}{power if power > 1 else ''}"] = values * factor**power
    return columns


def _list_position_columns(regions: Regions) -> Columns:
    """x is the last axis of the array, y the one before it, and z the first of a volume."""
    arrays = {"centroid_{}": regions.centroids, "{}1": regions.starts, "{}2": regions.stops}
    return {
        template.format(axis): values
        for template, array in arrays.items()
        for axis, values in zip("xyz", array.T[::-1])
    }


def _name_intensities(statistics: Columns, source: ImageSource) -> Columns:
    """Name several bands by index or, where they have distinct names, by name."""
    band_count = len(statistics["mean"])
    suffixes = [f"_{band}" for band in range(band_count)] if band_count > 1 else [""]
    # The means also keep their indices, which are the same for files with and without names.
    columns = {f"mean_intensity{suffix}": row for suffix, row in zip(suffixes, statistics["mean"])}
    names = [band.name for band in source.band_metadata]
    if 1 < len(names) == band_count:
        suffixes = [
            f"_{name}" if name and names.count(name) == 1 and f"_{name}" not in suffixes else suffix
            for name, suffix in zip(names, suffixes)
        ]
    for statistic, rows in statistics.items():
        columns |= {f"{statistic}_intensity{suffix}": row for suffix, row in zip(suffixes, rows)}
    return columns


def _measure_dimensions(regions: Regions, metric: np.ndarray) -> dict[tuple[str, int], np.ndarray]:
    """Return the quantities that have a unit, by their name and the power of that unit."""
    axis_count = metric.shape[-1]
    sizes = regions.compute_sizes(metric)
    variances = np.linalg.eigvalsh(regions.transform_covariances(metric)).clip(0)
    # The axes of the ellipse or ellipsoid that has the same second moments, in ascending order.
    axis_lengths = 2 * np.sqrt((axis_count + 2) * variances.T)
    return {
        (_SIZE_NAMES[axis_count], axis_count): sizes,
        (_BOUNDARY_NAMES[axis_count], axis_count - 1): regions.compute_boundaries(metric),
        ("equivalent_diameter", 1): 2 * (sizes / _UNIT_BALL_SIZES[axis_count]) ** (1 / axis_count),
        ("axis_major_length", 1): axis_lengths[-1],
        ("axis_minor_length", 1): axis_lengths[0],
    }


def _measure_shape(
    regions: Regions, metric: np.ndarray, dimensions: dict[tuple[str, int], np.ndarray]
) -> Columns:
    """Return the quantities that have no unit. `dimensions` are those under `metric`."""
    values = {name: column for (name, _), column in dimensions.items()}
    major, minor = values["axis_major_length"], values["axis_minor_length"]
    axis_ratios = np.divide(minor, major, out=np.ones_like(major), where=major > 0)
    columns = {
        "eccentricity": np.sqrt(1 - axis_ratios**2),
        "extent": regions.pixel_counts / (regions.stops - regions.starts).prod(axis=1),
    }
    diameters = values["equivalent_diameter"]
    # The boundary of an object of a few pixels is underestimated, so the ratios are clipped.
    if metric.shape[-1] == 3:
        return columns | {"sphericity": (np.pi * diameters**2 / values["surface_area"]).clip(0, 1)}
    columns["circularity"] = ((np.pi * diameters / values["perimeter"]) ** 2).clip(0, 1)
    covariances = regions.transform_covariances(metric)
    variance_differences = covariances[:, 0, 0] - covariances[:, 1, 1]
    columns["orientation"] = np.arctan2(2 * covariances[:, 0, 1], variance_differences) / 2
    return columns
