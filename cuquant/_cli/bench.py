"""`cuquant bench`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

import typer

from cuquant._cli.console import CommandError, status_line
from cuquant._runtime import backend
from cuquant._runtime.dtypes import listed
from cuquant._runtime.installation import CudaUnavailableError
from cuquant.bench import json_lines, report, runner
from cuquant.bench.cases import OPS
from cuquant.bench.peers import add_peers


def _choose_device(device: str) -> int | str:
    """A GPU's index, or the reason for using none."""
    match = re.fullmatch(r"auto|cpu|cuda(?::([0-9]+))?", device)
    if match is None:
        raise CommandError(f"--device must be auto, cpu, cuda or cuda:N, got {device!r}")
    if device == "cpu":
        return "--device cpu was given"
    try:
        active = backend.active()
        index = active.current_device() if match[1] is None else int(match[1])
        if index >= active.device_count():
            raise CommandError(f"there is no device cuda:{index}: this machine has {active.device_count()}")
        active.device_info(index)
    except CudaUnavailableError as error:
        if device == "auto":
            return f"{error.problem} (see `cuquant doctor`)"
        raise CommandError(f"cannot use --device {device}: {error.problem}. To mend it: {error.remedy}", 1) from None
    return index


def _require_writable(path: Path) -> None:
    try:
        path.open("a").close()
    except OSError as error:
        raise CommandError(f"cannot write --json {path}: {error.strerror}") from None


def bench(
    op: Annotated[
        list[str] | None, typer.Option("--op", metavar="OP", help=f"Only this op: {listed(OPS)}. May be repeated.")
    ] = None,
    device: Annotated[
        str, typer.Option("--device", metavar="DEVICE", help="auto (a GPU if one is usable), cpu, cuda or cuda:N.")
    ] = "auto",
    json: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the results as JSON.")] = None,
    peers: Annotated[
        bool, typer.Option("--peers", help="Also time the other installed libraries, as a CPU run always does.")
    ] = False,
) -> None:
    """Check each op's result, then time it."""
    ops = op or OPS
    if unknown := [name for name in ops if name not in OPS]:
        raise CommandError(f"--op must be {listed(OPS)}, got {unknown[0]!r}")
    chosen = _choose_device(device)
    if json is not None:
        _require_writable(json)

    with status_line() as show:

        def progress(so_far: runner.Report, doing: str) -> None:
            show(doing)
            if json is not None and json.is_file():  # so that a run which is stopped keeps its rows
                json_lines.write(json, runner.with_targets(so_far, ops) | {"unfinished": True})

        if isinstance(chosen, str):
            results = runner.run_on_cpu(ops, chosen, progress)
            add_peers(results, ops, None, progress)
        else:
            results = runner.run_on_gpu(ops, chosen, progress)
            if peers:
                add_peers(results, ops, chosen, progress)
    results = runner.with_targets(results, ops)
    if json is not None:
        json_lines.write(json, results)
    print(report.text(results))
    if failed := runner.failures(results):
        raise CommandError(f"{failed} of {len(results['rows'])} cases failed, and were not timed", 1)
