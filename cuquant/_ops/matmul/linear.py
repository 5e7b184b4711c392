"""A linear layer over any weight."""

from __future__ import annotations

from typing import Any

from cuquant._ops.matmul.multiply import multiply
from cuquant._runtime.dtypes import FLOATS
from cuquant._runtime.libraries import wrap, wrap_optional
from cuquant.formats._qtensor import QTensor, weight_of


def linear(x: Any, w: QTensor, bias: Any = None, *, dtype: Any = None, out: Any = None) -> Any:
    """`x @ w.T + bias`, for `x (..., K)` and a quantized `w (N, K)`, in one launch.

    Sums are float32, and the result is rounded once, to `x`'s dtype by default.
    """
    activations = wrap(x, "x").require_dtype("x", FLOATS)
    weight = weight_of(w)
    if len(weight.shape) != 2:
        raise ValueError(f"w must have shape (out_features, in_features), got {weight.shape}")
    if activations.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"x must have shape (..., {weight.shape[1]}) for w of shape {weight.shape}, got {activations.shape}"
        )
    offsets = wrap_optional(bias, "bias")
    if offsets is not None and offsets.require_dtype("bias", FLOATS).shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape {weight.shape[:1]} for w of shape {weight.shape}, got {offsets.shape}")
    return multiply("x", activations, weight, default=activations.dtype, dtype=dtype, out=out, bias=offsets)
