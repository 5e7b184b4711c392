import json

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file

import cuquant
from cuquant import formats
from tests.peers.exchange import (
    as_numpy,
    assert_decodes_to,
    assert_same_tensors,
    every_dtype,
    fresh_weight,
    loaded,
    saved,
)

SHAPE = (72, 256)


def scheme(kind, bits, strategy, group_size=None, **more):
    return {"type": kind, "num_bits": bits, "strategy": strategy, "group_size": group_size, **more}


# The formats that quantize by its rules.
ITS_OWN = [
    (formats.Int4(), scheme("int", 4, "group", 128)),
    (formats.Int4(None), scheme("int", 4, "channel")),
    (formats.PackedInt(4, 32, symmetric=False), scheme("int", 4, "group", 32, symmetric=False)),
    (formats.PackedInt(3, 64), scheme("int", 3, "group", 64)),
    (formats.PackedInt(8, 128, symmetric=False), scheme("int", 8, "group", 128, symmetric=False)),
    (formats.FP8(per="row"), scheme("float", 8, "channel")),
    (formats.NVFP4("compressed-tensors"), scheme("float", 4, "tensor_group", 16, scale_dtype=torch.float8_e4m3fn)),
    (formats.MXFP4("compressed-tensors"), scheme("float", 4, "group", 32, scale_dtype=torch.uint8)),
]
every_scheme = pytest.mark.parametrize(("format", "weights"), ITS_OWN, ids=[str(format) for format, _ in ITS_OWN])


def compressed(x, weights):
    """A model of one layer, calibrated by its smallest and largest values, and its compressor."""
    model = torch.nn.ModuleDict({"layer": torch.nn.Linear(x.shape[1], x.shape[0], bias=False, dtype=x.dtype)})
    layer = model["layer"]
    layer.weight.data = x.clone()
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    arguments, global_scale = layer.quantization_scheme.weights, None
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.data = generate_gparam(x.min(), x.max())
    runs = x.reshape(len(x), -1, arguments.group_size or x.shape[1])
    scales, zeros = calculate_qparams(runs.amin(-1), runs.amax(-1), arguments, global_scale)
    layer.weight_scale.data = scales.to(layer.weight_scale.dtype)
    layer.weight_zero_point.data = zeros.to(layer.weight_zero_point.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return model, compressor


def assert_decompresses_to(w, model, compressor):
    compressor.decompress_model(model)
    expected = model["layer"].weight.data
    if isinstance(w.format, formats.NVFP4):
        # It decompresses to bfloat16, after rounding the scales to that, so there are three roundings to our none.
        error = abs(cuquant.dequantize(w, dtype="float32") - as_numpy(expected.float()))
        assert (error <= 3 * 2**-8 * as_numpy(expected.float().abs())).all()
    else:
        assert_decodes_to(w, expected, "values")


@every_scheme
@every_dtype
def test_its_weights_decode(rng, tmp_path, format, weights, dtype):
    model, compressor = compressed(fresh_weight(rng, SHAPE, dtype), weights)
    compressor.update_config(str(tmp_path))
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"]
    assert_decompresses_to(loaded(tmp_path, model.state_dict()), model, compressor)


@every_scheme
@every_dtype
def test_quantizing_gives_its_bytes(rng, tmp_path, format, weights, dtype):
    x = fresh_weight(rng, SHAPE, dtype)
    theirs = compressed(x, weights)[0]["layer"].state_dict()
    ours = saved(tmp_path, cuquant.quantize(as_numpy(x), format))
    assert ours.keys() == theirs.keys()
    assert_same_tensors(ours, theirs)


@every_scheme
def test_it_reads_a_saved_weight(rng, tmp_path, format, weights):
    w = cuquant.quantize(as_numpy(fresh_weight(rng, SHAPE, torch.bfloat16)), format)
    cuquant.save(tmp_path / "ours.safetensors", {"layer.weight": w})
    model, compressor = compressed(torch.ones(SHAPE, dtype=torch.bfloat16), weights)
    model.load_state_dict(load_file(tmp_path / "ours.safetensors"))
    assert_decompresses_to(w, model, compressor)
