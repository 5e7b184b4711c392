"""What GPTQ, AWQ and compressed-tensors' integers share: `(code - zero) * scale`, by groups of a row's columns."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuquant._runtime import checks
from cuquant._runtime.arguments import Struct, reads
from cuquant._runtime.array import Array
from cuquant._runtime.checks import ceil_div
from cuquant._runtime.dtypes import listed
from cuquant.formats._base import Floats, Format, HostArrays, Shape, as_matrix
from cuquant.formats._bit_packing import Codes
from cuquant.formats._feeds import scale_span


def integer_among(value: Any, name: str, choices: Sequence[int]) -> int:
    number = checks.integer(value, name)
    if number not in choices:
        raise ValueError(f"{name} must be {listed(choices)}, got {number}")
    return number


def checked_group_size(value: Any) -> int:
    size = checks.integer(value, "group_size", minimum=1)
    if size >= 2**31:
        raise ValueError(f"group_size must be below 2**31, got {size}")
    return size


class Grouped(Format):
    """Column `k` is in group `k // group_size`, or `g_idx[k]` if the weight has that array.

    A subclass says where its codes, zero points and scales lie.
    """

    group_size: int | None

    def __post_init__(self) -> None:
        # Checkpoints' configurations spell "whole rows" as -1.
        is_whole = self.group_size is None or checks.integer(self.group_size, "group_size") == -1
        object.__setattr__(self, "group_size", None if is_whole else checked_group_size(self.group_size))

    @abstractmethod
    def unpack_rows(self, arrays: HostArrays, shape: Shape, rows: slice) -> tuple[Codes, Codes, NDArray[Any]]:
        """The codes `(rows, K)`, then the zero points and the scales, which broadcast to `(rows, groups)`."""

    @abstractmethod
    def layout(self, arrays: Mapping[str, Array], shape: Shape) -> Struct:
        """The same in CUDA: see `kernels_cu/formats/grouped.cuh`."""

    def groups(self, columns: int) -> int:
        return 1 if self.group_size is None else ceil_div(columns, self.group_size)

    def per_column(self, per_group: NDArray[Any], columns: int, g_idx: NDArray[Any] | None = None) -> Floats:
        widened = per_group.astype(np.float32)
        if widened.shape[1] == 1:
            return widened
        if g_idx is not None:
            return widened.take(g_idx.reshape(-1), axis=1)
        return np.repeat(widened, self.group_size or columns, axis=1)[:, :columns]

    def decode(self, arrays: HostArrays, shape: Shape, start: int, stop: int) -> Floats:
        columns = as_matrix(shape)[1]
        g_idx, groups = arrays.get("g_idx"), self.groups(columns)
        if g_idx is not None and (outside := g_idx[(g_idx < 0) | (g_idx >= groups)]).size:
            raise IndexError(f"g_idx must be at least 0 and below {groups}, the number of groups, got {outside[0]}")
        codes, zeros, scales = self.unpack_rows(arrays, shape, slice(start // columns, stop // columns))
        values = codes.astype(np.float32, order="C")
        values -= self.per_column(zeros, columns, g_idx)
        values *= self.per_column(scales, columns, g_idx)
        return values.reshape(-1)

    def decoder(self, arrays: Mapping[str, Array], shape: Shape) -> Struct:
        layout = self.layout(arrays, shape)
        if "g_idx" not in arrays:
            return Struct(f"AdjacentGroups<{self.group_size or 0}, {layout.type}>", (layout,), layout.header)
        fields = (layout, reads(arrays["g_idx"]), np.int64(self.groups(shape[-1])))
        return Struct(f"IndexedGroups<{layout.type}>", fields, layout.header)

    def _span(self, arrays: Mapping[str, Array], shape: Shape) -> int | None:
        return None if "g_idx" in arrays else scale_span(shape[-1], self.group_size)

    def has_runs(self, shape: Shape, length: int) -> bool:
        return shape[-1] % length == 0 and (self.group_size or 0) % length == 0
