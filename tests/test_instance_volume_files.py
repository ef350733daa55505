"""Label volumes of instances in loaders, metrics and plots."""

import h5py
import matplotlib.pyplot as plt
import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
import zarr
from PIL import Image
from scipy import ndimage
from sklearn.base import BaseEstimator

from sksegment.datasets import load_instance_folder, load_volume_folder, make_volumes
from sksegment.metrics import (
    evaluate_instances,
    instance_score,
    instance_scorer,
    panoptic_quality_score,
)
from sksegment.plot import plot_instance_errors, plot_instances, plot_volume

SIZE = (16, 20, 24)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def make_balls(count=9, seed=0, size=SIZE):
    (volume,), (ids,) = make_volumes(
        1, size, target="instances", n_objects=count, random_state=seed
    )
    return volume, ids


def write_volume(path, values):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".tif":
        tifffile.imwrite(path, values, metadata={"axes": "ZYX"})
    elif path.suffix == ".gz":
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), path)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["data"] = values
    elif path.suffix == ".zarr":
        zarr.create_array(path, data=values)
    else:
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(values), path)
    return path


def write_flipped_nifti(path, values):
    """Write the voxels of `write_volume` at the same world coordinates, with axis 0 reversed."""
    path.parent.mkdir(exist_ok=True)
    affine = np.diag([-1.0, 1, 1, 1])
    affine[0, 3] = len(values) - 1
    nibabel.save(nibabel.Nifti1Image(values[::-1], affine), path)
    return path


def load_pair(directory, volume, ids, suffix=".tif"):
    write_volume(directory / "images" / f"a{suffix}", volume)
    write_volume(directory / "labels" / f"a{suffix}", ids)
    return load_instance_folder(directory / "images", directory / "labels", return_X_y=True)


@pytest.mark.parametrize(("count", "size"), [(2, SIZE), (9, SIZE), (300, (48, 48, 48))])
def test_make_volumes_draws_the_requested_number_of_touching_balls(count, size):
    volume, ids = make_balls(count, size=size)
    assert np.unique(ids).tolist() == list(range(count + 1))
    assert ndimage.label(ids > 0, np.ones((3, 3, 3)))[1] <= 1 + count // 10
    assert volume[ids > 0].mean() > 1.5 * volume[ids == 0].mean()


def test_make_volumes_draws_the_same_balls_at_another_spacing():
    options = {"target": "instances", "random_state": 0}
    _, (fine,) = make_volumes(1, (24, 20, 20), **options)
    _, (coarse,) = make_volumes(1, (8, 20, 20), spacing=(3, 1, 1), **options)
    np.testing.assert_array_equal(coarse, fine[1::3])


@pytest.mark.parametrize("suffix", [".tif", ".nii.gz", ".nrrd", ".mha", ".h5", ".zarr"])
def test_loader_keeps_the_ids_of_each_format(tmp_path, suffix):
    volume, ids = make_balls()
    ids = np.array([0, 255, *range(70_000, 70_008)], np.int32)[ids]
    X, L = load_pair(tmp_path, volume, ids, suffix)
    np.testing.assert_array_equal(X[0], volume)
    np.testing.assert_array_equal(L[0], ids)


def test_loader_pairs_the_datasets_of_one_store(tmp_path):
    volume, ids = make_balls()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["raw"], file["label"] = volume, ids
        file.attrs["element_size_um"] = [2, 1, 1]
    dataset = load_instance_folder(tmp_path, tmp_path)
    np.testing.assert_array_equal(dataset.target[0], ids)
    assert dataset.spacing.tolist() == [[2, 1, 1]]


def test_loader_reads_directories_of_slices(tmp_path):
    _, ids = make_balls()
    ids = np.where(ids == 9, 255, ids).astype(np.uint8)
    for name in ("images", "labels"):
        (tmp_path / name / "a").mkdir(parents=True)
        for index, pixels in enumerate(ids):
            Image.fromarray(pixels).save(tmp_path / name / "a" / f"{index}.png")
    dataset = load_volume_folder(tmp_path / "images", tmp_path / "labels", target="instances")
    np.testing.assert_array_equal(dataset.target[0], ids)


def test_segments_with_one_name_are_separate_objects(tmp_path):
    volume, ids = make_balls(3)
    write_volume(tmp_path / "a.nrrd", volume)
    image = SimpleITK.GetImageFromArray(ids.astype(np.uint8))
    for index in range(3):
        image.SetMetaData(f"Segment{index}_Name", "nucleus")
        image.SetMetaData(f"Segment{index}_LabelValue", str(index + 1))
    SimpleITK.WriteImage(image, tmp_path / "a.seg.nrrd")
    dataset = load_instance_folder([tmp_path / "a.nrrd"], [tmp_path / "a.seg.nrrd"])
    np.testing.assert_array_equal(dataset.target[0], ids)


@pytest.mark.parametrize("axis", [None, 0, 2])
def test_loader_rejects_class_masks_but_not_sparse_slices(tmp_path, axis):
    ids = np.zeros((24, 24, 24), np.int32)
    for index, corner in enumerate(np.ndindex(3, 3, 3), 1):
        ids[tuple(slice(8 * start, 8 * start + 6) for start in corner)] = index
    if axis is not None:
        np.moveaxis(ids, axis, 0)[::2] = -1
    _, L = load_pair(tmp_path, ids.astype(np.float32), ids)
    np.testing.assert_array_equal(L[0], ids)
    with pytest.raises(ValueError, match="Class masks are for VolumeSegmenter"):
        load_pair(tmp_path, ids.astype(np.float32), ids.clip(max=1))


def test_loader_rejects_ids_that_wrap_around(tmp_path):
    volume, ids = make_balls(300, size=(48, 48, 48))
    with pytest.raises(ValueError, match="wrap around after 255"):
        load_pair(tmp_path, volume, ids.astype(np.uint8))


def test_loader_rejects_another_shape(tmp_path):
    volume, ids = make_balls()
    with pytest.raises(ValueError, match="different grids"):
        load_pair(tmp_path, volume, ids[1:])


@pytest.mark.parametrize("seed", range(4))
def test_scores_match_a_brute_force_reference(seed):
    _, true = make_balls(seed=seed)
    predicted = np.roll(true, 1, axis=seed % 3)
    predicted[predicted == 2] = 1
    iou = np.array(
        [
            [np.sum((true == i) & (predicted == j)) / np.sum((true == i) | (predicted == j))]
            for i in range(1, 10)
            for j in range(1, 10)
        ]
    )
    matched = iou[iou >= 0.5]
    assert instance_score([true], [predicted], iou_threshold=0.5) == pytest.approx(
        len(matched) / (17 - len(matched))
    )
    assert panoptic_quality_score([true], iter([predicted])) == pytest.approx(matched.sum() / 8.5)
    report = evaluate_instances(true[None], [{"instances": predicted}])
    assert report.per_image[["n_true", "n_predicted"]].to_numpy().tolist() == [[9, 8]]


def test_scores_skip_unlabelled_slices():
    _, predicted = make_balls()
    true = np.full_like(predicted, -1)
    true[4] = predicted[4]
    assert 0 < len(np.unique(true[4])) - 1 < 9
    assert instance_score([true], [predicted]) == 1


class ConstantPredictor(BaseEstimator):
    def __init__(self, ids):
        self.ids = ids

    def predict(self, X):
        return [self.ids]


def test_flipped_label_files_are_reoriented(tmp_path):
    volume, ids = make_balls()
    image = write_volume(tmp_path / "images" / "a.nii.gz", volume)
    flipped = write_flipped_nifti(tmp_path / "labels" / "a.nii.gz", ids)
    upright = write_volume(tmp_path / "predicted.nii.gz", ids)
    assert instance_score(flipped, upright) == 1
    assert instance_score([{"instances": flipped}], [upright]) == 1
    assert instance_scorer(ConstantPredictor(ids), [image], [flipped]) == 1
    _, L = load_instance_folder(image.parent, flipped.parent, return_X_y=True)
    assert evaluate_instances(L[0], ids).per_image["n_true"].tolist() == [9]
    assert instance_score(L[0], ids) == 1


def test_plot_instances_draws_three_slices_in_physical_proportions():
    volume, ids = make_balls()
    axes = plot_instances(volume, ids, ids * (ids > 1), voxel=(8, 9, 10), spacing=(3, 1, 1))
    assert axes[1, 2].get_title() == "Prediction: 8 objects\naxis 2, slice 10"
    assert [ax.get_aspect() for ax in axes[0]] == [1, 3, 3]
    colors = set()
    for ax, expected in zip(axes[0], (ids[8], ids[:, 9], ids[..., 10])):
        fill = np.asarray(ax.images[-1].get_array())
        np.testing.assert_array_equal(fill[..., 3] > 0, expected > 0)
        colors |= set(zip(expected.ravel(), map(bytes, fill.reshape(-1, 4))))
    assert len(colors) == len(dict(colors)) == len(set(dict(colors).values()))


def test_plot_volume_recognizes_instances():
    volume, ids = make_balls()
    assert plot_volume(volume, ids)[0, 0].get_title().startswith("Truth, ")
    for axes in (
        plot_volume(volume, {"instances": ids}),
        plot_volume(volume, ids, target="instances"),
    ):
        assert axes[0, 0].get_title().startswith("Truth: 9 objects")
    axes = plot_volume(*make_balls(40, size=32))
    assert axes[0, 0].get_title().startswith("Truth: 40 objects")


def test_plot_instance_errors_matches_in_three_dimensions():
    volume, ids = make_balls()
    axes = plot_instance_errors(volume, ids, ids * (ids > 2))
    texts = [text.get_text() for text in axes[2].get_legend().get_texts()]
    assert texts == ["7 matched", "2 missed", "0 spurious"]
