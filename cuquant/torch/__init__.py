"""cuquant for PyTorch: layers that hold packed weights, model conversion, and ops that `torch.compile` can trace."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "torch":
        raise
    raise ModuleNotFoundError('cuquant.torch needs PyTorch: pip install "cuquant[torch]"', name="torch") from None

from cuquant.torch._functional import (
    dequantize,
    embedding,
    gate_add,
    linear,
    modulate,
    qk_norm_rope,
    rms_modulate,
    rms_norm,
)
from cuquant.torch._layers import Embedding, Linear
from cuquant.torch._loading import load_model
from cuquant.torch._parallel import ColumnParallelLinear, RowParallelLinear
from cuquant.torch._quantizing import quantize_model

__all__ = [
    "ColumnParallelLinear",
    "Embedding",
    "Linear",
    "RowParallelLinear",
    "dequantize",
    "embedding",
    "gate_add",
    "linear",
    "load_model",
    "modulate",
    "qk_norm_rope",
    "quantize_model",
    "rms_modulate",
    "rms_norm",
]
