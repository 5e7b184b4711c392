"""The optional last step of ModelOpt's export, which pads, swizzles and writes the header."""

import pytest
import torch
from modelopt.torch.export.unified_export_hf import _postprocess_safetensors
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import save_file

import cuquant
from tests.peers.exchange import assert_decodes_to, fresh_weight, in_layer

CONFIG = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def export(folder, x, **options):
    """Returns ModelOpt's own decoding."""
    codes, scales, global_scale = NVFP4QTensor.quantize(x, 16)
    pieces = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": global_scale}
    save_file(in_layer(pieces), folder / "model.safetensors")
    _postprocess_safetensors(folder, hf_quant_config=CONFIG, **options)
    return codes.dequantize(torch.float32, scale=scales, double_scale=global_scale, block_sizes={-1: 16})


@pytest.mark.parametrize("shape", [(256, 1024), (48, 64), (128, 80)], ids=str)
def test_an_export_decodes_unless_it_is_swizzled(rng, tmp_path, shape):
    x = fresh_weight(rng, shape)
    expected = export(tmp_path, x, padding_strategy="row")
    assert_decodes_to(cuquant.load(tmp_path)["layer.weight"], expected, "values")
    for marks_layers in (False, True):
        export(tmp_path, x, enable_swizzle_layout=True, enable_layerwise_quant_metadata=marks_layers)
        with pytest.raises(cuquant.CheckpointError, match="without enable_swizzle_layout"):
            cuquant.load(tmp_path)
