"""The loader for directories of images with their objects."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sksegment._targets.image_instances import LazyInstances
from sksegment._targets.instance_files import ObjectMaskFiles
from sksegment._targets.instances import check_not_class_masks
from sksegment._utils.params import check_param, fill_docstring
from sksegment._utils.progress import track_progress
from sksegment._utils.types import FilesLike
from sksegment.datasets._bunch import make_dataset
from sksegment.datasets._directory_samples import (
    DIRECTORY_DOCS,
    check_alignment,
    finish_shape_dataset,
    list_sample_groups,
    open_sample_images,
)
from sksegment.datasets._frame_samples import SampleFrames, list_images_and_videos
from sksegment.datasets._model_labels import attach_records
from sksegment.datasets._pairing import (
    PairBy,
    check_pair_by,
    get_stem,
    pair_samples,
)
from sksegment.datasets._shape_files import find_shape_files, load_shape_files
from sksegment.datasets._volume_detection import is_volume_dataset


def _select_sample_images(paths: list[Path]) -> list[Path]:
    """Return the images of an ``a/images/a.png``, ``a/masks/*.png`` tree; otherwise all `paths`."""
    images = [path for path in paths if get_stem(path) == path.parent.parent.name.casefold()]
    sample_roots = {path.parent.parent for path in images}
    if len(sample_roots) == len(images) and {path.parent.parent for path in paths} <= sample_roots:
        return images
    return paths


def _make_instance_target(image: Path, masks: list[Path]) -> str | ObjectMaskFiles:
    size = check_alignment(image, masks)
    return str(masks[0]) if len(masks) == 1 else ObjectMaskFiles(tuple(masks), size)


@fill_docstring(DIRECTORY_DOCS)
def load_instance_folder(
    images: FilesLike,
    masks: FilesLike,
    *,
    pair_by: PairBy = "auto",
    field: str | None = None,
    compartment: str = "cell",
    return_X_y: bool = False,
) -> Any:
    """Load images with one label image each, or with one binary mask file per object.

    Files pair as in :func:`load_segmentation_folder`. The objects of ``a.png`` may also be
    ``a_1.png``, ``a_2.png`` and so on, or any files in a directory ``a`` or ``a/masks``; smaller
    objects overwrite larger ones. In a label image, 0 or black is the background, and every other
    value or colour is one object.

    Volume files and TIFF stacks are loaded by :func:`load_volume_folder`, with
    ``target="instances"``.

    Parameters
    ----------
    {images}
    masks : str, path or list of paths
        The label images or the per-object masks, which may be in the same directory. Or one ImageJ
        ROI archive, QuPath GeoJSON or GIS vector file for each image. If these have classes, each
        target is a dict of "instances" and "labels".
    {pair_by}
    {field}
    compartment : {"cell", "nucleus"}, default="cell"
        The outline that is read for QuPath's cell objects.
    {return_X_y}

    Returns
    -------
    dataset : Bunch
        ``data`` and ``target`` are lazy sequences of images and label images. It also holds
        ``filenames`` and ``groups``. For label images, ``model_labelled`` is True where
        ``sksegment label`` wrote them. If it gave them classes, each target is a dict.

    Examples
    --------
    >>> import tempfile
    >>> from PIL import Image
    >>> from sksegment.datasets import load_instance_folder, write_mask
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     Image.new("L", (3, 1)).save(f"{directory}/a.tif")
    ...     write_mask(f"{directory}/a_masks.png", [[1, 0, 255]])
    ...     X, L = load_instance_folder(directory, directory, return_X_y=True)
    ...     L[0].tolist()
    [[1, 0, 255]]
    """
    check_pair_by(pair_by, images)
    check_param("compartment", compartment, "cell", "nucleus")
    images, masks = (
        list(files) if isinstance(files, Iterator) else files for files in (images, masks)
    )
    if is_volume_dataset(images, masks):
        from sksegment.datasets._volumes import load_volume_folder

        if field is not None:
            raise ValueError(f"field={field!r} is for vector files, but masks are label volumes.")
        return load_volume_folder(
            images, masks, target="instances", pair_by=pair_by, return_X_y=return_X_y
        )
    image_paths = list_images_and_videos(images)
    if shape_paths := find_shape_files(masks, image_paths, field):
        dataset = load_shape_files(
            image_paths,
            shape_paths,
            "instances",
            pair_by=pair_by,
            field=field,
            compartment=compartment,
        )
        return finish_shape_dataset(dataset, return_X_y)
    mask_paths = list_images_and_videos(masks)
    if image_paths == mask_paths:
        image_paths = _select_sample_images(image_paths)
    samples = pair_samples(
        image_paths,
        mask_paths,
        "label image",
        pair_by=pair_by,
        target_count="several",
        keep_defect_free=True,
    )
    frames = SampleFrames(samples)
    stills = [
        _make_instance_target(sample.image, sample.targets)
        for sample in track_progress(frames.still_samples, "Checking sizes")
    ]
    entries, is_model_labelled = attach_records(frames.interleave(stills, frames.labels).tolist())
    target = LazyInstances.from_entries(entries)
    check_not_class_masks(target)
    data = open_sample_images(frames)
    fields = {"groups": list_sample_groups(frames), "model_labelled": is_model_labelled}
    return make_dataset(frames.list_paths(), target, return_X_y, data, **fields)
