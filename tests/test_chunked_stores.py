"""HDF5 and OME-Zarr volumes: reading, pairing with labels, and prediction by window."""

import json
import pickle
import shutil

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from sksegment import SegNetSegmenter, VolumeSegmenter, export_onnx, runtime
from sksegment._io.volumes.chunked import ChunkedVolume
from sksegment._preprocessing import alignment, windowed_resampling
from sksegment.datasets import load_volume_folder, make_shapes, make_volumes, read_volume

h5py = pytest.importorskip("h5py")
zarr = pytest.importorskip("zarr")
nibabel = pytest.importorskip("nibabel")

SPACING = (2.0, 0.5, 0.25)
VALUES = np.random.default_rng(0).integers(0, 255, (6, 12, 16), dtype=np.uint8)
LABELS = (VALUES > 128).astype(np.uint8)


def write_ome_zarr(path, values, axes="zyx", version="0.5", spacing=SPACING, unit="micrometer"):
    """Write a pyramid of two levels, with a translation of 3 along each axis."""
    types = {"t": "time", "c": "channel"}
    scale = np.array([dict(zip("zyx", spacing)).get(axis, 1.0) for axis in axes])
    factors = np.array([1 + (axis in "yx") for axis in axes])
    multiscale = {
        "axes": [
            {"name": axis, "type": types.get(axis, "space")}
            | ({"unit": unit} if unit and axis not in types else {})
            for axis in axes
        ],
        "datasets": [
            {
                "path": f"s{level}",
                "coordinateTransformations": [
                    {"type": "scale", "scale": (scale * factors**level).tolist()},
                    {"type": "translation", "translation": [3.0] * len(axes)},
                ],
            }
            for level in range(2)
        ],
    }
    attributes = {"ome": {"version": version, "multiscales": [multiscale]}}
    if version == "0.4":
        attributes = {"multiscales": [multiscale | {"version": version}]}
    group = zarr.create_group(path, attributes=attributes, zarr_format=2 + (version == "0.5"))
    chunks = tuple(16 if axis in "zyx" else 1 for axis in axes)
    group.create_array("s0", data=values, chunks=chunks)
    group.create_array("s1", data=values[*(slice(None, None, step) for step in factors)])
    return path


def write_hdf5(path, attributes=None, **datasets):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            dataset = file.create_dataset(name, data=values, chunks=True)
            dataset.attrs.update(attributes or {"element_size_um": SPACING})
    return path


@pytest.fixture(scope="module")
def volume():
    return make_volumes(1, size=(12, 40, 56), random_state=1)[0][0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model that reorients every volume, since its training files declare an orientation."""
    directory = tmp_path_factory.mktemp("training")
    for name, values in zip("ab", make_volumes(1, size=(12, 24, 24), random_state=0)):
        image = nibabel.Nifti1Image(values[0], np.diag([-2.0, 0.5, 0.25, 1]), dtype=values[0].dtype)
        image.to_filename(directory / f"{name}.nii")
    model = VolumeSegmenter(network="3d", width=4, max_epochs=2, intensity="set", random_state=0)
    return model.fit([directory / "a.nii"], [directory / "b.nii"])


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_ome_zarr_levels_have_their_values_and_spacing(tmp_path, version):
    bands = np.stack([VALUES, VALUES // 2])
    path = write_ome_zarr(tmp_path / "a.ome.zarr", bands[None], "tczyx", version)
    values, spacing = read_volume(path, return_spacing=True)
    assert_array_equal(values, np.moveaxis(bands, 0, -1))
    assert spacing == SPACING
    values, spacing = read_volume(path / "s1", return_spacing=True)
    assert_array_equal(values[..., 0], VALUES[:, ::2, ::2])
    assert spacing == (2.0, 1.0, 0.5)


def test_axistags_in_any_order_give_the_same_volume(tmp_path):
    rng = np.random.default_rng(0)
    expected = np.stack([VALUES, VALUES // 2], axis=-1)
    for _ in range(10):
        order = rng.permutation(5)
        tags = json.dumps({"axes": [{"key": "tzyxc"[axis]} for axis in order]})
        path = write_hdf5(tmp_path / "a.h5", {"axistags": tags}, x=expected[None].transpose(order))
        assert_array_equal(read_volume(path), expected)


def test_stores_that_hold_their_labels_load_as_pairs(tmp_path):
    write_hdf5(tmp_path / "a.h5", raw=VALUES, label=LABELS)
    path = write_ome_zarr(tmp_path / "b.zarr", VALUES[::-1])
    zarr.create_group(path / "labels", attributes={"ome": {"labels": ["cells"]}})
    write_ome_zarr(path / "labels/cells", LABELS[::-1], unit=None)
    dataset = pickle.loads(pickle.dumps(load_volume_folder(tmp_path, tmp_path)))
    assert_array_equal(dataset.data, [VALUES, VALUES[::-1]])
    assert_array_equal(dataset.target, [LABELS, LABELS[::-1]])
    assert_array_equal(dataset.spacing, [SPACING, SPACING])


def test_an_ambiguous_file_lists_its_datasets_and_loads_by_address(tmp_path):
    path = write_hdf5(tmp_path / "a.h5", dapi=VALUES, gfp=VALUES // 2, cells=LABELS)
    with pytest.raises(ValueError, match=r"cells \(6, 12, 16\), dapi .*, gfp .*a.h5/"):
        read_volume(path)
    with pytest.raises(ValueError, match=r"no dataset 'raw'.*cells, dapi, gfp"):
        read_volume(path / "raw")
    X, Y = load_volume_folder(tmp_path / "*.h5/gfp", tmp_path / "*.h5/cells", return_X_y=True)
    assert_array_equal(X, [VALUES // 2])
    assert_array_equal(Y, [LABELS])


def test_a_time_series_of_volumes_is_an_error(tmp_path):
    path = write_ome_zarr(tmp_path / "a.zarr", np.stack([VALUES, VALUES]), "tzyx")
    with pytest.raises(ValueError, match=r"a.zarr.*each time point"):
        read_volume(path)


def test_a_huge_store_opens_but_is_not_read_whole(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(4096,) * 3, dtype="u1", chunks=(64,) * 3)
    with pytest.raises(ValueError, match="2,147,483,648 values"):
        read_volume(tmp_path / "a.zarr")


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_windowed_prediction_equals_that_of_a_tiff(tmp_path, monkeypatch, model, volume, version):
    spacing = (3.0, 0.4, 0.3)
    metadata = {"axes": "ZYX"} | {f"PhysicalSize{a}": 1000 * s for a, s in zip("ZYX", spacing)}
    tifffile.imwrite(tmp_path / "a.ome.tif", volume, metadata=metadata)
    model = pickle.loads(pickle.dumps(model)).set_params(tile_size=32)
    (expected,) = model.predict_proba([tmp_path / "a.ome.tif"])
    path = write_ome_zarr(tmp_path / "a.zarr", volume[None], "tzyx", version, spacing, "millimeter")

    read_sizes = []
    read = ChunkedVolume.read

    def record_read(self, window=None):
        values = read(self, window)
        read_sizes.append(values.size)
        return values

    monkeypatch.setattr(ChunkedVolume, "read", record_read)
    monkeypatch.setattr(alignment, "_MIN_WINDOWED_VOXELS", 0)
    monkeypatch.setattr(windowed_resampling, "_MAX_READ_VALUES", 5000)
    (result,) = model.predict_to_folder(path, tmp_path / "out", proba=True)
    assert 0 < max(read_sizes) <= 5000

    probabilities = zarr.open(tmp_path / "out/a_probabilities.zarr/0")[0]
    assert_allclose(np.moveaxis(probabilities, 0, -1), expected, atol=1e-3)
    group = zarr.open(result)
    assert_array_equal(group["0"][0], model.classes_[probabilities.argmax(axis=0)])
    actual, original = (
        (node.attrs["ome"] if version == "0.5" else node.attrs)["multiscales"][0]
        for node in (group, zarr.open(path))
    )
    assert actual["axes"] == original["axes"]
    assert actual["datasets"] == [original["datasets"][0] | {"path": "0"}]


def test_each_dataset_of_an_hdf5_file_gets_its_own_result(tmp_path, model, volume):
    attributes = {"element_size_um": 1000 * np.array(SPACING)}
    path = write_hdf5(tmp_path / "a.h5", attributes, dapi=volume, gfp=volume[::-1])
    results = [
        model.predict_to_folder(path / name, tmp_path / "out")[0] for name in ("dapi", "gfp")
    ]
    assert [result.name for result in results] == ["a_dapi.h5", "a_gfp.h5"]
    for result, expected in zip(results, model.predict([volume, volume[::-1]])):
        with h5py.File(result) as file:
            assert_array_equal(file["label"], expected)
            assert_array_equal(
                file["label"].attrs["element_size_um"], attributes["element_size_um"]
            )


def test_a_result_directory_follows_the_rules_of_the_writer(tmp_path, model, volume):
    for name in "ab":
        write_ome_zarr(tmp_path / f"{name}.zarr", volume, unit="millimeter")
    output_directory = tmp_path / "out"
    first, second = model.predict_to_folder(tmp_path, output_directory)
    inode = first.stat().st_ino
    shutil.rmtree(second)
    assert model.predict_to_folder(tmp_path, output_directory) == [first, second]
    assert first.stat().st_ino == inode

    zarr.open(tmp_path / "a.zarr/s0")[:] = volume[::-1]
    model.predict_to_folder(tmp_path, output_directory)
    assert_array_equal(read_volume(first), model.predict([volume[::-1]])[0])

    zarr.open(first / "0")[0, 0, 0] = 77
    with pytest.raises(FileExistsError, match="modified since"):
        model.predict_to_folder(tmp_path, output_directory, overwrite=True)
    assert read_volume(first)[0, 0, 0] == 77
    assert not list(output_directory.glob(".sksegment-tmp*"))
    with pytest.raises(ValueError, match="overwrite the inputs"):
        model.predict_to_folder(tmp_path / "a.zarr", tmp_path)


def test_a_2d_estimator_predicts_a_2d_ome_zarr_image(tmp_path):
    X, Y = make_shapes(4, 32, random_state=0)
    model = SegNetSegmenter(encoder="basic", depth=1, max_epochs=1, random_state=0).fit(X, Y)
    path = write_ome_zarr(tmp_path / "a.zarr", np.moveaxis(X[0], -1, 0), "cyx")
    assert_allclose(model.predict_proba([path])[0], model.predict_proba(X[:1])[0], atol=1e-5)
    (result,) = model.predict_to_folder(tmp_path, tmp_path / "out")
    assert_array_equal(Image.open(result), model.predict(X[:1])[0])


@pytest.mark.slow
def test_the_runtime_writes_the_store_of_its_estimator(tmp_path, monkeypatch, model, volume):
    pytest.importorskip("onnxruntime")
    export_onnx(model, tmp_path / "model.onnx")
    path = write_ome_zarr(tmp_path / "a.zarr", volume, spacing=(3, 0.4, 0.3), unit="millimeter")
    (expected,) = model.predict_proba([path])
    monkeypatch.setattr(alignment, "_MIN_WINDOWED_VOXELS", 0)
    runtime.load_model(tmp_path / "model.onnx").predict_to_folder(path, tmp_path / "b", proba=True)
    assert_allclose(read_volume(tmp_path / "b/a_probabilities.zarr"), expected, atol=2e-2)
