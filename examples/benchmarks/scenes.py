"""Memory and speed on a very large generated scene."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely
from measuring import get_peak_gigabytes, scale_time, time_call
from results import record_result
from torch import nn

from sksegment import TorchSegmenter
from sksegment.datasets import load_scene

CRS = "EPSG:32633"
GRID = rasterio.Affine(1, 0, 400_000, 0, -1, 5_000_000)
#: The generated scene repeats a square tile of this size, which has one field of each crop.
PERIOD = 512
FIELDS = {1: (40, 60, 200, 260), 2: (280, 250, 480, 450)}


def make_square() -> np.ndarray:
    """Return one (bands, height, width) period. It is piecewise constant, so it compresses well."""
    square = np.full((4, PERIOD, PERIOD), 1000, np.uint16)
    for crop, (left, top, right, bottom) in FIELDS.items():
        square[crop, top:bottom, left:right] = 3000
    return square


def write_scene(directory: Path, size: int) -> tuple[Path, Path]:
    """Write a scene of four 16-bit bands, and polygons for the fields along its diagonal."""
    scene = directory / "scene.tif"
    square = make_square()
    layout = {"tiled": True, "blockxsize": PERIOD, "blockysize": PERIOD, "compress": "zstd"}
    with (
        rasterio.Env(GDAL_CACHEMAX=64),
        rasterio.open(scene, "w", "GTiff", size, size, 4, CRS, GRID, "uint16", **layout) as file,
    ):
        for _, window in file.block_windows():
            file.write(square[:, : window.height, : window.width], window=window)
    boxes = []
    crops = []
    for start in range(0, size - PERIOD, PERIOD):
        for crop, corners in {0: (280, 20, 480, 200), **FIELDS}.items():
            left, top, right, bottom = np.add(corners, start)
            boxes.append(shapely.box(GRID.c + left, GRID.f - bottom, GRID.c + right, GRID.f - top))
            crops.append(crop)
    fields = directory / "fields.gpkg"
    pyogrio.raw.write(
        fields, shapely.to_wkb(boxes), [np.array(crops)], ["crop"], crs=CRS, geometry_type="Polygon"
    )
    return scene, fields


def benchmark_large_scene(size: int = 40_000) -> None:
    """The network has one layer, so that reading and writing dominate the time."""
    with tempfile.TemporaryDirectory() as directory:
        X, Y = load_scene(*write_scene(Path(directory), size), field="crop", return_X_y=True)
        layer = partial(nn.Conv2d, kernel_size=1)
        model = TorchSegmenter(layer, max_time=scale_time(30), learning_rate=0.05, random_state=0)
        (path,), seconds = time_call(model.fit(X, Y).predict_to_folder, X, f"{directory}/maps")
        last = (size // PERIOD - 1) * PERIOD
        with rasterio.open(path) as file:
            corner = file.read(1, window=((last, last + PERIOD), (0, PERIOD)))
    figures = {
        "s": seconds,
        "GB": get_peak_gigabytes(),
        "accuracy in a far corner": np.mean(corner == make_square().argmax(axis=0)),
    }
    record_result(f"GeoTIFF of {size:,} x {size:,} x 4, one-layer network", figures)
