"""The launches that every device quantizer is made of. `kernels_cu/ops/quantize.cuh` has the other half."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import NamedTuple, TypeAlias

import numpy as np

from cuquant._runtime.arguments import Pointer, Struct, divisor, reads, writes
from cuquant._runtime.array import Array
from cuquant._runtime.checks import ceil_div
from cuquant._runtime.dtypes import FLOAT32, DType
from cuquant._runtime.kernels import Launch
from cuquant.formats._base import Shape

THREADS = 256  # QUANTIZE_THREADS in the kernels
RUN = 16  # GROUP_RUN
_MOST_PARTIALS = THREADS * RUN  # what one block combines in one step

Allocate: TypeAlias = Callable[[Shape, DType], Array]


class Groups(NamedTuple):
    """A matrix whose rows are cut into groups of `size`. The last two fields may reach past it, as padding."""

    rows: int
    columns: int
    size: int
    stored_rows: int
    per_row: int

    @classmethod
    def of(cls, rows: int, columns: int, size: int) -> Groups:
        return cls(rows, columns, size, rows, ceil_div(columns, size))

    @property
    def total(self) -> int:
        return self.stored_rows * self.per_row

    @property
    def struct(self) -> Struct:
        sizes = map(np.int64, (self.rows, self.columns, self.size, self.total))
        return Struct("Groups", (*sizes, divisor(max(self.per_row, 1))))


def writes_bytes(array: Array) -> Pointer:
    return Pointer("u8*", array.pointer)


def plan_groups(rule: Struct, x: Array, groups: Groups, data: Array, data_shape: Shape, *, held: int = 1) -> Launch:
    """Apply a rule to each group. `data_shape` is the rows and the bytes a row of `data` to fill.

    A thread keeps up to `held` runs in registers, if a group is too long for one each.
    """
    runs = ceil_div(groups.size, RUN)
    log2_team = (min(runs, THREADS) - 1).bit_length()
    codes = Struct("CodeRows", (writes_bytes(data), *map(np.int64, data_shape)))
    arguments = (rule, reads(x), groups.struct, np.uint32(log2_team), codes)
    blocks = max(ceil_div(groups.total << log2_team, THREADS), 1)  # an empty tensor may still have a global scale
    return Launch("ops/quantize.cuh", f"quantize<{held if runs > THREADS else 1}>", arguments, blocks, THREADS)


def plan_largest(
    x: Array, rows: int, columns: int, allocate: Allocate, *, finite_only: bool
) -> Generator[Launch, None, Array]:
    """Find the largest magnitude, and return the array that will hold it.

    With `finite_only` it passes over each run of a row that is not all finite; otherwise they make it NaN.
    """
    groups = Groups.of(rows, columns, RUN)
    blocks = min(max(ceil_div(groups.total, THREADS), 1), _MOST_PARTIALS)
    partials = allocate((blocks,), FLOAT32)
    arguments = (reads(x), groups.struct, np.uint32(finite_only), writes(partials))
    yield Launch("ops/quantize_statistics.cuh", "largest_magnitude", arguments, blocks, THREADS)
    if blocks == 1:
        return partials
    return (yield from plan_largest(partials, 1, blocks, allocate, finite_only=False))
