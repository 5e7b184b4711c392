"""Floating-point arithmetic. An operation that ptxas may fuse with its neighbour is rounded on its own."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from tests.emulator import floats
from tests.emulator.instructions.table import Formula, formula
from tests.emulator.values import BITS, Value

ROUNDING = "(?:.(rn|rz|rm|rp))"
HALF = "(f16|f16x2)"
BRAIN = "(bf16|bf16x2)"


def _numeric(
    function: Callable[..., Value], arity: int, type_: str, mode: str = "", ftz: str = "", saturate: str = ""
) -> Formula:
    """Decode the sources, apply `function` and round its result; on both halves of a packed type."""
    scalar, mode, flush = type_.removesuffix("x2"), mode or "rn", bool(ftz)

    def single(*sources: Value) -> Value:
        result = function(*[floats.decode(source, scalar, flush) for source in sources])
        if saturate:
            result = np.where(result > 0, np.minimum(result, 1), 0)
        return floats.encode(result, scalar, mode, flush)

    def packed(*sources: Value) -> Value:
        count = max(source.size for source in sources)
        wide = [np.ascontiguousarray(s) if s.size == count else np.full(count, s) for s in sources]
        return single(*[source.view(np.uint16) for source in wide]).view(np.uint32)

    return Formula(single if scalar == type_ else packed, type_, (type_,) * arity)


@formula(f"(add|sub|mul){ROUNDING}?(.ftz)?(.sat)?.(f32)")
@formula("(add|sub|mul)(?:.(rn))?()().(f64)")
@formula(f"(add|sub|mul)(?:.(rn))?()(.sat)?.{HALF}")
@formula(f"(add|sub|mul)(?:.(rn))?()().{BRAIN}", since=90)
def arithmetic(name: str, mode: str, ftz: str, saturate: str, type_: str) -> Formula:
    def directed(a: Value, b: Value) -> Value:
        a, b = a.astype(np.float64), b.astype(np.float64)
        return a * b if name == "mul" else floats.sum_to_odd(a, b if name == "add" else -b, mode)

    # Rounding a sum or product first to float64 is harmless for the 16-bit types.
    is_plain = mode in ("", "rn") and not (ftz and name == "mul")
    return _numeric(getattr(operator, name) if is_plain else directed, 2, type_, mode, ftz, saturate)


@formula("add.rz.f64")
def add_toward_zero() -> Formula:
    def function(a: Value, b: Value) -> Value:
        total, error = floats.two_sum(a, b)
        overshot = (np.sign(error) * np.sign(total) < 0) | (np.isinf(total) & np.isfinite(a) & np.isfinite(b))
        return np.where(overshot, np.nextafter(total, 0), total)

    return _numeric(function, 2, "f64")


@formula(f"(?:fma|mad){ROUNDING}(.ftz)?(.sat)?.(f32)")
@formula("fma.(rn)()().(f64)")
@formula(f"fma.(rn)()(.sat)?.{HALF}")
@formula(f"fma.(rn)()().{BRAIN}", since=80)
def fused_multiply_add(mode: str, ftz: str, saturate: str, type_: str) -> Formula:
    def function(a: Value, b: Value, c: Value) -> Value:
        product = np.multiply(a, b, dtype=np.float64)  # exact
        return floats.sum_to_odd(product, c.astype(np.float64, copy=False), mode)

    return _numeric(floats.fma64 if type_ == "f64" else function, 3, type_, mode, ftz, saturate)


@formula("div.(?:rn|full)(.ftz)?.(f32)")
@formula("div.rn().(f64)")
def divide(ftz: str, type_: str) -> Formula:
    return _numeric(operator.truediv, 2, type_, ftz=ftz)


@formula("div.approx(.ftz)?.f32")
def divide_fast(ftz: str) -> Formula:
    """It multiplies by a reciprocal, which is zero where it would be subnormal."""
    return _numeric(lambda a, b: np.where(np.abs(b) > 2.0**126, a * np.copysign(0, b), a / b), 2, "f32", ftz=ftz)


_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


@formula("(rcp|sqrt|rsqrt|ex2|lg2|sin|cos|tanh).approx(.ftz)?.(f32)")
@formula("(rcp|sqrt).rn(.ftz)?.(f32)")
@formula("(rcp|sqrt).rn().(f64)")
@formula("(rcp|rsqrt).approx(?:.ftz)?().(f64)")
def elementary(name: str, ftz: str, type_: str) -> Formula:
    """The approximate forms are correctly rounded here, which the hardware's are not."""
    return _numeric(lambda x: _FUNCTIONS[name](x.astype(np.float64)), 1, type_, ftz=ftz)


@formula("(neg|abs)(.ftz)?.(f32)")
@formula(f"(neg|abs)().{HALF}")
@formula("(neg|abs)().(f64)")
@formula(f"(neg|abs)().{BRAIN}", since=80)
def change_sign(name: str, ftz: str, type_: str) -> Formula:
    return _numeric(getattr(operator, name), 1, type_, ftz=ftz)


@formula("copysign.(f32|f64)")
def copy_sign(type_: str) -> Formula:
    sign = 1 << (BITS[type_] - 1)
    return Formula(lambda a, b: a & sign | b & (sign - 1), type_, (type_, type_))


@formula("(min|max)(.ftz)?(.NaN)?.(f32)")
@formula("(min|max)()().(f64)")
@formula("(min|max)()(.NaN)?.(b?f16(?:x2)?)", since=80)
def choose(name: str, ftz: str, keep_nan: str, type_: str) -> Formula:
    pick = getattr(np, f"{name}imum" if keep_nan else f"f{name}")

    def function(a: Value, b: Value) -> Value:
        # -0 counts as less than +0.
        return np.where(a == b, np.where(np.signbit(a) == (name == "min"), a, b), pick(a, b))

    return _numeric(function, 2, type_, ftz=ftz)


_RELATION = "(?:(eq|ne|lt|le|gt|ge)(u?)|(num|nan))"


@formula(f"setp.{_RELATION}(.ftz)?.(f32)")
@formula(f"setp.{_RELATION}().(f16|f64)")
@formula(f"setp.{_RELATION}().(bf16)", since=90)
def compare(relation: str, or_unordered: str, test: str, ftz: str, type_: str) -> Formula:
    def function(a: Value, b: Value) -> Value:
        a, b = floats.decode(a, type_, bool(ftz)), floats.decode(b, type_, bool(ftz))
        unordered = np.isnan(a) | np.isnan(b)
        if test:
            return unordered if test == "nan" else ~unordered
        holds = getattr(operator, relation)(a, b)
        return holds | unordered if or_unordered else holds & ~unordered

    return Formula(function, "pred", (type_, type_))
