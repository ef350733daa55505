"""Loaders for directories of images with their masks."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sksegment._io.files import read_header
from sksegment._io.listing import list_files
from sksegment._io.metadata import attach_metadata
from sksegment._io.reader import ImageReader
from sksegment._io.sequence import LazySequence, to_object_array
from sksegment._targets.class_table import ClassMapping
from sksegment._targets.mask_files import MaskReader
from sksegment._targets.mask_statistics import create_mask_reader
from sksegment._utils.params import BOOL, check_param, fill_docstring
from sksegment._utils.paths import PathLike
from sksegment._utils.progress import track_progress
from sksegment._utils.types import FilesLike, IgnoreIndex, Size
from sksegment.datasets._bunch import describe_classes, make_dataset
from sksegment.datasets._class_files import ClassFiles, find_class_files, pair_class_files
from sksegment.datasets._directory_samples import (
    DIRECTORY_DOCS,
    check_alignment,
    finish_shape_dataset,
    list_sample_groups,
    open_sample_images,
)
from sksegment.datasets._frame_samples import SampleFrames, list_images_and_videos, read_frame_masks
from sksegment.datasets._merging import get_snapped_counts, merge_class_masks, merge_object_masks
from sksegment.datasets._multilabel import MultilabelLoader, check_multilabel_params
from sksegment.datasets._nnunet import find_declared_labels
from sksegment.datasets._pairing import (
    PairBy,
    Sample,
    check_pair_by,
    check_single_targets,
    pair_samples,
)
from sksegment.datasets._shape_files import find_shape_files, load_shape_files


def read_image(path: PathLike) -> np.ndarray:
    """Read an image, applying its EXIF orientation and any declared scale and offset.

    Palette and CMYK images become RGB, and TIFF keeps every band. No-data becomes NaN. The array
    keeps the names of its bands, its pixel size and its georeference.

    Parameters
    ----------
    path : str or path
        An image file, or a ``.npy`` array.

    Returns
    -------
    image : ndarray of shape (height, width) or (height, width, bands)
        The pixels.

    Examples
    --------
    >>> import tempfile
    >>> from PIL import Image
    >>> from sksegment.datasets import read_image
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     Image.new("RGB", (3, 2)).save(f"{directory}/a.png")
    ...     read_image(f"{directory}/a.png").shape
    (2, 3, 3)
    """
    reader = ImageReader()
    image = np.require(reader(path), requirements="W")
    return attach_metadata(image, reader.read_metadata(path))


@fill_docstring(DIRECTORY_DOCS)
def read_mask(path: PathLike, *, classes: ClassMapping | None = None) -> np.ndarray:
    """Read one id, palette, grey-level or colour mask as labels.

    The value 255 is kept; only :func:`load_segmentation_folder` infers the unlabelled value.

    Parameters
    ----------
    path : str or path
        The mask file.
    {classes}

    Returns
    -------
    mask : ndarray of shape (height, width)
        The labels.

    Examples
    --------
    >>> import tempfile
    >>> from PIL import Image
    >>> from sksegment.datasets import read_mask
    >>> classes = {"sky": (0, 0, 255), "roof": (255, 0, 0)}
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     Image.new("RGB", (2, 1), "red").save(f"{directory}/a.png")
    ...     read_mask(f"{directory}/a.png", classes=classes).tolist()
    [[1, 1]]
    """
    reader = create_mask_reader([path], classes, cache=True)
    return np.require(reader(path), requirements="W")


@fill_docstring(DIRECTORY_DOCS)
def load_segmentation_folder(
    images: FilesLike,
    masks: FilesLike | Mapping[str, FilesLike],
    *,
    classes: ClassMapping | None = None,
    ignore_index: IgnoreIndex = "auto",
    pair_by: PairBy = "auto",
    merge: bool = False,
    field: str | None = None,
    multilabel: bool = False,
    absent_classes: str | None = None,
    return_X_y: bool = False,
) -> Any:
    """Load images and masks that are paired by name, index or case directory.

    ``a.jpg`` pairs with ``a.png``, ``a_mask.png``, ``a_L.png`` or similar, in the same
    subdirectory. As in nnU-Net, ``a_0000.png`` and ``a_0001.png`` are the channels of ``a.png``,
    and the ``dataset.json`` beside ``labelsTr`` declares the classes unless `classes` is given.
    Masks are validated immediately; images are read on access. Soft edges and JPEG noise snap to
    the nearest class, and the Bunch's ``snapped_pixel_counts`` counts those pixels by file.
    A video or a time-lapse pairs with a label stack, and each frame is a sample.

    `masks` may also be one ImageJ ROI archive, QuPath GeoJSON or GIS vector file for each image.
    `classes` may then be a list of names, which are numbered from 1.

    Parameters
    ----------
    {images}
    masks : str, path, list of paths or dict
        The mask files, which may be in the same directory. For one file per class, a dict from
        class name to files: classes are numbered from 1, and later classes overwrite earlier ones.
        The Bunch's ``class_files`` then has the files of each sample, by class name.
    {classes}
    ignore_index : "auto", int or None, default="auto"
        The value that is read as unlabelled. "auto" is 255 if some mask also has a label in 1..25,
        and 0 in MATLAB's ``PixelLabelData`` directory.
    {pair_by}
    merge : bool, default=False
        Composite all masks of an image, with label 0 as transparent: the files whose names start
        with the image's stem, and those in a directory with that name.
    {field}
    {multilabel}
    {absent_classes}
    {return_X_y}

    {mask_dataset}

    Examples
    --------
    >>> import tempfile
    >>> from PIL import Image
    >>> from sksegment.datasets import load_segmentation_folder, write_mask
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     Image.new("RGB", (2, 1)).save(f"{directory}/a.jpg")
    ...     write_mask(f"{directory}/a_mask.png", [[1, 255]])
    ...     X, Y = load_segmentation_folder(directory, directory, return_X_y=True)
    ...     Y[0].tolist()
    [[1, -1]]
    """
    check_pair_by(pair_by, images)
    check_param("merge", merge, BOOL)
    check_multilabel_params(multilabel, absent_classes)
    image_paths = list_images_and_videos(images)
    if shape_paths := find_shape_files(masks, image_paths, field):
        if merge or ignore_index != "auto":
            raise ValueError("If masks are files of outlines, omit merge and ignore_index.")
        dataset = load_shape_files(
            image_paths,
            shape_paths,
            "masks",
            pair_by=pair_by,
            field=field,
            classes=classes,
            multilabel=multilabel,
        )
        return finish_shape_dataset(dataset, return_X_y)
    class_files: ClassFiles | None
    if isinstance(masks, Mapping):
        files_by_class = {name: list_files(files) for name, files in masks.items()}
        class_files = pair_class_files(image_paths, files_by_class, "mask", pair_by)
    else:
        mask_paths = list_images_and_videos(masks)
        if pair_by in ("auto", "name"):
            _check_not_matlab_indices(image_paths, mask_paths)
        samples = pair_samples(
            image_paths,
            mask_paths,
            "mask",
            pair_by=pair_by,
            target_count="several" if merge else "mergeable",
            keep_defect_free=True,
        )
        class_files = None if merge else find_class_files(samples)
    fields: dict[str, object] = {}
    if class_files is not None:
        samples = class_files.samples
        fields["class_files"] = class_files.list_by_name()
    elif not merge:
        check_single_targets(samples, is_mergeable=True)
    frames = SampleFrames(samples, allows_frames=class_files is None and not multilabel)
    if multilabel:
        loader = MultilabelLoader(open_sample_images(frames), classes, ignore_index, absent_classes)
        if class_files is None:
            target = loader.load_files([sample.targets for sample in samples])
        else:
            target = loader.load_class_files(class_files, is_binary=not isinstance(masks, Mapping))
    elif class_files is None:
        target = _load_masks(frames, classes, ignore_index)
    else:
        if classes is not None or ignore_index != "auto":
            raise ValueError("If masks has one file per class, omit classes and ignore_index.")
        target = merge_class_masks(class_files, is_ordered=isinstance(masks, Mapping))
    for sample in track_progress(frames.still_samples, "Checking sizes"):
        check_alignment(sample.image, sample.targets)
    fields |= describe_classes(target.schema)
    fields["snapped_pixel_counts"] = get_snapped_counts(target.reader)
    groups = np.array(list_sample_groups(frames))
    return make_dataset(
        frames.list_paths(), target, return_X_y, open_sample_images(frames), groups=groups, **fields
    )


def _load_masks(
    frames: SampleFrames, classes: ClassMapping | None, ignore_index: IgnoreIndex
) -> LazySequence:
    samples = frames.samples
    paths = [path for sample in samples for path in sample.targets]
    declared = find_declared_labels(paths) if classes is None else None
    if declared is not None:
        ignore_index = declared.resolve_ignore_index(ignore_index)
    elif ignore_index == "auto" and _is_matlab_export(paths):
        ignore_index = 0
    if frames.images:
        masks = read_frame_masks(frames, classes, ignore_index)
    else:
        reader = create_mask_reader(list(map(str, paths)), classes, ignore_index, cache=True)
        if any(len(sample.targets) > 1 for sample in samples):
            masks = merge_object_masks(samples, reader)
        else:
            items = (_make_mask_item(sample, reader) for sample in samples)
            masks = LazySequence(to_object_array(items), reader)
    return masks if declared is None else declared.relabel_masks(masks)


@dataclass(frozen=True)
class _UniformMask:
    size: Size
    label: int

    def draw(self) -> np.ndarray:
        return np.full(self.size, self.label, np.uint8 if 0 <= self.label <= 255 else np.int32)


def _make_mask_item(sample: Sample, reader: MaskReader) -> str | _UniformMask:
    """Return the mask file of `sample`. If it has none, every pixel has the stored value 0."""
    if sample.targets:
        return str(sample.targets[0])
    mapping = reader.value_mapping
    label = 0 if mapping is None else int(mapping(np.zeros((1, 1), np.uint8)).item())
    return _UniformMask(read_header(sample.image).size, label)


def _is_matlab_export(masks: list[Path]) -> bool:
    """Return whether `masks` are the output of MATLAB's Image Labeler, where 0 is unlabelled."""
    return all(
        path.parent.name.startswith("PixelLabelData") and path.stem.startswith("Label_")
        for path in masks
    )


def _check_not_matlab_indices(images: list[Path], masks: list[Path]) -> None:
    """Reject MATLAB's Label_N names, where N indexes an image list that is not available."""
    mask_stems = {path.stem for path in masks}
    if not all(re.fullmatch(r"Label_\d+", stem) for stem in mask_stems) or len(images) == 1:
        return
    image_stems = {path.stem for path in images}
    if mask_stems <= image_stems:
        return
    # Image_1 with Label_1 is a user's own naming convention.
    expected_stems = {stem.replace("Label", "Image") for stem in mask_stems}
    if expected_stems <= image_stems and not _is_matlab_export(masks):
        return
    raise ValueError(
        f"Masks such as {masks[0]} are named after their image's index in MATLAB's "
        'gTruth.DataSource.Source. Pass images as a list in that order, with pair_by="order".'
    )
