"""Checks of arguments that are plain numbers."""

from __future__ import annotations

import numbers
import operator
from typing import Any

_LARGEST_FLOAT32 = (2 - 2.0**-23) * 2.0**127


def integer(value: Any, name: str, *, minimum: int | None = None, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value}")
    return int(value)


def axis(value: Any, name: str, count: int) -> int:
    index = integer(value, name)
    if count == 0:
        raise ValueError(f"{name} must name an axis, but the array has none: got {index}")
    if not -count <= index < count:
        raise ValueError(f"{name} must be at least {-count} and below {count}, the number of axes, got {index}")
    return index % count


def finite_number(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not abs(value if isinstance(value, int) else float(value)) <= _LARGEST_FLOAT32:
        raise ValueError(f"{name} must be finite in float32, got {value}")
    return float(value)


def not_negative(value: Any, name: str) -> float:
    if (number := finite_number(value, name)) < 0:
        raise ValueError(f"{name} must not be negative, got {value}")
    return number


def flag(value: Any, name: str) -> bool:
    # Truthiness would read "false" as true, and choose the wrong layout without a word.
    if not isinstance(value, (numbers.Integral, bool)) and type(value).__name__ != "bool":
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def shape(value: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, (value,) if isinstance(value, numbers.Integral) else value))
    except TypeError:
        raise TypeError(f"shape must be a sequence of integers, got {value!r}") from None
    if any(length < 0 for length in lengths):
        raise ValueError(f"shape must have no negative length, got {lengths}")
    return lengths


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
