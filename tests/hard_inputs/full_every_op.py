"""The sweep of `test_every_op.py` for every row on a device, in every layout and dtype."""

import pytest

from tests.hard_inputs import sweep
from tests.hard_inputs.cases import ROWS, Case
from tests.hard_inputs.test_every_op import WITH_OUT, rows
from tests.support.compare import BF16, F32
from tests.support.devices import ONE_OF_EACH
from tests.support.layouts import AWKWARD

pytestmark = pytest.mark.devices("sm_90", "gpu")


@rows()
@pytest.mark.parametrize("layout", AWKWARD)
def test_views(device, case, layout):
    sweep.check_layout(device, case, layout)


@rows()
def test_broadcast_inputs(device, case):
    sweep.check_broadcast(device, case)


@rows()
def test_axes_of_length_1(device, case):
    sweep.check_least(device, case)


@rows()
def test_empty_axes(device, case):
    for letter in case.recipe.scales.letters:
        sweep.check_empty(device, case, letter)


@rows()
def test_misshapen_inputs(device, case):
    sweep.check_misshapen(device, case)


@rows(WITH_OUT)
def test_out_may_overlap_any_input(device, case):
    sweep.check_overlaps(device, case)


@rows([name for name, row in ROWS.items() if row.op != "attention" or not row.prepare])  # those fill a cache early
def test_replays(case):
    sweep.check_replay(case)


@pytest.mark.devices(*ONE_OF_EACH, "sm_75")
@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_one_view_among_packed_arrays(device, name, dtype):
    case = Case.of(name, dtype)
    for only in (*case.values, *case.outputs()):
        for layout in ("unaligned", "reversed", "transposed"):
            sweep.check_layout(device, case, layout, only)
