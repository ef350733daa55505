"""Use `sksegment annotate` with the mouse, in a real window: annotation_window.py DIRECTORY."""

import sys
import time
from pathlib import Path

import napari
import numpy as np
import tifffile
from npe2 import PluginManifest
from npe2.manifest.utils import import_python_name
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest
from test_annotation_session import FAST_PARAMETERS, ThresholdPromptSegmenter, write_images

import sksegment
from sksegment._cli import main

DIRECTORY = Path(sys.argv[1])
LABEL_DIRECTORY = DIRECTORY / "images_annotations" / "labels"
LEFT = Qt.MouseButton.LeftButton
NO_MODIFIER = Qt.KeyboardModifier.NoModifier


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        QTest.qWait(1)
        time.sleep(0.02)  # qWait holds the GIL


def use_window():
    viewer = napari.current_viewer()
    widget = viewer.window.dock_widgets["Annotate"]
    session = widget.session
    session.prompt_segmenter = ThresholdPromptSegmenter()
    canvas = viewer.window._qt_viewer.canvas
    QTest.qWait(200)

    def to_screen(x, y):
        transform = canvas.view.scene.node_transform(canvas.view.canvas.scene)
        return QPoint(*np.round(transform.map([x, y])[:2]).astype(int).tolist())

    def drag(*points, button=LEFT, modifier=NO_MODIFIER):
        QTest.mousePress(canvas.native, button, modifier, to_screen(*points[0]))
        for point in points[1:]:
            QTest.qWait(30)
            QTest.mouseMove(canvas.native, to_screen(*point))
        QTest.qWait(30)
        QTest.mouseRelease(canvas.native, button, modifier, to_screen(*points[-1]))
        wait_until(lambda: not widget.is_busy)

    def press(name):
        widget.buttons[name].click()
        wait_until(lambda: not widget.is_busy)
        return widget.status_label.text()

    def read_target(index):
        return tifffile.imread(LABEL_DIRECTORY / f"{index}.tif")

    drag((12, 10))
    drag((28, 24), (35, 30), (54, 44))
    np.testing.assert_array_equal(read_target(0), np.where(TRUTH > 0, TRUTH, -1))
    drag((45, 34), button=Qt.MouseButton.RightButton)
    assert read_target(0)[34, [35, 47]].tolist() == [2, -1]
    drag((12, 10), modifier=Qt.KeyboardModifier.ControlModifier)
    assert 1 not in read_target(0)
    press("Undo outline")
    assert "background" in press("Train")

    press("Paint background")
    drag((6, 40), (10, 40), (14, 40))
    wait_until(lambda: read_target(0)[40, 10] == 0)
    press("Next")
    press("Outline every object")
    widget.complete_box.click()
    wait_until(lambda: not widget.is_busy)
    np.testing.assert_array_equal(read_target(1), TRUTH)

    widget.buttons["Train"].click()
    assert press("Cancel") == "Cancelled."
    assert press("Train").endswith("model-1.safetensors"), widget.status_label.text()
    assert viewer.layers["prediction"].visible
    assert press("Accept prediction") == ""
    assert press("Measure all images").endswith("measurements-1.csv"), widget.status_label.text()

    press("Next")
    viewer.layers["labels"].paint((10, 12), 5)
    viewer.close()
    assert read_target(2)[10, 12] == 5


manifest = PluginManifest.from_file(Path(sksegment.__file__).parent / "_annotation/napari.yaml")
assert import_python_name(manifest.contributions.commands[0].python_name)
TRUTH = write_images(DIRECTORY / "images")
napari.run = use_window
parameters = [f"--param={name}={value}" for name, value in FAST_PARAMETERS.items()]
sys.exit(main(["--traceback", "annotate", str(DIRECTORY / "images"), *parameters]))
