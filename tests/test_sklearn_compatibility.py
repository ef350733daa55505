"""The tables of docs/scikit_learn.rst: results against manual loops, and unsupported calls."""

from copy import deepcopy
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pytest
import sklearn
from helpers import make_block_images, make_fast_estimator, make_segmenter, make_training_data
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn import metrics as sklearn_metrics
from sklearn import model_selection as selection
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.callback import ProgressBar, ScoringMonitor
from sklearn.ensemble import BaggingClassifier, StackingClassifier, VotingClassifier
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.frozen import FrozenEstimator
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.semi_supervised import SelfTrainingClassifier

from sksegment import EnsembleSegmenter, metrics
from sksegment.transforms import RandomFlip, Resize


class Task(NamedTuple):
    estimator: Any
    X: np.ndarray
    y: np.ndarray
    scorer: Any


SAMPLE_COUNT = 12
INDICES = np.arange(SAMPLE_COUNT)
#: Interleaved and of unequal length, so that a result in another order or from other folds differs.
FOLDS = [(INDICES[INDICES % 3 > 0], INDICES[::3]), (INDICES[::3], INDICES[INDICES % 3 > 0])]
LEARNING_RATES = [1e-7, 0.03]
PARAMS = {
    "max_epochs": 1,
    "learning_rate": 0.03,
    "augment": False,
    "precision": "float32",
    "intensity": "set",
    "optimizer": "adamw",
}

IMAGES = make_training_data("CNNDigitClassifier", SAMPLE_COUNT, 8)[0]
ROWS = IMAGES[..., 0].reshape(SAMPLE_COUNT, -1)
BINARY_LABELS = INDICES % 2
MULTICLASS_LABELS = INDICES // 4
CLASSIFIER = make_fast_estimator("CNNDigitClassifier", channels=(4,), **PARAMS)
TASKS = {
    "classifier": Task(
        CLASSIFIER, IMAGES, BINARY_LABELS, sklearn_metrics.get_scorer("neg_log_loss")
    ),
    "segmenter": Task(
        make_segmenter(**PARAMS),
        *make_block_images(SAMPLE_COUNT, (12, 12)),
        metrics.jaccard_scorer,
    ),
    "detector": Task(
        make_fast_estimator(
            "BoxDetector",
            image_size=32,
            scale="image",
            score_threshold=0.0,
            max_detections=10,
            **PARAMS,
        ),
        *make_training_data("BoxDetector", SAMPLE_COUNT),
        metrics.box_iou_scorer,
    ),
}
FAST_TASK_NAMES = ["classifier", "segmenter"]
parametrize_tasks = pytest.mark.parametrize("task_name", TASKS)
parametrize_spatial_tasks = pytest.mark.parametrize("task_name", ["segmenter", "detector"])


def fit_classifier(X, y, **fit_params):
    return clone(CLASSIFIER).fit(X, y, **fit_params)


@cache
def fit_fold(task_name, fold_index, learning_rate, **params):
    estimator, X, y, _ = TASKS[task_name]
    train, _ = FOLDS[fold_index]
    return (
        clone(estimator).set_params(learning_rate=learning_rate, **params).fit(X[train], y[train])
    )


def get_fitted_model(task_name):
    return fit_fold(task_name, 0, PARAMS["learning_rate"])


def score_fold(task_name, fold_index, learning_rate=PARAMS["learning_rate"], **params):
    """Return the test score of one fold, without scikit-learn's model selection."""
    _, X, y, scorer = TASKS[task_name]
    _, test = FOLDS[fold_index]
    return scorer(fit_fold(task_name, fold_index, learning_rate, **params), X[test], y[test])


# Model selection


@parametrize_tasks
def test_cross_validation_matches_manual_loop(task_name):
    estimator, X, y, scorer = TASKS[task_name]
    scores = selection.cross_val_score(estimator, X, y, cv=FOLDS, scoring=scorer)
    assert_allclose(scores, [score_fold(task_name, 0), score_fold(task_name, 1)])
    assert scores[0] != scores[1]
    results = selection.cross_validate(
        estimator, X, y, cv=FOLDS[:1], scoring={"custom": scorer}, return_train_score=True
    )
    train, _ = FOLDS[0]
    assert_allclose(results["test_custom"], scores[0])
    assert_allclose(
        results["train_custom"], scorer(get_fitted_model(task_name), X[train], y[train])
    )


@pytest.mark.parametrize(
    ("task_name", "method"),
    [*((name, "predict") for name in TASKS), ("classifier", "predict_proba")],
)
def test_cross_val_predict_matches_manual_loop(task_name, method):
    estimator, X, y, _ = TASKS[task_name]
    predictions = selection.cross_val_predict(estimator, X, y, cv=FOLDS, method=method)
    for fold_index, (_, test) in enumerate(FOLDS):
        model = fit_fold(task_name, fold_index, PARAMS["learning_rate"])
        assert_equal(list(predictions[test]), list(getattr(model, method)(X[test])))


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
@pytest.mark.parametrize(
    ("task_name", "error_type", "message"),
    [("segmenter", ValueError, "shape mismatch"), ("detector", TypeError, "strings or numbers")],
)
def test_cross_val_predict_rejects_spatial_probabilities(task_name, error_type, message):
    estimator, X, y, _ = TASKS[task_name]
    with pytest.raises(error_type, match=message):
        selection.cross_val_predict(estimator, X, y, cv=FOLDS, method="predict_proba")


@parametrize_tasks
def test_validation_curve_matches_manual_loop(task_name):
    estimator, X, y, scorer = TASKS[task_name]
    _, test_scores = selection.validation_curve(
        estimator,
        X,
        y,
        param_name="learning_rate",
        param_range=[1e-7],
        cv=FOLDS[1:],
        scoring=scorer,
    )
    assert_allclose(test_scores, score_fold(task_name, 1, 1e-7))


@parametrize_tasks
def test_learning_curve_matches_manual_fit(task_name):
    estimator, X, y, scorer = TASKS[task_name]
    subset, test = FOLDS[1]
    # The first samples of this training set are those that fold 1 trains on.
    split = np.concatenate([subset, test[:2]]), test[2:]
    _, _, test_scores = selection.learning_curve(
        estimator, X, y, train_sizes=[len(subset)], cv=[split], scoring=scorer
    )
    model = fit_fold(task_name, 1, PARAMS["learning_rate"])
    assert_allclose(test_scores, scorer(model, X[test[2:]], y[test[2:]]))


@parametrize_tasks
def test_permutation_test_permutes_the_targets_of_whole_images(task_name):
    estimator, X, y, scorer = TASKS[task_name]
    score, permutation_scores, _ = selection.permutation_test_score(
        estimator, X, y, cv=FOLDS[:1], n_permutations=1, scoring=scorer, random_state=0
    )
    train, test = FOLDS[0]
    permuted = y[np.random.RandomState(0).permutation(SAMPLE_COUNT)]
    model = clone(estimator).fit(X[train], permuted[train])
    assert_allclose(score, score_fold(task_name, 0))
    assert_allclose(permutation_scores, scorer(model, X[test], permuted[test]))


@pytest.mark.parametrize(
    ("task_name", "make_search"),
    [
        *((name, selection.GridSearchCV) for name in TASKS),
        *((name, partial(selection.RandomizedSearchCV, n_iter=2)) for name in FAST_TASK_NAMES),
    ],
)
def test_search_matches_manual_loop(task_name, make_search):
    estimator, X, y, scorer = TASKS[task_name]
    grid = {"learning_rate": LEARNING_RATES}
    search = make_search(estimator, grid, cv=FOLDS[1:], scoring=scorer, refit=False).fit(X, y)
    expected = {rate: score_fold(task_name, 1, rate) for rate in LEARNING_RATES}
    results = search.cv_results_
    assert dict(zip(results["param_learning_rate"], results["mean_test_score"])) == expected
    assert search.best_params_["learning_rate"] == max(expected, key=expected.get)


@pytest.mark.parametrize(
    ("task_name", "search_class"),
    [
        *((name, selection.HalvingGridSearchCV) for name in TASKS),
        *((name, selection.HalvingRandomSearchCV) for name in FAST_TASK_NAMES),
    ],
)
def test_halving_search_trains_the_best_candidate_longer(task_name, search_class):
    estimator, X, y, scorer = TASKS[task_name]
    options = {"resource": "max_epochs", "min_resources": 1, "max_resources": 2, "factor": 2}
    grid = {"learning_rate": LEARNING_RATES}
    search = search_class(
        estimator,
        grid,
        cv=FOLDS[1:],
        scoring=scorer,
        refit=False,
        return_train_score=False,
        **options,
    )
    best_rate = max(LEARNING_RATES, key=lambda rate: score_fold(task_name, 1, rate))
    assert search.fit(X, y).best_params_ == {"learning_rate": best_rate, "max_epochs": 2}
    assert search.best_score_ == score_fold(task_name, 1, best_rate, max_epochs=2)


@pytest.mark.parametrize("task_name", ["classifier", "detector"])
def test_nested_and_cached_pipeline_matches_manual_fit(task_name, tmp_path):
    estimator, X, y, scorer = TASKS[task_name]
    train, test = FOLDS[1]
    # A resize to the size of the images changes nothing.
    steps = make_pipeline(Resize(X.shape[1:3]))
    model = make_pipeline(steps, clone(estimator), memory=str(tmp_path)).fit(X[train], y[train])
    score = scorer(model[-1], model[:-1].transform(X[test]), y[test])
    assert score == pytest.approx(score_fold(task_name, 1))


# Splitters


def list_test_indices(task_name, y=None, **options):
    """Return the test indices that `cross_validate` uses, without a fit."""
    X = TASKS[task_name].X
    y = TASKS[task_name].y if y is None else y
    frozen = FrozenEstimator(get_fitted_model(task_name))
    results = selection.cross_validate(frozen, X, y, return_indices=True, **options)
    return [test.tolist() for test in results["indices"]["test"]]


@parametrize_tasks
def test_integer_cv_is_stratified_only_for_the_classifier(task_name):
    if task_name == "classifier":
        assert list_test_indices(task_name, INDICES // 6, cv=2)[0] == [0, 1, 2, 6, 7, 8]
    else:
        assert list_test_indices(task_name, cv=2)[0] == [0, 1, 2, 3, 4, 5]


@parametrize_tasks
@pytest.mark.parametrize("splitter", [selection.GroupKFold(3), selection.LeaveOneGroupOut()])
def test_group_splitter_keeps_groups_together(task_name, splitter):
    test_indices = list_test_indices(task_name, cv=splitter, groups=INDICES % 3)
    assert sorted(test_indices) == [INDICES[start::3].tolist() for start in range(3)]


@parametrize_tasks
def test_train_test_split_keeps_images_and_targets_paired(task_name):
    _, X, y, _ = TASKS[task_name]
    _, X_test, _, y_test, _, test = selection.train_test_split(
        X, y, INDICES, stratify=BINARY_LABELS, test_size=4, random_state=0
    )
    assert_equal([X_test, list(y_test)], [X[test], list(y[test])])
    assert BINARY_LABELS[test].sum() == 2


@parametrize_tasks
@pytest.mark.parametrize("splitter", [selection.StratifiedKFold, selection.StratifiedGroupKFold])
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_stratified_splitter_needs_one_label_for_each_image(task_name, splitter):
    strata, groups = INDICES // 6, INDICES // 3
    if task_name == "classifier":
        test_indices = list_test_indices(task_name, strata, cv=splitter(2), groups=groups)
    else:
        with pytest.raises(ValueError, match=r"Supported target types|Found array with dim 3"):
            list_test_indices(task_name, cv=splitter(2), groups=groups)
        folds = list(splitter(2).split(TASKS[task_name].X, strata, groups))
        test_indices = list_test_indices(task_name, cv=folds)
    assert [strata[test].tolist() for test in test_indices] == [[0, 0, 0, 1, 1, 1]] * 2


# Scorers

#: Each name of a scorer of labels, with its metric and its equivalent for masks.
LABEL_SCORERS = {
    "accuracy": (
        sklearn_metrics.accuracy_score,
        metrics.make_mask_scorer(metrics.pixel_accuracy_score, average="weighted"),
    ),
    "balanced_accuracy": (
        sklearn_metrics.balanced_accuracy_score,
        metrics.make_mask_scorer(metrics.pixel_accuracy_score),
    ),
    "jaccard_macro": (
        partial(sklearn_metrics.jaccard_score, average="macro"),
        metrics.jaccard_scorer,
    ),
    "f1_macro": (partial(sklearn_metrics.f1_score, average="macro"), metrics.dice_scorer),
    "f1": (
        partial(sklearn_metrics.f1_score, labels=[1], average="macro"),
        metrics.make_mask_scorer(metrics.dice_score, labels=[1]),
    ),
    "precision": (
        partial(sklearn_metrics.precision_score, labels=[1], average="macro"),
        metrics.make_mask_scorer(metrics.precision_score, labels=[1]),
    ),
    "recall": (
        partial(sklearn_metrics.recall_score, labels=[1], average="macro"),
        metrics.make_mask_scorer(metrics.recall_score, labels=[1]),
    ),
}
#: Each name of a scorer of probabilities, with its metric of the positive class's probability.
PROBABILITY_SCORERS = {
    "neg_log_loss": lambda y, probabilities: -sklearn_metrics.log_loss(y, probabilities),
    "roc_auc": sklearn_metrics.roc_auc_score,
    "average_precision": sklearn_metrics.average_precision_score,
}


@pytest.mark.parametrize("scorer_name", [*LABEL_SCORERS, *PROBABILITY_SCORERS])
def test_scorer_name_scores_the_classifier(scorer_name):
    model = get_fitted_model("classifier")
    if scorer_name in LABEL_SCORERS:
        expected = LABEL_SCORERS[scorer_name][0](BINARY_LABELS, model.predict(IMAGES))
    else:
        probabilities = model.predict_proba(IMAGES)[:, 1]
        expected = PROBABILITY_SCORERS[scorer_name](BINARY_LABELS, probabilities)
    score = sklearn_metrics.get_scorer(scorer_name)(model, IMAGES, BINARY_LABELS)
    assert score == pytest.approx(expected)


@parametrize_spatial_tasks
@pytest.mark.parametrize("scorer_name", [*LABEL_SCORERS, *PROBABILITY_SCORERS])
def test_scorer_name_rejects_masks_and_boxes(task_name, scorer_name):
    _, X, y, _ = TASKS[task_name]
    message = r"unknown is not supported|with dim|predict_proba|instances of 'dict'"
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        sklearn_metrics.get_scorer(scorer_name)(get_fitted_model(task_name), X[:2], y[:2])


def test_search_with_scorer_name_warns_and_selects_the_first_candidate():
    estimator, X, y, _ = TASKS["segmenter"]
    grid = {"learning_rate": LEARNING_RATES}
    search = selection.GridSearchCV(estimator, grid, cv=FOLDS[1:], scoring="accuracy", refit=False)
    with pytest.warns(UserWarning, match="Scoring failed|non-finite"):
        search.fit(X, y)
    assert np.isnan(search.cv_results_["mean_test_score"]).all()
    assert search.best_index_ == 0
    with pytest.raises(ValueError, match="unknown is not supported"):
        search.set_params(error_score="raise").fit(X, y)


@pytest.mark.parametrize("scorer_name", LABEL_SCORERS)
def test_mask_scorer_equals_the_named_metric_of_all_pixels(scorer_name):
    _, X, Y, _ = TASKS["segmenter"]
    model = get_fitted_model("segmenter")
    Y = Y.copy()
    Y[:, :3] = 1  # errors that make the metrics differ from one another
    metric, scorer = LABEL_SCORERS[scorer_name]
    expected = metric(Y.ravel(), model.predict(X).ravel())
    assert 0 < expected < 1
    assert scorer(model, X, Y) == pytest.approx(expected)


def score_log_loss(model, X, Y):
    probabilities = model.predict_proba(X).reshape(-1, len(model.classes_))
    return -sklearn_metrics.log_loss(Y.ravel(), probabilities, labels=model.classes_)


def test_callable_scorer_scores_pixel_probabilities():
    estimator, X, Y, _ = TASKS["segmenter"]
    scores = selection.cross_val_score(estimator, X, Y, cv=FOLDS[:1], scoring=score_log_loss)
    _, test = FOLDS[0]
    probabilities = get_fitted_model("segmenter").predict_proba(X[test])
    expected = np.log(np.take_along_axis(probabilities, Y[test, ..., None], axis=-1)).mean()
    assert_allclose(scores, expected, rtol=1e-5)


def test_anomaly_score_is_roc_auc_and_needs_stratified_folds():
    estimator = make_fast_estimator("AnomalySegmenter")
    X, y = make_training_data("AnomalySegmenter", SAMPLE_COUNT, 16)[0], INDICES // 8
    results = selection.cross_validate(
        estimator, X, y, cv=selection.StratifiedKFold(2), return_estimator=True, return_indices=True
    )
    for model, test, score in zip(
        results["estimator"], results["indices"]["test"], results["test_score"]
    ):
        expected = sklearn_metrics.roc_auc_score(y[test], -model.score_samples(X[test]))
        assert score == pytest.approx(expected)
    assert np.isnan(selection.cross_val_score(FrozenEstimator(model), X, y, cv=2)[0])
    with pytest.raises(AttributeError, match="decision_function, predict_proba"):
        sklearn_metrics.get_scorer("roc_auc")(model, X, y)


def test_instances_require_the_instance_scorer():
    X, Y = make_training_data("InstanceSegmenter", 2)
    model = make_fast_estimator("InstanceSegmenter", **PARAMS).fit(X, Y)
    predictions = model.predict(X)
    renumbered = np.where(predictions > 0, predictions + predictions.max(), 0)
    assert metrics.instance_scorer(model, X, renumbered) == 1
    with pytest.raises(ValueError, match=r"instance ids\. Use instance_scorer"):
        metrics.jaccard_scorer(model, X, renumbered)


# Callbacks and metadata routing


def test_scoring_monitor_scores_masks_without_augmentation():
    estimator, X, Y, scorer = TASKS["segmenter"]
    train, test = FOLDS[0]
    with sklearn.config_context(enable_metadata_routing=True):
        monitor = ScoringMonitor(scoring_train=scorer, scoring_val=scorer)
        segmenter = clone(estimator).set_params(max_epochs=3).set_callbacks(monitor)
        model = make_pipeline(Resize(16), RandomFlip(), segmenter)
        model.fit(X[train], Y[train], X_val=X[test], y_val=Y[test])
    logs = monitor.get_logs()
    for table, indices in (logs.train_scores_as_pandas, train), (logs.val_scores_as_pandas, test):
        scores = table.query("task_name == 'epoch'")["score"]
        assert len(scores) == 3
        assert scores.iloc[-1] == pytest.approx(scorer(model, X[indices], Y[indices]))
    with pytest.raises(ValueError, match="only supported when metadata routing is enabled"):
        segmenter.fit(X, Y, X_val=X, y_val=Y)


def test_progress_bar_propagates_from_search_to_estimator(capsys):
    estimator, X, Y, _ = TASKS["segmenter"]
    search = selection.GridSearchCV(estimator, {}, cv=FOLDS[1:], refit=False)
    search.set_callbacks(ProgressBar()).fit(X, Y)
    assert "TorchSegmenter" in capsys.readouterr().out
    assert search.best_score_ == score_fold("segmenter", 1)


@parametrize_tasks
def test_routing_passes_groups_and_sample_weight(task_name):
    estimator, X, y, scorer = TASKS[task_name]
    weights = 1.0 + INDICES**2
    with sklearn.config_context(enable_metadata_routing=True):
        weighted_scorer = deepcopy(scorer).set_score_request(sample_weight=True)
        scores = selection.cross_val_score(
            clone(estimator).set_fit_request(sample_weight=True),
            X,
            y,
            cv=selection.GroupShuffleSplit(1, test_size=1, random_state=0),
            scoring=weighted_scorer,
            params={"groups": INDICES // 4, "sample_weight": weights},
        )
    train, test = INDICES[:8], INDICES[8:]
    model = clone(estimator).fit(X[train], y[train], sample_weight=weights[train])
    assert_allclose(scores, scorer(model, X[test], y[test], sample_weight=weights[test]))


@pytest.mark.parametrize("routing", [False, True])
def test_ensemble_receives_groups_through_params(routing):
    estimator, X, Y, _ = TASKS["segmenter"]
    groups = INDICES % 2
    train, _ = FOLDS[0]
    ensemble = EnsembleSegmenter(estimator, cv=selection.LeaveOneGroupOut())
    with sklearn.config_context(enable_metadata_routing=routing):
        if routing:
            ensemble.set_fit_request(groups=True)
        else:
            with pytest.raises(ValueError, match="'groups' parameter should not be None"):
                selection.cross_validate(ensemble, X, Y, groups=groups, cv=FOLDS[:1])
        results = selection.cross_validate(
            ensemble, X, Y, params={"groups": groups}, cv=FOLDS[:1], return_estimator=True
        )
    fitted = results["estimator"][0]
    group_indices = [train[groups[train] == group] for group in (0, 1)]
    expected = [
        member.score(X[indices], Y[indices])
        for member, indices in zip(fitted.estimators_, group_indices)
    ]
    assert_allclose(fitted.cv_scores_, expected)


# FrozenEstimator


@parametrize_tasks
def test_frozen_estimator_is_scored_without_a_refit(task_name):
    _, X, y, scorer = TASKS[task_name]
    model = get_fitted_model(task_name)
    expected = [scorer(model, X[test], y[test]) for _, test in FOLDS]
    scores = selection.cross_val_score(FrozenEstimator(model), X, y, cv=FOLDS, scoring=scorer)
    assert_allclose(scores, expected)
    assert FrozenEstimator(model).score(X, y) == model.score(X, y)


def test_box_scorer_ignores_score_threshold_of_frozen_detector():
    _, X, y, scorer = TASKS["detector"]
    model = deepcopy(get_fitted_model("detector")).set_params(score_threshold=0.9)
    assert scorer(FrozenEstimator(model), X, y) == scorer(model, X, y)


# Meta-estimators


def test_voting_classifier_averages_probabilities():
    members = [("first", CLASSIFIER), ("second", clone(CLASSIFIER).set_params(random_state=1))]
    model = VotingClassifier(members, voting="soft").fit(IMAGES, BINARY_LABELS)
    expected = [
        clone(member).fit(IMAGES, BINARY_LABELS).predict_proba(IMAGES) for _, member in members
    ]
    assert_allclose(model.predict_proba(IMAGES), np.mean(expected, axis=0))


def test_stacking_classifier_trains_on_out_of_fold_probabilities():
    model = StackingClassifier([("cnn", CLASSIFIER)], cv=FOLDS).fit(IMAGES, BINARY_LABELS)
    features = np.empty((SAMPLE_COUNT, 1))
    for fold_index, (_, test) in enumerate(FOLDS):
        member = fit_fold("classifier", fold_index, PARAMS["learning_rate"])
        features[test] = member.predict_proba(IMAGES[test])[:, 1:]
    final_features = fit_classifier(IMAGES, BINARY_LABELS).predict_proba(IMAGES)[:, 1:]
    expected = LogisticRegression().fit(features, BINARY_LABELS).predict_proba(final_features)
    assert_allclose(model.predict_proba(IMAGES), expected, rtol=1e-4)


def test_calibration_of_frozen_classifier_matches_isotonic_regression():
    classifier = get_fitted_model("classifier")
    model = CalibratedClassifierCV(FrozenEstimator(classifier), method="isotonic")
    probabilities = classifier.predict_proba(IMAGES)[:, 1]
    expected = IsotonicRegression().fit_transform(probabilities, BINARY_LABELS)
    model.fit(IMAGES, BINARY_LABELS)
    assert_allclose(model.predict_proba(IMAGES)[:, 1], expected, atol=1e-4)


def test_fixed_threshold_classifier_applies_its_threshold():
    probabilities = fit_classifier(IMAGES, BINARY_LABELS).predict_proba(IMAGES)[:, 1]
    threshold = float(np.quantile(probabilities, 0.25))
    model = selection.FixedThresholdClassifier(CLASSIFIER, threshold=threshold)
    assert_array_equal(model.fit(IMAGES, BINARY_LABELS).predict(IMAGES), probabilities >= threshold)


def test_tuned_threshold_classifier_maximizes_the_score():
    _, test = FOLDS[0]
    probabilities = get_fitted_model("classifier").predict_proba(IMAGES[test])[:, 1]
    model = selection.TunedThresholdClassifierCV(CLASSIFIER, cv=FOLDS[:1], thresholds=4)
    scores = [
        sklearn_metrics.balanced_accuracy_score(BINARY_LABELS[test], probabilities >= threshold)
        for threshold in np.linspace(probabilities.min(), probabilities.max(), 4)
    ]
    assert model.fit(IMAGES, BINARY_LABELS).best_score_ == pytest.approx(max(scores))


@pytest.mark.parametrize("meta_class", [OneVsRestClassifier, MultiOutputClassifier])
def test_multilabel_meta_estimator_fits_one_classifier_for_each_label(meta_class):
    Y = np.column_stack([BINARY_LABELS, INDICES // 6])
    model = meta_class(CLASSIFIER).fit(IMAGES, Y)
    expected = [fit_classifier(IMAGES, labels).predict_proba(IMAGES) for labels in Y.T]
    if meta_class is OneVsRestClassifier:
        expected = np.array(expected)[..., 1].T
    assert_allclose(model.predict_proba(IMAGES), expected)


def test_bagging_classifier_fits_bootstrap_samples_of_flat_rows():
    model = BaggingClassifier(CLASSIFIER, n_estimators=2, random_state=0).fit(ROWS, BINARY_LABELS)
    expected = [
        clone(member)
        .fit(ROWS, BINARY_LABELS, sample_weight=np.bincount(samples, minlength=SAMPLE_COUNT))
        .predict_proba(ROWS)
        for member, samples in zip(model.estimators_, model.estimators_samples_)
    ]
    assert_allclose(model.predict_proba(ROWS), np.mean(expected, axis=0), rtol=1e-6)


def test_self_training_classifier_pseudo_labels_flat_rows():
    train, test = FOLDS[0]
    labels = BINARY_LABELS.copy()
    labels[test] = -1
    model = SelfTrainingClassifier(CLASSIFIER, threshold=0.0).fit(ROWS, labels)
    labels[test] = fit_classifier(ROWS[train], labels[train]).predict(ROWS[test])
    assert_allclose(model.predict_proba(ROWS), fit_classifier(ROWS, labels).predict_proba(ROWS))


def test_one_vs_one_classifier_fits_each_pair_of_classes_on_flat_rows():
    model = OneVsOneClassifier(CLASSIFIER).fit(ROWS, MULTICLASS_LABELS)
    expected = fit_classifier(ROWS[:8], MULTICLASS_LABELS[:8]).predict_proba(ROWS)
    assert len(model.estimators_) == 3
    assert_allclose(model.estimators_[0].predict_proba(ROWS), expected)


@pytest.mark.parametrize(
    ("wrap_classifier", "y", "row_length"),
    [
        (ClassifierChain, np.column_stack([BINARY_LABELS, INDICES // 6]), 65),
        (partial(BaggingClassifier, n_estimators=1, max_features=0.5), BINARY_LABELS, 32),
    ],
    ids=["chain", "feature_subset"],
)
def test_changed_columns_lose_the_image_shape(wrap_classifier, y, row_length):
    assert wrap_classifier(CLASSIFIER).fit(ROWS, y).estimators_[-1].image_shape_ == (1, row_length)
    with pytest.raises(ValueError, match="Check image_shape"):
        wrap_classifier(clone(CLASSIFIER).set_params(image_shape=(8, 8))).fit(ROWS, y)


@parametrize_tasks
@pytest.mark.parametrize(
    "meta_class", [BaggingClassifier, SelfTrainingClassifier, OneVsOneClassifier, ClassifierChain]
)
def test_meta_estimator_that_needs_flat_rows_rejects_images(task_name, meta_class):
    estimator, X, y, _ = TASKS[task_name]
    with pytest.raises(ValueError, match="Found array with dim 4"):
        meta_class(estimator).fit(X, y)


@parametrize_spatial_tasks
@pytest.mark.parametrize(
    "wrap_estimator",
    [
        pytest.param(lambda estimator: VotingClassifier([("member", estimator)]), id="voting"),
        pytest.param(lambda estimator: StackingClassifier([("member", estimator)]), id="stacking"),
        CalibratedClassifierCV,
        selection.FixedThresholdClassifier,
        selection.TunedThresholdClassifierCV,
        OneVsRestClassifier,
        MultiOutputClassifier,
    ],
)
def test_classification_meta_estimator_rejects_masks_and_boxes(task_name, wrap_estimator):
    estimator, X, y, _ = TASKS[task_name]
    message = r"Unknown label type|with dim 3|implementing 'fit' and 'predict_proba'|of 'dict'"
    with pytest.raises((ValueError, TypeError), match=message):
        wrap_estimator(estimator).fit(X, y)
