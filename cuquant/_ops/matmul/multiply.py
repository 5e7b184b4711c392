"""What the public matmuls do once their arguments are checked."""

from __future__ import annotations

from typing import Any

from cuquant._ops.convrot import plan_convrot
from cuquant._ops.matmul.host import multiply_on_host
from cuquant._ops.matmul.product import Product, has_aligned_rows
from cuquant._ops.matmul.routes import multiply_on_device
from cuquant._runtime.array import Array
from cuquant._runtime.call import Call
from cuquant._runtime.dtypes import FLOAT32, DType
from cuquant.formats._qtensor import Weight

MAX_DEPTH = 2**30  # the kernels count columns in 32 bits


def multiply(
    name: str,
    x: Array,
    weight: Weight,
    *,
    default: DType,
    dtype: Any,
    out: Any,
    bias: Array | None = None,
    activation: str | None = None,
    residual: Array | None = None,
    experts: Array | None = None,
    token_scales: Array | None = None,
) -> Any:
    """`activation(token_scales * (x @ weight.T) + bias) + residual`, for operands whose shapes and dtypes fit.

    `name` is what the caller calls `x`, which is float, or int8 with a float32 scale for each token.
    """
    rows, depth = weight.shape[-2:]
    if depth > MAX_DEPTH:
        raise ValueError(f"{name}'s last axis must be at most {MAX_DEPTH} long, got {depth}")
    others = {"bias": bias, "residual": residual, f"{name}_scales": token_scales, "experts": experts}
    call = Call({name: x, **weight.located, **others})
    target = call.target(call.result((*x.shape[:-1], rows), default, dtype, out))
    if target.size:
        bias, residual, token_scales, experts = (None if a is None else call.packed(a) for a in others.values())
        if call.device is None:
            host_bias = None if bias is None else bias.numpy()
            values = x.numpy()
            if token_scales is not None:
                values = values * token_scales.numpy().reshape(*x.shape[:-1], 1)
            multiply_on_host(weight.format, weight.on_host(call), values, host_bias, target.numpy())
        else:
            if size := weight.format.rotation_size():
                rotated = call.temporary(x.shape, FLOAT32)
                if rotated.size:
                    call.launch(plan_convrot(call.packed(x), size, rotated))
                x = rotated
            x = x if has_aligned_rows(x) else call.packed(x)
            operands = x, target, bias, activation, residual, token_scales, experts
            multiply_on_device(call, Product(weight.format, weight.shape, weight.packed(call), *operands))
    return call.finish()[0]
