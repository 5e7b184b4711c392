"""Real DLPack capsules for any memory: NumPy makes one, and fields are overwritten at dlpack.h's offsets."""

from __future__ import annotations

import ctypes
import struct
from types import SimpleNamespace
from typing import Any

import numpy as np

CPU, CUDA, MANAGED = 1, 2, 13
READ_ONLY, COPIED = 1, 2

_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12, "float8_e8m0fnu": 14}
_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_TENSOR_OFFSET = 32  # in a DLManagedTensorVersioned; a DLManagedTensor begins with its tensor
_VERSIONED_FIELDS = {"major": (0, "I"), "flags": (24, "Q")}
_TENSOR_FIELDS = {
    "data": (0, "Q"),
    "device_type": (8, "i"),
    "device_id": (12, "i"),
    "code": (20, "B"),
    "lanes": (22, "H"),
    "strides": (32, "Q"),
    "byte_offset": (40, "Q"),
}
_contents = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def overwrite(capsule: Any, **fields: int) -> Any:
    versioned = "dltensor_versioned" in repr(capsule)
    start = _contents(capsule, b"dltensor_versioned" if versioned else b"dltensor")
    for name, value in fields.items():
        if name in _TENSOR_FIELDS:
            offset, layout = _TENSOR_FIELDS[name]
            offset += _TENSOR_OFFSET * versioned
        else:
            assert versioned, f"an unversioned capsule has no {name}"
            offset, layout = _VERSIONED_FIELDS[name]
        ctypes.memmove(start + offset, struct.pack(layout, value), struct.calcsize(layout))
    return capsule


def capsule_of(array: Any, pointer: int, device: tuple[int, int], *, versioned: bool) -> Any:
    """It keeps `array` alive, and never reads its memory."""
    size = array.dtype.itemsize
    interface = {"version": 3, "data": (1, False), "shape": array.shape, "strides": array.strides}
    outline = np.asarray(SimpleNamespace(__array_interface__=interface | {"typestr": f"<u{size}"}, array=array))
    capsule = outline.__dlpack__(max_version=(1, 0) if versioned else None)
    code = _CODES.get(array.dtype.name) or _KINDS[array.dtype.kind]
    return overwrite(capsule, data=pointer, device_type=device[0], device_id=device[1], code=code)
