"""Data sets with one file of outlines for each image: ImageJ ROIs, QuPath GeoJSON or GIS files."""

import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from sksegment._io.checks import check_images
from sksegment._io.files import IMAGE_SUFFIXES
from sksegment._io.listing import list_candidates
from sksegment._io.vectors import VECTOR_SUFFIXES
from sksegment._targets.image_instances import LazyInstances
from sksegment._utils.bunch import Bunch
from sksegment._utils.progress import track_progress
from sksegment._utils.types import FilesLike, Label
from sksegment.datasets import _annotations
from sksegment.datasets._annotations import IGNORE_LABEL, NO_CLASS, RESERVED_LABELS, AnnotatedImage
from sksegment.datasets._imagej import list_roi_members, read_roi_shapes
from sksegment.datasets._outline_writers import OUTLINE_DIRECTORY
from sksegment.datasets._pairing import PairBy, get_stem, pair_files, warn_skipped

SHAPE_SUFFIXES = (".roi", *VECTOR_SUFFIXES)
#: What ImageJ, Cellpose and users add to an image's name.
_ROI_AFFIX = re.compile(r"^roi(set|s)?([-_. ]+|$)|[-_. ]+roi(set|s)?$|roiset$", re.IGNORECASE)
_MASK_STEM = re.compile(r"mask|label|[-_. ](gt|seg)")
_GEOJSON_TYPE = re.compile(rb'"type"\s*:\s*"(Feature|FeatureCollection|(Multi)?Polygon)"')
#: The bytes of a .json file in which a GeoJSON type is expected.
_JSON_PREFIX_SIZE = 4096
#: Masks keep integer classes up to this value, and number larger ones consecutively.
_MAX_KEPT_CLASS_ID = 254


def is_roi_file(path: Path) -> bool:
    if path.suffix.lower() != ".zip":
        return path.suffix.lower() == ".roi"
    try:
        with zipfile.ZipFile(path) as archive:
            return bool(list_roi_members(archive)) or not archive.namelist()
    except zipfile.BadZipFile:
        return True  # the reader reports the damage


def _has_shapes(path: Path) -> bool:
    """Return whether `path` has outlines. For .zip and .json, that depends on the content."""
    if path.suffix.lower() == ".json":
        with path.open("rb") as file:
            prefix = file.read(_JSON_PREFIX_SIZE)
        return prefix.strip() == b"[]" or bool(_GEOJSON_TYPE.search(prefix))
    if path.suffix.lower() == ".zip" and not is_roi_file(path):
        with zipfile.ZipFile(path) as archive:
            return any(name.lower().endswith(".shp") for name in archive.namelist())
    return True


def find_shape_files(
    masks: FilesLike | Mapping[str, FilesLike], image_paths: list[Path], field: str | None = None
) -> list[Path]:
    """Return the outline files in `masks`, or none if it has mask images and `field` is None."""
    paths = []
    if not isinstance(masks, Mapping | Iterator):  # listing would exhaust an iterator
        paths = _list_shape_files(masks, image_paths)
    if field is not None and not paths:
        raise ValueError(f"field={field!r} requires that masks has vector files and no images.")
    return paths


def _list_shape_files(masks: FilesLike, image_paths: list[Path]) -> list[Path]:
    candidates = list_candidates(masks)
    paths = [path for path in candidates if path.suffix.lower() in SHAPE_SUFFIXES]
    if not paths:
        return []
    rasters = {path for path in candidates if path.suffix.lower() in IMAGE_SUFFIXES}
    stems = [get_stem(path) for path in rasters]
    # Among the images, a mask has a typical name, or the stem of its image.
    mask_count = sum(bool(_MASK_STEM.search(stem)) for stem in stems)
    sibling_count = len(rasters) - len({path.with_suffix("") for path in rasters})
    if rasters - set(image_paths) or 0 < mask_count < len(stems) or sibling_count:
        if exported := [path for path in paths if path.parent.name == OUTLINE_DIRECTORY]:
            warnings.warn(
                f"The mask images are read, and not the outlines in {exported[0].parent}. To read "
                "corrected outlines, pass that directory as `masks`.",
                stacklevel=4,
            )
        return []
    return list(filter(_has_shapes, paths))


def _pair_shape_files(images: list[Path], paths: list[Path], pair_by: PairBy) -> dict[Path, Path]:
    """Pair the files as if ``a_RoiSet.zip`` and ``a/RoiSet.zip`` were named ``a.zip``."""
    if pair_by not in ("auto", "name"):
        return pair_files(images, paths, "annotation file", pair_by=pair_by)
    image_stems = set(map(get_stem, images))
    images_by_directory = defaultdict(list)
    for image in images:
        images_by_directory[image.parent].append(image)
    aliases: dict[Path, Path] = {}
    for path in paths:
        stem = _ROI_AFFIX.sub("", path.stem)
        siblings = images_by_directory[path.parent]
        if get_stem(path) in image_stems:
            alias = path
        elif stem:
            alias = path.with_name(stem + path.suffix)
        elif len(siblings) == 1:
            alias = siblings[0].with_suffix(path.suffix)
        else:
            alias = path.parent.parent / (path.parent.name + path.suffix)
        aliases[path if alias in aliases or alias.exists() else alias] = path
    pairs = pair_files(images, list(aliases), "annotation file", pair_by=pair_by)
    return {image: aliases[alias] for image, alias in pairs.items()}


def _resolve_labels(samples: list[AnnotatedImage], target_type: str) -> bool:
    """Give all shapes labels of one type, and return whether the files declare any class."""
    shapes = list(_annotations.iter_shapes(samples))
    labels = {shape.label for shape in shapes} - {NO_CLASS, *RESERVED_LABELS}
    are_ids = all(re.fullmatch(r"0|[1-9][0-9]*", str(label)) for label in labels)
    mapping: dict[Label, Label] = {label: int(label) if are_ids else str(label) for label in labels}
    if target_type == "masks":
        mapping |= {label: "_background_" for label in labels if mapping[label] == 0}
    mapping[NO_CLASS] = IGNORE_LABEL if labels else "object"
    if labels:
        locations = [
            sample.annotation_path
            for sample in samples
            for shape in sample.shapes
            if shape.label == NO_CLASS
        ]
        warn_skipped("shape(s) without a class, whose pixels are unlabelled", locations)
    for shape in shapes:
        shape.label = mapping.get(shape.label, shape.label)
    return bool(labels)


def _list_mask_classes(
    samples: list[AnnotatedImage], classes: Iterable[object] | None
) -> Sequence[Label]:
    labels = _annotations.list_used_labels(samples)
    ids = [label for label in labels if isinstance(label, int)]
    if classes is None:
        has_small_ids = ids and max(ids) <= _MAX_KEPT_CLASS_ID
        return list(range(1, max(ids) + 1)) if has_small_ids else labels or ["object"]
    names = [str(name) for name in classes if name not in (None, "background")]
    renaming: dict[Label, Label] = dict(enumerate(names, 1))
    if isinstance(classes, dict):
        renaming = {value: name for name, value in classes.items() if isinstance(value, int)}
    if labels == ["object"] and len(names) == 1:
        renaming["object"] = names[0]
    for shape in _annotations.iter_shapes(samples):
        label = renaming.get(shape.label, shape.label)
        shape.label = IGNORE_LABEL if label is None else str(label)
    return names


def _check_shapes_inside(sample: AnnotatedImage) -> None:
    """Raise if no shape covers a pixel, as in another image's file."""
    regions = [shape.region for shape in sample.shapes if shape.region]
    if regions and not any(len(region.compute_runs()) for region in regions):
        raise ValueError(
            f"None of the {len(regions)} shapes in {sample.annotation_path} covers a pixel of "
            f"{sample.source}. Check that they belong together, and that the image was not "
            "cropped or resized after annotation."
        )


def load_shape_files(
    image_paths: list[Path],
    shape_paths: list[Path],
    target_type: str,
    *,
    pair_by: PairBy,
    field: str | None,
    classes: Iterable[object] | None = None,
    compartment: str = "cell",
    multilabel: bool = False,
) -> Bunch:
    """Load "masks" or "instances". Instances without classes are plain label images."""
    # Imported here, because it needs pandas, which mask images do not.
    from sksegment.datasets._vector_shapes import read_vector_shapes

    pairs = _pair_shape_files(image_paths, shape_paths, pair_by)
    images = check_images(list(map(str, pairs)))
    samples = []
    for index, (image, path) in enumerate(track_progress(pairs.items(), "Reading annotations")):
        source = images.open_source(index)
        if is_roi_file(path):
            shapes = read_roi_shapes(path, source.size)
        else:
            shapes = read_vector_shapes(path, source, field, target_type, compartment)
        samples.append(AnnotatedImage(image, path, source.size, shapes))
        _check_shapes_inside(samples[-1])
    has_classes = _resolve_labels(samples, target_type)
    if field is not None and not has_classes:
        raise ValueError(f"No shape in files such as {shape_paths[0]} has the field {field!r}.")
    names = _list_mask_classes(samples, classes) if target_type == "masks" else None
    dataset = _annotations.build_dataset(
        samples, target_type, names, return_X_y=False, multilabel=multilabel
    )
    assert isinstance(dataset, Bunch)
    if target_type == "instances" and not has_classes:
        label_images = (entry["instances"] for entry in dataset["target"].items)
        dataset["target"] = LazyInstances.from_entries(label_images)
        del dataset["target_names"]
    return dataset
