"""Read and write OME-Zarr images of versions 0.4 and 0.5, and plain Zarr arrays, with zarr."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from sksegment._io.bands import Band, omit_undeclared
from sksegment._io.sinks import WindowSink
from sksegment._io.store_paths import StoreAddress, is_zarr_directory
from sksegment._io.volumes.base import wrap_read_errors
from sksegment._io.volumes.chunked import (
    AxisLayout,
    ChunkedArray,
    ChunkedVolume,
    ResultContent,
    StoreSink,
    choose_member,
    create_grid_from_attributes,
)
from sksegment._io.volumes.grid import VoxelGrid
from sksegment._utils.imports import explain_missing_extra
from sksegment._utils.paths import list_directory_files, sync_file

type _Metadata = dict[str, Any]

#: Millimetres per unit, for the specification's names and common abbreviations.
_UNITS = {
    **{"picometer": 1e-9, "angstrom": 1e-7, "nanometer": 1e-6, "micrometer": 1e-3},
    **{"millimeter": 1.0, "centimeter": 10.0, "decimeter": 100.0, "meter": 1e3, "kilometer": 1e6},
    **{"inch": 25.4, "foot": 304.8, "nm": 1e-6, "mm": 1.0, "cm": 10.0, "m": 1e3},
    **dict.fromkeys(["um", "µm", "μm", "micron", "microns", "micrometre"], 1e-3),
}
_AXIS_TYPES = {"t": "time", "c": "channel"}
_TRANSFORMS = "coordinateTransformations"


def _open_node(path: Path, **options: Any) -> Any:
    """Return the group or array at `path`."""
    with explain_missing_extra(f"Reading {path}", "volumes", "zarr"):
        import zarr
    return zarr.open(path, mode="r", **options)


def _read_ome_metadata(path: Path) -> _Metadata:
    """Version 0.5 nests the metadata of version 0.4 under "ome"."""
    attributes = _open_node(path).attrs.asdict() if is_zarr_directory(path) else {}
    return attributes.get("ome", attributes)


def _iter_arrays(store: Path, member: PurePosixPath) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the path and shape of each array at `member`. A pyramid has only its first level."""
    node = _open_node(store / member)
    if hasattr(node, "shape"):
        if node.ndim >= 2:
            yield "/".join(member.parts), node.shape
        return
    if multiscales := _read_ome_metadata(store / member).get("multiscales"):
        names = [multiscales[0]["datasets"][0]["path"]]
        if not is_zarr_directory(store / member / names[0]):
            raise ValueError(f"its array {member / names[0]} is missing. Restore it.")
        names.append("labels")
    else:
        names = sorted(path.name for path in (store / member).iterdir())
    for name in names:
        if is_zarr_directory(store / member / name):
            yield from _iter_arrays(store, member / name)


def _find_member(address: StoreAddress, as_labels: bool) -> str:
    store, member = address
    if not is_zarr_directory(store / member):
        names = ", ".join(dict(_iter_arrays(store, PurePosixPath())))
        raise ValueError(f"it has no dataset {member!r}. Its datasets are: {names}.")
    return choose_member(store, dict(_iter_arrays(store, PurePosixPath(member))), as_labels)


@dataclass(frozen=True)
class _Level:
    """The metadata of one resolution level, with an entry for each stored axis."""

    axes: list[_Metadata]
    scale: list[float]
    translation: list[float] | None
    channel_names: list[str | None]

    @property
    def axis_letters(self) -> str:
        letters = {axis_type: letter for letter, axis_type in _AXIS_TYPES.items()}
        names = [letters.get(axis.get("type", ""), axis["name"].lower()) for axis in self.axes]
        spatial_names = [name for name in names if name not in _AXIS_TYPES]
        if set(spatial_names) <= {*"zyx"}:
            return "".join(names)
        by_name = dict(zip(reversed(spatial_names), "xyz"))
        return "".join(by_name.get(name, name) for name in names)


def _find_level(store: Path, member: str) -> _Level | None:
    """Return what the nearest pyramid that lists the array `member` declares about it."""
    for group in PurePosixPath(member).parents:
        metadata = _read_ome_metadata(store / group)
        for multiscale in metadata.get("multiscales", []):
            for dataset in multiscale["datasets"]:
                if group / dataset["path"] == PurePosixPath(member):
                    return _parse_level(metadata, multiscale, dataset)
    return None


def _parse_level(metadata: _Metadata, multiscale: _Metadata, dataset: _Metadata) -> _Level:
    # Version 0.3 has only the names of the axes, and earlier versions always have these five.
    axes = [
        {"name": axis, "type": _AXIS_TYPES.get(axis, "space")} if isinstance(axis, str) else axis
        for axis in multiscale.get("axes", "tczyx")
    ]
    transforms = [*dataset.get(_TRANSFORMS, []), *(multiscale.get(_TRANSFORMS) or [])]
    scale = np.ones(len(axes))
    translation = np.zeros(len(axes))
    for transform in transforms:
        if "scale" in transform:
            scale *= transform["scale"]
            translation *= transform["scale"]
        elif "translation" in transform:
            translation += transform["translation"]
        elif transform["type"] != "identity":
            raise ValueError(f"its transformation {transform} is not a scale or a translation.")
    has_translation = any("translation" in transform for transform in transforms)
    channels = (metadata.get("omero") or {}).get("channels", [])
    names = [channel.get("label") for channel in channels]
    return _Level(axes, scale.tolist(), translation.tolist() if has_translation else None, names)


def _create_grid(layout: AxisLayout, level: _Level, default_unit: float | None) -> VoxelGrid:
    names = layout.select_spatial([axis.get("unit") or "" for axis in level.axes], "")
    lengths = np.abs(layout.select_spatial(level.scale, 1.0))
    unit = _UNITS.get(names[-1].lower())
    # The scale is mandatory, so writers store ones if it is unknown.
    if not (lengths > 0).all() or (unit is None and (lengths == 1).all()):
        return VoxelGrid(layout.size)
    is_unit_declared = bool(unit or default_unit)
    unit = unit or default_unit or 1.0
    factors = np.array([_UNITS.get(name.lower(), unit) / unit for name in names])
    affine = None
    if level.translation is not None:
        affine = np.diag([*factors * layout.select_spatial(level.scale, 1.0), 1])
        affine[:3, 3] = factors * layout.select_spatial(level.translation, 0.0)
    spacing = tuple((factors * lengths).tolist())
    return VoxelGrid(layout.size, spacing, unit, affine, is_unit_declared=is_unit_declared)


def _find_image_unit(store: Path, member: str) -> float | None:
    """Return the unit of the image in whose "labels" group the array `member` is."""
    for group in PurePosixPath(member).parents:
        if group.name == "labels":
            for multiscale in _read_ome_metadata(store / group.parent).get("multiscales", []):
                level = _parse_level({}, multiscale, {})
                return _UNITS.get((level.axes[-1].get("unit") or "").lower())
    return None


def _create_ome_metadata(
    level: _Level, old_axes: str, layout: AxisLayout, content: ResultContent, version: str
) -> _Metadata:
    def select_axes[T](values: list[T], default: T) -> list[T]:
        return [dict(zip(old_axes, values)).get(axis, default) for axis in layout.axes]

    transforms = [{"type": "scale", "scale": select_axes(level.scale, 1.0)}]
    if level.translation is not None:
        translation = select_axes(level.translation, 0.0)
        transforms.append({"type": "translation", "translation": translation})
    versioned = {"version": version} if version == "0.4" else {}
    multiscale = {
        "axes": select_axes(level.axes, {"name": "c", "type": "channel"}),
        "datasets": [{"path": "0", _TRANSFORMS: transforms}],
    }
    metadata: _Metadata = {"multiscales": [versioned | multiscale]}
    if content.colors is not None:
        colors = [
            {"label-value": int(label), "rgba": [*map(int, color[:3]), 255 if label else 0]}
            for label, color in content.colors.items()
        ]
        metadata["image-label"] = versioned | {"colors": colors}
    return metadata if versioned else {"ome": {"version": version} | metadata}


def _sync_directory(path: Path) -> None:
    for file in list_directory_files(path):
        sync_file(file)


class ZarrVolume(ChunkedVolume):
    """One level of an OME-Zarr image or label image, or a plain array."""

    def _read_header(self, address: StoreAddress, as_labels: bool) -> None:
        with wrap_read_errors(address.store):
            self.member = _find_member(address, as_labels)
            array = _open_node(address.store / self.member)
            self._zarr_format = array.metadata.zarr_format
            self._level = level = _find_level(address.store, self.member)
            self._attributes: Mapping[str, object] = {}
            if level is None:
                self.layout = AxisLayout.from_shape(array.shape)
                grid = create_grid_from_attributes(self.layout, array.attrs)
                self._attributes = {"element_size_um": grid.spacing} if grid.spacing else {}
            else:
                self.layout = AxisLayout(level.axis_letters, array.shape)
                default_unit = _find_image_unit(address.store, self.member)
                grid = _create_grid(self.layout, level, default_unit)
                if len(level.channel_names) == self.layout.bands:
                    bands = list(map(Band.from_declaration, level.channel_names))
                    self.band_metadata = omit_undeclared(bands)
            self.chunk_size = self.layout.select_spatial(array.chunks, 1)
            self._set_header(address, grid, array.dtype)

    def _open_array(self) -> AbstractContextManager[ChunkedArray]:
        # An array that was kept open would read a deleted store as its fill value.
        return nullcontext(_open_node(Path(self.path, self.member), zarr_format=self._zarr_format))

    def create_sink(self, path: Path, content: ResultContent) -> WindowSink:
        import zarr

        layout = self.layout.with_bands(content.bands)
        options: dict[str, Any] = {"zarr_format": self._zarr_format}
        if self._level is None:
            options["attributes"] = self._attributes
        else:
            version = "0.4" if self._zarr_format == 2 else "0.5"
            metadata = _create_ome_metadata(self._level, self.layout.axes, layout, content, version)
            zarr.create_group(path, attributes=metadata, **options)
            options["name"] = "0"
            if version == "0.4":
                options["chunk_key_encoding"] = {"name": "v2", "separator": "/"}
            else:
                axes = metadata["ome"]["multiscales"][0]["axes"]
                options["dimension_names"] = [axis["name"] for axis in axes]
        array: Any = zarr.create_array(
            path,
            shape=layout.shape,
            dtype=content.dtype,
            chunks=layout.result_chunks,
            fill_value=0,
            **options,
        )
        delete_store = partial(shutil.rmtree, path, ignore_errors=True)
        return StoreSink(array, layout, content.dtype, partial(_sync_directory, path), delete_store)
