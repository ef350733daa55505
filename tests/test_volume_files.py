"""Reading volumes and pairing them with their labels."""

import pickle

import nibabel
import numpy as np
import pytest
import tifffile
from helpers import save_image
from numpy.testing import assert_allclose, assert_array_equal
from volume_files import AFFINE, TURNED, save_imagej, save_nifti, save_ome, save_slices

from sksegment.datasets import load_volume_folder, make_volumes, read_volume

VOLUME = np.random.default_rng(0).integers(0, 255, (12, 7, 9), np.uint8)
LABELS = VOLUME // 100
BANDS = np.stack([VOLUME, 255 - VOLUME], axis=-1)


def test_nifti_keeps_its_axes_values_and_spacing(tmp_path):
    volume, spacing = read_volume(
        save_nifti(tmp_path / "a.nii.gz", BANDS, AFFINE), return_spacing=True
    )
    assert_array_equal(volume, BANDS)
    assert_allclose(spacing, nibabel.affines.voxel_sizes(AFFINE))

    scaled_image = nibabel.Nifti1Image(VOLUME * 7.5 - 1000, AFFINE, dtype=np.int16)
    nibabel.save(scaled_image, tmp_path / "ct.nii")
    assert_allclose(read_volume(tmp_path / "ct.nii"), VOLUME * 7.5 - 1000, atol=0.02)

    assert_array_equal(read_volume(save_nifti(tmp_path / "b.nii", VOLUME[..., None, None])), VOLUME)
    colors = np.dstack([BANDS.reshape(12, -1, 2), VOLUME.reshape(12, -1)]).reshape(12, 7, 9, 3)
    records = colors.view([("R", "u1"), ("G", "u1"), ("B", "u1")])[..., 0]
    assert_array_equal(read_volume(save_nifti(tmp_path / "rgb.nii", records)), colors)


@pytest.mark.parametrize("save_stack", [save_imagej, save_ome])
def test_stacks_keep_their_axes_and_spacing(tmp_path, save_stack):
    volume, spacing = read_volume(save_stack(tmp_path / "a.tif", VOLUME[:3]), return_spacing=True)
    assert_array_equal(volume, VOLUME[:3])
    assert spacing == (2.0, 0.5, 0.25)
    channels = save_stack(tmp_path / "b.tif", BANDS.transpose(0, 3, 1, 2), axes="ZCYX")
    assert_array_equal(read_volume(channels), BANDS)
    with pytest.raises(ValueError, match=r"c\.tif.*TZYX.*time point"):
        read_volume(save_stack(tmp_path / "c.tif", np.stack([VOLUME] * 2), axes="TZYX"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_plain_tiffs_are_read_as_saved(tmp_path):
    for index, array in enumerate([VOLUME, VOLUME[:3], BANDS, BANDS[..., [0, 1, 1]]]):
        tifffile.imwrite(tmp_path / f"{index}.tif", array)
        volume, spacing = read_volume(tmp_path / f"{index}.tif", return_spacing=True)
        assert_array_equal(volume, array)
        assert spacing is None
    for pixels in VOLUME:
        tifffile.imwrite(tmp_path / "appended.tif", pixels, append=True)
    assert_array_equal(read_volume(tmp_path / "appended.tif"), VOLUME)
    for _ in range(2):
        tifffile.imwrite(tmp_path / "positions.tif", VOLUME, append=True)
    with pytest.raises(ValueError, match="2 separate images"):
        read_volume(tmp_path / "positions.tif")


def test_slices_are_sorted_naturally_and_gaps_are_rejected(tmp_path):
    for name in ("a.1", "a.2"):
        directories = [save_slices(tmp_path / "images" / name, VOLUME)]
        directories.append(save_slices(tmp_path / "labels" / name, LABELS))
    assert_array_equal(load_volume_folder(*directories).target[0], LABELS)
    X, Y = load_volume_folder(tmp_path / "images", tmp_path / "labels", return_X_y=True)
    assert_array_equal(X[0], VOLUME)
    assert_array_equal(Y[0], LABELS)
    (tmp_path / "images" / "a.1" / "slice4.png").unlink()
    with pytest.raises(ValueError, match=r"slice5\.png does not follow slice3\.png"):
        read_volume(tmp_path / "images" / "a.1")


def test_error_names_a_file_that_is_not_a_volume(tmp_path):
    with pytest.raises(ValueError, match="UNetSegmenter"):
        read_volume(save_image(tmp_path / "a.png", VOLUME[0]))
    (tmp_path / "a.mgz").touch()
    with pytest.raises(ValueError, match=r"a\.mgz.*NIfTI"):
        read_volume(tmp_path / "a.mgz")
    path = save_nifti(tmp_path / "cut.nii.gz", VOLUME)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match=r"cut\.nii\.gz"):
        read_volume(path)
    with pytest.raises(FileNotFoundError):
        read_volume(tmp_path / "absent.nii")


def test_nnunet_layout(tmp_path):
    for case in ("brain_002", "brain_010"):
        save_nifti(tmp_path / "imagesTr" / f"{case}_0000.nii.gz", BANDS[..., 0], AFFINE)
        save_nifti(tmp_path / "imagesTr" / f"{case}_0001.nii.gz", BANDS[..., 1], AFFINE, TURNED)
        labels = np.where(VOLUME < 9, np.uint8(255), LABELS)
        save_nifti(tmp_path / "labelsTr" / f"{case}.nii.gz", labels, AFFINE)
    dataset = load_volume_folder(tmp_path / "imagesTr", tmp_path / "labelsTr")
    X, Y = pickle.loads(pickle.dumps((dataset.data[1:], dataset.target[1:])))
    assert_array_equal(X[0], BANDS)
    assert_array_equal(Y[0], np.where(VOLUME < 9, -1, LABELS.astype(int)))
    assert dataset.spacing.shape == (2, 3)
    (tmp_path / "imagesTr" / "brain_010_0001.nii.gz").unlink()
    with pytest.raises(ValueError, match="brain_010_0001 is missing"):
        load_volume_folder(tmp_path / "imagesTr", tmp_path / "labelsTr")


@pytest.mark.parametrize("label_name", ["scan_000{}.nii", "scan_000{}_mask.nii"])
def test_cases_numbered_like_channels_are_not_joined(tmp_path, label_name):
    for index in range(2):
        save_nifti(tmp_path / "images" / f"scan_000{index}.nii", VOLUME)
        save_nifti(tmp_path / "labels" / label_name.format(index), LABELS)
    save_image(tmp_path / "images" / "preview.png", VOLUME[0])
    with pytest.warns(UserWarning, match=r"1 file.*preview\.png"):
        X, _ = load_volume_folder(tmp_path / "images", tmp_path / "labels", return_X_y=True)
    assert [volume.shape for volume in X] == [VOLUME.shape] * 2


def test_single_channel_nnunet_layout_and_single_slice_directory(tmp_path):
    for case in ("a_001", "a_002"):
        save_nifti(tmp_path / "imagesTr" / f"{case}_0000.nii.gz", VOLUME)
        save_nifti(tmp_path / "labelsTr" / f"{case}.nii.gz", LABELS)
    assert len(load_volume_folder(tmp_path / "imagesTr", tmp_path / "labelsTr").data) == 2
    directories = save_slices(tmp_path / "stack", VOLUME), save_slices(tmp_path / "drawn", LABELS)
    assert_array_equal(load_volume_folder(*directories).target[0], LABELS)


def test_labels_are_reoriented_to_their_image(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(12):
        orientation = np.column_stack([rng.permutation(3), rng.choice([-1, 1], 3)])
        image = save_nifti(tmp_path / "images" / "a.nii", VOLUME, AFFINE)
        labels = save_nifti(tmp_path / "labels" / "a.nii", LABELS, AFFINE, orientation)
        assert_array_equal(load_volume_folder([image], [labels]).target[0], LABELS)


@pytest.mark.parametrize(
    ("labels", "affine_change", "cause"),
    [
        (LABELS[1:], np.eye(4) + 2 * np.eye(4, k=3), "shapes"),
        (LABELS, np.diag([1, 1, 2, 1]), "spacings"),
        (LABELS, np.eye(4) + np.eye(4, k=3), "affines"),
        (LABELS, np.diag([-1, 1, 1, 1]), "affines"),
    ],
)
def test_labels_on_another_grid_are_rejected(tmp_path, labels, affine_change, cause):
    save_nifti(tmp_path / "a.nii", VOLUME, AFFINE)
    save_nifti(tmp_path / "a_seg.nii", labels, AFFINE @ affine_change)
    with pytest.raises(ValueError, match=rf"a\.nii and .*a_seg\.nii.*different grids.*{cause}"):
        load_volume_folder(tmp_path, tmp_path)


def test_file_changed_since_loading_is_rejected(tmp_path):
    image = save_nifti(tmp_path / "a.nii", VOLUME, AFFINE)
    X = load_volume_folder([image], [save_nifti(tmp_path / "a_seg.nii", LABELS, AFFINE)]).data
    save_nifti(image, VOLUME, AFFINE, np.array([[0, -1], [1, 1], [2, 1]]))
    with pytest.raises(ValueError, match="has changed"):
        X[0]


def test_synthetic_volumes_have_the_same_objects_at_any_spacing():
    _, (fine,) = make_volumes(1, size=(36, 24, 24), random_state=0)
    _, (coarse,) = make_volumes(1, size=(12, 24, 24), spacing=(3, 1, 1), random_state=0)
    assert_array_equal(fine[1::3], coarse)
    assert np.unique(coarse).tolist() == [0, 1, 2]
