"""Traffic and instruction counts of a launch. They describe the PTX, with no cache: budgets, not timings."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tests.emulator.values import WARP, Array

SECTOR = 32
_BANKS = 32
_OWNER_BITS = 9  # enough for the warps of a batch


@dataclass
class Counters:
    blocks: int = 0  # how many ran, which `only_blocks` lowers
    # Distinct 32-byte sectors of global memory, counted once per block.
    sectors_read: int = 0
    sectors_written: int = 0
    sectors_prefetched: int = 0
    # The same, counted once per instruction of a warp: these also rise with poor coalescing.
    request_sectors_read: int = 0
    request_sectors_written: int = 0
    shared_wavefronts: int = 0
    ideal_shared_wavefronts: int = 0
    instructions: Counter[str] = field(default_factory=Counter)  # per warp, by opcode with its modifiers

    @property
    def bank_conflicts(self) -> int:
        return self.shared_wavefronts - self.ideal_shared_wavefronts

    def executed(self, prefix: str = "") -> int:
        """Warp instructions whose opcode starts with `prefix`."""
        return sum(count for opcode, count in self.instructions.items() if opcode.startswith(prefix))


def _distinct(keys: Array) -> Array:
    keys = np.sort(keys)
    return keys[np.concatenate(([True], keys[1:] != keys[:-1]))]


class Tally:
    """Adds one batch's accesses to a launch's counters."""

    def __init__(self, counters: Counters, block_lanes: int) -> None:
        self.counters = counters
        self._block_lanes = block_lanes
        self._sectors: dict[str, list[Array]] = {"read": [], "write": [], "prefetch": []}

    def global_access(self, verb: str, addresses: Array, lanes: Array) -> None:
        """Each address stands for its own sector, which an aligned access never leaves."""
        sectors = addresses // SECTOR << _OWNER_BITS
        self._sectors[verb].append(_distinct(sectors | lanes // self._block_lanes))
        requested = len(_distinct(sectors | lanes // WARP))
        if verb == "read":
            self.counters.request_sectors_read += requested
        elif verb == "write":
            self.counters.request_sectors_written += requested

    def shared_access(self, addresses: Array, width: int, lanes: Array, may_pair: bool = False) -> None:
        """A wavefront serves one word of each bank to a phase: 32 lanes, 16 at 64 bits or 8 at 128 bits."""
        words_each = max(width // 4, 1)
        phase_lanes = np.full(len(lanes), WARP // words_each)
        if may_pair and width > 4:
            phase_lanes <<= self._paired(addresses, lanes)
        phases = lanes - lanes % phase_lanes
        words = _distinct((phases[:, None] << 32 | addresses[:, None] // 4 + np.arange(words_each)).ravel())
        load = np.bincount((words >> 32) * _BANKS + words % _BANKS, minlength=(phases.max() + 1) * _BANKS)
        depth = load.reshape(-1, _BANKS).max(axis=1)
        self.counters.shared_wavefronts += int(depth.sum())
        self.counters.ideal_shared_wavefronts += int(np.count_nonzero(depth))

    @staticmethod
    def _paired(addresses: Array, lanes: Array) -> Array:
        """Wide loads take half the phases in a warp where all lanes agree with lane^1, or all with lane^2."""
        table = np.full((lanes[-1] // WARP + 1, WARP), -1)
        table.ravel()[lanes] = addresses
        partners = [table[:, np.arange(WARP) ^ distance] for distance in (1, 2)]
        agree = [((table == partner) | (table < 0) | (partner < 0)).all(axis=1) for partner in partners]
        return (agree[0] | agree[1])[lanes // WARP]

    def finish(self) -> None:
        found = {verb: len(_distinct(np.concatenate(keys))) for verb, keys in self._sectors.items() if keys}
        self.counters.sectors_read += found.get("read", 0)
        self.counters.sectors_written += found.get("write", 0)
        self.counters.sectors_prefetched += found.get("prefetch", 0)
