"""CUDA kernels for quantized models."""

from pathlib import Path as _Path

__version__ = "0.1.0"

# In a checkout, `bench` and `kernels_cu` lie beside this package rather than inside it.
_checkout = _Path(__file__).parent.parent
if not (_Path(__file__).parent / "kernels_cu").is_dir():
    __path__.append(str(_checkout))
