"""What the public matmuls do once their arguments are checked."""

from __future__ import annotations

from typing import Any

from cuquant._ops.convrot import plan_convrot
from cuquant._ops.matmul.host import multiply_on_host
from cuquant._ops.matmul.product import Product, has_aligned_rows
from cuquant._ops.matmul.routes import multiply_on_device
from cuquant._runtime.array import Array
from cuquant._runtime.call import Call
from cuquant._runtime.dtypes import FLOAT32
from cuquant.formats._qtensor import Weight

MAX_DEPTH = 2**30  # the kernels count columns in 32 bits


def multiply(name: str, x: Array, weight: Weight, bias: Array | None, dtype: Any, out: Any) -> Any:
    rows, depth = weight.shape
    if depth > MAX_DEPTH:
        raise ValueError(f"{name}'s last axis must be at most {MAX_DEPTH} long, got {depth}")
    call = Call({name: x, **weight.located, "bias": bias})
    target = call.target(call.result((*x.shape[:-1], rows), x.dtype, dtype, out))
    if target.size:
        if call.device is None:
            host_bias = None if bias is None else call.packed(bias).numpy()
            multiply_on_host(weight.format, weight.on_host(call), x.numpy(), host_bias, target.numpy())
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
