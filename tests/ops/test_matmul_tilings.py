"""Every tensor-core tiling forced on small shapes, and the chosen ones on real layers."""

import itertools

import numpy as np
import pytest

import cuquant
from cuquant._ops.matmul_tilings import ScaleShape, choose_tiling, tilings_for
from tests.emulator.gpu import DEVICES
from tests.support import devices, reference, selection
from tests.support.compare import BF16, F16, F32, HALVES, assert_rounds_from, assert_same
from tests.support.samples import int4_weight, normal, small_integers

LAYERS = [(4096, 4096), (28672, 4096), (4096, 14336), (8192, 28672), (1024, 4096), (1408, 2048), (50257, 768)]


def every_tiling(gpu_marks=()):
    cases = [
        pytest.param(name, tiling, id=f"{name}-{'x'.join(map(str, tiling))}", marks=selection.marks(name, gpu_marks))
        for name in ("sm_80", "sm_90", "gpu")
        if name in selection.chosen() and (info := devices.info_of(name)).arch >= 80
        for tiling in tilings_for(info)
    ]
    return pytest.mark.parametrize(("device", "tiling"), cases, indirect=["device"])


def check_exactly(device, rng, tokens, rows, depth, group_size, dtype):
    x, w = small_integers(rng, (tokens, depth), dtype), int4_weight(rng, rows, depth, group_size, dtype, exact=True)
    bias, out = small_integers(rng, rows, dtype), device.out((tokens, rows), F32)
    cuquant.linear(device.put(x), device.move(w), device.put(bias), out=out)
    assert_same(device.get(out), reference.linear(x, reference.decode(w), bias)[0].astype(F32), "values")


def force(monkeypatch, tiling):
    monkeypatch.setattr("cuquant._ops.matmul.choose_tiling", lambda *arguments, **options: tiling)


def deep(tiling):
    """More stages for each block of a cluster than its pipeline holds, and then part of one."""
    return tiling.columns * tiling.split * (tiling.stages + 1) + 96


@every_tiling(gpu_marks=["sanitize"])
def test_a_forced_tiling_on_ragged_shapes(device, tiling, rng, monkeypatch):
    force(monkeypatch, tiling)
    check_exactly(device, rng, tiling.tokens - 1, tiling.rows + 3, deep(tiling), 128, BF16)
    check_exactly(device, rng, tiling.tokens + 1, 1, 32, 128, BF16)  # fewer stages than blocks
    check_exactly(device, rng, 1, tiling.rows - 1, tiling.columns + 32, 128, BF16)
    check_exactly(device, rng, tiling.tokens, tiling.rows, tiling.columns * tiling.split, 128, BF16)
    device.assert_launched(*["matmul_tensor_core"] * 4)
    assert {launch.geometry.threads for launch in device.launches} == {tiling.threads}


@every_tiling()
def test_a_forced_tiling_with_other_groups(device, tiling, rng, monkeypatch):
    force(monkeypatch, tiling)
    group_size = (32, 64, 96, None)[tilings_for(device.info).index(tiling) % 4]
    check_exactly(device, rng, tiling.tokens // 2 + 1, tiling.rows // 2 + 1, deep(tiling), group_size, F16)
    device.assert_launched("matmul_tensor_core")


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_120"])
def test_the_chosen_tiling_is_a_listed_one_that_fits(arch):
    info, sizes = DEVICES[arch], (32, 96, 1024, 4096, 5120, 14336, 28672, 152064)
    for tokens, rows, depth in itertools.product((1, 2, 8, 9, 16, 17, 32, 33, 64, 130, 4096), (1, *sizes), sizes):
        tiling = choose_tiling(info, tokens, rows, depth)
        assert tiling in tilings_for(info)
        assert tiling.shared_bytes(tokens, ScaleShape(32, 4)) <= info.max_shared_bytes


@pytest.mark.devices("gpu")
@pytest.mark.parametrize(("rows", "depth"), LAYERS)
def test_real_layers(device, rng, rows, depth):
    x, w = small_integers(rng, (130, depth), F32), int4_weight(rng, rows, depth, exact=True)
    data, scales = w.arrays["data"], w.arrays["scales"]
    slabs = (slice(start, start + 512) for start in range(0, rows, 512))
    exact = np.hstack([x @ reference.int4(data[slab], scales[slab], 128, depth).T for slab in slabs])
    b = device.upload(data)
    for dtype, tokens in itertools.product(HALVES, (1, 8, 16, 32, 130)):
        result = cuquant.matmul_int4(device.put(x[:tokens].astype(dtype)), b, device.put(scales.astype(dtype)))
        assert_same(device.get(result), exact[:tokens].astype(dtype), "values")
    assert_same(device.get(cuquant.matmul_int4(device.put(x[:9]), b, device.put(scales))), exact[:9], "values")


@pytest.mark.devices("gpu")
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_real_layer_with_inexact_sums(device, rng, dtype):
    x, w = normal(rng, (512, 4096), dtype), int4_weight(rng, 4096, 4096, 128, dtype)
    exact, slack = reference.linear(x, reference.decode(w))
    moved = device.move(w)
    for tokens in (1, 16, 512):
        result = cuquant.linear(device.put(x[:tokens]), moved)
        assert_rounds_from(device.get(result), exact[:tokens], slack[:tokens], dtype)
