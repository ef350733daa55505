"""The geometry of a volume's voxels, and axis permutations between orientations."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from sksegment._utils.types import Size

#: The opposite of each anatomical direction.
_OPPOSITE = dict(zip("RLAPSI", "LRPAIS"))
#: Tools round an affine to float32 or a few decimals, which moves a corner far less than this.
_TOLERANCE_VOXELS = 0.25
_SPACING_TOLERANCE = 0.01
#: OME's unit names by their length in millimetres.
OME_UNITS = {1e-7: "Å", 1e-6: "nm", 1e-3: "µm", 1.0: "mm", 10.0: "cm", 25.4: "in", 1e3: "m"}
#: The length in millimetres of each lowercase unit name of OME, ImageJ and NRRD.
UNIT_LENGTHS = {
    **{name.lower(): length for length, name in OME_UNITS.items()},
    **dict.fromkeys(["μm", "um", "micron", "microns", "micrometer", r"\u00b5m"], 1e-3),
    **{r"\u00c5": 1e-7, "angstrom": 1e-7, "nanometer": 1e-6, "inch": 25.4, "meter": 1e3},
}


@dataclass(frozen=True)
class AxisPermutation:
    """A change of orientation: each new axis is an old axis, optionally reversed."""

    axes: tuple[int, ...] = (0, 1, 2)
    reversed: tuple[bool, ...] = (False, False, False)

    @classmethod
    def between(cls, old: str | None, new: str | None) -> "AxisPermutation":
        """Return the permutation between orientations such as "RAS"; the identity for None."""
        if old is None or new is None:
            return cls()
        axes = [max(old.find(direction), old.find(_OPPOSITE[direction])) for direction in new]
        return cls(tuple(axes), tuple(direction not in old for direction in new))

    @property
    def inverse(self) -> "AxisPermutation":
        axes = [self.axes.index(axis) for axis in range(3)]
        return AxisPermutation(tuple(axes), tuple(self.reversed[axis] for axis in axes))

    def reorder[T](self, values: tuple[T, ...]) -> tuple[T, ...]:
        """Return the per-axis `values` in the new axis order."""
        return tuple(values[axis] for axis in self.axes)

    def restore_window(self, window: tuple[slice, ...], size: Size) -> tuple[slice, ...]:
        """Map a `window` of a reoriented volume of `size` to the old axes."""
        spans = tuple(
            slice(length - span.stop, length - span.start) if is_reversed else span
            for span, length, is_reversed in zip(window, size, self.reversed)
        )
        return self.inverse.reorder(spans)

    def apply(self, array: np.ndarray) -> np.ndarray:
        """Return a reoriented view of `array`. Axes after the third are unchanged."""
        transposed = array.transpose(*self.axes, *range(3, array.ndim))
        return np.flip(transposed, tuple(np.flatnonzero(self.reversed)))


@dataclass(frozen=True, eq=False)
class VoxelGrid:
    """The voxel geometry that a file declares, in the axis order of its array."""

    size: Size
    #: The length of a voxel along each axis, in the file's own unit.
    spacing: tuple[float, ...] | None = None
    #: That unit, in millimetres.
    unit: float = 1.0
    #: The (4, 4) matrix from voxel indices to world coordinates.
    affine: np.ndarray | None = None
    #: The anatomical direction in which each axis runs, such as "RAS".
    orientation: str | None = None
    #: False if the file names no unit, so that `unit` is only the default.
    is_unit_declared: bool = True

    @property
    def spacing_mm(self) -> np.ndarray | None:
        return None if self.spacing is None else self.unit * np.array(self.spacing)

    @property
    def plane_spacing_mm(self) -> tuple[float, ...] | None:
        """The spacing of the last two axes, if its unit is declared."""
        if self.spacing is None or not self.is_unit_declared:
            return None
        return tuple(self.unit * length for length in self.spacing[-2:])

    def reorient(self, orientation: str | None) -> "VoxelGrid":
        if orientation is None or self.affine is None or self.spacing is None:
            return self
        permutation = AxisPermutation.between(self.orientation, orientation)
        old_indices = np.eye(4)[:, [*permutation.axes, 3]]
        for axis in np.flatnonzero(permutation.reversed):
            old_indices[:, axis] *= -1
            old_indices[permutation.axes[axis], 3] = self.size[permutation.axes[axis]] - 1
        return replace(
            self,
            size=permutation.reorder(self.size),
            spacing=permutation.reorder(self.spacing),
            affine=self.affine @ old_indices,
            orientation=orientation,
        )

    def adopt_unit(self, other: "VoxelGrid") -> "VoxelGrid":
        """Return this grid in the unit of `other`, if it has none and their spacings are equal."""
        if self.is_unit_declared or self.spacing is None or other.spacing is None:
            return self
        is_equal = np.allclose(self.spacing, other.spacing, rtol=_SPACING_TOLERANCE, atol=0)
        return replace(self, unit=other.unit) if is_equal else self

    def find_difference(self, other: "VoxelGrid") -> str | None:
        """Describe how `other`, of the same orientation, differs. Undeclared fields match."""
        return self.adopt_unit(other)._find_difference_in_mm(other.adopt_unit(self))

    def _find_difference_in_mm(self, other: "VoxelGrid") -> str | None:
        if self.size != other.size:
            return f"the shapes are {self.size} and {other.size}"
        spacing_mm = self.spacing_mm
        other_spacing_mm = other.spacing_mm
        if spacing_mm is None or other_spacing_mm is None:
            return None
        if not np.allclose(spacing_mm, other_spacing_mm, rtol=_SPACING_TOLERANCE, atol=0):
            spacings = map(_format_spacing, (spacing_mm, other_spacing_mm))
            return f"the spacings are {' and '.join(spacings)} mm"
        if self.affine is None or other.affine is None:
            return None
        corners = np.array(list(product(*((0, side - 1) for side in self.size), [1]))).T
        offsets = (self.unit * self.affine - other.unit * other.affine)[:3] @ corners
        distance = np.linalg.norm(offsets, axis=0).max()
        if distance > _TOLERANCE_VOXELS * spacing_mm.min():
            return f"their affines put a voxel {distance:.3g} mm apart"
        return None


def find_orientation(affine: np.ndarray) -> str:
    """Return the anatomical direction that is closest to each axis of `affine`."""
    from nibabel import aff2axcodes

    axis_codes = aff2axcodes(affine)
    if None in axis_codes:
        raise ValueError(f"its affine {affine.tolist()} is singular. Repair the header.")
    return "".join(axis_codes)


def check_same_grid(grid: VoxelGrid, other: VoxelGrid, names: str) -> None:
    """Raise ValueError if the grids of the two volumes that `names` describes differ."""
    if difference := grid.find_difference(other):
        raise ValueError(
            f"{names} lie on different grids: {difference}. Resample the second to the first. If "
            "only its header is wrong, save it with the header of the first."
        )


def _format_spacing(spacing: np.ndarray) -> str:
    return " x ".join(f"{length:.4g}" for length in spacing)
