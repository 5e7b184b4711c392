"""The reductions, softmax and the norms against torch on a CPU, which computes in float32 from the same inputs."""

import pytest
import torch
from torch.nn import functional

import cuquant

pytestmark = [
    pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str),
    pytest.mark.usefixtures("rng"),
]

REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "var": lambda x, **options: torch.var(x, correction=0, **options),
    "min": torch.amin,
    "max": torch.amax,
    "absmax": lambda x, **options: torch.amax(x.abs(), **options),
}


def assert_agrees(ours, theirs, dtype, magnitude=1.0):
    """To within one rounding, and float32's errors in terms of this magnitude."""
    assert ours.dtype == dtype
    limits = torch.finfo(dtype)
    slack = max(2e-6 * magnitude, limits.smallest_normal * limits.eps)
    torch.testing.assert_close(ours.float(), theirs, rtol=limits.eps / 2 + 4e-6, atol=slack)


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(name, dtype):
    x = (torch.randn(6, 35, 130) + 1).to(dtype).transpose(0, 1)
    for axis in (None, 0, 1, -1, (0, 2), (1, 2)):
        for keepdims in (False, True):
            theirs = REDUCTIONS[name](x.float(), dim=(0, 1, 2) if axis is None else axis, keepdim=keepdims)
            assert_agrees(getattr(cuquant, name)(x, axis=axis, keepdims=keepdims), theirs, dtype, 4)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax(axis, dtype):
    x = (torch.randn(6, 35, 130) * 4 + 100).to(dtype)
    x[1:, 1:, 1::3] = -torch.inf
    assert_agrees(cuquant.softmax(x, axis=axis), torch.softmax(x.float(), axis), dtype, 1e-3)


def test_rms_norm_and_rms_modulate(dtype):
    x, weight, (scale, shift) = (torch.randn(shape).to(dtype) for shape in ((3, 9, 384), (384,), (2, 3, 384)))
    normed, indices = functional.rms_norm(x.float(), (384,), weight.float(), 1e-6), torch.randint(3, (3, 9))
    assert_agrees(cuquant.rms_norm(x, weight), normed, dtype)
    ours = cuquant.rms_modulate(x, scale[:, None], shift[:, None], weight=weight)
    assert_agrees(ours, normed * (1 + scale.float()[:, None]) + shift.float()[:, None], dtype, 4)
    ours = cuquant.rms_modulate(x, scale, shift, indices, weight=weight)
    assert_agrees(ours, normed * (1 + scale.float()[indices]) + shift.float()[indices], dtype, 4)


@pytest.mark.parametrize("groups", [1, 4, 12])
def test_group_norm(groups, dtype):
    x, (weight, bias) = (torch.randn(5, 12, 9, 7) + 1).to(dtype), torch.randn(2, 12).to(dtype)
    theirs = functional.group_norm(x.float(), groups, weight.float(), bias.float())
    assert_agrees(cuquant.group_norm(x, weight, bias, groups=groups), theirs, dtype, 4)
    # Torch takes a video as one sample, (1, C, T, H, W).
    video = functional.group_norm(x.float().transpose(0, 1)[None], groups, weight.float(), bias.float())
    ours = cuquant.group_norm(x, weight, bias, groups=groups, across_batch=True, activation="silu")
    assert_agrees(ours, functional.silu(video[0].transpose(0, 1)), dtype, 4)
