"""Result files of instances in 3-D: a label volume for each input, and a table of all objects."""

import math
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sksegment._io.sequence import LazySequence
from sksegment._io.sinks import close_or_discard
from sksegment._io.volumes.base import VolumeFile
from sksegment._io.volumes.chunked import ChunkedVolume, ResultContent
from sksegment._io.volumes.slices import SliceDirectory
from sksegment._output.formats import Destination, ImageResult, ResultFormat, encode_columns
from sksegment._output.volume_files import (
    get_label_path,
    get_template,
    list_volume_outputs,
    write_spacing_file,
    write_volume,
)
from sksegment._postprocessing.measurements import measure_objects
from sksegment._targets.image_instances import ImageInstances
from sksegment._targets.mask_writer import write_mask

if TYPE_CHECKING:
    from sksegment._data.view import TransformedView

#: File names are chosen before prediction. PNG slices hold 65,535 objects, and a larger volume
#: than this could have more, with one for every 4 x 4 x 4 voxels.
_MAX_PNG_VOXELS = 65_535 * 4**3


class VolumeInstanceFormat(ResultFormat):
    """COCO has no volumes, so the only table is the CSV file."""

    table_names = ("objects.csv",)

    def list_outputs(self, images: LazySequence, index: int, name: Path) -> list[Path]:
        volume = images.items[index]
        slice_suffix = ".tif" if math.prod(volume.size) > _MAX_PNG_VOXELS else ".png"
        return list_volume_outputs(volume, name, slice_suffix, proba=False)

    def write_results(
        self, view: "TransformedView", destinations: Sequence[Destination]
    ) -> Generator[ImageResult]:
        for group, results in self.predictor.iter_results(view):
            for index, objects in zip(group.indices, results):
                destination = destinations[index]
                _write_labels(get_template(view.source.items[index]), destination.paths, objects)
                table = measure_objects(objects, view.source.open_source(index), destination.name)
                prediction = {"instances": objects.image, "labels": objects.labels}
                yield ImageResult(prediction, {"objects.csv": encode_columns(table)})

    def list_returned_paths(self, images: LazySequence, outputs: list[list[Path]]) -> list[Path]:
        return [get_label_path(item, paths) for item, paths in zip(images.items, outputs) if paths]


def _write_labels(template: VolumeFile, paths: list[Path], objects: ImageInstances) -> None:
    # 8 bits would overflow once a user adds objects in an editor.
    dtype = np.promote_types(np.min_scalar_type(objects.count), np.uint16)
    labels = objects.image.clip(0).astype(dtype)
    if isinstance(template, ChunkedVolume):
        sink = template.create_sink(paths[0], ResultContent(dtype, colors={0: (0, 0, 0)}))
        with close_or_discard(sink):
            sink.write(tuple(slice(0, length) for length in labels.shape), labels)
    elif isinstance(template, SliceDirectory):
        for path, label_image in zip(paths, labels):
            write_mask(path, label_image)
    else:
        write_volume(template, paths[0], labels)
        write_spacing_file(template, paths)
