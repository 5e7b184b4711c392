"""The peers' own files, through `load`."""

import hashlib
import json

import numpy as np
import pytest

import cuquant
from cuquant import formats
from tests.checkpoint.files import assert_decodes, expected, layer, write_model
from tests.support import vectors
from tests.support.compare import BF16, F16, F32, assert_same
from tests.support.devices import ONE_OF_EACH

CASES = {
    case["file"].split(".")[0]: case for case in json.loads((vectors.FOLDER / "manifest.json").read_text())["cases"]
}
LAYERS = [name for name, case in CASES.items() if any(key.startswith("layer.") for key in case["arrays"])]
LAYERS += [name for name in CASES if name.startswith("ckpt_ct")]
LAYERS = sorted(set(LAYERS) - {"act1d_0", "act1d_1"})


def load(name):
    unmarked = {"nvfp4_comfy_random": "comfyui", "nvfp4_modelopt_0": "modelopt", "nvfp4_modelopt_1": "modelopt"}
    path = vectors.FOLDER / (name if name.startswith("ckpt") else f"{name}.safetensors")
    return cuquant.load(path, nvfp4=unmarked.get(name))


def test_no_kind_of_vector_is_left_out():
    kinds = {name.split("_")[0] for name in LAYERS}
    assert kinds == {"awq", "bnb", "ckpt", "fp8", "gptq", "hqq", "int8", "nvfp4"}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_becomes_one_weight_with_the_peers_values(name):
    checkpoint = load(name)
    assert {key for key in checkpoint if key.startswith("layer.")} - {"layer.bias"} == {"layer.weight"}
    assert_decodes(checkpoint["layer.weight"], name)


@pytest.mark.parametrize("name", LAYERS)
def test_at_odd_offsets_and_under_a_prefix(name, tmp_path):
    if name.startswith("ckpt"):
        (tmp_path / "config.json").write_bytes((vectors.FOLDER / name / "config.json").read_bytes())
    write_model(tmp_path, {f"model.diffusion_model.{key}": array for key, array in layer(name).items()})
    keyword = "modelopt" if "modelopt" in name else "comfyui"
    assert_decodes(cuquant.load(tmp_path, nvfp4=keyword)["model.diffusion_model.layer.weight"], name)


@pytest.mark.devices(*ONE_OF_EACH)
@pytest.mark.parametrize("name", ["bnb_nf4_0", "gptq_4bit_actorder", "hqq_3bit_axis1", "fp8_block_transformers"])
def test_an_unaligned_mapped_weight_moves_to_a_device(device, name, tmp_path):
    weight, values = cuquant.load(write_model(tmp_path, layer(name)))["layer.weight"], expected(name)
    moved = weight.to("cpu" if device.is_host else "cuda")
    assert_same(device.get(cuquant.dequantize(moved, dtype=values.dtype)), values, "values")


@pytest.mark.parametrize(("name", "dtype"), [("ckpt_bnb_nf4_nested", BF16), ("ckpt_bnb_llmint8", F16)])
def test_a_whole_model(name, dtype):
    checkpoint, values = load(name), vectors.read(f"{name}.expected")
    weights = {key: tensor for key, tensor in checkpoint.items() if isinstance(tensor, cuquant.QTensor)}
    assert (len(weights), len(checkpoint)) == (7, 12)
    assert {tensor.dtype for tensor in checkpoint.values()} == {dtype}
    for key, array in values.items():
        assert_same(cuquant.dequantize(weights[key.removeprefix("expect.")], dtype=array.dtype), array)


def test_a_stack_of_experts_has_its_inputs_last():
    weight = load("mxfp4_gptoss")["experts.down_proj"]
    assert_same(cuquant.dequantize(weight), expected("mxfp4_gptoss").swapaxes(1, 2))


@pytest.mark.parametrize(
    ("name", "format", "dtype"),
    [
        ("awq_gemm_0", formats.AWQ(32), F16),
        ("gptq_3bit", formats.GPTQ(3, 32, 1), F16),
        ("hqq_4bit_axis1_asfloat", formats.HQQ(4, 64, 1), BF16),
        ("ckpt_ct_w4_asym", formats.PackedInt(4, 32, False), F16),
        ("ckpt_ct_fp8_block_ragged", formats.FP8("e4m3", (128, 128)), BF16),
        ("fp8_comfy_e5m2", formats.FP8("e5m2"), F32),
        ("int8_comfy_convrot", formats.Int8(rotation=256), F32),
    ],
)
def test_the_format_and_the_recorded_dtype(name, format, dtype):
    weight = load(name)["layer.weight"]
    assert (weight.format, weight.dtype) == (format, dtype)


def test_a_group_index_is_kept_only_if_it_reorders():
    assert "g_idx" not in load("gptq_4bit")["layer.weight"].arrays
    assert "g_idx" in load("gptq_4bit_actorder")["layer.weight"].arrays


def test_every_gguf_type():
    checkpoint, values = cuquant.load(vectors.FOLDER / "gguf_types.gguf"), vectors.read("gguf_types.expected")
    assert {f"expect.{name}.f32" for name in checkpoint} == {key for key in values if key.endswith(".f32")}
    assert [(type(checkpoint[name]), checkpoint[name].dtype) for name in ("F32", "F16", "BF16")] == [
        (np.ndarray, dtype) for dtype in (F32, F16, BF16)
    ]
    for name, tensor in checkpoint.items():
        assert_same(cuquant.dequantize(tensor, dtype=F32), values[f"expect.{name}.f32"])


def test_a_model_from_llama_quantize():
    checkpoint = cuquant.load(vectors.FOLDER / "gguf_llama.gguf")
    digests = {name: hashlib.sha256(cuquant.dequantize(tensor)).hexdigest() for name, tensor in checkpoint.items()}
    assert digests == {name: case["sha256_f32"] for name, case in CASES["gguf_llama"]["params"]["tensors"].items()}
    assert checkpoint.metadata["general.architecture"] == "llama"
