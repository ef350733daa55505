"""PromptSegmenter, with a small random network, an exact substitute, and the real weights."""

import pickle
import sys

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import save_image
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import ndimage
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

from sksegment import PromptSegmenter, load_model, save_model
from sksegment._devices.config import CPU
from sksegment._tasks.prompt.backend import NEGATIVE_POINT, PromptBackend, scale_window
from sksegment._tasks.prompt.weights import DEFAULT_REPOSITORY, WeightsVersion, load_network
from sksegment.metrics import instance_score
from sksegment.transforms import Resize

pytest.importorskip("transformers")

BOXES = np.array([[8, 12, 28, 28], [40, 32, 60, 56], [12, 40, 24, 52]])
CENTRES = (BOXES[:, :2] + BOXES[:, 2:]) // 2


def draw_boxes(boxes=BOXES, size=(64, 64)):
    """Return an image of bright rectangles, and its label image."""
    labels = np.zeros(size, np.int32)
    for label, (x1, y1, x2, y2) in enumerate(boxes, 1):
        labels[y1:y2, x1:x2] = label
    return np.where(labels > 0, 200, 20).astype(np.uint8), labels


@pytest.fixture
def segmenter():
    return PromptSegmenter(pretrained=False, device="cpu", precision="float32")


@pytest.fixture
def encoded_sizes(monkeypatch):
    """Replace the network, and return the list of the sizes of the encoded windows.

    The candidates are the bright component under the prompt, twice, and all bright pixels, twice.
    """
    sizes = []

    def encode_image(self, pixels):
        sizes.append(pixels.shape[:2])
        gray = Image.fromarray(pixels.max(axis=2)).resize((64, 64), Image.Resampling.BOX)
        return np.asarray(gray) > 100

    def decode_masks(self, is_bright, coordinates, codes, region):
        components, _ = ndimage.label(is_bright)
        x, y = (4 * coordinates[codes != NEGATIVE_POINT].mean(axis=0)).astype(int)
        masks = np.stack([components == components[y, x], is_bright] * 2) & is_bright[y, x]
        logits = np.where(masks, 5, -5).astype(np.float32)
        return logits[:, *scale_window(region, 4)], np.array([0.9, 0.1, 0.9, 0.1])

    monkeypatch.setattr(PromptBackend, "__call__", encode_image)
    monkeypatch.setattr(PromptBackend, "decode_masks", decode_masks)
    return sizes


def test_decoder_equals_transformers_on_the_whole_grid():
    pixels = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    backend = PromptBackend(WeightsVersion(), CPU)
    points, codes = np.array([[40.0, 90.0], [200.0, 30.0]]), np.array([1, 0])
    region = (slice(0, 16), slice(0, 16))
    logits, scores = backend.decode_masks(backend(pixels), (points + 0.5) / 16, codes, region)
    normalized = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    expected = load_network(WeightsVersion(), CPU.device)(
        torch.tensor(normalized).float().permute(2, 0, 1)[None],
        input_points=torch.tensor(points).float()[None, None],
        input_labels=torch.tensor(codes)[None, None],
    )
    expected_logits = expected.pred_masks[0, 0].numpy()
    assert_allclose(logits[1:], expected_logits, atol=1e-3 * expected_logits.std())
    assert_allclose(scores[1:], expected.iou_scores[0, 0], atol=1e-6)


@pytest.mark.parametrize(
    "entry",
    [
        BOXES + np.array([-2, -2, 2, 2]),
        {"boxes": BOXES, "scores": [1, 1, 1]},
        {"points": CENTRES},
        {
            "points": [CENTRES[0], [CENTRES[1]] * 2, CENTRES[2:]],
            "negative_points": [[], [], [1, 1]],
        },
        {"boxes": [BOXES[0], [np.nan] * 4, BOXES[2]], "points": [[], CENTRES[1], CENTRES[2]]},
    ],
)
def test_object_k_is_prompt_k_minus_one(segmenter, encoded_sizes, entry):
    image, expected = draw_boxes()
    assert_array_equal(segmenter.predict(image[None], [entry]), [expected])
    assert encoded_sizes == [(64, 64)]


def test_positive_points_select_the_candidate_that_contains_them(segmenter, encoded_sizes):
    image, labels = draw_boxes([[8, 8, 16, 16], [20, 8, 28, 16], [32, 8, 40, 16]])
    (result,) = segmenter.predict([image], [{"points": [[[10, 10], [36, 10]]]}])
    assert_array_equal(result, labels > 0)


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image.astype(np.uint16) * 9 + 30000,
        lambda image: image / 1e6 - 1,
        lambda image: np.where(np.arange(64) < 4, np.nan, image),
        lambda image: image > 100,
        lambda image: np.dstack([image, image]),
        lambda image: np.dstack([image.astype(np.int16) * band for band in range(7)]),
    ],
)
def test_any_dtype_and_band_count(segmenter, encoded_sizes, convert):
    image, expected = draw_boxes()
    assert_array_equal(segmenter.predict([convert(image)], [{"points": CENTRES}])[0], expected)


def test_small_boxes_of_a_large_image_reuse_small_windows(segmenter, encoded_sizes):
    boxes = np.array([[8, 8, 12, 12], [1000, 900, 1004, 904], [40, 16, 44, 20]])
    image, expected = draw_boxes(boxes, (1024, 1024))
    for x1, y1, x2, y2 in boxes:  # bilinear interpolation of one logit rounds the corners
        expected[np.ix_([y1, y2 - 1], [x1, x2 - 1])] = 0
    assert_array_equal(segmenter.predict([image], [boxes])[0], expected)
    assert encoded_sizes == [(256, 256)] * 2


def test_window_grows_for_an_object_that_exceeds_it(segmenter, encoded_sizes):
    image, expected = draw_boxes([[8, 16, 240, 32]], (64, 256))
    (result,) = segmenter.set_params(tile_size=64).predict([image], [{"points": [[20, 20]]}])
    assert_array_equal(result, expected)
    assert encoded_sizes == [(64, 64), (64, 128), (64, 256)]


@pytest.mark.parametrize("tile_size", ["auto", 32])
def test_every_object_is_detected_without_prompts(segmenter, encoded_sizes, tile_size):
    image, expected = draw_boxes()
    segmenter.set_params(points_per_side=8, tile_size=tile_size)
    assert segmenter.score([image], [expected]) == 1


@pytest.mark.parametrize("seed", range(3))
def test_every_prompt_keeps_a_pixel_where_masks_overlap(segmenter, seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(0, 256, (9, 13), np.uint8)
    corners = np.sort(rng.uniform(0, [13, 9], (6, 2, 2)), axis=1).reshape(-1, 4)
    for entry in ({"boxes": np.repeat(corners, 2, axis=0)}, {"points": [[3, 3]] * 12}):
        (result,) = segmenter.predict([image], [entry])
        assert set(result.ravel()) - {0} == set(range(1, 13))


def test_embeddings_are_cached_by_content_within_the_limit(segmenter, monkeypatch):
    calls = []
    encoder = load_network(WeightsVersion(), CPU.device).vision_encoder
    image = np.random.default_rng(7).integers(0, 256, (40, 40, 3), np.uint8)
    with encoder.register_forward_hook(lambda *arguments: calls.append(None)):
        segmenter.predict([image], [{"points": [[3, 4]]}])
        segmenter.predict([image.copy()], [{"points": [[30, 4]]}])
        assert len(calls) == 1
        image[0, 0] += 1
        monkeypatch.setenv("SKSEGMENT_EMBEDDING_CACHE_MB", "0")
        segmenter.predict([image, image], [{"points": [[3, 4]]}] * 2)
        assert len(calls) == 3


def test_measure_streams_and_empty_prompts(segmenter, encoded_sizes):
    image, expected = draw_boxes()
    prompts = [{"boxes": []}, {"boxes": BOXES, "labels": ["b", "a", "b"]}]
    table = segmenter.measure([image] * 2, prompts)
    assert table[["image", "id", "class", "area"]].values.tolist() == [
        [1, 1, "b", 320],
        [1, 2, "a", 480],
        [1, 3, "b", 144],
    ]
    results = segmenter.predict_iter(iter([image] * 2), iter(prompts))
    assert_array_equal(list(results), [0 * expected, expected])


def test_predict_to_folder_resumes_with_the_right_prompts(segmenter, encoded_sizes, tmp_path):
    image, expected = draw_boxes()
    for name in "ab":
        save_image(tmp_path / "images" / f"{name}.png", image)
    prompts = [{"boxes": BOXES[:1], "labels": ["x"]}, {"boxes": BOXES, "labels": ["y", "x", "y"]}]
    arguments = (tmp_path / "images", tmp_path / "output")
    segmenter.predict_to_folder(*arguments, prompts=prompts)[1].unlink()
    paths = segmenter.predict_to_folder(*arguments, prompts=prompts)
    assert len(encoded_sizes) == 3
    assert_array_equal([Image.open(path) for path in paths], [expected == 1, expected])
    assert pd.read_csv(tmp_path / "output" / "objects.csv")["class"].tolist() == list("xyxy")
    with pytest.raises(FileExistsError, match="another model, input or options"):
        segmenter.predict_to_folder(*arguments, prompts=prompts[::-1])
    with pytest.raises(ValueError, match='"labels" for every image'):
        segmenter.predict_to_folder(*arguments, prompts=[prompts[0], BOXES])


def test_copies_predict_the_same(segmenter, tmp_path):
    X = draw_boxes()[0][None]
    expected = segmenter.fit(X).predict(X, [BOXES])
    assert vars(segmenter) == segmenter.get_params()
    save_model(segmenter, tmp_path / "model.safetensors")
    load_network(WeightsVersion(), CPU.device).save_pretrained(tmp_path / "weights")
    copies = [
        pickle.loads(pickle.dumps(segmenter)),
        load_model(tmp_path / "model.safetensors"),
        clone(segmenter).set_params(pretrained=tmp_path / "weights"),
        make_pipeline(segmenter).fit(X),
    ]
    for model in copies:
        assert_array_equal(model.predict(X, prompts=[BOXES]), expected)
    assert segmenter.set_params(precision="bfloat16").predict(X, [BOXES]).max() == 3
    with pytest.raises(ValueError, match="misalign"):
        make_pipeline(Resize(32), segmenter).fit(X).predict(X, prompts=[BOXES])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"point": [[1, 1]]}, 'must contain "boxes" or "points"'),
        ({"points": [1, 1]}, r"as \[\[x, y\]\]"),
        ({"points": [[1, 65]]}, "outside the image of width 64"),
        ({"points": [[1, np.nan]]}, "outside the image"),
        ({"points": [[]], "negative_points": [[1, 1]]}, "neither a box nor a positive point"),
        ({"boxes": BOXES, "labels": [1]}, "one entry for each object"),
        ([[20, 20, 5, 5]], "x1 <= x2"),
        ([[70, 0, 80, 5]], "outside the image"),
        (CENTRES, r"shape \(n_objects, 4\)"),
    ],
)
def test_invalid_prompts_fail_before_any_image_is_encoded(segmenter, encoded_sizes, entry, message):
    with pytest.raises(ValueError, match=f"prompts of sample 1: .*{message}"):
        segmenter.predict([draw_boxes()[0]] * 2, [BOXES, entry])
    assert not encoded_sizes


def test_invalid_arguments(segmenter):
    X = draw_boxes()[0][None]
    with pytest.raises(ValueError, match="Wrap a dict in a list"):
        segmenter.predict(X, {"boxes": BOXES})
    with pytest.raises(ValueError, match="1 images, and 3 in prompts"):
        segmenter.predict(X, BOXES)
    for name in segmenter.get_params():
        with pytest.raises(ValueError, match=f"'{name}' parameter of PromptSegmenter must be"):
            clone(segmenter).set_params(**{name: -1j}).fit(X)


def test_missing_weights_and_extra_are_explained(monkeypatch, tmp_path):
    def fail_download(*arguments):
        raise ConnectionError

    X = draw_boxes()[0][None]
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    with pytest.raises(OSError, match=r"Could not download .* pretrained='path/to/directory'"):
        PromptSegmenter().predict(X)
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        PromptSegmenter(pretrained=tmp_path).predict(X)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r'"prompt".*pip install transformers'):
        PromptSegmenter().predict(X)


@pytest.mark.slow
def test_pretrained_network_segments_rectangles():
    if not huggingface_hub.try_to_load_from_cache(DEFAULT_REPOSITORY, "model.safetensors"):
        pytest.skip(f"{DEFAULT_REPOSITORY} is not in the Hugging Face cache.")
    image, expected = draw_boxes(BOXES * 4, (256, 300))
    results = PromptSegmenter().predict([image], [BOXES * 4])
    assert instance_score([expected], results, iou_threshold=0.75) == 1
