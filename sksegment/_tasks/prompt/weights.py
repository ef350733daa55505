"""Loading of transformers' SAM 2 network."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import ModuleType

import huggingface_hub
import torch
from torch import nn

from sksegment._devices.config import CPU
from sksegment._utils.imports import explain_missing_extra, import_without_gc
from sksegment._utils.types import Pretrained

DEFAULT_REPOSITORY = "facebook/sam2.1-hiera-tiny"
_FILENAMES = ("config.json", "model.safetensors")


@dataclass(frozen=True)
class WeightsVersion:
    """Identifies a network in cache keys. Without a `directory`, it is the small random one."""

    directory: Path | None = None
    mtime_ns: int = 0


def find_weights_version(pretrained: Pretrained) -> WeightsVersion:
    """Locate the files that `pretrained` names, and download them unless they are cached."""
    _import_transformers()  # fails before a download
    if not pretrained:
        return WeightsVersion()
    name = str(pretrained) if isinstance(pretrained, str | Path) else DEFAULT_REPOSITORY
    directory = Path(name).expanduser()
    if isinstance(pretrained, str | Path) and (
        directory.exists() or not _is_repository(pretrained)
    ):
        if missing := [file for file in _FILENAMES if not (directory / file).is_file()]:
            raise FileNotFoundError(
                f"pretrained={name!r} must be a directory that Sam2Model.save_pretrained wrote, "
                f"but it has no {' and no '.join(missing)}."
            )
    else:
        directory = [_download_file(name, file) for file in _FILENAMES][-1].parent
    return WeightsVersion(directory.absolute(), (directory / _FILENAMES[-1]).stat().st_mtime_ns)


def _is_repository(pretrained: str | Path) -> bool:
    return isinstance(pretrained, str) and pretrained.count("/") == 1 and pretrained[0].isalnum()


def _download_file(repository: str, filename: str) -> Path:
    cached = huggingface_hub.try_to_load_from_cache(repository, filename)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, filename))
    except Exception as error:
        raise OSError(
            f"Could not download {filename} of {repository!r} ({type(error).__name__}). Connect to "
            f"huggingface.co once; or copy {' and '.join(_FILENAMES)} from there to a directory, "
            "and pass pretrained='path/to/directory'."
        ) from error


def _import_transformers() -> ModuleType:
    with explain_missing_extra("PromptSegmenter", "prompt", "transformers"):
        return import_without_gc("transformers")


@lru_cache(maxsize=2)
def load_network(version: WeightsVersion, device: torch.device) -> nn.Module:
    """Return a ``Sam2Model``. It is shared between estimators: do not modify it."""
    transformers = _import_transformers()
    import_without_gc("transformers.models.sam2.modeling_sam2")
    with CPU.fork_rng(0), torch.inference_mode(False):
        if version.directory is None:
            network = transformers.Sam2Model(_create_small_config(transformers))
        else:
            network = _read_network(transformers, version.directory)
        return network.requires_grad_(False).eval().to(device)


def _read_network(transformers: ModuleType, directory: Path) -> nn.Module:
    # The published files also hold a video tracker, whose unused weights transformers reports.
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        network, report = transformers.Sam2Model.from_pretrained(
            directory, use_kernels=False, dtype=torch.float32, output_loading_info=True
        )
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()
    if missing := report["missing_keys"]:
        raise ValueError(
            f"{directory} holds no SAM 2 model: {len(missing)} weights are missing. Pass "
            f"pretrained=True for {DEFAULT_REPOSITORY}."
        )
    return network


def _create_small_config(transformers: ModuleType) -> object:
    backbone = transformers.Sam2HieraDetConfig(
        hidden_size=8,
        image_size=[256, 256],
        blocks_per_stage=[1, 1, 1, 1],
        embed_dim_per_stage=[8, 16, 32, 64],
        num_attention_heads_per_stage=[1, 1, 1, 1],
        window_size_per_stage=[8, 4, 4, 4],
        global_attention_blocks=[],
    )
    vision = transformers.Sam2VisionConfig(
        backbone_config=backbone,
        backbone_channel_list=[64, 32, 16, 8],
        backbone_feature_sizes=[[64, 64], [32, 32], [16, 16]],
        fpn_hidden_size=32,
    )
    return transformers.Sam2Config(
        vision_config=vision,
        prompt_encoder_config=transformers.Sam2PromptEncoderConfig(hidden_size=32, image_size=256),
        mask_decoder_config=transformers.Sam2MaskDecoderConfig(
            hidden_size=32, mlp_dim=32, num_attention_heads=2, iou_head_hidden_dim=32
        ),
    )
