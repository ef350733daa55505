"""The expansion of paired videos and time-lapses into one sample for each frame."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sksegment._io.checks import check_images, check_same_size
from sksegment._io.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from sksegment._io.frames.base import Frame
from sksegment._io.frames.opening import is_frame_file, is_video
from sksegment._io.listing import list_files
from sksegment._io.sequence import LazySequence, SampleReader, to_object_array
from sksegment._targets.class_table import ClassMapping
from sksegment._targets.label_frames import expand_label_stacks
from sksegment._targets.labels import as_labels
from sksegment._targets.mask_files import MaskReader
from sksegment._targets.mask_statistics import create_mask_reader
from sksegment._targets.schema import LabelSchema
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.types import FilesLike, IgnoreIndex
from sksegment.datasets._pairing import Sample


def list_images_and_videos(source: FilesLike) -> list[Path]:
    """List image files and videos. An image beside a video of its name was exported from it."""
    paths = list_files(source, {*IMAGE_SUFFIXES, *VIDEO_SUFFIXES})
    videos = set(filter(is_video, paths))
    if not videos:
        return paths
    image_stems = {path.with_suffix("") for path in paths if path not in videos}
    return [p for p in paths if p not in videos or p.with_suffix("") not in image_stems]


class SampleFrames:
    """Samples, with the frames and label frames of those that are videos or time-lapses."""

    def __init__(self, samples: list[Sample], *, allows_frames: bool = True) -> None:
        self.samples = samples
        self.images: dict[Path, list[Frame]] = {}
        self.labels: dict[Path, list[Frame]] = {}
        for sample in samples:
            if is_frame_file(sample.image):
                self._expand(sample, allows_frames)
        self.still_samples = [sample for sample in samples if sample.image not in self.images]

    def _expand(self, sample: Sample, allows_frames: bool) -> None:
        images = check_images([sample.image])
        labels: list[Any] = []
        if allows_frames and len(sample.channels) == len(sample.targets) == 1:
            labels = np.asarray(expand_label_stacks(sample.targets, images), object).tolist()
        if not labels or not isinstance(labels[0], Frame):
            raise ValueError(
                f"{sample.image} has {len(images)} frame(s), so it must pair with one label stack; "
                f"got {format_truncated_list(sample.channels[1:] + sample.targets)}. To label only "
                "some frames, select them with read_frames."
            )
        pair = f"the pair {sample.image} and {sample.targets[0]}"
        check_same_size(images.items[0].size, labels[0].size, pair)
        self.images[sample.image] = list(images.items)
        self.labels[sample.image] = labels

    def interleave(
        self, stills: Iterable[object], frames: Mapping[Path, Sequence[object]]
    ) -> np.ndarray:
        """Return an item for each of `still_samples` and the `frames`, in the order of samples."""
        remaining = iter(stills)
        return to_object_array(
            item
            for sample in self.samples
            for item in frames.get(sample.image) or [next(remaining)]
        )

    def list_paths(self) -> np.ndarray:
        """Return the file of each image and each frame."""
        paths = {path: [path] * len(frames) for path, frames in self.images.items()}
        return self.interleave((sample.image for sample in self.still_samples), paths)


def _as_mask_file(item: str | Frame) -> str | Image.Image:
    """Return a frame as a Pillow image, so that it is decoded by the rules of mask files."""
    if not isinstance(item, Frame):
        return item
    pixels = item.read()
    if item.bands > 1:
        return Image.fromarray(pixels)
    labels = as_labels(pixels[..., 0])
    return Image.fromarray(labels if labels.dtype == np.uint8 else labels.astype(np.int32))


@dataclass(frozen=True)
class _MaskFiles(Sequence[Any]):
    """Decodes label frames on access, so that a scan does not hold them all."""

    items: np.ndarray

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, key: Any) -> Any:
        return (
            _MaskFiles(self.items[key])
            if isinstance(key, slice)
            else _as_mask_file(self.items[key])
        )


@dataclass(frozen=True)
class _FrameMaskReader(SampleReader):
    reader: MaskReader
    schema: LabelSchema | None

    def __call__(self, item: Any, keep: bool = False) -> np.ndarray:
        return self.reader(_as_mask_file(item), keep and not isinstance(item, Frame))

    def open(self, item: Any) -> None:
        return None


def read_frame_masks(
    frames: SampleFrames, classes: ClassMapping | None, ignore_index: IgnoreIndex
) -> LazySequence:
    """Return the mask of each frame and of each still image."""
    for sample in frames.still_samples:
        if len(sample.targets) != 1:
            raise ValueError(
                f"{sample.image} has {len(sample.targets)} masks, but needs one in a data set with "
                "videos or time-lapses. Load the images separately."
            )
    items = frames.interleave((str(s.targets[0]) for s in frames.still_samples), frames.labels)
    try:
        reader = create_mask_reader(_MaskFiles(items), classes, ignore_index)
    except ValueError as error:
        stacks = format_truncated_list([labels[0].path for labels in frames.labels.values()])
        error.add_note(f"The label stacks are {stacks}.")
        raise
    return LazySequence(items, _FrameMaskReader(reader, reader.schema))
