"""PromptSegmenter from true boxes and from one point an object, and its speed."""

from functools import partial

import data
import numpy as np
import torch
from data import Split
from instances import score_instances
from measuring import time_call
from model_labels import compute_boxes
from results import record_result
from scipy import ndimage
from skimage.measure import regionprops
from torch.nn import functional
from transformers import Sam2Model

from sksegment import PromptSegmenter


def compute_points(label_image: np.ndarray) -> dict[str, np.ndarray]:
    """Return the innermost pixel of each object."""
    points = []
    for region in regionprops(label_image):
        distances = ndimage.distance_transform_edt(np.pad(region.image, 1))
        offset = np.unravel_index(distances.argmax(), distances.shape)
        points.append((np.add(region.bbox[:2], offset) - 1)[::-1])
    return {"points": np.reshape(points, (-1, 2))}


def score_prompts(title: str, test: Split) -> None:
    """Predict each image with both kinds of prompt, while its embedding is cached."""
    X, L = test
    segmenter = PromptSegmenter()
    results = [
        segmenter.predict([image] * 2, [compute_boxes(labels), compute_points(labels)])
        for image, labels in zip(X, L)
    ]
    for name, predictions in zip(("boxes", "one point"), zip(*results)):
        record_result(f"{title}, {len(X)} images, from {name}", score_instances(L, predictions))


def benchmark_pedestrians() -> None:
    score_prompts(
        "Penn-Fudan", data.take_samples(data.split_pedestrians()[1], slice(None, None, 2))
    )


def benchmark_nuclei() -> None:
    score_prompts("DSB 2018", data.take_samples(data.split_nuclei()[1], slice(None, None, 4)))


def predict_with_transformers(network: Sam2Model, image: np.ndarray, boxes: np.ndarray) -> None:
    pixels = torch.tensor(image.astype(np.float32) / image.max())[None, None].expand(1, 3, -1, -1)
    scaled = torch.tensor(boxes * 1024 / np.tile(image.shape[::-1], 2)).float()
    with torch.inference_mode():
        pixels = functional.interpolate(pixels, (1024, 1024), mode="bilinear")
        embeddings = network.get_image_embeddings((pixels - 0.45) / 0.225)
        for batch in scaled.split(4):  # larger batches are slower on a CPU
            output = network(
                image_embeddings=embeddings, input_boxes=batch[None], multimask_output=False
            )
            functional.interpolate(output.pred_masks[0], image.shape, mode="bilinear").gt(0)


def benchmark_speed() -> None:
    """Time 100 boxes with the encoder, and further clicks without it, on the CPU in float32."""
    X, L = data.load_instances("dsb2018/train")
    image, labels = next(pair for pair in zip(X, L) if 100 <= len(np.unique(pair[1])) - 1 < 150)
    image = np.asarray(image)
    boxes = compute_boxes(labels)["boxes"][:100]
    segmenter = PromptSegmenter(device="cpu", precision="float32")
    segmenter.predict([image], [{"boxes": []}])  # loads the weights, and encodes nothing
    network = Sam2Model.from_pretrained("facebook/sam2.1-hiera-tiny", use_kernels=False)
    _, seconds = time_call(segmenter.predict, [image], [boxes])
    _, peer_seconds = time_call(predict_with_transformers, network, image, boxes)
    record_result("100 boxes in one image", {"s": seconds}, "transformers", {"s": peer_seconds})
    X, L = data.split_pedestrians()[1]
    figures = {}
    for name, (pixels, truth) in {"nucleus": (image, labels), "pedestrian": (X[0], L[0])}.items():
        clicks = [[{"points": [point]}] for point in compute_points(truth)["points"][:10]]
        predict = partial(segmenter.predict, [pixels])
        predict(clicks[0])
        figures[f"s on a {name}"] = np.median([time_call(predict, click)[1] for click in clicks])
    record_result("A further click", figures)
