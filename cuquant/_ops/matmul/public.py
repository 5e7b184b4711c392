"""Multiplying by a quantized weight without decoding it to memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuquant._ops.convrot import plan_convrot
from cuquant._ops.matmul.product import Product, has_aligned_rows
from cuquant._ops.matmul.routes import multiply_on_device
from cuquant._runtime.array import Array
from cuquant._runtime.call import Call
from cuquant._runtime.dtypes import FLOAT32, FLOATS
from cuquant._runtime.libraries import wrap, wrap_optional
from cuquant.formats._base import Format, HostArrays, as_matrix, row_slabs
from cuquant.formats._int4 import Int4
from cuquant.formats._qtensor import QTensor, Weight, weight_of

MAX_DEPTH = 2**30  # the kernels count columns in 32 bits
_HOST_SLAB_VALUES = 1 << 20  # large enough for BLAS to reach its speed


def _matmul_on_host(
    format: Format, arrays: HostArrays, x: NDArray[Any], bias: NDArray[Any] | None, out: NDArray[Any]
) -> None:
    (tokens, rows), depth = as_matrix(out.shape), x.shape[-1]
    matrix = np.ascontiguousarray(x, np.float32).reshape(tokens, depth)
    result = out.reshape(tokens, rows)
    with np.errstate(all="ignore"):
        if depth == 0:
            result[...] = 0 if bias is None else bias.astype(np.float32)
        for slab in row_slabs(rows, depth, _HOST_SLAB_VALUES):
            weights = format.decode(arrays, (rows, depth), slab.start * depth, slab.stop * depth)
            sums = matrix @ weights.reshape(-1, depth).T
            result[:, slab] = sums if bias is None else sums + bias[slab].astype(np.float32)


def _matmul(name: str, x: Array, weight: Weight, bias: Array | None, dtype: Any, out: Any) -> Any:
    rows, depth = weight.shape
    if depth > MAX_DEPTH:
        raise ValueError(f"{name}'s last axis must be at most {MAX_DEPTH} long, got {depth}")
    call = Call({name: x, **weight.located, "bias": bias})
    target = call.target(call.result((*x.shape[:-1], rows), x.dtype, dtype, out))
    if target.size:
        if call.device is None:
            host_bias = None if bias is None else call.packed(bias).numpy()
            _matmul_on_host(weight.format, weight.on_host(call), x.numpy(), host_bias, target.numpy())
        else:
            if size := weight.format.rotation_size():
                rotated = call.temporary(x.shape, FLOAT32)
                if rotated.size:
                    call.launch(plan_convrot(call.packed(x), size, rotated))
                x = rotated
            x = x if has_aligned_rows(x) else call.packed(x)
            bias = None if bias is None else call.packed(bias)
            multiply_on_device(call, Product(weight.format, weight.shape, weight.packed(call), x, target, bias))
    return call.finish()[0]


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
    return _matmul("x", activations, weight, offsets, dtype, out)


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
    return _matmul("a", activations, weight, None, dtype, out)
