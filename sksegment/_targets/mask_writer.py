"""Lossless writing of masks to PNG and TIFF files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, PngImagePlugin

from sksegment._io.decoding import OUTPUT_MARKER
from sksegment._targets.colors import (
    COLOR_BIT,
    get_display_colors,
    is_color_label,
    labels_to_colors,
)
from sksegment._targets.histogram import count_values
from sksegment._targets.labels import as_labels
from sksegment._targets.schema import get_schema
from sksegment._utils.paths import PathLike, atomic_path, is_path

_DEFAULT_PALETTE = get_display_colors(np.arange(256))
# Label images are mostly long runs, so higher levels are much slower for little gain.
_PNG_COMPRESSION_LEVEL = 3


def write_mask(path: PathLike, mask: ArrayLike, *, colors: Any = None) -> None:
    """Write a mask so that :func:`read_mask` returns exactly its labels.

    Labels up to 255 are written as a palette PNG, which viewers show in color, and labels up to
    65,535 as a 16-bit PNG. Color labels are written as RGB. In a PNG, unlabelled pixels get an
    unused value, which a text chunk declares. TIFF supports any labels. The write is atomic.

    Parameters
    ----------
    path : str or path
        The output file. It must end in ``.png``, ``.tif`` or ``.tiff``.
    mask : array of shape (height, width)
        The labels. Negative values mean unlabelled.
    colors : dict, array of shape (n_labels, 3), lazy masks or fitted model, default=None
        The palette color of each label, from 0 to 255, or an object that stores the colors.

    Examples
    --------
    >>> import tempfile
    >>> from sksegment.datasets import read_mask, write_mask
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_mask(f"{directory}/mask.png", [[-1, 0, 7]])
    ...     read_mask(f"{directory}/mask.png").tolist()
    [[-1, 0, 7]]
    """
    if not is_path(path):
        raise ValueError(f"write_mask takes the path first, then the mask; got {type(path)} first.")
    suffix = Path(path).suffix.lower()
    if suffix not in (".png", ".tif", ".tiff"):
        raise ValueError(f"Cannot write {path}: only .png, .tif and .tiff keep labels exactly.")
    labels = as_labels(mask)
    values, _ = count_values(labels)
    with atomic_path(path) as temporary_path:
        if suffix == ".png":
            _write_png(temporary_path, labels, values, colors)
            return
        if _are_color_labels(values) and values[0] >= 0:
            labels = labels_to_colors(labels)
        photometric = "rgb" if labels.ndim == 3 else "minisblack"
        import tifffile

        tifffile.imwrite(
            temporary_path,
            labels,
            photometric=photometric,
            compression="zlib",
            software=OUTPUT_MARKER,
        )


def choose_mask_suffix(labels: ArrayLike) -> str:
    """Return ".png" if PNG can store all `labels`, and otherwise ".tif"."""
    values = np.unique(np.asarray(labels, np.int64))
    return ".png" if values[-1] <= 65535 or _are_color_labels(values) else ".tif"


def _are_color_labels(values: np.ndarray) -> bool:
    """Return whether some `values` are color labels and all others are grey levels."""
    large_values = values[values > 255].tolist()
    return bool(large_values) and all(map(is_color_label, large_values))


def _fill_unlabelled(
    mask: np.ndarray, values: np.ndarray, max_value: int
) -> tuple[np.ndarray, int]:
    """Set unlabelled pixels to the largest unused value, which is -1 if there are none."""
    if values[0] >= 0:
        return mask, -1
    used_values = set(values.tolist())
    unlabelled_value = next(value for value in range(max_value, -1, -1) if value not in used_values)
    return np.where(mask < 0, np.int32(unlabelled_value), mask), unlabelled_value


def _make_palette(colors: Any, unlabelled_value: int) -> np.ndarray:
    schema = get_schema(colors)
    if schema is not None:
        colors = schema.colors
    elif colors is None:
        colors = {}
    elif not isinstance(colors, Mapping):
        colors = dict(enumerate(colors))
    palette = _DEFAULT_PALETTE.copy()
    for label, color in colors.items():
        if 0 <= label < len(palette):
            palette[label] = color
    if unlabelled_value >= 0:
        palette[unlabelled_value] = 0
    return palette


def _write_png(path: Path, mask: np.ndarray, values: np.ndarray, colors: Any) -> None:
    if _are_color_labels(values):
        # The largest color labels are nearly white.
        filled, unlabelled_value = _fill_unlabelled(mask, values, 2 * COLOR_BIT - 2)
        image = Image.fromarray(labels_to_colors(filled))
    elif values[-1] <= 255 and len(values) <= 256:
        filled, unlabelled_value = _fill_unlabelled(mask, values, 255)
        image = Image.fromarray(filled.astype(np.uint8))
        image.putpalette(_make_palette(colors, unlabelled_value).tobytes())
    elif values[-1] <= 65535:
        filled, unlabelled_value = _fill_unlabelled(mask, values, 65535)
        image = Image.fromarray(filled.astype(np.uint16))
    else:
        raise ValueError(
            f"PNG supports labels up to 65,535; got {values[-1]:,}. Write a .tif file."
        )
    text = PngImagePlugin.PngInfo()
    text.add_text(OUTPUT_MARKER, str(unlabelled_value))
    image.save(path, "PNG", pnginfo=text, compress_level=_PNG_COMPRESSION_LEVEL)
