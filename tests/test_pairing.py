"""The pairing of images with labels by name, index, case directory, class file and key."""

import json
import pickle
import re
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from helpers import save_image
from numpy.testing import assert_array_equal
from PIL import Image

from sksegment import datasets
from sksegment.datasets import load_instance_folder, load_segmentation_folder, load_volume_folder

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def save_constant(path, value):
    return save_image(path, np.full((4, 4), value, np.uint8))


def save_volume(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(np.uint8(values), np.eye(4)), path)


def get_values(sequence):
    return [array[0, 0].tolist() for array in sequence]


@pytest.mark.parametrize("loader", [load_segmentation_folder, load_instance_folder])
@pytest.mark.parametrize(
    ("image", "mask", "pair_by"),
    [
        ("i/a{0}.png", "m/a{0}_mask.png", "auto"),
        ("i/volume-{0}.png", "m/segmentation-{0}.png", "auto"),
        ("01/t{0:03}.png", "01_GT/SEG/man_seg{0:03}.png", "auto"),
        ("0{1}/t{2:03}.png", "0{1}_GT/SEG/man_seg{2:03}.png", "auto"),
        ("i/frame_{0:04}.png", "m/man_seg{0}.png", "auto"),
        ("i/plate2_t{0}.png", "m/drawn{0}.png", "index"),
        ("i/{0}.png", "m/{0:02}.png", "auto"),
        ("c{0}/imaging.png", "c{0}/segmentation.png", "auto"),
        ("c{0}/images/scan.png", "c{0}/masks/drawn.png", "auto"),
        ("i/c{0}/scan.png", "m/c{0}/drawn.png", "directory"),
        ("i/{1}_id{0}.png", "m/id{0}_{2}.png", r"id(\d+)"),
        ("c{0}/scan.png", "c{0}/drawn.png", re.compile(r"/c(\d+)/")),
        ("i/{0}-x.png", "m/{0}-y.png", lambda path: path.name.split("-")[0]),
    ],
)
def test_shuffled_files_pair_with_their_own_labels(tmp_path, loader, image, mask, pair_by):
    rng = np.random.default_rng(0)
    numbers = [0, 12, *rng.choice(np.arange(1, 12), 6, replace=False).tolist()]
    images, masks = (
        [
            save_constant(tmp_path / name.format(n, n % 2, n // 2), n)
            for n in rng.permutation(numbers)
        ]
        for name in (image, mask)
    )
    X, Y = loader(images, masks, pair_by=pair_by, return_X_y=True)
    assert get_values(X) == get_values(Y)
    assert sorted(get_values(X)) == sorted(numbers)


def test_index_and_directory_conflict_shows_both_pairings(tmp_path):
    images = [save_constant(tmp_path / f"{c}/scan{n}.png", n) for c, n in (("a", 1), ("b", 2))]
    masks = [save_constant(tmp_path / f"{c}/drawn{n}.png", n) for c, n in (("a", 2), ("b", 1))]
    with pytest.raises(ValueError, match=r'"index".*b/scan2.*"directory".*a/scan1'):
        load_segmentation_folder(images, masks)
    assert get_values(load_segmentation_folder(images, masks, pair_by="index").target) == [1, 2]
    assert get_values(load_segmentation_folder(images, masks, pair_by="directory").target) == [2, 1]


@pytest.mark.parametrize(
    ("images", "masks", "message"),
    [
        ("t0 t1 t2", "s1 s2 s3", "Two pairings.*t1.png with .*s1.png.*s2.png"),
        ("a b", "x y", "same name"),
        ("cat1 dog2", "cat2 dog1", "same name"),
        ("train1 train2", "test1 test2", "same name"),
    ],
)
def test_unrelated_names_are_not_paired(tmp_path, images, masks, message):
    for directory, names in (("i", images), ("m", masks)):
        for name in names.split():
            save_constant(tmp_path / directory / f"{name}.png", 1)
    with pytest.raises(ValueError, match=message):
        load_segmentation_folder(tmp_path / "i", tmp_path / "m")


@pytest.mark.parametrize("pair_by", ["names", "(", 3])
def test_invalid_pair_by_is_rejected(tmp_path, pair_by):
    with pytest.raises(ValueError, match="pair_by must be"):
        load_volume_folder(tmp_path, tmp_path, pair_by=pair_by)


def test_incomplete_cases_are_counted(tmp_path):
    for name in ("a/imaging", "a/label", "b/imaging", "c/label", "d/imaging", "d/label"):
        save_constant(tmp_path / f"{name}.png", "abcd".index(name[0]))
    with pytest.warns(UserWarning, match="2 unpaired"):
        X, Y = load_segmentation_folder(tmp_path, tmp_path, return_X_y=True)
    assert get_values(X) == get_values(Y) == [0, 3]


def test_modalities_of_a_case_are_bands(tmp_path):
    for case in (1, 2):
        for value, name in enumerate(["seg", "flair", "t1", "t1ce", "t2"]):
            path = tmp_path / f"BraTS_{case}/BraTS_{case}_{name}.nii.gz"
            save_volume(path, np.full((5, 5, 5), case + value))
    X, Y = load_volume_folder(tmp_path, tmp_path, return_X_y=True)
    assert [volume[0, 0, 0].tolist() for volume in X] == [[2, 3, 4, 5], [3, 4, 5, 6]]
    assert [mask.max() for mask in Y] == [1, 2]
    path.unlink()
    with pytest.raises(ValueError, match=r"BraTS_1_t2\.nii.*same bands"):
        load_volume_folder(tmp_path, tmp_path)


@pytest.mark.parametrize("is_dict", [False, True])
def test_one_label_volume_per_class(tmp_path, is_dict):
    expected = np.zeros((2, 5, 5, 5), int)
    expected[:, 0], expected[1, 2] = 1, 2
    for case, labels in enumerate(expected):
        save_volume(tmp_path / f"s{case}/ct.nii.gz", 9 * labels)
        for label, name in list(enumerate(["liver", "rib_L"], 1))[: case + 1]:
            save_volume(tmp_path / f"s{case}/segmentations/{name}.nii.gz", labels == label)
    patterns = {name: f"{tmp_path}/*/*/{name}.nii.gz" for name in ("liver", "rib_L")}
    masks = patterns if is_dict else tmp_path
    dataset = load_volume_folder(tmp_path, masks)
    assert_array_equal(pickle.loads(pickle.dumps(dataset.target)), expected)
    assert dataset.target_names == ["background", "liver", "rib_L"]
    assert [list(files) for files in dataset.class_files] == [["liver"], ["liver", "rib_L"]]
    save_volume(tmp_path / "s1/segmentations/rib_L.nii.gz", expected[1] > 0)
    with pytest.raises(ValueError, match=r"'rib_L'.*overlaps 'liver' at 25"):
        load_volume_folder(tmp_path, masks)


@pytest.mark.parametrize("defects", [["crack"], ["crack", "hole"]])
@pytest.mark.parametrize("directories", [("test", "ground_truth"), (".", ".")])
def test_mvtec_good_images_have_empty_masks(tmp_path, defects, directories):
    square = np.pad(np.full((4, 4), 255, np.uint8), 4)
    for index in range(2):
        save_image(tmp_path / f"test/good/00{index}.png", 0 * square)
        for shift, defect in enumerate(defects):
            mask = np.roll(square, (shift, index), (0, 1))
            save_image(tmp_path / f"test/{defect}/00{index}.png", mask)
            save_image(tmp_path / f"ground_truth/{defect}/00{index}_mask.png", mask)
    paths = [tmp_path / name for name in directories]
    X, Y = load_segmentation_folder(*paths, return_X_y=True)
    assert len(X) == 2 + 2 * len(defects)
    assert_array_equal(X, Y)
    Y = load_segmentation_folder(*paths, classes={"defect": 255, "intact": 0}).target
    assert_array_equal(Y, np.asarray(X) == 0)


def test_cellpose_outlines_are_not_labels(tmp_path):
    for number in (1, 2):
        save_constant(tmp_path / f"i/a{number}.png", number)
        save_constant(tmp_path / f"m/a{number}_cp_masks.png", number + 2)
        save_constant(tmp_path / f"m/a{number}_outlines.png", 9)
    with pytest.warns(UserWarning, match="2 unpaired.*outlines"):
        assert get_values(load_instance_folder(tmp_path / "i", tmp_path / "m").target) == [3, 4]


@pytest.mark.parametrize("loader", [load_segmentation_folder, load_instance_folder])
def test_time_lapses_are_expanded_to_frames(tmp_path, loader):
    stack = np.arange(5, dtype=np.uint16)[:, None, None] * np.ones((6, 7), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "TYX"})
    tifffile.imwrite(tmp_path / "a_mask.tif", stack)
    for name in ("b.tif", "b_mask.tif"):
        tifffile.imwrite(tmp_path / name, stack[2])
    dataset = loader(tmp_path, tmp_path)
    assert get_values(dataset.data) == get_values(dataset.target) == [0, 1, 2, 3, 4, 2]
    assert [Path(name).name for name in dataset.filenames] == ["a.tif"] * 5 + ["b.tif"]
    assert len(set(dataset.groups)) == 2
    tifffile.imwrite(tmp_path / "a_mask.tif", stack[:2])
    with pytest.raises(ValueError, match=r"5 frame.*have 2"):
        loader(tmp_path, tmp_path)


def write_voc_box(path, width):
    box = f"<xmin>1</xmin><ymin>1</ymin><xmax>{width}</xmax><ymax>4</ymax>"
    xml = f"<annotation><object><name>a</name><bndbox>{box}</bndbox></object></annotation>"
    path.with_suffix(".xml").write_text(xml)
    return datasets.load_voc


def write_yolo_box(path, width):
    path.with_suffix(".txt").write_text(f"0 {width / 16} 0.25 {width / 8} 0.5")
    return datasets.load_yolo


def write_labelme_box(path, width):
    shape = {"label": "a", "shape_type": "rectangle", "points": [[0, 0], [width, 4]]}
    path.with_suffix(".json").write_text(json.dumps({"shapes": [shape]}))
    return partial(datasets.load_labelme, target="boxes")


@pytest.mark.parametrize("write_box", [write_voc_box, write_yolo_box, write_labelme_box])
def test_annotation_loaders_take_pair_by(tmp_path, write_box):
    for name, width in (("north", 2), ("south", 6)):
        Image.new("L", (8, 8)).save(tmp_path / f"camera-{name}.png")
        load = write_box(tmp_path / f"boxes-{name}", width)
    X, y = load(tmp_path, tmp_path, pair_by=r"-(north|south)", return_X_y=True)
    assert [Path(path).stem for path in X.items] == ["camera-north", "camera-south"]
    assert [entry["boxes"].tolist() for entry in y] == [[[0, 0, 2, 4]], [[0, 0, 6, 4]]]
