"""Baseline implementations, each with its best known settings."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from measuring import DEVICE_CONFIG
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from sksegment.datasets import count_labels
from sksegment.metrics import jaccard_score


def upload_images(images: Tensor) -> Tensor:
    return images.to(DEVICE_CONFIG.device, non_blocking=True).permute(0, 3, 1, 2)


def standardize_images(images: Tensor) -> Tensor:
    return (upload_images(images).float() - 115) / 58


@dataclass(frozen=True)
class PeerConfig:
    """A model of segmentation_models_pytorch, and its training settings.

    The defaults are its FPN on our default encoder, with the best of three pairs of learning rates
    on CamVid's validation split.
    """

    architecture: str = "FPN"
    encoder: str = "tu-convnext_atto.d2_in1k"
    options: dict[str, object] = field(
        default_factory=lambda: {
            "decoder_pyramid_channels": 64,
            "decoder_segmentation_channels": 64,
            "decoder_dropout": 0.0,
        },
        repr=False,
    )
    #: Encoder weights whose name contains one of these are not trained.
    frozen: tuple[str, ...] = ("stem", "stages_0", "conv_dw")
    #: The factor by which images are upsampled for the network.
    input_scale: float = 1.0
    batch_size: int = 6
    patch_size: int = 160
    decoder_lr: float = 5e-3
    encoder_lr: float = 3e-4
    flip: bool = False


def list_peer_configs() -> list[PeerConfig]:
    """Return the models from which `tune_peer` starts, with batches that suit the device."""
    atto = PeerConfig(flip=True)
    if DEVICE_CONFIG.device.type != "cpu":
        atto = replace(atto, frozen=(), batch_size=16, patch_size=320)
    tiny = replace(atto, encoder="tu-convnext_tiny.fb_in22k", decoder_lr=2e-3, encoder_lr=2e-4)
    # DPT's decoder needs a token size that is a power of two, so timm resamples the patch
    # embedding. Segformer, FPN and UPerNet reject an encoder that has a single stride.
    dpt_options = {
        "patch_size": 16,
        "img_size": 37 * 16,  # keeps the pretrained grid of position embeddings
        "dynamic_img_size": True,
        "decoder_intermediate_channels": (48, 96, 192, 384),
        "decoder_fusion_channels": 64,
    }
    dpt = replace(
        atto,
        architecture="DPT",
        encoder="tu-vit_small_patch14_dinov2.lvd142m",
        options=dpt_options,
        frozen=("patch_embed", *(f"blocks.{index}." for index in range(4))),
        input_scale=1.6,  # 10 pixels per token
        decoder_lr=2e-3,
        encoder_lr=4e-5,
    )
    upernet = replace(tiny, architecture="UPerNet", options={"decoder_channels": 128})
    return [atto, tiny, upernet, dpt]


def tune_peer(
    train: tuple[np.ndarray, np.ndarray],
    validation: tuple[np.ndarray, np.ndarray],
    trial_seconds: float,
) -> PeerConfig:
    """Choose the model, then its learning rates, batch size and patch size, on `validation`."""
    trials: list[tuple[float, PeerConfig]] = []

    def run_trial(config: PeerConfig) -> None:
        try:
            peer = TunedPeer(train[0].shape[-1], int(train[1].max()) + 1, config=config)
        except OSError as error:
            print(f"  SKIPPED, no weights for {config.encoder}: {error}", flush=True)
            return
        predicted = peer.warm_up().fit(*train, trial_seconds).predict(validation[0])
        trials.append((jaccard_score(validation[1], predicted), config))
        print(f"  validation {trials[-1][0]:.4f}, {peer.step_count} steps: {config}", flush=True)

    def get_best_config() -> PeerConfig:
        return max(trials, key=lambda trial: trial[0])[1]

    for config in list_peer_configs():
        run_trial(config)
    best = get_best_config()
    for factor in (0.4, 2.5):
        decoder_lr, encoder_lr = factor * best.decoder_lr, factor * best.encoder_lr
        run_trial(replace(best, decoder_lr=decoder_lr, encoder_lr=encoder_lr))
    best = get_best_config()
    for factor in (0.5, 2):
        run_trial(replace(best, batch_size=round(factor * best.batch_size)))
    best = get_best_config()
    run_trial(replace(best, patch_size=224))  # between the initial sizes of a CPU and a GPU
    return get_best_config()


class TunedPeer:
    """A model of segmentation_models_pytorch, trained with our settings.

    These are: patches with random zoom, gain and offset, cross-entropy plus Dice, class weights,
    mixed precision, channels-last, a lower encoder learning rate, frozen encoder layers, and
    warm-up with linear decay. It trains eagerly with fused AdamW, on data that is on the device.
    """

    def __init__(
        self, bands: int, classes: int, seed: int = 0, config: PeerConfig | None = None
    ) -> None:
        import segmentation_models_pytorch as smp

        torch.manual_seed(seed)
        self.config = config = config or PeerConfig()
        self.bands = bands
        self.step_count = 0
        self.rng = np.random.default_rng(seed)
        self.dice = smp.losses.DiceLoss("multiclass", ignore_index=-1)
        self.module = smp.create_model(
            config.architecture,
            config.encoder,
            in_channels=bands,
            classes=classes,
            **config.options,
        )
        for name, weight in self.module.encoder.named_parameters():
            weight.requires_grad_(not any(key in name for key in config.frozen))
        self.module.to(DEVICE_CONFIG.device, memory_format=torch.channels_last)

    def warm_up(self) -> "TunedPeer":
        """Load the kernels of a training step, so that `fit` does not spend its time on that."""
        shape = self.config.batch_size, self.bands, *[self.config.patch_size] * 2
        self._compute_logits(torch.randn(shape, device=DEVICE_CONFIG.device)).sum().backward()
        self.module.zero_grad()
        return self

    def _compute_logits(self, inputs: Tensor) -> Tensor:
        size = inputs.shape[2:]
        scale = self.config.input_scale
        if scale != 1:
            inputs = functional.interpolate(inputs, scale_factor=scale, mode="bilinear")
        height, width = inputs.shape[2:]
        if height % 32 or width % 32:
            inputs = functional.pad(inputs, (0, -width % 32, 0, -height % 32))
        with DEVICE_CONFIG.autocast():
            logits = self.module(inputs.contiguous(memory_format=torch.channels_last))
        if logits.shape[2:] != (height, width):
            logits = logits[:, :, :height, :width]
        return logits if scale == 1 else functional.interpolate(logits, size, mode="bilinear")

    def fit(self, X: np.ndarray, Y: np.ndarray, seconds: float) -> "TunedPeer":
        start = time.perf_counter()
        pixel_counts = count_labels(Y)["pixel_count"].to_numpy()
        weights = (
            torch.tensor((np.median(pixel_counts) / pixel_counts) ** 0.25)
            .float()
            .to(DEVICE_CONFIG.device)
        )
        images = torch.from_numpy(X).to(DEVICE_CONFIG.device)
        masks = torch.from_numpy(Y).to(DEVICE_CONFIG.device)
        optimizer = self._make_optimizer()
        self.module.train()
        while (progress := (time.perf_counter() - start) / seconds) < 1:
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * min(progress / 0.05, (1 - progress) / 0.95)
            indices = self.rng.integers(len(X), size=self.config.batch_size)
            patches = (self._sample_patch(images[i], masks[i]) for i in indices)
            inputs, targets = map(torch.cat, zip(*patches))
            logits = self._compute_logits(inputs).float()
            loss = functional.cross_entropy(logits, targets, weights, ignore_index=-1)
            (loss + self.dice(logits.contiguous(), targets)).backward()
            optimizer.step()
            optimizer.zero_grad()
            self.step_count += 1
        return self

    def _make_optimizer(self) -> torch.optim.Optimizer:
        encoder = [weight for weight in self.module.encoder.parameters() if weight.requires_grad]
        decoder = [*self.module.decoder.parameters(), *self.module.segmentation_head.parameters()]
        groups = [
            {"params": encoder, "peak": self.config.encoder_lr},
            {"params": decoder, "peak": self.config.decoder_lr},
        ]
        return torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

    def _sample_patch(self, image: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        size = self.config.patch_size
        crop_size = min(int(size * 1.35 ** self.rng.uniform(-1, 1)), *mask.shape)
        max_offset = np.array(mask.shape) - crop_size
        # Out-of-range offsets are clipped, so that image borders are sampled often enough.
        y, x = self.rng.integers(-crop_size // 4, max_offset + crop_size // 4).clip(0, max_offset)
        window = slice(y, y + crop_size), slice(x, x + crop_size)
        inputs = functional.interpolate(
            standardize_images(image[window][None]), size, mode="bilinear"
        )
        gain, offset = self.rng.uniform(-0.2, 0.2, 2)
        labels = functional.interpolate(
            mask[window][None, None].float(), size, mode="nearest-exact"
        )
        if self.config.flip and self.rng.random() < 0.5:
            inputs, labels = inputs.flip(-1), labels.flip(-1)
        return inputs * (1 + gain) + offset, labels[0].long()

    @torch.no_grad()
    def predict(self, X: np.ndarray) -> np.ndarray:
        self.module.eval()
        masks = []
        for batch in torch.from_numpy(X).split(1 if DEVICE_CONFIG.device.type == "cpu" else 16):
            logits = self._compute_logits(standardize_images(batch))
            masks.append(logits.max(1).indices.byte().cpu())
        return torch.cat(masks).numpy()


def compute_scipy_boundary_f1(true: np.ndarray, predicted: np.ndarray) -> float:
    tolerance = 0.0075 * np.hypot(*true.shape)
    scores = []
    for label in np.intersect1d(true[true >= 0], predicted):
        masks = true == label, (predicted == label) & (true >= 0)
        (box,) = ndimage.find_objects(np.uint8(masks[0] | masks[1]))  # Crop to the class.
        masks = masks[0][box], masks[1][box]
        edges = [mask & ~ndimage.binary_erosion(mask) for mask in masks]
        matches = [
            ndimage.distance_transform_edt(~target)[query] < tolerance
            for query, target in (edges, edges[::-1])
        ]
        recall, precision = (matched.sum() / max(len(matched), 1) for matched in matches)
        scores.append(2 * recall * precision / max(recall + precision, 1e-12))
    return float(np.mean(scores))


def make_albumentations_chain() -> Callable[..., dict[str, np.ndarray]]:
    import albumentations as A

    steps = [
        A.HorizontalFlip(),
        A.Affine(scale=(0.8, 1.5), rotate=(-30, 30), keep_ratio=True, p=1),
        A.CenterCrop(256, 256),
    ]
    return A.Compose([*steps, A.ColorJitter(0.3, 0.4, 0.2, 0, p=1)])  # Jitter is cheapest last.
