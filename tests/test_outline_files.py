"""ImageJ ROIs, QuPath GeoJSON, vector files for each tile, and Label Studio exports."""

import json

import numpy as np
import pytest
import rasterio
import roifile
import shapely
from PIL import Image
from roifile import ROI_TYPE, ImagejRoi

from sksegment.datasets import (
    load_coco,
    load_instance_folder,
    load_label_studio,
    load_scene,
    load_segmentation_folder,
    write_imagej_rois,
    write_qupath,
)

SIZE = (20, 40)
CENTER_Y, CENTER_X = np.indices(SIZE) + 0.5


@pytest.fixture
def directory(tmp_path):
    Image.new("L", SIZE[::-1]).save(tmp_path / "a b.png")
    return tmp_path


def make_feature(geometry, **properties):
    return {"type": "Feature", "geometry": geometry.__geo_interface__, "properties": properties}


def write_raster(path, pixels, west, resolution):
    transform = rasterio.Affine(resolution, 0, west, 0, -resolution, 5e6)
    height, width = pixels.shape
    with rasterio.open(path, "w", "GTiff", width, height, 1, 32633, transform, "uint8") as file:
        file.write(pixels, 1)


@pytest.mark.parametrize("write", [write_imagej_rois, write_qupath])
@pytest.mark.parametrize("classes", [None, ["cell", "Zellkern ä"], [0, 7]])
def test_random_instances_survive_round_trip(tmp_path, write, classes):
    rng = np.random.default_rng(0)
    label_images = [np.zeros(SIZE, int)]
    for count in (1, 2, 5, 300):
        # Noise has holes, single pixels, diagonal contacts and objects in several parts.
        noise = np.where(rng.random(SIZE) < 0.6 / count, 2, rng.integers(count + 2, size=SIZE))
        label_images.append(np.unique(noise, return_inverse=True)[1].reshape(SIZE) - 1)
    y = label_images
    if classes:
        y = [{"instances": ids, "labels": rng.choice(classes, ids.max())} for ids in label_images]
    write(tmp_path, np.zeros((len(y), *SIZE), np.uint8), y)
    loaded = load_instance_folder(tmp_path / "images", tmp_path).target
    for actual, expected in zip(loaded, y, strict=True):
        if classes:
            assert actual["labels"].tolist() == expected["labels"].tolist()
            actual, expected = actual["instances"], expected["instances"]
        np.testing.assert_array_equal(actual, expected)


def test_subpixel_polygon_covers_pixel_centers(directory):
    rng = np.random.default_rng(0)
    for _ in range(10):
        points = rng.uniform(-5, 45, (9, 2)).astype(np.float32)
        ImagejRoi.frompoints(points).tofile(directory / "a b.roi")
        expected = shapely.contains_xy(shapely.Polygon(points), CENTER_X, CENTER_Y)
        np.testing.assert_array_equal(
            load_instance_folder(directory, directory).target[0], expected
        )


def test_rois_follow_imagej_fill_rule(directory):
    oval = ImagejRoi(roitype=ROI_TYPE.OVAL, left=10, top=0, right=20, bottom=10)
    rectangle = ImagejRoi(roitype=ROI_TYPE.RECT, left=37, top=-2, right=45, bottom=4)
    left = ImagejRoi.frompoints([[0, 0], [4, 4], [0, 4]])
    right = ImagejRoi.frompoints([[0, 0], [4, 0], [4, 4]])
    roifile.roiwrite(directory / "a b_RoiSet.zip", [oval, rectangle, left, right])
    label_image = load_instance_folder(directory, directory).target[0]
    assert np.bincount(label_image.ravel())[1:].tolist() == [80, 12, 10, 6]


def test_line_roi_is_named_in_error(directory):
    ImagejRoi(roitype=ROI_TYPE.LINE, name="axon", x2=5, y2=5).tofile(directory / "a b.roi")
    with pytest.raises(ValueError, match=r"a b\.roi.*'axon'.*'line'"):
        load_instance_folder(directory, directory)


def test_qupath_cells_have_compartments_and_no_parent(directory):
    cell = make_feature(shapely.box(2, 2, 8, 8), objectType="cell", classification={"name": "T"})
    cell["nucleusGeometry"] = shapely.box(4, 4, 6, 6).__geo_interface__
    parent = make_feature(shapely.box(0, 0, 30, 20), objectType="annotation")
    (directory / "a b.geojson").write_text(json.dumps([parent, cell]))
    with pytest.warns(UserWarning, match="delimit a region"):
        nuclei = load_instance_folder(directory, directory, compartment="nucleus").target[0]
        masks = load_segmentation_folder(directory, directory, classes=["B", "T"])
    assert (nuclei["instances"].sum(), nuclei["labels"].tolist()) == (4, ["T"])
    assert np.bincount(masks.target[0].ravel()).tolist() == [764, 0, 36]


@pytest.mark.parametrize("suffix", [".geojson", ".parquet"])
def test_tiles_pair_with_vector_files(tmp_path, suffix):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    box = shapely.box(500_020, 5e6 - 50, 500_100, 5e6 - 10)
    for index, boxes in enumerate([[box], []]):
        write_raster(tmp_path / f"RGB_AOI_img{index}.tif", np.ones(SIZE, np.uint8), 5e5, 10)
        path = tmp_path / f"buildings_AOI_img{index}{suffix}"
        if suffix == ".geojson":
            crs = {"type": "name", "properties": {"name": "EPSG:32633"}}
            features = [make_feature(box, code=3) for box in boxes]
            content = {"type": "FeatureCollection", "crs": crs, "features": features}
            path.write_text(json.dumps(content))
            continue
        column = {"encoding": "WKB", "crs": rasterio.CRS.from_epsg(32633).to_dict(projjson=True)}
        metadata = {"geo": json.dumps({"primary_column": "shape", "columns": {"shape": column}})}
        columns = {"shape": [box.wkb for box in boxes], "code": [3] * len(boxes)}
        parquet.write_table(pyarrow.table(columns, metadata=metadata), path)
    expected = np.zeros((2, *SIZE))
    expected[0, 1:5, 2:10] = 3
    masks = load_segmentation_folder(tmp_path, tmp_path, field="code").target
    np.testing.assert_array_equal(list(masks), expected)


def write_tasks(directory, *annotations):
    task = {"data": {"img": "/data/upload/2/0a1b2c3d-a_b.png"}, "annotations": annotations}
    (directory / "export.json").write_text(json.dumps([task]))
    return directory / "export.json"


def make_result(region_type, **value):
    return {"type": f"{region_type}labels", "value": value | {f"{region_type}labels": ["cell"]}}


def test_label_studio_regions(directory):
    rectangle = make_result("rectangle", x=25, y=10, width=20, height=15, rotation=90)
    ellipse = make_result("ellipse", x=75, y=50, radiusX=20, radiusY=15, rotation=90)
    # A header, then runs of 4 transparent pixels, 2 opaque ones, and the transparent remainder.
    bits = f"{3200:032b}00111" + "1111" * 4
    bits += "".join(f"100{n - 1:016b}{value:08b}" for n, value in [(16, 0), (8, 255), (3176, 0)])
    brush = make_result("brush", rle=np.packbits(list(map(int, bits))).tolist())
    path = write_tasks(directory, {"result": [rectangle, ellipse, brush]})
    expected = 2 * (((CENTER_X - 30) / 3) ** 2 + ((CENTER_Y - 10) / 8) ** 2 < 1)
    expected[2:10, 7:10] = 1
    expected[0, 4:6] = 3
    target = load_label_studio(path, directory, target="instances").target[0]
    np.testing.assert_array_equal(target["instances"], expected)


def test_label_studio_annotators(directory):
    triangle = make_result("polygon", points=[[0, 0], [50, 0], [0, 50]])
    path = write_tasks(
        directory,
        {"completed_by": 1, "result": [triangle]},
        {"completed_by": 2, "result": []},
        {"completed_by": 3, "result": [], "was_cancelled": True},
    )
    with pytest.raises(ValueError, match=r"users 1, 2\. Pass"):
        load_label_studio(path, directory)
    areas = [load_label_studio(path, directory, annotator=user).target[0].sum() for user in (1, 2)]
    assert areas == [100, 0]


def test_cellpose_pickle_is_named(directory):
    np.save(directory / "a b_seg.npy", {"masks": np.zeros(SIZE)})
    with pytest.raises(ValueError, match=r"pickle.*Cellpose.*--save_tif"):
        load_instance_folder(directory / "*.png", directory / "*.npy")


def test_coco_category_name_may_be_float(directory):
    content = {
        "images": [{"id": 1, "file_name": "a b.png"}],
        "categories": [{"id": 0, "name": 1.0}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 0, "bbox": [4, 4, 8, 8]}],
    }
    (directory / "coco.json").write_text(json.dumps(content))
    assert load_coco(directory / "coco.json", directory).target[0]["labels"].tolist() == ["1.0"]


def test_bands_clipped_half_a_coarse_pixel_apart_are_aligned(tmp_path):
    paths = [tmp_path / "B04.tif", tmp_path / "B11.tif"]
    write_raster(paths[0], np.ones((4, 6), np.uint8), 500_010, 10)
    write_raster(paths[1], np.tile(np.uint8([1, 2, 3, 4]), (3, 1)), 500_000, 20)
    assert load_scene(paths).data[0][0, :, 1].tolist() == [1, 2, 2, 3, 3, 4]


@pytest.mark.slow
def test_predicted_outlines_load_as_predictions(tmp_path):
    from sksegment import InstanceSegmenter
    from sksegment.datasets import make_shapes

    X, y = make_shapes(4, target="instances", random_state=0)
    model = InstanceSegmenter(
        encoder="test_convnext", pretrained=False, max_epochs=40, random_state=0
    ).fit(X, y)
    (tmp_path / "images").mkdir()
    for index, image in enumerate(X):
        Image.fromarray(image).save(tmp_path / f"images/{index}.png")
    for outlines in ("imagej", "qupath"):
        paths = model.predict_to_folder(tmp_path / "images", tmp_path / outlines, outlines=outlines)
        expected = [np.asarray(Image.open(path)) for path in paths]
        assert np.any(expected)
        loaded = load_instance_folder(tmp_path / "images", tmp_path / outlines / "outlines").target
        np.testing.assert_array_equal([loaded.read(index) for index in range(4)], expected)
