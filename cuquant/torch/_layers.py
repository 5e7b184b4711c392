"""Layers over a packed weight. They subclass torch's, because that is how adapters and offloaders find layers."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from cuquant.formats._qtensor import QTensor
from cuquant.torch._functional import embedding, linear
from cuquant.torch._packed_weight import PackedWeight


def checked_matrix(w: Any) -> Any:
    if not isinstance(w, QTensor | PackedWeight):
        raise TypeError(f"w must be a QTensor or another layer's weight, got {type(w).__name__}")
    if len(w.shape) != 2:
        raise ValueError(f"w must be a matrix, got shape {tuple(w.shape)}")
    return w


def checked_bias(bias: Any, length: int) -> Any:
    if bias is not None:
        if not isinstance(bias, Tensor) or not bias.is_floating_point():
            got = bias.dtype if isinstance(bias, Tensor) else type(bias).__name__
            raise TypeError(f"bias must be a torch tensor of floats, got {got}")
        if bias.shape != (length,):
            raise ValueError(f"bias must have shape ({length},), got {tuple(bias.shape)}")
    return bias


def _packed(w: Any) -> PackedWeight:
    return w if isinstance(checked_matrix(w), PackedWeight) else PackedWeight(w)


class Linear(nn.Linear):
    """`x @ w.T + bias` over a frozen, packed `w (out_features, in_features)`.

    `w` is a QTensor, whose arrays are copied unless they are tensors, or another layer's `weight`, which ties the two.
    A `bias` that is no Parameter becomes one. Moving, casting, saving and copying the layer never convert `w`.
    """

    def __init__(self, w: Any, bias: Tensor | None = None) -> None:
        nn.Module.__init__(self)
        self.weight = _packed(w)
        self.out_features, self.in_features = self.weight.shape
        is_plain = checked_bias(bias, self.out_features) is not None and not isinstance(bias, nn.Parameter)
        self.register_parameter("bias", nn.Parameter(bias) if is_plain else bias)

    @property
    def qtensor(self) -> QTensor:
        """The weight, over the layer's own arrays."""
        return self.weight.as_qtensor()

    def forward(self, input: Tensor) -> Tensor:
        """The result has the input's dtype, or autocast's."""
        return linear(input, self.weight, self.bias)


class Embedding(nn.Embedding):
    """Decodes chosen rows of a frozen, packed `w (num_embeddings, embedding_dim)`. `w` is as for `Linear`."""

    padding_idx = max_norm = None
    norm_type, scale_grad_by_freq, sparse = 2.0, False, False

    def __init__(self, w: Any) -> None:
        nn.Module.__init__(self)
        self.weight = _packed(w)
        self.num_embeddings, self.embedding_dim = self.weight.shape

    @property
    def qtensor(self) -> QTensor:
        """The weight, over the layer's own arrays."""
        return self.weight.as_qtensor()

    def forward(self, input: Tensor) -> Tensor:
        """The result has `weight.dtype`, which casting the layer sets."""
        return embedding(input, self.weight)
