"""A benchmark report as tables: text for a terminal, or Markdown for the docs.

`python -m cuquant.bench.report FILE` prints the Markdown for a `--json` file or a gpu-check record.
"""

from __future__ import annotations

import argparse
import json
import math
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from cuquant.bench.cases import AXES
from cuquant.bench.measure import Row
from cuquant.bench.runner import Report
from cuquant.bench.targets import OUTCOMES

WIDTH = 80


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
    return [row["variant"], row["shape"], row["dtype"]]


def _name(row: Row) -> str:
    return " ".join([row["op"], *_labels(row)])


def _timings(op: str, rows: Sequence[Row]) -> Table:
    header = [op, "shape", "dtype", "us", "spread", "GB/s", "copy", "error", "target"]
    cells = []
    for row in rows:
        if "failure" in row:
            cells.append([*_labels(row), "FAILED", *[""] * 5])
        else:
            # Rounded down, so that a share just short of its target does not print as the target.
            speed = [_number(row["gbps"]), f"{math.floor(row['copy_share'] * 100 + 1e-6)}%"]
            cells.append([*_labels(row), _number(row["us"]), f"{row['spread']:.1%}", *speed, _error(row), _target(row)])
    columns = len(header) if any("met" in row for row in rows) else -1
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
    cells = []
    for row in targets:
        gain = f"{math.floor(row['gain'] * 1000 + 1e-6) / 1000:.3f}x" if "gain" in row else ""
        outcome = "MISSED" if row["outcome"] == "missed" else row["outcome"]
        cells.append([row["variant"], row["shape"], row["against"], gain, f"{row['goal']:.3g}x", outcome])
    yield Table([targets[0]["op"], "shape", "against", "gain", "goal", "target"], cells, 3)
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
    by_op = {op: [row for row in rows if row["op"] == op] for op in dict.fromkeys(row["op"] for row in rows)}
    yield from (_timings(op, own) for op, own in by_op.items())
    yield (
        f"Shapes: {'; '.join(dict.fromkeys(AXES[op] for op in by_op if op in AXES))}. us: median microseconds. "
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
        if any(row["op"] == op for row in timed_peers):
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


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m cuquant.bench.report", description="Print timings as Markdown.")
    parser.add_argument("file", type=Path, help="from `cuquant bench --json` or `make gpu-check`")
    path = parser.parse_args(arguments).file
    try:
        record = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        parser.exit(1, f"cannot read {path}: {error}\n")
    report = record.get("benchmark", record) if isinstance(record, dict) else None
    if not report or "rows" not in report:
        parser.exit(1, f"{path} holds no timings\n")
    print(markdown(report))


if __name__ == "__main__":
    main()
