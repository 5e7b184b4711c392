"""NVFP4 and MXFP4 in ModelOpt and torchao, and transformers' FP8 tiles and gpt-oss experts."""

from types import SimpleNamespace

import pytest
import torch
from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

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

SHAPE = (72, 224)
torchaos_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def assert_same_bytes(w, **theirs):
    for name, tensor in theirs.items():
        assert_same(w.arrays[name].ravel().view("u1"), as_numpy(tensor).ravel().view("u1"))


@every_dtype
def test_modelopt_nvfp4(rng, tmp_path, dtype):
    x = fresh_weight(rng, SHAPE, dtype)
    codes, scales, global_scale = NVFP4QTensor.quantize(x, 16)
    theirs = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": global_scale}
    expected = codes.dequantize(torch.float32, scale=scales, double_scale=global_scale, block_sizes={-1: 16})
    assert_decodes_to(loaded(tmp_path, in_layer(theirs), nvfp4="modelopt"), expected, "values")
    assert_same_tensors(saved(tmp_path, cuquant.quantize(as_numpy(x), formats.NVFP4("modelopt"))), theirs)


@every_dtype
def test_modelopt_mxfp4(rng, dtype):
    x = fresh_weight(rng, SHAPE, dtype)
    codes, scales = MXFP4QTensor.quantize(x, 32)
    w = cuquant.quantize(as_numpy(x), formats.MXFP4("modelopt"))
    assert_same_bytes(w, data=codes._quantized_data, scales=scales)
    assert_decodes_to(w, codes.dequantize(torch.float32, scale=scales, block_sizes={-1: 32}), "values")


@torchaos_dtypes
def test_torchao_nvfp4(rng, dtype):
    x = fresh_weight(rng, SHAPE, dtype)
    theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
    w = cuquant.quantize(as_numpy(x), formats.NVFP4("torchao"))
    assert_same_bytes(w, data=theirs.qdata, scales=theirs.scale, global_scale=theirs.per_tensor_scale)
    assert_decodes_to(w, theirs.dequantize(torch.float32))


@torchaos_dtypes
def test_torchao_mxfp4(rng, dtype):
    x = fresh_weight(rng, SHAPE, dtype)
    theirs = MXTensor.to_mx(x, torch.float4_e2m1fn_x2)
    w = cuquant.quantize(as_numpy(x), formats.MXFP4("torchao"))
    assert_same_bytes(w, data=theirs.qdata, scales=theirs.scale)
    assert_decodes_to(w, theirs.dequantize(torch.float32))


@every_dtype
def test_transformers_fp8_tiles(rng, tmp_path, dtype):
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config())
    x = fresh_weight(rng, (256, 384), dtype)
    theirs = Fp8Quantize(quantizer).convert({"layer.weight": x})
    expected = Fp8Dequantize(quantizer)._dequantize_one(*theirs.values(), torch.float32)
    assert_decodes_to(loaded(tmp_path, theirs), expected)
    ours = saved(tmp_path, cuquant.quantize(as_numpy(x), formats.FP8(per=(128, 128))))
    assert_same_tensors(in_layer(ours), theirs)


def test_gpt_oss_experts(rng, tmp_path):
    blocks = torch.from_numpy(rng.integers(0, 256, (3, 20, 5, 16), "uint8"))
    scales = torch.from_numpy(rng.integers(100, 140, (3, 20, 5), "uint8"))
    theirs = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    w = loaded(tmp_path, theirs, "experts.down_proj")
    assert_decodes_to(w, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2))
