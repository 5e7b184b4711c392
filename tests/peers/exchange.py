"""Weights cross between a peer and cuquant in files, so that the names and layouts are tested with the values."""

import ml_dtypes  # noqa: F401  (it teaches NumPy the names of the small floats)
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import cuquant
from tests.support.compare import assert_same

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def as_numpy(tensor):
    raw = tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
    return raw.view(str(tensor.dtype).removeprefix("torch.")).reshape(tuple(tensor.shape))


def fresh_weight(rng, shape, dtype=torch.float32):
    """Heavy tails, and rows of unlike sizes, so that every code occurs and a misplaced scale shows."""
    values = rng.standard_t(5, shape) * rng.uniform(0.01, 0.1, (*shape[:-1], 1))
    return torch.from_numpy(values.astype(np.float32)).to(dtype)


def in_layer(tensors):
    return {f"layer.{name}": tensor for name, tensor in tensors.items()}


def loaded(folder, tensors, name="layer.weight", **options):
    """The weight that cuquant finds among a peer's tensors."""
    path = folder / "theirs.safetensors"
    save_file({key: tensor.detach().contiguous().clone() for key, tensor in tensors.items()}, path)
    return cuquant.load(path, **options)[name]


def saved(folder, w):
    """The tensors that cuquant writes for a layer, as a peer reads them."""
    path = folder / "ours.safetensors"
    cuquant.save(path, {"layer.weight": w})
    return {name.removeprefix("layer."): tensor for name, tensor in load_file(path).items()}


def assert_decodes_to(w, expected, compare="bits"):
    expected = as_numpy(expected)
    assert_same(cuquant.dequantize(w, dtype=expected.dtype), expected, compare)


def assert_same_tensors(ours, theirs):
    for name, tensor in theirs.items():
        try:
            assert_same(as_numpy(ours[name]), as_numpy(tensor))
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
