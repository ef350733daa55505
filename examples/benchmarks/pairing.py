"""The time of pairing 10,000 and 100,000 paths with each strategy. No file is read."""

from functools import partial
from pathlib import Path

from measuring import time_call
from results import record_result

from sksegment.datasets._pairing import pair_samples

LAYOUTS = {
    "name": ("images/a{}.png", "masks/a{}_mask.png", "auto"),
    "index": ("images/t{}.png", "masks/man_seg{}.png", "auto"),
    "directory": ("case{}/imaging.png", "case{}/segmentation.png", "auto"),
    "expression": ("images/id{}_a.png", "masks/id{}_b.png", r"id(\d+)"),
    "function": ("images/{}-a.png", "masks/{}-b.png", lambda path: path.name.split("-")[0]),
}


def time_pairing(file_count: int, layout: str) -> float:
    *templates, pair_by = LAYOUTS[layout]
    images, masks = (
        [Path("/data", template.format(index)) for index in range(file_count // 2)]
        for template in templates
    )
    return time_call(partial(pair_samples, images, masks, "mask", pair_by=pair_by))[1]


def benchmark_strategies() -> None:
    figures = {
        f"s for {file_count:,} files": max(time_pairing(file_count, layout) for layout in LAYOUTS)
        for file_count in (10_000, 100_000)
    }
    record_result("Pairing, the slowest of five layouts", figures)
