import pytest
import torch
from hqq.core.bitpack import BitPack
from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

import cuquant
from cuquant import formats
from tests.peers.exchange import (
    as_numpy,
    assert_decodes_to,
    assert_same_tensors,
    every_dtype,
    fresh_weight,
    in_layer,
    loaded,
    saved,
)
from tests.support.compare import assert_same

every_width = pytest.mark.parametrize("bits", [8, 4, 3, 2, 1])
both_axes = pytest.mark.parametrize("axis", [0, 1])


def their_layer(x, bits, axis, optimize=True):
    dense = torch.nn.Linear(x.shape[1], x.shape[0], bias=False)
    dense.weight.data = x.clone()
    config = BaseQuantizeConfig(nbits=bits, group_size=64, axis=axis)
    config["weight_quant_params"]["optimize"] = optimize
    return HQQLinear(dense, config, compute_dtype=x.dtype, device="cpu")


@every_width
@both_axes
@every_dtype
def test_its_weights_decode(rng, tmp_path, bits, axis, dtype):
    layer = their_layer(fresh_weight(rng, (48, 192), dtype), bits, axis)
    assert_decodes_to(loaded(tmp_path, in_layer(layer.state_dict())), layer.dequantize())


@every_width
@both_axes
@every_dtype
def test_plain_rounding_gives_its_bytes(rng, tmp_path, bits, axis, dtype):
    x = fresh_weight(rng, (48, 192), dtype)
    ours = saved(tmp_path, cuquant.quantize(as_numpy(x), formats.HQQ(bits, 64, axis, optimize=False)))
    theirs = their_layer(x, bits, axis, optimize=False).state_dict()
    assert ours.keys() == theirs.keys()
    assert_same_tensors(ours, {name: theirs[name] for name in ("W_q", "scale", "zero", "packing", "shape")})


@every_width
@both_axes
def test_refinement_does_as_well_as_its_own(rng, bits, axis):
    """Its means have no fixed order, so the errors are compared and not the bytes."""
    x = fresh_weight(rng, (96, 256))
    ours = cuquant.dequantize(cuquant.quantize(as_numpy(x), formats.HQQ(bits, 64, axis)))
    theirs = as_numpy(their_layer(x, bits, axis).dequantize())
    assert abs(ours - as_numpy(x)).mean() == pytest.approx(abs(theirs - as_numpy(x)).mean(), rel=1e-3)


@every_width
@both_axes
@every_dtype
def test_it_reads_a_saved_weight(rng, tmp_path, bits, axis, dtype):
    w = cuquant.quantize(as_numpy(fresh_weight(rng, (48, 192), dtype)), formats.HQQ(bits, 64, axis))
    layer = HQQLinear(None, None, compute_dtype=dtype, device="cpu")
    layer.load_state_dict(saved(tmp_path, w))
    assert_decodes_to(w, layer.dequantize())


@every_width
def test_packing(rng, bits):
    codes = torch.from_numpy(rng.integers(0, 2**bits, (88, 37), "uint8"))
    packed = as_numpy(getattr(BitPack, f"pack_{bits}bit_{32 if bits == 3 else 'u8'}")(codes))
    assert_same(cuquant.pack_bits(as_numpy(codes), bits=bits, layout="hqq"), packed)
    assert_same(cuquant.unpack_bits(packed, bits=bits, layout="hqq", shape=codes.shape), as_numpy(codes))
