"""Operands to slots of the register file. Literals, symbols and special registers get slots too."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import numpy as np

from tests.emulator.errors import UnsupportedPtx
from tests.emulator.parser import Declaration, Kernel, Statement, literal
from tests.emulator.values import BITS, UNSIGNED, Value

if TYPE_CHECKING:
    from tests.emulator.batch import Batch

Registers = list[Value]
Step = Callable[[Registers, "Batch"], None]

# Grids, blocks and clusters are flat, so only the x components vary.
_INDICES = ("tid", "ctaid", "clusterid", "cluster_ctaid")
_SIZES = ("ntid", "nctaid", "nclusterid", "cluster_nctaid")
_FIXED = {f"%{name}.{axis}": str(int(name in _SIZES)) for name in _INDICES + _SIZES for axis in "yz"}
_FIXED["WARP_SZ"] = "32"
_SPECIAL = {f"%{name}.x" for name in _INDICES + _SIZES}
_SPECIAL |= {"%laneid", "%cluster_ctarank", "%cluster_nctarank", "%dynamic_smem_size"}

_ADDRESS = re.compile(r"\[([^+\]]+)(?:\+(-?\w+))?\]")
_UNWRITTEN = {bits: np.array(0xCDCDCDCDCDCDCDCD % (1 << bits), dtype) for bits, dtype in UNSIGNED.items()}


class Operands:
    """Resolves the operands of one statement after another, noting which registers each reads and writes."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.symbols = {variable.name: variable for variable in kernel.variables + kernel.parameters}
        self.initial: Registers = []
        self.late: dict[int, tuple[str, int]] = {}  # slot: name and bits of a value known only at launch
        self._slots: dict[Hashable, int] = {}
        self._scope: dict[str, Declaration] = {}
        self._texts: tuple[str, ...] = ()
        self.reads: list[int] = []
        self.writes: list[int] = []

    def begin(self, statement: Statement) -> None:
        self._scope, self._texts = statement.registers, statement.operands
        self.reads, self.writes = [], []

    def take(self, least: int, most: int | None = None) -> tuple[str, ...]:
        if not least <= len(self._texts) <= (most or least):
            raise UnsupportedPtx(f"{len(self._texts)} operands, where {least} are modelled")
        return self._texts

    def _register(self, text: str) -> Declaration | None:
        return self._scope.get(text) or self.kernel.registers.get(text)

    def _slot(self, key: Hashable, initial: Value) -> int:
        slot = self._slots.setdefault(key, len(self.initial))
        if slot == len(self.initial):
            self.initial.append(initial)
        return slot

    def _register_slot(self, name: str, register: Declaration, type_: str) -> int:
        if register.bits != BITS[type_]:
            raise UnsupportedPtx(f"{name} has {register.bits} bits, and is used as {type_}")
        return self._slot((name, register), _UNWRITTEN[register.bits])

    def container(self, text: str, type_: str) -> str:
        """The type of the operand itself: `ld`, `st` and `cvt` accept registers wider than their type."""
        register = self._register(text)
        return f"b{register.bits}" if register and register.bits > BITS[type_] else type_

    def source(self, text: str, type_: str) -> int:
        if register := self._register(text):
            self.reads.append(self._register_slot(text, register, type_))
            return self.reads[-1]
        bits = BITS[type_]
        if text in _SPECIAL or text in self.symbols:
            slot = self._slot((text, bits), None)
            self.late[slot] = text, bits
            return slot
        value = literal(_FIXED.get(text, text), type_)
        return self._slot((value, bits), np.array(value, UNSIGNED[bits]))

    def target(self, text: str, type_: str) -> int:
        register = Declaration(0, BITS[type_]) if text == "_" else self._register(text)
        if register is None:
            raise UnsupportedPtx(f"`{text}` is not a declared register")
        self.writes.append(self._register_slot(text, register, type_))
        return self.writes[-1]

    def condition(self, text: str) -> Callable[[Registers], Value]:
        slot = self.source(text.lstrip("!"), "pred")
        return (lambda r: ~r[slot]) if text[0] == "!" else (lambda r: r[slot])

    def address(self, text: str) -> Callable[[Registers], Value]:
        """A reader of `[base+offset]` as int64. A 32-bit base wraps before it is widened."""
        match = _ADDRESS.fullmatch(text)
        if match is None:
            raise UnsupportedPtx(f"`{text}` is not an address")
        register = self._register(match[1])
        type_ = "b32" if register and register.bits == 32 else "b64"
        base = self.source(match[1], type_)
        offset = np.array(literal(match[2] or "0", type_), UNSIGNED[BITS[type_]])
        if type_ == "b32":
            return lambda r: (r[base] + offset).astype(np.int64)
        return lambda r: (r[base] + offset).view(np.int64)


def elements(text: str, count: int | None = None) -> list[str]:
    """The members of `{a,b}`, or the operand alone."""
    members = text.strip("{}").split(",")
    if count not in (None, len(members)):
        raise UnsupportedPtx(f"`{text}` should have {count} elements")
    return members
