"""Loader for LabelMe JSON."""

import base64
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Self

import numpy as np
from PIL import Image

from sksegment._io.files import IMAGE_SUFFIXES, read_header
from sksegment._io.listing import list_files
from sksegment._io.reader import ImageReader
from sksegment._io.source import DecodedSource
from sksegment._utils.params import check_param, fill_docstring
from sksegment._utils.paths import PathLike
from sksegment._utils.types import FilesLike, Size
from sksegment.datasets import _annotations, _parsing
from sksegment.datasets._annotations import AnnotatedImage, Shape
from sksegment.datasets._bunch import DOCS, Dataset
from sksegment.datasets._image_names import resolve_image_names
from sksegment.datasets._pairing import (
    PAIRING_DOCS,
    PairBy,
    check_pair_by,
    find_common_directory,
    pair_files,
    warn_unpaired,
)
from sksegment.datasets._regions import Region, find_patch_runs

_FORMAT_NAME = "LabelMe JSON"
_LINE_RADIUS = 5  # LabelMe draws points with this radius, and lines twice as wide
_UNIT_CIRCLE = np.exp(2j * np.pi * np.arange(64) / 64)
#: The minimum point count of each shape_type, including those of LabelMe's forks.
_MIN_POINTS = {
    "rectangle": 2,
    "circle": 2,
    "point": 1,
    "points": 1,
    "line": 2,
    "linestrip": 2,
    "mask": 1,
    "polygon": 3,
    "oriented_rectangle": 3,
    "rotation": 3,
    "quadrilateral": 3,
}


def _to_polygons(shape_type: str, points: np.ndarray) -> list[np.ndarray]:
    """Return polygons whose union is the shape. Points are complex numbers x + yi."""
    if shape_type == "rectangle":
        xs = np.array([points.real.min(), points.real.max()])
        ys = np.array([points.imag.min(), points.imag.max()])
        return [xs[[0, 1, 1, 0]] + 1j * ys[[0, 0, 1, 1]]]
    if shape_type == "circle":
        return [points[0] + abs(points[1] - points[0]) * _UNIT_CIRCLE]
    if shape_type in ("point", "points"):
        return [point + _LINE_RADIUS * _UNIT_CIRCLE for point in points]
    if shape_type in ("line", "linestrip"):
        normals = 1j * _LINE_RADIUS * np.exp(1j * np.angle(np.diff(points)))
        return [
            np.array([start - normal, start + normal, end + normal, end - normal])
            for start, end, normal in zip(points, points[1:], normals)
        ]
    return [points]


def _open_base64_image(text: str) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(base64.b64decode(text)))
        image.load()
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"an embedded image is damaged ({error})") from error
    return image


def _parse_region(entry: _parsing.JSONObject, size: Size) -> Region:
    shape_type = entry.get("shape_type") or "polygon"
    if shape_type not in _MIN_POINTS:
        raise ValueError(f"shape_type is {shape_type!r}; expected one of {', '.join(_MIN_POINTS)}")
    points = np.array(entry["points"], np.float64)
    if len(points) < (min_points := _MIN_POINTS[shape_type]):
        raise ValueError(f"the {shape_type} has {len(points)} point(s); expected >= {min_points}")
    if points.shape[1:] != (2,) or not np.isfinite(points).all():
        raise ValueError("a point is null, or not a pair of numbers")
    if shape_type == "mask":
        patch = np.asarray(_open_base64_image(entry["mask"]).convert("L")) > 0
        left, top = map(int, points.min(axis=0))
        return Region(size, runs=find_patch_runs(patch, left, top, size))
    polygons = _to_polygons(shape_type, points @ np.array([1, 1j]))
    return Region(size, [np.column_stack([part.real, part.imag]) for part in polygons])


def _parse_shapes(content: _parsing.JSONObject, size: Size) -> list[Shape]:
    shapes = []
    for index, entry in enumerate(content["shapes"], 1):
        with _parsing.wrap_object_errors(f"shape {index}"):
            label = _parsing.parse_class_name(entry["label"])
            region = _parse_region(entry, size)
        if not region.is_empty:
            box = region.compute_bounds()
            shapes.append(Shape(label, box, region, group_id=entry.get("group_id")))
    return shapes


@dataclass
class _JSONFile:
    path: Path
    #: The JSON content without "imageData", which is re-read on demand to save memory.
    content: _parsing.JSONObject
    has_image_data: bool
    #: The resolved "imagePath".
    image_path: Path

    @classmethod
    def read(cls, path: Path) -> Self:
        with _parsing.wrap_file_errors(path, _FORMAT_NAME):
            content = _parsing.read_json(path)
            if not isinstance(content, dict) or "shapes" not in content:
                raise KeyError("shapes")
            name = PureWindowsPath(content.get("imagePath") or path.stem).as_posix().strip()
            image_path = Path(os.path.normpath(path.parent / name))
            return cls(path, content, bool(content.pop("imageData", None)), image_path)

    @property
    def renamed_image_path(self) -> Path:
        """The image path if the image was renamed together with the JSON file."""
        suffix = self.image_path.suffix if self.content.get("imagePath") else ""
        return self.image_path.parent / (self.path.stem + suffix)

    def to_annotated_image(self, image: Path | DecodedSource) -> AnnotatedImage:
        with _parsing.wrap_file_errors(self.path, _FORMAT_NAME):
            size = read_header(image).size if isinstance(image, Path) else image.size
            name = image if isinstance(image, Path) else "the embedded image"
            height, width = self.content.get("imageHeight"), self.content.get("imageWidth")
            _parsing.check_declared_size(name, size, height, width)
            return AnnotatedImage(image, self.path, size, _parse_shapes(self.content, size))


def _decode_image_data(path: Path, bands: int | None) -> np.ndarray:
    with _parsing.wrap_file_errors(path, _FORMAT_NAME):
        return ImageReader(bands)(_open_base64_image(_parsing.read_json(path)["imageData"]))


def _open_embedded_images(
    files: list[_JSONFile], image_paths: list[Path]
) -> dict[Path, DecodedSource]:
    """Open the embedded images. As for files, grey ones become RGB if any image is RGB."""
    if not files:
        return {}
    sources = {
        file.path: DecodedSource(partial(_decode_image_data, file.path, None)) for file in files
    }
    band_counts = {source.bands for source in sources.values()}
    band_counts |= {read_header(path).bands for path in image_paths}
    for path, source in sources.items():
        if source.bands == 1 and 3 in band_counts:
            sources[path] = DecodedSource(partial(_decode_image_data, path, 3), size=source.size)
        sources[path].path = str(path)
    return sources


def _list_nearby_images(files: list[_JSONFile]) -> list[Path]:
    paths = {path for file in files for path in (file.image_path, file.renamed_image_path)}
    for directory in {file.path.parent for file in files}:
        paths.update(directory.iterdir())
    images = [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]
    images = sorted(filter(os.path.isfile, images))  # Path.is_file may raise for invalid names
    return list_files(images) if images else []


def _list_unpaired(files: list[_JSONFile], pairs: dict[Path, _JSONFile]) -> list[_JSONFile]:
    paired_paths = {file.path for file in pairs.values()}
    return [file for file in files if file.path not in paired_paths]


def _pair_by_image_path(files: list[_JSONFile], images: list[Path]) -> dict[Path, _JSONFile]:
    pairs: dict[Path, _JSONFile] = {}
    for attribute in ("renamed_image_path", "image_path"):
        unpaired = _list_unpaired(files, pairs)
        names = [str(getattr(file, attribute)) for file in unpaired]
        with _parsing.wrap_file_errors(files[0].path.parent, _FORMAT_NAME):
            matches = resolve_image_names(names, images, match_stem=False)
        for file, image in zip(unpaired, matches):
            if image is not None:
                pairs.setdefault(image, file)
    return pairs


def _read_annotations(
    paths: list[Path], user_images: FilesLike | None, pair_by: PairBy
) -> list[AnnotatedImage]:
    files = [_JSONFile.read(path) for path in paths]
    images = _list_nearby_images(files) if user_images is None else list_files(user_images)
    pairs = _pair_by_image_path(files, images) if images and pair_by == "auto" else {}
    unpaired = _list_unpaired(files, pairs)
    # Embedded images are not added to `user_images`, which may be one side of a split.
    use_embedded = pair_by == "auto" and (user_images is None or not pairs)
    embedding = [file for file in unpaired if file.has_image_data and use_embedded]
    sources = _open_embedded_images(embedding, list(pairs))
    if pairs or sources:
        unused_images = [image for image in images if image not in pairs]
        warn_unpaired(unused_images + [file.path for file in unpaired if file.path not in sources])
    elif images:  # all images were converted or renamed
        by_path = {file.path: file for file in files}
        path_pairs = pair_files(images, paths, "JSON file", pair_by=pair_by)
        pairs = {image: by_path[path] for image, path in path_pairs.items()}
    else:
        raise FileNotFoundError(
            f"{paths[0]} has no embedded image, and {files[0].image_path} does not exist. Pass the "
            "image directory as `images`."
        )
    samples = [pairs[image].to_annotated_image(image) for image in images if image in pairs]
    return samples + [file.to_annotated_image(sources[file.path]) for file in embedding]


def _find_label_file(paths: list[Path], samples: list[AnnotatedImage]) -> Path:
    directory = find_common_directory(paths)
    for path in (directory / "labels.txt", directory.parent / "labels.txt"):
        if path.is_file():
            return path
    raise ValueError(
        f"The LabelMe files in {directory} have class names but no ids, and mask values must be "
        f"consistent between data sets. Pass target_names={_annotations.list_used_labels(samples)}"
        ", plus any classes of other data sets, or list them in a labels.txt in that directory."
    )


@fill_docstring(DOCS | PAIRING_DOCS)
def load_labelme(
    annotations: FilesLike,
    images: FilesLike | None = None,
    *,
    target: str = "masks",
    target_names: Sequence[str] | PathLike | None = None,
    pair_by: PairBy = "auto",
    multilabel: bool = False,
    return_X_y: bool = False,
) -> Dataset:
    """Load LabelMe JSON files as masks, boxes or instances.

    Later shapes occlude earlier ones, and a shape that another class erases is an error.
    ``__ignore__`` is unlabelled. Shapes with the same label and ``group_id`` are one object.

    Parameters
    ----------
    annotations : str, path or list of paths
        The JSON files: a directory, a glob pattern or a list.
    images : str, path or list of paths, default=None
        The image files. By default, those that the JSON files name, or else embed.
    target : {"masks", "boxes", "instances"}, default="masks"
        The type of target.
    target_names : list of str or path, default=None
        The classes, which masks number from 1, or a file with one per line. Masks require them, as
        the files have no class ids. By default, ``labels.txt`` in their directory or its parent.
    {pair_by}
    {multilabel}
    {return_X_y}

    {annotated_dataset}

    Examples
    --------
    >>> import json, pathlib, tempfile
    >>> from PIL import Image
    >>> from sksegment.datasets import load_labelme
    >>> shape = {"label": "cell", "shape_type": "rectangle", "points": [[1, 0], [3, 1]]}
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     Image.new("RGB", (4, 2)).save(f"{directory}/a.png")
    ...     _ = pathlib.Path(directory, "a.json").write_text(json.dumps({"shapes": [shape]}))
    ...     load_labelme(directory, target_names=["cell"]).target[0].tolist()
    [[0, 1, 1, 0], [0, 0, 0, 0]]
    """
    check_param("target", target, *_annotations.TARGET_TYPES)
    check_pair_by(pair_by, images)
    paths = list_files(annotations, {".json"})
    samples = _read_annotations(paths, images, pair_by)
    for shape in _annotations.iter_shapes(samples):
        if shape.label == "background":  # in LabelMe, this marks a hole in other shapes
            shape.label = "_background_"
    if target_names is None and target == "masks":
        target_names = _find_label_file(paths, samples)
    if isinstance(target_names, str | os.PathLike):
        with _parsing.wrap_file_errors(target_names, "class names"):
            target_names = [line for line in _parsing.read_lines(target_names) if line]
    names = None
    if target_names is not None:
        names = [_parsing.parse_class_name(name) for name in target_names if name != "background"]
    return _annotations.build_dataset(
        samples, target, names, return_X_y, smallest_on_top=False, multilabel=multilabel
    )
