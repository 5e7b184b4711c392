"""Products with raw integer buffers, as other libraries hand them over."""

from __future__ import annotations

from typing import Any

from cuquant._ops.matmul.multiply import multiply
from cuquant._runtime.dtypes import FLOATS
from cuquant._runtime.libraries import wrap
from cuquant.formats._int4 import Int4
from cuquant.formats._qtensor import Weight


def matmul_int4(
    a: Any, b: Any, b_scales: Any, *, group_size: int | None = 128, dtype: Any = None, out: Any = None
) -> Any:
    """`a (..., K)` times the transpose of the int4 matrix `b`, which is read as it is stored.

    `b` is `(N, ceil(K / 2))` bytes of two's-complement nibbles, the even column low. `b_scales` is
    `(N, ceil(K / group_size))`, or one per row if `group_size` is None. Sums are float32, and the result
    has `a`'s dtype by default.
    """
    format = Int4(group_size)
    activations, packed = wrap(a, "a").require_dtype("a", FLOATS), wrap(b, "b")
    if not activations.shape:
        raise ValueError("a must have shape (..., K), got a scalar")
    if len(packed.shape) != 2:
        raise ValueError(f"b must have shape (N, K / 2), got {packed.shape}")
    shape = (packed.shape[0], activations.shape[-1])
    weight = Weight(format, shape, {"data": b, "scales": b_scales}, {"data": "b", "scales": "b_scales"})
    return multiply("a", activations, weight, default=activations.dtype, dtype=dtype, out=out)
