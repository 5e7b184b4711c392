"""Repeated calls on torch's tensors. CPU tensors pose as a device's, and nothing is launched."""

from types import SimpleNamespace

import pytest
import torch

import cuquant
from cuquant._runtime.call import Call
from tests.emulator import emulated_gpu


class OnCuda(torch.Tensor):
    is_cuda, is_cpu = True, False

    def get_device(self):
        return 0


def zeros(count=8):
    """Aligned as a device's allocations are."""
    memory = torch.zeros(count + 64)
    start = -memory.data_ptr() % 256 // 4
    return memory[start : start + count].as_subclass(OnCuda)


@pytest.fixture
def launches(monkeypatch):
    launches = []
    monkeypatch.setattr(torch, "empty", lambda shape, **options: zeros(*shape))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=len(launches)))
    with emulated_gpu() as gpu:
        gpu.compile, gpu.launch = lambda *arguments: "function", lambda *launch: launches.append(launch)
        for _ in range(2):
            cuquant.exp(zeros(), dtype=torch.float32)
            cuquant.exp(zeros(), out=zeros())
        yield launches


def test_a_repeat_uses_torchs_memory_stream_and_versions(launches, monkeypatch):
    monkeypatch.delattr(Call, "finish")
    x, out = zeros(), zeros()
    version = out._version
    results = cuquant.exp(x, dtype=torch.float32), cuquant.exp(x, out=out)
    assert results[1] is out
    assert out._version == version + 1
    for index, result in enumerate(results, 4):
        _, _, arguments, device, stream = launches[index]
        assert {x.data_ptr(), result.data_ptr()} <= set(map(int, arguments))
        assert (device, stream) == (0, index)


def test_a_repeat_still_refuses_what_torch_would_lose(launches):
    with pytest.raises(RuntimeError, match="x requires a gradient"):
        cuquant.exp(zeros().requires_grad_(), out=zeros())
    with pytest.raises(ValueError, match="x is negated lazily"):
        cuquant.exp(torch._neg_view(zeros()), out=zeros())
    assert len(launches) == 4


def test_a_shape_in_a_tensor_is_read_each_time(launches):
    packed, out = zeros().view(torch.uint8), zeros(16).view(torch.uint8).reshape(1, 64)
    shape = zeros(2).view(torch.int32)
    shape[0], shape[1] = 1, 64
    for _ in range(3):
        cuquant.unpack_bits(packed[None], bits=4, layout="low_first", shape=shape, out=out)
    shape[1] = 999
    with pytest.raises(ValueError, match="must have"):
        cuquant.unpack_bits(packed[None], bits=4, layout="low_first", shape=shape, out=out)
