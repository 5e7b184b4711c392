"""The checks that the other tests lean on must be able to fail."""

import numpy as np
import pytest

from tests.support.compare import BF16, F16, F32, assert_rounds_from, assert_same
from tests.support.devices import Host


@pytest.mark.parametrize("index", [0, 127, 129, -1], ids=["first guard", "just before", "a gap", "last guard"])
def test_a_write_beside_an_output_is_noticed(index):
    host = Host([])
    out = host.out((4,), F32, "strided")
    out[...] = 1
    host.check_memory()
    out.base[index] = 1
    with pytest.raises(AssertionError, match="overwritten"):
        host.check_memory()


def test_a_write_to_an_input_is_noticed():
    host = Host([])
    host.put(np.zeros(4, F16))[2] = -0.0
    with pytest.raises(AssertionError, match="overwritten"):
        host.check_memory()


@pytest.mark.parametrize("got", [np.array([-0.0], F32), np.array([1e-45], F32), np.array([np.nan], F32), np.zeros(1)])
def test_the_smallest_difference_is_noticed(got):
    with pytest.raises(AssertionError):
        assert_same(got, np.zeros(1, F32))


def test_a_difference_between_large_integers_is_noticed():
    with pytest.raises(AssertionError, match="values differ"):
        assert_same(np.array([2**60 + 1]), np.array([2**60]))


@pytest.mark.parametrize("wrong", [0, -np.inf, np.nan])
def test_only_infinity_rounds_from_infinity(wrong):
    exact = np.array([np.inf])
    assert_rounds_from(exact.astype(F32), exact, 0, F32)
    with pytest.raises(AssertionError, match="outside the error bound"):
        assert_rounds_from(np.array([wrong], F32), exact, 0, F32)


@pytest.mark.parametrize("wrong", [1 + 2**-7, np.nan, np.inf])
def test_the_second_nearest_value_is_outside_the_bound(wrong):
    exact = np.array([1 + 2**-9])
    assert_rounds_from(np.ones(1, BF16), exact, 0, BF16)
    with pytest.raises(AssertionError, match="outside the error bound"):
        assert_rounds_from(np.array([wrong], BF16), exact, 0, BF16)


def test_only_a_value_past_the_largest_may_round_to_infinity():
    """float16's largest is 65504, and from 65520 on it rounds up."""
    infinity = np.array([np.inf], np.float16)
    assert_rounds_from(infinity, np.array([65520.0]), 0, infinity.dtype)
    assert_rounds_from(-infinity, np.array([-65519.0]), 1, infinity.dtype)
    for exact in (65519.0, -70000.0, -np.inf, np.nan):
        with pytest.raises(AssertionError, match="outside the error bound"):
            assert_rounds_from(infinity, np.array([exact]), 0, infinity.dtype)
