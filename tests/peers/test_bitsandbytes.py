import bitsandbytes as bnb
import pytest
import torch
from bitsandbytes import functional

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

both_tables = pytest.mark.parametrize("format", [formats.NF4, formats.FP4])
# Blocks that run across rows, and an odd count of values.
SHAPES = [((64, 256), 64), ((10, 96), 64), ((33, 577), 128), ((40, 512), 4096)]


def four_bit_tensors(data, state):
    return {"weight": data} | {f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}


@both_tables
@every_dtype
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("shape", "blocksize"), SHAPES)
def test_its_4_bit_weights_decode(rng, tmp_path, format, dtype, nested, shape, blocksize):
    x = fresh_weight(rng, shape, dtype)
    data, state = functional.quantize_4bit(x, blocksize=blocksize, compress_statistics=nested, quant_type=format.name)
    w = loaded(tmp_path, in_layer(four_bit_tensors(data, state)))
    assert (w.format, w.dtype) == (format(blocksize, nested), as_numpy(x).dtype)
    assert_decodes_to(w, functional.dequantize_4bit(data, state), "values")


@every_dtype
def test_codes_stored_as_floats_decode(rng, tmp_path, dtype):
    data, state = functional.quantize_4bit(fresh_weight(rng, (16, 128)), quant_type="nf4", quant_storage=dtype)
    w = loaded(tmp_path, in_layer(four_bit_tensors(data, state)))
    assert_decodes_to(w, functional.dequantize_4bit(data, state))


@both_tables
@every_dtype
@pytest.mark.parametrize(("shape", "blocksize"), SHAPES)
def test_4_bit_quantizing_gives_its_bytes(rng, tmp_path, format, dtype, shape, blocksize):
    x = fresh_weight(rng, shape, dtype)
    theirs = four_bit_tensors(*functional.quantize_4bit(x, blocksize=blocksize, quant_type=format.name))
    ours = saved(tmp_path, cuquant.quantize(as_numpy(x), format(blocksize)))
    assert ours.keys() == theirs.keys()
    assert_same_tensors(ours, {name: theirs[name] for name in ("weight", "weight.absmax", "weight.quant_map")})


@both_tables
@every_dtype
@pytest.mark.parametrize("nested", [False, True])
def test_it_reads_a_saved_4_bit_weight(rng, tmp_path, format, dtype, nested):
    w = cuquant.quantize(as_numpy(fresh_weight(rng, (70, 320), dtype)), format(nested=nested))
    tensors = saved(tmp_path, w)
    data = tensors.pop("weight")
    rest = {name.removeprefix("weight."): tensor for name, tensor in tensors.items()}
    read = bnb.nn.Params4bit.from_prequantized(data, rest, device="cpu")
    decoded = functional.dequantize_4bit(read.data, read.quant_state)
    assert decoded.dtype == dtype
    assert_decodes_to(w, decoded, "values")


@every_dtype
@pytest.mark.parametrize("blocksize", [256, 4096])
def test_the_8_bit_codebook_both_ways(rng, dtype, blocksize):
    x = fresh_weight(rng, (37, 500), dtype)
    codes, state = functional.quantize_blockwise(x, blocksize=blocksize)
    w = cuquant.quantize(as_numpy(x), formats.Codebook8(blocksize))
    assert_same(w.arrays["data"].ravel(), as_numpy(codes).ravel())
    assert_same(w.arrays["scales"], as_numpy(state.absmax))
    assert_decodes_to(w, functional.dequantize_blockwise(codes, state))


def int8_layer(x):
    layer = bnb.nn.Linear8bitLt(x.shape[1], x.shape[0], bias=False, has_fp16_weights=False)
    layer.load_state_dict({"weight": x})
    return layer.to("cpu")


def test_llm_int8_both_ways(rng, tmp_path):
    x = fresh_weight(rng, (48, 200), torch.float16)
    theirs = int8_layer(x).state_dict()
    expected = functional.int8_vectorwise_dequant(theirs["weight"], theirs["SCB"])
    assert_decodes_to(loaded(tmp_path, in_layer(theirs)), expected)
    ours = saved(tmp_path, cuquant.quantize(as_numpy(x), formats.LLMInt8()))
    assert ours.keys() == theirs.keys()
    assert_same_tensors(ours, theirs)


def test_it_reads_a_saved_llm_int8_weight(rng, tmp_path):
    w = cuquant.quantize(as_numpy(fresh_weight(rng, (48, 200))), formats.LLMInt8())
    layer = int8_layer(torch.ones(w.shape))
    layer.load_state_dict(saved(tmp_path, w))
    assert_decodes_to(w, functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB))
