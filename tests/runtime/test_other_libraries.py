"""JAX's and Numba's device arrays."""

import numpy as np
import pytest

import cuquant
from tests.support import reference
from tests.support.calls import CALLS
from tests.support.compare import BF16, F32, assert_rounds_from
from tests.support.samples import normal

pytestmark = pytest.mark.devices("gpu")


def test_jax(device, rng):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    for make in CALLS.values():
        call = make(rng)
        result = call.op(*map(jax.device_put, call.arrays))
        assert isinstance(result, jax.Array)
        call.check(np.asarray(result))
    assert len(device.launches) == len(CALLS)

    x, table = normal(rng, (3, 2, 16), BF16), reference.rope_table(3, 16)
    placed = jax.device_put(x), jax.device_put(table)
    assert_rounds_from(np.asarray(cuquant.rope(*placed)), *reference.norm_rope(x, table), BF16)
    with pytest.raises(ValueError, match="out must be writable"):
        cuquant.rope(*placed, out=placed[0])


def test_numba(device, rng):
    cuda = pytest.importorskip("numba.cuda")
    stream = cuda.stream()
    for make in CALLS.values():
        call = make(rng)
        call.check(device.get(call.op(*map(cuda.to_device, call.arrays))))
        out = cuda.device_array(call.exact.shape, F32, stream=stream)
        assert call.op(*(cuda.to_device(array, stream=stream) for array in call.arrays), out=out) is out
        result = out.copy_to_host(stream=stream)
        stream.synchronize()
        call.check(result)
    assert len(device.launches) == 2 * len(CALLS)
