"""The table of hot kernels: its budgets, which are in `budgets.txt`, and its layout."""

import functools
from pathlib import Path

from tests.static.measuring import Counts

_LOWER_LIMITS = ("warps", "sectors")
_WHOLE = ("registers", "spills", "warps", "sectors", "conflicts")
_NAME_WIDTH = 28


@functools.cache
def budgets():
    lines = Path(__file__).with_name("budgets.txt").read_text(encoding="utf-8").splitlines()[1:]
    rows = (line.rsplit(maxsplit=len(Counts._fields)) for line in lines)
    return {name: Counts(unit, *map(float, limits)) for name, unit, *limits in rows}


def overruns(counts, budget):
    assert counts.unit == budget.unit
    return [
        f"{column} is {count:.4g}, and its budget is {limit:g}"
        for column, count, limit in zip(Counts._fields[1:], counts[1:], budget[1:], strict=True)
        if (count < limit if column in _LOWER_LIMITS else count > limit)
    ]


def lines_of(rows):
    """As `budgets.txt` has them."""

    def line(name, cells):
        padded = (cell.rjust(max(len(column), 6)) for cell, column in zip(cells, Counts._fields, strict=True))
        return " ".join((name.ljust(_NAME_WIDTH), *padded))

    yield line("kernel", Counts._fields)
    for name, (unit, *counts) in rows.items():
        digits = (0 if column in _WHOLE else 2 for column in Counts._fields[1:])
        yield line(name, [unit, *(f"{count:.{places}f}" for count, places in zip(counts, digits, strict=True))])
