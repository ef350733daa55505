"""Lazy imports of the libraries of the extra `geo`, and opening rasters with GDAL."""

import importlib
import importlib.util
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

from sksegment._io.files import as_file_path
from sksegment._io.source import Georeference
from sksegment._utils.imports import explain_missing_extra
from sksegment._utils.paths import PathLike

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

#: GDAL appends this to a raster's name for what its format cannot hold, such as some CRSs.
METADATA_SUFFIX = ".aux.xml"
#: warnings.catch_warnings is not thread-safe.
_warnings_lock = threading.Lock()


@cache
def has_rasterio() -> bool:
    return importlib.util.find_spec("rasterio") is not None


def import_geo(name: str) -> ModuleType:
    """Import a module of rasterio, pyogrio or shapely, or raise with the install command."""
    with explain_missing_extra("A georeferenced file", "geo", "rasterio pyogrio shapely"):
        return importlib.import_module(name)


@contextmanager
def ignore_missing_georeference() -> Iterator[None]:
    category = import_geo("rasterio").errors.NotGeoreferencedWarning
    with _warnings_lock, warnings.catch_warnings(action="ignore", category=category):
        yield


@contextmanager
def open_raster(path: PathLike, *, has_transform: bool = False) -> Iterator["DatasetReader"]:
    """Open a local raster with GDAL, georeferenced or not, and add `path` to any read error."""
    rasterio = import_geo("rasterio")
    file = as_file_path(path).absolute()
    file.stat()  # raises FileNotFoundError for a missing file or a URL
    try:
        if has_transform:
            dataset = rasterio.open(file)
        else:
            with ignore_missing_georeference():
                dataset = rasterio.open(file)
        with dataset:
            yield dataset
    except rasterio.errors.RasterioIOError as error:
        cause = str(error.__cause__ or error).rstrip(".")
        raise ValueError(f"Cannot read {path}: {cause}. Replace or remove the file.") from error


def read_georeference(dataset: "DatasetReader") -> Georeference | None:
    if dataset.transform.is_identity and not dataset.crs:
        return None
    crs = dataset.crs.to_wkt() if dataset.crs else None
    return Georeference(crs, tuple(dataset.transform)[:6])
