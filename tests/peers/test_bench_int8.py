"""The calls that the benchmark times beside int8 `linear` compute what it does. They run on the CPU here."""

import functools

import pytest
import torch
from comfy_kitchen.registry import registry

from cuquant._runtime.libraries import TORCH, wrap
from cuquant.bench import peer_calls
from cuquant.bench.measure import Trial
from cuquant.bench.selection import Selection
from cuquant.bench.timing import HostDevice

CASES = Selection(["linear"], ["int8"], ["bf16", "f16"], ["32x64x256"]).cases(gpu=True)
PAIRS = {f"{name}: {c.label}": (peer, c) for c in CASES for name, peer in peer_calls.PEERS.items() if peer.covers(c)}


@pytest.mark.parametrize(("peer", "case"), PAIRS.values(), ids=list(PAIRS))
def test_the_peer_agrees(peer, case, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    monkeypatch.setattr(peer_calls, "_comfy_kernel", functools.partial(registry.get_implementation, backend="eager"))

    def bind(arrays):
        step = peer.bind(case, {name: TORCH.from_numpy(array) for name, array in arrays.items()})
        return lambda: [wrap(result).numpy() for result in step()]

    assert Trial(case, HostDevice(), bind, peer.roundings).error < 2**-6
