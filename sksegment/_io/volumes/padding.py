"""A label volume that was cropped to its labelled extent, on the grid of its image."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from sksegment._io.source import Window, clip_window, find_overlap
from sksegment._io.volumes.base import VolumeFile
from sksegment._io.volumes.grid import VoxelGrid


class PaddedVolume(VolumeFile):
    """A view in which `file` fills `window` of `grid`, and all other voxels are 0."""

    def __init__(self, file: VolumeFile, grid: VoxelGrid, window: Window) -> None:
        super().__init__(file.path, grid, file.bands, file.dtype)
        self.file = file
        self.window = window
        self.copy_label_encoding_from(file)

    def decode(self) -> np.ndarray:
        stored = self.file.read()
        target, source = find_overlap(clip_window(None, self.size), self.window)
        inside = stored[source]
        if inside.size < stored.size and np.count_nonzero(inside) < np.count_nonzero(stored):
            raise ValueError(
                f"{self.path} has labelled voxels outside its image. Check that it belongs to "
                "this image, or export it with the image as the reference volume."
            )
        values = np.zeros(self.shape, self.dtype)
        values[target] = inside
        return values

    def list_inputs(self) -> list[Path]:
        return self.file.list_inputs()


def pad_to_grid(file: VolumeFile, grid: VoxelGrid) -> VolumeFile:
    """Return `file` on `grid` if its affine makes it a window of that grid, and else unchanged.

    Only a segmentation may extend beyond `grid`, as Slicer's do after some edits.
    """
    own_grid = file.grid.adopt_unit(grid)
    grid = grid.adopt_unit(own_grid)
    if own_grid.size == grid.size or own_grid.affine is None or grid.affine is None:
        return file
    # Arrays that are saved without geometry get the identity, which is no evidence of a crop.
    if np.array_equal(own_grid.affine, np.eye(4)) and not file.is_segmentation:
        return file
    origin = np.append(own_grid.affine[:3, 3] * own_grid.unit / grid.unit, 1)
    start = np.rint(np.linalg.solve(grid.affine, origin)[:3]).astype(int)
    stop = start + own_grid.size
    if not file.is_segmentation and ((start < 0).any() or (stop > grid.size).any()):
        return file
    affine = grid.affine.copy()
    affine[:, 3] = grid.affine @ [*start, 1]
    if replace(grid, size=own_grid.size, affine=affine).find_difference(own_grid):
        return file
    return PaddedVolume(file, grid, tuple(map(slice, start.tolist(), stop.tolist())))
