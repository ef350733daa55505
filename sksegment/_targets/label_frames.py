"""Label stacks as the targets of the frames of videos and time-lapses."""

from collections.abc import Collection, Mapping
from typing import cast

from sksegment._io.files import as_file_path
from sksegment._io.frames.base import Frame
from sksegment._io.frames.opening import group_by_file, is_frame_file, open_frame_file
from sksegment._io.sequence import FrameSequence, LazySequence, to_object_array
from sksegment._utils.paths import PathLike, is_path
from sksegment._utils.types import TargetLike


def expand_label_stacks(y: TargetLike, images: LazySequence | None = None) -> TargetLike:
    """Return 2-D targets, with the frames of each label stack in `y` instead of its path.

    If `images` has frames, a stack need not declare its time axis: few labelling tools save it.
    """
    from sksegment._io.volumes.stacks import is_stack  # tifffile is slow to import

    if isinstance(y, FrameSequence):
        return y.items
    if isinstance(y, LazySequence):
        return y
    is_container = isinstance(y, Collection) and not isinstance(y, Mapping)
    if not (is_path(y) or is_container) or getattr(y, "ndim", 1) > 2:
        return y
    has_frames = images is not None and images.has_frames

    def is_label_stack(item: object) -> bool:
        return is_frame_file(item) or (
            has_frames and is_path(item) and is_stack(as_file_path(item))
        )

    items = cast(Collection[PathLike], [y] if is_path(y) else y)
    groups = [_list_label_frames(item) if is_label_stack(item) else [item] for item in items]
    if not any(isinstance(group[0], Frame) for group in groups):
        return y
    if images is not None:
        _check_frame_counts(images, groups)
    return to_object_array(item for group in groups for item in group)


def _list_label_frames(path: PathLike) -> list[Frame]:
    file = open_frame_file(path)
    file.check_complete()
    if file.is_lossy:
        raise ValueError(
            f"The labels in {path} have a lossy codec, which corrupts them. Save them as a TIFF "
            "stack or as FFV1 video. If this is the recording, X and y are swapped."
        )
    return file.list_frames()


def _check_frame_counts(images: LazySequence, groups: list[list]) -> None:
    """Compare each file with its own label stack, since equal totals may hide a wrong order."""
    runs = list(group_by_file(images.items))
    for run, group in zip(runs, groups) if len(runs) == len(groups) else ():
        first = images.items[run.start]
        if isinstance(first, Frame) and len(run) > len(first.file.times):
            first.file.check_complete()
        if len(run) != len(group):
            raise ValueError(
                f"{getattr(first, 'path', images.format_sample(run.start))} has {len(run)} "
                f"frame(s), but its labels in {getattr(group[0], 'path', 'y')} have {len(group)}. "
                "Give one label frame for each frame, or select frames with read_frames."
            )
