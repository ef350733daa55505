import numpy as np
import pytest
import torch
from helpers import have_equal_weights, make_fast_estimator
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from sksegment import BoxDetector
from sksegment.datasets import make_shapes
from sksegment.metrics import average_precision_score
from sksegment.transforms import RandomFlip, Resize

X, y = make_shapes(6, target="boxes", random_state=0)


@pytest.mark.parametrize("network", ["dense", "regression", "ssd", "faster_rcnn"])
@pytest.mark.slow
def test_every_network_learns_shapes(network):
    images, table = make_shapes(140, 48, target="box", random_state=0)
    encoder = {} if network == "regression" else {"encoder": "test_resnet", "pretrained": False}
    model = BoxDetector(
        network=network, max_epochs=8 if network == "faster_rcnn" else 20, random_state=0, **encoder
    )
    assert model.fit(images[:120], table[:120]).predict(images[120:]).shape == (20, 5)
    assert model.score(images[120:], table[120:]) > 0.5


@pytest.mark.slow
def test_boxes_are_in_input_image_coordinates(weights):
    small, large = (
        make_shapes(30, size, target="boxes", max_objects=2, random_state=0)
        for size in ((48, 64), (150, 110))
    )
    images, target = [*small[0], *large[0]], [*small[1], *large[1]]
    detector = BoxDetector(max_epochs=15, random_state=0)
    model = make_pipeline(Resize(64), RandomFlip(), detector).fit(images, target)
    assert average_precision_score(target, model.predict(images), iou_threshold=0.5) > 0.9
    score = model.score(images, target)
    assert model.set_params(boxdetector__score_threshold=0.99).score(images, target) == score


@pytest.mark.parametrize("network", ["dense", "ssd", "faster_rcnn"])
@pytest.mark.parametrize("labels", [[0, 90], ["cat", "dog"]])
def test_fit_accepts_empty_images_and_arbitrary_labels(network, labels):
    target = [{"boxes": [], "labels": []}] * 4 + [
        {"boxes": [[5, 5, 30, 30]], "labels": [label]} for label in labels
    ]
    model = make_fast_estimator(
        "BoxDetector", network=network, batch_size=2, score_threshold=0
    ).fit(X, target)
    assert_array_equal(model.classes_, labels)
    predicted = model.predict(X)[0]
    assert len(predicted["labels"])
    assert set(predicted["labels"]) <= set(labels)
    assert (np.diff(predicted["scores"]) <= 0).all()
    assert model.set_params(score_threshold=1).predict(X)[0]["boxes"].shape == (0, 4)


def test_auto_class_weights_are_clipped_root_of_inverse_frequency():
    labels = [0] * 100 + [1] * 25 + [2]
    target = [{"boxes": [[5, 5, 30, 30]] * len(labels), "labels": labels}]
    weights = make_fast_estimator("BoxDetector").fit(X[:1], target).class_weight_
    assert_allclose(weights / weights[0], [1, 2, 4])
    assert weights[labels].mean() == pytest.approx(1)


@pytest.mark.filterwarnings("error:A callback changed")
@pytest.mark.slow
def test_fit_resumes_exactly_during_regularization_ramp(weights, tmp_path):
    def interrupt_fit(model):
        if len(model.history_) == 8:
            raise KeyboardInterrupt

    model = BoxDetector(max_epochs=10, random_state=0, device="cpu")
    uninterrupted = clone(model).fit(X[:4], y[:4])
    with pytest.raises(KeyboardInterrupt):
        model.set_params(checkpoint_dir=tmp_path, callbacks=interrupt_fit).fit(X[:4], y[:4])
    assert have_equal_weights(model.set_params(callbacks=None).fit(X[:4], y[:4]), uninterrupted)


def test_tensor_targets_equal_array_targets():
    tensors = [{key: torch.tensor(value) for key, value in entry.items()} for entry in y]
    assert have_equal_weights(
        make_fast_estimator("BoxDetector").fit(X, tensors),
        make_fast_estimator("BoxDetector").fit(X, y),
    )


def test_array_target_accepts_string_labels():
    table = [["cat", 5, 5, 30, 30], ["dog", 10, 10, 50, 40]]
    predicted = make_fast_estimator("BoxDetector").fit(X[:2], table).predict(X)
    assert set(predicted[:, 0]) <= {"cat", "dog"}


@pytest.mark.parametrize(
    ("box", "message"),
    [
        ([30, 30, 10, 10], "convert_boxes"),
        ([0.1, 0.1, 0.5, 0.5], "normalised"),
        ([70, 70, 90, 90], "outside"),
        ([1, 1, np.nan, 5], "finite"),
    ],
)
def test_invalid_boxes_are_rejected(box, message):
    with pytest.raises(ValueError, match=message):
        make_fast_estimator("BoxDetector").fit(X[:1], [{"boxes": [box], "labels": [0]}])


def test_boxes_are_clipped_and_empty_boxes_dropped():
    def make_target(*boxes):
        return [{"boxes": boxes, "labels": [0] * len(boxes)}] * 2

    with pytest.warns(UserWarning, match="Dropped 2 box") as caught:
        model = make_fast_estimator("BoxDetector").fit(
            X[:2], make_target([-1, 5, 65, 30], [9, 9, 9, 20])
        )
    assert sum("Dropped" in str(warning.message) for warning in caught) == 1
    assert_array_equal(
        model.history_["loss"],
        make_fast_estimator("BoxDetector").fit(X[:2], make_target([0, 5, 64, 30])).history_["loss"],
    )


def test_regression_rejects_multiple_objects():
    with pytest.raises(ValueError, match='Use network="dense"'):
        BoxDetector(network="regression").fit(X, y)


def test_class_with_only_crowd_boxes_is_rejected():
    entry = {"boxes": [[5, 5, 30, 30]] * 2, "labels": ["pipe", "rust"], "iscrowd": [0, 1]}
    with pytest.raises(ValueError, match=r'rust is marked "iscrowd".*crowds="objects"'):
        make_fast_estimator("BoxDetector").fit(X[:1], [entry])
    with pytest.warns(UserWarning, match="Skipped 1 box"):
        make_fast_estimator("BoxDetector").fit(X[:1], [entry | {"labels": ["pipe", "pipe"]}])


def test_mse_box_loss_compares_corner_and_size():
    model = BoxDetector(network="regression", box_loss="mse", box_weight=3, augment=False)
    model.set_params(image_size=64, learning_rate=1e-12, batch_size=2, max_epochs=1)
    model.fit(X[[0, 0]], [[1, 8, 16, 40, 32]] * 2)
    images = torch.as_tensor(X[[0, 0]]).movedim(-1, 1)
    x1, y1, x2, y2 = model.module_.cpu().train()(images, raw=True)[1][0].tolist()
    errors = np.subtract([x1, y1, y2 - y1, x2 - x1], np.divide([8, 16, 16, 32], 64))
    # With one class, the cross-entropy is 0.
    assert model.history_["loss"][0] == pytest.approx(3 * np.mean(errors**2), rel=0.02)
    with pytest.raises(ValueError, match='network="regression" only'):
        BoxDetector(box_loss="mse").fit(X, y)


@pytest.mark.parametrize("network", ["ssd", "faster_rcnn"])
def test_torchvision_networks_keep_float32_boxes_and_warm_start_classes(network):
    model = make_fast_estimator(
        "BoxDetector", network=network, image_size=64, max_epochs=1, precision="bfloat16"
    )
    model.fit(X[:2], [[1, 5, 5, 30, 30], [3, 9, 9, 50, 40]])
    box = model.predict(X[:1])[0, 1:]
    assert (torch.tensor(box).bfloat16().double().numpy() != box).any()

    previous_state = model.module_.cpu().state_dict()
    model.set_params(warm_start=True, learning_rate=1e-12, precision="float32")
    new_state = model.fit(X[:2], [[2, 5, 5, 30, 30]] * 2).module_.cpu().state_dict()
    resized_keys = [
        key for key in previous_state if previous_state[key].shape != new_state[key].shape
    ]
    assert resized_keys
    for key in resized_keys:
        group_count = 1 if network == "faster_rcnn" else len(previous_state[key]) // 3
        previous_rows = new_state[key].reshape(group_count, 4, -1)[:, [0, 1, 3]]
        assert_allclose(previous_rows, previous_state[key].reshape(group_count, 3, -1), atol=1e-6)
    with pytest.raises(ValueError, match="room for 100 boxes"):
        model.set_params(max_detections=200).predict(X[:1])
    scene = np.tile(X[0], (3, 2, 1))
    assert model.set_params(max_detections=5, scale="objects").predict([scene]).shape == (1, 5)
