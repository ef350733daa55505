"""Result files of anomaly segmentation: masks, anomaly maps and a table of image scores."""

from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from sksegment._inference.tiling import Tile
from sksegment._io.sequence import LazySequence
from sksegment._io.sinks import close_or_discard
from sksegment._io.tiff_sink import open_probability_sink
from sksegment._output.formats import (
    Destination,
    ImageResult,
    encode_columns,
    get_stack_name,
    replace_suffix,
)
from sksegment._output.masks import MaskFormat

if TYPE_CHECKING:
    from sksegment._data.view import TransformedView

_TABLE_NAME = "anomalies.csv"
_MAP_TAG = "_anomaly_map"


class AnomalyFormat(MaskFormat):
    """An input's outputs are its mask and then, with `proba`, its anomaly map."""

    table_names = (_TABLE_NAME,)

    def list_outputs(self, images: LazySequence, index: int, name: Path) -> list[Path]:
        mask_path = super().list_outputs(images, index, name)[0]
        return [mask_path, replace_suffix(name, f"{_MAP_TAG}.tif")][: 1 + self.proba]

    def list_frame_outputs(self, name: Path) -> list[Path]:
        return [get_stack_name(name, tag) for tag in ("", _MAP_TAG)[: 1 + self.proba]]

    def write_results(
        self, view: "TransformedView", destinations: Sequence[Destination]
    ) -> Generator[ImageResult]:
        for index, anomaly_map in enumerate(self._iter_maps(view)):
            result = self._make_result(anomaly_map, destinations[index].name)
            paths = destinations[index].paths
            image = view.source.open_source(index)
            for position, values in enumerate(result.arrays):
                if position == 0:
                    sink = self.open_mask_sink(image, paths[0])
                else:
                    sink = open_probability_sink(paths[1], image, labels=[1])
                with close_or_discard(sink):
                    sink.write(Tile.from_size(image.size).core, values)
            yield result

    def iter_frame_results(self, view: "TransformedView", name: str) -> Generator[ImageResult]:
        for anomaly_map in self._iter_maps(view):
            yield self._make_result(anomaly_map, name)

    def _iter_maps(self, view: "TransformedView") -> Iterator[np.ndarray]:
        for _, results in self.predictor.iter_results(view):
            yield from results.compute_maps()

    def _make_result(self, anomaly_map: np.ndarray, name: str) -> ImageResult:
        mask = self.postprocessor.apply_threshold(anomaly_map)
        row: dict[str, ArrayLike] = {
            "image": [name],
            "anomaly_score": [anomaly_map.max()],
            "flagged": [mask.any()],
            "anomalous_pixels": [np.count_nonzero(mask)],
        }
        arrays = (mask, anomaly_map[..., None])[: 1 + self.proba]
        return ImageResult(anomaly_map, {_TABLE_NAME: encode_columns(row)}, arrays)
