"""VolumeSegmenter: automatic configuration, and invariance to how volumes are stored."""

import copy

import nibabel
import numpy as np
import onnxruntime
import pytest
import tifffile
from helpers import TINY_ENCODER, have_equal_weights
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from volume_files import (
    AFFINE,
    TURNED,
    save_imagej,
    save_nifti,
    save_niftis,
    save_ome,
    save_slices,
)

from sksegment import (
    UNetSegmenter,
    VolumeSegmenter,
    export_onnx,
    load_model,
    predict_to_folder,
    save_model,
)
from sksegment._preprocessing import alignment
from sksegment.datasets import load_volume_folder, make_shapes, make_volumes, read_volume
from sksegment.metrics import dice_score, dice_scorer
from sksegment.transforms import RandomAffine, RandomCrop, RandomFlip, RescaleIntensity

SIZE = (16, 20, 24)
X, Y = make_volumes(6, SIZE, noise=10, random_state=0)
#: Stored from right to left, so that the network's axes are both permuted and reversed.
LAS_AFFINE = np.diag([-1.0, 1, 1, 1])


def make_tiny_segmenter(**params):
    defaults = {"width": 4, "max_epochs": 1, "batch_size": 2, "random_state": 0}
    return VolumeSegmenter(**defaults | TINY_ENCODER | params)


def make_converging_segmenter(**params):
    return make_tiny_segmenter(**{"width": 8, "max_epochs": 12, "learning_rate": 0.01} | params)


def make_nifti_dataset(directory, X=X, Y=Y, affine=LAS_AFFINE, reorientation=None):
    return load_volume_folder(*save_niftis(directory, X, Y, affine, reorientation), return_X_y=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_converging_segmenter().fit(*make_nifti_dataset(tmp_path_factory.mktemp("training")))


def test_score_is_invariant_to_intensity_scale(model):
    volumes, labels = make_volumes(3, (21, 18, 27), noise=10, random_state=1)
    score = model.score(volumes, labels)
    assert score > 0.8
    assert (
        score == dice_score(labels, model.predict(volumes)) == dice_scorer(model, volumes, labels)
    )
    rescaled = [volumes[0] * 1e4, volumes[1] / 1e3, volumes[2].astype(np.int16)]
    assert model.score(rescaled, labels) == pytest.approx(score, abs=0.005)


def test_results_are_invariant_to_orientation(model, tmp_path):
    original, reoriented = (
        make_nifti_dataset(tmp_path / "original"),
        make_nifti_dataset(tmp_path / "reoriented", reorientation=TURNED),
    )
    expected = model.predict_proba(original[0][:1])[0]
    assert_array_equal(model.predict_proba(X[:1])[0], expected)
    probabilities = model.predict_proba(reoriented[0][:1])[0]
    assert_array_equal(probabilities, nibabel.apply_orientation(expected, TURNED))
    reoriented_labels = sorted((tmp_path / "reoriented" / "labels").iterdir())
    score = model.score(*original)
    assert model.score(*reoriented) == model.score(original[0], reoriented_labels) == score
    assert dice_scorer(model, original[0], reoriented_labels) == score
    assert have_equal_weights(
        make_tiny_segmenter().fit(*reoriented),
        make_tiny_segmenter().fit(original[0], reoriented_labels),
    )


def test_predictions_agree_across_spacings(model, tmp_path):
    fine_data = make_volumes(6, (32, 20, 72), spacing=(0.5, 1, 1 / 3), noise=0, random_state=0)
    fine_data = make_nifti_dataset(
        tmp_path / "fine", *fine_data, LAS_AFFINE @ np.diag([0.5, 1, 1 / 3, 1])
    )
    predicted = model.predict(fine_data[0][:1])[0]
    assert predicted.shape == (32, 20, 72)
    assert (predicted[::2, :, 1::3] == model.predict(X[:1])[0]).mean() > 0.96
    assert model.score(*fine_data) > 0.8
    micron_path = save_nifti(tmp_path / "microns.nii", X[0], np.diag([1e3, 1e3, 1e3, 1]))
    with pytest.raises(ValueError, match=r"microns\.nii.*spacing or its unit"):
        model.predict([micron_path])


def test_arrays_are_resampled_like_the_training_files(tmp_path):
    volumes, labels = make_nifti_dataset(tmp_path, X[:2], Y[:2])
    model = make_tiny_segmenter(spacing=2).fit(volumes, labels)
    assert model.input_size_ == (16, 8, 8)
    assert_array_equal(model.predict_proba(X[:1])[0], model.predict_proba(volumes[:1])[0])


def test_mixed_voxel_grids_are_aligned_with_labels(tmp_path):
    fine_data = make_volumes(2, (32, 20, 24), spacing=(0.5, 1, 1), noise=10, random_state=2)
    save_niftis(tmp_path / "a", X[:3], Y[:3], LAS_AFFINE)
    save_niftis(tmp_path / "b", *fine_data, np.diag([0.5, 1, 1, 1]), TURNED)
    data = load_volume_folder(tmp_path / "*/images/*", tmp_path / "*/labels/*", return_X_y=True)
    model = make_converging_segmenter(early_stopping=True, n_iter_no_change=99).fit(*data)
    assert model.spacing_ == (1, 1, 1)
    assert model.orientation_ == "LAS"
    assert model.history_["val_score"].max() > 0.75
    assert model.score(data[0][3:], data[1][3:]) > 0.75


@pytest.mark.parametrize(
    ("size", "spacing", "patch_size", "architecture"),
    [
        ((20, 32, 32), (1, 1, 1), (32, 32, 16), {"poolings": [[2, 2, 2], [2, 2, 2], [2, 2, 1]]}),
        ((32, 32, 16), (1, 1, 2), (16, 32, 32), {"poolings": [[1, 2, 2], [2, 2, 2], [2, 2, 2]]}),
        ((32, 14, 32), (1, 4, 1), (32, 4, 32), {"network": "slices", "axis": 1}),
        ((5, 32, 32), (1, 1, 1), (32, 32, 4), {"network": "slices", "axis": 2}),
    ],
)
def test_architecture_depends_on_size_and_spacing(
    tmp_path, size, spacing, patch_size, architecture
):
    volumes, labels = make_volumes(1, size, spacing=spacing, random_state=0)
    model = make_tiny_segmenter().fit(
        *make_nifti_dataset(tmp_path, volumes, labels, np.diag([*spacing, 1]))
    )
    assert model.input_size_ == patch_size
    assert architecture.items() <= model.architecture_.items()
    assert model.predict(volumes)[0].shape == size


def test_thick_slices_are_learned_and_predicted_equally_across_slabs():
    spacing = (4, 1, 1)
    volumes, labels = make_volumes(3, (6, 32, 32), spacing=spacing, noise=10, random_state=0)
    model = make_converging_segmenter(width=4, spacing=spacing, max_epochs=20).fit(volumes, labels)
    assert model.score(volumes, labels) > 0.7
    # A long stack is split into slabs, and the compared slices are in different ones.
    (probabilities,) = model.predict_proba([np.tile(volumes[0], (5, 1, 1))])
    assert np.abs(probabilities[1:5] - probabilities[19:23]).mean() < 0.01
    assert_allclose(probabilities[1:5], probabilities[13:17], atol=1e-4)


def test_hounsfield_units_are_not_normalized_per_volume():
    """The two organs differ by a few units, and the amount of air varies between scans."""
    rng = np.random.default_rng(0)
    scans = [np.choose(y, [40, 70, 10]) + rng.normal(0, 4, SIZE) for y in Y]
    labels = [y.copy() for y in Y]
    for index, (scan, mask) in enumerate(zip(scans, labels)):
        scan[: 1 + index] = -1000
        mask[: 1 + index] = 0
    scans = [scan.astype(dtype) for scan, dtype in zip(scans, [np.int16, np.float32] * 3)]
    model = make_converging_segmenter(max_epochs=36).fit(scans, labels)
    assert model.intensity_step_ is None
    assert model.score(scans, labels) > 0.8
    with pytest.raises(ValueError, match="cannot change intensity"):
        model.set_params(warm_start=True, intensity="volume").fit(scans, labels)


def test_sparse_slice_labels_require_other_slices_to_be_unlabelled():
    sparse_labels = [y * (np.arange(20) % 4 == 2)[:, None].astype(np.uint8) for y in Y]
    with pytest.raises(ValueError, match=r"separate slices along axis 1.*axis=\(0, 2\)"):
        make_tiny_segmenter().fit(X, sparse_labels)
    partial_labels = [
        np.where(y.any(axis=(0, 2), keepdims=True), y.astype(int), -1) for y in sparse_labels
    ]
    assert make_converging_segmenter().fit(X, partial_labels).score(X, Y) > 0.75


def test_tiled_prediction_matches_untiled(model, monkeypatch):
    volume = np.tile(X[0], (4, 2, 3))
    (untiled,) = model.predict_proba([volume])
    tiled_model = copy.copy(model).set_params(tile_size=32)
    (tiled,) = tiled_model.predict_proba([volume])
    # The receptive field slightly exceeds a tile's context, which changes low-confidence voxels.
    assert 0 < np.abs(untiled - tiled).max() < 0.1
    assert (tiled.argmax(axis=-1) == untiled.argmax(axis=-1)).mean() > 0.9995
    # A large volume is normalized per tile, with statistics from a subsample of its voxels.
    monkeypatch.setattr(alignment, "_MIN_WINDOWED_VOXELS", 0)
    assert (tiled_model.predict([volume])[0] == untiled.argmax(axis=-1)).mean() > 0.998


@pytest.mark.parametrize("spacing", [(2, 1, 1), (1, 0.5, 2)])
def test_tiled_prediction_matches_untiled_after_reorientation_and_resampling(
    model, tmp_path, spacing
):
    # At the model's spacing of 1 mm, tile_size=32 splits the first and the last axis.
    size = tuple(round(length / step) for length, step in zip((72, 24, 104), spacing))
    volume = make_volumes(1, size, spacing=spacing, noise=10, random_state=3)[0][0]
    affine = LAS_AFFINE @ np.diag([*spacing, 1])
    original_path = save_nifti(tmp_path / "original.nii", volume, affine)
    path = save_nifti(tmp_path / "reoriented.nii", volume, affine, TURNED)
    untiled = nibabel.apply_orientation(model.predict_proba([original_path])[0], TURNED)
    assert_array_equal(model.predict_proba([path])[0], untiled)

    tiled_model = copy.copy(model).set_params(tile_size=32)
    (probabilities,) = tiled_model.predict_proba([path])
    (mask,) = tiled_model.predict([path])
    assert mask.shape == nibabel.load(path).shape
    assert np.unique(mask).tolist() == [0, 1, 2]
    assert_array_equal(mask, probabilities.argmax(axis=-1))
    errors = np.abs(probabilities - untiled)
    # Limited context causes small errors. A maximum of 0 would mean that there was one tile.
    assert 0 < errors.max() < 0.2
    assert (mask == model.predict([path])[0]).mean() > 0.999


def test_pipeline_supports_grid_search_and_saving(tmp_path):
    steps = [RescaleIntensity(), RandomFlip(depth=True), RandomAffine(10), RandomCrop((16, 16, 24))]
    grid = {"volumesegmenter__learning_rate": [1e-7, 0.01]}
    folds = [([0, 1, 2, 3], [4, 5])]
    pipeline = make_pipeline(*steps, make_converging_segmenter(max_epochs=8))
    volumes, labels = make_nifti_dataset(tmp_path)
    search = GridSearchCV(pipeline, grid, scoring=dice_scorer, cv=folds).fit(volumes, labels)
    assert search.best_score_ > 0.7
    save_model(search.best_estimator_, tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    output_paths = predict_to_folder(loaded, tmp_path / "images", tmp_path / "predicted")
    assert_array_equal(read_volume(output_paths[2]), search.predict(volumes[2:3])[0])


def test_warm_start_keeps_voxel_space_and_adds_class(model):
    refitted = copy.deepcopy(model).set_params(warm_start=True, max_epochs=1, learning_rate=1e-5)
    labels = [y.copy() for y in Y]
    labels[0][:2, :2, :2] = 3
    refitted.fit(X, labels)
    assert (refitted.orientation_, refitted.spacing_) == ("LAS", (1, 1, 1))
    assert refitted.classes_.tolist() == [0, 1, 2, 3]
    assert dice_score(Y, refitted.predict(X), labels=[1, 2]) > 0.7


@pytest.mark.slow
def test_exported_model_matches_predict(model, tmp_path):
    export_onnx(model, tmp_path / "model.onnx")
    batch = np.array(make_volumes(3, (13, 22, 17), random_state=1)[0])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    labels, probabilities = session.run(None, {"images": batch})
    assert_allclose(probabilities, model.predict_proba(batch), atol=1e-3)
    assert (labels == model.predict(batch)).mean() > 0.999


def test_nifti_outputs_keep_input_geometry_and_overwrite_only_outputs(model, tmp_path):
    source = save_nifti(tmp_path / "in" / "sub" / "case_0000.nii.gz", X[0], AFFINE, TURNED)
    output_directory = tmp_path / "in" / "out"
    (path,) = model.predict_to_folder(tmp_path / "in", output_directory, proba=True)
    assert path == output_directory / "sub" / "case.nii.gz"
    output_image = nibabel.load(path)
    assert_array_equal(output_image.affine, nibabel.load(source).affine)
    assert output_image.header.get_zooms() == nibabel.load(source).header.get_zooms()
    assert_array_equal(output_image.dataobj, model.predict([source])[0])
    probabilities = read_volume(path.with_name("case_probabilities.nii.gz"))
    assert_array_equal(probabilities, model.predict_proba([source])[0])

    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.predict_to_folder(tmp_path / "in", output_directory)
    assert model.predict_to_folder(tmp_path / "in", output_directory, overwrite=True) == [path]
    save_nifti(path, Y[0], AFFINE)
    with pytest.raises(FileExistsError, match="did not write"):
        model.predict_to_folder(source.parent, output_directory / "sub", overwrite=True)


def test_output_format_matches_input_format(tmp_path):
    volume = (255 * X[0].clip(0) / X[0].max()).astype(np.uint8)
    model = make_tiny_segmenter().fit([volume], Y[:1])
    (expected,) = model.predict([volume])
    save_slices(tmp_path / "in" / "slices", volume)
    (tmp_path / "in" / "stacks").mkdir()
    save_imagej(tmp_path / "in" / "stacks" / "a.tif", volume)
    save_ome(tmp_path / "in" / "stacks" / "b.ome.tif", volume)
    tifffile.imwrite(tmp_path / "in" / "stacks" / "c.tif", volume)
    for _ in range(2):
        paths = model.predict_to_folder(
            tmp_path / "in", tmp_path / "out", overwrite=True, proba=True
        )
    assert [path.name for path in paths] == ["slices", "a.tif", "b.ome.tif", "c.tif"]
    assert dice_score([expected] * 4, paths) == 1
    for path, tiff_format in zip(paths[1:], ["imagej", "ome", "shaped"]):
        with tifffile.TiffFile(path) as tiff:
            assert tiff_format in tiff.flags
        spacing = read_volume(path, return_spacing=True)[1]
        assert spacing == (None if tiff_format == "shaped" else (2, 0.5, 0.25))
    assert read_volume(paths[1].with_name("a_probabilities.tif")).shape == (*SIZE, 3)
    (slice_directory,) = model.predict_to_folder(tmp_path / "in" / "slices", tmp_path / "single")
    assert (slice_directory / "slice15.png").exists()


def test_one_file_per_channel(tmp_path):
    paths = [
        [
            save_nifti(tmp_path / "in" / f"{index}_000{band}.nii", volume * (1 + band))
            for band in (0, 1)
        ]
        for index, volume in enumerate(X[:2])
    ]
    model = make_tiny_segmenter().fit(paths, Y[:2])
    output_paths = model.predict_to_folder(tmp_path / "in", tmp_path / "out")
    assert [path.name for path in output_paths] == ["0.nii", "1.nii"]
    assert_array_equal(
        read_volume(output_paths[1]), model.predict([np.stack([X[1], 2 * X[1]], -1)])[0]
    )
    with pytest.raises(ValueError, match="Expected 2 band"):
        model.predict(X)


def test_dimension_mismatch_error_names_correct_estimator(tmp_path):
    images, masks = make_shapes(2, 16, random_state=0)
    for images_2d in (images, list(images), images[..., 0]):
        with pytest.raises(ValueError, match="UNetSegmenter"):
            make_tiny_segmenter().fit(images_2d, masks)
    with pytest.raises(ValueError, match="VolumeSegmenter"):
        UNetSegmenter().fit(*make_nifti_dataset(tmp_path))
    with pytest.raises(ValueError, match="sample 1 is 16 x 20 x 24 but"):
        make_tiny_segmenter().fit(X[:2], [Y[0], Y[1][1:]])
