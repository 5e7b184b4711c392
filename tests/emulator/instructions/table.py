"""The instruction table. A pattern must match the whole opcode, so an unlisted modifier is refused."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from tests.emulator.batch import Batch
from tests.emulator.errors import UnsupportedPtx
from tests.emulator.operands import Operands, Registers, Step
from tests.emulator.values import Value

Decoder = Callable[..., Step]

_table: list[tuple[re.Pattern[str], int, Decoder]] = []


class Formula(NamedTuple):
    """An instruction that maps the bits of its sources to the bits of its result, lane by lane."""

    function: Callable[..., Value]
    result: str
    sources: tuple[str, ...]


def instruction(pattern: str, since: int = 0) -> Callable[[Decoder], Decoder]:
    """Enter `decoder(operands, *groups)`. Dots in `pattern` are literal, and `since` is the first sm_."""

    def enter(decoder: Decoder) -> Decoder:
        _table.append((re.compile(pattern.replace(".", r"\.")), since, decoder))
        return decoder

    return enter


def formula(pattern: str, since: int = 0) -> Callable[[Callable[..., Formula]], Callable[..., Formula]]:
    """Enter `build(*groups)`, which needs no access to the operands."""

    def enter(build: Callable[..., Formula]) -> Callable[..., Formula]:
        cached = functools.cache(build)
        instruction(pattern, since)(lambda operands, *groups: bind(operands, cached(*groups)))
        return build

    return enter


# Most instructions are one of these three, because unpacking a list costs as much as a small NumPy operation.
# They are not closures, whose cells would give the garbage collector several times as many objects to visit.
def _unary(function: Callable[..., Value], d: int, a: int, r: Registers, batch: Batch) -> None:
    r[d] = function(r[a])


def _binary(function: Callable[..., Value], d: int, a: int, b: int, r: Registers, batch: Batch) -> None:
    r[d] = function(r[a], r[b])


def _general(function: Callable[..., Value], d: int, slots: tuple[int, ...], r: Registers, batch: Batch) -> None:
    r[d] = function(*[r[slot] for slot in slots])


def bind(operands: Operands, formula: Formula, texts: list[str] | None = None) -> Step:
    target, *sources = texts or operands.take(1 + len(formula.sources))
    slots = tuple(map(operands.source, sources, formula.sources))
    d = operands.target(target, formula.result)
    if len(slots) > 2:
        return functools.partial(_general, formula.function, d, slots)
    return functools.partial(_unary if len(slots) == 1 else _binary, formula.function, d, *slots)


@functools.cache
def _find(opcode: str, arch: int) -> tuple[Decoder, tuple[str, ...]]:
    for pattern, since, decoder in _table:
        if match := pattern.fullmatch(opcode):
            if arch < since:
                raise UnsupportedPtx(f"`{opcode}` needs sm_{since}, and the target is sm_{arch}")
            return decoder, match.groups("")
    raise UnsupportedPtx(f"unknown instruction or modifier in `{opcode}`")


def decode(opcode: str, operands: Operands) -> Step:
    decoder, groups = _find(opcode, operands.kernel.arch)
    return decoder(operands, *groups)
