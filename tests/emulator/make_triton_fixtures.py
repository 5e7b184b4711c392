"""Write fixtures/triton.json.xz: PTX from a compiler that shares no code or author with the emulator.

Run this file by its path, in an environment that has triton==3.6.0. It needs no GPU.
"""

import json
import lzma
import os
from pathlib import Path

os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # or the PTX would name this checkout's path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def matmul(
    a, b, out, depth, COLUMNS: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
    B_BY_COLUMN: tl.constexpr, OPERAND: tl.constexpr,
):  # fmt: skip
    tiles_across = COLUMNS // TILE
    rows = tl.program_id(0) // tiles_across * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(0) % tiles_across * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.int32 if OPERAND.is_int() else tl.float32)
    for start in range(0, depth, STEP):
        inner = start + tl.arange(0, STEP)
        b_offsets = columns * depth + inner[:, None] if B_BY_COLUMN else inner[:, None] * COLUMNS + columns
        left = tl.load(a + rows * depth + inner[None, :], mask=inner[None, :] < depth, other=0)
        right = tl.load(b + b_offsets, mask=inner[:, None] < depth, other=0)
        total += tl.dot(left.to(OPERAND), right.to(OPERAND))
    tl.store(out + rows * COLUMNS + columns, total.to(out.dtype.element_ty))


@triton.jit
def attention(q, k, v, out, length, WIDTH: tl.constexpr, TILE: tl.constexpr):
    features = tl.arange(0, WIDTH)[None, :]
    own = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None] * WIDTH + features
    queries = tl.load(q + own)
    peak = tl.full((TILE, 1), float("-inf"), tl.float32)
    mass = tl.zeros((TILE, 1), tl.float32)
    total = tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, length, TILE):
        theirs = (start + tl.arange(0, TILE))[:, None] * WIDTH + features
        scores = tl.dot(queries, tl.trans(tl.load(k + theirs))) * WIDTH**-0.5
        raised = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp(scores - raised), tl.exp(peak - raised)
        mass = mass * decay + tl.sum(weights, 1, keep_dims=True)
        total = total * decay + tl.dot(weights.to(v.dtype.element_ty), tl.load(v + theirs))
        peak = raised
    tl.store(out + own, total / mass)


TRITON_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "int8": "i8", "int32": "i32"}

# Types of a, b and out; whether b is stored by column; the tile; the step along k.
MATMULS = [
    (("float16", "float16", "float32"), False, 64, 32),
    (("float16", "float16", "float16"), True, 64, 64),
    (("float16", "float16", "float32"), True, 32, 16),
    (("float16", "float16", "float32"), False, 16, 16),
    (("bfloat16", "bfloat16", "float32"), True, 64, 32),
    (("bfloat16", "bfloat16", "bfloat16"), False, 32, 32),
    (("float16", "int8", "float32"), False, 64, 32),
    (("float16", "int8", "float32"), True, 32, 64),
    (("int8", "bfloat16", "float32"), True, 64, 32),
    (("int8", "int8", "int32"), True, 64, 64),
    (("int8", "int8", "int32"), True, 32, 32),
    (("int8", "int8", "int32"), False, 64, 32),
]


def build(kernel, dtypes, constants):
    types = [f"*{TRITON_TYPES[dtype]}" for dtype in dtypes] + ["i32"]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(types))}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", 80, 32),
        options={"num_warps": 4, "num_stages": 3},
    )
    return {
        "entry": compiled.metadata.name,
        "dtypes": dtypes,
        "tile": constants["TILE"],
        "shared_bytes": compiled.metadata.shared,
        "ptx": compiled.asm["ptx"],
    }


def main():
    kernels = {}
    for dtypes, by_column, tile, step in MATMULS:
        operand = tl.int8 if "int32" in dtypes else tl.bfloat16 if "bfloat16" in dtypes else tl.float16
        constants = {"COLUMNS": 64, "TILE": tile, "STEP": step, "B_BY_COLUMN": by_column, "OPERAND": operand}
        name = f"matmul-{'-'.join(dtypes)}-{'nk' if by_column else 'kn'}-{tile}x{step}"
        kernels[name] = build(matmul, dtypes, constants) | {"by_column": by_column}
    for dtype in ("float16", "bfloat16"):
        kernels[f"attention-{dtype}"] = build(attention, (dtype,) * 3 + ("float32",), {"WIDTH": 64, "TILE": 64})
    text = json.dumps({"triton": triton.__version__, "kernels": kernels})
    (Path(__file__).parent / "fixtures" / "triton.json.xz").write_bytes(lzma.compress(text.encode()))


if __name__ == "__main__":
    main()
