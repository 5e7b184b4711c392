"""GGUF, safetensors and Cactus files: awkward ones, damaged ones, and the mapping over them."""

import gc
import io
import os
import pickle
import struct
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np
import pytest

import cuquant
from cuquant._checkpoint.errors import plain_text
from tests.checkpoint.files import (
    SCALES,
    assert_refused,
    cactus,
    layer,
    raw_safetensors,
    string,
    write_gguf,
    write_safetensors,
)
from tests.support import vectors
from tests.support.compare import BF16, F32, assert_same
from tests.support.devices import ONE_OF_EACH
from tests.support.memory import traced
from tests.support.samples import normal

ONES = np.ones((2, 4), F32)
LLAMA = vectors.FOLDER / "gguf_llama.gguf"
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_the_mapping(tmp_path):
    path = write_safetensors(tmp_path / "a", layer("bnb_nf4_0") | {"norm": ONES}, {"by": "me"})
    with cuquant.load(path) as checkpoint:
        assert isinstance(checkpoint, Mapping)
        assert (list(checkpoint), dict(checkpoint.metadata)) == (["layer.weight", "norm"], {"by": "me"})
        weight, norm = checkpoint.values()
        assert not norm.flags.writeable
        assert not weight.arrays["data"].flags.writeable
        with pytest.raises(TypeError):
            checkpoint["norm"] = ONES
        for method in (checkpoint.__getitem__, checkpoint.prefetch, checkpoint.release):
            with pytest.raises(KeyError, match="absmax"):
                method("layer.weight.absmax")
    with pytest.raises(ValueError, match="closed"):
        checkpoint["norm"]
    checkpoint.close()
    del checkpoint
    gc.collect()
    assert_same(norm, ONES)
    assert_same(cuquant.dequantize(weight, dtype=F32), vectors.read("bnb_nf4_0")["expect.f32"])


def resident_bytes(path):
    """None if the file is not mapped."""
    _, found, rest = Path("/proc/self/smaps").read_text().partition(str(path))
    return int(rest.partition("Rss:")[2].split()[0]) * 1024 if found else None


@needs_proc
def test_pages_come_on_use_and_go_on_release(tmp_path):
    path = write_safetensors(tmp_path / "a", {"empty": ONES[:0], "big": np.ones(1 << 24, "u1")})
    checkpoint = cuquant.load(path)
    assert resident_bytes(path) < 1 << 22
    checkpoint.prefetch("big")
    assert checkpoint["big"].all()
    assert resident_bytes(path) >= 1 << 24
    checkpoint.release("big")
    checkpoint.release("empty")
    assert resident_bytes(path) < 1 << 22
    assert checkpoint["big"].all()
    checkpoint.close()
    assert resident_bytes(path) is None


@pytest.mark.parametrize("name", ["MODEL.GGUF", "model", "mon modèle é.safetensors"])
def test_content_decides_and_not_the_suffix(name, tmp_path):
    for write in (write_gguf, write_safetensors):
        path = write(tmp_path / name, {"a": ONES})
        for spelled in (path, str(path), os.fsencode(path), tmp_path):
            assert_same(cuquant.load(spelled)["a"], ONES)
        path.unlink()


def test_a_header_whose_length_looks_like_json(tmp_path):
    header = b'{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'.ljust(ord("{"))
    assert cuquant.load(raw_safetensors(tmp_path / "a", header, b"\7"))["a"].tolist() == [7]


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
IMPOSTORS = {
    "Git LFS pointer": LFS,
    "pickle or a zip": zipped(),
    "is a pickle": pickle.dumps({"a": [1.0] * 9}, 2),
    "web page": b"<!DOCTYPE html><html>",
    "is empty": b"",
    "only 3 bytes": b"GGU",
    "not a GGUF": b"just some words",
    "no weight_map": b'{"a": 1}',
}


@pytest.mark.parametrize("cause", IMPOSTORS)
def test_a_file_that_is_no_checkpoint(cause, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(IMPOSTORS[cause])
    assert_refused(tmp_path / "model.safetensors", "model.safetensors", cause)
    assert_refused(tmp_path, "model.safetensors", cause)


def test_a_path_that_is_no_file(tmp_path):
    assert_refused(tmp_path / "absent.gguf", "absent.gguf", "no such file")
    with pytest.raises(FileNotFoundError):
        cuquant.load(tmp_path / "absent.gguf")
    with pytest.raises(TypeError, match="path must be"):
        cuquant.load(3)
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        assert_refused(tmp_path / "pipe", "not a regular file")


@pytest.mark.parametrize("source", [LLAMA, vectors.FOLDER / "gptq_4bit.safetensors"], ids=lambda path: path.suffix)
def test_a_download_cut_anywhere(source, tmp_path):
    whole = source.read_bytes()
    for size in (*range(1, 1200, 13), len(whole) // 2, len(whole) - 1):
        (path := tmp_path / f"cut{size}").write_bytes(whole[:size])
        assert_refused(path, path.name, "truncated", *["tensor '"] * (size > 1200))


@pytest.mark.parametrize("name", ["gguf_llama.gguf", "hqq_3bit_axis1.safetensors", "bnb_nf4_5.safetensors"])
def test_a_damaged_header_raises_no_other_error(name, tmp_path, rng):
    whole, refused = (vectors.FOLDER / name).read_bytes(), 0
    for trial in range(150):
        damaged = bytearray(whole)
        damaged[rng.integers(1000)] = rng.choice(list(b'0129["\xff\x00'))
        (path := tmp_path / str(trial)).write_bytes(damaged)
        try:
            cuquant.load(path)
        except cuquant.CheckpointError:
            refused += 1
        path.unlink()
    assert refused > 30


def record(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


BAD_HEADERS = {
    "'a': unknown type 'F4'": {"a": record("F4")},
    "'a': its size disagrees with its shape": {"a": record(shape=[3])},
    "'a': its shape must be": {"a": record(shape=[-1, -2])},
    "limit of 8 axes": {"a": record(shape=[2] + [1] * 8)},
    "'a': the shape (0, 4611686018427387904": {"a": record(shape=[0, 2**62, 2**62], offsets=[0, 0])},
    "'a': data_offsets": {"a": record(offsets=[0])},
    "'a': its record": {"a": 3},
    "runs into 'b'": {"a": record(), "b": record(offsets=[4, 12])},
    "'a' twice": b'{"a": {}, "a": {}}',
    "not valid JSON": b'{"a": ',
    "limit of 32 levels": b'{"a":' + b"[" * 32 + b"]" * 32 + b"}",
    "nested more deeply": b'{"a":' + b"[" * 100_000,
    "__metadata__": {"__metadata__": [1]},
}


@pytest.mark.parametrize("cause", BAD_HEADERS)
def test_a_bad_safetensors_header(cause, tmp_path):
    assert_refused(raw_safetensors(tmp_path / "bad", BAD_HEADERS[cause], bytes(16)), "bad", cause)


def raw_gguf(*, entries=(), tensors=(), version=3):
    records = [
        string(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, *rest) for name, dims, *rest in tensors
    ]
    counts = struct.pack("<IQQ", version, len(tensors), len(entries))
    return b"GGUF" + counts + b"".join([*entries, *records]) + bytes(256)


def entry(key, layout, *values):
    return string(key) + struct.pack(f"<{layout}", *values)


BAD_BYTES = {
    "past the limit of 100000000": struct.pack("<Q", 2**40) + b'{"a"',
    "tensors, past the limit": b"GGUF" + struct.pack("<IQQ", 3, 2**40, 0),
    "entries, past the limit": b"GGUF" + struct.pack("<IQQ", 3, 0, 2**40),
    "list items": raw_gguf(entries=[entry(b"k", "IIQ", 9, 8, 2**40)]),
    "the header runs to": raw_gguf(entries=[entry(b"k", "IIQ", 9, 4, 2**40)]),
    "the header runs to byte 9223372036854775": raw_gguf(entries=[entry(b"k", "IIQQ", 9, 8, 1, 2**63)]),
    "limit of 32 levels": raw_gguf(entries=[entry(b"k", "I", 9) + struct.pack("<IQ", 9, 1) * 2000]),
    "'k' has the unknown type 13": raw_gguf(entries=[entry(b"k", "I", 13)]),
    "'k' twice": raw_gguf(entries=[entry(b"k", "IB", 0, 1)] * 2),
    "general.alignment": raw_gguf(entries=[entry(b"general.alignment", "II", 4, 0)]),
    "split metadata": raw_gguf(entries=[entry(b"split.count", "If", 6, 2.5)]),
    "big-endian": raw_gguf(version=3 << 24),
    "version must be 2 or 3, got 4": raw_gguf(version=4),
    "'t': unknown type": raw_gguf(tensors=[(b"t", [32], 99, 0)]),
    "'t': the rows of a q4_0": raw_gguf(tensors=[(b"t", [16, 2], 2, 0)]),
    "'t': appears twice": raw_gguf(tensors=[(b"t", [1], 0, 0), (b"t", [1], 0, 32)]),
    "'t': its size disagrees": raw_gguf(tensors=[(b"t", [9], 0, 0), (b"u", [1], 0, 32)]),
    "'t': has 9 axes": raw_gguf(tensors=[(b"t", [1] * 9, 0, 0)]),
    "'t': the file is truncated": raw_gguf(tensors=[(b"t", [2**40, 2**40], 0, 0)]),
}


@pytest.mark.parametrize("cause", BAD_BYTES)
def test_a_bad_header_is_refused_before_it_costs_memory(cause, tmp_path):
    (tmp_path / "bad").write_bytes(BAD_BYTES[cause])
    with traced() as peak_so_far:
        assert_refused(tmp_path / "bad", "bad", cause)
        assert peak_so_far() < 1 << 20


def test_names_print_as_plain_text(tmp_path):
    name = "é\x1b[2J\n\u202e"
    assert plain_text(name) == r"é\x1b[2J\n\u202e"
    assert_refused(raw_safetensors(tmp_path / "bad", {name: record("?")}), plain_text(name))
    assert list(cuquant.load(write_safetensors(tmp_path / "good", {name: ONES}))) == [name]


@pytest.mark.parametrize("alignment", [1, 8, 4096])
def test_gguf_alignments_and_plain_types(alignment, tmp_path):
    tensors = {
        code: np.arange(-3, 3).astype(code).reshape(2, 3)[:, : 1 + (code != "i1")]
        for code in ["i1", "f2", "i2", "i4", "i8", "f8"]
    }
    tensors = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    brain = np.arange(6).astype(BF16).reshape(2, 3)
    stored = tensors | {"bf16": ("BF16", brain.view("u1"))}
    checkpoint = cuquant.load(write_gguf(tmp_path / "a", stored, lambda writer: writer.add_custom_alignment(alignment)))
    for name, array in (tensors | {"bf16": brain}).items():
        assert_same(checkpoint[name], array)


def reshaped_file(path, kind, data, shape):
    return write_gguf(path, {"w": (kind, data)}, lambda writer: writer.add_array("comfy.gguf.orig_shape.w", shape))


@pytest.mark.devices(*ONE_OF_EACH)
@pytest.mark.parametrize("shape", [[16, 512], [128, 64], [512, 16], [2048, 4], [8, 256, 2, 2]], ids=str)
def test_a_tensor_that_comfyui_reshaped_to_fit_its_blocks(device, shape, tmp_path, rng):
    data = cuquant.load(LLAMA)["token_embd.weight"].arrays["data"]
    values = gguf.dequantize(data, gguf.GGMLQuantizationType.Q4_K).reshape(shape)
    loaded = cuquant.load(reshaped_file(tmp_path / "a", "Q4_K", data, shape))["w"]
    weight = device.move(loaded)
    assert weight.format.name == "q4_k"
    assert_same(device.get(cuquant.dequantize(weight)), values)
    if len(shape) == 2:
        rows, x = np.array([5, 2]), normal(rng, (2, shape[1]))
        assert_same(device.get(cuquant.embedding(device.put(rows), weight)), values[rows])
        np.testing.assert_allclose(device.get(cuquant.linear(device.put(x), weight)), x @ values.T, atol=1e-4)
    cuquant.save(tmp_path / "b", {"w": weight})
    assert_same(cuquant.dequantize(cuquant.load(tmp_path / "b")["w"]), values)


def test_an_original_shape_of_a_plain_tensor_and_a_wrong_one(tmp_path):
    assert cuquant.load(reshaped_file(tmp_path / "a", None, ONES, [4, 2, 1]))["w"].shape == (4, 2, 1)
    assert_refused(reshaped_file(tmp_path / "b", None, ONES, [4, 3]), "'w'", "orig_shape", "[4, 3]")


def test_cactus_files_and_a_folder_of_them(tmp_path):
    (tmp_path / "four.weights").write_bytes(cactus(3, (2, 4), bytes([0x21, 0x8F, 0x07, 0x3E]), SCALES, 2, flags=5))
    (tmp_path / "eight.weights").write_bytes(cactus(0, (2, 4), bytes([1, 2, 255, 128, 7, 0, 254, 3]), SCALES, 2))
    (tmp_path / "layer.0.norm").write_bytes(cactus(1, (4,), SCALES))
    (tmp_path / "config.txt").write_text("layers=1")
    checkpoint = cuquant.load(tmp_path)
    assert cuquant.dequantize(checkpoint["four"]).tolist() == [[1, 2, -2, -16], [3.5, 0, -8, 12]]
    assert cuquant.dequantize(checkpoint["eight"]).tolist() == [[1, 2, -2, -256], [3.5, 0, -8, 12]]
    assert checkpoint["layer.0.norm"].tolist() == [1, 2, 0.5, 4]
    assert [name for name in checkpoint if checkpoint.metadata[f"{name}.transposed"]] == ["four"]
    assert list(cuquant.load(tmp_path / "four.weights")) == ["four"]


BAD_CACTUS = {
    "only Cactus 1.5": cactus(1, (4,), SCALES, version=9),
    "unknown type": cactus(7, (4,), SCALES),
    "size disagrees": cactus(1, (5,), SCALES),
    "scales are missing": cactus(3, (16,), SCALES),
    "scales must take": cactus(0, (2, 4), bytes(8), SCALES, 4),
    "the header ends": cactus(1, (4,), SCALES)[:50],
    "the tensor ends": cactus(0, (2, 4), bytes(8), SCALES, 2)[:-1],
}


@pytest.mark.parametrize("cause", BAD_CACTUS)
def test_a_bad_cactus_file(cause, tmp_path):
    (tmp_path / "w.weights").write_bytes(BAD_CACTUS[cause])
    assert_refused(tmp_path / "w.weights", "w.weights", "tensor 'w'", cause)
