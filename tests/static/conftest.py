"""Gathers the hot kernels' rows from the tests that measure them, in any worker, and prints them as one table."""

import pytest

from tests.static import table
from tests.static.measuring import Counts, measure

_LEGEND = """\
all ... tensor: instructions for each unit of work. warps: resident on an SM. sectors: the fewest possible, in percent
of those moved. conflicts: in percent of the passes through shared memory. tests/static/budgets.txt has the limits."""


@pytest.fixture
def tabulate(request):
    """Measures an sm_90 launch, and holds it to the budget of that name."""

    def add_row(name, *arguments, **options):
        counts = measure(*arguments, **options)
        request.node.user_properties.append(("hot kernel", [name, *counts]))
        assert name in table.budgets(), f"budgets.txt has no row for {name}"
        assert not (overruns := table.overruns(counts, table.budgets()[name])), f"{name}: {'; '.join(overruns)}"

    return add_row


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    rows = [row for report in reports for key, row in getattr(report, "user_properties", ()) if key == "hot kernel"]
    measured = {name: Counts(*counts) for name, *counts in rows}
    if measured:
        terminalreporter.section(f"{len(measured)} of {len(table.budgets())} hot kernels on sm_90: counts, not timings")
        in_order = {name: measured[name] for name in table.budgets() if name in measured} | measured
        terminalreporter.write_line("\n".join((*table.lines_of(in_order), _LEGEND)))
