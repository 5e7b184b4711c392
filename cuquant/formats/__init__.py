"""The weight formats. Pass an instance, or its name, to `cuquant.quantize` or `cuquant.QTensor`."""

from cuquant.formats._base import names
from cuquant.formats._blockwise import FP4, NF4, Codebook8
from cuquant.formats._int4 import Int4
from cuquant.formats._nvfp4 import NVFP4

__all__ = ["FP4", "NF4", "NVFP4", "Codebook8", "Int4", "names"]
