"""A benchmark report as tables: text for a terminal, or Markdown for the docs.

`python -m cuquant.bench.report FILE...` prints the Markdown for `--json` files or gpu-check records, merged.
"""

from __future__ import annotations

import argparse
import math
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cuquant.bench import json_lines, records
from cuquant.bench.cases import AXES
from cuquant.bench.measure import Row
from cuquant.bench.runner import Report
from cuquant.bench.table import FAMILIES
from cuquant.bench.targets import OUTCOMES

WIDTH = 80

_LARGEST = "the largest array"
_FAMILY_OF = {recipe.op: family for family, recipes in FAMILIES.items() for recipe in recipes}


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int  # this many leading columns are text, and the others numbers


def _number(value: float) -> str:
    """Three significant digits or more, and no exponent."""
    return f"{value:.{max(2 - math.floor(math.log10(value)), 0)}f}" if value > 0 else "0"


def _error(row: Row) -> str:
    return f"{row['error']:.0e}" if row["error"] else "0"


def _target(row: Row) -> str:
    if "met" not in row:
        return ""
    goal = f"{row['target_us']:g}" if "target_us" in row else f"{row['target_share']:.0%}"
    return f"{goal} {'met' if row['met'] else 'MISSED'}"


def _labels(row: Row) -> list[str]:
    """Ops with a row or two share their family's table, so there a row names its op."""
    label = f"{row['op']} {row['variant']}".strip() if row["op"] in _FAMILY_OF else row["variant"]
    return [label, row["shape"], row["dtype"]]


def _name(row: Row) -> str:
    return " ".join(filter(None, (row[key] for key in records.IDENTITY)))


def _by_heading(rows: Sequence[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        op: str = row["op"]
        groups.setdefault(_FAMILY_OF.get(op, op), []).append(row)
    return groups


def _timings(op: str, rows: Sequence[Row]) -> Table:
    has_targets = any("met" in row for row in rows)
    has_flops = not has_targets and any("tflops" in row for row in rows)
    header = [op, "shape", "dtype", "us", "spread", "GB/s", "copy", "error", "target" if has_targets else "TFLOP/s"]
    cells = []
    for row in rows:
        if "failure" in row:
            cells.append([*_labels(row), "FAILED", *[""] * 5])
        else:
            # Rounded down, so that a share just short of its target does not print as the target.
            speed = [_number(row["gbps"]), f"{math.floor(row['copy_share'] * 100 + 1e-6)}%"]
            last = _number(row["tflops"]) if has_flops and "tflops" in row else _target(row)
            cells.append([*_labels(row), _number(row["us"]), f"{row['spread']:.1%}", *speed, _error(row), last])
    columns = len(header) if has_targets or has_flops else -1
    return Table(header[:columns], [line[:columns] for line in cells], 3)


def _launch_costs(op: str, rows: Sequence[Row]) -> Table:
    columns = {"us": "us", "no_overlap_us": "no overlap, us", "host_us": "host, us", "tflops": "TFLOP/s"}
    keys = [key for key in columns if all(key in row for row in rows)]
    cells = [[*_labels(row), *(_number(row[key]) for key in keys)] for row in rows]
    return Table([op, "shape", "dtype", *(columns[key] for key in keys)], cells, 3)


def _beside_peers(op: str, ours: Sequence[Row], peers: Sequence[Row]) -> Table:
    cells = []
    for row in ours:
        for peer in peers:
            if _name(peer) == _name(row):
                mine = [_number(row["us"]), f"{peer['us'] / row['us']:.2f}x"] if "us" in row else ["FAILED", ""]
                cells.append([*_labels(row), peer["peer"], _number(peer["us"]), _error(peer), *mine])
    return Table([op, "shape", "dtype", "peer", "us", "error", "ours", "gain"], cells, 4)


def _relative_targets(targets: Sequence[Row], card: str) -> Iterator[str | Table]:
    for heading, own in _by_heading(targets).items():
        cells = []
        for row in own:
            gain = f"{math.floor(row['gain'] * 1000 + 1e-6) / 1000:.3f}x" if "gain" in row else ""
            outcome = "MISSED" if row["outcome"] == "missed" else row["outcome"]
            cells.append([*_labels(row)[:2], row["against"], gain, f"{row['goal']:.3g}x", outcome])
        yield Table([heading, "shape", "against", "gain", "goal", "target"], cells, 3)
    yield "These goals are set for an H100" + ("." if "H100" in card else f", and this card is {card}.")
    if missing := dict.fromkeys(name for row in targets for name in row.get("missing", ())):
        yield f"unmeasured: a timing is missing, from {', '.join(missing)}."


def _setting(report: Report) -> Iterator[str]:
    gpu, copy = report["gpu"], f"Copy bandwidth, read plus written: {_number(report['copy_gbps'])} GB/s."
    if gpu is None:
        yield f"These are CPU timings of the NumPy path. No GPU is used: {report['why_no_gpu']}."
        yield f"{report['cpu']['name']}, {report['cpu']['cores']} cores. {copy}"
    else:
        facts = {"driver": "driver {}", "sm_mhz": "SM clock {} MHz", "memory_mhz": "memory clock {} MHz"}
        known = [text.format(gpu[key]) for key, text in facts.items() if key in gpu]
        yield f"{', '.join([gpu['name'], gpu['arch'], *known])}. {copy}"
        yield "CUDA events round a graph of many launches, over rotating buffers (cold L2)."
    yield f"{report['date']}; {', '.join(f'{name} {version}' for name, version in report['versions'].items())}."


def _blocks(report: Report) -> Iterator[str | Table]:
    yield from _setting(report)
    rows, peers = report["rows"], report.get("peer_rows", [])
    by_op = _by_heading(rows)
    yield from (_timings(op, own) for op, own in by_op.items())
    yield (
        f"Shapes: {'; '.join(dict.fromkeys(AXES.get(op, _LARGEST) for op in by_op))}. us: median microseconds. "
        "spread: 20th to 80th percentile. copy: share of the copy bandwidth. "
        "error: largest difference from the reference, over its largest value."
    )
    for op, own in by_op.items():
        if short := [row for row in own if "host_us" in row]:
            yield _launch_costs(op, short)
            overlap = "no overlap: each launch waits for the one before to end. " * ("no_overlap_us" in short[0])
            yield f"{overlap}host: Python's time for one call outside a graph."
    timed_peers = [row for row in peers if "us" in row]
    for op, own in by_op.items():
        if op in _by_heading(timed_peers):
            yield _beside_peers(op, own, timed_peers)
    if timed_peers:
        named = ", ".join(f"{peer['peer']} {peer['version']}" for peer in report["peers"] if "version" in peer)
        yield f"gain: the peer's time over ours; below 1, the peer is faster. {named}."
    if relative := report.get("targets", []):
        yield from _relative_targets(relative, report["gpu"]["name"])
    yield from (f"Peer {peer['peer']}: {peer['failure']}." for peer in report.get("peers", []) if "failure" in peer)
    yield from (f"Peer {row['peer']}, {_name(row)}: {row['failure']}." for row in peers if "failure" in row)
    yield from (f"FAILED, not timed: {_name(row)}: {row['failure']}." for row in rows if "failure" in row)
    if judged := [row["met"] for row in rows if "met" in row]:
        yield f"H100 targets: {sum(judged)} of {len(judged)} met."
    if outcomes := [row["outcome"] for row in relative]:
        yield f"Relative targets: {', '.join(f'{outcomes.count(outcome)} {outcome}' for outcome in OUTCOMES)}."


def _text_table(table: Table) -> str:
    lines = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= WIDTH else " "
    lines.insert(1, ["-" * width for width in widths])
    aligned = gap.join(f"{{:{'<' if i < table.labels else '>'}{width}}}" for i, width in enumerate(widths))
    return "\n".join(aligned.format(*line).rstrip() for line in lines)


def _markdown_table(table: Table) -> str:
    rule = ["---" if column < table.labels else "--:" for column in range(len(table.header))]
    return "\n".join(f"| {' | '.join(line)} |" for line in (table.header, rule, *table.rows))


def wrapped(paragraph: str, indent: str = "") -> str:
    return textwrap.fill(paragraph, WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False)


def text(report: Report) -> str:
    """Plain, and the same on a terminal as in a pipe."""
    parts = (f"\n{_text_table(block)}\n" if isinstance(block, Table) else wrapped(block) for block in _blocks(report))
    return "\n".join(parts).replace("\n\n\n", "\n\n")


def markdown(report: Report) -> str:
    return "\n\n".join(_markdown_table(block) if isinstance(block, Table) else block for block in _blocks(report))


def _checks(record: records.Record) -> str:
    cells = [[row["step"], row["outcome"], row["summary"], f"{row['seconds']:.0f}"] for row in record["steps"]]
    cells += [[step, "not run", "", ""] for step in record["not_run"]]
    table = _markdown_table(Table(["step", "outcome", "summary", "s"], cells, 3))
    return "\n\n".join(filter(None, (record.get("note"), table, f"gpu-check {record['outcome']}.")))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m cuquant.bench.report", description="Print timings as Markdown.")
    parser.add_argument("files", type=Path, nargs="+", help="from `cuquant bench --json` or `make gpu-check`")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the merged record")
    options = parser.parse_args(arguments)
    try:
        record = records.merge([records.read(path) for path in options.files])
        if options.json is not None:
            json_lines.write(options.json, record)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    parts = [_checks(record)] if record["steps"] else []
    print("\n\n".join([*parts, markdown(record["benchmark"])] if record["benchmark"] else parts))


if __name__ == "__main__":
    main()
