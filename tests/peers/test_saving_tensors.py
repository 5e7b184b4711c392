"""`save` takes torch's tensors."""

import torch

import cuquant
from tests.support.compare import F32


def test_torch_tensors(tmp_path):
    x = torch.nn.Parameter(torch.linspace(-1, 1, 128, dtype=torch.bfloat16).reshape(2, 64))
    weight = cuquant.quantize(x.detach(), "nvfp4")
    cuquant.save(tmp_path / "file", {"x": x.T, "w": weight})
    checkpoint = cuquant.load(tmp_path / "file")
    assert checkpoint["x"].astype(F32).tolist() == x.T.tolist()
    assert cuquant.dequantize(checkpoint["w"]).astype(F32).tolist() == cuquant.dequantize(weight).tolist()
