"""Products in NumPy: slabs of the weight are decoded and handed to BLAS."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuquant.formats._base import Format, HostArrays, as_matrix, row_slabs

_HOST_SLAB_VALUES = 1 << 20  # large enough for BLAS to reach its speed


def multiply_on_host(
    format: Format, arrays: HostArrays, x: NDArray[Any], bias: NDArray[Any] | None, out: NDArray[Any]
) -> None:
    (tokens, rows), depth = as_matrix(out.shape), x.shape[-1]
    matrix = np.ascontiguousarray(x, np.float32).reshape(tokens, depth)
    result = out.reshape(tokens, rows)
    with np.errstate(all="ignore"):
        if depth == 0:
            result[...] = 0 if bias is None else bias.astype(np.float32)
        for slab in row_slabs(rows, depth, _HOST_SLAB_VALUES):
            weights = format.decode(arrays, (rows, depth), slab.start * depth, slab.stop * depth)
            sums = matrix @ weights.reshape(-1, depth).T
            result[:, slab] = sums if bias is None else sums + bias[slab].astype(np.float32)
