"""The weights that int8 activations multiply in integers."""

from __future__ import annotations

from cuquant.formats._base import Format, IntegerCodes

__all__ = ["IntegerCodes", "has_integer_codes", "integer_codes"]


def has_integer_codes(format: Format) -> bool:
    return format.integer_codes() is not None


def integer_codes(format: Format) -> IntegerCodes:
    codes = format.integer_codes()
    assert codes is not None
    return codes
