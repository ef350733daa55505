"""Loaders for volumes and their label volumes."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sksegment._io.checks import check_images
from sksegment._io.metadata import attach_metadata
from sksegment._io.reader import ImageReader
from sksegment._io.sequence import LazySequence, to_object_array
from sksegment._io.volumes.base import MultichannelVolume, VolumeFile
from sksegment._io.volumes.chunked import pair_within_stores, select_labels
from sksegment._io.volumes.opening import find_volumes, index_volumes, open_volume
from sksegment._targets.image_instances import check_instances
from sksegment._targets.instances import check_not_class_masks
from sksegment._targets.masks import read_masks
from sksegment._targets.volume_masks import check_volume_masks, reorient_like
from sksegment._utils.params import check_param, fill_docstring
from sksegment._utils.paths import PathLike
from sksegment._utils.types import FilesLike, IgnoreIndex
from sksegment.datasets._bunch import DOCS, Dataset, describe_classes, make_dataset
from sksegment.datasets._class_files import (
    ClassFiles,
    ClassVolume,
    find_class_files,
    pair_class_files,
)
from sksegment.datasets._multilabel import MultilabelLoader, check_multilabel_params
from sksegment.datasets._nnunet import find_declared_labels
from sksegment.datasets._pairing import (
    PAIRING_DOCS,
    PairBy,
    check_pair_by,
    check_single_targets,
    pair_samples,
)


def read_volume(path: PathLike | Sequence[PathLike], *, return_spacing: bool = False) -> Any:
    """Read a volume with its values and its axes as they are stored.

    The array keeps the spacing and orientation of the file, which estimators and metrics use.
    ``np.asarray``, indexing and reshaping drop them. For HDF5 and OME-Zarr, and paths such as
    ``a.h5/raw``, see :doc:`/chunked_stores`.

    Parameters
    ----------
    path : str, path or list of paths
        A NIfTI, NRRD, MetaImage or multi-frame DICOM file, an ImageJ, OME or plain TIFF stack, or
        the directory of a DICOM series or of slices. A list has one of those per channel.
    return_spacing : bool, default=False
        Also return the spacing.

    Returns
    -------
    volume : ndarray of shape (depth, height, width) or (depth, height, width, bands)
        The voxels. NIfTI keeps the file's own order of axes, as in nibabel. DICOM, NRRD and
        MetaImage have that of SimpleITK's arrays, (z, y, x).
    spacing : tuple of three floats, or None
        The length of a voxel along each axis, in the file's unit, if the file declares it.

    Examples
    --------
    >>> import tempfile, tifffile, numpy as np
    >>> from sksegment.datasets import read_volume
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     metadata = {"axes": "ZYX", "spacing": 2.0, "unit": "um"}
    ...     stack = np.zeros((5, 6, 7), np.uint8)
    ...     tifffile.imwrite(f"{directory}/a.tif", stack, imagej=True, metadata=metadata)
    ...     volume, spacing = read_volume(f"{directory}/a.tif", return_spacing=True)
    >>> volume.shape, spacing
    ((5, 6, 7), (2.0, 1.0, 1.0))
    """
    file = open_volume(path)
    reader = ImageReader(spatial_axes=3)
    volume = attach_metadata(np.require(reader(file), requirements="W"), reader.read_metadata(file))
    return (volume, file.spacing) if return_spacing else volume


def _find_labels(source: FilesLike) -> list[VolumeFile]:
    return list(map(select_labels, find_volumes(source)))


def _pair_volumes(
    images: FilesLike, masks: FilesLike | Mapping[str, FilesLike], pair_by: PairBy
) -> tuple[dict[VolumeFile, VolumeFile], ClassFiles | None, dict[Path, VolumeFile]]:
    """Return the label volume of each volume, any `ClassFiles`, and their volumes by path."""
    volume_files = find_volumes(images)
    class_files: ClassFiles | None
    if isinstance(masks, Mapping):
        volumes = index_volumes(volume_files)
        by_class = {name: index_volumes(_find_labels(files)) for name, files in masks.items()}
        labels = {path: file for files in by_class.values() for path, file in files.items()}
        paths = {name: list(files) for name, files in by_class.items()}
        class_files = pair_class_files(list(volumes), paths, "label volume", pair_by)
    else:
        label_files = _find_labels(masks)
        if pair_by == "auto" and (store_pairs := pair_within_stores(volume_files, label_files)):
            return store_pairs, None, {}
        volumes = index_volumes(volume_files)
        labels = index_volumes(label_files)
        samples = pair_samples(list(volumes), list(labels), "label volume", pair_by=pair_by)
        class_files = find_class_files(samples)
    if class_files is None:
        check_single_targets(samples)
        targets: list[VolumeFile] = [labels[sample.targets[0]] for sample in samples]
    else:
        samples = class_files.samples
        targets = [
            ClassVolume(
                [(index, labels[path]) for index, paths in files.items() for path in paths],
                class_files.names,
                volumes[sample.image],
            )
            for sample, files in zip(samples, class_files.files)
        ]
    pairs = {}
    for sample, target in zip(samples, targets):
        channels = [volumes[path] for path in sample.channels]
        pairs[MultichannelVolume(channels) if len(channels) > 1 else channels[0]] = target
    return pairs, class_files, labels


def _load_exclusive_masks(
    data: LazySequence,
    pairs: dict[VolumeFile, VolumeFile],
    class_files: ClassFiles | None,
    ignore_index: IgnoreIndex,
) -> LazySequence:
    if class_files is not None:
        if ignore_index not in ("auto", None):
            raise ValueError("If masks has one file per class, omit ignore_index.")
        ignore_index = None
    raw_masks = reorient_like(check_volume_masks(to_object_array(pairs.values())), data)
    declared = find_declared_labels(Path(file.path) for file in pairs.values())
    if declared is not None and class_files is None:
        ignore_index = declared.resolve_ignore_index(ignore_index)
    target = read_masks(raw_masks, ignore_index=ignore_index, spatial_axes=3).labels
    if class_files is not None:
        target = target.map_pixels(np.asarray, class_files.schema)
    elif declared is not None:
        target = declared.relabel_masks(target)
    return target


def _list_spacings(volumes: Iterable[VolumeFile]) -> np.ndarray:
    return np.array([file.spacing or (np.nan,) * 3 for file in volumes])


def _load_instances(
    pairs: dict[VolumeFile, VolumeFile], class_files: ClassFiles | None, return_X_y: bool
) -> Dataset:
    if class_files is not None:
        raise ValueError(
            f"The label volumes are one file for each of {class_files.names}; expected one file "
            "for each volume, in which each object has an id. Merge them."
        )
    data = check_images(to_object_array(pairs), spatial_axes=3)
    target = check_instances(to_object_array(pairs.values()), data)
    check_not_class_masks(target)
    paths = [file.path for file in pairs]
    return make_dataset(paths, target, return_X_y, data, spacing=_list_spacings(pairs))


@fill_docstring(DOCS | PAIRING_DOCS)
def load_volume_folder(
    images: FilesLike,
    masks: FilesLike | Mapping[str, FilesLike],
    *,
    target: str = "masks",
    ignore_index: IgnoreIndex = "auto",
    pair_by: PairBy = "auto",
    multilabel: bool = False,
    classes: Sequence[str] | Mapping[str, int | list[int]] | None = None,
    absent_classes: str | None = None,
    return_X_y: bool = False,
) -> Any:
    """Load volumes and label volumes that are paired by name, index or case directory.

    A volume is any file or directory that :func:`read_volume` reads. As in nnU-Net,
    ``a_0000.nii.gz`` and ``a_0001.nii.gz`` are the channels of ``a.nii.gz``, and the
    ``dataset.json`` beside ``labelsTr`` declares the classes. Label volumes are validated
    immediately, and must have the voxel grid of their image; images are read on access.

    Parameters
    ----------
    images : str, path or list of paths
        The volumes: a directory (searched recursively), a glob pattern or a list.
    masks : str, path, list of paths or dict
        The label volumes. For one file per class, a dict from class name to files: classes are
        numbered from 1, and must not overlap. The Bunch's ``class_files`` then has the files of
        each sample, by class name.
    target : {"masks", "instances"}, default="masks"
        Whether each value of a label volume is a class or an object. :func:`load_instance_folder`
        also loads instances, unless the volumes are directories of slices.
    ignore_index : "auto", int or None, default="auto"
        The value that is read as unlabelled. "auto" is the "ignore" label of ``dataset.json``, or
        else 255 if a volume also has a label in 1..25.
    {pair_by}
    {multilabel}
    classes : list of str or dict, default=None
        With `multilabel`, the name of each channel, or a dict from each name to its id or ids in
        the label volumes. By default, the classes that the files declare.
    {absent_classes}
    {return_X_y}

    Returns
    -------
    dataset : Bunch
        ``data`` and ``target`` are lazy sequences, which keep each file's spacing and orientation.
        Labels have the axes of their image, and unlabelled voxels are -1. It also holds
        ``target_names``, ``filenames`` and the (n, 3) ``spacing``, which is NaN where unknown.

    Examples
    --------
    >>> import tempfile, tifffile
    >>> from sksegment.datasets import load_volume_folder, make_volumes
    >>> (volume,), (labels,) = make_volumes(1, size=(8, 12, 16), random_state=0)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     tifffile.imwrite(f"{directory}/a.tif", volume)
    ...     tifffile.imwrite(f"{directory}/a_mask.tif", labels)
    ...     X, Y = load_volume_folder(directory, directory, return_X_y=True)
    ...     X[0].shape, Y[0].shape
    ((8, 12, 16), (8, 12, 16))
    """
    check_pair_by(pair_by, images)
    check_param("target", target, "masks", "instances")
    check_multilabel_params(multilabel, absent_classes)
    if multilabel and target != "masks":
        raise ValueError(f'multilabel=True requires target="masks"; got {target!r}.')
    if classes is not None and not multilabel:
        raise ValueError("For volumes, classes requires multilabel=True.")
    pairs, class_files, files = _pair_volumes(images, masks, pair_by)
    if target == "instances":
        if ignore_index != "auto":
            raise ValueError(
                'If target="instances", omit ignore_index. Negative ids are unlabelled.'
            )
        return _load_instances(pairs, class_files, return_X_y)
    data = check_images(to_object_array(pairs), spatial_axes=3)
    if not multilabel:
        labels = _load_exclusive_masks(data, pairs, class_files, ignore_index)
    elif class_files is None:
        files = {Path(str(index)): file for index, file in enumerate(pairs.values())}
        loader = MultilabelLoader(data, classes, ignore_index, absent_classes, files)
        labels = loader.load_files([[key] for key in files])
    else:
        loader = MultilabelLoader(data, classes, ignore_index, absent_classes, files)
        labels = loader.load_class_files(class_files, is_binary=True)
    paths = [file.path for file in pairs]
    spacing = _list_spacings(pairs)
    fields = describe_classes(labels.schema)
    if class_files is not None:
        fields["class_files"] = class_files.list_by_name()
    return make_dataset(paths, labels, return_X_y, data, **fields, spacing=spacing)
