"""For each op: its inputs, its call, its traffic and its reference."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

import cuquant
from cuquant._runtime.dtypes import CUDA_NAMES, FLOAT32, DType
from cuquant.bench import inputs
from cuquant.bench.accuracy import WrongResultError, require_close, require_written, spread_rows, tolerance
from cuquant.formats import Int4
from cuquant.formats._base import Format, HostArrays, Shape

Arrays: TypeAlias = Mapping[str, Any]
Step: TypeAlias = Callable[[], Sequence[Any]]  # runs the op once and returns its results
Download: TypeAlias = Callable[[Any], NDArray[Any]]

_CHECKED_VALUES = 1 << 21  # a reference of this size takes some tens of milliseconds
_LEAST_CHECKED_ROWS = 128
# Of the weight's RMS: four bits leave about 0.1, and two about 0.3.
_QUANTIZATION_NOISE, _TWO_BIT_NOISE = 0.25, 0.5


def _checked_rows(rows: int, row_values: int) -> NDArray[np.intp]:
    return spread_rows(rows, max(_CHECKED_VALUES // row_values, _LEAST_CHECKED_ROWS))


def _download_rows(array: Any, rows: NDArray[np.intp], download: Download) -> NDArray[Any]:
    if len(rows) == array.shape[0]:
        return download(array)
    return np.concatenate([download(array[row : row + 1]) for row in rows.tolist()])


def format_label(format: Format) -> str:
    """The format's name, and the options in which it differs from the default."""
    words, default = [format.name], type(format)()
    for name, value in vars(format).items():
        if value != getattr(default, name):
            words.append(name if value is True else value if isinstance(value, str) else f"{name}={value}")
    return " ".join(words)


@dataclass(frozen=True, kw_only=True)
class Case(ABC):
    dtype: DType
    target_us: float | None = None  # on an H100
    target_share: float | None = None  # of the copy bandwidth, on an H100

    op: ClassVar[str]
    axes: ClassVar[str]
    launch_bound: ClassVar[bool] = False  # short enough for launch costs to matter

    @property
    @abstractmethod
    def variant(self) -> str: ...

    @property
    @abstractmethod
    def sizes(self) -> str: ...

    @property
    @abstractmethod
    def bytes_read(self) -> int:
        """Each input once: the least that any kernel must read."""

    @property
    def bytes_written(self) -> int:
        return sum(map(math.prod, self.outputs().values())) * self.dtype.itemsize

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + self.bytes_written

    @property
    def flops(self) -> int | None:
        return None

    @abstractmethod
    def inputs(self) -> HostArrays: ...

    @abstractmethod
    def outputs(self) -> dict[str, Shape]:
        """The `out=` arrays. A case that works in place, or allocates, has none."""

    @abstractmethod
    def bind(self, arrays: Arrays) -> Step:
        """Our call, over one set of the inputs and outputs."""

    @abstractmethod
    def check(self, given: HostArrays, results: Sequence[Any], download: Download, roundings: int) -> float:
        """The error. Raises WrongResultError if `roundings` roundings to the dtype do not explain it."""

    def identity(self) -> dict[str, str]:
        return {"op": self.op, "variant": self.variant, "shape": self.sizes, "dtype": CUDA_NAMES[self.dtype]}


@dataclass(frozen=True)
class Dequantize(Case):
    format: Format
    shape: tuple[int, int]
    # The host path is its own reference, so there the weight is a quantized matrix that it must also resemble.
    round_trip: bool = False
    allocates: bool = False  # its result, as the peers on a CPU must

    op = "dequantize"
    axes = "N x K"

    @property
    def variant(self) -> str:
        return format_label(self.format) + " allocating" * self.allocates

    @property
    def sizes(self) -> str:
        return "x".join(map(str, self.shape))

    @property
    def bytes_read(self) -> int:
        return inputs.weight_bytes(self.format, self.shape, self.dtype)

    @property
    def bytes_written(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def inputs(self) -> HostArrays:
        if self.round_trip:
            return cuquant.quantize(inputs.normal(self.shape, self.dtype), self.format).arrays
        return inputs.random_weight(self.format, self.shape, self.dtype)

    def outputs(self) -> dict[str, Shape]:
        return {} if self.allocates else {"out": self.shape}

    def bind(self, arrays: Arrays) -> Step:
        stored = {name: array for name, array in arrays.items() if name != "out"}
        w, out = cuquant.QTensor(self.format, self.shape, dtype=self.dtype, **stored), arrays.get("out")
        return lambda: [cuquant.dequantize(w, out=out)]

    def check(self, given: HostArrays, results: Sequence[Any], download: Download, roundings: int) -> float:
        rows, columns = _checked_rows(*self.shape), self.shape[1]
        result = _download_rows(results[0], rows, download)
        decoded = [self.format.decode(given, self.shape, row * columns, (row + 1) * columns) for row in rows.tolist()]
        allowed = 0.0 if roundings == 1 else tolerance(self.dtype, roundings)  # one rounding has one answer
        error = require_close(result, np.stack(decoded).astype(self.dtype), allowed)
        if self.round_trip:
            source = inputs.normal(self.shape, self.dtype)[rows].astype(np.float64)
            noise = np.linalg.norm(result.astype(np.float64) - source) / np.linalg.norm(source)
            bits = 8 * self.bytes_read / math.prod(self.shape)
            if noise > (_QUANTIZATION_NOISE if bits >= 3 else _TWO_BIT_NOISE):
                raise WrongResultError(f"the result is {noise:.0%} away from the matrix that was quantized")
        return error


@dataclass(frozen=True)
class MatmulInt4(Case):
    tokens: int
    shape: tuple[int, int]
    group_size: int = 128

    op = "matmul_int4"
    axes = "M x N x K"
    launch_bound = True

    @property
    def variant(self) -> str:
        return f"g{self.group_size}"

    @property
    def sizes(self) -> str:
        return "x".join(map(str, (self.tokens, *self.shape)))

    @property
    def bytes_read(self) -> int:
        activations = self.tokens * self.shape[1] * self.dtype.itemsize
        return activations + inputs.weight_bytes(Int4(self.group_size), self.shape, self.dtype)

    @property
    def flops(self) -> int:
        return 2 * self.tokens * math.prod(self.shape)

    def inputs(self) -> HostArrays:
        weight = inputs.random_weight(Int4(self.group_size), self.shape, self.dtype)
        return {"x": inputs.normal((self.tokens, self.shape[1]), self.dtype), **weight}

    def outputs(self) -> dict[str, Shape]:
        return {"out": (self.tokens, self.shape[0])}

    def bind(self, arrays: Arrays) -> Step:
        x, data, scales, out = (arrays[name] for name in ("x", "data", "scales", "out"))
        return lambda: [cuquant.matmul_int4(x, data, scales, group_size=self.group_size, out=out)]

    def check(self, given: HostArrays, results: Sequence[Any], download: Download, roundings: int) -> float:
        result, rows = download(results[0]), _checked_rows(*self.shape)
        require_written(result)
        signed = given["data"][rows].view(np.int8)
        codes = np.stack([signed << 4 >> 4, signed >> 4], axis=-1).reshape(len(rows), -1, self.group_size)
        weights = (codes * given["scales"][rows, :, None].astype(np.float64)).reshape(len(rows), -1)
        reference = given["x"].astype(np.float64) @ weights.T
        return require_close(result[:, rows], reference, tolerance(self.dtype, roundings))


@dataclass(frozen=True)
class QkNormRope(Case):
    tokens: int
    q_heads: int = 32
    k_heads: int = 8
    dim: int = 128
    interleaved: bool = False
    in_place: bool = False  # on q and k as views of one packed QKV buffer

    op = "qk_norm_rope"
    axes = "tokens x heads x size"
    eps: ClassVar[float] = 1e-6

    @property
    def variant(self) -> str:
        return ("interleaved" if self.interleaved else "split") + " in QKV" * self.in_place

    @property
    def sizes(self) -> str:
        return f"{self.tokens}x{self.q_heads}+{self.k_heads}x{self.dim}"

    @property
    def bytes_read(self) -> int:
        table, weights = self.tokens * self.dim * FLOAT32.itemsize, 2 * self.dim * self.dtype.itemsize
        return self.bytes_written + table + weights

    @property
    def bytes_written(self) -> int:
        return self.tokens * (self.q_heads + self.k_heads) * self.dim * self.dtype.itemsize

    def _shape(self, heads: int) -> Shape:
        return self.tokens, heads, self.dim

    def _split(self, qkv: Any) -> tuple[Any, Any, Any]:
        end = self.q_heads + self.k_heads
        return qkv[:, : self.q_heads], qkv[:, self.q_heads : end], qkv[:, end:]

    def inputs(self) -> HostArrays:
        angles = np.arange(self.tokens)[:, None] * 1e4 ** (np.arange(0, -self.dim, -2) / self.dim)
        heads = {"qkv": self.q_heads + 2 * self.k_heads} if self.in_place else {"q": self.q_heads, "k": self.k_heads}
        return {
            **{name: inputs.normal(self._shape(count), self.dtype, ord(name[0])) for name, count in heads.items()},
            "table": np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32),
            # Near 1, so that data which is rewritten in place hundreds of times does not decay to zeros.
            "q_weight": inputs.uniform((self.dim,), self.dtype, 0.875, 1.125, seed=1),
            "k_weight": inputs.uniform((self.dim,), self.dtype, 0.875, 1.125, seed=2),
        }

    def outputs(self) -> dict[str, Shape]:
        return {} if self.in_place else {"q_out": self._shape(self.q_heads), "k_out": self._shape(self.k_heads)}

    def bind(self, arrays: Arrays) -> Step:
        q, k = self._split(arrays["qkv"])[:2] if self.in_place else (arrays["q"], arrays["k"])
        out = (q, k) if self.in_place else (arrays["q_out"], arrays["k_out"])
        table, weights = arrays["table"], {name: arrays[name] for name in ("q_weight", "k_weight")}

        def step() -> Sequence[Any]:
            cuquant.qk_norm_rope(q, k, table, eps=self.eps, interleaved=self.interleaved, out=out, **weights)
            return [arrays["qkv"]] if self.in_place else out

        return step

    def _reference(self, heads: NDArray[Any], weight: NDArray[Any], table: NDArray[Any]) -> NDArray[np.float64]:
        x = heads.astype(np.float64)
        x *= weight.astype(np.float64) / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.eps)
        a, b = (x[..., 0::2], x[..., 1::2]) if self.interleaved else np.split(x, 2, axis=-1)
        rotated = (a + 1j * b) * (table[0] + 1j * table[1])[:, None]
        a[...], b[...] = rotated.real, rotated.imag
        return x

    def check(self, given: HostArrays, results: Sequence[Any], download: Download, roundings: int) -> float:
        rows = _checked_rows(self.tokens, (self.q_heads + self.k_heads) * self.dim)
        after = [_download_rows(result, rows, download) for result in results]
        if self.in_place:
            before, after = list(self._split(given["qkv"][rows])), list(self._split(after[0]))
            if not np.array_equal(before.pop(), after.pop()):
                raise WrongResultError("v, which shares the buffer, was changed")
        else:
            before = [given["q"][rows], given["k"][rows]]
        table, allowed = given["table"][:, rows], tolerance(self.dtype, roundings)
        return max(
            require_close(result, self._reference(heads, given[weight], table), allowed)
            for result, heads, weight in zip(after, before, ("q_weight", "k_weight"), strict=True)
        )
