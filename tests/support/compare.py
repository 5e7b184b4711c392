"""Comparisons that also check shape and dtype, and that say where the first difference is."""

import ml_dtypes
import numpy as np

F32, F16, BF16 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
FLOATS = (F32, F16, BF16)
HALVES = (F16, BF16)
ROUNDOFF = 2.0**-24  # the largest relative error of one float32 operation


def rounded(values, dtype):
    with np.errstate(all="ignore"):
        return values.astype(dtype)


def _require(right, got, expected, what):
    if not np.all(right):
        index = tuple(map(int, np.argwhere(~right)[0])) if right.ndim else ()
        raise AssertionError(
            f"{np.count_nonzero(~right)} of {right.size} {what}; at {index}, got {got[index]}, not {expected[index]}"
        )


def _require_type(got, shape, dtype):
    assert (got.shape, got.dtype) == (shape, dtype), f"got {got.dtype} {got.shape}, expected {dtype} {shape}"


def assert_same(got, expected, compare="bits"):
    """`compare="values"` lets +0 equal -0. Either way a NaN equals any NaN."""
    _require_type(got, expected.shape, expected.dtype)
    if got.dtype.kind in "iu":  # float64 would merge those past 2^53
        return _require(got == expected, got, expected, "values differ")
    a, b = rounded(got, np.float64), rounded(expected, np.float64)
    same = a == b if compare == "values" else (a == b) & (np.signbit(a) == np.signbit(b))
    _require(same | (np.isnan(a) & np.isnan(b)), a, b, "values differ")


def assert_rounds_from(got, exact, slack, dtype):
    """`got` is a value within `slack` of `exact`, rounded once to `dtype`. It is NaN only where `exact` is."""
    _require_type(got, exact.shape, dtype)
    limits, wide = ml_dtypes.finfo(dtype), rounded(got, np.float64)
    rounding = np.maximum((np.abs(exact) + slack) * float(limits.eps), float(limits.smallest_subnormal)) / 2
    with np.errstate(invalid="ignore"):  # an infinite value has an infinite bound, which anything would meet
        within = np.where(np.isinf(exact), wide == exact, np.abs(wide - exact) <= slack + rounding)
        within |= np.isinf(wide) & (wide == rounded(exact + np.copysign(slack, exact), dtype))  # a due overflow
    _require(within | (np.isnan(wide) & np.isnan(exact)), wide, exact, "values are outside the error bound")
