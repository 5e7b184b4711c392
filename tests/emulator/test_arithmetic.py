"""Instructions against Python's unbounded integers and exact fractions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.probes import THREADS, all_probes, scalar_probe
from tests.emulator.replay import emulate

PROBES = all_probes()


def evaluate(snippets, inputs):
    """One list of results per snippet."""
    padded = np.resize(inputs, (math.ceil(len(inputs) / THREADS) * THREADS, 3))
    return emulate(scalar_probe(list(snippets), padded))[: len(inputs)].T.tolist()


def signed(x, bits=32):
    return (x + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def truncated(a, b):
    return math.trunc(Fraction(a, b))


def permuted(a, b, selector):
    pool = (b << 32 | a).to_bytes(8, "little")
    nibbles = [selector >> shift & 15 for shift in (0, 4, 8, 12)]
    return int.from_bytes(bytes(pool[n] if n < 8 else 255 * (pool[n - 8] > 127) for n in nibbles), "little")


def inserted(a, start, length):
    field = range(start % 256, start % 256 + length % 256)
    return sum((a >> bit - field.start if bit in field else ~a >> bit) % 2 << bit for bit in range(32))


INTEGERS = {
    32: {
        "prmt.b32 %0, %1, %2, %3": permuted,
        "prmt.b32 %0, %1, %2, 0xF7C4": lambda a, b, c: permuted(a, b, 0xF7C4),
        "lop3.b32 %0, %1, %2, %3, 0xEA": lambda a, b, c: a & b | c,
        "lop3.b32 %0, %1, %2, %3, 0x35": lambda a, b, c: ~(a & b | ~a & c),
        "dp4a.u32.u32 %0, %1, %2, %3": lambda a, b, c: c + sum(map(int.__mul__, a.to_bytes(4), b.to_bytes(4))),
        "dp4a.s32.s32 %0, %1, %2, %3": lambda a, b, c: (
            c + sum(signed(a >> bit, 8) * signed(b >> bit, 8) for bit in (0, 8, 16, 24))
        ),
        "dp2a.lo.u32.u32 %0, %1, %2, %3": lambda a, b, c: c + a % 65536 * (b % 256) + a // 65536 * (b // 256 % 256),
        "dp2a.hi.u32.u32 %0, %1, %2, %3": lambda a, b, c: c + a % 65536 * ((b >> 16) % 256) + a // 65536 * (b >> 24),
        "shf.l.wrap.b32 %0, %1, %2, %3": lambda a, b, c: (b << 32 | a) << c % 32 >> 32,
        "shf.r.clamp.b32 %0, %1, %2, %3": lambda a, b, c: (b << 32 | a) >> min(c, 32),
        "shl.b32 %0, %1, %2": lambda a, b, c: a << min(b, 32),
        "shr.s32 %0, %1, %2": lambda a, b, c: signed(a) >> b,
        "bfe.u32 %0, %1, %2, %3": lambda a, b, c: (a >> b % 256) % (1 << c % 256),
        "bfe.s32 %0, %1, %2, %3": lambda a, b, c: c % 256 and signed(signed(a) >> b % 256, c % 256),
        "not.b32 w, %1; bfi.b32 %0, %1, w, %2, %3": inserted,
        "mad.hi.s32 %0, %1, %2, %3": lambda a, b, c: (signed(a) * signed(b) >> 32) + c,
        "or.b32 w, %2, 2; div.s32 %0, %1, w": lambda a, b, c: truncated(signed(a), signed(b | 2)),
        "or.b32 w, %2, 2; rem.s32 %0, %1, w": lambda a, b, c: int(math.fmod(signed(a), signed(b | 2))),
        "min.s32 %0, %1, %2": lambda a, b, c: min(signed(a), signed(b)),
        "setp.lt.s32 p, %1, %2; selp.b32 %0, %3, 9, p": lambda a, b, c: c if signed(a) < signed(b) else 9,
        "clz.b32 %0, %1": lambda a, b, c: 32 - a.bit_length(),
        "brev.b32 %0, %1": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
        "cvt.s32.s8 %0, %1": lambda a, b, c: signed(a, 8),
        "cvt.sat.s8.s32 %0, %1": lambda a, b, c: min(max(signed(a), -128), 127),
        "mov.b32 {h, g}, %1; mov.b32 %0, {g, h}": lambda a, b, c: a << 16 | a >> 16,
        "mov.b32 {h, g}, %1; mul.wide.s16 %0, h, g": lambda a, b, c: signed(a, 16) * signed(a >> 16, 16),
    },
    64: {
        "mul.hi.u64 %0, %1, %2": lambda a, b, c: a * b >> 64,
        "mul.hi.s64 %0, %1, %2": lambda a, b, c: signed(a, 64) * signed(b, 64) >> 64,
        "or.b64 %0, %2, 2; div.s64 %0, %1, %0": lambda a, b, c: truncated(signed(a, 64), signed(b | 2, 64)),
        "cvt.u32.u64 w, %2; shr.s64 %0, %1, w": lambda a, b, c: signed(a, 64) >> b % 2**32,
        "cvt.u32.u64 w, %1; mad.wide.s32 %0, w, -3, %3": lambda a, b, c: signed(a) * -3 + c,
    },
}


@pytest.mark.parametrize("bits", INTEGERS)
def test_integer_instructions(bits):
    inputs, cases = PROBES[f"int{bits}"].inputs, INTEGERS[bits]
    for (snippet, rule), results in zip(cases.items(), evaluate(cases, inputs), strict=True):
        assert results == [rule(*row) % (1 << bits) for row in inputs.tolist()], snippet


def nearest(exact, dtype):
    limits = ml_dtypes.finfo(dtype)
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, int(limits.minexp)) - int(limits.nmant))
    rounded = round(exact / unit) * unit
    return float(rounded) if abs(rounded) <= float(limits.max) else math.copysign(math.inf, exact)


@pytest.mark.parametrize(
    ("probe", "type_", "dtype"),
    [
        ("float32", "f32", np.float32),
        ("float64", "f64", np.float64),
        ("f16x2", "f16x2", np.float16),
        ("bf16x2", "bf16x2", ml_dtypes.bfloat16),
    ],
)
def test_arithmetic_rounds_once(probe, type_, dtype):
    inputs = PROBES[probe].inputs
    cases = {
        f"fma.rn.{type_} %0, %1, %2, %3": lambda a, b, c: a * b + c,
        f"mul.rn.{type_} %0, %1, %2": lambda a, b, c: a * b,
        f"sub.rn.{type_} %0, %1, %2": lambda a, b, c: a - b,
    }
    with np.errstate(invalid="ignore"):
        operands = inputs.T.copy().view(dtype).astype(np.float64).T
    finite = np.isfinite(operands).all(axis=1)
    for (snippet, rule), bits in zip(cases.items(), evaluate(cases, inputs), strict=True):
        results = np.array(bits, inputs.dtype).view(dtype)[finite].astype(np.float64).tolist()
        assert results == [nearest(rule(*map(Fraction, row)), dtype) for row in operands[finite].tolist()], snippet


ONE, TINY, NAN = 0x3F800000, 0x00800000, 0x7FC00000
TO_16 = "h, %1; cvt.u32.u16 %0, h"

# Worked on paper: the snippet, its operands and its result.
WORKED = [
    ("mul.rn.f32 %0, %1, %2", (TINY, 0x3F000000, 0), 0x00400000),
    ("mul.rn.ftz.f32 %0, %1, %2", (TINY, 0xBF000000, 0), 0x80000000),  # a subnormal result
    ("mul.rn.ftz.f32 %0, %1, %2", (0x00400000, 0x40800000, 0), 0),  # a subnormal operand
    ("fma.rn.f32 %0, %1, %2, %3", (1, ONE, 2), 3),
    ("fma.rn.ftz.f32 %0, %1, %2, %3", (1, ONE, 2), 0),
    # (1 + 2^-12)^2 is a tie, which an addend of 2^-100 breaks though float64 cannot hold the sum.
    ("fma.rn.f32 %0, %1, %2, %3", (0x3F800800, 0x3F800800, 0x0D800000), 0x3F801001),
    ("fma.rn.f32 %0, %1, %2, %3", (0x3F800800, 0x3F800800, 0), 0x3F801000),
    ("fma.rn.bf16x2 %0, %1, %2, %3", (0x3F883F88, 0x3F883F88, 0x0D800000), 0x3F913F90),
    ("fma.rm.f32 %0, %1, %2, %3", (ONE, ONE, 0x8D800000), ONE - 1),
    ("add.rz.f32 %0, %1, %2", (0x7F7FFFFF, 0x7F7FFFFF, 0), 0x7F7FFFFF),
    ("add.rp.f32 %0, %1, %2", (ONE, 1, 0), ONE + 1),
    ("add.rp.f32 %0, %1, %2", (0xBF800000, 1, 0), 0xBF7FFFFF),
    ("rsqrt.approx.f32 %0, %1", (2, 0, 0), 0x64800000),  # 2^-148 gives 2^74
    ("div.approx.ftz.f32 %0, %1, %2", (0x7F000000, 0x7E800000, 0), 0x40000000),  # 2^127 / 2^126
    ("div.approx.ftz.f32 %0, %1, %2", (0x7F000000, 0xFF000000, 0), 0x80000000),  # beyond 2^126, a divisor gives 0
    ("div.approx.ftz.f32 %0, %1, %2", (0x7F800000, 0x7F000000, 0), 0x7FFFFFFF),  # or, of infinity, NaN
    ("min.f32 %0, %1, %2", (0, 0x80000000, 0), 0x80000000),
    ("max.f32 %0, %1, %2", (NAN, ONE, 0), ONE),
    ("setp.eq.ftz.f32 p, %1, %2; selp.u32 %0, 1, 0, p", (1, 0, 0), 1),
    ("setp.ne.f32 p, %1, %2; selp.u32 %0, 1, 0, p", (NAN, 0, 0), 0),
    (f"cvt.rn.bf16.f32 {TO_16}", (0x3F808000, 0, 0), 0x3F80),
    (f"cvt.rn.bf16.f32 {TO_16}", (0x00018000, 0, 0), 2),
    (f"cvt.rn.f16.f32 {TO_16}", (0x477FF000, 0, 0), 0x7C00),  # 65520
    (f"cvt.rn.f16.f32 {TO_16}", (0x33000001, 0, 0), 1),  # just over half the smallest subnormal
    ("cvt.rn.f16x2.f32 %0, %1, %2", (ONE, NAN, 0), 0x3C007FFF),
    ("cvt.rni.s32.f32 %0, %1", (0x40200000, 0, 0), 2),  # 2.5
    ("cvt.rzi.s32.f32 %0, %1", (0x4F000000, 0, 0), 0x7FFFFFFF),  # 2^31
    ("cvt.rzi.s32.f32 %0, %1", (NAN, 0, 0), 0),
    ("cvt.rz.f32.u32 %0, %1", (0xFFFFFFFF, 0, 0), 0x4F7FFFFF),
]


def test_worked_values():
    snippets, operands, expected = zip(*WORKED, strict=True)
    results = np.diag(evaluate(snippets, np.array(operands, np.uint32))).tolist()
    assert list(zip(snippets, results, strict=True)) == list(zip(snippets, expected, strict=True))


def test_library_code_for_sincospi():
    probe = PROBES["float64_sincospi"]
    x = probe.inputs[:, 0].view(np.float64)
    angles = np.pi * np.fmod(x[np.isfinite(x)], 2)
    results = emulate(probe).view(np.float64)[np.isfinite(x)]
    np.testing.assert_allclose(results, np.stack([np.sin(angles), np.cos(angles)], 1), rtol=0, atol=2e-15)


def test_shuffles_keep_to_their_segment():
    lane = np.arange(THREADS)
    place = lane % 8
    cases = {
        "shfl.sync.up.b32 %0, %1, 3, 0x1800, -1": np.where(place >= 3, lane - 3, lane),
        "shfl.sync.down.b32 %0, %1, 3, 0x181F, -1": np.where(place < 5, lane + 3, lane),
        "shfl.sync.bfly.b32 %0, %1, 21, 31, -1": lane ^ 21,
        "shfl.sync.idx.b32 %0, %1, 11, 0x181F, -1": lane - place + 3,
        "setp.lt.u32 p, %1, 36; vote.sync.ballot.b32 %0, p, -1": np.repeat([2**32 - 1, 15, 0, 0], 32),
    }
    inputs = np.repeat(lane[:, None], 3, axis=1).astype(np.uint32)
    assert evaluate(cases, inputs) == [expected.tolist() for expected in cases.values()]
