"""Detect the format of an image file, and read its header or pixels."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeGuard

import numpy as np
from PIL import Image

from sksegment._io.decoding import (
    VOLUME_HINT,
    DecodedImage,
    ImageDecoder,
    ImageHeader,
    UnsupportedImageError,
    check_image_size,
)
from sksegment._io.exact_formats import CODESTREAM_START, Jpeg2000File, NumpyFile, PnmFile
from sksegment._io.pillow import PillowFile, PillowImage
from sksegment._io.store_paths import HDF5_SUFFIXES
from sksegment._utils.paths import PathLike, is_path

#: A path or a Pillow image.
ImageFile = PathLike | Image.Image

IMAGE_SUFFIXES = frozenset(
    {".png", ".bmp", ".gif", ".webp", ".avif", ".npy"}
    | {".jpg", ".jpeg", ".jpe", ".jfif", ".jif", ".jp2", ".j2k", ".jpf", ".jpx"}
    | {".tif", ".tiff", ".btf", ".tf8", ".gtif", ".gtiff", ".pgm", ".ppm", ".pbm", ".pnm"}
)
TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8")
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".mxf", ".nut", ".y4m"),
    *(".h264", ".264", ".h265", ".hevc", ".mjpg", ".mjpeg"),
)

_CONVERSION_HINT = "Convert it to PNG or TIFF"
#: The suffixes of unsupported image formats, keyed by the cause and the fix.
_UNSUPPORTED_SUFFIXES = {
    f"it is a NIfTI volume. {VOLUME_HINT}": (".nii", ".nii.gz"),
    f"it is an NRRD or MetaImage file. {VOLUME_HINT}": (".nrrd", ".nhdr", ".mha", ".mhd"),
    f"it is an HDF5 file. {VOLUME_HINT}": HDF5_SUFFIXES,
    f"HEIF is not supported. {_CONVERSION_HINT}, for example with pillow-heif": (
        ".heic",
        ".heif",
        ".hif",
    ),
    f"DICOM is read only as volumes. {VOLUME_HINT}; or convert a 2-D image to PNG or TIFF": (
        ".dcm",
        ".dicom",
        ".ima",
    ),
    f"camera raw files are not supported. {_CONVERSION_HINT}, for example with rawpy": (
        *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
    ),
    f"this microscope format is not supported. {_CONVERSION_HINT}, for example with Bio-Formats": (
        *(".czi", ".nd2", ".lif", ".lsm", ".oib", ".svs", ".ndpi", ".mrxs", ".vsi", ".dm3", ".dm4"),
    ),
    f"its format is not supported. {_CONVERSION_HINT}": (
        *(".jxl", ".psd", ".xcf", ".exr", ".tga", ".pcx", ".fits", ".mrc"),
    ),
}


def _open_tiff(file: BinaryIO) -> ImageDecoder:
    from sksegment._io.tiff import TiffFile  # tifffile is slow to import

    return TiffFile(file)


def _open_virtual_raster(file: BinaryIO) -> ImageDecoder:
    from sksegment._io.vrt import VrtFile  # it depends on this module

    return VrtFile(file.name)


#: Decoders by magic bytes, since a suffix may be wrong. Pillow decodes all other files.
_DECODERS: dict[tuple[bytes, ...], Callable[[BinaryIO], ImageDecoder]] = {
    (b"II", b"MM"): _open_tiff,
    (b"\x93NUMPY",): NumpyFile,
    (b"<VRTData",): _open_virtual_raster,
    (b"\x00\x00\x00\x0cjP  ", CODESTREAM_START): Jpeg2000File,
    (b"P2", b"P3", b"P5", b"P6"): PnmFile,
}
_RUN_LENGTHS = re.compile(r"\s*(\d+(\s+\d+)+\s*)?")
#: A few megabytes. One call reads a header several times, and TIFF headers are slow to parse.
_HEADER_CACHE_SIZE = 1 << 14


class FileVersion(NamedTuple):
    """Identifies the content of a file. Rewriting the file changes its version."""

    path: str
    inode: int
    mtime_ns: int
    byte_count: int


def get_file_version(path: PathLike) -> FileVersion:
    stat = as_file_path(path).stat()
    return FileVersion(os.fspath(path), stat.st_ino, stat.st_mtime_ns, stat.st_size)


def is_file(item: object) -> TypeGuard[ImageFile]:
    return is_path(item) or isinstance(item, Image.Image)


def as_file_path(path: PathLike) -> Path:
    """Return `path` with ``~`` expanded. Raise ValueError for a run-length encoded mask."""
    if isinstance(path, str) and _RUN_LENGTHS.fullmatch(path):
        raise ValueError(
            f"{path[:30]!r} is not a path, and looks like a run-length encoding. Decode such "
            "strings to (height, width) arrays first: they do not state their size or pixel "
            "order."
        )
    return Path(path).expanduser()


def get_unsupported_reason(path: PathLike) -> str | None:
    """Return the cause and the fix if `path` has the suffix of an unsupported image format."""
    name = os.fspath(path).lower()
    for cause, suffixes in _UNSUPPORTED_SUFFIXES.items():
        if name.endswith(suffixes):
            return cause
    return None


def _select_decoder(file: BinaryIO) -> Callable[[BinaryIO], ImageDecoder]:
    prefix = file.read(8)
    file.seek(0)
    for signatures, decoder in _DECODERS.items():
        if prefix.startswith(signatures):
            return decoder
    return PillowFile


@contextmanager
def _open_file(item: ImageFile) -> Iterator[ImageDecoder]:
    """Yield the decoder for `item`, and add the path to any decoding error."""
    if isinstance(item, Image.Image):
        yield PillowImage(item)
        return
    with as_file_path(item).open("rb") as file:
        try:
            yield _select_decoder(file)(file)
        except (MemoryError, ImportError):
            raise
        except UnsupportedImageError as error:
            raise type(error)(f"Cannot read {item}: {error}") from None
        except Exception as error:
            if os.fspath(item).lower().endswith(VIDEO_SUFFIXES):
                raise UnsupportedImageError(
                    f"Cannot read {item}: it is a video, not one image. Read its frames with "
                    "sksegment.datasets.read_frames, or pass its path to an estimator."
                ) from None
            cause = get_unsupported_reason(item) or f"{error}. Replace or remove the file"
            raise ValueError(f"Cannot read {item}: {cause}.") from error


def read_header(item: ImageFile) -> ImageHeader:
    if isinstance(item, Image.Image):
        return PillowImage(item).header
    return _read_header_cached(get_file_version(item))


@lru_cache(_HEADER_CACHE_SIZE)
def _read_header_cached(version: FileVersion) -> ImageHeader:
    with _open_file(version.path) as file:
        return file.header


def decode(item: ImageFile) -> DecodedImage:
    """Decode a file or a Pillow image, and apply its EXIF orientation."""
    with _open_file(item) as file:
        check_image_size(file.header.size, file.header.pixel_bytes)
        decoded_image = file.decode()
    decoded_image.pixels = apply_orientation(decoded_image.pixels, file.header.orientation)
    return decoded_image


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels, dtype=pixels.dtype.newbyteorder("="))
