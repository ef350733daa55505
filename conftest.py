"""pytest configuration for the tests and the doctests."""

import os

import matplotlib
import matplotlib.pyplot as plt
import pytest

matplotlib.use("Agg")

#: --doctest-modules would import these, and with them Qt.
collect_ignore = [
    "sksegment/_annotation/layers.py",
    "sksegment/_annotation/widget.py",
    "tests/annotation_window.py",
]


def pytest_configure(config):
    """Limit each xdist worker to one thread, so that workers do not oversubscribe the cores.

    BLAS reads OMP_NUM_THREADS when NumPy is imported, which a plugin can do before this file is
    loaded. The controller therefore sets the variable, and the workers inherit it. Otherwise a
    worker and its subprocesses differ in thread count, and so in floating-point rounding.
    """
    if config.getoption("tx", None):  # xdist expands -n to this list of workers
        os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")
