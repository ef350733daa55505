"""Format-independent annotations, and their conversion to boxes, masks and instances."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from sksegment._io.checks import check_images
from sksegment._io.sequence import LazySequence, to_object_array
from sksegment._io.source import DecodedSource, ImageSource
from sksegment._targets.boxes import COLUMN_DEFAULTS, BoxDict
from sksegment._targets.categories import CategoryIds, assign_category_ids, attach_category_ids
from sksegment._targets.class_layers import (
    ChannelStack,
    ClassLayer,
    ClassRule,
    create_multilabel_masks,
)
from sksegment._targets.image_instances import LazyInstances
from sksegment._targets.labels import IndexedNames
from sksegment._targets.mask_files import MaskReader
from sksegment._targets.schema import LabelSchema
from sksegment._utils.params import BOOL, check_param
from sksegment._utils.paths import PathLike
from sksegment._utils.types import Label, Size
from sksegment.datasets._bunch import Dataset, make_dataset
from sksegment.datasets._occlusion import (
    Layer,
    check_no_erased_classes,
    count_top_layers,
    sample_by_class,
)
from sksegment.datasets._pairing import warn_skipped
from sksegment.datasets._regions import LazyMask, Region

TARGET_TYPES = ("boxes", "masks", "instances")
IGNORE_LABEL = "__ignore__"
#: The label of a shape for which its file declares no class.
NO_CLASS = ""
#: The mask value of each name that annotation tools reserve for non-class regions.
RESERVED_LABELS: dict[Label, int] = {"_background_": 0, "__background__": 0, IGNORE_LABEL: -1}
#: With small regions on top, only duplicates erase a class, and a sample of its images shows them.
_MAX_SAMPLED_IMAGES = 16

type _LabelFactory = Callable[[list[Label]], np.ndarray]


@dataclass
class Shape:
    """One annotated shape. Box targets use its `box`, and all other targets its `region`."""

    label: Label
    box: np.ndarray | None = None
    region: Region | None = None
    #: The optional columns "iscrowd", "difficult" and "scores".
    columns: dict[str, float] = field(default_factory=dict)
    #: Shapes with the same `label` and `group_id` are parts of one object.
    group_id: object = None


@dataclass
class AnnotatedImage:
    source: Path | str | ImageSource
    annotation_path: PathLike | None
    size: Size
    shapes: list[Shape]

    def group_shapes(self) -> list[list[Shape]]:
        """Return the shapes of each object, excluding those with reserved labels."""
        objects: dict[object, list[Shape]] = {}
        for index, shape in enumerate(self.shapes):
            if shape.label not in RESERVED_LABELS:
                key = index if shape.group_id is None else (shape.label, str(shape.group_id))
                objects.setdefault(key, []).append(shape)
        return list(objects.values())


def iter_shapes(images: Iterable[AnnotatedImage]) -> Iterator[Shape]:
    return (shape for image in images for shape in image.shapes)


def list_used_labels(images: Iterable[AnnotatedImage]) -> list[Label]:
    return sorted({shape.label for shape in iter_shapes(images)} - set(RESERVED_LABELS))


def _make_box_target(
    image: AnnotatedImage, make_labels: _LabelFactory, columns: list[str]
) -> BoxDict:
    objects = image.group_shapes()
    boxes = np.zeros((len(objects), 4))
    for row, parts in zip(boxes, objects):
        corners = np.array([part.box for part in parts])
        row[:] = np.append(corners[:, :2].min(axis=0), corners[:, 2:].max(axis=0))
    target = {"boxes": boxes, "labels": make_labels([parts[0].label for parts in objects])}
    for column in columns:
        default = COLUMN_DEFAULTS[column]
        values = [parts[0].columns.get(column, default) for parts in objects]
        target[column] = np.array(values, type(default))
    return target


def _make_mask(image: AnnotatedImage, values: dict[Label, int], smallest_on_top: bool) -> LazyMask:
    regions = [(values[shape.label], shape.region) for shape in image.shapes if shape.region]
    return LazyMask(image.size, regions, smallest_on_top)


def _make_channel_stack(
    image: AnnotatedImage, labels: list[Label], smallest_on_top: bool
) -> ChannelStack:
    """Draw each class alone, with the holes and the unlabelled shapes, which apply to all."""
    reserved = RESERVED_LABELS | {"background": 0}
    used_labels = {shape.label for shape in image.shapes}
    layers = []
    for label in labels:
        if label in used_labels or IGNORE_LABEL in used_labels:
            values = reserved | {label: 1}
            shapes = [shape for shape in image.shapes if shape.label in values]
            mask = _make_mask(replace(image, shapes=shapes), values, smallest_on_top)
            source = DecodedSource(mask.draw, size=image.size)
            layers.append(ClassLayer(source, [ClassRule(str(label))]))
    return ChannelStack(image.size, layers, list(map(str, labels)))


def _measure_layers(image: AnnotatedImage, smallest_on_top: bool) -> list[Layer]:
    """Measure the regions of classes. Those with reserved labels overwrite others on purpose."""
    regions = [
        (str(shape.label), shape.region)
        for shape in image.shapes
        if shape.region and shape.label not in (*RESERVED_LABELS, "background")
    ]
    mask = LazyMask(image.size, [(1, region) for _, region in regions], smallest_on_top)
    source = str(image.annotation_path)
    if smallest_on_top:  # one file may annotate all images
        source = str(image.source)
    return [
        Layer(source, name, len(top_indices), count_top_layers(top_indices))
        for (name, _), top_indices in zip(regions, mask.iter_top_indices())
    ]


def _check_no_erased_shapes(images: Sequence[AnnotatedImage], smallest_on_top: bool) -> None:
    hint = "Later shapes overwrite earlier ones: move the inner shape after the outer one."
    if smallest_on_top:
        hint = "Smaller shapes overwrite larger ones: remove the shapes of one class."
        keys = (
            (label, index)
            for index, image in enumerate(images)
            for label in list_used_labels([image])
        )
        images = [images[index] for index in sorted(sample_by_class(keys, _MAX_SAMPLED_IMAGES))]
    layers = (_measure_layers(image, smallest_on_top) for image in images)
    check_no_erased_classes(layers, hint, check_each_layer=not smallest_on_top)


def _make_instance_target(
    image: AnnotatedImage, make_labels: _LabelFactory, columns: list[str], smallest_on_top: bool
) -> dict[str, object]:
    objects = [parts for parts in image.group_shapes() if not parts[0].columns.get("iscrowd")]
    instance_ids = {id(part): index for index, parts in enumerate(objects, 1) for part in parts}
    regions = [
        (instance_ids.get(id(shape), RESERVED_LABELS.get(shape.label, -1)), shape.region)
        for shape in image.shapes
        if shape.region
    ]
    target: dict[str, object] = {
        "instances": LazyMask(image.size, regions, smallest_on_top),
        "labels": make_labels([parts[0].label for parts in objects]),
    }
    if "scores" in columns:
        target["scores"] = np.array([parts[0].columns.get("scores", 1.0) for parts in objects])
    return target


def _make_target_names(classes: list[Label]) -> list[Label] | dict[Label, str]:
    """Return a list, or a dict if `classes` has integer labels that differ from their indices."""
    if all(isinstance(label, str) or label == index for index, label in enumerate(classes)):
        return IndexedNames(classes)  # type: ignore[arg-type, return-value]
    return {label: str(label) for label in classes}


def build_dataset(
    images: Sequence[AnnotatedImage],
    target_type: str,
    class_names: Sequence[Label] | None,
    return_X_y: bool,
    *,
    required_column: str | None = None,
    smallest_on_top: bool = True,
    category_ids: CategoryIds | None = None,
    multilabel: bool = False,
) -> Dataset:
    """Convert `images` to a loader's result. `class_names` defaults to the labels that occur.

    Box targets have `required_column`, and every other optional column that some shape has.
    Labels carry `category_ids`, which by default number the classes from 1.
    """
    check_param("multilabel", multilabel, BOOL)
    if multilabel and target_type != "masks":
        raise ValueError(f'multilabel=True requires target="masks"; got {target_type!r}.')
    classes = used_labels = list_used_labels(images)
    if class_names is not None:
        classes = [name for name in class_names if name not in RESERVED_LABELS]
    if unknown := [label for label in used_labels if label not in (*classes, "background")]:
        example = next(image for image in images if set(list_used_labels([image])) & set(unknown))
        raise ValueError(
            f"The annotations have the labels {unknown}, which target_names lacks; one is in "
            f"{example.annotation_path}. Add them to target_names, or fix the files."
        )
    if target_type != "boxes" and len(used_labels) > 1 and not multilabel:
        _check_no_erased_shapes(images, smallest_on_top)
    label_dtype = np.array(used_labels).dtype
    category_ids = assign_category_ids(classes, category_ids or {})

    def make_labels(labels: list[Label]) -> np.ndarray:
        return attach_category_ids(np.array(labels, label_dtype), category_ids)

    used_columns = {column for shape in iter_shapes(images) for column in shape.columns}
    columns = [key for key in COLUMN_DEFAULTS if key in used_columns or key == required_column]
    y: LazySequence | np.ndarray
    if target_type == "boxes":
        skipped = [
            image.source
            for image in images
            for shape in image.shapes
            if shape.label in RESERVED_LABELS
        ]
        warn_skipped("box(es) with a background or ignore label", skipped)
        y = to_object_array(_make_box_target(image, make_labels, columns) for image in images)
    elif target_type == "instances":
        y = LazyInstances.from_entries(
            _make_instance_target(image, make_labels, columns, smallest_on_top) for image in images
        )
    elif multilabel:
        labels = [label for label in dict.fromkeys(classes) if label != "background"]
        classes = list(map(str, labels))
        stacks = (_make_channel_stack(image, labels, smallest_on_top) for image in images)
        y = create_multilabel_masks(stacks, list(map(str, labels)))
    else:
        labels = list(dict.fromkeys(["background", *classes]))
        values = RESERVED_LABELS | {label: value for value, label in enumerate(labels)}
        classes = [str(label) for label in labels]
        masks = to_object_array(_make_mask(image, values, smallest_on_top) for image in images)
        y = LazySequence(masks, MaskReader(schema=LabelSchema.from_names(map(str, labels))))
    sources = [image.source for image in images]
    X = check_images([str(source) if isinstance(source, Path) else source for source in sources])
    paths = [source.path if isinstance(source, ImageSource) else source for source in sources]
    return make_dataset(paths, y, return_X_y, X, target_names=_make_target_names(classes))
