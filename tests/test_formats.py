"""Image files are read as saved and as declared, or rejected with an error that names the cause."""

import warnings

import imagecodecs
import numpy as np
import pytest
import skimage.io
import tifffile
from helpers import make_block_images, make_segmenter, run_python, save_image
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from sksegment.datasets import load_image_folder, load_segmentation_folder, read_image, read_mask

GRAY = np.arange(240, dtype=np.uint8).reshape(12, 20)
PHOTO = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
STACK = np.stack([GRAY] * 5)


def make_nodata_tag(value):
    return [(42113, "s", 0, str(value), True)]


def read_image_set(directory):
    """Return the images under `directory / "a"`, read by a loader as one set."""
    return list(load_image_folder(directory).data)


def write_with_pillow(path, array, rng):
    suffix = rng.choice([".png", ".tif", ".bmp", ".ppm", ".webp", ".jp2"])
    exact_dtypes = {".png": "u1 u2", ".tif": "u1 u2 i4 f4", ".ppm": "u1 u2", ".jp2": "u1 u2"}
    has_alpha = array.shape[2:] in ((2,), (4,))
    if array.dtype.str[1:] not in exact_dtypes.get(suffix, "u1") or (
        has_alpha and suffix != ".tif"
    ):
        raise TypeError("the format cannot store this array exactly")
    if suffix == ".webp" and array.ndim == 2:
        raise TypeError("WebP has no grayscale mode")
    return save_image(path.with_suffix(suffix), Image.fromarray(array), lossless=True)


def write_with_tifffile(path, array, rng):
    options = {
        "compression": rng.choice([None, "zlib", "lzw", "zstd"]),
        "byteorder": rng.choice(["<", ">"]),
        "bigtiff": bool(rng.integers(2)),
        "tile": [None, (16, 16)][rng.integers(2)],
    }
    layout = rng.choice(["plain", "contig", "separate", "YXC", "CYX", "imagej", "ome"])
    if layout in ("separate", "CYX", "imagej", "ome") and array.ndim == 3:
        array = np.moveaxis(array, 2, 0)
    if array.ndim == 3 and layout != "plain":
        options["photometric"] = "minisblack"
        if layout in ("contig", "separate"):
            options["planarconfig"] = layout
        else:
            options["metadata"] = {"axes": "YXC" if layout == "YXC" else "CYX"}
    if layout in ("imagej", "ome"):
        options[layout] = True
    tifffile.imwrite(path, array, **options)
    return path


def write_with_skimage(path, array, rng):
    fits_png = array.dtype == np.uint8 and array.shape[2:] in ((), (3,))
    path = path.with_suffix(rng.choice([".tif", ".png"]) if fits_png else ".tif")
    skimage.io.imsave(path, array, check_contrast=False)
    return path


def write_with_numpy(path, array, rng):
    np.save(path.with_suffix(".npy"), np.asarray(array, order=rng.choice(["C", "F"])))
    return path.with_suffix(".npy")


@pytest.mark.parametrize(
    "write", [write_with_pillow, write_with_tifffile, write_with_skimage, write_with_numpy]
)
def test_random_arrays_round_trip(tmp_path, write):
    rng = np.random.default_rng(0)
    compared_count = 0
    for index in range(300):
        bands = [(), (), (1,), (2,), (3,), (3,), (4,), (5,), (6,), (13,)][rng.integers(10)]
        size = rng.integers(5, 40, 2)
        dtype = rng.choice(["u1", "u1", "u1", "u2", "i2", "i4", "f4", "f8"])
        array = rng.integers(0, 4096, (*size, *bands)).astype(dtype)
        try:
            with warnings.catch_warnings(action="ignore"):
                path = write(tmp_path / f"{index}.tif", array, rng)
        except (TypeError, ValueError):  # the writer does not support this layout
            continue
        try:
            image = read_image(path)
        except ValueError as error:
            # Only an array with as many bands as rows or columns could be slices as well.
            assert array.shape[2] >= min(size) and path.name in str(error)
            assert "read_volume" in str(error)
            continue
        assert_array_equal(np.atleast_3d(image), np.atleast_3d(array), str(path), strict=True)
        compared_count += 1
    assert compared_count > 50


@pytest.mark.parametrize(
    "shape, expected",
    [
        ((12, 20, 1), (12, 20, 1)),
        ((1, 12, 20), (12, 20)),
        ((1, 12, 20, 3), (12, 20, 3)),
        ((1, 12, 20, 6), (12, 20, 6)),
        ((1, 1, 12, 20), (12, 20)),
        ((1, 20), (1, 20)),
        ((12, 1, 3), (12, 1, 3)),
        ((9, 9, 30), (9, 9, 30)),
    ],
)
def test_axes_of_length_one_and_many_bands(tmp_path, shape, expected):
    array = np.arange(np.prod(shape), dtype=np.uint16).reshape(shape)
    tifffile.imwrite(tmp_path / "a.tif", array)
    assert_array_equal(read_image(tmp_path / "a.tif"), array.reshape(expected))


def append_pages(path, pages, **options):
    for page in pages:
        tifffile.imwrite(path, page, append=True, **options)


def write_positions(path):
    with tifffile.TiffWriter(path, ome=True) as writer:
        writer.write(GRAY)
        writer.write(GRAY)


def save_frames(path, file_format):
    frames = [Image.fromarray(GRAY + index) for index in range(3)]
    frames[0].save(path, file_format, save_all=True, append_images=frames[1:])


STACK_WRITERS = {
    "slices": lambda path: tifffile.imwrite(path, STACK, imagej=True, metadata={"axes": "ZYX"}),
    "time points": lambda path: tifffile.imwrite(path, STACK, ome=True, metadata={"axes": "TYX"}),
    "three slices": lambda path: tifffile.imwrite(path, STACK[:3], photometric="minisblack"),
    "unnamed": lambda path: tifffile.imwrite(path, STACK),
    "color": lambda path: tifffile.imwrite(path, np.stack([PHOTO] * 2)),
    "appended": lambda path: append_pages(path, STACK),
    "appended without metadata": lambda path: append_pages(path, STACK, metadata=None),
    "other sizes": lambda path: append_pages(path, [GRAY, GRAY[:7]], metadata=None),
    "positions": write_positions,
    "Pillow pages": lambda path: save_frames(path, "TIFF"),
    "GIF": lambda path: save_frames(path, "GIF"),
    "APNG": lambda path: save_frames(path, "PNG"),
}


@pytest.mark.parametrize("stack_type", STACK_WRITERS)
def test_stack_error_names_the_volume_reader(tmp_path, stack_type):
    STACK_WRITERS[stack_type](tmp_path / "stack.tif")
    for read in (read_image, read_mask):
        with pytest.raises(ValueError, match=r"stack\.tif.*read_volume.*VolumeSegmenter"):
            read(tmp_path / "stack.tif")


def test_unnamed_pages_are_bands_when_the_mask_is_2d(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK)
    save_image(tmp_path / "a_mask.png", GRAY > 99)
    X, _ = load_segmentation_folder(tmp_path, tmp_path, return_X_y=True)
    assert_array_equal(X[0], np.moveaxis(STACK, 0, 2))


def test_previews_and_overviews_are_ignored(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(PHOTO, metadata=None)
        writer.write(PHOTO[::2, ::2], subfiletype=1, metadata=None)
        writer.write(GRAY[:3, :3], subfiletype=1, metadata=None)
    assert_array_equal(read_image(tmp_path / "a.tif"), PHOTO)


@pytest.mark.parametrize(
    "dtype, stored, declared",
    [
        ("f4", -9999, "-9999"),
        ("f4", np.finfo("f4").min, "-3.402823e+38"),
        ("f4", -99.9, "-99,9"),
        ("f8", np.nan, "nan"),
        ("u2", 65535, "65535"),
        ("i4", -(2**31), "-2147483648"),
    ],
)
def test_declared_no_data_is_nan(tmp_path, dtype, stored, declared):
    pixels = GRAY.astype(dtype)
    pixels[:2] = stored
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=make_nodata_tag(declared))
    assert_array_equal(read_image(tmp_path / "a.tif"), np.where(GRAY < 40, np.nan, GRAY))


def test_saturated_color_is_not_no_data(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", np.uint8([[[0, 0, 0], [9, 0, 0]]]), extratags=make_nodata_tag(0)
    )
    assert_array_equal(read_image(tmp_path / "a.tif"), [[[np.nan] * 3, [9, 0, 0]]])


def test_no_data_is_excluded_from_the_scaling(tmp_path):
    X, Y = make_block_images(3)
    X = X.astype(np.uint16)
    X[1, :9] = 65535
    paths = [tmp_path / f"{index}.tif" for index in range(3)]
    for index, path in enumerate(paths):
        tifffile.imwrite(path, X[index], extratags=make_nodata_tag(65535) if index == 1 else [])
    masked = np.ma.masked_equal(X, 65535)
    for images in (paths, masked, [X[0], masked[1], X[2]]):
        model = make_segmenter(max_epochs=1).fit(images, Y)
        assert_allclose(model.scaling_.mean, masked.mean(axis=(0, 1, 2)))
        assert model.predict(X[:1]).shape == (1, 32, 32)


def test_display_lookup_table_is_not_applied(tmp_path):
    table = np.zeros((3, 256), np.uint16)
    table[1] = np.arange(256) * 256
    tifffile.imwrite(tmp_path / "tinted.tif", GRAY, imagej=True, colormap=table)
    tifffile.imwrite(tmp_path / "indexed.tif", GRAY, colormap=table)
    assert_array_equal(read_image(tmp_path / "tinted.tif"), GRAY)
    assert_array_equal(read_image(tmp_path / "indexed.tif"), np.dstack([0 * GRAY, GRAY, 0 * GRAY]))


def test_min_is_white(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, GRAY, photometric="miniswhite")
    assert_array_equal(read_image(path), Image.open(path))
    tifffile.imwrite(path, GRAY > 99, metadata=None, software="a scanner")
    assert_array_equal(read_image(path), Image.open(path).convert("L"))
    tifffile.imwrite(path, GRAY > 99)
    assert_array_equal(read_mask(path), GRAY > 99)


def test_other_color_models_are_converted_to_rgb(tmp_path):
    path = tmp_path / "a.tif"
    cmyk = np.dstack([PHOTO, GRAY])
    expected = np.asarray(Image.frombytes("CMYK", (20, 12), cmyk.tobytes()).convert("RGB"))
    tifffile.imwrite(path, cmyk, photometric="separated")
    assert_array_equal(read_image(path), expected)
    tifffile.imwrite(path, cmyk * np.uint16(257), photometric="separated")
    assert_allclose(read_image(path) / 257, expected, atol=0.51)
    save_image(path, Image.fromarray(PHOTO).convert("YCbCr"))
    assert_allclose(read_image(path).astype(int), PHOTO, atol=3)
    desaturated = PHOTO // 4 + 100
    save_image(path, Image.fromarray(desaturated).convert("LAB"))
    assert_allclose(read_image(path).astype(int), desaturated, atol=5)
    tifffile.imwrite(path, np.full((16, 16, 3), (200, 40, 90), np.uint8), compression="jpeg")
    assert_allclose(read_image(path)[8, 8].astype(int), (200, 40, 90), atol=2)


def test_twelve_bit_values_are_not_rescaled(tmp_path):
    pixels_12_bit = PHOTO.astype(np.uint16) * 16
    files = {
        "a.ppm": (b"P6 20 12 4095\n" + pixels_12_bit.astype(">u2").tobytes(), pixels_12_bit),
        "a.pgm": (
            b"P5\n# camera\n20 12\n4095\n" + pixels_12_bit[..., 0].astype(">u2").tobytes(),
            pixels_12_bit[..., 0],
        ),
        "text.pgm": (b"P2 2 1 4095\n7 # dim\n4000", np.uint16([[7, 4000]])),
        "a.jp2": (
            imagecodecs.jpeg2k_encode(pixels_12_bit, level=0, bitspersample=12),
            pixels_12_bit,
        ),
    }
    for name, (content, expected) in files.items():
        (tmp_path / name).write_bytes(content)
        assert_array_equal(read_image(tmp_path / name), expected, name, strict=True)


@pytest.mark.parametrize("color_value", [0, 255])
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_alpha_channel_is_the_image_when_color_is_uniform(tmp_path, mode, color_value):
    alphas = [0 * GRAY, 0 * GRAY + 255, GRAY]
    for index, alpha in enumerate(alphas):
        path = tmp_path / f"a/{index}.png"
        if mode == "P":
            save_image(path, alpha, [[color_value] * 3] * 256, transparency=bytes(range(256)))
        else:
            save_image(path, np.dstack([0 * GRAY + color_value] * (len(mode) - 1) + [alpha]))
    for image, alpha in zip(read_image_set(tmp_path), alphas):
        assert_array_equal(np.atleast_3d(image)[..., 0], alpha)


def test_blank_image_among_photographs_keeps_its_color(tmp_path):
    save_image(tmp_path / "a/0.png", np.full((12, 20, 4), (255, 255, 255, 0), np.uint8))
    save_image(tmp_path / "a/1.png", np.dstack([PHOTO, GRAY]))
    blank, photo = read_image_set(tmp_path)
    assert (blank == 255).all()
    assert_array_equal(photo, PHOTO)


def test_other_suffixes_are_read_or_reported(tmp_path):
    uniform = np.full((12, 20, 3), (200, 40, 90), np.uint8)
    for name, file_format in {
        "1.jfif": "JPEG",
        "2.jpe": "JPEG",
        "3.avif": "AVIF",
        "4.jp2": None,
    }.items():
        save_image(tmp_path / "a" / name, uniform, format=file_format)
    np.save(tmp_path / "a/5.npy", uniform)
    np.save(tmp_path / "a/1.npy", uniform)
    np.save(tmp_path / "a/1_seg.npy", {"masks": GRAY})
    (tmp_path / "a/6.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.warns(UserWarning, match=r"Skipped 1 file\(s\) \(\S*6\.HEIC\): HEIF") as caught:
        images = read_image_set(tmp_path)
    assert str(caught[0].message).count("Skipped 1 file") == 3
    assert_allclose(np.array(images, int), [uniform] * 5, atol=4)
    for name, cause in {"6.HEIC": "HEIF is not supported", "1_seg.npy": "Cellpose"}.items():
        with pytest.raises(ValueError, match=f"{name}.*{cause}"):
            read_image(tmp_path / "a" / name)


@pytest.mark.parametrize("code", ["1 5 40 5", "1 5 " * 2000, ""], ids=["short", "long", "empty"])
def test_run_length_encoding_is_rejected_as_a_path(code):
    with pytest.raises(ValueError, match="run-length") as error:
        make_segmenter().fit(make_block_images(1)[0], [code])
    assert len(str(error.value)) < 500


def test_oversized_array_is_rejected_before_it_is_read():
    oversized = np.broadcast_to(np.float64(1), (1, 30_000, 30_000, 3))
    for images in (oversized, list(oversized)):
        with pytest.raises(ValueError, match="past the limit"):
            make_segmenter().fit(images, np.broadcast_to(np.uint8(1), oversized.shape[:3]))


def test_arrays_do_not_require_imagecodecs():
    code = "import sys; sys.modules['imagecodecs'] = None; import sksegment.metrics as metrics; "
    code += "import sksegment.datasets; print(metrics.jaccard_score([[0, 1]], [[0, 1]]))"
    assert float(run_python("-c", code)) == 1
