"""The peers' vectors, as weights with the values that the peer decoded them to."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cuquant import QTensor, formats
from tests.support.compare import BF16, E4M3, E5M2, F16, F32, rounded

FOLDER = Path(__file__).parents[1] / "vectors"
_CASES = {case["file"].split(".")[0]: case for case in json.loads((FOLDER / "manifest.json").read_text())["cases"]}
_DTYPES = {"F32": F32, "F16": F16, "BF16": BF16, "F8_E4M3": E4M3, "F8_E5M2": E5M2}
_DTYPES |= {"U8": "u1", "I8": "i1", "I32": "i4", "I64": "i8"}
_SUFFIXES = {F32: "f32", F16: "f16", BF16: "bf16"}


@functools.cache
def read(name):
    """A safetensors file's arrays, read-only. That package's NumPy loader lacks bfloat16 and float8."""
    contents = (FOLDER / f"{name}.safetensors").read_bytes()
    start = 8 + int.from_bytes(contents[:8], "little")
    header = json.loads(contents[8:start])
    header.pop("__metadata__", None)
    body = contents[start:]
    return {
        key: np.frombuffer(body[slice(*entry["data_offsets"])], _DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for key, entry in header.items()
    }


class Vector(NamedTuple):
    format: object
    shape: tuple
    arrays: dict
    decoded: dict  # by dtype
    compare: str
    input: object  # what the peer quantized, if the vector has it

    @property
    def weight(self):
        return QTensor(self.format, self.shape, **self.arrays)


def _decoded(case, tensors):
    exact = tensors["expect.f32"]
    if not case.get("half_is_cast_of_f32"):
        return {dtype: rounded(exact, dtype) for dtype in _SUFFIXES}
    return {dtype: tensors[f"expect.{suffix}"] for dtype, suffix in _SUFFIXES.items()}


def _bitsandbytes(tensors, prefix):
    (state,) = (
        json.loads(value.tobytes()) for key, value in tensors.items() if key.startswith(f"{prefix}.quant_state")
    )
    nested = "nested_offset" in state
    arrays = {"data": tensors[prefix].view(np.uint8), "scales": tensors[f"{prefix}.absmax"]}
    arrays["code"] = tensors[f"{prefix}.quant_map"]
    if nested:
        arrays["nested_scales"] = tensors[f"{prefix}.nested_absmax"]
        arrays["nested_code"] = tensors[f"{prefix}.nested_quant_map"]
        arrays["nested_offset"] = np.array(state["nested_offset"], F32)
    format = {"nf4": formats.NF4, "fp4": formats.FP4}[state["quant_type"]](state["blocksize"], nested)
    return format, tuple(state["shape"]), arrays


def _nvfp4(convention, tensors, *keys):
    arrays = dict(zip(("data", "scales", "global_scale"), (tensors[key] for key in keys), strict=True))
    return formats.NVFP4(convention), (len(arrays["data"]), 2 * arrays["data"].shape[1]), arrays


def _compressed_int4(tensors):
    """compressed-tensors stores each code plus 8, in rows padded to whole words."""
    rows, columns = map(int, tensors["layer.weight_shape"])
    data = tensors["layer.weight_packed"].view(np.uint8)[:, : (columns + 1) // 2] ^ np.uint8(0x88)
    if columns % 2:
        data[:, -1] &= 0x0F
    scales = tensors["layer.weight_scale"]
    group_size = None if scales.shape[1] == 1 else columns // scales.shape[1]
    return formats.Int4(group_size), (rows, columns), {"data": data, "scales": scales}


def load(name):
    """`name` is a file's stem, followed for a whole checkpoint by a colon and a tensor's name."""
    name, _, tensor = name.partition(":")
    case = _CASES[name]
    tensors = read(case["file"].removesuffix(".safetensors"))
    stored = read(f"{name}/model") if "checkpoint" in case else tensors
    kind = case["params"].get("scheme", case["format"])
    if kind in ("bnb-4bit", "checkpoint-bnb-nf4_nested"):
        weight = _bitsandbytes(stored, tensor or "layer.weight")
    elif kind == "bnb-blockwise8":
        arrays = {"data": stored["q"], "scales": stored["absmax"], "code": stored["code"]}
        weight = formats.Codebook8(case["params"]["blocksize"]), stored["q"].shape, arrays
    elif kind in ("nvfp4-comfy", "nvfp4-modelopt"):
        convention = "comfyui" if kind == "nvfp4-comfy" else "modelopt"
        weight = _nvfp4(convention, stored, "layer.weight", "layer.weight_scale", "layer.weight_scale_2")
    elif kind == "nvfp4-torchao":
        weight = _nvfp4("torchao", stored, "q", "scale", "global_scale")
    elif kind == "nvfp4":
        keys = ("layer.weight_packed", "layer.weight_scale", "layer.weight_global_scale")
        weight = _nvfp4("compressed-tensors", stored, *keys)
    else:
        weight = _compressed_int4(stored)
    decoded = _decoded(case, tensors) if "expect.f32" in tensors else {}
    if "checkpoint" in case:
        values = tensors[f"expect.{tensor or 'layer.weight'}"]
        decoded[values.dtype] = values
    return Vector(*weight, decoded, case["compare"], tensors.get("input"))


def _named(*kinds):
    return [name for name, case in _CASES.items() if case["format"] in kinds]


BLOCKWISE = _named("bnb-4bit", "bnb-blockwise8")
NVFP4 = _named("nvfp4-comfy", "nvfp4-modelopt", "nvfp4-torchao")
INT4 = ["ckpt_ct_w4_sym", "ckpt_ct_w4_channel_ragged"]
_NESTED_MODEL = [
    f"ckpt_bnb_nf4_nested:{key.removeprefix('expect.')}" for key in _CASES["ckpt_bnb_nf4_nested"]["arrays"]
]
# No QTensor convention pairs low-first nibbles with swizzled scales.
WEIGHTS = [
    name for name in (*BLOCKWISE, *NVFP4, "ckpt_ct_nvfp4", *INT4, *_NESTED_MODEL) if name != "nvfp4_torchao_swizzled"
]
