"""Decoding on the host, a slab at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuquant.formats._base import Format, HostArrays, slabs


def decode_on_host(format: Format, arrays: HostArrays, out: NDArray[Any]) -> None:
    flat = out.reshape(-1)
    with np.errstate(all="ignore"):
        for start, stop in slabs(out.size, format.granule(out.shape)):
            flat[start:stop] = format.decode(arrays, out.shape, start, stop)
