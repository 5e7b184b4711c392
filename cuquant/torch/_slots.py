"""Where a model holds each of its tensors, and how a layer is exchanged for a packed one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from cuquant.formats._qtensor import QTensor
from cuquant.torch._layers import Embedding, Linear
from cuquant.torch._packed_weight import PackedWeight

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Slot(NamedTuple):
    """A module's parameter, buffer or packed weight."""

    path: str  # of the module
    module: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}" if self.path else self.attribute

    @property
    def value(self) -> Any:
        return getattr(self.module, self.attribute)

    @property
    def is_saved(self) -> bool:
        return self.attribute not in self.module._non_persistent_buffers_set

    @property
    def is_turned(self) -> bool:
        """transformers' Conv1D is a linear layer whose weight is (inputs, outputs)."""
        kind = type(self.module)
        return self.attribute == "weight" and kind.__name__ == "Conv1D" and hasattr(self.module, "nf")

    @property
    def is_linear_weight(self) -> bool:
        return self.is_turned or (self.attribute == "weight" and isinstance(self.module, nn.Linear))

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)[:: -1 if self.is_turned else 1]


def tied_slots(model: Any) -> list[list[Slot]]:
    """Every slot, grouped by the tensor in it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    groups: dict[int, list[Slot]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if not isinstance(module, PackedWeight):
            packed = {name: child for name, child in module._modules.items() if isinstance(child, PackedWeight)}
            for attribute, value in (module._parameters | module._buffers | packed).items():
                if value is not None:
                    groups.setdefault(id(value), []).append(Slot(path, module, attribute))
    return list(groups.values())


def _obstacle(slot: Slot) -> str | None:
    module, kind = slot.module, type(slot.module)
    if not slot.is_linear_weight and not (slot.attribute == "weight" and isinstance(module, nn.Embedding)):
        return "is not the weight of a linear layer or an embedding"
    if not slot.path:
        return "belongs to the model itself, which cannot be replaced in place"
    if kind.__name__ == "NonDynamicallyQuantizableLinear":
        return "is read directly by nn.MultiheadAttention"
    is_usual = slot.is_turned or any(
        kind.forward is own.forward for own in (nn.Linear, nn.Embedding, Linear, Embedding)
    )
    if not is_usual or is_parametrized(module) or getattr(module, "max_norm", None) is not None:
        return f"belongs to a {kind.__name__} that computes in its own way"
    if "forward" in vars(module) or any(getattr(module, hooks) for hooks in _HOOKS):
        return "belongs to a layer with hooks, which would be lost"
    return None


def obstacle(slots: Sequence[Slot]) -> str | None:
    """Why these slots cannot share one packed weight, to follow the first one's name."""
    for slot in slots:
        reason = _obstacle(slot) or ("is transposed" if slot.is_turned != slots[0].is_turned else None)
        if reason:
            return reason if slot is slots[0] else f"is tied to {slot.name}, which {reason}"
    return None


def packed_weight(w: QTensor, like: Any) -> PackedWeight:
    """With the dtype and device of the weight that it replaces. A meta one has no device to give."""
    weight = PackedWeight(w)
    weight.dtype = like.dtype
    return weight if like.device.type == "meta" else weight.to(like.device)


def _packed_layer(slot: Slot, weight: PackedWeight) -> nn.Module:
    """With all that the slot's layer holds but its weight: models keep things of their own on layers."""
    old = slot.module
    layer: Any = Linear(weight) if slot.is_linear_weight else Embedding(weight)
    marks = {key: value for key, value in vars(old).items() if not callable(value)}
    vars(layer).update(marks | vars(layer))
    for table in ("_parameters", "_buffers", "_modules"):
        vars(layer)[table] = {name: value for name, value in vars(old)[table].items() if name != "weight"}
    layer._non_persistent_buffers_set = old._non_persistent_buffers_set - {"weight"}
    layer.weight, layer.training = weight.train(old.training), old.training
    return layer


def replace_layers(model: nn.Module, slots: Sequence[Slot], weight: PackedWeight) -> None:
    """For slots that have no `obstacle`, so it cannot fail."""
    layers: dict[int, nn.Module] = {}
    for slot in slots:
        if id(slot.module) not in layers:
            layers[id(slot.module)] = _packed_layer(slot, weight)
        parent, _, name = slot.path.rpartition(".")
        setattr(model.get_submodule(parent), name, layers[id(slot.module)])
