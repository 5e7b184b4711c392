"""The sizes that formats are made with, and that they read from a shape."""

from __future__ import annotations

from typing import Any

from cuquant._runtime import checks
from cuquant.formats._base import Shape


def group_length(value: Any, name: str = "group_size") -> int:
    """How many values share a scale. It becomes an `int` in a kernel's template."""
    length = checks.integer(value, name, minimum=1)
    if length >= 2**31:
        raise ValueError(f"{name} must be below 2**31, got {length}")
    return length


def matrix_rows(shape: Shape) -> int:
    """The rows of one matrix of a stack."""
    return shape[-2] if len(shape) > 1 else 1
