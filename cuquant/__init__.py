"""CUDA kernels for quantized models, with no build step and a NumPy fallback.

Importing this package never touches CUDA. Arrays on a device run on that device; host arrays run in NumPy.
"""

from pathlib import Path as _Path

from cuquant import formats
from cuquant._checkpoint.errors import CheckpointError
from cuquant._checkpoint.loading import load
from cuquant._checkpoint.writing import save
from cuquant._ops.attention.attend import attention
from cuquant._ops.attention.kv_cache import KVCache
from cuquant._ops.convrot import convrot
from cuquant._ops.dequantize import dequantize, dequantize_blockwise, dequantize_nvfp4
from cuquant._ops.embedding import embedding
from cuquant._ops.matmul.linear import linear
from cuquant._ops.matmul.raw import matmul_int4, matmul_int8
from cuquant._ops.pack_bits import pack_bits, unpack_bits
from cuquant._ops.quantize import quantize
from cuquant._ops.rope import qk_norm_rope, rope
from cuquant._ops.rope_tables import rope_angles, rope_table
from cuquant._ops.variants import precompile
from cuquant.formats._qtensor import QTensor

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "KVCache",
    "QTensor",
    "attention",
    "convrot",
    "dequantize",
    "dequantize_blockwise",
    "dequantize_nvfp4",
    "embedding",
    "formats",
    "linear",
    "load",
    "matmul_int4",
    "matmul_int8",
    "pack_bits",
    "precompile",
    "qk_norm_rope",
    "quantize",
    "rope",
    "rope_angles",
    "rope_table",
    "save",
    "unpack_bits",
]

# In a checkout, `bench` and `kernels_cu` lie beside this package rather than inside it.
if not (_Path(__file__).parent / "kernels_cu").is_dir():
    __path__.append(str(_Path(__file__).parent.parent))
