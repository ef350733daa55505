"""A model stores what its bands mean, and checks new data against that."""

import copy
import lzma
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from helpers import (
    ESTIMATORS,
    get_flat_outputs,
    have_equal_weights,
    make_block_images,
    make_fast_estimator,
    make_segmenter,
    make_training_data,
    save_image,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.pipeline import make_pipeline

from sksegment import load_model, save_model
from sksegment._cli import main
from sksegment._io.checks import check_images
from sksegment.datasets import load_scene, read_image
from sksegment.model_selection import split_scene
from sksegment.transforms import MapImages, RandomFlip

rasterio = pytest.importorskip("rasterio")

NAMES = ["red", "nir", "swir"]
GRID = "EPSG:32633", rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)
IMAGES, MASKS = make_block_images(2)
IMAGE = IMAGES[0]


def write_bands(path, pixels, names=None, scales=None, offsets=None, **options):
    """Write an image as GeoTIFF, or a volume as OME-TIFF."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if pixels.ndim == 4:
        metadata = {"axes": "CZYX", "Channel": {"Name": names}}
        stack = np.moveaxis(pixels, 3, 0)
        tifffile.imwrite(path, stack, ome=True, photometric="minisblack", metadata=metadata)
        return path
    bands = np.moveaxis(np.atleast_3d(pixels), 2, 0)
    shape = bands.shape[::-1]
    with rasterio.open(path, "w", "GTiff", *shape, *GRID, bands.dtype, **options) as file:
        file.write(bands)
        file.descriptions = names or [None] * len(bands)
        if scales is not None:
            file.scales, file.offsets = scales, offsets
    return path


def write_shuffled(directory, images, seed):
    """Write each image with its bands in a random order that differs from that of `NAMES`."""
    rng = np.random.default_rng(seed)
    orders = rng.choice([[0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]], len(images))
    return [
        write_bands(directory / f"{index}.tif", image[..., order], [NAMES[i] for i in order])
        for index, (image, order) in enumerate(zip(images, orders))
    ]


def write_calibrated(path, image, seed):
    """Write `image` with a random scale and offset for each band, without rounding errors."""
    rng = np.random.default_rng(seed)
    scales, offsets = 0.5 ** rng.integers(1, 6, 3), -rng.integers(1, 99, 3)
    stored = ((image - offsets) / scales).astype(np.uint16)
    return write_bands(path, stored, NAMES, scales.tolist(), offsets.tolist())


def write_band_files(directory, pattern, names=NAMES):
    return [
        write_bands(directory / pattern.format(name), IMAGE[..., index % 3])
        for index, name in enumerate(names)
    ]


def load_released_model(name, directory):
    archive = Path(__file__).parent / "format_2" / "models" / f"{name}.safetensors.xz"
    (path := directory / archive.stem).write_bytes(lzma.decompress(archive.read_bytes()))
    return load_model(path)


def run_predict(model, source, output):
    save_model(model, model_path := output.with_suffix(".safetensors"))
    return main(["predict", str(model_path), str(source), "-o", str(output)])


@pytest.fixture(scope="module", params=ESTIMATORS)
def fitted(request, tmp_path_factory):
    """Return a model that was fitted on files in mixed band orders, and two test images."""
    directory = tmp_path_factory.mktemp("bands")
    X, y = make_training_data(request.param, count=4)
    paths = write_shuffled(directory, X, seed=0)
    write_bands(paths[0], X[0], NAMES)
    model = make_fast_estimator(request.param).fit(paths, y)
    images = X[:2]
    expected = get_flat_outputs(model, list(images))
    assert expected.size
    return SimpleNamespace(model=model, images=images, expected=expected, X=X)


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scene")
    X = load_scene(write_band_files(directory, "LC08_2020_SR_{}.tif")).data
    return make_segmenter(max_epochs=10).fit(X, MASKS[:1])


def test_predictions_do_not_depend_on_band_order_or_indexing(fitted, tmp_path):
    assert fitted.model.band_names_ == NAMES
    paths = write_shuffled(tmp_path, fitted.images, seed=1)
    X = check_images(paths, spatial_axes=fitted.X.ndim - 2)
    for samples in (paths, X, [*X], [X[0].copy(), X[1] * 1]):
        assert_allclose(get_flat_outputs(fitted.model, samples), fitted.expected, atol=1e-5)


def test_predictions_do_not_depend_on_scale_and_offset(fitted, tmp_path):
    if fitted.X.ndim == 5:
        pytest.skip("OME-TIFF has no scale and offset")
    paths = [
        write_calibrated(tmp_path / f"{index}.tif", image, seed=index)
        for index, image in enumerate(fitted.images)
    ]
    expected = get_flat_outputs(fitted.model, list(fitted.images.astype(np.float32)))
    for samples in (paths, [*check_images(paths)]):
        assert_allclose(get_flat_outputs(fitted.model, samples), expected, atol=1e-5)


def test_command_on_shuffled_bands_writes_what_python_does(fitted, tmp_path):
    if "TorchSegmenter" in repr(fitted.model):
        pytest.skip("a model file holds no user's module")
    path = write_bands(tmp_path / "images" / "0.tif", fitted.images[0], NAMES)
    expected_paths = fitted.model.predict_to_folder(path.parent, tmp_path / "python")
    write_shuffled(path.parent, fitted.images[:1], seed=2)
    assert run_predict(fitted.model, path.parent, tmp_path / "command") == 0
    for expected_path in expected_paths:
        actual_path = tmp_path / "command" / expected_path.name
        if expected_path.suffix == ".tif":
            assert_array_equal(tifffile.imread(actual_path), tifffile.imread(expected_path))
        else:
            assert actual_path.read_bytes() == expected_path.read_bytes()


def test_missing_or_all_nan_band_is_named_in_the_error(fitted, tmp_path):
    image = fitted.images[0]
    path = write_bands(tmp_path / "a.tif", image, ["red", "red edge", "swir"])
    with pytest.raises(ValueError, match=r"a\.tif.*\['nir'\] are missing"):
        fitted.model.predict([path])
    with pytest.raises(ValueError, match=r"\['swir'\] of sample 0 are all NaN"):
        fitted.model.predict([image * np.float32([1, 1, np.nan])])


def test_fit_validation_and_warm_start_match_bands_by_name(tmp_path):
    reference = make_segmenter(max_epochs=2, warm_start=True)
    model = copy.deepcopy(reference)
    paths = write_shuffled(tmp_path / "first", IMAGES, seed=0)
    write_bands(paths[0], IMAGE, NAMES)
    shuffled = write_shuffled(tmp_path / "second", IMAGES, seed=1)
    for X in (paths, shuffled):
        reference.fit(list(IMAGES), MASKS, X_val=list(IMAGES), y_val=MASKS)
        model.fit(X, MASKS, X_val=shuffled, y_val=MASKS)
        assert have_equal_weights(model, reference)
        assert_array_equal(model.history_["val_score"], reference.history_["val_score"])
    other = write_bands(tmp_path / "other.tif", IMAGE, ["red", "green", "swir"])
    with pytest.raises(ValueError, match=r"\['nir'\] are missing"):
        make_segmenter().fit([paths[0], other], MASKS)
    with pytest.raises(ValueError, match=r"\['nir'\] of sample 1 are all NaN"):
        model.fit(IMAGES * np.float32([[[[1, 1, 1]]], [[[1, np.nan, 1]]]]), MASKS)


def test_pipelines_and_blocks_keep_the_names(tmp_path, segmenter):
    paths = write_shuffled(tmp_path, IMAGES, seed=0)
    pipeline = make_pipeline(RandomFlip(), make_segmenter(max_epochs=1))
    pipeline.fit([write_bands(tmp_path / "a.tif", IMAGE, NAMES)], MASKS[:1])
    assert_array_equal(pipeline.predict_proba(paths)[1], pipeline.predict_proba(list(IMAGES))[1])
    assert_array_equal(segmenter.predict([read_image(paths[0])])[0], segmenter.predict([IMAGE])[0])
    blocks, _, _ = split_scene(paths, MASKS, 16)
    (expected,) = segmenter.predict_proba([IMAGE[:16, 16:]])
    for samples in (blocks[[1]], [blocks[1]]):
        assert_array_equal(segmenter.predict_proba(samples)[0], expected)


@pytest.mark.parametrize("pattern", ["{}.tif", "LC09_2024_{}.tif", "T33_{}_10m.tif", "{}/a.tif"])
def test_band_files_are_matched_by_name(tmp_path, segmenter, pattern):
    assert segmenter.band_names_ == NAMES
    write_band_files(tmp_path, pattern, ["RED", "nir", "swir", "blue"])
    (actual,) = segmenter.predict_proba(load_scene(tmp_path).data)
    assert_array_equal(actual, segmenter.predict_proba([IMAGE])[0])


def test_command_predicts_each_scene_of_band_files(tmp_path, capsys):
    X = load_scene(write_band_files(tmp_path / "training", "{}.tif")).data
    model = make_fast_estimator("SegNetSegmenter").fit(X, MASKS[:1])
    write_band_files(tmp_path / "bands", "first_{}.tif")
    paths = write_band_files(tmp_path / "bands", "second_{}.tif")
    assert run_predict(model, tmp_path / "bands", tmp_path / "maps") == 0
    for name in ("first_nir.tif", "second_nir.tif"):
        assert_array_equal(tifffile.imread(tmp_path / "maps" / name), model.predict([IMAGE])[0])
    assert len(model.predict_to_folder(tmp_path / "bands", tmp_path / "python")) == 2
    paths[1].unlink()
    for source in (tmp_path / "bands", tmp_path / "bands" / "second_*.tif"):
        assert run_predict(model, source, tmp_path / "other") != 0
        assert "['nir'] are missing" in capsys.readouterr().err
    with pytest.raises(ValueError, match="Expected 3 band"):  # and not repeated as gray
        model.predict(paths[:1])


@pytest.mark.parametrize("names", [None, ["Band 1", "Band 2", "Band 3"], ["red", None, "swir"]])
def test_unnamed_bands_are_positional(tmp_path, segmenter, names):
    (actual,) = segmenter.predict_proba([write_bands(tmp_path / "a.tif", IMAGE, names)])
    assert_array_equal(actual, segmenter.predict_proba([IMAGE])[0])


def test_numbered_band_files_are_names(tmp_path):
    paths = write_band_files(tmp_path, "band{}.tif", "1234")
    model = make_segmenter(max_epochs=1).fit(load_scene(paths[:2]).data, MASKS[:1])
    with pytest.raises(ValueError, match=r"\['band1', 'band2'\] are missing"):
        model.predict(load_scene(paths[2:]).data)


def test_names_that_differ_for_the_only_band_are_not_stored(tmp_path):
    paths = [write_bands(tmp_path / f"{name}.tif", IMAGE[..., 0], [name]) for name in "ab"]
    assert make_segmenter(max_epochs=1).fit(paths, MASKS).band_names_ is None


def test_nan_bands_that_are_not_missing_are_accepted(segmenter):
    images = IMAGES.astype(np.float32)
    images[0, :16, :, 1] = np.nan
    blocks, _, _ = split_scene(images[:1], MASKS[:1], 16)
    assert len(segmenter.predict(blocks)) == len(segmenter.predict([*blocks])) == 4
    assert len(segmenter.predict([images[1] * np.nan])) == 1
    images[0, ..., 1] = np.nan
    with pytest.raises(ValueError, match=r"\['nir'\] of sample 0 are all NaN"):
        segmenter.predict(split_scene(images[:1], MASKS[:1], 16)[0])
    model = make_segmenter(max_epochs=1).fit(images, MASKS)
    assert model.required_bands_ == [0, 2]
    assert len(model.predict(images)) == 2
    imputer = MapImages(np.nan_to_num)
    assert len(segmenter.predict(imputer.transform(images))) == 2


def test_windowed_scene_is_reordered_calibrated_and_checked(tmp_path, segmenter, monkeypatch):
    monkeypatch.setattr("sksegment._io.raster.WINDOWED_PIXELS", 100)
    stored = IMAGE[..., ::-1] * np.uint16(2) + 2
    path = write_bands(tmp_path / "a.tif", stored, NAMES[::-1], [0.5] * 3, [-1] * 3)
    expected = segmenter.predict_proba([IMAGE])[0]
    assert_allclose(segmenter.predict_proba([path])[0], expected, atol=1e-5)
    path = write_bands(tmp_path / "b.tif", IMAGE * np.uint16([1, 0, 1]), NAMES, nodata=0)
    with pytest.raises(ValueError, match=r"\['nir'\] of sample 0.*all NaN"):
        segmenter.predict([path])


def test_training_set_may_mix_calibrated_and_plain_files(tmp_path):
    paths = [write_bands(tmp_path / "a.tif", IMAGE), write_calibrated(tmp_path / "b.tif", IMAGE, 0)]
    model = make_segmenter(max_epochs=1).fit(paths, MASKS)
    assert_allclose(model.scaling_.mean, IMAGE.mean(axis=(0, 1)))


def test_model_of_an_earlier_release_gets_stored_values(tmp_path):
    model = load_released_model("segnet_slim", tmp_path)
    assert model.band_names_ is None
    path = write_bands(tmp_path / "a.tif", IMAGE, NAMES, [0.1, 0.2, 0.3], [-5, 0, 5])
    expected = get_flat_outputs(model, [IMAGE])
    X = load_scene(path).data
    assert_allclose(X[0], IMAGE * [0.1, 0.2, 0.3] + [-5, 0, 5], atol=1e-5)
    blocks, _, _ = split_scene([path], MASKS[:1], 32)
    for samples in ([path], X, [*X], [*check_images([path])], blocks):
        assert_array_equal(get_flat_outputs(model, samples), expected)


@pytest.mark.parametrize("suffix", [".tif", ".png"])
def test_auxiliary_file_declares_nodata_scale_and_name(tmp_path, suffix):
    stored = np.uint16([[7, 10], [20, 30]])
    path = save_image(tmp_path / f"a{suffix}", stored)
    sidecar = tmp_path / f"a{suffix}.aux.xml"
    template = '<PAMDataset><PAMRasterBand band="1">{}</PAMRasterBand></PAMDataset>'
    sidecar.write_text(template.format('<Metadata><MDI key="STATISTICS_MEAN">1</MDI></Metadata>'))
    assert read_image(path).dtype == np.uint16
    elements = "<Description>height</Description><NoDataValue>7</NoDataValue><Scale>0.5</Scale>"
    sidecar.write_text(template.format(elements))
    for image in (read_image(path), load_scene(path).data[0]):
        assert_array_equal(image, [[np.nan, 5], [10, 15]])
    model = make_segmenter(max_epochs=1).fit([path], [np.eye(2, dtype=int)])
    assert model.band_names_ == ["height"]


@pytest.mark.parametrize("driver", ["GTiff", "PNG"])
def test_mask_file_declares_nodata(tmp_path, driver):
    path = tmp_path / {"GTiff": "a.tif", "PNG": "a.png"}[driver]
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        with rasterio.open(path, "w", driver, 32, 32, 3, *GRID, "uint8") as file:
            file.write(np.moveaxis(IMAGE, 2, 0))
        with rasterio.open(path, "r+") as file:
            file.write_mask(MASKS[0] != 1)
    assert Path(f"{path}.msk").exists()
    assert_array_equal(read_image(path), np.where(MASKS[0, ..., None] == 1, np.nan, IMAGE))


def test_each_band_of_a_vrt_has_its_own_nodata_and_dtype(tmp_path):
    bands = []
    for index, (dtype, nodata) in enumerate([("Byte", None), ("Int16", -9999), ("UInt16", 0)]):
        values = np.array([[nodata or 0, 100]], dtype.lower().replace("byte", "uint8"))
        source = write_bands(tmp_path / f"{index}.tif", values)
        tag = "" if nodata is None else f"<NoDataValue>{nodata}</NoDataValue>"
        bands.append(
            f'<VRTRasterBand dataType="{dtype}" band="{index + 1}">{tag}<SimpleSource>'
            f"<SourceFilename>{source}</SourceFilename></SimpleSource></VRTRasterBand>"
        )
    path = tmp_path / "a.vrt"
    path.write_text(f'<VRTDataset rasterXSize="2" rasterYSize="1">{"".join(bands)}</VRTDataset>')
    for image in (load_scene(path).data[0], read_image(path)):
        assert_array_equal(image, [[[0, np.nan, np.nan], [100, 100, 100]]])


def test_imagej_calibration_is_applied_except_for_earlier_models(tmp_path):
    calibration = {"axes": "CYX", "cf": 0, "c0": -32768.0, "c1": 1.0}
    stored = np.moveaxis(IMAGE, 2, 0).astype(np.uint16)
    tifffile.imwrite(path := tmp_path / "a.tif", stored, imagej=True, metadata=calibration)
    assert_array_equal(read_image(path), IMAGE.astype(int) - 32768)
    model = load_released_model("segnet_slim", tmp_path)
    expected = get_flat_outputs(model, [IMAGE.astype(np.uint16)])
    for samples in ([path], [*check_images([path])]):
        assert_array_equal(get_flat_outputs(model, samples), expected)


def test_volume_model_of_an_earlier_release_gets_stored_values(tmp_path):
    model = load_released_model("volume_3d", tmp_path)
    stored = np.random.default_rng(0).integers(0, 200, (8, 16, 16), np.uint8)
    calibration = {"axes": "ZYX", "cf": 0, "c0": 300.0, "c1": -2.0}
    tifffile.imwrite(path := tmp_path / "a.tif", stored, imagej=True, metadata=calibration)
    assert_array_equal(get_flat_outputs(model, [path]), get_flat_outputs(model, [stored]))
