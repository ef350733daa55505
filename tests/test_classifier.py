import numpy as np
import pandas as pd
import pytest
from helpers import save_image
from numpy.testing import assert_allclose
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_digits
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

from sksegment import CNNDigitClassifier
from sksegment.datasets import load_image_folder, make_shapes
from sksegment.transforms import RandomAffine, Resize

X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "Repeated samples change the batches.",
}


@parametrize_with_checks(
    [CNNDigitClassifier(channels=(16,), max_epochs=15, random_state=0)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_digits_are_accepted_as_rows_dataframe_or_images():
    class_names = np.array(list("abcdefghij"))
    model = CNNDigitClassifier(random_state=0).fit(X, class_names[y])
    assert model.score(X_test, class_names[y_test]) > 0.98
    assert_allclose(model.predict_proba(X_test.reshape(-1, 8, 8)), model.predict_proba(X_test))
    table = pd.DataFrame(X[:, :48]).add_prefix("pixel")
    model = CNNDigitClassifier(image_shape=(6, 8), max_epochs=3, random_state=0)
    assert model.fit(table, y).score(table, y) > 0.9
    with pytest.raises(ValueError, match="image_shape"):
        CNNDigitClassifier(image_shape=(7, 7)).fit(X, y)


@pytest.mark.parametrize(
    "wrap_model",
    [
        lambda model: CalibratedClassifierCV(model, cv=2),
        lambda model: VotingClassifier(
            [("cnn", model), ("ridge", RidgeClassifier())], weights=[2, 1]
        ),
        lambda model: make_pipeline(StandardScaler(), model),
        lambda model: make_pipeline(Resize(12), RandomAffine(rotation=10), model),
    ],
)
def test_classifier_works_in_meta_estimators(wrap_model):
    assert (
        wrap_model(CNNDigitClassifier(max_epochs=4, random_state=0)).fit(X, y).score(X_test, y_test)
        > 0.93
    )


@pytest.mark.parametrize("channels", [(8,), (8, 16, 32)])
def test_tutorial_configuration_fits_one_image_per_class(tmp_path, channels):
    for digit in range(10):
        glyph = np.pad(X[y == digit][0].reshape(8, 8), 1)
        save_image(tmp_path / str(digit) / "a.png", np.uint8(glyph[..., None] * [15, 8, 3]))
    images, labels = load_image_folder(tmp_path, return_X_y=True)
    model = CNNDigitClassifier(channels=channels, random_state=0).fit(images, labels)
    assert model.predict(images).tolist() == list("0123456789")
    table = model.summary()
    assert [shape[0] for shape in table["output"][table["type"] == "Conv2d"]] == list(channels)
    training_params = {
        "optimizer": "sgd",
        "learning_rate": 0.01,
        "max_epochs": 10,
        "schedule": "constant",
        "augment": False,
    }
    assert model.set_params(**training_params).fit(images, labels).score(images, labels) == 1


def test_pretrained_encoder_learns_images_of_mixed_sizes(weights):
    images, labels = make_shapes(90, target="labels", random_state=0)
    images = [image[: 64 - i % 5] for i, image in enumerate(images)]
    model = CNNDigitClassifier(encoder="convnext_atto.d2_in1k", random_state=0).fit(
        images[:60], labels[:60]
    )
    assert model.score(images[60:], labels[60:]) > 0.9


class FixedSizeNetwork(nn.Module):
    """Calls `view`, which needs contiguous input, and has a layer that fixes the image size."""

    def __init__(self, band_count, class_count):
        super().__init__()
        self.conv = nn.Conv2d(band_count, 8, 3)
        self.dense = nn.Linear(8 * 6 * 6, class_count)

    def forward(self, images):
        return self.dense(self.conv(images).relu().view(len(images), -1))


def test_custom_module_is_trained_and_validated():
    rows, digits = load_digits(return_X_y=True)
    model = CNNDigitClassifier(module=FixedSizeNetwork, max_epochs=4, random_state=0)
    assert model.fit(rows[:1000], digits[:1000]).score(rows[1000:], digits[1000:]) > 0.8
    assert list(model.predict_iter(rows[:5])) == model.predict(rows[:5]).tolist()
    with pytest.raises(ValueError, match=r"shape \(n, 2\)"):
        model.set_params(module=FixedSizeNetwork(1, 10)).fit(rows, digits > 4)


def test_summary_before_fit_equals_summary_after_fit():
    model = CNNDigitClassifier(channels=(8, 16, 32), max_epochs=1)
    unfitted_summary = model.summary((10, 10, 3), 10)
    assert not hasattr(model, "classes_")
    images = np.random.default_rng(0).integers(0, 255, (10, 10, 10, 3), np.uint8)
    assert unfitted_summary.equals(model.fit(images, np.arange(10)).summary())
