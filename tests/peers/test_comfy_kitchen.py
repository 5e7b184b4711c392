import json

import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class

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

NVFP4, FP8, INT8 = "TensorCoreNVFP4Layout", "TensorCoreFP8Layout", "TensorWiseINT8Layout"
ROTATED = {"convrot": True, "convrot_groupsize": 256}

# Our format, its layout and options, and the tag that ComfyUI writes beside the layer.
every_layout = pytest.mark.parametrize(
    ("format", "layout", "options", "tag"),
    [
        (formats.NVFP4("comfyui"), NVFP4, {}, "nvfp4"),
        (formats.FP8("e4m3", "tensor"), FP8, {}, "float8_e4m3fn"),
        (formats.FP8("e5m2", "tensor"), FP8, {"dtype": torch.float8_e5m2}, "float8_e5m2"),
        (formats.Int8(per_tensor=True), INT8, {}, "int8_tensorwise"),
        (formats.Int8(), INT8, {"per_channel": True}, "int8_tensorwise"),
    ],
    ids=["nvfp4", "e4m3", "e5m2", "int8-tensor", "int8-row"],
)


def tagged(tensors, **tag):
    return in_layer(tensors | {"comfy_quant": torch.tensor(list(json.dumps(tag).encode()), dtype=torch.uint8)})


def decoded(layout, tensors, shape, **params):
    """In float32, because for 16 bits its CPU code rounds the scales first."""
    scales = {"scale": tensors["weight_scale"]}
    if layout == NVFP4:
        scales = {"scale": tensors["weight_scale_2"], "block_scale": tensors["weight_scale"]}
    params = get_layout_class(layout).Params(orig_dtype=torch.float32, orig_shape=shape, **scales, **params)
    return QuantizedTensor(tensors["weight"], layout, params).dequantize()


@every_layout
@every_dtype
def test_its_weights_decode(rng, tmp_path, format, layout, options, tag, dtype):
    x = fresh_weight(rng, (144, 208), dtype)
    theirs = QuantizedTensor.from_float(x, layout, **options).state_dict("weight")
    w = loaded(tmp_path, tagged(theirs, format=tag))
    assert w.format == format
    assert_decodes_to(w, decoded(layout, theirs, w.shape))


@every_layout
@every_dtype
def test_quantizing_gives_its_bytes_and_it_reads_them(rng, tmp_path, format, layout, options, tag, dtype):
    # Below a largest value of 0.875, its float16 reciprocal of an E5M2 scale overflows, and every code saturates.
    x = 16 * fresh_weight(rng, (144, 208), dtype)
    w = cuquant.quantize(as_numpy(x), format)
    ours = saved(tmp_path, w)
    assert_same_tensors(ours, QuantizedTensor.from_float(x, layout, **options).state_dict("weight"))
    assert json.loads(bytes(ours["comfy_quant"]))["format"] == tag
    assert_decodes_to(w, decoded(layout, ours, w.shape))


def test_convrot_both_ways(rng, tmp_path):
    """The rotation's sums have no fixed order, so values agree closely, and a code may round the other way."""
    x = fresh_weight(rng, (40, 512))
    theirs = QuantizedTensor.from_float(x, INT8, per_channel=True, **ROTATED).state_dict("weight")
    mine = cuquant.quantize(as_numpy(x), formats.Int8(rotation=256))
    ours = saved(tmp_path, mine)
    assert json.loads(bytes(ours["comfy_quant"])).items() >= ROTATED.items()
    steps = (ours["weight"].int() - theirs["weight"].int()).abs()
    assert steps.max() <= 1
    assert steps.sum() <= 10
    for w, tensors in ((loaded(tmp_path, tagged(theirs, format="int8_tensorwise", **ROTATED)), theirs), (mine, ours)):
        expected = decoded(INT8, tensors, w.shape, **ROTATED)
        assert abs(cuquant.dequantize(w) - as_numpy(expected)).max() <= 1e-5 * expected.abs().max()
