"""``sksegment annotate``."""

import os
import sys
from argparse import Namespace
from importlib.util import find_spec

from sksegment._annotation.session import AnnotationSession
from sksegment._cli.console import make_printable
from sksegment._cli.paths import unwrap_single_path
from sksegment._utils.imports import make_missing_extra_error


def run_command(options: Namespace) -> int:
    if find_spec("napari") is None:
        packages = '"napari[pyside6]" magicgui transformers'
        raise make_missing_extra_error("sksegment annotate", "napari", packages)
    # Without a display, Qt aborts the process.
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        raise OSError("sksegment annotate opens a window, but DISPLAY is not set. Use a desktop.")
    session = AnnotationSession(
        unwrap_single_path(options.paths),
        options.output,
        task=options.task,
        parameters=dict(options.param),
    )

    import napari

    from sksegment._annotation.widget import AnnotationWidget

    viewer = napari.Viewer(title="sksegment")
    widget = AnnotationWidget(viewer, session)
    viewer.window.add_dock_widget(widget, name="Annotate")
    try:
        napari.run()
    finally:
        widget.stop_work()
        path = session.save_or_recover_labels() or session.layout.label_directory
        print(make_printable(f"The labels are in {path}."))
    return 0
