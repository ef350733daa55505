"""Instance segmentation of volumes."""

import nibabel
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import KDTree

from sksegment import InstanceSegmenter, export_onnx, load_model, runtime, save_model
from sksegment._data.affine_chain import AffineTransformChain
from sksegment._tasks.instance.flow_field import (
    FlowFieldTargets,
    compute_flow_field,
    compute_flow_field_loss,
)
from sksegment._tasks.instance.transforms import RandomAxisPermutation
from sksegment.instances import group_pixels
from sksegment.metrics import instance_score

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def make_balls(size, seed, pitch=8):
    """Return a volume of balls that overlap their neighbours, and its labels."""
    rng = np.random.default_rng(seed)
    centres = np.indices([length // pitch for length in size]).reshape(3, -1).T * pitch
    centres = centres + (pitch - 1) / 2 + rng.uniform(-1, 1, centres.shape)
    distances, indices = KDTree(centres).query(np.moveaxis(np.indices(size), 0, -1))
    labels = np.where(distances < 0.55 * pitch, indices + 1, 0)
    volume = (labels > 0) * (2 - distances / (0.4 * pitch)) + rng.normal(0, 0.05, size)
    return volume.astype(np.float32), labels


def make_field(labels):
    vectors, _, _ = compute_flow_field(torch.tensor(labels[None]), labels.max() + 1)
    return np.stack([labels > 0, *vectors[0]], axis=-1)


def write_nifti(path, values, spacing):
    nibabel.save(nibabel.Nifti1Image(values, np.diag([*spacing, 1.0])), path)
    return path


def make_segmenter(**params):
    defaults = {"width": 8, "patch_size": 16, "batch_size": 2, "max_epochs": 1, "random_state": 0}
    return InstanceSegmenter(score_threshold=0.4, device="cpu", **defaults | params)


VOLUME, LABELS = make_balls((16, 24, 32), seed=0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("training")
    X = [write_nifti(directory / "volume.nii", VOLUME, (1, 1, 1))]
    y = [write_nifti(directory / "labels.nii", LABELS.astype(np.int16), (1, 1, 1))]
    return make_segmenter(max_epochs=50, learning_rate=0.02).fit(X, y)


@pytest.mark.parametrize("seed", range(3))
def test_touching_balls_are_grouped_from_their_field(seed):
    _, labels = make_balls((16, 24, 32), seed)
    objects = group_pixels(make_field(labels), resolution=1)
    assert instance_score([labels], [objects["instances"]]) == 1


def test_field_with_thinner_slices_is_grouped_with_a_resolution_per_axis():
    field = make_field(LABELS).repeat(3, axis=0)
    objects = group_pixels(field, resolution=(3, 1, 1))
    assert instance_score([LABELS.repeat(3, axis=0)], [objects["instances"]]) == 1


def test_touching_balls_are_separated(model):
    volume, labels = make_balls((24, 16, 32), seed=1)
    (predicted,) = model.predict([volume])
    assert model.n_spatial_axes_ == 3
    assert predicted.max() == 24
    assert instance_score([labels], [predicted]) > 0.7


def test_tiles_leave_no_seams(model):
    volume, _ = make_balls((16, 16, 104), seed=2)
    expected = model.predict([volume])
    predicted = model.set_params(tile_size=32).predict([volume])
    model.set_params(tile_size="auto")
    assert instance_score(expected, predicted) == 1


def test_flipped_file_is_predicted_on_its_own_grid(model, tmp_path):
    original = write_nifti(tmp_path / "original.nii", VOLUME, (1, 1, 1))
    flipped = write_nifti(tmp_path / "flipped.nii", VOLUME[::-1], (-1, 1, 1))
    expected, predicted = model.predict([original, flipped])
    assert_array_equal(predicted[::-1], expected)


def test_resampled_file_gives_the_same_physical_volumes(model, tmp_path):
    original = write_nifti(tmp_path / "original.nii", VOLUME, (1, 1, 1))
    finer = write_nifti(tmp_path / "finer.nii", VOLUME.repeat(2, axis=1), (1, 0.5, 1))
    expected, predicted = model.predict([original, finer])
    assert predicted.shape == (16, 48, 32)
    assert predicted.max() == expected.max()
    assert_allclose(0.5 * np.count_nonzero(predicted), np.count_nonzero(expected), rtol=0.05)


def test_model_file_predicts_the_same(model, tmp_path):
    save_model(model, tmp_path / "model.sks")
    (predicted,) = load_model(tmp_path / "model.sks").predict([VOLUME])
    assert_array_equal(predicted, model.predict([VOLUME])[0])


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 0.5, 0.75])
def test_exported_model_predicts_the_same(scale, tmp_path):
    fitted = make_segmenter(scale=scale, max_epochs=20, learning_rate=0.02).fit([VOLUME], [LABELS])
    export_onnx(fitted, tmp_path / "model.onnx")
    expected = fitted.predict([VOLUME])
    assert expected[0].any()
    assert_array_equal(
        runtime.load_model(tmp_path / "model.onnx").predict([VOLUME])[0], expected[0]
    )


def test_flow_across_labelled_slices_has_zero_gradient():
    ids = torch.full((1, *LABELS.shape), -1)
    ids[0, 3::8] = torch.tensor(LABELS[3::8])
    logits = torch.full((1, 4, *LABELS.shape), 0.3, requires_grad=True)
    targets = FlowFieldTargets(ids, 1, torch.zeros(25, dtype=int), torch.ones(1), True)
    compute_flow_field_loss(logits, targets, median_area=50).backward()
    assert not logits.grad[:, 1].any()
    assert_array_equal(logits.grad[:, 2] != 0, ids > 0)


@pytest.mark.slow
def test_labelled_slices_train_a_model_of_whole_objects():
    volume, labels = make_balls((32, 24, 24), seed=3)
    sparse = np.full_like(labels, -1)
    sparse[::3] = labels[::3]
    fitted = make_segmenter(max_epochs=80, learning_rate=0.02).fit([volume], [sparse])
    assert fitted.predict([VOLUME])[0].max() == 24


def test_axis_permutation_keeps_physical_lengths():
    chain = AffineTransformChain.create_identity(np.tile([4, 16, 24], (40, 1)))
    transform = RandomAxisPermutation((2, 1, 1), (0, 1, 2))
    sizes = transform.extend_chain(chain, np.random.default_rng(0)).sizes
    assert len(np.unique(sizes, axis=0)) == 6
    assert (np.sort(sizes * (2, 1, 1)) == (8, 16, 24)).all()


def test_classes_and_spacing_are_applied(tmp_path):
    path = write_nifti(tmp_path / "volume.nii", VOLUME, (1, 1, 2))
    y = [{"instances": LABELS, "labels": ["odd", "even"] * 12}]
    fitted = make_segmenter(spacing=2, preset="accurate", patch_size=(8, 8, 8)).fit([path], y)
    assert fitted.spacing_ == (2, 2, 2)
    assert fitted.classes_.tolist() == ["even", "odd"]
    assert fitted.predict([path])[0]["instances"].shape == LABELS.shape


@pytest.mark.parametrize(
    ("params", "index", "message"),
    [
        ({"network": "mask_rcnn"}, slice(None), "network is for 2-D images"),
        ({"patch_size": (16, 16)}, slice(None), "labels have 3 axes"),
        ({"spacing": 2}, 4, "spacing is for volumes"),
    ],
)
def test_parameters_for_other_axes_are_rejected(params, index, message):
    with pytest.raises(ValueError, match=message):
        make_segmenter(**params).fit([VOLUME[index]], [LABELS[index]])
