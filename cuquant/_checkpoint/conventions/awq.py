"""AWQ's GEMM layout. It has GPTQ's names, but `qweight` is packed along the outputs."""

from __future__ import annotations

from cuquant import formats
from cuquant._checkpoint.config import number, truth, word
from cuquant._checkpoint.conventions import gptq
from cuquant._checkpoint.errors import quoted
from cuquant._checkpoint.layers import Convention, Layer, half_dtype
from cuquant._runtime.dtypes import FLOATS, INT32
from cuquant.formats._qtensor import QTensor

_CODES_PER_WORD = 8


def _stated_size(layer: Layer) -> int | None:
    config = layer.config.quantization
    layout = word(config.get("version") or config.get("format") or config.get("checkpoint_format") or "gemm")
    if layout != "gemm" or word(config.get("backend")) == "llm-awq":
        shown = "llm-awq" if layout == "gemm" else layout
        raise ValueError(f"only AWQ's GEMM layout is supported, and the config says {quoted(shown)}")
    bits = number(config.get("bits", config.get("w_bit")), "the config's bits")
    if bits not in (None, 4) or truth(config.get("zero_point"), "the config's zero_point") is False:
        raise ValueError("only AWQ with 4 bits and zero points is supported, and the config says otherwise")
    return number(config.get("group_size", config.get("q_group_size")), "the config's group_size")


def _read(layer: Layer) -> QTensor | None:
    module = layer.module
    data = layer.take(f"{module}qweight", (INT32,), rank=2)
    noted = layer.noted(formats.AWQ)
    is_stated = layer.config.method == "awq" and not layer.note
    stated = _stated_size(layer) if is_stated else None
    scales = layer.take(f"{module}scales", FLOATS, rank=2)
    (columns, words), (groups, rows) = data.shape, scales.shape
    if words * _CODES_PER_WORD != rows:
        if is_stated:
            raise ValueError(f"qweight {data.shape} and scales {scales.shape} disagree with AWQ's GEMM layout")
        return None
    if layer.config.method == "gptq" and not noted:
        raise ValueError(f"qweight {data.shape} and scales {scales.shape} are AWQ's, but the config says GPTQ")
    zeros = layer.take(f"{module}qzeros", (INT32,), rank=2)
    format = noted or formats.AWQ(gptq.group_size(columns, groups, stated, None))
    return layer.weight(format, (rows, columns), half_dtype(scales), data=data, zeros=zeros, scales=scales)


CONVENTION = Convention({"qweight": "weight"}, _read, lambda format: isinstance(format, formats.AWQ), gptq.write_packed)
