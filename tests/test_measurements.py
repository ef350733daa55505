"""The table of `measure`, against scikit-image and analytic shapes."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage, special
from skimage.measure import label, regionprops

from sksegment import UNetSegmenter, VolumeSegmenter
from sksegment._inference.predictor import Predictor
from sksegment._postprocessing import regions
from sksegment.datasets import make_volumes


@pytest.fixture(scope="module")
def models():
    volumes, masks = make_volumes(2, size=(16, 16, 16), random_state=0)
    options = {"width": 2, "max_epochs": 1, "random_state": 0}
    images = np.random.default_rng(0).random((2, 16, 16, 2), np.float32)
    planes = (images[..., 0] > 0.5).astype(int)
    return {
        (2, 1): UNetSegmenter(pretrained=False, **options).fit(images[..., 0], planes),
        (2, 2): UNetSegmenter(pretrained=False, **options).fit(images, planes),
        (3, 1): VolumeSegmenter(network="3d", patch_size=16, **options).fit(volumes, masks),
    }


@pytest.fixture
def measure(models, monkeypatch):
    """Return a function that measures the images `X` as if `mask` were predicted for each."""

    def measure_mask(X, mask, *, axis_count=None, bands=1):
        monkeypatch.setattr(Predictor, "predict_iter", lambda self, view: [mask] * len(view))
        return models[axis_count or mask.ndim, bands].measure(X)

    return measure_mask


def make_ellipsoid(radii, spacing):
    axes = [
        np.arange(-radius - 2.3 * step, radius + 2 * step, step) / radius
        for radius, step in zip(radii, spacing)
    ]
    return (sum(axis**2 for axis in np.ix_(*axes)) <= 1).astype(np.uint8)


@pytest.mark.parametrize("size", [(40, 50), (14, 17, 19)])
@pytest.mark.parametrize("seed", range(2))
def test_columns_match_region_properties(measure, monkeypatch, size, seed):
    monkeypatch.setattr(regions, "_BLOCK_SIDES", {2: 16, 3: 8})
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=size), 1.2)
    mask = np.digitize(field / field.std(), [0.7, 1.5]).astype(np.uint8)
    image = rng.random(size, np.float32)
    table = measure([image], mask)
    expected = regionprops(label(mask), image.astype(float))
    assert_array_equal(table["id"], [region.label for region in expected])
    assert_array_equal(table["class"], [mask[*region.coords[0]] for region in expected])
    axes = "zyx"[-len(size) :]
    boxes = table[[axis + end for end in "12" for axis in axes]]
    assert_array_equal(boxes, [region.bbox for region in expected])
    centroids = table[[f"centroid_{axis}" for axis in axes]]
    assert_allclose(centroids, [region.centroid for region in expected])
    properties = {name: name for name in ("axis_major_length", "axis_minor_length", "extent")}
    properties |= {
        f"{name}_intensity": f"intensity_{name}" for name in ("mean", "std", "min", "max")
    }
    properties["equivalent_diameter"] = "equivalent_diameter_area"
    if len(size) == 2:
        properties |= {"perimeter": "perimeter_crofton", "eccentricity": "eccentricity"}
        rows = table[(table["eccentricity"] > 0.1)]
        angles = [expected[index].orientation for index in rows.index]
        assert_allclose(np.sin(rows["orientation"] - angles), 0, atol=1e-6)
    properties["area" if len(size) == 2 else "volume"] = "area"
    for column, name in properties.items():
        assert_allclose(table[column], [region[name] for region in expected], atol=1e-6)
    is_border = np.pad(np.zeros(np.subtract(size, 2), bool), 1, constant_values=True)
    touches = [is_border[*region.coords.T].any() for region in expected]
    assert_array_equal(table["touches_border"], touches)
    assert table.filter(regex="_um").columns.empty


def test_files_in_different_units_have_the_same_physical_columns(measure, tmp_path):
    mask = make_ellipsoid((20, 30), (0.5, 0.25))
    paths = [tmp_path / name for name in ("imagej.tif", "a.ome.tif", "dpi.tif", "inch.tif")]
    tifffile.imwrite(paths[0], mask, imagej=True, resolution=(4, 2), metadata={"unit": "um"})
    sizes = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5}
    tifffile.imwrite(paths[1], mask, metadata=sizes)
    tifffile.imwrite(paths[2], mask, resolution=(300, 300), resolutionunit="inch")
    tifffile.imwrite(paths[3], mask, imagej=True, resolution=(72, 72), metadata={"unit": "inch"})
    table = measure(paths, mask)
    eccentricity_squared = 1 - (20 / 30) ** 2
    expected = {
        "area_um2": np.pi * 20 * 30,
        "perimeter_um": 4 * 30 * special.ellipe(eccentricity_squared),
        "axis_major_length_um": 60,
        "axis_minor_length_um": 40,
        "eccentricity": eccentricity_squared**0.5,
    }
    for column, value in expected.items():
        assert_allclose(table[column][:2], value, rtol=0.015)
    assert table["area_um2"][2:].isna().all()
    assert_array_equal(table["area"], mask.sum())


def test_frames_have_the_calibration_of_their_file(measure, tmp_path):
    mask = make_ellipsoid((8, 8), (1, 1))
    metadata = {"unit": "um", "axes": "TYX"}
    frames = np.stack([mask] * 2)
    tifffile.imwrite(tmp_path / "a.tif", frames, imagej=True, resolution=(2, 2), metadata=metadata)
    table = measure([tmp_path / "a.tif"], mask)
    assert table["frame"].tolist() == [0, 1]
    assert_allclose(table["area_um2"], mask.sum() / 4)


def test_anisotropic_ball_has_its_volume_and_surface(measure, tmp_path):
    nibabel = pytest.importorskip("nibabel")
    mask = make_ellipsoid((12, 12, 12), (1, 0.5, 0.4))
    paths = [tmp_path / name for name in ("a.tif", "b.nii", "c.nii", "d.tif")]
    metadata = {"axes": "ZYX", "spacing": 1}
    options = {"imagej": True, "resolution": (2.5, 2)}
    tifffile.imwrite(paths[0], mask, metadata=metadata | {"unit": "um"}, **options)
    nibabel.Nifti1Image(mask, np.diag([-1, 0.5, 0.4, 1])).to_filename(paths[1])
    nibabel.Nifti1Image(mask, np.eye(4)).to_filename(paths[2])
    tifffile.imwrite(paths[3], mask, metadata=metadata, **options)
    table = measure(paths, mask)
    volume = 4 / 3 * np.pi * 12**3
    assert_allclose(table["volume_um3"], [volume, 1e9 * volume, np.nan, np.nan], rtol=0.01)
    assert_allclose(table["volume_mm3"][1], volume, rtol=0.01)
    assert_allclose(table["surface_area_um2"][0], 4 * np.pi * 12**2, rtol=0.01)
    assert_allclose(table["axis_minor_length_mm"][1], 24, rtol=0.01)
    assert_allclose(table["sphericity"][[0, 1, 3]], 1, rtol=0.01)


def test_spheroid_has_its_surface(measure, tmp_path):
    mask = make_ellipsoid((10, 10, 20), (1, 0.5, 0.5))
    metadata = {"axes": "ZYX", "spacing": 1, "unit": "um"}
    tifffile.imwrite(tmp_path / "a.tif", mask, imagej=True, resolution=(2, 2), metadata=metadata)
    eccentricity = 0.75**0.5
    surface = 2 * np.pi * 10 * (10 + 20 * np.arcsin(eccentricity) / eccentricity)
    assert_allclose(measure([tmp_path / "a.tif"], mask)["surface_area_um2"], surface, rtol=0.02)


@pytest.mark.parametrize(
    "crs, origin, step, pixel_area",
    [
        ("EPSG:32633", (500_000, 6_000_000), 10, 100),
        ("EPSG:2263", (1_000_000, 200_000), 10, (12000 / 3937) ** 2),  # US survey feet
        # At 60 degrees north, a degree is 111,412 m along the meridian and 55,800 m across it.
        ("EPSG:4326", (10, 60), 1e-5, 1.11412 * 0.558),
        ("EPSG:3857", (0, 8_399_738), 1, 111_412 * 55_800 / (2 * 111_319.5**2)),
    ],
)
def test_map_areas_are_those_on_the_ground(measure, tmp_path, crs, origin, step, pixel_area):
    rasterio = pytest.importorskip("rasterio")
    mask = make_ellipsoid((8, 8), (1, 1))
    transform = rasterio.Affine(step, 0, origin[0], 0, -step, origin[1])
    options = {"dtype": "uint8", "crs": crs, "transform": transform}
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", *mask.shape[::-1], 1, **options) as file:
        file.write(mask, 1)
    table = measure([tmp_path / "a.tif"], mask)
    assert_allclose(table["area_m2"], mask.sum() * pixel_area, rtol=1e-4)
    assert list(measure([tmp_path / "a.tif"], 0 * mask)) == list(table)


def test_named_bands_skip_values_without_data(measure, tmp_path):
    image = np.random.default_rng(0).random((2, 16, 16), np.float32)
    image[:, :4] = image[1, :8] = np.nan
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "GFP"]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", image, metadata=metadata)
    (row,) = measure([tmp_path / "a.ome.tif"], np.ones((16, 16), int), bands=2).itertuples()
    assert row.area == 12 * 16
    assert row.mean_intensity_GFP == row.mean_intensity_1 == pytest.approx(image[1, 8:].mean())
    assert row.max_intensity_DAPI == image[0, 4:].max()


def test_overlapping_classes_are_measured_separately(measure):
    mask = np.zeros((16, 16, 2), bool)
    mask[2:10, 2:10, 0] = mask[4:6, 4:6, 1] = mask[12:, 13:, 1] = True
    table = measure([np.zeros((16, 16), np.float32)], mask, axis_count=2)
    expected = pd.DataFrame({"id": [1, 2, 3], "class": [0, 1, 1], "area": [64, 4, 12]})
    assert_array_equal(table[list(expected)], expected)


def test_components_cover_the_predicted_foreground(models):
    volumes, _ = make_volumes(2, size=(16, 16, 16), random_state=1)
    model = models[3, 1]
    volumes_by_image = model.measure(volumes).groupby("image")["volume"].sum()
    expected = [np.count_nonzero(mask) for mask in model.predict(volumes)]
    assert_array_equal(volumes_by_image.reindex([0, 1], fill_value=0), expected)
