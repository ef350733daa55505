"""Estimators and transforms in scikit-learn's Pipeline and model selection."""

import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from helpers import (
    make_block_images,
    make_fast_estimator,
    make_segmenter,
    make_training_data,
    run_python,
    save_image_mask_pairs,
    write_script,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import model_selection as selection
from sklearn.base import clone
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from test_transforms import draw_transforms
from torch import nn

from sksegment import TorchSegmenter, metrics
from sksegment.datasets import load_segmentation_folder
from sksegment.transforms import (
    CenterCrop,
    ColorJitter,
    MapImages,
    MapPairs,
    RandomAffine,
    RandomCrop,
    RandomFlip,
    RescaleIntensity,
    Resize,
)

X, Y = make_block_images(8)


def make_augmented_pipeline(**options):
    return make_pipeline(
        Resize(24), RandomFlip(), RandomAffine(rotation=10), make_segmenter(), **options
    )


@pytest.fixture(params=["dense", "mixed", "series", "lazy", "paths"])
def formatted_data(request, tmp_path):
    if request.param == "dense":
        return X, Y
    images, masks = ([item[: 32 - i] for i, item in enumerate(items)] for items in (X, Y))
    if request.param == "mixed":
        return images, masks
    if request.param == "series":
        return [pd.Series(items, index=range(8, 0, -1)) for items in (images, masks)]
    directories = save_image_mask_pairs(tmp_path, images, masks)
    if request.param == "lazy":
        return load_segmentation_folder(*directories, return_X_y=True)
    return [sorted(map(str, directory.iterdir())) for directory in directories]


def test_cross_validation_accepts_every_input_format(formatted_data):
    images, masks = formatted_data
    model = make_augmented_pipeline()
    scoring = {"iou": metrics.jaccard_scorer, "dice": metrics.dice_scorer, "bf": metrics.bf_scorer}
    scores = selection.cross_validate(
        model, images, masks, cv=2, scoring=scoring, error_score="raise"
    )
    assert scores["test_iou"].min() > 0.8
    assert_allclose(selection.cross_val_score(model, images, masks, cv=2), scores["test_iou"])
    predictions = selection.cross_val_predict(model, images, masks, cv=2)
    assert metrics.jaccard_score(masks, predictions) > 0.8


@pytest.mark.parametrize("seed", range(8))
def test_predictions_are_aligned_with_the_input(seed):
    images, masks = make_block_images(8, (45, 60))
    transforms = draw_transforms(np.random.default_rng(seed))
    model = make_pipeline(*transforms, make_segmenter()).fit(images, masks)
    assert metrics.jaccard_score(masks, model.predict(images)) > 0.8
    assert model.predict_proba(images[:1]).shape == (1, 45, 60, 3)


class InputRecorder(nn.Conv2d):
    inputs = []  # noqa: RUF012

    def __init__(self, bands, classes):
        super().__init__(bands, classes, 1)

    def forward(self, images):
        InputRecorder.inputs.append(images.detach().float().cpu().numpy().copy())
        return super().forward(images)


def test_a_crop_then_resize_predicts_at_its_training_scale():
    segmenter = TorchSegmenter(InputRecorder, max_epochs=1)
    model = make_pipeline(RandomCrop(16), Resize(32), segmenter).fit(X, Y)
    assert InputRecorder.inputs[-1].shape[2:] == (32, 32)
    assert model.predict(X).shape == Y.shape
    assert InputRecorder.inputs[-1].shape[2:] == (64, 64)


def test_augmentation_differs_by_sample_and_epoch_and_is_reproducible():
    runs = []
    for _ in range(2):
        InputRecorder.inputs.clear()
        segmenter = TorchSegmenter(InputRecorder, max_epochs=2, batch_size=8, random_state=0)
        make_pipeline(RandomAffine(rotation=30), segmenter).fit(X[[0] * 8], Y[[0] * 8])
        runs.append(np.concatenate(InputRecorder.inputs[:2]))
    assert len(np.unique(runs[0], axis=0)) == 16
    assert_array_equal(*runs)


def test_rescaling_uses_whole_image_statistics_in_training_and_prediction():
    images = X[[0] * 4] + np.uint16(5000)
    transforms = RandomAffine(rotation=(45, 45)), RandomCrop(24), RescaleIntensity("zscore")
    model = make_pipeline(
        *transforms, TorchSegmenter(InputRecorder, max_epochs=1, batch_size=4, random_state=0)
    )
    InputRecorder.inputs.clear()
    model.fit(images, Y[[0] * 4]).predict(images)
    training_input, prediction_input = InputRecorder.inputs[0], InputRecorder.inputs[-1]
    assert training_input.max() == pytest.approx(prediction_input.max(), abs=0.3)
    assert training_input.min() == pytest.approx(prediction_input.min(), abs=0.3)


def test_predict_iter_consumes_an_iterator_lazily():
    model = make_augmented_pipeline().fit(iter(X), Y)
    frames = iter(X)
    first_mask = next(model[-1].predict_iter(model[:-1].transform(frames)))
    assert len(list(frames)) == len(X) - 1
    assert_array_equal(first_mask, model.predict(iter(X))[0])
    assert np.asarray(model[:-1].transform(iter(X))).shape == (8, 24, 24, 3)


VIEW_READERS = [
    np.asarray,
    list,
    lambda view: view[0],
    lambda view: view / 255,
    lambda view: view[:, ::-1],
    lambda view: view.astype(float),
    np.log1p,
    np.stack,
    pd.DataFrame,
]


@pytest.mark.parametrize("step", [*map(FunctionTransformer, VIEW_READERS), StandardScaler()])
@pytest.mark.parametrize("name", ["TorchSegmenter", "BoxDetector"])
def test_third_party_step_after_a_geometric_transform_raises(step, name):
    with pytest.raises(ValueError, match="MapImages"):
        make_pipeline(RandomFlip(), step, make_fast_estimator(name)).fit(*make_training_data(name))


def test_third_party_steps_that_cannot_misalign_targets_are_accepted():
    normalizer = FunctionTransformer(lambda view: np.asarray(view) / 255)
    model = make_pipeline(ColorJitter(0.05), normalizer, RandomFlip(), make_segmenter())
    assert model.fit(X, Y).score(X, Y) > 0.8
    rotated = np.asarray(RandomAffine(rotation=(90, 90)).fit_transform(X, np.arange(8)))
    assert_array_equal(rotated, np.rot90(X, axes=(1, 2)))
    assert_array_equal(make_pipeline(RandomFlip(), CenterCrop(30)).transform(X), X[:, 1:31, 1:31])
    flattener = FunctionTransformer(lambda view: view.reshape(len(view), -1) / 255)
    classifier = make_pipeline(RandomCrop(8), flattener, LogisticRegression())
    assert len(classifier.fit(X, [0, 1] * 4).predict(X)) == 8


def test_map_pairs_runs_only_in_training():
    calls = []

    def flip_horizontally(image, mask):
        calls.append(mask.shape)
        return image[:, ::-1], mask[:, ::-1]

    transforms = [
        RandomCrop(24),
        MapPairs(flip_horizontally),
        MapImages(lambda image: image[..., :2] / 255),
    ]
    model = make_pipeline(*transforms, make_segmenter()).fit(X, Y)
    training_call_count = len(calls)
    assert model.score(X, Y) > 0.8
    assert training_call_count == len(calls) >= 8 * 30
    assert set(calls) == {(24, 24)}


def test_map_pairs_rejects_labels_that_are_not_classes():
    model = make_pipeline(MapPairs(lambda image, mask: (image, mask + 1)), make_segmenter())
    with pytest.raises(ValueError, match=r"MapPairs.*not classes in y: 3"):
        model.fit(X, Y)


def test_views_subset_lazily_and_pickle():
    view = RandomFlip().fit_transform(X, Y)
    for key in (slice(2, 6), np.arange(2, 6), (np.arange(2, 6), ...)):
        subset = pickle.loads(pickle.dumps(view[key]))
        assert subset.shape == (4,)
        with pytest.raises(ValueError, match="MapImages"):
            np.asarray(subset)
    assert make_segmenter().fit(subset, Y[2:6]).score(X, Y) > 0.8


def test_nested_sliced_and_cached_pipelines(tmp_path):
    expected = make_augmented_pipeline().fit(X, Y).predict(X)
    nested = make_pipeline(make_augmented_pipeline()[:2], make_augmented_pipeline()[2:])
    nested.set_output(transform="pandas").fit(X, Y)
    assert_array_equal(nested.predict(X), expected)
    for _ in range(2):
        cached = make_augmented_pipeline(memory=str(tmp_path)).fit(X, Y)
        assert_array_equal(cached[-1].predict(cached[:-1].transform(X)), expected)


@pytest.mark.parametrize("routing", [False, True])
def test_weights_and_validation_data_reach_the_estimator(routing):
    weights, corrupted_masks = np.repeat([1, 0], 4), np.concatenate([Y[:4], 2 - Y[4:]])
    fit_params = {"sample_weight": weights, "X_val": X[4:], "y_val": Y[4:]}
    with sklearn.config_context(enable_metadata_routing=routing):
        model = make_pipeline(MapImages(np.invert), Resize(24), make_segmenter())
        if routing:
            model[-1].set_fit_request(**dict.fromkeys(fit_params, True))
            model[-1].set_score_request(sample_weight=True)
        else:
            fit_params = {f"torchsegmenter__{name}": value for name, value in fit_params.items()}
        model.fit(X, corrupted_masks, **fit_params)
        assert model.score(X, corrupted_masks, sample_weight=weights) > 0.8
        validation_score = model[-1].history_["val_score"].iloc[-1]
        assert validation_score == pytest.approx(model.score(X[4:], Y[4:]), abs=0.02)


@pytest.mark.slow
def test_grid_search_halving_search_and_learning_curve():
    grid = {"randomaffine__rotation": [0, 20], "torchsegmenter__learning_rate": [1e-7, 0.03]}
    folds = list(selection.GroupKFold(2).split(X, groups=np.arange(8) // 2))
    search = selection.GridSearchCV(
        make_augmented_pipeline(), grid, scoring=metrics.jaccard_scorer, cv=folds
    ).fit(X, Y)
    assert search.best_params_["torchsegmenter__learning_rate"] == 0.03
    halving = selection.HalvingGridSearchCV(
        make_augmented_pipeline(),
        grid,
        resource="torchsegmenter__max_epochs",
        max_resources=27,
        min_resources=9,
        cv=2,
    )
    assert halving.fit(X, Y).best_score_ > 0.7
    curve = selection.learning_curve(make_augmented_pipeline(), X, Y, train_sizes=[2, 4], cv=2)
    assert curve[2].min() > 0.7


@pytest.mark.parametrize(
    ("name", "scorer"),
    [
        ("CNNDigitClassifier", "accuracy"),
        ("BoxDetector", metrics.average_precision_scorer),
        ("BoxDetector", metrics.box_iou_scorer),
        ("SegNetSegmenter", metrics.jaccard_scorer),
    ],
)
def test_every_task_cross_validates_with_geometry(name, scorer):
    model = make_pipeline(Resize(40), RandomFlip(), RandomCrop(32), make_fast_estimator(name))
    scores = selection.cross_val_score(
        model,
        *make_training_data(name, 8),
        cv=selection.KFold(2),
        scoring=scorer,
        error_score="raise",
    )
    assert ((scores >= 0) & (scores <= 1)).all()


@pytest.mark.slow
def test_two_jobs_from_a_script_without_a_main_guard(tmp_path):
    source = """
        import joblib, torch
        from helpers import make_block_images, make_segmenter
        from sklearn.model_selection import GridSearchCV
        scoring = {"iou": lambda m, *a: m.score(*a), "threads": lambda *a: torch.get_num_threads()}
        search = GridSearchCV(make_segmenter(), {}, scoring=scoring, refit=False, cv=2, n_jobs=2)
        results = search.fit(*make_block_images()).cv_results_
        assert results["mean_test_threads"][0] <= max(1, joblib.cpu_count() // 2)
        print(results["mean_test_iou"][0])
    """
    assert float(run_python(write_script(tmp_path, source))) > 0.8


@pytest.mark.slow
def test_a_search_on_a_dask_cluster(tmp_path):
    from dask.distributed import Client, LocalCluster

    data = load_segmentation_folder(*save_image_mask_pairs(tmp_path, X, Y), return_X_y=True)
    model = make_pipeline(RandomFlip(), make_fast_estimator("SegNetSegmenter", precision="float32"))
    search = selection.GridSearchCV(
        model, {"randomflip__vertical": [False, True]}, cv=2, refit=False, n_jobs=2
    )
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(**options) as cluster, Client(cluster), joblib.parallel_config("dask"):
        remote = clone(search).fit(*data).cv_results_["mean_test_score"]
    assert_allclose(
        remote, search.set_params(n_jobs=1).fit(*data).cv_results_["mean_test_score"], atol=0.02
    )
