"""One small call of each op, for the tests of what all ops have in common."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import cuquant
from tests.support import reference
from tests.support.compare import F32, assert_rounds_from
from tests.support.samples import int4_weight, normal, random_bytes


class SampleCall(NamedTuple):
    op: Callable  # takes the arrays, then `dtype` and `out`
    arrays: tuple
    exact: np.ndarray
    slack: object = 0

    def check(self, got, dtype=F32):
        slack = self.slack + (dtype != F32) * 2.0**-24 * np.abs(self.exact)  # rounded to float32 on the way
        assert_rounds_from(got, self.exact.astype(np.float64), slack, dtype)


def _dequantize_blockwise(rng):
    def op(data, absmax, **options):
        return cuquant.dequantize_blockwise(data, absmax, quant_type="nf4", blocksize=32, shape=(7, 40), **options)

    arrays = random_bytes(rng, 140), normal(rng, 9)
    return SampleCall(op, arrays, reference.blockwise(*arrays, reference.TABLES["nf4"], 32, 280).reshape(7, 40))


def _dequantize_nvfp4(rng):
    def op(*arrays, **options):
        return cuquant.dequantize_nvfp4(*arrays, swizzled=False, **options)

    arrays = random_bytes(rng, 5, 24), rng.integers(0x20, 0x50, (5, 3), np.uint8), normal(rng, 1)
    return SampleCall(op, arrays, reference.nvfp4(*arrays, high_first=True))


def _matmul_int4(rng):
    x, w = normal(rng, (3, 256)), int4_weight(rng, 19, 256)
    return SampleCall(cuquant.matmul_int4, (x, *w.arrays.values()), *reference.linear(x, reference.decode(w)))


def _rope(rng):
    arrays = normal(rng, (3, 2, 16)), reference.rope_table(3, 16)
    return SampleCall(cuquant.rope, arrays, *reference.norm_rope(*arrays))


def _rope_angles(rng):
    def op(positions, **options):
        return cuquant.rope_angles(positions, dim=4, theta=16, **options)

    positions = rng.uniform(-3, 3, 5).astype(F32)
    return SampleCall(op, (positions,), positions[:, None] * np.array([1, 0.25]))


def _rope_table(rng):
    angles = normal(rng, (5, 3))
    wide = angles.astype(np.float64)
    return SampleCall(cuquant.rope_table, (angles,), np.stack([np.cos(wide), np.sin(wide)]), 1e-14)


CALLS = {
    make.__name__[1:]: make
    for make in (_dequantize_blockwise, _dequantize_nvfp4, _matmul_int4, _rope, _rope_angles, _rope_table)
}
