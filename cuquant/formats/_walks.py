"""Which weights each thread decodes. `kernels_cu/formats/walks.cuh` has the other half."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cuquant._runtime.arguments import Struct, divisor
from cuquant._runtime.checks import ceil_div, round_up

THREADS = 256  # WALK_THREADS in the kernels


class Walk(NamedTuple):
    struct: Struct
    blocks: int
    runs: int  # for each thread


def in_order(rows: int, columns: int, run: int, runs: int) -> Walk:
    struct = Struct("InOrder", (np.int64(rows * columns), divisor(columns)))
    return Walk(struct, ceil_div(rows * columns, THREADS * run * runs), runs)


def by_swizzled_rows(rows: int, columns: int, run: int, runs: int) -> Walk:
    blocks_per_row = ceil_div(columns, 32 * run * runs)
    struct = Struct("BySwizzledRows", (np.int64(rows), np.int64(columns), divisor(blocks_per_row)))
    return Walk(struct, round_up(rows, 128) // (THREADS // 32) * blocks_per_row, runs)
