"""DICOM, NRRD, MetaImage and Slicer's segmentations, checked against SimpleITK."""

import gzip
import pickle
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from sksegment import VolumeSegmenter, predict_to_folder
from sksegment.datasets import load_volume_folder, make_volumes, read_volume
from sksegment.metrics import dice_score

VOLUME = np.random.default_rng(0).integers(-1000, 1000, (6, 12, 16)).astype(np.int16)
LABELS = np.zeros(VOLUME.shape, np.uint8)
LABELS[1:3, 2:6, 3:8] = 1
LABELS[3:5, 7:10, 9:14] = 2
OBLIQUE = Rotation.from_euler("xyz", [12, -20, 25], degrees=True).as_matrix()
PATIENT_NAME = "Doe^Jane"


def make_image(values, direction=OBLIQUE):
    image = sitk.GetImageFromArray(values, isVector=values.ndim == 4)
    image.SetSpacing((0.5, 0.75, 1.25))
    image.SetOrigin((-11.0, 23.0, 7.0))
    image.SetDirection(direction.ravel())
    return image


def save_itk(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)
    return path


def save_dicom(directory, image, name="IM{}", offsets=None, tags=lambda index: {}):
    """Write a CT series whose file names are not in the order of the slices."""
    directory.mkdir(parents=True, exist_ok=True)
    axes = np.reshape(image.GetDirection(), (3, 3))
    writer = sitk.ImageFileWriter()
    writer.SetImageIO("GDCMImageIO")
    writer.KeepOriginalImageUIDOn()
    paths = []
    for index, number in enumerate(np.random.default_rng(0).permutation(image.GetDepth())):
        position = np.array(image.TransformIndexToPhysicalPoint((0, 0, index)))
        if offsets is not None:
            position += axes @ offsets[index]
        attributes = {
            "0008|0060": "CT",
            "0010|0010": PATIENT_NAME,
            "0020|000d": "2.25.1",
            "0020|000e": "2.25.2",
            "0020|0032": "\\".join(f"{value:.4f}" for value in position),
            "0020|0037": "\\".join(f"{value:.6f}" for value in axes.T[:2].ravel()),
        }
        plane = image[:, :, index]
        for tag, value in (attributes | tags(index)).items():
            plane.SetMetaData(tag, value)
        paths.append(directory / name.format(number))
        writer.SetFileName(str(paths[-1]))
        writer.Execute(plane)
    return paths


def save_segmentation(path, image, segments):
    """Write `segments` of (name, value, layer)."""
    for index, (name, value, layer) in enumerate(segments):
        fields = {"Name": name, "LabelValue": value, "Layer": layer, "Color": "1 0.2 0"}
        for key, text in fields.items():
            image.SetMetaData(f"Segment{index}_{key}", str(text))
    return save_itk(path, image)


def resample_like(path, reference):
    image = sitk.Resample(sitk.ReadImage(path), reference, interpolator=sitk.sitkNearestNeighbor)
    return sitk.GetArrayFromImage(image)


@pytest.mark.parametrize("suffix", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_itk_files_keep_values_and_spacing(tmp_path, suffix):
    path = save_itk(tmp_path / f"a{suffix}", make_image(VOLUME))
    values, spacing = read_volume(path, return_spacing=True)
    assert_array_equal(values, VOLUME)
    assert_allclose(spacing, (1.25, 0.75, 0.5))
    bands = np.stack([VOLUME, -VOLUME], axis=-1)
    assert_array_equal(read_volume(save_itk(tmp_path / f"b{suffix}", make_image(bands))), bands)
    series = sitk.JoinSeries([make_image(VOLUME), make_image(-VOLUME)])
    assert_array_equal(read_volume(save_itk(tmp_path / f"c{suffix}", series)), bands)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_truncated_file_is_rejected(tmp_path, suffix):
    path = save_itk(tmp_path / f"a{suffix}", make_image(VOLUME))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"a{suffix}"):
        read_volume(path)


def test_dicom_series_is_detected_among_other_files(tmp_path):
    save_dicom(tmp_path / "study" / "series", make_image(VOLUME))
    (tmp_path / "DICOMDIR").write_bytes(bytes(128) + b"DICM")
    (tmp_path / "study" / "series" / "notes.txt").write_text("text")
    for path in (tmp_path, tmp_path / "DICOMDIR", tmp_path / "study" / "series"):
        values, spacing = read_volume(path, return_spacing=True)
        assert_array_equal(values, VOLUME)
        assert_allclose(spacing, (1.25, 0.75, 0.5), rtol=1e-3)


def test_each_dicom_slice_has_its_own_rescale_slope(tmp_path):
    slopes = np.array([1, 0.5, 0.25, 2, 1.5, 1])
    values = (VOLUME + 1000.0) * slopes[:, None, None] - 1024

    def get_tags(index):
        bits = {"0028|0100": "16", "0028|0101": "16", "0028|0102": "15", "0028|0103": "0"}
        return bits | {"0028|1052": "-1024", "0028|1053": str(slopes[index])}

    save_dicom(tmp_path, make_image(values), tags=get_tags)
    assert_array_equal(read_volume(tmp_path), values)


def test_multiframe_dicom_is_a_volume(tmp_path):
    values = (VOLUME + 1000).astype(np.uint16)
    path = save_itk(tmp_path / "a.dcm", make_image(values))
    assert_array_equal(read_volume(path), values)
    assert_allclose(read_volume(tmp_path, return_spacing=True)[1], (1.25, 0.75, 0.5))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"offsets": np.outer(range(6), [0, 0.4, 0])}, "gantry tilt of 17.7 degrees"),
        ({"offsets": np.outer([0, 0, 0, 1, 2, 3], [0, 0, 0.5])}, "uneven.*1.25 mm.*1.75 mm"),
        ({"offsets": np.outer([0, 0, 0, 2, 2, 2], [0, 0, 1.25])}, r"2 slice\(s\) are missing"),
        ({"offsets": np.outer([0, 0, 0, 1, 1, 1], [0, 0, -1.25])}, "same position"),
        ({"tags": lambda index: {"0018|0086": str(index % 2 + 1)}}, "2 echoes"),
        ({"tags": lambda index: {"0020|000e": f"2.25.{index // 3 + 7}"}}, "2 DICOM series.*25.7"),
    ],
)
def test_irregular_dicom_series_is_rejected(tmp_path, options, cause):
    save_dicom(tmp_path, make_image(VOLUME), **options)
    with pytest.raises(ValueError, match=cause) as error:
        read_volume(tmp_path)
    assert "IM" in str(error.value)


@pytest.mark.parametrize("byte_count", [0, 400, -100])
def test_damaged_last_slice_is_rejected(tmp_path, byte_count):
    path = save_dicom(tmp_path, make_image(VOLUME), "{}.dcm")[-1]
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(ValueError, match=path.name):
        read_volume(tmp_path)


def test_missing_extra_is_named(tmp_path, monkeypatch):
    path = save_itk(tmp_path / "a.nrrd", make_image(VOLUME))
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    with pytest.raises(ImportError, match=r'"volumes".*pip install SimpleITK'):
        read_volume(path)


def test_cropped_and_reoriented_labels_are_aligned_with_their_image(tmp_path):
    rng = np.random.default_rng(0)
    save_dicom(tmp_path / "scans" / "a", make_image(VOLUME))
    for suffix in [".nii.gz", ".nrrd", ".mha"] * 3:
        x, y, z = rng.integers(0, [4, 3, 2]).tolist()
        labels = sitk.PermuteAxes(make_image(LABELS)[x:15, y:11, z:5], rng.permutation(3).tolist())
        labels = sitk.Flip(labels, (rng.random(3) < 0.5).tolist())
        path = save_itk(tmp_path / f"a{suffix}", labels)
        X, Y = pickle.loads(
            pickle.dumps(load_volume_folder(tmp_path / "scans", [path], return_X_y=True))
        )
        assert_array_equal(X[0], VOLUME)
        assert_array_equal(Y[0], LABELS)


def test_segment_names_identify_classes(tmp_path):
    for name in "abc":
        save_itk(tmp_path / "images" / f"{name}.nrrd", make_image(VOLUME))
    layers = np.stack([LABELS == 2, LABELS == 1], axis=-1).astype(np.uint8)
    files = {
        "a": (make_image(LABELS), [("lésion", 1, 0), ("rib", 2, 0)]),
        "b": (make_image(LABELS * 3)[2:15, 1:11, 1:5], [("rib", 6, 0), ("lésion", 3, 0)]),
        "c": (make_image(layers), [("rib", 1, 0), ("lésion", 1, 1)]),
    }
    for name, content in files.items():
        save_segmentation(tmp_path / "labels" / f"{name}.seg.nrrd", *content)
    dataset = load_volume_folder(tmp_path / "images", tmp_path / "labels")
    assert_array_equal(dataset.target, [LABELS] * 3)
    assert dataset.target.schema.names == {0: "background", 1: "lésion", 2: "rib"}
    assert dataset.target.schema.colors[2] == (255, 51, 0)
    assert dice_score(dataset.target[:1], [tmp_path / "labels" / "b.seg.nrrd"]) == 1

    layers[1, 2, 3] = 1
    save_segmentation(tmp_path / "labels" / "c.seg.nrrd", make_image(layers), files["c"][1])
    with pytest.raises(ValueError, match=r"'rib' and 'lésion' of .*c\.seg\.nrrd overlap in 1 "):
        load_volume_folder(tmp_path / "images", tmp_path / "labels")


def test_segmentation_beside_its_image(tmp_path):
    save_itk(tmp_path / "a.nrrd", make_image(VOLUME))
    save_segmentation(tmp_path / "a.seg.nrrd", make_image(LABELS), [("x", 1, 0), ("y", 2, 0)])
    X, Y = load_volume_folder(tmp_path, tmp_path, return_X_y=True)
    assert_array_equal(X, [VOLUME])
    assert_array_equal(Y, [LABELS])


def test_slicer_sample_data(data):
    directory = data / "formats" / "nrrd"
    image, labels = directory / "CTChest4.nrrd", directory / "Segmentation.seg.nrrd"
    dataset = load_volume_folder([image], [labels])
    assert_array_equal(dataset.target[0], sitk.GetArrayFromImage(sitk.ReadImage(labels)))
    assert dataset.target.schema.names[1] == "ribs"
    with pytest.raises(ValueError, match="'overlapping sphere'"):
        load_volume_folder([image], [directory / "SegmentationOverlapping.seg.nrrd"])


def test_quantized_labels_without_a_unit_match_an_image_in_microns(tmp_path):
    labels = np.broadcast_to(np.arange(13.0).repeat(2), (4, 4, 26))
    image = nibabel.Nifti1Image(np.float32(labels), np.diag([2.0, 2, 5, 1]))
    image.header.set_xyzt_units("micron")
    image.to_filename(tmp_path / "a.nii")
    label_image = nibabel.Nifti1Image(labels, image.affine, dtype=np.uint8)
    label_image.to_filename(tmp_path / "a_seg.nii")
    assert_array_equal(load_volume_folder(tmp_path, tmp_path).target[0], labels)
    label_image.header.set_xyzt_units("mm")
    label_image.to_filename(tmp_path / "a_seg.nii")
    with pytest.raises(ValueError, match="spacings"):
        load_volume_folder(tmp_path, tmp_path)


@pytest.mark.parametrize("band_axis", [0, 1, 3])
def test_band_axis_of_a_plain_tiff(tmp_path, band_axis):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([VOLUME, -VOLUME], axis=band_axis))
    assert_array_equal(read_volume(tmp_path / "a.tif"), np.stack([VOLUME, -VOLUME], axis=-1))


def test_every_format_gives_the_same_prediction_in_physical_space(tmp_path):
    (volume,), (labels,) = make_volumes(1, size=(12, 16, 20), random_state=0)
    image = make_image(np.int16(1000 * (volume / volume.max())))
    X = [save_itk(tmp_path / "train.nrrd", image)]
    segments = [("organ", 1, 0), ("lesion", 2, 0)]
    Y = [save_segmentation(tmp_path / "a.seg.nrrd", make_image(np.uint8(labels)), segments)]
    model = VolumeSegmenter(network="3d", width=4, max_epochs=8, random_state=0).fit(X, Y)
    expected = model.predict(X)[0]
    assert len(np.unique(expected)) > 1

    scans = tmp_path / "scans"
    flipped = sitk.Flip(sitk.PermuteAxes(image, [1, 2, 0]), [True, False, False])
    for name, variant in {"oblique": image, "flipped": flipped}.items():
        for suffix in ("nii.gz", "nrrd", "nhdr", "mha", "mhd"):
            save_itk(scans / f"{name}_{suffix[:3]}.{suffix}", variant)
        save_dicom(scans / f"{name}_dicom", variant)
    paths = predict_to_folder(model, scans, tmp_path / "results", proba=True)
    suffixes = [".nii.gz", ".mha", ".mha", ".nrrd", ".nii.gz", ".nrrd"]
    assert ["".join(path.suffixes) for path in paths] == suffixes * 2
    for path in paths:
        assert_array_equal(resample_like(path, image), expected, err_msg=path.name)
    for path in filter(lambda path: path.is_file(), (tmp_path / "results").rglob("*")):
        content = path.read_bytes()
        content = gzip.decompress(content) if path.suffix == ".gz" else content
        assert PATIENT_NAME.encode() not in content
        assert b"2.25.2" not in content
    result = sitk.ReadImage(tmp_path / "results" / "oblique_nrr.nrrd")
    assert result.GetMetaData("Segment1_Name") == "lesion"
    for name in ("oblique_nrr_probabilities.nrrd", "oblique_mha_probabilities.mha"):
        assert_array_equal(read_volume(tmp_path / "results" / name).argmax(axis=-1), expected)

    swapped = make_image(np.uint8([0, 2, 1])[labels])
    path = save_segmentation(tmp_path / "b.seg.nrrd", swapped, [("lesion", 1, 0), ("organ", 2, 0)])
    assert model.score(X, [path]) == model.score(X, Y)

    # The digest of an input includes its detached data file.
    (scans / "oblique_mhd.raw").write_bytes(bytes(2 * volume.size))
    predict_to_folder(model, scans, tmp_path / "results", proba=True)
    assert not np.array_equal(read_volume(tmp_path / "results" / "oblique_mhd.mha"), expected)
