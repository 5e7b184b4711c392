"""The dtypes that ops take, and their names in CUDA."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = "np.dtype[Any]"

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT64: DType = np.dtype(np.float64)
E4M3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
UINT8: DType = np.dtype(np.uint8)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)

FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
INDICES = (INT64, INT32)

CUDA_NAMES: dict[DType, str] = {
    FLOAT32: "f32",
    FLOAT16: "f16",
    BFLOAT16: "bf16",
    FLOAT64: "f64",
    UINT8: "u8",
    INT8: "i8",
    INT32: "i32",
    INT64: "i64",
    np.dtype(np.uint32): "u32",
    np.dtype(np.uint64): "u64",
}


@functools.cache  # a dtype works its name out anew each time
def storable(dtype: DType) -> DType:
    """The dtype that the backend's arrays hold such values in: CuPy has no 8-bit floats, so those are bytes."""
    return UINT8 if dtype.name.startswith("float8") else dtype


def listed(choices: Sequence[object]) -> str:
    """Alternatives for a message: "a, b or c"."""
    *others, last = (str(choice) for choice in choices)
    return f"{', '.join(others)} or {last}" if others else last


def dtype_among(dtype: Any, allowed: Sequence[DType]) -> DType:
    """The NumPy dtype for a `dtype=` argument: a NumPy or torch dtype, or its name."""
    is_named = isinstance(dtype, str) or type(dtype).__module__ == "torch"
    try:
        resolved: DType | None = np.dtype(str(dtype).removeprefix("torch.") if is_named else dtype)
    except (TypeError, ValueError):
        resolved = None
    if resolved is None or resolved not in allowed:
        raise TypeError(f"dtype must be {listed(allowed)}, got {repr(dtype) if resolved is None else resolved}")
    return resolved


def float_dtype(dtype: Any) -> DType:
    return dtype_among(dtype, FLOATS)
