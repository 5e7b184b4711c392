"""Encoding, on the host."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuquant._runtime.call import Call
from cuquant._runtime.dtypes import FLOATS
from cuquant._runtime.libraries import TORCH, wrap
from cuquant.formats._base import Format, resolve, slabs
from cuquant.formats._qtensor import QTensor


def _require_finite(x: NDArray[Any]) -> None:
    for start, stop in slabs(x.size, 1):
        finite = np.isfinite(x.reshape(-1)[start:stop])
        if not finite.all():
            index = tuple(map(int, np.unravel_index(start + int(np.argmin(finite)), x.shape)))
            raise ValueError(f"x must be finite, got {x[index]} at index {index}")


def quantize(x: Any, format: Format | str) -> QTensor:
    """Encode a host array by the rule of the format's home library.

    `format` is an object from `cuquant.formats` or a name such as "nf4". The result decodes to `x`'s dtype
    by default, and holds torch tensors if `x` is one. NaN and infinity are errors.
    """
    format = resolve(format)
    if not format.encodes:
        raise ValueError(f"{format.name} only decodes: quantize with its home library, or choose another format")
    source = wrap(x, "x").require_dtype("x", FLOATS)
    format.stored(source.shape)
    if source.device is not None:
        raise ValueError(
            f"x must be on the host, where quantize runs, got an array on {source.device_name}: "
            "copy it there, and move the result back with .to()"
        )
    values = Call({"x": source}, differentiable=False).packed(source).numpy()
    _require_finite(values)
    with np.errstate(all="ignore"):
        arrays = format.encode(values)
    if source.library is TORCH:
        arrays = {name: TORCH.from_numpy(array) for name, array in arrays.items()}
    return QTensor(format, source.shape, dtype=source.dtype, **arrays)
