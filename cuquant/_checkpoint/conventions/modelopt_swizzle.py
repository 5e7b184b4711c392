"""Spotting a ModelOpt export made with `enable_swizzle_layout=True`: ModelOpt's nibbles with ComfyUI's scales.

Its header and shapes can be those of an export with row-major scales, so only the values tell. A block's scale follows
its largest value, so of two blocks in a row the one with the larger scale tends to have the smaller codes. That holds
even for Gaussian noise, and it is lost when the scales are read in the wrong order.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuquant._checkpoint.layers import Pool
from cuquant._runtime.checks import ceil_div
from cuquant._runtime.dtypes import UINT8

_TILE_ROWS, _TILE_BLOCKS, _BLOCK_BYTES = 128, 4, 8
_SAMPLED_LAYERS, _SAMPLED_BLOCKS = 8, 64  # of the first 128 rows: 64 KiB of codes from each layer
_DEVIATIONS = 8  # n fair votes lead by 8 sqrt(n) less than once in 10^13 (Hoeffding)


def _is_whole_tiles(data: Any, scales: Any) -> bool:
    if (data.dtype, data.ndim, scales.dtype.itemsize, scales.ndim) != (UINT8, 2, 1, 2):
        return False
    rows, blocks = scales.shape
    is_tiled = scales.size > 0 and rows % _TILE_ROWS == blocks % _TILE_BLOCKS == 0
    return bool(is_tiled and data.shape == (rows, blocks * _BLOCK_BYTES))


def _order(values: NDArray[Any]) -> NDArray[np.int16]:
    """Whether the first or the second is larger, in each pair of neighbours."""
    order: NDArray[np.int16] = np.sign(values[:, ::2].astype(np.int16) - values[:, 1::2].astype(np.int16))
    return order


def _votes(data: NDArray[np.uint8], scales: NDArray[Any]) -> tuple[int, int, int]:
    """The pairs of blocks, and how far their codes go with the scales when read as row-major and as swizzled."""
    scale_bytes = scales[:_TILE_ROWS].view(UINT8)  # positive floats sort as their bytes do
    blocks = min(scales.shape[1], _SAMPLED_BLOCKS)
    codes = data[:_TILE_ROWS, : blocks * _BLOCK_BYTES].reshape(_TILE_ROWS, blocks, _BLOCK_BYTES)
    fullness = _order(((codes & 7) + (codes >> 4 & 7)).sum(axis=2))
    # A tile holds rows 0, 32, 64 and 96, then rows 1, 33, 65 and 97, and so on.
    tiles = scale_bytes.reshape(-1, 32, 4, _TILE_BLOCKS)[: blocks // _TILE_BLOCKS]
    readings = scale_bytes[:, :blocks], tiles.transpose(2, 1, 0, 3).reshape(_TILE_ROWS, blocks)
    row_major, swizzled = (int((fullness * _order(reading)).sum()) for reading in readings)
    return fullness.size, row_major, swizzled


def is_swizzled(pool: Pool, path: Path) -> bool:
    """True only beyond doubt. ModelOpt swizzles all of a file's layers, so a few speak for the rest."""
    stored: dict[str, Any] = {name: entry.tensor for name, entry in pool.entries.items() if entry.path == path}
    names = (name.removesuffix("_scale_2") for name in stored if name.endswith("weight_scale_2"))
    layers = [(stored[name], stored[f"{name}_scale"]) for name in names if {name, f"{name}_scale"} <= stored.keys()]
    layers = [layer for layer in layers if _is_whole_tiles(*layer)]
    if not layers:
        return False
    votes = [_votes(*layer) for layer in layers[:: ceil_div(len(layers), _SAMPLED_LAYERS)]]
    pairs, row_major, swizzled = map(sum, zip(*votes, strict=True))
    # Either sign counts: blocks too small for the least scale have small scales and small codes.
    return bool(abs(swizzled) - abs(row_major) > _DEVIATIONS * math.sqrt(pairs))
