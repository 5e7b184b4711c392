"""A layer's `weight`: the stored arrays as buffers, which move with the model but are never converted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from cuquant.formats._qtensor import QTensor
from cuquant.torch._layouts import layout_of


def _as_bytes(array: Tensor) -> Tensor:
    """`reshape` would leave a lone element its old stride, which `view` refuses."""
    return array.contiguous().as_strided((array.numel(),), (1,)).view(torch.uint8)


class PackedWeight(nn.Module):
    """Has the `shape`, `dtype` and `device` of the decoded weight, which is what models ask of `layer.weight`.

    Layers that share one are tied.
    """

    requires_grad = False
    _buffers: dict[str, Tensor]
    _live: QTensor | None = None

    def __init__(self, w: QTensor) -> None:
        super().__init__()
        self.format, self.shape, self.ndim = w.format, torch.Size(w.shape), len(w.shape)
        self.dtype = getattr(torch, w.dtype.name)
        for name, array in w.to(torch.device(w.device)).arrays.items():
            self.register_buffer(name, array.detach())
        self.layout = layout_of(w.format, self._buffers)

    @property
    def device(self) -> torch.device:
        return self.data.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def as_qtensor(self) -> QTensor:
        return QTensor(self.format, self.shape, dtype=self.dtype, **self._buffers)

    def live_qtensor(self) -> QTensor:
        """One that is made once. It reads the table of buffers itself, so it holds none that was swapped out."""
        if self._live is None or self._live._arrays is not self._buffers:
            live = self.as_qtensor()
            live._arrays, self._live = self._buffers, live
        return self._live

    def extra_repr(self) -> str:
        return f"{self.format}, dtype={self.dtype}"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Its mere presence keeps `nn.TransformerEncoderLayer` off the fused path that reads its layers' weights."""
        raise TypeError(
            f"{getattr(function, '__name__', function)} needs a dense weight, got a packed one: call the layer, "
            "use cuquant.torch.linear or dequantize, or leave the layer dense with quantize_model's skip"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `half` and the like. A cast passes over bytes, and changes only what the weight decodes to."""
        probe = self.data.new_empty(0, dtype=self.dtype)
        self.dtype, on_bytes = fn(probe).dtype, fn(probe.to(torch.uint8))
        with torch.inference_mode(False):  # or even arrays that stay in place could not be saved for a backward pass
            for name, array in self._buffers.items():
                if on_bytes.dtype == torch.uint8:
                    self._buffers[name] = fn(_as_bytes(array)).view(array.dtype).view(array.shape)
                else:  # `Module.type` casts integers too
                    self._buffers[name] = array.to(on_bytes.device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Torch cannot unpickle 8-bit floats, except through `torch.load`, so they travel as bytes."""
        small = {name: array for name, array in self._buffers.items() if array.dtype.itemsize == 1}
        buffers = self._buffers | {name: array.view(torch.uint8) for name, array in small.items()}
        dtypes = {name: array.dtype for name, array in small.items()}
        return super().__getstate__() | {"_buffers": buffers, "_live": None, "dtypes": dtypes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        dtypes = state.pop("dtypes")
        super().__setstate__(state)
        self._buffers = self._buffers | {name: self._buffers[name].view(dtype) for name, dtype in dtypes.items()}

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if hasattr(state, "_metadata"):
            state._metadata[kwargs.get("prefix", "")[:-1]]["format"] = repr(self.format)
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        """Takes the arrays in the dtypes that they come in, where torch would cast them to those that are here."""
        errors = rest[-1]
        given = {name: state[prefix + name] for name in self._buffers if isinstance(state.get(prefix + name), Tensor)}
        if given and metadata.get("format", repr(self.format)) != repr(self.format):  # NF4 and FP4 have equal shapes
            errors.append(f"{prefix[:-1]} must be in {self.format}, got {metadata['format']}")
            return
        other = {
            name: array
            for name, array in given.items()
            if (array.dtype, array.shape) != (self._buffers[name].dtype, self._buffers[name].shape)
        }
        if other:
            try:
                QTensor(self.format, self.shape, **(self._buffers | given))
            except (TypeError, ValueError) as error:
                errors.append(f"{prefix[:-1]}: {error}")
                return
            self._buffers |= {
                name: self.data.new_empty(array.shape, dtype=array.dtype) for name, array in other.items()
            }
        super()._load_from_state_dict(state, prefix, metadata, *rest)
