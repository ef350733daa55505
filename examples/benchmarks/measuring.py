"""Timing and memory measurement shared by the benchmarks."""

import os
import platform
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from sksegment._devices.config import DeviceConfig

DEVICE_CONFIG = DeviceConfig.from_params("auto", "auto")


def scale_time(seconds: float) -> float:
    """Return a time budget, multiplied by the ``--time-scale`` of run.py."""
    return seconds * float(os.environ.get("SKSEGMENT_TIME_SCALE", 1))


def describe_hardware() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    match = re.search(r"cpu family\s*: (\d+).*?model name\s*: ([^\n]*)", text, re.S)
    cpu = f"{match[2]} (family {match[1]})" if match else platform.processor()
    gpu = f", {torch.cuda.get_device_name()}" if DEVICE_CONFIG.device.type == "cuda" else ""
    precision = str(DEVICE_CONFIG.dtype).removeprefix("torch.")
    version = torch.__version__.split("+")[0]
    return f"{cpu}, {torch.get_num_threads()} thread(s){gpu}, {precision}, torch {version}"


def get_peak_gigabytes() -> float:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def time_call[Result](function: Callable[..., Result], *arguments: object) -> tuple[Result, float]:
    start = time.perf_counter()
    result = function(*arguments)
    if DEVICE_CONFIG.device.type != "cpu":
        torch.accelerator.synchronize()
    return result, time.perf_counter() - start


def time_alternately(*functions: Callable[[], object], repeat_count: int = 5) -> list[float]:
    """Return the median seconds of each function, over alternating calls after a warm-up."""
    rounds = [[time_call(function)[1] for function in functions] for _ in range(1 + repeat_count)]
    return [statistics.median(column) for column in zip(*rounds[1:])]
