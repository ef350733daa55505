"""The segments that 3D Slicer declares in the key-value pairs of a .seg.nrrd file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

_SEGMENT_KEY = re.compile(r"Segment(\d+)_(?:ID|Name)")


@dataclass(frozen=True)
class Segment:
    name: str
    #: The (red, green, blue) color, from 0 to 255.
    color: tuple[int, ...] | None
    #: The stored value of its voxels. It is None in files from before Slicer 4.11, in which each
    #: segment is all nonzero voxels of its own layer.
    value: int | None
    #: The band that stores it. Only segments in different layers can overlap.
    layer: int = 0

    def compute_mask(self, layers: np.ndarray) -> np.ndarray:
        """Return the boolean mask of this segment in the (*size, layers) values of its file."""
        values = layers[..., self.layer]
        return values != 0 if self.value is None else values == self.value


def parse_segments(fields: Mapping[str, str], layer_count: int) -> tuple[Segment, ...]:
    """Return the segments that the key-value pairs `fields` declare, in their order."""
    indices = {int(match[1]) for key in fields if (match := _SEGMENT_KEY.fullmatch(key))}
    segments = []
    for index in sorted(indices):
        prefix = f"Segment{index}_"
        name = fields.get(f"{prefix}Name") or fields.get(f"{prefix}ID") or f"Segment_{index + 1}"
        value = fields.get(f"{prefix}LabelValue")
        layer = int(fields.get(f"{prefix}Layer", index if value is None else 0))
        if not 0 <= layer < layer_count:
            raise ValueError(
                f"the segment {name!r} is in layer {layer}, but the file has {layer_count} "
                "layer(s). Save the segmentation again."
            )
        components = np.array(fields.get(f"{prefix}Color", "").split(), float).clip(0, 1)
        color = tuple(round(255 * part) for part in components.tolist())
        segments.append(
            Segment(name, color[:3] or None, None if value is None else int(value), layer)
        )
    return tuple(segments)


def format_segments(segments: Sequence[Segment], size: Sequence[int]) -> dict[str, str]:
    """Return the key-value pairs for `segments` in a volume of `size`, in (x, y, z) order."""
    fields = {
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    for index, segment in enumerate(segments):
        entries = {
            "ID": f"Segment_{segment.value}",
            "Name": segment.name,
            "LabelValue": str(segment.value),
            "Layer": str(segment.layer),
            "Extent": " ".join(f"0 {length - 1}" for length in size),
        }
        if segment.color is not None:
            entries["Color"] = " ".join(f"{part / 255:.6g}" for part in segment.color)
        fields |= {f"Segment{index}_{key}": text for key, text in entries.items()}
    return fields
