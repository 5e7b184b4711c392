"""These only decode here. Their packers get random codes and scales, which is what calibration would hand them."""

import importlib
import importlib.util
import sys

import pytest
import torch

from tests.peers.exchange import assert_decodes_to, assert_same_tensors, in_layer, loaded, saved

ROWS, COLUMNS = 96, 256


def import_alone(name):
    """Skips the package's `__init__`, which imports model classes that transformers no longer has."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def on_a_grid(rng, bits, g_idx):
    """A layer, with its scales and zero points by row and group. GPTQ cannot store a zero point of 0."""
    groups = (ROWS, int(g_idx.max()) + 1)
    scales = torch.from_numpy(rng.uniform(0.001, 0.02, groups)).half()
    zeros = torch.from_numpy(rng.integers(1, 2**bits, groups)).float()
    codes = torch.from_numpy(rng.integers(0, 2**bits, (ROWS, COLUMNS)))
    dense = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    dense.weight.data = ((codes - zeros[:, g_idx]) * scales[:, g_idx]).half()
    return dense, scales, zeros


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("group_size", "shuffled"), [(32, False), (128, True), (COLUMNS, False)])
def test_gptq_decodes_and_is_read_back(rng, tmp_path, bits, group_size, shuffled):
    def new_layer():
        module = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
        return module.QuantLinear(bits, group_size, COLUMNS, ROWS, bias=False)

    def weight_of(layer):
        return layer(torch.eye(COLUMNS, dtype=torch.float16)).T

    order = torch.from_numpy(rng.permutation(COLUMNS)) if shuffled else torch.arange(COLUMNS)
    g_idx = (order // group_size).int()
    theirs = new_layer()
    theirs.pack(*on_a_grid(rng, bits, g_idx), g_idx)
    w = loaded(tmp_path, in_layer(theirs.state_dict()))
    assert_decodes_to(w, weight_of(theirs), "values")

    reader = new_layer()
    reader.load_state_dict(saved(tmp_path, w))
    assert_same_tensors(reader.state_dict(), theirs.state_dict())
    assert_decodes_to(w, weight_of(reader), "values")


@pytest.mark.parametrize("group_size", [32, 128])
def test_awq_decodes_and_is_read_back(rng, tmp_path, group_size):
    gemm = import_alone("awq.modules.linear.gemm")

    def weight_of(layer):
        return gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, group_size).T

    dense, scales, zeros = on_a_grid(rng, 4, torch.arange(COLUMNS) // group_size)
    theirs = gemm.WQLinear_GEMM.from_linear(dense, 4, group_size, scales=scales.T, zeros=zeros.T)
    w = loaded(tmp_path, in_layer(theirs.state_dict()))
    assert_decodes_to(w, weight_of(theirs))

    reader = gemm.WQLinear_GEMM.from_linear(dense, 4, group_size, init_only=True)
    reader.load_state_dict(saved(tmp_path, w))
    assert_same_tensors(reader.state_dict(), theirs.state_dict())
    assert_decodes_to(w, weight_of(reader))
