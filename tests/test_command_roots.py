"""``sksegment train DATASET``: the layouts of a root directory, its splits and its formats."""

import json
import shlex
import warnings
from pathlib import Path
from types import SimpleNamespace

import h5py
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from helpers import make_block_images, save_image
from numpy.testing import assert_array_equal

from sksegment._base.estimator import BaseImageEstimator
from sksegment._cli import main
from sksegment.datasets import (
    make_volumes,
    read_image,
    write_coco,
    write_imagej_rois,
    write_qupath,
    write_voc,
)

X, Y = make_block_images(6)
SPLITS = {"train": [0, 1, 2], "val": [3, 4], "test": [5]}
VOLUMES, LABEL_VOLUMES = make_volumes(3, size=(16, 16, 16), random_state=0)
BOXES = [{"boxes": [[1, 2, 9 + index, 12]], "labels": ["cell"]} for index in range(6)]
FAST_OPTIONS = "-p max_epochs=1 -p pretrained=false -p encoder=test_resnet -p verbose=false"


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_train(monkeypatch, capsys):
    """Return a function that gives the arguments of `fit`, or the error of ``train``."""

    def run(arguments, expected_status=130):
        result = SimpleNamespace()

        def record_fit(estimator, X, y):
            result.estimator, result.X, result.y = type(estimator).__name__, X, y
            raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(BaseImageEstimator, "fit", record_fit)
            status = main(shlex.split(f"train {arguments} -o unused"))
        result.error = capsys.readouterr().err
        assert status == expected_status, result.error
        return result

    return run


def save_pairs(image_template, mask_template, splits=SPLITS):
    for split, indices in splits.items():
        for index in indices:
            for template, arrays in [(image_template, X), (mask_template, Y)]:
                save_image("data/" + template.format(split=split, index=index), arrays[index])


def save_nifti(path, values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(np.asarray(values, np.float32), np.eye(4)), path)


@pytest.mark.parametrize(
    "templates",
    [
        ("{split}/images/{index}.png", "{split}/masks/{index}.png"),
        ("img/{split}/{index}.png", "ground_truth/{split}/{index}.png"),
        ("{split}_images/{index}.png", "{split}_labels/{index}.png"),
        ("{split}/{index}.png", "{split}annot/{index}.png"),
        ("{split}/{index}.png", "{split}/{index}_mask.png"),
        ("images/{split}/{index}.png", "masks/{index}.png"),
        ("archive/{split}/PNGImages/{index}.png", "archive/{split}/PedMasks/{index}.png"),
    ],
)
def test_only_the_requested_split_is_read(run_train, templates):
    save_pairs(*templates)
    for option, split in [("", "train"), ("--split validation", "val")]:
        result = run_train(f"data {option}")
        assert_array_equal(result.X, X[SPLITS[split]])
        assert_array_equal(result.y, Y[SPLITS[split]])


@pytest.mark.parametrize("seed", range(8))
def test_training_never_reads_other_splits(run_train, seed):
    rng = np.random.default_rng(seed)
    names = [rng.choice(words) for words in (["train", "Training"], ["val", "dev"], ["test", "Ts"])]
    indices = np.split(rng.permutation(6), [3, 4])
    template = rng.choice(["{{split}}/{}", "{}/{{split}}", "{}_{{split}}", "{{split}}-{}"])
    roles = rng.choice(["images", "imgs", "Frames"]), rng.choice(["GT", "labels", "annotations"])
    save_pairs(
        *(template.format(role) + "/{index}.png" for role in roles), dict(zip(names, indices))
    )
    assert_array_equal(run_train("data").y, Y[np.sort(indices[0])])


def test_lone_test_split_is_refused(run_train):
    save_pairs("{split}/images/{index}.png", "{split}/masks/{index}.png", {"test": range(6)})
    assert "no labelled split 'train', but only ['test']" in run_train("data", 1).error


def test_two_label_directories_are_refused(run_train):
    save_pairs("images/{index}.png", "masks/{index}.png")
    assert "has no splits" in run_train("data --split val", 1).error
    save_pairs("images/{index}.png", "labels/{index}.png")
    assert "data/labels, data/masks" in run_train("data", 1).error


def test_evaluate_reads_the_validation_split(capsys):
    save_pairs("{split}/images/{index}.png", "{split}/masks/{index}.png")
    assert main(shlex.split(f"train data -o model {FAST_OPTIONS}")) == 0
    assert main(shlex.split("evaluate model data -o report.html")) == 0
    assert "trained on 0 of these 2 image(s)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("suffix", "labels"),
    [
        ("_0000", {"background": 0, "liver": 1, "tumour": 2}),
        ("", {"0": "background", "1": "liver", "2": "tumour"}),
    ],
)
def test_nnunet_and_decathlon_roots(run_train, suffix, labels):
    for index, split in enumerate(["Tr", "Tr", "Ts"]):
        save_nifti(f"data/images{split}/case_{index}{suffix}.nii.gz", VOLUMES[index])
        save_nifti(f"data/labels{split}/case_{index}.nii.gz", LABEL_VOLUMES[index])
    Path("data/dataset.json").write_text(json.dumps({"labels": labels}))
    result = run_train("data")
    assert_array_equal(result.y, LABEL_VOLUMES[:2])
    assert list(result.y.schema.names.values()) == ["background", "liver", "tumour"]


def test_voc_root_follows_its_image_sets(run_train):
    images = [f"data/JPEGImages/{index}.png" for index in range(6)]
    save_pairs("JPEGImages/{index}.png", "SegmentationClass/{index}.png")
    write_voc("data/Annotations", images, BOXES)
    for name, text in [("Main", "1\n4\n"), ("Segmentation", "0\n2\n")]:
        Path("data/ImageSets", name).mkdir(parents=True)
        Path("data/ImageSets", name, "train.txt").write_text(text)
    assert "--task boxes for Annotations" in run_train("data", 1).error
    assert_array_equal(run_train("data --task boxes").X, X[[1, 4]])
    assert_array_equal(run_train("data --task masks").y, Y[[0, 2]])


def test_coco_root_has_one_file_per_split(run_train):
    Path("data/annotations").mkdir(parents=True)
    for split, indices in SPLITS.items():
        images = [f"data/{split}2017/{index}.png" for index in indices]
        for path, index in zip(images, indices):
            save_image(path, X[index])
        write_coco(f"data/annotations/instances_{split}2017.json", images, BOXES[: len(indices)])
    result = run_train("data")
    assert result.estimator == "BoxDetector"
    assert_array_equal(result.X, X[:3])


@pytest.mark.parametrize("template", ["{split}/{name}", "{name}"])
@pytest.mark.parametrize("names", [("car", "train"), ("mask", "no_mask")])
def test_class_directories_with_and_without_splits(run_train, template, names):
    for index, image in enumerate(X):
        directory = template.format(split="train" if index < 4 else "test", name=names[index % 2])
        save_image(f"data/{directory}/{index}.png", image)
    count = 2 if "split" in template else 3
    assert run_train("data").y.tolist() == [names[0]] * count + [names[1]] * count


def test_dataset_json_lists_the_files_of_each_split(run_train):
    entries = []
    for index, name in enumerate(["c", "a", "b"]):
        entries.append({"image": f"./imagesTr/{index}.nii", "label": f"./labelsTr/{name}.nii"})
        save_nifti(f"data/imagesTr/{index}.nii", VOLUMES[index])
        save_nifti(f"data/labelsTr/{name}.nii", LABEL_VOLUMES[index])
    content = {"training": entries[:2], "validation": entries[2:], "test": ["./imagesTs/9.nii"]}
    Path("data/dataset.json").write_text(json.dumps(content))
    assert_array_equal(run_train("data").y, LABEL_VOLUMES[:2])


@pytest.mark.parametrize(
    "templates",
    [
        ("case_{index}/image.png", "case_{index}/mask.png"),
        ("scan_{index}/images/a.png", "scan_{index}/masks/a.png"),
        ("case_{index}/{index}.png", "case_{index}/{index}_mask.png"),
    ],
)
def test_case_directories_are_not_classes(run_train, templates):
    save_pairs(*templates)
    assert_array_equal(run_train("data").y, Y)


def test_mvtec_root_as_masks_keeps_good_images_and_warns(run_train):
    save_pairs("test/crack/{index}.png", "ground_truth/crack/{index}_mask.png", {"": range(3)})
    save_image("data/test/good/0.png", X[3])
    save_image("data/train/good/0.png", X[4])
    with warnings.catch_warnings(action="always"):
        result = run_train("data --task masks")
    assert "add --cv" in result.error
    assert_array_equal(result.y, [*Y[:3], 0 * Y[3]])


def test_pair_by_resolves_what_names_do_not(run_train):
    for index, name in enumerate("abc"):
        save_image(f"data/images/left{name}.png", X[index])
        save_image(f"data/masks/{name}right.png", Y[index])
    assert "--pair-by" in run_train("data", 1).error
    assert_array_equal(run_train("data --pair-by 'left(.)|(.)right'").y, Y[:3])


def save_volume(path, values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith(".h5"):
        with h5py.File(path, "w") as file:
            file["data"] = values
    else:
        sitk.WriteImage(sitk.GetImageFromArray(values), path)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha", ".h5"])
def test_volume_formats_in_case_directories(run_train, suffix):
    for index in range(3):
        save_volume(f"data/case_{index}/imaging{suffix}", VOLUMES[index])
        save_volume(f"data/case_{index}/segmentation{suffix}", LABEL_VOLUMES[index])
    result = run_train("data")
    assert_array_equal(result.X, VOLUMES)
    assert_array_equal(result.y, LABEL_VOLUMES)


def test_time_lapse_is_frames_for_a_2d_task(run_train):
    for name, stack in [("images", X[..., 0]), ("masks", Y)]:
        Path("data", name).mkdir(parents=True)
        options = {"imagej": True, "metadata": {"axes": "TYX"}}
        tifffile.imwrite(f"data/{name}/a.tif", stack.astype(np.uint8), **options)
    assert_array_equal(list(run_train("data --task masks").y), Y)


def test_outline_files_decide_the_task_or_ask(run_train):
    images = [f"data/images/{index}.png" for index in range(2)]
    labels = np.zeros((2, *Y.shape[1:]), int)
    labels[:, 1:5, 2:8] = 1
    labels[1, 7:12, 2:8] = 2
    for path, image in zip(images, X):
        save_image(path, image)
    write_imagej_rois("data/rois", images, labels)
    write_qupath("qupath", images, labels)
    result = run_train("data")
    assert result.estimator == "InstanceSegmenter"
    assert_array_equal(list(result.y), labels)
    assert "add --task instances" in run_train("data/images qupath", 1).error
    assert_array_equal(list(run_train("data/images qupath --task instances").y), labels)
    assert_array_equal(list(run_train("data/images qupath --task masks").y), labels > 0)


def test_label_studio_rectangles_are_boxes(run_train):
    height, width = Y.shape[1:]
    save_image("data/images/a.png", X[0])
    value = {"x": 25, "y": 0, "width": 25, "height": 50, "rectanglelabels": ["cell"]}
    region = {"type": "rectanglelabels", "original_width": width, "original_height": height}
    task = {"data": {"image": "a.png"}, "annotations": [{"result": [region | {"value": value}]}]}
    Path("data/export.json").write_text(json.dumps([task]))
    assert_array_equal(run_train("data").y[0]["boxes"], [[width / 4, 0, width / 2, height / 2]])


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha", ".h5"])
def test_volume_passed_as_an_image_names_the_volume_loader(suffix):
    save_volume(f"data/a{suffix}", VOLUMES[0])
    with pytest.raises(ValueError, match="load_volume_folder"):
        read_image(f"data/a{suffix}")
