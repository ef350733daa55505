"""Loading and writing COCO, LabelMe, VOC and YOLO files, including malformed ones."""

import base64
import copy
import json
import re
import warnings

import numpy as np
import pytest
from helpers import save_image
from numpy.testing import assert_allclose, assert_array_equal
from pycocotools import mask as rle
from pycocotools.coco import COCO

from sksegment import datasets
from sksegment.datasets import load_coco, load_labelme, load_voc, load_yolo

BLANK_IMAGE = np.zeros((20, 40, 3), np.uint8)
VOC_XML = """<?xml version="1.0" encoding="utf-8"?>
<annotation>
<filename>stale.jpg</filename><path>C:\\old\\stale.jpg</path>
<size><width>40</width><height>20</height></size>
<object><name> café </name>
<part><name>hand</name><bndbox><xmin>0</xmin><ymin>0</ymin><xmax>1</xmax><ymax>1</ymax></bndbox></part>
<bndbox><xmin>11.0</xmin><ymin> 6 </ymin><xmax>30</xmax><ymax>15.0</ymax></bndbox>
</object>
</annotation>
"""
COCO_CONTENT = {
    "images": [{"id": 3, "file_name": "sub\\a.jpg", "width": 40, "height": 20}],
    "categories": [{"id": 90, "name": "café"}],
    "annotations": [
        {
            "id": 1,
            "image_id": 3,
            "category_id": 90,
            "bbox": [10, 5, 20, 10],
            "segmentation": [[10, 5, 30, 5, 30, 15, 10, 15]],
        }
    ],
}
LABELME_CONTENT = {
    "imagePath": "..\\a.jpg",
    "shapes": [{"label": "café ", "points": [[10, 5], [30, 5], [30, 15], [10, 15]]}],
}
TEXT_ENCODERS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "spaces": lambda text: (text.replace("\n", "  \n") + "\n\n").encode(),
    "decomposed": lambda text: text.replace("é", "e\u0301").encode(),
}


@pytest.mark.parametrize("encoding", TEXT_ENCODERS)
def test_loaders_accept_text_encoding_variants(tmp_path, encoding):
    images = save_image(tmp_path / "images/sub/a.jpg", BLANK_IMAGE).parents[1]
    texts = {
        "a.xml": VOC_XML,
        "a.txt": "0 0.5 0.5 0.5 0.5\n",
        "classes.txt": "café\n",
        "labels.txt": "__ignore__\n_background_\ncafé\n",
        "coco.json": json.dumps(COCO_CONTENT, indent=1, ensure_ascii=False),
        "a.json": json.dumps(LABELME_CONTENT, indent=1, ensure_ascii=False),
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(TEXT_ENCODERS[encoding](text))
    for dataset in (
        load_voc(tmp_path, images),
        load_yolo(tmp_path / "a.txt", images),
        load_coco(tmp_path / "coco.json", images),
        load_labelme(tmp_path / "a.json", images, target="boxes"),
    ):
        assert dataset.target[0]["boxes"].tolist() == [[10, 5, 30, 15]]
        assert dataset.target[0]["labels"].tolist() == dataset.target_names == ["café"]
    expected = np.pad(np.ones((10, 20)), ((5, 5), (10, 10)))
    assert_array_equal(
        load_coco(tmp_path / "coco.json", images, target="masks").target[0], expected
    )
    assert_array_equal(load_labelme(tmp_path / "a.json", images).target[0], expected)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", VOC_XML[:150].encode(), r"a\.xml as VOC XML"),
        ("a.xml", VOC_XML.replace("<xmax>30</xmax>", "").encode(), "xmax"),
        ("a.xml", VOC_XML.replace("40<", "80<").encode(), "resized"),
        ("a.txt", b"0 0,5 0,5 0,5 0,5", "line 1"),
        ("a.txt", b"\n0 10 5 20 10", "line 2, the values are not normalised"),
        ("a.txt", "0 0.5 0.5 0.5 0.5".encode("utf-16"), "UTF-8"),
    ],
)
def test_malformed_annotations_raise_descriptive_errors(tmp_path, name, content, message):
    save_image(tmp_path / "a.png", BLANK_IMAGE)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        (load_voc if name == "a.xml" else load_yolo)(tmp_path, tmp_path)


def test_yolo_images_without_objects(tmp_path):
    for name in "abc":
        save_image(tmp_path / f"{name}.png", BLANK_IMAGE)
    with pytest.raises(FileNotFoundError, match="txt"):
        load_yolo(tmp_path, tmp_path)
    (tmp_path / "a.txt").write_text("3 0.5 0.5 0.2 0.2")
    (tmp_path / "b.txt").touch()
    with pytest.warns(UserWarning, match=r"1 of 3 images have no label file.*c\.png"):
        y = load_yolo(tmp_path, tmp_path).target
    assert [entry["boxes"].shape for entry in y] == [(1, 4), (0, 4), (0, 4)]


def test_labelme_rasterizes_circles_lines_and_rectangles(tmp_path):
    save_image(tmp_path / "a.png", np.zeros((100, 100), np.uint8))
    shapes = [
        {"label": "disc", "shape_type": "circle", "points": [[30, 30], [30, 50]]},
        {"label": "line", "shape_type": "line", "points": [[10, 80], [60, 80]]},
        {"label": "__ignore__", "shape_type": "rectangle", "points": [[100, 10], [90, 0]]},
    ]
    (tmp_path / "a.json").write_text(json.dumps({"shapes": shapes}))
    mask = load_labelme(tmp_path, target_names=["disc", "line"]).target[0]
    assert_allclose(
        [(mask == label).sum() for label in (1, 2, -1)], [np.pi * 400, 500, 100], rtol=0.02
    )


@pytest.mark.parametrize("format_name", ["xyxy", "yxyx", "xywh", "xyhw", "cxcywh"])
def test_convert_boxes(format_name):
    expected = {
        "xyxy": [2, 1, 8, 5],
        "yxyx": [1, 2, 5, 8],
        "xywh": [2, 1, 6, 4],
        "xyhw": [2, 1, 4, 6],
        "cxcywh": [5, 3, 6, 4],
    }
    box = expected[format_name]
    assert_allclose(datasets.convert_boxes([[2, 1, 8, 5]], target=format_name), [box])
    assert datasets.convert_boxes([["a", *box]], format_name).tolist() == [["a", 2, 1, 8, 5]]


def test_voc_coco_and_yolo_exports_load_equal_boxes(data):
    root, annotation_root = data / "voc100/images", data / "voc100/gts"
    bunches = [
        load_voc(annotation_root / "pascalvoc_format", root),
        load_coco(annotation_root / "coco_format_v1/instances_default.json", root),
        load_yolo(annotation_root / "yolo_format/obj_train_data", root),
    ]
    first, *others = (dict(zip(bunch.filenames, bunch.target)) for bunch in bunches)
    for other in others:
        assert len(other) == 100
        for name, entry in first.items():
            # The other exports copy VOC's 1-based coordinates without converting them.
            voc_boxes = entry["boxes"] + [1, 1, 0, 0]
            is_match = np.abs(voc_boxes[:, None] - other[name]["boxes"]).max(axis=2) <= 1 + 1e-6
            is_match &= entry["labels"][:, None] == other[name]["labels"]
            assert is_match.any(axis=0).all()
            assert is_match.any(axis=1).all()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_coco_masks_equal_pycocotools(data):
    path = data / "coco_sample/annotations.json"
    masks, coco = load_coco(path, path.parent, target="masks").target, COCO(path)
    for mask, image in zip(masks, coco.imgs):
        rasterized = [coco.annToMask(entry) for entry in coco.imgToAnns[image]]
        assert_array_equal(mask > 0, np.any([0 * mask, *rasterized], axis=0))
    assert any(entry["iscrowd"].any() for entry in load_coco(path, path.parent).target)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def make_box_polygon(x1, y1, x2, y2):
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def load_test_coco(directory, *annotations, names=("a",), files=("a.png",), **options):
    """Load annotations of the first of `files`, of which only a.png is created."""
    save_image(directory / "a.png", BLANK_IMAGE)
    content = {
        "images": [{"id": i, "file_name": name} for i, name in enumerate(files)],
        "categories": [{"id": i, "name": name} for i, name in enumerate(names)],
        "annotations": [{"id": 7, "image_id": 0, "category_id": 0} | a for a in annotations],
    }
    return load_coco(write_file(directory / "set.json", content), directory, **options)


def make_rectangle_shape(label, x1, y1, x2, y2, **fields):
    return {"label": label, "shape_type": "rectangle", "points": [[x1, y1], [x2, y2]], **fields}


@pytest.mark.parametrize(
    ("config", "images"),
    [
        ("val: ../valid/images\nnc: 2\nnames: ['no', 007]", "valid/images"),
        (
            "path: ../datasets/x\nval: images/val # held out\nnames:\n  0: no\n  1: 007",
            "images/val",
        ),
        ("val: /content/drive/x/valid/images\nnames: {1: '007', 0: 'no'}", "valid/images"),
        ("val: [list.txt]\ntest:\nnames:\n- no\n- 007", "images/val"),
    ],
)
def test_yolo_yaml_defines_names_and_splits(tmp_path, config, images):
    root = tmp_path / "set"
    save_image(root / images / "a.png", BLANK_IMAGE)
    save_image(tmp_path / "valid/images/other_dataset.png", BLANK_IMAGE)
    labels = write_file(root / images.replace("images", "labels") / "a.txt", "1 .5 .5 .5 .5").parent
    write_file(root / "list.txt", "./images/val/a.png\n")
    path = write_file(root / "data.yaml", config)
    for dataset in (
        load_yolo(path, split="valid"),
        load_yolo(root, split="val"),
        load_yolo(labels, root / images),
        load_yolo(labels, root / images, target_names=path),
        load_yolo(labels, root / images, target_names={1: "007", 0: "no"}),
    ):
        assert dataset.target_names == ["no", "007"]
        assert [entry["labels"].tolist() for entry in dataset.target] == [["007"]]
    with pytest.raises(ValueError, match=r"data\.yaml.*no split 'test'. Choose from \['val'\]"):
        load_yolo(path, split="test")


def test_yolo_loads_roboflow_export(data):
    X, y = load_yolo(data / "aerial_cars/data.yaml", split="valid", return_X_y=True)
    assert (len(X), sum(len(entry["boxes"]) for entry in y)) == (31, 832)


@pytest.mark.parametrize(
    ("row", "config", "options"),
    [
        ("0.5 0.5 0.5 0.5 0.4 0.4 2 0.6 0.6 1", "", {}),
        ("0.5 0.5 0.5 0.5 0.4 0.4 1", "", {}),
        ("0.5 0.5 0.5 0.5 0.4 0.4 0.6 0.6", "kpt_shape: [2, 2]", {}),
        ("0.5 0.5 0.5 0.5 0.4 0.4 0.6 0.6", "", {"keypoints": True}),
        ("0.5 0.25 0.75 0.5 0.5 0.75 0.25 0.5", "", {}),
    ],
)
def test_yolo_loads_poses_and_rotated_boxes(tmp_path, row, config, options):
    save_image(tmp_path / "a.png", BLANK_IMAGE)
    write_file(tmp_path / "a.txt", f"0 {row}")
    write_file(tmp_path / "data.yaml", f"names: [a]\n{config}")
    assert_allclose(load_yolo(tmp_path, tmp_path, **options).target[0]["boxes"], [[10, 5, 30, 15]])


@pytest.mark.parametrize("extra_values", ["0.4 0.4 0.6 0.6", "0.8"])
def test_yolo_rejects_ambiguous_rows(tmp_path, extra_values):
    save_image(tmp_path / "a.png", BLANK_IMAGE)
    write_file(tmp_path / "a.txt", f"0 0.5 0.5 0.5 0.5 {extra_values}")
    with pytest.raises(ValueError, match=r"a\.txt.*keypoints=True"):
        load_yolo(tmp_path, tmp_path)


def test_yolo_polygons_as_masks_and_instances(tmp_path):
    save_image(tmp_path / "a.png", BLANK_IMAGE)
    rows = [[2, *make_box_polygon(0.25, 0.25, 0.5, 0.5)], [0, *make_box_polygon(0, 0, 0.75, 1)]]
    write_file(tmp_path / "a.txt", "\n".join(" ".join(map(str, row)) for row in rows))
    expected = np.zeros((20, 40), int)
    expected[:, :30] = 1
    expected[5:10, 10:20] = 3
    assert_array_equal(load_yolo(tmp_path, tmp_path, target="masks").target[0], expected)
    entry = load_yolo(tmp_path, tmp_path, target="instances").target[0]
    assert_array_equal(np.append(-1, entry["labels"])[entry["instances"]] + 1, expected)


def test_coco_crowds_parameter_controls_brush_masks(tmp_path):
    rle_entry = {"segmentation": {"size": [20, 40], "counts": [20, 40, 740]}, "iscrowd": 1}
    with pytest.raises(ValueError, match=r'set\.json.*crowds="objects"'):
        load_test_coco(tmp_path, rle_entry, target="instances")
    for crowds, value in (("objects", 1), ("ignore", -1)):
        entry = load_test_coco(tmp_path, rle_entry, target="instances", crowds=crowds).target[0]
        assert entry["instances"][0, :4].tolist() == [0, value, value, 0]
        boxes = load_test_coco(tmp_path, rle_entry, crowds=crowds).target[0]
        assert boxes["boxes"].tolist() == [[1, 0, 3, 20]]
        assert boxes["iscrowd"].tolist() == [crowds == "ignore"]


def test_rotated_boxes_load_as_axis_aligned_bounds(tmp_path):
    rotated = {"bbox": [12, 8, 16, 4], "attributes": {"rotation": 90.0}}
    assert load_test_coco(tmp_path, rotated).target[0]["boxes"].tolist() == [[18, 2, 22, 18]]
    coordinates_xml = "<xmin>15</xmin><ymin>5</ymin><xmax>25</xmax><ymax>15</ymax>"
    angle = "<attributes><attribute><name>rotation</name><value>45</value></attribute></attributes>"
    item = f"<object><name>a</name><bndbox>{coordinates_xml}</bndbox>{angle}</object>"
    write_file(tmp_path / "a.xml", f"<annotation>{item}</annotation>")
    expected = np.array([20, 10, 20, 10]) + np.sqrt(50) * np.array([-1, -1, 1, 1])
    assert_allclose(load_voc(tmp_path, tmp_path).target[0]["boxes"], [expected])


def test_coco_background_category_is_label_zero(tmp_path):
    hole = {"segmentation": [make_box_polygon(4, 4, 8, 8)]}
    ring = {"segmentation": [make_box_polygon(0, 0, 12, 12)], "category_id": 1}
    dataset = load_test_coco(tmp_path, hole, ring, names=["_background_", "ring"], target="masks")
    assert dataset.target_names == ["background", "ring"]
    assert dataset.target[0][6, [2, 6, 20]].tolist() == [1, 0, 0]


def test_coco_segmentation_overrides_area_and_bbox(tmp_path):
    small = {"segmentation": [make_box_polygon(4, 4, 8, 8)], "area": 9999, "bbox": [4, 4, 8, 8]}
    large = {
        "segmentation": make_box_polygon(0, 0, 12, 12),
        "category_id": "1",
        "bbox": [],
        "iscrowd": None,
    }
    masks = load_test_coco(tmp_path, small, large, names="ab", target="masks").target
    assert masks[0][6, [2, 6]].tolist() == [2, 1]
    with pytest.warns(
        UserWarning, match=r"Replaced 1 box\(es\) with the bounds of the segmentation"
    ):
        boxes = load_test_coco(tmp_path, small, large, names="ab").target[0]["boxes"]
    assert boxes.tolist() == [[4, 4, 8, 8], [0, 0, 12, 12]]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"bbox": []}, "expected .x, y, width, height"),
        ({"bbox": [1, 1, 4, 4, 0.5]}, "rotated"),
        ({"bbox": [1, None, 4, 4]}, "null"),
        ({"bbox": [9, 9, -4, 4]}, "negative"),
        ({"segmentation": [[1, 1, 4, None, 4, 4]]}, "null"),
        ({"segmentation": [[1, 1, 4, 1e12, 4, 4]]}, "far outside"),
        ({"segmentation": "1 5 40 5"}, "is a string"),
        ({"segmentation": {"size": [20, 40], "counts": "1 5 40 5"}}, "run lengths"),
        ({"segmentation": {"size": [20, 40], "counts": "55"}}, "do not cover"),
    ],
)
def test_coco_errors_name_the_annotation(tmp_path, entry, message):
    with pytest.raises(ValueError, match=rf"set\.json.*annotation 7 of a\.png.*{message}"):
        load_test_coco(tmp_path, entry, target="boxes" if "bbox" in entry else "masks")


@pytest.mark.parametrize(
    ("missing", "other"),
    [("b.jpg", "b.png"), ("b.png", "masks/b.png"), ("one/b.png", "two/b.png")],
)
def test_coco_does_not_substitute_missing_images(tmp_path, missing, other):
    save_image(tmp_path / other, BLANK_IMAGE)
    with pytest.warns(UserWarning, match=f"Skipped 1 .*{missing}"):
        assert len(load_test_coco(tmp_path, files=["a.png", missing]).data) == 1


def test_coco_resolves_moved_or_converted_images(tmp_path):
    save_image(tmp_path / "b.png", BLANK_IMAGE)
    assert len(load_test_coco(tmp_path, files=["C:\\old\\a.jpg", "C:\\old\\b.jpg"]).data) == 2
    for name in ("x/one/c.png", "x/two/c.png"):
        save_image(tmp_path / name, BLANK_IMAGE)
    filenames = load_test_coco(tmp_path, files=["/old/two/c.png", "/old/one/c.png"]).filenames
    assert filenames.tolist() == [str(tmp_path / "x/two/c.png"), str(tmp_path / "x/one/c.png")]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", range(3))
def test_rasterization_matches_pycocotools(tmp_path, seed):
    rng = np.random.default_rng(seed)
    polygons = rng.uniform(-8, 44, (2, 12)).round(seed).tolist()
    random_rle = rle.encode(np.asfortranarray(rng.random((20, 40)) < 0.3, np.uint8))
    for region, encoded in (
        (polygons, rle.merge(rle.frPyObjects(polygons, 20, 40))),
        (random_rle | {"counts": random_rle["counts"].decode()}, random_rle),
    ):
        rasterized = load_test_coco(tmp_path, {"segmentation": region}, target="masks").target[0]
        assert_array_equal(rasterized, rle.decode(encoded))


def test_labelme_masks_require_target_names(tmp_path):
    for directory, labels in (("train", ["cat", "dog"]), ("test", ["dog"])):
        save_image(tmp_path / directory / "a.png", BLANK_IMAGE)
        sides = {"cat": 9, "dog": 4}
        shapes = [make_rectangle_shape(label, 0, 0, sides[label], 9) for label in labels]
        write_file(tmp_path / directory / "a.json", {"shapes": shapes})
    with pytest.raises(ValueError, match=re.escape("target_names=['cat', 'dog']")):
        load_labelme(tmp_path / "train")
    with pytest.raises(ValueError, match=r"\['dog'\], which target_names lacks"):
        load_labelme(tmp_path / "train", target_names=["cat"])
    write_file(tmp_path / "labels.txt", "__ignore__\n_background_\ncat\ndog\n")
    for directory in ("train", "test"):
        dataset = load_labelme(tmp_path / directory)
        assert dataset.target_names[dataset.target[0][0, 0]] == "dog"
        assert dataset.target[0][0, 0] == 2


def test_labelme_groups_are_one_object(tmp_path):
    save_image(tmp_path / "a.png", BLANK_IMAGE)
    shapes = [
        make_rectangle_shape("sofa", 0, 0, 4, 4, group_id=0),
        make_rectangle_shape("cat", 4, 0, 8, 4, group_id=0),
        make_rectangle_shape("sofa", 8, 0, 12, 6, group_id=0),
        make_rectangle_shape("sofa", 12, 0, 16, 4, group_id=None),
        {"label": "sofa", "shape_type": "rotation", "points": [[20, 0], [24, 4], [20, 8], [16, 4]]},
    ]
    write_file(tmp_path / "a.json", {"shapes": shapes})
    boxes = load_labelme(tmp_path, target="boxes").target[0]["boxes"]
    assert boxes.tolist() == [[0, 0, 12, 6], [4, 0, 8, 4], [12, 0, 16, 4], [16, 0, 24, 8]]
    entry = load_labelme(tmp_path, target="instances").target[0]
    assert entry["instances"][3, 1:22:4].tolist() == [1, 2, 1, 3, 4, 4]
    assert entry["labels"].tolist() == ["sofa", "cat", "sofa", "sofa"]


def test_labelme_finds_named_and_embedded_images(tmp_path):
    save_image(tmp_path / "photos/x.png", BLANK_IMAGE + 1)
    image_data = base64.b64encode(
        save_image(tmp_path / "embedded.png", BLANK_IMAGE[..., 0] + 2).read_bytes()
    ).decode()
    write_file(tmp_path / "labels/a.json", {"imagePath": "..\\photos\\x.png", "shapes": []})
    write_file(
        tmp_path / "labels/b.json", {"imagePath": "b.png", "imageData": image_data, "shapes": []}
    )
    X = load_labelme(tmp_path / "labels", target="boxes").data
    assert_array_equal(X, [BLANK_IMAGE + 1, BLANK_IMAGE + 2])
    with pytest.warns(UserWarning, match=r"Skipped 1 .*b\.json"):
        assert len(load_labelme(tmp_path / "labels", tmp_path / "photos", target="boxes").data) == 1
    write_file(tmp_path / "alone/c.json", {"imagePath": "c.png", "shapes": []})
    with pytest.raises(FileNotFoundError, match=r"c\.json has no embedded image.*c\.png"):
        load_labelme(tmp_path / "alone")


def test_labelme_loads_bitmap_shapes(tmp_path):
    patch = np.array([[0, 1, 1], [1, 0, 1]], bool)
    mask_data = base64.b64encode(save_image(tmp_path / "patch.png", patch).read_bytes()).decode()
    save_image(tmp_path / "set/a.png", BLANK_IMAGE)
    shape = make_rectangle_shape("a", 38, 3, 40, 4, shape_type="mask", mask=mask_data)
    write_file(tmp_path / "set/a.json", {"shapes": [shape]})
    mask = load_labelme(tmp_path / "set", target_names=["a"]).target[0]
    assert np.argwhere(mask).tolist() == [[3, 39], [4, 38]]


def test_voc_coordinates_are_one_based(tmp_path):
    save_image(tmp_path / "a.png", BLANK_IMAGE)
    coordinates_xml = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    items = [
        f"<object><name>a</name>{flag}<bndbox>{coordinates_xml.format(*corners)}</bndbox></object>"
        for flag, corners in (("<difficult>1</difficult>", [5] * 4), ("", [0, 1, 40, 20]))
    ]
    write_file(tmp_path / "a.xml", f"<annotation>{''.join(items)}</annotation>")
    entry = load_voc(tmp_path, tmp_path).target[0]
    assert entry["boxes"].tolist() == [[4, 4, 5, 5], [0, 0, 40, 20]]
    assert entry["difficult"].tolist() == [True, False]


INVALID_VALUES = [
    None,
    "",
    "x",
    -1,
    0,
    1e300,
    float("nan"),
    True,
    [],
    [None],
    [[1]],
    [1, 2, 3],
    {},
    {"a": 1},
]


def mutate_json(content, rng):
    """Replace or delete one value, at any depth."""
    root = parent = copy.deepcopy(content)
    while True:
        keys = list(parent) if isinstance(parent, dict) else list(range(len(parent)))
        key = keys[rng.integers(len(keys))]
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.85):
            break
        parent = parent[key]
    if rng.random() < 0.2:
        del parent[key]
    else:
        parent[key] = INVALID_VALUES[rng.integers(len(INVALID_VALUES))]
    return json.dumps(root)


def mutate_text(text, rng):
    """Replace one token, or truncate the text."""
    if rng.random() < 0.1:
        return text[: rng.integers(len(text))]
    tokens = list(re.finditer(r"[\w.]+", text))
    token = tokens[rng.integers(len(tokens))]
    value = INVALID_VALUES[rng.integers(len(INVALID_VALUES))]
    return text[: token.start()] + str(value) + text[token.end() :]


@pytest.mark.parametrize("name", ["coco.json", "a.json", "a.xml", "a.txt", "data.yaml"])
def test_mutated_files_load_or_raise_with_file_name(tmp_path, name):
    save_image(tmp_path / "a.jpg", BLANK_IMAGE)
    runs = {"size": [20, 40], "counts": [5, 10, 785]}
    rle_entry = {
        "image_id": 3,
        "category_id": 90,
        "segmentation": runs,
        "iscrowd": 0,
        "score": 1,
    }
    circle = {"label": "café", "shape_type": "circle", "points": [[5, 5], [7, 7]], "group_id": 1}
    contents = {
        "coco.json": COCO_CONTENT | {"annotations": [*COCO_CONTENT["annotations"], rle_entry]},
        "a.json": {
            "imagePath": "a.jpg",
            "imageHeight": 20,
            "shapes": [*LABELME_CONTENT["shapes"], circle],
        },
        "a.xml": VOC_XML,
        "a.txt": "0 0.1 0.1 0.5 0.1 0.5 0.5\n1 0.2 0.2 0.6 0.2 0.6 0.6 0.2 0.6\n",
        "data.yaml": "path: .\ntrain: [.]\nnc: 2\nnames:\n  0: a\n  1: b\n",
    }
    for other, content in contents.items():
        write_file(tmp_path / other, content)
    path = tmp_path / name
    loaders = {
        "coco.json": lambda target: load_coco(path, tmp_path, target=target),
        "a.json": lambda target: load_labelme(path, target=target, target_names=["café", "x"]),
        "a.xml": lambda target: load_voc(path, tmp_path),
    }
    load = loaders.get(name, lambda target: load_yolo(tmp_path / "data.yaml", target=target))
    mutate = mutate_json if name.endswith("json") else mutate_text
    rng = np.random.default_rng(0)
    success_count = 0
    for trial in range(150):
        write_file(path, mutate(contents[name], rng))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                y = load(["boxes", "masks", "instances"][trial % 3]).target
        except (ValueError, FileNotFoundError) as error:
            assert re.search(r"\w+\.(json|xml|txt|yaml)", str(error)), path.read_text()
            continue
        entry = y[0]
        columns = entry.values() if isinstance(entry, dict) else [entry]
        assert all(np.isfinite(part).all() for part in columns if part.dtype.kind == "f")
        success_count += 1
    assert 0 < success_count < 150


FORMATS = {
    "coco": (datasets.write_coco, load_coco, "out/set.json"),
    "voc": (datasets.write_voc, load_voc, "out"),
    "yolo": (datasets.write_yolo, load_yolo, "out"),
}


@pytest.mark.parametrize("labels", [["<b>&é", "no", "<b>&é"], [7, 0, 7]])
@pytest.mark.parametrize("format_name", FORMATS)
def test_boxes_round_trip(tmp_path, format_name, labels):
    write, load, output_path = FORMATS[format_name]
    paths = [
        save_image(tmp_path / "images" / name, BLANK_IMAGE) for name in ("x/a.1.png", "y/a.1.png")
    ]
    entry = {
        "boxes": [[0, 0, 1, 1], [3.25, 4.5, 3.75, 19.125], [0, 0, 40, 20]],
        "labels": labels,
        "scores": [0.5, 0.25, 1 / 3],
        "difficult": [False, True, False],
    }
    y = [entry, {"boxes": [], "labels": []}]
    write(tmp_path / output_path, paths, y)
    first, second = load(tmp_path / output_path, tmp_path / "images").target
    assert_allclose(first["boxes"], entry["boxes"], atol=1e-6)
    assert second["boxes"].shape == (0, 4)
    for key in ["labels"] if format_name == "yolo" else ["labels", "scores", "difficult"]:
        assert first[key].tolist() == entry[key]
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write(tmp_path / output_path, paths, y)


@pytest.mark.parametrize("format_name", FORMATS)
def test_arrays_are_saved_with_their_annotations(tmp_path, format_name):
    write, load, output_path = FORMATS[format_name]
    X = np.random.default_rng(0).random((2, 8, 9, 5), np.float32)
    write(
        tmp_path / output_path, X, [[1, 0, 0, 4, 4], [0, 2, 2, 5, 5]], target_names=["cat", "dog"]
    )
    dataset = load(tmp_path / output_path, tmp_path / "out/images")
    assert_array_equal(dataset.data, X)
    assert [entry["labels"].tolist() for entry in dataset.target] == [["dog"], ["cat"]]


def test_write_yolo_preserves_existing_class_ids(tmp_path):
    for name, label in (("a", "dog"), ("b", "cat")):
        datasets.write_yolo(
            tmp_path, [save_image(tmp_path / f"{name}.png", BLANK_IMAGE)], [[label, 0, 0, 4, 4]]
        )
    assert [entry["labels"][0] for entry in load_yolo(tmp_path, tmp_path).target] == ["dog", "cat"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_instances_round_trip(tmp_path):
    image = np.random.default_rng(0).integers(-1, 4, (20, 40))
    image[:, -2:] = 3
    y = [{"instances": image, "labels": [5, 2, 5], "scores": [0.9, 0.8, 0.7]}]
    datasets.write_coco(tmp_path / "set.json", [BLANK_IMAGE], iter(y))
    entry = load_coco(tmp_path / "set.json", tmp_path, target="instances").target[0]
    for key, values in y[0].items():
        assert_array_equal(entry[key], values)
    reference = COCO(tmp_path / "set.json")
    for instance_id, annotation in zip([-1, 1, 2, 3], reference.anns.values()):
        assert_array_equal(reference.annToMask(annotation), image == instance_id)
        assert annotation["bbox"] == rle.toBbox(annotation["segmentation"]).tolist()


def test_convert_boxes_normalizes_coordinates():
    normalized = datasets.convert_boxes(
        [["a", 10, 5, 30, 10]], target="cxcywh", image_size=(20, 40), normalize=True
    )
    assert normalized.tolist() == [["a", 0.5, 0.375, 0.5, 0.25]]
    with pytest.raises(ValueError, match="requires image_size"):
        datasets.convert_boxes([[10, 5, 30, 10]], normalize=True)
