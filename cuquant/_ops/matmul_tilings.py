"""How the tensor-core matmul divides its work. `kernels_cu/ops/matmul_tensor_core.cuh` explains the terms."""

from __future__ import annotations

from typing import NamedTuple

from cuquant._runtime.backend import DeviceInfo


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

    def shared_bytes(self, tokens: int) -> int:
        tokens = min(tokens, self.tokens)
        stage = self.columns * (self.rows // 2 + 2 * tokens)
        partial_sums = 4 * self.k_warps * tokens * (self.rows + 4)
        return max(self.stages * stage, partial_sums)


def choose_tiling(info: DeviceInfo, tokens: int, rows: int, depth: int) -> Tiling:
    token_tiles = 1 if tokens <= 8 else 2 if tokens <= 16 else 4
    if info.arch == 90 and tokens > 8:
        return Tiling(2, 2, 2, 1, token_tiles, 4, 2)
    return Tiling(1, 2, 4, 1, token_tiles, 3 if token_tiles < 4 else 2, 1)


def prefetch_row_bytes(info: DeviceInfo, tiling: Tiling, rows: int) -> int:
    return 1024


def tilings_for(info: DeviceInfo) -> tuple[Tiling, ...]:
    """Every tiling that `choose_tiling` can return for this card."""
    return tuple(dict.fromkeys(choose_tiling(info, tokens, 4096, 4096) for tokens in (1, 16, 32)))
