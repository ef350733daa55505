"""Read and write datasets of HDF5 files with h5py."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from sksegment._io.sinks import WindowSink
from sksegment._io.store_paths import StoreAddress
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
from sksegment._utils.paths import sync_file

if TYPE_CHECKING:
    import h5py

#: The attributes that a result copies from its input. CREMI's files have the last two.
_GEOMETRY_ATTRIBUTES = ("element_size_um", "resolution", "offset")
#: vigra's flags for the type of an axis. That of a spatial axis is 2.
_TYPE_FLAGS = {"c": 1, "t": 8}
#: A contiguous dataset has no chunks. A block of this size takes few system calls to read.
_CONTIGUOUS_BLOCK_SIZE = (8, 8, 512)


def _open_file(path: str | Path, mode: str = "r") -> "h5py.File":
    with explain_missing_extra(f"Reading {path}", "volumes", "h5py"):
        import h5py
    return h5py.File(path, mode)


def _list_datasets(group: "h5py.Group") -> dict[str, tuple[int, ...]]:
    """Return the shapes of the volumes below `group` or, if it has none, of its 2-D arrays."""
    shapes = {}

    def add_dataset(name: str) -> None:
        node = group.get(name)  # None for a broken link
        if len(getattr(node, "shape", None) or ()) >= 2 and node.dtype.kind in "buif":
            shapes[f"{group.name}/{name}".lstrip("/")] = node.shape

    group.visit_links(add_dataset)
    return {name: shape for name, shape in shapes.items() if len(shape) > 2} or shapes


def _find_member(file: "h5py.File", address: StoreAddress, as_labels: bool) -> str:
    node = file.get(address.member or "/")
    if node is None:
        names = ", ".join(_list_datasets(file))
        raise ValueError(f"it has no dataset {address.member!r}. Its datasets are: {names}.")
    if hasattr(node, "shape"):
        return address.member
    return choose_member(address.store, _list_datasets(node), as_labels)


class HDF5Volume(ChunkedVolume):
    """Its axes are those of ilastik's `axistags`, or its dimension labels."""

    def _read_header(self, address: StoreAddress, as_labels: bool) -> None:
        with wrap_read_errors(address.store), _open_file(address.store) as file:
            self.member = _find_member(file, address, as_labels)
            dataset = file[self.member]
            self._attributes = {
                name: node.attrs[name]
                for node in (file, dataset.parent, dataset)
                for name in _GEOMETRY_ATTRIBUTES
                if name in node.attrs
            }
            tags = json.loads(dataset.attrs.get("axistags", '{"axes": []}'))["axes"]
            self._tags = {tag["key"].lower(): tag for tag in tags}
            labels = [dimension.label.lower() for dimension in dataset.dims]
            axes = "".join(self._tags or (labels if set(labels) <= {*"tczyx"} else ()))
            shape = dataset.shape
            self.layout = AxisLayout(axes, shape) if axes else AxisLayout.from_shape(shape)
            self.chunk_size = _CONTIGUOUS_BLOCK_SIZE
            if dataset.chunks:
                self.chunk_size = self.layout.select_spatial(dataset.chunks, 1)
            self._set_header(address, self._create_grid(), dataset.dtype)

    def _create_grid(self) -> VoxelGrid:
        grid = create_grid_from_attributes(self.layout, self._attributes)
        lengths = [self._tags.get(axis, {}).get("resolution", 0) for axis in "zyx"]
        if grid.spacing is None and min(lengths) > 0:  # ilastik writes 0 for an unknown length
            return VoxelGrid(grid.size, tuple(map(float, lengths)), is_unit_declared=False)
        return grid

    @contextmanager
    def _open_array(self) -> Iterator[ChunkedArray]:
        with _open_file(self.path) as file:
            yield file[self.member]

    def create_sink(self, path: Path, content: ResultContent) -> WindowSink:
        layout = self.layout.with_bands(content.bands)
        file = _open_file(path, "w")
        dataset = file.create_dataset(
            "probabilities" if content.colors is None else "label",
            layout.shape,
            content.dtype,
            chunks=layout.result_chunks,
            compression="gzip",
            compression_opts=1,
        )
        dataset.attrs.update(self._attributes)
        tags = [
            {"key": axis, "typeFlags": _TYPE_FLAGS.get(axis, 2), "resolution": 0, "description": ""}
            | self._tags.get(axis, {})
            for axis in layout.axes
        ]
        dataset.attrs["axistags"] = json.dumps({"axes": tags})

        def close_file() -> None:
            file.close()
            sync_file(path)

        def delete_file() -> None:
            file.close()
            path.unlink(missing_ok=True)

        return StoreSink(dataset, layout, content.dtype, close_file, delete_file)
