"""An InstanceSegmenter trained on the masks of ``sksegment label``, and one on the true masks."""

import tempfile
from pathlib import Path

import data
import numpy as np
from instances import score_instances
from measuring import scale_time
from results import record_result
from skimage.measure import regionprops

from sksegment import InstanceSegmenter
from sksegment._cli import main
from sksegment.datasets import load_instance_folder, write_coco


def compute_boxes(label_image: np.ndarray) -> dict[str, np.ndarray]:
    corners = np.array([region.bbox for region in regionprops(label_image)]).reshape(-1, 4)
    return {"boxes": corners[:, [1, 0, 3, 2]], "labels": np.full(len(corners), "nucleus")}


def benchmark_nuclei(image_count: int = 24) -> None:
    """Label evenly spaced training images of the smallest size from their boxes."""
    train, (X_test, L_test) = data.split_nuclei()
    indices = np.flatnonzero([image.shape[:2] == (256, 256) for image in train[0]])
    indices = indices[np.linspace(0, len(indices) - 1, image_count).astype(int)]
    X, L = data.take_samples(train, indices)
    images = data.get_data_path("dsb2018/train/images")
    with tempfile.TemporaryDirectory() as directory:
        boxes, masks = Path(directory, "boxes.json"), Path(directory, "masks")
        write_coco(boxes, X, list(map(compute_boxes, L)))
        if main(["label", str(images), str(boxes), "-o", str(masks)]):
            raise RuntimeError("sksegment label failed.")
        _, L_model = load_instance_folder(list(X.items), masks, return_X_y=True)
        L_model = [target["instances"] for target in L_model]
    model = InstanceSegmenter(max_time=scale_time(60), random_state=0)
    figures, peer_figures = (
        score_instances(L_test, model.fit(X, target).predict_iter(X_test))
        for target in (L_model, L)
    )
    case = f"DSB 2018, trained on {image_count} images model-labelled from boxes"
    record_result(case, figures, "true masks", peer_figures)
