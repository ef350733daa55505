"""Plots of the training history, after or during `fit`."""

import sys
import time
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from sksegment._utils.params import fill_docstring
from sksegment._utils.pipelines import split_pipeline
from sksegment.plot._style import DOCS, prepare_axes

_FIGURE_SIZE = (6, 3.5)
# More markers than this occlude the line.
_MAX_MARKERS = 40
# Minimum ratio of the redraw interval to the redraw duration, which bounds the overhead on `fit`.
_REDRAW_INTERVAL_RATIO = 10


def _draw_curve(ax: Axes, history: pd.DataFrame, column: str, label: str, color: str) -> None:
    marker = "." if len(history) <= _MAX_MARKERS else ""
    ax.plot(history["epoch"], history[column], color=color, marker=marker, label=label)
    ax.set_ylabel(label, color=color)


def _draw_history(history: pd.DataFrame, loss_ax: Axes, score_ax: Axes | None) -> None:
    _draw_curve(loss_ax, history, "loss", "Training loss", "C0")
    if score_ax is not None and "val_score" in history:
        _draw_curve(score_ax, history, "val_score", "Validation score", "C1")
    loss_ax.set_xlabel("Epoch")
    loss_ax.xaxis.set_major_locator(MaxNLocator(integer=True))


@fill_docstring(DOCS)
def plot_history(model: Any, *, ax: Axes | None = None) -> Axes:
    """Draw the loss of each epoch and, on a secondary axis, any validation score.

    Parameters
    ----------
    model : estimator, Pipeline or DataFrame
        A fitted model, or its ``history_``.
    {ax}

    Examples
    --------
    >>> import pandas as pd
    >>> from sksegment.plot import plot_history
    >>> plot_history(pd.DataFrame({"epoch": [1, 2], "loss": [0.9, 0.4]})).get_ylabel()
    'Training loss'
    """
    _, model = split_pipeline(model)
    history = getattr(model, "history_", model)
    if not isinstance(history, pd.DataFrame):
        raise ValueError(f"model must be a fitted estimator or its history_; got {model!r}.")
    (panel,) = prepare_axes(ax, 1, _FIGURE_SIZE)
    _draw_history(history, panel, panel.twinx() if "val_score" in history else None)
    return panel


class LivePlot:
    """A callback that draws the loss and validation score during `fit`, in a notebook or a window.

    Parameters
    ----------
    ax : matplotlib Axes, default=None
        The axes to draw on. By default, a new figure is created.

    Examples
    --------
    >>> from sksegment import CNNDigitClassifier
    >>> from sksegment.datasets import make_shapes
    >>> from sksegment.plot import LivePlot
    >>> live = LivePlot()
    >>> model = CNNDigitClassifier(max_epochs=3, callbacks=[live])
    >>> _ = model.fit(*make_shapes(20, size=16, target="labels"))
    >>> len(live.ax.lines[0].get_xdata())
    3
    """

    def __init__(self, ax: Axes | None = None) -> None:
        self.ax = ax
        self._score_ax: Axes | None = None
        self._display_handle: Any = None
        self._next_redraw_time = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A clone or an unpickled copy creates its own figure.

    def __repr__(self) -> str:
        return "LivePlot()"

    def __call__(self, estimator: Any) -> None:
        (panel,) = prepare_axes(self.ax, 1, _FIGURE_SIZE)
        self.ax = panel
        if self._score_ax is None and "val_score" in estimator.history_:
            self._score_ax = panel.twinx()
        for ax in filter(None, (panel, self._score_ax)):
            for line in list(ax.lines):
                line.remove()
            ax.relim()
        _draw_history(estimator.history_, panel, self._score_ax)
        start = time.monotonic()
        if start >= self._next_redraw_time:
            self._redraw_figure(panel.figure)
            self._next_redraw_time = start + _REDRAW_INTERVAL_RATIO * (time.monotonic() - start)

    def finish(self, estimator: Any) -> None:
        """Draw the final epochs. `fit` calls this when it ends.

        Parameters
        ----------
        estimator : estimator
            The model that was fitted.
        """
        self._next_redraw_time = 0.0
        self(estimator)
        self._display_handle = None

    def _redraw_figure(self, figure: Any) -> None:
        canvas = figure.canvas
        if "inline" in plt.get_backend():
            if self._display_handle is None:
                self._display_handle = sys.modules["IPython.display"].display(
                    figure, display_id=True
                )
                plt.close(figure)  # Otherwise the notebook shows it again after the cell.
            else:
                self._display_handle.update(figure)
        elif canvas.required_interactive_framework or "ipympl" in type(canvas).__module__:
            figure.show()
            canvas.draw()
            canvas.flush_events()
