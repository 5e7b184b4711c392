"""The kernel variants that the ops can launch, found by planning launches over arrays with no memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cuquant._ops.dequantize import plan_dequantize
from cuquant._ops.matmul import plan_matmul
from cuquant._ops.matmul_tilings import sizes_for_each_tiling
from cuquant._ops.rope_launch import Heads, Rotation, plan_qk_norm_rope
from cuquant._ops.rope_tables import ANGLE_DTYPES, POSITION_DTYPES, plan_rope_angles, plan_rope_table
from cuquant._runtime import backend, kernels
from cuquant._runtime.array import Array, packed_strides
from cuquant._runtime.backend import DeviceInfo
from cuquant._runtime.copies import plan_copy
from cuquant._runtime.dtypes import FLOAT32, FLOATS, INDICES, INT64, UINT8, DType, float_dtype
from cuquant._runtime.kernels import Kernel, Launch
from cuquant._runtime.libraries import NATIVE
from cuquant.formats._base import FORMATS, Format, Shape, resolve
from cuquant.formats._blockwise import NF4
from cuquant.formats._nvfp4 import RawNVFP4

_RAW_NVFP4 = tuple(RawNVFP4(*options) for options in itertools.product((False, True), repeat=2))


def placeholder(shape: Shape, dtype: DType, *, offset: int = 0) -> Array:
    return Array(256 + offset, shape, packed_strides(shape, dtype.itemsize), dtype, 0, NATIVE, None)


def placeholder_weight(format: Format, shape: Shape, dtype: DType, *, optional: bool = False) -> dict[str, Array]:
    return {
        name: placeholder(stored.shape, stored.dtype_for(dtype))
        for name, stored in format.stored(shape).items()
        if optional or not stored.optional
    }


def _dequantize(format: Format, shape: Shape, scales: DType, out: DType, *, optional: bool = False) -> Launch:
    arrays = placeholder_weight(format, shape, scales, optional=optional)
    return plan_dequantize(format, arrays, placeholder(shape, out))


def _matmul(info: DeviceInfo, format: Format, tokens: int, shape: Shape, dtypes: Sequence[DType]) -> Launch:
    (rows, depth), (x, scales, bias, out) = shape, dtypes
    arrays = placeholder_weight(format, shape, scales)
    operands = placeholder((tokens, depth), x), placeholder((rows,), bias), placeholder((tokens, rows), out)
    return plan_matmul(info, format, arrays, *operands)


def _rope(
    dim: int,
    rotary: int,
    dtypes: Sequence[DType],
    *,
    interleaved: bool = False,
    eps: float | None = 1e-6,
    offset: int = 0,
    position_dtype: DType = INT64,
) -> Launch:
    x, weight, table, out = dtypes
    source = placeholder((2, 4, dim), x, offset=offset * x.itemsize)
    heads = Heads(source, placeholder(source.shape, out), placeholder((dim,), weight))
    rotation = Rotation(placeholder((2, 2, rotary // 2), table), placeholder((2,), position_dtype), 0, interleaved)
    return plan_qk_norm_rope(heads, heads, rotation, eps)


def _common_launches(info: DeviceInfo, formats: Sequence[Format], dtypes: Sequence[DType]) -> Iterator[Launch]:
    # The first two are for the portable kernel, which float32 takes, and everything before sm_80.
    sizes = [(1, 128, 128), (8, 128, 128), *sizes_for_each_tiling(info)]
    for format, dtype in itertools.product(formats, dtypes):
        yield _dequantize(format, (128, 128), dtype, dtype)
        if format.tensor_core_span((128, 128)):
            for tokens, rows, depth in sizes:
                yield _matmul(info, format, tokens, (rows, depth), (dtype,) * 4)
    for dim, dtype, interleaved, eps in itertools.product((64, 128), dtypes, (False, True), (1e-6, None)):
        yield _rope(dim, dim, (dtype, dtype, FLOAT32, dtype), interleaved=interleaved, eps=eps)
    angles = placeholder((2, 2), FLOAT32)
    yield plan_rope_angles(placeholder((2,), INT64), 1e4, angles)
    yield plan_rope_table(angles, placeholder((2, 2, 2), FLOAT32))


def _rare_launches(info: DeviceInfo, formats: Sequence[Format]) -> Iterator[Launch]:
    mixed = [(a, b, c, c) for a, b, c in itertools.permutations(FLOATS)]
    alike = [(dtype,) * 4 for dtype in FLOATS]
    for format in formats:
        for shape in ((128, 128), (128, 129)):
            try:
                format.stored(shape)
            except ValueError:
                continue
            for scales, out, optional in itertools.product(FLOATS, FLOATS, (False, True)):
                yield _dequantize(format, shape, scales, out, optional=optional)
            for tokens, dtypes in itertools.product((1, 8), alike):
                yield _matmul(info, format, tokens, shape, dtypes)
        if format.tensor_core_span((128, 128)):
            for tokens, dtypes in itertools.product((1, 16), mixed):
                yield _matmul(info, format, tokens, (4096, 4096), dtypes)
    head_shapes = ((2, 2), (46, 46), (72, 72), (96, 96), (128, 0), (128, 64), (256, 256), (1024, 1024))
    for (dim, rotary), dtypes, interleaved in itertools.product(head_shapes, alike, (False, True)):
        yield _rope(dim, rotary, dtypes, interleaved=interleaved)
    for dim, offset, dtypes in itertools.product((128, 1024), (1, 2), alike):
        yield _rope(dim, dim, dtypes, offset=offset, interleaved=offset == 1)
    for dtypes, index in itertools.product(mixed, INDICES):
        yield _rope(128, 128, dtypes, eps=None, position_dtype=index)
    for out in FLOATS:
        yield from (plan_rope_angles(placeholder((2,), p), 1e4, placeholder((2, 2), out)) for p in POSITION_DTYPES)
        yield from (plan_rope_table(placeholder((2, 2), a), placeholder((2, 2, 2), out)) for a in ANGLE_DTYPES)
    for word, axes in itertools.product((1, 2, 4, 8, 16), (1, 2, 4)):
        source = placeholder((2,) * (axes - 1) + (word,), UINT8)
        target = placeholder(source.shape, UINT8)
        source.strides = (*source.strides[-2::-1], 1) if axes > 2 else (*(2 * word,) * (axes - 1), 1)
        yield plan_copy(source, target)


def _distinct(launches: Iterable[Launch]) -> list[Kernel]:
    return list(dict.fromkeys(kernels.bind(launch)[0] for launch in launches))


def _core_formats() -> list[Format]:
    return [*(format() for format in FORMATS.values()), NF4(nested=True), *_RAW_NVFP4]


def every_kernel(info: DeviceInfo) -> list[Kernel]:
    """Every code path of every kernel, in every dtype. Head sizes and mixtures of dtypes are sampled."""
    formats = [variant for format in FORMATS.values() for variant in format.variants()]
    return _distinct(
        itertools.chain(_common_launches(info, [*formats, *_RAW_NVFP4], FLOATS), _rare_launches(info, formats))
    )


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def precompile(*, formats: Any = None, dtypes: Any = None) -> None:
    """Compile the common kernels for the current device now, rather than on their first calls.

    Covers decoding `formats` (objects or names; by default all, with their default options, and nested
    NF4), the tensor-core matmul of those that have one, and RoPE with and without the norm for heads of
    64 and 128. Each is compiled for `dtypes` (by default all three), with all its floats of that one dtype.
    Any other variant is compiled on first use. All are cached on disk.
    """
    chosen_formats = _core_formats() if formats is None else [resolve(format) for format in _as_list(formats)]
    chosen_dtypes = FLOATS if dtypes is None else [float_dtype(dtype) for dtype in _as_list(dtypes)]
    active = backend.active()
    device = active.current_device()
    kernels.compile_all(_distinct(_common_launches(active.device_info(device), chosen_formats, chosen_dtypes)), device)
