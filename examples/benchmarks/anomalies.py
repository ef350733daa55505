"""Anomaly detection on magnetic tiles, from the good training images, against PatchCore."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from data import get_data_path
from measuring import DEVICE_CONFIG, time_call
from PIL import Image
from results import Figures, record_result
from sklearn.metrics import roc_auc_score
from torchvision.transforms import v2

from sksegment import AnomalySegmenter


def list_images(split: str) -> list[Path]:
    return sorted((get_data_path("magnetic_tile") / split).glob("*.jpg"))


def is_good(path: Path) -> bool:
    return path.name.startswith("free_")


class PatchCore:
    """The model of anomalib with its defaults."""

    def __init__(self) -> None:
        from anomalib.models.image.patchcore.torch_model import PatchcoreModel

        self.model = PatchcoreModel(["layer2", "layer3"], "wide_resnet50_2")
        self.model.to(DEVICE_CONFIG.device)
        self.preprocess = v2.Compose(
            [
                v2.ToImage(),
                v2.Resize((256, 256)),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )

    def _read_batch(self, path: Path) -> torch.Tensor:
        return self.preprocess(Image.open(path).convert("RGB"))[None].to(DEVICE_CONFIG.device)

    @torch.no_grad()
    def fit(self, paths: Sequence[Path]) -> None:
        for path in paths:
            self.model.train()(self._read_batch(path))
        self.model.subsample_embedding(0.1)
        self.model.eval()

    @torch.no_grad()
    def score_samples(self, paths: Sequence[Path]) -> np.ndarray:
        return -np.array([self.model(self._read_batch(path)).pred_score.item() for path in paths])


def fit_and_score(model: AnomalySegmenter | PatchCore, step: int) -> tuple[Figures, np.ndarray]:
    """Fit to every `step`-th good image. Also return the anomaly scores of the good test images."""
    _, fit_seconds = time_call(model.fit, list(filter(is_good, list_images("train")))[::step])
    test = list_images("test")
    scores, predict_seconds = time_call(model.score_samples, test)
    is_normal = np.array(list(map(is_good, test)))
    figures = {
        "image AUROC": roc_auc_score(is_normal, scores),
        "s to fit": fit_seconds,
        "s an image": predict_seconds / len(test),
    }
    return figures, -scores[is_normal]


def benchmark_magnetic_tile() -> None:
    model = AnomalySegmenter(random_state=0)
    figures, scores = fit_and_score(model, step=1)
    record_result("Magnetic tile, from 222 good images", figures)
    figures = {
        f"at {rate}": np.mean(scores > model.set_params(false_alarm_rate=rate).threshold_)
        for rate in (0.05, 0.1, 0.2)
    }
    record_result(f"False alarms in {len(scores)} good images, by ``false_alarm_rate``", figures)


def benchmark_patchcore() -> None:
    """PatchCore's fit is quadratic in the images, so both models get a third of them."""
    figures, _ = fit_and_score(AnomalySegmenter(random_state=0), step=3)
    peer_figures, _ = fit_and_score(PatchCore(), step=3)
    record_result("Magnetic tile, from 74 good images", figures, "PatchCore", peer_figures)
