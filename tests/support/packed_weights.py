"""Random weights in the packed integer formats, and a check that their tests share."""

import numpy as np

import cuquant
from tests.support import reference
from tests.support.compare import F16, F32, assert_rounds_from, assert_same
from tests.support.samples import normal


def random_weight(rng, format, shape, dtype=F16, *, shuffled=False):
    """Every bit is random, spare ones too. `shuffled` adds a `g_idx` that scatters the groups."""
    arrays = {}
    for name, stored in format.stored(shape).items():
        kind = stored.dtype_for(dtype)
        if name == "g_idx":
            arrays[name] = rng.integers(0, format.groups(shape[-1]), stored.shape, kind) if shuffled else None
        elif kind.kind in "iu":
            arrays[name] = rng.integers(np.iinfo(kind).min, np.iinfo(kind).max, stored.shape, kind, endpoint=True)
        else:
            arrays[name] = rng.uniform(-2, 2, stored.shape).astype(kind)
    return cuquant.QTensor(format, shape, dtype=dtype, **arrays)


def assert_gathers_and_multiplies(device, rng, w):
    exact, moved = reference.decode(w), device.move(w)
    indices = np.array([len(exact) - 1, 3, 4, 0])
    assert_same(device.get(cuquant.embedding(device.put(indices), moved, dtype="float32")), exact[indices], "values")
    x = normal(rng, (1, w.shape[1]))
    assert_rounds_from(device.get(cuquant.linear(device.put(x), moved)), *reference.linear(x, exact), F32)
