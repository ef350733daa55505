"""Result files of semantic segmentation in 3-D, in the format and on the grid of each input."""

from functools import partial
from pathlib import Path

import numpy as np

from sksegment._io.sequence import LazySequence
from sksegment._io.volumes.base import VolumeFile
from sksegment._io.volumes.chunked import ChunkedVolume
from sksegment._io.volumes.itk_files import NrrdFile
from sksegment._io.volumes.segments import Segment
from sksegment._io.volumes.slices import SliceDirectory
from sksegment._output.masks import BufferedSink, MaskFormat
from sksegment._output.stores import check_store_size, open_store_sinks
from sksegment._output.volume_files import (
    get_label_path,
    get_template,
    list_volume_outputs,
    write_spacing_file,
    write_volume,
)
from sksegment._postprocessing.masks import MaskSinks
from sksegment._targets.class_layers import fill_channel_colors
from sksegment._targets.mask_writer import choose_mask_suffix, write_mask
from sksegment._targets.schema import LabelSchema
from sksegment._targets.segment_labels import list_segments
from sksegment._utils.paths import atomic_path


class VolumeFormat(MaskFormat):
    """An input's outputs are its mask, its spacing file if it has one, and its probabilities.

    The mask of a directory of slices has one file for each slice, unless it is multilabel.
    """

    def list_outputs(self, images: LazySequence, index: int, name: Path) -> list[Path]:
        volume = images.items[index]
        if isinstance(store := get_template(volume), ChunkedVolume):
            check_store_size(store, self.postprocessor)
        schema = self.postprocessor.schema
        slice_suffix = choose_mask_suffix(schema.labels)
        return list_volume_outputs(
            volume, name, slice_suffix, proba=self.proba, multilabel=schema.multilabel
        )

    def get_mask_path(self, images: LazySequence, index: int, paths: list[Path]) -> Path:
        if self.postprocessor.schema.multilabel:
            return paths[0]
        return get_label_path(images.items[index], paths)

    def open_sinks(self, images: LazySequence, index: int, paths: list[Path]) -> MaskSinks:
        template = get_template(images.items[index])
        if isinstance(template, ChunkedVolume):
            return open_store_sinks(template, paths, self.postprocessor.schema)
        mask_sink = BufferedSink(template.size, partial(self._write_labels, template, paths))
        if not self.proba:
            return MaskSinks(mask_sink)
        write_probabilities = partial(write_volume, template, paths[-1])
        return MaskSinks(mask_sink, BufferedSink(template.size, write_probabilities))

    def _write_labels(self, template: VolumeFile, paths: list[Path], labels: np.ndarray) -> None:
        schema = self.postprocessor.schema
        dtype = np.min_scalar_type(schema.labels[-1])
        if schema.multilabel:
            _write_channels(template, paths[0], labels, schema)
        elif isinstance(template, SliceDirectory):
            for path, mask in zip(paths, labels):
                write_mask(path, mask, colors=schema)
        elif isinstance(template, NrrdFile) and schema.names:
            with atomic_path(paths[0]) as temporary_path:
                values = labels.astype(dtype, copy=False)
                template.write_segmentation(temporary_path, values, list_segments(schema))
        else:
            write_volume(template, paths[0], labels.astype(dtype, copy=False))
        write_spacing_file(template, paths)


def _write_channels(
    template: VolumeFile, path: Path, channels: np.ndarray, schema: LabelSchema
) -> None:
    """Write a multilabel mask with one band for each class. In NRRD, each is a named layer."""
    values = channels.view(np.uint8)
    segments = []
    if isinstance(template, NrrdFile):
        colors = fill_channel_colors(schema).colors
        segments = [
            Segment(schema.get_name(layer), colors[layer], layer + 1, layer)
            for layer in schema.labels
        ]
        values = values * np.arange(1, len(segments) + 1, dtype=np.min_scalar_type(len(segments)))
    if len(schema.labels) == 1:
        values = values[..., 0]
    if isinstance(template, NrrdFile):
        with atomic_path(path) as temporary_path:
            template.write_segmentation(temporary_path, values, segments)
    else:
        write_volume(template, path, values)
