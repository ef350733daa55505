"""Nearest-neighbor resampling of rasters to the grid of a scene."""

import numpy as np

from sksegment._io.geo import import_geo, open_raster
from sksegment._io.georeferencing import reproject_points
from sksegment._io.raster import RasterSource, clip_checked_window, needs_windows
from sksegment._io.source import DerivedSource, ImageSource, Window, clip_window, get_window_size

#: GDAL warps only between named CRSs. If neither file has one, any common CRS works.
_FALLBACK_CRS = "EPSG:3857"
#: In pixels. With GDAL's default of 1/8, class boundaries would depend on the window.
_TOLERANCE = 1e-3
#: Below this ratio of pixel sizes, two grids have one resolution and must match exactly.
_MIN_COARSE_RATIO = 1.25


class UpsampledSource(DerivedSource):
    """Coarser bands, as in Sentinel-2, upsampled to the grid of a scene.

    `extent` is the (start, stop) of the scene along each axis, in pixels of `source`. By default
    it is all of `source`. Beyond `source`, its edge pixels repeat.
    """

    def __init__(
        self, source: ImageSource, scene: ImageSource, extent: np.ndarray | None = None
    ) -> None:
        super().__init__(source)
        self.extent = np.array([(0, side) for side in source.size]) if extent is None else extent
        self.size = scene.size
        self.windowed = needs_windows(self.size, source.pixel_bytes)

    def read(self, window: Window | None = None) -> np.ndarray:
        rows, columns = map(self._find_source_indices, (0, 1), clip_window(window, self.size))
        pixels = self.source.read(
            (slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1))
        )
        return pixels.take(rows - rows[0], axis=0).take(columns - columns[0], axis=1)

    def _find_source_indices(self, axis: int, span: slice) -> np.ndarray:
        start, stop = self.extent[axis]
        centers = np.arange(span.start, span.stop) + 0.5
        indices = np.floor(start + centers * (stop - start) / self.size[axis]).astype(np.intp)
        return indices.clip(0, self.source.size[axis] - 1)


def find_clipped_extent(source: ImageSource, scene: ImageSource) -> np.ndarray | None:
    """Return the `extent` of `scene` in a coarser `source` that was clipped to the same area.

    Clipping snaps to each band's own pixels, so `source` may exceed each edge by one pixel, or
    lack part of one. Return None if they differ by more, or if the grids are not parallel.
    """
    if source.georeference is None or scene.georeference is None:
        return None
    height, width = scene.size
    corners = scene.georeference.to_map_coordinates(np.array([[0, 0], [width, 0], [0, height]]))
    corners = reproject_points(corners, scene.georeference.crs, source.georeference.crs)
    (left, top), (right, top_right), (bottom_left, bottom) = (
        source.georeference.to_pixel_coordinates(corners)
    )
    extent = np.array([[top, bottom], [left, right]])
    is_parallel = max(abs(top_right - top), abs(bottom_left - left)) < _TOLERANCE
    lengths = extent[:, 1] - extent[:, 0]
    is_coarser = ((lengths > 0) & (lengths * _MIN_COARSE_RATIO <= scene.size)).all()
    margins = np.append(extent[:, 0], source.size - extent[:, 1])
    has_same_area = margins.min() > _TOLERANCE - 1 and margins.max() < 1 + _TOLERANCE
    return extent if is_parallel and is_coarser and has_same_area else None


class WarpedRaster(ImageSource):
    """One georeferenced band on the grid of a scene, with NaN where it has no data."""

    bands = 1
    dtype = np.dtype(np.float64)

    def __init__(self, raster: RasterSource, scene: ImageSource) -> None:
        assert raster.georeference is not None and scene.georeference is not None
        self.size = scene.size
        self.georeference = scene.georeference
        self.windowed = scene.windowed
        self.path: str = str(raster.path)
        # A missing CRS defaults to that of the other file.
        self.source_crs = raster.georeference.crs or scene.georeference.crs or _FALLBACK_CRS
        self.target_crs = scene.georeference.crs or self.source_crs

    def read(self, window: Window | None = None) -> np.ndarray:
        assert self.georeference is not None
        rasterio = import_geo("rasterio")
        window = clip_checked_window(window, self)
        height, width = get_window_size(window)
        with (
            open_raster(self.path, has_transform=True) as dataset,
            import_geo("rasterio.vrt").WarpedVRT(
                dataset,
                src_crs=self.source_crs,
                crs=self.target_crs,
                transform=rasterio.Affine(*self.georeference.crop(window).transform),
                height=height,
                width=width,
                dtype=self.dtype.name,
                nodata=np.nan,
                tolerance=_TOLERANCE,
            ) as warped,
        ):
            return warped.read(1)[..., None]
