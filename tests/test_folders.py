"""Directories of files: pairing, consistent mask decoding, and lazy sequences."""

import pickle
import tracemalloc

import numpy as np
import pytest
import tifffile
from helpers import make_block_images, make_segmenter, save_image, save_image_mask_pairs
from numpy.testing import assert_array_equal
from PIL import Image
from scipy import ndimage

from sksegment.datasets import load_image_folder, load_segmentation_folder, read_mask
from sksegment.metrics import jaccard_score

X, Y = make_block_images(8, (48, 48))
COLORS = np.uint8([[0, 0, 0], [0, 200, 0], [200, 0, 0]])
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def load_mask_array(directory, masks, classes=None, **options):
    return np.asarray(
        load_segmentation_folder(
            *save_image_mask_pairs(directory, X, masks, **options), classes=classes
        ).target
    )


@pytest.mark.parametrize("quality", [40, 75, 95])
def test_jpeg_masks_have_two_classes(tmp_path, quality):
    truth = np.uint8(255) * (Y > 0)
    assert (
        load_mask_array(tmp_path, truth, suffix=".jpg", quality=quality) == truth
    ).mean() > 0.999
    arrays = [np.asarray(Image.open(tmp_path / "masks" / f"{i}.jpg")) for i in range(8)]
    with pytest.raises(ValueError, match="Threshold"):
        make_segmenter().fit(X, arrays)


@pytest.mark.parametrize("blur", [0.5, 1, 2.5])
def test_antialiased_masks_have_two_classes(tmp_path, blur):
    blurred = ndimage.gaussian_filter(255.0 * (Y > 0), (0, blur, blur)).round().astype(np.uint8)
    assert_array_equal(load_mask_array(tmp_path, blurred), 255 * (blurred > 127))
    with pytest.raises(ValueError, match="Threshold"):
        jaccard_score(blurred, blurred)


def test_ids_saved_as_jpeg_are_rejected(tmp_path):
    with pytest.raises(ValueError, match="JPEG"):
        load_mask_array(tmp_path, Y, suffix=".jpg")


@pytest.mark.parametrize("levels", [[0, 255, 255], [0, 128, 255]])
@pytest.mark.parametrize("block", [1, 4])
def test_grey_outliers_are_unlabelled_and_reported(tmp_path, levels, block):
    masks = np.uint8(levels)[Y]
    masks[2, :block, :block], masks[5, 20, 20:22] = 3, 77
    with pytest.warns(UserWarning, match=rf"2\.png: {block**2} pixels.*5\.png: 2 pixels"):
        actual = load_mask_array(tmp_path, masks)
    assert_array_equal(actual, np.where(np.isin(masks, levels), masks.astype(int), -1))
    with pytest.raises(ValueError, match="sample 2"):
        make_segmenter().fit(X, masks)


def test_thin_and_rare_classes_are_not_outliers(tmp_path):
    outline = np.stack([ndimage.binary_dilation(mask) & (mask == 0) for mask in Y])
    trimap = np.where(outline, 128, 255 * (Y > 0)).astype(np.uint8)
    assert_array_equal(load_mask_array(tmp_path / "a", trimap), trimap)
    voc = np.where(outline, 255, Y).astype(np.uint8)
    voc[0, 0, 0] = 20
    assert_array_equal(
        load_mask_array(tmp_path / "b", voc), np.where(outline & (voc == 255), -1, voc.astype(int))
    )


def test_outlier_colors_are_unlabelled_with_and_without_a_class_table(tmp_path):
    masks, expected = COLORS[Y], Y.astype(int)
    masks[3, 0, :3], expected[3, 0, :3] = (9, 9, 250), -1
    with pytest.warns(UserWarning, match=r"#0909fa.*3\.png: 3 pixels"):
        actual = load_mask_array(tmp_path / "b", masks)
    assert_array_equal(actual, np.array([0, 0x100C800, 0x1C80000, -1])[expected])
    table = {"object": [(0, 200, 0), "#c80000"], "background": (0, 0, 0)}
    with pytest.warns(UserWarning, match=r"3\.png: 3 pixels"):
        assert_array_equal(
            load_mask_array(tmp_path / "c", masks, table), np.array([1, 0, 0, -1])[expected]
        )


def test_names_and_colors_are_indexed_by_non_consecutive_labels(tmp_path):
    palette = np.arange(30).reshape(10, 3)
    actual = load_segmentation_folder(
        *save_image_mask_pairs(tmp_path, X, np.uint8([0, 2, 9])[Y], palette=palette)
    )
    assert (actual.target_names[2], actual.colors[2].tolist()) == ("2", [6, 7, 8])


def test_class_table_maps_ids(tmp_path):
    assert_array_equal(
        load_mask_array(tmp_path, Y, {"things": [1, 2], None: 0}), np.where(Y, 0, -1)
    )
    with pytest.warns(UserWarning, match="no class"):
        actual = load_mask_array(tmp_path, np.uint8([0, 128, 255])[Y], {"dark": 0, "bright": 255})
    assert_array_equal(actual, np.array([0, -1, 1])[Y])
    with pytest.raises(ValueError, match="not those in"):
        load_mask_array(tmp_path, Y, {"other": 9})


def test_optimized_pngs_have_the_labels_of_the_originals(tmp_path):
    images, masks = save_image_mask_pairs(tmp_path / "a", X, np.uint8(255) * (Y > 0))
    save_image(masks / "0.png", Y[0] > 0)
    save_image(masks / "1.png", np.uint8(Y[1] == 0), [[255] * 3, [0] * 3])
    assert_array_equal(load_segmentation_folder(images, masks).target, 255 * (Y > 0))
    images, masks = save_image_mask_pairs(tmp_path / "b", X, Y, palette=COLORS)
    save_image(masks / "0.png", 2 - Y[0], COLORS[::-1])
    with pytest.warns(UserWarning, match="palettes"):
        assert_array_equal(load_segmentation_folder(images, masks).target, Y)


def test_mixed_modes_give_one_channel_count(tmp_path):
    red = Image.new("RGB", (8, 8), (255, 0, 0))
    for name in ("RGB.png", "RGBA.png", "P.png", "CMYK.jpg", "CMYK2.tif", "RGBA2.tif", "L.png"):
        save_image(tmp_path / "a" / name, red.convert(name.split(".")[0].rstrip("2")))
    actual = load_image_folder(tmp_path)
    for name, image in zip(actual.filenames, actual.data):
        expected = [76] * 3 if name.endswith("L.png") else [255, 0, 0]
        assert image.shape == (8, 8, 3)
        assert np.abs(image - np.array(expected)).max() <= 2


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("i/{}.png", "m/{}_L.png"),
        ("i/{}.jpg", "m/{}.PNG"),
        ("i/{}.png", "i/{}_mask.png"),
        ("i/{}.jpg", "i/{}.png"),
        ("i/image_{}.png", "m/mask_{}.png"),
        ("i/{}_sat.jpg", "m/{}_mask.png"),
        ("i/{}/a.png", "m/{}/a.png"),
        ("i/{}_L.png", "i/{}_L_mask.png"),
        ("i/{}_L.jpg", "i/{}_L.png"),
        ("i/m{}.png", "m/m{}_mask.png"),
        ("i/p_{}.png", "i/p_{}_mask.png"),
        ("i/{}.ome.tif", "m/{}.png"),
        ("i/case_{}_0000.png", "m/case_{}.png"),
        ("i/{}.tif", "i/{}_cp_masks.png"),
        ("i/{}.png", "m/{}_lesion.png"),
        ("i/Image_{}.png", "m/Label_{}.png"),
        ("i/s{}.png", "m/PixelLabelData/Label_7_s{}.png"),
        ("i/caf\u00e9 {}.png", "m/cafe\u0301 {}.png"),
    ],
)
def test_pairing_by_name(tmp_path, image, mask):
    for number in (1, 2, 10):
        save_image(tmp_path / image.format(number), np.full((4, 4), number, np.uint8))
        save_image(tmp_path / mask.format(number), np.full((4, 4), number, np.uint8))
    for hidden_file in (".DS_Store", "._1.png", "Thumbs.db", ".ipynb_checkpoints/1.png"):
        (tmp_path / "i" / hidden_file).parent.mkdir(exist_ok=True)
        (tmp_path / "i" / hidden_file).write_text("not an image")
    images, masks = load_segmentation_folder(
        tmp_path / image[0], tmp_path / mask[0], return_X_y=True
    )
    assert np.asarray(images)[:, 0, 0].tolist() == np.asarray(masks)[:, 0, 0].tolist() == [1, 2, 10]


def test_unpaired_files_warn_and_duplicate_names_raise(tmp_path):
    images, masks = save_image_mask_pairs(tmp_path, X, Y)
    (images / "1.png").unlink()
    (masks / "2.png").unlink()
    with pytest.warns(UserWarning, match=r"2\.png.*1\.png") as caught:
        assert len(load_segmentation_folder(f"{images}/*.png", sorted(masks.iterdir())).data) == 6
    assert len(caught) == 1
    for duplicate in (images / "3.jpg", masks / "3_mask.png"):
        save_image(duplicate, Y[3])
        with pytest.raises(ValueError, match="share a name"):
            load_segmentation_folder(images, masks)
        duplicate.unlink()
    with pytest.raises(ValueError, match="same name"):
        load_segmentation_folder(images, save_image(tmp_path / "other/x.png", Y[0]).parent)


def test_class_directories_keep_their_names(tmp_path):
    for name in ("train/1", "train/2", "train/10", "test/1", "test/10"):
        save_image(tmp_path / name / "a.png", X[0])
    assert load_image_folder(tmp_path / "train").target.tolist() == ["1", "2", "10"]
    assert load_image_folder(tmp_path / "test").target.tolist() == ["1", "10"]


def test_the_sequence_is_lazy(tmp_path):
    images, _ = load_segmentation_folder(*save_image_mask_pairs(tmp_path, X, Y), return_X_y=True)
    assert images.shape == (8,)
    for key in (slice(1, 3), [1, 2], (np.array([1, 2]), ...), np.isin(range(8), [1, 2])):
        content = pickle.dumps(images[key])
        assert len(content) < 1500
        assert_array_equal(pickle.loads(content), X[1:3])
    images[0][:] = 0
    assert_array_equal(images[0], X[0])
    save_image(tmp_path / "images/0.png", X[1])
    assert_array_equal(images[0], X[1])


def test_the_cache_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("SKSEGMENT_CACHE_MB", "2")
    for index in range(40):
        save_image(tmp_path / "a" / f"{index}.png", np.zeros((500, 500), np.uint8))
    images = load_image_folder(tmp_path).data
    tracemalloc.start()
    for index in range(40):
        images[index]
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 1e6 < allocated_bytes < 3e6


def test_predict_to_folder_mirrors_the_input_tree(tmp_path):
    model, output_directory = make_segmenter().fit(X, Y), tmp_path / "in/output"
    for name, image in zip(("a.png", "sub/a.png", "b.v2.tif"), X):
        save_image(tmp_path / "in" / name, image)
    paths = model.predict_to_folder(tmp_path / "in", output_directory)
    assert [path.relative_to(output_directory).as_posix() for path in paths] == [
        "a.png",
        "b.v2.png",
        "sub/a.png",
    ]
    assert jaccard_score(paths, model.predict(X[[0, 2, 1]])) == 1
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.predict_to_folder(tmp_path / "in", output_directory)
    assert model.predict_to_folder(tmp_path / "in", output_directory, overwrite=True) == paths
    with pytest.raises(ValueError, match="overwrite the inputs"):
        model.predict_to_folder(tmp_path / "in/sub", tmp_path / "in/sub", overwrite=True)


def make_square_mask(value, corner=2):
    mask = np.zeros((24, 24), np.uint8)
    mask[corner : corner + 6, corner : corner + 6] = value
    return mask


def save_masks(directory, masks):
    for name, mask in masks.items():
        save_image(directory / name, mask)


def test_matlab_label_numbers_are_list_indices(tmp_path):
    names = sorted(str(number) for number in range(1, 13))
    images = [save_image(tmp_path / f"images/{name}.png", make_square_mask(9)) for name in names]
    for index, name in enumerate(names, 1):
        save_image(tmp_path / f"PixelLabelData/Label_{index}.png", make_square_mask(int(name)))
    masks = tmp_path / "PixelLabelData"
    with pytest.raises(ValueError, match='pair_by="order"'):
        load_segmentation_folder(tmp_path / "images", masks)
    with pytest.raises(ValueError, match="as a list"):
        load_segmentation_folder(tmp_path / "images", masks, pair_by="order")
    with pytest.raises(ValueError, match="11 different images and 12 masks"):
        load_segmentation_folder(images[1:], masks, pair_by="order")
    actual = load_segmentation_folder(images, masks, pair_by="order")
    assert [np.unique(mask).tolist() for mask in actual.target] == [[-1, int(n)] for n in names]


@pytest.mark.parametrize("second", ["a_mask_1.png", "a_mask2.png", "a_mask (2).png"])
def test_second_mask_is_rejected_unless_merged(tmp_path, second):
    files = {
        "a.png": make_square_mask(9),
        "a_mask.png": make_square_mask(255),
        second: make_square_mask(255, 12),
    }
    save_masks(
        tmp_path, files | {"b.png": make_square_mask(9), "b_mask.png": make_square_mask(255)}
    )
    with pytest.raises(ValueError, match="merge=True"):
        load_segmentation_folder(tmp_path, tmp_path)
    masks = load_segmentation_folder(tmp_path, tmp_path, merge=True).target
    expected = [make_square_mask(255) + make_square_mask(255, 12), make_square_mask(255)]
    assert_array_equal(pickle.loads(pickle.dumps(masks)), expected)


def test_per_image_directories_of_object_masks_are_merged(tmp_path):
    for name in "ab":
        files = {f"images/{name}.png": make_square_mask(9), "masks/x.png": make_square_mask(1)}
        save_masks(tmp_path / name, files | {"masks/y.png": make_square_mask(1, 12)})
    actual = load_segmentation_folder(f"{tmp_path}/*/images/*", f"{tmp_path}/*/masks/*", merge=True)
    assert_array_equal(actual.target, [make_square_mask(1) + make_square_mask(1, 12)] * 2)
    assert actual.groups.tolist() == ["a", "b"]


def test_one_mask_file_per_class(tmp_path):
    files = {
        "a.png": make_square_mask(9),
        "a_disc.png": make_square_mask(255),
        "a_cup.png": make_square_mask(1, 5),
    }
    save_masks(
        tmp_path, files | {"b.png": make_square_mask(9), "b_disc.png": make_square_mask(255, 12)}
    )
    masks = {name: f"{tmp_path}/*_{name}.png" for name in ("disc", "cup")}
    with pytest.warns(UserWarning, match="9 pixel.* 'disc' by 'cup'.*multilabel=True"):
        actual = load_segmentation_folder(tmp_path, masks)
    assert actual.target_names == ["background", "disc", "cup"]
    assert_array_equal(
        actual.target,
        [np.maximum(make_square_mask(1), make_square_mask(2, 5)), make_square_mask(1, 12)],
    )


def test_one_image_pairs_with_one_mask_of_any_name(tmp_path):
    image = save_image(tmp_path / "scan.png", make_square_mask(9))
    actual = load_segmentation_folder(
        image, save_image(tmp_path / "drawn.png", make_square_mask(1))
    )
    assert_array_equal(actual.target, [make_square_mask(1)])


def test_same_named_subdirectories_are_paired_and_grouped_by_parent(tmp_path):
    for number in (1, 2):
        files = {"images/a.png": make_square_mask(number), "masks/a.png": make_square_mask(number)}
        save_masks(tmp_path / f"patient{number}", files)
    actual = load_segmentation_folder(f"{tmp_path}/*/images/*", f"{tmp_path}/*/masks/*")
    assert_array_equal(actual.data, actual.target)
    assert actual.groups.tolist() == ["patient1", "patient2"]


def test_split_directories_are_not_classes(tmp_path):
    for name in ("set/train/ant", "set/valid/ant", "cars/train", "cars/bus/red"):
        save_image(tmp_path / name / "a.png", make_square_mask(9))
    with pytest.raises(ValueError, match="divide a set"):
        load_image_folder(tmp_path / "set")
    assert load_image_folder(tmp_path / "cars").target_names == ["bus", "train"]


def test_color_image_among_id_masks_is_named_in_the_error(tmp_path):
    images, masks = save_image_mask_pairs(tmp_path, X, Y)
    for directory in (images, masks):
        save_image(directory / "legend.png", COLORS[Y[0]])
    with pytest.raises(ValueError, match=r"legend\.png"):
        load_segmentation_folder(images, masks)


@pytest.mark.parametrize("fill_color", [(0, 0, 0), (255, 255, 255), (200, 0, 0)])
def test_alpha_channel_masks_may_be_empty_or_full(tmp_path, fill_color):
    alpha = np.uint8(255) * (Y > 0)
    alpha[0], alpha[1] = 0, 255
    layers = [np.dstack([np.full((48, 48, 3), fill_color, np.uint8), opacity]) for opacity in alpha]
    assert_array_equal(load_mask_array(tmp_path, layers), alpha)


def test_no_data_in_label_rasters_is_unlabelled(tmp_path):
    expected = np.where(Y[0] == 2, -1, Y[0].astype(int))
    tag = [(42113, "s", 0, "65535", True)]
    tifffile.imwrite(tmp_path / "tag.tif", expected.astype(np.uint16), extratags=tag)
    tifffile.imwrite(tmp_path / "nan.tif", np.where(expected < 0, np.nan, expected))
    np.save(tmp_path / "array.npy", expected)
    for name in ("tag.tif", "nan.tif", "array.npy"):
        assert_array_equal(read_mask(tmp_path / name), expected)


@pytest.mark.parametrize("channels", [2, 4, 5])
def test_one_hot_mask_file_is_rejected_with_its_cause(tmp_path, channels):
    np.save(tmp_path / "a.npy", np.eye(channels, dtype=np.uint8)[Y[0] % channels])
    with pytest.raises(ValueError, match=r"a\.npy.*one class"):
        read_mask(tmp_path / "a.npy")
