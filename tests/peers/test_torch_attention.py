"""Attention against torch's scaled_dot_product_attention, on CPU tensors and on the emulator."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import cuquant
from tests.emulator import emulated_gpu
from tests.peers.exchange import as_numpy, every_dtype

pytestmark = pytest.mark.usefixtures("rng")


def operands(dtype, queries, keys, dim=64):
    return [torch.randn(2, length, heads, dim).to(dtype) for length, heads in ((queries, 6), (keys, 2), (keys, 2))]


def theirs(q, k, v, **options):
    """In float32, on the same rounded inputs."""
    arrays = (x.float().transpose(-3, -2) for x in (q, k, v))
    return scaled_dot_product_attention(*arrays, enable_gqa=True, **options).transpose(-3, -2)


def assert_close(ours, expected, dtype):
    """Tensor cores round each weight to 16 bits, and no value here is above 6."""
    tolerance = 1e-5 if dtype == torch.float32 else 3 * torch.finfo(dtype).eps
    torch.testing.assert_close(ours.float(), expected, rtol=torch.finfo(dtype).eps, atol=tolerance)


def assert_both_paths(expected, arrays, mask=None, **options):
    dtype = arrays[0].dtype
    result = cuquant.attention(*arrays, mask=mask, **options)
    assert result.dtype == dtype
    assert_close(result, expected, dtype)
    with emulated_gpu("sm_90") as gpu:
        placed = [None if x is None else gpu.asarray(as_numpy(x)) for x in (*arrays, mask)]
        result = cuquant.attention(*placed[:3], mask=placed[3], **options).get()
    assert_close(torch.from_numpy(result.astype("float32")), expected, dtype)


@every_dtype
@pytest.mark.parametrize(("queries", "dim"), [(1, 64), (40, 64), (40, 46)])
def test_causal_from_either_corner(dtype, queries, dim):
    arrays = operands(dtype, queries, 90, dim)
    assert_both_paths(theirs(*arrays, scale=0.2), arrays, scale=0.2)
    assert_both_paths(theirs(*arrays, is_causal=True), arrays, causal=True, offset=0)
    assert_both_paths(theirs(*arrays, attn_mask=causal_lower_right(queries, 90)), arrays, causal=True)


@every_dtype
def test_windows_and_masks(dtype):
    arrays = operands(dtype, 40, 90)
    band = torch.ones(40, 90, dtype=torch.bool).tril(50).triu(50 - 16)
    assert_both_paths(theirs(*arrays, attn_mask=band), arrays, causal=True, window_left=16)
    visible = torch.rand(2, 40, 90) < 0.5
    visible[0, 3] = False
    assert_both_paths(theirs(*arrays, attn_mask=visible[:, None]), arrays, visible)
    bias = torch.randn(2, 40, 90).masked_fill(~visible, -torch.inf).to(dtype)
    assert_both_paths(theirs(*arrays, attn_mask=bias[:, None].float()), arrays, bias)


@every_dtype
@pytest.mark.parametrize("quantized", [False, True])
def test_decoding_through_a_cache_of_tensors(dtype, quantized):
    q, k, v = operands(dtype, 12, 12)
    cache = cuquant.KVCache(2, 16, 2, 64, dtype=torch.int8 if quantized else dtype, device=torch.device("cpu"))
    cache.append(k, v, counts=torch.tensor([8, 8]))
    for step in range(8, 12):
        held = [(cuquant.dequantize(side) if quantized else side)[:, :step] for side in (cache.keys, cache.values)]
        new = [x[:, step : step + 1] for x in (q, k, v)]
        keys, values = (torch.cat([old.float(), x.float()], 1) for old, x in zip(held, new[1:], strict=True))
        torch.testing.assert_close(keys, k[:, : step + 1].float(), rtol=0, atol=6 / 254 * quantized)
        assert_close(cuquant.attention(*new, past=cache, causal=True), theirs(new[0], keys, values), dtype)
        cache.append(*new[1:])
    assert torch.equal(cache.lengths, torch.tensor([12, 12], dtype=torch.int32))
