"""A plain array of floats, as a format. It has no name: callers pass the array itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from cuquant._runtime.arguments import Struct, reads
from cuquant._runtime.array import Array
from cuquant._runtime.dtypes import CUDA_NAMES, FLOATS
from cuquant.formats._base import Floats, Format, HostArrays, Shape, Stored


@dataclass(frozen=True)
class Dense(Format):
    def stored(self, shape: Shape) -> dict[str, Stored]:
        return {"data": Stored(FLOATS, shape)}

    def granule(self, shape: Shape) -> int:
        return 1

    def decode(self, arrays: HostArrays, shape: Shape, start: int, stop: int) -> Floats:
        return arrays["data"].reshape(-1)[start:stop].astype(np.float32)

    def decoder(self, arrays: Mapping[str, Array], shape: Shape) -> Struct:
        return Struct(f"Dense<{CUDA_NAMES[arrays['data'].dtype]}>", (reads(arrays["data"]),), "formats/dense.cuh")

    def has_runs(self, shape: Shape, length: int) -> bool:
        return True
