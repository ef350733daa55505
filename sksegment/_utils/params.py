"""Parameter validation, and docstring entries shared by several public names."""

import math
import re
import textwrap
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

#: What a parameter affects: training, only a fitted model's predictions, or neither.
ParameterRole = Literal["training", "prediction", "runtime"]


class InvalidParameterError(ValueError, TypeError):
    """An invalid parameter type or value. As in scikit-learn, it can be caught as either."""


@dataclass(frozen=True)
class Constraint:
    """A predicate on parameter values, with its description for error messages."""

    description: str
    is_satisfied_by: Callable[[Any], bool]


def is_int(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_real(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def is_default(value: object, default: object) -> bool:
    return not isinstance(value, np.ndarray) and value == default


def is_sequence_of(value: object, constraint: Constraint, length: int | None = None) -> bool:
    if not isinstance(value, tuple | list) or not value or length not in (None, len(value)):
        return False
    return all(map(constraint.is_satisfied_by, value))


BOOL = Constraint("a bool", lambda value: isinstance(value, bool | np.bool_))
INT = Constraint("an int", is_int)
POSITIVE_INT = Constraint("an int of at least 1", lambda value: is_int(value) and value >= 1)
POSITIVE = Constraint("a number above 0", lambda value: is_real(value) and value > 0)
NON_NEGATIVE = Constraint("a number of at least 0", lambda value: is_real(value) and value >= 0)
FRACTION = Constraint("a number in [0, 1)", lambda value: is_real(value) and 0 <= value < 1)
UNIT_INTERVAL = Constraint("a number in [0, 1]", lambda value: is_real(value) and 0 <= value <= 1)
CALLABLE = Constraint("a callable", callable)
SIZE = Constraint(
    "an int or (height, width) of at least 1",
    lambda value: POSITIVE_INT.is_satisfied_by(value) or is_sequence_of(value, POSITIVE_INT, 2),
)
SEED = Constraint(
    "an int in [0, 2**32), a RandomState",
    lambda value: (
        (is_int(value) and 0 <= value < 2**32) or isinstance(value, np.random.RandomState)
    ),
)


def check_param(name: str, value: object, *allowed: Constraint | str | None) -> None:
    """Raise unless `value` satisfies a constraint in `allowed` or equals a constant in it."""
    for option in allowed:
        if isinstance(option, Constraint):
            if option.is_satisfied_by(value):
                return
        elif value is option or (isinstance(value, str) and value == option):
            return
    *others, expected = (
        option.description if isinstance(option, Constraint) else repr(option) for option in allowed
    )
    if others:
        expected = f"{', '.join(others)} or {expected}"
    raise InvalidParameterError(f"{name} must be {expected}; got {value!r}.")


def param(
    default: object,
    *allowed: Constraint | str | None,
    role: ParameterRole = "training",
    added: bool = False,
    auto_hashed_as: str | int | None = None,
) -> Any:
    """Declare a constructor parameter as a dataclass field with its `allowed` values.

    Checkpoint names hash the parameters whose `role` is "training". A parameter `added` after
    checkpoint format 1 is hashed only if it differs from `default`, so stored names stay valid.
    So do they if "auto" replaced a constant default, which is then `auto_hashed_as`.
    """
    metadata = {"allowed": allowed, "role": role, "added": added, "auto_hashed_as": auto_hashed_as}
    return field(default=default, metadata=metadata)


def declare_required_param(*allowed: Constraint) -> Any:
    return param(MISSING, *allowed)


def check_params(instance: Any) -> None:
    """Validate every parameter that `instance` declares with `param`."""
    for parameter in fields(instance):
        if allowed := parameter.metadata.get("allowed"):
            name = f"The {parameter.name!r} parameter of {type(instance).__name__}"
            check_param(name, getattr(instance, parameter.name), *allowed)


def as_size(size: Any) -> tuple[int, int]:
    height, width = np.broadcast_to(size, 2)
    return int(height), int(width)


def fill_docstring[T](entries: dict[str, str]) -> Callable[[T], T]:
    """Replace each line of the form ``{name}``, in a docstring or an entry, with that entry."""

    def expand_placeholders(text: str) -> str:
        return re.sub(r"^( *)\{(\w+)\}$", format_entry, text, flags=re.MULTILINE)

    def format_entry(match: re.Match[str]) -> str:
        entry = textwrap.dedent(entries[match[2]]).strip()
        return textwrap.indent(expand_placeholders(entry), match[1])

    def decorate(documented: T) -> T:
        documented.__doc__ = expand_placeholders(documented.__doc__ or "")
        return documented

    return decorate
