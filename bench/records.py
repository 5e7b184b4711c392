"""The parts of `make gpu-check`, and merging the records of several runs into one."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from cuquant.bench.measure import Row
from cuquant.bench.runner import Report

Record: TypeAlias = dict[str, Any]

PARTS = {"correctness": ("tests", "selftest", "sanitize"), "bench": ("bench",), "ops": ("ops",)}  # most valuable first
STEPS = tuple(step for steps in PARTS.values() for step in steps)
NOT_REACHED = "not reached"
IDENTITY = ("op", "variant", "shape", "dtype")


def label(row: Row) -> str:
    """That of the row's case."""
    return " ".join(filter(None, (row[key] for key in IDENTITY)))


def outcome_of(steps: Sequence[Row]) -> str:
    outcomes = {row["outcome"] for row in steps} - {"passed"}
    return "failed" if outcomes - {NOT_REACHED} else "incomplete" if outcomes else "passed"


def read(path: Path) -> Record:
    """A record, or a `cuquant bench --json` file as one. Raises ValueError."""
    try:
        saved = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if isinstance(saved, dict) and "rows" in saved:
        saved = {"benchmark": saved}
    if not isinstance(saved, dict) or not (saved.get("steps") or "rows" in (saved.get("benchmark") or {})):
        raise ValueError(f"{path} holds no timings and no checks")
    setting = {key: saved["benchmark"][key] for key in ("date", "gpu", "versions")} if "gpu" not in saved else {}
    return setting | {"steps": [], "kernels": [], "benchmark": None} | saved


def _latest(rows: Iterable[Row], *keys: str) -> list[Row]:
    return list({tuple(row[key] for key in keys): row for row in rows}.values())


def merge_benchmarks(reports: Sequence[Report]) -> Report | None:
    """An op comes whole from the last run that has it, so that no timing stands beside another run's peers."""
    if len(reports) < 2:
        return next(iter(reports), None)
    last = {row["op"]: report for report in reports for row in report["rows"]}
    merged = {key: value for report in reports for key, value in report.items()}
    for key in merged.keys() & {"rows", "peer_rows", "targets"}:
        merged[key] = [row for one in reports for row in one.get(key, ()) if last.get(row["op"], one) is one]
    merged.pop("baseline", None)  # it was of one run's rows
    if "peers" in merged:
        peers = (peer for report in reports for peer in report.get("peers", ()))
        merged["peers"] = _latest(sorted(peers, key=lambda peer: "failure" in peer), "peer")
    return merged


def _merge_kernels(rows: Sequence[Row]) -> list[Row]:
    """As in one run, a variant has passed only if it never failed."""
    hashes: dict[str, dict[str, set[str]]] = {}
    for row in rows:
        for verdict, known in hashes.setdefault(row["function"], {"passed": set(), "failed": set()}).items():
            known.update(row.get(verdict, ()))
    for own in hashes.values():
        own["passed"] -= own["failed"]
    return [{"function": name, **{key: sorted(own[key]) for key in own if own[key]}} for name, own in hashes.items()]


def _not_run(record: Record) -> Sequence[str]:
    """A record that does not say is read from its rows, where the sanitizers go by their tools' names."""
    ran = {row["step"].replace("memcheck", "sanitize") for row in record["steps"]}
    listed: Sequence[str] = record.get("not_run", [step for step in STEPS if step not in ran])
    return listed


def merge(records: Sequence[Record]) -> Record:
    """Later records replace earlier ones' steps. The whole has passed only if every step ran and passed."""
    cards = dict.fromkeys(record["gpu"]["name"] if record["gpu"] else "no GPU" for record in records)
    if len(cards) > 1:
        raise ValueError(f"the records must come from one kind of card, got {' and '.join(cards)}: print them apart")
    ran = [row for record in records for row in record["steps"] if row["outcome"] != NOT_REACHED]
    steps = _latest(ran, "step")
    left = [_not_run(record) for record in records]
    not_run = [step for step in STEPS if all(step in own for own in left)]
    outcome = outcome_of([*steps, *({"outcome": NOT_REACHED} for _ in not_run)])
    return {key: value for record in records for key, value in record.items()} | {
        "outcome": outcome,
        "not_run": not_run,
        "steps": steps,
        "kernels": _merge_kernels([row for record in records for row in record["kernels"]]),
        "benchmark": merge_benchmarks([record["benchmark"] for record in records if record["benchmark"]]),
    }
