"""The custom ops' backward passes. `linear` has one; the others raise if theirs is run."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from cuquant.torch import _custom_ops as ops


def _outline(value: Any) -> Any:
    """The shape and dtype of each tensor that needs a gradient. Keeps none alive."""
    if isinstance(value, list) and all(isinstance(item, Tensor) for item in value):
        return [_outline(item) for item in value]
    return (value.shape, value.dtype) if isinstance(value, Tensor) and value.requires_grad else None


def _missing(outline: Any, incoming: Tensor, what: str) -> Any:
    if isinstance(outline, list):
        return [_missing(item, incoming, what) for item in outline]
    return None if outline is None else ops.missing_gradient(incoming, *outline, what)


def _save_outlines(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.outlines = [_outline(value) for value in inputs]


def _refuse(name: str) -> None:
    def backward(ctx: Any, incoming: Any) -> tuple[Any, ...]:
        return tuple(_missing(ctx.outlines, incoming[0] if isinstance(incoming, list) else incoming, name))

    getattr(ops, name).register_autograd(backward, setup_context=_save_outlines)


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _save_outlines(ctx, inputs, output)
    ctx.save_for_backward(*inputs[1])
    ctx.layout, ctx.shape = inputs[2:4]


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _save_weight(ctx, inputs, output)
    ctx.is_plain = inputs[5] is None and inputs[7] is None


def _summed(incoming: Tensor, outline: Any) -> Tensor | None:
    """For a term that was broadcast. Sums in its own dtype, which under autocast is the wider."""
    return None if outline is None else incoming.to(outline[1]).sum_to_size(outline[0])


def _linear_backward(ctx: Any, incoming: Tensor) -> tuple[Any, ...]:
    if not ctx.is_plain:
        return tuple(_missing(ctx.outlines, incoming, "linear with an activation or experts"))
    x, arrays, _, _, bias, _, residual, _, _ = ctx.outlines
    if x is not None:
        x = ops.linear_transposed(incoming.to(x[1]), list(ctx.saved_tensors), ctx.layout, ctx.shape)
    arrays = _missing(arrays, incoming, "linear's weight")
    return x, arrays, None, None, _summed(incoming, bias), None, _summed(incoming, residual), None, None


def _transposed_backward(ctx: Any, incoming: Tensor) -> tuple[Any, ...]:
    y = ops.linear(incoming, list(ctx.saved_tensors), ctx.layout, ctx.shape, None, None, None, None, incoming.dtype)
    return y, _missing(ctx.outlines[1], incoming, "linear's weight"), None, None


def register() -> None:
    ops.linear.register_autograd(_linear_backward, setup_context=_save_linear)
    ops.linear_transposed.register_autograd(_transposed_backward, setup_context=_save_weight)
    for name in ("dequantize", "embedding", "qk_norm_rope", "rms_norm", "modulate", "rms_modulate", "gate_add"):
        _refuse(name)
