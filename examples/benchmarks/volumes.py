"""Volumes: the hippocampus task against MONAI."""

import time
from collections.abc import Iterable

import numpy as np
import torch
from data import split_hippocampus
from measuring import DEVICE_CONFIG, scale_time, time_call
from results import record_result

from sksegment import VolumeSegmenter
from sksegment.metrics import dice_score


class TunedMonaiUNet:
    """MONAI's residual U-Net, with volumes on the device, our patches and a linear schedule."""

    PATCH_SIZE = (32, 48, 32)
    BATCH_SIZE = 4
    LEARNING_RATE = 5e-3

    def __init__(self) -> None:
        # MONAI's import uses this decorator, which torch has removed, for another network.
        vars(torch.jit).setdefault("interface", lambda cls: cls)
        from monai.losses import DiceCELoss
        from monai.networks.nets import UNet

        torch.manual_seed(0)
        network = UNet(3, 1, 3, (16, 32, 64, 128), (2, 2, 2), num_res_units=2, norm="batch")
        self.network = network.to(DEVICE_CONFIG.device, memory_format=torch.channels_last_3d)
        self.loss = DiceCELoss(to_onehot_y=True, softmax=True, batch=True)

    @staticmethod
    def _standardize(volume: np.ndarray) -> torch.Tensor:
        values = torch.tensor(volume, dtype=torch.float32, device=DEVICE_CONFIG.device)
        return (values - values.mean()) / values.std()

    def _compute_logits(self, volumes: torch.Tensor) -> torch.Tensor:
        with DEVICE_CONFIG.autocast():
            return self.network(volumes.to(memory_format=torch.channels_last_3d)).float()

    def _stack_and_pad(self, volume: np.ndarray, labels: np.ndarray) -> torch.Tensor:
        """Stack `volume` and `labels` as two channels, padded so that patch offsets can vary."""
        pair = torch.stack(
            [self._standardize(volume), torch.tensor(labels).to(DEVICE_CONFIG.device)]
        )
        margins = np.maximum(np.subtract(self.PATCH_SIZE, volume.shape) + 8, 0) // 2 + 1
        return torch.nn.functional.pad(pair, margins[::-1].repeat(2).tolist())

    def _sample_patch(self, pair: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        corner = rng.integers(np.subtract(pair.shape[1:], self.PATCH_SIZE), endpoint=True)
        return pair[:, *map(slice, corner, corner + self.PATCH_SIZE)]

    def fit(self, X: Iterable, Y: Iterable, seconds: float) -> "TunedMonaiUNet":
        start = time.monotonic()
        pairs = list(map(self._stack_and_pad, X, Y))
        rng = np.random.default_rng(0)
        optimizer = torch.optim.AdamW(self.network.parameters(), fused=True)
        while (progress := (time.monotonic() - start) / seconds) < 1:
            lr_multiplier = min(progress / 0.05, (1 - progress) / 0.95)
            optimizer.param_groups[0]["lr"] = self.LEARNING_RATE * lr_multiplier
            indices = rng.integers(len(pairs), size=self.BATCH_SIZE)
            values, labels = torch.stack(
                [self._sample_patch(pairs[i], rng) for i in indices]
            ).split(1, 1)
            gain, offset = (
                0.3 * torch.rand(2, self.BATCH_SIZE, 1, 1, 1, 1, device=values.device) - 0.15
            )
            optimizer.zero_grad()
            self.loss(self._compute_logits(values * (1 + gain) + offset), labels).backward()
            optimizer.step()
        self.network.eval()
        return self

    @torch.no_grad()
    def predict(self, X: Iterable) -> list[np.ndarray]:
        predictions = []
        for volume in X:
            margins = [margin for size in volume.shape[::-1] for margin in (0, -size % 8)]
            padded = torch.nn.functional.pad(self._standardize(volume), margins)
            labels = self._compute_logits(padded[None, None])[0].argmax(0)
            predictions.append(labels[*map(slice, volume.shape)].cpu().numpy())
        return predictions


def benchmark_hippocampus() -> None:
    train, (X, Y) = split_hippocampus()
    budget = scale_time(90)
    model, seconds = time_call(VolumeSegmenter(max_time=budget, random_state=0).fit, *train)
    peer = TunedMonaiUNet().fit(*train, budget)
    record_result(
        "Hippocampus, ``VolumeSegmenter``",
        {"Dice": dice_score(Y, model.predict(X)), "s to fit": seconds},
        "MONAI U-Net",
        {"Dice": dice_score(Y, peer.predict(X)), "s to fit": budget},
    )
