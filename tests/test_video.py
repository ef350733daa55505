"""Videos and time-lapse stacks as sequences of frames."""

import json
import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import tifffile
from helpers import TINY_ENCODER
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from torch import nn

from sksegment import BoxDetector, InstanceSegmenter, SegNetSegmenter, TorchSegmenter, save_model
from sksegment._cli import main
from sksegment._output.spool import FrameSpool
from sksegment.datasets import make_shapes, read_frames

av = pytest.importorskip("av")

MASKS = np.random.default_rng(0).integers(0, 2, (40, 4, 6), np.uint8).repeat(8, 1).repeat(8, 2)
FRAMES = 40 + 160 * MASKS
COLOR_FRAMES = np.stack([np.roll(np.dstack(FRAMES[:3]), index, 1) for index in range(40)])


def write_video(path, frames, codec="ffv1", pixel_format="gray", milliseconds=None, **options):
    rotation = options.pop("rotation", None)
    with av.open(path, "w", options=options.pop("container", {})) as container:
        stream = container.add_stream(codec, 25, {"g": "10"} | options)
        stream.cctx.height, stream.cctx.width = frames.shape[1:3]
        stream.cctx.pix_fmt = pixel_format
        if milliseconds is not None:
            stream.cctx.time_base = Fraction(1, 1000)
        if rotation is not None:
            stream.set_display_rotation(*rotation)
        input_format = "rgb24" if frames.ndim == 4 else "gray"
        for index, pixels in enumerate(frames):
            is_deep = pixels.dtype != np.uint8
            frame = av.VideoFrame.from_ndarray(pixels, pixel_format if is_deep else input_format)
            frame.pts = index if milliseconds is None else int(milliseconds[index])
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def decode_video(path):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def write_stack(path, stack, axes="TYX", **metadata):
    tifffile.imwrite(
        path, stack, imagej=True, resolution=(2, 2), metadata={"axes": axes} | metadata
    )
    return path


@pytest.fixture(scope="module")
def model():
    segmenter = TorchSegmenter(nn.Conv2d(1, 2, 1), max_epochs=20, learning_rate=0.2, random_state=0)
    return segmenter.fit(FRAMES[:5], MASKS[:5])


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "h264", {"x264-params": "open-gop=1:b-adapt=0:scenecut=0"}),
        ("a.mkv", "h264", {"container": {"live": "1"}}),
        ("a.ts", "h264", {}),
        ("a.avi", "h264", {}),
        ("a.h264", "h264", {}),
        ("a.avi", "mpeg4", {"bf": "2"}),
        ("a.mpg", "mpeg2video", {"bf": "2"}),
        ("a.webm", "vp8", {}),
    ],
)
def test_any_access_order_equals_sequential_decoding(tmp_path, name, codec, options):
    path = write_video(tmp_path / name, COLOR_FRAMES, codec, "yuv420p", **options)
    expected = decode_video(path)
    frames = pickle.loads(pickle.dumps(read_frames(path)))
    assert_array_equal(np.asarray(frames), expected)
    assert_allclose(frames.times, np.arange(40) / 25)
    for index in np.random.default_rng(1).integers(0, 40, 30):
        assert_array_equal(frames[index], expected[index])


@pytest.mark.parametrize("bits", [10, 16])
def test_deep_grey_video_of_odd_size_keeps_its_values(tmp_path, bits):
    frames = np.random.default_rng(0).integers(0, 2**bits, (3, 17, 23), np.uint16)
    path = write_video(tmp_path / "a.mkv", frames, pixel_format=f"gray{bits}le")
    assert_array_equal(np.asarray(read_frames(path)), frames, strict=True)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    path = write_video(tmp_path / "a.mov", FRAMES[:2], "png", rotation=(degrees, is_mirrored))
    expected = np.rot90(FRAMES[1], degrees // 90)
    assert_array_equal(read_frames(path)[1], expected[:, ::-1] if is_mirrored else expected)


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TYX", {"imagej": True, "truncate": True, "byteorder": ">"}),
        ("TCYX", {"imagej": True}),
        ("CTYX", {"ome": True, "compression": "zlib"}),
        ("TYXS", {"ome": True, "photometric": "rgb"}),
        ("TYXC", {"photometric": "minisblack", "compression": "zlib"}),
        ("TYX", {"photometric": "rgb", "planarconfig": "separate"}),
    ],
)
def test_stack_layouts(tmp_path, axes, options):
    lengths = {"T": 3, "C": 2, "S": 3, "Y": 9, "X": 11}
    stack = np.random.default_rng(0).integers(0, 999, [lengths[axis] for axis in axes], np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", stack, metadata={"axes": axes}, **options)
    expected = stack.transpose([axes.index(axis) for axis in "TYXCS" if axis in axes])
    assert_array_equal(np.asarray(read_frames(tmp_path / "a.tif")), expected)


def test_fit_and_score_pair_frames_with_a_label_stack(tmp_path, model):
    video = write_video(tmp_path / "a.mkv", FRAMES[:5])
    tifffile.imwrite(tmp_path / "labels.tif", MASKS[:5])
    fitted = TorchSegmenter(**model.get_params(deep=False)).fit([video], [tmp_path / "labels.tif"])
    assert_allclose(fitted.predict_proba(FRAMES), model.predict_proba(FRAMES), atol=1e-6)
    stack = write_stack(tmp_path / "a.tif", FRAMES)
    labels = write_stack(tmp_path / "b.tif", MASKS)
    assert model.score(stack, labels) == model.score(read_frames(stack), read_frames(labels)) == 1
    with pytest.raises(ValueError, match=r"a\.mkv has 5 frame.*b\.tif have 40"):
        model.score([video, stack], [labels, tmp_path / "labels.tif"])
    with pytest.raises(ValueError, match="lossy"):
        model.score(stack, write_video(tmp_path / "b.mp4", MASKS, "h264"))


def test_command_predicts_a_mixed_directory(tmp_path):
    model = SegNetSegmenter(encoder="basic", depth=2, max_epochs=5, random_state=0)
    model.fit(FRAMES[:8], MASKS[:8])
    (tmp_path / "in").mkdir()
    milliseconds = np.cumsum(np.random.default_rng(0).integers(10, 90, 40))
    video = write_video(tmp_path / "in/a.mp4", FRAMES, "h264", "yuv420p", milliseconds)
    Image.fromarray(FRAMES[0]).save(tmp_path / "in/b.png")
    write_stack(tmp_path / "in/c.tif", FRAMES[:3, :31], finterval=2, tunit="min", unit="um")
    save_model(model, tmp_path / "model.sks")
    output = tmp_path / "out"
    arguments = [tmp_path / "model.sks", tmp_path / "in", "-o", output]
    assert main(["predict", *map(str, arguments), "--overlays", "--probabilities"]) == 0
    expected = model.predict(decode_video(video)[..., 0])
    assert 0 < expected.mean() < 1
    assert_array_equal(np.stack(model.predict(video)), expected)
    assert_array_equal(tifffile.imread(output / "a.tif"), expected, strict=True)
    assert_array_equal(Image.open(output / "b.png"), model.predict(FRAMES[:1])[0])
    expected = model.predict(FRAMES[:3, :31])
    for path in (video, output / "a.tif", output / "overlays/a.mp4.mp4"):
        assert_allclose(read_frames(path).times, (milliseconds - milliseconds[0]) / 1000)
    with tifffile.TiffFile(output / "c.tif") as tiff:
        assert (tiff.series[0].axes, tiff.pages.first.resolution) == ("TYX", (2, 2))
        assert_array_equal(tiff.asarray(), expected)
    probabilities = read_frames(output / "c_probabilities.tif")
    assert_allclose(probabilities, model.predict_proba(FRAMES[:3, :31]), atol=1e-6)
    assert probabilities.times.tolist() == [0, 120, 240]
    overlay = decode_video(output / "overlays/c.tif.mp4")[:, :31].astype(int)
    assert ((overlay[..., 0] > overlay[..., 1] + 50) == expected).mean() > 0.85


def test_selected_frames_keep_their_times(tmp_path, model):
    frames = read_frames(write_stack(tmp_path / "a.tif", FRAMES, finterval=3))
    for step in (7, 9):
        (path,) = model.predict_to_folder(frames[::step], tmp_path / "out")
        assert_array_equal(tifffile.imread(path), MASKS[::step])
        assert_array_equal(read_frames(path).times, 3 * np.arange(40)[::step])


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mkv", "ffv1", {}),
        ("a.avi", "ffv1", {}),
        ("a.mkv", "h264", {"crf": "1"}),
        ("a.mp4", "h264", {"crf": "1", "container": {"movflags": "faststart"}}),
    ],
)
def test_truncated_video_keeps_its_finished_frames(tmp_path, model, name, codec, options):
    noise = np.random.default_rng(0).integers(0, 9, FRAMES.shape, np.uint8)
    path = write_video(tmp_path / name, FRAMES + noise, codec, **options)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 2 // 3])
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{name}, which is truncated") as error:
            model.predict_to_folder(path, tmp_path / "out")
        masks = tifffile.imread(tmp_path / "out/a.tif")
        assert 15 < len(masks) < 30
        assert f"Cannot read frame {len(masks)} of" in str(error.value)
        assert_array_equal(masks, MASKS[: len(masks)])
    path.write_bytes(content)
    assert_array_equal(tifffile.imread(model.predict_to_folder(path, tmp_path / "out")[0]), MASKS)
    assert not list((tmp_path / "out").glob(".sksegment-frames*"))


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mkv", "ffv1"), ("a.avi", "ffv1"), ("a.mp4", "h264")]
)
def test_damage_within_a_video_is_not_skipped(tmp_path, name, codec):
    noise = np.random.default_rng(0).integers(0, 50, FRAMES.shape, np.uint8)
    path = write_video(
        tmp_path / name, FRAMES + noise, codec, **({"crf": "1"} if codec == "h264" else {})
    )
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 3000] = bytes(3000)
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"Cannot read frame [12]\d of .*damaged"):
        np.asarray(read_frames(path))


def test_unreadable_files_are_named(tmp_path, model):
    for path in (
        write_video(tmp_path / "a.mp4", FRAMES, "h264"),
        write_stack(tmp_path / "a.tif", FRAMES),
    ):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        with pytest.raises(ValueError, match=f"{path.name}.*truncated"):
            model.predict([path])


def test_interrupted_prediction_resumes(tmp_path, model, monkeypatch):
    path = write_video(tmp_path / "a.mkv", FRAMES)
    append = FrameSpool.append
    counts = []

    def append_or_interrupt(spool, result):
        counts.append(spool.count)
        if len(counts) == 26:
            raise KeyboardInterrupt
        append(spool, result)

    monkeypatch.setattr(FrameSpool, "append", append_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.predict_to_folder(path, tmp_path / "out")
    (spool_path,) = (tmp_path / "out").glob(".sksegment-frames*")
    spool_path.write_bytes(spool_path.read_bytes()[:-5])
    assert_array_equal(tifffile.imread(model.predict_to_folder(path, tmp_path / "out")[0]), MASKS)
    assert counts[26:] == list(range(24, 40))


@pytest.mark.parametrize("name", ["objects", "boxes"])
def test_tables_have_frame_and_time(tmp_path, name):
    estimator_type = InstanceSegmenter if name == "objects" else BoxDetector
    X, y = make_shapes(3, (32, 32), target=name.replace("objects", "instances"), random_state=0)
    (tmp_path / "in").mkdir()
    Image.fromarray(X[0]).save(tmp_path / "in/a.png")
    stack = write_stack(tmp_path / "in/b.tif", X, "TYXS"[: X.ndim], finterval=0.5)
    if name == "objects":
        y = [write_stack(tmp_path / "labels.tif", np.uint16(y))]
    parameters = TINY_ENCODER | {"max_epochs": 1, "score_threshold": 0.0, "random_state": 0}
    estimator = estimator_type(**parameters).fit([stack], y)
    save_model(estimator, tmp_path / "model.sks")
    arguments = [tmp_path / "model.sks", tmp_path / "in", "-o", tmp_path / "out", "--overlays"]
    assert main(["predict", *map(str, arguments)]) == 0
    table = pd.read_csv(tmp_path / f"out/{name}.csv")
    assert list(table)[1:3] == ["frame", "time"]
    assert_array_equal(table.frame.isna(), table.iloc[:, 0] == "a.png")
    table = table.dropna(subset="frame")
    assert_array_equal(table.time, table.frame / 2)
    predictions = estimator.predict(X)
    if name == "objects":
        counts = predictions.max(axis=(1, 2))
        assert_array_equal(tifffile.imread(tmp_path / "out/b.tif"), predictions)
        assert_allclose(estimator.measure(stack)[["frame", "time"]], table[["frame", "time"]])
    else:
        counts = [len(prediction["boxes"]) for prediction in predictions]
    assert len(table)
    assert_array_equal(table.frame, np.repeat(range(3), counts))
    images = json.loads((tmp_path / f"out/{name}.json").read_text())["images"]
    assert [image.get("time") for image in images] == [None, 0, 0.5, 1]
    assert len(decode_video(tmp_path / "out/overlays/b.tif.mp4")) == 3
