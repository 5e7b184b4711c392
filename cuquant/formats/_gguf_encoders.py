"""Rounding to GGUF's blocks. Each encoder turns float32 (blocks, values) into uint8 (blocks, bytes)."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cuquant.formats._base import Floats

ENCODERS: dict[str, Callable[[Floats], NDArray[np.uint8]]] = {}
