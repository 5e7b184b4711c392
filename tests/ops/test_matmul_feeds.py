"""Cases of single feeds that the streaming and tiled kernels' own tests leave out."""

import numpy as np
import pytest

import cuquant
from cuquant import QTensor, formats
from cuquant._runtime.dtypes import E5M2
from tests.ops import test_matmul_tiled as tiled
from tests.support.compare import BF16, F16, F32, HALVES
from tests.support.samples import quantized

on_hopper = pytest.mark.devices("sm_90", "gpu")


@on_hopper
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_e5m2_byte(device, rng, dtype):
    """Each row is one byte throughout, so that an infinity or a NaN must stay in its own."""
    data = np.repeat(np.arange(256, dtype=np.uint8), 32).reshape(256, 32).view(E5M2)
    scales = np.ones_like(quantized(rng, formats.FP8("e5m2"), data.shape, F32).arrays["scales"])
    w, out = QTensor(formats.FP8("e5m2"), data.shape, data=data, scales=scales), device.out((1, 256), F32)
    cuquant.linear(device.put(np.ones((1, 32), dtype)), device.move(w), out=out)
    assert "Fed<E5M2Feed," in device.launches[-1].source.splitlines()[-2]
    np.testing.assert_array_equal(device.get(out)[0], 32 * data[:, 0].astype(F32))


@on_hopper
@pytest.mark.parametrize(
    ("format", "dtype"), [(formats.Q5_K(), F16), (formats.PackedInt(symmetric=False), BF16)], ids=str
)
def test_in_the_tiled_kernel(device, rng, monkeypatch, format, dtype):
    tiled.check_feed(device, rng, monkeypatch, format, dtype, tiled.MEDIUM)
