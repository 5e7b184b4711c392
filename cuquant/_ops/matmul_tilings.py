"""How the tensor-core matmul divides its work. `kernels_cu/ops/matmul_tiling.cuh` explains the terms."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from cuquant._runtime.backend import DeviceInfo
from cuquant._runtime.checks import ceil_div
from cuquant._runtime.kernels import has_hopper_launches


class ScaleShape(NamedTuple):
    span: int  # aligned columns that are sure to share a scale: 32, 64 or 128
    itemsize: int


class Tiling(NamedTuple):
    row_warps: int
    row_tiles: int
    k_warps: int
    steps: int
    token_tiles: int
    stages: int
    split: int

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.k_warps

    @property
    def rows(self) -> int:
        return 16 * self.row_tiles * self.row_warps

    @property
    def tokens(self) -> int:
        return 8 * self.token_tiles

    @property
    def columns(self) -> int:
        return 128 * self.steps * self.k_warps

    def blocks(self, tokens: int, rows: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(tokens, self.tokens) * self.split

    def shared_bytes(self, tokens: int, scales: ScaleShape) -> int:
        tokens = min(tokens, self.tokens)
        scale_words = ceil_div((self.columns // scales.span - 1) * scales.itemsize, 4) + 1
        stage = self.rows * (self.columns // 2 + 4 * (scale_words | 1)) + tokens * 2 * self.columns
        partial_sums = 4 * self.k_warps * tokens * (self.rows + 4)
        return max(self.stages * stage, partial_sums)


class _Candidate(NamedTuple):
    tiling: Tiling
    start_up: float  # microseconds, with the final sums
    per_million: float  # microseconds that an SM takes for a million weights, times one block of tokens


# Fitted to timings on an H200. On other cards, which have not been measured, they only rank the tilings.
_CANDIDATES = (
    _Candidate(Tiling(1, 2, 4, 1, 1, 4, 1), 2.3, 18.5),
    _Candidate(Tiling(1, 4, 4, 1, 1, 3, 1), 2.5, 17.0),
    _Candidate(Tiling(1, 4, 4, 1, 1, 4, 2), 2.7, 17.0),
    _Candidate(Tiling(1, 4, 4, 1, 1, 3, 4), 3.2, 17.5),
    _Candidate(Tiling(1, 2, 8, 1, 2, 3, 1), 2.0, 26.0),
    _Candidate(Tiling(1, 2, 4, 1, 2, 3, 1), 2.3, 27.0),
    _Candidate(Tiling(1, 4, 4, 1, 2, 3, 2), 3.0, 21.0),
    _Candidate(Tiling(1, 4, 4, 1, 2, 3, 4), 3.6, 22.0),
    _Candidate(Tiling(2, 4, 2, 1, 2, 3, 1), 2.6, 20.0),
    _Candidate(Tiling(2, 2, 2, 1, 4, 3, 1), 3.0, 40.0),
    _Candidate(Tiling(2, 2, 4, 1, 4, 3, 2), 3.5, 36.0),
    _Candidate(Tiling(4, 2, 1, 2, 4, 3, 1), 3.0, 32.0),
)
# Of each row, before the kernel ahead has finished. More than about 512 delays the loads that follow.
PREFETCH_ROW_BYTES = 256
_LARGEST_SCALES = ScaleShape(32, 4)


def _candidates(info: DeviceInfo) -> list[_Candidate]:
    return [
        candidate
        for candidate in _CANDIDATES
        if (candidate.tiling.split == 1 or has_hopper_launches(info))
        and candidate.tiling.shared_bytes(candidate.tiling.tokens, _LARGEST_SCALES) <= info.max_shared_bytes
    ]


def tilings_for(info: DeviceInfo) -> tuple[Tiling, ...]:
    """Every tiling that `choose_tiling` can return for this card."""
    return tuple(candidate.tiling for candidate in _candidates(info))


@functools.lru_cache(maxsize=4096)
def choose_tiling(info: DeviceInfo, tokens: int, rows: int, depth: int, scale_span: int = 128) -> Tiling:
    """The one with which the busiest SM should finish first."""

    def estimate(candidate: _Candidate) -> float:
        tiling = candidate.tiling
        block_weights = tiling.rows * tiling.columns * ceil_div(depth, tiling.columns * tiling.split)
        busiest = ceil_div(tiling.blocks(tokens, rows), info.sm_count) * block_weights
        return candidate.start_up + candidate.per_million * busiest / 1e6

    # With a scale every 32 columns, the sums of four token tiles do not fit in registers.
    token_tiles = 1 if tokens <= 8 else 2 if tokens <= 16 or scale_span == 32 else 4
    return min((one for one in _candidates(info) if one.tiling.token_tiles == token_tiles), key=estimate).tiling


def sizes_for_each_tiling(info: DeviceInfo) -> list[tuple[int, int, int]]:
    """For each tiling, a small and ragged (tokens, rows, depth) that is given it."""
    if info.arch < 80:
        return []
    lengths = [round(2 ** (power / 2)) for power in range(21)]
    sizes = itertools.product((7, 13, 29, 125), (32 * n - 3 for n in lengths), (32 * n for n in lengths[7:]))
    found: dict[Tiling, tuple[int, int, int]] = {}
    for size in sorted(sizes, key=math.prod):
        found.setdefault(choose_tiling.__wrapped__(info, *size), size)
    return list(found.values())
