"""Results of volumes in chunked stores, which are written by window to a store of that format."""

from pathlib import Path

import numpy as np

from sksegment._io.volumes.base import MAX_VOLUME_VALUES
from sksegment._io.volumes.chunked import ChunkedVolume, ResultContent
from sksegment._postprocessing.masks import MaskPostprocessor, MaskSinks
from sksegment._targets.schema import LabelSchema


def check_store_size(volume: ChunkedVolume, postprocessor: MaskPostprocessor) -> None:
    if postprocessor.min_size > 1 and np.prod(volume.size) > MAX_VOLUME_VALUES:
        raise ValueError(
            f"min_size={postprocessor.min_size} needs a whole mask in memory, but {volume.path} "
            f"has more than {MAX_VOLUME_VALUES:,} voxels. Set min_size=0."
        )


def open_store_sinks(volume: ChunkedVolume, paths: list[Path], schema: LabelSchema) -> MaskSinks:
    """Create the stores for the labels and, if there is a second path, the probabilities."""
    colors = {label: schema.get_color(label) for label in schema.labels}
    contents = (
        ResultContent(np.dtype(np.uint8), len(schema.labels))
        if schema.multilabel
        else ResultContent(np.min_scalar_type(schema.labels[-1]), colors=colors),
        ResultContent(np.dtype(np.float32), len(schema.labels)),
    )
    return MaskSinks(*map(volume.create_sink, paths, contents))
