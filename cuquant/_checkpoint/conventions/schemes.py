"""compressed-tensors' config: groups of layers, each with a scheme for its weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from cuquant._checkpoint.config import number, section, truth, word
from cuquant._checkpoint.errors import quoted
from cuquant._checkpoint.layers import Layer, Pool

T = TypeVar("T")


class Scheme(NamedTuple):
    kind: str  # "int" or "float"
    bits: int
    symmetric: bool
    strategy: str
    group_size: int | None
    block: tuple[int, int] | None
    reordered: bool  # so that the layer has a g_idx
    targets: frozenset[str]


def tile_of(value: Any, name: str) -> tuple[int, int] | None:
    if value is None:
        return None
    lengths = value.lower().split("x") if isinstance(value, str) else value
    if isinstance(lengths, list) and len(lengths) == 2:
        rows, columns = (number(length, f"the config's {name}") or 0 for length in lengths)
        if min(rows, columns) > 0:
            return rows, columns
    raise ValueError(f"the config's {name} must be two positive lengths, got {quoted(value)}")


def _schemes(pool: Pool) -> list[Scheme]:
    if pool.config.method != "compressed-tensors":
        return []
    groups = section(pool.config.quantization, "config_groups")
    schemes = []
    for group in (section(groups, name) for name in groups):
        if weights := section(group, "weights"):
            size = number(weights.get("group_size"), "the config's group_size")
            scheme = Scheme(
                word(weights.get("type")) or "int",
                number(weights.get("num_bits"), "the config's num_bits") or 8,
                truth(weights.get("symmetric"), "the config's symmetric") is not False,
                word(weights.get("strategy")),
                size if size and size > 0 else None,
                tile_of(weights.get("block_structure"), "block_structure"),
                word(weights.get("actorder")) in ("group", "dynamic", "true"),
                frozenset(map(str, group.get("targets") or ())),
            )
            schemes.append(scheme)
    return schemes


def stated(layer: Layer, reading: Callable[[Scheme], T | None], shapes: str) -> T | None:
    """How the config reads the layer, or None if it has no schemes. `reading` is None where one does not fit.

    Shapes choose among the schemes: their targets may be regular expressions, which a file must not get to run,
    and they miss a layer whose name has gained a prefix.
    """
    schemes: list[Scheme] = layer.pool.once(_schemes)
    named = [scheme for scheme in schemes if layer.module[:-1] in scheme.targets]
    readings = {reading(scheme) for scheme in named or schemes} - {None}
    if len(readings) > 1:
        raise ValueError(f"several of the config's schemes fit {shapes}, and they decode it differently")
    if schemes and not readings:
        raise ValueError(f"the config's schemes disagree with {shapes}: a piece is missing, or the kind is unsupported")
    return readings.pop() if readings else None


def config(layout: str, weights: dict[str, Any], dense: list[str]) -> dict[str, Any]:
    group = {"targets": ["Linear"], "format": layout, "weights": {"symmetric": True, "dynamic": False} | weights}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | {"input_activations": None, "output_activations": None}},
        "ignore": dense,
    }


def grouping(group_size: int | None) -> dict[str, Any]:
    return {"strategy": "group" if group_size else "channel", "group_size": group_size}
