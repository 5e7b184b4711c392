"""The reductions and norms in float64, each with how far float32 may stray from it."""

import numpy as np

from tests.support.compare import ROUNDOFF

REDUCTIONS = ("sum", "mean", "var", "min", "max", "absmax")
# The roundings that a term meets in these tests' sums: a few dozen in a thread, then a tree. Few are at their worst.
SUM_ERROR = 16 * ROUNDOFF
FLUSHED = 2.0**-119


def reduced(name, x, axis=None, keepdims=False):
    wide, options = x.astype(np.float64), {"axis": axis, "keepdims": keepdims}
    if name in ("min", "max", "absmax"):
        return np.asarray(np.abs(wide).max(**options) if name == "absmax" else getattr(np, name)(wide, **options)), 0
    exact = np.asarray(getattr(np, name)(wide, **options))
    return exact, SUM_ERROR * (2 * exact if name == "var" else getattr(np, name)(np.abs(wide), **options))


def softmax(x, axis=-1):
    """The exponential magnifies the two roundings of its argument."""
    wide = x.astype(np.float64)
    below = wide - np.maximum(wide.max(axis, keepdims=True), -1e300)
    exact = np.exp(below)
    exact /= np.maximum(exact.sum(axis, keepdims=True), 1)
    return exact, exact * (2 * SUM_ERROR + 3 * ROUNDOFF * np.minimum(-below, 1000)) + FLUSHED


def rms_modulate(x, scale=None, shift=None, indices=None, *, weight=None, eps=1e-6):
    y = x.astype(np.float64)
    y = y / np.sqrt((y * y).mean(-1, keepdims=True) + eps) * (1 if weight is None else weight.astype(np.float64))
    if scale is None:
        return y, SUM_ERROR * np.abs(y)
    scale, shift = (table.astype(np.float64)[... if indices is None else indices] for table in (scale, shift))
    y = y * (1 + scale)
    return y + shift, SUM_ERROR * np.abs(y) + ROUNDOFF * np.abs(shift)


def group_norm(x, weight=None, bias=None, *, groups, eps=1e-5, across_batch=False, activation=None):
    """The mean's error is bounded by the spread, however large the mean."""
    grouped, axes = x.astype(np.float64).reshape(len(x), groups, -1), (0, 2) if across_batch else 2
    y = (grouped - grouped.mean(axes, keepdims=True)) / np.sqrt(grouped.var(axes, keepdims=True) + eps)
    weight, bias = (
        absent if array is None else array.astype(np.float64).reshape(-1, *(1,) * (x.ndim - 2))
        for array, absent in ((weight, 1), (bias, 0))
    )
    y = y.reshape(x.shape)
    slack = SUM_ERROR * ((np.abs(y) + 1) * np.abs(weight) + np.abs(bias))
    y = y * weight + bias
    return (y / (1 + np.exp(-y)), 1.5 * slack) if activation else (y, slack)
