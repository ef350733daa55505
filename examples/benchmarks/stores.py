"""Prediction of an OME-Zarr volume that is larger than the memory used, and reading speed."""

import tempfile
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import SimpleITK as sitk
import zarr
from measuring import get_peak_gigabytes, time_alternately, time_call
from results import record_result

from sksegment import VolumeSegmenter
from sksegment.datasets import make_volumes, read_volume

LARGE_SIZE = (512, 2048, 2048)


def create_ome_zarr(path: Path, size: tuple[int, ...], dtype: np.dtype) -> zarr.Array:
    axes = [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1]}]}
    metadata = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": [level]}]}
    group = zarr.create_group(path, attributes={"ome": metadata})
    return group.create_array(
        "0", shape=size, dtype=dtype, chunks=(64, 128, 128), dimension_names=list("zyx")
    )


def benchmark_large_volume() -> None:
    """The store is empty apart from 64 synthetic blocks, and the network is the smallest."""
    X, Y = make_volumes(2, size=(16, 32, 32), random_state=0)
    model = VolumeSegmenter(network="3d", width=2, patch_size=16, max_epochs=1, random_state=0)
    model.fit(X, Y)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "large.ome.zarr")
        array = create_ome_zarr(path, LARGE_SIZE, X[0].dtype)
        for z, y, x in np.ndindex(4, 4, 4):
            array[128 * z : 128 * z + 16, 512 * y : 512 * y + 32, 512 * x : 512 * x + 32] = X[0]
        _, seconds = time_call(model.predict_to_folder, path, Path(directory, "results"))
    figures = {"s": seconds, "GB": get_peak_gigabytes()}
    record_result("OME-Zarr of 512 x 2,048 x 2,048, ``width=2``", figures)


def write_dicom_series(directory: Path, values: np.ndarray) -> None:
    directory.mkdir()
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for index, plane in enumerate(values):
        image = sitk.GetImageFromArray(plane)
        tags = {
            "0008|0060": "CT",
            "0020|000d": "2.25.1",
            "0020|000e": "2.25.2",
            "0020|0032": f"0\\0\\{index}",
            "0020|0037": "1\\0\\0\\0\\1\\0",
        }
        for tag, text in tags.items():
            image.SetMetaData(tag, text)
        writer.SetFileName(directory / f"{index}.dcm")
        writer.Execute(image)


def read_with_simpleitk(path: Path) -> np.ndarray:
    source = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(path) if path.is_dir() else path
    return sitk.GetArrayFromImage(sitk.ReadImage(source))


def read_with_h5py(path: Path) -> np.ndarray:
    with h5py.File(path) as file:
        return file["raw"][:]


def benchmark_reading() -> None:
    values = np.random.default_rng(0).poisson(20, (128, 512, 512)).astype(np.uint16)
    readers = {
        "DICOM": ("series", "SimpleITK", read_with_simpleitk),
        "NRRD": ("a.nrrd", "SimpleITK", read_with_simpleitk),
        "MetaImage": ("a.mha", "SimpleITK", read_with_simpleitk),
        "HDF5": ("a.h5", "h5py", read_with_h5py),
        "OME-Zarr": ("a.ome.zarr", "zarr", lambda path: zarr.open(path, mode="r")["0"][:]),
    }
    with tempfile.TemporaryDirectory() as directory:
        write_dicom_series(Path(directory, "series"), values)
        for name in ("a.nrrd", "a.mha"):
            sitk.WriteImage(sitk.GetImageFromArray(values), Path(directory, name))
        with h5py.File(Path(directory, "a.h5"), "w") as file:
            file.create_dataset("raw", data=values, chunks=(64, 64, 64), compression="lzf")
        create_ome_zarr(Path(directory, "a.ome.zarr"), values.shape, values.dtype)[:] = values
        for title, (name, library, read) in readers.items():
            path = Path(directory, name)
            seconds = time_alternately(partial(read_volume, path), partial(read, path))
            figures, peer_figures = ({"ms": 1000 * value} for value in seconds)
            record_result(f"Reading 128 x 512 x 512, {title}", figures, library, peer_figures)
