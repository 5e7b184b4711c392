"""Files made without our own writers."""

import json
import struct

import gguf
import ml_dtypes
import numpy as np
import pytest

import cuquant
from tests.support import vectors
from tests.support.compare import BF16, E4M3, E5M2, F16, assert_same

_TYPES = {BF16: "BF16", E4M3: "F8_E4M3", E5M2: "F8_E5M2", np.dtype(ml_dtypes.float8_e8m0fnu): "F8_E8M0"}


def raw_safetensors(path, header, body=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)
    return path


def write_safetensors(path, tensors, metadata=None):
    """Every tensor of an even size lies at an odd offset, until one of an odd size comes."""
    header, body = {} if metadata is None else {"__metadata__": metadata}, b""
    for name, array in tensors.items():
        kind = _TYPES.get(array.dtype, f"{array.dtype.kind.upper()}{8 * array.itemsize}")
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [len(body), len(body) + array.nbytes]}
        body += array.tobytes()
    text = json.dumps(header).encode()
    return raw_safetensors(path, text + b" " * (1 - len(text) % 2), body)


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def write_model(folder, tensors, quantization=None, metadata=None):
    write_safetensors(folder / "model.safetensors", tensors, metadata)
    if quantization is not None:
        write_json(folder / "config.json", {"quantization_config": quantization})
    return folder


def write_gguf(path, tensors, fill=lambda writer: None, architecture="test", **options):
    """A tensor is an array, or a type's name and its bytes."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    fill(writer)
    for name, tensor in tensors.items():
        kind, array = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, array, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def string(value):
    return struct.pack("<Q", len(value)) + value


def cactus(precision, shape, data, scales=b"", group_size=0, *, version=1, flags=None):
    sizes = (len(data), len(scales), group_size, group_size and shape[-1] // group_size)
    fields = (version, bool(scales) if flags is None else flags, 32, len(shape), *(*shape, 0, 0, 0)[:4], precision)
    header = struct.pack("<4s4I4QI2Q2I", b"CACT", *fields, *sizes)
    return header.ljust(96, b"\0") + scales + bytes(-len(scales) % 32) + data


SCALES = np.array([1, 2, 0.5, 4], F16).tobytes()


def text(value):
    return np.frombuffer((value if isinstance(value, str) else json.dumps(value)).encode(), np.uint8)


def layer(vector, *, without=()):
    """The stored tensors of a vector's one layer."""
    tensors = vectors.read(f"{vector}/model" if vector.startswith("ckpt") else vector)
    return {
        name: array
        for name, array in tensors.items()
        if name.startswith(("layer.", "experts.")) and name.partition(".")[2] not in without
    }


def quantization_of(vector):
    return json.loads((vectors.FOLDER / vector / "config.json").read_text())["quantization_config"]


def expected(vector):
    tensors = vectors.read(f"{vector}.expected" if vector.startswith("ckpt") else vector)
    keys = ("approx.weight_unrotated", "expect.layer.weight", "expect.f32", "expect.f16", "expect.bf16")
    return next(tensors[key] for key in keys if key in tensors)


def assert_decodes(weight, vector):
    values = expected(vector)
    decoded = cuquant.dequantize(weight, dtype=values.dtype)
    if "convrot" in vector:
        np.testing.assert_allclose(decoded, values, rtol=0, atol=1e-5 * np.abs(values).max())
    else:
        assert_same(decoded, values, "values")


def assert_refused(path, *parts, **options):
    with pytest.raises(cuquant.CheckpointError) as caught:
        cuquant.load(path, **options)
    message = str(caught.value)
    assert message.isprintable()
    # Pytest names the folder after the test, so its words must not count.
    folder = path if path.is_dir() else path.parent
    assert str(folder) in message
    assert [part for part in parts if part not in message.replace(str(folder), "")] == [], message
