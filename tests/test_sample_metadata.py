"""Samples keep the metadata of their files when they are taken out of a lazy sequence."""

import copy
import pickle

import numpy as np
import pytest
import rasterio
from helpers import make_fast_estimator, save_image
from numpy.testing import assert_array_equal
from volume_files import AFFINE, TURNED, save_nifti, save_niftis

from sksegment import VolumeSegmenter
from sksegment._io.checks import check_images
from sksegment._io.metadata import get_metadata
from sksegment.datasets import (
    load_segmentation_folder,
    load_volume_folder,
    make_volumes,
    read_volume,
)

COPY_FUNCTIONS = [
    lambda array: array.copy(),
    copy.copy,
    copy.deepcopy,
    lambda array: pickle.loads(pickle.dumps(array)),
]


@pytest.fixture(scope="module")
def volume_dataset(tmp_path_factory):
    """Return three cubic volumes and their masks. The last has another orientation and spacing."""
    directory = tmp_path_factory.mktemp("volumes")
    volumes, masks = make_volumes(3, size=16, random_state=0)
    directories = save_niftis(directory, volumes, masks)
    for subdirectory, arrays in zip(directories, (volumes, masks)):
        save_nifti(subdirectory / "case_2.nii.gz", arrays[2], AFFINE, TURNED)
    return load_volume_folder(*directories, return_X_y=True)


@pytest.fixture(scope="module")
def volume_model(volume_dataset):
    X, Y = volume_dataset
    return VolumeSegmenter(network="3d", width=4, max_epochs=1, random_state=0).fit(X[:2], Y[:2])


def test_indexed_and_unpacked_volumes_are_predicted_like_their_files(volume_dataset, volume_model):
    X, _ = volume_dataset
    (expected,) = volume_model.predict_proba(X[[2]])
    for volume in [X[2], [*X][2], X[2] * 1, *(function(X[2]) for function in COPY_FUNCTIONS)]:
        assert_array_equal(volume_model.predict_proba([volume])[0], expected)
    assert not np.array_equal(volume_model.predict_proba([np.asarray(X[2])])[0], expected)


@pytest.mark.parametrize("copy_function", COPY_FUNCTIONS)
def test_copies_keep_the_schema(volume_dataset, copy_function):
    _, Y = volume_dataset
    assert get_metadata(copy_function(Y[2])).schema == Y.schema


def test_operations_on_values_keep_the_grid_and_drop_the_schema(volume_dataset):
    X, Y = volume_dataset
    incremented = Y[2]
    incremented += 1
    for result in (Y[2] + 1, Y[2].astype(np.int64), X[2] * (Y[2] > 0), incremented):
        assert get_metadata(result).schema is None
        assert get_metadata(result).grid.orientation == get_metadata(X[2]).grid.orientation


def test_operations_that_move_voxels_drop_the_metadata(volume_dataset):
    X, Y = volume_dataset
    mask = Y[2]
    results = [mask[::-1], mask[1:], mask.T, np.flip(mask), mask.reshape(-1), np.rot90(mask)]
    results += [np.roll(mask, 1, axis=0), np.sort(mask), mask.cumsum(0), mask @ mask]
    results += [mask + mask.T, X[0] + X[2], mask[::-1].copy(), mask.take(range(15, -1, -1), 0)]
    assert [get_metadata(result) for result in results] == [None] * len(results)


def test_samples_behave_like_plain_arrays(volume_dataset):
    volume = volume_dataset[0][2]
    plain = np.asarray(volume)
    assert type(plain) is np.ndarray
    assert repr(volume) == repr(plain)
    for reduce in (np.sum, np.mean, np.std, np.max, np.argmax, np.median, np.any, np.ptp):
        assert type(reduce(volume)) is type(reduce(plain))
        assert reduce(volume) == reduce(plain)
    assert np.ma.masked_less(volume, 1).sum() == np.ma.masked_less(plain, 1).sum()


def test_indexed_image_keeps_its_georeference_until_its_file_changes(tmp_path):
    transform = rasterio.Affine(10, 0, 500, 0, -10, 900)
    profile = {"width": 8, "height": 8, "count": 1, "dtype": "uint8", "crs": "EPSG:32633"}
    with rasterio.open(tmp_path / "a.tif", "w", transform=transform, **profile) as dataset:
        dataset.write(np.eye(8, dtype=np.uint8), 1)
    mask_path = save_image(tmp_path / "masks" / "a.png", np.eye(8, dtype=np.uint8))
    X = load_segmentation_folder([tmp_path / "a.tif"], [mask_path]).data
    image, stale_image = pickle.loads(pickle.dumps([X[0], X[0]]))
    assert check_images([image]).open_source(0).georeference.transform == tuple(transform)[:6]
    (tmp_path / "a.tif").unlink()
    assert get_metadata(stale_image).georeference is None


def test_oversized_volume_array_is_rejected_before_it_is_read(volume_model):
    volume = np.broadcast_to(np.float32(0), (1300, 1300, 1300))
    for X in ([volume], volume[None]):
        with pytest.raises(ValueError, match=r"sample 0.*2,147,483,648 values"):
            volume_model.predict(X)


def test_masked_voxels_are_read_as_nan(volume_dataset, volume_model):
    volume = np.ma.masked_array(np.asarray(volume_dataset[0][0], np.float32))
    volume[:4] = np.ma.masked
    (expected,) = volume_model.predict_proba([volume.filled(np.nan)])
    assert_array_equal(volume_model.predict_proba([volume])[0], expected)


def test_volumes_with_other_bands_or_for_a_2d_estimator_are_rejected(volume_dataset, volume_model):
    X, Y = volume_dataset
    with pytest.raises(ValueError, match=r"Expected 1 band.*sample 1 has 2"):
        volume_model.predict([X[0], np.stack([X[0]] * 2, axis=-1)])
    with pytest.raises(ValueError, match=r"X holds volumes\. Use VolumeSegmenter"):
        make_fast_estimator("SegNetSegmenter").fit(X, Y)


def test_read_volume_is_fitted_and_predicted_as_its_file(volume_dataset, volume_model):
    X, Y = volume_dataset
    volumes = [read_volume(item.path) for item in X.items]
    assert_array_equal(*volume_model.predict_proba([volumes[2], X.items[2].path]))
    model = VolumeSegmenter(network="3d", width=4, max_epochs=1).fit(volumes[:2], np.asarray(Y[:2]))
    assert model.spacing_ == volume_model.spacing_ is not None
