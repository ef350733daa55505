"""Imports of packages that are slow to import, or that an installation may lack."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

#: The dependencies that runtime/pyproject.toml omits, by their import names.
_TRAINING_PACKAGES = {"huggingface_hub", "safetensors", "sklearn", "timm", "torch", "torchvision"}


@contextmanager
def explain_missing_packages(feature: str) -> Iterator[None]:
    """Name the install command if `feature` imports a package that only the full install has."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _TRAINING_PACKAGES:
            raise
        raise ModuleNotFoundError(
            f"{feature} needs the full install, because {error.name} is missing. In a checkout of "
            "sksegment, run `pip install .`, or run `pip install git+URL`. This install loads only "
            "ONNX files, through sksegment.runtime.load_model or `sksegment predict`.",
            name=error.name,
        ) from None


def make_missing_extra_error(feature: str, extra: str, packages: str) -> ImportError:
    """Name the `packages` of `extra`, which pip installs without a checkout of sksegment."""
    return ImportError(f'{feature} needs the extra "{extra}". Run: pip install {packages}')


@contextmanager
def explain_missing_extra(feature: str, extra: str, packages: str) -> Iterator[None]:
    """Replace an ImportError in the block with `make_missing_extra_error`."""
    try:
        yield
    except ImportError as error:
        raise make_missing_extra_error(feature, extra, packages) from error


@contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Disable garbage collection around imports, which saves a sixth of their time.

    These libraries create a million long-lived objects, which it would traverse repeatedly.
    """
    was_enabled = gc.isenabled()
    module_count = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # Objects that the program has frozen must stay frozen.
            if len(sys.modules) > module_count and not gc.get_freeze_count():
                # Move the new objects to the oldest generation without traversing them.
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def import_without_gc(name: str) -> ModuleType:
    with pause_garbage_collector():
        return import_module(name)
