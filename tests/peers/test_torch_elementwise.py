"""The elementwise, conditioning and layout ops against torch on a CPU, computing in float32 and rounding once."""

import functools

import pytest
import torch
from torch.nn import functional

import cuquant
from tests.peers.exchange import every_dtype

UNARY = {
    "exp": (cuquant.exp, torch.exp),
    "sqrt": (cuquant.sqrt, torch.sqrt),
    "sin": (cuquant.sin, torch.sin),
    "cos": (cuquant.cos, torch.cos),
    "relu": (cuquant.relu, torch.relu),
    "silu": (cuquant.silu, functional.silu),
    "gelu": (cuquant.gelu, functional.gelu),
    "gelu_tanh": tuple(functools.partial(gelu, approximate="tanh") for gelu in (cuquant.gelu, functional.gelu)),
    "swiglu": (cuquant.swiglu, lambda x: functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]),
}

pytestmark = pytest.mark.usefixtures("rng")
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)


def strided(*shape, dtype):
    return (3 * torch.randn(*shape, 2)).to(dtype)[..., 1]


@every_dtype
@pytest.mark.parametrize("name", UNARY)
def test_functions(name, dtype):
    (ours, theirs), x = UNARY[name], strided(3, 170, 202, dtype=dtype)
    torch.testing.assert_close(ours(x), theirs(x.float()).to(dtype), equal_nan=True)


@every_dtype
@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide"])
def test_arithmetic(name, dtype):
    ours, theirs, x = getattr(cuquant, name), getattr(torch, name), strided(70, 1, 101, dtype=dtype)
    for y in (strided(11, 101, dtype=dtype), strided(70, 5, 1, dtype=torch.float32), 0.3):
        assert_equal(ours(x, y), theirs(x.float(), torch.as_tensor(y).float()).to(dtype))


def test_a_saturating_sum():
    x, y = (torch.randn(2, 9000) * 4e4).half()
    assert_equal(cuquant.add(x, y, saturate=True), (x + y).clamp(-65504, 65504))


@every_dtype
def test_conditioning(dtype):
    (x, y), table, indices = strided(2, 3, 333, 96, dtype=dtype), strided(5, 192, dtype=dtype), torch.randint(5, (333,))
    scale, shift = table.chunk(2, -1)
    expected = x.float() * (1 + scale.float()[indices]) + shift.float()[indices]
    assert_equal(cuquant.modulate(x, scale, shift, indices), expected.to(dtype))
    assert_equal(cuquant.modulate(x, scale[indices], shift[indices]), expected.to(dtype))
    assert_equal(cuquant.gate_add(x, y, scale, indices), (x.float() + y.float() * scale.float()[indices]).to(dtype))


@every_dtype
@pytest.mark.parametrize("offset", [0, 7, -3])
def test_causal_mask(offset, dtype):
    x, visible = strided(2, 33, 40, dtype=dtype), torch.ones(33, 40, dtype=torch.bool).tril(offset)
    assert_equal(cuquant.causal_mask(x, offset=offset), x.masked_fill(~visible, -torch.inf))


@every_dtype
def test_casts(dtype):
    x, scale = strided(99, 101, dtype=dtype), torch.tensor(0.05)
    for target in (torch.float32, torch.float16, torch.bfloat16):
        assert_equal(cuquant.cast(x, dtype=target), x.to(target))
    codes = (x.float() / scale).round().clamp(-128, 127).to(torch.int8)
    assert_equal(cuquant.cast(x, scale=0.05, dtype=torch.int8), codes)
    assert_equal(cuquant.cast(codes, scale=0.05, dtype=dtype), (codes * scale).to(dtype))


@every_dtype
def test_layout(dtype):
    x = strided(3, 19, 5, 40, dtype=dtype)
    result = cuquant.transpose(x, axes=(2, -1, 0, 1))
    assert result.is_contiguous()
    assert_equal(result, x.permute(2, -1, 0, 1))
    assert_equal(cuquant.concatenate([x, x[:, :4], x[:, :0]], axis=1), torch.cat([x, x[:, :4]], 1))
