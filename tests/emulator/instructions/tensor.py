"""Tensor-core instructions, and the fragment layouts that the calibration fixtures vouch for."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tests.emulator import floats
from tests.emulator.batch import Batch
from tests.emulator.instructions.table import instruction
from tests.emulator.instructions.warp import check_whole_warps
from tests.emulator.operands import Operands, Registers, Step, elements
from tests.emulator.values import WARP, Array


class Layout:
    """Which matrix element each lane holds, from `place(lane // 4, lane % 4, element) -> (row, column)`."""

    def __init__(self, rows: int, columns: int, place: Callable[[Array, Array, Array], tuple[Array, Array]]):
        lane, element = np.indices((WARP, rows * columns // WARP))
        row, column = place(lane // 4, lane % 4, element)
        self._shape = rows, columns
        self._position = (row * columns + column).ravel()
        self._holder = np.argsort(self._position)

    def matrices(self, fragments: Array) -> Array:
        return fragments.reshape(-1, len(self._holder)).take(self._holder, axis=1).reshape(-1, *self._shape)

    def fragments(self, matrices: Array) -> Array:
        return matrices.reshape(-1, len(self._position)).take(self._position, axis=1)


# Looked up at each execution, so that the calibration tests can plant errors.
LAYOUTS = {
    "a": Layout(16, 16, lambda group, quad, i: (group + 8 * (i // 2 % 2), 2 * quad + i % 2 + 8 * (i // 4))),
    "b": Layout(16, 8, lambda group, quad, i: (2 * quad + i % 2 + 8 * (i // 2), group)),
    "c": Layout(16, 8, lambda group, quad, i: (group + 8 * (i // 2), 2 * quad + i % 2)),
    "ldmatrix": Layout(8, 8, lambda group, quad, i: (group, 2 * quad + i)),
    "ldmatrix.trans": Layout(8, 8, lambda group, quad, i: (2 * quad + i, group)),
}


def _gather(r: Registers, batch: Batch, slots: list[int]) -> Array:
    table = np.empty((batch.size, len(slots)), np.uint32)
    for column, slot in enumerate(slots):
        table[:, column] = r[slot]
    return table if batch.complete else table.take(batch.lanes, axis=0)


@instruction("mma.sync.aligned.m16n8k16.row.col.f32.(f16|bf16).\\1.f32", since=80)
def multiply_accumulate(operands: Operands, half: str) -> Step:
    """Summed in float64 and rounded once. The hardware keeps fewer bits, and truncates."""
    d_text, a_text, b_text, c_text = operands.take(4)
    a_slots = [operands.source(text, "b32") for text in elements(a_text, 4)]
    b_slots = [operands.source(text, "b32") for text in elements(b_text, 2)]
    c_slots = [operands.source(text, "f32") for text in elements(c_text, 4)]
    d_slots = [operands.target(text, "f32") for text in elements(d_text, 4)]

    def step(r: Registers, batch: Batch) -> None:
        check_whole_warps(batch)
        a = floats.decode(LAYOUTS["a"].matrices(_gather(r, batch, a_slots).view(np.uint16)), half)
        b = floats.decode(LAYOUTS["b"].matrices(_gather(r, batch, b_slots).view(np.uint16)), half)
        total = LAYOUTS["c"].fragments(a @ b).reshape(-1, 4) + _gather(r, batch, c_slots).view(np.float32)
        for slot, column in zip(d_slots, floats.encode(total, "f32").T, strict=True):
            r[slot] = batch.spread(column)

    return step


@instruction("ldmatrix.sync.aligned.m8n8.x(1|2|4)(.trans)?.shared(?:::cta)?.b16", since=75)
@instruction("ldmatrix.sync.aligned.x(1|2|4)(.trans)?.m8n8.shared(?:::cta)?.b16", since=75)
def load_matrices(operands: Operands, count: str, transposed: str) -> Step:
    target, location = operands.take(2)
    address = operands.address(location)
    slots = [operands.target(text, "b32") for text in elements(target, int(count))]

    def step(r: Registers, batch: Batch) -> None:
        check_whole_warps(batch)
        # Each run of eight lanes gives the row addresses of one matrix.
        lanes = batch.lanes.reshape(-1, WARP)[:, : 8 * len(slots)].ravel()
        addresses = batch.full(address(r)).take(lanes)
        matrices = batch.shared.load(addresses, 16, lanes).view(np.uint16)
        if batch.tally:
            batch.tally.shared_access(addresses, 16, lanes)
        words = LAYOUTS["ldmatrix" + transposed].fragments(matrices).view(np.uint32).reshape(-1, len(slots), WARP)
        for index, slot in enumerate(slots):
            r[slot] = batch.spread(words[:, index].ravel())

    return step
