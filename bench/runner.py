"""A whole benchmark run, as the report that `--json` writes."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from cuquant.bench import machine
from cuquant.bench.cases import cases
from cuquant.bench.cupy_device import CupyDevice
from cuquant.bench.measure import measure, rounded
from cuquant.bench.targets import TARGETS, judge
from cuquant.bench.timing import HostDevice
from cuquant.bench.workloads import Case

Report: TypeAlias = dict[str, Any]
Progress: TypeAlias = Callable[[Report, str], None]  # the report so far, and what comes next


def today() -> str:
    return datetime.datetime.now(datetime.UTC).date().isoformat()


def _start(copy_bandwidth: float, **hardware: Any) -> Report:
    copy_gbps = rounded(copy_bandwidth / 1e9)
    return {"date": today(), **hardware, "versions": machine.versions(), "copy_gbps": copy_gbps, "rows": []}


def _label(case: Case) -> str:
    return " ".join(case.identity().values())


def run_on_cpu(ops: Collection[str], why: str, progress: Progress) -> Report:
    device = HostDevice()
    bandwidth = device.copy_bandwidth()
    report = _start(bandwidth, gpu=None, why_no_gpu=why, cpu=machine.cpu())
    for case in cases(gpu=False, ops=ops):
        progress(report, _label(case))
        report["rows"].append(measure(case, device, bandwidth))
    return report


def run_on_gpu(ops: Collection[str], index: int, progress: Progress) -> Report:
    device = CupyDevice(index)
    with device.current():
        bandwidth = device.copy_bandwidth()
        report = _start(bandwidth, gpu=machine.card(index))  # straight after work, so the clocks are not idle ones
        for case in cases(gpu=True, ops=ops):
            progress(report, _label(case))
            report["rows"].append(measure(case, device, bandwidth, targets="H100" in device.info.name))
        device.release_memory()
    return report


def with_targets(report: Report, ops: Collection[str]) -> Report:
    """The report, and on a GPU how the relative targets of these ops stand on the rows so far."""
    if report["gpu"] is None:
        return report
    chosen = [target for target in TARGETS if target.case.op in ops]
    return report | {"targets": judge(chosen, report["rows"], report.get("peer_rows", []))}


def failures(report: Report) -> int:
    """Of our own rows. A peer's failure is only listed."""
    return sum("failure" in row for row in report["rows"])
