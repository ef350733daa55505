"""Helpers for code that accepts NumPy arrays and torch tensors, without importing torch."""

from types import ModuleType
from typing import Any

import numpy as np
from array_api_compat import array_namespace

#: The array API standard has no static type that both libraries satisfy.
type Array = Any
#: An int, or in an export a `torch.SymInt`.
type SymbolicInt = Any


def get_namespace(array: Array) -> ModuleType:
    """Return the array API namespace of `array`. NumPy's wrapper is slow to import."""
    return np if isinstance(array, np.ndarray) else array_namespace(array)


def select_maximum(first: SymbolicInt, second: SymbolicInt) -> SymbolicInt:
    """Return the larger value as `torch.sym_max` does, without a branch on a symbolic one."""
    if hasattr(first, "__sym_max__"):
        return first.__sym_max__(second)
    if hasattr(second, "__sym_max__"):
        return second.__sym_max__(first)
    return max(first, second)


def select_minimum(value: SymbolicInt, limit: int) -> SymbolicInt:
    """Return the smaller value as `torch.sym_min` does."""
    return value.__sym_min__(limit) if hasattr(value, "__sym_min__") else min(value, limit)
