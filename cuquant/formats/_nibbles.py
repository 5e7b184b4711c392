"""Two 4-bit codes to a byte, on the host."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuquant.formats._base import Floats


def pair_table(values: Floats, *, high_first: bool) -> NDArray[np.uint64]:
    """For each byte, its two values in one word, so that one lookup decodes both."""
    high, low = np.divmod(np.arange(256), 16)
    order = (high, low) if high_first else (low, high)
    return np.stack([values[codes] for codes in order], axis=1).astype(np.float32).view(np.uint64).ravel()


def look_up_pairs(table: NDArray[np.uint64], data: NDArray[Any]) -> Floats:
    """The values of `data`'s bytes; the last axis doubles."""
    return table.take(data.view(np.uint8), mode="wrap").view(np.float32)  # "wrap" skips the bounds check


def pack_nibbles(codes: NDArray[np.uint8], *, high_first: bool, spare: int = 0) -> NDArray[np.uint8]:
    """Pack along the last axis. `spare` fills the last byte if the length is odd."""
    if codes.shape[-1] % 2:
        codes = np.concatenate([codes, np.full((*codes.shape[:-1], 1), spare, np.uint8)], axis=-1)
    even, odd = codes[..., 0::2], codes[..., 1::2]
    return (even << 4 | odd if high_first else odd << 4 | even).astype(np.uint8, copy=False)
