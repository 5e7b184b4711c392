"""The weights that int8 activations multiply in integers: signed codes, with a scale for each group of a row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from cuquant.formats._base import Format
from cuquant.formats._int4 import Int4
from cuquant.formats._int8 import Int8, LLMInt8


class IntegerCodes(NamedTuple):
    bits: int
    group_size: int | None  # None if a row has one scale
    unit: float = 1.0  # what code 1 stands for under a stored scale of 1

    def group_length(self, depth: int) -> int:
        """The columns that share a scale, in all but the last group of a row."""
        return min(self.group_size or depth, depth)


_DESCRIPTIONS: dict[type[Format], Callable[[Any], IntegerCodes]] = {
    Int4: lambda format: IntegerCodes(4, format.group_size),
    Int8: lambda format: IntegerCodes(8, format.group_size),
    LLMInt8: lambda format: IntegerCodes(8, None, 1 / 127),
}


def has_integer_codes(format: Format) -> bool:
    return type(format) in _DESCRIPTIONS


def integer_codes(format: Format) -> IntegerCodes:
    return _DESCRIPTIONS[type(format)](format)
