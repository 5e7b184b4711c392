"""A launch that is planned once must follow every change in its arrays."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cuquant
from cuquant import formats
from cuquant._ops.matmul import streaming
from cuquant._ops.matmul.tilings import tilings_for
from cuquant._ops.variants import placeholder
from cuquant._runtime import prepared as module
from cuquant._runtime.arguments import Pointer, Struct, reads, reads_optional, scalar
from cuquant._runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from cuquant._runtime.kernels import Launch
from cuquant._runtime.libraries import wrap
from cuquant._runtime.prepared import prepared
from tests.emulator import emulated_gpu
from tests.support import linear_checks
from tests.support.samples import normal, quantized

pytestmark = pytest.mark.devices("sm_90", "gpu")


@pytest.fixture
def plan():
    def plan(operands):
        first, second = operands
        plan.count += 1
        inner = Struct("S", (Pointer("u8*", first.pointer + 48), np.uint64(first.size)))
        last = scalar(second) if second is not None and not second.shape else reads_optional(second, FLOAT32)
        return Launch("", "f", (reads(first), inner, last), 1, 32)

    plan.count = 0
    with emulated_gpu():
        yield plan


def at(address, shape=(4,), dtype=FLOAT32):
    return placeholder(shape, dtype, offset=address - 256)


def test_only_the_addresses_are_filled_in_even_if_the_first_two_were_equal(plan):
    assert prepared(0, (at(512), at(512)), 0, plan).values == [512, 560, 4, 512]
    kept = prepared(0, (at(1024), at(4096)), 0, plan)
    assert prepared(0, (at(32), at(64)), 0, plan).values == [32, 80, 4, 64]
    assert kept.values == [1024, 1072, 4, 4096]
    assert plan.count == 1


def test_each_difference_is_planned_anew(plan):
    strided = at(512)
    strided.strides = (8,)
    firsts = at(512), at(516), at(512, (5,)), at(512, dtype=np.dtype(np.int32)), strided
    cases = [*((0, (first, None)) for first in firsts), (1, (at(512), None)), (0, (at(512), at(512)))]
    for options, operands in cases * 2:
        assert prepared(options, operands, 0, plan).values[0] == operands[0].pointer
    assert plan.count == len(cases)


def test_a_scalar_on_the_host_may_change_in_place(plan):
    value = np.array(2, np.float32)
    assert prepared(0, (at(512), wrap(value)), 0, plan).values[-2:] == [0, 2]
    value[...] = 3
    assert prepared(0, (at(512), wrap(value)), 0, plan).values[-2:] == [0, 3]


def test_threads_share_a_bounded_memory(plan, monkeypatch):
    monkeypatch.setattr(module, "_MOST_KEPT", 8)

    def work(turn):
        address, size = 16 * (turn + 1), turn % 50 + 1
        return prepared(0, (at(address, (size,)), None), 0, plan).values == [address, address + 48, size, 0]

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(1000)))
    assert len(module._templates[module.backend.active()]) <= 8 + 3


def test_linear_is_planned_once_for_other_arrays_of_the_same_layout(device, rng, monkeypatch):
    monkeypatch.setattr(module, "_templates", {})  # a real GPU's outlast a test
    plans, plan = [], streaming.plan
    monkeypatch.setattr(streaming, "plan", lambda *arguments: plans.append(1) or plan(*arguments))
    for _ in range(2):
        w = quantized(rng, formats.Int4(), (34, 128), BFLOAT16)
        linear_checks.check(device, normal(rng, (3, 128), BFLOAT16), w)
    assert len(plans) == 1


def test_linear_follows_a_new_chooser(device, rng, monkeypatch):
    x, w = normal(rng, (3, 128), FLOAT16), quantized(rng, formats.Int4(), (32, 128), FLOAT16)
    linear_checks.check(device, x, w)
    tilings = tilings_for(device.info, w.format.feed({}, w.shape, FLOAT16))
    other = next(tiling for tiling in tilings if tiling.threads != device.launches[-1].geometry.threads)
    monkeypatch.setattr(streaming, "choose_tiling", lambda *arguments: other)
    linear_checks.check(device, x, w)
    assert device.launches[-1].geometry.threads == other.threads


def test_a_repeated_call_is_still_checked(device, rng):
    x, w = device.put(normal(rng, (3, 128), BFLOAT16)), device.move(quantized(rng, "int4", (34, 128), BFLOAT16))
    cuquant.linear(x, w)
    w.arrays["scales"].shape = (1, 34)
    with pytest.raises(ValueError, match="w's scales must have shape"):
        cuquant.linear(x, w)
    assert len(device.launches) == 1
