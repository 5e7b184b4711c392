"""GGUF's quantized types."""

from cuquant.formats._gguf_grids import IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS
from cuquant.formats._gguf_k import Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
from cuquant.formats._gguf_lookup import GGUF_MXFP4, GGUF_NVFP4, IQ4_NL, IQ4_XS
from cuquant.formats._gguf_plain import Q1_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, TQ1_0, TQ2_0

__all__ = [
    "GGUF_MXFP4",
    "GGUF_NVFP4",
    "IQ1_M",
    "IQ1_S",
    "IQ2_S",
    "IQ2_XS",
    "IQ2_XXS",
    "IQ3_S",
    "IQ3_XXS",
    "IQ4_NL",
    "IQ4_XS",
    "Q1_0",
    "Q2_K",
    "Q3_K",
    "Q4_0",
    "Q4_1",
    "Q4_K",
    "Q5_0",
    "Q5_1",
    "Q5_K",
    "Q6_K",
    "Q8_0",
    "TQ1_0",
    "TQ2_0",
]
