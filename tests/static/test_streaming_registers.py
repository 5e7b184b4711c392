"""The streaming matmul's variants that come nearest to running out of registers."""

import pytest

from cuquant import formats
from cuquant._ops.matmul import streaming
from cuquant._ops.variants import distinct_kernels, placeholder_product
from cuquant._runtime.kernels import OPTIONS
from cuquant.bench import toolchain
from cuquant.bench.compile_gate import CARDS
from tests.support.compare import F16, F32


@pytest.mark.parametrize(
    ("format", "arch", "tokens"),
    [
        (formats.Q4_K(), 89, 32),
        (formats.Q4_K(), 120, 32),
        (formats.Q5_K(), 120, 32),
        (formats.GPTQ(3), 80, 32),
        (formats.GPTQ(), 90, 16),
        (formats.PackedInt(3, symmetric=False), 89, 32),
    ],
    ids=str,
)
def test_nothing_spills(format, arch, tokens):
    """The optional arrays include `g_idx`."""
    product = placeholder_product(format, tokens, (4096, 4096), (F16, F32, F16, F16), optional=True)
    (kernel,) = distinct_kernels([streaming.plan(CARDS[arch], product)])
    binary = toolchain.compile_binary(kernel.source, OPTIONS, arch)
    assert (binary.spill_bytes, binary.stack_bytes) == (0, 0)
