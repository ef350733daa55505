"""The time from the start of a process to its first prediction, against Ultralytics (AGPL)."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from data import get_data_path, load_camvid_arrays
from measuring import time_alternately
from results import record_result

from sksegment import UNetSegmenter, export_onnx, save_model

#: Each program predicts the image file `sys.argv[1]`.
PROGRAMS = {
    "``runtime.load_model``": """
from sksegment.runtime import load_model
(mask,) = load_model("model.onnx", device="cpu").predict([sys.argv[1]])
assert mask.shape == (360, 480)
""",
    "``load_model``": """
from sksegment import load_model
(mask,) = load_model("model.safetensors").predict([sys.argv[1]])
assert mask.shape == (360, 480)
""",
}
PEER_PROGRAM = """
from ultralytics import YOLO
(result,) = YOLO("yolo11n-seg.onnx", task="segment").predict(sys.argv[1], device="cpu")
assert result.orig_shape == (360, 480)
"""
# The weights are random, and the input is CamVid's size padded to the stride of 32.
PEER_EXPORT = """
from ultralytics import YOLO, settings
settings.update(sync=False)
YOLO("yolo11n-seg.yaml").export(format="onnx", imgsz=(384, 480), simplify=False, device="cpu")
"""
PEER_ENVIRONMENT = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}


def run_python(arguments: list[str], directory: str) -> None:
    environment = os.environ | PEER_ENVIRONMENT | {"YOLO_CONFIG_DIR": directory}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start would compile its modules
    command = [sys.executable, *arguments]
    subprocess.run(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL, check=True)


def benchmark_start() -> None:
    """Time one CamVid frame on the CPU with the default U-Net, whose weights do not matter."""
    image = str(min(get_data_path("camvid/test").resolve().iterdir()))
    with tempfile.TemporaryDirectory() as directory:
        model = UNetSegmenter(pretrained=False, max_epochs=1, device="cpu", random_state=0)
        model.fit(*load_camvid_arrays("train", 4))
        save_model(model, Path(directory, "model.safetensors"))
        export_onnx(model, Path(directory, "model.onnx"))
        run_python(["-c", PEER_EXPORT], directory)
        calls = (
            partial(run_python, ["-c", f"import sys{code}", image], directory)
            for code in (PEER_PROGRAM, *PROGRAMS.values())
        )
        peer_seconds, *durations = time_alternately(*calls, repeat_count=3)
    for name, seconds in zip(PROGRAMS, durations):
        case = f"A new process to its first mask, {name}"
        record_result(case, {"s": seconds}, "Ultralytics ONNX", {"s": peer_seconds})
