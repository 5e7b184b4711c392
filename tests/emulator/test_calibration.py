"""The tensor-core layouts, against another compiler's idea of them."""

import numpy as np
import pytest

from tests.emulator.calibration import FIXTURES, FLOAT_FIXTURES, INTEGER_FIXTURES, agrees_with_float64
from tests.emulator.instructions.tensor import LAYOUTS, Layout
from tests.emulator.probes import all_probes
from tests.emulator.replay import emulate
from tests.emulator.snippets import GEMM, edited, gemm_is_right

# g is the lane's group, q its place in the group, and i the element.
WRONG_LAYOUTS = {
    "a: registers 1 and 2 swapped": ("a", 16, 16, lambda g, q, i: (g + i // 4 * 8, 2 * q + i % 2 + i // 2 % 2 * 8)),
    "a: halves swapped": ("a", 16, 16, lambda g, q, i: (g + i // 2 % 2 * 8, 2 * q + 1 - i % 2 + i // 4 * 8)),
    "b: registers swapped": ("b", 16, 8, lambda g, q, i: (2 * q + i % 2 + 8 - i // 2 * 8, g)),
    "b: four consecutive k": ("b", 16, 8, lambda g, q, i: (4 * q + i, g)),
    "c: registers 1 and 2 swapped": ("c", 16, 8, lambda g, q, i: (g + i % 2 * 8, 2 * q + i // 2)),
    "c: neighbouring rows": ("c", 16, 8, lambda g, q, i: (2 * g + i // 2, 2 * q + i % 2)),
    "ldmatrix: halves swapped": ("ldmatrix", 8, 8, lambda g, q, i: (g, 2 * q + 1 - i)),
    "ldmatrix: always transposed": ("ldmatrix", 8, 8, lambda g, q, i: (2 * q + i, g)),
    "ldmatrix.trans: not transposed": ("ldmatrix.trans", 8, 8, lambda g, q, i: (g, 2 * q + i)),
    "ldmatrix.trans: rows four apart": ("ldmatrix.trans", 8, 8, lambda g, q, i: (q + 4 * i, g)),
}
WRONG_INTEGER_LAYOUTS = {
    "a8: registers 1 and 2 swapped": ("a8", 16, 32, lambda g, q, i: (g + i // 8 * 8, 4 * q + i % 4 + i // 4 % 2 * 16)),
    "a8: bytes reversed": ("a8", 16, 32, lambda g, q, i: (g + i // 4 % 2 * 8, 4 * q + 3 - i % 4 + i // 8 * 16)),
    "a8: eight consecutive k": ("a8", 16, 32, lambda g, q, i: (g + i // 4 % 2 * 8, 8 * q + i % 4 + i // 8 * 4)),
    "b8: registers swapped": ("b8", 32, 8, lambda g, q, i: (4 * q + i % 4 + 16 - i // 4 * 16, g)),
    "b8: eight consecutive k": ("b8", 32, 8, lambda g, q, i: (8 * q + i, g)),
    "b8: pairs, as for floats": ("b8", 32, 8, lambda g, q, i: (2 * q + i % 2 + i // 2 * 8, g)),
    **{error: layout for error, layout in WRONG_LAYOUTS.items() if layout[0] == "c"},
}


def plant(monkeypatch, error):
    name, *layout = (WRONG_LAYOUTS | WRONG_INTEGER_LAYOUTS)[error]
    monkeypatch.setitem(LAYOUTS, name, Layout(*layout))


@pytest.mark.parametrize("name", FIXTURES)
def test_triton_kernel_matches_float64(name):
    assert agrees_with_float64(name)


@pytest.mark.parametrize("error", WRONG_LAYOUTS)
def test_fixtures_reject_a_wrong_layout(monkeypatch, error):
    plant(monkeypatch, error)
    assert not all(map(agrees_with_float64, FLOAT_FIXTURES))


@pytest.mark.parametrize("error", WRONG_INTEGER_LAYOUTS)
def test_integer_fixtures_reject_a_wrong_layout(monkeypatch, error):
    plant(monkeypatch, error)
    assert not all(map(agrees_with_float64, INTEGER_FIXTURES))


def cute_places(shape, strides):
    """The column-major place of each lane's values. CuTe counts lanes, and then values, with the first mode fastest."""
    return np.tensordot(strides, np.indices(shape), 1).reshape(32, -1, order="F")


def test_integer_mma_has_the_layouts_that_cutlass_declares():
    """Those of `SM80_16x8x32_S32S8S8S32_TN`. Unlike Triton's, this form of the instruction does not saturate."""
    places = [
        cute_places((4, 8, 4, 2, 2), (64, 1, 16, 8, 256)),
        cute_places((4, 8, 4, 2), (32, 1, 8, 128)),
        cute_places((4, 8, 2, 2), (32, 1, 16, 8)),
    ]
    random = np.random.default_rng(0)
    a, b = (random.integers(-128, 128, (rows, 32), np.int8) for rows in (16, 8))
    c = random.integers(2**31 - 2**16, 2**31, (16, 8), np.int32)
    words = np.hstack([x.ravel("F").take(place).view(np.uint32) for x, place in zip((a, b, c), places, strict=True)])
    result = emulate(all_probes()["mma_s8"]._replace(inputs=np.tile(words, (4, 1))))
    np.testing.assert_array_equal(result[:32], (a.astype(np.int64) @ b.T + c).ravel("F")[places[2]])


def test_an_error_shared_by_kernel_and_emulator_is_seen_only_by_the_fixtures(monkeypatch):
    confused = edited(GEMM, '"r"(x[0]), "r"(x[1]), "r"(x[2])', '"r"(x[0]), "r"(x[2]), "r"(x[1])')
    assert not gemm_is_right(confused)
    plant(monkeypatch, "a: registers 1 and 2 swapped")
    assert gemm_is_right(confused)
    assert not any(map(agrees_with_float64, FLOAT_FIXTURES))
