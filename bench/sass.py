"""Reads a kernel's machine code. What it gives are counts, never timings."""

from __future__ import annotations

import re
from typing import NamedTuple

_LABEL = re.compile(r"^\s*(\.L_\w+):")
_INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)\s*(.*?)\s*;")
_TARGET = re.compile(r"`\((\.L_\w+)\)")


class Instruction(NamedTuple):
    name: str  # with its modifiers, such as STG.E.128
    operands: str
    labels: tuple[str, ...]

    @property
    def opcode(self) -> str:
        return self.name.partition(".")[0]


def parse(disassembly: str) -> list[Instruction]:
    instructions: list[Instruction] = []
    labels: list[str] = []
    for line in disassembly.splitlines():
        if label := _LABEL.match(line):
            labels.append(label[1])
        elif instruction := _INSTRUCTION.match(line):
            instructions.append(Instruction(instruction[1], instruction[2], tuple(labels)))
            labels.clear()
    return instructions


def loops(instructions: list[Instruction]) -> list[list[Instruction]]:
    """The instructions from each backward branch's target to the branch."""
    places = {label: place for place, instruction in enumerate(instructions) for label in instruction.labels}
    found = []
    for place, instruction in enumerate(instructions):
        target = _TARGET.search(instruction.operands) if instruction.opcode == "BRA" else None
        if target and places[target[1]] <= place:
            found.append(instructions[places[target[1]] : place + 1])
    return found


def loop_with(instructions: list[Instruction], opcode: str) -> list[Instruction]:
    """The outermost loop that has this opcode. Raises LookupError if none has."""
    candidates = [loop for loop in loops(instructions) if any(item.opcode == opcode for item in loop)]
    if not candidates:
        raise LookupError(f"no loop has {opcode}")
    return max(candidates, key=len)
