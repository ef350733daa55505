"""Read one image or volume, from any accepted item, as an array of intensities."""

import math
import os
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sksegment._io.band_names import BandNames
from sksegment._io.bands import BandConversion, BandMetadata
from sksegment._io.cache import decode_cached
from sksegment._io.decoding import ImageHeader, check_image_size
from sksegment._io.files import (
    FileVersion,
    ImageFile,
    apply_orientation,
    as_file_path,
    get_file_version,
    is_file,
    read_header,
)
from sksegment._io.frames.base import Frame
from sksegment._io.geo import has_rasterio
from sksegment._io.georeferencing import find_georeference
from sksegment._io.intensities import (
    drop_alpha,
    fill_with_nan,
    find_nodata,
    get_exact_float_dtype,
    to_intensities,
)
from sksegment._io.metadata import NO_METADATA, SampleMetadata, get_metadata
from sksegment._io.raster import RasterSource, needs_windows
from sksegment._io.sequence import SampleReader
from sksegment._io.sidecars import find_band_sidecars
from sksegment._io.source import (
    ConvertedSource,
    DecodedSource,
    Georeference,
    ImageSource,
    MappedSource,
    add_band_axis,
)
from sksegment._io.volumes.base import check_volume_size
from sksegment._utils.paths import PathLike, is_path

LAYOUT_HINT = (
    "Images are channels-last; move the bands of a (bands, height, width) image with "
    "np.moveaxis(X, -3, -1)."
)
_SHAPE_ERRORS = {
    2: "an image must be (height, width) or (height, width, bands); got {shape}.",
    3: "a volume must be (depth, height, width) or (depth, height, width, bands); got {shape}. "
    "For 2-D images, use UNetSegmenter.",
}


@dataclass(frozen=True)
class ImageReader(SampleReader):
    """Reads arrays and files with the settings that were resolved for their set or model."""

    #: The band count of the set or model. Files are converted to it where that is lossless.
    bands: int | None = None
    #: Whether to convert every image to float, because some image needs NaN for no-data.
    as_float: bool = False
    #: Whether the content of the set is in the alpha channel only. None if no file shows it.
    use_alpha_only: bool | None = None
    spatial_axes: int = 2
    #: The bands to select, in this order, from samples whose bands have names.
    band_names: BandNames | None = None
    #: Whether to apply declared scales and offsets, and sidecar files.
    physical_values: bool = True

    def __call__(self, item: object, keep: bool = False) -> np.ndarray:
        if isinstance(item, Frame):
            image = self._convert_bands(item.file.read(item.frame_index), item.band_metadata)
            return self._convert_dtype(self._match_bands(image))
        if isinstance(item, ImageSource):
            image = self._adapt_source(item).read()
            return image[..., 0] if image.shape[-1] == 1 else image
        if self.spatial_axes == 2 and is_file(item):
            return self._convert_dtype(self._read_file(item, keep))
        image = _read_array(item, self.spatial_axes)
        return self._convert_dtype(self._convert_bands(image, self._read_declared_bands(item)))

    def open(self, item: object) -> ImageSource | None:
        if isinstance(item, Frame):
            frame = DecodedSource(partial(self, item))
            frame.copy_metadata_from(item)
            frame.band_metadata = self.read_band_metadata(item)
            return frame
        if isinstance(item, ImageSource):
            return self._adapt_source(item)
        if not is_path(item):
            return None
        header = read_header(item)
        if self._reads_with_gdal(item):
            raster = RasterSource(item)
            raster.spacing = raster.spacing or header.spacing
            return self._adapt_source(raster)
        decode = partial(self, item, keep=True)
        source = DecodedSource(decode, size=header.size, metadata=self.read_metadata(item))
        source.path = os.fspath(item)
        return source

    def read_metadata(self, item: object) -> SampleMetadata:
        bands = self.read_band_metadata(item)
        if is_path(item):
            georeference = _GeoreferenceReader(get_file_version(item))
            spacing = read_header(item).spacing if _may_be_scene(item) else None
            return SampleMetadata(spacing=spacing, lazy_georeference=georeference, bands=bands)
        metadata = super().read_metadata(item)
        return metadata if metadata.bands == bands else replace(metadata, bands=bands)

    def read_band_metadata(self, item: object) -> BandMetadata:
        if isinstance(item, ImageSource):
            return self._adapt_source(item).band_metadata if item.band_metadata else ()
        if is_path(item) and self._reads_with_gdal(item):
            return self.read_band_metadata(RasterSource(item))
        bands = self._read_declared_bands(item)
        if not bands:
            return ()
        conversion = self._plan_conversion(bands)
        bands = conversion.selected
        if conversion.changes_values:
            bands = conversion.get_output_bands(self._read_stored_dtype(item))
        if self.bands is None or not is_file(item) or self.bands == len(bands):
            return bands
        return bands[:-1] if self.bands == len(bands) - 1 else ()  # without alpha, or as RGB

    def _read_declared_bands(self, item: object) -> BandMetadata:
        """Return what a file or an array declares about its bands."""
        if not is_path(item):
            return (get_metadata(item) or NO_METADATA).bands
        if self._has_sidecar(item):
            return RasterSource(item).band_metadata[: read_header(item).bands]
        return read_header(item).band_metadata if _may_be_scene(item) else ()

    def _read_stored_dtype(self, item: object) -> np.dtype:
        """Return the dtype of `item` before its bands are converted."""
        if not is_path(item):
            return np.asarray(item).dtype
        header = read_header(item)
        if header.dtype is None or self._has_sidecar(item):
            return RasterSource(item).dtype
        return header.dtype if header.nodata is None else get_exact_float_dtype(header.dtype)

    def _has_sidecar(self, path: PathLike) -> bool:
        return self.physical_values and bool(find_band_sidecars(path))

    def _reads_with_gdal(self, path: PathLike) -> bool:
        if not _may_be_scene(path):
            return False
        header = read_header(path)
        can_use_gdal = header.supports_windows and not header.has_palette
        return needs_gdal(header) or (can_use_gdal and self._has_sidecar(path))

    def _plan_conversion(self, bands: BandMetadata) -> BandConversion:
        return BandConversion.from_bands(bands, self.band_names, self.physical_values)

    def _convert_bands(self, image: np.ndarray, bands: BandMetadata) -> np.ndarray:
        """Select and calibrate the `bands` of `image`, which may have lost its alpha band."""
        if not bands:
            return image
        pixels = add_band_axis(image, self.spatial_axes)
        conversion = self._plan_conversion(bands[: pixels.shape[-1]])
        if conversion.is_identity or len(bands) < pixels.shape[-1]:
            return image
        pixels = conversion(pixels)
        return pixels[..., 0] if pixels.shape[-1] == 1 else pixels

    def _read_file(self, item: ImageFile, keep: bool) -> np.ndarray:
        if is_path(item) and self._reads_with_gdal(item):
            return self(RasterSource(item))
        decoded_image = decode_cached(item, keep, bands=self.bands)
        image = to_intensities(decoded_image, use_alpha_only=self.use_alpha_only)
        _check_dtype(image)
        may_have_alpha = image.shape[2:] == (4,) and image.dtype == np.uint8
        drops_alpha = self.bands in (1, 3) and may_have_alpha and (image[..., 3] == 255).all()
        missing = None
        bands = read_header(item).band_metadata if is_path(item) and _may_be_scene(item) else ()
        if is_path(item) and self._has_sidecar(item):
            missing = _read_sidecar_nodata(item, image)
            bands = self._read_declared_bands(item)
        elif decoded_image.nodata is not None:
            missing = find_nodata(decoded_image.pixels, decoded_image.nodata)
        if missing is not None and missing.any():
            image = fill_with_nan(image, missing)
        if drops_alpha:
            image = drop_alpha(image)
        return self._match_bands(self._convert_bands(image, bands))

    @property
    def _repeats_gray(self) -> bool:
        """Whether to read one band as RGB. One band cannot stand for three named ones."""
        return self.bands == 3 and self.band_names is None

    def _match_bands(self, image: np.ndarray) -> np.ndarray:
        if self._repeats_gray and image.shape[2:] in ((), (1,)):
            return _gray_to_rgb(image)
        if self.bands == 1 and image.ndim == 3 and (image == image[..., :1]).all():
            return image[..., 0]
        return image

    def _convert_dtype(self, image: np.ndarray) -> np.ndarray:
        if not self.as_float:
            return image
        return image.astype(get_exact_float_dtype(image.dtype), copy=False)

    def _adapt_source(self, source: ImageSource) -> ImageSource:
        if isinstance(source, RasterSource) and self.bands == source.bands - 1:
            source = source.drop_validity_band()
        if source.band_metadata:
            conversion = self._plan_conversion(source.band_metadata)
            source = source if conversion.is_identity else ConvertedSource(source, conversion)
        if self._repeats_gray and source.bands == 1:
            source = MappedSource(source, _gray_to_rgb)
        if self.as_float and source.dtype.kind != "f":
            source = MappedSource(source, self._convert_dtype, source.band_metadata)
        return source


@dataclass(frozen=True)
class _GeoreferenceReader:
    """Reads the georeference of a file, unless the file has changed since `version`."""

    version: FileVersion

    def __call__(self) -> Georeference | None:
        path = self.version.path
        if not as_file_path(path).exists() or get_file_version(path) != self.version:
            return None
        return find_georeference(path, read_header(path))


def _read_sidecar_nodata(path: PathLike, image: np.ndarray) -> np.ndarray:
    """Return GDAL's no-data mask for `image`, which another library has decoded from `path`."""
    missing = apply_orientation(np.isnan(RasterSource(path).read()), read_header(path).orientation)
    # GDAL keeps the alpha band, and does not look up palette colors.
    return missing if missing.shape == image.shape else missing[..., 0]


def needs_gdal(header: ImageHeader) -> bool:
    """Return whether a file is too large to decode whole, or has a GDAL no-data mask."""
    return (_is_large(header) or header.has_footprint) and not header.has_palette and has_rasterio()


def open_large_labels(item: object) -> ImageSource | None:
    """Return a source for a single-band mask file that is too large to decode whole, or None."""
    if not is_path(item) or not _may_be_scene(item):
        return None
    header = read_header(item)
    if _is_large(header) and (header.bands == 1 or header.has_palette) and has_rasterio():
        return RasterSource(item)
    return None


def _is_large(header: ImageHeader) -> bool:
    return header.supports_windows and needs_windows(header.size, header.pixel_bytes)


def _may_be_scene(path: PathLike) -> bool:
    """Return False for PNG and JPEG paths, which saves a header lookup for most files."""
    return not os.fspath(path).lower().endswith((".png", ".jpg", ".jpeg"))


def _gray_to_rgb(image: np.ndarray) -> np.ndarray:
    return np.dstack([image] * 3)


def _read_array(item: object, spatial_axes: int) -> np.ndarray:
    """Validate `item` as one image or volume, and return it with NaN where it is masked."""
    _check_array_size(item, spatial_axes)  # before an array on disk is loaded
    image = np.asarray(item)
    _check_dtype(image)
    shape = image.shape
    if image.ndim not in (spatial_axes, spatial_axes + 1) or image.size == 0:
        raise ValueError(_SHAPE_ERRORS[spatial_axes].format(shape=shape))
    if spatial_axes == 2 and image.ndim == 3 and shape[0] <= 4 and shape[1] >= 8 and shape[2] > 8:
        raise ValueError(f"the shape {shape} looks channels-first. {LAYOUT_HINT}")
    if np.ma.is_masked(item):
        return fill_with_nan(image, np.ma.getmaskarray(item))  # type: ignore[call-overload]
    return image


def _check_array_size(item: object, spatial_axes: int) -> None:
    """Apply the size limit for files to the shape that `item` declares."""
    shape = tuple(getattr(item, "shape", ()))
    if spatial_axes == 3:
        check_volume_size(shape)
    else:
        itemsize = getattr(getattr(item, "dtype", None), "itemsize", 1)
        check_image_size(shape[:2], math.prod(shape[2:]) * itemsize)


def _check_dtype(image: np.ndarray) -> None:
    if image.dtype.kind not in "buif":
        raise ValueError(f"an image must hold real numbers; got dtype {image.dtype}.")
