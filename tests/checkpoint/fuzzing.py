"""Mutates small checkpoints, loads them and decodes what loads. Anything but `CheckpointError` ends the process.

`python -m tests.checkpoint.fuzzing FOLDER SEED ROUNDS` leaves the file that failed in FOLDER.
"""

import faulthandler
import json
import random
import shutil
import sys
from collections import Counter
from pathlib import Path

import gguf
import numpy as np

import cuquant
from cuquant.formats._base import resolve
from tests.checkpoint.files import SCALES, cactus, write_gguf, write_json, write_safetensors
from tests.support import vectors
from tests.support.samples import quantized_near

MEMORY_BYTES = 1 << 30
SECONDS_A_CASE = 60  # only a hang comes near it
SAVED_FORMATS = ("nf4", "fp4", "int4", "int8", "fp8", "nvfp4", "mxfp4", "hqq")
NUMBERS = [0, 1, 2, 3, 7, 8, 31, 32, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63 - 1, 2**63, 2**64 - 1]
VALUES = [None, True, "", "\0", "\ud800", "../x", "x" * 300, "F32", "U8", "I32", [], [[]], [0], [1, 1], {}, {"": 0}]
VALUES += [-1, 0.5, float("inf"), float("nan"), 10**30, *NUMBERS]


def seeds(folder):
    """(kind, the path to load, the file to mutate)"""
    for path in sorted(vectors.FOLDER.glob("ckpt_*/config.json")):
        model = Path(shutil.copytree(path.parent, folder / path.parent.name))
        yield "config", model, model / "config.json"
        yield "safetensors", model, model / "model.safetensors"

    def place(name):
        (folder / name).mkdir()
        return folder / name / name

    for format in SAVED_FORMATS:
        weight = quantized_near(np.random.default_rng(0), resolve(format), (4, 128))
        cuquant.save(path := place(format), {"a.weight": weight})
        yield "safetensors", path, path
    for name in ("gptq_4bit_actorder", "awq_gemm_0"):
        layer = {key: array for key, array in vectors.read(name).items() if key.startswith("layer.")}
        path = write_safetensors(place(name), layer)
        settings = {"quant_method": name.partition("_")[0], "bits": 4}
        yield "safetensors", path, path
        yield "config", path, write_json(path.with_name("quantize_config.json"), settings)

    def fill(writer):
        writer.add_custom_alignment(32)
        writer.add_token_list(["a", "b"])
        writer.add_array("nested", [[1], [2, 3]])
        writer.add_array("comfy.gguf.orig_shape.q", [4, 16])
        writer.add_uint16(gguf.Keys.Split.LLM_KV_SPLIT_COUNT, 1)

    path = write_gguf(place("small"), {"q": ("Q8_0", np.ones((2, 34), "u1")), "f": np.ones((2, 3), "f4")}, fill)
    yield "gguf", path, path
    path = Path(shutil.copy(vectors.FOLDER / "gguf_types.gguf", place("types")))
    yield "gguf", path, path
    for precision, size, scales in ((0, 8, SCALES), (3, 4, SCALES), (1, 16, b"")):
        path = place(f"{precision}.weights")
        path.write_bytes(cactus(precision, (2, 4), bytes(range(size)), scales, 2 if scales else 0))
        yield "cactus", path, path
    path, shard_of = place("model.safetensors.index.json"), {"a": "one.safetensors", "b": "two.safetensors"}
    for name, shard in shard_of.items():
        write_safetensors(path.with_name(shard), {name: np.ones(2, "f4")})
    yield "index", path.parent, write_json(path, {"metadata": {"total_size": 16}, "weight_map": shard_of})


def mutated_json(dice, value):
    """One value is replaced, dropped or renamed, at any depth, even inside JSON that a string holds."""
    if isinstance(value, str) and value.startswith("{"):
        return json.dumps(mutated_json(dice, json.loads(value)))
    if not isinstance(value, dict | list) or not value or dice.random() < 0.05:
        return dice.choice(VALUES)
    value = value.copy()
    key = dice.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if dice.random() < 0.85:
        value[key] = mutated_json(dice, value[key])
    elif isinstance(value, dict):
        value[key[: dice.randrange(len(key) + 1)] + dice.choice(["x", "."])] = value.pop(key)
    elif dice.random() < 0.5:
        value.reverse()
    else:
        del value[key]
    return value


def mutated_bytes(dice, data):
    data = bytearray(data)
    for _ in range(dice.choice((1, 1, 2, 4))):
        at, width = dice.randrange(min(len(data), dice.choice((128, 2048, len(data)))) + 1), dice.choice((1, 4, 8))
        number = (dice.choice(NUMBERS) % 256**width).to_bytes(width, "little")
        stop, new = dice.choice([(at + width, number)] * 4 + [(at + 1, dice.randbytes(1)), (at, number), (None, b"")])
        data[at:stop] = new
    return bytes(data)


def mutated(dice, kind, data):
    if kind in ("gguf", "cactus") or dice.random() < 0.3:
        return mutated_bytes(dice, data)
    if kind != "safetensors":
        return json.dumps(mutated_json(dice, json.loads(data))).encode()
    stop = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(mutated_json(dice, json.loads(data[8:stop]))).encode()
    return len(header).to_bytes(8, "little") + header + data[stop:]


def use(path):
    with cuquant.load(path) as checkpoint:
        for tensor in checkpoint.values():
            if isinstance(tensor, cuquant.QTensor):
                assert cuquant.dequantize(tensor).shape == tensor.shape
            else:
                tensor.tobytes()


def main(folder, seed, rounds):
    by_kind, outcomes, dice = {}, Counter(), random.Random(seed)
    for kind, path, file in seeds(folder):
        use(path)
        by_kind.setdefault(kind, []).append((path, file, file.read_bytes()))
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    for kind in [*by_kind, "safetensors"] * rounds:
        path, file, data = dice.choice(by_kind[kind])
        file.write_bytes(mutated(dice, kind, data))
        faulthandler.dump_traceback_later(SECONDS_A_CASE, exit=True)
        try:
            use(path)
            outcomes[f"{kind} loaded"] += 1
        except cuquant.CheckpointError as error:
            if not str(error).isprintable():
                raise
            outcomes[f"{kind} refused"] += 1
        except BaseException as error:
            error.add_note(f"from {file}")
            raise
        file.write_bytes(data)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
