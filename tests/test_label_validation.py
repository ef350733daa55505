"""Labels that would be erased, misread or useless for training."""

import json

import numpy as np
import pytest
import tifffile
from helpers import make_fast_estimator, save_image, save_image_mask_pairs
from numpy.testing import assert_array_equal
from scipy import ndimage

from sksegment import VolumeSegmenter
from sksegment.datasets import (
    count_labels,
    load_coco,
    load_instance_folder,
    load_labelme,
    load_scene,
    load_segmentation_folder,
    read_mask,
)
from sksegment.metrics import instance_score

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:.* has not learned its training data"
)

IMAGE = np.full((32, 32), 90, np.uint8)
#: Rectangles as (left, top, right, bottom). The large cup covers 64% of the disc.
DISC = (4, 4, 24, 24)
CUP = (10, 10, 18, 18)
LARGE_CUP = (6, 6, 22, 22)
PROTRUDING_CUP = (18, 10, 26, 18)


def draw_boxes(*boxes):
    """Return a mask in which the boxes have the labels 1, 2, ..., with later ones on top."""
    mask = np.zeros(IMAGE.shape, np.uint8)
    for label, (left, top, right, bottom) in enumerate(boxes, 1):
        mask[top:bottom, left:right] = label
    return mask


def write_raster(path, pixels, crs="EPSG:4326", transform=(1, 0, 0, 0, 1, 0.001), **options):
    rasterio = pytest.importorskip("rasterio")
    layout = (*pixels.shape[::-1], 1, crs, rasterio.Affine(*transform), pixels.dtype)
    with rasterio.open(path, "w", "GTiff", *layout, **options) as file:
        file.write(pixels, 1)
    return path


def load_features(directory, features, **options):
    """Load (value, box or point) pairs on a scene whose coordinates are its pixels."""
    shapely = pytest.importorskip("shapely")
    entries = [
        {
            "type": "Feature",
            "properties": {"class": value},
            "geometry": (shapely.box if len(xy) == 4 else shapely.Point)(*xy).__geo_interface__,
        }
        for value, xy in features
    ]
    path = directory / "labels.geojson"
    path.write_text(json.dumps({"type": "FeatureCollection", "features": entries}))
    return load_scene(write_raster(directory / "scene.tif", IMAGE), path, field="class", **options)


def load_vector_file(directory, boxes):
    return load_features(directory, boxes.items(), target_names=["none", *boxes], background=0)


def load_class_files(directory, boxes):
    masks = {
        name: [save_image(directory / name / "a.png", 255 * draw_boxes(box))]
        for name, box in boxes.items()
    }
    return load_segmentation_folder([save_image(directory / "a.png", IMAGE)], masks)


def load_merged_files(directory, boxes):
    for label, box in enumerate(boxes.values(), 1):
        save_image(directory / f"masks/a_{label}.png", label * draw_boxes(box))
    images = [save_image(directory / "a.png", IMAGE)]
    classes = {name: label for label, name in enumerate(["background", *boxes])}
    return load_segmentation_folder(images, directory / "masks", merge=True, classes=classes)


def load_labelme_file(directory, boxes, name="a", **options):
    save_image(directory / f"{name}.png", IMAGE)
    shapes = [
        {"label": label, "shape_type": "rectangle", "points": [box[:2], box[2:]]}
        for label, box in boxes.items()
    ]
    (directory / f"{name}.json").write_text(json.dumps({"shapes": shapes}))
    return load_labelme(directory, target_names=[*boxes], **options)


def load_coco_file(directory, boxes):
    annotations = [
        {"image_id": 1, "category_id": index, "segmentation": [[x1, y1, x2, y1, x2, y2, x1, y2]]}
        for index, (x1, y1, x2, y2) in enumerate(boxes.values())
    ]
    content = {
        "images": [{"id": 1, "file_name": save_image(directory / "a.png", IMAGE).name}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(boxes)],
        "annotations": annotations,
    }
    (directory / "a.json").write_text(json.dumps(content))
    return load_coco(directory / "a.json", directory, target="masks")


ORDERED_LOADERS = [load_class_files, load_merged_files, load_labelme_file, load_vector_file]


@pytest.mark.parametrize("load", ORDERED_LOADERS)
@pytest.mark.parametrize("cup", [CUP, PROTRUDING_CUP])
def test_class_below_a_larger_class_is_rejected(tmp_path, load, cup):
    with pytest.raises(ValueError, match=r"'cup' by 'disc' in .*Later \w+ overwrite"):
        load(tmp_path, {"cup": cup, "disc": DISC})


@pytest.mark.parametrize("load", [*ORDERED_LOADERS, load_coco_file])
def test_nested_class_on_top_is_kept_and_duplicate_class_is_rejected(tmp_path, load):
    dataset = load(tmp_path, {"disc": DISC, "cup": LARGE_CUP})
    assert_array_equal(dataset.target[0], draw_boxes(DISC, LARGE_CUP))
    with pytest.raises(ValueError, match="'disc' by 'cup'"):
        load(tmp_path, {"disc": DISC, "cup": DISC})


def test_one_labelme_file_in_the_wrong_order_is_rejected(tmp_path):
    for name in "abc":
        load_labelme_file(tmp_path, {"disc": DISC, "cup": CUP}, name)
    with pytest.raises(ValueError, match=r"'cup' by 'disc' in .*d\.json"):
        load_labelme_file(tmp_path, {"cup": CUP, "disc": DISC}, "d", target="instances")


def test_overwritten_features_are_counted(tmp_path):
    features = [("pond", (5, 5, 7, 7)), ("pond", (25, 25, 31, 31)), ("wood", DISC)]
    with pytest.warns(UserWarning, match="1 region.*'pond' by 'wood' in feature 0"):
        load_features(tmp_path, features)
    with pytest.raises(ValueError, match="'well' by 'wood'"):
        load_features(tmp_path, [("well", (8.5, 8.5)), ("wood", DISC)])


def test_feature_without_a_value_does_not_erase_classes(tmp_path):
    with pytest.warns(UserWarning, match="1 of the 2 .* no value"):
        dataset = load_features(tmp_path, [("cup", CUP), (" ", DISC)])
    assert_array_equal(dataset.target[0] == 0, draw_boxes(CUP))


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        ("water", " water ", "water"),
        ("fore\u0302t", "for\u00eat", "for\u00eat"),
        ({"name": "Tumor", "color": [200, 0, 0]}, {"name": "Tumor", "colorRGB": -1}, "Tumor"),
        ({"names": ["Tumor", "Positive"]}, {"name": "Tumor: Positive"}, "Tumor: Positive"),
    ],
)
def test_field_values_with_one_name_are_one_class(tmp_path, first, second, name):
    dataset = load_features(tmp_path, [(first, CUP), (second, (0, 0, 4, 4))], background=0)
    assert dataset.target_names == ["background", name]
    assert_array_equal(dataset.target[0], draw_boxes(CUP, (0, 0, 4, 4)) > 0)


def test_json_field_without_a_name_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r'labels\.geojson.*no "name"'):
        load_features(tmp_path, [({"area": 3}, CUP)])


def test_background_labels_the_nodata_inside_a_label_raster(tmp_path):
    scene = write_raster(tmp_path / "scene.tif", IMAGE)
    mask = draw_boxes(CUP)
    path = write_raster(tmp_path / "labels.tif", mask, nodata=0)
    assert_array_equal(load_scene(scene, path, background=0).target[0], mask)
    assert_array_equal(load_scene(scene, path).target[0], np.where(mask, 1, -1))
    with pytest.raises(ValueError, match="background=0"):
        make_fast_estimator("UNetSegmenter").fit(*load_scene(scene, path, return_X_y=True))
    write_raster(path, mask[::2, 8::2], transform=(2, 0, 8, 0, 2, 0.001), nodata=0)
    expected = np.where(np.arange(32) < 8, -1, mask.astype(int))
    assert_array_equal(load_scene(scene, path, background=0).target[0], expected)


def test_classes_take_precedence_over_the_nodata_of_mask_files(tmp_path):
    mask = draw_boxes(CUP)
    tifffile.imwrite(tmp_path / "a.tif", mask, extratags=[(42113, "s", 0, "0")])
    assert_array_equal(read_mask(tmp_path / "a.tif"), np.where(mask, 1, -1))
    assert_array_equal(read_mask(tmp_path / "a.tif", classes={"field": 0, "roof": 1}), mask)


def make_discs(radius):
    """Return the label image of four discs."""
    rows, columns = np.indices(IMAGE.shape)
    is_inside = np.hypot(rows % 16 - 8, columns % 16 - 8) <= radius
    return is_inside * (1 + rows // 16 * 2 + columns // 16)


def fit_instances(image, target):
    return make_fast_estimator("InstanceSegmenter", max_epochs=1).fit([image], [target])


DISCS = make_discs(5.5)
NOISE = np.random.default_rng(0).integers(40, 60, IMAGE.shape, np.uint8)
DISC_IMAGE = NOISE + np.uint8(120) * (DISCS > 0)


@pytest.mark.parametrize(
    ("label_image", "message"),
    [
        (np.where(DISCS, DISCS, -1), r"no background.*np\.maximum"),
        (np.where(make_discs(4), DISCS, 255), "the id 255 covers most"),
        (make_discs(0), "points.*sksegment label.*expand_labels"),
        (make_discs(2), "points.*expand_labels"),
    ],
)
def test_unusable_instance_labels_are_rejected(label_image, message):
    for target in (label_image, {"instances": label_image}):
        with pytest.raises(ValueError, match=message):
            fit_instances(DISC_IMAGE, target)


def test_points_on_objects_without_mean_contrast_are_rejected():
    image = np.where(DISCS, np.where(DISCS % 2, 200, 40), 120) + NOISE
    image[:, :2] = 0
    with pytest.raises(ValueError, match="points"):
        fit_instances(ndimage.gaussian_filter(np.float32(image), 1), make_discs(1))


def test_partial_confluent_and_small_instances_are_accepted():
    partial = np.where(np.arange(32) < 16, DISCS, -1)
    confluent = np.kron([[1, 2], [3, 4]], np.ones((16, 16), int))
    spot_image = NOISE + np.uint8(120) * (make_discs(2) > 0)
    cases = [(DISC_IMAGE, partial, 97), (NOISE, confluent, 256), (spot_image, make_discs(2), 13)]
    for image, label_image, area in cases:
        assert fit_instances(image, label_image).object_sizes_["typical_area"] == area


def make_square_grid(margin=1):
    return np.kron(np.arange(1, 331).reshape(15, 22), np.pad(np.ones((3, 3), int), margin))


@pytest.mark.parametrize("margin", [0, 1])
@pytest.mark.parametrize(
    ("convert", "message"),
    [(lambda ids: ids.clip(max=255), "saturate at 255"), (np.uint8, "wrap around after 255")],
)
def test_overflowed_instance_ids_are_rejected(tmp_path, convert, message, margin):
    instance_ids = make_square_grid(margin)
    label_image = convert(instance_ids).astype(np.uint8)
    with pytest.raises(ValueError, match=rf"0\.png.*{message}.*wider type"):
        load_instance_folder(*save_image_mask_pairs(tmp_path, [label_image], [label_image]))
    with pytest.raises(ValueError, match=message):
        fit_instances(label_image, {"instances": label_image.astype(int)})
    with pytest.raises(ValueError, match=message):
        instance_score([label_image], [instance_ids])


def test_255_objects_fit_in_uint8_but_not_in_int8():
    instance_ids = make_square_grid()
    instance_ids[instance_ids > 255] = 0
    assert instance_score([instance_ids.astype(np.uint8)], [instance_ids]) == 1
    with pytest.raises(ValueError, match="127 to negative"):
        instance_score([instance_ids.astype(np.int8)], [instance_ids])


def make_soft_mask():
    return ndimage.gaussian_filter(255.0 * draw_boxes(DISC), 1.5).round().astype(np.uint8)


@pytest.mark.parametrize("has_third_class", [False, True])
def test_soft_edges_snap_whatever_other_files_are_loaded(tmp_path, has_third_class):
    soft = make_soft_mask()
    # The third class has a value that also occurs on the soft edge.
    levels = np.uint8([0, 255, soft[14, 3] if has_third_class else 255])
    masks = [soft, *[levels[draw_boxes(DISC, CUP)]] * 3]
    dataset = load_segmentation_folder(*save_image_mask_pairs(tmp_path, masks, masks))
    assert_array_equal(dataset.target, [255 * (soft > 127), *masks[1:]])
    assert_array_equal(read_mask(tmp_path / "masks/0.png"), dataset.target[0])
    changed_count = np.count_nonzero(dataset.target[0] != soft)
    assert dataset.snapped_pixel_counts == {str(tmp_path / "masks/0.png"): changed_count}


def test_jpeg_file_does_not_snap_the_outliers_of_a_png_file(tmp_path):
    masks = [255 * draw_boxes(DISC) for _ in range(2)]
    masks[0][0, :2] = 200
    directories = save_image_mask_pairs(tmp_path, masks, masks)
    (tmp_path / "masks/1.png").unlink()
    save_image(tmp_path / "masks/1.jpg", masks[1])
    with pytest.warns(UserWarning, match=r"0\.png: 2 pixels"):
        dataset = load_segmentation_folder(*directories)
    assert_array_equal(dataset.target, np.where(np.equal(masks, 200), -1, np.int16(masks)))


def test_soft_edges_in_volumes_are_rejected_but_thin_classes_are_not():
    volume = np.pad(np.full((12, 12, 12), 255, np.uint8), 8)
    soft = ndimage.gaussian_filter(volume, 0.7)
    with pytest.raises(ValueError, match="Threshold"):
        VolumeSegmenter().fit([volume], [soft])
    volume[2, 4:20, 4:20] = 30
    volume[24, 4:20, 9] = 128
    assert count_labels([volume]).index.tolist() == [0, 30, 128, 255]


def make_cuboid_volume(cells):
    """Return a volume in which the id ``k + 1`` is in ``cells[k]``, and its size depends on k."""
    volume = np.zeros((24, 24, 24), np.uint16)
    for index, cell in enumerate(cells):
        corner = 6 * np.array(np.unravel_index(cell, (4, 4, 4)))
        volume[tuple(map(slice, corner, corner + 2 + index // 12))] = index + 1
    return volume


@pytest.mark.parametrize("object_counts", [(40, 44, 47), (40, 40, 40)])
def test_instance_ids_sorted_by_size_are_rejected_but_separate_organs_are_not(object_counts):
    rng = np.random.default_rng(0)
    model = VolumeSegmenter(network="3d", width=4, max_epochs=1, random_state=0)
    instances = [make_cuboid_volume(rng.permutation(64)[:count]) for count in object_counts]
    with pytest.raises(ValueError, match="instance ids"):
        model.fit(list(np.float32(instances)), instances)
    cells = rng.permutation(64)
    organs = [make_cuboid_volume(cells[:count]) for count in object_counts]
    organs[1] = organs[1][::-1].transpose(1, 2, 0)
    assert len(model.fit(list(np.float32(organs)), organs).classes_) == 1 + max(object_counts)
