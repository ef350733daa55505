"""Scenes whose bands are stored in one file or in several."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sksegment._io.band_names import (
    BandNames,
    are_placeholders,
    ends_with_name,
    find_band_groups,
    match_band_names,
    strip_common_affixes,
)
from sksegment._io.bands import fill_undeclared, get_band_names
from sksegment._io.blocks import CachedSource
from sksegment._io.decoding import format_shape
from sksegment._io.files import IMAGE_SUFFIXES, read_header
from sksegment._io.georeferencing import is_same_grid
from sksegment._io.raster import RasterSource, StackedSource
from sksegment._io.reader import ImageReader
from sksegment._io.regrid import UpsampledSource, find_clipped_extent
from sksegment._io.sequence import LazySequence, to_object_array
from sksegment._io.source import ImageSource
from sksegment._utils.messages import format_truncated_list


def open_scene(paths: Sequence[Path]) -> ImageSource:
    """Open one file, or stack the bands of several on the finest of their grids."""
    sources = [open_band_file(path, len(paths)) for path in paths]
    if len(sources) == 1:
        return sources[0]
    finest = max(sources, key=lambda source: source.size)
    resampled = [_resample_to_grid(source, finest) for source in sources]
    return StackedSource(resampled, finest, name_file_bands(sources))


def open_band_file(path: Path, file_count: int = 1) -> ImageSource:
    """Open `path` with GDAL, unless GDAL would ignore its pages, palette or orientation."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        header = read_header(path)
        if header.has_palette or not header.supports_windows:
            return CachedSource(LazySequence(to_object_array([path]), ImageReader()).open_source(0))
    return RasterSource(path, file_count=file_count).drop_validity_band()


def name_file_bands(sources: Sequence[ImageSource]) -> BandNames:
    """Name each band of `sources` by its description if that identifies it, or else by its file."""
    paths = [Path(str(source.path)) for source in sources]
    file_names = strip_common_affixes([path.stem for path in paths])
    if len(paths) > 1 and len(set(file_names)) == 1:  # red/scene.tif and nir/scene.tif
        file_names = strip_common_affixes([f"{path.parent.name}_{path.stem}" for path in paths])
    bands = [fill_undeclared(source.band_metadata, source.bands) for source in sources]
    counts = Counter(band.name for file_bands in bands for band in file_bands)
    names = []
    for file_name, file_bands in zip(file_names, bands):
        is_described = not are_placeholders(get_band_names(file_bands))
        for number, band in enumerate(file_bands, start=1):
            if is_described and band.name and counts[band.name] == 1:
                names.append(band.name)
            else:
                names.append(file_name if len(file_bands) == 1 else f"{file_name}_{number}")
    return tuple(names)


def group_band_files(paths: Sequence[Path], expected: BandNames) -> list[list[Path]]:
    """Return the files of each scene in `paths` that hold the `expected` bands.

    Raise ValueError if a scene lacks one. A warning counts the files of other bands.
    """
    by_directory = defaultdict(list)
    for path in paths:
        by_directory[path.parent].append(path)
    scenes = [scene for files in by_directory.values() for scene in _find_scenes(files, expected)]
    scenes = scenes or _find_scenes(paths, expected)
    if not scenes:
        _check_scene_bands(paths, expected)
        return [list(paths)]
    used = {path for scene in scenes for path in scene}
    unused = [path for path in paths if path not in used]
    if incomplete := [path for path in unused if ends_with_name(path.stem, expected)]:
        _check_scene_bands(incomplete, expected)
    if unused:
        message = f"Skipped {len(unused)} file(s) without one of the bands {list(expected)}"
        warnings.warn(f"{message}: {format_truncated_list(unused)}.", stacklevel=2)
    return scenes


def _find_scenes(paths: Sequence[Path], expected: BandNames) -> list[list[Path]]:
    sources = list(map(open_band_file, paths))
    band_paths = [path for path, source in zip(paths, sources) for _ in range(source.bands)]
    groups = find_band_groups(expected, name_file_bands(sources))
    return [list(dict.fromkeys(band_paths[index] for index in sorted(group))) for group in groups]


def _check_scene_bands(paths: Sequence[Path], expected: BandNames) -> None:
    names = name_file_bands(list(map(open_band_file, paths)))
    try:
        match_band_names(expected, names)
    except ValueError as error:
        raise ValueError(f"In {format_truncated_list(paths)}: {error}") from None


def _resample_to_grid(source: ImageSource, finest: ImageSource) -> ImageSource:
    if source.georeference is None or finest.georeference is None:
        has_same_extent = source.size == finest.size
    else:
        a, b, c, d, e, f = source.georeference.transform
        scale_y, scale_x = np.divide(source.size, finest.size).tolist()
        transform = (a * scale_x, b * scale_y, c, d * scale_x, e * scale_y, f)
        upsampled = replace(source.georeference, transform=transform)
        has_same_extent = is_same_grid(finest.georeference, upsampled, finest.size)
    if not has_same_extent:
        if (extent := find_clipped_extent(source, finest)) is not None:
            return UpsampledSource(source, finest, extent)
        raise ValueError(
            f"{source.path} ({format_shape(source.size)}) does not cover the same ground as "
            f"{finest.path} ({format_shape(finest.size)}), so they are not bands of one scene. "
            "Mosaic tiles with gdalbuildvrt, or resample bands to one grid with gdalwarp."
        )
    return source if source.size == finest.size else UpsampledSource(source, finest)
