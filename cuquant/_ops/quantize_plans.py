"""The formats that quantize on a device, each as a sequence of launches that gives its host encoder's bytes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from cuquant._ops.quantize_launch import THREADS, Allocate, Groups, plan_groups, plan_largest, writes_bytes
from cuquant._runtime.arguments import Constants, Struct, divisor, reads, writes
from cuquant._runtime.array import Array
from cuquant._runtime.checks import ceil_div, round_up
from cuquant._runtime.dtypes import CUDA_NAMES, FLOAT32, FLOAT64, FLOATS, DType
from cuquant._runtime.kernels import Launch
from cuquant.formats._base import Format, Shape, as_matrix
from cuquant.formats._blockwise import _NESTED_BLOCKSIZE, FP4, NF4, Blockwise
from cuquant.formats._int4 import Int4
from cuquant.formats._nvfp4 import NVFP4
from cuquant.formats._nvfp4_encoders import BLOCK
from cuquant.formats._tables import DYNAMIC_VALUES

_CONVENTIONS = ("modelopt", "comfyui", "compressed-tensors", "torchao")  # as the kernel numbers them


@functools.cache
def _search_table(table: Constants) -> Constants:
    """The midpoints between the sorted entries, then each one's code in the low bits of a float."""
    ranked = np.argsort(table.values, kind="stable")
    midpoints = (table.values[ranked[:-1]] + table.values[ranked[1:]]) / np.float32(2)
    return Constants(f"{table.name}_SEARCH", np.concatenate([midpoints, ranked + 2**23]).astype(np.float32))


def _plan_nearest(x: Array, table: Constants, blocksize: int, data: Array, scales: Array) -> Launch:
    bits = len(table.values).bit_length() - 1
    fields = (writes(scales), np.int64(blocksize), _search_table(table))
    rule = Struct(f"NearestEntry<{bits}>", fields, "ops/quantize_blockwise.cuh")
    return plan_groups(rule, x, Groups.of(1, x.size, blocksize), data, (1, data.size))


def _blockwise(format: Blockwise, x: Array, arrays: Mapping[str, Array], allocate: Allocate) -> Iterator[Launch]:
    scales = allocate(arrays["scales"].shape, FLOAT32) if format.nested else arrays["scales"]
    yield _plan_nearest(x, format.table, format.blocksize, arrays["data"], scales)
    if format.nested:
        blocks = min(max(ceil_div(scales.size, THREADS), 1), THREADS)
        partials, count = allocate((blocks, 2), FLOAT64), np.int64(scales.size)
        header = "ops/quantize_statistics.cuh"
        yield Launch(header, "sum_scales", (reads(scales), count, writes(partials)), blocks, THREADS)
        arguments = (writes(scales), count, reads(partials), writes(arrays["nested_offset"]))
        yield Launch(header, "centre_scales", arguments, blocks, THREADS)
        yield _plan_nearest(scales, DYNAMIC_VALUES, _NESTED_BLOCKSIZE, arrays["scales"], arrays["nested_scales"])


def _row_groups(shape: Shape, size: int | None, scales: Array) -> Groups:
    """A group that takes its whole row is padded to whole bytes, and even an empty row may have one."""
    rows, columns = as_matrix(shape)
    if size is None or size >= columns:
        size = round_up(max(columns, 1), 2)
    return Groups(rows, columns, size, rows, scales.size // max(rows, 1))


def _int4(format: Int4, x: Array, arrays: Mapping[str, Array], allocate: Allocate) -> Iterator[Launch]:
    data, scales = arrays["data"], arrays["scales"]
    groups, header = _row_groups(x.shape, format.group_size, scales), "ops/quantize_int4.cuh"
    rule = Struct(f"Int4Rule<{CUDA_NAMES[x.dtype]}>", (writes(scales),), header)
    if groups.size % 2 == 0:
        yield plan_groups(rule, x, groups, data, as_matrix(data.shape))
    else:
        yield plan_groups(rule, x, groups, data, (0, 0))
        sizes = (groups.struct, divisor(groups.size), divisor(data.shape[-1]))
        arguments = (reads(x), reads(scales), *sizes, writes(data))
        yield Launch(header, "quantize_int4_across_groups", arguments, ceil_div(data.size, THREADS), THREADS)


def _nvfp4(format: NVFP4, x: Array, arrays: Mapping[str, Array], allocate: Allocate) -> Iterator[Launch]:
    rows, columns = as_matrix(x.shape)
    data, scales = arrays["data"], arrays["scales"]
    largest = yield from plan_largest(x, rows, columns, allocate, finite_only=True)
    groups = Groups(rows, columns, BLOCK, *as_matrix(scales.shape))
    convention = np.uint32(_CONVENTIONS.index(format.convention))
    outputs = (writes(arrays["global_scale"]), writes_bytes(scales), np.int64(groups.per_row))
    rule = Struct(f"NVFP4Rule<{CUDA_NAMES[x.dtype]}>", (convention, reads(largest), *outputs), "ops/quantize_nvfp4.cuh")
    yield plan_groups(rule, x, groups, data, as_matrix(data.shape))


PLANS: dict[type[Format], Callable[[Any, Array, Mapping[str, Array], Allocate], Iterator[Launch]]] = {
    FP4: _blockwise,
    Int4: _int4,
    NF4: _blockwise,
    NVFP4: _nvfp4,
}


def encoded_arrays(format: Format, shape: Shape, dtype: DType) -> dict[str, tuple[Shape, DType]]:
    """The shape and dtype of each array that the host's encoder returns."""
    stored = format.stored(shape)
    arrays = {name: (array.shape, array.dtype_for(dtype)) for name, array in stored.items() if not array.optional}
    if isinstance(format, NVFP4) and format.layout.swizzled:
        arrays["scales"] = (round_up(shape[0], 128), round_up(ceil_div(shape[1], BLOCK), 4)), arrays["scales"][1]
    return arrays


def plan_quantize(format: Format, x: Array, arrays: Mapping[str, Array], allocate: Allocate) -> Iterator[Launch]:
    """`x` is packed, `arrays` are the results, and `allocate` gives temporaries."""
    if any(array.size for array in arrays.values()):
        yield from PLANS[type(format)](format, x, arrays, allocate)


def quantize_variants(placeholder: Allocate) -> Iterator[Launch]:
    """A launch of each variant, some more than once."""
    formats = (NF4(nested=True), FP4(), Int4(3), NVFP4())
    shape = (2, 8192)
    for format, dtype in itertools.product(formats, FLOATS):
        arrays = {name: placeholder(*array) for name, array in encoded_arrays(format, shape, dtype).items()}
        yield from plan_quantize(format, placeholder(shape, dtype), arrays, placeholder)
