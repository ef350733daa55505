"""Reading and writing single image and mask files."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import make_block_images, make_segmenter, save_image
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from sksegment.datasets import load_segmentation_folder, read_image, read_mask, write_mask

IDS = np.repeat(np.uint8([[0, 1, 2]] * 6), 6, axis=1)
PALETTE = [[10, 20, 30], [200, 0, 0], [0, 200, 0]]


def test_read_mask_returns_ids_for_every_color_mode(tmp_path):
    gray = np.dstack([IDS] * 3)
    assert_array_equal(read_mask(save_image(tmp_path / "p.png", IDS, PALETTE)), IDS)
    assert_array_equal(read_mask(save_image(tmp_path / "p.tif", IDS, PALETTE)), IDS)
    assert_array_equal(read_mask(save_image(tmp_path / "1.png", IDS > 0)), IDS > 0)
    assert_array_equal(read_mask(save_image(tmp_path / "rgb.png", gray)), IDS)
    assert_array_equal(
        read_mask(save_image(tmp_path / "rgba.png", np.dstack([gray, 0 * IDS + 255]))), IDS
    )
    with pytest.raises(ValueError, match="transparent"):
        read_mask(save_image(tmp_path / "layer.png", np.dstack([gray, 100 * IDS])))


def test_16_bit_values_are_read_exactly(tmp_path):
    gray = np.uint16([[0, 300, 4000, 65535]])
    color = np.dstack([gray, gray // 2, gray // 3])
    bands = np.arange(6 * 20, dtype=np.uint16).reshape(4, 5, 6) * 500
    (tmp_path / "color.png").write_bytes(imagecodecs.png_encode(color))
    options = {"compression": "lzw", "photometric": "minisblack"}
    tifffile.imwrite(tmp_path / "pixel.tif", bands, planarconfig="contig", **options)
    tifffile.imwrite(
        tmp_path / "plane.tif",
        np.moveaxis(bands, 2, 0),
        planarconfig="separate",
        byteorder=">",
        **options,
    )
    save_image(tmp_path / "gray.png", gray)
    for name, expected in {
        "gray.png": gray,
        "color.png": color,
        "pixel.tif": bands,
        "plane.tif": bands,
    }.items():
        assert_array_equal(read_image(tmp_path / name), expected, strict=True)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    "row", [[0, 1, 2, 255], [0, 300], [-1, 0, 1], [-1, 255, 254], [-1, 65535], range(-1, 256)]
)
def test_masks_round_trip(tmp_path, row, suffix):
    write_mask(tmp_path / f"m{suffix}", [list(row)])
    assert read_mask(tmp_path / f"m{suffix}").tolist() == [list(row)]
    assert [path.name for path in tmp_path.iterdir()] == [f"m{suffix}"]


def test_write_mask_stores_a_color_palette(tmp_path):
    write_mask(tmp_path / "m.png", [[-1, 0, 1, 2]], colors={2: (1, 2, 3)})
    colors = np.asarray(Image.open(tmp_path / "m.png").convert("RGB"))[0]
    assert len(np.unique(colors, axis=0)) == 4
    assert colors[3].tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="keep labels exactly"):
        write_mask(tmp_path / "m.jpg", IDS)


@pytest.mark.parametrize("orientation", [*range(9), 99])
def test_exif_orientation(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    path = save_image(tmp_path / "a.jpg", make_block_images(1, (24, 40))[0][0], exif=exif)
    assert_array_equal(read_image(path), ImageOps.exif_transpose(Image.open(path)))


def test_exif_orientation_is_consistent_across_readers(tmp_path):
    X, Y = make_block_images(1, (24, 40))
    exif = Image.Exif()
    exif[274] = 6
    path = save_image(tmp_path / "images/a.jpg", X[0], exif=exif)
    model = make_segmenter(max_epochs=2).fit(X, Y)
    expected = model.predict([read_image(path)])[0]
    assert expected.shape == (40, 24)
    assert_array_equal(model.predict([path])[0], expected)
    assert_array_equal(model.predict([Image.open(path)])[0], expected)
    mask = save_image(tmp_path / "masks/a.png", Y[0])
    with pytest.raises(ValueError, match="EXIF"):
        load_segmentation_folder(path.parent, mask.parent)
    with pytest.raises(ValueError, match="EXIF"):
        model.fit([path], [mask])


def test_truncated_file_error_names_the_file(tmp_path):
    X, Y = make_block_images(1, (96, 96))
    path = save_image(tmp_path / "half.jpg", X[0], quality=95)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"half\.jpg"):
        make_segmenter().fit([path], Y)


@pytest.mark.slow
def test_size_limit_accepts_a_large_tile_and_rejects_a_larger_one(tmp_path):
    limit = Image.MAX_IMAGE_PIXELS
    Image.new("1", (20_000, 20_000)).save(tmp_path / "tile.png", compress_level=1)
    assert read_image(tmp_path / "tile.png").shape == (20_000, 20_000)
    assert limit == Image.MAX_IMAGE_PIXELS
    content = save_image(tmp_path / "huge.png", IDS).read_bytes()
    header = b"IHDR" + struct.pack(">II", 90_000, 90_000) + content[24:29]
    (tmp_path / "huge.png").write_bytes(
        content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    )
    with pytest.raises(ValueError, match="past the limit"):
        read_image(tmp_path / "huge.png")


def test_mask_with_too_many_classes_is_rejected(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    with pytest.raises(ValueError, match="limit of 1,024 classes"):
        read_mask(save_image(tmp_path / "photo.png", noise))


def test_png_suite_against_libpng(data):
    paths = sorted((data / "formats/pngsuite/png").glob("*.png"))
    assert len(paths) > 150
    for path in paths:
        expected = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
        if path.name == "tm3n3p02.png":  # uniform color, with the content in its alpha channel
            expected = expected[..., 3:]
        expected = expected[..., :1] if expected.shape[2] <= 2 else expected[..., :3]
        assert_array_equal(np.atleast_3d(read_image(path)), expected, err_msg=path.name)


def test_other_real_files_against_pillow(data):
    root = data / "formats"
    for path in [*root.glob("**/*.jpg"), *root.glob("**/*.tif")]:
        image = ImageOps.exif_transpose(Image.open(path))
        assert_array_equal(
            read_image(path),
            image.convert("RGB") if image.mode == "CMYK" else image,
            err_msg=path.name,
        )
    for path in [
        *root.glob("voc_masks/*.png"),
        *root.glob("**/trimaps/*.png"),
        root / "microscopy16/mask2d.tif",
    ]:
        assert_array_equal(read_mask(path), Image.open(path), err_msg=path.name)
