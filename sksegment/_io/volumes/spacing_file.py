"""The JSON file in which nnU-Net stores the spacing of a TIFF stack."""

import json
from pathlib import Path

import numpy as np

from sksegment._io.channels import get_case_path, split_file_name
from sksegment._io.volumes.grid import VoxelGrid


def find_spacing_file(path: Path) -> Path | None:
    """Return nnU-Net's spacing file for `path`, which is a.json for a.tif and for a_0000.tif."""
    for name in (path, get_case_path(path)):
        candidate = path.with_name(f"{split_file_name(name)[0]}.json")
        # Other tools save unrelated JSON under the same name.
        if candidate.is_file() and b'"spacing"' in (content := candidate.read_bytes()):
            try:
                if "spacing" in json.loads(content):
                    return candidate
            except ValueError as error:
                raise ValueError(f"{candidate} is not valid JSON ({error}). Repair it.") from error
    return None


def apply_spacing_file(grid: VoxelGrid, path: Path) -> VoxelGrid:
    """Return `grid` with the spacing in the JSON file `path`, which has priority as in nnU-Net."""
    lengths = json.loads(path.read_bytes())["spacing"]
    if np.shape(lengths) != (3,) or not all(map(_is_positive_number, lengths)):
        raise ValueError(f'"spacing" in {path} must be three positive numbers; got {lengths}.')
    if grid.spacing is not None and np.allclose(grid.spacing, lengths, atol=0):
        return grid  # the TIFF also declares the unit
    return VoxelGrid(grid.size, tuple(map(float, lengths)), is_unit_declared=False)


def _is_positive_number(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < np.inf
