"""Integer arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from tests.emulator.instructions.table import Formula, formula
from tests.emulator.values import BITS, SIGNED, UNSIGNED, Value, extend, integer_dtype

INTEGER = "([su](?:16|32|64))"


def _typed(function: Callable[..., Value], type_: str) -> Callable[..., Value]:
    """Let `function` see signed values where the type is signed."""
    if type_[0] != "s":
        return function
    signed, unsigned = SIGNED[BITS[type_]], UNSIGNED[BITS[type_]]
    return lambda *values: function(*[value.view(signed) for value in values]).view(unsigned)


def _high_64(a: Value, b: Value, signed: bool) -> Value:
    a_low, a_high, b_low, b_high = a & 0xFFFFFFFF, a >> 32, b & 0xFFFFFFFF, b >> 32
    first = a_high * b_low + (a_low * b_low >> 32)
    second = a_low * b_high + (first & 0xFFFFFFFF)
    high = a_high * b_high + (first >> 32) + (second >> 32)
    return high - (a >> 63) * b - (b >> 63) * a if signed else high


@formula(f"(add|sub).{INTEGER}")
def add(name: str, type_: str) -> Formula:
    return Formula(getattr(operator, name), type_, (type_, type_))


@formula(f"mul.(lo|hi).{INTEGER}")
@formula("mul.(wide).([su](?:16|32))")
def multiply(part: str, type_: str) -> Formula:
    bits = BITS[type_]

    def wide(a: Value, b: Value) -> Value:
        return extend(a, type_, 2 * bits) * extend(b, type_, 2 * bits)

    def high(a: Value, b: Value) -> Value:
        return _high_64(a, b, type_ == "s64") if bits == 64 else (wide(a, b) >> bits).astype(UNSIGNED[bits])

    if part == "wide":
        return Formula(wide, f"b{2 * bits}", (type_, type_))
    return Formula(high if part == "hi" else operator.mul, type_, (type_, type_))


@formula(f"mad.(lo|hi).{INTEGER}")
@formula("mad.(wide).([su](?:16|32))")
def multiply_add(part: str, type_: str) -> Formula:
    product, result, _ = multiply(part, type_)
    return Formula(lambda a, b, c: product(a, b) + c, result, (type_, type_, result))


@formula(f"(div|rem|min|max).{INTEGER}")
def divide_or_choose(name: str, type_: str) -> Formula:
    def truncating(a: Value, b: Value) -> Value:
        return (a - np.fmod(a, b)) // b

    divide = truncating if type_[0] == "s" else operator.floordiv
    function = {"div": divide, "rem": np.fmod, "min": np.minimum, "max": np.maximum}[name]
    return Formula(_typed(function, type_), type_, (type_, type_))


@formula("(neg|abs).(s(?:16|32|64))")
def change_sign(name: str, type_: str) -> Formula:
    return Formula(_typed(getattr(operator, name), type_), type_, (type_,))


@formula(f"setp.(eq|ne|lt|le|gt|ge).{INTEGER}")
@formula("setp.(eq|ne).(b(?:16|32|64))")
@formula("setp.(lo|ls|hi|hs).(u(?:16|32|64))")
def compare(relation: str, type_: str) -> Formula:
    holds = getattr(operator, {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(relation, relation))
    dtype = integer_dtype(type_)
    if type_[0] == "s" and relation not in ("eq", "ne"):
        return Formula(lambda a, b: holds(a.view(dtype), b.view(dtype)), "pred", (type_, type_))
    return Formula(holds, "pred", (type_, type_))


@formula("dp4a.([su]32).\\1")
def dot_bytes(type_: str) -> Formula:
    sign = 128 if type_ == "s32" else 0

    def byte(word: Value, bit: int) -> Value:
        return (word >> bit & 255 ^ sign) - sign

    def function(a: Value, b: Value, c: Value) -> Value:
        return sum((byte(a, bit) * byte(b, bit) for bit in (0, 8, 16, 24)), c)

    return Formula(function, type_, (type_,) * 3)


@formula("dp2a.(lo|hi).u32.u32")
def dot_halves_and_bytes(part: str) -> Formula:
    def function(a: Value, b: Value, c: Value) -> Value:
        two = b >> 16 if part == "hi" else b
        return (a & 0xFFFF) * (two & 255) + (a >> 16) * (two >> 8 & 255) + c

    return Formula(function, "u32", ("u32",) * 3)
