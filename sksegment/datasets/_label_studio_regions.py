"""The regions of one Label Studio annotation as shapes."""

from collections import defaultdict

import numpy as np

from sksegment._utils.types import Size
from sksegment.datasets import _parsing
from sksegment.datasets._annotations import Shape
from sksegment.datasets._parsing import JSONObject
from sksegment.datasets._regions import Region, find_patch_runs

_REGION_TYPES = ("rectangle", "polygon", "ellipse", "brush", "magicwand")
#: The types of regions that cannot be drawn. Any other result, such as a choice, has no pixels.
_UNSUPPORTED_TYPES = ("keypoint", "bitmask", "vector", "videorectangle")
#: The polygon is within 0.04 pixels of an ellipse with a radius of 500.
_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 256, endpoint=False)
_RGBA_CHANNELS = 4


def _decode_brush(data: list[int], size: Size) -> np.ndarray:
    """Return the mask of a brush, which is an RGBA canvas in the format of @thi.ng/rle-pack."""
    bits = (np.unpackbits(np.array(data, np.uint8)) + ord("0")).tobytes()
    position = 0

    def read_bits(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise ValueError("the brush's run lengths are truncated")
        return int(bits[position - count : position], 2)

    value_count = read_bits(32)
    if value_count != size[0] * size[1] * _RGBA_CHANNELS:
        raise ValueError(f"the brush does not cover an image of {size[0]} x {size[1]}")
    value_width = read_bits(5) + 1
    length_widths = [read_bits(4) + 1 for _ in range(4)]
    values = np.zeros(value_count, np.uint8)
    start = 0
    while start < value_count:
        is_repeat = read_bits(1)
        length = read_bits(length_widths[read_bits(2)]) + 1
        chunk = [read_bits(value_width) for _ in range(1 if is_repeat else length)]
        values[start : start + length] = chunk
        start += length
    alpha = values.reshape(*size, _RGBA_CHANNELS)[..., -1]
    return alpha > alpha.max() // 2  # the edges of strokes are antialiased


def _parse_region(region_type: str, value: JSONObject, size: Size) -> Region:
    if region_type in ("brush", "magicwand"):
        return Region(size, runs=find_patch_runs(_decode_brush(value["rle"], size), 0, 0, size))
    pixels_per_percent = np.array(size[::-1]) / 100
    if region_type == "polygon":
        points = np.array(value["points"], np.float64)
        if points.shape[1:] != (2,) or len(points) < 3:
            raise ValueError("the polygon must have at least 3 points of (x, y)")
        return Region(size, [points * pixels_per_percent], even_odd=True)
    # The rotation is clockwise about (x, y): a rectangle's top left corner, an ellipse's centre.
    if region_type == "rectangle":
        offsets = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float64) * [
            value["width"],
            value["height"],
        ]
    else:
        circle = np.column_stack([np.cos(_ELLIPSE_ANGLES), np.sin(_ELLIPSE_ANGLES)])
        offsets = circle * [value["radiusX"], value["radiusY"]]
    angle = np.radians(value.get("rotation") or 0)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    origin = pixels_per_percent * [value["x"], value["y"]]
    points = origin + (offsets * pixels_per_percent) @ rotation
    return Region(size, [points.round(9)], even_odd=True)  # keeps right angles exact


def _parse_shape(results: list[JSONObject], image: object, size: Size) -> Shape | None:
    """Parse the `results` with one id. A separate <Labels> tag adds a second one to a region."""
    by_type = {result["type"].removesuffix("labels"): result for result in results}
    if unsupported := [name for name in _UNSUPPORTED_TYPES if name in by_type]:
        raise ValueError(f"the type is {unsupported[0]!r}; expected {', '.join(_REGION_TYPES)}")
    region_type = next((name for name in _REGION_TYPES if name in by_type), None)
    if region_type is None:
        return None
    result = by_type[region_type]
    height, width = result.get("original_height"), result.get("original_width")
    # Percentages also fit a resized copy of the image, but not a rotated one.
    if "rle" in result["value"] or (width, height) == size:
        _parsing.check_declared_size(image, size, height, width)
    names = {
        _parsing.parse_class_name(name)
        for entry in results
        if entry["type"].endswith("labels")
        for name in entry["value"].get(entry["type"]) or ()
    }
    if len(names) > 1:
        raise ValueError(f"there are the labels {sorted(names)}; expected one")
    region = _parse_region(region_type, result["value"], size)
    if region.is_empty:
        return None
    return Shape(names.pop() if names else "object", region.compute_bounds(), region)


def parse_shapes(annotation: JSONObject, image: object, size: Size) -> list[Shape]:
    regions = defaultdict(list)
    for index, result in enumerate(annotation["result"]):
        regions[result.get("id", index)].append(result)
    shapes = []
    for region_id, results in regions.items():
        with _parsing.wrap_object_errors(f"region {region_id!r} of {image}"):
            shapes.append(_parse_shape(results, image, size))
    return [shape for shape in shapes if shape is not None]
