"""Paths of chunked stores, and addresses of the datasets within them, such as a.h5/raw."""

import re
from pathlib import Path
from typing import NamedTuple

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")
ZARR_SUFFIXES = (".ome.zarr", ".zarr")
_SUFFIXES = HDF5_SUFFIXES + ZARR_SUFFIXES
#: A directory with one of these files is a Zarr group or array.
_ZARR_METADATA_NAMES = ("zarr.json", ".zgroup", ".zarray")

_STORE_COMPONENT = re.compile(rf"({'|'.join(map(re.escape, _SUFFIXES))})([/\\]|$)", re.I)


class StoreAddress(NamedTuple):
    #: The HDF5 file, or the root directory of the Zarr store.
    store: Path
    #: The POSIX path of a group or dataset within it. Empty for the root.
    member: str = ""


def is_zarr_directory(path: Path) -> bool:
    return path.is_dir() and any((path / name).is_file() for name in _ZARR_METADATA_NAMES)


def has_store_suffix(path: str) -> bool:
    """Return whether some component of `path` is named like a store. It accesses no file."""
    return _STORE_COMPONENT.search(path) is not None


def parse_store_address(path: Path) -> StoreAddress | None:
    """Return the store that `path` names or points into, or None. An HDF5 file need not exist."""
    if not has_store_suffix(str(path)):
        return StoreAddress(path) if is_zarr_directory(path) else None
    for store in (*reversed(path.parents), path):
        is_hdf5 = store.suffix.lower() in HDF5_SUFFIXES and not store.is_dir()
        if is_hdf5 or is_zarr_directory(store):
            return StoreAddress(store, "/".join(path.relative_to(store).parts))
    return None


def is_store(path: Path) -> bool:
    return parse_store_address(path) is not None


def is_hdf5_address(path: Path) -> bool:
    return (address := parse_store_address(path)) is not None and not address.store.is_dir()


def is_zarr_address(path: Path) -> bool:
    return (address := parse_store_address(path)) is not None and address.store.is_dir()


def get_stored_path(path: Path) -> Path:
    """Return the file or directory that holds `path`, which is itself unless it is in a store."""
    address = parse_store_address(path)
    return path if address is None else address.store


def split_store_pattern(pattern: str) -> tuple[str, str]:
    """Split a glob pattern such as "*.h5/raw" into "*.h5" and "raw". The latter may be empty."""
    match = _STORE_COMPONENT.search(pattern)
    return (pattern[: match.end(1)], pattern[match.end() :]) if match else (pattern, "")
