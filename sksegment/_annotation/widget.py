"""The dock widget, which runs the methods of an `AnnotationSession` on a worker thread."""

import os
import sys
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from magicgui.widgets import Table
from qtpy import QtWidgets
from qtpy.QtCore import Qt, QTimer

from sksegment._annotation.layers import Gesture, SampleLayers
from sksegment._annotation.session import DEFAULT_MAX_TIME, AnnotationSession, Sample
from sksegment._output.errors import USER_ERRORS

_POLL_INTERVAL_MS = 30
#: napari has no event for the undo of a stroke, so the labels are compared with the saved ones.
_AUTOSAVE_INTERVAL_MS = 1000
#: The table widget creates an object for each cell. The CSV file has all rows.
_MAX_DISPLAYED_ROWS = 500
_MAX_TRAINING_SECONDS = 24 * 3600
_GESTURE_HELP = (
    "Click an object or drag a box. Shift-click adds to it, and right-click excludes from it. "
    "Ctrl-click removes an object."
)


def _preload_triton() -> None:
    """Bind triton, which torch imports later, to its own copy of LLVM.

    Mesa's OpenGL driver exports the symbols of another LLVM, with which that import segfaults.
    """
    if not hasattr(os, "RTLD_DEEPBIND") or find_spec("triton") is None:
        return
    flags = sys.getdlopenflags()
    sys.setdlopenflags(flags | os.RTLD_DEEPBIND)
    try:
        import_module("triton")
    finally:
        sys.setdlopenflags(flags)


@dataclass(frozen=True)
class _Job:
    future: Future[Any]
    #: Runs on the interface's thread with the result, and may return a status message.
    finish: Callable[[Any], str | None] | None
    is_gesture: bool


class AnnotationWidget(QtWidgets.QWidget):
    """Outline objects, paint strokes, train a model and measure its predictions."""

    def __init__(self, napari_viewer: Any, session: AnnotationSession | None = None) -> None:
        super().__init__()
        _preload_triton()
        self._viewer = napari_viewer
        self._layers = SampleLayers(napari_viewer, self._handle_gesture)
        self._executor = ThreadPoolExecutor(1)
        self._jobs: deque[_Job] = deque()
        self._save_executor = ThreadPoolExecutor(1)
        self._save_future: Future[None] | None = None
        self._cancel_event = threading.Event()
        self._progress: float | None = None
        self.buttons: dict[str, Any] = {}
        self._create_controls()
        if session is not None:
            self._start_session(session)
        self._update_controls()
        for interval, callback in [
            (_POLL_INTERVAL_MS, self._poll_jobs),
            (_AUTOSAVE_INTERVAL_MS, self._autosave_labels),
        ]:
            timer = QTimer(self)
            timer.timeout.connect(callback)
            timer.start(interval)
        self.destroyed.connect(self._cancel_event.set)

    #: It is unset until images are opened.
    session: AnnotationSession

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    @property
    def _has_session(self) -> bool:
        return "session" in vars(self)

    def _create_controls(self) -> None:
        layout = QtWidgets.QVBoxLayout(self)
        self._session_controls: list[Any] = []

        def add_row(*controls: Any, needs_session: bool = True) -> None:
            row = QtWidgets.QHBoxLayout()
            layout.addLayout(row)
            for control in controls:
                row.addWidget(control)
            if needs_session:
                self._session_controls.extend(controls)

        def create_button(text: str, callback: Callable[[], object]) -> Any:
            button = self.buttons[text] = QtWidgets.QPushButton(text)
            button.clicked.connect(lambda: callback())
            return button

        def create_action(text: str, method: Callable[[AnnotationSession], object]) -> Any:
            return create_button(text, lambda: self._submit(text, partial(method, self.session)))

        self._task_box = QtWidgets.QComboBox()
        self._task_box.addItem("Objects", "instances")
        self._task_box.addItem("Classes", "masks")
        self._image_box = QtWidgets.QComboBox()
        self._image_box.setSizeAdjustPolicy(
            QtWidgets.QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon
        )
        self._image_box.activated.connect(self._open_image)
        self.complete_box = QtWidgets.QCheckBox("Image is complete: the rest is background")
        self.complete_box.clicked.connect(self._set_complete)
        self._time_box = QtWidgets.QSpinBox(prefix="at most ", suffix=" s")
        self._time_box.setRange(1, _MAX_TRAINING_SECONDS)
        self._time_box.setValue(DEFAULT_MAX_TIME)
        self._progress_bar = QtWidgets.QProgressBar()
        self.status_label = QtWidgets.QLabel(wordWrap=True)
        self.status_label.setTextFormat(Qt.TextFormat.PlainText)
        self.status_label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self._source_label = QtWidgets.QLabel(wordWrap=True)

        open_button = create_button("Open images", self._choose_directory)
        add_row(self._task_box, open_button, needs_session=False)
        add_row(self._image_box)
        add_row(
            create_button("Previous", lambda: self._open_image(self.session.sample.index - 1)),
            create_button("Next", lambda: self._open_image(self.session.sample.index + 1)),
        )
        add_row(
            create_button("Outline", partial(self._select_tool, "prompts")),
            create_button("Paint label", partial(self._select_tool, "labels")),
            create_button("Paint background", partial(self._select_tool, "background")),
        )
        add_row(QtWidgets.QLabel(_GESTURE_HELP, wordWrap=True), needs_session=False)
        add_row(
            create_action(
                "Outline every object",
                lambda session: session.outline_all_objects(self._report_progress),
            ),
            create_action("Undo outline", AnnotationSession.undo_edit),
        )
        add_row(self.complete_box)
        add_row(self._source_label, needs_session=False)
        add_row(create_button("Train", self._train_model), self._time_box)
        add_row(
            create_action("Predict", AnnotationSession.predict_labels),
            create_action("Accept prediction", AnnotationSession.accept_prediction),
        )
        add_row(create_button("Measure all images", self._measure_images))
        cancel_button = create_button("Cancel", self._cancel_jobs)
        add_row(self._progress_bar, cancel_button, needs_session=False)
        add_row(self.status_label, needs_session=False)
        layout.addStretch()

    def _update_controls(self) -> None:
        for control in self._session_controls:
            control.setEnabled(self._has_session and not self.is_busy)
        self.buttons["Open images"].setEnabled(not self.is_busy)
        self.buttons["Cancel"].setEnabled(self.is_busy)
        if not self._has_session or self.is_busy:
            return
        annotation = self.session.annotation
        self._layers.show_sample(self.session.sample)
        self._image_box.setCurrentIndex(self.session.sample.index)
        self.complete_box.setChecked(annotation.is_complete)
        names = ", ".join(sorted(annotation.model_names))
        self._source_label.setText(f"Model-labelled by {names}" if names else "")
        self.buttons["Outline every object"].setEnabled(self.session.task == "instances")

    def _choose_directory(self) -> None:
        if directory := QtWidgets.QFileDialog.getExistingDirectory(self, "Directory of images"):
            task = self._task_box.currentData()
            create_session = partial(AnnotationSession, directory, task=task)
            self._submit("Open images", create_session, self._start_session)

    def _start_session(self, session: AnnotationSession) -> str:
        if self._has_session:
            self.session.save_labels()
            if session.sample.file.path == self.session.sample.file.path:
                session.sample = session.read_sample(0)  # it may predate that save
        self.session = session
        self._image_box.clear()
        self._image_box.addItems(session.layout.names)
        self._task_box.setCurrentIndex(self._task_box.findData(session.task))
        message = f"Labels are saved as you work, in {session.layout.label_directory}"
        self.status_label.setText(message)
        return message

    def _open_image(self, index: int) -> None:
        def select_sample(sample: Sample) -> None:
            # The layers change in the same event, so that no stroke follows the last save.
            self.session.select_sample(sample)
            self._layers.show_sample(self.session.sample)

        index %= len(self.session.layout.names)
        self._submit("Open image", partial(self.session.read_sample, index), select_sample)

    def _select_tool(self, name: str) -> None:
        self._layers.show_sample(self.session.sample)
        is_new_object = name == "labels" and self.session.task == "instances"
        label = int(self.session.annotation.labels.max()) + 1 if is_new_object else None
        self._layers.select_tool(name, label)

    def _set_complete(self) -> None:
        self._submit("Save", partial(self.session.set_complete, self.complete_box.isChecked()))

    def _handle_gesture(self, gesture: Gesture) -> None:
        if not all(job.is_gesture for job in self._jobs):
            return
        session = self.session
        work: Callable[[], None]
        if gesture.modifiers & {"Control", "Meta"}:
            work = partial(session.remove_object, gesture.point)
        elif gesture.is_right_button or "Shift" in gesture.modifiers:
            is_inside = not gesture.is_right_button
            work = partial(session.refine_object, gesture.point, is_inside=is_inside)
        else:
            point = None if gesture.box else gesture.point
            label = self._layers.get_selected_label()
            work = partial(session.outline_object, point, gesture.box, label)
        self._submit("Outline", work, is_gesture=True)

    def _train_model(self) -> None:
        max_time = self._time_box.value()

        def train_and_predict() -> Path:
            path = self.session.train_model(max_time, self._report_progress)
            self.session.predict_labels()
            return path

        self._submit("Train", train_and_predict, lambda path: f"Saved {path}")

    def _measure_images(self) -> None:
        def show_table(result: tuple[Any, Path]) -> str:
            table, path = result
            widget = Table(table.head(_MAX_DISPLAYED_ROWS).round(2))
            widget.read_only = True
            self._viewer.window.add_dock_widget(widget, name=path.name, area="bottom")
            return f"Saved {len(table):,} rows in {path}"

        work = partial(self.session.measure_images, self._report_progress)
        self._submit("Measure", work, show_table)

    def _submit(
        self,
        description: str,
        work: Callable[[], object],
        finish: Callable[[Any], str | None] | None = None,
        is_gesture: bool = False,
    ) -> None:
        self._cancel_event.clear()
        self._progress = None
        self._jobs.append(_Job(self._executor.submit(work), finish, is_gesture))
        self.status_label.setText(f"{description}...")
        self._update_controls()

    def _report_progress(self, fraction: float) -> None:
        """This runs on the worker thread, so it must not call Qt."""
        if self._cancel_event.is_set():
            raise CancelledError
        self._progress = fraction

    def _cancel_jobs(self) -> None:
        self._cancel_event.set()
        for job in self._jobs:
            job.future.cancel()

    def _poll_jobs(self) -> None:
        if not self._jobs:
            return
        if not self._jobs[0].future.done():
            # A maximum of 0 shows a busy indicator.
            self._progress_bar.setMaximum(0 if self._progress is None else 100)
            self._progress_bar.setValue(round(100 * (self._progress or 0)))
            return
        job = self._jobs.popleft()
        try:
            result = job.future.result()
            self.status_label.setText((job.finish(result) if job.finish else None) or "")
        except CancelledError:
            self.status_label.setText("Cancelled.")
        except Exception as error:
            self._show_error(error)
        self._progress_bar.setMaximum(100)
        self._progress_bar.reset()
        self._update_controls()

    def _show_error(self, error: BaseException) -> None:
        if not isinstance(error, USER_ERRORS):
            traceback.print_exception(error)
        self.status_label.setText(f"Error: {error}")

    def _autosave_labels(self) -> None:
        if not self._has_session:
            return
        if self._save_future is not None:
            if not self._save_future.done():
                return
            if error := self._save_future.exception():
                self.status_label.setText(f"Error: the labels are not saved. {error}")
        self._save_future = self._save_executor.submit(self.session.save_labels)

    def hideEvent(self, event: object) -> None:
        """Qt sends this when the dock or the window closes."""
        if self._has_session and (path := self.session.save_or_recover_labels()):
            message = f"Could not write {self.session.sample.file.path}. The labels are in {path}."
            warnings.warn(message, stacklevel=1)
            QtWidgets.QMessageBox.warning(None, "sksegment", message)
        super().hideEvent(event)

    def stop_work(self) -> None:
        """Cancel the jobs, and wait for the running one."""
        self._cancel_event.set()
        self._executor.shutdown(cancel_futures=True)
