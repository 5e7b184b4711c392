"""How the tensor-core matmul divides its work. `kernels_cu/ops/matmul_tensor_core.cuh` explains the terms."""

from __future__ import annotations

from math import inf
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

    def shared_bytes(self, tokens: int, scales: ScaleShape) -> int:
        tokens = min(tokens, self.tokens)
        scale_words = ceil_div((self.columns // scales.span - 1) * scales.itemsize, 4) + 1
        stage = self.rows * (self.columns // 2 + 4 * (scale_words | 1)) + tokens * 2 * self.columns
        partial_sums = 4 * self.k_warps * tokens * (self.rows + 4)
        return max(self.stages * stage, partial_sums)


class _Choice(NamedTuple):
    most_tokens: float
    most_rows_per_sm: float
    tiling: Tiling


_HOPPER = (
    _Choice(8, 32, Tiling(1, 2, 8, 1, 1, 4, 1)),
    _Choice(8, 128, Tiling(1, 4, 4, 1, 1, 4, 2)),
    _Choice(8, inf, Tiling(1, 4, 4, 1, 1, 3, 1)),
    _Choice(16, 32, Tiling(1, 2, 8, 1, 2, 3, 1)),
    _Choice(16, 128, Tiling(1, 4, 4, 1, 2, 3, 2)),
    _Choice(16, inf, Tiling(2, 4, 2, 1, 2, 3, 1)),
    _Choice(64, 64, Tiling(2, 2, 4, 1, 4, 3, 2)),
    _Choice(inf, inf, Tiling(4, 2, 1, 2, 4, 3, 1)),
)
_OTHERS = (
    _Choice(8, inf, Tiling(1, 2, 4, 1, 1, 4, 1)),
    _Choice(16, 64, Tiling(1, 2, 4, 1, 2, 3, 1)),
    _Choice(16, inf, Tiling(2, 2, 2, 1, 2, 3, 1)),
    _Choice(inf, inf, Tiling(2, 2, 2, 1, 4, 3, 1)),
)


def _choices(info: DeviceInfo) -> tuple[_Choice, ...]:
    return _HOPPER if has_hopper_launches(info) else _OTHERS


def tilings_for(info: DeviceInfo) -> tuple[Tiling, ...]:
    """Every tiling that `choose_tiling` can return for this card."""
    return tuple(dict.fromkeys(choice.tiling for choice in _choices(info)))


def choose_tiling(info: DeviceInfo, tokens: int, rows: int, depth: int, scales: ScaleShape) -> Tiling:
    return next(
        choice.tiling
        for choice in _choices(info)
        if tokens <= choice.most_tokens and rows <= choice.most_rows_per_sm * info.sm_count
    )


def prefetch_row_bytes(info: DeviceInfo, tiling: Tiling, rows: int) -> int:
    return 256
