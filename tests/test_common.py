"""Checks that apply to every estimator and every public name."""

import copy
import importlib
import inspect
import pickle
import random

import numpy as np
import pytest
import torch
from helpers import (
    ESTIMATORS,
    get_flat_outputs,
    have_equal_weights,
    make_fast_estimator,
    make_training_data,
)
from numpy.testing import assert_array_equal, assert_equal
from numpydoc.docscrape import NumpyDocString
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError

import sksegment

parametrize_estimators = pytest.mark.parametrize("name", ESTIMATORS)
PUBLIC_MODULES = [
    importlib.import_module(f"sksegment{suffix}")
    for suffix in ("", ".datasets", ".metrics", ".model_selection", ".plot", ".transforms")
]
PUBLIC_OBJECTS = {
    name: getattr(module, name)
    for module in PUBLIC_MODULES
    for name in module.__all__
    if not name.endswith("_scorer") and name not in ("Report", "LazySequence")
}


@pytest.fixture(scope="module", params=ESTIMATORS)
def fitted_model_and_data(request):
    X, y = make_training_data(request.param)
    return make_fast_estimator(request.param).fit(X, y), X, y


def get_non_estimator_params(model):
    return {key: value for key, value in model.get_params().items() if not hasattr(value, "fit")}


@parametrize_estimators
def test_parameters_are_stored_cloned_and_validated(name):
    model = make_fast_estimator(name)
    assert vars(model) == model.get_params(deep=False)
    # `clone` copies nested estimators, so their parameters are compared instead.
    assert get_non_estimator_params(clone(model)) == get_non_estimator_params(model)
    assert model.set_params(random_state=5).random_state == 5
    assert is_classifier(model) == (name == "CNNDigitClassifier")
    for parameter in model.get_params(deep=False):
        with pytest.raises(ValueError, match=f"'{parameter}' parameter of {name} must be"):
            clone(model).set_params(**{parameter: -1j}).fit(*make_training_data(name))


@parametrize_estimators
def test_methods_raise_not_fitted_error_before_fit(name):
    model, (X, y) = make_fast_estimator(name), make_training_data(name)
    method_arguments = {
        "predict": [X],
        "predict_proba": [X],
        "predict_iter": [X],
        "score": [X, y],
        "summary": [],
    }
    for method in filter(lambda method: hasattr(model, method), method_arguments):
        with pytest.raises(NotFittedError):
            getattr(model, method)(*method_arguments[method])


@parametrize_estimators
def test_estimators_have_only_the_base_class_private_methods(name):
    private_methods = {
        attribute_name
        for base in getattr(sksegment, name).__mro__
        if base.__module__.startswith("sksegment")
        for attribute_name, value in vars(base).items()
        if attribute_name.startswith("_")
        and not attribute_name.endswith("__")
        and (inspect.isroutine(value) or isinstance(value, property))
    }
    assert private_methods - {"_input_policy"} == {
        "_create_export_module",
        "_create_predictor",
        "_create_task",
        "_fit",
        "_resolve_architecture",
    }


def test_predict_iter_yields_probabilities_only_with_predict_proba(fitted_model_and_data):
    model, X, _ = fitted_model_and_data
    if hasattr(model, "predict_proba"):
        assert_array_equal(list(model.predict_iter(X, proba=True)), model.predict_proba(X))
    elif hasattr(model, "predict_anomaly_map"):
        assert_array_equal(list(model.predict_iter(X, proba=True)), model.predict_anomaly_map(X))
    else:
        # The call itself raises, before the first iteration.
        with pytest.raises(ValueError, match=r"proba=True .* no probability maps"):
            model.predict_iter(X, proba=True)


def test_refit_is_deterministic_and_has_no_side_effects(fitted_model_and_data):
    model, X, y = fitted_model_and_data
    X, original_y = X.copy(), copy.deepcopy(y)
    X.flags.writeable = False

    def get_rng_states():
        return torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()  # noqa: NPY002

    refitted, rng_states = clone(model).fit(X[:4, :, ::-1][..., 0], y[:4]), get_rng_states()
    params = refitted.get_params()
    torch.use_deterministic_algorithms(True)
    try:
        refitted.fit(X, y).predict(X)
        if model.device_ != "cpu":  # on a GPU, the flag selects different kernels
            model = clone(model).fit(X, y)
    finally:
        torch.use_deterministic_algorithms(False)
    assert have_equal_weights(model, refitted)
    assert refitted.get_params() == params
    assert_equal(get_rng_states(), rng_states)
    assert_equal(list(y), list(original_y))


def test_pickle_round_trip_preserves_outputs(fitted_model_and_data):
    model, X, _ = fitted_model_and_data
    attributes = set(vars(model))
    assert_array_equal(
        get_flat_outputs(pickle.loads(pickle.dumps(model)), X), get_flat_outputs(model, X)
    )
    assert set(vars(model)) == attributes


def test_failed_refit_preserves_fitted_model(fitted_model_and_data):
    model, X, y = fitted_model_and_data
    model = copy.deepcopy(model)
    expected = get_flat_outputs(model, X)
    with pytest.raises(ValueError, match="inconsistent"):
        model.fit(X[..., 0], y[:-1])
    if "optimizer" in model.get_params():
        with pytest.raises(ValueError, match="diverged"):
            model.set_params(learning_rate=1e9, optimizer="sgd", max_epochs=5).fit(X[..., 0], y)
    assert_array_equal(get_flat_outputs(model, X), expected)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda X: X / 255, "value range"),
        (lambda X: X.astype(np.uint16) * 257, "value range"),
        (lambda X: np.moveaxis(X, -1, 1), "channels-last"),
        (lambda X: X[..., :2], "3 band"),
        (lambda X: X[0], "in a list"),
        (lambda X: X[:0], "at least one"),
        (lambda X: np.full(X.shape, np.inf), "infinity"),
    ],
)
def test_predict_rejects_images_incompatible_with_training(fitted_model_and_data, convert, message):
    model, X, _ = fitted_model_and_data
    with pytest.raises(ValueError, match=message):
        model.predict(convert(X))


def test_predictions_are_independent_of_input_dtype(fitted_model_and_data):
    model, X, _ = fitted_model_and_data
    if hasattr(model, "image_size_"):  # resizing rounds uint8 images, so disable it
        identity_scale = model.image_size_ / X.shape[1]
        model = copy.deepcopy(model).set_params(scale=identity_scale, score_threshold=0)
    elif isinstance(model, sksegment.AnomalySegmenter):
        X = np.asarray(sksegment.transforms.Resize(model.input_size_).transform(X))
    expected = get_flat_outputs(model, list(X))
    assert len(expected)
    assert_array_equal(get_flat_outputs(model, X.astype(np.float32)), expected)


@parametrize_estimators
def test_half_precision_fits_and_predicts(name):
    """Small images default to float32, so no other test in this module covers bfloat16."""
    X, y = make_training_data(name, count=4)
    model = make_fast_estimator(name, precision="bfloat16").fit(X, y)
    outputs = get_flat_outputs(model, X)
    assert len(outputs)
    assert np.isfinite(outputs).all()
    if hasattr(model, "predict_proba"):
        errors = np.abs(outputs - get_flat_outputs(model.set_params(precision="float32"), X))
        # If rounding creates a tie in max pooling, SegNet unpools to a different pixel.
        assert np.quantile(errors, 0.9) < 0.05


def test_history_and_summary(fitted_model_and_data):
    model, X, y = fitted_model_and_data
    is_trained = type(model).__name__ != "AnomalySegmenter"
    assert model.history_["epoch"].tolist() == ([1, 2] if is_trained else [1])
    assert 0 <= model.score(X, y) <= 1
    table = model.summary()
    assert table["parameters"].sum() == sum(p.numel() for p in model.module_.parameters())
    assert "Conv2d" in repr(table)
    assert "<table" in table._repr_html_()


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstrings_match_signatures(name):
    public_object = PUBLIC_OBJECTS[name]
    assert ">>>" in public_object.__doc__
    methods = (
        inspect.getmembers(public_object, inspect.isfunction)
        if inspect.isclass(public_object)
        else []
    )
    estimator_methods = [
        method
        for method_name, method in methods
        if method_name[0] != "_"
        and method.__module__.startswith("sksegment")
        and method_name.startswith(("fit", "predict", "score", "transform"))
    ]
    for function in [public_object, *estimator_methods]:
        documented = [
            entry.name.lstrip("*")
            for entry in NumpyDocString(inspect.getdoc(function))["Parameters"]
        ]
        assert sorted(documented) == sorted(
            set(inspect.signature(function).parameters) - {"self"}
        ), function
