import json

from tests.support.children import run_module

KINDS = ("gguf", "safetensors", "cactus", "index", "config")


def fuzz(folder, seed, rounds):
    outcomes = json.loads(run_module("tests.checkpoint.fuzzing", folder, seed, rounds, timeout=3600))
    # Mutations that all load, or that are all refused, reach little.
    assert set(outcomes) == {f"{kind} {outcome}" for kind in KINDS for outcome in ("loaded", "refused")}


def test_a_mutated_checkpoint_decodes_or_raises_checkpoint_error(tmp_path):
    fuzz(tmp_path, seed=0, rounds=200)
