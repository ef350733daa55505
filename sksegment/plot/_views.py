"""The 2-D views in which labels are drawn: an image itself, or three slices of a volume."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sksegment._io.checks import check_images
from sksegment._io.sequence import LazySequence, to_object_array
from sksegment._io.volumes.grid import AxisPermutation
from sksegment._io.volumes.opening import find_grid
from sksegment._utils.params import INT, POSITIVE, Constraint, check_param, is_sequence_of
from sksegment.plot._display import BandIndices, DisplayImage
from sksegment.plot._style import compute_panel_size, prepare_axes

#: Rows increase downwards, so superior and anterior are up. The patient's right is on the right.
_DISPLAY_ORIENTATION = "IPR"
_ANATOMICAL_VIEWS = ("axial", "coronal", "sagittal")
_PANEL_INCHES = (3.2, 2.8)
_VOXEL = Constraint("three ints", lambda value: is_sequence_of(value, INT, 3))
_SPACING = Constraint("three numbers above 0", lambda value: is_sequence_of(value, POSITIVE, 3))

VIEW_DOCS = {
    "views": """
        voxel : three ints, default=None
            The intersection of the slices. By default, each slice has the most foreground voxels.
        spacing : three floats, default=None
            The length of a voxel along each axis. By default, that of the file.
    """,
}


def wrap_single_sample(sample: object) -> Any:
    if not isinstance(sample, LazySequence):
        return to_object_array([sample])
    if len(sample) != 1:
        raise ValueError(f"Expected one volume; got {len(sample)}. Select one, as in X[[0]].")
    return sample


def open_single_volume(volume: object) -> LazySequence:
    return check_images(wrap_single_sample(volume), spatial_axes=3)


def _find_default_voxel(mask: np.ndarray) -> list[int]:
    """Return, for each axis, the slice with the most foreground voxels, or else the middle one."""
    is_foreground = mask > 0
    if not is_foreground.any():
        return [length // 2 for length in mask.shape]
    return [int(is_foreground.sum(axis=axes).argmax()) for axes in ((1, 2), (0, 2), (0, 1))]


class ImageView:
    """A 2-D image, with the interface of `OrthogonalViews`."""

    def __init__(self, image: object, bands: BandIndices, panel_inches: float) -> None:
        self.displays = [DisplayImage.from_full_image(image, bands)]
        self.size = self.displays[0].size
        self._panel_inches = panel_inches

    def extract_slices(self, values: np.ndarray) -> list[np.ndarray]:
        return [values]

    def prepare_axes(self, ax: Any, row_count: int, legend_length: int = 0) -> np.ndarray:
        """Return a column of axes, which are side by side in the figure."""
        rgb = self.displays[0].rgb
        size = compute_panel_size(rgb, self._panel_inches, legend_length, row_count)
        return prepare_axes(ax, row_count, size)[:, None]

    def draw(self, row: np.ndarray, displays: list[DisplayImage], title: str) -> None:
        displays[0].draw(row[0], title)


class OrthogonalViews:
    """Three slices of the only volume of `volumes`, which by default cross much of `labels`."""

    def __init__(
        self,
        volumes: LazySequence,
        labels: np.ndarray,
        voxel: Sequence[int] | None,
        spacing: Sequence[float] | None,
        bands: BandIndices,
        title_separator: str = ", ",
    ) -> None:
        check_param("voxel", voxel, _VOXEL, None)
        check_param("spacing", spacing, _SPACING, None)
        grid = find_grid(volumes, 0)
        self.size = grid.size
        self._indices = voxel or _find_default_voxel(labels)
        if not all(0 <= index < length for index, length in zip(self._indices, grid.size)):
            raise ValueError(f"voxel={voxel} is out of bounds for a volume of shape {grid.size}.")
        self._is_anatomical = grid.orientation is not None
        self._permutation = AxisPermutation.between(grid.orientation, _DISPLAY_ORIENTATION)
        self._voxel_size = self._permutation.reorder(tuple(spacing or grid.spacing or (1, 1, 1)))
        self._title_separator = title_separator
        image_slices = self.extract_slices(volumes.open_source(0).read())
        self.displays = [DisplayImage.from_image(pixels, bands) for pixels in image_slices]

    def extract_slices(self, values: np.ndarray) -> list[np.ndarray]:
        return [
            self._permutation.apply(values.take([self._indices[axis]], axis)).squeeze(view)
            for view, axis in enumerate(self._permutation.axes)
        ]

    def prepare_axes(self, ax: Any, row_count: int, legend_length: int = 0) -> np.ndarray:
        """Return `row_count` rows of three axes."""
        return prepare_axes(ax, 3 * row_count, _PANEL_INCHES, column_count=3).reshape(-1, 3)

    def draw(self, row: np.ndarray, displays: list[DisplayImage], title: str) -> None:
        """Draw the three `displays` on the axes of `row`, in physical proportions."""
        for view, (panel, display) in enumerate(zip(row, displays)):
            axis = self._permutation.axes[view]
            name = _ANATOMICAL_VIEWS[view] if self._is_anatomical else f"axis {axis}"
            slice_name = f"{name}, slice {self._indices[axis]}"
            display.draw(panel, self._title_separator.join([title, slice_name]))
            pixel_height, pixel_width = np.delete(self._voxel_size, view)
            panel.set_aspect(pixel_height / pixel_width)
