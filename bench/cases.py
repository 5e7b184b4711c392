"""The case table. Every row is both checked and timed."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from cuquant._runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from cuquant.bench.workloads import Case, Dequantize, MatmulInt4, QkNormRope
from cuquant.formats import NF4, NVFP4
from cuquant.formats._base import FORMATS, Format, fitting_shape, resolve

OPS = (Dequantize.op, MatmulInt4.op, QkNormRope.op)

_STREAMING_TARGET = 0.9
_MATMUL_TARGETS_US = {(4096, 4096): 5.5, (28672, 4096): 24.5, (4096, 14336): 13.5, (8192, 28672): 46.5}
_ROPE_LAYOUTS = ((False, False), (True, False), (False, True))  # (interleaved, in place)
# Every format stores its results through the same code, so only these are timed in all three dtypes.
_IN_EVERY_DTYPE = ("codebook8", "fp4", "int4", "nf4", "nvfp4")
_BESIDE_CPU_PEERS = ("q4_0", "q8_0", "q4_k", "q6_k", "nf4")


def _formats() -> Iterator[tuple[Format, DType]]:
    formats = [*(format() for format in FORMATS.values()), NF4(nested=True), NVFP4("comfyui")]
    for format in sorted(formats, key=lambda format: format.name):
        for dtype in (BFLOAT16, FLOAT16, FLOAT32) if format.name in _IN_EVERY_DTYPE else (BFLOAT16,):
            yield format, dtype


def _gpu_cases() -> Iterator[Case]:
    for format, dtype in _formats():
        yield Dequantize(format, fitting_shape(format, (4096, 14336)), dtype=dtype, target_share=_STREAMING_TARGET)
    yield Dequantize(NF4(), (8192, 28672), dtype=BFLOAT16, target_share=_STREAMING_TARGET)
    for shape, target in _MATMUL_TARGETS_US.items():
        for tokens in (1, 8, 16):
            yield MatmulInt4(tokens, shape, dtype=BFLOAT16, target_us=target)
    for dtype, token_counts in ((BFLOAT16, (32, 64, 256)), (FLOAT16, (1, 16)), (FLOAT32, (1, 16))):
        for tokens in token_counts:
            yield MatmulInt4(tokens, (4096, 14336), dtype=dtype)
    for interleaved, in_place in _ROPE_LAYOUTS:
        yield QkNormRope(
            8192, interleaved=interleaved, in_place=in_place, dtype=BFLOAT16, target_share=_STREAMING_TARGET
        )


def _cpu_cases() -> Iterator[Case]:
    for format, dtype in _formats():
        yield Dequantize(format, fitting_shape(format, (512, 4096)), round_trip=format.encodes, dtype=dtype)
    for tokens in (1, 8, 16):
        yield MatmulInt4(tokens, (2048, 4096), dtype=BFLOAT16)
    yield MatmulInt4(1, (2048, 4096), dtype=FLOAT32)
    for interleaved, in_place in _ROPE_LAYOUTS:
        yield QkNormRope(512, interleaved=interleaved, in_place=in_place, dtype=BFLOAT16)
    for name in _BESIDE_CPU_PEERS:  # last, so that they and the peers meet the same load on the machine
        yield Dequantize(resolve(name), (4096, 4096), allocates=True, dtype=FLOAT32)


def cases(*, gpu: bool, ops: Collection[str] = OPS) -> list[Case]:
    return [case for case in (_gpu_cases() if gpu else _cpu_cases()) if case.op in ops]
