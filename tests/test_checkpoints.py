"""Checkpoints: matching a checkpoint to its fit, and resuming after the process is killed."""

import os
import re

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from checkpoint_names import NAMED_FITS, RELEASED_NAMES, STEPS_NAME_ON_NEW_PYTHON, name_checkpoint
from helpers import (
    have_equal_weights,
    make_block_images,
    make_fast_estimator,
    make_segmenter,
    run_python,
    save_image,
    save_image_mask_pairs,
    write_script,
)
from safetensors.torch import save_file
from sklearn.pipeline import make_pipeline
from torch import nn

from sksegment._devices.tensor_files import read_tensors, write_tensors
from sksegment.datasets import load_segmentation_folder
from sksegment.transforms import MapPairs

X, Y = make_block_images(8)


def test_checkpoints_of_other_fits_are_not_used_or_modified(tmp_path):
    epochs = []

    def run_fit(images=X, masks=Y, **params):
        epochs.clear()
        return make_segmenter(
            max_epochs=3, checkpoint_dir=tmp_path, callbacks=epochs.append, **params
        ).fit(images, masks)

    first_model = run_fit()
    (path,) = tmp_path.iterdir()
    content = path.read_bytes()
    for change in ({"momentum": 0.5}, {"images": X // 2}, {"masks": 2 - Y}, {"random_state": None}):
        run_fit(**change)
        assert len(epochs) == 3
    assert len(list(tmp_path.iterdir())) == 5
    assert have_equal_weights(run_fit(), first_model)
    assert not epochs
    assert path.read_bytes() == content


def test_initial_weights_change_the_checkpoint_name(tmp_path):
    weights = tmp_path / "weights.safetensors"
    directory = tmp_path / "saved"
    for _ in range(2):
        save_file(timm.create_model("test_resnet").state_dict(), weights)
        model = make_fast_estimator(
            "UNetSegmenter", pretrained=weights, checkpoint_dir=directory
        ).fit(X, Y)
    assert len(list(directory.iterdir())) == 2
    model = make_fast_estimator("UNetSegmenter", warm_start=True, checkpoint_dir=directory)
    model.fit(X, Y).fit(X, Y).fit(X, Y)
    assert len(list(directory.iterdir())) == 5


def count_trained_epochs(directory, *steps, X_val=None, y_val=None, **params):
    """Fit two epochs with a checkpoint, and return the number that were not restored from it."""
    epochs = []
    model = make_segmenter(max_epochs=2, checkpoint_dir=directory, callbacks=epochs.append)
    fit_params = {"torchsegmenter__X_val": X_val, "torchsegmenter__y_val": y_val}
    validation = {} if X_val is None else fit_params
    make_pipeline(*steps, model.set_params(**params)).fit(X[:2], Y[:2], **validation)
    return len(epochs)


@pytest.mark.parametrize("interval", [None, 3])
def test_fit_stopped_by_a_callback_resumes(tmp_path, interval):
    options = {"max_epochs": 3, "batch_size": 2, "validation_interval": interval}
    make_segmenter(checkpoint_dir=tmp_path, callbacks=lambda model: True, **options).fit(X, Y)
    resumed = make_segmenter(checkpoint_dir=tmp_path, **options).fit(X, Y)
    expected = make_segmenter(**options).fit(X, Y)
    assert have_equal_weights(resumed, expected)
    assert resumed.history_["loss"].equals(expected.history_["loss"])


def test_checkpoint_marked_done_before_the_last_epoch_resumes(tmp_path):
    count_trained_epochs(tmp_path, callbacks=lambda model: True)
    (path,) = tmp_path.iterdir()
    tensors, content, _ = read_tensors(path, "sksegment checkpoint", max_version=1)
    content["state"]["done"] = True
    write_tensors(path, "sksegment checkpoint", tensors, content, version=1)
    assert count_trained_epochs(tmp_path) == 1


@pytest.mark.parametrize("container", ["list", "array", "series", "lazy"])
@pytest.mark.parametrize("edited", ["images", "masks"])
def test_modified_validation_files_change_the_checkpoint_name(tmp_path, container, edited):
    directories = save_image_mask_pairs(tmp_path, X[:2], Y[:2])

    def run_fit():
        if container == "lazy":
            images, masks = load_segmentation_folder(*directories, return_X_y=True)
        else:
            convert = {"list": list, "array": np.array, "series": pd.Series}[container]
            images, masks = (
                convert(sorted(map(str, directory.iterdir()))) for directory in directories
            )
        return count_trained_epochs(tmp_path / "saved", X_val=images, y_val=masks)

    assert (run_fit(), run_fit()) == (2, 0)
    save_image(tmp_path / edited / "1.png", X[2] if edited == "images" else Y[2])
    assert run_fit() == 2


#: Scripts in which "@" is a placeholder for a number that changes what `augment` or `build` does.
SCRIPTS = [
    "config = {'by': @}\ndef augment(x, y): return x // config['by'], y",
    "def helper(x): return x // @\ndef augment(x, y): return helper(x), y",
    "def augment(x, y, *, by=@): return x // by, y",
    "by = @\ndef augment(x, y): return (lambda: x // by)(), y",
    "class Settings: by = @\ndef augment(x, y): return x // Settings.by, y",
    "import argparse\nargs = argparse.Namespace(by=@)\naugment = lambda x, y: (x // args.by, y)",
    "class Dim:\n  def __call__(self, x, y): return x // @, y\naugment = Dim()",
    "class Dim:\n  def run(self, x, y): return x // self.by, y\n"
    "dim = Dim()\ndim.by = @\naugment = dim.run",
    "import types\nmine = types.ModuleType('mine')\nmine.by = @\n"
    "def augment(x, y): return x // mine.by, y",
    "import functools\n@functools.cache\ndef by(): return @\naugment = lambda x, y: (x // by(), y)",
    "class Net(nn.Conv2d):\n  def forward(self, x): return super().forward(x * @)\n"
    "def build(bands, classes): return Net(bands, classes, 1)",
    "class Net(nn.Conv2d):\n  def forward(self, x): return super().forward(x * self.gain)\n"
    "torch.manual_seed(0)\nbuild = Net(3, 3, 1)\nbuild.gain = @",
    "torch.manual_seed(0)\nbuild = nn.Conv2d(3, 3, 1)\n"
    "build.register_forward_hook(lambda layer, x, scores: scores * @)",
    "torch.manual_seed(0)\nbuild = nn.Conv2d(3, 3, 1)\nbuild.bias.requires_grad_(@ == 1)",
]


def fit_script(directory, source):
    namespace = {"__name__": "__main__", "torch": torch, "nn": nn}
    exec(source, namespace)
    if "build" in namespace:
        return count_trained_epochs(directory, module=namespace["build"])
    return count_trained_epochs(directory, MapPairs(namespace["augment"]))


@pytest.mark.parametrize("source", SCRIPTS)
def test_modified_code_or_settings_change_the_checkpoint_name(tmp_path, source):
    versions = [re.sub(r"@(?!functools)", number, source) for number in "112"]
    assert [fit_script(tmp_path, version) for version in versions] == [2, 0, 2]


@pytest.mark.parametrize(
    "source",
    [
        "import itertools\nones = (1 for _ in itertools.count())\n"
        "def augment(x, y): return x // next(ones), y",
        "import os\ndef augment(x, y): return x // int(os.environ.get('DIM', 1)), y",
    ],
)
def test_finished_checkpoint_is_ignored_if_an_input_cannot_be_hashed(tmp_path, source):
    assert [fit_script(tmp_path, source) for _ in range(2)] == [2, 2]


def test_non_training_parameters_keep_the_checkpoint_name(tmp_path):
    assert count_trained_epochs(tmp_path) == 2
    assert count_trained_epochs(tmp_path, tta=True, tile_size=64, device="cpu", verbose=0) == 0
    assert count_trained_epochs(tmp_path, validation_interval=1) == 2


@pytest.mark.parametrize("fit_name", NAMED_FITS)
def test_checkpoint_names_match_the_first_release(tmp_path, fit_name):
    assert name_checkpoint(fit_name, tmp_path) == RELEASED_NAMES[fit_name]


def test_first_release_checkpoint_named_with_pickle_protocol_5_is_found(tmp_path):
    path = tmp_path / f"{name_checkpoint('steps', tmp_path)}.safetensors"
    path.rename(path.with_stem(STEPS_NAME_ON_NEW_PYTHON))
    assert name_checkpoint("steps", tmp_path) == STEPS_NAME_ON_NEW_PYTHON


@pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL")
@pytest.mark.slow
def test_killed_fit_resumes_to_the_same_weights(tmp_path):
    source = """
        import glob, os, random, signal, threading, torch
        from helpers import have_equal_weights, make_block_images, make_fast_estimator

        torch.set_num_threads(1)
        def run_fit(**params):
            options = dict(max_epochs=24, early_stopping=True, n_iter_no_change=99, device="cpu")
            model = make_fast_estimator("SegNetSegmenter", **options, **params)
            return model.fit(*make_block_images(12))
        def kill_process(*args):
            os.kill(os.getpid(), signal.SIGKILL)
        expected = run_fit()
        rng = random.Random(0)
        partial_files = []
        for attempt in range(3):
            if os.fork() == 0:
                def schedule_kill(model):
                    if len(model.history_) < 2:
                        return  # a checkpoint exists only from the end of the second epoch
                    if attempt % 2:
                        os.fsync = kill_process  # between writing a checkpoint and renaming it
                    else:
                        delay = rng.uniform(0.1, 0.2) * (1 + attempt)
                        threading.Timer(delay, kill_process).start()
                run_fit(checkpoint_dir="saved", callbacks=schedule_kill)
                kill_process()
            os.wait()
            partial_files += glob.glob("saved/.*.tmp*")
        epochs = []
        resumed = run_fit(checkpoint_dir="saved", callbacks=epochs.append)
        print(bool(partial_files), len(epochs) < 24, have_equal_weights(resumed, expected))
        print(resumed.history_["loss"].equals(expected.history_["loss"]))
    """
    assert run_python(write_script(tmp_path, source), cwd=tmp_path).split() == ["True"] * 4
    assert not list(tmp_path.glob("saved/.*.tmp*"))


def test_resumed_fit_keeps_a_larger_stored_auto_batch_size_and_its_epoch_count(tmp_path):
    """Another release may have chosen a larger batch, and so more epochs for the same steps."""
    images, masks = make_block_images(16, (8, 8))

    def fit_model(**params):
        return make_segmenter(**params).fit(images, masks)

    def write_checkpoint(name, **params):
        fit_model(checkpoint_dir=tmp_path / name, callbacks=lambda model: True, **params)
        (path,) = (tmp_path / name).iterdir()
        return path

    auto_params = {"max_epochs": "auto", "batch_size": "auto"}
    default = fit_model(**auto_params)
    stored_params = {"max_epochs": 2 * default.n_epochs_, "batch_size": 2 * default.batch_size_}
    write_checkpoint("stored", **stored_params).replace(write_checkpoint("auto", **auto_params))
    resumed = fit_model(checkpoint_dir=tmp_path / "auto", **auto_params)
    assert default.n_epochs_ < resumed.n_epochs_
    assert have_equal_weights(resumed, fit_model(**stored_params))
