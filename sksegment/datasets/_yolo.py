"""Loader for YOLO text files."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sksegment._io.files import read_header
from sksegment._io.listing import list_files
from sksegment._targets.boxes import compute_coordinate_limits
from sksegment._utils.messages import format_truncated_list
from sksegment._utils.params import BOOL, check_param, fill_docstring
from sksegment._utils.paths import PathLike, is_path
from sksegment._utils.types import ClassNames, FilesLike, Label, Size
from sksegment.datasets import _parsing, _yolo_config
from sksegment.datasets._annotations import TARGET_TYPES, AnnotatedImage, Shape, build_dataset
from sksegment.datasets._bunch import DOCS, Dataset
from sksegment.datasets._pairing import (
    PAIRING_DOCS,
    PairBy,
    check_pair_by,
    find_common_directory,
    pair_files,
    warn_unpaired,
)
from sksegment.datasets._regions import Region
from sksegment.datasets._yolo_config import CLASS_NAME_FILES, YoloConfig, is_yaml

#: The label file of each image, or None if it has none.
type _LabelPaths = dict[Path, Path | None]

_METADATA_FILES = {*CLASS_NAME_FILES, "train.txt", "val.txt", "valid.txt", "test.txt"}
#: Shapes may extend beyond their image, but a larger coordinate indicates pixel units.
_MAX_NORMALIZED_COORDINATE = 1.5
#: Masks have a class for each id up to the maximum, so one corrupt id must not create millions.
_MAX_CLASS_COUNT = 1 << 15
#: How far rounding and annotation error move a keypoint out of its box, in normalised units.
_KEYPOINT_MARGIN = 0.02


@dataclass(frozen=True)
class _LabelRow:
    line_number: int
    class_id: int
    values: np.ndarray

    @property
    def box(self) -> np.ndarray:
        """The first four values, as normalised corners."""
        center, half_size = self.values[:2], self.values[2:4] / 2
        return np.append(center - half_size, center + half_size)

    @property
    def has_visibility(self) -> bool:
        """Whether `values` parse as a box followed by (x, y, visibility in 0..2) keypoints."""
        keypoints = self.values[4:]
        return len(keypoints) % 3 == 0 and bool(np.isin(keypoints[2::3], (0, 1, 2)).all())

    @property
    def is_likely_pose(self) -> bool:
        """Whether `values` are more plausible as a box with (x, y) keypoints than as a polygon."""
        if len(self.values) % 2:
            return False
        low, high = self.box[:2] - _KEYPOINT_MARGIN, self.box[2:] + _KEYPOINT_MARGIN
        points = self.values[4:].reshape(-1, 2)
        points = points[points.any(axis=1)]  # (0, 0) is an unlabelled keypoint
        if low.min() < -2 * _KEYPOINT_MARGIN or high.max() > 1 + 2 * _KEYPOINT_MARGIN:
            return False
        if not len(points) or not ((points >= low) & (points <= high)).all():
            return False
        # A polygon's first vertex is rarely interior to the others, or its second far from them.
        first, second = self.values[:2], self.values[2:4]
        is_interior = ((points.min(axis=0) < first) & (first < points.max(axis=0))).all()
        return bool(is_interior or ((second < low) | (second > high)).any())


def _parse_row(line_number: int, text: str) -> _LabelRow:
    try:
        class_id, *values = map(float, text.split())
    except ValueError:
        class_id, values = -1.0, []
    if len(values) < 4 or not 0 <= class_id < _MAX_CLASS_COUNT or not class_id.is_integer():
        raise ValueError(f"line {line_number} is {text!r}; expected 'class x y w h' or a polygon.")
    return _LabelRow(line_number, int(class_id), np.array(values))


def _read_rows(path: Path) -> list[_LabelRow]:
    with _parsing.wrap_file_errors(path, "YOLO text"):
        lines = enumerate(_parsing.read_lines(path), 1)
        return [_parse_row(line_number, text) for line_number, text in lines if text]


def _detect_keypoints(rows_by_path: dict[Path, list[_LabelRow]]) -> bool:
    """Infer whether the rows are poses, which all have the same length."""
    rows = [row for file_rows in rows_by_path.values() for row in file_rows]
    if len({len(row.values) for row in rows}) != 1 or len(rows[0].values) < 6:
        return False
    # Vertices on the image border are also 0 or 1, so only a 2 or an odd length is conclusive.
    is_conclusive = len(rows[0].values) % 2 or any(2 in row.values[6::3] for row in rows)
    if is_conclusive and all(row.has_visibility for row in rows):
        return True
    if 2 * sum(row.is_likely_pose for row in rows) > len(rows):
        example = next(path for path, file_rows in rows_by_path.items() if file_rows)
        raise ValueError(
            f"The rows of {example} could be boxes with keypoints, or polygons. Pass "
            "keypoints=True or keypoints=False."
        )
    return False


@dataclass(frozen=True)
class _RowParser:
    names: dict[int, str] | None
    target_type: str
    has_keypoints: bool

    def parse_image(self, image: Path, path: Path | None, rows: list[_LabelRow]) -> AnnotatedImage:
        size = read_header(image).size
        shapes = []
        with _parsing.wrap_file_errors(path or image, "YOLO text"):
            for row in rows:
                with _parsing.wrap_object_errors(f"line {row.line_number}"):
                    shapes.append(self._parse_shape(row, size))
        return AnnotatedImage(image, path, size, shapes)

    def _parse_shape(self, row: _LabelRow, size: Size) -> Shape:
        values = row.values[:4] if self.has_keypoints else row.values
        if len(values) % 2:
            raise ValueError(
                f"there are {len(values)} values; a box or polygon has an even number. The extra "
                "one may be an angle, a confidence or a track id. Write a rotated box as its four "
                "corners, or pass keypoints=True to read only the first four values"
            )
        if not (np.abs(values) <= _MAX_NORMALIZED_COORDINATE).all():
            listing = format_truncated_list(values)
            raise ValueError(f"the values are not normalised to 0..1: {listing}")
        if self.names is not None and row.class_id not in self.names:
            raise ValueError(f"class id {row.class_id} is not among the {len(self.names)} names")
        label = row.class_id if self.names is None else self.names[row.class_id]
        if len(values) > 4:
            region = Region(size, [values.reshape(-1, 2) * size[::-1]])
            return Shape(label, region.compute_bounds(), region)
        if self.target_type != "boxes":
            raise ValueError('there is a box but no polygon, so only target="boxes" is possible')
        return Shape(label, _parsing.check_corners(row.box) * compute_coordinate_limits(size))


def _resolve_label_path(image: Path) -> Path:
    """Return the path that Ultralytics derives, unless the label file is only beside `image`."""
    candidates = [_yolo_config.derive_label_path(image), image.with_suffix(".txt")]
    return next(filter(Path.is_file, candidates), candidates[0])


def _pair_split(config: YoloConfig, split: str) -> _LabelPaths:
    expected = {image: _resolve_label_path(image) for image in config.list_images(split)}
    if not any(path.is_file() for path in expected.values()):
        raise FileNotFoundError(
            f"No image of the split {split!r} in {config.path} has a label file, such as "
            f"{next(iter(expected.values()))}."
        )
    return {image: path if path.is_file() else None for image, path in expected.items()}


def _pair_labels(label_paths: list[Path], images: list[Path], pair_by: PairBy) -> _LabelPaths:
    stems = {path.stem for path in images}
    paths = [path for path in label_paths if path.name not in _METADATA_FILES or path.stem in stems]
    pairs = pair_files(images, paths, "label file", optional=True, pair_by=pair_by)
    return {image: pairs.get(image) for image in images}


def _warn_missing_images(pairs: _LabelPaths) -> None:
    orphans = []
    for label_directory, image_directory in {(p.parent, i.parent) for i, p in pairs.items() if p}:
        stems = {path.stem for path in image_directory.iterdir() if path.suffix != ".txt"}
        paths = sorted(label_directory.glob("[!.]*.txt"))
        orphans += [p for p in paths if p.stem not in stems and p.name not in _METADATA_FILES]
    warn_unpaired(orphans)


def _open_config(labels: FilesLike) -> YoloConfig:
    if is_path(labels):
        path = Path(labels).expanduser()
        if is_yaml(path):
            return YoloConfig.read(path)
        if (path / "data.yaml").is_file():
            return YoloConfig.read(path / "data.yaml")
    raise ValueError("Pass the data set's data.yaml as `labels`, or both `labels` and `images`.")


@fill_docstring(DOCS | PAIRING_DOCS)
def load_yolo(
    labels: FilesLike,
    images: FilesLike | None = None,
    *,
    split: str | None = None,
    target: str = "boxes",
    target_names: ClassNames | PathLike | None = None,
    keypoints: bool | str = "auto",
    pair_by: PairBy = "auto",
    multilabel: bool = False,
    return_X_y: bool = False,
) -> Dataset:
    """Load a YOLO data set: one split of its ``data.yaml``, or text files and images.

    An image whose file is empty or missing has no objects. For box targets, polygons and rotated
    boxes become their bounds. In masks, class 0 has the value 1.

    Parameters
    ----------
    labels : str, path or list of paths
        The YAML file, as Ultralytics and Roboflow write it. Or, with `images`, the text files: a
        directory, a glob pattern or a list.
    images : str, path or list of paths, default=None
        The image files, unless a YAML file lists them.
    split : {"train", "val", "valid", "test"}, default=None
        The split of a YAML file's data set. By default, "train".
    target : {"boxes", "masks", "instances"}, default="boxes"
        The type of target. Masks and instances require polygons.
    target_names : list of str, dict or path, default=None
        The class names, or a YAML file, or a file with one name per line. By default, those of a
        ``classes.txt``, ``obj.names`` or YAML file in the label directory or a parent. Without
        names, labels are the class ids.
    keypoints : "auto" or bool, default="auto"
        Whether the values after a row's first four are keypoints, which are skipped, rather than
        polygon vertices. "auto" uses the YAML file's ``kpt_shape``, or else inspects the rows.
    {pair_by}
    {multilabel}
    {return_X_y}

    {annotated_dataset}

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from PIL import Image
    >>> from sksegment.datasets import load_yolo
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     Image.new("RGB", (8, 8)).save(f"{directory}/a.png")
    ...     _ = pathlib.Path(directory, "a.txt").write_text("0 0.5 0.5 0.5 0.25")
    ...     load_yolo(directory, directory).target[0]["boxes"].tolist()
    [[2.0, 3.0, 6.0, 5.0]]
    """
    check_param("target", target, *TARGET_TYPES)
    check_param("keypoints", keypoints, "auto", BOOL)
    check_pair_by(pair_by, images)
    if images is None and pair_by != "auto":
        raise ValueError(f"A YAML file pairs its own files; got pair_by={pair_by!r}. Omit it.")
    config: YoloConfig | None = None
    if is_yaml(target_names):
        config = YoloConfig.read(str(target_names))
        target_names = config.names  # type: ignore[assignment]
    if images is None:
        config = _open_config(labels)
        pairs = _pair_split(config, split or "train")
        _warn_missing_images(pairs)
    elif split is not None or is_yaml(labels):
        raise ValueError("Pass either a YAML file and `split`, or label files and `images`.")
    else:
        paths = list_files(labels, {".txt"})
        pairs = _pair_labels(paths, list_files(images), pair_by)
        directory = find_common_directory(paths)
        if target_names is None:
            target_names = _yolo_config.find_name_file(paths[0].parent, directory)
        config = config or _yolo_config.find_config(directory)
    if unlabelled := [image for image, path in pairs.items() if path is None]:
        warnings.warn(
            f"{len(unlabelled)} of {len(pairs)} images have no label file, so they have no objects"
            f": {format_truncated_list(unlabelled)}. Add empty label files to silence this.",
            stacklevel=2,
        )

    names = None if config is None else config.names
    if target_names is not None:
        names = _yolo_config.read_class_names(target_names)
    rows = {path: _read_rows(path) for path in pairs.values() if path}
    if keypoints == "auto":
        keypoints = (config is not None and config.has_keypoints) or _detect_keypoints(rows)
    parser = _RowParser(names, target, bool(keypoints))
    samples = [
        parser.parse_image(image, path, rows[path] if path else []) for image, path in pairs.items()
    ]
    classes: list[Label] | None = None
    if names is not None:
        classes = list(names.values())
    elif target == "masks":  # include unused ids, so that each id has a fixed mask value
        max_id = max((row.class_id for file_rows in rows.values() for row in file_rows), default=0)
        classes = list(range(max_id + 1))
    return build_dataset(samples, target, classes, return_X_y, multilabel=multilabel)
