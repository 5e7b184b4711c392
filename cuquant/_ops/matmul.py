"""Multiplying by a quantized weight without decoding it to memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuquant._ops.matmul_tilings import PREFETCH_ROW_BYTES, ScaleShape, choose_tiling
from cuquant._runtime.arguments import Argument, Struct, divisor, reads, reads_optional, writes
from cuquant._runtime.array import VECTOR_BYTES, Array
from cuquant._runtime.backend import DeviceInfo
from cuquant._runtime.call import Call
from cuquant._runtime.checks import ceil_div
from cuquant._runtime.dtypes import CUDA_NAMES, FLOAT32, FLOATS
from cuquant._runtime.kernels import Launch
from cuquant._runtime.libraries import wrap, wrap_optional
from cuquant.formats._base import Format, HostArrays, as_matrix, row_slabs
from cuquant.formats._int4 import Int4
from cuquant.formats._qtensor import QTensor, Weight, weight_of

MAX_DEPTH = 2**30  # the kernels count columns in 32 bits
_MAX_TENSOR_CORE_DEPTH = 2**24  # that kernel also counts the bytes of a block's scales in 32 bits
_HOST_SLAB_VALUES = 1 << 20  # large enough for BLAS to reach its speed
_PORTABLE_WARPS, _PORTABLE_ROWS, _PORTABLE_RUN = 4, 4, 8


def _token_stride(x: Array) -> int | None:
    return x.merged_stride(0, len(x.shape) - 1)


def _has_aligned_rows(x: Array) -> bool:
    stride = _token_stride(x)
    return stride is not None and x.has_adjacent_values() and (x.pointer | stride) % VECTOR_BYTES == 0


def _plan_tensor_core(
    info: DeviceInfo, scales: ScaleShape, operands: tuple[Argument, ...], tokens: int, rows: int, depth: int
) -> Launch:
    tiling = choose_tiling(info, tokens, rows, depth, scales.span)
    token_blocks = ceil_div(tokens, tiling.tokens)
    sizes = (np.uint32(depth), np.uint32(token_blocks), np.uint32(PREFETCH_ROW_BYTES))
    return Launch(
        "ops/matmul_tensor_core.cuh",
        f"matmul_tensor_core<Tiling<{', '.join(map(str, tiling))}>>",
        (*operands, *sizes),
        blocks=tiling.blocks(tokens, rows),
        threads=tiling.threads,
        shared_bytes=tiling.shared_bytes(tokens, scales),
        cluster=tiling.split,
    )


def _plan_portable(run: int, operands: tuple[Argument, ...], tokens: int, rows: int, depth: int) -> Launch:
    warp_tokens = 1 if tokens == 1 else 8
    token_blocks = ceil_div(tokens, warp_tokens)
    return Launch(
        "ops/matmul_portable.cuh",
        f"matmul_portable<{run}, {_PORTABLE_ROWS}, {warp_tokens}>",
        (*operands, np.int32(depth), divisor(token_blocks)),
        blocks=ceil_div(rows, _PORTABLE_WARPS * _PORTABLE_ROWS) * token_blocks,
        threads=32 * _PORTABLE_WARPS,
    )


def plan_matmul(
    info: DeviceInfo, format: Format, arrays: Mapping[str, Array], x: Array, bias: Array | None, out: Array
) -> Launch:
    """`x` is packed, or has aligned rows."""
    (tokens, rows), depth = as_matrix(out.shape), x.shape[-1]
    x_type, out_type = CUDA_NAMES[x.dtype], CUDA_NAMES[out.dtype]
    bias_type = x_type if bias is None else CUDA_NAMES[bias.dtype]
    result = (writes(out), reads_optional(bias, x.dtype), np.int64(tokens), np.int64(rows))
    operands = (
        format.decoder(arrays, (rows, depth)),
        Struct(f"Activations<{x_type}>", (reads(x), np.int64((_token_stride(x) or 0) // x.dtype.itemsize))),
        Struct(f"Result<{out_type}, {bias_type}>", result),
    )
    span = format.tensor_core_span((rows, depth))
    if span is not None and info.arch >= 80 and x.dtype != FLOAT32 and 0 < depth <= _MAX_TENSOR_CORE_DEPTH:
        scales = ScaleShape(span, arrays["scales"].dtype.itemsize)
        return _plan_tensor_core(info, scales, operands, tokens, rows, depth)
    has_runs = depth % _PORTABLE_RUN == 0 and format.has_runs((rows, depth), _PORTABLE_RUN)
    return _plan_portable(_PORTABLE_RUN if has_runs else 1, operands, tokens, rows, depth)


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
            x = x if _has_aligned_rows(x) else call.packed(x)
            bias = None if bias is None else call.packed(bias)
            call.launch(plan_matmul(call.info, weight.format, weight.packed(call), x, bias, target))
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
